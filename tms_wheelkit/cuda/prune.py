"""Taking the device code for other GPUs out of a linked file.

The entries that stay move to the front of their fatbin, and zeros follow. So no address changes, and the zeros
deflate to nothing.
"""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tms_wheelkit.cuda.coverage import is_specific, runs_on
from tms_wheelkit.cuda.fatbin import Container, containers_of
from tms_wheelkit.cuda.gpus import DeviceCode, GpuTarget, current_number
from tms_wheelkit.elf.image import PIECE_SIZE, FileSource

# Whether a Jetson runs another GPU's machine code depends on the toolkit, so both answers must be safe.
_OLDEST_TOOLKIT, _NEWEST_TOOLKIT = (0, 0), (99, 0)
_SIZE_FIELD = 8  # its offset in a fatbin's header


class Pruned(NamedTuple):
    removed: int  # bytes
    left_alone: int  # fatbins of a form that we do not know, or that the program loads itself


def needed(fatbin: Sequence[DeviceCode], gpus: Sequence[GpuTarget], *, all_ptx: bool = False) -> set[int]:
    """The places of the entries that the driver could choose for any of these GPUs."""
    places = {place for place, code in enumerate(fatbin) if code.kind == "lto"}
    for gpu in gpus:
        native = (c for c in fatbin if c.kind == "cubin" and runs_on(c, gpu.sm, _OLDEST_TOOLKIT))
        best = max(map(_closeness, native), default=(0, 0))
        places.update(
            place
            for place, code in enumerate(fatbin)
            if runs_on(code, gpu.sm, _NEWEST_TOOLKIT)
            and (code.kind == "cubin" or all_ptx or gpu.ptx or _closeness(code) > best)
        )
    return places


def _closeness(code: DeviceCode) -> tuple[int, int]:
    return current_number(code.sm), ("", "f", "a").index(code.suffix)


def prune(path: Path, gpus: Sequence[GpuTarget]) -> Pruned:
    """Edit a scratch copy in place. Raises MalformedError, before any change, if a fatbin is damaged."""
    removed = left_alone = 0
    with path.open("r+b") as file:
        for container in containers_of(FileSource(file)):
            # A program may hold a loose fatbin's size or checksum, or read its entries itself.
            if container.is_understood and container.role != "loose":
                removed += _keep_only(file, container, _staying(container, gpus))
            else:
                left_alone += 1
    return Pruned(removed, left_alone)


def _staying(container: Container, gpus: Sequence[GpuTarget]) -> set[int]:
    codes = [entry.code for entry in container.entries if entry.code]
    # Where one relocatable part lacks machine code, the driver links them all anew, and may take PTX for it.
    places = needed(codes, gpus, all_ptx=container.role == "relocatable")
    runnable = [place for place, code in enumerate(codes) if code.kind != "lto"]
    if runnable and places.isdisjoint(runnable):
        # An empty fatbin does not load, and the one entry must still show that these GPUs lack kernels.
        return places | {
            min(
                runnable, key=lambda n: (is_specific([codes[n]]), container.entries[n].is_bare, codes[n].size)
            )
        }
    return places


def _keep_only(file: BinaryIO, container: Container, places: set[int]) -> int:
    if len(places) == len(container.entries):
        return 0
    position = start = container.entries[0].offset
    for place in sorted(places):
        entry = container.entries[place]
        for done in range(0, entry.length, PIECE_SIZE):
            file.seek(entry.offset + done)
            piece = file.read(min(PIECE_SIZE, entry.length - done))
            file.seek(position)
            position += file.write(piece)
    end = container.entries[-1].offset + container.entries[-1].length
    file.writelines(bytes(min(PIECE_SIZE, end - at)) for at in range(position, end, PIECE_SIZE))
    file.seek(container.offset + _SIZE_FIELD)
    file.write(struct.pack("<Q", position - start))
    return end - position
