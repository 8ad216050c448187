"""Python 3.15's wheels are checked everywhere, and built and loaded where the channel has its interpreter."""

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli
from tests.support.projects import build, tiny_project
from tests.support.verifying import found, local_index, verify
from tests.support.wheels import make_wheel
from tms_wheelkit.analysis.target import is_for_one_python
from tms_wheelkit.runtime.conda import PackageSet
from tms_wheelkit.wheel.read import read_wheel

PLATFORM = "manylinux_2_28_aarch64"


@pytest.mark.parametrize(
    ("tag", "suffix", "imports"),
    [
        ("cp315-cp315", "cpython-315-aarch64-linux-gnu", True),
        ("cp315-cp315t", "cpython-315t-aarch64-linux-gnu", True),
        ("cp315-cp315t", "abi3", False),
        ("cp315-abi3", "abi3-aarch64-linux-gnu", True),
        ("cp314-abi3", "abi3-aarch64-linux-gnu", False),
        ("cp314-abi3", "cpython-314-aarch64-linux-gnu", False),
        ("cp315-abi3.abi3t", "abi3t", True),
        ("cp315-abi3.abi3t", "abi3", False),
    ],
)
def test_suffixes(tmp_path, tag, suffix, imports):
    wheel = make_wheel(tmp_path, {f"demo/_C.{suffix}.so": module()}, tag=f"{tag}-{PLATFORM}")
    assert bool(found(verify(wheel), "python-abi")) is not imports


@pytest.mark.quick
@pytest.mark.parametrize(("tag", "is_one"), [("cp315-cp315", True), ("cp315-abi3", False)])
def test_an_abi3_wheel_is_for_later_pythons_too(tmp_path, tag, is_one):
    assert is_for_one_python(read_wheel(make_wheel(tmp_path, {}, tag=f"{tag}-{PLATFORM}"))) is is_one


@pytest.mark.quick
@pytest.mark.parametrize("tag", ["cp315-cp315", "cp315-cp315t", "cp315-abi3", "cp315-abi3.abi3t"])
def test_requirements_are_resolved_for_it(tmp_path, tag):
    make_wheel(tmp_path / "index", {"dep.py": "x = 1"}, name="dep", tag="py3-none-any")
    requires = ['dep; python_version == "3.15"', 'absent; python_version != "3.15"']
    wheel = make_wheel(tmp_path, {"demo.py": ""}, tag=f"{tag}-{PLATFORM}", requires=requires)
    assert not found(verify(wheel, **local_index(tmp_path)))


@pytest.fixture
def channel_without_it(monkeypatch):
    absent = PackageSet("linux-aarch64", ("python 3.99.*",))
    monkeypatch.setattr("tms_wheelkit.runtime.python.python_set", lambda arch, python: absent)


def test_without_an_interpreter_a_load_that_was_asked_for_fails(tmp_path, channel_without_it):
    report = verify(make_wheel(tmp_path, {"demo/_C.so": module()}, tag=f"cp315-cp315-{PLATFORM}"), load=True)
    assert not report.ok and "conda-forge has no Python 3.15 for aarch64" in report.findings[0].message


def test_without_an_interpreter_a_build_suggests_a_container(tmp_path, channel_without_it):
    target = ("--arch", "aarch64", "--python", "3.15")
    result = call_cli("build", tiny_project(tmp_path / "tiny"), *target, "-o", tmp_path / "out")
    assert result.returncode == 2 and "Building" not in result.stderr
    assert "no Python 3.15 for aarch64" in result.stderr and "--backend container" in result.stderr


@pytest.mark.real
def test_it_is_built_loaded_and_tested_for_x86_64(tmp_path):
    check = "python -c 'import sys, tiny._C; assert sys.version_info[:2] == (3, 15)'"
    target = ("--arch", "x86_64", "--python", "3.15", "--test-command", check)
    (wheel,) = build(tiny_project(tmp_path / "tiny"), *target, output=tmp_path / "out").report["wheels"]
    assert "-cp315-cp315-" in wheel["path"] and wheel["loaded"]


@pytest.mark.parametrize("suffix", ["abi3", "abi3-aarch64-linux-gnu", "abi3t-aarch64-linux-gnu"])
def test_the_init_function_is_checked_under_each_suffix(tmp_path, suffix):
    files = {"demo/__init__.py": "from . import _C", f"demo/_C.{suffix}.so": library()}
    report = verify(make_wheel(tmp_path, files, tag=f"cp315-abi3-{PLATFORM}"))
    assert found(report, "python-abi") == {("error", f"demo/_C.{suffix}.so", "PyInit__C")}
