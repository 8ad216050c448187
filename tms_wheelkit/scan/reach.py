"""Whether an aarch64 build comes to a line, in three-valued logic, and the words and faults found there."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from tms_wheelkit.report.model import Finding
from tms_wheelkit.urls import redacted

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
    text = " ".join(redacted(guard).split())
    return f"it depends on `{text[:_LONGEST_QUOTE]}{'...' if len(text) > _LONGEST_QUOTE else ''}`"


class Fault(NamedTuple):
    """Something that is wrong on aarch64, should the build come to it."""

    check: str
    file: str
    line: int
    subject: str
    message: str
    fix: str
    fatal: bool = True  # whether the compiler stops at it
    fatal_in: tuple[str, ...] = ()  # the languages that stop at it, if only some do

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


GAP = "\0"  # in a word's text: a part that is not known until the build runs


class Word(NamedTuple):
    """A flag, path or other string. A macro definition is spelt `-DNAME=VALUE` whatever the language."""

    text: str
    file: str
    line: int
    reach: Reach = ALWAYS
    context: str = ""  # the variables, keys and commands that it goes to
    fallback: bool = False  # a default or one of several guesses, not the only choice
    for_sources: tuple[str, ...] = ()  # it counts only if one of these is compiled
    removed: Literal["text", "pattern"] | None = None  # it is taken out of a list, as it is or as a regex

    @property
    def shown(self) -> str:
        return self.text.replace(GAP, "...")
