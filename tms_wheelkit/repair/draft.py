"""The wheel as it will be, while the plan for it takes shape: its libraries and its requirements."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.requirements import ResolvedRequirements
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.model import Change


@dataclass
class Library:
    """One of the wheel's ELF files, and the edit that it has gathered so far."""

    member: str
    path: str
    before: Elf
    source: Path | None = None  # set for one that is copied in
    edit: ElfEdit = field(default_factory=ElfEdit)
    _latest: tuple[ElfEdit, Elf] | None = None

    @property
    def elf(self) -> Elf:
        """Its facts after the edit."""
        if not self._latest or self._latest[0] is not self.edit:
            self._latest = self.edit, self.edit.applied_to(self.before)
        return self._latest[1]

    @property
    def file(self) -> File:
        return File.own(self.path, self.member, self.elf)


@dataclass
class Draft:
    wheel: WheelAnalysis
    libraries: dict[str, Library]  # by member name
    removed: set[str] = field(default_factory=set)
    unbundled: set[str] = field(default_factory=set)  # the sonames that pip must now provide
    # For the packages that were unbundled: the lower bound, where symbols cannot set it.
    lower_bounds: dict[str, Version | None] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)  # why each of these members stays bundled
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, wheel: WheelAnalysis) -> "Draft":
        sound = ((file, elf) for file, elf in wheel.own.items() if not elf.defects)
        return cls(wheel, {file.label: Library(file.label, file.path, elf) for file, elf in sound})

    @property
    def own(self) -> dict[File, Elf]:
        return {library.file: library.elf for library in self.libraries.values()}

    @property
    def held(self) -> set[str]:
        return {library.path.rpartition("/")[2] for library in self.libraries.values()}

    @property
    def outside_needs(self) -> dict[str, list[Library]]:
        """What its files link that neither it nor the machine has, and which files do."""
        held = self.held
        needs: dict[str, list[Library]] = {}
        for library in self.libraries.values():
            for name in library.elf.needed:
                if name not in held and "/" not in name and not self.wheel.is_system(name):
                    needs.setdefault(name, []).append(library)
        return needs

    def note(self, action: str, file: str | None, message: str) -> None:
        self.changes.append(Change(action=action, file=file, message=message))

    def remove(self, member: str, message: str) -> None:
        self.removed.add(member)
        self.libraries.pop(member, None)
        self.note("remove", member, message)

    def relink(self, old: str, new: str) -> None:
        """Make every file that needs `old` need `new`."""
        if old == new:
            return
        for library in self.libraries.values():
            renamed = dict(library.edit.replace_needed)
            if written := [name for name in library.before.needed if renamed.get(name, name) == old]:
                library.edit = replace(library.edit, replace_needed=renamed | dict.fromkeys(written, new))


@dataclass
class Requires:
    lines: list[Requirement]
    extras: list[str]
    # The author's line, and what it became.
    replaced: dict[Requirement, Requirement] = field(default_factory=dict)

    def replace(self, old: Requirement, new: Requirement) -> None:
        if old != new:
            self.lines = [new if line == old else line for line in self.lines]
            authors = [first for first, latest in self.replaced.items() if latest == old] or [old]
            self.replaced |= dict.fromkeys(authors, new)

    def resolved(self, wheel: WheelAnalysis) -> ResolvedRequirements:
        """What these lines would install beside the wheel."""
        if self.lines == list(wheel.inventory.metadata.requires):
            return wheel.resolved
        return wheel.resolve(self.lines, self.extras)


def reworded(line: Requirement, specifier: SpecifierSet, name: str | None = None) -> Requirement:
    """A copy for other versions, or another package; its extras and marker stay."""
    copy = Requirement(str(line))
    copy.name, copy.specifier, copy.url = name or line.name, specifier, None
    return copy
