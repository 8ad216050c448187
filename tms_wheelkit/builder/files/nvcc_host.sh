# The host compiler as nvcc calls it. It hands the text of each pass to nvcc_passes.sh.
# Set above: to_attempt, and the functions run_gcc and make_relative.

output= previous= native=
for argument do
    [ "$previous" = -o ] && output=$argument
    case $argument in -march=native* | -mcpu=native* | -mtune=native) native="$native $argument" ;; esac
    previous=$argument
done
# nvcc's temporary files lie beside the object, often in a folder that is named for one Python.
name=${output##*/}
case $* in
    *.cudafe1.cpp*) set -- "$@" "-fdebug-prefix-map=$output.=/nvcc/$name." "-fdebug-prefix-map=$name.=/nvcc/$name." ;;
esac
run_gcc "$@" || exit
case $output in
    *.ii | *.i) ;;
    *) exit 0 ;;
esac
if [ -n "$to_attempt" ] && [ -n "$WHEELKIT_ATTEMPT" ]; then
    make_relative "$output" || exit
fi
[ -n "$WHEELKIT_PASSES" ] || exit 0
# ccache asks what "native" means on this machine only for gcc's own options.
[ -z "$native" ] || run_gcc $native -Q --help=target >> "$WHEELKIT_PASSES" || exit
cat "$output" >> "$WHEELKIT_PASSES"
