"""Random access to a file's bytes, wherever they are kept."""

import os
from collections.abc import Iterator
from typing import IO, Protocol

# Readers take long ranges in pieces of this size, which every record size that we unpack divides.
PIECE_SIZE = 48 << 15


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
