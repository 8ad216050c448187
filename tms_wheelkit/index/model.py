"""The data types for the files that an index lists, and for the result of resolving requirements."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import NormalizedName, canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.wheel.names import variant_label

# One listed file in the form that the cache stores: the fields of IndexFile from `filename` on, in that order.
# Only the first two, the file name and the URL, are required.
FileRow = Sequence[Any]
Releases = Mapping[str, Sequence[FileRow]]  # a project's files, by version
ProblemKind = Literal["unavailable", "placeholder", "source-only", "conflict", "unknown"]
_SDIST = re.compile(r"(.+)\.(?:tar\.gz|tgz|tar\.bz2|tar\.xz|tar|zip)")
EVERY_PROJECT = ":all:"


class FileRule(NamedTuple):
    """The limits that a requirements file's options, constraints and hashes put on one project's files."""

    specifier: SpecifierSet = SpecifierSet()
    hashes: frozenset[str] = frozenset()  # in the form that --hash takes, such as sha256:...
    wheels: bool | None = None  # True for wheels only, False for sdists only
    prereleases: bool | None = None  # None leaves it to the specifier
    prefers_wheels: bool = False

    def has_hash(self, sha256: str | None) -> bool:
        """Return whether the requirements file lists this hash."""
        return f"sha256:{sha256}" in self.hashes


NO_RULE = FileRule()


@dataclass(frozen=True)
class IndexFile:
    """A wheel or an sdist, as an index lists it."""

    name: NormalizedName
    version: Version
    filename: str
    url: str = field(repr=False)  # without credentials; empty if only the built-in catalogue lists the file
    sha256: str | None = None
    size: int | None = None
    requires_python: str | None = None
    yanked: bool = False
    has_metadata: bool = False  # the index serves its METADATA as a separate file (PEP 658)
    metadata_sha256: str | None = None

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")

    @cached_property
    def tags(self) -> frozenset[Tag]:
        """The tags in the file name. Empty for an sdist, and for a wheel variant, which pip ignores."""
        if not self.is_wheel or variant_label(self.filename):
            return frozenset()
        return parse_tag("-".join(self.filename[:-4].split("-")[-3:]))


class Listing:
    """A project's files from all sources, by version.

    Most versions are never looked at, so their `IndexFile` objects are created on demand.
    """

    def __init__(
        self,
        name: NormalizedName,
        pages: Iterable[Releases],
        *,
        complete: bool,
        only: Version | None = None,
        rule: FileRule = NO_RULE,
    ) -> None:
        """Merge the pages of all sources. If the version `only` is listed, hide all other versions."""
        self.name = name
        self.rule = rule
        self.complete = complete  # False if the run is offline and some index's page is not cached
        self._rows: dict[Version, list[FileRow]] = {}
        self._files: dict[Version, list[IndexFile]] = {}
        for releases in pages:
            for version, rows in releases.items():
                self._rows.setdefault(Version(version), []).extend(rows)
        if only is not None and only in self._rows:
            self._rows = {only: self._rows[only]}
        # The newest first.
        self.versions = sorted(rule.specifier.filter(self._rows, prereleases=True), reverse=True)

    def files(self, version: Version) -> list[IndexFile]:
        """Return the files of one version that the rule allows, sorted by name.

        If several sources list the same file name, prefer a copy whose hash the rule lists, then one that is not
        yanked, and then the first.
        """
        if version not in self._files:
            copies = [IndexFile(self.name, version, *row) for row in self._rows.get(version, ())]
            copies.sort(key=lambda file: (not self.rule.has_hash(file.sha256), file.yanked))
            best: dict[str, IndexFile] = {}
            for file in copies:
                if self.rule.wheels is None or self.rule.wheels == file.is_wheel:
                    best.setdefault(file.filename, file)
            self._files[version] = [best[name] for name in sorted(best)]
        return self._files[version]


def group_by_version(name: NormalizedName, rows: Iterable[FileRow]) -> Releases:
    """Group the records of a project's wheels and sdists by version. Drop all other files, as installers do."""
    releases: dict[str, list[FileRow]] = {}
    for row in rows:
        if version := _version_in_filename(row[0], name):
            releases.setdefault(version, []).append(row)
    return {version: rows for version, rows in releases.items() if _is_version(version)}


def _version_in_filename(filename: str, name: NormalizedName) -> str | None:
    """Return the version in a file name, or None if the file is not a wheel or an sdist of this project."""
    if "/" in filename or "\\" in filename or not filename.isprintable():
        return None
    if filename.endswith(".whl"):
        parts = filename[:-4].split("-")
        if len(parts) > 5 and variant_label(filename):
            parts.pop()
        has_build_tag = len(parts) == 6 and parts[2][:1].isdigit()
        if len(parts) != 5 and not has_build_tag:
            return None
        tags = ".".join(parts[-3:]).split(".")
        if "" in tags or canonicalize_name(parts[0]) != name:
            return None
        return parts[1]
    if sdist := _SDIST.fullmatch(filename):
        # An sdist's name and version may both contain dashes, so try each dash as the separator.
        stem = sdist[1]
        for dash in re.finditer("-", stem):
            if canonicalize_name(stem[: dash.start()]) == name:
                return stem[dash.end() :]
    return None


def _is_version(text: str) -> bool:
    """Return whether the text is a valid version."""
    try:
        Version(text)
    except InvalidVersion:
        return False
    return True


@dataclass(frozen=True)
class Platform:
    """The machine that an installer would run on. Markers and tags are evaluated for it, never for the host."""

    arch: Arch
    python: PythonVersion
    glibc: tuple[int, int] | None = None  # None accepts every manylinux tag


class ResolvedPackage(NamedTuple):
    """A package that the resolver chose, with its wheel, its requirements and its libraries."""

    name: NormalizedName
    version: Version
    filename: str
    requires: tuple[Requirement, ...]  # only those whose markers and extras apply
    required_by: tuple[NormalizedName, ...]  # empty if only the top-level requirements ask for it
    libraries: frozenset[str]  # the paths of its *.so and *.so.* files, relative to site-packages


class ConflictSide(NamedTuple):
    """One side of a conflict: a requirement or a constraint, and where it comes from."""

    requirement: str
    by: NormalizedName | None = None  # the package that requires it; None for a top-level requirement
    version: Version | None = None  # the version of that package
    place: str | None = None  # file:line of the requirement, or of the one that leads to `by`


class RequirementProblem(NamedTuple):
    """The reason why a requirement could not be resolved to a wheel.

    The kinds are:

    - unavailable: the index has no file that fits this platform.
    - placeholder: the index has only a package that reserves the name and holds no library.
    - source-only: only an sdist fits, so the files that it installs are unknown.
    - conflict: no set of versions satisfies all requirements.
    - unknown: the requirement could not be looked up, because it is a URL or the run is offline.
    """

    kind: ProblemKind
    name: NormalizedName
    requirement: str
    required_by: NormalizedName | None
    detail: str  # a clause for the user, such as "its wheels are for x86_64 only"
    installs: bool = False  # a placeholder that does install, by fetching the real wheel from elsewhere
    sides: tuple[ConflictSide, ...] = ()  # for a conflict: the unmet requirement, then those that oppose it
    constraints: tuple[ConflictSide, ...] = ()  # the constraints that rule out a version which would fit
    file: IndexFile | None = None  # the sdist, placeholder or unreadable wheel that pip would pick


class TriedFile(NamedTuple):
    """A file that pip would fetch while resolving, and the packages that require it."""

    file: IndexFile
    required_by: tuple[NormalizedName, ...]


class Resolution(NamedTuple):
    """The result of resolving requirements. A problem with one requirement does not stop the others."""

    installed: tuple[ResolvedPackage, ...] = ()
    problems: tuple[RequirementProblem, ...] = ()
    given_up: tuple[TriedFile, ...] = ()  # files that were tried and then dropped for another version
