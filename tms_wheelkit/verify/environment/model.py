"""The packages of an environment, and the analysis of one package among the others."""

import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from tms_wheelkit.analysis.missing_libraries import MissingLibrary
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import NO_EXTRA, ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.index.model import (
    IndexFile,
    Platform,
    RequirementProblem,
    Resolution,
    ResolvedPackage,
    TriedFile,
)
from tms_wheelkit.loader.distributions import system_package
from tms_wheelkit.loader.manylinux import system_libraries
from tms_wheelkit.platforms import Glibc, PythonVersion
from tms_wheelkit.report.model import Finding
from tms_wheelkit.runtime.host import host_glibc
from tms_wheelkit.session import Session
from tms_wheelkit.verify.published import has_platform_tag, read_published
from tms_wheelkit.wheel.inventory import Inventory

# The GPUs that come with a Grace CPU. Such machines usually have 64 KiB pages.
_GRACE_GPUS = (90, 100, 103, 107)


@dataclass(frozen=True, eq=False)
class EnvironmentPackage:
    """A package of the environment, whether it is on the disk or would come from an index."""

    distribution: ResolvedPackage
    has_binaries: bool | None  # None if its files are unknown
    read: Callable[[], Inventory]
    file: IndexFile | None = None  # its wheel, if it comes from an index
    read_library: Callable[[str], Elf | None] | None = None  # reads one ELF file, if it is on the disk
    damage: tuple[Finding, ...] = ()  # faults that installing it again would fix

    @classmethod
    def from_index(
        cls, distribution: ResolvedPackage, session: Session, jobs: int | None
    ) -> "EnvironmentPackage":
        """Return the package for a resolved distribution. Its wheel is downloaded only when it is read."""
        index = session.index
        file = index.file_of(distribution)
        has_binaries = bool(distribution.libraries) or has_platform_tag(file)

        def read() -> Inventory:
            """Download and read the wheel, at most once in a session."""
            key = ("inventory", file.url, index.content_hash(file))
            return session.once(key, lambda: read_published(file, index, jobs))

        return cls(distribution, has_binaries=has_binaries, read=read, file=file)

    @property
    def is_from_nvidia(self) -> bool:
        """Whether this is one of NVIDIA's CUDA packages."""
        return self.distribution.name == TOOLKIT or bool(catalogue.package_named(self.distribution.name))

    @property
    def is_checked(self) -> bool:
        """Whether the package has binaries that the checks run on.

        NVIDIA's are left out: they pick among their own kernels, so their fatbins do not tell which GPUs they run on.
        """
        return bool(self.has_binaries) and not self.is_from_nvidia

    @cached_property
    def inventory(self) -> Inventory | InputError | NetworkError:
        """The package's files and metadata, or the error that reading them gave."""
        try:
            return self.read()
        except (InputError, NetworkError) as error:
            return error

    @cached_property
    def wanted_libraries(self) -> set[str]:
        """The file names of the libraries that the package links or opens. Empty unless it is checked."""
        if not self.is_checked:
            return set()
        names: set[str] = set()
        for elf in filter(None, self.elves.values()):
            names.update(map(posixpath.basename, (*elf.needed, *elf.dlopen_names)))
        return names

    @cached_property
    def elves(self) -> dict[str, Elf | None]:
        """The ELF facts of each file, by installed path. A file that is no ELF file has None."""
        if not isinstance(self.inventory, Inventory):
            return {}
        return {member.installed_path: member.elf for member in self.inventory.members}


@dataclass(frozen=True)
class Environment:
    """The packages that are installed together on one platform, and the requirements that could not be met."""

    platform: Platform
    session: Session
    packages: Mapping[str, EnvironmentPackage]
    problems: tuple[RequirementProblem, ...] = ()
    places: Mapping[str, str] = field(default_factory=dict)  # package name -> the file:line that requires it
    conda_libraries: frozenset[str] = frozenset()  # the file names in a conda environment's lib/
    unread: frozenset[str] = frozenset()  # packages that are or may be installed, but whose files are unknown
    site_packages: Path | None = None  # None unless the environment is on the disk
    machine_libraries: frozenset[str] | None = None  # the target machine's library names, if they are known
    tried_and_dropped: tuple[TriedFile, ...] = ()  # the files that the resolver tried and then dropped
    installed_from: Session | None = None  # where the real load gets the same wheels, if not from `session`

    @cached_property
    def resolution(self) -> Resolution:
        """The packages and problems, in the form that the resolver returns."""
        return Resolution(tuple(package.distribution for package in self.packages.values()), self.problems)

    @property
    def machine_glibc(self) -> Glibc | None:
        """The target machine's glibc, if --machine gives it or the environment is installed for this machine."""
        if self.site_packages and self.machine_libraries is not None:
            return host_glibc()
        return self.platform.glibc

    def with_requirements(self, names: Iterable[str]) -> set[str]:
        """Return these package names, and all that they require directly or indirectly."""
        found = set(names)
        queue = list(found)
        for name in queue:
            if name in self.packages:
                new = set(map(requirement_name, self.packages[name].distribution.requires)) - found
                found |= new
                queue += new
        return found

    def with_dependents(self, name: str) -> list[str]:
        """Return the package's name, then all that require it directly or indirectly, nearest first."""
        queue = [name]
        for current in queue:
            if current in self.packages:
                dependents = self.packages[current].distribution.required_by
                queue += [dependent for dependent in dependents if dependent not in queue]
        return queue

    def place_of(self, name: str) -> str | None:
        """Return the `file:line` that requires a package, or else the nearest one that requires it indirectly."""
        for dependent in self.with_dependents(name):
            if self.places.get(dependent):
                return self.places[dependent]
        return None

    def possible_suppliers(self, name: str) -> list[ResolvedPackage]:
        """Return the other packages whose libraries a package may load, in the environment's order."""
        queue = [name]
        for current in queue:
            for library in self.packages[current].wanted_libraries:
                suppliers = self._packages_by_library.get(library, ())
                queue += [supplier for supplier in suppliers if supplier not in queue]
        found = self.with_requirements([name, TORCH]) | self._nvidia_packages | set(queue)
        others = (found & self.packages.keys()) - {name}
        return [
            self.packages[other].distribution for other in sorted(others, key=self._positions.__getitem__)
        ]

    @cached_property
    def _positions(self) -> dict[str, int]:
        """The position of each package in `packages`."""
        return {name: position for position, name in enumerate(self.packages)}

    @cached_property
    def _nvidia_packages(self) -> set[str]:
        return {name for name, package in self.packages.items() if package.is_from_nvidia}

    @cached_property
    def _packages_by_library(self) -> dict[str, list[str]]:
        """The names of the packages that hold each library, by the library's file name."""
        suppliers: dict[str, list[str]] = {}
        for name, package in self.packages.items():
            for library in set(map(posixpath.basename, package.distribution.libraries)):
                suppliers.setdefault(library, []).append(name)
        return suppliers

    def analysis(self, inventory: Inventory, options: WheelOptions) -> "PackageAnalysis":
        """Return the analysis of one of the environment's packages."""
        return PackageAnalysis(inventory, self.platform, options, self.session, self)


@dataclass
class PackageAnalysis(WheelAnalysis):
    """The analysis of a package that finds libraries in its whole environment, not only in its requirements."""

    environment: Environment
    is_for_author = False

    @cached_property
    def resolved(self) -> ResolvedRequirements:
        """The packages that may supply libraries to this one, and the problems with its own requirements."""
        name = self.inventory.name
        # An unrelated package's problem must not excuse or explain a fault of this one.
        # torch counts as related, since extensions often do not declare it.
        related = self.environment.with_requirements([name, TORCH]) - {name}
        problems = [problem for problem in self.environment.problems if problem.name in related]
        with_problem = {problem.name for problem in problems}
        unread = (self.environment.unread & self.required) - with_problem - {name}
        for other in sorted(unread):
            problems.append(
                RequirementProblem("source-only", canonicalize_name(other), other, None, "it was not read")
            )
        resolution = Resolution(tuple(self.environment.possible_suppliers(name)), tuple(problems))
        return ResolvedRequirements(self.platform, self.inventory.metadata.requires, {NO_EXTRA: resolution})

    @cached_property
    def required(self) -> set[str]:
        """The names of this package and all that it requires, with torch if it uses torch."""
        roots: list[str] = [self.inventory.name]
        if self.uses_torch:
            roots.append(TORCH)
        return self.environment.with_requirements(roots)

    @cached_property
    def pythons(self) -> list[PythonVersion]:
        """The Pythons that the package must work on: only the environment's."""
        return [self.platform.python]

    @cached_property
    def uses_torch(self) -> bool:
        """Whether the package requires or links torch. Being installed beside torch is not enough."""
        if self.is_torch:
            return False
        requires_torch = TORCH in self.environment.with_requirements([self.inventory.name])
        return requires_torch or any(map(is_torch_library, self.needed_names))

    def hints_of(self, distribution: ResolvedPackage) -> PythonHints | None:
        """Return what another package's Python code shows, or None if that package cannot be read."""
        inventory = self.environment.packages[distribution.name].inventory
        return PythonHints(inventory) if isinstance(inventory, Inventory) else None

    def is_system(self, name: str) -> bool:
        """Return whether the target machine has a library, or can be assumed to have it."""
        if name in self.environment.conda_libraries:
            return True
        machine_libraries = self.environment.machine_libraries
        if machine_libraries is not None:
            if name in machine_libraries:
                return True
            # manylinux assumes libGL and X11, but many containers lack them, as this machine does.
            if name in system_libraries() and system_package(name):
                return self.is_excluded(name)
        return super().is_system(name)

    def comes_from_apt(self, name: str) -> bool:
        """Return whether a library is one to install with apt. A copy in an unrelated package does not count."""
        return not self.has_or_requires(name) and system_package(name) is not None

    def has_or_requires(self, name: str) -> bool:
        """Return whether a library is in the package itself, or in one that it requires."""
        return name in self.own_by_name or self.is_provided_by_requirement(name)

    def is_supplied_by_target(self, name: str) -> bool:
        """Return whether the target has a library, or is unknown and can get the library with apt."""
        is_machine_unknown = self.environment.machine_libraries is None
        return self.is_system(name) or (is_machine_unknown and self.comes_from_apt(name))

    def is_provided_by_requirement(self, name: str) -> bool:
        """Return whether a required package has a library. For NVIDIA's libraries, any package will do."""
        suppliers = [distribution.name for distribution, _ in self.resolved.providers_of(name)]
        if not suppliers:
            return False
        return catalogue.is_nvidia_library(name) or not self.required.isdisjoint(suppliers)

    def should_report(self, missing: MissingLibrary) -> bool:
        """Return whether to report a missing library. A preloaded one is reported only if the user can act on it."""
        name = missing.step.name
        if missing.verdict != "preloaded" or self.comes_from_apt(name):
            return True
        if name in self.own_by_name or self.hints.has_file(missing.preloader or ""):
            return False  # the package itself has the library, or the code that loads it
        # faults.py reports a library that no package has.
        return bool(self.tree.named(name))

    def is_installed_by_user(self, module: str) -> bool:
        """Return False: the environment is all that its user installs, so it must have every module."""
        return False

    @property
    def may_have_large_pages(self) -> bool:
        """Whether to check for 64 KiB pages: the target is such an aarch64 machine, and is not this one."""
        is_elsewhere = self.environment.site_packages is None or self.environment.machine_libraries is None
        return is_elsewhere and self.platform.arch == "aarch64" and self.is_for_large_pages

    @property
    def is_for_large_pages(self) -> bool:
        """Whether --machine, or else --gpu, names a machine with 64 KiB pages."""
        if self.options.machine:
            return self.options.machine.has_large_pages
        return any(gpu.sm in _GRACE_GPUS for gpu in self.options.gpu)

    def library(self, distribution: ResolvedPackage, path: str, *, symbols: bool = False) -> Elf | None:
        """Return the ELF facts of another package's library, from what is already read or on the disk if possible."""
        package = self.environment.packages[distribution.name]
        if package.is_checked:
            return package.elves.get(path)
        if package.read_library:
            return package.read_library(path)
        return super().library(distribution, path, symbols=symbols)
