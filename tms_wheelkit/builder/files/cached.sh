# Runs a compiler with no path of this run among its sources and include folders, through the cache if that is safe.
# Set above: cached ("no" to go without), identity, record, temporary,
# and the functions relative, stub, run and run_cached.

# A question, such as CMake's for the include folders, must get absolute answers.
asking= previous=
for argument do
    # As in `-Xptxas -v`, which is for another tool.
    case $previous:$argument in
        -X*:-v | -X*:--verbose | --*-options:-v | --*-options:--verbose) previous=; continue ;;
    esac
    # ccache leaves the word after these out of its key.
    case $previous in -X* | --*-options) identity="$identity $previous $argument" ;; esac
    case $argument in -X*=* | --*-options=*) previous= ;; *) previous=$argument ;; esac
    case $argument in
        # Nothing puts the contents of an options file in the key.
        @* | *[=,]@* | *options-file* | *-optf*) cached=no ;;
        -E | --preprocess | -M | -MM | -v | --verbose | --dryrun | -dryrun | '-###') asking=1 ;;
        # The assembler reads files that no preprocessor sees.
        *.s | *.S) cached=no ;;
        # ccache leaves the values of these out of its key.
        -f*-prefix-map=*) identity="$identity ${argument##*=}" ;;
    esac
done
[ -n "$asking" ] && run "$@"

previous= file= whole_path= output=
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
    case $previous:$argument in
        -o:*) output=$argument ;;
        -MF:* | -MT:* | -MQ:* | -D:* | -include:* | -Xcompiler:* | *:-*) ;;
        *.c | *.cc | *.cpp | *.cxx | *.c++ | *.C | *.cu) file=$path whole_path=$argument ;;
    esac
    case $argument in -X*=*) previous= ;; *) previous=$argument ;; esac
    set -- "$@" "$option$path"
done

# nvcc names its temporary files after the object, and those names end up in it.
[ "${0##*/}" = nvcc ] && identity="$identity ${output##*/}"

# A probe is a build system's question about the compiler. It is not counted, and no shard leaves it out.
case $whole_path in /* | '') ;; *) whole_path=$here/$whole_path ;; esac
case $output in /*) ;; *) output=$here/$output ;; esac
probe=
case $output in
    */CMakeScratch/* | */CMakeTmp/* | */CompilerId*/* | */meson-private/* | */conftest | */conftest.*) probe=1 ;;
    */CMakeFiles/*.dir/* | *.p/*) ;;
    *) case $whole_path in "$attempt"/tmp/* | "$temporary"/*) probe=1 ;; esac ;;
esac
# One that another compiler has started is part of that, and would wait for the memory that it holds.
if [ -z "$probe$WHEELKIT_IN_COMPILER" ]; then
    export WHEELKIT_FILE="$file" CCACHE_STATSLOG="${CCACHE_STATSLOG:-$record}"
    stub "$@"
    case $? in 0) exit ;; 3) exit 1 ;; esac
fi
[ -w "$attempt/commands" ] && printf '%s\n' "${0##*/} $*" >> "$attempt/commands"
# Compilers write $PWD into debug information, if it leads to the working folder.
[ -d /proc/self/cwd ] && export PWD=/proc/self/cwd
export WHEELKIT_ATTEMPT="$attempt" WHEELKIT_SOURCE="$source"
[ "$cached" = no ] && run "$@"
export WHEELKIT_KEYING=1
# The assembler reads these files, and they are in no preprocessed text.
(
    for argument do
        shift
        case $previous:$argument in -o:* | *:-o | *:-c) ;; *) set -- "$@" "$argument" ;; esac
        previous=$argument
    done
    WHEELKIT_FILE= run "$@" -E
) 2> /dev/null | grep -Eqi '(["; ]|\\[nt])\.(incbin|include)\b' && run "$@"
run_cached "$@"
