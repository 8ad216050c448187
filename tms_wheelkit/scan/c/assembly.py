"""x86 assembly, inline or in files of its own, and functions compiled for an x86 feature."""

import re
from collections.abc import Callable, Iterator

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault

KEYWORDS = {"asm", "__asm", "__asm__", "_asm"}
TARGET_KEYWORDS = {"target", "__target__", "target_clones"}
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


def faults(source: CText, is_used: Callable[[str], bool]) -> Iterator[tuple[int, Fault]]:
    if source.kind == "assembly":
        yield from _in_assembly_file(source)
        return
    for offset, _ in source.find(KEYWORDS & source.words):
        if subject := _x86_part(source, offset):
            fault = _fault(source, offset, subject)
            # The compiler drops an inline function that nothing calls, before the assembler can object.
            inline = _INLINE_FUNCTION.search(source.code, max(0, offset - _LOOK_BACK), offset)
            if inline and not is_used(inline[1]):
                fault = fault._replace(
                    fatal=False, message=f"{fault.message}, in a function that nothing calls"
                )
            yield offset, fault
    for offset, name in source.find(TARGET_KEYWORDS & source.words):
        if _TARGET_BEFORE.search(source.before(offset)):
            yield from _target_faults(source, offset, offset + len(name))


def _fault(source: CText, offset: int, subject: str) -> Fault:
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
            fault = _fault(source, match.start(1), match[1].lower())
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
