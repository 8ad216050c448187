"""A compiler starts only when there is memory for it, going by what the project's files took before."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.builder.compiles import KILLED_ALONE, OUT_OF_MEMORY, RECORD
from tms_wheelkit.builder.inputs import Attempt, usual_memory
from tms_wheelkit.builder.nvcc_wrapper import packaged_file
from tms_wheelkit.runtime.host import words, write_script

# The rest is for the build's Python, the preprocessors and the linker.
_COMPILERS_SHARE = 0.85
_PEAKS_KEPT = 2000
# What a file takes while it is looked up in the compile cache, and while it waits for room.
MEMORY_PER_JOB = 1 << 30


def write_gate(attempt: Attempt, gpus: int, *, with_torch: bool) -> Path:
    """The settings of `memory_gate.py` for this attempt."""
    project, folder = attempt.inputs.project, attempt.folder / "memory"
    (folder / "reservations").mkdir(parents=True)
    name = hashlib.sha256(ascii((project.name or attempt.source.name, attempt.job.arch)).encode()).hexdigest()
    history = cache.section("hints") / f"memory-{name[:32]}.txt"
    with suppress(OSError):
        if len(lines := history.read_bytes().splitlines(keepends=True)) > 2 * _PEAKS_KEPT:
            history.write_bytes(b"".join(lines[-_PEAKS_KEPT:]))
    settings = {
        "room": int(process.free_memory() * _COMPILERS_SHARE),
        "reservations": str(folder / "reservations"),
        "history": str(history),
        "unknown": project.memory_per_compiler or usual_memory(with_torch=with_torch),
        "least_for_cuda": project.memory_per_compiler or 0,
        "gpus": gpus,
        "killed": OUT_OF_MEMORY.pattern,
        "killed_alone": KILLED_ALONE,
        "record": str(attempt.folder / RECORD),
    }
    (file := folder / "settings.json").write_text(json.dumps(settings))
    return file


def behind_gate(path: Path, compiler: Path, gate: Path) -> Path:
    """What the compile cache takes for the compiler, so that a hit waits for nothing."""
    waiting = (sys.executable, "-IS", packaged_file("memory_gate.py"), gate)
    return write_script(
        path,
        f'case ${{WHEELKIT_FILE:+" $* "}} in "" | *" -E "*) exec {words(compiler)} "$@" ;; esac',
        f'exec {words(*waiting, compiler)} "$@"',
    )
