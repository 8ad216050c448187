"""Let a compiler start only when there is a job slot and enough memory for it.

Each running compiler holds a ticket: a locked file whose name starts with the bytes of memory reserved for
that compiler. The kernel frees the lock when the holder ends, even if it is killed.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .settings import ATTEMPT_DIR, PEAKS, DriverSettings, record_path

# What compilers, shells and build tools print when a process runs out of memory.
OUT_OF_MEMORY_PATTERN = (
    r"Killed signal terminated program|internal compiler error: Killed|died due to signal 9\b"
    r"|terminated with signal 9\b|virtual memory exhausted|out of memory allocating|: memory exhausted"
    r"|Memory allocation failure|catastrophic error: out of memory|\[code=137\]|\] (?:Error 137|Killed)$"
    r"|^Killed$|: +\d+ Killed\b|died with <Signals\.SIGKILL|failed with exit (?:code|status) (?:-9|137)\b"
)
KILLED_ALONE_MESSAGE = "tms-wheelkit: out of memory even with no other compiler running: "

_TICKETS_DIR = f"{ATTEMPT_DIR}/tickets"
_QUEUE_LOCK = f"{_TICKETS_DIR}.line"
_MARGIN_OVER_PEAK = 1.2
_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.5
_IDLE_POLLS_NEEDED = 4


@contextmanager
def job_slot(settings: DriverSettings, memory_needed: Callable[[], int] | None = None) -> Iterator[None]:
    """Wait for a job slot and for memory, and hold both while the block runs.

    `memory_needed` is a function because the estimate improves as other compilers finish. If the block
    replaces this process with exec, the new program holds the slot.
    """
    if not settings.jobs and not memory_needed:
        yield
        return
    os.makedirs(_TICKETS_DIR, exist_ok=True)
    with open(_QUEUE_LOCK, "w") as queue:
        # Only the first process in the queue looks for room, so small files cannot starve a large one.
        fcntl.flock(queue, fcntl.LOCK_EX)
        size = _wait_for_room(settings, memory_needed)
        ticket = os.open(f"{_TICKETS_DIR}/{size}-{os.urandom(6).hex()}", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(ticket, fcntl.LOCK_EX)
    os.set_inheritable(ticket, True)
    try:
        yield
    finally:
        # Closing is not enough: a server that the compiler started may still have the file open.
        fcntl.flock(ticket, fcntl.LOCK_UN)
        os.close(ticket)


def _wait_for_room(settings: DriverSettings, memory_needed: Callable[[], int] | None) -> int:
    """Wait until one more compiler fits, and return the bytes of memory to reserve for it."""
    while True:
        reserved = _reserved_sizes()
        # A compile that needs more than all the memory reserves all of it, and so runs alone.
        size = min(memory_needed(), settings.memory) if memory_needed else 0
        has_slot = not settings.jobs or len(reserved) < settings.jobs
        if has_slot and sum(reserved) + size <= settings.memory:
            return size
        while _reserved_sizes() == reserved:
            time.sleep(_POLL_SECONDS)


def wait_for_idle_core(settings: DriverSettings) -> None:
    """Wait until a core has had no compiler for several polls in a row.

    One poll is not enough, since a core is idle for a moment between any two files.
    """
    slots = settings.jobs or settings.cores
    idle_polls = 0
    while idle_polls < _IDLE_POLLS_NEEDED:
        time.sleep(_IDLE_POLL_SECONDS)
        with open(_QUEUE_LOCK, "w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            if len(_reserved_sizes()) < slots:
                idle_polls += 1
            else:
                idle_polls = 0


def _reserved_sizes() -> list[int]:
    """Return the bytes of memory that each running compiler has reserved. Delete finished ones' lock files."""
    sizes = []
    for name in sorted(os.listdir(_TICKETS_DIR)):
        with open(f"{_TICKETS_DIR}/{name}", "r+b") as ticket:
            try:
                fcntl.flock(ticket, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(ticket.name)
            except BlockingIOError:
                sizes.append(int(name.partition("-")[0]))
    return sizes


def estimate_memory(source: str, settings: DriverSettings) -> int:
    """Estimate the bytes of memory that compiling a source file takes, on all of nvcc's threads."""
    threads = 1
    if os.path.splitext(source)[1] == ".cu":
        # Each thread runs a compiler for one GPU, and they reach their peaks together.
        threads = max(1, min(settings.nvcc_threads, len(settings.gpus)))
    return int(_memory_per_thread(source, settings) * threads)


def _memory_per_thread(source: str, settings: DriverSettings) -> float:
    """Estimate one compiler's memory from the peaks recorded in this build and earlier ones."""
    with open(record_path(PEAKS), "rb") as file:
        peaks = b"\n" + file.read()

    before, found, _ = peaks.rpartition(b" %s\n" % os.fsencode(source))
    own_peak = before.rpartition(b"\n")[2]
    if found and own_peak.isdigit():
        return int(own_peak) * _MARGIN_OVER_PEAK

    suffix = os.path.splitext(source)[1]
    same_language = re.findall(rb"\n(\d+) .*%s(?=\n)" % re.escape(os.fsencode(suffix)), peaks)
    if not same_language:
        return settings.usual_memory
    estimate = max(map(int, same_language)) * _MARGIN_OVER_PEAK
    if suffix == ".cu":
        return max(estimate, settings.least_cuda_memory)
    return estimate
