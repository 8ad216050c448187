"""What every benchmark shares: timing whole commands, and a table of ratios to a peer from the same run."""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.process import usable_cores, usable_memory

Command = Sequence[str | Path]
SCRIPTS = Path(sys.executable).parent
WHEELKIT = SCRIPTS / "tms-wheelkit"

# Linux counts a parent's memory in the peak of a child that it starts, so a small process does the starting.
_STOPWATCH = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as figures:
    print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=figures)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Measurement:
    label: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the largest single process, children included


def measure(
    label: str,
    *commands: Command,
    runs: int = 1,
    before: Callable[[], object] | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    exit_codes: Collection[int] = (0,),
) -> Measurement:
    """Time the commands as one job, and return the median of `runs`.

    `before` is called ahead of each run, untimed. `env` adds to the environment.
    """
    environment = {**os.environ, "PATH": f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}", **(env or {})}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed program is not compiled on every start
    results = []
    for number in range(1, runs + 1):
        print(f"{label} ({number} of {runs})", file=sys.stderr)
        if before:
            before()
        os.sync()  # or this run pays for writing out the files of the last
        seconds, cpu, peaks = zip(*(_run(c, cwd, environment, exit_codes) for c in commands), strict=True)
        results.append((sum(seconds), sum(cpu), max(peaks)))
    median_seconds, median_cpu, _ = sorted(results)[len(results) // 2]
    return Measurement(label, median_seconds, median_cpu, max(peak for _, _, peak in results))


def _run(
    command: Command, cwd: Path | None, env: Mapping[str, str], exit_codes: Collection[int]
) -> tuple[float, float, int]:
    with tempfile.NamedTemporaryFile("r") as figures:
        done = subprocess.run(
            [sys.executable, "-ISc", _STOPWATCH, figures.name, *command],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        words = figures.read().split()
    if done.returncode not in exit_codes or not words:
        sys.exit(f"{done.stdout[-4000:]}\nexit {done.returncode} from {shlex.join(map(str, command))}")
    return float(words[0]), float(words[1]), int(words[2])


def print_table(title: str, measurements: Iterable[Measurement], *, peer: Measurement | None = None) -> None:
    """A Markdown table. With a peer, the last column says how many times as fast as it each row is."""
    heads = ["", "time", "CPU time", "largest process", *([f"speed against {peer.label}"] if peer else [])]
    rows = [heads, ["---", *["---:"] * (len(heads) - 1)]]
    for row in measurements:
        cells = [
            row.label,
            f"{row.seconds:.2f} s",
            f"{row.cpu_seconds:.2f} s",
            f"{row.peak_bytes / 1e6:.0f} MB",
        ]
        rows.append([*cells, f"{peer.seconds / row.seconds:.1f}x"] if peer else cells)
    print(f"### {title}\n", *(f"| {' | '.join(cells)} |" for cells in rows), "", sep="\n")


def finish(targets: Mapping[str, bool]) -> None:
    """Print each target with its outcome, then the hardware. Exit with 1 if any was missed."""
    for target, is_met in targets.items():
        print(f"- {'met' if is_met else 'MISSED'}: {target}")
    print(f"\n{hardware()}")
    sys.exit(0 if all(targets.values()) else 1)


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"Measured on {usable_cores()} cores of {models[0] if models else 'an unnamed CPU'}"
        f" ({platform.machine()}) with {usable_memory() / 2**30:.0f} GiB of memory,"
        f" Python {platform.python_version()}."
    )
