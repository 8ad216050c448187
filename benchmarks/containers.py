"""The toolchain backend against plain cibuildwheel under QEMU, on torch-memory-saver for aarch64.

It needs an x86_64 machine, and makes the tests' aarch64 image if that is not there yet.
"""

import sys

from benchmarks.harness import WHEELKIT, finish, measure, print_table
from tests.support import engine, images
from tests.support.downloads import torch_memory_saver_sdist
from tms_wheelkit import cache
from tms_wheelkit.platforms import host_arch

LEAST_TIMES_AS_FAST = 5


def main() -> None:
    if host_arch() == "aarch64":
        sys.exit("this machine runs aarch64 containers with no emulator: use an x86_64 one")
    sdist = torch_memory_saver_sdist()
    with cache.scratch("benchmark") as folder, engine.podman() as podman, engine.emulation("aarch64") as qemu:
        image = images.cuda_image(podman, "aarch64", qemu)
        # With no repair and no audit, which favours it: our row repairs, verifies and loads the wheel.
        options = {
            "CIBW_MANYLINUX_AARCH64_IMAGE": image,
            "CIBW_CONTAINER_ENGINE": "podman; disable_host_mount: true",
            "CIBW_ENVIRONMENT": "TMS_CUDA_MAJOR=13 CUDA_HOME=/usr/local/cuda",
            "CIBW_REPAIR_WHEEL_COMMAND": "",
            "CIBW_AUDIT_COMMAND": "",
        }
        cibuildwheel = [*qemu, sys.executable, "-m", "cibuildwheel", sdist, "--only=cp311-manylinux_aarch64"]
        peer = measure("cibuildwheel under QEMU", cibuildwheel, cwd=folder, env=podman.variables | options)

        build = [WHEELKIT, "build", sdist, "--arch=aarch64", "--cuda=13.0", f"--python={images.PYTHON}"]
        build += ["--env=TMS_CUDA_MAJOR={cuda_major}", "--output-dir", folder / "ours"]
        measure("filling the cache", build)
        toolchain = measure("toolchain backend, no compile cache", build, runs=3, env={"CCACHE_DISABLE": "1"})

    print_table("torch-memory-saver 0.0.10, for aarch64", [peer, toolchain], peer=peer)
    print("CPU time and memory leave out what runs inside a container.\n")
    ratio = peer.seconds / toolchain.seconds
    target = f"the toolchain backend is at least {LEAST_TIMES_AS_FAST} times as fast ({ratio:.1f})"
    finish({target: ratio >= LEAST_TIMES_AS_FAST})


if __name__ == "__main__":
    main()
