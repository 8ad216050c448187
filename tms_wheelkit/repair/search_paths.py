"""Which installed file should answer to each name, and the `$ORIGIN`-relative entries that lead there."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from tms_wheelkit.analysis.opened_libraries import companions, openable
from tms_wheelkit.analysis.requirements import ResolvedRequirements, name_of
from tms_wheelkit.analysis.target import admitted_pythons
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import JIT_LINKER
from tms_wheelkit.cuda.torch import TORCH_LIBRARY_FOLDER, is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import Load, entry_kind, expand
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.nvidia_packages import package_for

Tag = Literal["rpath", "runpath"]


class Sources:
    def __init__(self, draft: Draft, resolved: ResolvedRequirements) -> None:
        self._draft, self.resolved, wheel = draft, resolved, draft.wheel
        gone = {member.installed_path for member in wheel.inventory.members if member.name in draft.removed}
        self.tree = wheel.tree_of(draft.own, resolved, without=gone)
        self._newly_required = set(map(name_of, set(resolved.requires) - set(wheel.resolved.requires)))
        steps = (step for done in wheel.loads for step in done.steps)
        self._found_before = {(step.requester.path, step.name): step.file.path for step in steps if step.file}

    def was_found(self, library: Library, name: str) -> bool:
        return (library.path, name) in self._found_before

    def file_for(self, library: Library, name: str) -> File | None:
        """Of several: the one that answered before, else the wheel's nearest, else that of the library's CUDA."""
        copies = self.tree.named(name)
        if len(copies) < 2:
            return next(iter(copies), None)
        file = library.file
        folders = (expand(entry, file, self.tree) for entry in library.before.search_path)
        in_reach = (posixpath.join(folder, name) for folder in folders if folder is not None)
        for path in (*in_reach, self._found_before.get((library.path, name), "")):
            if found := self.tree.at(path):
                return found
        if own := [copy for copy in copies if not copy.distribution]:
            return max(
                own, key=lambda copy: len(posixpath.commonpath([f"x/{copy.path}", f"x/{library.path}"]))
            )
        package = package_for(self._draft, self.resolved, name, library.elf.needed)
        return next(
            (c for c in copies if package and c.distribution and c.distribution.name == package.name),
            copies[0],
        )

    def folders_for(self, library: Library, name: str) -> list[str]:
        """Where the library is now, then where other versions of its package keep it."""
        if file := self.file_for(library, name):
            package = catalogue.package_named(file.distribution.name) if file.distribution else None
            return list(dict.fromkeys([file.folder, *(package.folders if package else ())]))
        # The index could not tell, or does not have the package.
        if is_torch_library(name):
            return [TORCH_LIBRARY_FOLDER]
        package = package_for(self._draft, self.resolved, name, library.elf.needed)
        return list(package.folders) if package else []

    def required_folders(self, library: Library, name: str) -> list[str]:
        """Today's folder is enough under the author's requirement. A range of ours must hold for all that it admits."""
        file, folders = self.file_for(library, name), self.folders_for(library, name)
        is_ours = file and file.distribution and file.distribution.name in self._newly_required
        return folders if is_ours else folders[:1]

    def provided_files(self, library: Library, opened: Iterable[str] = ()) -> list[File]:
        """The files from pip that a library links or opens, and those that they link in turn."""
        names = [*library.elf.needed, *opened]
        files: list[File] = []
        for name in names:
            if (file := self.file_for(library, name)) and file.distribution and file not in files:
                files.append(file)
                names += self.needs_of(file)
        return files

    def needs_of(self, file: File) -> list[str]:
        """What any admitted version of a file from pip links, as far as it is installed."""
        names = (name for elf in self._versions_of(file) for name in elf.needed)
        return [name for name in dict.fromkeys(names) if self.tree.named(name)]

    def out_of_reach(self, file: File) -> Iterator[tuple[Elf, str]]:
        """Installed libraries that a version of a file from pip asks for, and that its own search path misses."""
        for elf in self._versions_of(file):
            folders = [expand(entry, file, self.tree) for entry in elf.search_path]
            for name in (*elf.needed, *companions(file)):
                copies = () if self._draft.wheel.is_system(name) else self.tree.named(name)
                if copies and not any(copy.folder in folders for copy in copies):
                    yield elf, name

    def _versions_of(self, file: File) -> list[Elf]:
        """The version that is installed today and the oldest known, since a requirement admits several."""
        package = catalogue.package_named(file.distribution.name) if file.distribution else None
        oldest = package.known_facts(file.name, self.tree.arch) if package else None
        return [elf for elf in (file.elf, oldest) if elf]


def plan_search_paths(draft: Draft, sources: Sources) -> None:
    planner = _Planner(draft, sources)
    for library in draft.libraries.values():
        planner.plan(library)


class _Planner:
    def __init__(self, draft: Draft, sources: Sources) -> None:
        self._wheel, self._sources, self._tree = draft.wheel, sources, sources.tree
        self._mode = draft.wheel.options.link_mode
        self._inheriting = {
            file.path for done in self._wheel.loads for file in done.files if _inherits(done, file)
        }

    def plan(self, library: Library) -> None:
        """A file that reaches all it needs, and has nothing to lose, gets no edit."""
        file, elf = library.file, library.elf
        old_tag: Tag | None = (
            "runpath" if elf.runpath is not None else "rpath" if elf.rpath is not None else None
        )
        direct = [name for name in elf.needed if not self._wheel.is_system(name) and "/" not in name]
        opened = [
            name for names in openable(self._wheel, file, elf) for name in names if self._tree.named(name)
        ]
        lent, linked = self._help_for_providers(library, opened)
        tag = self._tag(library, old_tag, lends=bool(lent))
        names = [*direct, *companions(file), *opened, *linked, *(lent if tag == "rpath" else ())]

        entries = [entry for entry in dict.fromkeys(elf.search_path) if self._stays(entry, file)]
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
        ours = f"/python{self._wheel.platform.python}/site-packages"
        more = (
            entry.replace(ours, f"/python{python}/site-packages")
            for entry in entries
            if ours in entry
            for python in admitted_pythons(self._wheel.inventory)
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
        """What the libraries from pip cannot find alone: those that our RPATH leads to, and those we must link."""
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

    def _stays(self, entry: str, file: File) -> bool:
        """An entry into the installation stays, since a dlopen may use it, unless it is for another CUDA."""
        if entry_kind(entry) != "origin":
            return False
        folder = expand(entry, file, self._tree)
        if folder is None or self._tree.has_folder(folder):
            return True
        majors = {
            package.cuda_major for package in catalogue.packages().values() if folder in package.folders
        }
        was_emptied = self._wheel.tree.has_folder(folder) and not majors
        is_stale = majors and self._wheel.majors and majors.isdisjoint({*self._wheel.majors, None})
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
