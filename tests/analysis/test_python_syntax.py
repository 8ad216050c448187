"""Python that compiles, though it is nested more deeply than a recursive walk can go."""

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import found, local_index, verify
from tests.support.wheels import make_wheel

SUM = "+".join("1" * 1200)
DEEP = {
    "sum": f"x = {SUM}\n",
    "condition": f"if {SUM}: pass\n",
    "context": f"with open({SUM}): pass\n",
    "branches": "x = 1\nif x: pass\n" + "elif x: pass\n" * 1200,
}


@pytest.mark.parametrize("code", DEEP.values(), ids=DEEP)
def test_what_follows_it_is_still_read(tmp_path, code):
    compile(code, "generated", "exec")
    files = {
        "demo/__init__.py": f"{code}import ctypes\nctypes.CDLL('libown.so')\nfrom . import _D",
        "demo/libown.so": library("libown.so", needs=["libabsent.so.1"]),
        "demo/_C.so": module(),
        "demo/_D.so": library(),
    }
    assert found(verify(make_wheel(tmp_path, files))) == {
        ("error", "library-not-found"),
        ("error", "python-abi"),
    }


@pytest.mark.quick
def test_in_a_file_that_two_packages_write(tmp_path):
    make_wheel(tmp_path / "index", {"space/__init__.py": ""}, name="dep", tag="py3-none-any")
    wheel = make_wheel(tmp_path, {"space/__init__.py": DEEP["sum"]}, requires=["dep"])
    assert found(verify(wheel, **local_index(tmp_path))) == {("error", "file-conflict")}
