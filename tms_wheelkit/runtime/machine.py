"""Model the machines that a wheel is for, where they differ from this one: CPU, page size and libstdc++."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import Arch, host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.driver_stubs import compile_library
from tms_wheelkit.runtime.host import once_per_session
from tms_wheelkit.session import Session

CXX_RUNTIME = "libstdc++.so.6"
# qemu's names for a CPU with every feature, and for one with all but SVE.
EVERY_FEATURE = "max"
ALL_BUT_SVE = "max,sve=off,sme=off"


@dataclass(frozen=True, kw_only=True)
class SimulatedMachine:
    """The traits of a target machine that a load simulates. By default it simulates none."""

    cpu: str | None = None  # the CPU for qemu to emulate, in place of the default one, which has no SVE
    large_pages: bool = False  # 64 KiB pages
    old_cxx_runtime: bool = False  # the libstdc++ of manylinux_2_28


@once_per_session
def large_pages_library(arch: Arch, session: Session) -> Path:
    """Return the library that, when preloaded, makes a process see 64 KiB pages. It is compiled on first use."""
    source = (DATA / "large_pages.c").read_text("utf-8")
    name = "libwheelkit-pages.so"

    def fill(folder: Path) -> None:
        compile_library(provision_compilers(arch, session), name, source, folder / name)

    return cache.part("toolchain", f"pages-{arch}", source, fill, movable=True) / name


@once_per_session
def old_cxx_runtime(arch: Arch, session: Session) -> Path:
    """Return the path of a libstdc++ as old as that of manylinux_2_28. It is downloaded on first use."""
    packages = conda.package_set(f"old-libstdcxx-{arch}", host_arch(), arch)

    def fill(folder: Path) -> None:
        with cache.scratch("libstdcxx") as scratch:
            conda.install(packages, scratch, session)
            shutil.copy(next(scratch.rglob(CXX_RUNTIME)), folder)

    inputs = conda.identity(packages)
    return cache.part("toolchain", f"libstdcxx-{arch}", inputs, fill, movable=True) / CXX_RUNTIME
