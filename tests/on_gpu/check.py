"""Run what prepare.py built: python tests/on_gpu/check.py FOLDER.

It needs an sm_90 GPU with a CUDA 13.0 driver, and Python 3.12 with torch 2.11.0, but not tms-wheelkit.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FROM_PIP = """
import os, re
mapped = set(re.findall(r"/\\S*/lib(?:cudart|cublas|nvrtc)\\S*", open("/proc/self/maps").read()))
assert mapped and all("/site-packages/nvidia/" in path for path in mapped), mapped
print(*sorted(path.partition("/site-packages/")[2] for path in mapped), flush=True)
os._exit(0)  # torch-memory-saver's torch hook aborts when its tensors are freed at exit
"""
PAUSES = """
import torch
from torch_memory_saver import torch_memory_saver as saver
saver.hook_mode = MODE
with saver.region(enable_cpu_backup=True):
    tensor = torch.full((2**30,), 7, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
address, before = tensor.data_ptr(), torch.cuda.mem_get_info()[0]
saver.pause()
freed = torch.cuda.mem_get_info()[0] - before
saver.resume()
assert freed > 0.99 * 2**30 and tensor.data_ptr() == address and bool((tensor == 7).all()), freed
print(f"pausing freed {freed >> 20} MiB, and the values came back")
"""
LAUNCHES = """
import ctypes, glob, sys
ctypes.CDLL(glob.glob("nvidia/cu13/lib/libcudart.so.*")[0])
library = ctypes.CDLL(sys.argv[1])
print([getattr(library, f"launch_{n}")() for n in range(2) if hasattr(library, f"launch_{n}")])
"""
NUMBERS = """
import ctypes, glob, math, sys
ctypes.CDLL(glob.glob("nvidia/cu13/lib/libcudart.so.*")[0])
values = (ctypes.c_float * 256)()
if not (error := ctypes.CDLL(sys.argv[1]).numbers(values)):
    assert all(abs(value - math.sin(x) * math.exp(-x / 100)) < 1e-5 for x, value in enumerate(values))
print(f"error {error}" if error else bytes(values).hex())
"""
PROGRAMS = {
    "csrc": "import runpy; runpy.run_module('wheelkit_demo', run_name='__main__')",
    "torch extension": "import runpy; runpy.run_module('wheelkit_torch_demo', run_name='__main__')",
    "repaired wheel": "import ctypes; assert ctypes.CDLL('./repaired/_C.so').sum_of_squares() == 285",
    "torch-memory-saver, torch hook": PAUSES.replace("MODE", "'torch'"),
    "torch-memory-saver, LD_PRELOAD hook": PAUSES.replace("MODE", "'preload'"),
}
NO_KERNEL_IMAGE, UNSUPPORTED_PTX = 209, 222


def python(site, code, *arguments, **variables):
    environment = os.environ | variables
    # The driver may be on it, but a CUDA toolkit must not be.
    folders = environment.get("LD_LIBRARY_PATH", "").split(":")
    environment["LD_LIBRARY_PATH"] = ":".join(
        f for f in folders if f and not list(Path(f).glob("libcudart*"))
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], cwd=site, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def observed(site, library):
    errors = json.loads(python(site, LAUNCHES, library))
    if any(errors):
        assert set(errors) <= {0, NO_KERNEL_IMAGE, UNSUPPORTED_PTX}, errors
        return "ptx-too-new" if UNSUPPORTED_PTX in errors else "partial" if 0 in errors else "unsupported"
    without_jit = python(site, LAUNCHES, library, CUDA_DISABLE_PTX_JIT="1", CUDA_CACHE_DISABLE="1")
    return "jit" if any(json.loads(without_jit)) else "native"


def main(folder, site):
    """The wheels are unpacked beside links to this environment's packages, which stays untouched."""
    for package in ("nvidia", "torch"):
        (site / package).symlink_to(importlib.util.find_spec(package).submodule_search_locations[0])
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    for name, verdict in json.loads((folder / "verdicts.json").read_text()).items():
        launched = observed(site, folder / f"{name}.so")
        assert launched == verdict, (name, verdict, launched)
        print(f"{name}: {launched}, as verify says")
    for whole in sorted(folder.glob("whole-*.so")):
        shrunk = whole.with_name(whole.name.replace("whole", "shrunk"))
        before, after = (python(site, NUMBERS, each, CUDA_CACHE_DISABLE="1") for each in (whole, shrunk))
        assert before == after and "error" not in after, (whole, before, after)
        without_jit = python(site, NUMBERS, shrunk, CUDA_DISABLE_PTX_JIT="1", CUDA_CACHE_DISABLE="1")
        assert ("error" in without_jit) == ("jit" in whole.name), (whole, without_jit)
        print(f"{shrunk.stem}: the same 256 numbers, bit for bit")
    [hook] = site.glob("torch_memory_saver_hook_mode_preload_cu13*.so")
    for name, program in PROGRAMS.items():
        preload = {"LD_PRELOAD": str(hook)} if "LD_PRELOAD" in name else {}
        print(f"{name}: {python(site, program + chr(10) + FROM_PIP, **preload)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        packages = Path(temporary, "site-packages")
        packages.mkdir()
        main(Path(sys.argv[1]).resolve(), packages)
