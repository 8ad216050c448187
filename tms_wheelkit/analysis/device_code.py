"""Find the device code in a wheel's files, and the CUDA release that built it."""

from contextlib import suppress

from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.cuda.coverage import DeviceLibraries, toolkit_of_isa
from tms_wheelkit.cuda.gpus import Fatbin
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.names import TESTS_AND_DOCS

# These packages have the toolkit's version number. Others, such as cuFFT, have their own.
NUMBERED_AS_CUDA = (TOOLKIT, "nvidia-cuda-runtime", "nvidia-cuda-nvrtc")


def oldest_build_cuda(inventory: Inventory) -> tuple[int, int]:
    """Return the oldest CUDA release that can have built a wheel, going by its PTX and its requirements."""
    isas = set()
    for member in inventory.members:
        for fatbin in member.fatbins:
            isas.update([code.isa for code in fatbin if code.kind == "ptx" and not code.is_loose])
    releases = [toolkit_of_isa(isa).release for isa in isas]
    return max([_lowest_required_cuda(inventory), *releases])


def _lowest_required_cuda(inventory: Inventory) -> tuple[int, int]:
    """Return the lowest CUDA release in the lower bounds of a wheel's requirements, or (0, 0) if there is none."""
    bounds = []
    for requirement in inventory.metadata.requires:
        if requirement_name(requirement) not in NUMBERED_AS_CUDA:
            continue
        for clause in requirement.specifier:
            if clause.operator in (">=", "==", "~="):
                with suppress(InvalidVersion):
                    version = Version(clause.version.removesuffix(".*"))
                    bounds.append((version.major, version.minor))
    return min(bounds, default=(0, 0))


def device_libraries(inventory: Inventory) -> DeviceLibraries:
    """Return a wheel's device code, in the form that says which GPUs it runs on."""
    return DeviceLibraries(fatbins_by_file(inventory), oldest_build_cuda(inventory))


def fatbins_by_file(inventory: Inventory) -> dict[str, tuple[Fatbin, ...]]:
    """Return each member's fatbins, except those in tests and examples that CUDA's runtime does not register."""
    fatbins = {}
    for member in inventory.members:
        if member.fatbins:
            is_loose = member.fatbins[0][0].is_loose
            if not (is_loose and TESTS_AND_DOCS.search(member.name)):
                fatbins[member.name] = member.fatbins
    return fatbins
