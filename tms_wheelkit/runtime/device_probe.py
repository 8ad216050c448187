"""Hands fatbins to this machine's NVIDIA driver, in a process of its own. It is never imported.

With no argument it lists the GPUs. With a GPU's number and a file, it loads each [offset, size] that the file's
neighbour `FILE.json` lists, and prints the driver's answer to each. All output is JSON.
"""

import ctypes
import json
import sys
from pathlib import Path

_MAJOR, _MINOR = 75, 76  # the attributes that hold the compute capability


def list_gpus(driver: ctypes.CDLL) -> list[tuple[int, str, int]]:
    count, found = ctypes.c_int(), []
    driver.cuDeviceGetCount(ctypes.byref(count))
    for number in range(count.value):
        name, major, minor = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGetName(name, len(name), number)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, number)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, number)
        found.append((number, name.value.decode(errors="replace"), major.value * 10 + minor.value))
    return found


def error_name(driver: ctypes.CDLL, code: int) -> str | None:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(code, ctypes.byref(name))
    return (name.value or b"error %d" % code).decode() if code else None


def load_each(driver: ctypes.CDLL, gpu: int, path: Path) -> list[str | None]:
    context, module, answers = ctypes.c_void_p(), ctypes.c_void_p(), []
    if code := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu) or driver.cuCtxSetCurrent(context):
        sys.exit(error_name(driver, code))
    with path.open("rb") as file:
        for offset, size in json.loads(Path(f"{path}.json").read_text("ascii")):
            file.seek(offset)
            # Bytes end in a zero, which PTX needs.
            code = driver.cuModuleLoadData(ctypes.byref(module), file.read(size))
            answers.append(error_name(driver, code))
            if not code:
                driver.cuModuleUnload(module)
    return answers


def main() -> object:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    if driver.cuInit(0):
        return []
    return load_each(driver, int(sys.argv[1]), Path(sys.argv[2])) if sys.argv[1:] else list_gpus(driver)


if __name__ == "__main__":
    json.dump(main(), sys.stdout)
