"""Code that takes plain `char` to be signed. On aarch64 Linux it is unsigned."""

import re
from collections import defaultdict
from collections.abc import Iterator

from tms_wheelkit.scan import advice
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault

_NEGATIVE = r"-\s*(?:[1-9]|0[xX]0*[1-9a-fA-F])\w*+(?!\.)"
# Each pattern starts with a literal, which makes the search fast.
_CHAR = r"char\b(?<!\wchar)"
_DECLARATION = re.compile(
    rf"{_CHAR}(?:\s+const)?\s*&?(\*?)\s*(?:const\s+|\w*restrict\w*\s+)?(\w+)\s*(?=(\[)|[=;,){{])"
)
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
_ALIASES = (
    re.compile(rf"typedef\s+char\s+({_SIGNED_NAME})\s*;"),
    re.compile(rf"using\s+({_SIGNED_NAME})\s*=\s*char\s*;"),
)
_HAS_SIGN = re.compile(r"\b(?:un)?signed(?:\s+(?:const|volatile))?$|\b_*vector$")
_SIGN_TEST = re.compile(
    rf"[<>=](?:(?<=<)\s*0\b(?!\.)|(?<=>)=\s*0\b(?!\.)|=?\s*(?:{_NEGATIVE}|EOF)\s*(?=[;,)&|?]))"
)
# What stands before such a test: `c`, `*p`, `p[i]`, or `(c = getc(file))`.
_TESTED = re.compile(r"(?:\((\w+)\s*=[^=].*\)\s*\)|(?<![\w.>])(\*?)(\w+)(\[[^\[\]]*\])?)\s*!?$")
_ARITHMETIC = re.compile(r"(?:[-+*/%^]|[^&]&|[^|]\||\w\))$")
_BOUNDED = re.compile(r"\b(\w+)(?:\[[^\]]*\])?\s*[<>]=?\s*(?:[1-9]|0[xX]|')")
_OTHER_VARIABLE = re.compile(r"\b(?:int\w*|long|short|auto|float|double|\w+_t|(?:un)?signed char)[\s*]+(\w+)")
# CUDA's char2 and its kin hold signed chars.
_VECTOR_BRACES = re.compile(r"char[1-4]\b(?<!\wchar\d)\s*(?:\w+\s*=?\s*)?\{([^{};]*)\}")
_DEVICE_INDEX = re.compile(r"Guard\s+\w+\s*\{\s*(?:\(\s*char\s*\)|static_cast\s*<\s*char\s*>)")
_SCOPE = 4000  # characters in which to look for a variable's uses
_BRACE = re.compile(r"[{}]")
_STATEMENT_MARK = re.compile(r"[;{]")
_STORES, _TESTS = "puts a negative number in a char", "tests a char for a negative value"


def faults(source: CText) -> Iterator[tuple[int, Fault]]:
    for match in _ASSERTION.finditer(source.code):
        yield (
            match.start(),
            _fault(source, match.start(), "char", "asserts that char is signed")._replace(fatal=True),
        )
    if "char" not in source.words:
        return
    for match in _plain(source, _BRACES):
        if element := _NEGATIVE_ELEMENT.search(match[1]):
            offset = match.start(1) + element.start(1)
            # C converts silently. C++ refuses to narrow between braces.
            yield offset, _fault(source, offset, "char", _STORES)._replace(fatal_in=("c++", "cuda"))
    for offset in _narrowed_into_vectors(source):
        fault = _fault(source, offset, "char", "narrows a char to the signed char of a CUDA vector type")
        yield offset, fault._replace(fatal_in=("cuda",), fix=advice.FOR_NARROWED_CHAR)
    for match in _DEVICE_INDEX.finditer(source.code):
        fault = _fault(source, match.start(), "char", "narrows a char to torch's signed device index")
        yield match.start(), fault._replace(fix=advice.FOR_NARROWED_CHAR)
    for offset, subject, message in _silent_faults(source):
        yield offset, _fault(source, offset, subject, message)


def _fault(source: CText, offset: int, subject: str, message: str) -> Fault:
    message += "; plain char is unsigned on aarch64"
    return Fault(
        "char-signedness", source.path, source.line(offset), subject, message, advice.FOR_CHAR, fatal=False
    )


def _plain(source: CText, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    return (
        match
        for match in pattern.finditer(source.code)
        if not _HAS_SIGN.search(source.before(match.start(), 24))
    )


def _narrowed_into_vectors(source: CText) -> Iterator[int]:
    for braces in _VECTOR_BRACES.finditer(source.code):
        elements = {element.strip() for element in braces[1].split(",")}
        for declared in _DECLARATION.finditer(source.code, max(0, braces.start() - _SCOPE), braces.start()):
            is_plain = not declared[1] and not _HAS_SIGN.search(source.before(declared.start(), 24))
            if (
                is_plain
                and declared[2] in elements
                and braces.start() < _scope_end(source.code, declared.end(2))
            ):
                yield braces.start()


def _silent_faults(source: CText) -> Iterator[tuple[int, str, str]]:
    """Code that compiles, and then does something else than on x86."""
    for alias in _ALIASES:
        yield from (
            (match.start(), match[1], "makes a signed type out of char")
            for match in alias.finditer(source.code)
        )
    yield from ((match.start(), "char", _TESTS) for match in _plain(source, _CAST_TEST))
    uses = _signed_uses(source)
    for declared in _plain(source, _DECLARATION) if uses else ():
        name, start = declared[2], declared.start(2)
        is_indexed = bool(declared[1] or declared[3])
        nearby = [use for use in uses.get((name, is_indexed), ()) if start < use[0] < start + _SCOPE]
        end = _scope_end(source.code, declared.end(2)) if nearby else start
        for offset, message in nearby:
            if offset < end and name not in _OTHER_VARIABLE.findall(source.code, start, offset):
                yield offset, name, message


def _signed_uses(source: CText) -> dict[tuple[str, bool], list[tuple[int, str]]]:
    """Where variables, or their elements (True), are given a negative value or tested for one."""
    uses = defaultdict(list)
    for test in _SIGN_TEST.finditer(source.code):
        before = source.before(test.start())
        tested = _TESTED.search(before)
        if not tested or _ARITHMETIC.search(before[: tested.start()].rstrip()):
            continue
        name = tested[1] or tested[3]
        line = before + source.code[test.start() : test.start() + 80].partition("\n")[0]
        # `c < 0 || c > 127` is right for either sign.
        if name not in _BOUNDED.findall(line):
            stores = test[0][0] == "=" and test[0][1] != "=" and not before.endswith("!")
            uses[name, bool(tested[2] or tested[4])].append((test.start(), _STORES if stores else _TESTS))
    return uses


def _scope_end(code: str, start: int) -> int:
    """The end of the block that declares a variable, or of the function that has it as a parameter."""
    mark = _STATEMENT_MARK.search(code, start, start + _SCOPE)
    head = code[start : mark.end()] if mark else ";"
    is_parameter = head.count(")") > head.count("(")
    if is_parameter and head.endswith(";"):
        return start
    depth = 0 if is_parameter else 1
    for brace in _BRACE.finditer(code, start, start + _SCOPE):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return start + _SCOPE
