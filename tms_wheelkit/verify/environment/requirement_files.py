"""Read requirements files, locks and projects into one list of requirements, as pip would read them."""

import optparse
import os
import re
import shlex
import tomllib
import urllib.parse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import pip_requirements_parser  # type: ignore[import-untyped]
from packaging.markers import Marker
from packaging.pylock import Pylock, PylockSelectError, PylockValidationError
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from tms_wheelkit import urls
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.config import (
    PIP_TRUE_VALUES,
    IndexSources,
    RequirementsFileIndexes,
    pip_options,
    unfollowed_uv_settings,
)
from tms_wheelkit.index.model import EVERY_PROJECT, FileRow, Platform
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.report.text import join_names
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.settings.text_files import read_text_file
from tms_wheelkit.verify.environment.project_files import Pyproject, export_uv_lock, refuse_other_tools_file
from tms_wheelkit.wheel.names import variant_label

_MAX_LINES = 50_000
_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_HASH_ALGORITHMS = ("sha256", "sha384", "sha512")
_HASH_IN_URL = re.compile(r"[#&](sha512|sha384|sha256|sha224|sha1|md5)=([^&]*)")
# Splits a line into its name, path or URL; its [extras]; and its "; marker". It matches any text.
_LINE_PARTS = re.compile(r"(.*?)(\[[\w\s,.-]*\])?\s*(;\s.*)?", re.DOTALL)
_STARTS_WITH_NAME = re.compile(r"[\w.-]+\s*(\[.*?\])?\s*(@|[<>=!~(;])")

# The options that pip takes in a requirements file. Of an option's spellings, this module uses the first.
_SWITCHES = ("--no-index", "--prefer-binary", "--pre", "--require-hashes", "--no-require-hashes")
_PER_PACKAGE_OPTIONS = ("--only-binary", "--no-binary", "--all-releases", "--only-final")
_OPTIONS_WITH_VALUE = (
    *_PER_PACKAGE_OPTIONS,
    "--index-url --pypi-url -i",
    "--extra-index-url",
    "--find-links -f",
    "--trusted-host",
    "--requirement -r",
    "--constraint -c",
    "--editable -e",
    "--hash",
    "--config-settings -C",
    "--use-feature",
)
# pip's settings that change what it installs, but that this module does not follow.
_NOT_FOLLOWED = ("uploaded-prior-to", "no-deps", "ignore-requires-python", "requirement", "use-deprecated")

_Options = list[tuple[str, str]]  # each option's name and value, in the order given


def marker_holds(marker: Marker | None, platform: Platform) -> bool:
    """Return whether a line with this marker, or with none, applies on a platform."""
    return not marker or marker.evaluate({**marker_environment(platform), "extra": ""})


def check_marker(marker: Marker | None) -> None:
    """Raise ValueError if a marker cannot be evaluated."""
    try:
        # Every part of a marker is always evaluated, so any one platform shows the error.
        marker_holds(marker, Platform("aarch64", PythonVersion.running()))
    except (KeyError, ValueError) as error:
        raise ValueError(f"the marker `{marker}` cannot be evaluated: {error}") from None


class RequirementLine(NamedTuple):
    """A requirement or a constraint, with the place where it is written."""

    place: str  # file:line
    requirement: Requirement
    marker: Marker | None = None
    hashes: frozenset[str] = frozenset()  # from --hash, each as "algorithm:digest"
    files: tuple[FileRow, ...] = ()  # the files that a URL, a path or a lock names; no index is then used
    url_hashes: frozenset[str] = frozenset()  # from the URL's fragment


class UncheckedLine(NamedTuple):
    """A line or a setting that cannot be checked, with the reason."""

    place: str
    reason: str
    name: str | None = None  # the package that the line installs, if known
    marker: Marker | None = None
    is_invalid: bool = False  # pip would refuse the whole file
    lacks_hash: bool = False  # pip would refuse the line in a file with hashes
    hides_packages: bool = False  # the line installs packages that are unknown
    source: str | None = None  # the URL of the repository, directory or sdist that the line installs
    extras: frozenset[str] = frozenset()  # those asked of the source
    hashes: frozenset[str] = frozenset()  # those of an sdist


class PylockFile(NamedTuple):
    """A pylock.toml, with the extras and groups that the user asked of it."""

    file: Path
    content: Pylock
    environments: tuple[Marker, ...]  # the platforms that it is locked for; empty for all
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()  # in addition to its default groups

    def lines_for(self, platform: Platform) -> list[RequirementLine | UncheckedLine]:
        """Return a line for each package that an installer would select on a platform."""
        _check_requires_python(self.file, self.content.requires_python, platform.python)
        # select() would stop at the first package that does not fit the target, but all such packages must be
        # reported. So it gets every tag of the lock, and a copy of the lock with no limits on Python or platform.
        wheels = [wheel for package in self.content.packages for wheel in package.wheels or ()]
        tags: list[Tag] = []
        for wheel in wheels:
            _name, _version, _build, wheel_tags = parse_wheel_filename(wheel.filename)
            tags += wheel_tags
        copies = [replace(package, requires_python=None) for package in self.content.packages]
        originals = dict(zip(map(id, copies), self.content.packages, strict=True))
        unlimited = replace(self.content, requires_python=None, environments=None, packages=copies)
        try:
            selected = unlimited.select(
                environment=cast(Any, marker_environment(platform)),
                tags=tags,
                extras=self.extras,
                dependency_groups=[*(self.content.default_groups or ()), *self.groups],
            )
            return [_locked_line(self.file, originals[id(package)]) for package, _ in selected]
        except KeyError as error:
            raise _unreadable_lock_error(self.file, f"a marker with {error} cannot be evaluated") from None
        except (PylockSelectError, ValueError) as error:
            raise _unreadable_lock_error(self.file, error) from None


@dataclass
class OppositeOptions:
    """The packages that two opposite options of pip name, such as --only-binary (on) and --no-binary (off)."""

    on: set[str] = field(default_factory=set)
    off: set[str] = field(default_factory=set)

    @property
    def names(self) -> set[str]:
        """The names that either option has."""
        return self.on | self.off

    def add(self, value: str, *, is_on: bool) -> None:
        """Apply one option's value as pip does. It is a comma-separated list of names, :all: and :none:."""
        own, opposite = (self.on, self.off) if is_on else (self.off, self.on)
        names = value.split(",")
        for position, name in enumerate(names):
            if name == ":none:":
                own.clear()
            elif name == EVERY_PROJECT:
                own.clear()
                opposite.clear()
                own.add(name)
                if ":none:" not in names[position:]:
                    return
            else:
                opposite.discard(canonicalize_name(name))
                own.add(canonicalize_name(name))

    def value_for(self, name: str) -> bool | None:
        """Return whether a package is on or off, or None if neither option covers it. Its name wins over :all:."""
        for key in (name, EVERY_PROJECT):
            if key in self.on:
                return True
            if key in self.off:
                return False
        return None


@dataclass
class RequirementSet:
    """Everything that the files of -r ask for: requirements, constraints, locks and options."""

    lines: list[RequirementLine] = field(default_factory=list)
    constraints: list[RequirementLine] = field(default_factory=list)
    unchecked: list[UncheckedLine] = field(default_factory=list)
    locks: list[PylockFile] = field(default_factory=list)
    indexes: RequirementsFileIndexes = field(default_factory=RequirementsFileIndexes)
    wheels: OppositeOptions = field(default_factory=OppositeOptions)  # --only-binary and --no-binary
    prereleases: OppositeOptions = field(default_factory=OppositeOptions)  # --all-releases and --only-final
    switches: set[str] = field(default_factory=set)
    has_hashes: bool = False
    # uv's override-dependencies. Each replaces every requirement on its package.
    overrides: list[RequirementLine] = field(default_factory=list)
    # The overrides that apply on one platform, by package. None leaves the package out.
    replaced: dict[str, Requirement | None] = field(default_factory=dict)
    projects: dict[Path, Pyproject] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)  # every file that was read

    @property
    def project_dir(self) -> Path | None:
        """The directory of the first pyproject.toml, whose uv settings apply. None means the working directory."""
        return next((file.parent for file in self.projects), None)

    @property
    def requires_hashes(self) -> bool:
        """Whether pip would require a hash for every package."""
        if "--require-hashes" in self.switches:
            return True
        return self.has_hashes and "--no-require-hashes" not in self.switches

    def for_platform(self, platform: Platform) -> "RequirementSet":
        """Return a copy for one platform: with its locked packages and overrides, and only the lines that apply."""
        lines = list(self.lines)
        unchecked = list(self.unchecked)
        for lock in self.locks:
            for locked in lock.lines_for(platform):
                if isinstance(locked, RequirementLine):
                    lines.append(locked)
                else:
                    unchecked.append(locked)
        for file, project in self.projects.items():
            _check_requires_python(file, project.requires_python, platform.python)

        # An override whose marker fails leaves its package out. One that applies sets the extras,
        # and its bounds become a constraint.
        replaced: dict[str, Requirement | None] = {
            requirement_name(line.requirement): None for line in self.overrides
        }
        constraints = [line for line in self.constraints if marker_holds(line.marker, platform)]
        for line in self.overrides:
            if marker_holds(line.marker, platform):
                replaced[requirement_name(line.requirement)] = without_bounds(line.requirement)
                constraints.append(line)
        applying = replace(
            self,
            lines=[line for line in lines if marker_holds(line.marker, platform)],
            constraints=constraints,
            unchecked=[line for line in unchecked if marker_holds(line.marker, platform)],
        )
        return applying.with_overrides(replaced)

    def with_overrides(self, replaced: dict[str, Requirement | None]) -> "RequirementSet":
        """Return a copy in which these replace every requirement on their packages. None leaves a package out."""
        lines = []
        for line in self.lines:
            requirement = replaced.get(requirement_name(line.requirement), line.requirement)
            if requirement:
                lines.append(line._replace(requirement=requirement))
        left_out = {name for name, requirement in replaced.items() if requirement is None}
        unchecked = [line for line in self.unchecked if (line.name or "") not in left_out]
        return replace(self, lines=lines, unchecked=unchecked, replaced=self.replaced | replaced)

    def note_unfollowed(self, settings: Settings, sources: IndexSources) -> None:
        """Add to `unchecked` each flag and setting that the result does not take into account."""
        if settings.extra_index_url and self.indexes.main:
            _url, place = self.indexes.main[0]
            reason = f"as in pip, the index of {place} replaces it"
            self.unchecked.append(UncheckedLine("--extra-index-url", reason))
        for url in (*sources.indexes, *sources.find_links):
            if not sources.by_uv and _is_untrusted_http(url, sources):
                reason = "pip passes over a plain HTTP source, unless --trusted-host names its host"
                self.unchecked.append(UncheckedLine(f"whether pip would use {urls.for_display(url)}", reason))
        followed = [key for project in self.projects.values() for key in project.followed_uv_keys]
        for setting in unfollowed_uv_settings(sources, self.project_dir, followed):
            reason = "it may change what uv installs, and this result is pip's"
            self.unchecked.append(UncheckedLine(setting, reason))


def _check_requires_python(file: Path, allowed: SpecifierSet | None, python: PythonVersion) -> None:
    """Raise an error if a file's requires-python admits no patch release of this Python."""
    if allowed and not any(f"{python.release}.{patch}" in allowed for patch in range(100)):
        raise SettingsError(f"{file} is for Python {allowed}, not {python}", fix="name one with --python")


def _is_untrusted_http(url: str, sources: IndexSources) -> bool:
    """Return whether a URL is plain HTTP, on a host that is neither local nor named by --trusted-host."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "http" or re.fullmatch(r"localhost|::1|127\.[\d.]+", parts.hostname or ""):
        return False
    return {parts.hostname, f"{parts.hostname}:{parts.port}"}.isdisjoint(sources.trusted_hosts)


def without_bounds(requirement: Requirement) -> Requirement:
    """Return a requirement with only its name and extras."""
    return Requirement(f"{requirement.name}[{','.join(sorted(requirement.extras))}]")


def read_requirement_files(
    files: Sequence[Path], extras: Sequence[str] = (), groups: Sequence[str] = ()
) -> RequirementSet:
    """Read the files of -r, after pip's own settings. Each is a requirements file, a lock or a pyproject.toml."""
    wanted = RequirementSet(files=list(files))
    reader = _RequirementsReader(wanted)
    reader.read_pip_settings()
    for file in files:
        refuse_other_tools_file(file)
        if file.name == "uv.lock":
            wanted.locks.append(_read_lock(file, tomllib.loads(export_uv_lock(file, extras, groups))))
        elif file.suffix != ".toml":
            reader.read_file(file, is_constraint=False)
        elif file.name.startswith("pylock.") or "lock-version" in read_toml(file):
            wanted.locks.append(_read_lock(file, read_toml(file), extras, groups))
        else:
            reader.read_project(file, extras, groups)
    if (extras or groups) and not (wanted.locks or wanted.projects):
        raise SettingsError("--extra and --group are for a pyproject.toml or a lock", fix="leave them out")
    for position, line in enumerate(wanted.unchecked):
        if line.lacks_hash and wanted.requires_hashes:
            reason = f"{line.reason}; in a file with hashes, pip refuses what has none"
            wanted.unchecked[position] = line._replace(reason=reason, is_invalid=True)
    return wanted


class _OptionParser(optparse.OptionParser):
    """Parses the options on a line. It uses optparse as pip does, so that the same abbreviations work."""

    def __init__(self) -> None:
        super().__init__(add_help_option=False)
        self._given: _Options = []
        for switch in _SWITCHES:
            self.add_option(switch, action="callback", callback=self._record_option)
        for spellings in _OPTIONS_WITH_VALUE:
            self.add_option(
                *spellings.split(), action="callback", callback=self._record_option, type="string"
            )

    def parse(self, text: str) -> tuple[_Options, list[str]]:
        """Return each option with its value, in order, and the words that belong to none. Raises ValueError."""
        self._given = []
        _, stray_words = self.parse_args(shlex.split(text))
        return self._given, stray_words

    def error(self, msg: str) -> NoReturn:
        """Raise ValueError, where optparse would print the message and exit."""
        raise ValueError(msg)

    def _record_option(self, option: optparse.Option, _spelling: str, value: str, _parser: object) -> None:
        """Check an option's value as pip does, and add the option to the result."""
        name = option.get_opt_string()
        if name == "--hash" and not any(value.startswith(f"{algorithm}:") for algorithm in _HASH_ALGORITHMS):
            self.error(f"a hash must start with one of {', '.join(_HASH_ALGORITHMS)}, and a colon")
        if name == "--config-settings" and "=" not in value:
            self.error(f"{name} takes KEY=VALUE")
        if name in _PER_PACKAGE_OPTIONS and value.startswith("-"):
            self.error(f"{name} takes names, :all: or :none:")
        self._given.append((name, value))


class _RequirementsReader:
    """Reads pip's settings, requirements files and projects into a `RequirementSet`."""

    def __init__(self, wanted: RequirementSet) -> None:
        self._wanted = wanted
        self._parser = _OptionParser()
        self._include_stack: list[Path] = []  # the files that are being read, the outermost first
        self._lines_read = 0

    def read_pip_settings(self) -> None:
        """Apply pip's environment variables and configuration files, which pip reads before any requirements."""
        values, origins = pip_options()
        for name, value in values.items():
            if f"--{name}" in _PER_PACKAGE_OPTIONS:
                self._apply_per_package_option(f"--{name}", value)
            elif f"--{name}" in _SWITCHES and value.lower() in PIP_TRUE_VALUES:
                self._apply_switch(f"--{name}")
            elif name in _NOT_FOLLOWED and value.lower() not in ("", "0", "false", "no", "off"):
                self._skip(f"{name} in {origins[name]}", "it changes what pip installs, and is not followed")
        for location in values.get("constraint", "").split():
            if urls.is_http(location):
                self._skip_remote_file(origins["constraint"], location)
            else:
                self.read_file(urls.local_path(location) or Path(location), is_constraint=True)

    def read_file(self, file: Path, *, is_constraint: bool) -> None:
        """Read a requirements or constraints file, and the files that it includes."""
        text = read_text_file(file, "the constraints file" if is_constraint else "the requirements file")
        self._lines_read += text.count("\n") + 1
        if self._lines_read > _MAX_LINES + 1:
            raise InputError(
                f"{file} has over {_MAX_LINES:,} lines, with the files before it",
                fix="check that it is the right file",
            )
        self._include_stack.append(file)
        self._wanted.files.append(file)
        for numbered in pip_requirements_parser.preprocess(text):
            if isinstance(numbered, pip_requirements_parser.CommentLine):
                continue
            place = f"{file}:{numbered.line_number}"
            line = urls.expand_variables(numbered.line)
            try:
                self._read_line(place, line, is_constraint=is_constraint)
            except (ValueError, OSError) as error:  # such as a path that is too long
                self._add_invalid(place, line, str(error))
        self._include_stack.pop()

    def read_project(self, file: Path, extras: Sequence[str], groups: Sequence[str]) -> None:
        """Read a pyproject.toml's dependencies, and its constraints and overrides for uv."""
        wanted = self._wanted
        try:
            project = wanted.projects[file] = Pyproject(file)
            sections = [
                (wanted.lines, list(project.requirements(extras, groups))),
                (wanted.constraints, project.uv_requirements("constraint-dependencies")),
                (wanted.overrides, project.uv_requirements("override-dependencies")),
            ]
        except (TypeError, AttributeError, KeyError, ValueError, RecursionError) as error:
            raise InputError(
                f"{file} does not list its dependencies in the standard form: {error}",
                fix='give each list as texts in quotes, such as dependencies = ["torch>=2.11"]',
            ) from None
        for destination, declared in sections:
            for place, text in declared:
                try:
                    line = parse_line(place, text)
                except (ValueError, OSError) as error:
                    self._add_invalid(place, text, str(error))
                    continue
                if isinstance(line, RequirementLine):
                    destination.append(line)
                else:
                    self._add_requirement(line, frozenset(), is_constraint=destination is not wanted.lines)

    def _read_line(self, place: str, text: str, *, is_constraint: bool) -> None:
        """Read one line of a requirements file. Raises ValueError if pip would refuse it."""
        requirement_text, options_text = pip_requirements_parser.break_args_options(text)
        options, stray_words = self._parser.parse(options_text)
        if stray_words:
            self._skip(place, f"pip ignores `{' '.join(stray_words)}`, which follows an option")
        # These options apply on any line. The others apply only on a line that has no requirement.
        for name, value in options:
            if name in _PER_PACKAGE_OPTIONS:
                self._apply_per_package_option(name, value)
        first_values = dict(reversed(options))
        if requirement_text:
            hashes = frozenset(value.lower() for name, value in options if name == "--hash")
            self._add_requirement(parse_line(place, requirement_text), hashes, is_constraint=is_constraint)
        elif first_values.get("--editable"):
            if is_constraint:
                raise ValueError("a constraint cannot be an editable")
            self._add_editable(place, first_values["--editable"])
        elif "--requirement" in first_values:
            self._include(place, first_values["--requirement"], is_constraint=False)
        elif "--constraint" in first_values:
            self._include(place, first_values["--constraint"], is_constraint=True)
        else:
            self._apply_options(place, options)

    def _add_requirement(
        self, line: RequirementLine | UncheckedLine, hashes: frozenset[str], *, is_constraint: bool
    ) -> None:
        """Add a parsed line, with its --hash values, to the requirements, the constraints or the unchecked lines."""
        wanted = self._wanted
        if hashes:
            wanted.has_hashes = True
        if isinstance(line, UncheckedLine):
            if is_constraint:  # a constraint installs nothing, so it does not stand for its package
                line = line._replace(name=None, source=None, lacks_hash=False)
            if hashes:
                line = line._replace(lacks_hash=False, hashes=hashes)
            wanted.unchecked.append(line)
        elif not is_constraint:
            wanted.lines.append(line._replace(hashes=hashes))
        elif line.requirement.extras:
            raise ValueError("a constraint cannot have extras")
        else:
            wanted.constraints.append(line._replace(hashes=hashes))

    def _add_editable(self, place: str, location: str) -> None:
        """Add the directory or repository of `-e` to the unchecked lines."""
        is_path_or_url = re.search(r"^\.|[:/]", location)
        line = parse_line(place, location if is_path_or_url else f"./{location}")
        if isinstance(line, RequirementLine):
            raise ValueError("an editable must be a directory or a repository")
        self._wanted.unchecked.append(line._replace(reason=f"{location} is an editable", lacks_hash=True))

    def _add_invalid(self, place: str, text: str, why: str) -> None:
        """Record a line that pip would refuse. A non-ASCII character is pointed out, since it is often invisible."""
        text = urls.redacted(text)
        reason = f"pip refuses `{text[:100]}`: {why.strip().splitlines()[0]}"
        non_ascii = [character for character in text if not character.isascii()]
        if non_ascii:
            reason += f"; it has the character {non_ascii[0]!a}"
        self._wanted.unchecked.append(UncheckedLine(place, reason, is_invalid=True))

    def _skip(self, place: str, reason: str) -> None:
        """Record something that is not checked."""
        self._wanted.unchecked.append(UncheckedLine(place, reason))

    def _skip_remote_file(self, place: str, location: str) -> None:
        """Record an included file that is not read, because it is on a server."""
        reason = f"{location} is not on this disk: download it"
        self._wanted.unchecked.append(UncheckedLine(place, reason, hides_packages=True))

    def _include(self, place: str, location: str, *, is_constraint: bool) -> None:
        """Read the file that a `-r` or `-c` line names. A relative path counts from the file that has the line."""
        file = urls.local_path(location)
        if not file:
            if "://" in location:
                self._skip_remote_file(place, location)
                return
            file = Path(os.path.normpath(self._include_stack[-1].parent / location))
        if not file.exists():
            raise ValueError(f"there is no {file}")
        if any(map(file.samefile, self._include_stack)):
            raise ValueError(f"{file} includes itself")
        self.read_file(file, is_constraint=is_constraint)

    def _apply_per_package_option(self, name: str, value: str) -> None:
        """Apply --only-binary, --no-binary, --all-releases or --only-final."""
        pair = self._wanted.wheels if name.endswith("-binary") else self._wanted.prereleases
        pair.add(value, is_on=name in ("--only-binary", "--all-releases"))

    def _apply_switch(self, name: str) -> None:
        """Apply an option that takes no value."""
        wanted = self._wanted
        wanted.switches.add(name)
        if name == "--no-index":
            wanted.indexes.no_index = True
        elif name == "--pre":
            wanted.prereleases.on.add(EVERY_PROJECT)

    def _apply_options(self, place: str, options: _Options) -> None:
        """Apply a line that has only options. As in pip, its last --index-url and its first --find-links count."""
        indexes = self._wanted.indexes
        last_values = dict(options)
        first_values = dict(reversed(options))
        if last_values.get("--index-url"):
            indexes.main = [(last_values["--index-url"], place)]
            indexes.extra = []
        links = first_values.get("--find-links")
        if links:
            beside_file = self._include_stack[-1].parent / links
            if "://" not in links and os.path.exists(beside_file):  # noqa: PTH110 (it never raises)
                links = str(beside_file)
            indexes.find_links.append((links, place))
        for name, value in options:
            if name == "--extra-index-url":
                indexes.extra.append((value, place))
            elif name == "--trusted-host":
                indexes.trusted_hosts.append(value)
            elif name in _SWITCHES:
                self._apply_switch(name)
        opposites = {"--require-hashes", "--no-require-hashes"}
        if opposites <= self._wanted.switches and opposites & last_values.keys():
            raise ValueError("--require-hashes and --no-require-hashes exclude each other")


def parse_line(place: str, text: str) -> RequirementLine | UncheckedLine:
    """Parse a requirement, a path or a URL. Source that pip would build is an `UncheckedLine`. Raises ValueError."""
    parts = _LINE_PARTS.fullmatch(text)
    assert parts
    location, extras, marker = parts.groups("")
    looks_like_location = "/" in location or location.endswith((".", ".whl", *_ARCHIVE_SUFFIXES))
    is_nameless = looks_like_location and not _STARTS_WITH_NAME.match(text)
    if is_nameless:
        # pip takes a path or a URL alone. With a dummy name, the standard parser reads its extras and marker.
        has_scheme = ":" in location.partition("/")[0]
        address = location if has_scheme else Path(location).absolute().as_uri()
        text = f"nameless{extras} @ {address} {marker}"
    requirement = Requirement(text.strip())
    check_marker(requirement.marker)
    url = requirement.url
    if not url:
        return RequirementLine(place, requirement, requirement.marker)

    name = None if is_nameless else canonicalize_name(requirement.name)
    path = urls.local_path(url)
    is_wheel = (path or urls.is_http(url)) and urllib.parse.urlsplit(url).path.endswith(".whl")
    if not is_wheel:
        return UncheckedLine(
            place,
            reason=f"{location if is_nameless else url} is source, which pip would build",
            name=name or _egg_name(url),
            marker=requirement.marker,
            lacks_hash=not _hashes_in(url),
            hides_packages=True,
            source=url,
            extras=frozenset(requirement.extras),
            hashes=_hashes_in(url),
        )
    if path and not path.is_file():
        return UncheckedLine(place, f"pip cannot find {path}", marker=requirement.marker, is_invalid=True)
    line = wheel_line(place, url)
    if name and name != line.requirement.name:
        raise ValueError(f"that is a wheel of {line.requirement.name}")
    line.requirement.extras = requirement.extras
    return line._replace(marker=requirement.marker)


def wheel_line(place: str, url: str) -> RequirementLine:
    """Return the line that installs the wheel at a URL. Raises InvalidWheelFilename."""
    address = url.partition("#")[0]
    filename = _filename_in(address)
    label = variant_label(filename)
    if label:
        raise InvalidWheelFilename(f"`{label}` makes it a wheel variant, which follows a draft standard")
    name, version, _, _ = parse_wheel_filename(filename)
    row = (filename, address, None)
    return RequirementLine(place, Requirement(f"{name}=={version}"), files=(row,), url_hashes=_hashes_in(url))


def _filename_in(url: str) -> str:
    """Return the last part of a URL's path, decoded."""
    return urllib.parse.unquote(urllib.parse.urlsplit(url).path.rpartition("/")[2])


def _hashes_in(url: str) -> frozenset[str]:
    """Return the hash in a URL's fragment as "algorithm:digest", if it has one. As in pip, only the first counts."""
    match = _HASH_IN_URL.search(url)
    if not match:
        return frozenset()
    algorithm, digest = match.groups()
    return frozenset([f"{algorithm}:{digest.lower()}"])


def _egg_name(url: str) -> str | None:
    """Return the package name in a URL's #egg= fragment."""
    match = re.search(r"[#&]egg=([\w.-]+)", url)
    return canonicalize_name(match[1]) if match else None


def _read_lock(
    file: Path, document: dict[str, Any], extras: Sequence[str] = (), groups: Sequence[str] = ()
) -> PylockFile:
    """Validate a parsed pylock.toml, and check that it has the extras and groups that the user asked for."""
    try:
        lock = Pylock.from_dict(document)
        environments = tuple(lock.environments or ())
        for marker in environments:
            check_marker(marker)
    except (PylockValidationError, ValueError) as error:
        raise _unreadable_lock_error(file, error) from None
    known_groups = [*(lock.dependency_groups or ()), *(lock.default_groups or ())]
    _check_lock_has(file, "extra", extras, lock.extras or ())
    _check_lock_has(file, "group", groups, known_groups)
    return PylockFile(file, lock, environments, extras, groups)


def _check_lock_has(file: Path, kind: str, asked: Sequence[str], known: Sequence[str]) -> None:
    """Raise an error if a lock lacks an extra or a group that was asked for. `kind` is "extra" or "group"."""
    for name in asked:
        if canonicalize_name(name) not in map(canonicalize_name, known):
            fix = f"it has {join_names(known, 10)}" if known else f"export it again with --{kind} {name}"
            raise SettingsError(f"{file} has no {kind} {name}", fix=fix)


def _unreadable_lock_error(file: Path, error: Exception | str) -> InputError:
    return InputError(
        f"{file} is no pylock.toml that can be read: {error}",
        fix="make one with uv export --format pylock.toml, or pip lock",
    )


def _locked_line(lock: Path, package: Any) -> RequirementLine | UncheckedLine:
    """Return the line for a package of a pylock.toml. A repository, directory or source archive is unchecked."""
    place = f"{lock} ({package.name})"
    rows = tuple(_locked_files(lock, package))
    if not rows:
        digests = package.archive.hashes if package.archive else {}
        return UncheckedLine(
            place,
            reason="it is source, which pip would build",
            name=package.name,
            hides_packages=True,
            source=_locked_source_url(lock, package),
            hashes=frozenset(f"{name}:{digests[name]}" for name in _HASH_ALGORITHMS if name in digests),
        )
    if package.archive:
        _filename, url, *_ = rows[0]
        requirement = wheel_line(place, url).requirement
    elif package.version:
        requirement = Requirement(f"{package.name}=={package.version}")
    else:
        requirement = Requirement(package.name)
    return RequirementLine(place, requirement, files=rows)


def _locked_files(lock: Path, package: Any) -> Iterator[FileRow]:
    """Yield the wheels and the sdist of a locked package, in the form that an index lists them."""
    requires_python = str(package.requires_python) if package.requires_python else None
    for file in filter(None, (*(package.wheels or ()), package.sdist, package.archive)):
        url = _locked_url(lock, file)
        name_in_url = _filename_in(url)
        if file is package.archive and not name_in_url.endswith(".whl"):
            continue
        filename = getattr(file, "name", None) or name_in_url
        yield (filename, url, file.hashes.get("sha256"), file.size, requires_python)


def _locked_source_url(lock: Path, package: Any) -> str:
    """Return the URL that pip would take for a locked repository, directory or source archive."""
    source = package.vcs or package.directory or package.archive
    url = _locked_url(lock, source)
    if package.vcs:
        url = f"{source.type}+{url}@{source.commit_id}"
    if source.subdirectory:
        url += f"#subdirectory={source.subdirectory}"
    return url


def _locked_url(lock: Path, entry: Any) -> str:
    """Return the URL of a lock's file or source. Its path, which counts from the lock, wins over its URL."""
    url: str = (lock.parent / entry.path).absolute().as_uri() if entry.path else entry.url
    return url
