"""Gather all the facts that doctor's checks read. The driver and its GPUs are examined here."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.builder.container.engine import ENGINES, engine_problem
from tms_wheelkit.cuda.versions import CudaVersion, major_of_driver
from tms_wheelkit.doctor.compiler import InstalledCompiler, find_cpp_compiler, find_nvcc_host_compiler
from tms_wheelkit.doctor.host import Host, glob_existing, read_or_empty, real_path
from tms_wheelkit.doctor.python_environment import PythonEnvironment, find_environment
from tms_wheelkit.doctor.toolkits import InstalledToolkit, find_toolkits, pick_cuda_home
from tms_wheelkit.loader.distributions import libraries_on_this_machine

_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"
_GPU_QUERY = ("--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
_GPU_ROW = re.compile(r"^(.+), *(\S+), *([\d.]+) *$", re.MULTILINE)


@dataclass(frozen=True)
class InstalledGpu:
    """A GPU that nvidia-smi lists."""

    name: str
    sm: int | None  # 90 for compute capability 9.0


@dataclass(frozen=True)
class InstalledDriver:
    """What could be found out of NVIDIA's driver. With no driver, every field is empty."""

    version: str | None = None
    cuda: CudaVersion | None = None  # the newest that it supports
    gpus: tuple[InstalledGpu, ...] = ()
    error: str | None = None  # what nvidia-smi printed, if it failed
    has_hardware: bool = False

    @property
    def cuda_major(self) -> int | None:
        """The newest major version of CUDA that the driver supports."""
        if self.cuda:
            return self.cuda.major
        return major_of_driver(self.version) if self.version else None


def _find_driver(host: Host) -> InstalledDriver:
    """Return the driver's version and GPUs from nvidia-smi, or what /proc and /sys show if that does not run."""
    module = re.search(r"\s(\d{3,}\.[\d.]+)\s", read_or_empty(host.root / "proc/driver/nvidia/version"))
    version = module[1] if module else None
    nvidia_smi = host.which("nvidia-smi")
    if not nvidia_smi:
        return InstalledDriver(version, has_hardware=_has_nvidia_gpu(host))
    works, overview = host.run(nvidia_smi)
    if not works:
        return InstalledDriver(version, error=overview, has_hardware=_has_nvidia_gpu(host))

    works, rows = host.run(nvidia_smi, *_GPU_QUERY)
    gpus = []
    for name, capability, driver_version in _GPU_ROW.findall(rows if works else ""):
        digits = capability.replace(".", "")
        gpus.append(InstalledGpu(name, int(digits) if digits.isdecimal() else None))
        version = driver_version
    in_overview = re.search(r"Driver Version: *(\d[\d.]*)", overview)
    if in_overview and not version:
        version = in_overview[1]
    cuda = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)", overview)
    return InstalledDriver(
        version=version,
        cuda=CudaVersion(int(cuda[1]), int(cuda[2])) if cuda else None,
        gpus=tuple(gpus),
        has_hardware=True,
    )


def _has_nvidia_gpu(host: Host) -> bool:
    """Return whether the PCI bus has a GPU from NVIDIA, with or without a driver."""
    return any(
        read_or_empty(device / "vendor").strip() == _NVIDIA_PCI_VENDOR
        and read_or_empty(device / "class").startswith(_DISPLAY_PCI_CLASS)
        for device in glob_existing(host.root, "sys/bus/pci/devices/*")
    )


@dataclass(frozen=True)
class MachineFacts:
    """Everything that doctor has found out about a machine."""

    host: Host
    system: str
    toolkits: tuple[InstalledToolkit, ...]
    picked_home: Path  # where a build would look for CUDA
    picked_by: str  # why it would look there
    compiler: InstalledCompiler | None
    nvcc_compiler: InstalledCompiler | None
    driver: InstalledDriver
    # The installed container engines, each with why it is unusable, if it is.
    engines: Mapping[str, str | None]
    python: PythonEnvironment
    glibc: str | None
    libraries: frozenset[str] | None  # the names of the libraries that the loader finds

    @property
    def picked(self) -> InstalledToolkit | None:
        """The toolkit that a build would use, or None if there is none in `picked_home`."""
        for toolkit in self.toolkits:
            if real_path(toolkit.home) == real_path(self.picked_home):
                return toolkit
        return None


def examine_machine(host: Host, interpreter: str | None = None) -> MachineFacts:
    """Gather a machine's facts. `interpreter` names the Python to look at, in place of the active one."""
    python = find_environment(host, interpreter)
    home, picked_by = pick_cuda_home(host)
    libc, libc_version = platform.libc_ver()
    return MachineFacts(
        host=host,
        system=" ".join(part for part in (platform.system(), libc, libc_version) if part),
        toolkits=tuple(find_toolkits(host, python.folders)),
        picked_home=home,
        picked_by=picked_by,
        compiler=find_cpp_compiler(host),
        nvcc_compiler=find_nvcc_host_compiler(host),
        driver=_find_driver(host),
        engines={name: engine_problem(name) for name in ENGINES if host.which(name)},
        python=python,
        glibc=libc_version or None,
        libraries=libraries_on_this_machine(),
    )
