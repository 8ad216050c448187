"""What `trace` tells: the loader's search, in the words of LD_DEBUG=libs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

from tms_wheelkit.report.model import REPORT_FORMAT
from tms_wheelkit.report.words import one_line
from tms_wheelkit.version import __version__


@dataclass(frozen=True)
class Attempt:
    tag: str
    owner: str
    entry: str
    path: str | None  # None where the entry names nothing in the installation


@dataclass(frozen=True, kw_only=True)
class Search:
    library: str
    needed_by: str
    outcome: str
    file: str | None
    provider: str | None
    tried: tuple[Attempt, ...]
    remark: str | None


@dataclass(frozen=True)
class RootTrace:
    root: str
    searches: tuple[Search, ...]


@dataclass(frozen=True)
class Trace:
    path: str
    ok: bool
    loads: tuple[RootTrace, ...]

    def to_dict(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT, "tool_version": __version__, "command": "trace", **asdict(self)}

    def lines(self) -> Iterator[str]:
        if not self.loads:
            yield "The wheel has no library or program to load."
        for load in self.loads:
            yield one_line(f"loading {load.root}")
            seen: set[str] = set()
            for search in load.searches:
                # The loader looks for each name once.
                if search.outcome == "missing" or (search.outcome != "reused" and search.library not in seen):
                    yield from (one_line(f"  {line}") for line in _search_lines(search))
                seen.add(search.library)
            yield ""


def _search_lines(search: Search) -> Iterator[str]:
    yield f"find library={search.library} [0]; searching\t\t(needed by {search.needed_by})"
    for (tag, owner), group in groupby(search.tried, lambda attempt: (attempt.tag, attempt.owner)):
        attempts = list(group)
        yield f" search path={':'.join(attempt.entry for attempt in attempts)}\t\t({tag} from file {owner})"
        for attempt in attempts:
            outside = (
                f"  passing over {attempt.entry or 'an empty entry'}: not a directory of the installation"
            )
            yield outside if attempt.path is None else f"  trying file={attempt.path}"
    results = {"found": f"found {search.file}", "system": "left to the machine", "missing": "not found"}
    details = filter(None, [search.provider, search.remark])
    yield f"  => {results[search.outcome]}" + "".join(f" ({detail})" for detail in details)
