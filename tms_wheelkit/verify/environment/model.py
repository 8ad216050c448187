"""An environment's packages, and the analysis of one of them among the others."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from packaging.utils import canonicalize_name

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import NO_EXTRA, TOOLKIT, ResolvedRequirements, name_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import Distribution, IndexFile, Platform, Problem, Resolution
from tms_wheelkit.report.model import Finding
from tms_wheelkit.session import Session
from tms_wheelkit.verify.published import has_platform_tag, read_published
from tms_wheelkit.wheel.inventory import Inventory


@dataclass(frozen=True, eq=False)
class Installed:
    """A package of the environment, whether it is on the disk or would come from an index."""

    distribution: Distribution
    has_binaries: bool | None  # None where its files are unknown
    read: Callable[[], Inventory]
    file: IndexFile | None = None
    read_library: Callable[[str], Elf | None] | None = None  # for one on the disk
    damage: tuple[Finding, ...] = ()  # what installing it again would fix

    @classmethod
    def from_index(cls, distribution: Distribution, index: Index, jobs: int | None) -> "Installed":
        files = index.listing(distribution.name).files(distribution.version)
        file = next(file for file in files if file.filename == distribution.filename)
        has_binaries = bool(distribution.libraries) or has_platform_tag(file)
        return cls(distribution, has_binaries, lambda: read_published(file, index, jobs), file)

    @property
    def is_nvidias(self) -> bool:
        """Such a library picks among its own kernels, so its fatbins do not tell which GPUs it runs on."""
        return self.distribution.name == TOOLKIT or bool(catalogue.package_named(self.distribution.name))

    @property
    def is_checked(self) -> bool:
        return bool(self.has_binaries) and not self.is_nvidias

    @cached_property
    def inventory(self) -> Inventory | InputError | NetworkError:
        try:
            return self.read()
        except (InputError, NetworkError) as error:
            return error

    @cached_property
    def elves(self) -> dict[str, Elf | None]:
        members = self.inventory.members if isinstance(self.inventory, Inventory) else ()
        return {member.installed_path: member.elf for member in members}


@dataclass(frozen=True)
class Environment:
    platform: Platform
    session: Session
    packages: Mapping[str, Installed]
    problems: tuple[Problem, ...] = ()
    places: Mapping[str, str] = field(default_factory=dict)  # by name: the file and line that ask for it
    conda_libraries: frozenset[str] = frozenset()  # by name
    unread: frozenset[str] = frozenset()  # packages that are there or may be, and whose files are unknown

    @cached_property
    def resolution(self) -> Resolution:
        return Resolution(tuple(package.distribution for package in self.packages.values()), self.problems)

    def required_by(self, names: Iterable[str]) -> set[str]:
        """These, and all that they bring in."""
        queue = list(names)
        for name in queue:
            requires = self.packages[name].distribution.requires if name in self.packages else ()
            queue += [each for each in dict.fromkeys(map(name_of, requires)) if each not in queue]
        return set(queue)

    def analysis(self, inventory: Inventory, options: WheelOptions) -> "PackageAnalysis":
        return PackageAnalysis(inventory, self.platform, options, self.session, self)


@dataclass
class PackageAnalysis(WheelAnalysis):
    """A package finds libraries in the whole environment, whether or not it requires their packages."""

    environment: Environment

    @cached_property
    def resolved(self) -> ResolvedRequirements:
        name, whole = self.inventory.name, self.environment.resolution
        # Another line's fault must neither excuse nor explain this package's. Extensions often leave torch unsaid.
        own = self.environment.required_by([name, TORCH])
        problems = [problem for problem in whole.problems if problem.name in own - {name}]
        used = self.environment.required_by([name, TORCH] if self.uses_torch else [name])
        for each in sorted(self.environment.unread & used - {name, *(problem.name for problem in problems)}):
            problems.append(Problem("source-only", canonicalize_name(each), each, None, "it was not read"))
        resolution = Resolution(tuple(each for each in whole.installed if each.name != name), tuple(problems))
        return ResolvedRequirements(self.platform, self.inventory.metadata.requires, {NO_EXTRA: resolution})

    @cached_property
    def uses_torch(self) -> bool:
        """That torch is installed beside it is not enough."""
        required = self.environment.required_by([self.inventory.name])
        return not self.is_torch and (TORCH in required or any(map(is_torch_library, self.needed_names)))

    def is_system(self, name: str) -> bool:
        return name in self.environment.conda_libraries or super().is_system(name)

    def library(self, distribution: Distribution, path: str, *, symbols: bool = False) -> Elf | None:
        package = self.environment.packages[distribution.name]
        if package.is_checked:
            return package.elves.get(path)
        if package.read_library:
            return package.read_library(path)
        return super().library(distribution, path, symbols=symbols)
