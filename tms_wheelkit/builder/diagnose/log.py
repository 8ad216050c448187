"""Why a project's build failed, read from its log: the first real error, and any known cause."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.admission import KILLED_ALONE, OUT_OF_MEMORY
from tms_wheelkit.builder.diagnose.known_causes import (
    COLOUR,
    known_cause,
    missing_compiler,
    what_it_lacks,
    x86_lines,
)
from tms_wheelkit.builder.inputs import Attempt, Backend
from tms_wheelkit.builder.job import COMMANDS_HEADING, Job
from tms_wheelkit.builder.source.copy import COPY_FOLDER
from tms_wheelkit.builder.source.nvidia_packages import packages_in_failure
from tms_wheelkit.builder.source.undeclared_imports import missing_module
from tms_wheelkit.errors import BuildError, WheelkitError
from tms_wheelkit.failures import free_bytes, full_disk
from tms_wheelkit.platforms import host_arch

_LONGEST_LINE = 1000
_LINES_AROUND = 12
_ENOUGH_ROOM = 1 << 30
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_COMPILER_ERROR = re.compile(
    r"^\S.*?(?::\d+:|\(\d+\):) (?:fatal |catastrophic |internal compiler )?[Ee]rror(?: #[\w-]+)?:"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) *:"
    r"|^\S*(?:cc1|cc1plus|g\+\+|c\+\+|cc|<command-line>): (?:fatal )?error:"
    r"|undefined reference to|multiple definition of|\bld(?:\.\w+)?: (?:cannot|error|unrecognized)"
)
_BUILD_TOOL_ERROR = re.compile(
    r"^CMake Error|meson\.build:\d+:\d+: ERROR:|^error\[E\d+\]: |^ninja: error: |\*\*\* No rule to make target"
)
_PYTHON_ERROR = re.compile(r"^(?!subprocess\.CalledProcessError)[\w.]*(?:Error|Exception)(?:: |$)")
_ANY_ERROR = re.compile(r"(?i)^(?!.*Backend subprocess exited)\W*(?:error|fatal)\b|: (?:command )?not found$")
_FOREIGN_PROGRAM = re.compile(
    r"Exec format error|cannot execute binary file|(?<!sh): 1: Syntax error: |ELF.*: not found"
)
_CMAKE_PLACE = re.compile(r"CMake Error (at .*?)(?: \(\w+\))?:")
_BOILERPLATE = re.compile(r"^(?:TIP |ERROR Backend |\* |\W*$)")


def add_what_it_lacked(attempt: Attempt, backend: Backend) -> str | None:
    """Note in the hints what the next attempt needs, and say what that is, if anything would help."""
    job, log, hints = attempt.job, attempt.log, attempt.hints
    error, context = first_error(log)
    if backend.brings_own_cuda(attempt.inputs):
        # Further from the error, the build only looked for it, and went on.
        if lacking := ", ".join(sorted(packages_in_failure(context, job))):
            fix = f"the image lacks {lacking}: --image manylinux_2_28 gets what the source needs"
            raise build_error(job, log, fix)
    elif new := sorted(packages_in_failure("\n".join(_lines(log)), job) - attempt.cuda_packages):
        hints.cuda_packages += new
        return ", ".join(new)
    is_cross = job.arch != host_arch() and not backend.in_container
    if is_cross and not hints.runs_foreign_programs and any(map(_FOREIGN_PROGRAM.search, _lines(log))):
        hints.runs_foreign_programs = True
        return "the emulator for the programs that the build compiles and runs"
    module, project = missing_module(error), attempt.inputs.project
    if (
        module
        and (known := module[1])
        and known not in hints.imports
        and project.with_undeclared([known]) != project
    ):
        hints.imports.append(known)
        return known
    return None


def build_error(
    job: Job,
    log: Path,
    fix: str | None = None,
    *,
    source: Path | None = None,
    translated: bool = False,
    in_container: bool = False,
) -> BuildError:
    """The error for a build that ended badly: its first real error, any known cause, and the log's path."""

    failed, see_log = f"the build for {job} failed", f"the full log is {log}"
    if line := next(filter(_DISK_FULL.search, _lines(log)), None):
        full = _full_disk(line, in_container=in_container)
        return BuildError(f"{failed}: {full.message}", fix=f"{full.fix}; {see_log}")
    if alone := next((line for line in _lines(log) if line.startswith(KILLED_ALONE)), None):
        return BuildError(
            f"{failed}: the compiler ran out of memory on {alone.removeprefix(KILLED_ALONE)}, even alone",
            fix=f"give the build more memory or swap; what is compiled so far is kept; {see_log}",
        )
    if any(re.search(OUT_OF_MEMORY, line) for line in _lines(log)):
        return BuildError(
            f"{failed}: a compiler was killed or ran out of memory",
            fix=f"run fewer compilers at once with --jobs (try --jobs 1), or name fewer GPUs; {see_log}",
        )
    error, context = first_error(log)
    cause = (
        fix
        or (None if in_container else missing_compiler(error, context))
        or known_cause(context, translated=translated)
        or what_it_lacks(error, context, in_container=in_container)
        or "run it again with --keep-build, for a shell in which to try the failing step"
    )
    if source and job.arch == "aarch64":
        error += x86_lines(source, error)
    return BuildError(f"{failed}: {error.removesuffix('.')}", fix=f"{cause.rstrip('.')}; {see_log}")


def _full_disk(line: str, *, in_container: bool) -> WheelkitError:
    """A build writes to the cache, to the engine's storage if it is in a container, and wherever the project says."""
    if in_container and free_bytes(cache.location()) > _ENOUGH_ROOM:
        return WheelkitError(
            "the container engine's disk is full", fix="remove images and containers that you do not need"
        )
    named = [] if in_container else re.findall(r"(?<![\w.])/[^\s'\"`:]+", line)
    return full_disk(cache.location(), *map(Path, named))


def first_error(log: Path) -> tuple[str, str]:
    """The line that best says what went wrong, and the text around it."""
    # A compiler's later errors follow from its first. Of the others, the build survived all but the last.
    for pattern, choose in (
        (_COMPILER_ERROR, min),
        (_BUILD_TOOL_ERROR, min),
        (_PYTHON_ERROR, max),
        (_ANY_ERROR, max),
    ):
        number = choose((n for n, line in enumerate(_lines(log)) if pattern.search(line)), default=None)
        if number is not None:
            start = max(number - _LINES_AROUND, 0)
            around = list(islice(_lines(log), start, number + _LINES_AROUND + 1))
            line, *after = around[number - start :]
            return _shortened(_with_detail(line, after)), "\n".join(around)
    tail = deque((line for line in _lines(log) if not _BOILERPLATE.match(line)), maxlen=_LINES_AROUND)
    return _shortened(tail[-1]) if tail else "it printed nothing", "\n".join(tail)


def _with_detail(line: str, after: list[str]) -> str:
    """CMake's error line only says where; the words follow it."""
    if not line.endswith(":"):
        return line
    words, *rest = "\n".join(after).partition("Call Stack")[0].strip().split("\n\n")
    if words.endswith((":", "such as")) and rest:
        words += f" {rest[0]}"
    place = _CMAKE_PLACE.fullmatch(line)
    return " ".join(
        [*words.rstrip(".").split(), f"({place[1]})"] if place and words else [line, *words.split()]
    )


def _shortened(line: str) -> str:
    """The project's files are named from its folder, a package's from its top, and the cache's by their last part."""
    line = re.sub(r"[^\s'\"(]*/site-packages/", "", line)
    line = re.sub(
        rf"[^\s'\"(]*/{COPY_FOLDER}/[^/\s]+/", "", line.replace(f"{cache.location()}/", "/<cache>/")
    )
    line = re.sub(r"/<cache>/[^\s'\":]*/", ".../", line).replace("/<cache>/", ".../")
    return (
        line
        if len(line) <= _LONGEST_LINE
        else f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    )


def _lines(log: Path) -> Iterator[str]:
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in takewhile(COMMANDS_HEADING.__ne__, file):
            # Command lines can be a megabyte long; no error is.
            yield COLOUR.sub("", line[: 4 * _LONGEST_LINE]).strip()
