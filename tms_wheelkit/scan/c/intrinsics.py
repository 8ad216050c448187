"""Uses of x86 intrinsics, told apart from a project's own definitions of the same names."""

import re
from collections.abc import Iterable
from typing import Literal

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault

_INTRINSIC = re.compile(x86.INTRINSIC)
_TYPE = re.compile(x86.TYPE)
_CALL = re.compile(r"\s*\(")
_TYPE_BEFORE = re.compile(
    r"(?<!\w)(?!(?:return|else|do|case|throw|co_return|sizeof)$)\w+$|\b(?:void|char) *\*$"
)
_KEYWORD_BEFORE = re.compile(r"\b(?:struct|union|class|using)$")
_ENDS_TYPEDEF = re.compile(r"\s*(?:;|__attribute__[^;=]*\)\s*;)")
_BODY = re.compile(r"\)\s*(?:noexcept\s*)?\{")
_ASSIGNED = re.compile(r"\s*=(?!=)")


def among(words: Iterable[str]) -> set[str]:
    return {word for word in words if word[0] == "_" and _INTRINSIC.fullmatch(word)}


def is_called(source: CText, end: int) -> bool:
    return bool(_CALL.match(source.code, end))


def role(source: CText, offset: int, name: str, *, in_macro: bool) -> Literal["use", "definition"] | None:
    """None for a member or variable that merely has an intrinsic's name."""
    before, end = source.before(offset), offset + len(name)
    if before.endswith((".", "->", "#")) or (before.endswith("::") and before[-3:-2].isalnum()):
        return None
    if in_macro:
        return None if source.code[end : end + 20].lstrip().startswith("##") else "use"
    if _TYPE.fullmatch(name):
        named = _KEYWORD_BEFORE.search(before) or (
            _ENDS_TYPEDEF.match(source.code, end) and before[-1:] != "="
        )
        return "definition" if named else "use"
    call = _CALL.match(source.code, end)
    if not call:
        if not name.startswith("_MM_"):
            return None
        return "definition" if _ASSIGNED.match(source.code, end) else "use"
    if before.endswith(("=", "(", ",")):
        return "use"
    has_body = _BODY.match(source.code, source.closing(call.end() - 1))
    return "definition" if has_body or _TYPE_BEFORE.search(before) else "use"


def fault(source: CText, offset: int, name: str) -> Fault:
    message = f"uses {name}, which only x86 compilers have"
    return Fault("x86-intrinsic", source.path, source.line(offset), name, message, advice.for_intrinsic(name))
