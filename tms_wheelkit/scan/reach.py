"""Whether an aarch64 build reaches a line (never, maybe or always), and the words and faults found there."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from tms_wheelkit.report.model import Finding
from tms_wheelkit.urls import redacted

# The value of a condition. None means that it cannot be decided without running the build.
Truth = bool | None
# In a word's text, this character stands for a part that is not known until the build runs.
GAP = "\0"
_LONGEST_QUOTE = 70


def negated(truth: Truth) -> Truth:
    """Return the opposite of a condition's value. None, which means undecided, stays None."""
    return None if truth is None else not truth


def all_of(truths: Iterable[Truth]) -> Truth:
    """Return False if any value is False, else None (undecided) if any is None, else True."""
    seen = set(truths)
    if False in seen:
        return False
    return None if None in seen else True


def any_of(truths: Iterable[Truth]) -> Truth:
    """Return True if any value is True, else None (undecided) if any is None, else False."""
    return negated(all_of(map(negated, truths)))


class Reach(NamedTuple):
    """How surely a build reaches a line. Reaches are ordered, so `min` means "and" and `max` means "or"."""

    level: int  # 0 for never, 1 for maybe, 2 for always
    doubt: str = ""  # why it is only a maybe, worded to follow "may not be reached:"

    @property
    def possible(self) -> bool:
        """Whether the build may reach the line."""
        return self.level > 0

    @property
    def certain(self) -> bool:
        """Whether every build reaches the line."""
        return self.level > 1

    def only_if(self, truth: Truth, doubt: str) -> "Reach":
        """Return how surely code under one more condition is built. `doubt` is the reason if it becomes unsure."""
        if truth is False:
            return NEVER
        if truth is None and self.certain:
            return maybe(doubt)
        return self

    def limited_by(self, outer: "Reach") -> "Reach":
        """Return whichever of this and `outer` is less sure to be built, or `outer` if they are equally sure."""
        return self if self.level < outer.level else outer


NEVER = Reach(0)
ALWAYS = Reach(2)


def maybe(doubt: str) -> Reach:
    """Return the Reach that means "the build may or may not get to this line", with `doubt` as the reason."""
    return Reach(1, doubt)


def doubt_about(guard: str) -> str:
    """Return the words "it depends on `guard`", with the guard shortened and its secrets removed."""
    text = " ".join(redacted(guard).split())
    if len(text) > _LONGEST_QUOTE:
        text = f"{text[:_LONGEST_QUOTE]}..."
    return f"it depends on `{text}`"


class Fault(NamedTuple):
    """Code that is wrong on aarch64, if the build reaches it."""

    check: str
    file: str
    line: int
    subject: str
    message: str
    fix: str
    fatal: bool = True  # whether the compiler stops at it
    fatal_in: tuple[str, ...] = ()  # the languages that stop at it, if only some do

    def to_finding(self, reach: Reach) -> Finding:
        """Return an error if the fault is fatal and surely reached, and otherwise a warning."""
        return Finding(
            check=self.check,
            severity="error" if self.fatal and reach.certain else "warning",
            file=self.file,
            line=self.line,
            subject=self.subject,
            message=self.message if reach.certain else f"{self.message} (may not be reached: {reach.doubt})",
            fix=self.fix,
        )


class Word(NamedTuple):
    """A flag, path or other string in a build file. A macro definition is always spelled `-DNAME=VALUE`."""

    text: str
    file: str
    line: int
    reach: Reach = ALWAYS
    context: str = ""  # the names of the variables, keys and commands that the word is passed to
    fallback: bool = False  # it is a default or one of several guesses, not the only choice
    for_sources: tuple[str, ...] = ()  # it counts only if one of these files is compiled
    removed: Literal["text", "pattern"] | None = None  # it is removed from a list, literally or as a regex

    @property
    def shown(self) -> str:
        """The text for a message, with "..." for each unknown part."""
        return self.text.replace(GAP, "...")
