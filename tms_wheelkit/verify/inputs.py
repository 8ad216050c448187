"""From what the user named (wheels, folders, published releases) to wheel files."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.analysis.target import host_elves, platform_of
from tms_wheelkit.analysis.wheel import cuda_majors
from tms_wheelkit.cuda.torch import admits_named
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, CudaVersion
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.words import some
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.placeholders import target_values
from tms_wheelkit.wheel.inventory import Inventory

REJECTED = "rejected"
_RELEASE = re.compile(r"([A-Za-z0-9][\w.-]*)\s*==\s*([\w.!+-]+)")


@dataclass
class Published:
    """A release on the index: the wheels that we can judge, and those for other systems."""

    ours: list[IndexFile] = field(default_factory=list)
    others: list[IndexFile] = field(default_factory=list)


def is_release(argument: str | Path) -> bool:
    return isinstance(argument, str) and bool(_RELEASE.fullmatch(argument)) and not Path(argument).exists()


def published(argument: str, index: Index) -> Published:
    name, version = (part.strip() for part in argument.split("=="))
    try:
        wanted = SpecifierSet(f"=={version}", prereleases=True)
    except InvalidSpecifier:
        raise InputError(f"{version!r} is not a version", fix=f"write one such as {name}==1.0") from None
    files = index.files(name)
    release = Published()
    for file in files:
        if file.is_wheel and file.version in wanted:
            systems = [tag.platform for tag in file.tags]
            is_ours = any(
                s == "any" or (s.startswith(("manylinux", "linux")) and s.endswith((*ARCHES, "sbsa")))
                for s in systems
            )
            (release.ours if is_ours else release.others).append(file)
    if not release.ours and not release.others:
        versions = [
            str(each) for each in sorted({file.version for file in files if file.is_wheel}, reverse=True)
        ]
        fix = f"it has wheels of {some(versions, 5)}" if versions else "check the name and --index-url"
        raise InputError(f"the index has no wheel of {name} {version}", fix=fix)
    return release


def wheels_in(path: Path) -> list[Path]:
    """A folder stands for its wheels and those below it, where `build` puts each CUDA and torch version's."""
    if not path.exists() and len(path.parts) == 1 and path.suffix != ".whl":
        raise InputError(f"{path} does not exist", fix="name a wheel, a folder of wheels, or name==version")
    if not path.is_dir():
        return [path]
    deeper = (*path.glob("*/*.whl"), *path.glob("cu*/torch*/*.whl"))
    below = (w for w in deeper if w.parent.name != REJECTED and not w.parent.name.startswith("."))
    if found := sorted(path.glob("*.whl")) + sorted(below):
        return found
    raise InputError(f"there is no wheel in {path}", fix="name a wheel, a folder of wheels, or name==version")


def session_for(inventory: Inventory, settings: Settings, session: Session) -> Session:
    """With the indexes of the wheel's own target. Where several that the settings name fit it, the first counts."""
    if not session.depends_on_target or not (platform := platform_of(inventory, settings.python)):
        return session
    place = f"{inventory.version.local} {inventory.path.parent.as_posix()}"
    majors = cuda_majors(name for _, elf in host_elves(inventory) for name in elf.needed)
    fitting = (cuda for cuda in settings.cuda if cuda.major in majors or not majors)
    cudas = (
        *sorted(fitting, key=lambda cuda: cuda.tag not in place),
        *(CudaVersion.parse(str(major)) for major in sorted(majors)),
        DEFAULT_CUDA,
    )
    torches = (each for each in settings.torch if admits_named(inventory.metadata.requires, each))
    return session.for_target(target_values(platform.arch, cudas[0], platform.python, next(torches, None)))


def sibling_folders(inventory: Inventory, wheels: Sequence[Path]) -> list[Path]:
    """Where others of the same call lie that the wheel requires, and that may not be published yet."""
    required = set(map(name_of, inventory.metadata.requires))
    return [wheel.parent for name, wheel in _named(wheels) if name in required - {inventory.name}]


def _named(wheels: Sequence[Path]) -> Iterable[tuple[str, Path]]:
    for wheel in wheels:
        with suppress(InvalidWheelFilename):
            yield parse_wheel_filename(wheel.name)[0], wheel
