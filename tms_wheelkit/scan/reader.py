"""The words of a build file, each with the conditions around it.

Nothing is run. A condition is evaluated from the architecture or system that it names and from variables that
hold a plain value, and a word that is stored in a variable counts where the variable is used. What cannot be
told that way is undecided. `python`, `cmake` and `build_files` feed the reader from each language's syntax.
"""

import itertools
import re
import warnings
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.paths import COMPILED, kind_of, names_other_system
from tms_wheelkit.scan.reach import ALWAYS, GAP, NEVER, Reach, Truth, Word, all_of, any_of, negated, undecided

Value = str | tuple[str, ...] | None  # a tuple: any one of these. None: not known
REFERENCE = re.compile(r"\$\{([\w.-]+)\}")
# Calls whose words are for people, or only tried out, or only compared.
NOT_USED = re.compile(
    r"(?i)(?:^|_)(?:print|message|warn(?:ing)?|info|debug|\w*error|exit|write|announce|has|have|try|test|probe"
    r"|check(?!_call|_output)|supports?|supported|accepts?|startswith|endswith|search|match|sub|exists|is_?dir"
    r"|is_?file)(?:_|$|flag)"
)
_LONGEST_VALUE = 300
_MOST_SPELLINGS = 200


@dataclass(eq=False)
class Holder:
    """A function, or a variable from one assignment to the next. Its words count as far as it is used."""

    unused: Reach  # how far they count if nothing here uses it
    is_used: bool = False
    reach: Reach = NEVER


class Place(NamedTuple):
    """Where in a statement a word or a name stands."""

    reach: Reach = ALWAYS
    holder: Holder | None = None
    context: str = ""
    fallback: bool = False

    def given(self, truth: Truth, doubt: str) -> "Place":
        return self._replace(reach=self.reach.given(truth, doubt))

    def inside(self, context: str) -> "Place":
        return self._replace(context=f"{self.context} {context}")


@dataclass
class _Block:
    outer: Reach
    outer_left: Truth
    outer_values: ChainMap[str, Value]
    truth: Truth = False  # of the present branch
    untaken: Truth = True  # whether no branch has been taken
    left: Truth = False  # whether a branch has returned
    doubt: str = ""


class Reader:
    def __init__(self, reach: Reach, values: Mapping[str, Value]) -> None:
        self.reach = reach
        self.values = ChainMap(dict(values))
        self.holders: ChainMap[str, Holder] = ChainMap()
        self.function: Holder | None = None
        self.blocks: list[_Block] = []
        self._left: Truth = False
        self._words: list[tuple[Word, list[Holder]]] = []
        self._uses: list[tuple[Holder, Reach, list[Holder]]] = []

    def open(self, truth: Truth = True, guard: str = "") -> None:
        self.blocks.append(_Block(self.reach, self._left, self.values))
        self._start_branch(truth, guard)

    def otherwise(self, condition: str = "1", guard: str = "") -> None:
        self._end_branch()
        self._start_branch(self.holds(condition), guard)

    def close(self, *, repeats: bool = False, catches: bool = False) -> None:
        """`repeats`: it runs any number of times. `catches`: leaving it leaves nothing else."""
        if repeats:
            self.blocks[-1].truth = all_of((self.blocks[-1].truth, None))
        self._end_branch()
        block = self.blocks.pop()
        left = False if catches else block.left
        self.reach = block.outer.given(negated(left), block.doubt)
        self._left = any_of((block.outer_left, left))

    def leave(self) -> None:
        self.reach, self._left = NEVER, True

    def _start_branch(self, truth: Truth, guard: str) -> None:
        block = self.blocks[-1]
        block.truth = all_of((block.untaken, truth))
        block.untaken = all_of((block.untaken, negated(truth)))
        block.doubt = undecided(guard) if guard and truth is None else block.doubt or "a loop may end early"
        self.reach, self._left = block.outer.given(block.truth, block.doubt), False
        self.values = block.outer_values.new_child()

    def _end_branch(self) -> None:
        block = self.blocks[-1]
        changed, self.values = self.values.maps[0], block.outer_values
        block.left = any_of((block.left, all_of((block.truth, self._left))))
        if block.truth is not False:
            for name, value in changed.items():
                self.values[name] = value if block.truth or value == self.values.get(name) else None

    @contextmanager
    def block(self, *, repeats: bool = False, catches: bool = False) -> Iterator[None]:
        """It ends whatever malformed text has left open inside it."""
        self.open()
        depth = len(self.blocks)
        yield
        while len(self.blocks) > depth:
            self.close()
        self.close(repeats=repeats, catches=catches)

    def holds(self, condition: str) -> Truth:
        return _truth(_grouped(condition), self.values)

    def value(self, code: str) -> Value:
        """The text that an expression stands for. A truth is "1" or empty."""
        terms = _grouped(code)
        if (text := _text(terms, self.values)) is not None:
            return text
        if literals := _literals(terms):
            return tuple(literals)
        truth = _truth(terms, self.values)
        is_test = any(term in _TESTS for term in terms if isinstance(term, str)) or len(terms) <= 2
        return None if truth is None or not is_test else "1" if truth else ""

    def set(self, name: str, value: Value) -> None:
        if self.reach.possible:
            is_plain = not isinstance(value, str) or (GAP not in value and len(value) < _LONGEST_VALUE)
            self.values[name] = value if is_plain else None

    def spell(self, template: str) -> list[str]:
        """What a text with `${name}` in it may come to."""
        names = list(dict.fromkeys(REFERENCE.findall(template)))
        values = (GAP if (value := self.values.get(name)) is None else value for name in names)
        choices = itertools.product(*([value] if isinstance(value, str) else value for value in values))
        spellings = []
        for choice in itertools.islice(choices, _MOST_SPELLINGS):
            parts = REFERENCE.split(template)
            parts[1::2] = map(dict(zip(names, choice, strict=True)).__getitem__, parts[1::2])
            spellings.append("".join(parts))
        return spellings

    def spell_word(self, template: str) -> list[str]:
        """Only sources, macros and GPUs are spelt out. Any other fault is reported where it is written."""
        if kind_of(template) in COMPILED or re.search(r"^-D|(?:sm|compute)_\$", template):
            return self.spell(template)
        return [REFERENCE.sub(GAP, template)]

    def holder(self, name: str, unused: Reach) -> Holder:
        if name not in self.holders:
            self.holders[name] = Holder(unused)
        return self.holders[name]

    def replace(self, name: str, new: Holder, *, keeps: Truth = False) -> None:
        """Give `name` to `new`, which `keeps` the old words or not."""
        if not self.reach.possible:
            return
        if old := self.holders.get(name):
            keeps = keeps if self.reach.certain else keeps or None
            if keeps is not False:
                old.is_used = True
                self._uses.append((old, ALWAYS.given(keeps, self.reach.doubt or f"{name} is changed"), [new]))
        self.holders[name] = new

    def use(self, holder: Holder | None, place: Place) -> None:
        if holder and holder is not place.holder:
            holder.is_used = True
            self._uses.append((holder, place.reach.within(self.reach), self._needs(place)))

    def add(self, word: Word, place: Place) -> None:
        reach = place.reach.within(self.reach)
        word = word._replace(reach=reach, context=place.context, fallback=place.fallback)
        self._words.append((word, self._needs(place)))

    def _needs(self, place: Place) -> list[Holder]:
        return [holder for holder in (self.function, place.holder) if holder]

    def words(self) -> Iterator[Word]:
        def within(reach: Reach, needs: list[Holder]) -> Reach:
            reaches = (holder.reach if holder.is_used else holder.unused for holder in needs)
            return min([reach, *reaches], key=lambda one: one.level)

        # A holder's reach rises at most twice, so each use is looked at a few times only.
        waiting, dependent = list(self._uses), defaultdict(list)
        for use in waiting:
            for holder in use[2]:
                dependent[holder].append(use)
        while waiting:
            holder, reach, needs = waiting.pop()
            if (reach := within(reach, needs)).level > holder.reach.level:
                holder.reach = reach
                waiting += dependent[holder]
        for word, needs in self._words:
            reach = within(word.reach, needs)
            yield word._replace(reach=reach, fallback=word.fallback or not reach.certain)


_Term = str | list["_Term"]  # a token, or what stands between brackets
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|\bnot in\b|\w+|[=!<>]=|[^\s.,]""")
_EQUALS = ("==", "!=", "STREQUAL", "EQUAL")
_COMPARISONS = (*_EQUALS, "in", "not in", "MATCHES", "startswith", "endswith", "contains")
_TESTS = (*_COMPARISONS, "not")
_FALSE = re.compile(r"0?|OFF|NO?|FALSE|IGNORE|.*NOTFOUND", re.IGNORECASE)
_CONSTANTS = {"True": "1", "False": "", "None": "", "true": "1", "false": "", "TRUE": "1", "FALSE": ""}
_PLUMBING = ("platform", "os", "uname", "lower", "strip", "host_machine", "target_machine")
_TARGET = ("aarch64", "linux", "posix", "unix", "gnu", "gcc")
_OTHER = re.compile(
    r"nt|(?:apple)?clang|intel(?:llvm)?|apple|ios|android|cygwin|msys|emscripten|xcode|\w*bsd", re.I
)


def _grouped(code: str) -> list[_Term]:
    groups: list[list[_Term]] = [[]]
    for token in _TOKEN.findall(code):
        if token in "([{":
            groups.append([])
            groups[-2].append(groups[-1])
        elif token not in ")]}":
            groups[-1].append(token)
        elif len(groups) > 1:
            groups.pop()
    return groups[0]


def _flat(terms: Sequence[_Term]) -> list[str]:
    return [token for term in terms for token in ([term] if isinstance(term, str) else _flat(term))]


def _literals(terms: Sequence[_Term]) -> list[str]:
    """The strings, if there is nothing else."""
    tokens = _flat(terms)
    return [token[1:-1] for token in tokens] if all(token[0] in "\"'" for token in tokens) else []


def _text(terms: Sequence[_Term], values: Mapping[str, Value]) -> str | None:
    """Of a literal, a variable, or a call such as `platform.machine().lower()`."""
    match [term for term in terms if term and term not in _PLUMBING]:
        case [str(token)] if token[0] in "\"'":
            return token[1:-1]
        case [str(token)]:
            value = token if token.isdecimal() else _CONSTANTS.get(token, values.get(token))
            return value if isinstance(value, str) else None
    return None


def _truth(terms: Sequence[_Term], values: Mapping[str, Value]) -> Truth:
    if "if" in terms:
        return None
    for joints in (("or", "OR", "AND"), ("and",)):  # CMake reads its two from left to right
        if cuts := [index for index, term in enumerate(terms) if term in joints]:
            truth = _truth(terms[: cuts[0]], values)
            for cut, end in zip(cuts, [*cuts[1:], len(terms)], strict=True):
                join = any_of if terms[cut] in ("or", "OR") else all_of
                truth = join((truth, _truth(terms[cut + 1 : end], values)))
            return truth
    match terms:
        case ["not" | "NOT", *rest]:
            return negated(_truth(rest, values))
        case [list(group)]:
            return _truth(group, values) if group else None
        case ["any", [*test, "for", _, "in", list(names)]] if test[1:2] in (["in"], ["=="]):
            return _names_target(_literals(names), is_part=True)
        case ["re", "match" | "search", [str(pattern), *_]]:
            return _names_target(_literals([pattern]), is_part=True)
    return _test(terms, values)


def _test(terms: Sequence[_Term], values: Mapping[str, Value]) -> Truth:
    for index, term in enumerate(terms):
        if term in _COMPARISONS:
            truth = _compare(terms[:index], str(term), terms[index + 1 :], values)
            return negated(truth) if term in ("!=", "not in") else truth
    if (text := _text(terms, values)) is not None:
        return None if GAP in text else not _FALSE.fullmatch(text)
    tokens = _flat(terms)
    if len(tokens) == 1 and not re.search(r"(?i)(?:^|_)(?:no[nt]?|disable\w*|without|or)_", tokens[0]):
        return False if is_foreign(tokens[0]) else None  # IS_X86, is_windows(), MSVC
    return False if x86.is_in_probe(" ".join(tokens)) else None


def _compare(left: Sequence[_Term], test: str, right: Sequence[_Term], values: Mapping[str, Value]) -> Truth:
    is_part = test not in _EQUALS
    if _literals(left) and not _literals(right):
        left, right = right, left
    elif test.endswith("in"):
        is_part = False
        if isinstance(listed := values.get("".join(_flat(right))), tuple):
            right = [f"'{text}'" for text in listed]
    texts, subject = _literals(right), _text(left, values)
    if not texts or GAP in "".join(texts):
        return None
    if subject is None or GAP in subject:
        return _names_target(texts, is_part=is_part)
    return any_of(matches(text, subject) if is_part else text.lower() == subject.lower() for text in texts)


def _names_target(texts: Sequence[str], *, is_part: bool) -> Truth:
    """Whatever is compared with an architecture's or system's name is taken to hold the target's."""
    for text, name in itertools.product(texts, _TARGET):
        if text.lower() == name or (
            is_part and len(text) > 3 and name[:4] in text.lower() and matches(text, name)
        ):
            return True
    return False if x86.names_only_x86(" ".join(texts)) or (texts and all(map(is_foreign, texts))) else None


def is_foreign(name: str) -> bool:
    """Whether this is the name of x86, or of another system or compiler than the target's."""
    return x86.names_only_x86(name) or names_other_system(name) or bool(_OTHER.fullmatch(name))


def matches(pattern: str, text: str) -> Truth:
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(re.search(pattern.replace("\\\\", "\\"), text, re.IGNORECASE))
    except (re.error, OverflowError):
        return None
