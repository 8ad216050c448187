"""Build through the command line, and look inside the result."""

import shlex
from pathlib import Path

from tests.support.cli import run_cli
from tests.support.projects import write_files
from tms_wheelkit import cache
from tms_wheelkit.files import link_or_copy
from tms_wheelkit.wheel.read import read_wheel

PROJECTS = Path(__file__).parent.parent / "projects"
CONFIGS = Path(__file__).parent.parent.parent / "configs"
_NO_BACKEND = "[build-system]\nrequires = []\n"


def build(source, output, *arguments, env=None):
    """The inventories of the wheels, and what the command wrote to stderr."""
    result = run_cli("build", source, "-o", output, "--format", "json", *arguments, env=env)
    assert result.returncode == 0, result.stderr[-4000:] + result.stdout
    return [read_wheel(Path(wheel["path"])) for wheel in result.json()["wheels"]], result.stderr


def run_in_build(folder, commands, *arguments, files=(), arch=("--arch", "aarch64")):
    """What shell commands print, when run with an aarch64 build's compilers. No wheel is built."""
    project = write_files(folder / "project", {"pyproject.toml": _NO_BACKEND, **dict(files)})
    printed = folder / "printed"
    printed.unlink(missing_ok=True)
    script = f"(set -e\n{commands}\necho finished) > {shlex.quote(str(printed))} 2>&1; exit 1"
    arguments = (*arch, "--gpu", "9.0", "--before-build", script, *arguments)
    result = run_cli("build", project, "-o", folder / "dist", *arguments)
    assert printed.exists(), result.stderr[-4000:]
    *lines, last = printed.read_text().splitlines()
    assert last == "finished", "\n".join([*lines, last])[-4000:]
    return lines


def python_check(statements):
    return "--test-command", f'python -c "{statements}"'


def device_code(wheel):
    fatbins = (fatbin for member in wheel.members for fatbin in member.fatbins)
    return {f"{code.kind} {code.sm}{code.suffix}" for fatbin in fatbins for code in fatbin}


def required(wheel):
    return {requirement.name: requirement for requirement in wheel.metadata.requires}


def write_project(folder, source, *, requires=("setuptools",), preamble="", libraries=()):
    """A setuptools project whose one module, `tiny`, has `source` before it and gives `int answer()`."""
    folder.mkdir(parents=True)
    (folder / "pyproject.toml").write_text(f"[build-system]\nrequires = {list(requires)}\n")
    (folder / "setup.py").write_text(
        f"{preamble}\nfrom setuptools import Extension, setup\n"
        f"setup(name='tiny', version='1', ext_modules=[Extension('tiny', ['tiny.c'], libraries={list(libraries)})])\n"
    )
    (folder / "tiny.c").write_text(
        f'#include <Python.h>\n{source}\nstatic PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "tiny"}};\n'
        "PyMODINIT_FUNC PyInit_tiny(void) {\n  PyObject *module = PyModule_Create(&definition);\n"
        '  PyModule_AddIntConstant(module, "answer", answer());\n  return module;\n}\n'
    )
    return folder


def seed_cache(folder):
    """Give a new cache the conda archives that the usual one has, only to save downloading them again."""
    downloads = cache.section("downloads")
    for archive in (*downloads.glob("*/*.conda"), *downloads.glob("*/*.tar.bz2")):
        copy = folder / archive.relative_to(cache.location())
        copy.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(archive, copy)
    return folder
