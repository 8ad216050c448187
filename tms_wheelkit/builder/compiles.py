"""What became of an attempt's compiles, from the record that ccache and the memory gate add to."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tms_wheelkit import urls
from tms_wheelkit.builder.job import COMMANDS_HEADING
from tms_wheelkit.report.model import Compiles

RECORD, COMMANDS = "compiles", "commands"  # in the attempt's folder
OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9\b"
    r"|terminated with signal 9\b|virtual memory exhausted|out of memory allocating|: memory exhausted"
    r"|Memory allocation failure|catastrophic error: out of memory|\[code=137\]|\] (?:Error 137|Killed)$"
    r"|^Killed$|: +\d+ Killed\b|died with <Signals\.SIGKILL|failed with exit (?:code|status) (?:-9|137)\b"
)
KILLED_ALONE = "tms-wheelkit: out of memory even with no other compiler running: "


@dataclass
class Outcomes:
    """Source files, as their compilers were given them."""

    compiled: Counter[str] = field(default_factory=Counter)
    reused: Counter[str] = field(default_factory=Counter)
    missed: Counter[str] = field(default_factory=Counter)  # looked up in vain, and so stored if they compiled
    failed: Counter[str] = field(default_factory=Counter)
    killed: Counter[str] = field(default_factory=Counter)  # and then run again


@contextmanager
def recording(attempt_folder: Path, log: Path) -> Iterator[None]:
    """The log gets the commands: a build prints the flags that it asks for, and not the GPUs and folders it gets."""
    for name in (RECORD, COMMANDS):
        (attempt_folder / name).touch()
    try:
        yield
    finally:
        with suppress(OSError), log.open("a", encoding="utf-8") as file:
            if text := (attempt_folder / COMMANDS).read_text("utf-8", "replace"):
                file.write(f"\n{COMMANDS_HEADING}{urls.redacted(text)}")


def read_outcomes(attempt_folder: Path) -> Outcomes | None:
    """None if the attempt could not even begin a record."""
    if not (record := attempt_folder / RECORD).exists():
        return None
    outcomes, source = Outcomes(), ""
    for line in os.fsdecode(record.read_bytes()).splitlines():
        word, _, rest = line.partition(" ")
        if word == "#":  # ccache's heading for the counters that follow
            source = rest
        elif word == "preprocessed_cache_hit":
            outcomes.reused[source] += 1
        elif word in ("cache_miss", "recache"):
            outcomes.missed[source] += 1
        elif word in ("compiled", "failed", "killed"):
            getattr(outcomes, word)[rest] += 1
    return outcomes


class Tally:
    """Of a whole run. A file that one attempt compiles and the job's next one reuses was compiled."""

    def __init__(self) -> None:
        self._jobs: dict[object, Outcomes] = {}

    def add(self, job: object, new: Outcomes) -> None:
        known = self._jobs.setdefault(job, Outcomes())
        known.compiled += new.compiled
        known.reused |= new.reused

    @property
    def total(self) -> Compiles | None:
        jobs = self._jobs.values()
        run = sum(each.compiled.total() for each in jobs)
        return Compiles(run, sum((each.reused - each.compiled).total() for each in jobs)) if jobs else None
