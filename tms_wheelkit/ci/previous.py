"""The release before this one, as arguments for --baseline. A first release has none."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from tms_wheelkit.ci import github
from tms_wheelkit.index.client import Index
from tms_wheelkit.platforms import ARCHES


def on_index(name: str, version: Version, index: Index) -> list[str]:
    files = [file.filename for file in index.files(name) if not file.yanked]
    before = _last_before(version, _linux_wheels(name, files))
    return [f"{name}=={before}"] if before else []


def on_github(name: str, version: Version, folder: Path) -> list[str]:
    """Its wheels are downloaded into `folder`."""
    tags = {asset: each.tag for each in github.releases() if not each.is_draft for asset in each.assets}
    versions = _linux_wheels(name, tags)
    before = _last_before(version, versions)
    wanted = [asset for asset in versions if versions[asset] == before]
    for tag in sorted({tags[asset] for asset in wanted}):
        github.download(tag, [asset for asset in wanted if tags[asset] == tag], folder)
    return [str(folder / asset) for asset in wanted]


def _linux_wheels(name: str, filenames: Iterable[str]) -> dict[str, Version]:
    """With their public versions. A pure wheel that only held the name is nothing to compare with."""
    found = {}
    for filename in filenames:
        with suppress(InvalidWheelFilename):
            project, version, _, tags = parse_wheel_filename(filename)
            systems = [tag.platform for tag in tags if tag.platform.endswith(ARCHES)]
            if project == name and any(system.startswith(("linux", "manylinux")) for system in systems):
                found[filename] = Version(version.public)
    return found


def _last_before(version: Version, published: Mapping[str, Version]) -> Version | None:
    """A pre-release only if there is nothing else, as for pip."""
    older = {each for each in published.values() if each < Version(version.public)}
    return max(SpecifierSet().filter(older), default=None)
