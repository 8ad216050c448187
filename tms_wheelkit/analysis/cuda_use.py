"""Find out whether a wheel uses CUDA at all, and which releases of CUDA and torch it works with."""

from collections.abc import Sequence
from typing import Literal

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.analysis.device_code import NUMBERED_AS_CUDA, fatbins_by_file
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import installed_cuda_majors, requirement_name
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.coverage import toolkit_of_isa
from tms_wheelkit.cuda.torch import TORCH, TorchAbi, allows_one_minor_only, is_torch_library, minor_in_label
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.loader.model import LoadStep
from tms_wheelkit.wheel.inventory import Inventory, WheelMember

DEVICE_CODE = (".cubin", ".fatbin", ".ptx", ".ltoir")
_DRIVER_NAMES = ("libcuda.so.1", "libcuda.so")
CudaUse = Literal["yes", "no", "unknown"]


def is_cuda_library(name: str) -> bool:
    """Return whether a library name is that of the driver, of an NVIDIA GPU library, or of torch's CUDA part."""
    name = catalogue.unmangle(name) or name
    if catalogue.is_driver_library(name) or (is_torch_library(name) and "_cuda" in name):
        return True
    return catalogue.is_nvidia_library(name) and not name.startswith("libnvpl")  # NVPL runs on the CPU


def calls_cuda(elf: Elf) -> bool:
    """Return whether a binary links or opens a CUDA library."""
    return any(is_cuda_library(name) for name in (*elf.needed, *elf.dlopen_names))


def is_device_code_file(member: WheelMember) -> bool:
    """Return whether a member is a file of device code, such as a cubin, which the package hands to the driver."""
    return member.name.endswith(DEVICE_CODE) or bool(member.elf and member.elf.machine == "cuda")


def has_device_code(inventory: Inventory) -> bool:
    """Return whether a wheel contains device code, inside a library or as a file of its own."""
    return bool(fatbins_by_file(inventory)) or any(map(is_device_code_file, inventory.members))


def links_cuda(inventory: Inventory) -> bool:
    """Return whether any binary of a wheel links a CUDA library."""
    return any(is_cuda_library(name) for _, elf in host_binaries(inventory) for name in elf.needed)


def binaries_use_cuda(inventory: Inventory) -> bool:
    """Return whether a wheel's own files contain device code, or link or open a CUDA library."""
    return has_device_code(inventory) or any(calls_cuda(elf) for _, elf in host_binaries(inventory))


def python_uses_cuda(hints: PythonHints) -> bool:
    """Return whether a wheel's Python opens the driver, or reaches CUDA through NVIDIA's `cuda` package."""
    return (
        hints.imports("cuda") or hints.calls_pathfinder or not hints.library_names.isdisjoint(_DRIVER_NAMES)
    )


def uses_cuda_indirectly(wheel: WheelAnalysis) -> CudaUse:
    """Return whether a wheel uses CUDA indirectly: through a required package's library, or from Python."""
    answers = set()
    for load in wheel.loads:
        for step in load.steps:
            answer = _cuda_use_of_library(wheel, step)
            if answer == "yes":
                return "yes"
            answers.add(answer)
    # torch's Python is the same in its CPU builds.
    if not wheel.is_torch and python_uses_cuda(wheel.hints):
        return "yes"
    return "unknown" if "unknown" in answers else "no"


def _cuda_use_of_library(wheel: WheelAnalysis, step: LoadStep) -> CudaUse:
    """Return "yes", "no" or "unknown": whether a library that the loader looks for is outside the wheel and uses CUDA.

    torch's libraries do not count, since even a CPU build of an extension links them.
    """
    if not step.file:
        if is_torch_library(step.name):
            return "no"
        may_be_unread = step.outcome == "missing" and wheel.resolved.unread
        return "unknown" if may_be_unread or wheel.is_excluded(step.name) else "no"
    provider = step.file.distribution
    if not provider or provider.name == TORCH:
        return "no"
    if step.file.elf:
        return "yes" if calls_cuda(step.file.elf) else "no"
    required = map(requirement_name, provider.requires)
    if any(catalogue.package_named(name) or name == TOOLKIT for name in required):
        return "yes"
    return "unknown"


def admitted_torches(version: Version, requires: Sequence[Requirement], abi: TorchAbi | None) -> str | None:
    """Return the specifier of the torch releases that a wheel's requirements and local version label admit.

    It is empty if all releases will do, and None if the wheel needs no torch.
    """
    specifiers = [str(each.specifier) for each in requires if requirement_name(each) == TORCH]
    releases = SpecifierSet(",".join(specifiers))
    label = minor_in_label(version)
    if label and abi != "stable" and not allows_one_minor_only(releases):
        return f"=={label[0]}.{label[1]}.*"
    return str(releases) if specifiers or abi else None


def majors_by_ptx(inventory: Inventory) -> set[int | None]:
    """Return the CUDA major versions that built a wheel's fatbins, going by their PTX. A file with no PTX adds None."""
    majors: set[int | None] = set()
    for member, _ in host_binaries(inventory):
        if member.fatbins:
            isas = [code.isa for fatbin in member.fatbins for code in fatbin if code.kind == "ptx"]
            majors.add(toolkit_of_isa(max(isas)).major if isas else None)
    return majors


def installed_cuda(wheel: WheelAnalysis) -> tuple[int, ...] | None:
    """Return the CUDA release that pip installs for a wheel, as (major, minor) or (major,), or None for no CUDA."""
    installed = list(wheel.resolved.base.installed)
    majors = installed_cuda_majors(installed)
    if not majors:
        return None
    major = max(majors)
    versions = [each.version for each in installed if each.name in NUMBERED_AS_CUDA]
    minors = [version.minor for version in versions if version.major == major]
    return (major, min(minors)) if minors else (major,)
