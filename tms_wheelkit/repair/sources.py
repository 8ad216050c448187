"""Which installed file should answer to each name, once the wheel is repaired."""

import posixpath
from collections.abc import Iterable, Iterator

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.entries import expand
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.repair.needs import package_for
from tms_wheelkit.verify.checks.bundling import companions
from tms_wheelkit.verify.subject import TORCH, is_torch_library
from tms_wheelkit.verify.supply import Supply, name_of


class Sources:
    def __init__(self, draft: Draft, supply: Supply) -> None:
        self._draft, self._supply, subject = draft, supply, draft.subject
        gone = {member.installed_path for member in subject.inventory.members if member.name in draft.removed}
        self.tree = subject.tree_of(draft.own, supply, without=gone)
        self._newly_required = set(map(name_of, set(supply.requires) - set(subject.supply.requires)))
        steps = (step for done in subject.loads for step in done.steps)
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
        if own := [copy for copy in copies if not copy.provider]:
            return max(
                own, key=lambda copy: len(posixpath.commonpath([f"x/{copy.path}", f"x/{library.path}"]))
            )
        package = package_for(self._draft, self._supply, name, library.elf.needed)
        return next(
            (c for c in copies if package and c.provider and c.provider.name == package.name), copies[0]
        )

    def folders_for(self, library: Library, name: str) -> list[str]:
        """Where the library is now, then where other versions of its package keep it."""
        if file := self.file_for(library, name):
            package = catalogue.package_named(file.provider.name) if file.provider else None
            return list(dict.fromkeys([file.folder, *(package.folders if package else ())]))
        # The index could not tell, or does not have the package.
        if is_torch_library(name):
            return [f"{TORCH}/lib"]
        package = package_for(self._draft, self._supply, name, library.elf.needed)
        return list(package.folders) if package else []

    def required_folders(self, library: Library, name: str) -> list[str]:
        """Today's folder is enough under the author's requirement. A range of ours must hold for all that it admits."""
        file, folders = self.file_for(library, name), self.folders_for(library, name)
        is_ours = file and file.provider and file.provider.name in self._newly_required
        return folders if is_ours else folders[:1]

    def provided_files(self, library: Library, opened: Iterable[str] = ()) -> list[File]:
        """The files from pip that a library links or opens, and those that they link in turn."""
        names = [*library.elf.needed, *opened]
        files: list[File] = []
        for name in names:
            if (file := self.file_for(library, name)) and file.provider and file not in files:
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
                copies = () if self._draft.subject.is_system(name) else self.tree.named(name)
                if copies and not any(copy.folder in folders for copy in copies):
                    yield elf, name

    def _versions_of(self, file: File) -> list[Elf]:
        """The version that is installed today and the oldest known, since a requirement admits several."""
        package = catalogue.package_named(file.provider.name) if file.provider else None
        oldest = package.known_facts(file.name, self.tree.arch) if package else None
        return [elf for elf in (file.elf, oldest) if elf]
