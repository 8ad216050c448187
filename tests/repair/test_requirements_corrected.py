"""Repair corrects requirements that cannot work."""

import pytest
from packaging.requirements import Requirement

from tests.support.binaries import library
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    cuda_wheel,
    header_values,
    provider,
    repair,
)
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.repair import markers

LINUX = 'platform_system == "Linux"'
X86, ARM = 'platform_machine == "x86_64"', 'platform_machine == "aarch64"'


def lines_after(wheel, **settings):
    """Requires-Dist of a sound result that a second repair leaves alone."""
    report, repaired = repair(wheel, **settings)
    assert report.ok, report.findings
    assert repair(repaired, **settings)[0].wheels[0].changes == ()
    return header_values(repaired)


def test_a_block_of_nvidias_lines_is_widened_whole(tmp_path):
    block = ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-nvrtc==13.0.88", "nvidia-nvjitlink==13.0.88"]
    only_there = [f"{line}; {LINUX} and {X86}" for line in ("nvidia-cuda-opencl", "six")]
    wheel = cuda_wheel(tmp_path, requires=[f"{line}; {LINUX} and {X86}" for line in block] + only_there)
    assert lines_after(wheel) == [f"{line}; {LINUX}" for line in block] + only_there


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([f"dep; {X86}", RUNTIME], [f"dep; {LINUX}", RUNTIME]),
        (["dep", f"nvidia-cuda-runtime==13.0.96; {X86}"], ["dep", f"nvidia-cuda-runtime==13.0.96; {LINUX}"]),
        (["dep"], ["dep", RUNTIME]),
    ],
)
def test_what_a_requirements_library_links_is_required_too(tmp_path, before, after):
    provider(tmp_path, files={"dep/lib/libdep.so.1": library("libdep.so.1", needs=[CUDART])})
    wheel = cuda_wheel(tmp_path, needs=["libdep.so.1"], runpath=None, requires=before)
    assert lines_after(wheel, find_links=str(tmp_path / "index")) == after


@pytest.mark.parametrize(
    ("needs", "line", "added"),
    [
        (CUDART, "cuda-toolkit[cudart]==12.8.1", "nvidia-cuda-runtime>=13.0,<14"),
        ("libcudart.so.12", "nvidia-cuda-runtime-cu12==12.1.105", "nvidia-cuda-runtime-cu12>=12.0,<13"),
    ],
)
def test_a_line_that_fits_only_the_other_architecture_stays_its_own(tmp_path, needs, line, added):
    wheel = cuda_wheel(tmp_path, needs=[needs], requires=[f"{line}; {X86}"])
    assert lines_after(wheel) == [f"{line}; {X86}", f"{added}; {LINUX} and {ARM}"]


@pytest.mark.quick
@pytest.mark.parametrize(
    "marker",
    [
        'platform_machine != "aarch64"',
        'platform_machine in "x86_64 AMD64"',
        f'{LINUX} and {X86} or platform_system == "Windows" and platform_machine == "AMD64"',
    ],
)
def test_a_widened_marker_still_holds_on_windows(marker):
    arm = Platform("aarch64", PythonVersion(12))
    line = markers.widened(Requirement(f"dep; {marker}"), arm)
    assert marker_applies(line, arm) and marker_applies(line, Platform("x86_64", arm.python))
    assert line.marker.evaluate({"platform_system": "Windows", "platform_machine": "AMD64"})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc>=13.0,<14"),
        ("nvidia-cuda-nvrtc-cu13", "nvidia-cuda-nvrtc>=13.0,<14"),
        ("nvidia-cuda-nvrtc<13", "nvidia-cuda-nvrtc>=13.0,<14"),
        ("nvidia-cuda-cccl-cu12", "nvidia-cuda-cccl>=13.0,<14"),
        ("nvidia-nccl-cu12==2.28.9", "nvidia-nccl-cu13==2.28.9"),
        ("nvidia-nccl-cu12==2.20.5", "nvidia-nccl-cu13>=2.27.7,<3"),
    ],
)
def test_the_range_of_a_replaced_package_that_nothing_links(tmp_path, before, after):
    assert lines_after(cuda_wheel(tmp_path, requires=[RUNTIME, before])) == [RUNTIME, after]


@pytest.mark.parametrize("line", ["nvidia-nvtx-cu12", "nvidia-nvtx-cu12==12.9.79"])
def test_a_line_that_installs_a_version_without_the_library_is_capped(tmp_path, line):
    wheel = cuda_wheel(tmp_path, needs=["libnvToolsExt.so.1"], requires=[line])
    assert lines_after(wheel, cuda="12.8") == ["nvidia-nvtx-cu12>=12.8,<12.9"]
