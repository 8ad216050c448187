"""Writing the plainest ZIP that there is: no data descriptors, no comments, ZIP64 only where it is needed."""

import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from tms_wheelkit.wheel import archive
from tms_wheelkit.wheel.archive import IN_ZIP64

_COUNT_IN_ZIP64 = 0xFFFF
_VERSION, _VERSION_64 = 20, 45


class Stamp(NamedTuple):
    """A member's time and mode, as the raw fields of its header."""

    dos_time: int
    dos_date: int
    system: int
    attributes: int


class Header(NamedTuple):
    name: str
    stamp: Stamp
    method: int
    crc: int
    size: int
    compressed_size: int


class ZipWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._directory: list[bytes] = []

    def add(self, header: Header, compressed: Iterable[bytes]) -> None:
        name, stamp = header.name.encode(), header.stamp
        wide = (
            [header.size, header.compressed_size]
            if max(header.size, header.compressed_size) >= IN_ZIP64
            else []
        )
        sizes = (IN_ZIP64, IN_ZIP64) if wide else (header.compressed_size, header.size)
        far = [self._offset] if self._offset >= IN_ZIP64 else []
        version = _VERSION_64 if wide or far else _VERSION
        flags = 0 if name.isascii() else archive.UTF8_FLAG
        shared = (
            version,
            flags,
            header.method,
            stamp.dos_time,
            stamp.dos_date,
            header.crc,
            *sizes,
            len(name),
        )

        extra = _zip64_extra(wide + far)
        place = (stamp.attributes, min(self._offset, IN_ZIP64))
        central = archive.CENTRAL_HEADER.pack(
            archive.CENTRAL_SIGNATURE, stamp.system << 8 | version, *shared, len(extra), 0, 0, 0, *place
        )
        self._directory.append(central + name + extra)

        extra = _zip64_extra(wide)
        self._write(archive.LOCAL_HEADER.pack(archive.LOCAL_SIGNATURE, *shared, len(extra)) + name + extra)
        for chunk in compressed:
            self._write(chunk)

    def finish(self) -> None:
        start, count = self._offset, len(self._directory)
        self._write(b"".join(self._directory))
        end = self._offset
        size = end - start
        if count >= _COUNT_IN_ZIP64 or max(start, size) >= IN_ZIP64:
            rest = archive.END64.size - 12  # of the record, after this field
            self._write(
                archive.END64.pack(
                    archive.END64_SIGNATURE, rest, _VERSION_64, _VERSION_64, 0, 0, count, count, size, start
                )
            )
            self._write(archive.LOCATOR.pack(archive.LOCATOR_SIGNATURE, 0, end, 1))
        count = min(count, _COUNT_IN_ZIP64)
        size, start = min(size, IN_ZIP64), min(start, IN_ZIP64)
        self._write(archive.END.pack(archive.END_SIGNATURE, 0, 0, count, count, size, start, 0))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._offset += len(data)


def _zip64_extra(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", archive.ZIP64_EXTRA, 8 * len(values), *values) if values else b""
