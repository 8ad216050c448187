"""Resolve a wheel's requirements, with and without its CUDA extras."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.index.model import Platform, RequirementProblem, Resolution, ResolvedPackage
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import marker_applies

NO_EXTRA = ""
_GPU_EXTRA = re.compile(r"(with-)?(gpu|ctk|cu(da)?-?\d*x?)")


def requirement_name(requirement: Requirement) -> str:
    """Return the normalized name of the package that a requirement asks for."""
    return canonicalize_name(requirement.name)


def format_requirement(requirement: Requirement) -> str:
    """Format a requirement with its lower bound first, as people write it."""
    clauses = sorted(
        requirement.specifier, key=lambda clause: (not clause.operator.startswith(">"), str(clause))
    )
    return str(requirement).replace(str(requirement.specifier), ",".join(map(str, clauses)), 1)


def is_cuda_requirement(requirement: Requirement) -> bool:
    """Return whether a requirement names cuda-toolkit, one of NVIDIA's packages, or a placeholder for one."""
    name = requirement_name(requirement)
    return name == TOOLKIT or bool(
        catalogue.package_named(name) or catalogue.package_behind_placeholder(name)
    )


def asks_for_package(requirement: Requirement, package: catalogue.NvidiaPackage) -> bool:
    """Return whether a requirement asks for an NVIDIA package: by name, by a placeholder, or through cuda-toolkit."""
    name = requirement_name(requirement)
    if name == TOOLKIT and package.in_toolkit:
        return True
    return package.name in (name, catalogue.package_behind_placeholder(name))


def installs_anyway(problem: RequirementProblem) -> bool:
    """Return whether pip can install a requirement that has no wheel on the index, by running an sdist."""
    return problem.kind == "source-only" or problem.installs


@dataclass(frozen=True)
class ResolvedRequirements:
    """The packages that an installer would install with a wheel, for each extra."""

    platform: Platform
    requires: tuple[Requirement, ...]
    # NO_EXTRA comes first; each extra's packages include those of NO_EXTRA.
    by_extra: Mapping[str, Resolution]

    @property
    def base(self) -> Resolution:
        """The resolution without any extra."""
        return self.by_extra[NO_EXTRA]

    @cached_property
    def distributions(self) -> list[ResolvedPackage]:
        """Every package that is installed with or without an extra. Where versions differ, the first one counts."""
        by_name: dict[str, ResolvedPackage] = {}
        for resolution in self.by_extra.values():
            for distribution in resolution.installed:
                by_name.setdefault(distribution.name, distribution)
        return list(by_name.values())

    @cached_property
    def unread(self) -> list[RequirementProblem]:
        """The requirements whose files are unknown, and which may therefore contain any library."""
        return [
            problem for problem in self.base.problems if problem.kind == "unknown" or installs_anyway(problem)
        ]

    @cached_property
    def unmet(self) -> list[RequirementProblem]:
        """The requirements that cannot be installed, and whose libraries are therefore absent."""
        return [problem for problem in self.base.problems if problem.kind in ("unavailable", "conflict")]

    def always_installs(self, name: str) -> bool:
        """Return whether a package is installed even without any extra."""
        return any(distribution.name == name for distribution in self.base.installed)

    def is_only_in_an_extra(self, distribution: ResolvedPackage) -> bool:
        """Return whether a package is installed only when the user asks for an extra."""
        return distribution in self.distributions and distribution not in self.base.installed

    def requirers(self, distribution: ResolvedPackage) -> list[ResolvedPackage]:
        """Return a package, followed by all that require it directly or indirectly, nearest first."""
        by_name = {each.name: each for each in self.distributions}
        seen = {distribution.name}
        queue = [distribution]
        for current in queue:
            for name in current.required_by:
                if name in by_name and name not in seen:
                    seen.add(name)
                    queue.append(by_name[name])
        return queue

    def providers_of(self, library: str, extra: str | None = None) -> list[tuple[ResolvedPackage, str]]:
        """Return each package that installs a library of this name, with its path. By default all extras count."""
        if extra not in self._libraries_by_extra:
            installed = self.distributions if extra is None else self.by_extra.get(extra, self.base).installed
            by_name: dict[str, list[tuple[ResolvedPackage, str]]] = {}
            for distribution in installed:
                for path in sorted(distribution.libraries):
                    by_name.setdefault(posixpath.basename(path), []).append((distribution, path))
            self._libraries_by_extra[extra] = by_name
        return list(self._libraries_by_extra[extra].get(library, ()))

    @cached_property
    def _libraries_by_extra(self) -> dict[str | None, dict[str, list[tuple[ResolvedPackage, str]]]]:
        """The lookup tables that `providers_of` has built so far."""
        return {}

    def applicable(self, extra: str = NO_EXTRA) -> list[Requirement]:
        """Return the direct requirements whose markers hold on this platform, with this extra."""
        return [
            requirement
            for requirement in self.requires
            if marker_applies(requirement, self.platform, [extra])
        ]

    def problems(self) -> Iterator[tuple[str, RequirementProblem]]:
        """Yield each of the resolver's problems once, with the first extra under which it arises."""
        seen: set[RequirementProblem] = set()
        for extra, resolution in self.by_extra.items():
            for problem in resolution.problems:
                if problem not in seen:
                    seen.add(problem)
                    yield extra, problem


def resolve_requirements(
    index: Index, wheel_name: str, requires: Sequence[Requirement], extras: Sequence[str], platform: Platform
) -> ResolvedRequirements:
    """Resolve a wheel's requirements without any extra, and again for each extra that concerns CUDA.

    An extra such as `cu13` or `gpu` counts with all its requirements. Of other extras, only NVIDIA's packages count.
    """

    def resolve_for(extra: str, requirements: list[Requirement]) -> Resolution:
        """Resolve these requirements with one extra, leaving the wheel's own package out of the result."""
        found = resolve(index, requirements, platform, extras=[extra])
        # If a requirement leads back to the wheel, the installer has that package already.
        installed = tuple(each for each in found.installed if each.name != wheel_name)
        problems = tuple(each for each in found.problems if wheel_name not in (each.name, each.required_by))
        return Resolution(installed, problems)

    on_others = [each for each in requires if requirement_name(each) != wheel_name]
    base = [each for each in on_others if marker_applies(each, platform)]
    by_extra = {NO_EXTRA: resolve_for(NO_EXTRA, base)}
    for extra in extras:
        is_gpu_extra = _GPU_EXTRA.fullmatch(canonicalize_name(extra))
        relevant = [each for each in on_others if is_gpu_extra or is_cuda_requirement(each)]
        added = [each for each in relevant if each not in base and marker_applies(each, platform, [extra])]
        if added:
            by_extra[canonicalize_name(extra)] = resolve_for(extra, base + added)
    return ResolvedRequirements(platform, tuple(requires), by_extra)


def installed_cuda_majors(distributions: list[ResolvedPackage]) -> dict[int, ResolvedPackage]:
    """Map each CUDA major version among these packages to the first NVIDIA package that belongs to it."""
    majors = {}
    for distribution in reversed(distributions):
        package = catalogue.package_named(distribution.name)
        if package and package.cuda_major:
            majors[package.cuda_major] = distribution
    return majors
