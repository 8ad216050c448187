"""Files among which a package chooses when it runs. The real load is the judge of the static verdict."""

import pytest

from tests.support.binaries import library, module
from tests.support.environments import NEW_TORCH, OLD_TORCH, SPARK, judge
from tests.support.verifying import calling, defining

BY_VERSION = (
    "import ctypes, torch\nv = torch.__version__[:4]\nctypes.CDLL(f'{__path__[0]}/libops_torch{v}.so')"
)
IF_THERE = """import ctypes, torch
def start():
    if torch.__version__ >= '2.11':
        return
    ctypes.CDLL(f'{__path__[0]}/libops_torch{torch.__version__[:4]}.so')
start()"""
IN_TURN = """import ctypes
for version in (6, 5, 4):
    try:
        ctypes.CDLL(f'{__path__[0]}/libvideo{version}.so')
    except OSError:
        pass"""


@pytest.fixture(autouse=True)
def torch(usual_cache, index):
    init = "import ctypes\n__version__ = '2.11.0'\nctypes.CDLL(__path__[0] + '/lib/libc10.so')"
    files = {
        "torch/__init__.py": init,
        "torch/lib/libc10.so": library("libc10.so", source=defining(NEW_TORCH)),
    }
    index.wheel("torch", "2.11.0", files)


def verdicts(index, init, files):
    """Return the static findings, once the load has agreed on whether there is an error."""
    index.wheel("demo", files={"demo/__init__.py": init} | files, requires=["torch"])
    static = judge(index, "demo")
    loaded = judge(index, "demo", *SPARK, "--load")
    assert any(each["check"].endswith("-failed") for each in loaded["findings"]) != static["ok"], loaded
    return [(each["severity"], each["check"]) for each in static["findings"]]


def using(symbol):
    return library(needs=["libc10.so"], source=calling(symbol)) if symbol else library()


@pytest.mark.parametrize(
    ("init", "symbols", "expected"),
    [
        (BY_VERSION, {"2.10": OLD_TORCH, "2.11": NEW_TORCH}, []),
        (BY_VERSION, {"2.10": NEW_TORCH, "2.11": OLD_TORCH}, [("error", "torch-abi")]),
        (BY_VERSION, {"2.9": None, "2.10": None}, [("error", "torch-abi")]),
        (IF_THERE, {"2.9": OLD_TORCH, "2.10": OLD_TORCH}, [("warning", "torch-abi")]),
    ],
)
def test_one_library_for_each_torch(index, init, symbols, expected):
    files = {f"demo/libops_torch{version}.so": using(symbol) for version, symbol in symbols.items()}
    assert verdicts(index, init, files) == expected


@pytest.mark.parametrize(
    ("init", "new", "errors"),
    [
        ("if torch.__version__ < '2.11':\n from . import _v1\nelse:\n from . import _v2", NEW_TORCH, 0),
        ("try:\n from . import _v1\nexcept ImportError:\n from . import _v2", NEW_TORCH, 0),
        ("try:\n from . import _v1\nexcept ImportError:\n from . import _v2", OLD_TORCH, 2),
        ("from . import _v1, _v2", NEW_TORCH, 1),
    ],
)
def test_modules_in_the_branches_of_one_statement(index, init, new, errors):
    files = {
        f"demo/{name}.so": module(name, needs=["libc10.so"], source=calling(symbol))
        for name, symbol in (("_v1", OLD_TORCH), ("_v2", new))
    }
    assert verdicts(index, f"import torch\n{init}", files) == [("error", "torch-abi")] * errors


def test_one_library_for_each_ffmpeg_asks_for_whichever_the_system_has(index):
    files = {
        f"demo/libvideo{number}.so": library(needs=[f"libavutil.so.{number + 52}"]) for number in (4, 5, 6)
    }
    assert verdicts(index, IN_TURN, files) == [("warning", "system-library")]
    assert judge(index, "demo")["system_packages"] == ["libavutil-dev"]


def test_a_library_that_the_package_opens_first_under_a_computed_name(index):
    init = "import ctypes\ndef load(name): ctypes.CDLL(f'{__path__[0]}/{name}')\nfrom .names import CORE\n"
    files = {
        "demo/names.py": "CORE = 'lib/libbase' + '.so'",
        "demo/lib/libbase.so": library("libbase.so"),
        "demo/_C.so": module(needs=["libbase.so"]),
    }
    assert verdicts(index, f"{init}load(CORE)\nfrom . import _C", files) == []
