"""A wheel's Requires-Dist and Provides-Extra, while they are being changed."""

from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.verify.subject import Subject
from tms_wheelkit.verify.supply import Supply


@dataclass
class Requires:
    lines: list[Requirement]
    extras: list[str]
    replaced: dict[Requirement, Requirement] = field(
        default_factory=dict
    )  # the author's line, and what it became

    def replace(self, old: Requirement, new: Requirement) -> None:
        if old != new:
            self.lines = [new if line == old else line for line in self.lines]
            authors = [first for first, latest in self.replaced.items() if latest == old] or [old]
            self.replaced |= dict.fromkeys(authors, new)

    def supply(self, subject: Subject) -> Supply:
        """What these lines would install beside the wheel."""
        if self.lines == list(subject.inventory.metadata.requires):
            return subject.supply
        return subject.supply_for(self.lines, self.extras)


def reworded(line: Requirement, specifier: SpecifierSet, name: str | None = None) -> Requirement:
    """A copy for other versions, or another package; its extras and marker stay."""
    copy = Requirement(str(line))
    copy.name, copy.specifier, copy.url = name or line.name, specifier, None
    return copy
