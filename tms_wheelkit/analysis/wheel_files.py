"""A wheel's files beside those of its requirements, and what ld.so would do with each."""

import posixpath
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import ResolvedRequirements, requirement_name, resolve_requirements
from tms_wheelkit.analysis.target import admitted_pythons, host_binaries
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, TorchAbi, is_torch_library, torch_abi
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.libraries import library_facts
from tms_wheelkit.index.model import Platform, ResolvedPackage
from tms_wheelkit.index.selection import candidate_files
from tms_wheelkit.loader.manylinux import system_libraries
from tms_wheelkit.loader.model import SimulatedLoad, simulate_load
from tms_wheelkit.loader.tree import InstalledFile, InstalledTree
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.session import Session
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.read import read_wheel

# Another package's wheel is downloaded to read its Python only up to this size.
_LARGEST_WHEEL_FOR_HINTS = 64 << 20


@cache
def _is_on_every_machine(name: str) -> bool:
    """Return whether manylinux or NVIDIA's driver guarantees a library of this name."""
    return name in system_libraries() or catalogue.is_driver_library(name)


@cache
def _cuda_major_of(name: str) -> int | None:
    """Return the CUDA major version that a library name belongs to, even if a repair tool has mangled the name."""
    return catalogue.cuda_major_of(catalogue.unmangle(name) or name)


def cuda_majors(names: Iterable[str]) -> set[int]:
    """Return the CUDA major versions that these library names belong to."""
    majors = map(_cuda_major_of, names)
    return {major for major in majors if major}


def linked_cuda_majors(inventory: Inventory) -> set[int]:
    """Return the CUDA major versions that a wheel's binaries link, counting those of every architecture."""
    return cuda_majors({name for _, elf in host_binaries(inventory) for name in elf.needed})


@dataclass
class WheelFiles:
    """A wheel as it would be installed on one platform. Each property is computed on first use."""

    inventory: Inventory
    platform: Platform
    options: WheelOptions
    session: Session

    @property
    def index(self) -> Index:
        """The client for the package indexes."""
        return self.session.index

    @cached_property
    def pythons(self) -> list[PythonVersion]:
        """The Python versions that the wheel has to work on."""
        return admitted_pythons(self.inventory)

    @cached_property
    def own(self) -> dict[InstalledFile, Elf]:
        """The wheel's own dynamically linked libraries and programs for this architecture."""
        return {
            InstalledFile.from_wheel(member.installed_path, member.name, elf): elf
            for member, elf in host_binaries(self.inventory)
            if elf.is_dynamic and elf.machine == self.platform.arch
        }

    @cached_property
    def resolved(self) -> ResolvedRequirements:
        """The packages that the wheel's Requires-Dist would install."""
        metadata = self.inventory.metadata
        return self.resolve(metadata.requires, metadata.extras)

    def resolve(self, requires: Sequence[Requirement], extras: Sequence[str]) -> ResolvedRequirements:
        """Resolve a list of requirements as if it were the wheel's Requires-Dist."""
        return resolve_requirements(self.index, self.inventory.name, requires, extras, self.platform)

    def index_has_wheel(self, name: str, specifier: SpecifierSet) -> bool | None:
        """Return whether the index has a matching wheel for this platform, or None if it does not know the package."""
        listing = self.index.listing(name)
        if any(candidate_files(listing, specifier, self.platform, wheels_only=True)):
            return True
        if listing.complete and listing.versions:
            return False
        return None

    @cached_property
    def hints(self) -> PythonHints:
        """What the wheel's Python source says about loading libraries."""
        return PythonHints(self.inventory)

    @cached_property
    def tree(self) -> InstalledTree:
        """The installed files of the wheel and of its requirements."""
        return self.installed_tree_for(self.own, self.resolved)

    def library(self, distribution: ResolvedPackage, path: str, *, symbols: bool = False) -> Elf | None:
        """Return the ELF facts of a library in a required package, or None if they cannot be read."""
        return library_facts(self.index, distribution, path, symbols=symbols)

    def hints_of(self, distribution: ResolvedPackage) -> PythonHints | None:
        """Return the hints in another package's Python source, or None if its wheel is large or unreadable."""
        with suppress(InputError, NetworkError):
            file = self.index.file_of(distribution)
            if (self.index.size(file) or 0) <= _LARGEST_WHEEL_FOR_HINTS:
                return PythonHints(read_wheel(self.index.download(file), hash_file=False))
        return None

    def installed_tree_for(
        self, own: Iterable[InstalledFile], resolved: ResolvedRequirements, without: Container[str] = ()
    ) -> InstalledTree:
        """Return the installed files, given the wheel's binaries and requirements. Paths in `without` are left out."""
        files = list(own)
        # Some repair scripts bundle ld.so itself. It is not checked, but the search must find it.
        for member, elf in host_binaries(self.inventory):
            if elf.kind == "static" and elf.soname and member.installed_path not in without:
                files.append(InstalledFile.from_wheel(member.installed_path, member.name, elf))
        for distribution in resolved.distributions:
            for path in sorted(distribution.libraries):
                files.append(InstalledFile(path, partial(self.library, distribution, path), distribution))
        paths = [each.installed_path for each in self.inventory.members if each.installed_path not in without]
        return InstalledTree(files, paths, self.platform.arch, self.platform.python)

    def is_excluded(self, name: str) -> bool:
        """Return whether a library name matches a pattern of --exclude."""
        return bool(self.options.exclude) and any(fnmatchcase(name, glob) for glob in self.options.exclude)

    def is_system(self, name: str) -> bool:
        """Return whether the user's machine supplies a library: manylinux, the driver or --exclude covers it."""
        return _is_on_every_machine(name) or self.is_excluded(name)

    def is_provided_by_requirement(self, name: str) -> bool:
        """Return whether a required package installs a library of this name."""
        return bool(self.resolved.providers_of(name))

    def load(self, root: InstalledFile) -> SimulatedLoad:
        """Return what ld.so would do to load this file into a fresh process."""
        if root not in self._loads:
            self._loads[root] = simulate_load(root, self.tree, self.is_system)
        return self._loads[root]

    @cached_property
    def _loads(self) -> dict[InstalledFile, SimulatedLoad]:
        """The results of `load` so far."""
        return {}

    @cached_property
    def needed_names(self) -> set[str]:
        """The file names of all libraries that the wheel's binaries link."""
        return {posixpath.basename(name) for elf in self.own.values() for name in elf.needed}

    @cached_property
    def own_by_name(self) -> dict[str, list[InstalledFile]]:
        """The wheel's binaries, listed under both their file names and their sonames."""
        files: dict[str, list[InstalledFile]] = {}
        for file, elf in self.own.items():
            for name in {file.name, elf.soname or file.name}:
                files.setdefault(name, []).append(file)
        return files

    @cached_property
    def roots(self) -> dict[InstalledFile, Set[InstalledFile]]:
        """Each binary that no other binary of the wheel loads, mapped to all the files that it loads."""
        roots: dict[InstalledFile, Set[InstalledFile]] = {}
        reached: set[InstalledFile] = set()
        for file, elf in self.own.items():
            if self.needed_names.isdisjoint((file.name, elf.soname)):
                roots[file] = self.load(file).loaded_by.keys()
                reached.update(roots[file])

        # Packing turns a library's symlinks into copies. If the library was reached, its copies are not roots.
        reached_sonames = {
            (file.folder, elf.soname) for file, elf in self.own.items() if file in reached and elf.soname
        }
        # The other files are linked but not found, or lie on a cycle. Something may load them by path.
        for file, elf in self.own.items():
            if file not in reached and (file.folder, elf.soname) not in reached_sonames:
                roots[file] = self.load(file).loaded_by.keys()
                reached.update(roots[file])
        return roots

    @cached_property
    def loads(self) -> list[SimulatedLoad]:
        """What ld.so would do to load each of `roots`, the binaries that no other binary of the wheel loads."""
        return [self.load(root) for root in self.roots]

    @cached_property
    def unloadable(self) -> dict[str, WheelMember]:
        """The members that are named like libraries but that ld.so would not accept, by file name."""
        loadable = {file.member for file in self.own}
        return {
            posixpath.basename(member.name): member
            for member in self.inventory.members
            if ".so" in member.name and member.name not in loadable
        }

    def own_files(self, load: SimulatedLoad) -> Iterator[tuple[InstalledFile, Elf]]:
        """Yield the wheel's own binaries among the files that a simulated load brings in, each with its ELF facts."""
        for file in load.files:
            if file in self.own:
                yield file, self.own[file]

    def majors_of(self, load: SimulatedLoad) -> set[int]:
        """Return the CUDA major versions that the wheel's own binaries in a load link."""
        return cuda_majors({name for _, elf in self.own_files(load) for name in elf.needed})

    @cached_property
    def majors(self) -> set[int]:
        """The CUDA major versions that the wheel's binaries link."""
        return cuda_majors(self.needed_names)

    @cached_property
    def likely_cuda_majors(self) -> set[int]:
        """The CUDA major versions that the wheel links, or else those of --cuda, or else those it bundles or opens."""
        if self.majors:
            return self.majors
        if self.options.cuda:
            return {cuda.major for cuda in self.options.cuda}
        names = []
        for file, elf in self.own.items():
            names += [file.name, *elf.dlopen_names]
        return cuda_majors(names)

    @cached_property
    def is_torch(self) -> bool:
        """Whether the wheel contains torch's own libraries."""
        return any(is_torch_library(file.name) for file in self.own)

    @cached_property
    def torch_abi(self) -> TorchAbi | None:
        """Which of torch's binary interfaces the wheel uses. None if it uses none, or is torch itself."""
        return None if self.is_torch else torch_abi(self.own.values())

    @cached_property
    def uses_torch(self) -> bool:
        """Whether the wheel requires or links torch, so that torch is imported first. False for torch itself."""
        if self.is_torch:
            return False
        requires_torch = any(
            requirement_name(requirement) == TORCH for requirement in self.resolved.applicable()
        )
        if requires_torch or self.resolved.always_installs(TORCH):
            return True
        return any(is_torch_library(name) for name in self.needed_names)
