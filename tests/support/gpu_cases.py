"""Libraries built by nvcc in many ways, each with what a launch on sm_90 does (see tests/on_gpu)."""

import functools
import subprocess
import tempfile
from pathlib import Path

from tests.support.binaries import compilers
from tests.support.session import default_session
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.runtime.toolkit import provision_cuda

_OUTPUT = tempfile.TemporaryDirectory(prefix="wheelkit-kernels-")
_SOURCE = """
__global__ void kernel_NAME() {}
extern "C" int launch_NAME() {
    kernel_NAME<<<1, 1>>>();
    int error = cudaGetLastError();
    return error ? error : cudaDeviceSynchronize();
}
"""


def code(*targets):
    """-gencode flags for targets such as sm_90a and compute_80."""
    return tuple(f"-gencode=arch=compute_{target.partition('_')[2]},code={target}" for target in targets)


# The nvcc flags of each source file, and the support on sm_90.
CASES = {
    "cubin": ([code("sm_90")], "native"),
    "specific-cubin": ([code("sm_90a")], "native"),
    "relocatable-cubin": ([(*code("sm_90"), "-rdc=true")], "native"),
    "older-ptx": ([code("compute_75")], "jit"),
    "specific-ptx": ([code("compute_90a")], "jit"),
    "relocatable-ptx": ([(*code("sm_80", "compute_80"), "-rdc=true")], "jit"),
    "older-cubin": ([code("sm_89")], "unsupported"),
    "newer-code": ([code("sm_100", "compute_100")], "unsupported"),
    "other-families": ([code("sm_100a", "sm_120f")], "unsupported"),
    "one-file-left-out": ([code("sm_90"), code("sm_80")], "partial"),
}


@functools.cache
def kernel_library(*flags_by_file, arch="aarch64", cuda=CudaVersion(13, 0), source=_SOURCE):  # noqa: B008
    """A library with the functions launch_0, launch_1, ..., one for each set of flags."""
    folder = Path(tempfile.mkdtemp(dir=_OUTPUT.name))
    nvcc = [
        provision_cuda(arch, cuda, default_session()).nvcc,
        "-ccbin",
        compilers(arch).cxx,
        "-Xcompiler=-fPIC",
    ]
    for number, flags in enumerate(flags_by_file):
        (folder / f"{number}.cu").write_text(source.replace("NAME", str(number)))
        subprocess.run([*nvcc, *flags, "-c", f"{number}.cu"], cwd=folder, check=True)
    objects = sorted(folder.glob("*.o"))
    subprocess.run(
        [*nvcc, *flags_by_file[0], "-shared", "-cudart=shared", "-o", "k.so", *objects],
        cwd=folder,
        check=True,
    )
    return folder / "k.so"
