"""The device code in a host ELF file, read from the headers of its fatbins."""

import re
import struct
from collections.abc import Iterator
from typing import Literal

from tms_wheelkit.cuda.gpus import DeviceCode, Fatbin
from tms_wheelkit.elf.image import SHT_NOBITS, Image, MalformedError
from tms_wheelkit.elf.source import Source

MAX_ENTRIES = 1_000_000
_LINKED, _RELOCATABLE = ".nv_fatbin", "__nv_relfatbin"
_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload sizes, minor, major, architecture, flags
_KINDS: dict[int, Literal["cubin", "ptx", "lto"]] = {1: "ptx", 2: "cubin", 8: "lto"}
_ONE_GPU, _ONE_FAMILY = 0x100000, 0x200000
_STEP = 64  # the most that is read at a time, and enough for either header
_PADDING = re.compile(b"\0*")


def read_fatbins(image: Image) -> tuple[Fatbin, ...]:
    """Raises MalformedError. The magic also occurs in other sections, where it means nothing."""
    linked, relocatable = (tuple(_section_fatbins(image, name)) for name in (_LINKED, _RELOCATABLE))
    return linked + relocatable


def _section_fatbins(image: Image, name: str) -> Iterator[Fatbin]:
    section = next((s for s in image.sections if s.name == name and s.type != SHT_NOBITS), None)
    if section is None:
        return
    if section.offset + section.size > image.source.size:
        raise MalformedError(f"is cut short: its {name} section ends past the file")
    yield from filter(None, read_containers(image.source, section.offset, section.offset + section.size))


def read_containers(source: Source, at: int, end: int) -> Iterator[Fatbin]:
    """The fatbins that lie back to back, with zeros between them, in a range of a file."""
    budget = MAX_ENTRIES
    while (at := _skip_padding(source, at, end)) < end:
        header = source.read(at, min(_CONTAINER.size, end - at))
        if len(header) < _CONTAINER.size or not header.startswith(_MAGIC):
            raise MalformedError(f"has a damaged fatbin: no header at offset {at:#x}")
        header_size, size = _CONTAINER.unpack(header)
        if header_size < _CONTAINER.size or at + header_size + size > end:
            raise MalformedError(f"has a damaged fatbin: the one at offset {at:#x} does not fit its section")
        entries = []
        for entry in _entries(source, at + header_size, at + header_size + size):
            entries.append(entry)
            if len(entries) >= budget:
                break
        if (budget := budget - max(len(entries), 1)) <= 0:
            raise MalformedError(f"has fatbin entries beyond the limit of {MAX_ENTRIES:,}")
        yield tuple(filter(None, entries))
        at += header_size + size


def _skip_padding(source: Source, at: int, end: int) -> int:
    step = _STEP
    while at < end and (data := source.read(at, min(step, end - at))):
        if rest := data.lstrip(b"\0"):
            return at + len(data) - len(rest)
        at += len(data)
        step = min(2 * step, 1 << 20)
    return end


def _entries(source: Source, at: int, end: int) -> Iterator[DeviceCode | None]:
    """None for an entry of a kind that we do not know, which newer toolkits may add."""
    while at < end:
        header = source.read(at, min(_ENTRY.size, end - at))
        kind, header_size, size, minor, major, sm, flags = _ENTRY.unpack(header.ljust(_ENTRY.size, b"\0"))
        if header_size < _ENTRY.size or at + header_size + size > end:
            raise MalformedError(f"has a damaged fatbin: the entry at offset {at:#x} does not fit it")
        suffix = "a" if flags & _ONE_GPU else "f" if flags & _ONE_FAMILY else ""
        yield DeviceCode(_KINDS[kind], sm, suffix, size, (major, minor)) if kind in _KINDS else None
        at += header_size + size


class HeaderSpotter:
    """Picks likely fatbin headers out of a file as it streams by.

    Only the section headers, at the file's end, say where the fatbins are. Keeping these excerpts saves
    inflating hundreds of megabytes again. A wrong or missed guess costs time and changes no answer.
    """

    def __init__(self) -> None:
        self._next: int | None = None  # where the chain of headers leads
        self._container_end = 0
        self._budget = MAX_ENTRIES

    def excerpts(self, offset: int, chunk: bytes) -> Iterator[tuple[int, bytes]]:
        if self._next is None:
            # Any one container leads to all that follow, so searching a part of each chunk is enough.
            found = chunk.find(_MAGIC + b"\1\0\x10\0", 0, len(chunk) // 4)
            self._next, self._container_end = (offset + found if found >= 0 else None), 0
        while self._next is not None and self._next < offset + len(chunk) and self._budget:
            start = self._next - offset
            self._budget -= 1
            yield self._next, chunk[start : start + 3 * _STEP]
            step = self._step(chunk, start, self._next)
            self._next = self._next + step if step else None

    def _step(self, chunk: bytes, start: int, position: int) -> int:
        """The distance to the next header, or zero if the trail is lost."""
        if start + _ENTRY.size > len(chunk):
            return max(self._container_end - position, 0)
        if position < self._container_end:
            header_size, size = _ENTRY.unpack_from(chunk, start)[1:3]
            return min(int(header_size + size), self._container_end - position)
        if chunk.startswith(_MAGIC, start):
            header_size, size = _CONTAINER.unpack_from(chunk, start)
            self._container_end = position + header_size + size
            return int(header_size)
        padding = _PADDING.match(chunk, start)
        return padding.end() - start if padding else 0
