"""Find CPU-only builds of CUDA projects.

A CPU build looks like a package that never uses CUDA. What tells them apart is the "sibling": the same release's
wheel for the other architecture.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from packaging.version import Version

from tms_wheelkit import cache
from tms_wheelkit.analysis.cuda_use import (
    binaries_use_cuda,
    has_device_code,
    links_cuda,
    uses_cuda_indirectly,
)
from tms_wheelkit.analysis.requirements import is_cuda_requirement
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.cuda.torch import is_torch_library
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.selection import is_installable, marker_applies
from tms_wheelkit.index.store import SMALL_FILE_SIZE
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.verify.environment.model import PackageAnalysis
from tms_wheelkit.verify.environment.sibling_listing import may_have_cuda
from tms_wheelkit.verify.findings import CheckOutcome, finding
from tms_wheelkit.verify.published import is_for_glibc, read_published
from tms_wheelkit.wheel.inventory import Inventory

# How much a wheel uses CUDA, from least to most. These are plain numbers, since they are cached as JSON.
_NO_CUDA, _OPENS_CUDA, _LINKS_CUDA, _HAS_KERNELS = range(4)
_USE_IN_WORDS = {_OPENS_CUDA: "can open", _LINKS_CUDA: "links", _HAS_KERNELS: "has kernels for"}


def check_cpu_only(package: PackageAnalysis) -> Iterator[CheckOutcome]:
    """Report a package that was built without CUDA for the target, though its project supports CUDA."""
    if not _may_be_cpu_build(package.inventory):
        return
    try:
        yield from _find_cpu_build(package)
    except (InputError, NetworkError) as error:
        yield Skipped(check="no-gpu-code", reason=f"it may be a CPU build: {error.message}")


def _find_cpu_build(package: PackageAnalysis) -> Iterator[Finding]:
    """Yield a finding if its local version, or the other architecture's wheel, shows that a package is a CPU build."""
    inventory = package.inventory
    platform = package.platform
    index = package.index
    if _is_labelled_cpu(inventory):
        yield _cpu_build_finding(package, f"it was built without CUDA, as +{inventory.version.local} says")
        return

    contrast = f"its {platform.arch} build has no GPU code, though its {_other_platform(platform).arch} wheel"
    sibling = sibling_to_read(inventory, platform, index)
    if sibling:
        sibling_use = index.cached_fact(
            sibling,
            f"use of cuda {cache.hash_of_code('.')}",
            lambda: _use_of_cuda(read_published(sibling, index, package.options.jobs)),
        )
        if sibling_use <= _use_of_cuda(inventory):
            return
        if sibling_use < _HAS_KERNELS and uses_cuda_indirectly(package) == "yes":
            return
        is_certain = sibling_use == _HAS_KERNELS or (
            sibling_use == _LINKS_CUDA and not binaries_use_cuda(inventory)
        )
        message = f"{contrast} {_USE_IN_WORDS[sibling_use]} CUDA"
        yield _cpu_build_finding(package, message, is_certain=is_certain)
    elif only_sibling_requires_cuda(inventory.name, inventory.version, platform, index):
        yield _cpu_build_finding(package, f"{contrast} requires CUDA")
    else:
        index.files(inventory.name)  # offline, this raises if the list of files is not in the cache


def _cpu_build_finding(package: PackageAnalysis, message: str, *, is_certain: bool = True) -> Finding:
    """Return the finding for a CPU build. It is an error only if it is certain, and the user named a GPU."""
    severity: Severity = "error" if is_certain and package.options.gpu else "warning"
    return finding(severity, "no-gpu-code", None, message, fix="")


def sibling_to_read(inventory: Inventory, platform: Platform, index: Index) -> IndexFile | None:
    """Return the other architecture's wheel, if only reading all of it can tell whether this one is a CPU build."""
    if not _may_be_cpu_build(inventory) or _is_labelled_cpu(inventory):
        return None
    if only_sibling_requires_cuda(inventory.name, inventory.version, platform, index):
        return None
    sibling = _find_sibling(inventory.name, inventory.version, platform, index)
    if not sibling or (index.size(sibling) or 0) <= SMALL_FILE_SIZE:
        return sibling
    if binaries_use_cuda(inventory) or _links_torch(inventory):
        return sibling
    topic = f"may have cuda, beside {inventory.path.name} {inventory.size} {cache.hash_of_code('.')}"
    inspect_listing = partial(index.read_archive, sibling, partial(may_have_cuda, own=inventory))
    return sibling if index.cached_fact(sibling, topic, inspect_listing) else None


def only_sibling_requires_cuda(name: str, version: Version, platform: Platform, index: Index) -> bool:
    """Return whether a release requires NVIDIA's packages on the other architecture only. It reads just metadata."""
    sibling = _find_sibling(name, version, platform, index)
    wheels = (
        file
        for file in index.listing(name).files(version)
        if file.is_wheel and is_installable(file, platform)
    )
    wheel = next(wheels, None)
    if not (sibling and wheel):
        return False
    if not _requires_cuda(sibling, _other_platform(platform), index):
        return False
    return not _requires_cuda(wheel, platform, index)


def _requires_cuda(wheel: IndexFile, platform: Platform, index: Index) -> bool:
    """Return whether a wheel requires one of NVIDIA's packages on a platform."""
    return any(is_cuda_requirement(each) and marker_applies(each, platform) for each in index.requires(wheel))


def _find_sibling(name: str, version: Version, platform: Platform, index: Index) -> IndexFile | None:
    """Return a release's wheel for the other architecture, preferring one for the same Python."""
    listing = index.listing(name)
    other = _other_platform(platform)
    wheels = []
    for file in listing.files(version) or listing.files(Version(version.public)):
        if is_for_glibc(file) and any(tag.platform.endswith(other.arch) for tag in file.tags):
            wheels.append(file)
    return max(wheels, key=lambda file: is_installable(file, other), default=None)


def _other_platform(platform: Platform) -> Platform:
    """Return the same platform with the other architecture."""
    return replace(platform, arch=next(arch for arch in ARCHES if arch != platform.arch))


def _use_of_cuda(inventory: Inventory) -> int:
    """Rank a wheel's use of CUDA, from lowest to highest: none, opens it with dlopen, links it, has device code."""
    if has_device_code(inventory):
        return _HAS_KERNELS
    if links_cuda(inventory):
        return _LINKS_CUDA
    if binaries_use_cuda(inventory):
        return _OPENS_CUDA
    return _NO_CUDA


def _may_be_cpu_build(inventory: Inventory) -> bool:
    """Return whether a wheel has binaries, none of which has kernels or links CUDA."""
    return any(host_binaries(inventory)) and _use_of_cuda(inventory) < _LINKS_CUDA


def _is_labelled_cpu(inventory: Inventory) -> bool:
    """Return whether a wheel's local version, such as +cpu, says that it is a CPU build."""
    return "cpu" in (inventory.version.local or "")


def _links_torch(inventory: Inventory) -> bool:
    """Return whether a wheel links torch. It can then use CUDA through torch without growing."""
    return any(is_torch_library(name) for _, elf in host_binaries(inventory) for name in elf.needed)
