"""Read a pylock.toml, and select the packages that an installer would take from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from packaging.markers import Marker
from packaging.pylock import Pylock, PylockSelectError, PylockValidationError
from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_wheel_filename

from tms_wheelkit import urls
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.index.model import FileRow, Platform
from tms_wheelkit.index.selection import marker_environment
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.environment.requirement_lines import (
    HASH_ALGORITHMS,
    RequirementLine,
    UncheckedLine,
    check_marker,
    check_requires_python,
    wheel_line,
)


class PylockFile(NamedTuple):
    """A pylock.toml, with the extras and groups that the user asked of it."""

    file: Path
    content: Pylock
    environments: tuple[Marker, ...]  # the platforms that it is locked for; empty for all
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()  # in addition to its default groups

    def lines_for(self, platform: Platform) -> list[RequirementLine | UncheckedLine]:
        """Return a line for each package that an installer would select on a platform."""
        check_requires_python(self.file, self.content.requires_python, platform.python)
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


def read_lock(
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
    """Return a pylock.toml's package as a requirement line, or as an `UncheckedLine` if pip would build it.

    That is so for a repository, a directory or a source archive.
    """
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
            hashes=frozenset(f"{name}:{digests[name]}" for name in HASH_ALGORITHMS if name in digests),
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
        name_in_url = urls.filename(url)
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
