"""Write a plain ZIP file: no data descriptors, no comments, and ZIP64 only where it is needed."""

import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from tms_wheelkit.wheel import archive
from tms_wheelkit.wheel.archive import COUNT_IN_ZIP64, IN_ZIP64

_VERSION, _VERSION_64 = 20, 45  # the ZIP version that a reader needs, without and with ZIP64


class TimeAndMode(NamedTuple):
    """A member's time and mode, as the raw fields of its header."""

    dos_time: int
    dos_date: int
    system: int
    attributes: int


class MemberHeader(NamedTuple):
    """What the ZIP headers say about a member that is being written."""

    name: str
    time_and_mode: TimeAndMode
    method: int
    crc: int
    size: int
    compressed_size: int


class ZipWriter:
    """Writes members that are already compressed. Call `add` for each one, and then `finish`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._directory: list[bytes] = []

    def add(self, header: MemberHeader, compressed: Iterable[bytes]) -> None:
        """Write a member's local header and its compressed bytes, and keep its record for the directory."""
        name = header.name.encode()
        dos_time, dos_date, system, attributes = header.time_and_mode
        sizes = (header.compressed_size, header.size)
        zip64_sizes = []
        if max(sizes) >= IN_ZIP64:
            sizes = (IN_ZIP64, IN_ZIP64)
            zip64_sizes = [header.size, header.compressed_size]
        zip64_offset = [self._offset] if self._offset >= IN_ZIP64 else []
        version = _VERSION_64 if zip64_sizes or zip64_offset else _VERSION
        flags = 0 if name.isascii() else archive.UTF8_FLAG
        # The local header and the directory's record both have these fields, in this order.
        shared = (version, flags, header.method, dos_time, dos_date, header.crc, *sizes, len(name))

        extra = _zip64_extra(zip64_sizes + zip64_offset)
        made_by = system << 8 | version
        offset = min(self._offset, IN_ZIP64)
        # The zeros are the comment's size, the disk's number and the internal attributes.
        central = archive.CENTRAL_HEADER.pack(
            archive.CENTRAL_SIGNATURE, made_by, *shared, len(extra), 0, 0, 0, attributes, offset
        )
        self._directory.append(central + name + extra)

        extra = _zip64_extra(zip64_sizes)
        self._write(archive.LOCAL_HEADER.pack(archive.LOCAL_SIGNATURE, *shared, len(extra)) + name + extra)
        for chunk in compressed:
            self._write(chunk)

    def finish(self) -> None:
        """Write the central directory and the end records."""
        start, count = self._offset, len(self._directory)
        self._write(b"".join(self._directory))
        end = self._offset
        size = end - start
        if count >= COUNT_IN_ZIP64 or max(start, size) >= IN_ZIP64:
            preamble = (archive.END64_SIGNATURE, archive.END64_STATED_SIZE, _VERSION_64, _VERSION_64)
            self._write(archive.END64.pack(*preamble, 0, 0, count, count, size, start))  # the zeros are disks
            self._write(archive.LOCATOR.pack(archive.LOCATOR_SIGNATURE, 0, end, 1))
        count = min(count, COUNT_IN_ZIP64)
        size, start = min(size, IN_ZIP64), min(start, IN_ZIP64)
        self._write(archive.END.pack(archive.END_SIGNATURE, 0, 0, count, count, size, start, 0))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._offset += len(data)


def _zip64_extra(values: list[int]) -> bytes:
    """Return a ZIP64 extra field that holds these values, or nothing if there are none."""
    if not values:
        return b""
    return struct.pack(f"<HH{len(values)}Q", archive.ZIP64_EXTRA, 8 * len(values), *values)
