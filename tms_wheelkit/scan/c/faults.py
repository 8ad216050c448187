"""What is wrong on aarch64 in C text: x86 intrinsics, x86 assembly, and plain `char` taken to be signed."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault

_INTRINSIC = re.compile(x86.INTRINSIC)
_TYPE = re.compile(x86.TYPE)
_CALL = re.compile(r"\s*\(")
_TYPE_BEFORE = re.compile(
    r"(?<!\w)(?!(?:return|else|do|case|throw|co_\w+|sizeof|and|or|not|xor)$)\w+$|\b(?:void|char) *\*$"
)
_KEYWORD_BEFORE = re.compile(r"\b(?:struct|union|class|using)$")
_ENDS_TYPEDEF = re.compile(r"\s*(?:;|__attribute__[^;=]*\)\s*;)")
_BODY = re.compile(r"\)\s*(?:noexcept\s*)?\{")
_ASSIGNED = re.compile(r"\s*=(?!=)")


def intrinsics_among(words: Iterable[str]) -> set[str]:
    return {word for word in words if word[0] == "_" and _INTRINSIC.fullmatch(word)}


def is_called(source: CText, end: int) -> bool:
    return bool(_CALL.match(source.code, end))


def intrinsic_role(
    source: CText, offset: int, name: str, *, in_macro: bool
) -> Literal["use", "definition"] | None:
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


def intrinsic_fault(source: CText, offset: int, name: str) -> Fault:
    message = f"uses {name}, which only x86 compilers have"
    return Fault("x86-intrinsic", source.path, source.line(offset), name, message, advice.for_intrinsic(name))


_KEYWORDS = {"asm", "__asm", "__asm__", "_asm"}
_TARGET_KEYWORDS = {"target", "__target__", "target_clones"}
_OPENING = re.compile(r"\w+(?:\s+\w+){0,3}\s*\(")
_MICROSOFT = re.compile(rf"_?_asm(?:\s*\{{\s*|[ \t]+)({x86.MNEMONIC}|mov|push|nop)\b", re.IGNORECASE)
_INSTRUCTION = re.compile(rf"(?:^|[;\n:{{])\s*({x86.MNEMONIC})(?![\w.:]|\(#)", re.IGNORECASE)
_REGISTER = re.compile(rf"%({x86.REGISTER}|[fg]s(?=:))\b")
# "d" is left out: in PTX it means a double.
_CONSTRAINT = re.compile(rf"[=+&]*[abcAD]|[=+&]+S|%?{x86.REGISTER}")
_FILE_INSTRUCTION = re.compile(
    rf"^[ \t]*(?:\w+:[ \t]*)?([a-z]\w*)[ \t][^\n;#]*?\b{x86.REGISTER}\b", re.MULTILINE | re.IGNORECASE
)
_TARGET_BEFORE = re.compile(r"(?:__attribute__\s*\(\s*\((?:.*,)?|gnu::|pragma\s+GCC)$")
_INLINE_FUNCTION = re.compile(
    r"(?i:inline)[^;{}()]*?(\w+)\s*\([^;{}]*\)[^;{}]*\{(?:[^{}]|\{[^{}]*\})*+(?:\{[^{}]*+)*\Z"
)
_STARTS_STATEMENT = re.compile(r"\b(?:else|do|define \w+)$")
_LOOK_BACK = 1500


def assembly_faults(source: CText, is_used: Callable[[str], bool]) -> Iterator[tuple[int, Fault]]:
    if source.kind == "assembly":
        yield from _in_assembly_file(source)
        return
    for offset, _ in source.find(_KEYWORDS & source.words):
        if subject := _x86_part(source, offset):
            fault = _assembly_fault(source, offset, subject)
            # The compiler drops an inline function that nothing calls, before the assembler can object.
            inline = _INLINE_FUNCTION.search(source.code, max(0, offset - _LOOK_BACK), offset)
            if inline and not is_used(inline[1]):
                fault = fault._replace(
                    fatal=False, message=f"{fault.message}, in a function that nothing calls"
                )
            yield offset, fault
    for offset, name in source.find(_TARGET_KEYWORDS & source.words):
        if _TARGET_BEFORE.search(source.before(offset)):
            yield from _target_faults(source, offset, offset + len(name))


def _assembly_fault(source: CText, offset: int, subject: str) -> Fault:
    message = f"holds x86 assembly ({subject})"
    return Fault(
        "x86-assembly", source.path, source.line(offset), subject, message, advice.for_assembly(subject)
    )


def _x86_part(source: CText, offset: int) -> str | None:
    """The instruction, register or constraint that gives an `asm` statement away."""
    if microsoft := _MICROSOFT.match(source.code, offset):
        return microsoft[1].lower()
    opening = _OPENING.match(source.code, offset)
    if not opening:
        return None
    start, end = opening.end(), source.closing(opening.end() - 1)
    colon = source.code.find(":", start, end)
    template = "".join(text for _, text in source.strings(start, end if colon < 0 else colon))
    template = template.replace("\\n", "\n").replace("\\t", " ")
    # `int x asm("lock")` names a symbol; only a register's name can be wrong there.
    before = source.before(offset)
    if (before[-1:].isalnum() or before.endswith(("_", "]"))) and not _STARTS_STATEMENT.search(before):
        return template.lstrip("%") if re.fullmatch(f"%?{x86.REGISTER}", template) else None
    if found := _INSTRUCTION.search(template) or _REGISTER.search(template):
        return found[1].lower()
    operands = (text for _, text in source.strings(colon, end)) if colon >= 0 else ()
    return next((f'"{text}"' for text in operands if _CONSTRAINT.fullmatch(text)), None)


def _in_assembly_file(source: CText) -> Iterator[tuple[int, Fault]]:
    """The first x86 instruction after each directive."""
    starts = [0, *(directive.end for directive in source.directives)]
    ends = [*(directive.start for directive in source.directives), len(source.code)]
    for start, end in zip(starts, ends, strict=True):
        if match := _FILE_INSTRUCTION.search(source.code, start, end):
            fault = _assembly_fault(source, match.start(1), match[1].lower())
            yield match.start(1), fault._replace(fix="build this file only when the target is x86_64")


def _target_faults(source: CText, offset: int, end: int) -> Iterator[tuple[int, Fault]]:
    line_end = source.code.find("\n", end)
    stop = source.code.find(")", end, line_end)
    names = (
        name.strip()
        for _, text in source.strings(end, max(stop, end) if stop > 0 else line_end)
        for name in text.split(",")
    )
    # aarch64 has an extension named aes too.
    if name := next((name for name in names if x86.is_target(name) and name != "aes"), None):
        message = f"asks the compiler for the x86 feature {name}"
        yield offset, Fault("x86-flag", source.path, source.line(offset), name, message, advice.FOR_TARGET)


_NEGATIVE = r"-\s*(?:[1-9]|0[xX]0*[1-9a-fA-F])\w*+(?!\.)"
# Each pattern starts with a literal, which makes the search fast.
_CHAR = r"char\b(?<!\wchar)"
_DECLARATION = re.compile(
    rf"{_CHAR}(?:\s+const)?\s*&?(\*?)\s*(?:const\s+|\w*restrict\w*\s+)?(\w+)\s*(?=(\[)|[=;,){{])"
)
_BRACES = re.compile(
    rf"{_CHAR}(?:((?:\s*,\s*\w+)?\s*>)|\s+const)?\s*(?:\w+\s*)?(?:\[[^\]]*\]\s*)*(?:=\s*)?\{{"
)
# In a map or a pair, or in the body of a template's class, the numbers are of other types.
_SEQUENCE = re.compile(r"(?i:vector|array|deque|list|set|span|string)\s*<(?:\s*const)?$")
_IN_BRACES = re.compile(rf"[(){{}};]|(?<=[{{,])\s*({_NEGATIVE})\s*(?=[,}}])")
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


def char_faults(source: CText) -> Iterator[tuple[int, Fault]]:
    for match in _ASSERTION.finditer(source.code):
        yield (
            match.start(),
            _char_fault(source, match.start(), "char", "asserts that char is signed")._replace(fatal=True),
        )
    if "char" not in source.words:
        return
    for offset in _negative_elements(source):
        # C converts silently. C++ refuses to narrow between braces.
        yield offset, _char_fault(source, offset, "char", _STORES)._replace(fatal_in=("c++", "cuda"))
    for offset in _narrowed_into_vectors(source):
        fault = _char_fault(source, offset, "char", "narrows a char to the signed char of a CUDA vector type")
        yield offset, fault._replace(fatal_in=("cuda",), fix=advice.FOR_NARROWED_CHAR)
    for match in _DEVICE_INDEX.finditer(source.code):
        fault = _char_fault(source, match.start(), "char", "narrows a char to torch's signed device index")
        yield match.start(), fault._replace(fix=advice.FOR_NARROWED_CHAR)
    for offset, subject, message in _silent_faults(source):
        yield offset, _char_fault(source, offset, subject, message)


def _negative_elements(source: CText) -> Iterator[int]:
    """The first in each list of chars. A call's arguments are no elements."""
    read_to = 0
    for opening in _plain(source, _BRACES):
        if opening.end() <= read_to or (opening[1] and not _SEQUENCE.search(source.before(opening.start()))):
            continue
        braces = parentheses = 0
        for mark in _IN_BRACES.finditer(source.code, opening.end()):
            read_to = mark.end()
            if mark[1] and not parentheses:
                yield mark.start(1)
                break
            braces += (mark[0] == "{") - (mark[0] == "}")
            parentheses += (mark[0] == "(") - (mark[0] == ")")
            if braces < 0 or mark[0] == ";":
                break


def _char_fault(source: CText, offset: int, subject: str, message: str) -> Fault:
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
