"""A member's bytes: in order and checked, or at any offset once they have streamed by."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from tms_wheelkit.wheel.archive import DEFLATED, ENCRYPTED_FLAG, STORED, Entry

BZIP2, LZMA = 12, 14
# Small enough to stay in the cache from inflating to hashing, large enough to seldom need the GIL.
_INPUT_SIZE = 96 << 10
_OUTPUT_SIZE = 4 << 20
_MAX_BOOKMARKS = 256
_BOOKMARK_SPACING = 1 << 20
_MAX_LZMA_DICTIONARY = 64 << 20


class DamagedError(Exception):
    """A member's bytes cannot be had. The text reads on from its name."""


class Bookmark(NamedTuple):
    """A state of the inflater, from which it can go on."""

    produced: int
    consumed: int
    inflater: Any


def member_chunks(file: BinaryIO, entry: Entry, bookmarks: list[Bookmark] | None = None) -> Iterator[bytes]:
    """Never more than the stated size. Raises DamagedError, for a wrong CRC only after the last chunk."""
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


def member_bytes(file: BinaryIO, entry: Entry) -> bytes:
    return b"".join(member_chunks(file, entry))


def _decode(
    file: BinaryIO, entry: Entry, start: Bookmark | None, bookmarks: list[Bookmark] | None = None
) -> Iterator[bytes]:
    if entry.flags & ENCRYPTED_FLAG:
        raise DamagedError("is encrypted, so no installer can unpack it")
    if entry.method == DEFLATED and (entry.compressed_size or entry.size):
        return _inflate(file, entry, start, bookmarks)
    if entry.method in (STORED, DEFLATED):
        return raw_chunks(file, entry, 0)
    if entry.method in (BZIP2, LZMA):
        return _decode_rare(file, entry)
    raise DamagedError(f"is compressed by method {entry.method}, which PyPI refuses and pip cannot unpack")


def raw_chunks(file: BinaryIO, entry: Entry, start: int) -> Iterator[bytes]:
    for at in range(start, entry.compressed_size, _INPUT_SIZE):
        file.seek(entry.data_offset + at)
        yield file.read(min(_INPUT_SIZE, entry.compressed_size - at))


def _inflate(
    file: BinaryIO, entry: Entry, start: Bookmark | None, bookmarks: list[Bookmark] | None
) -> Iterator[bytes]:
    produced, consumed, saved = start or (0, 0, None)
    inflater: Any = saved.copy() if saved else zlib_ng.decompressobj(-15)
    spacing = max(_BOOKMARK_SPACING, entry.size // _MAX_BOOKMARKS)
    marked = produced
    for data in raw_chunks(file, entry, consumed):
        consumed += len(data)
        more = True
        while more and not inflater.eof:
            try:
                chunk = inflater.decompress(data, _OUTPUT_SIZE)
            except zlib_ng.error:  # type: ignore[misc]  # its stub declares an instance
                raise DamagedError("is corrupt: its compressed data cannot be inflated") from None
            data, more = inflater.unconsumed_tail, len(chunk) == _OUTPUT_SIZE
            produced += len(chunk)
            yield chunk
            resume_at = consumed - len(data)
            if bookmarks is not None and produced - marked >= spacing and resume_at < entry.compressed_size:
                bookmarks.append(Bookmark(marked := produced, resume_at, inflater.copy()))
        if inflater.eof:
            if inflater.unused_data or consumed < entry.compressed_size:
                raise DamagedError(
                    "has stray bytes after its compressed data, which installers read differently"
                )
            return
    raise DamagedError("is corrupt: its compressed data is cut short")


def _decode_rare(file: BinaryIO, entry: Entry) -> Iterator[bytes]:
    """bzip2 and LZMA, which pip installs though PyPI refuses them. zipfile would not bound their output."""
    try:
        import bz2
        import lzma
    except ImportError:
        raise DamagedError("is compressed with bzip2 or LZMA, which this Python was built without") from None

    try:
        decoder: bz2.BZ2Decompressor | lzma.LZMADecompressor = bz2.BZ2Decompressor()
        start = 0
        if entry.method == LZMA:
            file.seek(entry.data_offset)
            header = file.read(start := 9).ljust(9, b"\0")
            form, dictionary = header[4], min(int.from_bytes(header[5:], "little"), _MAX_LZMA_DICTIONARY)
            options = {"lc": form % 9, "lp": form // 9 % 5, "pb": form // 45, "dict_size": dictionary}
            decoder = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **options}])
        for data in raw_chunks(file, entry, start):
            while not decoder.eof and (data or not decoder.needs_input):
                yield decoder.decompress(data, _OUTPUT_SIZE)
                data = b""
    except (OSError, lzma.LZMAError):
        raise DamagedError("is corrupt: its compressed data cannot be unpacked") from None


class MemberSource:
    """Random access to a large member, by inflating again from the bookmark nearest to what is wanted."""

    def __init__(self, file: BinaryIO, entry: Entry) -> None:
        self._file, self._entry = file, entry
        self.size = entry.size
        self.bookmarks: list[Bookmark] = []
        self.excerpts: list[tuple[int, bytes]] = []  # offset and bytes, in rising order
        self._chunks = _decode(file, entry, None)
        self._chunk, self._chunk_offset = b"", 0

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        if size <= 0:
            return b""
        if self._entry.method == STORED:
            self._file.seek(self._entry.data_offset + offset)
            return self._file.read(size)
        if index := bisect_right(self.excerpts, offset, key=itemgetter(0)):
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
        index = bisect_right(self.bookmarks, offset, key=itemgetter(0))
        bookmark = self.bookmarks[index - 1] if index else None
        nearest = bookmark.produced if bookmark else 0
        if offset < self._chunk_offset or nearest > self._chunk_offset + len(self._chunk):
            self._chunks = _decode(self._file, self._entry, bookmark)
            self._chunk, self._chunk_offset = b"", nearest
