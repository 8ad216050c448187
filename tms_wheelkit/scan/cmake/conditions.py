"""The truth of a CMake `if`, for Linux on aarch64."""

import operator
import re
import warnings
from collections.abc import Sequence

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.cmake.syntax import Argument
from tms_wheelkit.scan.cmake.variables import Variables, is_true
from tms_wheelkit.scan.reach import Truth, all_of, any_of, negated
from tms_wheelkit.scan.words import GAP

_UNARY = re.compile(r"DEFINED|EXISTS|COMMAND|POLICY|TARGET|TEST|IS_[A-Z]+")
_BINARY = re.compile(
    r"MATCHES|IN_LIST|IS_NEWER_THAN|(?:STR|VERSION_|PATH_)?(?:EQUAL|(?:LESS|GREATER)(?:_EQUAL)?)"
)
_NUMERIC = {
    "EQUAL": operator.eq,
    "LESS": operator.lt,
    "GREATER": operator.gt,
    "LESS_EQUAL": operator.le,
    "GREATER_EQUAL": operator.ge,
}
_CONSTANT = re.compile(r"ON|OFF|YES|NO|TRUE|FALSE|Y|N|IGNORE|[\w-]*NOTFOUND|[\d.]*", re.IGNORECASE)


def evaluate(arguments: Sequence[Argument], variables: Variables) -> Truth:
    try:
        return _Condition(arguments, variables).either()
    except IndexError:
        return None


class _Condition:
    def __init__(self, arguments: Sequence[Argument], variables: Variables) -> None:
        self._variables = variables
        self._rest = [one._replace(text=variables.text(one.text)) for one in reversed(arguments)]

    def _take(self, pattern: str | re.Pattern[str]) -> str | None:
        rest = self._rest
        if rest and not rest[-1].quoted and re.fullmatch(pattern, rest[-1].text):
            return rest.pop().text
        return None

    def either(self) -> Truth:
        # CMake gives AND and OR one precedence, from left to right.
        truth = self._single()
        while word := self._take("AND|OR"):
            truth = (all_of if word == "AND" else any_of)((truth, self._single()))
        return truth

    def _single(self) -> Truth:
        if self._take("NOT"):
            return negated(self._single())
        if self._take(r"\("):
            truth = self.either()
            self._rest.pop()
            return truth
        if test := self._take(_UNARY):
            name = self._rest.pop().text
            text = self._variables.get(name).text if test == "DEFINED" else GAP
            return None if text == GAP else text is not None
        left = self._rest.pop()
        if test := self._take(_BINARY):
            return self._compare(left, test, self._rest.pop())
        if _CONSTANT.fullmatch(left.text):
            return is_true(left.text)
        if GAP in left.text:
            return None
        text = "" if left.quoted else self._variables.get(left.text).text or ""
        return None if GAP in text else is_true(text)

    def _operand(self, argument: Argument, *, likely_literal: bool) -> str:
        """A bare word is a variable if there is one of that name."""
        if argument.quoted or not argument.text.isidentifier():
            return argument.text
        text = self._variables.get(argument.text).text
        never_set = text == GAP and argument.text not in self._variables.values
        is_answer = argument.text in ("aarch64", "Linux", "GNU", "Release")
        return argument.text if text is None or (never_set and (likely_literal or is_answer)) else text

    def _compare(self, first: Argument, test: str, second: Argument) -> Truth:
        left = self._operand(first, likely_literal=False)
        right = second.text if test == "MATCHES" else self._operand(second, likely_literal=test != "IN_LIST")
        if GAP in left or GAP in right:
            # Whatever is compared with x86's name is the processor's.
            named = test in ("MATCHES", "STREQUAL") and any(map(x86.names_only_x86, (left, right)))
            return False if named else None
        if test == "MATCHES":
            return matches(right, left)
        if test == "STREQUAL":
            return left == right
        if test == "IN_LIST":
            return left in right.split(";")
        if test in _NUMERIC and left.isdecimal() and right.isdecimal():
            return bool(_NUMERIC[test](int(left), int(right)))
        return None


def matches(pattern: str, text: str) -> Truth:
    try:
        with warnings.catch_warnings(action="ignore"):
            return bool(re.search(pattern.replace("\\\\", "\\"), text))
    except re.error:
        return None
