"""An unchanged rebuild of causal-conv1d against its first build, which takes many minutes.

Both run with the toolchain and torch already downloaded, so the ratio is the compile cache's alone.
"""

import sys
from pathlib import Path

from benchmarks.harness import WHEELKIT, finish, measure, print_table
from tests.support.downloads import download
from tms_wheelkit import cache

LEAST_SPEED_UP = 5
CONFIG = Path(__file__).parent.parent / "configs" / "causal-conv1d.toml"
SDIST_SHA256 = "3202758494eaa7b597ce1c282dfa188889506bfcb92cad3c407d26736bfcd32b"


def main(*more_arguments: str) -> None:
    """Arguments go to the build: `--gpu gh200` makes a shorter run."""
    sdist = download("causal-conv1d", SDIST_SHA256)
    with cache.scratch("benchmark") as folder:
        command = [
            WHEELKIT,
            "build",
            sdist,
            "--config",
            CONFIG,
            "--arch",
            "aarch64",
            "-o",
            folder,
            *more_arguments,
        ]
        no_kernels = ["--env", "CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE"]
        measure("downloading, with no compile", [*command, *no_kernels], exit_codes=(0, 1))
        # This ignores what the compile cache holds, and stores its results as a first build does.
        first = measure("first build", command, env={"CCACHE_RECACHE": "1"})
        again = measure("unchanged rebuild", command)

    print_table("causal-conv1d 1.7.0, for aarch64", [first, again], peer=first)
    speed_up = first.seconds / again.seconds
    finish({f"at least {LEAST_SPEED_UP} times as fast ({speed_up:.1f})": speed_up >= LEAST_SPEED_UP})


if __name__ == "__main__":
    main(*sys.argv[1:])
