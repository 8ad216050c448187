import pytest
from packaging.requirements import Requirement

from tests.support.wheels import make_wheel
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.requirements import (
    check_installed_torch,
    merged_requirements,
    resolve_build_requirements,
)
from tms_wheelkit.builder.source import nvidia_packages
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError, WheelkitError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.scan.cuda_source import source_files
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick


def job(cuda="13.0"):
    return Job("aarch64", CudaVersion.parse(cuda), PythonVersion(12))


def test_the_users_requirements_win_and_markers_are_the_targets():
    declared = ["Torch>=2.12", "wheel", "mkl; platform_machine == 'x86_64'", "tomli; python_version < '3.12'"]
    merged = merged_requirements(declared, ["torch==2.11.0", "numpy"], job())
    assert list(map(str, merged)) == ["numpy", "torch==2.11.0", "wheel"]


@pytest.mark.parametrize("text", ["[build-system", "[build-system]\nrequires = 'torch'", "build-system = 1"])
def test_a_bad_pyproject_is_explained(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(WheelkitError, match=r"project's|not valid TOML"):
        read_project(tmp_path)


@pytest.fixture
def choose(tmp_path):
    for version, requires in {
        "2.7.0": ['nvidia-cuda-runtime-cu12==12.6.77; platform_machine == "x86_64"'],
        "2.8.0+cu128": [],
        "2.11.0+cu129": [],
        "2.11.0": ['cuda-toolkit[cublas,cudart]==13.0.2; platform_system == "Linux"'],
        "2.12.0": ["cuda-toolkit[cudart]==13.2.1"],
    }.items():
        make_wheel(tmp_path, {"torch.py": "1"}, name="torch", version=version, requires=requires)
    for version in ("13.0.2", "13.2.1"):
        make_wheel(tmp_path, {"kit.py": "1"}, name="cuda-toolkit", version=version, tag="py3-none-any")

    def chosen(requirement, cuda):
        with open_session(Settings(no_index=True, find_links=[str(tmp_path)])) as session:
            platform = Platform("aarch64", PythonVersion(12))
            wheels = resolve_build_requirements(
                [Requirement(requirement)], job(cuda), platform, session.index
            ).wheels
        return next(str(file.version) for file in wheels if file.name == "torch")

    return chosen


@pytest.mark.parametrize(
    ("cuda", "version"),
    [("13.0", "2.11.0"), ("13.1", "2.12.0"), ("12.8", "2.8.0+cu128"), ("12.9", "2.11.0+cu129")],
)
def test_an_unpinned_torch_is_the_newest_for_the_builds_cuda(choose, cuda, version):
    assert choose("torch<2.13", cuda) == version


@pytest.mark.parametrize(
    ("requirement", "cuda", "message"),
    [
        ("torch===2.11.0", "12.8", "needs CUDA 13.0, and this build is for CUDA 12.8; use --cuda 13.0"),
        ("torch===2.11.0", "13.1", "needs CUDA 13.0"),
        ("torch<2.8", "12.8", "torch 2.7.0 for aarch64 was built without CUDA"),
        ("torch==1.0", "13.0", "no wheel of torch==1.0 for aarch64"),
    ],
)
def test_a_torch_that_does_not_fit_is_explained(choose, requirement, cuda, message):
    with pytest.raises(SettingsError, match=message):
        choose(requirement, cuda)


@pytest.mark.parametrize(("cuda", "message"), [("None", "without CUDA"), ("'12.6'", "needs CUDA 12.6")])
def test_an_installed_torch_is_judged_by_its_own_word(tmp_path, cuda, message):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.7.0'\ncuda: Optional[str] = {cuda}\n")
    with pytest.raises(SettingsError, match=message):
        check_installed_torch(tmp_path, job())


def test_nvidias_packages_are_found_in_the_source(tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/unbuilt.cu").write_text("#include <cudnn.h>\n")
    (tmp_path / "a.cu").write_text(
        '#include <cuda_runtime.h>\n # include "curand_kernel.h"\n// #include <cusparse.h>'
    )
    (tmp_path / "CMakeLists.txt").write_text("target_link_libraries(a CUDA::cudart CUDA::cufft_static)")
    (tmp_path / "setup.py").write_text("libraries = ['nvrtc', 'cuda', 'custom']")
    found = nvidia_packages.packages_in_source(source_files(tmp_path), job("12.8"))
    assert found == {"nvidia-curand-cu12", "nvidia-cufft-cu12", "nvidia-cuda-nvrtc-cu12"}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("a.h:3:10: fatal error: cublas_v2.h: No such file or directory", {"nvidia-cublas"}),
        ("ld: cannot find -lcusolver: No such file or directory", {"nvidia-cusolver"}),
        ('Target "a" links to:\n\n    CUDA::nvjpeg\n\n  but the target was not found.', {"nvidia-nvjpeg"}),
        ("Could NOT find NCCL (missing: NCCL_LIBRARY)", {"nvidia-nccl-cu13"}),
        ("a.c:1:10: fatal error: x86intrin.h: No such file or directory", set()),
    ],
)
def test_a_failure_names_the_package_that_it_lacks(output, expected):
    assert nvidia_packages.packages_in_failure(output, job()) == expected
