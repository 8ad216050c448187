"""Makefiles, meson.build, pyproject.toml and setup.cfg, read line by line."""

import posixpath
import re
from collections.abc import Iterator

from tms_wheelkit.scan import kinds, x86
from tms_wheelkit.scan.reach import NEVER, Reach, Truth, all_of, negated, undecided
from tms_wheelkit.scan.words import GAP, Word

_CONDITIONAL = re.compile(r"\s*(?:(else\s+|el)?(if(?:n?eq|n?def)?)\b(.*)|(else)\b|(endif)\b)")
_COMMENT = re.compile(r"""((?:[^#"']|"[^"]*"|'[^']*'|["'])*)#?""")
_REFERENCE = re.compile(r"\$\([^()]*\)|\$\{[^{}]*\}")
_WORD = re.compile(r"""[^\s"'\[\]();]+""")
_ONLY_TRIED = re.compile(r"(?:has|supported)_(?:multi_)?argument|\.compiles\(|cc-option|\$\(filter|\becho\b")
_BUILD_KEY = re.compile(r"(?i)sources|args|flags|define|[-_]dirs|plat[-_]name|architectures")


def read_recipe(path: str, text: str, reach: Reach) -> Iterator[Word]:
    is_settings = posixpath.basename(path).lower() in ("pyproject.toml", "setup.cfg")
    lines = _settings_lines(text, reach) if is_settings else _script_lines(text, reach)
    for number, line, here in lines:
        name = re.match(r"\s*(?:export\s+)?([\w.-]*)\s*(\?=)?", line)
        context = f"{name[1] if name else ''}{' nvcc' * ('nvcc' in line.lower())}"
        for word in _WORD.findall(_REFERENCE.sub(GAP, line)):
            word = re.sub(r"^[A-Z_]+[+:?]?=(?=.)", "", word.strip(","))
            yield Word(word, path, number, here, context, fallback=bool(name and name[2]) or not here.certain)


def _code(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        match = _COMMENT.match(line) if "#" in line else None
        yield number, match[1] if match else line


def _settings_lines(text: str, reach: Reach) -> Iterator[tuple[int, str, Reach]]:
    """Only the tables that configure a build."""
    here, name, key = NEVER, "", ""
    for number, line in _code(text):
        if table := re.fullmatch(r"\s*\[+([\w.\"' -]+)\]+\s*", line):
            builds = re.match(
                r"tool\.(?:setuptools|scikit-build|meson-python|py-build-cmake)|build_ext|bdist", table[1]
            )
            here = reach.given(None if builds and "overrides" in table[1] else bool(builds), undecided(line))
            key = name = table[1]
        elif here.possible:
            key = f"{name} {assigned[1]}" if (assigned := re.match(r"\s*([\w.-]+)\s*=", line)) else key
            if _BUILD_KEY.search(key):
                yield number, line, here


def _script_lines(text: str, reach: Reach) -> Iterator[tuple[int, str, Reach]]:
    open_ifs: list[tuple[Reach, Truth]] = []  # the reach outside each, and whether no branch was taken yet
    here = reach
    for number, line in _code(text):
        match = _CONDITIONAL.match(line)
        if not match or line.rstrip().endswith(("then", "\\")):  # the shell's own `if`
            is_rule_for_x86 = re.match(r"[^=\t]*:", line) and x86.is_mentioned(line.partition(":")[0])
            unsure = is_rule_for_x86 or re.match(r"\s*\w*(?i:avx|sse|x86)\w*\s*[:?]?=", line)
            truth = False if _ONLY_TRIED.search(line) else None if unsure else True
            yield number, line, here.given(truth, "it depends on how this variable is used")
        elif match[5]:
            here = open_ifs.pop()[0] if open_ifs else here
        else:
            outer, untaken = open_ifs.pop() if open_ifs and (match[1] or match[4]) else (here, True)
            truth = True if match[4] else _holds(match[2], match[3])
            here = outer.given(all_of((untaken, truth)), undecided(line))
            open_ifs.append((outer, all_of((untaken, negated(truth)))))


def _holds(keyword: str, condition: str) -> Truth:
    """Judged by the names in it: these languages are not evaluated."""
    if re.search(r"\b(?:and|or)\b", condition):
        return (
            False
            if x86.names_only_x86(condition) and not re.search(r"\b(?:or|not)\b|!=", condition)
            else None
        )
    if x86.names_only_x86(condition) or x86.is_in_probe(condition) or kinds.names_other_system(condition):
        truth = False
    elif re.search("aarch64", condition):
        truth = True
    else:
        return None
    compares_with_nothing = bool(re.search(r"\(\s*,|,\s*\)\s*$", condition))
    is_negated = keyword.startswith("ifn") or bool(re.search(r"!=|\bnot\b", condition))
    return truth != (is_negated != compares_with_nothing)
