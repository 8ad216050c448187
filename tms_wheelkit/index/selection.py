"""Choose files and evaluate markers as pip would on the target platform, which may differ from this machine."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import product

from packaging import tags
from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.index.model import IndexFile, Listing, Platform
from tms_wheelkit.platforms import PythonVersion, promised_glibc
from tms_wheelkit.wheel.names import variant_label

# Assume a late patch release of Python: users run those, and packages exclude early ones (">=3.9.2", "!=3.14.1").
_PATCH = 99


def marker_applies(requirement: Requirement, platform: Platform, extras: Collection[str] = ()) -> bool:
    """Return whether the requirement's marker is true on the platform, with no extra or with one of `extras`."""
    if requirement.marker is None:
        return True
    environment = marker_environment(platform)
    try:
        return any(
            requirement.marker.evaluate(environment | {"extra": canonicalize_name(extra)})
            for extra in ("", *extras)
        )
    except (UndefinedComparison, UndefinedEnvironmentName, InvalidVersion, KeyError):
        return False


@cache
def marker_environment(platform: Platform) -> dict[str, str]:
    """Return the values of the marker variables on a platform."""
    full_version = f"{platform.python.release}.{_PATCH}"
    return {
        "implementation_name": "cpython",
        "implementation_version": full_version,
        "os_name": "posix",
        "platform_machine": platform.arch,
        "platform_python_implementation": "CPython",
        "platform_release": "6.8.0",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": full_version,
        "python_version": platform.python.release,
        "sys_platform": "linux",
    }


@cache
def allows_python(requires_python: str | None, python: PythonVersion) -> bool:
    """Return whether a Requires-Python value allows this Python."""
    try:
        return SpecifierSet(requires_python or "").contains(f"{python.release}.{_PATCH}")
    except InvalidSpecifier:
        return True  # pip ignores an invalid value


def candidate_files(
    listing: Listing, specifier: SpecifierSet, platform: Platform, *, wheels_only: bool = False
) -> Iterator[IndexFile]:
    """Yield the best file of each version that pip would consider, in pip's order: normally the newest first."""
    rule = listing.rule
    specifier &= rule.specifier
    files: Iterable[IndexFile] = _installable_files(listing, specifier, platform, wheels_only=wheels_only)
    if rule.hashes or rule.prefers_wheels:
        files = list(files)
        if any(rule.has_hash(file.sha256) for file in files):
            files = [file for file in files if not file.sha256 or rule.has_hash(file.sha256)]
        # Files with a listed hash come first, and with --prefer-binary, wheels come before sdists.
        files = sorted(
            files,
            key=lambda file: (not rule.has_hash(file.sha256), rule.prefers_wheels and not file.is_wheel),
        )
    offered: set[Version] = set()
    yanked = []
    for file in files:
        if file.yanked:
            yanked.append(file)
        elif file.version not in offered:
            offered.add(file.version)
            yield file
    # pip takes a yanked file only for an exact pin that nothing else satisfies.
    if not offered and is_pinned(specifier):
        yield from yanked[:1]


def _installable_files(
    listing: Listing, specifier: SpecifierSet, platform: Platform, *, wheels_only: bool
) -> Iterator[IndexFile]:
    """Yield the files that can be installed on the platform, the best first, including yanked ones."""
    for versions in _version_lists(listing, specifier):
        found = False
        for version in versions:
            ranks = {}
            for file in listing.files(version):
                if rank := _file_rank(file, platform):
                    ranks[file] = rank
            for file in sorted(ranks, key=ranks.__getitem__, reverse=True):
                if file.is_wheel or not wheels_only:
                    found = True
                    yield file
        if found:
            return


def newest_release(
    listing: Listing, specifier: SpecifierSet, pythons: Collection[PythonVersion]
) -> list[IndexFile]:
    """Return the files of the newest version whose Requires-Python allows all these Pythons. Tags are ignored."""

    def is_allowed(file: IndexFile) -> bool:
        """Return whether a file allows all the Pythons. A yanked file counts only if its version is pinned."""
        if file.yanked and not is_pinned(specifier):
            return False
        return all(allows_python(file.requires_python, python) for python in pythons)

    for versions in _version_lists(listing, specifier):
        for version in versions:
            files = [file for file in listing.files(version) if is_allowed(file)]
            # A local version with only wheels is somebody's build of a release, and not a release itself.
            is_only_a_build = version.local and all(file.is_wheel for file in files)
            if files and not is_only_a_build:
                return files
    return []


def _version_lists(listing: Listing, specifier: SpecifierSet) -> list[list[Version]]:
    """Return the lists of versions to search, one list after the other until a file is found.

    Pre-releases are searched only if they are asked for, or if no final release has a file that fits.
    """
    allowed = list(specifier.filter(listing.versions, prereleases=True))
    final = [version for version in allowed if not version.is_prerelease]
    if listing.rule.prereleases is False:
        return [final]
    if listing.rule.prereleases or specifier.prereleases:
        return [allowed]
    return [final, allowed]


def is_pinned(specifier: SpecifierSet) -> bool:
    """Return whether the specifier names one exact version."""
    return any(clause.operator in ("==", "===") and "*" not in clause.version for clause in specifier)


def pinned_version(specifier: SpecifierSet) -> Version | None:
    """Return the exact version that the specifier names with `==`, if it names one."""
    for clause in specifier:
        if clause.operator == "==" and "*" not in clause.version:
            return Version(clause.version)
    return None


def has_upper_bound(specifier: SpecifierSet) -> bool:
    """Return whether the specifier has an upper bound, such as `<2`, `~=1.4` or `==1.*`."""
    return any(
        clause.operator in ("<", "<=", "~=") or (clause.operator == "==" and "*" in clause.version)
        for clause in specifier
    )


def is_installable(file: IndexFile, platform: Platform) -> bool:
    """Return whether pip can install the file on the platform."""
    return _file_rank(file, platform) is not None


def _file_rank(file: IndexFile, platform: Platform) -> tuple[int, ...] | None:
    """Return a sort key that is higher for a file that pip prefers, or None if the file cannot be installed."""
    if not allows_python(file.requires_python, platform.python):
        return None
    if not file.is_wheel:
        return (0,)
    *name_parts, interpreters, abis, systems = file.filename[:-4].split("-")
    tag_rank = _tag_rank(interpreters, abis, systems, platform)
    if not tag_rank or variant_label(file.filename):
        return None
    build_tag = name_parts[2] if len(name_parts) == 3 else ""
    build_number = re.match(r"\d+", build_tag)
    return (1, *tag_rank, int(build_number[0]) if build_number else -1)


@cache
def _tag_rank(interpreters: str, abis: str, systems: str, platform: Platform) -> tuple[int, ...] | None:
    """Return the rank of the best tag in a wheel's name that the platform accepts, or None if it accepts none."""
    positions = python_tags(platform.python)
    ranks = []
    for system in systems.lower().split("."):
        rank = platform_tag_rank(system, platform)
        if rank is None:
            continue
        for interpreter, abi in product(interpreters.lower().split("."), abis.lower().split(".")):
            if (interpreter, abi) in positions and (system != "any" or abi == "none"):
                ranks.append((system != "any", -positions[interpreter, abi], rank))
    return max(ranks, default=None)


@cache
def python_tags(python: PythonVersion) -> dict[tuple[str, str], int]:
    """Map each (interpreter, ABI) pair of tags that a Python accepts to its position, where 0 is the best."""
    version = (3, python.minor)
    accepted = (
        *tags.cpython_tags(version, [python.abi_tag], ["linux"]),
        *tags.compatible_tags(version, python.interpreter_tag, ["linux"]),
    )
    pairs = dict.fromkeys((tag.interpreter, tag.abi) for tag in accepted)
    return {pair: position for position, pair in enumerate(pairs)}


def platform_tag_rank(system: str, platform: Platform) -> int | None:
    """Return the rank of a platform tag, which is higher for a newer glibc, or None if the tag does not fit."""
    if system in ("any", f"linux_{platform.arch}"):
        return 0
    glibc = promised_glibc([system])
    if not glibc or not system.endswith(f"_{platform.arch}"):
        return None
    if platform.glibc and glibc > platform.glibc:
        return None
    return glibc[1]


def preferred_sdist(files: Iterable[IndexFile]) -> IndexFile | None:
    """Return the best sdist among a release's files: one that is not yanked, and then a .tar.gz."""
    sdists = [file for file in files if not file.is_wheel]
    return max(sdists, key=lambda file: (not file.yanked, file.filename.endswith(".tar.gz")), default=None)
