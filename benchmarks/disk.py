"""The most disk that a build for aarch64 takes from an empty cache: python -m benchmarks.disk [plain] [torch]"""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WHEELKIT, finish
from tests.support.projects import CSRC
from tests.support.torch_projects import small_extension
from tms_wheelkit import cache

HOSTED_RUNNER = 14e9


def used(folder: Path) -> int:
    """A file with several hard links counts once."""
    return int(subprocess.run(["du", "-sB1", folder], capture_output=True, text=True).stdout.split()[0])


def peak_of_build(source: Path, folder: Path) -> int:
    places = [f"{cache.CACHE_VARIABLE}={folder / 'cache'}", f"TMPDIR={folder}"]
    command = [
        WHEELKIT,
        "build",
        source,
        "--arch=aarch64",
        "--python=3.11",
        "--gpu=gh200",
        "-o",
        folder / "out",
    ]
    peak = 0
    with subprocess.Popen(["env", *places, *command], stdout=sys.stderr) as build:
        while build.poll() is None:
            peak = max(peak, used(folder))
            try:
                build.wait(1)
            except subprocess.TimeoutExpired:
                continue
    if build.returncode:
        sys.exit(build.returncode)
    return peak


def main(cases: list[str]) -> None:
    targets = {}
    for case in cases:
        with cache.scratch("benchmark") as folder:
            peak = peak_of_build(CSRC if case == "plain" else small_extension(folder / "small"), folder)
            figures = f"{peak / 1e9:.1f} GB at most, and {used(folder) / 1e9:.1f} GB left"
        targets[f"{case}: fits a hosted runner's 14 GB ({figures})"] = peak < HOSTED_RUNNER
    finish(targets)


if __name__ == "__main__":
    main(sys.argv[1:] or ["plain", "torch"])
