# Fixes gcc's flags, and keeps the host's headers and libraries from the target's compiler.
# Set above: cuda_home (empty in a container), foreign (empty for a native build), mcpu (for --cpu), x86_flags (a
# pattern, for --translate-x86), and the functions compile and link.

linking=1 output= held= tool= shared= own_runtime= cpu=${mcpu:+-mcpu=$mcpu}
# An x86 compiler fuses a multiplication and an addition only if it may use FMA; aarch64's always does.
rounding=${x86_flags:+-ffp-contract=off}
for argument do
    shift
    # The word after -Xlinker and its kin is no option of gcc's, and the two stay or go together.
    before=$tool tool=
    case $before$argument in
        -Xlinker | -Xassembler | -Xpreprocessor) tool=$argument; continue ;;
        -I | -L | -isystem) held=$argument; continue ;;
    esac
    option= path=$argument
    case $before$held$argument in
        -Xlinker-L?* | -Xpreprocessor-I?*) option=${path%"${path#??}"}; path=${path#??} ;;
        -I* | -L*) path=$held$argument; option=${path%"${path#??}"}; path=${path#??} ;;
        -isystem*) path=$held$argument; option=-isystem; path=${path#-isystem} ;;
        -c | -E | -S | -M | -MM | -fsyntax-only) linking= ;;
        -o*) output=1 ;;
        -shared) shared=1 ;;
        -nostdlib* | -nodefaultlibs | -static | -static-libstdc++) own_runtime=1 ;;
        -march=native | -mcpu=native | -mcpu=native+*) rounding=; [ -n "$foreign$mcpu" ] && continue ;;
        -mtune=native) [ -n "$foreign$mcpu" ] && continue ;;
        -march=armv8-a) [ -n "$mcpu" ] && continue ;;
        -m* | -fcf-protection*)
            if [ -n "$x86_flags" ] && printf '%s\n' "$argument" | grep -Eqx -e "$x86_flags"; then
                case $argument in
                    -mfma* | -mavx512* | -march=*well | -march=*lake* | -march=*rapids | -march=znver*) rounding= ;;
                    -march=core-avx2 | -march=x86-64-v[34]) rounding= ;;
                esac
                continue
            fi
            # A file that asks for certain instructions may not compile without them.
            case $argument in -march=* | -mcpu=*) cpu= ;; esac ;;
    esac
    held=
    # repair would take this search path out, but its length would stay in the file. CMake edits one with a colon.
    case ${cuda_home:+${argument#-Wl,--enable-new-dtags,}} in
        *:* | *"$cuda_home"*,*) ;;
        -Wl,-rpath[,=]"$cuda_home"/* | -rpath[,=]"$cuda_home"/* | -Wl,-R,"$cuda_home"/* | -Wl,-R"$cuda_home"/*) continue ;;
    esac
    case ${cuda_home:+$option:$path} in
        *:/usr/local/cuda*/*) path=$cuda_home/${path#/usr/local/cuda*/} ;;
        -*:/usr/include | -*:/usr/include/ | -*:/usr/local/include | -*:/usr/local/include/) continue ;;
        -*:/usr/include/*-linux-gnu | -L:/usr/lib/*-linux-gnu | -L:/lib/*-linux-gnu) continue ;;
        -L:/usr/lib | -L:/usr/lib64 | -L:/usr/local/lib | -L:/usr/local/lib64 | -L:/lib | -L:/lib64) continue ;;
    esac
    case $option in
        -isystem) set -- "$@" -isystem "$path" ;;
        *) set -- "$@" $before "$option$path" ;;
    esac
done
set -- $cpu $rounding "$@"

# Linker flags would turn a question such as `gcc -v` into a link.
if [ -n "$linking" ] && [ -n "$output" ]; then
    # Projects link nvcc's objects with gcc, and then load only where something else has brought libstdc++ in.
    [ -n "$shared" ] && [ -z "$own_runtime" ] && set -- "$@" -Wl,--push-state,--as-needed -lstdc++ -Wl,--pop-state
    link "$@"
fi
compile "$@"
