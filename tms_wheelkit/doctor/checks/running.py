"""Whether CUDA code would run here."""

import re
from collections.abc import Iterator

from tms_wheelkit.cuda.gpus import current_number
from tms_wheelkit.cuda.versions import LOWEST_DRIVER, CudaVersion
from tms_wheelkit.doctor import cures
from tms_wheelkit.doctor.checks.building import toolkit_cure
from tms_wheelkit.doctor.cures import problem
from tms_wheelkit.doctor.host import exists, load_needs, real, text_of
from tms_wheelkit.doctor.machine import Machine
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.words import some

_SMALLEST_PAGE = 4096
_LARGEST_STUB = 1 << 20  # the driver's own library is tens of megabytes


def _install_driver(machine: Machine) -> str:
    system = " ".join(
        re.findall(r"^ID(?:_LIKE)?=(.*)", text_of(machine.host.root / "etc/os-release"), re.MULTILINE)
    )
    if "ubuntu" in system:
        return "sudo ubuntu-drivers install && sudo reboot"
    manager = "apt-get" if "debian" in system else "zypper" if "suse" in system else "dnf"
    return f"sudo {manager} install nvidia-open && sudo reboot"


def driver(machine: Machine) -> Iterator[Finding]:
    found = machine.driver
    in_container = any(exists(machine.host.root / mark) for mark in (".dockerenv", "run/.containerenv"))
    cure = "docker run --gpus all IMAGE" if in_container else _install_driver(machine)
    if found.trouble and "version mismatch" in found.trouble:
        message = f"the driver's libraries are not those of the running kernel module ({found.trouble})"
        yield problem("driver", "error", "nvidia-smi", message, "sudo reboot")
    elif found.trouble:
        severity: Severity = "error" if found.has_hardware else "warning"
        yield problem("driver", severity, "nvidia-smi", f"nvidia-smi fails: {found.trouble}", cure)
    elif found.has_hardware and not found.version:
        yield problem(
            "driver", "warning", "nvidia-smi", "there is an NVIDIA GPU, but no driver in reach", cure
        )


def driver_too_old(machine: Machine) -> Iterator[Finding]:
    found, python = machine.driver, machine.python
    if not (major := found.cuda_major):
        return
    has = f"driver {found.version} runs CUDA up to {found.cuda or f'{major}.x'}"

    def needs(wanted: int) -> str:
        return (
            f"needs driver {LOWEST_DRIVER[wanted]} or later"
            if wanted in LOWEST_DRIVER
            else "needs a newer one"
        )

    toolkit = machine.picked
    version = toolkit and (toolkit.nvcc_version or toolkit.version)
    if toolkit and version and version.major > major:
        message = f"{has}, and what CUDA {version} builds {needs(version.major)}"
        cure = toolkit_cure(machine, CudaVersion(major, 0)) if major >= 12 else _install_driver(machine)
        yield problem("driver-too-old", "error", toolkit.home, message, cure)
    elif toolkit and version and found.cuda and version.release > found.cuda.release:
        message = f"{has}, so it cannot compile the PTX of CUDA {version}; code built for this very GPU runs"
        cure = (
            cures.provide_toolkit(found.cuda) if found.cuda.release >= (12, 8) else _install_driver(machine)
        )
        yield problem("driver-too-old", "warning", toolkit.home, message, cure)
    if newer := [
        one for one in python.cuda_distributions if (one.cuda_major or 0) > major and not one.is_placeholder
    ]:
        wanted = newer[0].cuda_major or 0
        message = (
            f"{has}, and the installed CUDA {wanted} ({some(one.name for one in newer)}) {needs(wanted)}"
        )
        yield problem("driver-too-old", "error", newer[0].name, message, _install_driver(machine))


def gpu_unsupported(machine: Machine) -> Iterator[Finding]:
    toolkit = machine.picked
    if not toolkit or not toolkit.gpu_codes:
        return
    for gpu in dict.fromkeys(machine.driver.gpus):
        if gpu.sm and current_number(gpu.sm) not in map(current_number, toolkit.gpu_codes):
            message = f"nvcc {toolkit.nvcc_version} cannot compile for {gpu.name} (sm_{gpu.sm})"
            if gpu.sm < toolkit.gpu_codes[0]:
                yield problem(
                    "gpu-unsupported", "error", gpu.name, message, cures.provide_toolkit(CudaVersion(12, 8))
                )
            else:
                cure = cures.provide_toolkit(machine.driver.cuda)
                yield problem("gpu-unsupported", "warning", gpu.name, f"{message}, only for older ones", cure)


def driver_stub(machine: Machine) -> Iterator[Finding]:
    """A stub is for linking. Loaded in place of the driver, it makes every CUDA call fail."""
    folders = machine.host.folders("LD_LIBRARY_PATH")
    stubs = [
        folder
        for folder in folders
        if exists(library := folder / "libcuda.so.1")
        and "stubs" in real(library).parts
        and library.stat().st_size < _LARGEST_STUB
    ]
    if stubs:
        message = (
            f"LD_LIBRARY_PATH has {stubs[0]}, whose stub of libcuda.so.1 is loaded in place of the driver"
        )
        cure = cures.export_list("LD_LIBRARY_PATH", (folder for folder in folders if folder not in stubs))
        yield problem(
            "driver-stub", "error" if machine.driver.version else "warning", stubs[0], message, cure
        )


def page_size(machine: Machine) -> Iterator[Finding]:
    size = machine.host.page_size
    if size <= _SMALLEST_PAGE:
        return
    for distribution in machine.python.distributions.values():
        misfits = [path.name for path in distribution.libraries if (load_needs(path) or ("", size))[1] < size]
        if misfits:
            message = (
                f"{some(misfits)} of {distribution} cannot load with this kernel's {size >> 10} KiB pages"
            )
            install = machine.python.pip(
                "install", "--force-reinstall", "--no-deps", "--no-binary", ":all:", distribution.name
            )
            yield problem("page-size", "error", distribution.name, message, install)
