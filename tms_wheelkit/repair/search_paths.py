"""Plan the search path (RPATH or RUNPATH) of each ELF file, so that it finds its libraries once installed."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from tms_wheelkit.analysis.opened_libraries import companion_libraries, dlopened_nvidia_libraries
from tms_wheelkit.analysis.requirements import ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.target import admitted_pythons
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import JIT_LINKER
from tms_wheelkit.cuda.torch import TORCH_LIBRARY_FOLDER, is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import SimulatedLoad, entry_kind, expand_entry
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.nvidia_packages import package_providing

SearchTag = Literal["rpath", "runpath"]


class LibraryFinder:
    """Decides which installed file the loader should use for each library name, once the wheel is repaired."""

    def __init__(self, draft: Draft, resolved: ResolvedRequirements) -> None:
        """Lay out the files as they will be installed after the repair, and note what the loader found before it."""
        wheel = draft.wheel
        self._draft = draft
        self.resolved = resolved
        removed = {
            member.installed_path for member in wheel.inventory.members if member.name in draft.removed
        }
        self.tree = wheel.installed_tree_for(draft.elf_files, resolved, without=removed)
        new_requirements = set(resolved.requires) - set(wheel.resolved.requires)
        self._required_by_repair = {requirement_name(requirement) for requirement in new_requirements}
        # The file that the loader found before the repair, by the path of the file that needs it and by its name.
        self._found_before: dict[tuple[str, str], str] = {}
        for load in wheel.loads:
            for step in load.steps:
                if step.file:
                    self._found_before[step.requester.path, step.name] = step.file.path

    def was_found(self, library: Library, name: str) -> bool:
        """Return whether, before the repair, the loader found `name` for this library in the installation."""
        return (library.path, name) in self._found_before

    def find(self, library: Library, name: str) -> InstalledFile | None:
        """Return the installed file that `library` should get for `name`, or None if there is none.

        Of several files, prefer the one that it got before the repair, then the nearest one in the wheel, and
        then the one for its own CUDA major.
        """
        copies = self.tree.named(name)
        if not copies:
            return None
        if len(copies) == 1:
            return copies[0]
        if previous := self._previous_file(library, name):
            return previous
        if in_wheel := [copy for copy in copies if not copy.distribution]:
            return max(in_wheel, key=lambda copy: _common_path_length(copy.path, library.path))
        package = package_providing(self._draft, self.resolved, name, linked_with=library.elf.needed)
        for copy in copies:
            if package and copy.distribution and copy.distribution.name == package.name:
                return copy
        return copies[0]

    def _previous_file(self, library: Library, name: str) -> InstalledFile | None:
        """Return the file that met a library's DT_NEEDED entry `name` before the repair, if it is still installed."""
        file = library.file
        for entry in library.before.search_path:
            folder = expand_entry(entry, file, self.tree)
            if folder is None:
                continue
            if found := self.tree.at(posixpath.join(folder, name)):
                return found
        return self.tree.at(self._found_before.get((library.path, name), ""))

    def possible_folders(self, library: Library, name: str) -> list[str]:
        """Return the directory that has `name` now, followed by those where other versions of its package have it."""
        if file := self.find(library, name):
            folders = [file.folder]
            if package := _nvidia_package_of(file):
                folders += package.folders
            return list(dict.fromkeys(folders))
        # The index could not be read, or does not have the package.
        if is_torch_library(name):
            return [TORCH_LIBRARY_FOLDER]
        package = package_providing(self._draft, self.resolved, name, linked_with=library.elf.needed)
        return list(package.folders) if package else []

    def required_folders(self, library: Library, name: str) -> list[str]:
        """Return the directories that the library's search path must have for `name`.

        Under the author's own requirement, the present directory is enough. A requirement that repair wrote must
        work for every version that it allows.
        """
        file = self.find(library, name)
        folders = self.possible_folders(library, name)
        if file and file.distribution and file.distribution.name in self._required_by_repair:
            return folders
        return folders[:1]

    def files_from_pip(self, library: Library, opened: Iterable[str] = ()) -> list[InstalledFile]:
        """Return the dependencies' files that a library links or opens, and the files that those link in turn."""
        names = [*library.elf.needed, *opened]
        files: list[InstalledFile] = []
        for name in names:  # the list grows during the loop
            file = self.find(library, name)
            if file and file.distribution and file not in files:
                files.append(file)
                names += self.installed_needs(file)
        return files

    def installed_needs(self, file: InstalledFile) -> list[str]:
        """Return the installed libraries that a dependency's file links, in its present or its oldest version."""
        names = dict.fromkeys(name for elf in self._known_versions(file) for name in elf.needed)
        return [name for name in names if self.tree.named(name)]

    def unreachable_needs(self, file: InstalledFile) -> Iterator[tuple[Elf, str]]:
        """Yield the installed libraries that a dependency's file needs, but that its own search path does not reach.

        Each name comes with the facts of the file's version that needs it.
        """
        for elf in self._known_versions(file):
            folders = [expand_entry(entry, file, self.tree) for entry in elf.search_path]
            for name in (*elf.needed, *companion_libraries(file)):
                if self._draft.wheel.is_system(name):
                    continue
                copies = self.tree.named(name)
                if copies and not any(copy.folder in folders for copy in copies):
                    yield elf, name

    def _known_versions(self, file: InstalledFile) -> list[Elf]:
        """Return the facts of a file as installed now and in its oldest known version, which a user may also have."""
        package = _nvidia_package_of(file)
        oldest = package.library_facts(file.name, self.tree.arch) if package else None
        return [elf for elf in (file.elf, oldest) if elf]


def _nvidia_package_of(file: InstalledFile) -> catalogue.NvidiaPackage | None:
    """Return the catalogue's entry for the package that installs a file, or None if that is not one of NVIDIA's."""
    return catalogue.package_named(file.distribution.name) if file.distribution else None


def _common_path_length(first: str, second: str) -> int:
    """Return a number that grows with the length of the leading directories that two installed paths share."""
    return len(posixpath.commonpath([f"root/{first}", f"root/{second}"]))


def plan_search_paths(draft: Draft, finder: LibraryFinder) -> None:
    """Add a new search path to the edit of each library that needs one."""
    planner = _SearchPathPlanner(draft, finder)
    for library in draft.libraries.values():
        planner.plan(library)


class _SearchPathPlanner:
    """Plans the search paths of one wheel's libraries."""

    def __init__(self, draft: Draft, finder: LibraryFinder) -> None:
        """Note which files inherit an RPATH from a file that loads them, before the repair."""
        self._wheel = draft.wheel
        self._finder = finder
        self._tree = finder.tree
        self._link_mode = draft.wheel.options.link_mode
        self._inheriting_rpath = {
            file.path for load in self._wheel.loads for file in load.files if _inherits_rpath(load, file)
        }

    def plan(self, library: Library) -> None:
        """Set a library's new search path. One that reaches all it needs and has no bad entry is not edited."""
        file = library.file
        elf = library.elf
        opened = self._opened_libraries(file, elf)
        via_rpath, to_link = self._indirect_libraries(library, opened)
        old_tag = _search_tag_of(elf)
        tag = self._choose_tag(library, old_tag, needs_rpath=bool(via_rpath))

        names = [name for name in elf.needed if not self._wheel.is_system(name) and "/" not in name]
        names += companion_libraries(file) + opened + to_link
        if tag == "rpath":
            names += via_rpath

        entries = [entry for entry in dict.fromkeys(elf.search_path) if self._should_keep(entry, file)]
        reached = {expand_entry(entry, file, self._tree) for entry in entries}
        reaches_all = all(reached.issuperset(self._finder.required_folders(library, name)) for name in names)
        drops_entries = len(entries) < len(set(elf.search_path))
        changes_tag = bool(entries) and tag != old_tag
        if not reaches_all or to_link or drops_entries or changes_tag:
            # If the file has used a bundled copy of a system library, that copy must stay in reach.
            names += [name for name in elf.needed if self._finder.was_found(library, name)]
            for folder in self._folders_to_add(library, names, reached):
                entries.append(self._tree.entry_for(file.folder, folder))
        elif self._for_every_python(entries) == entries:
            return
        search_path = tuple(self._for_every_python(entries))
        library.edit = replace(
            library.edit, search_path=search_path, search_tag=tag, add_needed=tuple(to_link)
        )

    def _opened_libraries(self, file: InstalledFile, elf: Elf) -> list[str]:
        """Return the installed NVIDIA libraries that a file may open with dlopen."""
        opened = []
        for alternatives in dlopened_nvidia_libraries(self._wheel, file, elf):
            opened += [name for name in alternatives if self._tree.named(name)]
        return opened

    def _folders_to_add(self, library: Library, names: list[str], reached: set[str | None]) -> list[str]:
        """Return the directories to add to a search path for these names, in the order of the names.

        As an exception, a directory with an unwanted copy of a library goes after the one with the wanted copy.
        """
        folders_by_name = {name: self._finder.possible_folders(library, name) for name in names}
        remaining: list[str] = []
        would_shadow = set()  # pairs of a directory with an unwanted copy, and the one with the wanted copy
        for name, folders in folders_by_name.items():
            for folder in folders:
                if folder not in reached and folder not in remaining:
                    remaining.append(folder)
            for copy in self._tree.named(name):
                if folders and copy.folder not in folders:
                    would_shadow.add((copy.folder, folders[0]))

        def shadows_nothing(folder: str) -> bool:
            """Return whether a directory can come next without hiding the wanted copy of a library in a later one."""
            return not any((folder, other) in would_shadow for other in remaining)

        ordered = []
        while remaining:
            folder = next(filter(shadows_nothing, remaining), remaining[0])
            ordered.append(folder)
            remaining.remove(folder)
        return ordered

    def _for_every_python(self, entries: list[str]) -> list[str]:
        """Return the entries, with a copy for every other supported Python of each entry that names a Python.

        The path from the scripts directory to site-packages has the version in it, and an abi3 or py3 wheel can be
        installed in many versions.
        """
        site_packages = f"/python{self._wheel.platform.python}/site-packages"
        result = list(entries)
        for entry in entries:
            if site_packages in entry:
                for python in admitted_pythons(self._wheel.inventory):
                    result.append(entry.replace(site_packages, f"/python{python}/site-packages"))
        return list(dict.fromkeys(result))

    def _choose_tag(self, library: Library, old_tag: SearchTag | None, *, needs_rpath: bool) -> SearchTag:
        """Choose between RPATH and RUNPATH for a library.

        An RPATH is inherited by the libraries that a file loads. A RUNPATH is not, and it also stops the file
        from using an RPATH that it would inherit.
        """
        if self._link_mode == "runpath":
            return "runpath"
        if self._link_mode == "rpath" or needs_rpath:
            return "rpath"
        if old_tag:
            return old_tag
        return "rpath" if library.path in self._inheriting_rpath else "runpath"

    def _indirect_libraries(self, library: Library, opened: list[str]) -> tuple[list[str], list[str]]:
        """Return the libraries that the dependencies' files cannot find by themselves, in two lists.

        The first list can be found through an RPATH inherited from `library`. The second cannot, so `library`
        must link those itself.
        """
        via_rpath = []
        to_link = []
        for file in self._finder.files_from_pip(library, opened):
            for elf, name in self._finder.unreachable_needs(file):
                if elf.runpath is None and self._link_mode != "runpath":
                    via_rpath.append(name)
                elif name in elf.needed:
                    to_link.append(name)
            if self._link_mode == "rpath":
                # cuSPARSE has a RUNPATH, so an nvJitLink on LD_LIBRARY_PATH would win unless one is loaded first.
                to_link += [
                    name for name in self._finder.installed_needs(file) if name.startswith(JIT_LINKER)
                ]
        return _not_yet_linked(library, via_rpath), _not_yet_linked(library, to_link)

    def _should_keep(self, entry: str, file: InstalledFile) -> bool:
        """Return whether an existing entry stays in a file's search path.

        An entry that starts with $ORIGIN stays, because a dlopen may use it, unless repair has emptied its
        directory or that directory is for another CUDA major.
        """
        if entry_kind(entry) != "origin":
            return False
        folder = expand_entry(entry, file, self._tree)
        if folder is None or self._tree.has_folder(folder):
            return True
        majors = {
            package.cuda_major for package in catalogue.packages().values() if folder in package.folders
        }
        if not majors:
            was_emptied = self._wheel.tree.has_folder(folder)
            return not was_emptied
        if not self._wheel.majors or None in majors:
            return True
        return not majors.isdisjoint(self._wheel.majors)


def _search_tag_of(elf: Elf) -> SearchTag | None:
    """Return the kind of search path that the loader uses for a file, or None if the file has none."""
    if elf.runpath is not None:
        return "runpath"
    if elf.rpath is not None:
        return "rpath"
    return None


def _not_yet_linked(library: Library, names: list[str]) -> list[str]:
    """Return the distinct names that are not among the library's DT_NEEDED entries."""
    needed = library.elf.needed
    return [name for name in dict.fromkeys(names) if name not in needed]


def _inherits_rpath(load: SimulatedLoad, file: InstalledFile) -> bool:
    """Return whether one of the files that led the loader to this file has an RPATH."""
    parent = load.loaded_by[file]
    while parent:
        if parent.elf and parent.elf.rpath and parent.elf.runpath is None:
            return True
        parent = load.loaded_by[parent]
    return False
