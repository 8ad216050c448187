"""Read a wheel that is to be published into an entry for the site's list.

No index is asked, so a wheel gets the same entry on any day.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.cuda_use import admitted_torches
from tms_wheelkit.analysis.device_code import oldest_build_cuda
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.target import arch_of, host_binaries, python_of
from tms_wheelkit.cuda.torch import TORCH, cuda_of_release, torch_abi
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.publish.installable import check_installable
from tms_wheelkit.publish.state import PublishedWheel, check_readable
from tms_wheelkit.verify.report import summarize
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.read import read_wheel

METADATA_SUFFIX = ".metadata"
_PROJECT_NAME = re.compile(r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?")


class IncomingWheel(NamedTuple):
    """A wheel that has been read and checked, and is to be added to a site."""

    path: Path
    entry: PublishedWheel
    metadata: bytes


def read_incoming(path: Path, base_url: str | None, options: WheelOptions) -> IncomingWheel:
    """Read a wheel, and raise InputError if it cannot be published. `base_url` is where it is hosted, if elsewhere."""
    inventory = read_wheel(path)
    _check_file_name(inventory)
    check_installable(inventory)
    summary = summarize(inventory, options)
    platform = Platform(arch_of(inventory) or "x86_64", python_of(inventory))
    requires = [
        requirement for requirement in inventory.metadata.requires if marker_applies(requirement, platform)
    ]
    abi = None if inventory.name == TORCH else torch_abi(elf for _, elf in host_binaries(inventory))
    entry = PublishedWheel(
        file=path.name,
        sha256=inventory.sha256,
        size=inventory.size,
        url=base_url + quote(path.name) if base_url else None,
        metadata_sha256=hashlib.sha256(inventory.metadata.raw).hexdigest(),
        metadata_at_url=bool(base_url) and _has_metadata_file(inventory),
        requires_python=inventory.metadata.requires_python,
        requires=tuple(sorted({requirement_name(requirement) for requirement in requires})),
        cuda=_cuda_versions(inventory, requires, linked_majors=summary.cuda),
        torch=admitted_torches(inventory.version, requires, abi),
        torch_abi=abi,
        gpus={int(gpu.removeprefix("sm_")): support for gpu, support in summary.gpus.items()},
    )
    try:
        check_readable(entry)
    except ValueError as error:
        raise InputError(
            f"{path} names a version of CUDA or torch that an index cannot list: {error}",
            fix="correct its Requires-Dist, and build it again",
        ) from None
    return IncomingWheel(path, entry, inventory.metadata.raw)


def _has_metadata_file(inventory: Inventory) -> bool:
    """Return whether a .metadata file lies beside the wheel, to be uploaded with it. Refuse one that is wrong."""
    file = Path(f"{inventory.path}{METADATA_SUFFIX}")
    if file.exists() and file.read_bytes() != inventory.metadata.raw:
        raise InputError(f"{file} is not the METADATA of that wheel", fix="extract it again, or delete it")
    return file.exists()


def _check_file_name(inventory: Inventory) -> None:
    """Check that an index can list the wheel's file name, and that its name and version are those in METADATA.

    From an index, pip refuses a wheel even if only its local version differs.
    """
    path = inventory.path
    if not path.name.isprintable() or "\\" in path.name or not _PROJECT_NAME.fullmatch(inventory.name):
        raise InputError(f"{path} has a name that an index cannot list", fix="name it as it was built")
    fields = MetadataFields(inventory.metadata.raw)
    name = fields.value("Name") or ""
    version = fields.value("Version") or ""
    try:
        agree = canonicalize_name(name) == inventory.name and Version(version) == inventory.version
    except InvalidVersion:
        agree = False
    if not agree:
        raise InputError(
            f"{path} is named as {inventory.name} {inventory.version}, but its METADATA says {name} {version}",
            fix="give it the name that it was built with, or build it again (--local-version adds a label to both)",
        )


def _cuda_versions(
    inventory: Inventory, requires: Sequence[Requirement], linked_majors: Sequence[str]
) -> tuple[str, ...]:
    """Return the CUDA versions that a wheel is for, with the minor if its label, requirements or PTX tell that."""
    named = cuda_of_release(inventory.version, requires)
    major, minor = named.release if named else oldest_build_cuda(inventory)
    if not linked_majors:
        return (f"{major}.{minor}",) if major else ()
    return tuple(f"{major}.{minor}" if linked == str(major) else linked for linked in linked_majors)
