"""Estimate how much smaller `repair --keep-gpu` and `--strip` would make a wheel, without unpacking it again."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from tms_wheelkit.analysis.cuda_use import is_cuda_library
from tms_wheelkit.analysis.device_code import device_libraries
from tms_wheelkit.analysis.target import arch_of, host_binaries
from tms_wheelkit.cuda.coverage import DeviceLibraries
from tms_wheelkit.cuda.gpus import Fatbin, GpuTarget, known_gpus
from tms_wheelkit.cuda.prune import needed_entries
from tms_wheelkit.cuda.torch import is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.wheel.inventory import Inventory, WheelMember

_OLDEST_GPU_IN_WIDE_USE = 80
_USUAL_DEFLATE_RATIO = 4


class Saving(NamedTuple):
    """The number of bytes by which one option of `repair` would shrink a wheel."""

    gpus: tuple[GpuTarget, ...]  # the GPUs to keep; empty for --strip
    size: int

    @property
    def flags(self) -> str:
        """The flags of `repair` that give this saving."""
        numbers = ",".join(str(gpu).removeprefix("sm_") for gpu in self.gpus)
        return f"--keep-gpu {numbers}" if numbers else "--strip"


def why_not_pruned(name: str, elf: Elf, fatbins: Sequence[Fatbin], gpus: Sequence[GpuTarget]) -> str | None:
    """Return why --keep-gpu leaves a library's device code alone, or None if it can be pruned."""
    file_name = posixpath.basename(name)
    if is_cuda_library(file_name) and not is_torch_library(file_name):
        return "it is NVIDIA's own library"
    if elf.defects:
        return f"it {elf.defects[0]}"
    library = DeviceLibraries({name: fatbins})
    if library and all(library.coverage(gpu.sm).support == "unsupported" for gpu in gpus):
        return "it has none for the GPUs to keep"
    return None


def savings(inventory: Inventory, named: Sequence[GpuTarget] = ()) -> list[Saving]:
    """Estimate what --strip and --keep-gpu would save, and return the savings of 1% of the wheel or more.

    --keep-gpu is tried with the `named` GPUs, or else with all supported ones from sm_80 on, and with each alone.
    """
    debug_size = sum(_deflated_size(member, elf.debug_size) for member, elf in host_binaries(inventory))
    found = [Saving(gpus=(), size=debug_size)]
    gpu_choices = [tuple(named)] if named else _usual_gpu_choices(inventory)
    for gpus in gpu_choices:
        size = 0
        for member, elf in host_binaries(inventory):
            if member.fatbins and not why_not_pruned(member.name, elf, member.fatbins, gpus):
                size += _saved_by_pruning(member, gpus)
        found.append(Saving(gpus, size))
    return [saving for saving in found if saving.size * 100 >= inventory.size]


def _usual_gpu_choices(inventory: Inventory) -> list[tuple[GpuTarget, ...]]:
    """Return the lists of GPUs to try --keep-gpu with: all supported ones from sm_80 on, and then each alone."""
    libraries = device_libraries(inventory)
    if not libraries:
        return []
    arch = arch_of(inventory)
    supported = []
    for gpu in known_gpus().values():
        if arch in gpu.hosts and libraries.coverage(gpu.sm).support != "unsupported":
            supported.append(GpuTarget(gpu.sm))
    choices: list[tuple[GpuTarget, ...]] = [(gpu,) for gpu in supported]
    recent = tuple(gpu for gpu in supported if gpu.sm >= _OLDEST_GPU_IN_WIDE_USE)
    if recent:
        choices.insert(0, recent)
    return list(dict.fromkeys(choices))


def _saved_by_pruning(member: WheelMember, gpus: Sequence[GpuTarget]) -> int:
    """Estimate the bytes of the wheel that are saved by removing a member's device code for other GPUs."""
    removed_packed = 0
    removed_plain = 0
    kept_by_layout: dict[object, set[int]] = {}  # hundreds of fatbins share a few layouts
    for fatbin in member.fatbins:
        layout = tuple(code[:3] for code in fatbin)
        if layout not in kept_by_layout:
            kept_by_layout[layout] = needed_entries(fatbin, gpus) or {0}
        kept = kept_by_layout[layout]
        for position, code in enumerate(fatbin):
            if position in kept or code.is_loose:
                continue
            if code.is_packed:
                removed_packed += code.size
            else:
                removed_plain += code.size
    return round(removed_packed * _packed_ratio(member)) + _deflated_size(member, removed_plain)


def _packed_size(member: WheelMember) -> int:
    """Return the size of a member's device code that nvcc has already compressed."""
    return sum(code.size for fatbin in member.fatbins for code in fatbin if code.is_packed)


def _packed_ratio(member: WheelMember) -> float:
    """Estimate how many bytes of the wheel each byte of already compressed device code takes, from 0 to 1.

    It is 1 unless the member's compressed size is too small for that.
    """
    packed = _packed_size(member)
    if not packed:
        return 1
    other_bytes_in_wheel = (member.size - packed) / _USUAL_DEFLATE_RATIO
    packed_in_wheel = max(member.compressed_size - other_bytes_in_wheel, 0)
    return min(packed_in_wheel / packed, 1)


def _deflated_size(member: WheelMember, size: int) -> int:
    """Estimate the room in the wheel of `size` bytes of a member, if they compress like its other ordinary bytes."""
    packed = _packed_size(member)
    other_bytes_in_wheel = max(member.compressed_size - packed * _packed_ratio(member), 0)
    return round(size * other_bytes_in_wheel / max(member.size - packed, 1))
