"""A CUDA toolkit in the cache: nvcc for the host, headers and libraries for the target."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import process, progress
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, host_arch
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain import conda, driver_stub
from tms_wheelkit.toolchain.compilers import provision_compilers
from tms_wheelkit.toolchain.cuda_layout import EMPTY_ARCHIVE, lay_out_cuda
from tms_wheelkit.toolchain.cuda_packages import is_always_there
from tms_wheelkit.toolchain.host import clean_environment

_RECIPE = 3  # raise it when the folder's layout changes
_FACTS = "wheelkit.json"


@dataclass(frozen=True)
class CudaFolder:
    home: Path
    version: CudaVersion  # the toolkit release, with its patch
    gpu_codes: tuple[int, ...]  # the numbers in `nvcc --list-gpu-code`

    @property
    def nvcc(self) -> Path:
        """NVIDIA's own, which needs `-ccbin` to find the target's compiler."""
        return self.home / "bin" / "nvcc"

    @property
    def stubs(self) -> Path:
        return self.home / "lib64" / "stubs"

    @property
    def has_device_runtime(self) -> bool:
        return (self.home / "lib" / "libcudadevrt.a").stat().st_size > len(EMPTY_ARCHIVE)


def provision_cuda(
    arch: Arch,
    cuda: CudaVersion,
    settings: Settings,
    packages: Iterable[str] = (),
    *,
    borrow_from: Path | None = None,
) -> CudaFolder:
    """The compiler and runtime, and NVIDIA's other `packages` by their pip names. See `lay_out_cuda`."""
    names = sorted({name for name in packages if not is_always_there(name)})
    borrowed = sorted(folder.name for folder in borrow_from.glob("nv*.dist-info")) if borrow_from else None

    def fill(home: Path) -> None:
        progress.step(f"Setting up CUDA {cuda} for {arch}" + (f" with {', '.join(names)}" if names else ""))
        version = lay_out_cuda(home, arch, cuda, settings, names, borrow_from=borrow_from)
        for soname, source in driver_stub.link_stub_sources(home / "include").items():
            stub = home / "lib" / "stubs" / soname.removesuffix(".1")
            stub.unlink(missing_ok=True)
            driver_stub.compile_stub(provision_compilers(arch, settings), soname, source, stub)
        listing = process.run(
            [home / "bin" / "nvcc", "--list-gpu-code"],
            env=clean_environment(),
            fix="nvcc needs a Linux with glibc; use --backend container on another",
        )
        codes = sorted({int(number) for number in re.findall(r"sm_(\d+)", listing)})
        (home / _FACTS).write_text(json.dumps({"version": version, "gpu_codes": codes}))

    home = conda.cached_part(
        f"cuda-{cuda}-{arch}", (_RECIPE, host_arch(), names, borrowed), fill, section="cuda"
    )
    facts = json.loads((home / _FACTS).read_text())
    return CudaFolder(home, CudaVersion.parse(facts["version"]), tuple(facts["gpu_codes"]))
