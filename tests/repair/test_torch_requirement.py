"""Repair requires torch only where it is needed, and limits its versions only as far as is known."""

import pytest

from tests.support.binaries import library, module
from tests.support.built import marked
from tests.support.installing import resolves
from tests.support.verifying import calling, defining, local_index, repaired_twice
from tests.support.wheels import make_wheel

CXX, NEWER_CXX, STABLE = "_ZN3c103oldEv", "_ZN3c105newerEv", "aoti_torch_empty_strided"


@pytest.fixture
def torches(tmp_path):
    for version, symbols in (
        ("2.9.1", [CXX]),
        ("2.10.0", [CXX, STABLE, NEWER_CXX]),
        ("2.11.0", [CXX, STABLE]),
    ):
        files = {"torch/lib/libc10.so": library("libc10.so", source=defining(*symbols))}
        make_wheel(tmp_path / "index", files, name="torch", version=version)
    return local_index(tmp_path)


def extension(folder, symbol=CXX, files=(), **options):
    linking = {"demo/__init__.py": "", "demo/_C.so": module(source=calling(symbol), needs=["libc10.so"])}
    return make_wheel(folder, linking | dict(files), **options)


@pytest.mark.parametrize(
    ("files", "is_required"),
    [
        ({}, True),
        ({"demo/__init__.py": "from . import a", "demo/a.py": "from . import _C"}, True),
        ({"demo/__init__.py": "from . import a", "demo/a.py": "import torch.nn"}, True),
        ({"demo/__init__.py": "from . import a", "demo/a.py": "def f():\n from . import _C"}, False),
        (
            {
                "demo/__init__.py": "from . import a",
                "demo/a.py": "try: import torch\nexcept ImportError: pass",
            },
            False,
        ),
        ({"demo/__init__.py": "from . import a", "demo/a.py": "", "tool/__init__.py": "import torch"}, False),
    ],
)
def test_torch_is_required_only_by_the_main_import_path(tmp_path, torches, files, is_required):
    report, repaired = repaired_twice(extension(tmp_path, files=files), **torches)
    assert report.ok
    assert ("torch==" in resolves(repaired, links=tmp_path / "index")) == is_required


def test_torch_in_an_extra_is_bounded_there(tmp_path, torches):
    wheel = extension(tmp_path, requires=['torch; extra == "pt"'], headers=["Provides-Extra: pt"])
    report, _ = repaired_twice(marked(wheel, built_against=("torch==2.10.0",)).path, **torches)
    assert report.wheels[0].requires == ('torch>=2.10.0,<2.11; extra == "pt"',)


@pytest.mark.parametrize(
    ("symbol", "version", "deep", "before", "after"),
    [
        (CXX, "1.0", False, "torch>=2.9", "torch>=2.9"),
        (CXX, "1.0", True, "torch>=2.9", "torch>=2.9"),
        (NEWER_CXX, "1.0", True, "torch>=2.9", "torch>=2.10,<2.11"),
        (CXX, "1.0+cu128torch2.10", False, "torch", "torch>=2.10,<2.11"),
        (CXX, "1.0+pt210cu128", False, "torch", "torch>=2.10,<2.11"),
        (CXX, "1.0+torch2.9", False, "torch>=2.9.1", "torch>=2.9.1,<2.10"),
        (CXX, "1.0+torch2.9", False, "torch==2.9.*", "torch==2.9.*"),
        (CXX, "1.0+pt291cu128", False, "torch", "torch"),
        (CXX, "1.0+cu128", False, "torch", "torch"),
        (STABLE, "1.0+torch2.10", False, "torch>=2.0,<3", "torch>=2.10,<3"),
        (STABLE, "1.0", True, "torch", "torch>=2.10"),
    ],
)
def test_the_releases_of_torch_that_are_admitted(tmp_path, torches, symbol, version, deep, before, after):
    wheel = extension(tmp_path, symbol, version=version, requires=[before])
    report, _ = repaired_twice(wheel, deep=deep, **torches)
    assert (report.ok, report.wheels[0].requires) == (True, (after,))


def test_a_stable_extension_that_was_built_here_gets_a_lower_bound(tmp_path, torches):
    report, _ = repaired_twice(
        marked(extension(tmp_path, STABLE), built_against=("torch==2.10.0",)).path, **torches
    )
    assert report.wheels[0].requires == ("torch>=2.10.0",)
