"""Find out whether the oldest version that a requirement admits has the symbols that the wheel uses."""

import posixpath
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.requirements import ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import candidate_files, is_pinned
from tms_wheelkit.loader.known_symbols import is_python_symbol, library_defining
from tms_wheelkit.loader.tree import InstalledFile

# Instances of the standard library's templates, which any C++ library may export.
_STANDARD_TEMPLATE = re.compile(r"_Z(?:T[VISTC])?N?K?[RO]?(?:S[tasiod]|9__gnu_cxx)")


@dataclass
class OpenRequirement:
    """A direct requirement, and the symbols that the wheel takes from the newest version that it admits."""

    wheel: WheelAnalysis
    requirement: Requirement
    extra: str
    distribution: ResolvedPackage
    # By library name: each symbol or symbol version, and a file that needs it.
    used: dict[str, dict[str, str]]

    @cached_property
    def versions(self) -> list[Version]:
        """The versions that the requirement admits, up to the resolved one, oldest first."""
        listing = self.wheel.index.listing(self.distribution.name)
        files = candidate_files(listing, self.requirement.specifier, self.wheel.platform, wheels_only=True)
        return sorted(file.version for file in files if file.version <= self.distribution.version)

    def missing_symbols(self, version: Version) -> list[tuple[str, str, str]] | None:
        """Return (library, symbol, file that needs it) for each used symbol that a version lacks.

        Return None if the version cannot be read.
        """
        wheel = self.wheel
        name = self.distribution.name
        resolution = resolve(wheel.index, [Requirement(f"{name}=={version}")], wheel.platform)
        distribution = next((each for each in resolution.installed if each.name == name), None)
        if not distribution:
            return None

        lacking: list[tuple[str, str, str]] = []
        for library, symbols in self.used.items():
            paths = [path for path in distribution.libraries if posixpath.basename(path) == library]
            if paths:
                elf = wheel.library(distribution, min(paths), symbols=True)
                if not elf:
                    return None
                defined = defined_names(elf)
            elif catalogue.is_nvidia_library(library):
                defined = frozenset()
            else:
                continue  # the library may have had another name then, and the machine's copy may be used
            lacking += [(library, symbol, user) for symbol, user in symbols.items() if symbol not in defined]
        return lacking

    def oldest_working_version(self) -> Version:
        """Return the oldest admitted version that has every used symbol.

        Bisection works because libraries gain symbols and, under one soname, do not lose them.
        """
        low, high = 0, len(self.versions) - 1
        while low < high:
            middle = (low + high) // 2
            if self.missing_symbols(self.versions[middle]) == []:
                high = middle
            else:
                low = middle + 1
        return self.versions[high]

    def raised_specifier(self) -> SpecifierSet:
        """Return the requirement's specifier, with its lower bound raised to the oldest version that works."""
        lower_bound = f">={self.oldest_working_version().public}"
        others = [str(clause) for clause in self.requirement.specifier if clause.operator not in (">", ">=")]
        return SpecifierSet(",".join([lower_bound, *others]))


def defined_names(elf: Elf) -> frozenset[str]:
    """Return the symbols and the symbol versions that a library defines."""
    if not elf.symbols:
        return elf.versions
    return elf.versions | elf.symbols.exports


def open_requirements(
    wheel: WheelAnalysis, resolved: ResolvedRequirements, own: Mapping[InstalledFile, Elf]
) -> Iterator[OpenRequirement]:
    """Yield each direct requirement that is not pinned, and from whose libraries the `own` files take symbols."""
    linked = {name for elf in own.values() for name in elf.needed}
    linked -= {file.name for file in own}
    if wheel.torch_abi == "c++" and not wheel.options.deep:
        # Such a wheel fits one minor release, which another check covers, and each other torch is a large download.
        linked -= {"libtorch_cpu.so", "libtorch_cuda.so"}

    @cache
    def own_exports() -> frozenset[str]:
        """Return every symbol that the `own` files export."""
        return frozenset().union(*(elf.symbols.exports for elf in own.values() if elf.symbols))

    seen: set[Requirement] = set()
    for extra, resolution in resolved.by_extra.items():
        installed = {str(distribution.name): distribution for distribution in resolution.installed}
        for requirement in resolved.applicable(extra):
            distribution = installed.get(requirement_name(requirement))
            if not distribution or requirement in seen or is_pinned(requirement.specifier):
                continue
            seen.add(requirement)
            used = {}
            for path in sorted(distribution.libraries):
                name = posixpath.basename(path)
                if name not in linked:
                    continue
                library = wheel.library(distribution, path, symbols=True)
                users = _users_by_symbol(name, library, own, own_exports())
                if users:
                    used[name] = users
            if used:
                yield OpenRequirement(wheel, requirement, extra, distribution, used)


def _users_by_symbol(
    name: str, library: Elf | None, own: Mapping[InstalledFile, Elf], own_exports: frozenset[str]
) -> dict[str, str]:
    """Map each symbol that the `own` files take from the library `name` to one file that takes it."""
    if not library:
        return {}
    defined = defined_names(library)
    users = {}
    for file, elf in own.items():
        if name in elf.needed:
            for symbol in symbols_taken_from(name, defined, elf, own_exports):
                users[symbol] = file.label
    return users


def _is_defined_elsewhere(symbol: str) -> bool:
    """Return whether a symbol belongs to the C++ standard library, to Python or to a system library."""
    return bool(_STANDARD_TEMPLATE.match(symbol) or is_python_symbol(symbol) or library_defining(symbol))


def symbols_taken_from(
    library: str, defined: Container[str], elf: Elf, own_exports: Container[str]
) -> list[str]:
    """Return the symbols and symbol versions that `elf` needs from a library, which defines those in `defined`.

    Symbols that the library exports only by accident, such as instances of C++ templates, do not count.
    """
    all_imports = elf.symbols.imports if elf.symbols else ()
    imports = [each for each in all_imports if each.name in defined and not each.weak]
    versioned = [each.name for each in imports if each.library == library]
    unversioned = {each.name for each in imports if each.library is None and each.name not in own_exports}
    specific = sorted(name for name in unversioned if not _is_defined_elsewhere(name))
    versions = [version for version in elf.version_needs.get(library, ()) if version in defined]
    return versioned + specific + versions
