"""Run other programs, and find out how many cores and how much memory they may use."""

import errno
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tms_wheelkit import progress
from tms_wheelkit.errors import ToolError
from tms_wheelkit.files import DATA
from tms_wheelkit.urls import redacted

Command = Sequence[str | Path]
T = TypeVar("T")
R = TypeVar("R")
_GRACE_SECONDS = 5
_SUPERVISOR = DATA / "supervise.py"
# In a thread of `in_parallel`, the attribute `children` is the set of programs to kill after a failure.
_this_thread = threading.local()


def _start(command: Command, **options: Any) -> "subprocess.Popen[str]":
    """Start a program in a session of its own, so that signals reach it and its children only from here."""
    try:
        return subprocess.Popen(
            command, encoding="utf-8", errors="replace", start_new_session=True, **options
        )
    except (FileNotFoundError, PermissionError) as error:
        raise _cannot_run(command, error.strerror) from None


def _cannot_run(command: Command, reason: str | None) -> ToolError:
    """Return the error for a program that could not be started."""
    return ToolError(f"cannot run {command[0]}: {reason}", fix="check that it is installed and on PATH")


@contextmanager
def _running(
    command: Command, env: Mapping[str, str] | None, cwd: Path | None, stderr: int
) -> Iterator["subprocess.Popen[str]"]:
    """Start a program with its output on a pipe, and stop it if the block raises."""
    children: set[subprocess.Popen[str]] = getattr(_this_thread, "children", set())
    with _start(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
    ) as child:
        children.add(child)
        try:
            yield child
        except BaseException:
            _stop(child)
            raise
        finally:
            children.discard(child)


def _stop(child: "subprocess.Popen[str]") -> None:
    """Interrupt a program and its children, and kill those that are left after a few seconds."""
    if not hasattr(os, "killpg"):
        child.kill()
        return
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGINT)
        child.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def capture(
    command: Command,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
) -> "subprocess.CompletedProcess[str]":
    """Run a program to its end and return what it printed, whatever its exit status."""
    with _running(command, env, cwd, subprocess.PIPE) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ToolError(
                f"{Path(command[0]).name} gave no answer in {timeout:g} s", fix="run it by hand to see why"
            ) from None
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def run(command: Command, *, fix: str, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Run a program and return its standard output. If it fails, raise a ToolError with this `fix`."""
    result = capture(command, env=env, cwd=cwd)
    if result.returncode == 0:
        return result.stdout
    last_lines = (result.stderr or result.stdout).strip().splitlines()[-6:]
    reason = " ".join(line.strip() for line in last_lines) or f"exit {result.returncode}"
    if "No space left on device" in reason:
        raise OSError(errno.ENOSPC, "No space left on device")
    raise ToolError(f"{Path(command[0]).name} failed: {reason}", fix=fix)


def stream(
    command: Command,
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    lifetime: ExitStack | None = None,
    spare_daemons: bool = False,
) -> int:
    """Run a program, adding its output to `log` and showing it as progress. Return its exit status.

    Processes that it leaves running are ended when it ends, or when `lifetime` closes if that is given, or when
    this process is killed. A command that runs podman must set `spare_daemons`, since podman cannot remove a
    container whose monitor was killed.
    """
    with ExitStack() as stack, log.open("a", encoding="utf-8") as file:
        stack.callback(progress.output_ended)
        if sys.platform == "linux":
            mode = "spare" if spare_daemons else "adopt"
            supervised: Command = [sys.executable, "-IS", _SUPERVISOR, mode, *command]
            supervisor = _running_until_stdin_closes(supervised, subprocess.PIPE, env=env, cwd=cwd)
            child = (lifetime or stack).enter_context(supervisor)
        else:
            child = stack.enter_context(_running(command, env, cwd, subprocess.STDOUT))
        for line in map(redacted, child.stdout or ()):
            file.write(line)
            file.flush()
            progress.output(line.rstrip("\n"))
        if not child.stderr:
            return child.wait()
        # The supervisor writes the program's exit status, or why it could not start, to standard error.
        answer = child.stderr.readline().strip()
    if not answer.lstrip("-").isdigit():
        raise _cannot_run(command, answer or "it was killed")
    return int(answer)


@contextmanager
def _running_until_stdin_closes(
    command: Command, output: int, **options: Any
) -> Iterator["subprocess.Popen[str]"]:
    """Start a program that cleans up when its standard input closes, and close that when the block ends.

    The pipe also closes if this process is killed, so the clean-up always runs.
    """
    child = _start(command, stdin=subprocess.PIPE, stdout=output, stderr=output, **options)
    try:
        yield child
    finally:
        # Popen's own context manager would not wait for the program after Ctrl-C.
        for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
            pipe.close()
        child.wait()


@contextmanager
def run_afterwards(command: Command) -> Iterator[None]:
    """Run a command when the block ends, even if that is because this process was killed."""
    if os.name == "nt":  # Windows has no shell that could wait for this process
        try:
            yield
        finally:
            capture(command)
        return
    with _running_until_stdin_closes(
        ["/bin/sh", "-c", 'read -r _; exec "$@"', "sh", *command], subprocess.DEVNULL
    ):
        yield


def in_parallel(function: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """Call a function on each item, on up to `jobs` threads, and return the results in order.

    The first failure in the order of `items` is raised. That, or Ctrl-C, kills the other threads' programs.
    """
    results: list[Future[R]] = [Future() for _ in items]
    waiting = deque(zip(items, results, strict=True))
    children: set[subprocess.Popen[str]] = set()

    def work() -> None:
        """Call the function on waiting items until none is left, and store each result or exception."""
        _this_thread.children = children
        with suppress(IndexError):  # no items are left
            while True:
                item, result = waiting.popleft()
                try:
                    result.set_result(function(item))
                except BaseException as error:
                    result.set_exception(error)

    # With daemon threads, unlike a pool's, Ctrl-C does not have to wait for a long download.
    for _ in range(min(jobs, len(items))):
        threading.Thread(target=work, daemon=True).start()
    try:
        return [result.result() for result in results]
    finally:
        waiting.clear()
        for child in list(children):
            child.kill()


def usable_cores() -> int:
    """Return how many cores this process may use, within its affinity and its container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for quota, *rest in _cgroup_values("cpu.max", "cpu", "cpu.cfs_quota_us"):
        if quota.isdigit():
            period = int(rest[0]) if rest else 100_000
            cores = min(cores, max(1, round(int(quota) / period)))
    return cores


def usable_memory() -> int:
    """Return the bytes of memory that this process may use, within its container's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit, *_ in _cgroup_values("memory.max", "memory", "memory.limit_in_bytes"):
        if limit.isdigit():
            memory = min(memory, int(limit))
    return memory


def free_memory() -> int:
    """Return the bytes of `usable_memory` that other programs are not using. This works on Linux only."""
    memory = usable_memory()
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith("MemAvailable:"):
            memory = min(memory, int(line.split()[1]) * 1024)
    return memory


def _cgroup_values(v2_file: str, v1_controller: str, v1_file: str) -> Iterator[list[str]]:
    """Yield the words in a limit's file, for this process's cgroup and for each cgroup above it."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)  # version 2 names no controllers
        if controllers and v1_controller not in controllers.split(","):
            continue
        file_name = v1_file if controllers else v2_file
        for level in (Path(group), *Path(group).parents):
            file = Path("/sys/fs/cgroup", controllers, level.relative_to("/"), file_name)
            with suppress(OSError):
                words = file.read_text().split()
                if words:
                    yield words
