"""From the wheels of many jobs to one release."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import InvalidVersion, Version

from tms_wheelkit import progress
from tms_wheelkit.analysis.target import is_for_one_python, platform_of
from tms_wheelkit.ci import github, previous
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import clone_tree, remove_tree
from tms_wheelkit.repair.draft import Requires
from tms_wheelkit.repair.plan import plan_without_code
from tms_wheelkit.repair.release_requirements import WheelList, one_list
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.inputs import wheels_in
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import rewrite_wheel

PLACES = ("pypi", "github")
_ASSET_LIMIT = 2 << 30


def gather(parts: Sequence[Path], folder: Path) -> list[Inventory]:
    """Make `folder` from the jobs' output directories, and return its wheels as the jobs made them.

    Each Python's job makes its own copy of an abi3 wheel. The first part's stays, which is the oldest Python's.
    """
    if folder.exists():
        raise SettingsError(f"{folder} exists already", fix="name a new directory in output-dir")
    if not parts or not all(map(Path.is_dir, parts)):
        raise InputError("wheels must name directories", fix="name the output directory of each build")
    if around := next((part for part in parts if folder.resolve().is_relative_to(part.resolve())), None):
        raise SettingsError(
            f"{folder} is inside {around}, which would be copied into it",
            fix="name a directory elsewhere in output-dir",
        )
    try:
        for part in parts:
            clone_tree(part, folder, private=False, replace=False)
        wheels = [read_wheel(path, hash_file=False) for path in wheels_in(folder)]
        releases: dict[object, list[Inventory]] = {}
        for wheel in wheels:
            releases.setdefault((wheel.name, wheel.version, wheel.path.parent), []).append(wheel)
        for release in releases.values():
            _share_requirements(release)
    except BaseException:
        remove_tree(folder)
        raise
    return wheels


def _share_requirements(wheels: Sequence[Inventory]) -> None:
    """As one repair call on all of them would. But only METADATA changes, so the binaries stay as tested."""
    lists = [(wheel, own) for wheel in wheels if (own := _list_of(wheel))]
    if len({own.authors for _, own in lists}) < 2:
        return
    shared = one_list([own for _, own in lists])
    for wheel, _ in lists:
        progress.step(f"Giving {wheel.path.name} the release's Requires-Dist")
        beside = wheel.path.parent / ".rewritten" / wheel.path.name
        rewrite_wheel(wheel, plan_without_code(wheel, shared).changes, beside)
        beside.replace(wheel.path)
        beside.parent.rmdir()


def _list_of(wheel: Inventory) -> WheelList | None:
    if not (platform := platform_of(wheel)):
        return None
    requires = Requires(list(wheel.metadata.requires), list(wheel.metadata.extras))
    return WheelList(platform, is_for_one_python(wheel), frozenset(requires.lines), requires)


def baseline_for(wheels: Sequence[Inventory], place: str, settings: Settings, downloads: Path) -> list[str]:
    """The release before, in the place where this one is to go. What could not go there is refused."""
    if not place:
        return []
    if place not in PLACES:
        raise SettingsError(f"publishes-to: unknown place {place!r}", fix=f"use {' or '.join(PLACES)}")
    if tag := github.pushed_tag():
        _check_tag(tag, wheels)
    if place == "github":
        check_fit_for_assets([wheel.path for wheel in wheels])
    baseline = []
    with open_session(settings) as session:
        for name, version in {wheel.name: wheel.version for wheel in wheels}.items():
            if place == "github":
                before = previous.on_github(name, version, downloads)
            else:
                before = previous.on_index(name, version, session.index)
            if not before:
                progress.step(f"{name} has no release before {version.public} to compare with")
            baseline += before
    return baseline


def _check_tag(tag: str, wheels: Sequence[Inventory]) -> None:
    """With the last release's version, every file would be skipped as published, and the run would pass."""
    try:
        named = Version(Version(tag).public)
    except InvalidVersion:
        return
    for wheel in wheels:
        if Version(wheel.version.public) != named:
            raise InputError(
                f"the tag is {tag}, but {wheel.name} has version {wheel.version.public}",
                fix="correct the project's version, and tag that commit",
            )


def check_fit_for_assets(wheels: Sequence[Path]) -> None:
    first: dict[str, Path] = {}
    for wheel in wheels:
        if wheel.stat().st_size >= _ASSET_LIMIT:
            raise InputError(
                f"{wheel} is too large for a GitHub release, whose files must be under 2 GiB",
                fix="build it for fewer GPUs, or with strip = true",
            )
        if (other := first.setdefault(wheel.name, wheel)) != wheel:
            raise SettingsError(
                f"{other} and {wheel} have one name, and a GitHub release holds one file of each",
                fix="set local-version = true, which puts the CUDA and torch versions in the name",
            )
