"""Read the words of a Makefile, meson.build, pyproject.toml or setup.cfg, one line at a time."""

import re
from collections.abc import Iterator

from tms_wheelkit.scan import x86
from tms_wheelkit.scan.collector import WordCollector, WordPosition
from tms_wheelkit.scan.reach import GAP, Reach, Truth, Word, doubt_about

_CONDITIONAL = re.compile(
    r"\s*(?:(?P<elif>else\s+|el)?(?P<keyword>if(?:n?eq|n?def)?)\b(?P<test>.*)|else\b|(?P<endif>endif)\b)"
)
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?(?P<name>[\w.-]+)\s*(?P<operator>[?:+]?=)")
_TABLE_HEADING = re.compile(r"\s*\[+([\w.\"' -]+)\]+\s*")
_BEFORE_COMMENT = re.compile(r"""(?:[^#"']|"[^"]*"|'[^']*'|["'])*""")
_MAKE_REFERENCE = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}")
# A line with one of these only tries out, filters or prints its words.
_ONLY_TRIED = re.compile(r"(?:has|supported)_(?:multi_)?argument|\.compiles\(|cc-option|\$\(filter|\becho\b")
_SHELL_TEST = re.compile(r"(?:^|[;&|@])\s*(?:if|case)\s")
_CHOICE = re.compile(r"(\$\(if\s[^()]*\)|\s\?\s.*)")  # Make's $(if a,b,c), and Meson's a ? b : c
# The tables and keys of pyproject.toml and setup.cfg that configure a compilation.
_BUILD_TABLE = re.compile(r"tool\.(?:setuptools|scikit-build|meson-python|py-build-cmake)|build_ext|bdist")
_BUILD_KEY = re.compile(r"(?i)sources|args|flags|define|[-_]dirs|plat[-_]name|architectures")


def is_makefile(path: str) -> bool:
    """Return whether a line-based build file is for Make."""
    return not path.endswith(("meson.build", ".toml", ".cfg"))


def read_line_based(path: str, text: str, reach: Reach) -> list[Word]:
    """Return the flags, paths and other strings in a Makefile, meson.build, pyproject.toml or setup.cfg."""
    collector = WordCollector(reach, {})
    if path.endswith((".toml", ".cfg")):
        _read_settings(collector, path, text)
    else:
        _read_make_or_meson(collector, path, text)
    return collector.finish()


def _numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, and without its comment."""
    for number, line in enumerate(text.split("\n"), 1):
        code = _BEFORE_COMMENT.match(line) if "#" in line else None
        yield number, code[0] if code else line


def _read_settings(collector: WordCollector, path: str, text: str) -> None:
    """Collect the flags, paths and other strings of the compile settings in pyproject.toml or setup.cfg."""
    table = key = ""
    for number, line in _numbered_lines(text):
        if heading := _TABLE_HEADING.fullmatch(line):
            table = heading[1]
            key = ""
        elif assignment := _ASSIGNMENT.match(line):
            key = assignment["name"]
        if _BUILD_TABLE.match(table) and _BUILD_KEY.search(f"{table} {key}"):
            _add_words(collector, path, number, line, applies=None if "overrides" in table else True)


def _read_make_or_meson(collector: WordCollector, path: str, text: str) -> None:
    """Collect the flags, paths and other strings in a Makefile or meson.build, following its conditionals."""
    is_make = is_makefile(path)
    applies: Truth = True  # whether the words of the current statement count
    unclosed = 0  # above 0 while `applies` carries over to the next line
    for number, line in _numbered_lines(text):
        conditional = _CONDITIONAL.match(line)
        is_shell_if = is_make and conditional and conditional["keyword"] == "if"
        if unclosed > 0 and is_make:
            unclosed = _count_unclosed(line, is_make=True)
        elif unclosed > 0 and not conditional:
            unclosed += _count_unclosed(line, is_make=False)
        elif conditional and not is_shell_if and not line.rstrip().endswith("\\"):
            unclosed = 0
            _read_conditional(collector, conditional, line)
            continue
        else:
            applies, unclosed = _start_statement(line, is_make=is_make)
        _add_words(collector, path, number, line, applies=False if _ONLY_TRIED.search(line) else applies)


def _read_conditional(collector: WordCollector, conditional: re.Match[str], line: str) -> None:
    """Open, continue or close a block for an `if`, `else` or `endif` line."""
    keyword = conditional["keyword"]
    condition = _condition_text(keyword, conditional["test"]) if keyword else "1"
    if keyword and not conditional["elif"]:
        collector.open_block(collector.truth_of(condition), line)
    elif collector.blocks and conditional["endif"]:
        collector.close_block()
    elif collector.blocks:
        collector.next_branch(condition, line)


def _condition_text(keyword: str, test: str) -> str:
    """Return the test of `if`, `ifeq`, `ifdef` or their negations as text for the evaluator."""
    is_negated = keyword.startswith("ifn")
    if keyword.endswith("eq"):
        if re.search(r"\(\s*,|,\s*\)\s*$", test):  # a comparison with the empty string
            is_negated = not is_negated
        without_variables = re.sub(r"\$[({](?:\w+|shell [^()]*)[)}]|\$\(\w+", "", test)
        literals = re.findall(r"\w+", without_variables)
        # `ifeq ($(X),1)` tests X itself. Anything else compares an unknown value with the literals.
        test = test.partition(",")[0].replace("$", "") if literals == ["1"] else f"? in {literals}"
    return f"not ({test})" if is_negated else test


def _start_statement(line: str, *, is_make: bool) -> tuple[Truth, int]:
    """Return whether the build uses the flags and paths in a new statement, or None if it may or may not.

    Also return a number, which is above 0 if that answer carries over to the next line.
    """
    tried = _ONLY_TRIED.search(line)
    if tried and not is_make:
        return False, _count_unclosed(line[tried.start() :], is_make=False)
    if assignment := _ASSIGNMENT.match(line):
        is_for_x86 = x86.is_mentioned(assignment["name"])
    else:
        rule = re.match(r"[^=\t:]*:", line)
        is_for_x86 = rule is not None and x86.is_mentioned(rule[0])
    if is_for_x86 or (is_make and _SHELL_TEST.search(line)):
        return None, _count_unclosed(line, is_make=is_make)
    return True, 0


def _count_unclosed(code: str, *, is_make: bool) -> int:
    """Return how many more brackets a line of Meson opens than it closes. For Make, a final backslash is one."""
    if is_make:
        return 1 if code.endswith("\\") else 0
    code = re.sub("'''|'[^']*'", "", code)
    return sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))


def _add_words(collector: WordCollector, path: str, number: int, line: str, *, applies: Truth) -> None:
    """Split a line into flags, paths and names, and record them. `applies` tells whether the build uses them."""
    assignment = _ASSIGNMENT.match(line)
    context = assignment["name"] if assignment else ""
    if "nvcc" in line.lower():
        context += " nvcc"
    is_default = assignment is not None and assignment["operator"] == "?="
    position = WordPosition(context=context, fallback=is_default)
    position = position.only_if(applies, "it depends on how this setting is used")
    for index, part in enumerate(_CHOICE.split(_MAKE_REFERENCE.sub(GAP, line))):
        is_choice = index % 2 == 1
        part_position = position.only_if(None, doubt_about(line)) if is_choice else position
        for word in re.findall(r"""[^\s"'\[\]();]+""", part):
            value = re.sub(r"^[A-Z_]+[+:?]?=(?=.)", "", word.strip(","))  # CFLAGS=-O2 gives -O2
            collector.add_word(Word(value, path, number), part_position)
