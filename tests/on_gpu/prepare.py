"""Build what check.py runs on a GPU: python -m tests.on_gpu.prepare FOLDER. No GPU is needed here."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.binaries import module
from tests.support.downloads import torch_memory_saver_sdist
from tests.support.gpu_cases import CASES, code, kernel_library
from tests.support.wheels import X86_64, make_wheel, members_of
from tms_wheelkit import Settings, build_wheels, repair_wheel, verify_wheels
from tms_wheelkit.cuda.versions import CudaVersion

ROOT = Path(__file__).parents[2]
NEWER_THAN_THE_DRIVER = CudaVersion(13, 2)


def checked(report):
    assert report.ok, report.error or report.findings


def wheels(folder):
    settings = {"arch": "x86_64", "cuda": "13.0", "python": "3.12", "output_dir": folder}
    checked(build_wheels(ROOT / "csrc", Settings(**settings)))
    checked(
        build_wheels(torch_memory_saver_sdist(), Settings(**settings, env={"TMS_CUDA_MAJOR": "{cuda_major}"}))
    )
    extension = ROOT / "tests" / "projects" / "torch_extension"
    with tempfile.TemporaryDirectory() as scratch:
        # In shards, each with a compile cache of its own.
        for number, shard in enumerate(("1/2", "2/2", None)):
            apart = {
                "objects": f"{scratch}/objects",
                "shard": shard,
                "env": {"CCACHE_DIR": f"{scratch}/{number}", "NVCC_APPEND_FLAGS": "-lineinfo"},
            }
            checked(
                report := build_wheels(extension, Settings(**settings, **apart, gpu="h100", torch="2.11.0"))
            )
            assert report.compiles.run == (1 if shard else 0)

    needs = ["libcudart.so.13", "libcublas.so.13", "libnvrtc.so.13", "libcuda.so.1"]
    source = Path(__file__).with_name("math.c").read_text()
    built = module(source=source, needs=needs, runpath="/usr/local/cuda/lib64", arch="x86_64")
    broken = make_wheel(
        folder / "broken", {"repaired/__init__.py": "", "repaired/_C.so": built}, name="repaired", tag=X86_64
    )
    checked(repair_wheel(broken, Settings(output_dir=folder)))
    shutil.rmtree(broken.parent)


SHRUNK = {
    "native": code("sm_80", "sm_90", "sm_120", "compute_80"),
    "native-compressed": (*code("sm_80", "sm_90a", "sm_120"), "--compress-mode=size"),
    "native-relocatable": (*code("sm_80", "sm_90", "sm_120", "compute_120"), "-rdc=true"),
    "jit": code("sm_80", "sm_120", "compute_80", "compute_120"),
    "jit-relocatable": (*code("sm_80", "sm_120", "compute_80", "compute_120"), "-rdc=true"),
}


def shrunk(folder):
    """Each library as it was built, and after --keep-gpu and --strip."""
    source = Path(__file__).with_name("numbers.cu").read_text()
    for name, flags in SHRUNK.items():
        library = kernel_library((*flags, "-g"), (*flags, "-g", "-DSECOND"), arch="x86_64", source=source)
        wheel = make_wheel(library.parent, {"demo/k.so": library}, tag=X86_64)
        checked(
            report := repair_wheel(
                wheel, Settings(keep_gpu="h100", strip=True, output_dir=library.parent / "out")
            )
        )
        assert {"prune", "strip"} <= {change.action for change in report.wheels[0].changes}
        shutil.copy(library, folder / f"whole-{name}.so")
        (folder / f"shrunk-{name}.so").write_bytes(members_of(report.wheels[0].path)["demo/k.so"])


def kernels(folder):
    """Each library, and what verify says of it on sm_90 with a CUDA 13.0 driver."""
    libraries = {name: kernel_library(*flags, arch="x86_64") for name, (flags, _) in CASES.items()}
    for name, target in (("newer-compilers-ptx", "compute_80"), ("newer-compilers-cubin", "sm_90")):
        libraries[name] = kernel_library(code(target), arch="x86_64", cuda=NEWER_THAN_THE_DRIVER)
    verdicts = {}
    for name, library in libraries.items():
        shutil.copy(library, folder / f"{name}.so")
        wheel = make_wheel(library.parent, {"demo/k.so": library}, tag=X86_64)
        report = verify_wheels(wheel, Settings(gpu="h100", driver_cuda="13.0"))
        too_new = any(finding.check == "ptx-too-new" for finding in report.findings)
        verdicts[name] = "ptx-too-new" if too_new else report.wheels[0].gpus["sm_90"]
    (folder / "verdicts.json").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    output = Path(sys.argv[1])
    output.mkdir(parents=True, exist_ok=True)
    kernels(output)
    shrunk(output)
    wheels(output)
