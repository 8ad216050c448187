"""Whether a string in a Python file is used: by the names that hold it, and the places that read those."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tms_wheelkit.scan.reach import ALWAYS, NEVER, Reach
from tms_wheelkit.scan.words import Word


class Place(NamedTuple):
    """Where an expression stands."""

    reach: Reach = ALWAYS
    function: str | None = None
    holder: str | None = None  # the name that its value is stored in
    context: str = ""
    fallback: bool = False

    def given(self, truth: bool | None, doubt: str) -> "Place":
        return self._replace(reach=self.reach.given(truth, doubt))


@dataclass
class _Use:
    place: Place
    word: Word | None = None  # None: a name is read here


@dataclass
class Flow:
    _uses: list[_Use] = field(default_factory=list)
    _reads: dict[str, list[_Use]] = field(default_factory=lambda: defaultdict(list))
    _unread: dict[tuple[str | None, str], list[_Use]] = field(default_factory=lambda: defaultdict(list))

    def add_word(self, word: Word, place: Place) -> None:
        self._uses.append(self._held(_Use(place, word)))

    def add_read(self, name: str, place: Place) -> None:
        if name != place.holder:
            self._reads[name].append(self._held(_Use(place)))
        if place.reach.possible:
            self._unread.pop((place.function, name), None)

    def _held(self, use: _Use) -> _Use:
        if use.place.holder:
            self._unread[use.place.function, use.place.holder].append(use)
        return use

    def overwrite(self, name: str, place: Place) -> None:
        """What `name` holds is lost, unless something has read it."""
        for use in self._unread[place.function, name]:
            self._withdraw(use, place)

    def remove(self, text: str, place: Place) -> None:
        """`text` is taken out of some list again."""
        for use in self._uses:
            if use.word and text in use.word.text:
                self._withdraw(use, place)

    @staticmethod
    def _withdraw(use: _Use, place: Place) -> None:
        if place.reach.possible:
            use.place = use.place.given(False if place.reach.certain else None, place.reach.doubt)

    def words(self) -> Iterator[Word]:
        # A name that this file never reads may be read by another, so it counts as used.
        used = dict.fromkeys(self._reads, NEVER)

        def reach(place: Place) -> Reach:
            outer = (used.get(name, ALWAYS) for name in (place.function, place.holder) if name)
            return min([place.reach, *outer], key=lambda one: one.level)

        changed = True
        while changed:
            changed = False
            for name, reads in self._reads.items():
                best = max(reach(read.place) for read in reads)
                if best.level > used[name].level:
                    used[name], changed = best, True
        for use in self._uses:
            if use.word:
                place = use.place
                yield use.word._replace(reach=reach(place), context=place.context, fallback=place.fallback)
