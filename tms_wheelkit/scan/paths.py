"""Tell a file's kind and role from its path, and find files by glob pattern."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from tms_wheelkit.scan.reach import GAP

# A "line-based" file is a Makefile, meson.build, pyproject.toml or setup.cfg. Of a "template", only the names are read.
FileKind = Literal["c", "c++", "cuda", "assembly", "header", "cmake", "python", "line-based", "template"]
COMPILED: tuple[FileKind, ...] = ("c", "c++", "cuda", "assembly")
PREPROCESSED: tuple[FileKind, ...] = (*COMPILED, "header")

_SUFFIXES: dict[FileKind, str] = {
    "c": ".c",
    "c++": ".cc .cpp .cxx .c++ .cppm",
    "cuda": ".cu",
    "assembly": ".s .sx .asm",
    "header": ".h .hh .hpp .hxx .h++ .cuh .inl .inc .ipp .tpp .tcc .icc .def",
    "cmake": ".cmake",
    "python": ".py",
    "line-based": ".mk .mak",
    "template": ".in .cmakein .ac .am .m4 .pyx .pxd .bazel .bzl",
}
_KIND_BY_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_KIND_BY_NAME: dict[str, FileKind] = {
    "cmakelists.txt": "cmake",
    "makefile": "line-based",
    "gnumakefile": "line-based",
    "meson.build": "line-based",
    "pyproject.toml": "line-based",
    "setup.cfg": "line-based",
}
_HEADER_LANGUAGES: dict[str, FileKind] = {".hpp": "c++", ".hh": "c++", ".hxx": "c++", ".cuh": "cuda"}
_TEST_OR_TOOL_NAME = (
    r"(?:\w+[-_])?(?:test(?:s|ing)?|bench(?:marks?)?|examples?|samples?|fuzz\w*)|docs?|demos?|tools|scripts"
)
_VENDORED_NAME = (
    r"contrib|_?vendor(?:ed)?(?:[-_]\w+)?|(?:third|3rd)[-_]?party|extern(?:als?)?(?:[-_]\w+)?|_?deps|dependencies"
    r"|subprojects|submodules"
)
_TEST_OR_TOOL = re.compile(rf"(?:^|/)(?:{_TEST_OR_TOOL_NAME})/", re.IGNORECASE)
_AUXILIARY = re.compile(rf"(?:^|/)(?:{_TEST_OR_TOOL_NAME}|{_VENDORED_NAME})/", re.IGNORECASE)
_OTHER_SYSTEM = re.compile(
    r"(?<![a-z])(?:win(?:32|64|dows)?|msvc|mingw|darwin|mac(?:os)?|osx)(?![a-z])", re.I
)
_WILDCARD_REGEXES = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", GAP: ".*"}


@lru_cache(maxsize=65536)
def kind_of(path: str) -> FileKind | None:
    """Return a file's kind from its name, or None if scan does not read such files."""
    name = posixpath.basename(path)
    if name.endswith(".C"):
        return "c++"
    name = name.lower()
    if name.endswith((".h.cmake", ".hpp.cmake")):
        return "template"
    if name in _KIND_BY_NAME:
        return _KIND_BY_NAME[name]
    suffix = posixpath.splitext(name)[1]
    if not suffix and not name.startswith("."):
        return "header"  # some libraries, like the standard one, give their headers no suffix
    return _KIND_BY_SUFFIX.get(suffix)


def language_of(path: str) -> FileKind:
    """Return the language that a file is compiled as, or "header" for a header that could be in any."""
    suffix = posixpath.splitext(path)[1].lower()
    return _HEADER_LANGUAGES.get(suffix) or kind_of(path) or "header"


def is_auxiliary(path: str) -> bool:
    """Return whether a file is among tests, examples, tools or vendored libraries, which a build may not use."""
    return bool(_AUXILIARY.search(path))


def is_test_or_tool(path: str) -> bool:
    """Return whether a file is in a directory of tests, benchmarks, examples, docs or tools."""
    return bool(_TEST_OR_TOOL.search(path))


def names_other_system(text: str) -> bool:
    """Return whether the text names Windows or macOS."""
    return bool(_OTHER_SYSTEM.search(text))


def is_pattern(text: str) -> bool:
    """Return whether a path has a wildcard or an unknown part."""
    return any(mark in text for mark in ("*", "?", GAP))


class Globber:
    """Matches the glob patterns of build files against a list of paths, without testing every path."""

    def __init__(self, paths: Iterable[str]) -> None:
        """Index the paths by their endings and by their components."""
        self._paths = list(paths)
        self._by_tail = paths_by_tail(self._paths)
        self._by_component: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            for component in set(path.split("/")):
                self._by_component[component].append(path)
        self._results: dict[tuple[str, bool], list[str]] = {}

    def matching(self, pattern: str, *, anywhere: bool = False) -> list[str]:
        """Return the paths that match from the project's top, or with `anywhere` from any directory."""
        if anywhere and not is_pattern(pattern):
            return self._by_tail.get(pattern, [])
        if (pattern, anywhere) not in self._results:
            regex = _glob_to_regex(pattern)
            if anywhere:
                regex = f"(?:.*/)?{regex}"
            found = [path for path in self._candidates(pattern) if re.fullmatch(regex, path)]
            self._results[pattern, anywhere] = found
        return self._results[pattern, anywhere]

    def _candidates(self, pattern: str) -> list[str]:
        """Return the paths that have the pattern's rarest literal component. No other path can match."""
        literals = [component for component in pattern.split("/") if not is_pattern(component)]
        groups = [self._by_component.get(component, []) for component in literals]
        return min(groups, key=len, default=self._paths)


def _glob_to_regex(pattern: str) -> str:
    """Translate a glob pattern to a regular expression. An unknown part matches anything."""
    pattern = re.sub(f"{GAP}+", GAP, pattern)
    parts = re.split(rf"(\*\*/?|[*?{GAP}])", pattern)
    return "".join(_WILDCARD_REGEXES.get(part) or re.escape(part) for part in parts)


def paths_by_tail(paths: Iterable[str]) -> dict[str, list[str]]:
    """Index paths by each of their endings: a/b/c.h is listed under c.h, b/c.h and a/b/c.h."""
    found = defaultdict(list)
    for path in paths:
        parts = path.split("/")
        for start in range(len(parts)):
            found["/".join(parts[start:])].append(path)
    return found
