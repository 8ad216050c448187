"""Publish on GitHub: upload the wheels as a release's assets, and put their index on Pages.

Nothing links to a file before it is there, and no step is done twice, so a run that failed can be run again.
"""

from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename

from tms_wheelkit import cache, progress
from tms_wheelkit.ci import github
from tms_wheelkit.ci.github import GitHubRelease
from tms_wheelkit.ci.release import check_can_be_assets
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.publish.incoming import METADATA_SUFFIX
from tms_wheelkit.publish.run import index_wheels, wheels_to_publish
from tms_wheelkit.publish.site import read_site
from tms_wheelkit.wheel.read import read_wheel


def publish_on_github(paths: Sequence[Path]) -> str:
    """Publish wheels, or directories of them, under the tag that the job runs on. Return the index's address."""
    tag = github.pushed_tag()
    if not tag:
        raise SettingsError("publish needs a tag", fix="give its job the condition github.ref_type == 'tag'")
    wheels = []
    for path in paths:
        wheels += wheels_to_publish(path)
    if not wheels:
        raise InputError("no wheel was named", fix="name their directory in wheels")
    check_can_be_assets(wheels)
    url = github.assets_url(tag)
    release = github.published_release(tag) or github.draft_release(tag)
    with cache.in_use(), cache.scratch("pages") as pages, cache.scratch("assets") as assets:
        site = github.check_out_site(pages)
        wheels = _not_in_other_releases(wheels, site, url)
        if release:
            new = [wheel for wheel in wheels if wheel.name not in release.assets]
            github.check_has_room(release, len(new))
        if wheels:
            index_wheels([_stage_asset(wheel, release, assets) for wheel in wheels], site, url)
            _upload_assets(tag, release, assets)
            github.push_pages(pages, f"Add the wheels of {tag}")
    return github.deploy_pages()


def _not_in_other_releases(wheels: Sequence[Path], site: Path, release_url: str) -> list[Path]:
    """Return the wheels, without those that the index in `site` already links to in another GitHub release."""
    elsewhere = {entry.identity for entry in read_site(site) if not entry.link.startswith(release_url)}
    new = []
    for wheel in wheels:
        if parse_wheel_filename(wheel.name) in elsewhere:
            progress.step(f"{wheel.name} is published already, with another release, and stays as it is")
        else:
            new.append(wheel)
    return new


def _stage_asset(wheel: Path, release: GitHubRelease | None, folder: Path) -> Path:
    """Put a wheel and its metadata file in `folder` as the release will have them, and return the wheel's path there.

    An uploaded wheel is never replaced. So if the release has other bytes under this name, those are staged, and
    the index describes them.
    """
    asset = folder / wheel.name
    if release and wheel.name in release.assets:
        sha256 = sha256_of(wheel)
        if release.assets[wheel.name] == sha256:
            asset.symlink_to(wheel.absolute())
        else:
            github.download(release, [wheel.name], folder)
        remark = "" if sha256_of(asset) == sha256 else ", with other bytes, which stay"
        progress.step(f"{wheel.name} is published already{remark}")
    else:
        asset.symlink_to(wheel.absolute())
    metadata = folder / (wheel.name + METADATA_SUFFIX)
    if not release or not release.is_immutable or metadata.name in release.assets:
        metadata.write_bytes(read_wheel(asset, hash_file=False).metadata.raw)
    return asset


def _upload_assets(tag: str, release: GitHubRelease | None, folder: Path) -> None:
    """Upload the files in `folder` that the release lacks, and publish it.

    A new release is a draft until it has all its files, since publishing may make it immutable.
    """
    if not release:
        versions = [parse_wheel_filename(wheel.name)[1] for wheel in folder.glob("*.whl")]
        release = github.create_draft(tag, is_prerelease=all(version.is_prerelease for version in versions))
    for file in sorted(folder.iterdir()):
        sha256 = release.assets.get(file.name)
        # A metadata file may be left from a wheel that was deleted by hand.
        is_stale = sha256 and file.suffix == METADATA_SUFFIX and sha256 != sha256_of(file)
        if file.name not in release.assets or is_stale:
            progress.step(f"Uploading {file.name}")
            github.upload(release, file)
    if release.is_draft:
        github.publish_draft(release)
