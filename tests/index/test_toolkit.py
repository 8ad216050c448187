import pytest
from packaging.version import Version

from tests.support.session import open_index
from tests.support.wheels import X86_64
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.toolkit import lowest_version, toolkit_release
from tms_wheelkit.settings.keys import Settings

RUNTIME, NVJITLINK, OPENCL = "nvidia-cuda-runtime", "nvidia-nvjitlink", "nvidia-cuda-opencl"


@pytest.fixture
def index(server):
    """CUDA 13.77, which no catalogue knows. Its last release names a yanked runtime."""
    for release, build in (("13.77.0", "13.77.10"), ("13.77.1.0", "13.77.20"), ("13.77.2", "13.77.30")):
        pins = [f"{RUNTIME}=={build}.*", f"{NVJITLINK}<14,>={build}", f"{OPENCL}=={build}.*"]
        server.wheel(
            "cuda-toolkit",
            release,
            {},
            requires=[f"{pin}; extra == 'all'" for pin in pins],
            tag="py3-none-any",
        )
        server.wheel(RUNTIME, build, tag="py3-none-manylinux_2_28_aarch64", yanked=release == "13.77.2")
        server.wheel(NVJITLINK, build, tag="py3-none-manylinux_2_28_aarch64")
        server.wheel(OPENCL, build, tag=X86_64)
    with open_index(Settings(index_url=server.url)) as opened:
        yield opened


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cuda", "build"), [("13.77", "13.77.20"), ("13.77.0", "13.77.10"), ("13.77.2", "13.77.30")]
)
def test_a_new_minor_needs_only_the_index(index, cuda, build):
    release = toolkit_release(index, CudaVersion.parse(cuda), "aarch64")
    assert release.pins == {RUNTIME: Version(build), NVJITLINK: Version(build)}
    assert lowest_version(index, RUNTIME, CudaVersion.parse(cuda)) == Version("13.77.10")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cuda", "arch", "message"),
    [
        ("12.7", "aarch64", "unknown CUDA version 12.7; use one of 13.77$"),
        ("13.77.9", "aarch64", "use one of 13.77.0, 13.77.1, 13.77.2$"),
        ("13.77", "x86_64", "no CUDA 13.77 packages for x86_64"),
    ],
)
def test_an_unknown_release_lists_the_known(index, cuda, arch, message):
    with pytest.raises(SettingsError, match=message):
        toolkit_release(index, CudaVersion.parse(cuda), arch)


@pytest.mark.quick
def test_lower_bounds_of_known_minors_need_no_index(server):
    with open_index(Settings(index_url=server.url)) as index:
        assert lowest_version(index, RUNTIME, CudaVersion(13, 0, 2)) == Version("13.0.48")
        assert lowest_version(index, "nvidia-cufft-cu12", CudaVersion(12, 8)) == Version("11.3.3.41")
        assert lowest_version(index, "nvidia-nccl-cu13", CudaVersion(13, 0)) is None
    assert not server.requests


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
def test_the_published_13_0_2(arch):
    with open_index(Settings()) as index:
        pins = toolkit_release(index, CudaVersion(13, 0, 2), arch).pins
    assert [str(pins[name]) for name in (RUNTIME, "nvidia-nvvm", NVJITLINK)] == [
        "13.0.96",
        "13.0.88",
        "13.0.88",
    ]
    assert (OPENCL in pins) == (arch == "x86_64")
