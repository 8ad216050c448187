"""The working state of a repair plan: the libraries and the requirements that the repaired wheel will have."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.requirements import ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.model import Change
from tms_wheelkit.wheel.inventory import Inventory


@dataclass
class Library:
    """One ELF file of the repaired wheel, and the edit that is planned for it so far."""

    member: str  # its name in the archive
    path: str  # where it is installed
    before: Elf  # its facts before the edit
    source: Path | None = None  # the file to copy, for a library that is copied in
    edit: ElfEdit = field(default_factory=ElfEdit)
    # The last value of `elf`, and the edit that it was computed for.
    _cached: tuple[ElfEdit, Elf] | None = None

    @property
    def elf(self) -> Elf:
        """The library's facts after the edit."""
        if not self._cached or self._cached[0] is not self.edit:
            self._cached = (self.edit, self.edit.applied_to(self.before))
        return self._cached[1]

    @property
    def file(self) -> InstalledFile:
        """The edited library, as a file for the loader model."""
        return InstalledFile.from_wheel(self.path, self.member, self.elf)


@dataclass
class Draft:
    """The planned contents of a repaired wheel. Each step of the plan changes it in place."""

    wheel: WheelAnalysis  # the wheel before the repair
    libraries: dict[str, Library]  # by member name
    removed: set[str] = field(default_factory=set)  # member names
    unbundled: set[str] = field(default_factory=set)  # the sonames that a requirement must now provide
    # For each package that was unbundled: its lower bound, or None if the symbols in use can decide that.
    lower_bounds: dict[str, Version | None] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)  # the reason why each of these members stays bundled
    changes: list[Change] = field(default_factory=list)  # what the report will list

    @classmethod
    def of(cls, wheel: WheelAnalysis) -> "Draft":
        """Return a draft with no changes yet. Damaged ELF files are left out, so that they are never edited."""
        libraries = {
            file.label: Library(member=file.label, path=file.path, before=elf)
            for file, elf in wheel.own.items()
            if not elf.defects
        }
        return cls(wheel, libraries)

    @property
    def elf_files(self) -> dict[InstalledFile, Elf]:
        """The ELF files that the repaired wheel will have, with their facts after the edits."""
        return {library.file: library.elf for library in self.libraries.values()}

    @property
    def file_names(self) -> set[str]:
        """The base names of the ELF files that the repaired wheel will have."""
        return {library.path.rpartition("/")[2] for library in self.libraries.values()}

    @property
    def external_libraries(self) -> dict[str, list[Library]]:
        """Each linked library that is neither in the wheel nor a system library, with the files that link it."""
        in_wheel = self.file_names
        users: dict[str, list[Library]] = {}
        for library in self.libraries.values():
            for name in library.elf.needed:
                if name not in in_wheel and "/" not in name and not self.wheel.is_system(name):
                    users.setdefault(name, []).append(library)
        return users

    def record(self, action: str, file: str | None, message: str) -> None:
        """Add a change to the list that the report shows."""
        self.changes.append(Change(action=action, file=file, message=message))

    def remove(self, member: str, message: str) -> None:
        """Plan to remove a member, and record the change with this message."""
        self.removed.add(member)
        self.libraries.pop(member, None)
        self.record("remove", member, message)

    def relink(self, old: str, new: str) -> None:
        """Make every file that needs the library `old` need `new` instead."""
        if old == new:
            return
        for library in self.libraries.values():
            # An edit is keyed by the names in the original file, and an earlier step may have renamed those.
            renames = dict(library.edit.replace_needed)
            originals = [name for name in library.before.needed if renames.get(name, name) == old]
            if originals:
                renames.update(dict.fromkeys(originals, new))
                library.edit = replace(library.edit, replace_needed=renames)


@dataclass
class PlannedRequirements:
    """The planned Requires-Dist and Provides-Extra of a repaired wheel."""

    lines: list[Requirement]
    extras: list[str]
    # Maps each original requirement that was replaced to its latest replacement.
    replaced: dict[Requirement, Requirement] = field(default_factory=dict)

    @classmethod
    def of(cls, inventory: Inventory) -> "PlannedRequirements":
        """Return the requirements and extras that a wheel has now."""
        return cls(list(inventory.metadata.requires), list(inventory.metadata.extras))

    def replace(self, old: Requirement, new: Requirement) -> None:
        """Replace a requirement, and remember which original requirement the new one stands for."""
        if old == new:
            return
        self.lines = [new if line == old else line for line in self.lines]
        originals = [original for original, latest in self.replaced.items() if latest == old]
        for original in originals or [old]:
            self.replaced[original] = new

    def on_package(self, name: str, platform: Platform) -> list[Requirement]:
        """Return the requirements on one package that apply on the platform, with or without an extra."""
        return [
            line
            for line in self.lines
            if requirement_name(line) == name and marker_applies(line, platform, self.extras)
        ]

    def resolved(self, wheel: WheelAnalysis) -> ResolvedRequirements:
        """Return what these requirements would install beside the wheel."""
        if self.lines == list(wheel.inventory.metadata.requires):
            return wheel.resolved
        return wheel.resolve(self.lines, self.extras)


def with_specifier(requirement: Requirement, specifier: SpecifierSet, name: str | None = None) -> Requirement:
    """Return a copy of a requirement with another specifier, no URL and, if `name` is given, another name."""
    copy = Requirement(str(requirement))
    copy.name = name or requirement.name
    copy.specifier = specifier
    copy.url = None
    return copy
