"""Give every file the `$ORIGIN`-relative entries that let it load first and alone."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.entries import entry_kind, expand
from tms_wheelkit.loader.model import Load
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.needs import package_for
from tms_wheelkit.verify.checks.bundling import companions, openable
from tms_wheelkit.verify.checks.loading import JIT_LINKER
from tms_wheelkit.verify.subject import TORCH, is_torch_library
from tms_wheelkit.verify.supply import Supply, name_of
from tms_wheelkit.verify.target import admitted_pythons

Tag = Literal["rpath", "runpath"]


class PathPlanner:
    def __init__(self, draft: Draft, supply: Supply) -> None:
        self._draft, self._subject, self._supply = draft, draft.subject, supply
        self._newly_required = set(map(name_of, set(supply.requires) - set(draft.subject.supply.requires)))
        self._mode = draft.subject.settings.link_mode
        self._files = {member: library.file for member, library in draft.libraries.items()}
        gone = {
            member.installed_path
            for member in self._subject.inventory.members
            if member.name in draft.removed
        }
        self._tree = self._subject.tree_of(self._files.values(), supply, without=gone)
        # Which file each name led to before, and which files were loaded under another's RPATH.
        steps = (step for done in self._subject.loads for step in done.steps)
        self._picked = {(step.requester.path, step.name): step.file.path for step in steps if step.file}
        self._heirs = {
            file.path for done in self._subject.loads for file in done.files if _inherits(done, file)
        }

    def plan(self) -> None:
        for member, library in self._draft.libraries.items():
            self._plan(library, self._files[member])

    def provided_files(self, library: Library, opened: Iterable[str] = ()) -> list[File]:
        """The files from pip that a library links or opens, and those that they link in turn."""
        names = [*library.elf.needed, *opened]
        files: list[File] = []
        for name in names:
            if (file := self.source_of(library, name)) and file.provider and file not in files:
                files.append(file)
                names += self.needs_of(file)
        return files

    def needs_of(self, file: File) -> list[str]:
        """What any admitted version of a file from pip links, as far as it is installed."""
        names = (name for elf in self._versions_of(file) for name in elf.needed)
        return [name for name in dict.fromkeys(names) if self._tree.named(name)]

    def _versions_of(self, file: File) -> list[Elf]:
        """The version that is installed today and the oldest known, since a requirement admits several."""
        package = catalogue.package_named(file.provider.name) if file.provider else None
        oldest = package.known_facts(file.name, self._tree.arch) if package else None
        return [elf for elf in (file.elf, oldest) if elf]

    def source_of(self, library: Library, name: str) -> File | None:
        """The file that should answer to a name: the one that does or did, else the wheel's own, else pip's."""
        copies = self._tree.named(name)
        if len(copies) > 1:
            file = self._files[library.member]
            folders = [expand(entry, file, self._tree) for entry in library.before.search_path]
            paths = [posixpath.join(folder, name) for folder in folders if folder is not None]
            for path in (*paths, self._picked.get((library.path, name), "")):
                if found := self._tree.at(path):
                    return found
        if own := [file for file in copies if not file.provider]:
            return max(
                own, key=lambda file: len(posixpath.commonpath([f"x/{file.path}", f"x/{library.path}"]))
            )
        if len(copies) > 1 and (package := package_for(self._draft, self._supply, name, library.elf.needed)):
            copies = [
                file for file in copies if file.provider and file.provider.name == package.name
            ] or copies
        return next(iter(copies), None)

    def _plan(self, library: Library, file: File) -> None:
        elf = library.elf
        old_tag: Tag | None = (
            "runpath" if elf.runpath is not None else "rpath" if elf.rpath is not None else None
        )
        direct = [name for name in elf.needed if not self._subject.is_system(name) and "/" not in name]
        opened = [
            name for names in openable(self._subject, file, elf) for name in names if self._tree.named(name)
        ]
        inherited, linked = self._providers_wants(library, opened)
        tag = self._tag(library, old_tag, bool(inherited))
        names = [*direct, *companions(file), *opened, *linked, *(inherited if tag == "rpath" else ())]

        entries = [entry for entry in dict.fromkeys(elf.search_path) if self._serves(entry, file)]
        has_dropped = len(entries) < len(set(elf.search_path))
        reached = {expand(entry, file, self._tree) for entry in entries}
        is_short = not reached.issuperset(
            folder for name in names for folder in self._required_folders(library, name)
        )
        # Its own copy of a library that the machine has too must stay in reach once it stops inheriting.
        names += [name for name in elf.needed if name not in names and (library.path, name) in self._picked]
        if is_short or linked or has_dropped or (entries and tag != old_tag):
            entries += [
                self._tree.entry_for(file.folder, each) for each in self._new_folders(library, names, reached)
            ]
        elif self._for_each_python(entries) == entries:
            return
        library.edit = replace(
            library.edit,
            search_path=tuple(self._for_each_python(entries)),
            search_tag=tag,
            add_needed=tuple(linked),
        )

    def _required_folders(self, library: Library, name: str) -> list[str]:
        """Today's folder is enough under the author's requirement. A range of ours must hold for all that it admits."""
        source, folders = self.source_of(library, name), self.folders_for(library, name)
        return (
            folders
            if source and source.provider and source.provider.name in self._newly_required
            else folders[:1]
        )

    def _new_folders(self, library: Library, names: list[str], reached: set[str | None]) -> list[str]:
        """In the order of the names, but each after the folders whose library it has another copy of."""
        wanted = {name: self.folders_for(library, name) for name in names}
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

    def _tag(self, library: Library, old: Tag | None, provider_inherits: bool) -> Tag:
        """An RPATH passes on to the libraries that a file loads; a RUNPATH does not, and cuts off inheritance."""
        if self._mode == "runpath":
            return "runpath"
        if self._mode == "rpath" or provider_inherits or (old is None and library.path in self._heirs):
            return "rpath"
        return old or "runpath"

    def _providers_wants(self, library: Library, opened: list[str]) -> tuple[list[str], list[str]]:
        """What the libraries from pip cannot find alone: those that our RPATH serves, and those we must link."""
        inherited: list[str] = []
        linked: list[str] = []
        for file in self.provided_files(library, opened):
            for elf, name in self._out_of_reach(file):
                if elf.runpath is None and self._mode != "runpath":
                    inherited.append(name)
                elif name in elf.needed:
                    linked.append(name)
            if self._mode == "rpath":
                # cuSPARSE's own RUNPATH would let LD_LIBRARY_PATH win, but a loaded name is not searched for.
                linked += [name for name in self.needs_of(file) if name.startswith(JIT_LINKER)]
        ours = library.elf.needed
        return [n for n in dict.fromkeys(inherited) if n not in ours], [
            n for n in dict.fromkeys(linked) if n not in ours
        ]

    def _out_of_reach(self, file: File) -> Iterator[tuple[Elf, str]]:
        """Installed libraries that a version of the file asks for, and that its own search path misses."""
        for elf in self._versions_of(file):
            folders = [expand(entry, file, self._tree) for entry in elf.search_path]
            for name in (*elf.needed, *companions(file)):
                copies = self._tree.named(name)
                if (
                    copies
                    and not self._subject.is_system(name)
                    and not any(c.folder in folders for c in copies)
                ):
                    yield elf, name

    def folders_for(self, library: Library, name: str) -> list[str]:
        """Where the library is now, then where other versions of its package keep it."""
        source = self.source_of(library, name)
        if source and not source.provider:
            return [source.folder]
        if source and source.provider:
            package = catalogue.package_named(source.provider.name)
            return list(dict.fromkeys([source.folder, *(package.folders if package else ())]))
        # The index could not tell, or does not have the package.
        if is_torch_library(name):
            return [f"{TORCH}/lib"]
        known = package_for(self._draft, self._supply, name, library.elf.needed)
        return list(known.folders) if known else []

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


def _inherits(done: Load, file: File) -> bool:
    parent = done.loaded_by[file]
    while parent and not (parent.elf and parent.elf.rpath and parent.elf.runpath is None):
        parent = done.loaded_by[parent]
    return parent is not None
