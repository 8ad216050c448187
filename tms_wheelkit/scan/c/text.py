"""Prepare a C file for searching, and work out which of the project's files an `#include` means."""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from tms_wheelkit.scan.c.predefined import STANDARD_HEADER
from tms_wheelkit.scan.paths import kind_of, paths_by_tail

# In order: a line comment, a block comment, a raw string, a string, and a character (but not the ' in 1'000).
_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:[^\n\\]++|\\.)*+
      | /\*(?:[^*]++|\*(?!/))*+(?:\*/)?
      | "(?<=R")([^\s()\\"]{0,16})\(.*?(?:\)\1"|\Z)
      | "(?:[^"\\\n]++|\\.)*+"
      | '(?<![0-79]')(?:\\[^\n][^'\n]{0,8}|[^'\\\n]{1,4})'""",
    re.DOTALL | re.VERBOSE,
)
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_DIRECTIVE = re.compile(r"\n[ \t\f]*+\#[ \t]*+([a-z_]+)([^\n]*)")
_PUNCTUATION = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}
_BLANKED_STRING = re.compile(r'" *"')
_PARENTHESIS = re.compile(r"[()]")
_INCLUDED_NAME = re.compile(r'\s*(?:/\*.*?\*/\s*)?(?:"([^"\n]+)"|<([^>\n]+)>)')
_LONGEST_CALL = 20_000


class Directive(NamedTuple):
    """A preprocessor line, such as `#define A 1`."""

    name: str  # "define"
    rest: str  # " A 1"
    start: int  # the offsets of `rest` in the file
    end: int


def _blank(match: re.Match[str]) -> str:
    """Return spaces in place of a comment or a literal. A literal keeps its quotes."""
    text = match[0]
    if text[0] == "/":
        return " " * len(text)
    return text[0] + " " * (len(text) - 2) + text[0]


def words_of(code: str) -> set[str]:
    """Return the identifiers and numbers in a piece of code."""
    return set(code.translate(_PUNCTUATION).split())


def _is_word_character(character: str) -> bool:
    return character.isalnum() or character == "_"


class CText:
    """A C file's `text`, and as `code` the same with comments and strings blanked out. Offsets agree in both."""

    def __init__(self, path: str, text: str) -> None:
        """Blank out comments, literals and line continuations, and find the file's directives and identifiers."""
        self.path = path
        self.kind = kind_of(path)
        self.text = f"\n{text}"  # so that every line follows a newline
        self.code = _COMMENT_OR_LITERAL.sub(_blank, self.text)
        if "\\" in self.code:
            self.code = _CONTINUATION.sub(lambda match: " " * len(match[0]), self.code)
        self.directives = [
            Directive(match[1], match[2], *match.span(2)) for match in _DIRECTIVE.finditer(self.code)
        ]
        self.words = words_of(self.code)

    @cached_property
    def _newlines(self) -> list[int]:
        """The offset of each newline."""
        return [match.start() for match in re.finditer("\n", self.text)]

    def line_at(self, offset: int) -> int:
        """Return the number of the line that holds an offset."""
        return bisect_left(self._newlines, offset)

    def find_words(self, names: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Yield the offset and name of each place where one of `names` stands as a whole word, in no order."""
        code = self.code
        for name in names:
            offset = code.find(name)
            while offset >= 0:
                end = offset + len(name)
                if not (_is_word_character(code[offset - 1]) or _is_word_character(code[end : end + 1])):
                    yield offset, name
                offset = code.find(name, end)

    def closing_parenthesis(self, opening: int) -> int:
        """Return the offset of the parenthesis that closes the one at `opening`, or `opening` if none does."""
        depth = 0
        for match in _PARENTHESIS.finditer(self.code, opening, opening + _LONGEST_CALL):
            depth += 1 if match[0] == "(" else -1
            if not depth:
                return match.start()
        return opening

    def strings(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """Yield the offset and contents of each string literal between two offsets."""
        for match in _BLANKED_STRING.finditer(self.code, start, end):
            yield match.start(), self.text[match.start() + 1 : match.end() - 1]

    def code_before(self, offset: int, length: int = 80) -> str:
        """Return up to `length` characters of the code that comes before `offset` on its line."""
        return self.code[max(0, offset - length) : offset].rpartition("\n")[2].rstrip()


class IncludeTarget(NamedTuple):
    """The name in an `#include`, and the project's files that it may mean."""

    name: str
    files: tuple[str, ...] = ()  # several if it could be any of them
    is_beside: bool = False  # found in the including file's own directory, which no search path can change
    group: str = ""  # if there are several files, a made-up path that stands for them all


class IncludeResolver:
    """Finds the project's files that an `#include` may mean, without knowing the build's search path."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_tail = paths_by_tail(sorted(self._paths))
        self._files_by_folder = cache(self._group_by_folder)
        self.groups: dict[str, IncludeTarget] = {}  # by IncludeTarget.group
        self.find = cache(self._search)

    def resolve(self, source: CText, directive: Directive) -> IncludeTarget | None:
        """Return what a directive includes, or None if it is no `#include` or takes its name from a macro."""
        if directive.name not in ("include", "include_next"):
            return None
        match = _INCLUDED_NAME.match(source.text, directive.start, directive.end)
        if not match:
            return None
        name = match[1] or match[2]
        if directive.name == "include_next":
            return IncludeTarget(name)
        return self.find(name, posixpath.dirname(source.path), quoted=bool(match[1]))

    def _search(self, name: str, folder: str, *, quoted: bool) -> IncludeTarget:
        """Return what `name` means when a file in `folder` includes it."""
        beside = posixpath.normpath(posixpath.join(folder, name))
        if quoted and beside in self._paths:
            return IncludeTarget(name, (beside,), is_beside=True)
        if STANDARD_HEADER.fullmatch(name):
            return IncludeTarget(name)
        tail = posixpath.normpath(name).replace("../", "")
        by_folder = self._files_by_folder(tail)
        # Prefer the nearest files, since a library that includes config.h means its own.
        while folder and folder not in by_folder:
            folder = posixpath.dirname(folder)
        files = by_folder.get(folder, ())
        if len(files) < 2:
            return IncludeTarget(name, files)
        group = f"{folder}/**/{tail}"
        return self.groups.setdefault(group, IncludeTarget(name, files, group=group))

    def _group_by_folder(self, tail: str) -> dict[str, tuple[str, ...]]:
        """Return the files whose path ends in `tail`, listed under each directory above them."""
        found = defaultdict(list)
        for path in self._by_tail.get(tail, ()):
            parts = path.split("/")
            for end in range(len(parts)):
                found["/".join(parts[:end])].append(path)
        return {folder: tuple(paths) for folder, paths in found.items()}
