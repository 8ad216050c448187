"""Find the NVIDIA libraries that are opened with dlopen at run time, and so appear in no DT_NEEDED."""

import posixpath
from collections.abc import Iterator

from tms_wheelkit.analysis.bundled_libraries import real_soname
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import SimulatedLoad
from tms_wheelkit.loader.tree import InstalledFile


def companion_libraries(file: InstalledFile) -> list[str]:
    """Return the libraries of its own package that an NVIDIA library opens to work, such as nvrtc's builtins."""
    if not file.elf:
        return []
    if file.distribution:
        shipped = {posixpath.basename(path) for path in file.distribution.libraries} - {file.name}
        return sorted(file.elf.dlopen_names & shipped)
    if not real_soname(file, file.elf).startswith("libnvrtc.so"):
        return []
    return sorted(name for name in file.elf.dlopen_names if name.startswith("libnvrtc-builtins.so."))


def unreachable_companions(load: SimulatedLoad) -> Iterator[tuple[InstalledFile, str]]:
    """Yield each loaded NVIDIA library that cannot find a library it opens to work, with the missing one's name."""
    for file in load.files:
        for name in companion_libraries(file):
            if not load.search(file, name).file and not _is_linked_in(load, file, name):
                yield file, name


def _is_linked_in(load: SimulatedLoad, file: InstalledFile, companion: str) -> bool:
    """Return whether `companion`, which `file` would dlopen, is already loaded and defines the file's weak symbols.

    nvrtc has weak references to its builtins, and opens nothing if they are defined.
    """
    if not file.elf or not file.elf.symbols:
        return False
    weak = {each.name for each in file.elf.symbols.imports if each.weak}
    if not weak:
        return False
    for other in load.loaded_by:
        elf = other.elf
        if elf and real_soname(other, elf) == companion and elf.symbols and weak & elf.symbols.exports:
            return True
    return False


def dlopened_nvidia_libraries(wheel: WheelAnalysis, file: InstalledFile, elf: Elf) -> list[list[str]]:
    """Return the NVIDIA libraries that a file may open with dlopen, each as the list of names that it tries."""
    if not elf.dlopen_names:
        return []
    names_by_library: dict[str, list[str]] = {}
    for name in sorted(elf.dlopen_names):
        names_by_library.setdefault(name.partition(".so")[0], []).append(name)

    checked_elsewhere = {*companion_libraries(file), real_soname(file, elf), *elf.needed}
    libraries = []
    for names in names_by_library.values():
        if not checked_elsewhere.isdisjoint(names) or not catalogue.is_nvidia_library(names[0]):
            continue
        if names[0].startswith("libnvrtc-builtins"):
            continue  # a static nvrtc has them linked in
        if not any(map(wheel.is_system, names)):
            libraries.append(names)
    return libraries
