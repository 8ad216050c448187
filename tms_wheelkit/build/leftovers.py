"""What earlier builds and tools leave in a project folder, and must not reach another build."""

import re
from pathlib import Path

_TOOL_FOLDERS = frozenset(
    {"__pycache__", ".tox", ".nox", ".eggs", "CMakeFiles", "_skbuild", ".py-build-cmake_cache"}
)
_TOOL_FILES = frozenset({"CMakeCache.txt", ".ninja_deps", ".ninja_log"})
# A folder that holds one of these is a Python environment, a cache, or a build tree.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", "meson-private")
_PROJECT_FILES = ("CMakeLists.txt", "meson.build", "pyproject.toml", "setup.py")
_SETUPTOOLS_OUTPUT = re.compile(r"lib|(?:lib|temp|bdist|src)\.(?:linux|macosx|win).*|scripts-3\.\d+")
_BUILD_FOLDER = re.compile(r"(?:.*[-_.])?build(?:[-_.].*)?")
_PYTHON_MODULE = re.compile(r".*\.(?:cpython-[^.]+|abi3t?)\.so")
_COMPILED = re.compile(r".*\.(?:o|lo|a|gch|so(?:\.\d+)*)")


def is_leftover_folder(folder: Path, *, ignored: bool, published: bool) -> bool:
    """`ignored`: by git. `published`: part of an sdist, whose egg-info lists the files to install."""
    if folder.name in _TOOL_FOLDERS or (folder.suffix == ".egg-info" and not published):
        return True
    if folder.parent.name == "build" and _SETUPTOOLS_OUTPUT.fullmatch(folder.name):
        return _is_project(folder.parent.parent)
    if _is_project(folder):
        return False
    if ignored and _BUILD_FOLDER.fullmatch(folder.name):
        return True
    return any((folder / marker).exists() for marker in _MARKERS)


def is_leftover_file(file: Path) -> bool:
    is_distribution = file.parent.name in ("dist", "wheelhouse") and file.name.endswith((".whl", ".tar.gz"))
    return file.name in _TOOL_FILES or (is_distribution and _is_project(file.parent.parent))


def is_stale_binary(file: Path, *, shipped: bool) -> bool:
    """`shipped`: packed in an sdist, whose libraries are there on purpose, unlike its Python modules."""
    return bool((_PYTHON_MODULE if shipped else _COMPILED).fullmatch(file.name))


def _is_project(folder: Path) -> bool:
    return any((folder / name).exists() for name in _PROJECT_FILES)
