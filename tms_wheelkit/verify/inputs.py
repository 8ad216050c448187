"""Turn what the user named (wheels, directories, published releases) into wheel files."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.target import platform_of
from tms_wheelkit.analysis.wheel_files import linked_cuda_majors
from tms_wheelkit.cuda.torch import allows_torch_version
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, CudaVersion
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.selection import is_installable
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.report.model import Skipped
from tms_wheelkit.report.text import counted
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.placeholders import placeholder_values
from tms_wheelkit.verify.published import announce_download, describe_filter, find_release, passes_filter
from tms_wheelkit.wheel.inventory import Inventory

REJECTED = "rejected"
NAME_A_WHEEL = "name a wheel, a directory of wheels, or a requirement such as name==version"
# These always mean directories. If one is missing, an unrelated package of that name must not be checked instead.
_USUAL_FOLDERS = ("artifacts", "build", "dist", "out", "output", REJECTED, "wheelhouse", "wheels")


def parse_as_requirement(argument: str | Path, settings: Settings) -> Requirement | None:
    """Parse an argument as a requirement. Return None if it names an existing file, or looks like a path."""
    if argument == "":  # as a path, it would mean the working directory
        raise InputError("an argument is empty", fix=NAME_A_WHEEL)
    if not isinstance(argument, str) or os.path.lexists(argument):
        return None
    is_path = "/" in argument or argument.endswith((".whl", ".txt", ".toml", ".gz", ".zip"))
    if is_path or argument in _USUAL_FOLDERS or argument == settings.output_dir.name:
        return None
    try:
        requirement = Requirement(argument)
    except InvalidRequirement:
        if re.search("[<=>]", argument):
            raise InputError(
                f"{argument!r} is not a requirement", fix="write one such as torch==2.11.0"
            ) from None
        return None
    return None if requirement.url else requirement


def local_wheels(path: Path, settings: Settings) -> tuple[list[Path], tuple[Skipped, ...]]:
    """Return the wheels at a path that match --arch and --python, and a notice if others were left out."""
    found = wheels_in(path)
    chosen = [wheel for wheel in found if passes_filter(wheel.name, settings)]
    wanted = describe_filter(settings)
    if not chosen:
        raise InputError(f"{path} has no wheel for {wanted}", fix="check --arch and --python")
    if chosen == found:
        return chosen, ()
    reason = f"{counted(len(found) - len(chosen), 'wheel')} in {path} not for {wanted}"
    return chosen, (Skipped(check="archive-format", reason=reason),)


def _published_wheels(requirement: Requirement, settings: Settings, index: Index) -> list[IndexFile]:
    """Return the glibc Linux wheels of the release that a requirement names. Raise InputError if it has none."""
    files = find_release(requirement, settings, index).glibc_wheels
    if not files:
        raise InputError(f"{requirement} has no wheel for Linux with glibc", fix="name another release")
    return files


def wheels_for_argument(
    argument: str | Path, settings: Settings, index: Index
) -> tuple[list[Path], tuple[Skipped, ...]]:
    """Return the wheel files that an argument names, downloading them if needed, and a notice of any left out."""
    requirement = parse_as_requirement(argument, settings)
    if not requirement:
        return local_wheels(Path(argument), settings)
    files = _published_wheels(requirement, settings, index)
    announce_download(files, index)
    return [index.download(file) for file in files], ()


def one_wheel(argument: str, settings: Settings, index: Index) -> tuple[str, Path]:
    """Return the label and the file of the one wheel that an argument names.

    For a requirement, that is the wheel that pip would take on this machine, or for --arch and --python.
    """
    requirement = parse_as_requirement(argument, settings)
    if not requirement:
        return str(Path(argument)), Path(argument)
    files = _published_wheels(requirement, settings, index)
    arch = settings.arch[0] if settings.arch else host_arch()
    python = settings.python[0] if settings.python else PythonVersion.running()
    platform = Platform(arch, python)
    best = max(files, key=lambda file: (arch in file.filename, is_installable(file, platform), file.version))
    announce_download([best], index)
    return best.filename, index.download(best)


def wheels_in(path: Path) -> list[Path]:
    """Return the wheels in a directory, or the path itself if it is not a directory.

    The subdirectories in which `build` puts each CUDA and torch version count too.
    """
    if not path.exists() and len(path.parts) == 1 and path.suffix != ".whl":
        raise InputError(f"{path} does not exist", fix=NAME_A_WHEEL)
    if not path.is_dir():
        return [path]
    found = sorted(path.glob("*.whl"))
    for wheel in sorted([*path.glob("*/*.whl"), *path.glob("cu*/torch*/*.whl")]):
        if wheel.parent.name != REJECTED and not wheel.parent.name.startswith("."):
            found.append(wheel)
    if not found:
        raise InputError(f"there is no wheel in {path}", fix=NAME_A_WHEEL)
    return found


def session_for(inventory: Inventory, settings: Settings, session: Session) -> Session:
    """Return a session whose index URLs are filled in with the wheel's architecture, CUDA, Python and torch."""
    if not session.depends_on_target:
        return session
    platform = platform_of(inventory, settings.python)
    if not platform:
        return session
    torch = next(
        (each for each in settings.torch if allows_torch_version(inventory.metadata.requires, each)), None
    )
    return session.for_target(
        placeholder_values(platform.arch, _cuda_of(inventory, settings), platform.python, torch)
    )


def _cuda_of(inventory: Inventory, settings: Settings) -> CudaVersion:
    """Return a wheel's CUDA version: one of --cuda whose major it links, or else the major it links, or the default."""
    majors = linked_cuda_majors(inventory)
    fitting = [cuda for cuda in settings.cuda if cuda.major in majors or not majors]
    label_and_folder = f"{inventory.version.local} {inventory.path.parent.as_posix()}"
    for cuda in fitting:
        if cuda.tag in label_and_folder:
            return cuda
    if fitting:
        return fitting[0]
    return CudaVersion.parse(str(min(majors))) if majors else DEFAULT_CUDA


def folders_of_required_wheels(inventory: Inventory, wheels: Sequence[Path]) -> list[Path]:
    """Return the folders of those `wheels` that this wheel requires, since they may not be published yet."""
    required = {requirement_name(requirement) for requirement in inventory.metadata.requires} - {
        inventory.name
    }
    folders = []
    for wheel in wheels:
        with suppress(InvalidWheelFilename):
            if parse_wheel_filename(wheel.name)[0] in required:
                folders.append(wheel.parent)
    return folders
