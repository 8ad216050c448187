"""glibc's library search, as a pure function of the installed files."""

import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tms_wheelkit.loader.entries import expand
from tms_wheelkit.loader.tree import File, Tree

# "reused": already loaded under this name. "system": left to the machine, as libc and the driver are.
Outcome = Literal["found", "reused", "system", "missing"]


class Place(NamedTuple):
    """One search path entry, and the file that it would give."""

    owner: File
    tag: Literal["RPATH", "RUNPATH"]
    entry: str
    path: str | None  # None where the entry names nothing in the installation
    file: File | None


@dataclass(frozen=True)
class Step:
    """One request for a library. `places` holds the whole search path, also past the hit."""

    requester: File
    name: str
    outcome: Outcome
    file: File | None = None
    places: tuple[Place, ...] = ()

    @property
    def hit(self) -> Place | None:
        return next((place for place in self.places if self.file and place.file is self.file), None)


@dataclass
class Load:
    """What happens when `root` is loaded into a fresh process. Unlike glibc, it goes on past a failure."""

    tree: Tree
    is_system: Callable[[str], bool]
    root: File
    steps: list[Step] = field(default_factory=list)
    loaded_by: dict[File, File | None] = field(default_factory=dict)  # in load order
    _names: dict[str, File] = field(default_factory=dict)

    @property
    def files(self) -> list[File]:
        return list(self.loaded_by)

    @property
    def missing(self) -> list[Step]:
        return [step for step in self.steps if step.outcome == "missing"]

    def known_as(self, name: str) -> File | None:
        return self._names.get(name)

    def search(self, requester: File, name: str) -> Step:
        """Look a name up for a loaded file, as both DT_NEEDED and dlopen do."""
        if name in self._names:
            return Step(requester, name, "reused", self._names[name])
        places = tuple(self._places(requester, name))
        if file := next((place.file for place in places if place.file), None):
            return Step(requester, name, "found", file, places)
        return Step(requester, name, "system" if self.is_system(name) else "missing", None, places)

    def _places(self, requester: File, name: str) -> Iterator[Place]:
        if "/" in name:  # a path is opened as it is, with no search
            yield self._place(requester, "RUNPATH", name, expand(name, requester, self.tree))
            return
        has_runpath = requester.elf is not None and requester.elf.runpath is not None
        owner: File | None = requester
        while owner:
            if owner.elf and (owner is requester or owner.elf.runpath is None):
                for entry in owner.elf.search_path:
                    folder = expand(entry, owner, self.tree)
                    path = None if folder is None else posixpath.join(folder, name)
                    yield self._place(owner, "RUNPATH" if has_runpath else "RPATH", entry, path)
            owner = None if has_runpath else self.loaded_by[owner]

    def _place(self, owner: File, tag: Literal["RPATH", "RUNPATH"], entry: str, path: str | None) -> Place:
        file = None if path is None else self.tree.at(path)
        # A library for another processor is passed over, and the search goes on.
        usable = file is not None and (file.elf is None or file.elf.machine == self.tree.arch)
        return Place(owner, tag, entry, path, file if usable else None)

    def admit(self, file: File, name: str, requester: File | None) -> bool:
        """Record that `name` led to `file`. Return whether the file is new to the process."""
        self._names.setdefault(name, file)
        if file in self.loaded_by:
            return False
        self.loaded_by[file] = requester
        if file.elf and file.elf.soname:
            self._names.setdefault(file.elf.soname, file)
        return True


def load(
    root: File, tree: Tree, is_system: Callable[[str], bool], stand_ins: Mapping[str, File] | None = None
) -> Load:
    """Load `root` and, breadth first, all that it needs.

    `stand_ins` are taken for names that the search misses, as if something had loaded them beforehand.
    """
    result = Load(tree, is_system, root)
    result.admit(root, f"/{root.path}", None)
    queue = [root]
    for requester in queue:
        for name in requester.elf.needed if requester.elf else ():
            step = result.search(requester, name)
            if step.outcome == "missing" and stand_ins and name in stand_ins:
                step = Step(requester, name, "found", stand_ins[name])
            result.steps.append(step)
            # A name with $ORIGIN in it means another file to each requester.
            known_by = f"/{step.file.path}" if step.file and "/" in name else name
            if step.file and result.admit(step.file, known_by, requester):
                queue.append(step.file)
    return result
