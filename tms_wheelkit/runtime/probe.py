"""Run `load_probe.py` under the target's Python, answer its questions, and read its journal.

The two processes talk through the files of one directory:

- `plan` tells the probe what to do, and `steps` gives it the steps if the plan had none.
- `journal` gets one Python tuple for each event, and `output` gets all that the wheel's code prints.
- `questions` and `answers` are FIFOs. A question is a (kind, name) pair. With the kinds "library", "module" and
  "project", the probe asks for something that it lacks. "started", "steps" and "torch" are for head_start.py.
"""

import ast
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Literal

from tms_wheelkit import process
from tms_wheelkit.urls import redacted

_PROBE = Path(__file__).with_name("load_probe.py")
_MAX_OUTPUT_BYTES = 1 << 20

YES: Final = "y"
NO: Final = "n"
# Ends the probe, as when the environment has changed in a way that a running Python would miss.
RESTART: Final = "r"
Answer = Literal["y", "n", "r"] | list[str]  # a list gives the steps to a probe that waits for them


@dataclass
class LoadResult:
    """The result of one step: the import of a module, or the dlopen of a file."""

    step: str
    error: str | None = None  # it has a line for each exception that led to it
    # If the process ended in this step: its exit status, or minus a signal's number.
    exit_status: int | None = None
    ran_out_of_cpu_time: bool = False
    importing: Sequence[str] = ()  # the imports that were under way when it failed, the outermost first
    missing_module: str | None = None  # the module that was not found
    flushed_by: list[str] = field(default_factory=list)  # the modules or files that turned subnormals off
    output: str = ""  # what the process printed, such as LD_DEBUG's trace
    mapped: list[Path] = field(default_factory=list)  # every file that the process had loaded after the step
    # The files that this step loaded, each by the name under which it was asked for.
    loaded: dict[str, Path] = field(default_factory=dict)
    # Those of `loaded` that came from this machine or its Python, not from a wheel or the driver's stubs.
    loaded_from_host: dict[str, Path] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.error is None

    @property
    def failed_at(self) -> str:
        """The outermost package of the step's module that failed to import, or else the step itself."""
        packages = (name for name in self.importing if is_within(self.step, name))
        return min(packages, key=len, default=self.step)


def is_within(module: str, package: str) -> bool:
    """Return whether a module is a package, or is inside it."""
    return f"{module}.".startswith(f"{package}.")


@dataclass(frozen=True, kw_only=True)
class ProbePlan:
    """What `load_probe.py` must load, and within which limits."""

    # Dotted names to import, and absolute paths to open. With none, it imports torch and then asks for them.
    steps: Sequence[str]
    timeout: float  # in seconds, for each import or dlopen
    cpu_limit: float = 0  # the same for CPU time; 0 for no limit
    cxx_runtime: Path | None = None  # a libstdc++ to load before the steps
    root: Path  # the files below it come from wheels, so ctypes may open them


def run_probe(
    python: process.Command,
    plan: ProbePlan,
    environment: Mapping[str, str],
    folder: Path,
    answer: Callable[[str, str], Answer],
) -> list[LoadResult] | None:
    """Run `load_probe.py` in an empty directory, and call `answer` for each request that it sends.

    Return a result for each import or dlopen that it tried, or None if it was told to restart.
    """
    _prepare_folder(folder, plan)
    home = folder / "home"
    home.mkdir()
    variables = {"PATH": os.defpath, "LANG": "C.UTF-8", "HOME": str(home), "TMPDIR": str(home), **environment}
    # Without -S, a .pth file could load something before a library that must load by itself.
    only_opens_files = plan.steps and all(step.startswith("/") for step in plan.steps)
    command = [*python, "-IS" if only_opens_files else "-I", _PROBE, folder]
    status = 0
    stderr = ""

    def answer_questions() -> None:
        """Read the script's requests from one FIFO and reply on the other, until an empty line comes."""
        while line := questions.readline().strip():
            kind, name = ast.literal_eval(line.decode())
            reply = answer(kind, name)
            if isinstance(reply, list):
                (folder / "steps").write_text(ascii(reply), "ascii")
                reply = YES
            answers.write(reply.encode())

    def run_process() -> None:
        """Run the script, keep its exit status and stderr, and then stop `answer_questions`."""
        nonlocal status, stderr
        try:
            # The probe times each step with an alarm. This limit is for a wheel that takes over that alarm.
            result = process.capture(command, env=variables, cwd=home, timeout=60 * plan.timeout)
        finally:
            questions.write(b"\n")  # an empty line ends answer_questions
        status, stderr = result.returncode, result.stderr

    # A FIFO that is open for both reading and writing neither waits for the other process nor closes with it.
    with (
        (folder / "questions").open("r+b", buffering=0) as questions,
        (folder / "answers").open("r+b", buffering=0) as answers,
    ):
        process.in_parallel(lambda task: task(), [answer_questions, run_process], 2)
    return _read_journal(folder, plan, status, stderr)


def _prepare_folder(folder: Path, plan: ProbePlan) -> None:
    """Write the plan, and create the other files and FIFOs that `load_probe.py` opens."""
    fields = (
        list(plan.steps),
        math.ceil(plan.timeout),
        plan.cpu_limit,
        str(plan.cxx_runtime or ""),
        f"{plan.root.resolve()}/",
    )
    (folder / "plan").write_text(ascii(fields), "ascii")
    (folder / "journal").touch()
    (folder / "output").touch()
    os.mkfifo(folder / "questions")
    os.mkfifo(folder / "answers")


def _read_journal(folder: Path, plan: ProbePlan, status: int, stderr: str) -> list[LoadResult] | None:
    """Return the results from the events that `load_probe.py` logged, or None if it ended to restart."""
    output = folder / "output"
    results: list[LoadResult] = []
    mapped: list[Path] = []
    # If the probe dies before its first step, that step gets the blame.
    current = LoadResult(plan.steps[0] if plan.steps else "")
    is_step_done = False
    output_start = 0
    last_importing_line = "('importing', [])"
    for line in (folder / "journal").read_text("ascii", "replace").splitlines():
        # Not parsed yet: torch has thousands, and only the last one matters.
        if line.startswith("('importing'"):
            last_importing_line = line
            continue
        match ast.literal_eval(line):
            case ("restart",):
                return None
            case ("step", step, output_size):
                current = LoadResult(step)
                is_step_done = False
                output_start = output_size
            case ("flushes", culprit):
                current.flushed_by.append(culprit)
            case ("mapped", names):
                paths = [Path(os.path.normpath(name)) for name in names if "/" in name]
                mapped = mapped + paths  # a new list, since earlier results keep the old one
                current.mapped = mapped
                current.loaded = {path.name: path for path in paths}
            case ("done", failure, output_size):
                current.error, current.importing, current.missing_module = failure or (None, (), None)
                current.output = _read_output(output, output_start, output_size)
                is_step_done = True
                results.append(current)
    if is_step_done and status == 0:
        return results

    # The process died. If it did so between two steps, a thread or a timer of the earlier step is to blame.
    if not is_step_done:
        results.append(current)
    current.exit_status = status
    _, current.importing = ast.literal_eval(last_importing_line)
    current.loaded = {}
    current.output = stderr + _read_output(output, output_start, output.stat().st_size)
    if status == -signal.SIGALRM:
        current.error = f"loading did not end within {plan.timeout:g} s"
    elif status == -signal.SIGPROF and plan.cpu_limit:
        current.error = f"it was still computing after {plan.cpu_limit:g} s"
        current.ran_out_of_cpu_time = True
    else:
        current.error = describe_exit(status, current.output)
    return results


def _read_output(path: Path, start: int, end: int) -> str:
    """Return what `load_probe.py` printed between two offsets. Of a long text, only the end is returned."""
    start = max(start, end - _MAX_OUTPUT_BYTES)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start).decode(errors="replace")


def describe_exit(status: int, output: str) -> str:
    """Return a message that says how a loading process ended, with the last lines that it printed."""
    lines = [line.strip() for line in redacted(output).splitlines() if not line.startswith("qemu: uncaught")]
    last_lines = [line for line in lines if line][-3:]
    last_words = " ".join(last_lines)[-400:]
    if status < 0:
        message = f"the process was killed while loading ({signal.strsignal(-status)})"
    else:
        message = f"the process ended with exit {status} while loading"
    return f"{message}: {last_words}" if last_words else message
