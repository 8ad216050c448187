"""Deflating in pieces that can be made on any core, in any order, and joined."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import BinaryIO

from zlib_ng import zlib_ng

WINDOW = 1 << 15  # how far back a deflate stream may refer
# These two and the pinned zlib-ng decide the bytes written.
_LEVEL = 6
_PIECE = 1 << 19


def deflate_piece(data: bytes, history: bytes = b"", *, final: bool = True) -> bytes:
    """Blocks that may follow a byte boundary in any stream whose output so far ends in `history`."""
    compressor = zlib_ng.compressobj(_LEVEL, zlib_ng.DEFLATED, -zlib_ng.MAX_WBITS, zdict=history)
    return compressor.compress(data) + compressor.flush(zlib_ng.Z_FINISH if final else zlib_ng.Z_SYNC_FLUSH)


class Deflater:
    """Deflates on a pool of `workers` threads, holding only a few pieces in memory for each."""

    def __init__(self, pool: Executor, workers: int) -> None:
        self.pool = pool
        self._ahead = 2 * workers

    def deflate(self, file: BinaryIO, start: int, end: int, *, final: bool) -> Iterator[bytes]:
        """The blocks for bytes `start` to `end` of a file, to follow those for the bytes before."""
        pending: deque[Future[bytes]] = deque()
        # An empty range still needs a block if it is to end the stream.
        for position in range(start, max(end, start + final), _PIECE):
            file.seek(max(0, position - WINDOW))
            history = file.read(min(position, WINDOW))
            data = file.read(min(_PIECE, end - position))
            is_last = position + _PIECE >= end
            pending.append(self.pool.submit(deflate_piece, data, history, final=final and is_last))
            if len(pending) > self._ahead:
                yield pending.popleft().result()
        for piece in pending:
            yield piece.result()
