"""Which of the project's files an `#include` means, without knowing the build's search path."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tms_wheelkit.scan.c.predefined import STANDARD_HEADER
from tms_wheelkit.scan.c.text import CText, Directive

_NAME = re.compile(r'\s*(?:/\*.*?\*/\s*)?(?:"([^"\n]+)"|<([^>\n]+)>)')


class Included(NamedTuple):
    name: str
    files: tuple[str, ...]  # several when it could be any of them
    beside: bool  # found from the including file's own folder, which no search path can change


class Includes:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._known: dict[tuple[str, str, bool], Included] = {}
        for path in sorted(self._paths):
            self._by_name[posixpath.basename(path)].append(path)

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

    def find(self, name: str, folder: str, *, quoted: bool) -> Included:
        key = (name, folder, quoted)
        if key not in self._known:
            self._known[key] = self._search(*key)
        return self._known[key]

    def _search(self, name: str, folder: str, quoted: bool) -> Included:
        beside = posixpath.normpath(posixpath.join(folder, name))
        if quoted and beside in self._paths:
            return Included(name, (beside,), True)
        if STANDARD_HEADER.fullmatch(name):
            return Included(name, (), False)
        tail = "/" + posixpath.normpath(name).replace("../", "")
        found = [
            path for path in self._by_name.get(posixpath.basename(name), ()) if f"/{path}".endswith(tail)
        ]
        # Of several, a library means its own.
        nearness = {
            path: len(posixpath.commonpath([folder, path]).split("/"))
            + path.startswith(f"{folder.split('/')[0]}/")
            for path in found
        }
        nearest = max(nearness.values(), default=0)
        return Included(name, tuple(path for path in found if nearness[path] == nearest), False)
