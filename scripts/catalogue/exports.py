"""The exports of the NVIDIA libraries that torch links, where a user could not read them cheaply.

patchelf moves the names of a library's symbols to its end, which can lie half a gigabyte into the wheel.
"""

from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.libraries import exports_at_start, read_library
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.platforms import ARCHES, PythonVersion

OLDEST_TORCH = Version("2.11")  # the first whose default wheels use CUDA on both architectures
LARGE_AND_LINKED = ("libcublas", "libcublasLt", "libcudnn", "libcufile", "libcusparseLt", "libnvrtc")


def read_exports(index: Index) -> dict[str, list[dict[str, Any]]]:
    """Return, by soname, each set of exports with the hashes of the wheels that have it."""
    hashes: dict[tuple[str, str], list[str]] = {}
    for file in _wheels_that_torch_pins(index):
        for path in index.layout(file).libraries:
            soname = path.rpartition("/")[2]
            if soname.partition(".so")[0] not in LARGE_AND_LINKED or exports_at_start(index, file, path):
                continue
            elf = read_library(index, file, path, symbols=True)
            print(f"read {soname} of {file.filename}", flush=True)
            if elf and elf.symbols and file.sha256:
                exports = " ".join(sorted(elf.symbols.exports))
                hashes.setdefault((soname, exports), []).append(file.sha256)
    table: dict[str, list[dict[str, Any]]] = {}
    for (soname, exports), wheels in sorted(hashes.items()):
        table.setdefault(soname, []).append({"wheels": wheels, "exports": exports})
    return table


def _wheels_that_torch_pins(index: Index) -> list[IndexFile]:
    files = {}
    for version in index.listing("torch").versions:
        if version < OLDEST_TORCH:
            continue
        for arch in ARCHES:
            chosen = resolve(index, [Requirement(f"torch=={version}")], Platform(arch, PythonVersion(12)))
            for distribution in chosen.installed:
                if catalogue.package_named(distribution.name):
                    files[distribution.filename] = index.file_of(distribution)
    return [files[name] for name in sorted(files)]
