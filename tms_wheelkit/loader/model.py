"""A model of how glibc's ld.so searches for libraries. It looks only at a tree of installed files."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tms_wheelkit.loader.tree import InstalledFile, InstalledTree

EntryKind = Literal["origin", "absolute", "relative", "empty"]
_TOKEN = re.compile(r"\$(?:\{(ORIGIN|LIB|PLATFORM)\}|(ORIGIN|LIB|PLATFORM)(?!\w))")
# "reused": already loaded under this name. "system": left to the machine, as libc and the driver are.
SearchOutcome = Literal["found", "reused", "system", "missing"]
SearchTag = Literal["RPATH", "RUNPATH"]


def entry_kind(entry: str) -> EntryKind:
    """Return whether a search path entry starts at $ORIGIN, or is absolute, relative or empty."""
    token = _TOKEN.match(entry)
    if token and "ORIGIN" in token.groups():
        return "origin"
    if entry.startswith("/"):
        return "absolute"
    return "relative" if entry else "empty"


def expand_entry(entry: str, owner: InstalledFile, tree: InstalledTree) -> str | None:
    """Return the path that a search path entry of `owner` names, or None if it is not in the installation."""
    entry = entry.lstrip("/")
    token = _TOKEN.match(entry)
    if not token or "ORIGIN" not in token.groups():
        return None
    values = {"LIB": "lib64", "PLATFORM": tree.arch, "ORIGIN": "$ORIGIN"}
    rest = _TOKEN.sub(lambda match: values[match[1] or match[2]], entry[token.end() :])
    if rest[:1] in ("", "/"):
        return tree.walk(owner.folder, rest)
    # `$ORIGIN.libs` lengthens the directory's own name.
    suffix, _, steps = rest.partition("/")
    return tree.walk(owner.folder + suffix, steps) if owner.folder else None


class SearchPathEntry(NamedTuple):
    """One entry of a file's RPATH or RUNPATH, and the folder that it names."""

    owner: InstalledFile
    tag: SearchTag
    text: str
    folder: str | None  # None where it names nothing in the installation


def _own_entries(file: InstalledFile, tree: InstalledTree) -> list[SearchPathEntry]:
    """Return the entries of a file's own RUNPATH or RPATH."""
    if file.elf is None:
        return []
    tag: SearchTag = "RPATH" if file.elf.runpath is None else "RUNPATH"
    return [SearchPathEntry(file, tag, text, expand_entry(text, file, tree)) for text in file.elf.search_path]


class SearchCandidate(NamedTuple):
    """A path at which the loader looks for a library, the entry that led there, and the file it finds."""

    owner: InstalledFile
    tag: SearchTag
    entry: str
    path: str | None
    file: InstalledFile | None


class SearchPath:
    """The entries in which one file's libraries are searched, with each directory only once."""

    def __init__(self, tree: InstalledTree, entries: Iterable[SearchPathEntry] = ()) -> None:
        """Keep the first of the entries that name each directory, in order."""
        self._tree = tree
        first: dict[tuple[str | None, str], SearchPathEntry] = {}
        for entry in entries:
            # Entries outside the installation have no folder, so their text tells them apart.
            text = entry.text if entry.folder is None else ""
            first.setdefault((entry.folder, text), entry)
        self.entries = tuple(first.values())

    @cached_property
    def has_unknown_folder(self) -> bool:
        """Whether an entry names a directory of the installation that no known file is in."""
        return not all(self._tree.has_folder(each.folder) for each in self.entries if each.folder is not None)

    def places(self, name: str) -> tuple[SearchCandidate, ...]:
        """Return each place where a library with this name would be looked for, in order."""
        return tuple(self._candidate(entry, name) for entry in self.entries)

    def first(self, name: str) -> SearchCandidate | None:
        """Return the first place that has a loadable library with this name, or None."""
        places = (self._candidate(entry, name) for entry in self.entries)
        return next((place for place in places if place.file), None)

    def _candidate(self, entry: SearchPathEntry, name: str) -> SearchCandidate:
        """Return what the loader finds when it looks for a library in one entry."""
        path = None if entry.folder is None else posixpath.join(entry.folder, name)
        return SearchCandidate(entry.owner, entry.tag, entry.text, path, _loadable_file(self._tree, path))


def _loadable_file(tree: InstalledTree, path: str | None) -> InstalledFile | None:
    """Return the file at a path, unless it is for another architecture: the loader skips such a file."""
    file = None if path is None else tree.at(path)
    if file and file.elf and file.elf.machine != tree.arch:
        return None
    return file


class LoadStep(NamedTuple):
    """One request for a library, and its result."""

    requester: InstalledFile
    name: str
    outcome: SearchOutcome
    file: InstalledFile | None = None
    searched: SearchPath | SearchCandidate | None = None  # a name with a slash has one place, and no search
    hit: SearchCandidate | None = None

    @property
    def places(self) -> tuple[SearchCandidate, ...]:
        """All the places on the search path, including those after the hit."""
        if isinstance(self.searched, SearchPath):
            return self.searched.places(self.name)
        return (self.searched,) if self.searched else ()


@dataclass
class SimulatedLoad:
    """The result of loading `root` into a fresh process. Unlike glibc, it continues after a missing library."""

    tree: InstalledTree
    is_system: Callable[[str], bool]
    root: InstalledFile
    steps: list[LoadStep] = field(default_factory=list)
    loaded_by: dict[InstalledFile, InstalledFile | None] = field(default_factory=dict)  # in load order
    missing: list[LoadStep] = field(default_factory=list)
    _names: dict[str, InstalledFile] = field(default_factory=dict)  # by requested name and by soname
    _paths: dict[InstalledFile, SearchPath] = field(default_factory=dict)
    _rpath_passed_on: dict[InstalledFile | None, SearchPath] = field(default_factory=dict)

    @property
    def files(self) -> list[InstalledFile]:
        """The loaded files, in load order."""
        return list(self.loaded_by)

    def known_as(self, name: str) -> InstalledFile | None:
        """Return the loaded file that a request for this name would reuse, or None."""
        return self._names.get(name)

    def search(self, requester: InstalledFile, name: str) -> LoadStep:
        """Search for a library on behalf of a loaded file, as both DT_NEEDED and dlopen do. Nothing is loaded."""
        if name in self._names:
            return LoadStep(requester, name, "reused", self._names[name])
        searched: SearchPath | SearchCandidate
        if "/" in name:
            path = expand_entry(name, requester, self.tree)
            searched = SearchCandidate(requester, "RUNPATH", name, path, _loadable_file(self.tree, path))
            hit = searched if searched.file else None
        else:
            searched = self._paths[requester]
            hit = searched.first(name)
        if hit:
            return LoadStep(requester, name, "found", file=hit.file, searched=searched, hit=hit)
        outcome: SearchOutcome = "system" if self.is_system(name) else "missing"
        return LoadStep(requester, name, outcome, searched=searched)

    def _record_search_path(self, file: InstalledFile, requester: InstalledFile | None) -> None:
        """Record where a newly loaded file searches, and which RPATH it passes on to the files it loads."""
        inherited = self._rpath_passed_on.get(requester) or SearchPath(self.tree)
        own = _own_entries(file, self.tree)
        if file.elf and file.elf.runpath is not None:
            # A file with a RUNPATH ignores the inherited RPATH, but still passes it on.
            self._paths[file] = SearchPath(self.tree, own)
            self._rpath_passed_on[file] = inherited
        else:
            path = SearchPath(self.tree, [*own, *inherited.entries]) if own else inherited
            self._paths[file] = path
            self._rpath_passed_on[file] = path

    def admit(self, file: InstalledFile, name: str, requester: InstalledFile | None) -> bool:
        """Record that `name` led to `file`. Return whether the file is new to the process."""
        self._names.setdefault(name, file)
        if file in self.loaded_by:
            return False
        self.loaded_by[file] = requester
        self._record_search_path(file, requester)
        if file.elf and file.elf.soname:
            self._names.setdefault(file.elf.soname, file)
        return True


def simulate_load(
    root: InstalledFile,
    tree: InstalledTree,
    is_system: Callable[[str], bool],
    preloaded: Mapping[str, InstalledFile] | None = None,
) -> SimulatedLoad:
    """Simulate loading `root` and, breadth first, all that it needs.

    `is_system` says whether a name is left to the machine. A name that is otherwise missing is taken from
    `preloaded`, as if something had loaded that file beforehand.
    """
    result = SimulatedLoad(tree, is_system, root)
    result.admit(root, f"/{root.path}", None)
    queue = [root]
    for requester in queue:
        if not requester.elf:
            continue
        for name in requester.elf.needed:
            step = result.search(requester, name)
            if step.outcome == "missing" and preloaded and name in preloaded:
                step = LoadStep(requester, name, "found", preloaded[name])
            result.steps.append(step)
            if step.outcome == "missing":
                result.missing.append(step)
            if step.file is None:
                continue
            # A name with $ORIGIN in it means a different file to each requester, so it is recorded by its path.
            known_by = f"/{step.file.path}" if "/" in name else name
            if result.admit(step.file, known_by, requester):
                queue.append(step.file)
    return result
