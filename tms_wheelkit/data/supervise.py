"""Run a command so that nothing it starts outlives tms-wheelkit, even if tms-wheelkit is killed.

This script is never imported. Its arguments are "adopt" or "spare", which says whether the command's daemons are
killed too, and then the command.

It passes the command's output on until the command ends. It then closes its standard output, and writes the exit
status to standard error. When its standard input closes, it kills all that the command started.
"""
# ruff: noqa: PTH123, PTH208 (pathlib takes longer to import than all this takes to run)

import ctypes
import os
import select
import signal
import sys
import time

PR_SET_CHILD_SUBREAPER = 36
GRACE_SECONDS = 5
STDIN, STDOUT, STDERR = 0, 1, 2


def descendants() -> list[int]:
    """Return the ids of all live processes below this one.

    They are found by their parents, since ninja gives each compiler its own process group, and a daemon has its own
    session.
    """
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                # The line is "pid (command) state parent ...", and the command may hold any character.
                state, parent = file.read().rpartition(b")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        if state != b"Z":  # not a zombie
            children.setdefault(int(parent), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.get(pid, [])
    return found[1:]


def signal_descendants(signal_number: int) -> bool:
    """Send a signal to every process below this one. Return whether any received it."""
    reached_any = False
    for pid in descendants():
        try:
            os.kill(pid, signal_number)
            reached_any = True
        except OSError:
            pass
    return reached_any


def spawn(command: list[str], output: int) -> int:
    """Start the command in its own process group, with no input and both outputs on `output`. Return its id."""
    streams = [
        (os.POSIX_SPAWN_DUP2, os.open(os.devnull, os.O_RDONLY), STDIN),
        (os.POSIX_SPAWN_DUP2, output, STDOUT),
        (os.POSIX_SPAWN_DUP2, output, STDERR),
    ]
    # Python changes its own environment under the C locale, and ignores some signals. The command inherits neither.
    with open("/proc/self/environ", "rb") as file:
        entries = file.read().split(b"\0")
    variables = dict(entry.split(b"=", 1) for entry in entries if b"=" in entry[1:])
    default_signals = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT)
    try:
        return os.posix_spawnp(
            command[0], command, variables, file_actions=streams, setsigdef=default_signals, setpgroup=0
        )
    except OSError as error:
        sys.exit(error.strerror)


def relay_output(output: int, child: int) -> int | None:
    """Copy the command's output until it ends, and return its exit status. Return None if tms-wheelkit ends first."""
    # SIGCHLD writes to this pipe, so that select() returns when any child ends.
    wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
    watched = [STDIN, wakeup_reader, output]
    status = None
    while status is None:
        ended_pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if ended_pid == child:
            status = os.waitstatus_to_exitcode(wait_status)
        # After a child has ended, do not block: more may have ended, or this is the last round.
        timeout = 0 if ended_pid else None
        readable, _, _ = select.select(watched, [], [], timeout)
        for descriptor in readable:
            # More than a pipe holds, so the last read gets all that is left.
            data = os.read(descriptor, 1 << 21)
            if descriptor == STDIN:
                return None
            if descriptor == output and data:
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            elif descriptor == output:
                watched.remove(output)
    return status


def wait_until_stdin_closes(output: int) -> None:
    """Wait until tms-wheelkit closes standard input. Discard output meanwhile, so that daemons do not block on it."""
    while True:
        readable, _, _ = select.select([STDIN, output], [], [])
        if STDIN in readable or not os.read(output, 1 << 16):
            break
    os.read(STDIN, 1)


def kill_descendants(child: int, *, is_child_running: bool) -> None:
    """Kill every process below this one. A command that is still running first gets SIGINT and time to clean up."""
    deadline = time.monotonic() + GRACE_SECONDS
    if is_child_running and signal_descendants(signal.SIGINT):
        while child in descendants() and time.monotonic() < deadline:
            time.sleep(0.02)
    while signal_descendants(signal.SIGKILL) and time.monotonic() < deadline + GRACE_SECONDS:
        time.sleep(0.01)


def main(daemons: str, command: list[str]) -> None:
    """Run the command, report its exit status, and kill what is left once standard input closes."""
    if daemons == "adopt":  # orphans then become children of this process, not of init
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.umask(0o022)
    output, output_writer = os.pipe()
    child = spawn(command, output_writer)
    os.close(output_writer)
    status = None
    try:
        status = relay_output(output, child)
        if status is not None:
            os.close(STDOUT)
            os.write(STDERR, b"%d\n" % status)
            wait_until_stdin_closes(output)
    finally:
        kill_descendants(child, is_child_running=status is None)
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
