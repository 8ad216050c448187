"""Let patchelf edit a large file through a copy that lacks most of the code and data.

patchelf holds a file in memory twice, but never looks at code, data or the names of static symbols. So it gets a
hollow copy: the middle of each such section is cut out, and the file offsets close up while the addresses stay.
Its result is then written back over the real file, whose headers and sections end up as after a direct edit.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tms_wheelkit.elf.image import PT_LOAD, SHT_NOBITS

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<32xQQ8xH2xHH")  # e_phoff, e_shoff, e_phnum, e_shnum, e_shstrndx
_TABLE_OFFSETS_AT = 32
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SHT_PROGBITS, _SHT_STRTAB, _SHF_ALLOC = 1, 3, 2
_KEPT_SIZE = 1 << 16  # what stays of each section that is cut, so that it still counts as large afterwards
_CHUNK_SIZE = 1 << 20


class _ProgramHeader(NamedTuple):
    """An Elf64_Phdr, with all its fields so that it can be written back."""

    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    align: int


class _SectionHeader(NamedTuple):
    """An Elf64_Shdr, with all its fields so that it can be written back."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int


class _Cut(NamedTuple):
    """A range of the file that is left out of the smaller, "hollow" copy that patchelf edits."""

    offset: int
    size: int


class _HeaderTables:
    """A file's program headers and section headers, which hold all of its file offsets."""

    def __init__(self, file: BinaryIO) -> None:
        """Read both tables from a 64-bit little-endian ELF file."""
        header = _HEADER.unpack(_read(file, 0, _HEADER.size))
        self.programs_at, self.sections_at, programs, sections, self._names_index = header
        table = _read(file, self.programs_at, programs * _PROGRAM_HEADER.size)
        self.programs = list(map(_ProgramHeader._make, _PROGRAM_HEADER.iter_unpack(table)))
        table = _read(file, self.sections_at, sections * _SECTION_HEADER.size)
        self.sections = list(map(_SectionHeader._make, _SECTION_HEADER.iter_unpack(table)))

    def large_sections(self) -> list[_SectionHeader]:
        """Return the large sections that patchelf does not read, in file order, which patchelf keeps."""
        found = []
        for index, section in enumerate(self.sections):
            is_static_names = (
                section.type == _SHT_STRTAB and not section.flags & _SHF_ALLOC and index != self._names_index
            )
            if section.size >= _KEPT_SIZE and (section.type == _SHT_PROGBITS or is_static_names):
                found.append(section)
        return sorted(found, key=lambda section: section.offset)

    def write(self, file: BinaryIO, moved: Callable[[int], int]) -> None:
        """Write the tables to a file in which the byte that was at `offset` is now at `moved(offset)`."""
        file.seek(_TABLE_OFFSETS_AT)
        file.write(struct.pack("<QQ", moved(self.programs_at), moved(self.sections_at)))
        file.seek(moved(self.programs_at))
        for program in self.programs:
            start, end = moved(program.offset), moved(program.offset + program.file_size)
            file.write(_PROGRAM_HEADER.pack(*program._replace(offset=start, file_size=end - start)))
        file.seek(moved(self.sections_at))
        for section in self.sections:
            start = moved(section.offset)
            size = section.size
            if section.type != SHT_NOBITS:
                size = moved(section.offset + section.size) - start
            file.write(_SECTION_HEADER.pack(*section._replace(offset=start, size=size)))


@contextmanager
def hollowed(path: Path) -> Iterator[Path]:
    """Yield a path for patchelf to edit: a copy without the bulk of the large sections, or else `path` itself.

    When the block ends, the changes to the copy are applied to `path`.
    """
    with path.open("rb") as file:
        cuts = _plan_cuts(file)
    if not any(cut.size for cut in cuts):
        yield path
        return
    hollow_path = path.with_name(path.name + ".hollow")
    try:
        with path.open("rb") as file, hollow_path.open("wb") as hollow:
            _write_hollow_copy(file, cuts, hollow)
        yield hollow_path
        with path.open("r+b") as file, hollow_path.open("rb") as edited:
            _apply_hollow_copy(edited, cuts, file)
    finally:
        hollow_path.unlink(missing_ok=True)


def _plan_cuts(file: BinaryIO) -> list[_Cut]:
    """Return, for each large section, the range to leave out of patchelf's copy. Its size is 0 if all must stay.

    A file with an unusual layout gets no ranges.
    """
    if file.read(len(_ELF64_LITTLE_ENDIAN)) != _ELF64_LITTLE_ENDIAN:
        return []
    try:
        tables = _HeaderTables(file)
    except (struct.error, OverflowError, OSError):
        return []
    # Each cut is a multiple of the largest alignment, so that offsets stay congruent to addresses.
    step = max([_KEPT_SIZE, *(program.align for program in tables.programs)])
    limit = file.seek(0, os.SEEK_END)
    if tables.programs and tables.programs[-1].type == PT_LOAD:
        limit = tables.programs[-1].offset  # patchelf may stretch this segment to the end of the file
    # No cut may hold an offset that a header refers to.
    edges = {tables.programs_at, tables.sections_at}
    for program in tables.programs:
        edges.update((program.offset, program.offset + program.file_size))
    for section in tables.sections:
        edges.add(section.offset)
        if section.type != SHT_NOBITS:
            edges.add(section.offset + section.size)
    cuts: list[_Cut] = []
    for section in tables.large_sections():
        cut = _Cut(section.offset + _KEPT_SIZE // 2, (section.size - _KEPT_SIZE) // step * step)
        end = cut.offset + cut.size
        is_clear = end < limit and not any(cut.offset <= edge <= end for edge in edges)
        if cuts and cut.offset <= cuts[-1].offset + cuts[-1].size:
            return []  # sections that overlap
        cuts.append(cut if is_clear else cut._replace(size=0))
    return cuts


def _write_hollow_copy(file: BinaryIO, cuts: Sequence[_Cut], hollow: BinaryIO) -> None:
    """Copy a file to `hollow` without the ranges in `cuts`, and correct the offsets in its headers."""

    def moved(offset: int) -> int:
        """Convert an offset in the real file to the offset in the copy."""
        return offset - sum(cut.size for cut in cuts if cut.offset < offset)

    position = 0
    for cut in cuts:
        _copy_range(file, position, cut.offset, hollow)
        position = cut.offset + cut.size
    _copy_range(file, position, file.seek(0, os.SEEK_END), hollow)
    _HeaderTables(file).write(hollow, moved)


def _apply_hollow_copy(hollow: BinaryIO, cuts: Sequence[_Cut], file: BinaryIO) -> None:
    """Write the copy that patchelf edited back over the real file, keeping the ranges that the copy left out."""
    tables = _HeaderTables(hollow)
    # Where each cut range belongs in the hollow copy, whose sections patchelf may have moved.
    holes = [
        _Cut(section.offset + _KEPT_SIZE // 2, cut.size)
        for section, cut in zip(tables.large_sections(), cuts, strict=True)
    ]

    def moved(offset: int) -> int:
        """Convert an offset in the edited copy to the offset in the real file."""
        return offset + sum(hole.size for hole in holes if hole.offset < offset)

    # To make room in a program that is not position-independent, patchelf moves everything towards the end.
    for hole, cut in reversed(list(zip(holes, cuts, strict=True))):
        _move_towards_end(file, cut, moved(hole.offset) - cut.offset)
    position = file.seek(0)
    for hole in holes:
        _copy_range(hollow, position, hole.offset, file)
        file.seek(hole.size, os.SEEK_CUR)
        position = hole.offset
    _copy_range(hollow, position, hollow.seek(0, os.SEEK_END), file)
    file.truncate()
    tables.write(file, moved)


def _move_towards_end(file: BinaryIO, cut: _Cut, distance: int) -> None:
    """Move the file's bytes in the range `cut` by `distance` bytes towards the end of the file."""
    if distance:
        for start in reversed(range(cut.offset, cut.offset + cut.size, _CHUNK_SIZE)):
            chunk = _read(file, start, min(_CHUNK_SIZE, cut.offset + cut.size - start))
            file.seek(start + distance)
            file.write(chunk)


def _copy_range(source: BinaryIO, start: int, end: int, destination: BinaryIO) -> None:
    """Copy a range of one file to the current position of another."""
    for position in range(start, end, _CHUNK_SIZE):
        destination.write(_read(source, position, min(_CHUNK_SIZE, end - position)))


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from an offset."""
    file.seek(offset)
    return file.read(size)
