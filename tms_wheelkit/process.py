"""Running other programs, and how much of the machine they may use."""

import errno
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tms_wheelkit import progress
from tms_wheelkit.errors import ToolError

Command = Sequence[str | Path]
_GRACE_SECONDS = 5


@contextmanager
def _started(
    command: Command, env: Mapping[str, str] | None, cwd: Path | None, stderr: int
) -> Iterator["subprocess.Popen[str]"]:
    """Start a program in its own process group, so that an interruption ends its children too."""
    try:
        child = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except (FileNotFoundError, PermissionError) as error:
        raise ToolError(
            f"cannot run {command[0]}: {error.strerror}", fix="check that it is installed and on PATH"
        ) from None
    with child:
        try:
            yield child
        except BaseException:
            _stop(child)
            raise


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
    command: Command, log: Path, *, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> int:
    """Run a program, adding its output to `log` and showing it as progress. Return its exit status."""
    with log.open("a", encoding="utf-8") as file, _started(command, env, cwd, subprocess.STDOUT) as child:
        for line in child.stdout or ():
            file.write(line)
            file.flush()
            progress.output(line.rstrip("\n"))
        return child.wait()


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
