"""The output of `trace`: the loader's search for each library, worded like that of LD_DEBUG=libs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from tms_wheelkit.report.model import json_header
from tms_wheelkit.report.text import escape_control_characters


@dataclass(frozen=True)
class SearchAttempt:
    """One search path entry that the loader tried."""

    tag: str  # RPATH or RUNPATH
    owner: str  # the file whose search path has the entry
    entry: str
    path: str | None  # None if the entry is not a directory of the installation


@dataclass(frozen=True, kw_only=True)
class LibrarySearch:
    """The loader's search for one library that a file needs."""

    library: str
    needed_by: str
    outcome: str  # "found", "reused", "system" or "missing"
    file: str | None
    provider: str | None
    tried: tuple[SearchAttempt, ...]
    remark: str | None


@dataclass(frozen=True)
class RootTrace:
    """All the searches that the loader makes to load one library or program of the wheel."""

    root: str
    searches: tuple[LibrarySearch, ...]


@dataclass(frozen=True)
class Trace:
    """What the `trace` command prints for one wheel: each search that the loader makes for a library."""

    path: str
    ok: bool
    loads: tuple[RootTrace, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the trace as `--format json` prints it."""
        return json_header("trace") | asdict(self)

    def lines(self) -> Iterator[str]:
        """Yield the trace as lines of text."""
        if not self.loads:
            yield "The wheel has no library or program to load."
        for load in self.loads:
            yield escape_control_characters(f"loading {load.root}")
            seen: set[str] = set()
            for search in load.searches:
                # The loader does not search again for a library that it has found.
                is_first_search = search.outcome != "reused" and search.library not in seen
                if is_first_search or search.outcome == "missing":
                    for line in _search_lines(search):
                        yield escape_control_characters(f"  {line}")
                seen.add(search.library)
            yield ""


def _search_lines(search: LibrarySearch) -> Iterator[str]:
    """Yield the lines for one search: the library, each search path with the files tried, and the result."""
    yield f"find library={search.library} [0]; searching\t\t(needed by {search.needed_by})"
    for (tag, owner), group in groupby(search.tried, lambda attempt: (attempt.tag, attempt.owner)):
        attempts = list(group)
        search_path = ":".join(attempt.entry for attempt in attempts)
        yield f" search path={search_path}\t\t({tag} from file {owner})"
        for attempt in attempts:
            if attempt.path is None:
                yield f"  passing over {attempt.entry or 'an empty entry'}: not a directory of the installation"
            else:
                yield f"  trying file={attempt.path}"

    results = {"found": f"found {search.file}", "system": "left to the machine", "missing": "not found"}
    result = results[search.outcome]
    for detail in (search.provider, search.remark):
        if detail:
            result += f" ({detail})"
    yield f"  => {result}"
