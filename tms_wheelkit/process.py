"""Running other programs, and how much of the machine they may use."""

import errno
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tms_wheelkit import progress
from tms_wheelkit.errors import ToolError
from tms_wheelkit.urls import redacted

Command = Sequence[str | Path]
T = TypeVar("T")
R = TypeVar("R")
_GRACE_SECONDS = 5
_SUPERVISOR = Path(__file__).parent / "data" / "supervise.py"
_thread = threading.local()


def _start(command: Command, **options: Any) -> "subprocess.Popen[str]":
    """In a session of its own, so that it can be ended with its children, and only by us."""
    try:
        return subprocess.Popen(
            command, encoding="utf-8", errors="replace", start_new_session=True, **options
        )
    except (FileNotFoundError, PermissionError) as error:
        raise _cannot_run(command, error.strerror) from None


def _cannot_run(command: Command, reason: str | None) -> ToolError:
    return ToolError(f"cannot run {command[0]}: {reason}", fix="check that it is installed and on PATH")


@contextmanager
def _started(
    command: Command, env: Mapping[str, str] | None, cwd: Path | None, stderr: int
) -> Iterator["subprocess.Popen[str]"]:
    children: set[subprocess.Popen[str]] = getattr(_thread, "children", set())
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
    with _started(command, env, cwd, subprocess.PIPE) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ToolError(
                f"{Path(command[0]).name} gave no answer in {timeout:g} s", fix="run it by hand to see why"
            ) from None
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def run(command: Command, *, fix: str, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Run a program that is expected to succeed, and return its standard output."""
    result = capture(command, env=env, cwd=cwd)
    if result.returncode:
        said = " ".join(line.strip() for line in (result.stderr or result.stdout).strip().splitlines()[-6:])
        if "No space left on device" in said:
            raise OSError(errno.ENOSPC, "No space left on device")
        raise ToolError(f"{Path(command[0]).name} failed: {said or f'exit {result.returncode}'}", fix=fix)
    return result.stdout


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

    What it leaves running ends with it, or when `lifetime` closes, or when this process is killed. podman cannot
    remove a container whose monitor was killed, so a command that runs it must `spare_daemons`.
    """
    with ExitStack() as own, log.open("a", encoding="utf-8") as file:
        own.callback(progress.output_ended)
        if sys.platform == "linux":
            supervised: Command = [
                sys.executable,
                "-IS",
                _SUPERVISOR,
                "spare" if spare_daemons else "adopt",
                *command,
            ]
            child = (lifetime or own).enter_context(
                _on_a_lifeline(supervised, subprocess.PIPE, env=env, cwd=cwd)
            )
        else:
            child = own.enter_context(_started(command, env, cwd, subprocess.STDOUT))
        for line in map(redacted, child.stdout or ()):
            file.write(line)
            file.flush()
            progress.output(line.rstrip("\n"))
        if not child.stderr:
            return child.wait()
        answer = child.stderr.readline().strip()
    if not answer.lstrip("-").isdigit():
        raise _cannot_run(command, answer or "it was killed")
    return int(answer)


@contextmanager
def _on_a_lifeline(command: Command, output: int, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """For a program that cleans up when its standard input closes, as it does however this process ends."""
    child = _start(command, stdin=subprocess.PIPE, stdout=output, stderr=output, **options)
    try:
        yield child
    finally:
        # Not left to `with`, which does not wait after Ctrl-C.
        for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
            pipe.close()
        child.wait()


@contextmanager
def afterwards(command: Command) -> Iterator[None]:
    """Run a command when the block ends, even if that is because this process was killed."""
    if os.name == "nt":  # which has no shell to wait
        try:
            yield
        finally:
            capture(command)
        return
    with _on_a_lifeline(["/bin/sh", "-c", 'read -r _; exec "$@"', "sh", *command], subprocess.DEVNULL):
        yield


def in_parallel(function: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """The first failure in the order of `items`, or an interruption, ends the other threads' programs at once."""
    from concurrent.futures import Future

    results: list[Future[R]] = [Future() for _ in items]
    waiting = deque(zip(items, results, strict=True))
    children: set[subprocess.Popen[str]] = set()

    def work() -> None:
        _thread.children = children
        with suppress(IndexError):
            while True:
                item, result = waiting.popleft()
                try:
                    result.set_result(function(item))
                except BaseException as error:
                    result.set_exception(error)

    # Daemons, unlike a pool's threads, do not keep Ctrl-C waiting for a long download.
    for _ in range(min(jobs, len(items))):
        threading.Thread(target=work, daemon=True).start()
    try:
        return [result.result() for result in results]
    finally:
        waiting.clear()
        for child in list(children):
            child.kill()


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for limit in _cgroup_values("cpu.max", "cpu", "cpu.cfs_quota_us"):
        if limit[0].isdigit():
            period = int(limit[1]) if len(limit) > 1 else 100_000
            cores = min(cores, max(1, round(int(limit[0]) / period)))
    return cores


def usable_memory() -> int:
    """The bytes of memory that this process may use, within its container's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_values("memory.max", "memory", "memory.limit_in_bytes")
    return min([memory, *(int(limit[0]) for limit in limits if limit[0].isdigit())])


def free_memory() -> int:
    """The part of `usable_memory` that other programs on this Linux machine leave."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return min([usable_memory(), *(int(line[1]) * 1024 for line in lines if line[0] == "MemAvailable:")])


def _cgroup_values(v2_file: str, v1_controller: str, v1_file: str) -> Iterator[list[str]]:
    """A limit's value in our cgroup and in each one above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and v1_controller not in controllers.split(","):
                continue
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError):
                    folder = Path("/sys/fs/cgroup", controllers, level.relative_to("/"))
                    if words := (folder / (v1_file if controllers else v2_file)).read_text().split():
                        yield words
