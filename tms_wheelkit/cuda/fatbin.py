"""The device code in a host ELF file, read from the headers of its fatbins."""

import re
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from tms_wheelkit.cuda.gpus import DeviceCode, Fatbin
from tms_wheelkit.elf.image import SHT_NOBITS, Image, MalformedError, Section, Source, pieces

MAX_ENTRIES = 1_000_000
_FINISHED, _RELOCATABLE, _WRAPPERS = ".nv_fatbin", "__nv_relfatbin", ".nvFatBinSegment"
_WRAPPER = struct.Struct("<4xIQ8x")  # version, address of the fatbin
_RELOCATION = struct.Struct("<Q8xQ")  # place, addend
_DEVICE_LINK_VERSION = 2
_EMPTY_CUBIN = 4096  # one without code takes under 2 KiB
_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # header size, size of the entries
_KNOWN_START = _MAGIC + struct.pack("<HH", 1, _CONTAINER.size)  # version, header size
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload sizes, minor, major, architecture, flags
_UNPACKED_SIZE = struct.Struct("<56xQ")  # zero where the payload is not compressed
_KINDS: dict[int, Literal["cubin", "ptx", "lto"]] = {1: "ptx", 2: "cubin", 8: "lto"}
_ONE_GPU, _ONE_FAMILY, _PACKED = 0x100000, 0x200000, 0x2000 | 0x8000
_STEP = 64  # the most that is read at a time, and enough for either header
_PADDING_EXCERPT = 1024  # covers what _skip_padding reads between fatbins aligned to 512 bytes
_MAX_EXCERPTS = 100_000
_PADDING = re.compile(b"\0*")


class Entry(NamedTuple):
    offset: int
    length: int  # with its header
    code: DeviceCode | None  # None for a kind that we do not know, which newer toolkits may add
    is_bare: bool


class Container(NamedTuple):
    """A fatbin as it lies in a file."""

    offset: int
    entries: list[Entry]
    is_understood: bool
    is_relocatable: bool = False

    @property
    def fatbin(self) -> Fatbin:
        is_empty = all(entry.is_bare for entry in self.entries)
        return () if is_empty else tuple(entry.code for entry in self.entries if entry.code)


def containers_of(image: Image) -> Iterator[Container]:
    for name in (_FINISHED, _RELOCATABLE):
        if section := _section(image, name):
            for container in _containers_in(image, section):
                yield container._replace(is_relocatable=name == _RELOCATABLE)


def read_fatbins(image: Image) -> tuple[Fatbin, ...]:
    """The units of device code, each of which needs one entry that the GPU can run. Empty ones are left out.

    Raises MalformedError. The magic also occurs in other sections, where it means nothing.
    """
    fatbins = _section_fatbins(image, _FINISHED)
    relocatable = list(_section_fatbins(image, _RELOCATABLE).values())
    if len(fatbins) + len(relocatable) < 2:
        return (*fatbins.values(), *relocatable)
    linked = [fatbins.pop(address) for address in _device_link_addresses(image) if address in fatbins]
    if relocatable:
        # A device link keeps no PTX. Where its cubins do not fit, the driver links the relocatable code
        # anew, so they are one more way to run that code and not a unit of their own.
        narrowest = min(relocatable, key=lambda fatbin: sum(code.kind != "lto" for code in fatbin))
        relocatable[relocatable.index(narrowest)] += tuple(code for fatbin in linked for code in fatbin)
        return (*fatbins.values(), *relocatable)
    # nvcc makes a device link even when there is nothing to link. The result holds no kernel, and is for
    # the GPU on the link's command line, or else for nvcc's default one.
    kept = [fatbin for fatbin in linked if not fatbins or any(code.size > _EMPTY_CUBIN for code in fatbin)]
    return (*fatbins.values(), *kept)


def _section(image: Image, name: str) -> Section | None:
    return next((s for s in image.sections if s.name == name and s.type != SHT_NOBITS), None)


def _section_fatbins(image: Image, name: str) -> dict[int, Fatbin]:
    """By address."""
    if (section := _section(image, name)) is None:
        return {}
    found = ((container.offset, container.fatbin) for container in _containers_in(image, section))
    return {section.address + offset - section.offset: fatbin for offset, fatbin in found if fatbin}


def _containers_in(image: Image, section: Section) -> Iterator[Container]:
    if section.offset + section.size > image.source.size:
        raise MalformedError(f"is cut short: its {section.name} section ends past the file")
    return read_containers(image.source, section.offset, section.offset + section.size)


def _device_link_addresses(image: Image) -> list[int]:
    """Each fatbin is registered through a wrapper, whose version tells the result of a device link."""
    if (section := _section(image, _WRAPPERS)) is None:
        return []
    table = image.source.read(section.offset, min(section.size, MAX_ENTRIES * _WRAPPER.size))
    wrappers = _WRAPPER.iter_unpack(table[: len(table) - len(table) % _WRAPPER.size])
    pointers = {
        section.address + index * _WRAPPER.size + 8: address
        for index, (version, address) in enumerate(wrappers)
        if version == _DEVICE_LINK_VERSION
    }
    # lld and gold may leave a pointer at zero, for the loader to fill in.
    if not all(pointers.values()) and (relocations := _section(image, ".rela.dyn")):
        for piece in pieces(image.source, relocations.offset, relocations.size):
            whole = piece[: len(piece) - len(piece) % _RELOCATION.size]
            pointers.update(pair for pair in _RELOCATION.iter_unpack(whole) if pointers.get(pair[0]) == 0)
    return list(dict.fromkeys(pointers.values()))


def read_containers(source: Source, at: int, end: int) -> Iterator[Container]:
    """The fatbins that lie back to back, with zeros between, in a range."""
    budget = MAX_ENTRIES
    while (at := _skip_padding(source, at, end)) < end:
        header = source.read(at, min(_CONTAINER.size, end - at))
        if len(header) < _CONTAINER.size or not header.startswith(_MAGIC):
            raise MalformedError(f"has a damaged fatbin: no header at offset {at:#x}")
        header_size, size = _CONTAINER.unpack(header)
        if header_size < _CONTAINER.size or at + header_size + size > end:
            raise MalformedError(f"has a damaged fatbin: the one at offset {at:#x} does not fit its section")
        entries = list(islice(_entries(source, at + header_size, at + header_size + size), budget + 1))
        if (budget := budget - max(len(entries), 1)) < 0:
            raise MalformedError(f"has fatbin entries beyond the limit of {MAX_ENTRIES:,}")
        yield Container(at, entries, header.startswith(_KNOWN_START) and all(entry.code for entry in entries))
        at += header_size + size


def _skip_padding(source: Source, at: int, end: int) -> int:
    step = _STEP
    while at < end and (data := source.read(at, min(step, end - at))):
        if rest := data.lstrip(b"\0"):
            return at + len(data) - len(rest)
        at += len(data)
        step = min(2 * step, 1 << 20)
    return end


def _entries(source: Source, at: int, end: int) -> Iterator[Entry]:
    while at < end:
        header = source.read(at, min(_STEP, end - at)).ljust(_STEP, b"\0")
        kind, header_size, size, minor, major, sm, flags = _ENTRY.unpack_from(header)
        if header_size < _ENTRY.size or at + header_size + size > end:
            raise MalformedError(f"has a damaged fatbin: the entry at offset {at:#x} does not fit it")
        suffix = "a" if flags & _ONE_GPU else "f" if flags & _ONE_FAMILY else ""
        is_packed = bool(flags & _PACKED)
        code = (
            DeviceCode(_KINDS[kind], sm, suffix, size, (major, minor), is_packed) if kind in _KINDS else None
        )
        unpacked = _UNPACKED_SIZE.unpack(header)[0] if header_size >= _UNPACKED_SIZE.size else 0
        yield Entry(
            at, header_size + size, code, code is not None and (unpacked or size) in _bare_sizes(code)
        )
        at += header_size + size


def _bare_sizes(code: DeviceCode) -> range:
    """The sizes of what nvcc writes for a source without kernels. Even an empty kernel takes more."""
    if code.kind != "cubin":
        return range(40, 72) if code.kind == "ptx" else range(0)
    if code.isa < (1, 8):  # the cubin's format, which CUDA 13 and Blackwell changed
        return range(256, 1280)
    return range(256, 2560 if code.sm < 100 else 4096)


class HeaderSpotter:
    """Picks likely fatbin headers out of a file as it streams by.

    Only the section headers, at the file's end, say where the fatbins are. Keeping these excerpts saves
    inflating hundreds of megabytes again. A wrong or missed guess costs time and changes no answer.
    """

    def __init__(self) -> None:
        self._next: int | None = None  # where the chain of headers leads
        self._container_end = 0
        self._budget = _MAX_EXCERPTS

    def excerpts(self, offset: int, chunk: bytes) -> Iterator[tuple[int, bytes]]:
        if self._next is None:
            # Any one container leads to all that follow, so searching a part of each chunk is enough.
            # A zero in the needle would slow the search, since binaries are full of them.
            found = chunk.find(_MAGIC + b"\1", 0, len(chunk) // 4)
            self._next, self._container_end = (offset + found if found >= 0 else None), 0
        while self._next is not None and self._next < offset + len(chunk) and self._budget:
            start = self._next - offset
            self._budget -= 1
            yield self._next, chunk[start : start + (_STEP if chunk[start] else _PADDING_EXCERPT)]
            step = self._step(chunk, start, self._next)
            self._next = self._next + step if step else None

    def _step(self, chunk: bytes, start: int, position: int) -> int:
        """The distance to the next header, or zero if the trail is lost."""
        if start + _ENTRY.size > len(chunk):
            return max(self._container_end - position, 0)
        if position < self._container_end:
            kind, header_size, size = _ENTRY.unpack_from(chunk, start)[:3]
            fits = kind in _KINDS and position + header_size + size <= self._container_end
            return int(header_size + size) if fits else 0
        if chunk.startswith(_MAGIC, start):
            header_size, size = _CONTAINER.unpack_from(chunk, start)
            self._container_end = position + header_size + size
            return int(header_size)
        padding = _PADDING.match(chunk, start)
        return padding.end() - start if padding else 0
