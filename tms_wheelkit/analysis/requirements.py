"""What a wheel's requirements, with and without its CUDA extras, would install."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import Distribution, Platform, Problem, Resolution
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import applies

TOOLKIT = "cuda-toolkit"
NO_EXTRA = ""
_GPU_EXTRA = re.compile(r"(with-)?(gpu|ctk|cu(da)?-?\d*x?)")


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def spelled(requirement: Requirement) -> str:
    """With the lower bound first, as people write it."""
    clauses = sorted(
        requirement.specifier, key=lambda clause: (not clause.operator.startswith(">"), str(clause))
    )
    return str(requirement).replace(str(requirement.specifier), ",".join(map(str, clauses)), 1)


def is_cuda_requirement(requirement: Requirement) -> bool:
    name = name_of(requirement)
    return name == TOOLKIT or bool(catalogue.package_named(name) or catalogue.real_name(name))


def can_supply(requirement: Requirement, package: catalogue.Package) -> bool:
    """Whether the requirement is one by which an author asks for the package."""
    name = name_of(requirement)
    return package.name in (name, catalogue.real_name(name)) or (name == TOOLKIT and package.in_toolkit)


def installs_anyway(problem: Problem) -> bool:
    """Whether pip gets by without a wheel on the index, by running an sdist."""
    return problem.kind == "source-only" or problem.installs


@dataclass(frozen=True)
class ResolvedRequirements:
    """What an installer would bring with a wheel, for each extra."""

    platform: Platform
    requires: tuple[Requirement, ...]
    by_extra: Mapping[str, Resolution]  # NO_EXTRA first; each extra's answer includes the base's

    @property
    def base(self) -> Resolution:
        return self.by_extra[NO_EXTRA]

    @cached_property
    def distributions(self) -> list[Distribution]:
        first: dict[str, Distribution] = {}
        for resolution in self.by_extra.values():
            for distribution in resolution.installed:
                first.setdefault(distribution.name, distribution)
        return list(first.values())

    @cached_property
    def unread(self) -> list[Problem]:
        """Requirements whose files are unknown, and may therefore hold any library."""
        return [
            problem for problem in self.base.problems if problem.kind == "unknown" or installs_anyway(problem)
        ]

    @cached_property
    def unmet(self) -> list[Problem]:
        """Requirements that stop the installation, whose libraries are then absent too."""
        return [problem for problem in self.base.problems if problem.kind in ("unavailable", "conflict")]

    def always_installs(self, name: str) -> bool:
        """False for a package that only an extra brings."""
        return any(distribution.name == name for distribution in self.base.installed)

    def is_only_in_an_extra(self, distribution: Distribution) -> bool:
        return distribution in self.distributions and distribution not in self.base.installed

    def requirers(self, distribution: Distribution) -> list[Distribution]:
        """The distribution and all that bring it in, nearest first."""
        by_name = {each.name: each for each in self.distributions}
        chain = {distribution.name: distribution}
        queue = [distribution]
        for each in queue:
            for name in each.required_by:
                if name in by_name and name not in chain:
                    queue.append(chain.setdefault(name, by_name[name]))
        return queue

    def shipping(self, library: str, extra: str | None = None) -> list[tuple[Distribution, str]]:
        """Who installs a file of this name, and where: under one extra, or under any."""
        if extra not in self._shipped:
            by_name = self._shipped[extra] = {}
            installed = self.distributions if extra is None else self.by_extra.get(extra, self.base).installed
            for distribution in installed:
                for path in sorted(distribution.libraries):
                    by_name.setdefault(posixpath.basename(path), []).append((distribution, path))
        return list(self._shipped[extra].get(library, ()))

    @cached_property
    def _shipped(self) -> dict[str | None, dict[str, list[tuple[Distribution, str]]]]:
        return {}

    def in_force(self, extra: str = NO_EXTRA) -> list[Requirement]:
        return [requirement for requirement in self.requires if applies(requirement, self.platform, [extra])]

    def problems(self) -> Iterator[tuple[str, Problem]]:
        """Each problem once, with the first extra under which it arises."""
        seen: set[Problem] = set()
        for extra, resolution in self.by_extra.items():
            for problem in resolution.problems:
                if problem not in seen:
                    seen.add(problem)
                    yield extra, problem


def resolve_requirements(
    index: Index, wheel_name: str, requires: Sequence[Requirement], extras: Sequence[str], platform: Platform
) -> ResolvedRequirements:
    """An extra such as `cu13` or `gpu` counts whole; others count only for the NVIDIA packages that they name."""

    def resolved(requirements: list[Requirement], extra: str) -> Resolution:
        # Where a requirement leads back to the wheel, the installer has it already.
        found = resolve(index, requirements, platform, extras=[extra])
        return Resolution(
            tuple(distribution for distribution in found.installed if distribution.name != wheel_name),
            tuple(p for p in found.problems if wheel_name not in (p.name, p.required_by)),
        )

    base = [r for r in requires if name_of(r) != wheel_name and applies(r, platform)]
    by_extra = {NO_EXTRA: resolved(base, NO_EXTRA)}
    for extra in extras:
        is_whole = _GPU_EXTRA.fullmatch(canonicalize_name(extra))
        counted = (r for r in requires if name_of(r) != wheel_name and (is_whole or is_cuda_requirement(r)))
        added = [r for r in counted if r not in base and applies(r, platform, [extra])]
        if added:
            by_extra[canonicalize_name(extra)] = resolved(base + added, extra)
    return ResolvedRequirements(platform, tuple(requires), by_extra)


def supplied_majors(distributions: list[Distribution]) -> dict[int, Distribution]:
    packages = (
        (catalogue.package_named(distribution.name), distribution) for distribution in reversed(distributions)
    )
    return {
        package.cuda_major: distribution
        for package, distribution in packages
        if package and package.cuda_major
    }
