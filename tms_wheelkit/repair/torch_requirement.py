"""Decide whether a wheel that links torch must require it, and which versions of it."""

import posixpath
from collections.abc import Callable, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.bundled_libraries import GOMP, look_up_release
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.torch import (
    TORCH,
    abi_range,
    is_cxx_symbol,
    is_torch_library,
    minor_in_label,
    torch_abi,
)
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.selection import candidate_files, is_pinned, marker_applies
from tms_wheelkit.loader.runtimes import is_openmp
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.draft import PlannedRequirements, with_specifier
from tms_wheelkit.repair.optional_imports import is_optional, required_imports

_PATCH_NUMBERS = range(10)
# The largest come last, because the smaller ones often define all the symbols that are looked for.
_TORCH_LIBRARIES = (
    "libc10.so",
    "libc10_cuda.so",
    "libtorch_python.so",
    "libtorch_cpu.so",
    "libtorch_cuda.so",
)


def require_torch(
    wheel: WheelAnalysis, requires: PlannedRequirements, files: Mapping[InstalledFile, Elf]
) -> None:
    """Limit the wheel's requirements on torch to the versions that it works with, and add one if it is needed.

    `files` are the wheel's ELF files and those that will be copied in.
    """
    if wheel.is_torch:
        return
    needed = {posixpath.basename(name) for elf in files.values() for name in elf.needed}
    needed = {name for name in needed if not wheel.is_excluded(name)}
    if any(is_torch_library(name) for name in needed):
        _require_for_linking(wheel, requires, files)
    if any(is_openmp(name) and name not in wheel.own_by_name for name in needed):
        _require_for_openmp(wheel, requires, _files_linking(wheel, files, is_openmp))


def _require_for_linking(
    wheel: WheelAnalysis, requires: PlannedRequirements, files: Mapping[InstalledFile, Elf]
) -> None:
    """Limit or add the requirement on torch for a wheel that links torch's libraries."""
    lines = requires.on_package(TORCH, wheel.platform)
    for line in lines:
        if not line.url:
            requires.replace(line, with_specifier(line, _compatible_versions(wheel, files, line.specifier)))
    if any(marker_applies(line, wheel.platform) for line in lines):
        return

    # The wheel requires torch at most in an extra.
    if wheel.resolved.always_installs(TORCH):
        # Another package installs torch, so a requirement is needed only to limit the versions.
        if versions := _compatible_versions(wheel, files, SpecifierSet()):
            requires.lines.append(Requirement(f"{TORCH}{versions}"))
    elif not lines and not is_optional(wheel, TORCH, _files_linking(wheel, files, is_torch_library)):
        versions = _compatible_versions(wheel, files, SpecifierSet())
        requires.lines.append(Requirement(f"{TORCH}{versions}"))


def _require_for_openmp(
    wheel: WheelAnalysis, requires: PlannedRequirements, users: list[InstalledFile]
) -> None:
    """Require torch if the wheel imports it anyway, so that `users`, the files that need OpenMP, can use torch's."""
    is_required = any(
        requirement_name(line) == TORCH and marker_applies(line, wheel.platform) for line in requires.lines
    )
    if is_required or wheel.resolved.always_installs(TORCH):
        return
    imported = {module.partition("/")[0] for module in required_imports(wheel, users)}
    if TORCH in imported and wheel.resolve([Requirement(TORCH)], ()).providers_of(GOMP):
        requires.lines.append(Requirement(TORCH))


def _files_linking(
    wheel: WheelAnalysis, files: Mapping[InstalledFile, Elf], matches: Callable[[str], bool]
) -> list[InstalledFile]:
    """Return the wheel's own files that link a library whose name `matches`, directly or through other `files`."""
    found = {file for file, elf in files.items() if any(matches(name) for name in elf.needed)}
    newest = set(found)
    while newest:
        names = {file.name for file in newest}
        linking = {file for file, elf in files.items() if not names.isdisjoint(elf.needed)}
        newest = linking - found
        found |= newest
    members = {file.label for file in found}
    return [file for file in wheel.own if file.label in members]


def _compatible_versions(
    wheel: WheelAnalysis, files: Mapping[InstalledFile, Elf], declared: SpecifierSet
) -> SpecifierSet:
    """Return the versions of torch that the wheel works with.

    These are the `declared` versions, unless something shows which torch the wheel was built against.
    """
    is_stable_abi = torch_abi(files.values()) == "stable"
    built_against = (
        _versions_from_sbom(wheel)
        or _version_from_local_label(wheel, declared)
        or _version_from_symbols(wheel, files, declared, is_stable_abi=is_stable_abi)
    )
    if not built_against:
        return declared
    oldest, newest = built_against[0], built_against[-1]
    if is_pinned(declared) and declared.contains(oldest, prereleases=True):
        return declared

    if is_stable_abi:
        versions = SpecifierSet(f">={oldest}")
        superseded_operators = [">", ">="]
    else:
        versions = abi_range(oldest, newest)
        superseded_operators = [">", ">=", "<", "<=", "~=", "==", "==="]
    # Keep a declared clause that rules out the built version, so that the mistake shows up as a conflict.
    kept = [
        str(clause)
        for clause in declared
        if clause.operator not in superseded_operators or not clause.contains(oldest, prereleases=True)
    ]
    return versions & ",".join(kept)


def _versions_from_sbom(wheel: WheelAnalysis) -> list[Version]:
    """Return the versions of torch that the wheel's SBOM says it was built against, oldest first."""
    versions = []
    for pin in sbom.built_against(wheel.inventory):
        if requirement_name(pin) == TORCH:
            versions += [Version(Version(clause.version).public) for clause in pin.specifier]
    return sorted(versions)


def _version_from_local_label(wheel: WheelAnalysis, declared: SpecifierSet) -> list[Version]:
    """Return a list with the torch that a label such as `+torch2.9` in the wheel's version names, or an empty list."""
    minor = minor_in_label(wheel.inventory.version)
    return _first_release_of(minor, declared) if minor else []


def _first_release_of(minor_version: tuple[int, ...], declared: SpecifierSet) -> list[Version]:
    """Return a list with the first release of a minor version that `declared` allows.

    The list is empty if there is none, or if `declared` already rules out the minor versions before and after.
    """
    major, minor = minor_version
    neighbours = []
    for other_minor in (minor - 1, minor + 1):
        if other_minor >= 0:
            neighbours += [f"{major}.{other_minor}.{patch}" for patch in _PATCH_NUMBERS]
    if not any(declared.filter(neighbours)):
        return []
    releases = [Version(f"{major}.{minor}")]
    releases += [Version(f"{major}.{minor}.{patch}") for patch in _PATCH_NUMBERS[1:]]
    return list(declared.filter(releases))[:1]


def _version_from_symbols(
    wheel: WheelAnalysis, files: Mapping[InstalledFile, Elf], declared: SpecifierSet, *, is_stable_abi: bool
) -> list[Version]:
    """With --deep, return a list with the torch that the wheel's symbols point to. Otherwise the list is empty.

    That is the only minor version that defines all the symbols or, for the stable ABI, the first one that does.
    """
    if not wheel.options.deep:
        return []
    symbols = _imported_torch_symbols(files)
    if not symbols:
        return []
    newest_by_minor: dict[tuple[int, ...], Version] = {}
    offered = candidate_files(wheel.index.listing(TORCH), declared, wheel.platform, wheels_only=True)
    for file in reversed(list(offered)):
        if not file.version.local:
            newest_by_minor[file.version.release[:2]] = file.version
    if len(newest_by_minor) < 2:
        return []

    match: Version | None = None
    for version in reversed(newest_by_minor.values()):  # from the newest to the oldest
        defines_all = _torch_defines_all(wheel, version, symbols)
        if defines_all is None:
            return []
        if defines_all and match and not is_stable_abi:
            return []  # symbols do not show a changed class layout, so either of two matches may crash
        if defines_all:
            match = version
        elif match:
            break
    return _first_release_of(match.release[:2], declared) if match else []


def _imported_torch_symbols(files: Mapping[InstalledFile, Elf]) -> set[str]:
    """Return the symbols of torch that these files need, and that none of them defines."""
    tables = [elf.symbols for elf in files.values() if elf.symbols]
    imported = {symbol.name for table in tables for symbol in table.imports if not symbol.weak}
    symbols = {name for name in imported if is_cxx_symbol(name) or name.startswith(("aoti_torch_", "torch_"))}
    for table in tables:
        symbols -= table.exports
    return symbols


def _torch_defines_all(wheel: WheelAnalysis, version: Version, symbols: set[str]) -> bool | None:
    """Return whether one version of torch defines all these symbols, or None if its libraries cannot be read."""
    torch = look_up_release(wheel, TORCH, version)
    if not torch:
        return None
    paths = []
    for name in _TORCH_LIBRARIES:
        paths += sorted(path for path in torch.libraries if path.endswith(f"/{name}"))
    undefined = symbols
    for path in paths:
        elf = wheel.library(torch, path, symbols=True)
        if not elf or not elf.symbols:
            return None
        undefined = undefined - elf.symbols.exports
        if not undefined:
            return True
    return False
