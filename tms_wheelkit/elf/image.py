"""An ELF file's headers, and its bytes by the addresses that the loader gives them, wherever they are kept."""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from operator import attrgetter
from typing import IO, NamedTuple, Protocol

from tms_wheelkit.elf.facts import Segment

# Readers take long ranges in pieces of this size, which every record size that we unpack divides.
PIECE_SIZE = 48 << 15
MAGIC = b"\x7fELF"
ET_REL, ET_EXEC, ET_DYN, ET_CORE = 1, 2, 3, 4
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_TLS, PT_GNU_STACK = 1, 2, 3, 4, 7, 0x6474E551
PF_X, PF_W = 1, 2
SHT_NOBITS = 8
SMALL_PAGE, LARGE_PAGE = 0x1000, 0x10000
MAX_TABLE_SIZE = 256 << 20
_MAX_SECTIONS = 1 << 20
_MAX_SECTION_NAME = 64  # longer than any that we look for
_EXTENDED_INDEX = 0xFFFF
# Code for these is loaded by a driver or the kernel, never by ld.so.
ACCELERATORS = {0: "none", 164: "hexagon", 190: "cuda", 205: "intelgt", 224: "amdgpu", 247: "bpf"}
_ARCHITECTURES = {3: "i686", 8: "mips", 20: "ppc", 40: "armv7l", 43: "sparc64", 258: "loongarch64"}
_ARCHITECTURES_BY_FORM = {
    (21, 64, "<"): "ppc64le",
    (21, 64, ">"): "ppc64",
    (22, 64, ">"): "s390x",
    (62, 64, "<"): "x86_64",
    (62, 32, "<"): "x32",
    (183, 64, "<"): "aarch64",
    (183, 64, ">"): "aarch64_be",
    (183, 32, "<"): "aarch64_ilp32",
    (243, 64, "<"): "riscv64",
    (243, 32, "<"): "riscv32",
}


class Source(Protocol):
    size: int

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer, or none, at the end of the file."""


class BytesSource:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class FileSource:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        self._file.seek(offset)
        return self._file.read(min(size, self.size - offset))


def pieces(source: Source, offset: int, size: int, overlap: int = 0) -> Iterator[bytes]:
    """A range in bounded memory. Each piece begins with the last `overlap` bytes of the one before."""
    end = min(offset + size, source.size)
    carried = b""
    for start in range(offset, end, PIECE_SIZE):
        piece = carried + source.read(start, min(PIECE_SIZE, end - start))
        yield piece
        carried = piece[-overlap:] if overlap else b""


class MalformedError(Exception):
    """Reading cannot go on. The text reads on from the file's name."""


class Header(NamedTuple):
    type: int
    machine: int
    version: int
    entry: int
    program_offset: int
    section_offset: int
    flags: int
    size: int
    program_entry_size: int
    program_count: int
    section_entry_size: int
    section_count: int
    names_index: int


class ProgramHeader(NamedTuple):
    type: int
    flags: int
    segment: Segment


class Section(NamedTuple):
    name: str
    type: int
    address: int
    offset: int
    size: int


class Mapping(NamedTuple):
    """A range of addresses with one protection and one origin."""

    start: int
    end: int
    shift: int | None  # from an address to its offset in the file; None for zeros
    flags: int


def page_up(address: int, page: int = SMALL_PAGE) -> int:
    return address + -address % page


class Memory:
    """What the segments leave at each address. They are mapped in whole pages, each over those before it."""

    def __init__(self, image: "Image", page: int) -> None:
        self.mappings: list[Mapping] = []
        is_program = image.find(PT_INTERP) is not None
        for kind, flags, load in image.program_headers:
            if kind != PT_LOAD:
                continue
            start = load.address - load.address % page
            data_end, end = load.address + load.file_size, load.address + load.memory_size
            self._map(Mapping(start, page_up(data_end, page), load.offset - load.address, flags))
            if end > data_end:
                # The kernel clears the rest of the last page, and ld.so only as much as the segment takes.
                is_cleared = is_program or end > page_up(data_end, page)
                self._map(Mapping(data_end, page_up(end, page) if is_cleared else end, None, flags))

    def _map(self, new: Mapping) -> None:
        first = bisect_right(self.mappings, new.start, key=attrgetter("end"))
        last = bisect_left(self.mappings, new.end, key=attrgetter("start"))
        parts = [new]
        if covered := self.mappings[first:last]:
            parts = [covered[0]._replace(end=new.start), new, covered[-1]._replace(start=new.end)]
        self.mappings[first:last] = [part for part in parts if part.start < part.end]

    def following(self, address: int) -> Iterator[Mapping]:
        """Yield the mapping that holds an address, and those that follow it without a gap."""
        first = bisect_right(self.mappings, address, key=attrgetter("end"))
        for index in range(first, len(self.mappings)):
            if self.mappings[index].start > address:
                return
            yield self.mappings[index]
            address = self.mappings[index].end

    def at(self, address: int) -> Mapping | None:
        return next(self.following(address), None)


class Image:
    def __init__(self, source: Source) -> None:
        self.source = source
        start = source.read(0, 64)
        self.ident = start[:16]
        if len(start) < (52 if start[4:5] == b"\1" else 64):
            raise MalformedError(f"is cut short: its {len(start)} bytes do not hold an ELF header")
        if start[4] not in (1, 2) or start[5] not in (1, 2):
            raise MalformedError("has an invalid word size or byte order in its ELF header")
        self.bits = 32 * start[4]
        self.order = "<" if start[5] == 1 else ">"
        self.header = Header(*self.layout("HHIWWWIHHHHHH").unpack_from(start, 16))

    def layout(self, fields: str) -> struct.Struct:
        """A record in this file's byte order. `W` stands for a field as wide as an address."""
        return struct.Struct(self.order + fields.replace("W", "Q" if self.bits == 64 else "I"))

    @property
    def machine(self) -> str:
        number = self.header.machine
        return (
            _ARCHITECTURES_BY_FORM.get((number, self.bits, self.order))
            or _ARCHITECTURES.get(number)
            or ACCELERATORS.get(number, f"machine {number}")
        )

    @cached_property
    def program_headers(self) -> list[ProgramHeader]:
        header, wide = self.header, self.bits == 64
        layout = self.layout("IIWWWWWW")
        if header.program_count and header.program_entry_size != layout.size:
            raise MalformedError(
                f"has program headers of {header.program_entry_size} bytes each, not {layout.size}"
            )
        table = self.source.read(header.program_offset, header.program_count * layout.size)
        if len(table) < header.program_count * layout.size:
            raise MalformedError("is cut short: its program headers lie past the end of the file")
        return [
            ProgramHeader(row[0], row[1], Segment(row[2], row[3], row[5], row[6], row[7]))
            if wide
            else ProgramHeader(row[0], row[6], Segment(row[1], row[2], row[4], row[5], row[7]))
            for row in layout.iter_unpack(table)
        ]

    @cached_property
    def loads(self) -> tuple[Segment, ...]:
        return tuple(entry.segment for entry in self.program_headers if entry.type == PT_LOAD)

    def find(self, kind: int) -> ProgramHeader | None:
        """The last program header of a kind, which is the one that glibc keeps."""
        return next((entry for entry in reversed(self.program_headers) if entry.type == kind), None)

    @cached_property
    def memory(self) -> Memory:
        return Memory(self, SMALL_PAGE)

    def locate(self, address: int, what: str, size: int = 1) -> tuple[int, int]:
        """Return the file offset of `size` bytes at an address, and how many are mapped in a row from there."""
        mapping = self.memory.at(address)
        if mapping and (shift := mapping.shift) is not None and address + shift >= 0:
            *_, last = takewhile(lambda each: each.shift == shift, self.memory.following(address))
            room = min(last.end + shift, self.source.size) - (address + shift)
            if room >= size:
                return address + shift, room
        raise MalformedError(f"has its {what} outside the segments that are loaded")

    def table(self, address: int, size: int, what: str) -> bytes:
        if size == 0:
            return b""
        offset, _ = self.locate(address, what, size)
        if size > MAX_TABLE_SIZE:
            raise MalformedError(f"has a {what} over the limit of {MAX_TABLE_SIZE >> 20} MiB")
        return self.source.read(offset, size)

    def window(self, address: int, most: int, what: str) -> bytes:
        """The start of a table whose size is not stated."""
        offset, room = self.locate(address, what)
        return self.source.read(offset, min(room, most))

    @cached_property
    def sections(self) -> list[Section]:
        """Empty where they are stripped or damaged: the loader does not read them."""
        header, layout = self.header, self.layout("IIWWWWIIWW")
        first = self.source.read(header.section_offset, layout.size)
        if not header.section_offset or not len(first) == layout.size == header.section_entry_size:
            return []
        extended_count, extended_index = layout.unpack(first)[5:7]
        count = min(header.section_count or extended_count, _MAX_SECTIONS)
        names_index = extended_index if header.names_index == _EXTENDED_INDEX else header.names_index
        table = self.source.read(header.section_offset, count * layout.size)
        if len(table) < count * layout.size or names_index >= count:
            return []
        names_offset, names_size = layout.unpack_from(table, names_index * layout.size)[4:6]
        names = self.source.read(names_offset, min(names_size, MAX_TABLE_SIZE))
        return [
            Section(names[at : at + _MAX_SECTION_NAME].partition(b"\0")[0].decode("latin-1"), kind, *place)
            for at, kind, _, *place in (row[:6] for row in layout.iter_unpack(table))
        ]
