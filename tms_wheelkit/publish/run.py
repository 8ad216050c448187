"""The steps of `index`: find the wheels, read them all, and only then change the site."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from packaging.requirements import Requirement

from tms_wheelkit import progress, urls
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import check_output_folder
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.selection import is_pinned
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.publish.fit import fitting_systems
from tms_wheelkit.publish.incoming import read_incoming
from tms_wheelkit.publish.site import SiteChange, change_site, raise_if_any
from tms_wheelkit.repair.shrink import DEBUG_FOLDER
from tms_wheelkit.report.model import Change, Report, WheelSummary
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.inputs import REJECTED, wheels_in

_NAME_WHEELS = "name a wheel, or a directory of wheels"
# The directories that a build puts its wheels in, relative to its output directory.
_BUILT_FOLDER = re.compile(r"\.|cu\d{3,4}|(cu\d{3,4}/)?torch\d+(\.\d+){1,2}")


def index_wheels(
    paths: Iterable[Path], site: Path, base_url: str | None = None, yank: Iterable[str] = ()
) -> list[SiteChange]:
    """Add wheels, or directories of them, to a site, and yank the releases in `yank`. Return what was done.

    With `base_url`, the site links to the wheels there, and does not hold them itself.
    """
    yanks = [_parse_release(text) for text in yank]
    if base_url is not None:
        base_url = _normalize_base_url(base_url)
    check_output_folder(site)
    options = WheelOptions.of(Settings())
    wheels = {}  # by real place, so that a wheel which is named twice counts once
    for path in paths:
        for wheel in wheels_to_publish(path):
            wheels[wheel.parent.resolve() / wheel.name] = wheel
    incoming = []
    errors = []
    for wheel in sorted(wheels.values(), key=lambda wheel: (wheel.name, wheel)):
        try:
            incoming.append(read_incoming(wheel, base_url, options))
        except InputError as error:
            errors.append(error)
    raise_if_any(errors)
    return change_site(site, incoming, yanks)


def index_report(changes: Sequence[SiteChange]) -> Report:
    """Return the report of `index`, with a summary of each wheel that was added, skipped or yanked."""
    summaries = []
    for change in changes:
        wheel = change.wheel
        arches = [system.name for system in fitting_systems(wheel.tags) if system.name in ARCHES]
        summary = WheelSummary(
            path=wheel.url or f"{wheel.folder}/{wheel.file}",
            sha256=wheel.sha256,
            size=wheel.size,
            arch=arches[0] if arches else None,
            cuda=wheel.cuda,
            requires=wheel.requires,
            changes=(Change(action=change.action, message=str(change)),),
            gpus={f"sm_{sm}": support for sm, support in wheel.gpus.items()},
        )
        summaries.append(summary)
    return Report(command="index", wheels=tuple(summaries))


def _parse_release(text: str) -> Requirement:
    """Parse the NAME==VERSION of `--yank`."""
    release = parse_requirement(text)
    if not release or not is_pinned(release.specifier):
        raise SettingsError(f"--yank: {text!r} names no one release", fix="write it as NAME==VERSION")
    return release


def wheels_to_publish(path: Path) -> list[Path]:
    """Return the wheel at `path`, or the wheels of a directory and of the subdirectories that a build writes."""
    try:
        found = wheels_in(path)
    except InputError as error:
        raise InputError(error.message, fix=_NAME_WHEELS) from None
    wheels = []
    for wheel in found:
        if wheel == path or _BUILT_FOLDER.fullmatch(wheel.parent.relative_to(path).as_posix()):
            wheels.append(wheel)
        elif wheel.parent.name != DEBUG_FOLDER:
            progress.step(f"Leaving out {wheel}: no build writes that directory, so name it to publish it")
    if not wheels:
        raise InputError(f"there is no wheel in {path}", fix=_NAME_WHEELS)
    for wheel in wheels:
        if wheel.absolute().parent.name == REJECTED:
            raise InputError(
                f"{wheel} is in {REJECTED}/, so it failed its checks",
                fix="name the directory above, or move the wheel out to publish it anyway",
            )
    return wheels


def _normalize_base_url(text: str) -> str:
    """Return `--base-url` escaped and with a final slash. Refuse one that is not HTTP or may hold a secret."""
    text = text.strip()
    if not urls.is_http(text) or not text.isprintable():
        # The text is not shown, since a login in it can be hidden only if it follows a scheme.
        raise SettingsError("--base-url is not an HTTP URL", fix="start it with https://")
    parts = urlsplit(text)
    if "@" in parts.netloc or "?" in text or "#" in text:
        raise SettingsError(
            "--base-url has a login, a query or a fragment, and every page would show it",
            fix="give only the address of the wheels' directory",
        )
    # A + is escaped too, since some hosts read it as a space.
    return parts._replace(path=quote(parts.path.rstrip("/"), safe="/%:@") + "/").geturl()
