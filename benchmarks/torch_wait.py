"""The wait around the compiler: a small torch extension for aarch64, in turn with the first release.

The release is taken from this clone's history, and gets a cache of its own, of about 10 GB.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import SCRIPTS, WHEELKIT, Measurement, finish, measure, print_table
from tests.support.projects import write_files
from tms_wheelkit import cache

RELEASE = "f8c949e"
MOST_SHARE = 0.5
_SETUP = """
from glob import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="small", version="1", packages=["small"], install_requires=["torch"],
    ext_modules=[CUDAExtension("small._C", ["module.cpp", *sorted(glob("*.cu"))])],
    cmdclass={"build_ext": BuildExtension},
)
"""
_MODULE = """
#include <Python.h>
#include <c10/cuda/CUDAFunctions.h>
int SALT = 1;
int devices() { return c10::cuda::device_count(); }
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&definition); }
"""


def write_project(folder: Path) -> Path:
    """Each time with text that no cache has seen, so that nothing of an earlier build serves."""
    salt = f"salt_{os.urandom(8).hex()}"
    files = {
        f"k{n}.cu": f"__global__ void {salt}_{n}(float *x) {{ x[threadIdx.x] += {n}; }}" for n in range(4)
    }
    files |= {
        "setup.py": f"{_SETUP}# {salt}\n",
        "module.cpp": _MODULE.replace("SALT", salt),
        "pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch==2.11.0"]\n',
        "small/__init__.py": "import torch\nfrom small import _C\n",
    }
    return write_files(folder, files)


def install_release(folder: Path) -> Path:
    root, archive = Path(__file__).parents[1], folder / "release.tar.gz"
    subprocess.run(["git", "archive", "--prefix=release/", "-o", archive, RELEASE], cwd=root, check=True)
    subprocess.run([SCRIPTS / "uv", "venv", "-q", "--python", sys.executable, folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv" / "bin" / "python"]
    subprocess.run([*pip, "install", "-q", archive], check=True)
    return folder / "venv" / "bin" / "tms-wheelkit"


def main() -> None:
    with cache.scratch("benchmark") as folder:
        sides = {
            f"release {RELEASE}": (install_release(folder), {cache.CACHE_VARIABLE: str(folder / "cache")}),
            "now": (WHEELKIT, {}),
        }
        results: dict[str, list[Measurement]] = {}
        for stage in ("downloading", "first build", "unchanged rebuild"):
            if stage != "unchanged rebuild":
                write_project(folder / "small")
            for label, (program, env) in sides.items():
                command = [program, "build", "small", "--arch", "aarch64", "--gpu", "gh200"]
                results.setdefault(stage, []).append(measure(label, command, cwd=folder, env=env))

    targets = {}
    for stage in ("first build", "unchanged rebuild"):
        release, now = results[stage]
        print_table(f"A small torch extension: {stage}", [release, now], peer=release)
        share = now.seconds / release.seconds
        targets[f"{stage}: at most {MOST_SHARE} of the release's time ({share:.2f})"] = share <= MOST_SHARE
    finish(targets)


if __name__ == "__main__":
    main()
