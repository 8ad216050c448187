"""A C file with its comments and strings blanked out, its directives, and the files that it includes."""

import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from tms_wheelkit.scan.c.predefined import STANDARD_HEADER
from tms_wheelkit.scan.paths import by_tail, kind_of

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
_STRING = re.compile(r'" *"')
_BRACKET = re.compile(r"[()]")
_LONGEST_CALL = 20_000


class Directive(NamedTuple):
    name: str
    rest: str
    start: int  # of `rest`
    end: int


def _blank(match: re.Match[str]) -> str:
    found = match[0]
    return " " * len(found) if found[0] == "/" else f"{found[0]}{' ' * (len(found) - 2)}{found[0]}"


def words_of(code: str) -> set[str]:
    return set(code.translate(_PUNCTUATION).split())


class CText:
    """`code` has the length of `text`, so that an offset means the same in both."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.kind = kind_of(path)
        self.text = f"\n{text}"  # so that every line follows a newline
        code = _COMMENT_OR_LITERAL.sub(_blank, self.text)
        self.code = _CONTINUATION.sub(lambda match: " " * len(match[0]), code) if "\\" in code else code
        self.directives = [Directive(m[1], m[2], *m.span(2)) for m in _DIRECTIVE.finditer(self.code)]
        self.words = words_of(self.code)

    @cached_property
    def _newlines(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self.text)]

    def line(self, offset: int) -> int:
        return bisect_left(self._newlines, offset)

    def find(self, names: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Each use of these names as whole words, in no order."""
        code = self.code
        for name in names:
            offset = code.find(name)
            while offset >= 0:
                end = offset + len(name)
                if not (_in_word(code[offset - 1]) or _in_word(code[end : end + 1])):
                    yield offset, name
                offset = code.find(name, end)

    def closing(self, opening: int) -> int:
        """The offset of the bracket that closes the one at `opening`; `opening` itself if there is none."""
        depth = 0
        for match in _BRACKET.finditer(self.code, opening, opening + _LONGEST_CALL):
            depth += 1 if match[0] == "(" else -1
            if not depth:
                return match.start()
        return opening

    def strings(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """The string literals in a stretch, each with its offset."""
        for match in _STRING.finditer(self.code, start, end):
            yield match.start(), self.text[match.start() + 1 : match.end() - 1]

    def before(self, offset: int, length: int = 80) -> str:
        """The code that comes before `offset` on its line."""
        return self.code[max(0, offset - length) : offset].rpartition("\n")[2].rstrip()


def _in_word(character: str) -> bool:
    return character.isalnum() or character == "_"


_NAME = re.compile(r'\s*(?:/\*.*?\*/\s*)?(?:"([^"\n]+)"|<([^>\n]+)>)')


class Included(NamedTuple):
    name: str
    files: tuple[str, ...]  # several when it could be any of them
    beside: bool  # found from the including file's own directory, which no search path can change
    group: str = ""  # stands for all the files, where there are several


class Includes:
    """Which of the project's files an `#include` means, without knowing the build's search path."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_tail = by_tail(sorted(self._paths))
        self._by_folder = cache(self._files_by_folder)
        self.groups: dict[str, Included] = {}
        self.find = cache(self._search)

    def of(self, source: CText, directive: Directive) -> Included | None:
        """None for another directive, and for a name that a macro gives."""
        if directive.name not in ("include", "include_next"):
            return None
        match = _NAME.match(source.text, directive.start, directive.end)
        if not match:
            return None
        name = match[1] or match[2]
        if directive.name == "include_next":
            return Included(name, (), False)
        return self.find(name, posixpath.dirname(source.path), quoted=bool(match[1]))

    def _search(self, name: str, folder: str, *, quoted: bool) -> Included:
        beside = posixpath.normpath(posixpath.join(folder, name))
        if quoted and beside in self._paths:
            return Included(name, (beside,), True)
        if STANDARD_HEADER.fullmatch(name):
            return Included(name, (), False)
        tail = posixpath.normpath(name).replace("../", "")
        by_folder = self._by_folder(tail)
        # Of several, a library means its own.
        while folder and folder not in by_folder:
            folder = posixpath.dirname(folder)
        files = by_folder.get(folder, ())
        if len(files) < 2:
            return Included(name, files, False)
        group = f"{folder}/**/{tail}"
        return self.groups.setdefault(group, Included(name, files, False, group))

    def _files_by_folder(self, tail: str) -> dict[str, tuple[str, ...]]:
        """The files that end in `tail`, under each directory above them."""
        found = defaultdict(list)
        for path in self._by_tail.get(tail, ()):
            parts = path.split("/")
            for end in range(len(parts)):
                found["/".join(parts[:end])].append(path)
        return {folder: tuple(paths) for folder, paths in found.items()}
