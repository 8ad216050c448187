"""A compiler starts only when there is memory for it, going by what the project's files took before."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.compiles import KILLED_ALONE, OUT_OF_MEMORY, RECORD
from tms_wheelkit.builder.inputs import Attempt, usual_memory
from tms_wheelkit.builder.nvcc_wrapper import Words
from tms_wheelkit.builder.wrappers.view import AS_HERE, View
from tms_wheelkit.runtime.host import write_script

FOLDER, HISTORY = "memory", "history"  # in the attempt's folder; a container's copy of the history is in that
# The rest is for the build's Python, the preprocessors and the linker.
_COMPILERS_SHARE = 0.85
_PEAKS_KEPT = 2000
# What a file takes while it is looked up in the compile cache, and while it waits for room.
MEMORY_PER_JOB = 1 << 30


def history_file(attempt: Attempt) -> Path:
    """The peaks of the project's files, which `memory_gate.py` adds to."""
    name = ascii((attempt.inputs.project.name or attempt.source.name, attempt.job.arch))
    return cache.section("hints") / f"memory-{hashlib.sha256(name.encode()).hexdigest()[:32]}.txt"


def write_gate(attempt: Attempt, gpus: int, free: int, *, with_torch: bool, view: View = AS_HERE) -> Words:
    """The command that runs a compiler within `free` bytes, which all of the attempt's compilers share."""
    project, folder, history = attempt.inputs.project, attempt.folder / FOLDER, history_file(attempt)
    (folder / "reservations").mkdir(parents=True)
    with suppress(OSError):
        if len(lines := history.read_bytes().splitlines(keepends=True)) > 2 * _PEAKS_KEPT:
            history.write_bytes(b"".join(lines[-_PEAKS_KEPT:]))
        if view.moved:
            shutil.copyfile(history, folder / HISTORY)
    settings = {
        "room": int(free * _COMPILERS_SHARE),
        "reservations": str(view.path(folder / "reservations")),
        "history": str(view.path(folder / HISTORY) if view.moved else history),
        "unknown": project.memory_per_compiler or usual_memory(with_torch=with_torch),
        "least_for_cuda": project.memory_per_compiler or 0,
        "gpus": gpus,
        "killed": OUT_OF_MEMORY.pattern,
        "killed_alone": KILLED_ALONE,
        "record": str(view.path(attempt.folder / RECORD)),
    }
    (file := folder / "settings.json").write_text(json.dumps(settings))
    return *view.program("memory_gate.py", folder), file


def behind_gate(path: Path, compiler: Path, gate: Words, view: View) -> Path:
    """What the compile cache takes for the compiler, so that a hit waits for nothing."""
    return write_script(
        path,
        f'case ${{WHEELKIT_FILE:+" $* "}} in "" | *" -E "*) exec {view.words(compiler)} "$@" ;; esac',
        f'exec {view.words(*gate, compiler)} "$@"',
    )
