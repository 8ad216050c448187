"""Tell whether a project's source has CUDA, and whether its build uses torch."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tms_wheelkit.scan.paths import is_auxiliary

BUILD_FILE = re.compile(r"setup\.py|CMakeLists\.txt|meson\.build|(GNU)?[Mm]akefile|.*\.cmake")
# These directories are seldom built. If one is, the build's failure names what it lacks.
_SKIPPED_FOLDER = re.compile(r"\..*|(unit_?)?test(s| cases)?|examples?|samples?|docs?|bench(marks?)?")
_C_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".pyx")
_USES_CUDA = re.compile(
    rb"""(?m)^\s*(?:#\s*include|cdef\s+extern\s+from)\s*[<"](?:cuda|cublas|cufft|cudnn|nvrtc|nccl)\w*\.h"""
    rb"|^[^#*/\n]*(?:\bCUDAExtension\(|['\"]nvcc['\" ]|\$\(NVCC\)|\b(?:add_languages|dependency)\('cuda')"
    rb"|^\s*(?i:(?:project|enable_language|find_package)\s*\((?:[^)#]*\s)?)CUDA(?:Toolkit)?\b"
)
_USES_TORCH = re.compile(
    rb"""(?m)^\s*(?:(?:import|from) torch\b|find_package\(\s*Torch|requires\s*=\s*\[[^\]]*["']torch\b)"""
)
_INCLUDES_TORCH = re.compile(rb'[<"](torch|ATen)/')


def source_files(source: Path) -> Iterator[Path]:
    """Yield a project's files in a fixed order, skipping hidden directories, tests, examples and docs."""
    for parent, folders, names in os.walk(source):
        folders[:] = sorted(name for name in folders if not _SKIPPED_FOLDER.fullmatch(name))
        for name in sorted(names):
            file = Path(parent, name)
            if file.is_file():
                yield file


def find_cuda_file(source: Path) -> str | None:
    """Return a file that shows that a project has CUDA, or None if it has none.

    A .cu file is preferred. Otherwise it is a source or build file that uses CUDA, but not a header or a vendored
    file: Eigen and Boost name CUDA in projects that never compile for it.
    """
    paths = [file.relative_to(source).as_posix() for file in source_files(source)]
    for path in paths:
        if path.endswith(".cu"):
            return path
    for path in paths:
        is_candidate = BUILD_FILE.fullmatch(path.rpartition("/")[2]) or path.endswith(_C_SOURCES)
        if is_candidate and not is_auxiliary(path) and _USES_CUDA.search((source / path).read_bytes()):
            return path
    return None


def builds_with_torch(source: Path) -> bool:
    """Return whether a build file names torch, or compiled code includes its headers."""
    for file in source_files(source):
        if BUILD_FILE.fullmatch(file.name) or file.name == "pyproject.toml":
            if _USES_TORCH.search(file.read_bytes()):
                return True
        elif file.name.endswith((*_C_SOURCES, ".cu")) and _INCLUDES_TORCH.search(file.read_bytes()):
            return True
    return False
