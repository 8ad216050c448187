"""Give every file the `$ORIGIN`-relative entries that let it load first and alone."""

from dataclasses import replace
from typing import Literal

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.loader.entries import entry_kind, expand
from tms_wheelkit.loader.model import Load
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.sources import Sources
from tms_wheelkit.verify.checks.bundling import companions, openable
from tms_wheelkit.verify.checks.loading import JIT_LINKER
from tms_wheelkit.verify.target import admitted_pythons

Tag = Literal["rpath", "runpath"]


def plan_search_paths(draft: Draft, sources: Sources) -> None:
    planner = _Planner(draft, sources)
    for library in draft.libraries.values():
        planner.plan(library)


class _Planner:
    def __init__(self, draft: Draft, sources: Sources) -> None:
        self._subject, self._sources, self._tree = draft.subject, sources, sources.tree
        self._mode = draft.subject.settings.link_mode
        self._inheriting = {
            file.path for done in self._subject.loads for file in done.files if _inherits(done, file)
        }

    def plan(self, library: Library) -> None:
        """A file that reaches all it needs, and has nothing to lose, gets no edit."""
        file, elf = library.file, library.elf
        old_tag: Tag | None = (
            "runpath" if elf.runpath is not None else "rpath" if elf.rpath is not None else None
        )
        direct = [name for name in elf.needed if not self._subject.is_system(name) and "/" not in name]
        opened = [
            name for names in openable(self._subject, file, elf) for name in names if self._tree.named(name)
        ]
        lent, linked = self._help_for_providers(library, opened)
        tag = self._tag(library, old_tag, lends=bool(lent))
        names = [*direct, *companions(file), *opened, *linked, *(lent if tag == "rpath" else ())]

        entries = [entry for entry in dict.fromkeys(elf.search_path) if self._serves(entry, file)]
        has_dropped = len(entries) < len(set(elf.search_path))
        reached = {expand(entry, file, self._tree) for entry in entries}
        is_short = not all(
            reached.issuperset(self._sources.required_folders(library, name)) for name in names
        )
        if is_short or linked or has_dropped or (entries and tag != old_tag):
            # The wheel's copy of a library that the machine has too must stay in reach as well.
            names += [name for name in elf.needed if self._sources.was_found(library, name)]
            folders = self._new_folders(library, names, reached)
            entries += [self._tree.entry_for(file.folder, folder) for folder in folders]
        elif self._for_each_python(entries) == entries:
            return
        path = tuple(self._for_each_python(entries))
        library.edit = replace(library.edit, search_path=path, search_tag=tag, add_needed=tuple(linked))

    def _new_folders(self, library: Library, names: list[str], reached: set[str | None]) -> list[str]:
        """In the order of the names, but each after the folders whose library it has another copy of."""
        wanted = {name: self._sources.folders_for(library, name) for name in names}
        waiting = list(
            dict.fromkeys(each for folders in wanted.values() for each in folders if each not in reached)
        )
        shadows = {
            (copy.folder, folders[0])
            for name, folders in wanted.items()
            for copy in self._tree.named(name)
            if folders and copy.folder not in folders
        }
        ordered: list[str] = []
        while waiting:
            harmless = (each for each in waiting if not any((each, other) in shadows for other in waiting))
            ordered.append(next(harmless, waiting[0]))
            waiting.remove(ordered[-1])
        return ordered

    def _for_each_python(self, entries: list[str]) -> list[str]:
        """From a script's folder the way to site-packages names the Python, and an abi3 or py3 wheel fits many."""
        ours = f"/python{self._subject.platform.python}/site-packages"
        more = (
            entry.replace(ours, f"/python{python}/site-packages")
            for entry in entries
            if ours in entry
            for python in admitted_pythons(self._subject.inventory)
        )
        return list(dict.fromkeys([*entries, *more]))

    def _tag(self, library: Library, old: Tag | None, *, lends: bool) -> Tag:
        """An RPATH passes on to the libraries that a file loads; a RUNPATH does not, and cuts off inheritance."""
        if self._mode == "runpath":
            return "runpath"
        if self._mode == "rpath" or lends or (old is None and library.path in self._inheriting):
            return "rpath"
        return old or "runpath"

    def _help_for_providers(self, library: Library, opened: list[str]) -> tuple[list[str], list[str]]:
        """What the libraries from pip cannot find alone: those that our RPATH serves, and those we must link."""
        lent: list[str] = []
        linked: list[str] = []
        for file in self._sources.provided_files(library, opened):
            for elf, name in self._sources.out_of_reach(file):
                if elf.runpath is None and self._mode != "runpath":
                    lent.append(name)
                elif name in elf.needed:
                    linked.append(name)
            if self._mode == "rpath":
                # cuSPARSE's own RUNPATH would let LD_LIBRARY_PATH win, but a loaded name is not searched for.
                linked += [name for name in self._sources.needs_of(file) if name.startswith(JIT_LINKER)]
        return _not_linked_yet(library, lent), _not_linked_yet(library, linked)

    def _serves(self, entry: str, file: File) -> bool:
        """An entry into the installation stays, since a dlopen may use it, unless it is for another CUDA."""
        if entry_kind(entry) != "origin":
            return False
        folder = expand(entry, file, self._tree)
        if folder is None or self._tree.has_folder(folder):
            return True
        majors = {
            package.cuda_major for package in catalogue.packages().values() if folder in package.folders
        }
        was_emptied = self._subject.tree.has_folder(folder) and not majors
        is_stale = majors and self._subject.majors and majors.isdisjoint({*self._subject.majors, None})
        return not (was_emptied or is_stale)


def _not_linked_yet(library: Library, names: list[str]) -> list[str]:
    needed = library.elf.needed
    return [name for name in dict.fromkeys(names) if name not in needed]


def _inherits(done: Load, file: File) -> bool:
    """Whether a file that led to this one has an RPATH."""
    parent = done.loaded_by[file]
    while parent and not (parent.elf and parent.elf.rpath and parent.elf.runpath is None):
        parent = done.loaded_by[parent]
    return parent is not None
