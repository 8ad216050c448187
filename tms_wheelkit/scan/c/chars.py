"""Code that takes plain `char` to be signed. On aarch64 Linux it is unsigned."""

import re
from collections.abc import Iterator

from tms_wheelkit.scan import advice
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault

_NEGATIVE = r"-\s*(?:[1-9]|0[xX]0*[1-9a-fA-F])\w*"
# Each pattern starts with its literal, which makes the search fast.
_CHAR = r"char\b(?<!\wchar)"
_DECLARATION = re.compile(rf"{_CHAR}(?:\s+const)?\s+(\w+)\s*(?=[=;,){{])")
_BRACES = re.compile(
    rf"{_CHAR}(?:(?:\s*,\s*\w+)?\s*>|\s+const)?\s*(?:\w+\s*)?(?:\[[^\]]*\]\s*)*(?:=\s*)?\{{([^;]*)"
)
_NEGATIVE_ELEMENT = re.compile(rf"(?:^|[{{,])\s*({_NEGATIVE})\s*(?=[,}}])")
_CAST_TEST = re.compile(
    rf"{_CHAR}\s*(?:\)\s*[\w.\[\]]+|>\s*\([^()]*\))\s*(?:<\s*0\b(?!\.)|[=!]=\s*{_NEGATIVE})"
)
_ASSERTION = re.compile(
    r"_assert\s*\(\s*(?:CHAR_MIN\s*(?:<\s*0|==\s*(?:SCHAR_MIN|-\s*128))|\(\s*char\s*\)\s*-\s*1\s*<\s*0"
    r"|(?:std::)?(?:is_signed(?:_v)?|numeric_limits)\s*<\s*char\s*>(?:::value|::is_signed)?)\s*[,)]"
)
_SIGNED_NAME = r"(?i:(?:\w+_)?(?:s?int_?8|[si]8|s(?:igned_?)?(?:byte|char))(?:_t)?)"
_ALIAS = re.compile(rf"typedef\s+char\s+({_SIGNED_NAME})\s*;|using\s+({_SIGNED_NAME})\s*=\s*char\s*;")
_HAS_SIGN = re.compile(r"\b(?:un)?signed(?:\s+(?:const|volatile))?$|(?:\bvector|__vector)$")
_SIGN_TEST = rf"(?:<\s*0\b(?!\.)|>=\s*0\b(?!\.)|(?:[=!]?=|[<>]=?)\s*(?:{_NEGATIVE}|EOF)\s*(?=[;,)&|?]))"
_ANY_SIGN_TEST = re.compile(_SIGN_TEST)
_USE = re.compile(rf"(?<![\w.>*])(?:(\w++)|\((\w++)\s*=[^=;][^;]{{0,80}}?\)\s*\))\s*({_SIGN_TEST})")
_SCOPE = 4000  # characters in which to look for a variable's uses
_BRACE = re.compile(r"[{}]")


def faults(source: CText) -> Iterator[tuple[int, Fault]]:
    def fault(offset: int, subject: str, message: str, fatal: bool = False) -> tuple[int, Fault]:
        message += "; plain char is unsigned on aarch64"
        return offset, Fault(
            "char-signedness", source.path, source.line(offset), subject, message, advice.FOR_CHAR, fatal
        )

    for match in _ASSERTION.finditer(source.code):
        yield fault(match.start(), "char", "asserts that char is signed", fatal=True)
    if "char" not in source.words:
        return
    if "typedef" in source.words or "using" in source.words:
        for match in _ALIAS.finditer(source.code):
            yield fault(match.start(), match[1] or match[2], "makes a signed type out of char")
    for match in _plain(source, _BRACES):
        if element := _NEGATIVE_ELEMENT.search(match[1]):
            # C converts silently. C++ refuses to narrow between braces.
            offset, found = fault(
                match.start(1) + element.start(1), "char", "puts a negative number in a char"
            )
            yield offset, found._replace(narrowing=True)
    for match in _plain(source, _CAST_TEST):
        yield fault(match.start(), "char", "tests a char for a negative value")
    for match in _plain(source, _DECLARATION):
        for offset, stores in _signed_uses(source, match[1], match.start(1)):
            yield fault(
                offset,
                match[1],
                "puts a negative number in a char" if stores else "tests a char for a negative value",
            )


def _plain(source: CText, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    return (
        match
        for match in pattern.finditer(source.code)
        if not _HAS_SIGN.search(source.before(match.start(), 24))
    )


def _signed_uses(source: CText, name: str, start: int) -> Iterator[tuple[int, bool]]:
    """Where a variable is given a negative value (True) or tested for one (False)."""
    scope = source.code[start : _scope_end(source.code, start + len(name))]
    if not _ANY_SIGN_TEST.search(scope):
        return
    for use in _USE.finditer(scope):
        if (use[1] or use[2]) != name:
            continue
        if re.search(
            rf"\b(?:int\w*|long|short|auto|float|double|\w+_t|signed char)\s+{name}\b", scope[: use.end()]
        ):
            return  # another variable has taken the name
        line = scope[: use.start()].rpartition("\n")[2] + scope[use.start() :].partition("\n")[0]
        # `c < 0 || c > 127` is right for either sign.
        if not re.search(rf"\b{name}\s*(?:>=?|<=?)\s*(?:[1-9]|0[xX]|')", line):
            yield start + use.start(), use[3].startswith("=") and not use[3].startswith("==")


def _scope_end(code: str, start: int) -> int:
    """The end of the block that declares a variable, or of the function that has it as a parameter."""
    next_mark = re.compile(r"[;{]").search(code, start, start + _SCOPE)
    head = code[start : next_mark.end()] if next_mark else ";"
    is_parameter = head.count(")") > head.count("(")
    if is_parameter and head.endswith(";"):
        return start
    depth = 0 if is_parameter else 1
    for brace in _BRACE.finditer(code, start, start + _SCOPE):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return start + _SCOPE
