# What the compile cache takes for nvcc. Its key comes from `nvcc -E`, which shows the first GPU's pass alone,
# so that question is answered with the text of every pass: each GPU's and the host's.
# Set above: cuda_home, and the function run_nvcc.

case ${WHEELKIT_KEYING:+" $* "} in
    *" -E "*) ;;
    *) run_nvcc "$@" ;;
esac
for argument do
    shift
    [ "$argument" = -E ] || [ "$argument" = --objdir-as-tempdir ] || set -- "$@" "$argument"
done
WHEELKIT_PASSES=$(mktemp) || exit
export WHEELKIT_PASSES
trap 'rm -f "$WHEELKIT_PASSES"' EXIT
# -M preprocesses for every pass. With threads, they would come in any order.
unset NVCC_APPEND_FLAGS
(run_nvcc "$@" -M -o /dev/null) || exit
# Empty where the project got another host compiler past us. A failure here makes the cache stand aside.
[ -s "$WHEELKIT_PASSES" ] || exit
cat "$WHEELKIT_PASSES"
# What decides the object and is in no pass: nvcc's parts, and the flags that it takes from variables.
cd "$cuda_home" && stat -Lc '%n %s %Y' bin/nvcc-real bin/ptxas bin/fatbinary bin/cudafe++* nvvm/bin/* nvvm/libdevice/* include/crt/* && cat bin/nvcc.profile
echo "$PTXAS_FLAGS|$CUDAFE_FLAGS|$OPENCC_FLAGS|$NVVM_FLAGS|$CICC_PATH|$NVVMIR_LIBRARY_DIR"
