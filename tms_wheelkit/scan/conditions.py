"""Evaluate a build file's conditions and simple expressions for aarch64 Linux, without running anything.

One evaluator serves Python, CMake, Make and Meson. It decides a condition from the architecture or system that
the condition names, and from variables that hold a plain value. Any other condition is undecided.
"""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.paths import names_other_system
from tms_wheelkit.scan.reach import GAP, Truth, all_of, any_of, negated

# A variable's value. A tuple means any one of these texts, and None means that the value is not known.
Value = str | tuple[str, ...] | None
_Values = Mapping[str, Value]
_Term = str | list["_Term"]  # a token, or the terms between a pair of brackets

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|\bnot in\b|\w+|[=!<>]=|[^\s.,]""")
_EQUALS = ("==", "!=", "STREQUAL", "EQUAL")
_COMPARISONS = (*_EQUALS, "in", "not in", "MATCHES", "startswith", "endswith", "contains")
_TEST_OPERATORS = (*_COMPARISONS, "not")
_FALSE_VALUE = re.compile(r"0?|OFF|NO?|FALSE|IGNORE|.*NOTFOUND", re.IGNORECASE)
_CONSTANTS = {"True": "1", "False": "", "None": "", "true": "1", "false": "", "TRUE": "1", "FALSE": ""}
# Dropping these names leaves `machine` of `platform.machine().lower()`, which is then looked up as a variable.
_IGNORED_NAMES = ("platform", "os", "uname", "lower", "strip", "host_machine", "target_machine")
_TARGET_NAMES = ("aarch64", "linux", "posix", "unix", "gnu", "gcc")
_OTHER_PLATFORM = re.compile(
    r"nt|(?:apple)?clang|intel(?:llvm)?|apple|ios|android|cygwin|msys|emscripten|xcode|\w*bsd", re.I
)
_NEGATIVE_NAME = re.compile(r"(?i)(?:^|_)(?:no[nt]?|disable\w*|without|or)_")


def evaluate_condition(condition: str, values: _Values) -> Truth:
    """Return whether a condition holds on aarch64 Linux, given the variables' values."""
    return _truth_of(_parse(condition), values)


def evaluate_expression(code: str, values: _Values) -> Value:
    """Return the text or texts that an expression stands for. A test gives "1" if true, and "" if false."""
    terms = _parse(code)
    text = _text_of(terms, values)
    if text is not None:
        return text
    if literals := _string_literals(terms):
        return tuple(literals)
    truth = _truth_of(terms, values)
    is_test = len(terms) <= 2 or any(term in _TEST_OPERATORS for term in terms)
    if truth is None or not is_test:
        return None
    return "1" if truth else ""


def names_other_platform(name: str) -> bool:
    """Return whether a name stands for x86, for a system other than Linux, or for a compiler other than GCC."""
    return x86.names_only_x86(name) or names_other_system(name) or bool(_OTHER_PLATFORM.fullmatch(name))


def regex_matches(pattern: str, text: str) -> Truth:
    """Return whether a build file's regex is found in `text`, ignoring case, or None if Python cannot compile it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(re.search(pattern.replace("\\\\", "\\"), text, re.IGNORECASE))
    except (re.error, OverflowError):
        return None


def _parse(code: str) -> list[_Term]:
    """Split a build file's condition into tokens, nested by its brackets. Dots and commas are dropped."""
    open_groups: list[list[_Term]] = [[]]
    for token in _TOKEN.findall(code):
        if token in "([{":
            group: list[_Term] = []
            open_groups[-1].append(group)
            open_groups.append(group)
        elif token not in ")]}":
            open_groups[-1].append(token)
        elif len(open_groups) > 1:
            open_groups.pop()
    return open_groups[0]


def _flatten(terms: Sequence[_Term]) -> list[str]:
    """Return the tokens of `terms`, without the nesting."""
    tokens = []
    for term in terms:
        if isinstance(term, str):
            tokens.append(term)
        else:
            tokens += _flatten(term)
    return tokens


def _string_literals(terms: Sequence[_Term]) -> list[str]:
    """Return the contents of the terms if all are string literals, and otherwise an empty list."""
    tokens = _flatten(terms)
    if all(token[0] in "\"'" for token in tokens):
        return [token[1:-1] for token in tokens]
    return []


def _text_of(terms: Sequence[_Term], values: _Values) -> str | None:
    """Return the text of a literal, a variable, or a call such as `platform.machine()`, or None if unknown."""
    match [term for term in terms if term and term not in _IGNORED_NAMES]:
        case [str(token)] if token[0] in "\"'":
            return token[1:-1]
        case [str(token)] if token.isdecimal():
            return token
        case [str(token)]:
            value = _CONSTANTS.get(token, values.get(token))
            return value if isinstance(value, str) else None
    return None


def _truth_of(terms: Sequence[_Term], values: _Values) -> Truth:
    """Evaluate a parsed condition, which may have `and`, `or`, `not` and brackets."""
    if "if" in terms:
        return None
    # CMake's AND and OR have the same precedence. Python's `and` binds more tightly than its `or`.
    for operators in (("or", "OR", "AND"), ("and",)):
        positions = [index for index, term in enumerate(terms) if term in operators]
        if not positions:
            continue
        truth = _truth_of(terms[: positions[0]], values)
        for position, end in itertools.pairwise([*positions, len(terms)]):
            combine = any_of if terms[position] in ("or", "OR") else all_of
            truth = combine((truth, _truth_of(terms[position + 1 : end], values)))
        return truth
    match terms:
        case ["not" | "NOT", *rest]:
            return negated(_truth_of(rest, values))
        case [list(group)]:
            return _truth_of(group, values) if group else None
        case ["any", [_, "in" | "==", *_, "for", _, "in", list(names)]]:
            return _names_the_target(_string_literals(names), is_pattern=True)
        case ["re", "match" | "search", [str(pattern), *_]]:
            return _names_the_target(_string_literals([pattern]), is_pattern=True)
    return _truth_of_operand(terms, values)


def _truth_of_operand(terms: Sequence[_Term], values: _Values) -> Truth:
    """Evaluate one comparison, variable or call."""
    for index, term in enumerate(terms):
        if term in _COMPARISONS:
            truth = _compare(terms[:index], str(term), terms[index + 1 :], values)
            return negated(truth) if term in ("!=", "not in") else truth
    text = _text_of(terms, values)
    if text is not None:
        return None if GAP in text else not _FALSE_VALUE.fullmatch(text)
    tokens = _flatten(terms)
    if len(tokens) == 1 and not _NEGATIVE_NAME.search(tokens[0]):
        # IS_X86, is_windows() and MSVC are false by their names alone.
        return False if names_other_platform(tokens[0]) else None
    return False if x86.probe_needs_x86(" ".join(tokens)) else None


def _compare(left: Sequence[_Term], operator: str, right: Sequence[_Term], values: _Values) -> Truth:
    """Return whether one side of a comparison matches a string on the other. The caller negates for `!=`."""
    is_pattern = operator not in _EQUALS
    if _string_literals(left) and not _string_literals(right):
        left, right = right, left
    elif operator in ("in", "not in"):
        is_pattern = False
        choices = values.get("".join(_flatten(right)))
        if isinstance(choices, tuple):
            right = [f"'{text}'" for text in choices]
    texts = _string_literals(right)
    if not texts or GAP in "".join(texts):
        return None
    subject = _text_of(left, values)
    if subject is None or GAP in subject:
        return _names_the_target(texts, is_pattern=is_pattern)
    if is_pattern:
        return any_of(regex_matches(text, subject) for text in texts)
    return any(text.lower() == subject.lower() for text in texts)


def _names_the_target(texts: Sequence[str], *, is_pattern: bool) -> Truth:
    """Return True if a text names aarch64, Linux or GCC, False if they name other platforms, and otherwise None.

    This decides a comparison of an unknown value with `texts`. A value that is compared with the name of an
    architecture or system is assumed to hold the target's.
    """
    for text, name in itertools.product(texts, _TARGET_NAMES):
        if text.lower() == name:
            return True
        if is_pattern and len(text) > 3 and name[:4] in text.lower() and regex_matches(text, name):
            return True
    if x86.names_only_x86(" ".join(texts)) or (texts and all(map(names_other_platform, texts))):
        return False
    return None
