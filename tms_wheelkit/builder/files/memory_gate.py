"""Runs a compiler once there is memory for it, and again alone if it is killed. It is never imported.

Arguments: a file of settings, which `wrappers/memory.py` writes, and the command. WHEELKIT_FILE names the source.
A reservation is a locked file with its size in its name, so the kernel frees it however its holder ends.
"""
# ruff: noqa: PTH108, PTH118, PTH119, PTH122, PTH123, PTH208 (pathlib is slow to import)

import fcntl
import json
import os
import re
import signal
import sys
import time
from typing import Any

Settings = dict[str, Any]
MARGIN = 1.2  # over a measured peak


def earlier_peaks(history: str) -> dict[str, int]:
    """The latest for each source. A line that is cut or damaged is passed over."""
    try:
        with open(history, "rb") as file:
            lines = re.findall(rb"(?m)^(\d+) (.+)\n", file.read())
    except OSError:
        return {}
    return {os.fsdecode(source): int(peak) for peak, source in lines}


def expected_bytes(source: str, settings: Settings) -> int:
    peaks = earlier_peaks(settings["history"])
    suffix = os.path.splitext(source)[1]
    if source in peaks:
        each = peaks[source] * MARGIN
    elif similar := [peak for name, peak in peaks.items() if name.endswith(suffix)]:
        each = max(max(similar) * MARGIN, settings["least_for_cuda"] if suffix == ".cu" else 0)
    else:
        each = settings["unknown"]
    # nvcc's threads each run a compiler, and their peaks coincide.
    threads = os.environ.get("WHEELKIT_NVCC_THREADS", "")
    at_once = min(int(threads), settings["gpus"]) if suffix == ".cu" and threads.isdecimal() else 1
    return int(each * max(at_once, 1))


def reserved_bytes(folder: str) -> int:
    total = 0
    for name in os.listdir(folder):
        if name != "line":
            with open(os.path.join(folder, name), "r+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(file.name)
                except BlockingIOError:
                    total += int(name.partition("-")[0])
    return total


def reserve(source: str, settings: Settings, *, alone: bool) -> int:
    """Waits for room, and returns the reservation. What exceeds all the room runs when nothing else does."""
    folder, room = settings["reservations"], settings["room"]
    with open(os.path.join(folder, "line"), "w") as line:
        fcntl.flock(line, fcntl.LOCK_EX)  # only the first in line polls, so small files cannot starve it
        while True:
            taken = reserved_bytes(folder)
            size = room if alone else min(expected_bytes(source, settings), room)
            if taken + size <= room:
                break
            while reserved_bytes(folder) == taken:
                time.sleep(0.05)
        reservation = os.open(
            os.path.join(folder, f"{size}-{os.urandom(6).hex()}"), os.O_RDWR | os.O_CREAT, 0o600
        )
        fcntl.flock(reservation, fcntl.LOCK_EX)
    return reservation


def run(command: list[str]) -> tuple[int, bytes, int]:
    """Its exit status as a shell gives it, its messages, and the peak memory of its largest process."""
    messages, into = os.pipe()
    child = os.posix_spawn(
        command[0],
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, into, 2)],
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    os.close(into)
    with open(messages, "rb") as stream:
        said = stream.read()
    _, waited, usage = os.wait4(child, 0)
    status = os.waitstatus_to_exitcode(waited)
    return (status if status >= 0 else 128 - status), said, usage.ru_maxrss * 1024


def append(path: str, line: str) -> None:
    try:
        with open(path, "ab") as file:
            file.write(os.fsencode(f"{line}\n"))
    except OSError:  # no record is worth a compile
        pass


def main(settings: Settings, source: str, command: list[str]) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    append("/proc/self/oom_score_adj", "1000")  # so that the kernel kills a compiler, and not the build
    os.environ["WHEELKIT_IN_COMPILER"] = "1"
    for alone in (False, True):
        reservation = reserve(source, settings, alone=alone)
        status, said, peak = run(command)
        lines = said.decode(errors="replace").splitlines() if status else []
        is_killed = status == 128 + signal.SIGKILL or any(
            re.search(settings["killed"], each) for each in lines
        )
        if is_killed or not status:
            # One that was killed would have taken more.
            append(settings["history"], f"{peak * (2 if is_killed else 1)} {source}")
        os.close(reservation)
        if not is_killed:
            break
        if alone:
            said += os.fsencode(f"{settings['killed_alone']}{os.path.basename(source)}\n")
        else:
            append(settings["record"], f"killed {source}")
            os.environ.pop("NVCC_APPEND_FLAGS", None)  # which holds only our --threads by now
    append(settings["record"], f"{'failed' if status else 'compiled'} {source}")
    sys.stderr.buffer.write(said)
    return status


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as given:
        sys.exit(main(json.load(given), os.environ.pop("WHEELKIT_FILE"), sys.argv[2:]))
