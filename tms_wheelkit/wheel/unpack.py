"""Decompress a member of a ZIP file: as a checked stream, or for reading at any offset."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, TypeVar

from zlib_ng import zlib_ng

from tms_wheelkit.wheel.archive import DEFLATED, ENCRYPTED_FLAG, STORED, ZipEntry

BZIP2, LZMA = 12, 14
# Small enough to stay in the CPU's cache between inflating and hashing, and large enough to seldom need the GIL.
_INPUT_SIZE = 96 << 10
_OUTPUT_SIZE = 4 << 20
_MAX_BOOKMARKS = 256
_BOOKMARK_SPACING = 1 << 20
_MAX_LZMA_DICTIONARY = 64 << 20
_LZMA_HEADER_SIZE = 9
_T = TypeVar("_T")


class DamagedError(Exception):
    """A member cannot be unpacked. The message continues a sentence that starts with the member's name."""


class Bookmark(NamedTuple):
    """A saved state of the inflater, from which inflating can resume."""

    produced: int  # inflated bytes so far
    consumed: int  # compressed bytes so far
    inflater: Any


def member_chunks(
    file: BinaryIO, entry: ZipEntry, bookmarks: list[Bookmark] | None = None
) -> Iterator[bytes]:
    """Yield a member's content in chunks, and add to `bookmarks` on the way if that is given.

    Raise DamagedError rather than exceed the stated size. A wrong CRC raises it only after the last chunk.
    """
    size = crc = 0
    for chunk in _decode(file, entry, None, bookmarks):
        size += len(chunk)
        if size > entry.size:
            raise DamagedError(f"unpacks to more than the {entry.size:,} bytes that the directory states")
        crc = zlib_ng.crc32(chunk, crc)
        yield chunk
    if size < entry.size:
        raise DamagedError(f"unpacks to {size:,} bytes, not the {entry.size:,} that the directory states")
    if crc != entry.crc:
        raise DamagedError("is corrupt: it fails its CRC check")


def until_stopped(stop: threading.Event, items: Iterable[_T]) -> Iterator[_T]:
    """Yield the items, but raise CancelledError once `stop` is set.

    With this, an error or Ctrl-C does not have to wait for a thread to finish a member of gigabytes.
    """
    for item in items:
        if stop.is_set():
            raise CancelledError
        yield item


def _decode(
    file: BinaryIO, entry: ZipEntry, start: Bookmark | None, bookmarks: list[Bookmark] | None = None
) -> Iterator[bytes]:
    """Return a member's content in unchecked chunks, from a bookmark or else from its beginning."""
    if entry.flags & ENCRYPTED_FLAG:
        raise DamagedError("is encrypted, so no installer can unpack it")
    if entry.method == DEFLATED and (entry.compressed_size or entry.size):
        return _inflate(file, entry, start, bookmarks)
    if entry.method in (STORED, DEFLATED):
        return _compressed_chunks(file, entry, 0)
    if entry.method in (BZIP2, LZMA):
        return _decode_bzip2_or_lzma(file, entry)
    raise DamagedError(f"is compressed by method {entry.method}, which PyPI refuses and pip cannot unpack")


def _compressed_chunks(file: BinaryIO, entry: ZipEntry, start: int) -> Iterator[bytes]:
    """Yield a member's compressed bytes, from `start` on."""
    for at in range(start, entry.compressed_size, _INPUT_SIZE):
        file.seek(entry.data_offset + at)
        yield file.read(min(_INPUT_SIZE, entry.compressed_size - at))


def _inflate(
    file: BinaryIO, entry: ZipEntry, start: Bookmark | None, bookmarks: list[Bookmark] | None
) -> Iterator[bytes]:
    """Yield a deflated member's content from `start` on, and add to `bookmarks` at regular distances."""
    produced, consumed, saved = start or (0, 0, None)
    inflater: Any = saved.copy() if saved else zlib_ng.decompressobj(-15)
    spacing = max(_BOOKMARK_SPACING, entry.size // _MAX_BOOKMARKS)
    next_bookmark = produced + spacing
    for data in _compressed_chunks(file, entry, consumed):
        consumed += len(data)
        may_have_more = True
        while may_have_more and not inflater.eof:
            try:
                chunk = inflater.decompress(data, _OUTPUT_SIZE)
            except zlib_ng.error:  # type: ignore[misc]  # its stub declares an instance
                raise DamagedError("is corrupt: its compressed data cannot be inflated") from None
            data = inflater.unconsumed_tail
            may_have_more = len(chunk) == _OUTPUT_SIZE
            produced += len(chunk)
            yield chunk
            resume_at = consumed - len(data)
            if bookmarks is not None and produced >= next_bookmark and resume_at < entry.compressed_size:
                bookmarks.append(Bookmark(produced, resume_at, inflater.copy()))
                next_bookmark = produced + spacing
        if inflater.eof:
            if inflater.unused_data or consumed < entry.compressed_size:
                raise DamagedError(
                    "has stray bytes after its compressed data, which installers read differently"
                )
            return
    raise DamagedError("is corrupt: its compressed data is cut short")


def _decode_bzip2_or_lzma(file: BinaryIO, entry: ZipEntry) -> Iterator[bytes]:
    """Yield the content of a bzip2 or LZMA member, which pip installs although PyPI refuses it.

    zipfile is not used, because it would not limit the size of the output.
    """
    try:  # Python can be built without these two
        import bz2
        import lzma
    except ImportError:
        raise DamagedError("is compressed with bzip2 or LZMA, which this Python was built without") from None

    try:
        decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor = bz2.BZ2Decompressor()
        start = 0
        if entry.method == LZMA:
            file.seek(entry.data_offset)
            start = _LZMA_HEADER_SIZE
            header = file.read(start).ljust(start, b"\0")
            properties = header[4]  # three numbers in one byte
            lzma_filter = {
                "id": lzma.FILTER_LZMA1,
                "lc": properties % 9,
                "lp": properties // 9 % 5,
                "pb": properties // 45,
                "dict_size": min(int.from_bytes(header[5:], "little"), _MAX_LZMA_DICTIONARY),
            }
            decoder = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[lzma_filter])
        for data in _compressed_chunks(file, entry, start):
            while not decoder.eof and (data or not decoder.needs_input):
                yield decoder.decompress(data, _OUTPUT_SIZE)
                data = b""
    except (OSError, lzma.LZMAError):
        raise DamagedError("is corrupt: its compressed data cannot be unpacked") from None


class MemberSource:
    """Random access to a large member. It inflates again from the last bookmark before the wanted bytes."""

    def __init__(self, file: BinaryIO, entry: ZipEntry) -> None:
        self._file, self._entry = file, entry
        self.size = entry.size
        self.bookmarks: list[Bookmark] = []
        # Pieces that need no inflating, with their rising offsets.
        self.excerpts: list[tuple[int, bytes]] = []
        self._chunks = _decode(file, entry, None)
        self._chunk, self._chunk_offset = b"", 0

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes of the member's content from an offset."""
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        if self._entry.method == STORED:
            self._file.seek(self._entry.data_offset + offset)
            return self._file.read(size)
        index = bisect_right(self.excerpts, offset, key=itemgetter(0))
        if index:
            start, excerpt = self.excerpts[index - 1]
            if offset + size <= start + len(excerpt):
                return excerpt[offset - start : offset - start + size]
        self._seek(offset)
        parts = []
        while True:
            into = max(offset - self._chunk_offset, 0)
            parts.append(self._chunk[into : offset + size - self._chunk_offset])
            if self._chunk_offset + len(self._chunk) >= offset + size:
                return b"".join(parts)
            self._chunk_offset += len(self._chunk)
            chunk = next(self._chunks, None)
            if chunk is None:
                raise DamagedError("changed while it was being read")
            self._chunk = chunk

    def _seek(self, offset: int) -> None:
        """Restart inflating at the last bookmark before an offset, unless the current position is nearer."""
        index = bisect_right(self.bookmarks, offset, key=itemgetter(0))
        bookmark = self.bookmarks[index - 1] if index else None
        nearest = bookmark.produced if bookmark else 0
        if offset < self._chunk_offset or nearest > self._chunk_offset + len(self._chunk):
            self._chunks = _decode(self._file, self._entry, bookmark)
            self._chunk, self._chunk_offset = b"", nearest
