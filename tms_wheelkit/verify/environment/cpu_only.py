"""Telling a CPU build of a CUDA project from a package that never uses CUDA, by the other architecture's wheel."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from packaging.version import Version

from tms_wheelkit import cache
from tms_wheelkit.analysis.cuda_use import has_device_code, holds_cuda, links_cuda, reaches_cuda
from tms_wheelkit.analysis.requirements import is_cuda_requirement
from tms_wheelkit.analysis.target import host_elves
from tms_wheelkit.cuda.torch import is_torch_library
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, Platform
from tms_wheelkit.index.selection import applies, fits
from tms_wheelkit.index.store import SMALL_FILE
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.model import Skipped
from tms_wheelkit.verify.environment.model import PackageAnalysis
from tms_wheelkit.verify.environment.sibling_listing import may_have_cuda
from tms_wheelkit.verify.findings import Outcome, finding
from tms_wheelkit.verify.published import is_for_glibc, read_published
from tms_wheelkit.wheel.inventory import Inventory

_NONE, _OPENS, _LINKS, _HAS_KERNELS = range(4)


def _use_of_cuda(inventory: Inventory) -> int:
    if has_device_code(inventory):
        return _HAS_KERNELS
    return _LINKS if links_cuda(inventory) else _OPENS if holds_cuda(inventory) else _NONE


def _other(platform: Platform) -> Platform:
    return replace(platform, arch=next(arch for arch in ARCHES if arch != platform.arch))


def _sibling(name: str, version: Version, platform: Platform, index: Index) -> IndexFile | None:
    """For the same Python, if there is one."""
    listing, other = index.listing(name), _other(platform)
    files = listing.files(version) or listing.files(Version(version.public))
    wheels = (
        f for f in files if is_for_glibc(f) and any(tag.platform.endswith(other.arch) for tag in f.tags)
    )
    return max(wheels, key=lambda file: fits(file, other), default=None)


def plainly_lacks_cuda(name: str, version: Version, platform: Platform, index: Index) -> bool:
    """With no download: the release requires NVIDIA's packages on the other architecture alone."""
    sibling = _sibling(name, version, platform, index)
    own = next(
        (file for file in index.listing(name).files(version) if file.is_wheel and fits(file, platform)), None
    )

    def requires_cuda(file: IndexFile, where: Platform) -> bool:
        return any(is_cuda_requirement(each) and applies(each, where) for each in index.requires(file))

    return bool(
        sibling and own and requires_cuda(sibling, _other(platform)) and not requires_cuda(own, platform)
    )


def _is_in_question(inventory: Inventory) -> bool:
    return any(host_elves(inventory)) and _use_of_cuda(inventory) < _LINKS


def _is_labelled_cpu(inventory: Inventory) -> bool:
    return "cpu" in (inventory.version.local or "")


def sibling_to_read(inventory: Inventory, platform: Platform, index: Index) -> IndexFile | None:
    """Return the other architecture's wheel, if only reading all of it can tell whether this one is a CPU build."""
    if not _is_in_question(inventory) or _is_labelled_cpu(inventory):
        return None
    if plainly_lacks_cuda(inventory.name, inventory.version, platform, index):
        return None
    sibling = _sibling(inventory.name, inventory.version, platform, index)
    if not sibling or (index.size(sibling) or 0) <= SMALL_FILE:
        return sibling
    if holds_cuda(inventory) or _links_torch(inventory):
        return sibling
    topic = f"may have cuda, beside {inventory.path.name} {inventory.size} {cache.hash_of_code('.')}"
    look = partial(index.read_archive, sibling, partial(may_have_cuda, own=inventory))
    return sibling if index.remembered(sibling, topic, look) else None


def _links_torch(inventory: Inventory) -> bool:
    """Return whether a wheel links torch. It can then use CUDA through torch without growing."""
    return any(is_torch_library(name) for _, elf in host_elves(inventory) for name in elf.needed)


def cpu_only(package: PackageAnalysis) -> Iterator[Outcome]:
    if _is_in_question(package.inventory):
        try:
            yield from _compared(package)
        except (InputError, NetworkError) as error:
            yield Skipped(check="no-gpu-code", reason=f"it may be a CPU build: {error.message}")


def _compared(package: PackageAnalysis) -> Iterator[Outcome]:
    inventory, platform, index = package.inventory, package.platform, package.index
    other, is_sure = _other(platform).arch, True
    if _is_labelled_cpu(inventory):
        message = f"it was built without CUDA, as +{inventory.version.local} says"
    elif sibling := sibling_to_read(inventory, platform, index):
        theirs = index.remembered(
            sibling,
            f"use of cuda {cache.hash_of_code('.')}",
            lambda: _use_of_cuda(read_published(sibling, index, package.options.jobs)),
        )
        is_sure = theirs == _HAS_KERNELS or (theirs == _LINKS and not holds_cuda(inventory))
        if theirs <= _use_of_cuda(inventory) or (theirs < _HAS_KERNELS and reaches_cuda(package) == "yes"):
            return
        uses = {_OPENS: "can open", _LINKS: "links", _HAS_KERNELS: "has kernels for"}[theirs]
        message = f"its {platform.arch} build has no GPU code, though its {other} wheel {uses} CUDA"
    elif plainly_lacks_cuda(inventory.name, inventory.version, platform, index):
        message = f"its {platform.arch} build has no GPU code, though its {other} wheel requires CUDA"
    else:
        index.files(inventory.name)  # offline, this says that the list is not in the cache
        return
    yield finding(
        "error" if is_sure and package.options.gpu else "warning", "no-gpu-code", None, message, fix=""
    )
