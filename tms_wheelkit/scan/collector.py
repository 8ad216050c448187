"""Collect the words of a build file, and work out how surely the build uses each one.

`python.py`, `cmake.py` and `line_based.py` each walk one syntax, and tell a `WordCollector` of the branches,
variables and words that they meet. A word that is stored in a variable or a function counts only as surely as
that variable or function is used.
"""

import itertools
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tms_wheelkit.scan.conditions import Value, evaluate_condition, evaluate_expression
from tms_wheelkit.scan.paths import COMPILED, kind_of
from tms_wheelkit.scan.reach import (
    ALWAYS,
    GAP,
    NEVER,
    Reach,
    Truth,
    Word,
    all_of,
    any_of,
    doubt_about,
    negated,
)

VARIABLE_REFERENCE = re.compile(r"\$\{([\w.-]+)\}")
# The names of functions that only print, try out or compare their arguments, and do not build with them.
NON_BUILDING_CALL = re.compile(
    r"(?i)(?:^|_)(?:print|message|warn(?:ing)?|info|debug|\w*error|exit|write|announce|has|have|try|test|probe"
    r"|check(?!_call|_output)|supports?|supported|accepts?|startswith|endswith|search|match|sub|exists|is_?dir"
    r"|is_?file)(?:_|$|flag)"
)
_LONGEST_VALUE = 300
_MOST_EXPANSIONS = 200


@dataclass(eq=False)
class WordHolder:
    """A function, or a variable between two assignments. The flags and paths in it count only if it is used."""

    reach_if_unused: Reach  # how surely its words count if no use of it is seen
    is_used: bool = False
    reach: Reach = NEVER  # the surest of its uses; set by WordCollector.finish


class WordPosition(NamedTuple):
    """The surroundings of a string or name within a statement: its conditions, and what it is assigned or passed to."""

    reach: Reach = ALWAYS  # from conditions inside the statement
    holder: WordHolder | None = None  # the variable that the statement assigns to
    context: str = ""  # see Word.context
    fallback: bool = False  # see Word.fallback

    def only_if(self, truth: Truth, doubt: str) -> "WordPosition":
        """Return a copy that is also under a condition with the value `truth`. `doubt` says why that may be None."""
        return self._replace(reach=self.reach.only_if(truth, doubt))

    def inside(self, name: str) -> "WordPosition":
        """Return this position with the name of a variable, key or call added to its context."""
        return self._replace(context=f"{self.context} {name}")


class _HolderUse(NamedTuple):
    """One use of a variable or function."""

    holder: WordHolder
    reach: Reach
    owners: list[WordHolder]  # the function that the use is in, and the variable that it is assigned to


@dataclass
class _OpenBlock:
    """An `if` chain, a loop or a function body that is being read.

    To "exit" is to return, break or continue, which skips the code that follows.
    """

    outer_reach: Reach
    outer_has_exited: Truth
    outer_values: ChainMap[str, Value]
    is_taken: Truth = False  # whether the current branch runs
    none_taken: Truth = True  # whether every branch so far was skipped
    has_exited: Truth = False  # whether a branch that ran has exited
    doubt: str = ""


class WordCollector:
    """Tracks the branches and variables of a build file as it is read, and gathers its flags, paths and strings."""

    def __init__(self, reach: Reach, values: Mapping[str, Value]) -> None:
        self.reach = reach  # of the current statement
        self.values = ChainMap(dict(values))
        self.holders: ChainMap[str, WordHolder] = ChainMap()  # by variable name
        self.function: WordHolder | None = None  # the function whose body is being read
        self.blocks: list[_OpenBlock] = []
        self._has_exited: Truth = False
        self._words: list[tuple[Word, list[WordHolder]]] = []  # each with its owners
        self._uses: list[_HolderUse] = []

    def open_block(self, truth: Truth = True, guard: str = "") -> None:
        """Start a block whose first branch runs if `truth` holds. `guard` is the condition as written."""
        self.blocks.append(_OpenBlock(self.reach, self._has_exited, self.values))
        self._start_branch(truth, guard)

    def next_branch(self, condition: str = "1", guard: str = "") -> None:
        """Start an `elif` branch of the current block, or with no condition an `else` branch."""
        self._end_branch()
        self._start_branch(self.truth_of(condition), guard)

    def close_block(self, *, may_not_run: bool = False, catches_exit: bool = False) -> None:
        """End the current block.

        With `may_not_run`, as for a loop, the variables that it changed become unknown. With `catches_exit`, the
        code after the block runs even if the block returned or broke out.
        """
        if may_not_run:
            self.blocks[-1].is_taken = all_of((self.blocks[-1].is_taken, None))
        self._end_branch()
        block = self.blocks.pop()
        has_exited = False if catches_exit else block.has_exited
        self.reach = block.outer_reach.only_if(negated(has_exited), block.doubt)
        self._has_exited = any_of((block.outer_has_exited, has_exited))

    @contextmanager
    def block(self, *, may_not_run: bool = False, catches_exit: bool = False) -> Iterator[None]:
        """Open a block, and afterwards close it along with any that malformed text left open inside it."""
        self.open_block()
        depth = len(self.blocks)
        yield
        while len(self.blocks) > depth:
            self.close_block()
        self.close_block(may_not_run=may_not_run, catches_exit=catches_exit)

    def exit_branch(self) -> None:
        """Note a return, break or continue, after which the rest of the branch is never reached."""
        self.reach = NEVER
        self._has_exited = True

    def _start_branch(self, truth: Truth, guard: str) -> None:
        """Enter a branch, which runs if `truth` holds and no earlier branch ran."""
        block = self.blocks[-1]
        block.is_taken = all_of((block.none_taken, truth))
        block.none_taken = all_of((block.none_taken, negated(truth)))
        if guard and truth is None:
            block.doubt = doubt_about(guard)
        elif not block.doubt:
            block.doubt = "a loop may end early"
        self.reach = block.outer_reach.only_if(block.is_taken, block.doubt)
        self._has_exited = False
        self.values = block.outer_values.new_child()

    def _end_branch(self) -> None:
        """Leave a branch and keep its assignments. If the branch may not run, a changed value becomes unknown."""
        block = self.blocks[-1]
        assigned = self.values.maps[0]
        self.values = block.outer_values
        branch_exited = all_of((block.is_taken, self._has_exited))
        block.has_exited = any_of((block.has_exited, branch_exited))
        if block.is_taken is False:
            return
        for name, value in assigned.items():
            is_known = block.is_taken or value == self.values.get(name)
            self.values[name] = value if is_known else None

    def truth_of(self, condition: str) -> Truth:
        """Evaluate a condition with the variables' current values."""
        return evaluate_condition(condition, self.values)

    def value_of(self, code: str) -> Value:
        """Evaluate an expression with the variables' current values."""
        return evaluate_expression(code, self.values)

    def set_value(self, name: str, value: Value) -> None:
        """Set a variable's value, if this line can be reached. A long or partly unknown text counts as unknown."""
        if not self.reach.possible:
            return
        if isinstance(value, str) and (GAP in value or len(value) >= _LONGEST_VALUE):
            value = None
        self.values[name] = value

    def expand(self, template: str) -> list[str]:
        """Return each text that `template` can become when its `${name}` references are filled in."""
        parts = VARIABLE_REFERENCE.split(template)  # literal text and variable names, in turn
        references = parts[1::2]
        names = list(dict.fromkeys(references))
        combinations = itertools.product(*map(self._possible_texts, names))
        expansions = []
        for combination in itertools.islice(combinations, _MOST_EXPANSIONS):
            text_by_name = dict(zip(names, combination, strict=True))
            parts[1::2] = [text_by_name[name] for name in references]
            expansions.append("".join(parts))
        return expansions

    def _possible_texts(self, name: str) -> tuple[str, ...]:
        """Return the texts that a variable may hold, or only GAP if its value is unknown."""
        value = self.values.get(name)
        if value is None:
            return (GAP,)
        return (value,) if isinstance(value, str) else value

    def expand_word(self, template: str) -> list[str]:
        """Fill in the variables of a string that names a source, a macro or a GPU. In any other, mark them unknown.

        That way a faulty flag or path is reported where it is written, and not again wherever it is used.
        """
        if kind_of(template) in COMPILED or re.search(r"^-D|(?:sm|compute)_\$", template):
            return self.expand(template)
        return [VARIABLE_REFERENCE.sub(GAP, template)]

    def rebind(self, name: str, new: WordHolder, *, keeps_old: Truth = False) -> None:
        """Let `new` stand for a variable after an assignment. `keeps_old` tells whether its old contents stay."""
        if not self.reach.possible:
            return
        if not self.reach.certain and not keeps_old:
            keeps_old = None  # the assignment may not happen
        old = self.holders.get(name)
        if old and keeps_old is not False:
            old.is_used = True
            reach = ALWAYS.only_if(keeps_old, self.reach.doubt or f"{name} is changed")
            self._uses.append(_HolderUse(old, reach, owners=[new]))
        self.holders[name] = new

    def add_use(self, holder: WordHolder | None, position: WordPosition) -> None:
        """Record that a variable or function is used at `position`, so the flags and paths in it count as used too."""
        if holder and holder is not position.holder:
            holder.is_used = True
            reach = position.reach.limited_by(self.reach)
            self._uses.append(_HolderUse(holder, reach, self._owners(position)))

    def add_word(self, word: Word, position: WordPosition) -> None:
        """Record a flag, path or other string of the current statement, with how surely the build gets to it."""
        reach = position.reach.limited_by(self.reach)
        word = word._replace(reach=reach, context=position.context, fallback=position.fallback)
        self._words.append((word, self._owners(position)))

    def _owners(self, position: WordPosition) -> list[WordHolder]:
        """Return the enclosing function and the variable assigned to. The code there counts only if they are used."""
        return [holder for holder in (self.function, position.holder) if holder]

    def finish(self) -> list[Word]:
        """Return all the recorded strings, each with how surely the build uses it, now that every use is known."""
        self._settle_holders()
        words = []
        for word, owners in self._words:
            reach = _limited_by_owners(word.reach, owners)
            words.append(word._replace(reach=reach, fallback=word.fallback or not reach.certain))
        return words

    def _settle_holders(self) -> None:
        """Work out how surely each variable and function is used: as its surest use, which may depend on others."""
        uses_by_owner = defaultdict(list)
        for use in self._uses:
            for owner in use.owners:
                uses_by_owner[owner].append(use)
        # A holder's reach rises at most twice, so each use is looked at only a few times.
        waiting = list(self._uses)
        while waiting:
            use = waiting.pop()
            reach = _limited_by_owners(use.reach, use.owners)
            if reach.level > use.holder.reach.level:
                use.holder.reach = reach
                waiting += uses_by_owner[use.holder]


def _limited_by_owners(reach: Reach, owners: list[WordHolder]) -> Reach:
    """Return how surely code is used: as `reach`, but no more surely than its function and variable, `owners`."""
    for owner in owners:
        owner_reach = owner.reach if owner.is_used else owner.reach_if_unused
        reach = owner_reach.limited_by(reach)
    return reach
