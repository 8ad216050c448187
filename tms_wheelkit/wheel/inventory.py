"""The facts that are read from a wheel, and the changes with which it can be rewritten."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.tags import Tag
from packaging.utils import NormalizedName
from packaging.version import Version

from tms_wheelkit.cuda.gpus import Fatbin
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.wheel.archive import ZipArchive


@dataclass(frozen=True, kw_only=True)
class WheelMember:
    """A file in a wheel. Directory entries are not members."""

    name: str
    # Relative to site-packages, in the usual layout: `x-1.data/scripts/tool` becomes `../../../bin/tool`.
    installed_path: str
    size: int
    compressed_size: int
    mode: int
    sha256: bytes  # empty where it could not be unpacked
    crc: int = 0
    elf: Elf | None = None
    fatbins: tuple[Fatbin, ...] = ()


class WheelMetadata(NamedTuple):
    """A wheel's METADATA file, and the fields that say what it needs."""

    raw: bytes
    requires: tuple[Requirement, ...]
    extras: tuple[str, ...]
    requires_python: str | None


class Defect(NamedTuple):
    """A fault in a wheel's archive or its records, worded for a finding."""

    check: str  # "archive-format", "record-mismatch" or "elf-malformed"
    file: str | None
    message: str
    fix: str
    fatal: bool = True  # False if indexes and installers tolerate it
    fixed_by_rewrite: bool = False  # repair refuses a wheel with a fatal defect, unless this is True
    is_link: bool = False  # a symlink, which repair replaces with its target if the wheel has that


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """Everything that was found by reading a wheel once."""

    path: Path
    size: int
    sha256: str  # empty if it was not asked for
    name: NormalizedName
    version: Version
    tags: frozenset[Tag]  # from the file name
    declared_tags: frozenset[Tag]  # from WHEEL
    dist_info: str
    metadata: WheelMetadata
    members: tuple[WheelMember, ...]
    defects: tuple[Defect, ...]
    archive: ZipArchive = field(compare=False, repr=False)
    installed_in: Path | None = None  # for a package that was read from site-packages, and has no archive


class AddedFile(NamedTuple):
    """A file on disk to put into a wheel, with any edit to make to the copy."""

    source: Path
    edit: ElfEdit | None = None
    mode: int = 0o755


class WheelChanges(NamedTuple):
    """The changes that turn one wheel into another, by the source's member names. RECORD is always new."""

    remove: frozenset[str] = frozenset()
    edit: Mapping[str, ElfEdit] = MappingProxyType({})
    write: Mapping[str, bytes] = MappingProxyType({})  # replaces a member, or adds one
    add: Mapping[str, AddedFile] = MappingProxyType({})
    rename: Mapping[str, str] = MappingProxyType({})  # applied last
    sort: bool = False  # by name; otherwise the order stays, and new members follow
    date: int | None = None  # Unix time. If it is set, every member gets it, and the mode 644 or 755.
