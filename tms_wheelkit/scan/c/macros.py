"""What each macro may be at one point of one compilation."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tms_wheelkit.scan.reach import Fault, Truth


class Site(NamedTuple):
    """A place in the code that may be at fault: by itself, or through the macro that it names."""

    fault: Fault | None
    name: str | None = None  # defining this name takes the fault away
    called: bool = True
    argument_of: tuple[str, int] | None = None  # a macro that may leave it out, and which argument it is
    certain_only: bool = False  # not worth a warning where it may never be reached


@dataclass(frozen=True)
class Macro:
    body: str | None  # None: not known
    parameters: tuple[str, ...] | None = None
    sites: tuple[Site, ...] = ()


Meanings = frozenset[Macro | None]  # None: not defined
UNDEFINED: Meanings = frozenset({None})
DEFINED: Meanings = frozenset({Macro(None)})
UNKNOWN = UNDEFINED | DEFINED
Snapshot = dict[str, Meanings | None]  # None: still as it was when the compilation began


def defined_as(body: str | None) -> Meanings:
    return frozenset({Macro(body)})


def is_defined(meanings: Meanings) -> Truth:
    return True if None not in meanings else False if len(meanings) == 1 else None


class Macros:
    """Logs the old value of each name that is read or written, to undo a branch and to remember a header."""

    def __init__(self, initial: Callable[[str], Meanings], language: Mapping[str, Meanings]) -> None:
        self._initial = initial
        self._values: Snapshot = dict(language)
        self._log: list[tuple[str, Meanings | None]] = []

    def get(self, name: str) -> Meanings:
        value = self._values.get(name)
        self._log.append((name, value))
        return value or self._initial(name)

    def set(self, name: str, meanings: Meanings) -> None:
        self._log.append((name, self._values.get(name)))
        self._values[name] = meanings

    def mark(self) -> int:
        return len(self._log)

    def since(self, mark: int) -> tuple[Snapshot, Snapshot]:
        """Every name touched since `mark`: as it was then, and as it is now."""
        before = dict(reversed(self._log[mark:]))
        self._log[mark:] = before.items()
        return before, dict(zip(before, map(self._values.get, before), strict=True))

    def matches(self, snapshot: Snapshot) -> bool:
        return list(map(self._values.get, snapshot)) == list(snapshot.values())

    def replay(self, before: Snapshot, after: Snapshot) -> None:
        self._log += before.items()
        self._values.update(after)

    def undo(self, mark: int) -> Snapshot:
        """Go back to `mark`, and return what had changed."""
        before, after = self.since(mark)
        self._values.update(before)
        return {name: value for name, value in after.items() if value is not before[name]}

    def join(self, outcomes: Iterable[Snapshot]) -> None:
        """Go on from the end of any one of several branches."""
        outcomes = list(outcomes)
        for name in {name for outcome in outcomes for name in outcome}:
            old = self.get(name)
            new = frozenset[Macro | None]().union(*(outcome.get(name) or old for outcome in outcomes))
            if new != old:
                self.set(name, new)
