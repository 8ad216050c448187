"""A ZIP file's directory.

zipfile hides what an index refuses (local headers, gaps, ZIP64 fields), and where the compressed bytes lie.
"""

import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tms_wheelkit.wheel import limits
from tms_wheelkit.wheel.limits import check_is_file, corrupt, not_a_zip, unreadable

STORED, DEFLATED = 0, 8
ENCRYPTED_FLAG, DESCRIPTOR_FLAG, UTF8_FLAG = 0x1, 0x8, 0x800
ZIP64_EXTRA = 0x0001
IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field: the value is in the ZIP64 extra field

LOCAL_SIGNATURE, CENTRAL_SIGNATURE = b"PK\3\4", b"PK\1\2"
END_SIGNATURE, END64_SIGNATURE, LOCATOR_SIGNATURE = b"PK\5\6", b"PK\6\6", b"PK\6\7"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
LOCATOR = struct.Struct("<4sIQI")
_END_SEARCH = 1 << 20


class LocalHeader(NamedTuple):
    """An entry's own header as written, which streaming installers go by."""

    flags: int
    method: int
    crc: int
    compressed_size: int
    size: int
    raw_name: bytes
    extra: bytes


class Entry(NamedTuple):
    """A record of the directory, with ZIP64 values filled in and offsets counted from the file's start."""

    name: str
    raw_name: bytes
    made_by: int
    version_needed: int
    flags: int
    method: int
    dos_time: int
    dos_date: int
    crc: int
    compressed_size: int
    size: int
    internal_attributes: int
    external_attributes: int
    extra: bytes
    comment: bytes
    zip64_fields: int  # how many values it needed from the ZIP64 extra field
    header_offset: int
    data_offset: int  # of the compressed bytes
    local: LocalHeader

    @property
    def is_directory(self) -> bool:
        return self.name.endswith("/")

    @property
    def mode(self) -> int:
        """Unix type and permission bits; zero where the writer recorded none."""
        return self.external_attributes >> 16

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Directory(NamedTuple):
    """Where the directory lies, by the end records."""

    offset: int
    size: int
    stated_count: int
    shift: int  # bytes before the archive that its offsets do not count
    trailing: int  # bytes after the end record and its comment; negative if the comment is cut short
    ends_agree: bool


@dataclass(frozen=True)
class Archive:
    """A ZIP file's entries, as its central directory lists them."""

    path: Path
    size: int
    entries: tuple[Entry, ...]  # in the directory's order, with folders and repeated names
    directory: Directory
    stamp: tuple[int, ...]  # of the file as it was read

    @cached_property
    def files(self) -> dict[str, Entry]:
        """By name. Of a repeated name the last counts, as it does for pip."""
        return {entry.name: entry for entry in self.entries if not entry.is_directory}


def read_archive(path: Path) -> Archive:
    """Raises InputError for what is not a ZIP, cannot be made sense of, or is past a limit."""
    size = check_is_file(path)
    try:
        stamp = stamp_of(path)
        with path.open("rb") as file:
            directory = _find_directory(path, file, size)
            entries = tuple(_entries(path, file, directory))
    except OSError as error:
        raise unreadable(path, error) from None
    limits.check_unpacked_size(path, size, sum(entry.size for entry in entries))
    if sum(entry.compressed_size for entry in entries) > size:
        raise corrupt(path, "its members overlap, or claim more bytes than the file has")
    return Archive(path, size, entries, directory, stamp)


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes when the file is written to or replaced, but not when it is renamed."""
    status = path.stat()
    return (status.st_ino, status.st_size, status.st_mtime_ns)


def extra_fields(extra: bytes) -> Iterator[tuple[int | None, bytes]]:
    """The id and data of each field. The id is None for a remainder that is no whole field."""
    at = 0
    while at < len(extra):
        end = at + 4 + int.from_bytes(extra[at + 2 : at + 4], "little")
        yield (
            (int.from_bytes(extra[at : at + 2], "little") if end <= len(extra) else None),
            extra[at + 4 : end],
        )
        at = end


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset < 0:
        return b""
    file.seek(offset)
    return file.read(size)


def _find_directory(path: Path, file: BinaryIO, file_size: int) -> Directory:
    tail_offset = max(file_size - _END_SEARCH, 0)
    tail = _read_at(file, tail_offset, _END_SEARCH)
    found = tail.rfind(END_SIGNATURE, 0, max(len(tail) - END.size + len(END_SIGNATURE), 0))
    if found < 0:
        raise not_a_zip(path, _read_at(file, 0, 1024))
    _, disk, _, count_here, count, size, offset, comment_size = END.unpack_from(tail, found)
    end = tail_offset + found
    trailing = file_size - end - END.size - comment_size
    agree = count_here == count
    ends64 = _read_at(file, end - LOCATOR.size - END64.size, END64.size + LOCATOR.size)
    has_locator = ends64.startswith(LOCATOR_SIGNATURE, END64.size)
    if has_locator and not ends64.startswith(END64_SIGNATURE):
        agree = False  # the directory only ends like one, but zipfile takes it for one
    elif has_locator:
        end -= len(ends64)
        _, located_disk, located_offset, disks = LOCATOR.unpack_from(ends64, END64.size)
        short = ((count, 0xFFFF), (size, IN_ZIP64), (offset, IN_ZIP64))
        _, record_size, _, _, disk, _, count_here, count, size, offset = END64.unpack_from(ends64)
        agree = (
            agree
            and (count_here, record_size) == (count, END64.size - 12)
            and (located_disk, located_offset) == (0, offset + size)
            and disks <= 1
            and all(old in (new, full) for (old, full), new in zip(short, (count, size, offset), strict=True))
        )
    if count > limits.MAX_ENTRIES:
        raise limits.past_limit(path, f"has {count:,} members", f"{limits.MAX_ENTRIES:,}")
    if offset + size > end or (size and _read_at(file, end - size, 4) != CENTRAL_SIGNATURE):
        if trailing:  # so the signature is likely an accident of some other format
            raise not_a_zip(path, _read_at(file, 0, 1024))
        raise corrupt(path, "its directory is not where its end record says")
    if disk:
        raise corrupt(path, "it is one part of an archive that was split")
    if size > limits.MAX_DIRECTORY_SIZE:
        raise limits.past_limit(
            path, f"has a directory of {size >> 20} MiB", f"{limits.MAX_DIRECTORY_SIZE >> 20} MiB"
        )
    return Directory(end - size, size, count, end - size - offset, trailing, agree)


def _entries(path: Path, file: BinaryIO, directory: Directory) -> Iterator[Entry]:
    table = _read_at(file, directory.offset, directory.size)
    at = count = local_bytes = 0
    while at < len(table):
        if (count := count + 1) > limits.MAX_ENTRIES:
            raise limits.past_limit(path, "has more members than it states", f"{limits.MAX_ENTRIES:,}")
        if at + CENTRAL_HEADER.size > len(table) or not table.startswith(CENTRAL_SIGNATURE, at):
            raise corrupt(path, f"record {count} of its directory is damaged")
        row = CENTRAL_HEADER.unpack_from(table, at)
        compressed, size, name_size, extra_size, comment_size, _, internal, external, offset = row[8:]
        extra_at = at + CENTRAL_HEADER.size + name_size
        raw_name = table[extra_at - name_size : extra_at]
        extra = table[extra_at : extra_at + extra_size]
        at = extra_at + extra_size + comment_size
        if at > len(table):
            raise corrupt(path, f"record {count} of its directory is damaged")
        name = _decode(raw_name)
        if wide := (size, compressed, offset).count(IN_ZIP64):
            size, compressed, offset = _widen(path, name, extra, [size, compressed, offset])
        offset += directory.shift
        if offset >= directory.offset or not (local := _local_header(file, offset, raw_name)):
            raise corrupt(path, f"{name!r} is not where its directory says")
        header_size = LOCAL_HEADER.size + len(local.raw_name) + len(local.extra)
        if (local_bytes := local_bytes + header_size) > 2 * limits.MAX_DIRECTORY_SIZE:
            raise corrupt(path, "its members' headers are many times the size of its directory")
        comment = table[at - comment_size : at]
        yield Entry._make((
            name, raw_name, *row[1:8], compressed, size, internal, external, extra, comment, wide,
            offset, offset + header_size, local,
        ))  # fmt: skip


def _decode(raw_name: bytes) -> str:
    try:
        return raw_name.decode()
    except UnicodeDecodeError:
        return raw_name.decode("cp437")


def _widen(path: Path, name: str, extra: bytes, values: list[int]) -> list[int]:
    data = next((data for kind, data in extra_fields(extra) if kind == ZIP64_EXTRA), b"")
    if len(data) < 8 * values.count(IN_ZIP64):
        raise corrupt(path, f"the ZIP64 field of {name!r} is missing or too short")
    wide = (int.from_bytes(data[at : at + 8], "little") for at in (0, 8, 16))
    return [next(wide) if value == IN_ZIP64 else value for value in values]


def _local_header(file: BinaryIO, offset: int, expected_name: bytes) -> LocalHeader | None:
    fixed = _read_at(file, offset, LOCAL_HEADER.size)
    if len(fixed) < LOCAL_HEADER.size or not fixed.startswith(LOCAL_SIGNATURE):
        return None
    _, _, flags, method, _, _, crc, compressed, size, name_size, extra_size = LOCAL_HEADER.unpack(fixed)
    name = file.read(name_size)
    name = expected_name if name == expected_name else name  # one copy in memory
    return LocalHeader(flags, method, crc, compressed, size, name, file.read(extra_size))
