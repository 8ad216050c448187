"""Make one release from the wheels of many jobs, and fetch the published wheels that it is verified with."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from tms_wheelkit import progress
from tms_wheelkit.analysis.target import is_for_one_python, platform_of
from tms_wheelkit.ci import github
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import clone_tree, remove_tree
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.store import Memo
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.repair.draft import PlannedRequirements
from tms_wheelkit.repair.plan import plan_pure_wheel
from tms_wheelkit.repair.release_requirements import WheelRequirements, merge_requirements
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.inputs import wheels_in
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import rewrite_wheel

_DESTINATIONS = ("pypi", "github")
_ASSET_LIMIT = 2 << 30


def gather_release(parts: Sequence[Path], folder: Path) -> list[Inventory]:
    """Copy the jobs' output directories, `parts`, into a new `folder`. Return the wheels as the jobs made them.

    Wheels of one name and version in one directory get the same Requires-Dist. Each Python's job makes its own copy
    of an abi3 wheel, and the copy in the first of `parts` is kept, which is the oldest Python's.
    """
    if folder.exists():
        raise SettingsError(f"{folder} exists already", fix="name a new directory in output-dir")
    if not parts or not all(part.is_dir() for part in parts):
        raise InputError("wheels must name directories", fix="name the output directory of each build")
    for part in parts:
        if folder.resolve().is_relative_to(part.resolve()):
            raise SettingsError(
                f"{folder} is inside {part}, which would be copied into it",
                fix="name a directory elsewhere in output-dir",
            )
    try:
        for part in parts:
            clone_tree(part, folder, private=False, replace=False)
        wheels = [read_wheel(path, hash_file=False) for path in wheels_in(folder)]
        releases = defaultdict(list)
        for wheel in wheels:
            releases[wheel.name, wheel.version, wheel.path.parent].append(wheel)
        for release in releases.values():
            _share_requirements(release)
    except BaseException:
        remove_tree(folder)
        raise
    return wheels


def _share_requirements(wheels: Sequence[Inventory]) -> None:
    """Give one release's wheels the same Requires-Dist, as repairing them together would.

    Only METADATA changes, so the binaries stay as they were tested.
    """
    platform_wheels = []
    lists = []
    for wheel in wheels:
        if platform := platform_of(wheel):
            requires = PlannedRequirements(list(wheel.metadata.requires), list(wheel.metadata.extras))
            platform_wheels.append(wheel)
            lists.append(
                WheelRequirements(platform, is_for_one_python(wheel), frozenset(requires.lines), requires)
            )
    if len({wheel_list.original for wheel_list in lists}) < 2:
        return
    shared = merge_requirements(lists)
    for wheel in platform_wheels:
        progress.step(f"Giving {wheel.path.name} the release's Requires-Dist")
        rewritten = wheel.path.parent / ".rewritten" / wheel.path.name
        rewrite_wheel(wheel, plan_pure_wheel(wheel, shared).changes, rewritten)
        rewritten.replace(wheel.path)
        rewritten.parent.rmdir()


class EarlierWheels(NamedTuple):
    """The published wheels that a release is verified with."""

    baseline: list[Path]  # those of the version before
    same_version: list[Path]  # those of this version that were not built again


def download_earlier_wheels(
    wheels: Sequence[Inventory],
    destination: str,
    settings: Settings,
    downloads: Path,
    *,
    is_list: bool,
    skip_published: bool,
) -> EarlierWheels:
    """Check that the wheels could be published on `destination`, and download the earlier wheels from there.

    With `skip_published`, this version's published wheels are downloaded too. With `is_list`, the wheels come from
    a list of other people's packages, which has no tag to match and no baseline.
    """
    earlier = EarlierWheels(baseline=[], same_version=[])
    if not destination:
        return earlier
    check_destination(destination)
    tag = github.pushed_tag()
    if tag and not is_list:
        for wheel in wheels:
            check_tag_matches(tag, wheel.name, wheel.version)
    releases = []
    if destination == "github":
        check_can_be_assets([wheel.path for wheel in wheels])
        releases = github.releases()
    built = {wheel.path.name for wheel in wheels}
    with open_session(settings) as session:
        index = Index(replace(session.index.sources, revalidates=True), session.http, Memo())
        for name, version in dict.fromkeys((wheel.name, Version(wheel.version.public)) for wheel in wheels):
            published = (
                _ReleaseAssets(releases, downloads) if destination == "github" else _IndexFiles(index, name)
            )
            by_version = _linux_wheels_by_version(
                name, [file for file in published.names if file not in built]
            )
            if skip_published:
                earlier.same_version.extend(published.download(by_version.get(version, [])))
            if is_list:
                continue
            if previous := _previous_version(version, by_version):
                earlier.baseline.extend(published.download(by_version[previous]))
            else:
                progress.step(f"{name} has no release before {version} to compare with")
    return earlier


class _IndexFiles:
    """A project's files on an index, without the yanked ones."""

    def __init__(self, index: Index, project: str) -> None:
        self._index = index
        self._files = {file.filename: file for file in index.files(project) if not file.yanked}
        self.names = list(self._files)

    def download(self, names: Collection[str]) -> list[Path]:
        """Download these files, and return their paths."""
        return [self._index.download(self._files[name]) for name in names]


class _ReleaseAssets:
    """The files of a repository's releases on GitHub, without those of drafts."""

    def __init__(self, releases: Sequence[github.GitHubRelease], downloads: Path) -> None:
        self._releases = [release for release in releases if not release.is_draft]
        self._downloads = downloads
        self.names: list[str] = []
        for release in self._releases:
            self.names += release.assets

    def download(self, names: Collection[str]) -> list[Path]:
        """Download these files, and return their paths."""
        for release in self._releases:
            if wanted := release.assets.keys() & names:
                github.download(release, wanted, self._downloads)
        return [self._downloads / name for name in names]


def _linux_wheels_by_version(project: str, filenames: Iterable[str]) -> dict[Version, list[str]]:
    """Group a project's Linux wheels by public version. A pure wheel may only reserve the name, so it is left out."""
    by_version = defaultdict(list)
    for filename in dict.fromkeys(filenames):
        try:
            name, version, _, tags = parse_wheel_filename(filename)
        except InvalidWheelFilename:
            continue
        platforms = [tag.platform for tag in tags if tag.platform.endswith(ARCHES)]
        if name == project and any(platform.startswith(("linux", "manylinux")) for platform in platforms):
            by_version[Version(version.public)].append(filename)
    return by_version


def _previous_version(version: Version, published: Iterable[Version]) -> Version | None:
    """Return the last published version before this one. As for pip, a pre-release counts only if there is no other."""
    older = [candidate for candidate in published if candidate < version]
    return max(SpecifierSet().filter(older), default=None)


def check_destination(destination: str) -> None:
    """Check that the input `publishes-to` is "pypi" or "github"."""
    if destination not in _DESTINATIONS:
        raise SettingsError(
            f"publishes-to: unknown place {destination!r}", fix=f"use {' or '.join(_DESTINATIONS)}"
        )


def version_in_tag(tag: str) -> Version | None:
    """Return the version that a tag names, if any. What follows a + only tells tags of one version apart."""
    try:
        return Version(tag.partition("+")[0])
    except InvalidVersion:
        return None


def check_tag_matches(tag: str, name: str, version: Version) -> None:
    """Refuse a tag that names another version than the project's.

    If the project still had the last release's version, every wheel would be skipped and the run would pass.
    """
    tagged = version_in_tag(tag)
    if tagged and tagged != Version(version.public):
        raise InputError(
            f"the tag is {tag}, but {name} has version {version.public}",
            fix="correct the project's version, and tag that commit",
        )


def check_can_be_assets(wheels: Sequence[Path]) -> None:
    """Check that one GitHub release could hold these wheels: each is under 2 GiB, and no two have the same name."""
    by_name: dict[str, Path] = {}
    for wheel in wheels:
        if wheel.stat().st_size >= _ASSET_LIMIT:
            raise InputError(
                f"{wheel} is too large for a GitHub release, whose files must be under 2 GiB",
                fix="build it for fewer GPUs, or with strip = true",
            )
        first = by_name.setdefault(wheel.name, wheel)
        if first != wheel:
            raise SettingsError(
                f"{first} and {wheel} have one name, and a GitHub release holds one file of each",
                fix="set local-version = true, which puts the CUDA and torch versions in the name",
            )
