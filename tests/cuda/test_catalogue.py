import io
import zipfile

import pytest
from elftools.elf.elffile import ELFFile
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.session import open_index
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index import contents
from tms_wheelkit.index.model import Listing, Platform
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.settings.keys import Settings


def names(packages):
    return [package.name for package in packages]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("soname", "packages", "major"),
    [
        ("libcudart.so.13", ["nvidia-cuda-runtime"], 13),
        ("libcudart.so.11.0", ["nvidia-cuda-runtime-cu11"], 11),
        ("libcufft.so.12", ["nvidia-cufft"], 13),
        ("libcufft.so.11", ["nvidia-cufft-cu12"], 12),
        ("libcusparse.so.12", ["nvidia-cusparse", "nvidia-cusparse-cu12"], None),
        ("libnccl.so.2", ["nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"], None),
        ("libnvvm.so.4", ["nvidia-nvvm"], None),
        ("libnvrtc-builtins.so.13.77", ["nvidia-cuda-nvrtc"], 13),
        ("libnvpl_blas_core.so.0", ["nvpl-blas"], None),
        ("libcudart.so", [], None),
        ("libcuda.so.1", [], None),
        ("libOpenCL.so.1", [], None),
    ],
)
def test_who_ships_a_soname(soname, packages, major):
    assert (names(catalogue.packages_for_library(soname)), catalogue.cuda_major_of(soname)) == (
        packages,
        major,
    )


@pytest.mark.quick
def test_nvidias_libraries_the_drivers_and_their_look_alikes():
    nvidia = {"libcudart.so", "libcudart.so.10.2", "libnvrtc-builtins.so.14.1", "libnppig.so.13"}
    driver = {"libcuda.so", "libcuda.so.580.65.06", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"}
    driver |= {"libnvcuvid.so.1", "libnvidia-encode.so.1", "libnvoptix.so.1"}
    others = {
        "libcurl.so.4",
        "libcudf.so",
        "libcheckpoint.so",
        "libcudart",
        "libcudart.so.py",
        "libnvme.so.1",
    }
    assert set(filter(catalogue.is_nvidia_library, nvidia | driver | others)) == nvidia
    assert set(filter(catalogue.is_driver_library, nvidia | driver | others)) == driver


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file_name", "soname"),
    [
        ("libcudart.3eda8113.so.13", "libcudart.so.13"),
        ("libnvjpeg-1fcab983.so.13.1.0.59", "libnvjpeg.so.13"),
        ("libcudnn-463fd6d5-463fd6d5.so.9.1.0", "libcudnn.so.9"),
        ("libnvrtc-builtins-6c5639ce.so.12.8.93", "libnvrtc-builtins.so.12.8"),
        ("libcudart-d0da41ae.so.11.8.89", "libcudart.so.11.0"),
        ("libnvrtc-672ee683.so.11.8.89", "libnvrtc.so.11.2"),
        ("libnvshmem_host.so.3.9.1", "libnvshmem_host.so.3"),
        ("libcuda-0a1b2c3d.so.580.65.06", "libcuda.so.1"),
        ("libcublas.so.12", "libcublas.so.12"),
        ("libcudart-0a1b2c3d.so.10.2.89", None),
        ("libgomp-a34b3233.so.1.0.0", None),
    ],
)
def test_unmangle(file_name, soname):
    assert catalogue.unmangle(file_name) == soname


@pytest.mark.quick
def test_real_names():
    assert catalogue.package_behind_placeholder("NVIDIA_cuda_runtime_cu13") == "nvidia-cuda-runtime"
    assert catalogue.package_behind_placeholder("nvidia-cublas-cu116") == "nvidia-cublas-cu11"
    for name in ("nvidia-nccl-cu13", "nvidia-cublas", "nvidia-nvvm-cu12", "rmm-cu13"):
        assert catalogue.package_behind_placeholder(name) is None


@pytest.mark.quick
def test_ranges_and_folders():
    def allowed(name, soname, *versions):
        return list(catalogue.package_named(name).version_range(soname).filter(versions))

    assert allowed("nvidia-nvtx-cu12", "libnvToolsExt.so.1", "12.8.90", "12.9.19") == ["12.8.90"]
    assert allowed("nvidia-cuda-runtime", "libcudart.so.13", "0.0.1", "13.99", "14.0") == ["13.99"]
    assert allowed("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.13.77", "13.77.1", "13.78") == ["13.77.1"]
    assert catalogue.package_named("nvidia-cusparselt-cu13").folders == (
        "nvidia/cu13/lib",
        "nvidia/cusparselt/lib",
    )
    assert {package.component for package in catalogue.packages_for_library("libcurand.so.10")} == {"curand"}


@pytest.mark.quick
def test_headers_and_link_names():
    assert names(catalogue.packages_for_header("cublas_v2.h", 12)) == ["nvidia-cublas-cu12"]
    assert names(catalogue.packages_for_header("thrust/system/cuda/memory.h", 13)) == ["nvidia-cuda-cccl"]
    assert names(catalogue.packages_for_header("device/kernel.h", 13)) == []
    assert names(catalogue.packages_for_link_name("cudart_static", 13)) == ["nvidia-cuda-runtime"]
    assert names(catalogue.packages_for_link_name("cuda", 13)) == []


@pytest.mark.quick
def test_facts_follow_the_version():
    nvrtc = catalogue.package_named("nvidia-cuda-nvrtc")
    old = nvrtc.library_facts("libnvrtc.so.13", "aarch64", Version("13.0.88"))
    assert (old.search_path, "libnvrtc-builtins.so.13.0" in old.dlopen_names) == ((), True)
    assert (
        "libnvrtc-builtins.so.13.77"
        in nvrtc.library_facts("libnvrtc.so.13", "aarch64", Version("13.77")).dlopen_names
    )


@pytest.mark.quick
def test_every_library_of_cuda_12_and_later_has_facts():
    for package in (package for package in catalogue.packages().values() if package.cuda_major != 11):
        for soname in package.sonames:
            assert any(package.library_facts(soname, arch) for arch in package.arches), (package.name, soname)


def check_against_the_wheel(line, arch):
    """pyelftools reads the published libraries, so that our reader is not its own reference."""
    requirement = Requirement(line)
    package = catalogue.package_named(requirement.name)
    with open_index(Settings()) as index:
        file = index.best_wheel(requirement, Platform(arch, PythonVersion(12)))
        members = index.read_archive(file, zipfile.ZipFile.namelist)
        paths = [path for path in members if path.rpartition("/")[2] in package.sonames]
        assert paths
        for path in paths:
            folder, _, soname = path.rpartition("/")
            data = index.read_archive(file, lambda archive, path=path: archive.read(path))
            tags = list(next(ELFFile(io.BytesIO(data)).iter_segments("PT_DYNAMIC")).iter_tags())
            facts = package.library_facts(soname, arch, file.version) or Elf(machine=arch, kind="library")
            for tag in ("rpath", "runpath"):
                real = [getattr(each, tag) for each in tags if hasattr(each, tag)]
                assert ":".join(real) == ":".join(getattr(facts, tag) or ()), (soname, tag)
            needed = [each.needed for each in tags if hasattr(each, "needed")]
            assert set(filter(catalogue.is_nvidia_library, needed)) == set(
                filter(catalogue.is_nvidia_library, facts.needed)
            )
            assert folder in package.folders
            assert file.version in package.version_range(soname)


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize(
    "line", ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cufile==1.15.1.6"]
)
def test_small_packages_are_as_published(line, arch):
    check_against_the_wheel(line, arch)


@pytest.mark.real
@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize(
    "line",
    [
        "nvidia-cublas==13.1.0.3",
        "nvidia-cuda-nvrtc==13.0.88",
        "nvidia-cudnn-cu13==9.19.0.56",
        "nvidia-cufft==12.0.0.61",
        "nvidia-cusolver==12.0.4.66",
        "nvidia-cusparse-cu12==12.5.8.93",
        "nvidia-cusparselt-cu13==0.8.0",
        "nvidia-nccl-cu13==2.28.9",
        "nvidia-nvshmem-cu13==3.4.5",
    ],
)
def test_large_packages_are_as_published(line, arch):
    check_against_the_wheel(line, arch)


@pytest.mark.real
@pytest.mark.parametrize("name", catalogue.packages())
def test_the_offline_snapshot_is_as_published(name):
    known = Listing(name, [contents.built_in_releases(name)], complete=False)
    with open_index(Settings()) as index:
        published = {file.filename: file for file in index.files(name)}
        for file in known.files(known.versions[0]) + known.files(known.versions[-1]):
            metadata, layout = contents.built_in_contents(file)
            assert metadata.requires == index.metadata(published[file.filename]).requires
            assert layout.libraries.keys() == index.layout(published[file.filename]).libraries.keys()
