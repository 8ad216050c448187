# Runs a compiler with no path of this run among its sources and include folders, through the cache if that is safe.
# Set above: cached ("no" to go without), identity, and the functions relative, run and run_cached.

# A question, such as CMake's for the include folders, must get absolute answers.
asking=
for argument do
    case $argument in
        -E | --preprocess | -M | -MM | -v | --verbose | --dryrun | -dryrun | '-###') asking=1 ;;
        # The assembler reads files that no preprocessor sees.
        *.s | *.S) cached=no ;;
        # ccache leaves the values of these out of its key.
        -f*-prefix-map=*) identity="$identity ${argument##*=}" ;;
    esac
done
[ -n "$asking" ] && run "$@"

previous=
for argument do
    shift
    option= path=$argument
    case $previous:$argument in
        -o:* | -MF:* | -MT:* | -MQ:* | -D:* | -X*:*) ;;
        -I:/* | -isystem:/* | -idirafter:/* | -iquote:/* | -include:/*) relative ;;
        *:-I/*) option=-I path=${argument#-I}; relative ;;
        *:-isystem/* | *:-isystem=/* | *:-iquote/*) option=${argument%%/*} path=/${argument#*/}; relative ;;
        *:/*.c | *:/*.cc | *:/*.cpp | *:/*.cxx | *:/*.cu) relative ;;
    esac
    previous=$argument
    set -- "$@" "$option$path"
done
[ -w "$attempt/commands" ] && printf '%s\n' "${0##*/} $*" >> "$attempt/commands"
# Compilers write $PWD into debug information, if it leads to the working folder.
[ -d /proc/self/cwd ] && export PWD=/proc/self/cwd
export WHEELKIT_ATTEMPT="$attempt" WHEELKIT_SOURCE="$source"
[ "$cached" = no ] && run "$@"
export WHEELKIT_KEYING=1
run_cached "$@"
