"""Three-valued logic: whether an aarch64 build comes to a line."""

from collections.abc import Iterable
from typing import NamedTuple

from tms_wheelkit.report.model import Finding

Truth = bool | None  # None: it cannot be decided
_LONGEST_QUOTE = 70


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def all_of(truths: Iterable[Truth]) -> Truth:
    seen = set(truths)
    return False if False in seen else None if None in seen else True


def any_of(truths: Iterable[Truth]) -> Truth:
    return negated(all_of(map(negated, truths)))


class Reach(NamedTuple):
    """Ordered from never to always, so that `min` means "and" and `max` means "or"."""

    level: int
    doubt: str = ""  # reads on from "unless" or "if": what a maybe depends on

    @property
    def possible(self) -> bool:
        return self.level > 0

    @property
    def certain(self) -> bool:
        return self.level > 1

    def given(self, truth: Truth, doubt: str) -> "Reach":
        """This reach, behind one more condition. The outermost doubt is the one that is kept."""
        if truth is False:
            return NEVER
        return Reach(1, doubt) if truth is None and self.certain else self

    def within(self, outer: "Reach") -> "Reach":
        return self if self.level < outer.level else outer


NEVER = Reach(0)
ALWAYS = Reach(2)


def maybe(doubt: str) -> Reach:
    return Reach(1, doubt)


def undecided(guard: str) -> str:
    """The doubt that a condition leaves."""
    text = " ".join(guard.split())
    return f"it depends on `{text[:_LONGEST_QUOTE]}{'...' * (len(text) > _LONGEST_QUOTE)}`"


class Fault(NamedTuple):
    """Something that is wrong on aarch64, should the build come to it."""

    check: str
    file: str
    line: int
    subject: str
    message: str
    fix: str
    fatal: bool = True  # whether the compiler stops at it
    fatal_in: tuple[
        str, ...
    ] = ()  # if only some languages stop at it, it depends on what includes the header

    def finding(self, reach: Reach) -> Finding:
        return Finding(
            check=self.check,
            severity="error" if self.fatal and reach.certain else "warning",
            file=self.file,
            line=self.line,
            subject=self.subject,
            message=self.message if reach.certain else f"{self.message} (may not be reached: {reach.doubt})",
            fix=self.fix,
        )
