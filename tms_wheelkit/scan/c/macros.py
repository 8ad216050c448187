"""Track what each macro may be defined as during a compilation, and evaluate `#if` conditions from that."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.reach import Fault, Truth, all_of, any_of


class Suspect(NamedTuple):
    """A place in the code that has a fault, or that names a macro which may expand to one."""

    fault: Fault | None
    name: str | None = None  # if this name is defined, its definition counts in place of `fault`
    is_called: bool = True  # whether arguments follow the name, as a function-like macro needs
    argument_of: tuple[str, int] | None = None  # a macro that may drop this code, and which argument it is in
    certain_only: bool = False  # report the fault only if it is surely reached


@dataclass(frozen=True)
class Macro:
    """One definition of a macro."""

    body: str | None  # None if it is not known
    parameters: tuple[str, ...] | None = None  # None for an object-like macro
    suspects: tuple[Suspect, ...] = ()  # those in its body


# All the definitions that a name may have at one point. None among them means that it may be undefined.
Definitions = frozenset[Macro | None]
UNDEFINED: Definitions = frozenset({None})
DEFINED: Definitions = frozenset({Macro(None)})
UNKNOWN = UNDEFINED | DEFINED
# The definitions of some names. None means that a name is still as it was when the compilation began.
Snapshot = dict[str, Definitions | None]


def defined_as(body: str | None) -> Definitions:
    """Return the definitions of an object-like macro that surely has this body."""
    return frozenset({Macro(body)})


def is_defined(definitions: Definitions) -> Truth:
    """Return whether a macro is defined, or None if it may or may not be."""
    if None not in definitions:
        return True
    return False if len(definitions) == 1 else None


class MacroTable:
    """The macros of one compilation.

    Each read and write logs the name's old value. With the log, a branch can be undone, and a header's effect
    can be recorded and replayed.
    """

    def __init__(self, initial: Callable[[str], Definitions], predefined: Mapping[str, Definitions]) -> None:
        self._initial = initial  # gives the definitions of a name that has not been set
        self._values: Snapshot = dict(predefined)
        self._log: list[tuple[str, Definitions | None]] = []

    def get(self, name: str) -> Definitions:
        """Return what a name may be defined as now."""
        value = self._values.get(name)
        self._log.append((name, value))
        return value or self._initial(name)

    def set(self, name: str, definitions: Definitions) -> None:
        """Define or undefine a name."""
        self._log.append((name, self._values.get(name)))
        self._values[name] = definitions

    def mark(self) -> int:
        """Return the current position in the log of macro reads and writes, for `touched_since` and `undo`."""
        return len(self._log)

    def touched_since(self, mark: int) -> tuple[Snapshot, Snapshot]:
        """Return the names that were read or written since `mark`, as they were then and as they are now."""
        before = dict(reversed(self._log[mark:]))  # reversed, so that each name's oldest value wins
        self._log[mark:] = before.items()
        after = dict(zip(before, map(self._values.get, before), strict=True))
        return before, after

    def matches(self, snapshot: Snapshot) -> bool:
        """Return whether every name in a snapshot has that value now."""
        return list(map(self._values.get, snapshot)) == list(snapshot.values())

    def replay(self, before: Snapshot, after: Snapshot) -> None:
        """Repeat the reads and writes that `touched_since` recorded."""
        self._log += before.items()
        self._values.update(after)

    def undo(self, mark: int) -> Snapshot:
        """Restore the macros to their state at `mark`, and return the changes that were undone."""
        before, after = self.touched_since(mark)
        self._values.update(before)
        return {name: value for name, value in after.items() if value is not before[name]}

    def merge(self, branches: Sequence[Snapshot]) -> None:
        """Give each name every definition that it may have after any one of these branches."""
        changed: set[str] = set()
        for name in changed.union(*branches):
            old = self.get(name)
            new: Definitions = frozenset().union(*(branch.get(name) or old for branch in branches))
            if new != old:
                self.set(name, new)


_Number = int | None  # None if it is not known
_UNKNOWN_TOKEN = "@"
_TOKEN = re.compile(
    r"""__has_include(?:_next)?\s*\(\s*[<"][^>"]*[>"]\s*\)|\w+|'[^']*'|&&|\|\||<<|>>|[<>=!]=|##|\S"""
)
_ALIASES = {"and": "&&", "or": "||", "not": "!", "not_eq": "!=", "true": "1", "false": "0"}
_MOST_EXPANSIONS = 2000
_LONGEST_ALIAS_CHAIN = 8
# Each binary operator has its precedence and its function. As in C, division rounds toward zero.
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (3, operator.or_),
    "^": (4, operator.xor),
    "&": (5, operator.and_),
    "==": (6, operator.eq),
    "!=": (6, operator.ne),
    "<": (7, operator.lt),
    ">": (7, operator.gt),
    "<=": (7, operator.le),
    ">=": (7, operator.ge),
    "<<": (8, lambda a, b: a << min(b, 64)),
    ">>": (8, operator.rshift),
    "+": (9, operator.add),
    "-": (9, operator.sub),
    "*": (10, operator.mul),
    "/": (10, lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)),
    "%": (10, lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1)),
}
_PRECEDENCE = {"||": 1, "&&": 2} | {symbol: rank for symbol, (rank, _) in _BINARY.items()}
_UNARY: dict[str, Callable[[int], int]] = {"!": operator.not_, "-": operator.neg, "+": int, "~": operator.inv}


def evaluate(
    condition: str, lookup: Callable[[str], Definitions], has_header: Callable[[str], Truth]
) -> Truth:
    """Return whether the condition of an `#if` holds, or None if that cannot be decided."""
    try:
        expanded = _MacroExpander(lookup, has_header).expand(_tokenize(condition), active=frozenset())
        return _evaluate_tokens(tuple(expanded))
    except (ValueError, IndexError, RecursionError):  # it is malformed or too complex
        return None


@lru_cache(maxsize=65536)
def _tokenize(text: str) -> tuple[str, ...]:
    """Split a condition or a macro's body into tokens, with C++'s `and`, `true` and the like as C spells them."""
    return tuple(_ALIASES.get(token, token) for token in _TOKEN.findall(text))


def _token_for(truth: Truth) -> str:
    """Return "1", "0" or the token for an unknown value."""
    return _UNKNOWN_TOKEN if truth is None else str(int(truth))


class _MacroExpander:
    """Expands the macros in one condition.

    In its methods, `active` has the macros that are being expanded, which C does not expand again. `rest` has the
    tokens that are still to be read, in reverse order.
    """

    def __init__(self, lookup: Callable[[str], Definitions], has_header: Callable[[str], Truth]) -> None:
        self._lookup = lookup
        self._has_header = has_header
        self._expansions = 0

    def expand(self, tokens: tuple[str, ...], active: frozenset[str]) -> list[str]:
        """Return the tokens with every name replaced, so that only numbers, operators and unknowns are left."""
        result: list[str] = []
        rest = list(reversed(tokens))
        while rest:
            token = rest.pop()
            if token == "defined":
                name = _pop_arguments(rest)[0][0] if rest[-1] == "(" else rest.pop()
                result.append(_token_for(is_defined(self._lookup(name))))
            elif token.startswith("__has_include") and token.endswith(")"):
                header = re.split('[<">]', token)[1].strip()
                result.append(_token_for(self._has_header(header)))
            elif token.isidentifier():
                result += self._expand_name(token, rest, active)
            else:
                result.append(token)
        return result

    def _expand_name(self, name: str, rest: list[str], active: frozenset[str]) -> list[str]:
        """Expand a name with any arguments that follow it. The result is unknown unless all its definitions agree."""
        self._expansions += 1
        if self._expansions > _MOST_EXPANSIONS:
            raise ValueError(name)
        arguments = _pop_arguments(rest) if rest and rest[-1] == "(" else None
        if name == "__has_builtin" and arguments and re.fullmatch(x86.FUNCTION, "".join(arguments[0])):
            return ["0"]
        definitions = self._lookup(name)
        if name in active:
            return ["0"]
        # Comparing the expansions of several long definitions takes exponential time, and seldom decides anything.
        if len(definitions) > 1 and any(macro and not (macro.body or "").isalnum() for macro in definitions):
            return [_UNKNOWN_TOKEN]
        results = {tuple(self._expand_macro(name, macro, arguments, active)) for macro in definitions}
        return list(results.pop()) if len(results) == 1 else [_UNKNOWN_TOKEN]

    def _expand_macro(
        self, name: str, macro: Macro | None, arguments: list[list[str]] | None, active: frozenset[str]
    ) -> list[str]:
        """Expand a name by one of its definitions. As in C, a name that is not defined counts as 0."""
        if macro is None:
            return ["0" if arguments is None else _UNKNOWN_TOKEN]
        if macro.body is None:
            return [_UNKNOWN_TOKEN]
        body = _tokenize(macro.body)
        if macro.parameters is not None:
            if arguments is None:
                return ["0"]
            body = self._substitute(body, dict(zip(macro.parameters, arguments, strict=False)), active)
        elif arguments is not None:  # it may be another name for a function-like macro, so put the call back
            body += _as_call(arguments)
        return self.expand(body, active | {name})

    def _substitute(
        self, body: tuple[str, ...], arguments: dict[str, list[str]], active: frozenset[str]
    ) -> tuple[str, ...]:
        """Return a macro's body with arguments in place of its parameters, and the two sides of each ## joined."""
        result: list[str] = []
        for index, token in enumerate(body):
            if token == "##":
                continue
            replacement = arguments.get(token, [token])
            if index and body[index - 1] == "##":
                pasted = "".join(result[-1:] + replacement[:1])
                result[-1:] = [pasted, *replacement[1:]]
            elif token in arguments and "(" in replacement:  # it may call the macro that is being expanded
                result += self.expand(tuple(replacement), active)
            elif token in arguments and body[index + 1 : index + 2] != ("##",):
                result += map(self._resolve_alias, replacement)
            else:
                result += replacement
        return tuple(result)

    def _resolve_alias(self, token: str) -> str:
        """Follow a macro that stands for one other name. This is done early, since an inner macro may paste it."""
        for _ in range(_LONGEST_ALIAS_CHAIN):
            if not token.isidentifier():
                break
            macro, *others = self._lookup(token)
            if others or not macro or macro.parameters is not None:
                break
            if not macro.body or not macro.body.isidentifier():
                break
            token = macro.body
        return token


def _pop_arguments(rest: list[str]) -> list[list[str]]:
    """Remove a parenthesized argument list from `rest`, which is in reverse order. Return each argument's tokens."""
    rest.pop()
    arguments: list[list[str]] = [[]]
    depth = 0
    while True:
        token = rest.pop()
        if token == ")" and not depth:
            return arguments
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        if token == "," and not depth:
            arguments.append([])
        else:
            arguments[-1].append(token)


def _as_call(arguments: list[list[str]]) -> tuple[str, ...]:
    """Return the tokens of an argument list, with its parentheses and commas."""
    tokens = []
    for argument in arguments:
        tokens += [*argument, ","]
    return ("(", *tokens[:-1], ")")


@lru_cache(maxsize=65536)
def _evaluate_tokens(tokens: tuple[str, ...]) -> Truth:
    """Evaluate a condition in which no macro is left."""
    # Each _parse function pops its tokens off this list. The empty string marks the end.
    rest = ["", *reversed(tokens)]
    value = _parse_conditional(rest)
    return _to_truth(value) if rest == [""] else None


def _to_truth(value: _Number) -> Truth:
    return None if value is None else bool(value)


def _parse_conditional(rest: list[str]) -> _Number:
    """Evaluate an expression, which may be `a ? b : c`."""
    test = _parse_binary(rest, lowest_precedence=1)
    if rest[-1] != "?":
        return test
    rest.pop()
    if_true = _parse_conditional(rest)
    _expect(rest, ":")
    if_false = _parse_conditional(rest)
    if test is None:
        return if_true if if_true == if_false else None
    return if_true if test else if_false


def _parse_binary(rest: list[str], lowest_precedence: int) -> _Number:
    """Evaluate operands and the binary operators between them, up to one that binds less tightly than given."""
    left = _parse_operand(rest)
    while _PRECEDENCE.get(rest[-1], 0) >= lowest_precedence:
        symbol = rest.pop()
        right = _parse_binary(rest, _PRECEDENCE[symbol] + 1)
        if symbol == "&&":
            left = all_of((_to_truth(left), _to_truth(right)))
        elif symbol == "||":
            left = any_of((_to_truth(left), _to_truth(right)))
        elif left is None or right is None or (symbol in ("/", "%") and right == 0):
            left = None
        else:
            _, function = _BINARY[symbol]
            left = function(left, right)
    return left


def _parse_operand(rest: list[str]) -> _Number:
    """Evaluate a number, an expression in parentheses, or a unary operator with its operand."""
    token = rest.pop()
    if token == "(":
        value = _parse_conditional(rest)
        _expect(rest, ")")
        return value
    if token in _UNARY:
        value = _parse_operand(rest)
        return None if value is None else _UNARY[token](int(value))
    if token == _UNKNOWN_TOKEN or token.startswith("'"):
        return None
    digits = token.rstrip("uUlL")
    is_octal = digits.isdigit() and digits.startswith("0")
    return int(digits, 8 if is_octal else 0)


def _expect(rest: list[str], token: str) -> None:
    """Remove the next token, and raise ValueError unless it is `token`."""
    if rest.pop() != token:
        raise ValueError(token)
