"""Parse an ELF file's headers, and read its bytes by the addresses that the loader gives them."""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import IO, NamedTuple, Protocol

from tms_wheelkit.elf.facts import Segment

# Long ranges are read in pieces of this size. It is a multiple of the size of every record that is unpacked.
PIECE_SIZE = 48 << 15
MAGIC = b"\x7fELF"
ET_REL, ET_EXEC, ET_DYN, ET_CORE = 1, 2, 3, 4
PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_TLS, PT_GNU_STACK = 1, 2, 3, 4, 7, 0x6474E551
PF_X, PF_W = 1, 2
SHT_NOBITS = 8
SMALL_PAGE, LARGE_PAGE = 0x1000, 0x10000
MAX_TABLE_SIZE = 256 << 20
_MAX_SECTIONS = 1 << 20
_MAX_SECTION_NAME = 64  # longer than any name that is looked for
_EXTENDED_INDEX = 0xFFFF
# By ELF machine number. Code for these is loaded by a driver or the kernel, never by ld.so.
ACCELERATORS = {0: "none", 164: "hexagon", 190: "cuda", 205: "intelgt", 224: "amdgpu", 247: "bpf"}
_ARCHITECTURES = {3: "i686", 8: "mips", 20: "ppc", 40: "armv7l", 43: "sparc64", 258: "loongarch64"}
# These also depend on the word size and the byte order.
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


class DataSource(Protocol):
    """A file's bytes that can be read at any offset, whether they are in memory, on disk or in a wheel."""

    size: int

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from an offset, or fewer at the end of the file."""


class BytesSource:
    """A DataSource for bytes in memory."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class FileSource:
    """A DataSource for an open file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)

    def read(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        self._file.seek(offset)
        return self._file.read(min(size, self.size - offset))


def pieces(source: DataSource, offset: int, size: int, overlap: int = 0) -> Iterator[bytes]:
    """Yield a range of a file in pieces. Each piece begins with the last `overlap` bytes of the one before."""
    end = min(offset + size, source.size)
    carried = b""
    for start in range(offset, end, PIECE_SIZE):
        piece = carried + source.read(start, min(PIECE_SIZE, end - start))
        yield piece
        carried = piece[-overlap:] if overlap else b""


class MalformedFileError(Exception):
    """A file is too damaged to read on. The message continues a sentence that starts with its name."""


class ElfHeader(NamedTuple):
    """The fields of the ELF header that follow e_ident."""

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
    """An entry of the program header table: a segment, with its PT_ type and its PF_ permissions."""

    type: int
    flags: int
    segment: Segment


class Section(NamedTuple):
    """An entry of the section header table."""

    name: str
    type: int
    address: int
    offset: int
    size: int


class MemoryRange(NamedTuple):
    """A range of addresses that has one set of permissions, and is filled from one place."""

    start: int
    end: int
    shift: int | None  # add it to an address to get the offset in the file; None if the range is zeros
    flags: int


def page_up(address: int, page: int = SMALL_PAGE) -> int:
    """Round an address up to a multiple of the page size."""
    return address + -address % page


class MemoryMap:
    """A file's memory after loading. Segments are mapped in whole pages, each over the earlier ones."""

    def __init__(self, image: "ElfImage", page: int) -> None:
        """Map each PT_LOAD segment in turn with pages of `page` bytes, including its zero-filled part."""
        self.mappings: list[MemoryRange] = []
        is_program = image.find(PT_INTERP) is not None
        for kind, flags, load in image.program_headers:
            if kind != PT_LOAD:
                continue
            start = load.address - load.address % page
            data_end, end = load.address + load.file_size, load.address + load.memory_size
            shift = load.offset - load.address
            self._add(MemoryRange(start, page_up(data_end, page), shift, flags))
            if end > data_end:
                # The kernel clears the rest of the last page, and ld.so only as much as the segment takes.
                if is_program or end > page_up(data_end, page):
                    end = page_up(end, page)
                self._add(MemoryRange(data_end, end, None, flags))

    def _add(self, new: MemoryRange) -> None:
        """Insert a range, and cut away the parts of earlier ranges that it covers."""
        first = bisect_right(self.mappings, new.start, key=attrgetter("end"))
        last = bisect_left(self.mappings, new.end, key=attrgetter("start"))
        parts = [new]
        covered = self.mappings[first:last]
        if covered:
            parts = [covered[0]._replace(end=new.start), new, covered[-1]._replace(start=new.end)]
        self.mappings[first:last] = [part for part in parts if part.start < part.end]

    def following(self, address: int) -> Iterator[MemoryRange]:
        """Yield the range that holds an address, and the ranges that follow it without a gap."""
        first = bisect_right(self.mappings, address, key=attrgetter("end"))
        for index in range(first, len(self.mappings)):
            if self.mappings[index].start > address:
                return
            yield self.mappings[index]
            address = self.mappings[index].end

    def at(self, address: int) -> MemoryRange | None:
        """Return the range that holds an address, or None if the address is not mapped."""
        return next(self.following(address), None)


class ElfImage:
    """An ELF file with its headers parsed on demand. A damaged header raises MalformedFileError."""

    def __init__(self, source: DataSource) -> None:
        """Parse the ELF header. Raise MalformedFileError if it is cut short or has a bad word size or byte order."""
        self.source = source
        start = source.read(0, 64)
        self.ident = start[:16]
        is_32_bit = start[4:5] == b"\1"
        if len(start) < (52 if is_32_bit else 64):
            raise MalformedFileError(f"is cut short: its {len(start)} bytes do not hold an ELF header")
        word_size, byte_order = start[4], start[5]
        if word_size not in (1, 2) or byte_order not in (1, 2):
            raise MalformedFileError("has an invalid word size or byte order in its ELF header")
        self.bits = 32 if is_32_bit else 64
        self.order = "<" if byte_order == 1 else ">"
        self.header = ElfHeader(*self.layout("HHIWWWIHHHHHH").unpack_from(start, 16))

    def layout(self, fields: str) -> struct.Struct:
        """Return a Struct in this file's byte order. `W` in `fields` stands for a field as wide as an address."""
        return struct.Struct(self.order + fields.replace("W", "Q" if self.bits == 64 else "I"))

    @property
    def machine(self) -> str:
        """The name of the file's architecture, such as aarch64 or cuda."""
        number = self.header.machine
        return (
            _ARCHITECTURES_BY_FORM.get((number, self.bits, self.order))
            or _ARCHITECTURES.get(number)
            or ACCELERATORS.get(number, f"machine {number}")
        )

    @cached_property
    def program_headers(self) -> list[ProgramHeader]:
        """All the program headers, in the file's order."""
        header = self.header
        layout = self.layout("IIWWWWWW")
        if header.program_count and header.program_entry_size != layout.size:
            raise MalformedFileError(
                f"has program headers of {header.program_entry_size} bytes each, not {layout.size}"
            )
        table = self.source.read(header.program_offset, header.program_count * layout.size)
        if len(table) < header.program_count * layout.size:
            raise MalformedFileError("is cut short: its program headers lie past the end of the file")
        headers = []
        for row in layout.iter_unpack(table):
            if self.bits == 64:
                kind, flags, offset, address, _, file_size, memory_size, align = row
            else:
                kind, offset, address, _, file_size, memory_size, flags, align = row
            segment = Segment(offset, address, file_size, memory_size, align)
            headers.append(ProgramHeader(kind, flags, segment))
        return headers

    @cached_property
    def loads(self) -> tuple[Segment, ...]:
        """The PT_LOAD segments, in the order of their headers."""
        return tuple(entry.segment for entry in self.program_headers if entry.type == PT_LOAD)

    def find(self, kind: int) -> ProgramHeader | None:
        """Return the last program header of a type, which is the one that glibc uses, or None."""
        return next((entry for entry in reversed(self.program_headers) if entry.type == kind), None)

    @cached_property
    def memory(self) -> MemoryMap:
        """The file's memory map on a kernel with 4 KiB pages."""
        return MemoryMap(self, SMALL_PAGE)

    def locate(self, address: int, what: str, size: int = 1) -> tuple[int, int]:
        """Return the file offset of an address, and how many bytes of the file are mapped in a row from there.

        If that is fewer than `size`, raise MalformedFileError. `what` names the data in its message.
        """
        first = self.memory.at(address)
        if first and first.shift is not None and address + first.shift >= 0:
            offset = address + first.shift
            end = first.end
            for mapping in self.memory.following(address):
                if mapping.shift != first.shift:
                    break
                end = mapping.end
            available = min(end + first.shift, self.source.size) - offset
            if available >= size:
                return offset, available
        raise MalformedFileError(f"has its {what} outside the segments that are loaded")

    def table(self, address: int, size: int, what: str) -> bytes:
        """Return the `size` bytes at an address. `what` names them in an error."""
        if size == 0:
            return b""
        offset, _ = self.locate(address, what, size)
        if size > MAX_TABLE_SIZE:
            raise MalformedFileError(f"has a {what} over the limit of {MAX_TABLE_SIZE >> 20} MiB")
        return self.source.read(offset, size)

    def window(self, address: int, most: int, what: str) -> bytes:
        """Return up to `most` bytes at an address, for a table whose size is not stated."""
        offset, available = self.locate(address, what)
        return self.source.read(offset, min(available, most))

    @cached_property
    def sections(self) -> list[Section]:
        """The section headers. Empty if they are stripped or damaged, since the loader does not need them."""
        header, layout = self.header, self.layout("IIWWWWIIWW")
        first = self.source.read(header.section_offset, layout.size)
        if not header.section_offset or len(first) != layout.size or header.section_entry_size != layout.size:
            return []
        # Numbers that are too large for the ELF header are in the first section header.
        extended_count, extended_index = layout.unpack(first)[5:7]
        count = min(header.section_count or extended_count, _MAX_SECTIONS)
        names_index = extended_index if header.names_index == _EXTENDED_INDEX else header.names_index
        table = self.source.read(header.section_offset, count * layout.size)
        if len(table) < count * layout.size or names_index >= count:
            return []
        names_offset, names_size = layout.unpack_from(table, names_index * layout.size)[4:6]
        names = self.source.read(names_offset, min(names_size, MAX_TABLE_SIZE))
        sections = []
        for row in layout.iter_unpack(table):
            name_at, kind, _, address, offset, size = row[:6]
            name = names[name_at : name_at + _MAX_SECTION_NAME].partition(b"\0")[0]
            sections.append(Section(name.decode("latin-1"), kind, address, offset, size))
        return sections
