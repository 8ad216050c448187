"""Choose the files that one --shard compiles, and run the attempts that compile them.

The project's build runs twice. In the first run, the survey, every object is a stub; that shows which files
the build compiles. All shards divide that list by the same rule, so they need not communicate. In the second
run only the other shards' objects are stubs. `driver/stubs.py` explains stubs and their marks.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tms_wheelkit import progress
from tms_wheelkit.builder.compile.records import CompileOutcomes, SeenFile, read_needed_marks, read_seen_files
from tms_wheelkit.builder.inputs import BuildAttempt, ProjectBuildFailed, StubPlan
from tms_wheelkit.builder.job import RawWheel
from tms_wheelkit.errors import BuildError
from tms_wheelkit.report.text import counted, join_names
from tms_wheelkit.settings.values import Shard

# A file's cost is a guess at its compile time, in bytes of source. It uses nothing that differs between machines.
_HEADER_COST_BY_SUFFIX = {"cu": 60_000, "c": 3_000}
_CXX_HEADER_COST = 30_000
_PYBIND11_COST = 120_000
_INSTANTIATION_COST = 6_000
_MAX_INSTANTIATIONS_COUNTED = 50
_MAX_BYTES_COUNTED = 200_000

_MAX_FILES_STARTED_FIRST = 100
# Without a limit, a build that names its files at random would ask for new ones for ever.
_MAX_RETRIES_FOR_NEEDED_FILES = 8


class AttemptRunner(Protocol):
    """What a shard needs in order to run a job's build several times. `builder/attempts.py` provides it."""

    latest: BuildAttempt
    outcomes: CompileOutcomes  # of the latest attempt

    def run(self, stub_plan: StubPlan | None = None) -> RawWheel:
        """Run the project's build in a new attempt. Raise ProjectBuildFailed if it fails."""

    def prepare_retry(self) -> bool:
        """Add whatever the failed attempt lacked, and return whether there was anything."""

    def error(self) -> BuildError:
        """Return the error that explains the failed attempt."""


def _estimate_cost(file: SeenFile) -> int:
    """Guess how long a file takes to compile, relative to the other files."""
    suffix = file.source.rpartition(".")[2]
    cost = _HEADER_COST_BY_SUFFIX.get(suffix, _CXX_HEADER_COST)
    if file.is_binding:
        cost += _PYBIND11_COST
    cost += _INSTANTIATION_COST * min(file.instantiations, _MAX_INSTANTIATIONS_COUNTED)
    return cost + min(file.size, _MAX_BYTES_COUNTED)


def divide(files: Iterable[SeenFile], count: int) -> list[set[str]]:
    """Divide the files evenly among `count` shards, and return the ids (marks) of each shard's objects.

    The costliest file is placed first, and each file goes to the shard that has the least work so far.
    """
    costs: Counter[tuple[str, str]] = Counter()
    for file in files:
        costs[file.name, file.mark] += _estimate_cost(file)
    shares: list[set[str]] = [set() for _ in range(count)]
    loads = [0] * count
    # Equal costs are ordered by name, so the order in which the build asked for the files does not matter.
    for (_, mark), cost in sorted(costs.items(), key=lambda item: (-item[1], item[0])):
        lightest = loads.index(min(loads))
        shares[lightest].add(mark)
        loads[lightest] += cost
    return shares


def compile_shard_files(attempts: AttemptRunner, shard: Shard) -> None:
    """List the files that a job's build compiles, and then compile those that belong to this shard."""
    progress.step("Listing the files that the build compiles")
    needed_by_all, files = run_with_stubs(attempts, StubPlan(is_survey=True))
    number, count = shard
    shares = divide((file for file in files if file.mark not in needed_by_all), count)
    own_marks = shares[number - 1]
    all_marks = frozenset[str]().union(*shares)
    progress.step(f"Shard {shard} has {len(own_marks)} of {counted(len(all_marks), 'file')}")

    if own_marks:
        own_files = [file for file in files if file.mark in own_marks]
        own_files.sort(key=_estimate_cost, reverse=True)
        stub_plan = StubPlan(
            is_survey=False,
            compiled=needed_by_all | own_marks,
            others=all_marks - own_marks,
            first=tuple(Path(file.source).name for file in own_files[:_MAX_FILES_STARTED_FIRST]),
        )
        run_with_stubs(attempts, stub_plan)

    not_stored = attempts.outcomes.compiled.keys() - attempts.outcomes.stored.keys()
    if not_stored:
        names = sorted(Path(source).name for source in not_stored)
        progress.step(f"These cannot be stored, so the last build compiles them again: {join_names(names)}")


def run_with_stubs(attempts: AttemptRunner, stub_plan: StubPlan) -> tuple[frozenset[str], list[SeenFile]]:
    """Run the project's build with stubs for objects, and again with real ones wherever a stub will not do.

    Return the ids (marks) of the objects that were really compiled, and all objects that the build asked for.
    """
    retries = 0
    while True:
        try:
            attempts.run(stub_plan).path.unlink()  # a wheel with stubs is of no use
            return stub_plan.compiled, read_seen_files(attempts.latest)
        except ProjectBuildFailed:
            files = read_seen_files(attempts.latest)

        needed = read_needed_marks(attempts.latest) - stub_plan.compiled
        if needed and retries < _MAX_RETRIES_FOR_NEEDED_FILES:
            retries += 1
            progress.step(
                f"Building again, with the {counted(len(needed), 'file')} that it cannot do without"
            )
            stub_plan = replace(stub_plan, compiled=stub_plan.compiled | needed)
            continue
        if attempts.prepare_retry():
            continue
        if not _stub_may_have_caused_failure(files, stub_plan, attempts.outcomes.failed):
            raise attempts.error()
        progress.step(
            "The build stopped, perhaps at a stub. The last build compiles any files that it did not "
            f"reach; the log is {attempts.latest.log}"
        )
        return stub_plan.compiled, files


def _stub_may_have_caused_failure(
    files: list[SeenFile], stub_plan: StubPlan, failed: Collection[str]
) -> bool:
    """Return whether the failed build got at least one stub, and none of its real compiles failed."""
    compiled = [file for file in files if file.mark in stub_plan.compiled]
    return len(compiled) < len(files) and not any(file.source in failed for file in compiled)
