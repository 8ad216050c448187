"""Remove the device code for other GPUs from a linked file.

The entries that stay move to the front of their fatbin, and zeros fill the rest. So no address changes, and
the zeros compress to almost nothing.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tms_wheelkit.cuda.coverage import is_gpu_specific, runs_on
from tms_wheelkit.cuda.fatbin import FatbinContainer, containers_of
from tms_wheelkit.cuda.gpus import DeviceCode, GpuTarget, current_sm_number
from tms_wheelkit.elf.image import PIECE_SIZE, FileSource

# Whether a Jetson runs another GPU's machine code depends on the toolkit, so both answers must be safe.
_OLDEST_TOOLKIT, _NEWEST_TOOLKIT = (0, 0), (99, 0)
_SIZE_FIELD_OFFSET = 8  # in a fatbin's header


class Pruned(NamedTuple):
    """The result of pruning one file."""

    removed: int  # bytes
    left_alone: int  # fatbins that have an unknown format, or that the program loads itself


def needed_entries(
    fatbin: Sequence[DeviceCode], gpus: Sequence[GpuTarget], *, all_ptx: bool = False
) -> set[int]:
    """Return the indexes of the entries that the driver could choose for any of these GPUs.

    PTX counts if the target asks for it, if it suits the GPU better than any cubin, or if `all_ptx` is set.
    """
    indexes = {index for index, code in enumerate(fatbin) if code.kind == "lto"}
    for gpu in gpus:
        cubins = [code for code in fatbin if code.kind == "cubin" and runs_on(code, gpu.sm, _OLDEST_TOOLKIT)]
        best_cubin = max(map(_closeness, cubins), default=(0, 0))
        for index, code in enumerate(fatbin):
            if not runs_on(code, gpu.sm, _NEWEST_TOOLKIT):
                continue
            if code.kind == "cubin" or all_ptx or gpu.ptx or _closeness(code) > best_cubin:
                indexes.add(index)
    return indexes


def _closeness(code: DeviceCode) -> tuple[int, int]:
    """Return a key that is higher for the entry that suits a GPU better, among those that run on it."""
    return current_sm_number(code.sm), ("", "f", "a").index(code.suffix)


def prune(path: Path, gpus: Sequence[GpuTarget]) -> Pruned:
    """Remove the device code that none of these GPUs would use from a file, in place.

    Raise MalformedFileError, before any change, if a fatbin is damaged.
    """
    removed = left_alone = 0
    with path.open("r+b") as file:
        for container in containers_of(FileSource(file)):
            # A program may hold a loose fatbin's size or checksum, or read its entries itself.
            if container.is_understood and container.role != "loose":
                removed += _keep_only(file, container, _entries_to_keep(container, gpus))
            else:
                left_alone += 1
    return Pruned(removed, left_alone)


def _entries_to_keep(container: FatbinContainer, gpus: Sequence[GpuTarget]) -> set[int]:
    """Return the indexes of a fatbin's entries that must stay for these GPUs."""
    codes = [entry.code for entry in container.entries if entry.code]
    # If one relocatable part lacks machine code, the driver links all parts again, and may use their PTX.
    indexes = needed_entries(codes, gpus, all_ptx=container.role == "relocatable")
    runnable = [index for index, code in enumerate(codes) if code.kind != "lto"]

    def cost(index: int) -> tuple[bool, bool, int]:
        """Return a sort key for the entry to keep: general code first, then code with kernels, then the smallest."""
        return is_gpu_specific([codes[index]]), container.entries[index].has_no_kernels, codes[index].size

    if runnable and indexes.isdisjoint(runnable):
        # An empty fatbin does not load, so one entry stays. It is the smallest that is general and has kernels,
        # so that a check of the pruned file still finds that these GPUs lack them.
        indexes.add(min(runnable, key=cost))
    return indexes


def _keep_only(file: BinaryIO, container: FatbinContainer, indexes: set[int]) -> int:
    """Rewrite a fatbin in the file with only the entries at these indexes. Return the bytes removed."""
    if len(indexes) == len(container.entries):
        return 0
    position = start = container.entries[0].offset
    for index in sorted(indexes):
        entry = container.entries[index]
        for done in range(0, entry.length, PIECE_SIZE):
            file.seek(entry.offset + done)
            piece = file.read(min(PIECE_SIZE, entry.length - done))
            file.seek(position)
            position += file.write(piece)
    end = container.entries[-1].offset + container.entries[-1].length
    file.writelines(bytes(min(PIECE_SIZE, end - at)) for at in range(position, end, PIECE_SIZE))
    file.seek(container.offset + _SIZE_FIELD_OFFSET)
    file.write(struct.pack("<Q", position - start))
    return end - position
