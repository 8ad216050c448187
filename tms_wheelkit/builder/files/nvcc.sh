# Holds nvcc to the GPUs that were asked for, whatever the project's build passes.
# Set above: gpus and ptx (codes such as "90 100a"), three switches, and the function run_nvcc.

# The compile cache must see these flags, and they may name GPUs too.
set -f
set -- $NVCC_PREPEND_FLAGS "$@" $NVCC_APPEND_FLAGS
unset NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS

temporaries=--objdir-as-tempdir named= value= one_gpu= compiling= sources= lto= own_flags=
for argument do
    shift
    case $argument in
        *-compress-mode* | *-no-compress | *-compress=false*) compress= ;;
    esac
    case $value in
        keep) value=; case $argument in /dev/*) temporaries= ;; esac; set -- "$@" "$argument"; continue ;;
        drop) value=; continue ;;
        gpu) value=; named="$named $argument"; own_flags="$own_flags $argument"; continue ;;
    esac
    case $argument in
        -gencode | --generate-code | -arch | --gpu-architecture | -code | --gpu-code)
            value=gpu; own_flags="$own_flags $argument"; continue ;;
        -gencode[=\ ]* | --generate-code[=\ ]* | -arch[=\ ]* | --gpu-architecture=* | -code=* | --gpu-code=*)
            named="$named $argument"; own_flags="$own_flags $argument"; continue ;;
        -ccbin | --compiler-bindir) [ -n "$own_host_compiler" ] && value=drop && continue ;;
        -ccbin=* | --compiler-bindir=*) [ -n "$own_host_compiler" ] && continue ;;
        -t | --threads) [ -n "$WHEELKIT_NVCC_THREADS" ] && value=drop && continue ;;
        -t[0-9]* | -t=* | --threads=*) [ -n "$WHEELKIT_NVCC_THREADS" ] && continue ;;
        -Xcompiler | -Xlinker | -Xptxas | -Xnvlink | --compiler-options | --linker-options | -o) value=keep ;;
        -ptx | --ptx | -cubin | --cubin | -optix-ir | --optix-ir | -ltoir | --ltoir) one_gpu=1 ;;
        -c | --compile | -dc | --device-c) compiling=1 ;;
        -dlto | --dlink-time-opt) lto=1; continue ;;
        *.cu) sources=1 ;;
        -E | -M | -MM | --preprocess | -keep* | --keep* | -save-temps | --save-temps | -objtemp | --objdir-as-tempdir)
            temporaries= ;;
    esac
    set -- "$@" "$argument"
done
[ -n "$compress" ] && set -- --compress-mode=size "$@"
# As a variable, the number of threads is no part of the compile cache's key.
[ -n "$WHEELKIT_NVCC_THREADS" ] && export NVCC_APPEND_FLAGS="--threads=$WHEELKIT_NVCC_THREADS"

general= specific=
for word in $(IFS=' ,=[]"\'; echo $named); do
    case $word in
        lto_*) lto=1 ;;
    esac
    case $word in
        sm_*[0-9][af] | compute_*[0-9][af] | lto_*[0-9][af]) specific="$specific ${word#*_}" ;;
        sm_*[0-9] | compute_*[0-9] | lto_*[0-9]) general=1 ;;
    esac
done

kind=sm
if [ -z "$lto" ]; then
    :
elif [ -n "$one_gpu" ]; then
    set -- "$@" -dlto
elif [ -z "$device_runtime" ] || { [ -n "$sources" ] && [ -z "$compiling" ]; }; then
    # Link-time optimization needs the device runtime, and for a list of GPUs, a link step of its own.
    set -- "$@" -rdc=true
elif [ -n "$compiling" ]; then
    kind=lto
else
    set -- "$@" -dlto
fi

# Where the project asks for a GPU's own instructions (90a for 90), its code may not compile without them.
chosen=
for gpu in $gpus; do
    code=
    for other in $specific; do
        number=${other%?}
        case $other:$gpu in
            "$gpu:$gpu" | "${gpu}a:$gpu") code=$other; break ;;
            *f:101 | 101f:*) [ "$number" = "$gpu" ] && code=$other ;; # Thor in CUDA 12, a family of its own
            *f:*[0-9]) [ "${number%?}" = "${gpu%?}" ] && [ "$number" -le "$gpu" ] && code=$other ;;
        esac
    done
    [ -z "$code" ] && [ -n "$specific" ] && [ -z "$general" ] && continue
    flag=-gencode=arch=compute_${code:=$gpu},code=${kind}_$code
    case "$chosen " in
        *" $flag "*) ;;
        *) chosen="$chosen $flag" ;;
    esac
done
if [ -n "$general" ] || [ -z "$specific" ]; then
    for gpu in $ptx; do
        chosen="$chosen -gencode=arch=compute_$gpu,code=compute_$gpu"
    done
fi

# A .ptx or .cubin file is for one GPU, and a file written for other GPUs alone compiles for no others.
if [ -n "$one_gpu" ] || [ -z "$chosen" ]; then
    chosen=$own_flags
fi
# nvcc's usual temporary files have its process id in their names, and so would the object.
run_nvcc "$@" $chosen $temporaries
