"""Find which of NVIDIA's packages a project needs besides the compiler, from its source or from a failed build."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import NvidiaPackage
from tms_wheelkit.cuda.torch import INCLUDED_HEADERS
from tms_wheelkit.runtime.toolkit import is_base_package
from tms_wheelkit.scan.cuda_source import BUILD_FILE, source_files

COMPILED_SUFFIX = re.compile(r"\.(c|cc|cpp|cxx|cuh?|hh?|hpp|hxx|inl|inc|ipp|tpp|pyx|pxd)")
_INCLUDE = re.compile(rb'(?m)^\s*(?:#\s*include|cdef\s+extern\s+from)\s*[<"]((?:cu|nv|npp|nccl)[^>"\n]+)[>"]')
_LINKED_LIBRARY = re.compile(rb"""(?:CUDA::|-l|["'])((?:cu|nv|npp|nccl)\w+)|CUDA_(\w+)_LIBRAR""")
_MISSING_HEADER = re.compile(r'fatal error: ([\w./-]+): No such file|cannot open source file "([\w./-]+)"')
_MISSING_LIBRARY = re.compile(
    r"cannot find -l(\w+)|CUDA::(\w+)|CUDA_(\w+)_LIBRARY|Could NOT find (\w+)"
    r"|[Ll]ibrary '(\w+)' not found|Couldn't find requested CUDA module '(\w+)'"
)


def has_cmake_lists(source: Path) -> bool:
    """Return whether the project, or the repository that it was copied with, has a CMakeLists.txt."""
    files = chain(source_files(source), source_files(copy_root(source)))
    return any(file.name == "CMakeLists.txt" for file in files)


def packages_in_source(files: Iterable[Path], job: Job) -> set[str]:
    """Return NVIDIA's packages whose headers the source includes, or whose libraries its build files name."""
    included: set[bytes] = set()
    linked: set[bytes] = set()
    own_files = set()
    for file in files:
        own_files.add(file.name)
        if COMPILED_SUFFIX.fullmatch(file.suffix):
            included.update(_INCLUDE.findall(file.read_bytes()))
        elif BUILD_FILE.fullmatch(file.name):
            linked.update(b"".join(groups) for groups in _LINKED_LIBRARY.findall(file.read_bytes()))
    headers = [header.decode("latin-1") for header in included]
    headers = [header for header in headers if header.rpartition("/")[2] not in own_files]
    packages = _packages_for_headers(headers, job)
    # A word in a build file is weak evidence, so it never adds a package from outside the toolkit: those are large.
    libraries = [name.decode() for name in linked]
    packages += [package for package in _packages_for_libraries(libraries, job) if package.in_toolkit]
    return {package.name for package in packages}


def packages_in_failure(output: str, job: Job) -> set[str]:
    """Return NVIDIA's packages that have the headers and libraries which a build's output reports as missing."""
    headers = map("".join, _MISSING_HEADER.findall(output))
    libraries = map("".join, _MISSING_LIBRARY.findall(output))
    packages = _packages_for_headers(headers, job) + _packages_for_libraries(libraries, job)
    return {package.name for package in packages}


def packages_for_torch(job: Job) -> set[str]:
    """Return NVIDIA's packages whose headers are included by torch's own."""
    return {package.name for package in _packages_for_headers(INCLUDED_HEADERS, job)}


def _packages_for_headers(headers: Iterable[str], job: Job) -> list[NvidiaPackage]:
    """Return the packages to add for these headers."""
    candidates = (catalogue.packages_for_header(name, job.cuda.major) for name in set(headers))
    return _choose_packages(candidates, job)


def _packages_for_libraries(names: Iterable[str], job: Job) -> list[NvidiaPackage]:
    """Return the packages to add for these libraries, named as after -l or as CMake names them."""
    spellings: set[str] = set()
    for name in names:
        spellings.update((name, name.lower(), name.removesuffix("_static")))
    candidates = (catalogue.packages_for_link_name(name, job.cuda.major) for name in spellings)
    return _choose_packages(candidates, job)


def _choose_packages(candidates: Iterable[tuple[NvidiaPackage, ...]], job: Job) -> list[NvidiaPackage]:
    """Choose one package from each group of alternatives, unless every build has one of them already.

    It must exist for the job's architecture, and a part of the CUDA toolkit is preferred.
    """
    chosen = []
    for alternatives in candidates:
        usable = [package for package in alternatives if job.arch in package.arches]
        if usable and not any(is_base_package(package.name) for package in usable):
            chosen.append(max(usable, key=lambda package: package.in_toolkit))
    return chosen
