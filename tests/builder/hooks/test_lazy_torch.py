"""A setup.py sees the same torch whether or not its import is put off. The judge is the real import."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.binaries import library
from tests.support.projects import build, write_files
from tests.support.torch_projects import small_extension
from tms_wheelkit.builder.hooks import write_startup_hook
from tms_wheelkit.platforms import host_arch

INIT = """
import ctypes, urllib.request
print("really imported")
ctypes.CDLL(__path__[0] + "/lib/libc10.so")
from torch import _C, __config__, backends, cuda, nn, utils, version, xpu
from torch.backends import cuda as _cuda, mps
from torch.torch_version import __version__
import sys; sys.modules["torch.ops"] = nn
def compiled_with_cxx11_abi(): return True
def ones(): return 1
"""
FILES = {
    "__init__.py": INIT,
    "_C.py": "_GLIBCXX_USE_CXX11_ABI = True\ndef other(): return 2",
    "__config__.py": "def parallel_info(): return 'backend: OpenMP'",
    "backends/__init__.py": "",
    "backends/cuda.py": "def is_built(): return True",
    "backends/mps.py": "def is_built(): return False",
    "cuda/__init__.py": "def _is_compiled(): return True\ndef get_arch_list(): return ['sm_90']",
    "monitor.py": "import contextlib\nother = 4\nclass _WaitCounter(str): guard = contextlib.nullcontext",
    "xpu.py": "def _is_compiled(): return False",
    "nn.py": "import torch\ntorch.count = getattr(torch, 'count', 0) + 1",
    "utils/__init__.py": "cmake_prefix_path = __path__[0] + '/../share'",
    "utils/cpp_extension.py": "import torch\nHOME = torch.cuda._is_compiled()\n"
    "def abi(): return torch._C._GLIBCXX_USE_CXX11_ABI",
    "utils/data.py": "x = 3",
    "version.py": "cuda = '13.0'",
    "torch_version.py": "__version__ = '9.1'",
}
NEEDS_NO_IMPORT = [
    "from torch.monitor import _WaitCounter\nwith _WaitCounter('a').guard(): seen = 1",
    "import torch; seen = torch.__version__, torch.version.cuda, torch.__file__, torch.__path__",
    "from torch.utils.cpp_extension import HOME, abi; seen = HOME, abi()",
    "from torch.utils import cpp_extension, cmake_prefix_path; seen = cpp_extension.HOME, cmake_prefix_path",
    "import torch; seen = torch.cuda.is_available(), torch.cuda.get_device_capability()",
    "import torch; seen = torch.compiled_with_cxx11_abi()",
    "from torch.__config__ import parallel_info; seen = parallel_info()",
    "import torch; seen = getattr(torch._C, '_PYBIND11_STDLIB', None), hasattr(torch.utils, 'cpp_extension')",
    "import torch, urllib; seen = urllib.request.__name__",
    "import torch, importlib.util as u; seen = u.find_spec('torch').origin, u.find_spec('torch.none')",
]
NEEDS_THE_IMPORT = [
    "from torch.monitor import other as seen",
    "import torch; seen = torch.ones(), torch.cuda.is_available(), torch.count",
    "import torch.nn; seen = torch.count, torch.nn.__name__",
    "import torch.ops; seen = 1",
    "from torch.utils.data import x as seen",
    "from torch import cuda, _C; seen = cuda.get_arch_list(), _C.other(), cuda.device_count()",
    "from torch import *; seen = ones()",
    "import torch; seen = 'ones' in dir(torch), 'ones' in vars(torch), hasattr(torch, 'none')",
    "import torch, torch.utils.cpp_extension as e; torch._C._GLIBCXX_USE_CXX11_ABI = 0\n"
    "seen = e.abi(), torch.utils.cpp_extension is e",
    "import torch; torch.cuda.is_available = lambda: 7; import torch.cuda as again; seen = again.is_available()",
    "import torch; torch.version.cuda = 'mine'; torch.ones(); import torch; seen = torch.version.cuda",
    "import torch, ctypes; seen = bool(ctypes.CDLL('libc10.so'))",
    "try: import torch.none\nexcept ImportError as error: seen = error.name",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    write_files(site / "torch", FILES)
    (site / "torch/lib").mkdir()
    shutil.copy(library("libc10.so", arch=host_arch()), site / "torch/lib/libc10.so")
    write_startup_hook(site)

    def run(code, *, lazily):
        variables = {"WHEELKIT_GPUS": "90", "WHEELKIT_TORCH_ANSWERS": str(site / "answers") if lazily else ""}
        script = f"import site; site.addsitedir({str(site)!r})\n{code}\nprint(repr(seen))"
        said = subprocess.check_output(
            [sys.executable, "-ISc", script], env=os.environ | variables, text=True
        )
        return said.splitlines()

    assert run("import torch; seen = 0", lazily=True)[0] == "really imported"
    assert json.loads((site / "answers").read_text())["answers"]["torch.cuda._is_compiled()"] is True
    return run


@pytest.mark.parametrize("code", NEEDS_NO_IMPORT)
def test_build_support_needs_no_import(run, code):
    assert ["really imported", *run(code, lazily=True)] == run(code, lazily=False)


@pytest.mark.parametrize("code", NEEDS_THE_IMPORT)
def test_anything_else_gets_the_real_torch(run, code):
    assert run(code, lazily=True) == run(code, lazily=False)


BEFORE = """
import os, sys, torch
if os.environ.get("COMPUTE"):
    assert torch.ones(3).sum() == 3 and torch.cuda.is_available()
"""
AFTER = "print('torch.nn is', 'torch.nn' in sys.modules)"


@pytest.mark.real
@pytest.mark.parametrize(
    ("torch", "arch", "cuda"),
    [
        ("2.9.1", "x86_64", "12.8"),
        ("2.11.0", "aarch64", "13.0"),
        ("2.14.1", "aarch64", "13.0"),
        ("2.16.0", "aarch64", "13.0"),
    ],
)
def test_a_published_torch_gives_the_same_wheel_either_way(tmp_path, torch, arch, cuda):
    project = small_extension(tmp_path / "small", torch=torch, kernels=1)
    setup = (project / "setup.py").read_text()
    (project / "setup.py").write_text(BEFORE + setup + AFTER)
    target = ("--arch", arch, "--cuda", cuda, "--gpu", "9.0")
    runs = [build(project, *target, *more, output=tmp_path / "out") for more in (["--env", "COMPUTE=1"], [])]
    assert ["torch.nn is True" in each.stderr for each in runs] == [True, False]
    assert runs[1].report["compiles"]["run"] == 0
    assert runs[0].report["wheels"][0]["sha256"] == runs[1].report["wheels"][0]["sha256"]
