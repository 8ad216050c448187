"""Small projects to build, and ways to see that a folder was left alone."""

import os
import signal
import subprocess
from pathlib import Path

from tests.support.cli import COMMAND, run_cli

CSRC = Path(__file__).parents[2] / "csrc"
_SETUP = """
import os
import signal
from setuptools import Extension, setup

{prelude}
cuda = os.environ["CUDA_HOME"]
extension = Extension(
    {module}, [{source!r}], libraries={libraries!r},
    include_dirs=[cuda + "/include"], library_dirs=[cuda + "/lib64"], {extension_options}
)
setup(name="tiny", version="1.0", packages=["tiny"], ext_modules=[extension], {setup_options})
"""
MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
"""
CALLS_CUDART = """
#include <cuda_runtime_api.h>
int runtime_version(void) { int version = 0; cudaRuntimeGetVersion(&version); return version; }
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def tiny_project(
    folder, *, code=MODULE + CALLS_CUDART, source="module.c", module="'tiny._C'", libraries=("cudart",),
    prelude="", extension_options="", setup_options="", settings="",
):  # fmt: skip
    """A setuptools project with one C module. `module`, `prelude` and the options are Python code."""
    setup = _SETUP.format(
        prelude=prelude, module=module, source=source, libraries=list(libraries),
        extension_options=extension_options, setup_options=setup_options,
    )  # fmt: skip
    pyproject = f'[build-system]\nrequires = ["setuptools>=64"]\n\n[tool.tms-wheelkit]\n{settings}\n'
    return write_files(
        folder, {"setup.py": setup, "pyproject.toml": pyproject, source: code, "tiny/__init__.py": ""}
    )


def snapshot(folder):
    """Every entry's name, with what would show a change to it."""
    entries = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            entries[str(path.relative_to(folder))] = (status.st_mode, status.st_size, status.st_mtime_ns)
    return entries


def git(folder, *arguments):
    options = ["user.name=Test", "user.email=test@example.invalid", "protocol.file.allow=always"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        ["git", *(word for option in options for word in ("-c", option)), *arguments],
        cwd=folder,
        env=env | {"GIT_CONFIG_GLOBAL": os.devnull},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def build(project, *arguments, output, exit_code=0, env=None):
    """Run the build command, and return its result with the checked JSON report as `.report`."""
    result = run_cli("build", project, "-o", output, "--format", "json", *arguments, env=env)
    assert result.returncode == exit_code, result.stderr[-3000:] + result.stdout
    result.report = result.json()
    return result


def wheels_in(folder):
    """The wheels below a folder, without their Python and platform tags."""
    return sorted(str(path.relative_to(folder)).rsplit("-", 3)[0] for path in folder.rglob("*.whl"))


def started_until(marker, *arguments, env=None):
    """A running build, and the first line of its progress that holds `marker`."""
    run = subprocess.Popen(
        [*COMMAND, "build", *map(str, arguments)],
        env=os.environ | (env or {}),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return run, next(line for line in run.stderr if marker in line)
