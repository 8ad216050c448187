"""Find out from its log why a project's build failed: the first real error, and any known cause."""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from tms_wheelkit import cache, urls
from tms_wheelkit.builder.compile.driver.admission import KILLED_ALONE_MESSAGE, OUT_OF_MEMORY_PATTERN
from tms_wheelkit.builder.compile.records import read_outcomes
from tms_wheelkit.builder.diagnose.known_causes import (
    COLOUR_CODE,
    BuildAdvice,
    is_missing_source_file,
    known_cause_advice,
    locate_x86_code,
    missing_compiler_advice,
    missing_input_advice,
)
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.builder.job import COMMANDS_HEADING, Job
from tms_wheelkit.builder.source.copy import COPY_FOLDER, ProjectSource
from tms_wheelkit.builder.source.nvidia_packages import packages_in_failure
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.undeclared_imports import missing_module
from tms_wheelkit.errors import BuildError, WheelkitError
from tms_wheelkit.failures import free_bytes, full_disk_error
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.report.remedies import AddFlags, BuildFromSource, describe_remedy
from tms_wheelkit.scan.build_needs import FOR_MISSING_SOURCE
from tms_wheelkit.settings.keys import Settings

_MAX_ERROR_LENGTH = 1000
_CONTEXT_LINES = 12  # on each side of an error
_ENOUGH_FREE_BYTES = 1 << 30
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_COMPILER_ERROR = re.compile(
    r"^\S.*?(?::\d+:|\(\d+\):) (?:fatal |catastrophic |internal compiler )?[Ee]rror(?: #[\w-]+)?:"
    r"|^(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) *:"
    r"|^\S*(?:cc1|cc1plus|g\+\+|c\+\+|cc|<command-line>): (?:fatal )?error:"
    r"|undefined reference to|multiple definition of"
    r"|^(?:\S*[/-])?ld(?:\.\w+)?: (?!warning|NOTE|skipping|.*: warning:|.*in function ).*[^:]$"
    r"|: relocation truncated to fit"
)
_BUILD_TOOL_ERROR = re.compile(
    r"^CMake Error|meson\.build:\d+:\d+: ERROR:|^error\[E\d+\]: |^ninja: error: |\*\*\* No rule to make target"
)
_PYTHON_ERROR = re.compile(r"^(?!subprocess\.CalledProcessError)[\w.]*(?:Error|Exception)(?:: |$)")
_ANY_ERROR = re.compile(r"(?i)^(?!.*Backend subprocess exited)\W*(?:error|fatal)\b|: (?:command )?not found$")
_FOREIGN_PROGRAM = re.compile(
    r"Exec format error|cannot execute binary file|(?<!sh): 1: Syntax error: |ELF.*: not found"
)
_FILE_AND_LINE = re.compile(r"([^\s:()/][^\s:()]*)[:(](\d+)[:)]")
_CMAKE_LOCATION = re.compile(r"CMake Error (at .*?)(?: \(\w+\))?:")
_BOILERPLATE = re.compile(r"^(?:TIP |ERROR Backend |\* |\W*$)")


def add_missing_to_hints(attempt: BuildAttempt, *, in_container: bool) -> str | None:
    """Add what a failed attempt lacked to its hints, such as NVIDIA's packages, the emulator or a Python package.

    Return what was added, in words, or None if another attempt would get nothing new.
    """
    job, log, hints = attempt.job, attempt.log, attempt.hints
    outcomes = read_outcomes(attempt)
    if outcomes.overwritten:
        hints.needs_own_files = True
        return f"its own copies of large files, since a build wrote to {Path(min(outcomes.overwritten)).name}"

    new_packages = sorted(packages_in_failure("\n".join(_read_lines(log)), job) - attempt.cuda_packages)
    if new_packages:
        hints.cuda_packages += new_packages
        return ", ".join(new_packages)

    if lacked_emulator(attempt, in_container=in_container):
        hints.runs_foreign_programs = True
        return "the emulator for the programs that the build compiles and runs"

    requested = sorted(outcomes.requested.keys() - set(hints.requested))
    if requested:
        hints.requested += requested
        return urls.redacted(", ".join(requested))

    error, _ = first_error(log)
    module = missing_module(error)
    if module and module.requirement and module.requirement not in hints.imports:
        project = attempt.inputs.project
        if project.with_undeclared([module.requirement]) != project:
            hints.imports.append(module.requirement)
            return module.requirement
    return None


def lacked_emulator(attempt: BuildAttempt, *, in_container: bool) -> bool:
    """Return whether a shell or make may have failed to start one of the target's programs.

    A configure script hides that failure and turns a feature off, so it is enough that a program was linked.
    """
    if in_container or attempt.job.arch == host_arch() or attempt.hints.runs_foreign_programs:
        return False
    return bool(read_outcomes(attempt).programs or _find_line(attempt.log, _FOREIGN_PROGRAM))


def build_error(
    job: Job,
    log: Path,
    *,
    copy: Path | None = None,
    source: ProjectSource | None = None,
    settings: Settings | None = None,
    in_container: bool = False,
) -> BuildError:
    """Return the error for a failed build: its first real error, the fix for a known cause, and the log's path.

    `copy` is the private copy of `source` in which the build ran.
    """
    settings = settings or Settings()
    cause = _out_of_resources(log, settings, in_container=in_container)
    if not cause:
        cause = _project_error(job, log, copy, source, settings, in_container=in_container)
    return BuildError(
        f"the build for {job} failed: {cause.message}",
        fix=f"{cause.fix}; the full log is {log}",
        remedy=cause.remedy,
    )


def _out_of_resources(log: Path, settings: Settings, *, in_container: bool) -> WheelkitError | None:
    """Return the cause and the fix if the build ran out of disk space or memory."""
    if line := _find_line(log, _DISK_FULL):
        return _full_disk_error(line, in_container=in_container)
    for line in _read_lines(log):
        if line.startswith(KILLED_ALONE_MESSAGE):
            return BuildError(
                f"the compiler ran out of memory on {line.removeprefix(KILLED_ALONE_MESSAGE)}, even alone",
                fix="give the build more memory or swap; what is compiled so far is kept",
            )
    if _find_line(log, re.compile(OUT_OF_MEMORY_PATTERN)):
        message = "a compiler was killed or ran out of memory"
        if settings.jobs == 1:
            return BuildError(message, fix="give the build more memory or swap")
        one_job = AddFlags(("--jobs", "1"))
        return BuildError(message, fix=f"{describe_remedy(one_job)}, or name fewer GPUs", remedy=one_job)
    return None


def _full_disk_error(line: str, *, in_container: bool) -> WheelkitError:
    """Return the error that names the full disk: the container engine's, the cache's, or one that `line` names."""
    if in_container and free_bytes(cache.location()) > _ENOUGH_FREE_BYTES:
        return WheelkitError(
            "the container engine's disk is full", fix="remove images and containers that you do not need"
        )
    paths = [] if in_container else re.findall(r"(?<![\w.])/[^\s'\"`:\0]+", line)
    return full_disk_error(cache.location(), *map(Path, paths))


def _project_error(
    job: Job,
    log: Path,
    copy: Path | None,
    source: ProjectSource | None,
    settings: Settings,
    *,
    in_container: bool,
) -> BuildError:
    """Return the first real error of the project's own build, with the best fix that is known for it."""
    error, context = first_error(log)
    if copy:
        error = _with_project_relative_path(error, context, copy)
    advice = _choose_advice(error, context, source, settings, in_container=in_container)
    if copy and job.arch == "aarch64":
        error += locate_x86_code(copy, error)
    message = error.removesuffix(".")

    if source and is_missing_source_file(error):
        from_repository = _build_from_repository(source)
        if from_repository:
            return BuildError(message, fix=describe_remedy(from_repository), remedy=from_repository)

    fix = advice.text.rstrip(".")
    if advice.is_for_scan and source and not source.commit:
        command = shlex.join(["tms-wheelkit", "scan", str(source.sdist or source.folder)])
        fix += f". `{command}` lists every such line"
    return BuildError(message, fix=fix, remedy=AddFlags(advice.flags) if advice.flags else None)


def _choose_advice(
    error: str, context: str, source: ProjectSource | None, settings: Settings, *, in_container: bool
) -> BuildAdvice:
    """Return the most specific advice for an error. The last resort is to debug it in the build's shell."""
    if not in_container:
        advice = missing_compiler_advice(error, context)
        if advice:
            return advice
    if advice := known_cause_advice(context, translated=settings.translate_x86):
        return advice
    if is_missing_source_file(error):
        fix = "add it with --patch" if source and source.commit else FOR_MISSING_SOURCE
        return BuildAdvice(f"the source lacks a file that it builds: {fix}")
    if advice := missing_input_advice(error, context, settings, in_container=in_container):
        return advice
    if settings.keep_build:
        return BuildAdvice("try the failing step in the build's shell, and pass any edit with --patch")
    return BuildAdvice("run it again with --keep-build, for a shell in which to try the failing step")


def _build_from_repository(source: ProjectSource) -> BuildFromSource | None:
    """Return the remedy of building an sdist's project from its repository, if its metadata names one."""
    if not source.is_sdist:
        return None
    project = read_project(source.folder)
    if not project.repository:
        return None
    return BuildFromSource(
        project.name or "", project.version, flags=(), has_sdist=True, repository=project.repository
    )


def _with_project_relative_path(error: str, context: str, copy: Path) -> str:
    """Return the error with its file's path from the project's top, and not from where the compiler ran."""
    location = _FILE_AND_LINE.match(error)
    if not location:
        return error
    # From outside the project, the compiler driver reaches it through a link named "source".
    tail = re.sub(r"^(?:\.\./)+(?:source/)?", "", os.path.normpath(location[1]))
    name = Path(tail).name
    files = [Path(parent, name) for parent, _, names in os.walk(copy) if name in names]
    files = [file for file in files if str(file).endswith(f"/{tail}")]
    if len(files) > 1:
        # The compiler quotes the faulty line, which tells files of the same name apart.
        files = [file for file in files if _is_line_quoted(file, int(location[2]), context)]
    if len(files) != 1:
        return error
    return str(files[0].relative_to(copy)) + error[location.end(1) :]


def _is_line_quoted(file: Path, number: int, context: str) -> bool:
    """Return whether the file's line with this number appears in `context`, whitespace aside."""
    if not file.is_file():
        return False
    lines = file.read_text("utf-8", "replace").splitlines()
    if not 1 <= number <= len(lines):
        return False
    line = "".join(lines[number - 1].split())
    return bool(line) and line in "".join(context.split())


def first_error(log: Path) -> tuple[str, str]:
    """Return the line of a log that best says what went wrong, and the text around it."""
    # A compiler's later errors follow from its first. Of other errors, the build survived all but the last.
    for pattern, choose in (
        (_COMPILER_ERROR, min),
        (_BUILD_TOOL_ERROR, min),
        (_PYTHON_ERROR, max),
        (_ANY_ERROR, max),
    ):
        matching = (number for number, line in enumerate(_read_lines(log)) if pattern.search(line))
        number = choose(matching, default=None)
        if number is not None:
            start = max(number - _CONTEXT_LINES, 0)
            context = list(islice(_read_lines(log), start, number + _CONTEXT_LINES + 1))
            line, *following = context[number - start :]
            return _shorten(_with_continuation(line, following)), "\n".join(context)

    tail = deque((line for line in _read_lines(log) if not _BOILERPLATE.match(line)), maxlen=_CONTEXT_LINES)
    if not tail:
        return "it printed nothing", ""
    return _shorten(tail[-1]), "\n".join(tail)


def _with_continuation(line: str, following: list[str]) -> str:
    """Join an error line that ends in a colon with the paragraph after it. CMake's first line only says where."""
    if not line.endswith(":"):
        return line
    text = "\n".join(following).partition("Call Stack")[0]
    paragraph, *later = text.strip().split("\n\n")
    if paragraph.endswith((":", "such as")) and later:
        paragraph += f" {later[0]}"
    location = _CMAKE_LOCATION.fullmatch(line)
    if location and paragraph:
        return " ".join([*paragraph.rstrip(".").split(), f"({location[1]})"])
    return " ".join([line, *paragraph.split()])


def _shorten(line: str) -> str:
    """Shorten the paths in an error line, and cut out its middle if it is still too long."""
    # A package's file is named from site-packages, the project's from its top, and the cache's by its last part.
    line = re.sub(r"[^\s'\"(]*/site-packages/", "", line)
    line = line.replace(f"{cache.location()}/", "/<cache>/")
    line = re.sub(rf"[^\s'\"(]*/{COPY_FOLDER}/[^/\s]+/", "", line)
    line = re.sub(r"/<cache>/[^\s'\":]*/", ".../", line).replace("/<cache>/", ".../")
    if len(line) <= _MAX_ERROR_LENGTH:
        return line
    half = _MAX_ERROR_LENGTH // 2
    return f"{line[:half]} ... {line[-half:]}"


def _find_line(log: Path, pattern: re.Pattern[str]) -> str | None:
    """Return the first line of a log in which the pattern is found."""
    return next(filter(pattern.search, _read_lines(log)), None)


def _read_lines(log: Path) -> Iterator[str]:
    """Yield a log's lines without colour codes, up to the list of compiler commands at its end."""
    if not log.exists():
        return
    with log.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            if line == COMMANDS_HEADING:
                return
            # A command line can be a megabyte long, but no error is.
            yield COLOUR_CODE.sub("", line[: 4 * _MAX_ERROR_LENGTH]).strip()
