"""Libraries that the search misses, and how much each miss matters.

Many working wheels have files that cannot load alone, because their Python loads the dependencies first.
"""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.loader.model import Load, Step
from tms_wheelkit.loader.tree import File
from tms_wheelkit.verify.subject import Subject, is_module, is_torch_library

# fatal: it will not load. optional: only a plugin or a dependency's own file is hit.
# preloaded: something loads the library first. unknown: a requirement that could not be read may hold it.
Verdict = Literal["fatal", "optional", "preloaded", "unknown"]
_WORST_FIRST: tuple[Verdict, ...] = ("fatal", "optional", "preloaded", "unknown")


@dataclass(frozen=True)
class Leftover:
    load: Load
    step: Step
    file: File  # the wheel's own file that leads to the request
    verdict: Verdict
    preloader: str | None = None


def find_leftovers(subject: Subject, loads: Iterable[Load]) -> list[Leftover]:
    """One for each file and library, with the worst verdict that any root gives it."""
    found = [_judge(subject, load, step) for load in loads for step in load.missing]
    worst: dict[tuple[File, str], Leftover] = {}
    for leftover in sorted(found, key=lambda leftover: _WORST_FIRST.index(leftover.verdict)):
        worst.setdefault((leftover.file, leftover.step.name), leftover)
    return list(worst.values())


def own_ancestor(load: Load, file: File) -> File:
    while file.provider and (parent := load.loaded_by[file]):
        file = parent
    return file


def _judge(subject: Subject, load: Load, step: Step) -> Leftover:
    file, root = own_ancestor(load, step.requester), subject.own[load.root]
    if _may_lie_in_unread_requirement(subject, step):
        return Leftover(load, step, file, "unknown")
    if root.kind == "executable":
        return Leftover(load, step, file, "fatal")
    if preloader := find_preloader(subject, step.name):
        return Leftover(load, step, file, "preloaded", preloader)
    matters = catalogue.is_nvidia(step.name) or (
        is_module(load.root.path, root) and not step.requester.provider
    )
    return Leftover(load, step, file, "fatal" if matters else "optional")


def _may_lie_in_unread_requirement(subject: Subject, step: Step) -> bool:
    paths = (place.path for place in step.places if place.path is not None)
    return bool(subject.supply.unread) and any(
        not subject.tree.has_folder(posixpath.dirname(p)) for p in paths
    )


def find_preloader(subject: Subject, name: str) -> str | None:
    """What there is evidence of loading this library before the wheel's own files ask for it."""
    is_nvidia, shipped, hints = catalogue.is_nvidia(name), subject.supply.shipping(name), subject.hints
    in_torch = is_torch_library(name) or any(provider.name == "torch" for provider, _ in shipped)
    if (is_nvidia or in_torch) and subject.uses_torch:
        return "torch"
    if is_nvidia and hints.calls_pathfinder:
        return "cuda.pathfinder"
    if (shipped or subject.supply.unread) and hints.calls_load_library:
        return "a load_library() call"
    copies = [file.name for file, elf in subject.own.items() if name in (file.name, elf.soname)]
    # A name that is put together at run time may be a mere probe, so it counts only if the file is there.
    for spelling in (name, *copies):
        if naming := hints.file_naming(spelling, loosely=bool(shipped or copies)):
            return naming
    for provider, path in shipped:
        package = path.partition("/")[0].removesuffix(".libs")
        has_modules = any(".cpython-" in file or ".abi3." in file for file in provider.libraries)
        if has_modules and hints.imports(package):
            return f"import {package}"
    return None
