"""Reading requirements files and pylock.toml into one list of what is wanted."""

import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from packaging.markers import Marker
from packaging.pylock import Pylock, PylockSelectError, PylockValidationError
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from tms_wheelkit import urls
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.model import Platform, Row
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.settings.keys import Settings, changed, only_flags
from tms_wheelkit.settings.sources import read_toml
from tms_wheelkit.settings.text_files import read_text_file

MOST_LINES = 50_000
_ARCHIVES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_FOR_BUILDS = re.compile(
    r" (--config-settings|-C)[= ]*\S+"
)  # newer than the parser, and of no use to a wheel
_NOT_FOLLOWED = ("--no-binary", "--only-binary", "--prefer-binary")


class Condition(NamedTuple):
    """A marker that can be evaluated."""

    marker: Marker | None = None

    def holds(self, platform: Platform) -> bool:
        return not self.marker or self.marker.evaluate({**marker_environment(platform), "extra": ""})

    def checked(self) -> "Condition":
        """Raises ValueError. Every part of a marker is evaluated, so one platform shows it for all."""
        try:
            self.holds(Platform("aarch64", PythonVersion.running()))
        except (KeyError, ValueError) as error:
            raise ValueError(f"the marker `{self.marker}` cannot be evaluated: {error}") from None
        return self


class Line(NamedTuple):
    place: str  # file:line
    requirement: Requirement
    condition: Condition = Condition()
    hashes: frozenset[str] = frozenset()  # as --hash has them
    files: tuple[Row, ...] = ()  # where it names them itself, and no index counts


class Unchecked(NamedTuple):
    place: str
    reason: str
    name: str | None = None  # of the package that it gives
    condition: Condition = Condition()
    is_invalid: bool = False  # pip would refuse the file


class Lock(NamedTuple):
    file: Path
    content: Pylock
    environments: tuple[Condition, ...]

    def lines_for(self, platform: Platform) -> list[Line | Unchecked]:
        """Return the packages that an installer would select."""
        allowed = self.content.requires_python or SpecifierSet()
        if not any(f"{platform.python.release}.{patch}" in allowed for patch in range(100)):
            raise SettingsError(
                f"{self.file} is for Python {allowed}, not {platform.python}", fix="name one with --python"
            )
        # select() would stop at the first package with no wheel for the target. All are reported later.
        wheels = [wheel for each in self.content.packages for wheel in each.wheels or ()]
        tags = [tag for wheel in wheels for tag in parse_wheel_filename(wheel.filename)[3]]
        anywhere = replace(self.content, requires_python=None, environments=None)
        try:
            selected = anywhere.select(environment=cast(Any, marker_environment(platform)), tags=tags)
            return [_locked(self.file, package) for package, _ in selected]
        except (PylockSelectError, KeyError, ValueError) as error:
            raise _unreadable_lock(self.file, error) from None


@dataclass
class Wanted:
    lines: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    options: dict[str, list[str]] = field(default_factory=dict)  # pip's, by their names with underscores
    locks: list[Lock] = field(default_factory=list)
    is_hashed: bool = False  # pip then wants a pin and a hash of every package

    def for_platform(self, platform: Platform) -> "Wanted":
        """Without what its markers leave out."""
        locked = [line for lock in self.locks for line in lock.lines_for(platform)]
        lines = [*self.lines, *(line for line in locked if isinstance(line, Line))]
        unchecked = [*self.unchecked, *(line for line in locked if isinstance(line, Unchecked))]
        return replace(
            self,
            lines=[line for line in lines if line.condition.holds(platform)],
            constraints=[line for line in self.constraints if line.condition.holds(platform)],
            unchecked=[line for line in unchecked if line.condition.holds(platform)],
        )

    def with_indexes(self, settings: Settings) -> Settings:
        """An --index-url of this run beats the file's, so that a mirror can be named."""
        own = only_flags(settings).index_url
        return changed(
            settings,
            index_url=own or self.options.get("index_url", [settings.index_url])[-1],
            extra_index_url=(*settings.extra_index_url, *self.options.get("extra_index_urls", ())),
            find_links=(*settings.find_links, *self.options.get("find_links", ())),
            no_index=settings.no_index or "no_index" in self.options,
        )


def read_wanted(files: Sequence[Path]) -> Wanted:
    wanted = Wanted()
    for file in files:
        if file.suffix == ".toml":
            wanted.locks.append(_read_lock(file))
        else:
            _Reader(wanted).read(file, is_constraint=False)
    return wanted


def wheel_line(place: str, url: str) -> Line:
    """Raises InvalidWheelFilename."""
    address, _, fragment = url.partition("#")
    filename = urllib.parse.unquote(urllib.parse.urlsplit(address).path.rpartition("/")[2])
    name, version, _, _ = parse_wheel_filename(filename)
    pinned = Requirement(f"{name}=={version}")
    sha256 = urllib.parse.parse_qs(fragment).get("sha256", [None])[0]
    return Line(place, pinned, files=((filename, address, sha256),))


class _Reader:
    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._seen: set[tuple[str, bool]] = set()

    def read(self, file: Path, *, is_constraint: bool) -> None:
        import pip_requirements_parser as pip  # type: ignore[import-untyped]

        if (key := (os.path.realpath(file), is_constraint)) in self._seen:
            return
        self._seen.add(key)
        text = read_text_file(file, "the requirements file")
        if text.count("\n") > MOST_LINES:
            raise InputError(f"{file} has over {MOST_LINES:,} lines", fix="check that it is the right file")
        parse = pip.get_line_parser()
        for numbered in pip.preprocess(text):
            if not isinstance(numbered, pip.CommentLine):
                place = f"{file}:{numbered.line_number}"
                line = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda m: os.environ.get(m[1]) or m[0], numbered.line)
                try:
                    named, options, stray = parse(_FOR_BUILDS.sub("", line.replace("\t", " ")))
                except (pip.OptionParsingError, ValueError) as error:
                    self._invalid(place, line, str(error).rpartition("error: ")[2])
                    continue
                if stray:
                    self._invalid(place, line, f"{stray[0]} follows its options")
                elif named:
                    self._requirement(place, named, options.hashes or (), is_constraint)
                else:
                    self._options(
                        place, line, file, pip.handle_option_line(options) | {"e": options.editables}
                    )

    def _invalid(self, place: str, line: str, why: str) -> None:
        strange = next((f"; it has the character {c!a}" for c in line if not c.isascii()), "")
        reason = f"pip refuses `{line[:100]}`: {why.strip().splitlines()[0]}{strange}"
        self._wanted.unchecked.append(Unchecked(place, reason, is_invalid=True))

    def _options(self, place: str, line: str, file: Path, options: Mapping[str, Any]) -> None:
        wanted = self._wanted
        for location in options["e"]:
            wanted.unchecked.append(Unchecked(place, f"{location} is an editable", _egg_name(location)))
        for kind in ("requirements", "constraints"):
            for location in options.get(kind, ()):
                if "://" in location:
                    wanted.unchecked.append(Unchecked(place, f"{location} is not on this disk: download it"))
                elif not (file.parent / location).exists():
                    self._invalid(place, line, f"there is no {file.parent / location}")
                else:
                    self.read(file.parent / location, is_constraint=kind == "constraints")
        if line.startswith(_NOT_FOLLOWED):
            wanted.unchecked.append(Unchecked(place, f"`{line}` is not followed"))
        for name in ("index_url", "extra_index_urls", "find_links", "no_index", "trusted_hosts", "pre"):
            for value in filter(None, each if isinstance(each := options.get(name), list) else [each]):
                is_near = name == "find_links" and "://" not in value and (file.parent / value).exists()
                wanted.options.setdefault(name, []).append(str(file.parent / value if is_near else value))
        wanted.is_hashed |= "require_hashes" in options

    def _requirement(self, place: str, text: str, hashes: Sequence[str], is_constraint: bool) -> None:
        try:
            line = _line(place, text)
        except ValueError as error:
            self._invalid(place, text, str(error))
            return
        if isinstance(line, Unchecked):
            # A constraint installs nothing, so it does not stand for its package.
            self._wanted.unchecked.append(line._replace(name=None) if is_constraint else line)
        else:
            line = line._replace(hashes=frozenset(map(str.lower, hashes)))
            (self._wanted.constraints if is_constraint else self._wanted.lines).append(line)
            self._wanted.is_hashed |= bool(hashes)


def _line(place: str, text: str) -> Line | Unchecked:
    # As for pip, a path or a URL may stand alone. Giving it a name lets one parser read its extras and marker.
    location, extras, marker = re.fullmatch(r"(.*?)(\[[\w\s,.-]*\])?\s*(;\s.*)?", text, re.DOTALL).groups("")  # type: ignore[union-attr]
    has_name = re.match(r"[\w.-]+\s*(\[.*?\])?\s*(@|[<>=!~(;])", text)
    is_nameless = not has_name and ("/" in location or location.endswith((".", ".whl", *_ARCHIVES)))
    if is_nameless:
        url = location if ":" in location.partition("/")[0] else Path(location).absolute().as_uri()
        text = f"nameless{extras} @ {url} {marker}"
    requirement = Requirement(text.strip())
    condition = Condition(requirement.marker).checked()
    if not (url_named := requirement.url):
        return Line(place, requirement, condition)
    path, name = urls.local_path(url_named), None if is_nameless else canonicalize_name(requirement.name)
    if (path or urls.is_http(url_named)) and urllib.parse.urlsplit(url_named).path.endswith(".whl"):
        if path and not path.is_file():
            return Unchecked(place, f"pip cannot find {path}", condition=condition, is_invalid=True)
        line = wheel_line(place, url_named)
        if name not in (None, line.requirement.name):
            raise ValueError(f"that is a wheel of {line.requirement.name}")
        line.requirement.extras = requirement.extras
        return line._replace(condition=condition)
    reason = f"{location if is_nameless else url_named} is source, which pip would build"
    return Unchecked(place, reason, name or _egg_name(url_named), condition)


def _egg_name(location: str) -> str | None:
    match = re.search(r"[#&]egg=([\w.-]+)", location)
    return canonicalize_name(match[1]) if match else None


def _read_lock(file: Path) -> Lock:
    try:
        lock = Pylock.from_dict(read_toml(file))
        return Lock(file, lock, tuple(Condition(marker).checked() for marker in lock.environments or ()))
    except (PylockValidationError, ValueError) as error:
        raise _unreadable_lock(file, error) from None


def _unreadable_lock(file: Path, error: Exception) -> InputError:
    return InputError(
        f"{file} is no pylock.toml that can be read: {error}",
        fix="make one with uv export --format pylock.toml, or pip lock",
    )


def _locked(file: Path, package: Any) -> Line | Unchecked:
    place = f"{file} ({package.name})"
    if not (rows := tuple(_rows(file, package))):
        return Unchecked(place, "it is source, which pip would build", package.name)
    pin = f"=={package.version}" if package.version else ""
    requirement = (
        wheel_line(place, rows[0][1]).requirement if package.archive else Requirement(package.name + pin)
    )
    return Line(place, requirement, files=rows)


def _rows(lock: Path, package: Any) -> Iterator[Row]:
    for each in filter(None, (*(package.wheels or ()), package.sdist, package.archive)):
        url = (lock.parent / each.path).absolute().as_uri() if each.path else each.url
        last = urllib.parse.unquote(urllib.parse.urlsplit(url).path.rpartition("/")[2])
        if each is not package.archive or last.endswith(".whl"):
            yield (getattr(each, "name", None) or last, url, each.hashes.get("sha256"), each.size)
