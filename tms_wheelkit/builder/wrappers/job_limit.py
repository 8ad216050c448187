"""--jobs holds whatever the project passes: its -j is lowered, and each compiler waits for a slot."""

from pathlib import Path

from tms_wheelkit.builder.nvcc_wrapper import packaged_text
from tms_wheelkit.builder.wrappers.view import AS_HERE, View
from tms_wheelkit.runtime.host import words, write_script


def in_slot(compiler: Path, slots: Path, jobs: int | None, view: View = AS_HERE) -> Path:
    """A script that runs `compiler` once fewer than `jobs` others that share the folder `slots` are running."""
    if not jobs:
        return compiler
    slots.mkdir(exist_ok=True)
    waiting = (view.python, "-ISc", packaged_text("take_slot.py.txt"), slots, str(jobs))
    return write_script(
        compiler.with_name(f"{compiler.name}-in-slot"),
        f'run() {{ exec {view.words(compiler)} "$@"; }}',
        f'run_in_slot() {{ exec {view.words(*waiting, compiler)} "$@"; }}',
        packaged_text("slot.sh"),
    )


def write_limited(path: Path, jobs: int, *command: str | Path) -> Path:
    """A script that runs make or ninja with a -j of at most `jobs`."""
    return write_script(
        path, f"most={jobs}", f'run() {{ exec {words(*command)} "$@"; }}', packaged_text("fewer_jobs.sh")
    )
