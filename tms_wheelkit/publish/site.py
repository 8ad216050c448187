"""Add wheels to a site, or yank some. This is the only module that writes to a site.

Each file appears whole, and before any file that names it: first the wheels, then the list, the projects' pages,
the channels' pages and the front page. So the site works at every moment. Each run makes all the pages from the
list, which also completes a run that was killed.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from tms_wheelkit import cache
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.errors import InputError
from tms_wheelkit.files import remove_tree, sha256_of
from tms_wheelkit.index.pages import parse_page
from tms_wheelkit.publish.front_page import render_front_page
from tms_wheelkit.publish.incoming import METADATA_SUFFIX, IncomingWheel
from tms_wheelkit.publish.pages import GENERATOR, JSON_GENERATOR, JSON_PAGE, PAGE, render_installer_pages
from tms_wheelkit.publish.state import (
    STATE_FILE,
    PublishedWheel,
    encode_state,
    lost_state_error,
    read_state,
    sorted_wheels,
)
from tms_wheelkit.report.text import join_names

_STAGING_FOLDER = ".tms-wheelkit-staging"
_MOST_ERRORS_SHOWN = 20


class SiteChange(NamedTuple):
    """What `index` did with one wheel."""

    wheel: PublishedWheel  # as the site has it
    action: Literal["add", "skip", "yank"]

    def __str__(self) -> str:
        """Return a line that says that the wheel was added, skipped or yanked, and where."""
        wheel = self.wheel
        if self.action == "yank":
            return f"Yanked {wheel.file} in {wheel.folder}/"
        where = f"{wheel.folder}/, at {wheel.url}" if wheel.url else f"{wheel.folder}/"
        if self.action == "skip":
            return f"Skipped {wheel.file}: already in {where}"
        if wheel.metadata_at_url:
            return f"Added {wheel.file} to {where}, with its .metadata file"
        return f"Added {wheel.file} to {where}"


def raise_if_any(errors: Sequence[InputError]) -> None:
    """Raise one error that lists all of these, so that the user can fix them all before running again."""
    if not errors:
        return
    if len(errors) == 1:
        raise errors[0]
    lines = [f"nothing was added, for {len(errors):,} reasons:"]
    lines += [str(error) for error in errors[:_MOST_ERRORS_SHOWN]]
    if len(errors) > _MOST_ERRORS_SHOWN:
        lines.append("...")
    raise InputError("\n".join(lines))


def read_site(site: Path) -> list[PublishedWheel]:
    """Return the wheels of the static index in the directory `site`. One that is not an index yet has none."""
    _check_replaceable(site / PAGE)
    if (site / PAGE).exists() and not (site / STATE_FILE).exists():
        raise lost_state_error(str(site))
    return read_state(site)


def change_site(
    site: Path, incoming: Sequence[IncomingWheel], yanks: Sequence[Requirement]
) -> list[SiteChange]:
    """Add the incoming wheels and yank these releases. If any change is refused, none is made."""
    _check_replaceable(site / PAGE)  # before locking, which would leave a file in someone else's directory
    if yanks and not (site / STATE_FILE).exists():
        raise InputError(f"{site} has no {STATE_FILE}, so nothing to yank", fix="name the site with -o")
    site.mkdir(parents=True, exist_ok=True)
    with cache.locked(site / STATE_FILE):
        published = read_site(site)
        changes = _plan_additions(published, incoming)
        wheels = sorted_wheels(published + [change.wheel for change in changes if change.action == "add"])
        # Skipped wheels are copied too, which puts back a file that was lost.
        copies = {
            site / change.wheel.folder / change.wheel.file: wheel
            for wheel, change in zip(incoming, changes, strict=True)
            if not change.wheel.url
        }
        for release in yanks:
            changes += _yank(release, published)
        # Entries of format 1 get this time too. A time that is too late never gets a wheel past a cooldown.
        now = datetime.fromtimestamp(int(time.time()), UTC)
        for entry in wheels:
            entry.uploaded = entry.uploaded or now

        _check_no_wheel_is_dropped(site, wheels)
        pages = render_installer_pages(wheels) | {PAGE: render_front_page(wheels)}
        for name in pages:
            _check_page_can_be_written(site, name)
        _check_copies_replace_nothing(copies)

        with _staging_file(site) as staged:
            for path, wheel in copies.items():
                _copy_wheel(wheel, path, staged)
                _write_if_changed(path.with_name(path.name + METADATA_SUFFIX), wheel.metadata, staged)
            _write_if_changed(site / STATE_FILE, encode_state(wheels), staged)
            for name, text in pages.items():
                _write_if_changed(site / name, text.encode(), staged)
    return changes


def _yank(release: Requirement, published: Sequence[PublishedWheel]) -> list[SiteChange]:
    """Mark a release's wheels as yanked. As in pip, ==1.0 also means each 1.0 that has a local version."""
    of_project = [wheel for wheel in published if wheel.name == requirement_name(release)]
    wheels = [wheel for wheel in of_project if release.specifier.contains(wheel.version, prereleases=True)]
    if not wheels:
        others = dict.fromkeys(
            f"{wheel.name}=={wheel.version}" for wheel in reversed(of_project or published)
        )
        raise InputError(
            f"--yank: the site has no {release}", fix=f"it has {join_names(others, 5) or 'nothing'}"
        )
    for wheel in wheels:
        wheel.yanked = True
    return [SiteChange(wheel, "yank") for wheel in wheels]


def _plan_additions(
    published: Iterable[PublishedWheel], incoming: Iterable[IncomingWheel]
) -> list[SiteChange]:
    """Return an "add" or a "skip" for each incoming wheel. Refuse any that has a known name but other bytes."""
    known = {wheel.identity: wheel for wheel in published}
    added_from = {}  # the paths of the wheels that this run adds
    changes = []
    errors = []
    for path, entry, _ in incoming:
        earlier = known.get(entry.identity)
        if earlier is None:
            known[entry.identity] = entry
            added_from[entry.identity] = path
            changes.append(SiteChange(entry, "add"))
        elif earlier.sha256 == entry.sha256:
            changes.append(SiteChange(earlier, "skip"))
        elif other := added_from.get(entry.identity):
            message = f"{other} and {path} are one wheel to an installer, but have different bytes"
            errors.append(InputError(message, fix="build with --local-version, or name only one"))
        else:
            message = f"{path} has other bytes than the published {earlier.file}, which is never replaced"
            errors.append(InputError(message, fix="give the new wheel another version, or leave it out"))
    raise_if_any(errors)
    return changes


def _check_no_wheel_is_dropped(site: Path, wheels: Iterable[PublishedWheel]) -> None:
    """Raise an error if an index page links to a wheel that `wheels` lacks, as after a merge or an old restore."""
    hashes = {wheel.file: wheel.sha256 for wheel in wheels}
    errors = []
    for page in sorted(site.glob(f"*/*/{PAGE}")):
        text = page.read_bytes() if page.is_file() else b""
        if GENERATOR.encode() not in text:
            continue
        for file, _, sha256, *_ in parse_page(text, page.absolute().as_uri(), "text/html"):
            if file.endswith(".whl") and hashes.get(file) != sha256:
                message = f"{page} has {file}, which {STATE_FILE} lacks or lists with other bytes"
                fix = "name the published wheel too, or restore the newest list"
                errors.append(InputError(message, fix=fix))
    raise_if_any(errors)


def _check_replaceable(page: Path) -> None:
    """Refuse to replace a page that this tool did not write."""
    mark = JSON_GENERATOR if page.name == JSON_PAGE else GENERATOR
    if os.path.lexists(page) and not (page.is_file() and mark.encode() in page.read_bytes()):
        raise InputError(
            f"{page} was not written by tms-wheelkit, and would be replaced",
            fix="move it away, or name a new subdirectory with -o",
        )


def _check_page_can_be_written(site: Path, name: str) -> None:
    """Check that no file is in the way of a page or of the directories above it."""
    for parent in Path(name).parents:
        folder = site / parent
        if folder == site / PAGE or (os.path.lexists(folder) and not folder.is_dir()):
            raise InputError(
                f"{folder} would have to be both a file and a directory of wheels",
                fix="move the file away, or give the wheel another local version",
            )
    _check_replaceable(site / name)


def _check_copies_replace_nothing(copies: Mapping[Path, IncomingWheel]) -> None:
    """Check that each wheel's place in the site is free, or holds the same bytes already."""
    errors = []
    for path, wheel in copies.items():
        if os.path.lexists(path) and not (path.is_file() and sha256_of(path) == wheel.entry.sha256):
            errors.append(
                InputError(f"{path} exists, with other bytes than {wheel.path}", fix="move it away")
            )
    raise_if_any(errors)


@contextmanager
def _staging_file(site: Path) -> Iterator[Path]:
    """Provide the path where each file is written first. It is fixed, so a run can remove what a killed one left."""
    folder = site / _STAGING_FOLDER
    remove_tree(folder)
    folder.mkdir()
    try:
        yield folder / "next"
    finally:
        remove_tree(folder)


def _copy_wheel(wheel: IncomingWheel, path: Path, staged: Path) -> None:
    """Copy a wheel into the site, unless it is there. A hard link would let a later build change it."""
    if not path.exists():
        shutil.copyfile(wheel.path, staged)
        if sha256_of(staged) != wheel.entry.sha256:
            raise InputError(f"{wheel.path} changed while it was read", fix="try again when it is complete")
        _move_into_place(staged, path)


def _write_if_changed(path: Path, data: bytes, staged: Path) -> None:
    """Write a file unless it has these bytes already. Keeping its date stops a sync from uploading it again."""
    if not path.exists() or path.read_bytes() != data:
        staged.write_bytes(data)
        _move_into_place(staged, path)


def _move_into_place(staged: Path, path: Path) -> None:
    """Rename the staged file to `path`, making its directory if needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged.replace(path)
