"""One line of a requirements file or a lock, and the parser for a requirement, a path or a URL."""

import re
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from tms_wheelkit import urls
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.model import FileRow, Platform
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.wheel.names import variant_label

HASH_ALGORITHMS = ("sha256", "sha384", "sha512")
_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_HASH_IN_URL = re.compile(r"[#&](sha512|sha384|sha256|sha224|sha1|md5)=([^&]*)")
# Splits a line into its name, path or URL; its [extras]; and its "; marker". It matches any text.
_LINE_PARTS = re.compile(r"(.*?)(\[[\w\s,.-]*\])?\s*(;\s.*)?", re.DOTALL)
_STARTS_WITH_NAME = re.compile(r"[\w.-]+\s*(\[.*?\])?\s*(@|[<>=!~(;])")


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


def check_requires_python(file: Path, allowed: SpecifierSet | None, python: PythonVersion) -> None:
    """Raise an error if a file's requires-python admits no patch release of this Python."""
    if allowed and not any(f"{python.release}.{patch}" in allowed for patch in range(100)):
        raise SettingsError(f"{file} is for Python {allowed}, not {python}", fix="name one with --python")


def without_bounds(requirement: Requirement) -> Requirement:
    """Return a requirement with only its name and extras."""
    return Requirement(f"{requirement.name}[{','.join(sorted(requirement.extras))}]")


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
    filename = urls.filename(address)
    label = variant_label(filename)
    if label:
        raise InvalidWheelFilename(f"`{label}` makes it a wheel variant, which follows a draft standard")
    name, version, _, _ = parse_wheel_filename(filename)
    row = (filename, address, None)
    return RequirementLine(place, Requirement(f"{name}=={version}"), files=(row,), url_hashes=_hashes_in(url))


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
