"""`verify -r` and `build -r` on the requirements of ComfyUI, for a DGX Spark.

Run as `python -m benchmarks.stacks`, in a clone that has the history. It downloads about 6 GB, and takes some
ten minutes and 20 GB of disk.
"""

import json
import subprocess
from pathlib import Path

from benchmarks.harness import WHEELKIT, Command, finish, measure, print_table
from tms_wheelkit import cache

PACKAGES = """
comfyui-frontend-package==1.57.1 comfyui-workflow-templates==0.11.97 comfyui-embedded-docs==0.5.14 torch torchsde
torchvision numpy einops transformers tokenizers sentencepiece safetensors aiohttp yarl pyyaml pillow scipy tqdm psutil
alembic sqlalchemy filelock av comfy-kitchen==0.2.39 comfy-aimdo==0.5.6 requests simpleeval blake3 kornia spandrel
pydantic pydantic-settings pyopengl comfy-angle
"""
TARGET = ("-r", "requirements.txt", "--arch", "aarch64", "--gpu", "spark", "--python", "3.12")
ROOT = Path(__file__).parent.parent
RELEASE_0_2 = "7d1ecba"
MOST_OF_ITS_BYTES = 0.7
# Runs a command line, and notes how many bytes of wheels and pages it took from the network.
_COUNTING = """
import json, sys, urllib3
from tms_wheelkit.cli import main
replies, start = [], urllib3.HTTPResponse.__init__
urllib3.HTTPResponse.__init__ = lambda self, *a, **k: (replies.append(self), start(self, *a, **k))[1]
code = main.run(sys.argv[1:])
json.dump(sum(reply.tell() for reply in replies), open("bytes.json", "w"))
sys.exit(code)
"""


def bytes_of_first_verify(checkout: Path, work: Path) -> int:
    """Return how much `verify -r` downloads with an empty cache, using the package in `checkout`."""
    command: Command = [WHEELKIT.with_name("python"), "-c", _COUNTING, "verify", *TARGET]
    with cache.scratch("benchmark", is_large=True) as empty:
        variables = {cache.CACHE_VARIABLE: str(empty), "PYTHONPATH": str(checkout)}
        measure(f"a first `verify -r`, with {checkout}", command, cwd=work, env=variables)
    return int(json.loads((work / "bytes.json").read_text()))


def export_release(folder: Path) -> Path:
    """Write release 0.2.0's package into `folder`."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE_0_2, "tms_wheelkit"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def main() -> None:
    with cache.scratch("benchmark", is_large=True) as work:
        (work / "requirements.txt").write_text("\n".join(PACKAGES.split()))
        ours = bytes_of_first_verify(ROOT, work)
        released = bytes_of_first_verify(export_release(work / "release"), work)
        first = measure("`build -r`", [WHEELKIT, "build", *TARGET], cwd=work)
        again = measure("`build -r`, unchanged", [WHEELKIT, "build", *TARGET], runs=3, cwd=work)

    print_table("ComfyUI's requirements for a DGX Spark", [first, again])
    sizes = f"{ours / 1e6:.0f} of {released / 1e6:.0f} MB, {ours / released:.2f}"
    finish(
        {
            f"an unchanged second run in under 10 s ({again.seconds:.1f} s)": again.seconds < 10,
            f"and under 1 GB ({again.peak_bytes / 1e6:.0f} MB)": again.peak_bytes < 1e9,
            f"a first `verify -r` downloads at most {MOST_OF_ITS_BYTES} of what 0.2.0 does ({sizes})": (
                ours <= MOST_OF_ITS_BYTES * released
            ),
        }
    )


if __name__ == "__main__":
    main()
