"""Repair on published wheels with true faults."""

import pytest
from packaging.requirements import Requirement

from tests.support.broken_torch import broken_torch
from tests.support.downloads import download
from tests.support.installing import resolves, run_python
from tests.support.session import default_session
from tests.support.verifying import elf_in, header_values, repair, repaired_twice
from tms_wheelkit.analysis.torch_pins import PINS
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.runtime.load import installed

pytestmark = pytest.mark.real
MULTIPLIES = """
import platform, torch
a = torch.arange(64 * 64, dtype=torch.float64).reshape(64, 64)
assert (a @ a.T)[0, 0].item() == sum(n * n for n in range(64))
mapped = {line.split("site-packages/")[-1].strip() for line in open("/proc/self/maps") if "libcudart" in line}
print(platform.machine(), *mapped)
"""


def test_broken_torch_imports_and_multiplies_with_only_its_own_requirements(tmp_path):
    report, repaired = repair(broken_torch(), output_dir=tmp_path / "once", max_size="1GiB")
    # The range admits a cuSPARSE that a stale LD_LIBRARY_PATH can break, which only --link-mode rpath fixes.
    assert {f.subject for f in report.findings if f.severity != "note"} == {"libnvJitLink.so.13"}
    assert report.ok
    assert repaired.stat().st_size <= 1.005 * broken_torch().stat().st_size
    again, _ = repair(repaired, output_dir=tmp_path / "twice", max_size="1GiB")
    assert (again.wheels[0].changes, again.wheels[0].sha256) == ((), report.wheels[0].sha256)
    with installed(repaired, Platform("aarch64", PythonVersion(11)), default_session()) as site:
        answer = run_python(site, MULTIPLIES)
    assert (
        answer.stdout.splitlines()[-1] == "aarch64 nvidia/cu13/lib/libcudart.so.13"
    )  # after a warning of torch's


def test_torch_memory_saver_gets_its_tag_and_an_extra_for_each_cuda(tmp_path):
    wheel = download("torch-memory-saver", "3a34cfcecfe83c55dd17927dc17cc17ef6c3fb9e31a545ea2b34b6225f1dbaca")
    report, repaired = repair(wheel, output_dir=tmp_path, load=True)
    assert (report.ok, len(report.wheels[0].loaded)) == (True, 6)
    assert repaired.name.endswith("-manylinux_2_28_aarch64.whl")
    assert header_values(repaired, "Provides-Extra") == ["cu12", "cu13"]


def test_ctranslate2_keeps_the_rpath_that_its_inner_library_inherits(tmp_path):
    wheel = download("ctranslate2", "7653f1f22da29bbb0ba5704ac27b1a3fbde1f34b2b65a703dd20f7e2331eb03c")
    report, repaired = repair(wheel, output_dir=tmp_path, clear_execstack=True)
    assert report.ok
    assert elf_in(repaired, "ctranslate2/_ext.cpython-311-x86_64-linux-gnu.so").runpath is None
    # cuDNN 8 from pip would shut out every recent torch.
    assert not any(line.startswith("nvidia-cudnn") for line in header_values(repaired))


@pytest.mark.parametrize(
    ("project", "sha256", "torch"),
    [
        ("libucx-cu13", "e9699f91804388ebc8b983c24e5bd8493eed769536fd6f93db523d2eb8f26f9a", "torch==2.14.1"),
        ("cumm-cu126", "e1d8f5bb92ddde9b914376c58916434a6f8c615ca6783c9e0d447f6e64386192", "torch==2.10.0"),
    ],
)
def test_a_repaired_wheel_still_resolves_beside_torch(tmp_path, project, sha256, torch):
    report, repaired = repaired_twice(download(project, sha256), output_dir=tmp_path)
    assert report.ok
    assert any(line.startswith("nvidia-cuda-runtime") for line in header_values(repaired))
    pins = resolves(repaired, torch, python="3.11").split()
    assert torch in pins
    assert any(pin.startswith("nvidia-cudnn") for pin in pins)


def test_torchmonarch_keeps_torch_optional(tmp_path):
    wheel = download("torchmonarch", "3febc44f5361841e857992e35967ccca70463ea4232aaf71dbd1058ef876369a")
    report, repaired = repair(wheel, output_dir=tmp_path)
    assert (report.ok, header_values(repaired)) == (True, header_values(wheel))


@pytest.mark.parametrize("torch", PINS)
def test_the_pins_that_are_kept_for_offline_runs_are_torchs(torch):
    wanted, platform = [Requirement(f"torch=={torch}")], Platform("x86_64", PythonVersion(11))
    installed = resolve(default_session().index, wanted, platform).installed
    assert set(PINS[torch].split()) <= {f"{each.name}=={each.version}" for each in installed}
