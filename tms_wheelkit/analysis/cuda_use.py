"""Whether a wheel uses CUDA at all, and which releases of it and of torch."""

from collections.abc import Sequence
from typing import Literal

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.device_code import NUMBERED_AS_CUDA, fatbins_by_file
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import TOOLKIT, name_of, supplied_majors
from tms_wheelkit.analysis.target import host_elves
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.coverage import toolkit_of_isa
from tms_wheelkit.cuda.torch import TORCH, TorchAbi, admits_one_minor, is_torch_library, minor_in_label
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.wheel.inventory import Inventory, Member

DEVICE_CODE = (".cubin", ".fatbin", ".ptx", ".ltoir")
_OPENED_FROM_PYTHON = ("libcuda.so.1", "libcuda.so")


def is_cuda_library(name: str) -> bool:
    name = catalogue.unmangle(name) or name
    if catalogue.is_driver(name) or (is_torch_library(name) and "_cuda" in name):
        return True
    return catalogue.is_nvidia(name) and not name.startswith("libnvpl")  # NVPL runs on the CPU


def calls_cuda(elf: Elf) -> bool:
    return any(map(is_cuda_library, (*elf.needed, *elf.dlopen_names)))


def is_device_code_file(member: Member) -> bool:
    """Device code outside any library, which the wheel's own code hands to the driver."""
    return member.name.endswith(DEVICE_CODE) or bool(member.elf and member.elf.machine == "cuda")


def has_device_code(inventory: Inventory) -> bool:
    return bool(fatbins_by_file(inventory)) or any(map(is_device_code_file, inventory.members))


def links_cuda(inventory: Inventory) -> bool:
    return any(is_cuda_library(name) for _, elf in host_elves(inventory) for name in elf.needed)


def holds_cuda(inventory: Inventory) -> bool:
    """Whether its own files have device code, or link or open CUDA."""
    return has_device_code(inventory) or any(calls_cuda(elf) for _, elf in host_elves(inventory))


def python_uses_cuda(hints: PythonHints) -> bool:
    """Return whether a wheel's Python opens the driver, or reaches CUDA through NVIDIA's `cuda` package."""
    return (
        hints.imports("cuda")
        or hints.calls_pathfinder
        or not hints.library_names.isdisjoint(_OPENED_FROM_PYTHON)
    )


def reaches_cuda(wheel: WheelAnalysis) -> Literal["yes", "no", "unknown"]:
    """Through a library of its requirements, or from Python. Even a CPU build links torch, so that is no sign."""
    unknown = False
    for step in (step for load in wheel.loads for step in load.steps):
        provider = step.file.distribution if step.file else None
        if step.file and provider and provider.name != TORCH:
            if elf := step.file.elf:
                if calls_cuda(elf):
                    return "yes"
            elif any(catalogue.package_named(name_of(r)) or name_of(r) == TOOLKIT for r in provider.requires):
                return "yes"
            else:
                unknown = True
        elif not step.file and not is_torch_library(step.name):
            unknown |= wheel.is_excluded(step.name) or (
                step.outcome == "missing" and bool(wheel.resolved.unread)
            )
    # torch's Python is the same in its CPU builds.
    if not wheel.is_torch and python_uses_cuda(wheel.hints):
        return "yes"
    return "unknown" if unknown else "no"


def admitted_torches(version: Version, requires: Sequence[Requirement], abi: TorchAbi | None) -> str | None:
    """Return the torch releases that a wheel's requirements and label admit: empty for all, None for no torch."""
    bounds = [each.specifier for each in requires if name_of(each) == TORCH]
    releases = SpecifierSet(",".join(map(str, bounds)))
    if (label := minor_in_label(version)) and abi != "stable" and not admits_one_minor(releases):
        return f"=={label[0]}.{label[1]}.*"
    return str(releases) if bounds or abi else None


def majors_by_ptx(inventory: Inventory) -> set[int | None]:
    """The CUDA major that each file with fatbins was built with. None stands for those with no PTX to tell it."""
    majors: set[int | None] = set()
    for member, _ in host_elves(inventory):
        if member.fatbins:
            isas = [code.isa for fatbin in member.fatbins for code in fatbin if code.kind == "ptx"]
            majors.add(toolkit_of_isa(max(isas)).major if isas else None)
    return majors


def installed_cuda(wheel: WheelAnalysis) -> tuple[int, ...] | None:
    """The release that pip installs for the wheel, or its major alone. None leaves CUDA to the machine."""
    installed = list(wheel.resolved.base.installed)
    if not (majors := supplied_majors(installed)):
        return None
    releases = [(d.version.major, d.version.minor) for d in installed if d.name in NUMBERED_AS_CUDA]
    return min((release for release in releases if release[0] == max(majors)), default=(max(majors),))
