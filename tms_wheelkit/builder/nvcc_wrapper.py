"""The script that stands in for nvcc on both backends. It is plain sh, and needs nothing of this package to run."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.runtime.host import words

Words = Sequence[str | PurePath]


def packaged_file(name: str) -> Path:
    return Path(__file__).parent / "files" / name


def packaged_text(name: str) -> str:
    return packaged_file(name).read_text("utf-8")


def nvcc_wrapper(
    nvcc: Words,
    gpus: Sequence[GpuTarget],
    *,
    cuda: CudaVersion | None = None,
    has_host_compiler: bool = False,
    device_runtime: bool = True,
) -> str:
    """A script that compiles for `gpus` in place of those that its arguments name.

    `nvcc` is the command that runs the real one, with any compile cache before it. If that `has_host_compiler`,
    the caller's -ccbin is dropped. If WHEELKIT_NVCC_THREADS is set when it runs, that replaces the caller's --threads.
    """
    flags = () if device_runtime else ("--cudadevrt=none",)
    lines = (
        "#!/bin/sh",
        f"device_runtime={'1' if device_runtime else ''}",
        f"gpus={words(' '.join(gpu.code for gpu in gpus))}",
        f"ptx={words(' '.join(gpu.code for gpu in gpus if gpu.ptx))}",
        # Not every driver that runs CUDA 12 can unpack such code.
        f"compress={'1' if cuda and cuda.major >= 13 else ''}",
        f"own_host_compiler={'1' if has_host_compiler else ''}",
        f'run_nvcc() {{ exec {words(*nvcc, *flags)} "$@"; }}',
        packaged_text("nvcc.sh"),
    )
    return "\n".join(lines)
