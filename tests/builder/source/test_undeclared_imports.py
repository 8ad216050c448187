"""The packages that a project's build imports without declaring them."""

import subprocess
import sys

import pytest

from tests.support.projects import build, write_files
from tms_wheelkit.builder.hooks import write_startup_hook
from tms_wheelkit.builder.source.project import read_project

SETUP = 'from setuptools import setup\nsetup(name="wheelkit_demo", version="1", py_modules=[])\n'


def undeclared(folder, files):
    project = read_project(write_files(folder, files))
    return list(project.with_undeclared(project.setup_imports).undeclared)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import six, numpy as np\nfrom Cython.Build import cythonize", ["cython", "numpy", "six"]),
        ("import yaml, wheelkit_unknown", ["pyyaml"]),
        ("import pkg_resources", ["setuptools<81"]),
        ("def extension():\n    import torch\nif __name__ == '__main__':\n    extension()", ["torch"]),
        ("try:\n    import torch\nexcept ImportError:\n    sys.exit('install torch')", ["torch"]),
        ("from helpers.paths import folder", ["numpy", "psutil"]),
        # These build without it, and might build something else with it.
        ("try:\n    import torch\nexcept ImportError:\n    torch = None", []),
        ("if os.environ.get('WITH_TORCH'):\n    import torch", []),
        ("def never_called():\n    import torch", []),
        ("def extensions():\n    if cpu:\n        return []\n    import torch\nextensions()", []),
        ("import versioneer", []),
        ("this is not Python", []),
    ],
)
def test_the_imports_that_setup_py_cannot_do_without(tmp_path, code, expected):
    own = {"versioneer.py": "", "helpers/__init__.py": "import psutil", "helpers/paths.py": "import numpy"}
    assert undeclared(tmp_path, own | {"setup.py": code}) == expected


@pytest.mark.quick
def test_what_is_declared_stands_and_another_backend_runs_no_setup_py(tmp_path):
    files = {"setup.py": "import numpy, six", "pyproject.toml": '[build-system]\nrequires = ["NumPy<2"]\n'}
    assert undeclared(tmp_path, files) == ["six"]
    assert (
        undeclared(tmp_path, {"pyproject.toml": files["pyproject.toml"] + 'build-backend = "mesonpy"'}) == []
    )


@pytest.mark.quick
def test_the_build_gets_a_torch_that_the_wheels_users_can_have(tmp_path):
    info = 'Name: a\nRequires-Dist: torch<2.10\nRequires-Dist: torch==2.1; extra == "old"\n'
    assert undeclared(tmp_path, {"setup.py": "import torch", "PKG-INFO": info}) == ["torch<2.10"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "used"),
    [
        (["-O3", "-std=c++17"], ["-O3", "-std=c++20"]),
        (
            {"cxx": ["-std=gnu++1z"], "nvcc": ("--std", "c++14")},
            {"cxx": ["-std=gnu++20"], "nvcc": ["--std", "c++20"]},
        ),
        (["-Xcompiler=-std=c++98,-fPIC"], ["-Xcompiler=-std=c++20,-fPIC"]),
        (
            ["-std=c++23", "-std=c++2a", "-std=c11", "-I/c++17"],
            ["-std=c++23", "-std=c++2a", "-std=c11", "-I/c++17"],
        ),
    ],
)
def test_a_standard_that_torchs_headers_refuse_is_raised(tmp_path, given, used):
    """`make test-real` builds tests/projects/torch_extension, which names an old one, with the real torch."""
    extension = (
        "class BuildExtension:\n  def build_extensions(self): print(self.extensions[0].extra_compile_args)"
    )
    files = {
        "torch/include/ATen/ATen.h": "#if !defined(_MSC_VER) && __cplusplus < 202002L",
        "torch/utils/cpp_extension.py": extension,
    }
    write_startup_hook(write_files(tmp_path, files))
    code = f"""import site, types; site.addsitedir({str(tmp_path)!r})
from torch.utils.cpp_extension import BuildExtension
command = BuildExtension()
command.extensions = [types.SimpleNamespace(extra_compile_args={given!r})]
command.build_extensions()"""
    *notes, flags = subprocess.check_output([sys.executable, "-Sc", code], text=True).splitlines()
    assert flags == repr(used) and bool(notes) == (given != used)


def test_imports_are_installed_at_once_or_after_the_failure_that_names_them(tmp_path):
    code = f"import six, toml\nif six.PY3:\n    import psutil\n{SETUP}"
    project = write_files(tmp_path / "project", {"setup.py": code})
    first = build(project, "--build-requires", "toml", output=tmp_path / "out")
    assert first.stderr.count("Building again") == 1 and "Building again, with psutil" in first.stderr
    [note] = first.report["findings"]
    assert (note["check"], note["severity"]) == ("undeclared-import", "note")
    assert "got six and psutil," in note["message"]
    again = build(project, "--build-requires", "toml", output=tmp_path / "out")
    assert "Building again" not in again.stderr and again.report["findings"] == [note]


def test_a_package_that_cmake_cannot_find_is_installed_too(tmp_path):
    files = {
        "setup.py": f"import subprocess; subprocess.check_call(['cmake', '-B', 'build'])\n{SETUP}",
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(demo CXX)\n"
        "set(PYBIND11_NOPYTHON ON)\nfind_package(pybind11 CONFIG REQUIRED)",
    }
    [note] = build(write_files(tmp_path / "project", files), output=tmp_path / "out").report["findings"]
    assert note["check"] == "undeclared-import" and "got pybind11," in note["message"]


def test_a_projects_own_exit_handlers_still_run(tmp_path):
    code = f"import atexit, sys; atexit.register(lambda: print('leaving', *sys.argv[1:2]))\n{SETUP}"
    result = build(write_files(tmp_path / "project", {"setup.py": code}), output=tmp_path / "out")
    assert "leaving bdist_wheel" in result.stderr


def test_an_unknown_import_is_never_installed(tmp_path):
    project = write_files(tmp_path / "project", {"setup.py": f"import wheelkit_unknown\n{SETUP}"})
    result = build(project, output=tmp_path / "out", exit_code=3)
    assert "--build-requires" in result.report["error"]["fix"] and "Building again" not in result.stderr
