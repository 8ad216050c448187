"""Load fatbins with this machine's NVIDIA driver. This script runs in a process of its own, and is never imported.

With no argument it lists the GPUs. With a GPU's number and a FILE, it loads each [offset, size] that `FILE.json`
lists, and prints the driver's error for each. All output is JSON.
"""

import ctypes
import json
import sys
from pathlib import Path

# The values of CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


def list_gpus(driver: ctypes.CDLL) -> list[tuple[int, str, int]]:
    """Return each GPU's number, name and compute capability."""
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    gpus = []
    for number in range(count.value):
        name = ctypes.create_string_buffer(256)
        major = ctypes.c_int()
        minor = ctypes.c_int()
        driver.cuDeviceGetName(name, len(name), number)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, number)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, number)
        gpus.append((number, name.value.decode(errors="replace"), major.value * 10 + minor.value))
    return gpus


def error_name(driver: ctypes.CDLL, code: int) -> str | None:
    """Return the driver's name for an error code, or None for success."""
    if not code:
        return None
    name = ctypes.c_char_p()
    driver.cuGetErrorName(code, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {code}"


def load_fatbins(driver: ctypes.CDLL, gpu: int, path: Path) -> list[str | None]:
    """Load each listed fatbin of a file on a GPU, and return the error for each, or None."""
    context = ctypes.c_void_p()
    code = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
    if not code:
        code = driver.cuCtxSetCurrent(context)
    if code:
        sys.exit(error_name(driver, code))
    module = ctypes.c_void_p()
    errors = []
    with path.open("rb") as file:
        for offset, size in json.loads(Path(f"{path}.json").read_text("ascii")):
            file.seek(offset)
            # PTX must end in a zero byte, and Python puts one after every bytes object.
            code = driver.cuModuleLoadData(ctypes.byref(module), file.read(size))
            errors.append(error_name(driver, code))
            if not code:
                driver.cuModuleUnload(module)
    return errors


def main() -> object:
    """Return the list of GPUs or, given arguments, each fatbin's load error. It is empty if no driver works."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0):
        return []
    if len(sys.argv) == 1:
        return list_gpus(driver)
    return load_fatbins(driver, int(sys.argv[1]), Path(sys.argv[2]))


if __name__ == "__main__":
    json.dump(main(), sys.stdout)
