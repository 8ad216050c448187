"""Read a ZIP file's central directory and local headers.

zipfile is not used, because it hides faults that an index refuses (in local headers, gaps and ZIP64 fields),
and does not say where the compressed bytes are.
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
IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field, this means that the real value is in a ZIP64 field
COUNT_IN_ZIP64 = 0xFFFF  # the same, for the 16-bit count of members

LOCAL_SIGNATURE, CENTRAL_SIGNATURE = b"PK\3\4", b"PK\1\2"
END_SIGNATURE, END64_SIGNATURE, LOCATOR_SIGNATURE = b"PK\5\6", b"PK\6\6", b"PK\6\7"
LOCAL_HEADER = struct.Struct("<4sHHHHHIIIHH")
CENTRAL_HEADER = struct.Struct("<4sHHHHHHIIIHHHHHII")
END = struct.Struct("<4sHHHHIIH")
END64 = struct.Struct("<4sQHHIIQQQQ")
END64_STATED_SIZE = END64.size - 12  # the record states its size without the signature and that field
LOCATOR = struct.Struct("<4sIQI")
_END_SEARCH_SIZE = 1 << 20  # how far from the end of the file the end record may be


class LocalHeader(NamedTuple):
    """The header in front of a member's data, exactly as written. Streaming installers rely on it."""

    flags: int
    method: int
    crc: int
    compressed_size: int
    size: int
    raw_name: bytes
    extra: bytes


class ZipEntry(NamedTuple):
    """A record of the central directory. ZIP64 values are filled in, and offsets count from the file's start."""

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
        """The Unix type and permission bits. Zero if the writer recorded none."""
        return self.external_attributes >> 16

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)


class ZipDirectory(NamedTuple):
    """The position of the central directory, and what else the end records say."""

    offset: int
    size: int
    stated_count: int
    shift: int  # bytes before the archive that its offsets do not count
    trailing: int  # bytes after the end record and its comment; negative if the comment is cut short
    ends_agree: bool  # whether the ZIP and ZIP64 end records say the same


@dataclass(frozen=True)
class ZipArchive:
    """A ZIP file's entries, as its central directory lists them."""

    path: Path
    size: int
    entries: tuple[ZipEntry, ...]  # in the directory's order, with folders and repeated names
    directory: ZipDirectory
    stamp: tuple[int, ...]  # the file_stamp from when it was read

    @cached_property
    def files(self) -> dict[str, ZipEntry]:
        """The entries that are not folders, by name. Of a repeated name the last counts, as it does for pip."""
        return {entry.name: entry for entry in self.entries if not entry.is_directory}


def read_archive(path: Path) -> ZipArchive:
    """Read a ZIP file's directory. Raise InputError if it is not a ZIP, is corrupt, or exceeds a limit."""
    size = check_is_file(path)
    try:
        stamp = file_stamp(path)
        with path.open("rb") as file:
            directory = _find_directory(path, file, size)
            entries = tuple(_read_entries(path, file, directory))
    except OSError as error:
        raise unreadable(path, error) from None
    limits.check_unpacked_size(path, size, sum(entry.size for entry in entries))
    if sum(entry.compressed_size for entry in entries) > size:
        raise corrupt(path, "its members overlap, or claim more bytes than the file has")
    return ZipArchive(path, size, entries, directory, stamp)


def file_stamp(path: Path) -> tuple[int, ...]:
    """Return a value that changes when the file is written to or replaced, but not when it is renamed."""
    status = path.stat()
    return (status.st_ino, status.st_size, status.st_mtime_ns)


def extra_fields(extra: bytes) -> Iterator[tuple[int | None, bytes]]:
    """Yield the id and data of each extra field of a ZIP header. The id is None if the field is cut short."""
    at = 0
    while at < len(extra):
        kind = int.from_bytes(extra[at : at + 2], "little")
        size = int.from_bytes(extra[at + 2 : at + 4], "little")
        end = at + 4 + size
        is_whole = end <= len(extra)
        yield (kind if is_whole else None), extra[at + 4 : end]
        at = end


def zip64_data(extra: bytes) -> bytes:
    """Return the data of the first ZIP64 field among a header's extra fields. Empty if there is none."""
    return next((data for kind, data in extra_fields(extra) if kind == ZIP64_EXTRA), b"")


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Return up to `size` bytes from an offset. A negative offset gives none."""
    if offset < 0:
        return b""
    file.seek(offset)
    return file.read(size)


class _EndRecord(NamedTuple):
    """What a ZIP or ZIP64 end record says of the central directory."""

    disk: int
    entries_on_disk: int
    entries: int
    size: int
    offset: int


def _find_directory(path: Path, file: BinaryIO, file_size: int) -> ZipDirectory:
    """Find the central directory through the end records. Raise InputError if they make no sense."""
    tail_offset = max(file_size - _END_SEARCH_SIZE, 0)
    tail = _read_at(file, tail_offset, _END_SEARCH_SIZE)
    found = tail.rfind(END_SIGNATURE, 0, max(len(tail) - END.size + len(END_SIGNATURE), 0))
    if found < 0:
        raise not_a_zip(path, _read_at(file, 0, 1024))
    _, disk, _, *numbers, comment_size = END.unpack_from(tail, found)
    record = _EndRecord(disk, *numbers)
    end = tail_offset + found  # where the directory should end
    trailing = file_size - end - END.size - comment_size
    ends_agree = record.entries_on_disk == record.entries

    records64 = _read_at(file, end - LOCATOR.size - END64.size, END64.size + LOCATOR.size)
    if records64.startswith(LOCATOR_SIGNATURE, END64.size):
        if records64.startswith(END64_SIGNATURE):
            end -= len(records64)
            record, is_consistent = _read_zip64_end(records64, record)
            ends_agree = ends_agree and is_consistent
        else:
            ends_agree = False  # the directory's last bytes only look like a locator, but zipfile is fooled

    if record.entries > limits.MAX_ENTRIES:
        raise limits.past_limit(path, f"has {record.entries:,} members", f"{limits.MAX_ENTRIES:,}")
    start = end - record.size
    if record.offset > start or (record.size and _read_at(file, start, 4) != CENTRAL_SIGNATURE):
        if trailing:  # the signature is then likely an accident in a file of another format
            raise not_a_zip(path, _read_at(file, 0, 1024))
        raise corrupt(path, "its directory is not where its end record says")
    if record.disk:
        raise corrupt(path, "it is one part of an archive that was split")
    if record.size > limits.MAX_DIRECTORY_SIZE:
        what = f"has a directory of {record.size >> 20} MiB"
        raise limits.past_limit(path, what, f"{limits.MAX_DIRECTORY_SIZE >> 20} MiB")
    return ZipDirectory(
        offset=start,
        size=record.size,
        stated_count=record.entries,
        shift=start - record.offset,
        trailing=trailing,
        ends_agree=ends_agree,
    )


def _read_zip64_end(data: bytes, plain: _EndRecord) -> tuple[_EndRecord, bool]:
    """Parse the ZIP64 end record and its locator. Also return whether they agree with the `plain` record."""
    _, stated_size, _, _, disk, _, *numbers = END64.unpack_from(data)
    record = _EndRecord(disk, *numbers)
    _, located_disk, located_offset, disks = LOCATOR.unpack_from(data, END64.size)
    is_consistent = (
        record.entries_on_disk == record.entries
        and stated_size == END64_STATED_SIZE
        and located_disk == 0
        and located_offset == record.offset + record.size
        and disks <= 1
        and plain.entries in (record.entries, COUNT_IN_ZIP64)
        and plain.size in (record.size, IN_ZIP64)
        and plain.offset in (record.offset, IN_ZIP64)
    )
    return record, is_consistent


def _read_entries(path: Path, file: BinaryIO, directory: ZipDirectory) -> Iterator[ZipEntry]:
    """Yield each record of the central directory, with the local header that it points to."""
    table = _read_at(file, directory.offset, directory.size)
    at = count = local_header_bytes = 0
    while at < len(table):
        count += 1
        if count > limits.MAX_ENTRIES:
            raise limits.past_limit(path, "has more members than it states", f"{limits.MAX_ENTRIES:,}")
        if at + CENTRAL_HEADER.size > len(table) or not table.startswith(CENTRAL_SIGNATURE, at):
            raise corrupt(path, f"record {count} of its directory is damaged")
        row = CENTRAL_HEADER.unpack_from(table, at)
        _, made_by, version_needed, flags, method, dos_time, dos_date, crc, compressed_size, size = row[:10]
        name_size, extra_size, comment_size, _, _, external_attributes, offset = row[10:]
        name_at = at + CENTRAL_HEADER.size
        extra_at = name_at + name_size
        comment_at = extra_at + extra_size
        at = comment_at + comment_size
        if at > len(table):
            raise corrupt(path, f"record {count} of its directory is damaged")

        raw_name = table[name_at:extra_at]
        name = _decode_name(raw_name)
        extra = table[extra_at:comment_at]
        zip64_fields = (size, compressed_size, offset).count(IN_ZIP64)
        if zip64_fields:
            size, compressed_size, offset = _zip64_values(path, name, extra, [size, compressed_size, offset])
        offset += directory.shift

        local = _read_local_header(file, offset, raw_name) if offset < directory.offset else None
        if local is None:
            raise corrupt(path, f"{name!r} is not where its directory says")
        header_size = LOCAL_HEADER.size + len(local.raw_name) + len(local.extra)
        local_header_bytes += header_size
        if local_header_bytes > 2 * limits.MAX_DIRECTORY_SIZE:
            raise corrupt(path, "its members' headers are many times the size of its directory")
        yield ZipEntry(
            name=name,
            raw_name=raw_name,
            made_by=made_by,
            version_needed=version_needed,
            flags=flags,
            method=method,
            dos_time=dos_time,
            dos_date=dos_date,
            crc=crc,
            compressed_size=compressed_size,
            size=size,
            external_attributes=external_attributes,
            extra=extra,
            comment=table[comment_at:at],
            zip64_fields=zip64_fields,
            header_offset=offset,
            data_offset=offset + header_size,
            local=local,
        )


def _decode_name(raw_name: bytes) -> str:
    """Decode a member's name as UTF-8, or else as ZIP's old code page 437."""
    try:
        return raw_name.decode()
    except UnicodeDecodeError:
        return raw_name.decode("cp437")


def _zip64_values(path: Path, name: str, extra: bytes, values: list[int]) -> list[int]:
    """Return the values, with each IN_ZIP64 replaced by the next number of the ZIP64 extra field."""
    data = zip64_data(extra)
    if len(data) < 8 * values.count(IN_ZIP64):
        raise corrupt(path, f"the ZIP64 field of {name!r} is missing or too short")
    numbers = (int.from_bytes(data[at : at + 8], "little") for at in (0, 8, 16))
    return [next(numbers) if value == IN_ZIP64 else value for value in values]


def _read_local_header(file: BinaryIO, offset: int, expected_name: bytes) -> LocalHeader | None:
    """Return the local header at an offset, or None if there is none."""
    fixed = _read_at(file, offset, LOCAL_HEADER.size)
    if len(fixed) < LOCAL_HEADER.size or not fixed.startswith(LOCAL_SIGNATURE):
        return None
    _, _, flags, method, _, _, crc, compressed, size, name_size, extra_size = LOCAL_HEADER.unpack(fixed)
    name = file.read(name_size)
    if name == expected_name:
        name = expected_name  # keep only one copy in memory
    return LocalHeader(flags, method, crc, compressed, size, name, file.read(extra_size))
