"""Publishing on GitHub: the wheels as a release's assets, and their index on Pages.

Nothing links to a file before it is there, and no step is done twice, so a run that failed can be run again.
"""

from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename

from tms_wheelkit import cache, progress
from tms_wheelkit.ci import github
from tms_wheelkit.ci.release import check_fit_for_assets
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.publish.run import index_wheels, wheels_to_publish

# Below the top, which may have the project's manual.
_SITE_FOLDER = "whl"


def publish_on_github(named: Sequence[Path]) -> str:
    """For the tag that the job runs on. Return the address of the index."""
    if not (tag := github.pushed_tag()):
        raise SettingsError("publish needs a tag", fix="give its job the condition github.ref_type == 'tag'")
    if not (wheels := [wheel for path in named for wheel in wheels_to_publish(path)]):
        raise InputError("no wheel was named", fix="name their directory in wheels")
    check_fit_for_assets(wheels)
    release = github.release_of(tag)
    with cache.in_use(), cache.scratch("publish") as scratch:
        wheels = [_as_published(wheel, release, scratch / "published") for wheel in wheels]
        github.check_out_pages(pages := scratch / "pages")
        index_wheels(wheels, pages / _SITE_FOLDER, github.assets_url(tag))
        _release(tag, release, wheels)
        github.push_pages(pages, f"Add the wheels of {tag}")
    return f"{github.deploy_pages()}{_SITE_FOLDER}/"


def _as_published(wheel: Path, release: github.Release | None, downloads: Path) -> Path:
    """An asset is never replaced, so the index must describe it, and not a later build of the same name."""
    if not release or wheel.name not in release.assets:
        return wheel
    if release.assets[wheel.name] == sha256_of(wheel):
        progress.step(f"{wheel.name} is published already")
        return wheel
    github.download(release.tag, [wheel.name], downloads)
    same = sha256_of(downloads / wheel.name) == sha256_of(wheel)
    progress.step(f"{wheel.name} is published already" + ("" if same else ", with other bytes, which stay"))
    return downloads / wheel.name


def _release(tag: str, release: github.Release | None, wheels: Sequence[Path]) -> None:
    """As a draft until it is complete, since an immutable release takes no more files."""
    if not release:
        github.create_draft(tag, is_prerelease=parse_wheel_filename(wheels[0].name)[1].is_prerelease)
    for wheel in wheels:
        if not release or wheel.name not in release.assets:
            progress.step(f"Uploading {wheel.name}")
            github.upload(tag, wheel)
    now = github.release_of(tag)
    for wheel in wheels:
        if not now or wheel.name not in now.assets:
            raise InputError(
                f"after the upload, the release {tag} has no file named {wheel.name}",
                fix="GitHub renames a file with a special character, such as an epoch's; choose another version",
            )
    if not release or release.is_draft:
        github.publish_draft(tag)
