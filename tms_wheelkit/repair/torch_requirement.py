"""Whether a wheel that links torch must require it, and which releases."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.bundled_libraries import GOMP, release_of
from tms_wheelkit.analysis.requirements import name_of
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
from tms_wheelkit.index.libraries import library_facts
from tms_wheelkit.index.selection import applies, choices, is_pinned
from tms_wheelkit.loader.runtimes import is_openmp
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.draft import Requires, reworded
from tms_wheelkit.repair.main_path import imported_with, is_optional

_PATCHES = range(10)


def require_torch(wheel: WheelAnalysis, requires: Requires, files: Mapping[File, Elf]) -> None:
    """Bound the lines that there are, also in extras. Add one only if the wheel is of no use without torch.

    `files` are the wheel's own, and those that will be copied in.
    """
    if wheel.is_torch:
        return
    needed = {posixpath.basename(name) for elf in files.values() for name in elf.needed}
    if not all(map(wheel.is_excluded, filter(is_torch_library, needed))):
        _require_for_linking(wheel, requires, files)
    lacked = [name for name in needed if name not in wheel.own_by_name and not wheel.is_excluded(name)]
    if any(map(is_openmp, lacked)):
        _require_for_openmp(wheel, requires, _users(wheel, files, is_openmp))


def _require_for_openmp(wheel: WheelAnalysis, requires: Requires, users: list[File]) -> None:
    """Declare the torch that the wheel imports anyway, so that its OpenMP can serve."""
    is_named = any(name_of(line) == TORCH and applies(line, wheel.platform) for line in requires.lines)
    if is_named or wheel.resolved.always_installs(TORCH):
        return
    imported = {module.partition("/")[0] for module in imported_with(wheel, users)}
    if TORCH in imported and wheel.resolve([Requirement(TORCH)], ()).shipping(GOMP):
        requires.lines.append(Requirement(TORCH))


def _users(wheel: WheelAnalysis, files: Mapping[File, Elf], is_meant: Callable[[str], bool]) -> list[File]:
    """Return the wheel's own files that link such a library, themselves or through others."""
    found = new = {file for file, elf in files.items() if any(map(is_meant, elf.needed))}
    while new:
        names = {file.name for file in new}
        new = {file for file, elf in files.items() if not names.isdisjoint(elf.needed)} - found
        found = found | new
    labels = {file.label for file in found}
    return [file for file in wheel.own if file.label in labels]


def _require_for_linking(wheel: WheelAnalysis, requires: Requires, files: Mapping[File, Elf]) -> None:
    lines = [r for r in requires.lines if name_of(r) == TORCH and applies(r, wheel.platform, requires.extras)]
    for line in lines:
        if not line.url:
            requires.replace(line, reworded(line, _releases(wheel, files, line.specifier)))
    if any(applies(line, wheel.platform) for line in lines):
        return
    if wheel.resolved.always_installs(TORCH):
        if releases := _releases(wheel, files, SpecifierSet()):
            requires.lines.append(Requirement(f"{TORCH}{releases}"))
    elif not lines and not is_optional(wheel, TORCH, _users(wheel, files, is_torch_library)):
        requires.lines.append(Requirement(f"{TORCH}{_releases(wheel, files, SpecifierSet())}"))


def _releases(wheel: WheelAnalysis, files: Mapping[File, Elf], authors: SpecifierSet) -> SpecifierSet:
    """The author's, unless something tells which torch the wheel was built against."""
    is_stable = torch_abi(files.values()) == "stable"
    built = (
        _recorded(wheel)
        or _labelled(wheel, authors)
        or _by_symbols(wheel, files, authors, is_stable=is_stable)
    )
    if not built:
        return authors
    oldest, newest = built[0], built[-1]
    if is_pinned(authors) and authors.contains(oldest, prereleases=True):
        return authors
    # The new range implies a bound that the built version meets. One that it does not meet shows as a conflict.
    implied = (">", ">=") if is_stable else (">", ">=", "<", "<=", "~=", "==", "===")
    kept = [str(c) for c in authors if c.operator not in implied or not c.contains(oldest, prereleases=True)]
    return (SpecifierSet(f">={oldest}") if is_stable else abi_range(oldest, newest)) & ",".join(kept)


def _recorded(wheel: WheelAnalysis) -> list[Version]:
    pins = (pin for pin in map(Requirement, sbom.built_against(wheel.inventory)) if name_of(pin) == TORCH)
    return sorted(Version(Version(clause.version).public) for pin in pins for clause in pin.specifier)


def _labelled(wheel: WheelAnalysis, authors: SpecifierSet) -> list[Version]:
    minor = minor_in_label(wheel.inventory.version)
    return _start_of(minor, authors) if minor else []


def _start_of(minor: tuple[int, ...], authors: SpecifierSet) -> list[Version]:
    """The minor's first release that the author admits; nothing if there is no other minor to shut out."""
    major, number = minor
    around = (
        f"{major}.{n}.{patch}" for n in (max(number - 1, 0), number + 1) if n != number for patch in _PATCHES
    )
    if not any(authors.filter(around)):
        return []
    releases = (Version(f"{major}.{number}" + (f".{patch}" if patch else "")) for patch in _PATCHES)
    return list(authors.filter(releases))[:1]


def _by_symbols(
    wheel: WheelAnalysis, files: Mapping[File, Elf], authors: SpecifierSet, *, is_stable: bool
) -> list[Version]:
    """With --deep: the one minor release that has its C++ symbols, or the first that has its stable ones."""
    wanted = _torch_symbols(files) if wheel.options.deep else set()
    if not wanted:
        return []
    offered = choices(wheel.index.listing(TORCH), authors, wheel.platform, wheels_only=True)
    minors = {
        file.version.release[:2]: file.version for file in reversed(list(offered)) if not file.version.local
    }
    if len(minors) < 2:
        return []
    fitting: list[Version] = []
    for version in reversed(minors.values()):
        has_all = _defines(wheel, version, wanted)
        if has_all is None or (has_all and fitting and not is_stable):
            return []  # symbols do not show a changed layout, so of two that fit either may crash
        if has_all:
            fitting = [version]
        elif fitting:
            break
    return _start_of(fitting[0].release[:2], authors) if fitting else []


def _torch_symbols(files: Mapping[File, Elf]) -> set[str]:
    tables = [elf.symbols for elf in files.values() if elf.symbols]
    names = {each.name for table in tables for each in table.imports if not each.weak}
    torchs = {name for name in names if is_cxx_symbol(name) or name.startswith(("aoti_torch_", "torch_"))}
    return torchs.difference(*(table.exports for table in tables))


def _defines(wheel: WheelAnalysis, version: Version, wanted: set[str]) -> bool | None:
    """None if it cannot be read."""
    if not (torch := release_of(wheel, TORCH, version)):
        return None
    for path in _libraries(sorted(torch.libraries)):
        elf = library_facts(wheel.index, torch, path, symbols=True)
        if not elf or not elf.symbols:
            return None
        if not (wanted := wanted - elf.symbols.exports):
            return True
    return False


def _libraries(paths: Sequence[str]) -> Iterator[str]:
    """The largest last, since the others often settle it."""
    for name in ("c10", "c10_cuda", "torch_python", "torch_cpu", "torch_cuda"):
        yield from (path for path in paths if path.endswith(f"/lib{name}.so"))
