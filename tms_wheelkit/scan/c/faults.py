"""Find what is wrong on aarch64 in C text: x86 intrinsics, assembly and paths, and `char` assumed to be signed.

Conditionals play no part here. Each fault is yielded with its offset, and `preprocess.py` decides if it is reached.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c.text import CText
from tms_wheelkit.scan.reach import Fault, Word
from tms_wheelkit.scan.word_faults import hard_coded_faults, may_name_platform


def fault_at(source: CText, offset: int, check: str, subject: str, *, message: str, fix: str) -> Fault:
    """Return a fatal fault on the line that holds `offset`."""
    return Fault(check, source.path, source.line_at(offset), subject, message=message, fix=fix)


def string_faults(source: CText) -> Iterator[tuple[int, Fault]]:
    """Yield a fault for each x86-only file name and fixed CUDA directory in a file's strings and includes."""
    if not may_name_platform(source.text):
        return
    strings = list(source.strings(0, len(source.code)))
    for directive in source.directives:
        if directive.name == "include" and "<" in directive.rest:
            strings.append((directive.start, directive.rest.strip(" <>")))
    arm_texts = [text for _, text in strings if x86.arm_is_mentioned(text)]
    for offset, text in strings:
        if may_name_platform(text):
            # In a file that reads the environment, a path is probably only a default.
            word = Word(text, source.path, source.line_at(offset), fallback="getenv" in source.words)
            for fault in hard_coded_faults(word, arm_texts):
                yield offset, fault


# Intrinsics

_INTRINSIC = re.compile(x86.INTRINSIC)
_TYPE = re.compile(x86.TYPE)
_CALL = re.compile(r"\s*\(")
# What may stand before or after a name that is being declared.
_TYPE_BEFORE = re.compile(
    r"(?<!\w)(?!(?:return|else|do|case|throw|co_\w+|sizeof|and|or|not|xor)$)\w+$|\b(?:void|char) *\*$"
)
_KEYWORD_BEFORE = re.compile(r"\b(?:struct|union|class|using)$")
_ENDS_TYPEDEF = re.compile(r"\s*(?:;|__attribute__[^;=]*\)\s*;)")
_FUNCTION_BODY = re.compile(r"\)\s*(?:noexcept\s*)?\{")
_ASSIGNED = re.compile(r"\s*=(?!=)")


def intrinsics_among(words: Iterable[str]) -> set[str]:
    """Return the words that are names of x86 intrinsics."""
    return {word for word in words if word[0] == "_" and _INTRINSIC.fullmatch(word)}


def is_called(source: CText, end: int) -> bool:
    """Return whether an opening parenthesis follows the name that ends at offset `end`."""
    return bool(_CALL.match(source.code, end))


def intrinsic_role(
    source: CText, offset: int, name: str, *, in_macro: bool
) -> Literal["use", "definition"] | None:
    """Return whether the intrinsic at `offset` is used or defined there, or None if it only shares the name."""
    before = source.code_before(offset)
    end = offset + len(name)
    is_qualified = before.endswith("::") and before[-3:-2].isalnum()
    if is_qualified or before.endswith((".", "->", "#")):
        return None
    if in_macro:
        is_pasted = source.code[end : end + 20].lstrip().startswith("##")
        return None if is_pasted else "use"
    if _TYPE.fullmatch(name):
        is_typedef = _ENDS_TYPEDEF.match(source.code, end) and not before.endswith("=")
        return "definition" if is_typedef or _KEYWORD_BEFORE.search(before) else "use"
    call = _CALL.match(source.code, end)
    if not call:
        if not name.startswith("_MM_"):  # only these are constants
            return None
        return "definition" if _ASSIGNED.match(source.code, end) else "use"
    if before.endswith(("=", "(", ",")):
        return "use"
    has_body = _FUNCTION_BODY.match(source.code, source.closing_parenthesis(call.end() - 1))
    return "definition" if has_body or _TYPE_BEFORE.search(before) else "use"


def intrinsic_fault(source: CText, offset: int, name: str) -> Fault:
    """Return the fault of using an x86 intrinsic."""
    message = f"uses {name}, which only x86 compilers have"
    return fault_at(
        source, offset, "x86-intrinsic", name, message=message, fix=advice.fix_for_intrinsic(name)
    )


# Assembly and target attributes

_ASM_KEYWORDS = {"asm", "__asm", "__asm__", "_asm"}
_TARGET_KEYWORDS = {"target", "__target__", "target_clones"}
_ASM_OPENING = re.compile(r"\w+(?:\s+\w+){0,3}\s*\(")
_MICROSOFT_ASM = re.compile(rf"_?_asm(?:\s*\{{\s*|[ \t]+)({x86.MNEMONIC}|mov|push|nop)\b", re.IGNORECASE)
_INSTRUCTION = re.compile(rf"(?:^|[;\n:{{])\s*({x86.MNEMONIC})(?![\w.:]|\(#)", re.IGNORECASE)
_REGISTER = re.compile(rf"%({x86.REGISTER}|[fg]s(?=:))\b")
# Operand constraints that only x86 has. "d" is left out, since in PTX it means a double.
_CONSTRAINT = re.compile(rf"[=+&]*[abcAD]|[=+&]+S|%?{x86.REGISTER}")
# A line of an assembly file that names an x86 register.
_FILE_INSTRUCTION = re.compile(
    rf"^[ \t]*(?:\w+:[ \t]*)?([a-z]\w*)[ \t][^\n;#]*?\b{x86.REGISTER}\b", re.MULTILINE | re.IGNORECASE
)
_TARGET_BEFORE = re.compile(r"(?:__attribute__\s*\(\s*\((?:.*,)?|gnu::|pragma\s+GCC)$")
# The start of an inline function whose body is still open at the end of the searched text.
_INLINE_FUNCTION = re.compile(
    r"(?i:inline)[^;{}()]*?(\w+)\s*\([^;{}]*\)[^;{}]*\{(?:[^{}]|\{[^{}]*\})*+(?:\{[^{}]*+)*\Z"
)
_STARTS_STATEMENT = re.compile(r"\b(?:else|do|define \w+)$")
_LOOK_BACK = 1500  # characters in which to look for that function


def assembly_faults(source: CText, is_used: Callable[[str], bool]) -> Iterator[tuple[int, Fault]]:
    """Yield a fault for x86 assembly and for x86 `target` attributes. `is_used` tells if a function is called."""
    if source.kind == "assembly":
        yield from _assembly_file_faults(source)
        return
    for offset, _ in source.find_words(_ASM_KEYWORDS & source.words):
        subject = _x86_part_of_asm(source, offset)
        if not subject:
            continue
        fault = _assembly_fault(source, offset, subject)
        # The compiler drops an inline function that nothing calls, before the assembler can object.
        inline = _INLINE_FUNCTION.search(source.code, max(0, offset - _LOOK_BACK), offset)
        if inline and not is_used(inline[1]):
            fault = fault._replace(fatal=False, message=f"{fault.message}, in a function that nothing calls")
        yield offset, fault
    for offset, keyword in source.find_words(_TARGET_KEYWORDS & source.words):
        if not _TARGET_BEFORE.search(source.code_before(offset)):
            continue
        if feature := _x86_target_feature(source, offset + len(keyword)):
            message = f"asks the compiler for the x86 feature {feature}"
            yield (
                offset,
                fault_at(source, offset, "x86-flag", feature, message=message, fix=advice.FOR_TARGET),
            )


def _assembly_fault(source: CText, offset: int, subject: str) -> Fault:
    """Return the fault of an x86 instruction, register or constraint."""
    message = f"holds x86 assembly ({subject})"
    return fault_at(
        source, offset, "x86-assembly", subject, message=message, fix=advice.fix_for_assembly(subject)
    )


def _x86_part_of_asm(source: CText, offset: int) -> str | None:
    """Return the instruction, register or constraint that shows that an `asm` statement is for x86, if any does."""
    if microsoft := _MICROSOFT_ASM.match(source.code, offset):
        return microsoft[1].lower()
    opening = _ASM_OPENING.match(source.code, offset)
    if not opening:
        return None
    end = source.closing_parenthesis(opening.end() - 1)
    colon = source.code.find(":", opening.end(), end)
    operands_start = end if colon < 0 else colon
    template = "".join(text for _, text in source.strings(opening.end(), operands_start))
    template = template.replace("\\n", "\n").replace("\\t", " ")
    before = source.code_before(offset)
    follows_name = before[-1:].isalnum() or before.endswith(("_", "]"))
    if follows_name and not _STARTS_STATEMENT.search(before):
        # `int x asm("lock")` names a symbol, so only a register's name can be wrong there.
        return template.lstrip("%") if re.fullmatch(f"%?{x86.REGISTER}", template) else None
    found = _INSTRUCTION.search(template) or _REGISTER.search(template)
    if found:
        return found[1].lower()
    for _, constraint in source.strings(operands_start, end):
        if _CONSTRAINT.fullmatch(constraint):
            return f'"{constraint}"'
    return None


def _assembly_file_faults(source: CText) -> Iterator[tuple[int, Fault]]:
    """Yield a fault for the first x86 instruction in each part of an assembly file between two directives."""
    starts = [0] + [directive.end for directive in source.directives]
    ends = [directive.start for directive in source.directives] + [len(source.code)]
    for start, end in zip(starts, ends, strict=True):
        if match := _FILE_INSTRUCTION.search(source.code, start, end):
            fault = _assembly_fault(source, match.start(1), match[1].lower())
            yield match.start(1), fault._replace(fix="build this file only when the target is x86_64")


def _x86_target_feature(source: CText, start: int) -> str | None:
    """Return the first x86 feature or CPU in the arguments of a `target` attribute, which begin at `start`."""
    line_end = source.code.find("\n", start)
    closing = source.code.find(")", start, line_end)
    for _, text in source.strings(start, line_end if closing < 0 else closing):
        for name in map(str.strip, text.split(",")):
            if x86.is_target(name) and name != "aes":  # aarch64 has an extension named aes too
                return name
    return None


# Plain char

_NEGATIVE = r"-\s*(?:[1-9]|0[xX]0*[1-9a-fA-F])\w*+(?!\.)"
# The patterns below start with a literal, which makes the search fast.
_CHAR = r"char\b(?<!\wchar)"
# `char c`, `char *p` or `char a[`. The groups are the star, the name and the bracket.
_DECLARATION = re.compile(
    rf"{_CHAR}(?:\s+const)?\s*&?(\*?)\s*(?:const\s+|\w*restrict\w*\s+)?(\w+)\s*(?=(\[)|[=;,){{])"
)
# The opening brace of `char a[] = {` or `vector<char> v{`. The group is the end of a template's arguments.
_CHAR_LIST = re.compile(
    rf"{_CHAR}(?:((?:\s*,\s*\w+)?\s*>)|\s+const)?\s*(?:\w+\s*)?(?:\[[^\]]*\]\s*)*(?:=\s*)?\{{"
)
# Templates whose elements are the chars. In a map, a pair or a class's body, the numbers have other types.
_SEQUENCE = re.compile(r"(?i:vector|array|deque|list|set|span|string)\s*<(?:\s*const)?$")
_BRACKET_OR_NEGATIVE = re.compile(rf"[(){{}};]|(?<=[{{,])\s*({_NEGATIVE})\s*(?=[,}}])")
# `(char) x < 0` or `static_cast<char>(x) == -1`.
_CAST_TEST = re.compile(
    rf"{_CHAR}\s*(?:\)\s*[\w.\[\]]+|>\s*\([^()]*\))\s*(?:<\s*0\b(?!\.)|[=!]=\s*{_NEGATIVE})"
)
_ASSERTION = re.compile(
    r"_assert\s*\(\s*(?:CHAR_MIN\s*(?:<\s*0|==\s*(?:SCHAR_MIN|-\s*128))|\(\s*char\s*\)\s*-\s*1\s*<\s*0"
    r"|(?:std::)?(?:is_signed(?:_v)?|numeric_limits)\s*<\s*char\s*>(?:::value|::is_signed)?)\s*[,)]"
)
_SIGNED_NAME = r"(?i:(?:\w+_)?(?:s?int_?8|[si]8|s(?:igned_?)?(?:byte|char))(?:_t)?)"
_SIGNED_ALIASES = (
    re.compile(rf"typedef\s+char\s+({_SIGNED_NAME})\s*;"),
    re.compile(rf"using\s+({_SIGNED_NAME})\s*=\s*char\s*;"),
)
_HAS_SIGN = re.compile(r"\b(?:un)?signed(?:\s+(?:const|volatile))?$|\b_*vector$")
# `< 0`, `>= 0`, or a comparison with, or assignment of, a negative number or EOF.
_SIGN_TEST = re.compile(
    rf"[<>=](?:(?<=<)\s*0\b(?!\.)|(?<=>)=\s*0\b(?!\.)|=?\s*(?:{_NEGATIVE}|EOF)\s*(?=[;,)&|?]))"
)
# What stands before such a test: `c`, `*p`, `p[i]`, or `(c = getc(file))`.
_TESTED = re.compile(r"(?:\((\w+)\s*=[^=].*\)\s*\)|(?<![\w.>])(\*?)(\w+)(\[[^\[\]]*\])?)\s*!?$")
_ARITHMETIC = re.compile(r"(?:[-+*/%^]|[^&]&|[^|]\||\w\))$")
# A variable that is compared with a positive number or a character.
_BOUNDED = re.compile(r"\b(\w+)(?:\[[^\]]*\])?\s*[<>]=?\s*(?:[1-9]|0[xX]|')")
_OTHER_VARIABLE = re.compile(r"\b(?:int\w*|long|short|auto|float|double|\w+_t|(?:un)?signed char)[\s*]+(\w+)")
# CUDA's char1 to char4 hold signed chars.
_VECTOR_BRACES = re.compile(r"char[1-4]\b(?<!\wchar\d)\s*(?:\w+\s*=?\s*)?\{([^{};]*)\}")
_DEVICE_INDEX = re.compile(r"Guard\s+\w+\s*\{\s*(?:\(\s*char\s*\)|static_cast\s*<\s*char\s*>)")
_LONGEST_SCOPE = 4000  # characters in which to look for a variable's uses
_BRACE = re.compile(r"[{}]")
_STATEMENT_MARK = re.compile(r"[;{]")
_STORES = "puts a negative number in a char"
_TESTS = "tests a char for a negative value"


def char_faults(source: CText) -> Iterator[tuple[int, Fault]]:
    """Yield a fault for each place that relies on plain char being signed."""
    for match in _ASSERTION.finditer(source.code):
        fault = _char_fault(source, match.start(), "char", "asserts that char is signed")
        yield match.start(), fault._replace(fatal=True)
    if "char" not in source.words:
        return
    for offset in _negative_elements(source):
        # C converts silently. C++ refuses to narrow between braces.
        yield offset, _char_fault(source, offset, "char", _STORES)._replace(fatal_in=("c++", "cuda"))
    for offset in _chars_in_cuda_vectors(source):
        fault = _char_fault(source, offset, "char", "narrows a char to the signed char of a CUDA vector type")
        yield offset, fault._replace(fatal_in=("cuda",), fix=advice.FOR_NARROWED_CHAR)
    for match in _DEVICE_INDEX.finditer(source.code):
        fault = _char_fault(source, match.start(), "char", "narrows a char to torch's signed device index")
        yield match.start(), fault._replace(fix=advice.FOR_NARROWED_CHAR)
    for offset, subject, message in _silent_char_faults(source):
        yield offset, _char_fault(source, offset, subject, message)


def _char_fault(source: CText, offset: int, subject: str, message: str) -> Fault:
    """Return a char-signedness fault that does not stop the compiler."""
    message += "; plain char is unsigned on aarch64"
    fault = fault_at(source, offset, "char-signedness", subject, message=message, fix=advice.FOR_CHAR)
    return fault._replace(fatal=False)


def _is_plain_char(source: CText, offset: int) -> bool:
    """Return whether the `char` at `offset` has no `signed`, `unsigned` or `vector` before it."""
    return not _HAS_SIGN.search(source.code_before(offset, length=24))


def _plain_char_matches(source: CText, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """Yield the matches of a pattern that starts at `char`, where that is a plain char."""
    return (match for match in pattern.finditer(source.code) if _is_plain_char(source, match.start()))


def _negative_elements(source: CText) -> Iterator[int]:
    """Yield the offset of the first negative number in each braced list of chars, not counting calls' arguments."""
    read_to = 0
    for opening in _plain_char_matches(source, _CHAR_LIST):
        if opening.end() <= read_to:
            continue
        if opening[1] and not _SEQUENCE.search(source.code_before(opening.start())):
            continue
        braces = parentheses = 0
        for mark in _BRACKET_OR_NEGATIVE.finditer(source.code, opening.end()):
            read_to = mark.end()
            if mark[1] and not parentheses:
                yield mark.start(1)
                break
            if mark[0] in ("{", "}"):
                braces += 1 if mark[0] == "{" else -1
            elif mark[0] in ("(", ")"):
                parentheses += 1 if mark[0] == "(" else -1
            if braces < 0 or mark[0] == ";":
                break


def _chars_in_cuda_vectors(source: CText) -> Iterator[int]:
    """Yield the offset of each initializer such as `char2{a, b}` that has a plain char variable as an element."""
    for braces in _VECTOR_BRACES.finditer(source.code):
        offset = braces.start()
        elements = {element.strip() for element in braces[1].split(",")}
        for declaration in _DECLARATION.finditer(source.code, max(0, offset - _LONGEST_SCOPE), offset):
            star, name, _ = declaration.groups()
            is_element = not star and name in elements and _is_plain_char(source, declaration.start())
            if is_element and offset < _scope_end(source.code, declaration.end(2)):
                yield offset


def _silent_char_faults(source: CText) -> Iterator[tuple[int, str, str]]:
    """Yield the offset, subject and message of code that compiles, but behaves differently than on x86."""
    for alias in _SIGNED_ALIASES:
        for match in alias.finditer(source.code):
            yield match.start(), match[1], "makes a signed type out of char"
    for match in _plain_char_matches(source, _CAST_TEST):
        yield match.start(), "char", _TESTS
    uses = _signed_uses(source)
    if not uses:
        return
    for declaration in _plain_char_matches(source, _DECLARATION):
        star, name, bracket = declaration.groups()
        start = declaration.start(2)
        candidates = uses.get((name, bool(star or bracket)), ())
        nearby = [
            (offset, message) for offset, message in candidates if start < offset < start + _LONGEST_SCOPE
        ]
        if not nearby:
            continue
        end = _scope_end(source.code, declaration.end(2))
        for offset, message in nearby:
            # A variable of another type may have taken over the name.
            if offset < end and name not in _OTHER_VARIABLE.findall(source.code, start, offset):
                yield offset, name, message


def _signed_uses(source: CText) -> dict[tuple[str, bool], list[tuple[int, str]]]:
    """Find where a variable of any type is given a negative value or tested for one.

    The key is the variable's name, and whether an element of it is meant. Each use is an offset and a message.
    """
    uses = defaultdict(list)
    for test in _SIGN_TEST.finditer(source.code):
        before = source.code_before(test.start())
        tested = _TESTED.search(before)
        if not tested or _ARITHMETIC.search(before[: tested.start()].rstrip()):
            continue
        assigned_name, star, plain_name, subscript = tested.groups()
        name = assigned_name or plain_name
        line = before + source.code[test.start() : test.start() + 80].partition("\n")[0]
        if name in _BOUNDED.findall(line):
            continue  # `c < 0 || c > 127` is right for either sign
        is_assignment = test[0].startswith("=") and not test[0].startswith("==") and not before.endswith("!")
        uses[name, bool(star or subscript)].append((test.start(), _STORES if is_assignment else _TESTS))
    return uses


def _scope_end(code: str, start: int) -> int:
    """Return the offset at which the variable or parameter that is declared at `start` goes out of scope."""
    mark = _STATEMENT_MARK.search(code, start, start + _LONGEST_SCOPE)
    rest_of_statement = code[start : mark.end()] if mark else ";"
    is_parameter = rest_of_statement.count(")") > rest_of_statement.count("(")
    if is_parameter and rest_of_statement.endswith(";"):
        return start  # a prototype has no body
    depth = 0 if is_parameter else 1
    for brace in _BRACE.finditer(code, start, start + _LONGEST_SCOPE):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return start + _LONGEST_SCOPE
