# Lowers the -j of make or ninja to --jobs. With no -j, a Makefile stays serial. Set above: most, and the function run.

bare=
for argument do
    shift
    case $bare:$argument in
        1: | 1:*[!0-9]*) set -- "$@" "-j$most" ;;
        1:*) argument=-j$argument ;;
    esac
    bare=
    case $argument in
        -j | --jobs) bare=1; continue ;;
        --jobs=[0-9]*) argument=-j${argument#*=} ;;
    esac
    case $argument in
        -j*[!0-9]*) ;;
        -j*) [ "${argument#-j}" -gt 0 ] && [ "${argument#-j}" -le "$most" ] || argument=-j$most ;;
    esac
    set -- "$@" "$argument"
done
run "$@" ${bare:+"-j$most"}
