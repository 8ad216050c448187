"""Report the GPU, and run a kernel on it. Importing this package needs neither a GPU nor a driver."""

import importlib
from array import array
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

__all__ = ["Gpu", "NoGpuError", "gpu", "saxpy"]


class NoGpuError(RuntimeError):
    """This machine has no NVIDIA GPU that can be used."""


class Gpu(NamedTuple):
    name: str
    sm: int  # 90 for compute capability 9.0
    driver_cuda: str  # the newest CUDA version that the driver supports


def gpu() -> Gpu:
    """The first GPU, as the driver describes it."""
    native = _load()
    try:
        name, sm, driver = native.describe_gpu()
    except RuntimeError as error:
        raise NoGpuError(f"no usable NVIDIA GPU: {error}") from None
    return Gpu(name, sm, f"{driver // 1000}.{driver % 1000 // 10}")


def saxpy(a: float, x: Iterable[float], y: Iterable[float]) -> list[float]:
    """a * x + y, computed on the GPU in single precision."""
    gpu()  # for its clear error where there is none
    return array("f", _load().saxpy(a, array("f", x).tobytes(), array("f", y).tobytes())).tolist()


def _load() -> ModuleType:
    try:
        return importlib.import_module("._native", __name__)
    except ImportError as error:
        if "libcuda.so.1" in str(error):
            raise NoGpuError("no usable NVIDIA GPU: the driver (libcuda.so.1) is not installed") from None
        raise
