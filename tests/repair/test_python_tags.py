"""Repair narrows the Python and ABI tags to what a wheel's modules allow."""

import pytest

from tests.support.binaries import module
from tests.support.verifying import calling
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import Settings, repair_wheel
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.repair.python_tags import narrowed_tags
from tms_wheelkit.wheel.read import read_wheel

OF_311 = "cpython-311-aarch64-linux-gnu.so"


@pytest.mark.parametrize(
    ("before", "suffix", "function", "after", "is_ok"),
    [
        ("py3-none-any", OF_311, None, "cp311-cp311", True),
        ("cp310-abi3-linux_aarch64", OF_311, None, "cp311-cp311", True),
        ("py3-none-any", "cpython-314t-aarch64-linux-gnu.so", None, "cp314-cp314t", True),
        ("cp310-abi3-linux_aarch64", "abi3.so", "PyType_FromMetaclass", "cp312-abi3", True),
        ("cp310-abi3-linux_aarch64", "abi3.so", "PyLong_FromLong", "cp310-abi3", True),
        ("py3-none-any", "so", None, "py3-none", True),
        ("cp312-cp312-linux_aarch64", OF_311, None, "cp312-cp312", False),
    ],
)
def test_the_tags_follow_the_modules(tmp_path, before, suffix, function, after, is_ok):
    binary = module(source=calling(function) if function else "")
    wheel = make_wheel(tmp_path, {f"demo/_C.{suffix}": binary}, tag=before)
    report = repair_wheel(wheel, Settings(output_dir=tmp_path / "out", no_index=True))
    path, tag = report.wheels[0].path, f"{after}-manylinux_2_28_aarch64"
    assert path.endswith(f"demo-1.0-{tag}.whl") and report.ok == is_ok
    assert f"Tag: {tag}\n".encode() in members_of(path)["demo-1.0.dist-info/WHEEL"]


def test_a_build_tags_for_its_own_python_and_for_no_other(tmp_path):
    def tags(suffix, minor):
        binary = module(source=calling("_PyObject_GetDictPtr"))
        wheel = read_wheel(make_wheel(tmp_path, {f"demo/_C.{suffix}": binary}, tag="py3-none-any"))
        return [*map(str, narrowed_tags(wheel, [PythonVersion(minor)]))]

    assert tags("so", 12) == ["cp312-cp312-any"]
    assert tags(OF_311, 12) == ["py3-none-any"]
