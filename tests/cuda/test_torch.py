import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit.cuda import torch
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.versions import CudaVersion

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("line", "cuda"),
    [
        ("cuda: Optional[str] = '13.0'", CudaVersion(13, 0)),
        ('cuda = "12.8"', CudaVersion(12, 8)),
        ("cuda: Optional[str] = None", None),
    ],
)
def test_an_installed_torch_is_read_without_importing_it(tmp_path, line, cuda):
    assert torch.installed_torch(tmp_path) is None
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.11.0'\n{line}\nhip = '6.4'\n")
    assert torch.installed_torch(tmp_path) == torch.InstalledTorch("2.11.0", cuda)


@pytest.mark.parametrize(
    ("version", "requires", "cuda"),
    [
        ("2.9.0+cu129", ["nvidia-cuda-runtime-cu12==12.8.90"], CudaVersion(12, 9)),
        ("2.9.0", ["nvidia-cudnn-cu12==9.10", "nvidia-cuda-runtime-cu12==12.8.90"], CudaVersion(12, 8)),
        ("2.11.0", ["cuda-toolkit[cudart]==13.0.2"], CudaVersion(13, 0)),
        ("2.11.0+cpu", ["sympy>=1.13"], None),
    ],
)
def test_the_cuda_of_a_release(version, requires, cuda):
    assert torch.cuda_of_release(Version(version), map(Requirement, requires)) == cuda


def test_gpus_as_torch_spells_them():
    gpus = [GpuTarget(90, "a"), GpuTarget(100, "f"), GpuTarget(100), GpuTarget(120, ptx=True)]
    assert torch.arch_list(gpus) == "9.0a;10.0;12.0+PTX"


@pytest.mark.parametrize(
    ("label", "minor"),
    [
        ("cu130torch2.11", (2, 11)),
        ("torch2.9.1cxx11abiTRUE", (2, 9)),
        ("torch_2.9", (2, 9)),
        ("torch29.cu128", (2, 9)),
        ("pt29cu128", (2, 9)),
        ("pt210cu130", (2, 10)),
        ("pt2.7.0cu128", (2, 7)),
        ("torch270cu128", None),
        ("torch211cu121", None),
        ("torch2100cu130", None),
        ("pt251cu124", None),
        ("opt12", None),
        ("cu130", None),
    ],
)
def test_a_label_names_a_torch_only_where_it_has_one_reading(label, minor):
    assert torch.minor_in_label(Version(f"1.0+{label}")) == minor


@pytest.mark.parametrize(
    ("line", "named", "is_admitted"),
    [
        ("torch==2.9.1", "2.9", True),
        ("torch>=2.9.1,<2.9.2", "2.9", True),
        ("torch==2.9.1", "2.9.0", False),
        ("torch==2.9.1", "2.10", False),
    ],
)
def test_a_minor_release_means_any_of_its_patches(line, named, is_admitted):
    assert torch.allows_torch_version([Requirement(line)], named) == is_admitted
