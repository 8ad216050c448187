"""Why a project's build failed, read from its log."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tms_wheelkit.build.job import Job
from tms_wheelkit.errors import BuildError

_LONGEST_LINE = 400
_LINES_AROUND = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9\b"
    r"|terminated with signal 9\b|virtual memory exhausted|out of memory allocating|: memory exhausted"
    r"|Memory allocation failure|catastrophic error: out of memory|\[code=137\]|\] (?:Error 137|Killed)$"
    r"|^Killed$|: +\d+ Killed\b|died with <Signals\.SIGKILL|failed with exit (?:code|status) (?:-9|137)\b"
)
_COMPILER_ERROR = re.compile(
    r"^\S.*?(?::\d+:|\(\d+\):) (?:fatal |catastrophic |internal compiler )?[Ee]rror(?: #[\w-]+)?:"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) *:"
    r"|^\S*(?:cc1|cc1plus|g\+\+|c\+\+|cc|<command-line>): (?:fatal )?error:"
    r"|undefined reference to|multiple definition of|\bld(?:\.\w+)?: (?:cannot|error|unrecognized)"
)
_BUILD_TOOL_ERROR = re.compile(r"^CMake Error|meson\.build:\d+:\d+: ERROR:|^error\[E\d+\]: ")
_PYTHON_ERROR = re.compile(r"^(?!subprocess\.CalledProcessError)[\w.]*(?:Error|Exception)(?:: |$)")
_ANY_ERROR = re.compile(r"(?i)^(?!.*Backend subprocess exited)\W*(?:error|fatal)\b|: (?:command )?not found$")
_NAMES_VARIABLE = re.compile(r"(?i:\benv(?:ironment)? ?var)|^KeyError: '[A-Z][A-Z0-9_]+'$")
_PASS_VARIABLE = (
    "set the variable with --env NAME=VALUE, in which {arch}, {cuda} and {cuda_major} are filled in"
)
_BOILERPLATE = re.compile(r"^(?:TIP |ERROR Backend |\* |\W*$)")


def build_error(job: Job, log: Path) -> BuildError:
    """The error for a build that ended badly: its first real error, any known cause, and the log's path."""
    from tms_wheelkit.scan.causes import known_cause

    failed, see_log = f"the build for {job} failed", f"the full log is {log}"
    if any(map(_DISK_FULL.search, _lines(log))):
        return BuildError(
            f"{failed}: the disk is full",
            fix=f"free some space (tms-wheelkit cache clean), or move TMS_WHEELKIT_CACHE_DIR; {see_log}",
        )
    if any(map(_OUT_OF_MEMORY.search, _lines(log))):
        return BuildError(
            f"{failed}: a compiler was killed or ran out of memory",
            fix=f"run fewer compilers at once with --jobs (try --jobs 1), or name fewer GPUs; {see_log}",
        )
    error, context = first_error(log)
    cause = known_cause(context) or (_PASS_VARIABLE if _NAMES_VARIABLE.search(error) else None)
    return BuildError(
        f"{failed}: {error.removesuffix('.')}", fix=f"{cause.rstrip('.')}; {see_log}" if cause else see_log
    )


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
    return " ".join([line, *"\n".join(after).strip().split("\n\n")[0].split()])


def _shortened(line: str) -> str:
    return (
        line
        if len(line) <= _LONGEST_LINE
        else f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    )


def _lines(log: Path) -> Iterator[str]:
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            # Command lines can be a megabyte long; no error is.
            yield _COLOUR.sub("", line[: 10 * _LONGEST_LINE]).strip()
