"""Finding the project's files by the patterns that build files use."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

from tms_wheelkit.scan.words import GAP

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", GAP: ".*"}


def is_pattern(text: str) -> bool:
    return any(mark in text for mark in ("*", "?", GAP))


class Globber:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            self._by_name[posixpath.basename(path)].append(path)
        self._known: dict[tuple[str, bool], list[str]] = {}

    def matching(self, pattern: str, *, anywhere: bool = False) -> list[str]:
        """Paths that match from the project's top, or with `anywhere` from any folder."""
        if (pattern, anywhere) not in self._known:
            name = posixpath.basename(pattern)
            candidates = self._paths if is_pattern(name) else self._by_name.get(name, [])
            parts = re.split(rf"(\*\*/?|[*?]|{GAP}+)", pattern)
            text = "".join(
                _WILDCARDS.get(part[:1] if GAP in part else part) or re.escape(part) for part in parts
            )
            regex = re.compile("(?:.*/)?" * anywhere + text) if candidates else None
            self._known[pattern, anywhere] = [path for path in candidates if regex and regex.fullmatch(path)]
        return self._known[pattern, anywhere]
