"""The differences between a wheel and the one to be written from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tms_wheelkit.elf.facts import ElfEdit


@dataclass(frozen=True)
class AddedFile:
    source: Path
    edit: ElfEdit | None = None
    mode: int = 0o755


@dataclass(frozen=True, kw_only=True)
class WheelChanges:
    """Keyed by the source wheel's member names. RECORD is always written anew."""

    remove: frozenset[str] = frozenset()
    edit: Mapping[str, ElfEdit] = field(default_factory=dict)
    write: Mapping[str, bytes] = field(default_factory=dict)  # replaces a member, or adds one
    add: Mapping[str, AddedFile] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)  # applied last
