"""torch for aarch64 with the fault that PyTorch's own wheel once had: no way to NVIDIA's libraries.

Made with `wheel` and plain patchelf, so that it owes nothing to the code under test.
`python -m tests.support.broken_torch` prints its path.
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.downloads import download
from tms_wheelkit import cache

SHA256 = "d91aac77f24082809d2c5a93f52a5f085032740a1ebc9252a7b052ef5a4fddc6"
PATCHELF = Path(sys.executable).with_name("patchelf")
BROKEN_RUNPATH = "$ORIGIN:/usr/local/cuda/lib64"


def published_torch():
    """torch 2.11.0 for CPython 3.11 on aarch64."""
    return download("torch", SHA256)


def broken_torch():
    """The wheel's Path, in the cache. Callers must not change it."""
    (wheel,) = cache.part("downloads", "broken-torch", SHA256, _make, movable=True).glob("*.whl")
    return wheel


def _make(folder):
    with cache.scratch("broken-torch") as scratch:
        _run(sys.executable, "-m", "wheel", "unpack", "-d", scratch, published_torch())
        (tree,) = scratch.iterdir()
        for library in tree.glob("torch/lib/lib*.so"):
            if "nvidia" in _run(PATCHELF, "--print-rpath", library):
                _run(PATCHELF, "--set-rpath", BROKEN_RUNPATH, library)
        (metadata,) = tree.glob("*.dist-info/METADATA")
        gpu_requirement = rb"(?m)^Requires-Dist: (nvidia-|cuda-|triton).*\n"
        metadata.write_bytes(re.sub(gpu_requirement, b"", metadata.read_bytes()))
        _run(sys.executable, "-m", "wheel", "pack", "-d", folder, tree)


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    print(broken_torch())
