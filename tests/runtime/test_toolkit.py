"""The CUDA toolkit that is assembled in the cache."""

import re
import subprocess
import sys

import pytest

from tests.support.session import default_session, open_index
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.toolkit import provision_cuda
from tms_wheelkit.settings.keys import Settings

KERNEL = """
#include <cuda.h>
#include <nvml.h>
#include <cuda/std/array>
__global__ void kernel(int* p) { *p = cuda::std::array<int, 1>{CUDA_VERSION}[0]; }
int main() { return cuMemcpyHtoD(0, nullptr, 0) + cuStreamSynchronize(0) + nvmlInit(); }
"""


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def compile_kernel(tmp_path, arch, version):
    cuda = provision_cuda(arch, CudaVersion.parse(version), default_session())
    compilers = provision_compilers(arch, default_session())
    (tmp_path / "kernel.cu").write_text(KERNEL)
    flags = (
        "-ccbin",
        compilers.cxx,
        "-arch=sm_90",
        "-rdc=true",
        "-lcudart_static",
        "--default-stream=per-thread",
        "-lcuda",
        "-lnvidia-ml",
    )
    output(cuda.nvcc, *flags, "kernel.cu", "-o", "program", cwd=tmp_path)
    assert f"release {version}," in output(cuda.nvcc, "--version")
    assert 90 in cuda.gpu_codes
    assert "[libcuda.so.1]" in output(compilers.readelf, "-d", tmp_path / "program")


@pytest.mark.parametrize("version", ["12.8", "13.0"])
def test_nvcc_links_against_the_drivers_stubs(tmp_path, version):
    compile_kernel(tmp_path, "aarch64", version)


@pytest.mark.real
def test_every_toolkit_on_the_index_compiles(tmp_path):
    with open_index(Settings()) as index:
        versions = {
            file.version.release[:2] for file in index.files("cuda-toolkit") if not file.version.is_prerelease
        }
    buildable = sorted(version for version in versions if version >= (12, 8))
    assert buildable[:3] == [(12, 8), (12, 9), (13, 0)]
    for major, minor in buildable:
        compile_kernel(tmp_path, "aarch64", f"{major}.{minor}")


def test_a_warm_toolchain_needs_neither_rattler_nor_requests():
    code = """
import sys
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import PythonVersion
from tests.support.session import default_session
from tms_wheelkit.runtime import compilers, python, toolkit
compilers.provision_compilers("aarch64", default_session())
python.provision_python("aarch64", PythonVersion.running(), default_session())
toolkit.provision_cuda("aarch64", CudaVersion(13, 0), default_session())
print(*sys.modules)
"""
    output(sys.executable, "-c", code)
    assert not re.search(r"\b(rattler|requests)\b", output(sys.executable, "-c", code))
