"""Recognise what earlier builds and tools leave in a project's directory, which must not reach a new build."""

import mmap
import re
from pathlib import Path

from tms_wheelkit.builder.job import Job
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.image import MAGIC
from tms_wheelkit.elf.read import read_elf

# The reusable workflow checks this tool out into .tms-wheelkit.
_TOOL_FOLDERS = frozenset(
    {
        "__pycache__",
        ".tox",
        ".nox",
        ".eggs",
        "CMakeFiles",
        "_skbuild",
        ".py-build-cmake_cache",
        ".tms-wheelkit",
    }
)
_TOOL_FILES = frozenset({"CMakeCache.txt", ".ninja_deps", ".ninja_log"})
# The file in which `build -r` records what it wrote into its output directory.
WHEELHOUSE_RECORD = ".tms-wheelkit.json"
# A directory that holds one of these is a Python environment, a cache, a build tree or the output of `build -r`.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", "meson-private", WHEELHOUSE_RECORD)
_PROJECT_FILES = ("CMakeLists.txt", "meson.build", "pyproject.toml", "setup.py")
_SETUPTOOLS_OUTPUT = re.compile(r"lib|(?:lib|temp|bdist|src)\.(?:linux|macosx|win).*|scripts-3\.\d+")
_BUILD_FOLDER = re.compile(r"(?:.*[-_.])?build(?:[-_.].*)?")
_PYTHON_MODULE = re.compile(r".*\.(?:cpython-[^.]+|abi3t?)\.so")
_COMPILED = re.compile(r".*\.(?:o|lo|a|gch|so(?:\.\d+)*)")
_SIGN_OF_A_BUILD = re.compile(rf"(?:GNU)?[Mm]akefile|.*\.(?:o|c|cc|cpp|cu)|{_PYTHON_MODULE.pattern}")
_ARCH_BY_E_MACHINE = {183: "aarch64", 62: "x86_64"}
_E_MACHINE_OFFSET = 18  # in an ELF header


def is_leftover_folder(folder: Path, *, ignored: bool, from_sdist: bool) -> bool:
    """Return whether a directory is a build tree, a cache, a Python environment or an output directory.

    `ignored` is whether git ignores it. A project `from_sdist` keeps its egg-info, which lists the files to install.
    """
    if folder.name in _TOOL_FOLDERS or (folder.suffix == ".egg-info" and not from_sdist):
        return True
    if folder.parent.name == "build" and _SETUPTOOLS_OUTPUT.fullmatch(folder.name):
        return _is_project(folder.parent.parent)
    if _is_project(folder):
        return False
    if folder.name == "wheelhouse" and _is_project(folder.parent):
        return True
    if ignored and _BUILD_FOLDER.fullmatch(folder.name):
        return True
    return any((folder / marker).exists() for marker in _MARKERS)


def is_leftover_file(file: Path) -> bool:
    """Return whether a file is the state of CMake or ninja, or a wheel or an sdist in a project's dist/."""
    if file.name in _TOOL_FILES:
        return True
    is_distribution = file.parent.name == "dist" and file.name.endswith((".whl", ".tar.gz"))
    return is_distribution and _is_project(file.parent.parent)


def may_be_stale_binary(file: Path, *, in_sdist: bool) -> bool:
    """Return whether a file has the name of something compiled, which an earlier build may have left.

    In an sdist only extension modules count, because its libraries were packed on purpose.
    """
    pattern = _PYTHON_MODULE if in_sdist else _COMPILED
    return bool(pattern.fullmatch(file.name))


def is_vendored(file: Path, project: Path, job: Job) -> bool:
    """Return whether a library is for the job's target, and lies where nothing suggests that a build made it."""
    folders = file.parent.relative_to(project).parts if file.is_relative_to(project) else ()
    if any(map(_BUILD_FOLDER.fullmatch, folders)) or not file.is_file():
        return False
    if any(_SIGN_OF_A_BUILD.fullmatch(neighbour.name) for neighbour in file.parent.iterdir()):
        return False
    if file.suffix == ".a":
        return _arch_of_static_library(file) == job.arch
    elf = read_elf(file)
    if not elf or elf.machine != job.arch or not elf.symbols:
        return False
    is_extension_module = any(name.startswith("PyInit_") for name in elf.symbols.exports)
    fits_cuda = all(catalogue.cuda_major_of(name) in (None, job.cuda.major) for name in elf.needed)
    return fits_cuda and not is_extension_module


def _arch_of_static_library(archive: Path) -> str | None:
    """Return the architecture of the first ELF object in a static library."""
    if not archive.stat().st_size:
        return None
    with archive.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        header = content.find(MAGIC)
        if header < 0:
            return None
        start = header + _E_MACHINE_OFFSET
        return _ARCH_BY_E_MACHINE.get(int.from_bytes(content[start : start + 2], "little"))


def _is_project(folder: Path) -> bool:
    """Return whether a directory has a build file of Python, CMake or Meson."""
    return any((folder / name).exists() for name in _PROJECT_FILES)
