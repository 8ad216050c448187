"""Whether the oldest version that a requirement admits has the symbols that the wheel uses."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import filterfalse

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.requirements import ResolvedRequirements, name_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import Distribution
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import choices, is_pinned
from tms_wheelkit.loader.known_symbols import is_pythons, library_defining
from tms_wheelkit.loader.tree import File

# Instances of the standard library's templates, which any C++ library may export.
_STANDARD_TEMPLATE = re.compile(r"_Z(?:T[VISTC])?N?K?[RO]?(?:S[tasiod]|9__gnu_cxx)")


@dataclass
class Bound:
    """A direct requirement, and what the wheel's files take from the newest version that it admits."""

    wheel: WheelAnalysis
    requirement: Requirement
    extra: str
    distribution: Distribution
    # By library name: each symbol or symbol version, and a file that needs it.
    used: dict[str, dict[str, str]]

    @cached_property
    def versions(self) -> list[Version]:
        """Oldest first."""
        listing, specifier = self.wheel.index.listing(self.distribution.name), self.requirement.specifier
        files = choices(listing, specifier, self.wheel.platform, wheels_only=True)
        return sorted(file.version for file in files if file.version <= self.distribution.version)

    def lacking(self, version: Version) -> list[tuple[str, str, str]] | None:
        """The library, symbol and user of all that a version lacks; None if it cannot be read."""
        wheel = self.wheel
        pinned = Requirement(f"{self.distribution.name}=={version}")
        found = resolve(wheel.index, [pinned], wheel.platform).installed
        if not (distribution := next((each for each in found if each.name == self.distribution.name), None)):
            return None
        lacking: list[tuple[str, str, str]] = []
        for library, symbols in self.used.items():
            path = next(
                (path for path in sorted(distribution.libraries) if path.rpartition("/")[2] == library), None
            )
            elf = path and wheel.library(distribution, path, symbols=True)
            if path and not elf:
                return None
            if not path and not catalogue.is_nvidia(library):
                continue  # it may have had another name then, and the machine's copy may be used
            offered = offers(elf) if elf else frozenset()
            lacking += [(library, symbol, user) for symbol, user in symbols.items() if symbol not in offered]
        return lacking

    def first_complete(self) -> Version:
        """By bisection: libraries gain symbols and, under one soname, do not lose them."""
        low, high = 0, len(self.versions) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.lacking(self.versions[middle]) == [] else (middle + 1, high)
        return self.versions[high]

    def raised(self) -> SpecifierSet:
        kept = (str(clause) for clause in self.requirement.specifier if clause.operator not in (">", ">="))
        return SpecifierSet(",".join([f">={self.first_complete().public}", *kept]))


def offers(elf: Elf) -> frozenset[str]:
    return elf.versions | elf.symbols.exports if elf.symbols else elf.versions


def with_symbols(wheel: WheelAnalysis, file: File) -> Elf | None:
    """A file's facts, symbols included; None if they cannot be read."""
    if file.distribution is None:
        return file.elf
    return wheel.library(file.distribution, file.path, symbols=True)


def open_bounds(
    wheel: WheelAnalysis, resolved: ResolvedRequirements, own: Mapping[File, Elf]
) -> Iterator[Bound]:
    """The direct requirements that admit several versions of a library that `own` files link."""
    linked = {name for elf in own.values() for name in elf.needed} - {file.name for file in own}
    if wheel.torch_abi == "c++" and not wheel.options.deep:
        # It fits one minor release, which is a check of its own, and each other torch is a large download.
        linked -= {"libtorch_cpu.so", "libtorch_cuda.so"}
    seen: set[Requirement] = set()
    own_exports = cache(lambda: frozenset().union(*(e.symbols.exports for e in own.values() if e.symbols)))
    for extra, resolution in resolved.by_extra.items():
        installed = {str(distribution.name): distribution for distribution in resolution.installed}
        for requirement in resolved.in_force(extra):
            distribution = installed.get(name_of(requirement))
            if distribution and requirement not in seen and not is_pinned(requirement.specifier):
                seen.add(requirement)
                paths = [path for path in sorted(distribution.libraries) if path.rpartition("/")[2] in linked]
                if used := paths and dict(_uses(wheel, distribution, paths, own, own_exports())):
                    yield Bound(wheel, requirement, extra, distribution, used)


def _uses(
    wheel: WheelAnalysis,
    distribution: Distribution,
    paths: list[str],
    own: Mapping[File, Elf],
    own_exports: frozenset[str],
) -> Iterator[tuple[str, dict[str, str]]]:
    for path in paths:
        name = path.rpartition("/")[2]
        library = wheel.library(distribution, path, symbols=True)
        offered, used = offers(library) if library else frozenset(), {}
        for file, elf in own.items():
            if name in elf.needed:
                used.update(dict.fromkeys(taken_from(name, offered, elf, own_exports), file.label))
        if used:
            yield name, used


def _is_common(symbol: str) -> bool:
    return bool(_STANDARD_TEMPLATE.match(symbol) or is_pythons(symbol) or library_defining(symbol))


def taken_from(library: str, offered: Container[str], elf: Elf, own_exports: Container[str]) -> list[str]:
    """Libraries also export by accident what others define, such as instances of C++ templates."""
    every = elf.symbols.imports if elf.symbols else ()
    imports = [each for each in every if each.name in offered and not each.weak]
    loose = {each.name for each in imports if each.library is None and each.name not in own_exports}
    tied = (each.name for each in imports if each.library == library)
    versions = (version for version in elf.version_needs.get(library, ()) if version in offered)
    return [*tied, *sorted(filterfalse(_is_common, loose)), *versions]
