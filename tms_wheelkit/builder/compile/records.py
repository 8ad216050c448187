"""Read the record files in which the compiler driver reports what it did during an attempt."""

import hashlib
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

from tms_wheelkit import cache, urls
from tms_wheelkit.builder.compile.driver.settings import (
    BEGAN,
    COMMANDS,
    NEEDED,
    OUTCOMES,
    PEAKS,
    RECORDS,
    SEEN,
)
from tms_wheelkit.builder.compile.driver.stubs import MARK_PATTERN
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.builder.job import COMMANDS_HEADING
from tms_wheelkit.errors import BuildError
from tms_wheelkit.files import atomic_write
from tms_wheelkit.report.model import CompileCounts

_MAX_REMEMBERED_PEAKS = 4000


@dataclass
class CompileOutcomes:
    """How often each source file had each outcome. Files are named as their compilers got them."""

    compiled: Counter[str] = field(default_factory=Counter)
    stored: Counter[str] = field(default_factory=Counter)  # in the compile cache
    reused: Counter[str] = field(default_factory=Counter)  # from the compile cache
    failed: Counter[str] = field(default_factory=Counter)
    killed: Counter[str] = field(default_factory=Counter)  # for lack of memory, and then run again
    native: Counter[str] = field(default_factory=Counter)  # the command asked for -march=native
    programs: Counter[str] = field(default_factory=Counter)  # outputs that a shell or make may try to run
    requested: Counter[str] = field(default_factory=Counter)  # requirements that a container left to the host
    overwritten: Counter[str] = field(default_factory=Counter)  # shared files that changed during the build
    nvcc: Counter[str] = field(default_factory=Counter)  # a survey stopped at this call of nvcc
    links_cuda: Counter[str] = field(default_factory=Counter)  # in a survey: outputs that link a CUDA library


class SeenFile(NamedTuple):
    """An object that the build asked for in a shard, with the facts that suggest its compile time."""

    mark: str  # a hash of `name`
    source: str  # as the compiler got it
    name: str  # the source and its object, the same on every machine
    size: int  # of the source, in bytes
    is_binding: bool = False  # whether it uses pybind11, directly or through torch
    instantiations: int = 0  # the number of explicit template instantiations


@contextmanager
def record_compiles(attempt: BuildAttempt) -> Iterator[None]:
    """Create the attempt's record files, for a build that runs in the block.

    The record of peak memory starts with what earlier builds of the project measured. Afterwards it is saved
    for the next build, and the compiler commands are added to the attempt's log.
    """
    folder = attempt.folder / RECORDS
    folder.mkdir()
    for name in (OUTCOMES, COMMANDS, PEAKS, SEEN, NEEDED, BEGAN):
        (folder / name).touch()
    history = _peak_history_file(attempt)
    with suppress(FileNotFoundError):
        lines = history.read_bytes().splitlines(keepends=True)
        (folder / PEAKS).write_bytes(b"".join(lines[-_MAX_REMEMBERED_PEAKS:]))
    try:
        yield
    finally:
        with suppress(OSError):
            _save_latest_peaks(folder / PEAKS, history)
        with suppress(OSError), attempt.log.open("a", encoding="utf-8") as log:
            commands = (folder / COMMANDS).read_text("utf-8", "replace")
            if commands:
                log.write(f"\n{COMMANDS_HEADING}{urls.redacted(commands)}")


def _peak_history_file(attempt: BuildAttempt) -> Path:
    """Return the file in the cache that keeps the peak memory of a project's compiles for one architecture."""
    project = ascii((attempt.inputs.project.name or attempt.project_copy.name, attempt.job.arch))
    digest = hashlib.sha256(project.encode()).hexdigest()[:32]
    return cache.section("hints") / f"memory-{digest}.txt"


def _save_latest_peaks(record: Path, history: Path) -> None:
    """Write the last line for each source file in a record of peak memory to `history`."""
    lines = record.read_bytes().splitlines(keepends=True)
    latest_by_source = {line.partition(b" ")[2]: line for line in lines}
    with atomic_write(history) as partial:
        partial.write_bytes(b"".join(latest_by_source.values()))


def _read_record(attempt: BuildAttempt, name: str) -> list[str]:
    """Return the lines of a record file, or none if the attempt failed before it created the file."""
    try:
        return os.fsdecode((attempt.folder / RECORDS / name).read_bytes()).splitlines()
    except FileNotFoundError:
        return []


def read_outcomes(attempt: BuildAttempt) -> CompileOutcomes:
    """Return what became of each compile in an attempt."""
    outcomes = CompileOutcomes()
    counters = vars(outcomes)
    for line in _read_record(attempt, OUTCOMES):
        outcome, _, source = line.partition(" ")
        if outcome in counters:
            counters[outcome][source] += 1
    return outcomes


def read_seen_files(attempt: BuildAttempt) -> list[SeenFile]:
    """Return the object files that the build asked for in an attempt with stubs, whether compiled or not."""
    return [SeenFile(**json.loads(line)) for line in _read_record(attempt, SEEN)]


def read_needed_marks(attempt: BuildAttempt) -> set[str]:
    """Return the ids of the stubbed objects that the build tried to run, or to link outside its directories."""
    return {line.rpartition("_")[2] for line in _read_record(attempt, NEEDED)}


def check_has_no_stub(wheel: Path) -> None:
    """Raise BuildError if a file in the wheel holds a shard's stub.

    A shard's build may have copied a stub out of the project, where this build took it for real code.
    """
    # A wheel that cannot be read is reported later, by repair.
    with suppress(BadZipFile, zlib.error, NotImplementedError), ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                if _contains_mark(file):
                    raise BuildError(
                        f"{member.filename} holds a shard's stub, and not the project's code",
                        fix="remove what the shard's build wrote outside the project, and build again",
                    )


def _contains_mark(file: IO[bytes]) -> bool:
    """Return whether a stream holds the marker string that is compiled into every stub."""
    window = b""
    while chunk := file.read(1 << 20):
        window = window[-64:] + chunk  # a mark may span two chunks
        if re.search(MARK_PATTERN, window):
            return True
    return False


class CompileTally:
    """The number of files that a whole run compiled and reused.

    A file that one attempt compiles, and the same job's next attempt reuses, counts as compiled.
    """

    def __init__(self) -> None:
        self._jobs: dict[object, CompileOutcomes] = {}

    def add(self, job: object, new: CompileOutcomes) -> None:
        """Add the outcomes of one attempt at a job."""
        known = self._jobs.setdefault(job, CompileOutcomes())
        known.compiled += new.compiled
        known.reused |= new.reused

    @property
    def total(self) -> CompileCounts | None:
        """The counts over all jobs, or None if there was no attempt."""
        if not self._jobs:
            return None
        compiled = reused = 0
        for outcomes in self._jobs.values():
            compiled += outcomes.compiled.total()
            reused += (outcomes.reused - outcomes.compiled).total()
        return CompileCounts(compiled, reused)
