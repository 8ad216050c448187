"""Wheels of one release get one list of requirements."""

import pytest
from packaging.requirements import Requirement

from tests.support.binaries import module
from tests.support.cli import call_cli
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    cuda_wheel,
    found,
    header_values,
    verify,
)
from tests.support.wheels import X86_64, make_wheel
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.platforms import ARCHES, PythonVersion
from tms_wheelkit.repair.draft import PlannedRequirements
from tms_wheelkit.repair.release_requirements import WheelRequirements, merge_requirements

X86 = 'platform_machine == "x86_64"'


def shared_list(folder):
    assert call_cli("repair", folder, "-o", folder / "out").returncode == 0
    assert not found(verify(folder / "out"), "release-inconsistent")
    return header_values(next((folder / "out").iterdir()))


def test_an_abi3_wheel_keeps_its_lines_on_every_python(tmp_path):
    cuda_wheel(tmp_path, tag="cp312-abi3-manylinux_2_28_aarch64")
    cuda_wheel(tmp_path, tag="cp311-cp311-manylinux_2_28_aarch64", needs=[], runpath=None, requires=())
    assert shared_list(tmp_path) == [f'{RUNTIME} and python_version != "3.11"']


@pytest.mark.quick
@pytest.mark.parametrize("having", range(1, 2**5))
def test_each_wheel_keeps_exactly_its_own_lines(having):
    """`having` has a bit for each wheel."""
    line = Requirement("dep")
    platforms = [Platform(arch, PythonVersion(minor)) for minor in (11, 12, 13) for arch in ARCHES][:5]
    lists = [[line] * (having >> at & 1) for at in range(len(platforms))]
    wheels = [
        WheelRequirements(p, True, frozenset(), PlannedRequirements(own, []))
        for p, own in zip(platforms, lists, strict=True)
    ]
    [shared] = merge_requirements(wheels).lines
    assert [marker_applies(shared, platform) for platform in platforms] == list(map(bool, lists))


def test_a_hidden_placeholder_becomes_one_line_for_both_architectures(tmp_path):
    requires = [f"nvidia-cuda-runtime-cu13; {X86}"]
    cuda_wheel(tmp_path, requires=requires)
    make_wheel(tmp_path, {"demo/_C.so": module(needs=[CUDART], arch="x86_64")}, tag=X86_64, requires=requires)
    assert shared_list(tmp_path) == [RUNTIME]


def test_a_pure_fallback_wheel_gets_the_list_too(tmp_path):
    cuda_wheel(tmp_path, requires=())
    make_wheel(tmp_path, {"demo/__init__.py": ""}, tag="py3-none-any")
    assert shared_list(tmp_path) == [RUNTIME]


def test_a_refused_wheel_adds_nothing_to_the_list(tmp_path):
    wheels = [cuda_wheel(tmp_path / n, needs=[f"libcudart.so.{n}"], requires=()) for n in ("13", "12")]
    assert call_cli("repair", *wheels, "-o", tmp_path / "out").returncode == 2
    assert header_values(tmp_path / "out" / wheels[0].name) == [RUNTIME]
