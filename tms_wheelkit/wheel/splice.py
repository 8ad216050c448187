"""Deflate changed data by copying the parts of its old stream that still apply, and deflating the rest.

docs/internals/splicing.md explains the method.
"""

import ctypes
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

WINDOW = 1 << 15  # how far back a deflate stream may refer
# These two and the pinned zlib-ng decide the bytes written.
_LEVEL = 6
_PIECE_SIZE = 1 << 19
SHORTEST_RUN = 1 << 17
_TAIL_SIZE = 64
_BUFFER_SIZE = 1 << 18  # small enough to stay in the CPU's cache between inflating, checking and writing
_Z_OK, _Z_STREAM_END, _Z_BUF_ERROR, _Z_BLOCK = 0, 1, -5, 5
# zlib's data_type between two blocks, with no bits of the last byte left over and the final block to come.
_BETWEEN_BLOCKS_ON_A_BYTE = 128
# Searching is some fifty times as fast as deflating, so a few failed searches cost little.
_MAX_FAILED_SEARCHES = 4
_MAX_CANDIDATES = 8
_CHUNK_SIZE = 1 << 20


def deflate_piece(data: bytes, history: bytes = b"", *, final: bool = True) -> bytes:
    """Deflate data into blocks that can be appended to any stream whose output so far ends in `history`.

    That stream must end on a byte boundary. Unless they are `final`, the new blocks end on one too.
    """
    compressor = zlib_ng.compressobj(_LEVEL, zlib_ng.DEFLATED, -zlib_ng.MAX_WBITS, zdict=history)
    return compressor.compress(data) + compressor.flush(zlib_ng.Z_FINISH if final else zlib_ng.Z_SYNC_FLUSH)


class Deflater:
    """Deflates on a pool of `workers` threads, and holds only a few pieces in memory for each."""

    def __init__(self, pool: Executor, workers: int) -> None:
        self.pool = pool
        self._ahead = 2 * workers

    def deflate(self, file: BinaryIO, start: int, end: int, *, final: bool) -> Iterator[bytes]:
        """Yield the blocks for a file's bytes from `start` to `end`. They follow the blocks for the earlier bytes."""
        pending: deque[Future[bytes]] = deque()
        positions: Sequence[int] = range(start, end, _PIECE_SIZE)
        if final and not positions:
            positions = [start]  # even an empty range needs a block to end the stream
        for position in positions:
            file.seek(max(0, position - WINDOW))
            history = file.read(min(position, WINDOW))
            data = file.read(min(_PIECE_SIZE, end - position))
            is_last = position + _PIECE_SIZE >= end
            pending.append(self.pool.submit(deflate_piece, data, history, final=final and is_last))
            if len(pending) > self._ahead:
                yield pending.popleft().result()
        for piece in pending:
            yield piece.result()


# Finding runs takes zlib's Z_BLOCK mode, which no Python module exposes: zlib-ng is called through ctypes.


class BlockRun(NamedTuple):
    """Whole deflate blocks that start and end on a byte boundary.

    A run inflates to the same data in any stream where the same history precedes it, so it can be copied.
    """

    stream_start: int
    stream_end: int
    start: int  # in the inflated data, as is `end`
    end: int
    crc: int  # of the history and the run together
    tail: bytes  # the last inflated bytes, which are searched for in the new data
    final: bool

    @property
    def history(self) -> int:
        """How many bytes before its start the run may refer to."""
        return min(self.start, WINDOW)


class Inflated(NamedTuple):
    """The result of inflating a stream: its runs of blocks that can be copied, and its data's size and CRC-32."""

    runs: list[BlockRun]
    size: int
    crc: int


class _Stream(ctypes.Structure):
    """zlib-ng's zng_stream."""

    _fields_ = (
        ("next_in", ctypes.c_char_p),
        ("avail_in", ctypes.c_uint32),
        ("total_in", ctypes.c_size_t),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint32),
        ("total_out", ctypes.c_size_t),
        ("msg", ctypes.c_char_p),
        ("state", ctypes.c_void_p),
        ("zalloc", ctypes.c_void_p),
        ("zfree", ctypes.c_void_p),
        ("opaque", ctypes.c_void_p),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_uint32),
        ("reserved", ctypes.c_ulong),
    )


@cache
def _library() -> ctypes.CDLL:
    """Return zlib-ng's extension module as a C library."""
    return ctypes.CDLL(zlib_ng.__file__)


@contextmanager
def _inflating() -> Iterator[_Stream]:
    """Yield a zng_stream that is set up to inflate raw deflate data."""
    stream = _Stream()
    if _library().zng_inflateInit2(ctypes.byref(stream), -zlib_ng.MAX_WBITS) != _Z_OK:
        raise MemoryError
    try:
        yield stream
    finally:
        _library().zng_inflateEnd(ctypes.byref(stream))


class _InflateOutput:
    """The buffer that zlib-ng inflates into, and the runs found so far.

    The latest history always lies in front of the buffer's free space.
    """

    def __init__(self, stream: _Stream, file: BinaryIO, shortest_run: int) -> None:
        self.runs: list[BlockRun] = []
        self.crc = 0
        self._stream = stream
        self._file = file
        self._shortest_run = shortest_run
        self._buffer = (ctypes.c_char * (WINDOW + _BUFFER_SIZE))()
        self._view = memoryview(self._buffer).cast("B")
        self._run_start = self._run_stream_start = self._run_crc = 0
        self._rewind()

    def _rewind(self) -> None:
        """Make zlib-ng write to the start of the free space again."""
        self._stream.next_out = ctypes.addressof(self._buffer) + WINDOW
        self._stream.avail_out = _BUFFER_SIZE
        self._crc_end = WINDOW

    def _update_run_crc(self) -> int:
        """Add the new output to the current run's CRC, and return where the output ends in the buffer."""
        end: int = len(self._view) - self._stream.avail_out
        self._run_crc = zlib_ng.crc32(self._view[self._crc_end : end], self._run_crc)
        self._crc_end = end
        return end

    def flush(self) -> None:
        """Write the buffer to the file, and keep only its last bytes as history."""
        end = self._update_run_crc()
        self.crc = zlib_ng.crc32(self._view[WINDOW:end], self.crc)
        self._file.write(self._view[WINDOW:end])
        self._view[:WINDOW] = self._view[end - WINDOW : end]
        self._rewind()

    def end_run(self, *, final: bool) -> None:
        """Record the deflate blocks since the last run as a new BlockRun, unless they are too short and not `final`."""
        consumed, size = self._stream.total_in, self._stream.total_out
        if final or size - self._run_start >= self._shortest_run:
            end = self._update_run_crc()
            history = self._view[end - min(size, WINDOW) : end]
            run = BlockRun(
                stream_start=self._run_stream_start,
                stream_end=consumed,
                start=self._run_start,
                end=size,
                crc=self._run_crc,
                tail=bytes(history[-_TAIL_SIZE:]),
                final=final,
            )
            self.runs.append(run)
            self._run_stream_start = consumed
            self._run_start = size
            self._run_crc = zlib_ng.crc32(history)


def inflate_to(
    file: BinaryIO, chunks: Iterable[bytes], limit: int, shortest_run: int = SHORTEST_RUN
) -> Inflated:
    """Inflate a raw deflate stream into a file, and return its runs of blocks that a new stream could copy.

    Raise ValueError if the stream is corrupt, is cut short, or inflates to more than `limit` bytes.
    """
    # zlib-ng's Linux wheels export this function, but some builds hide it. Without it no cuts can be found, so a
    # changed member is deflated whole, which gives other bytes.
    if not hasattr(_library(), "zng_inflate"):
        return _inflate_as_one_run(file, chunks, limit)
    inflate = _library().zng_inflate
    source = filter(None, chunks)
    with _inflating() as stream:
        output = _InflateOutput(stream, file, shortest_run)
        pointer = ctypes.byref(stream)
        while True:
            status = inflate(pointer, _Z_BLOCK)
            if status == _Z_STREAM_END:
                break
            if status not in (_Z_OK, _Z_BUF_ERROR) or stream.total_out > limit:
                raise ValueError((stream.msg or b"more data than declared").decode())
            if stream.data_type == _BETWEEN_BLOCKS_ON_A_BYTE:
                output.end_run(final=False)
            if not stream.avail_out:
                output.flush()
            elif not stream.avail_in and stream.data_type < _BETWEEN_BLOCKS_ON_A_BYTE:
                chunk = next(source, b"")
                if not chunk:
                    raise ValueError("the stream is cut short")
                stream.next_in, stream.avail_in = chunk, len(chunk)
        output.end_run(final=True)
        output.flush()
        return Inflated(output.runs, stream.total_out, output.crc)


def _inflate_as_one_run(file: BinaryIO, chunks: Iterable[bytes], limit: int) -> Inflated:
    """Do as `inflate_to`, but without finding the ends of blocks. Changed data is then deflated whole."""
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    source = filter(None, chunks)
    fed = size = crc = 0
    while not inflater.eof:
        chunk = inflater.unconsumed_tail
        if not chunk:
            chunk = next(source, b"")
            fed += len(chunk)
        try:
            data = inflater.decompress(chunk, _BUFFER_SIZE)
        except zlib_ng.error as error:  # type: ignore[misc]  # its stubs have it as an instance
            raise ValueError(str(error)) from None
        if not (chunk or data or inflater.eof):
            raise ValueError("the stream is cut short")
        size += len(data)
        crc = zlib_ng.crc32(data, crc)
        if size > limit:
            raise ValueError("more data than declared")
        file.write(data)
    consumed = fed - len(inflater.unused_data)
    run = BlockRun(stream_start=0, stream_end=consumed, start=0, end=size, crc=crc, tail=b"", final=True)
    return Inflated([run], size, crc)


class Copy(NamedTuple):
    """A range of the old stream that goes into the new stream as it is."""

    start: int
    end: int


def splice(runs: Sequence[BlockRun], new: BinaryIO, deflater: Deflater) -> Iterator[bytes | Copy]:
    """Yield the parts of a deflate stream for the file `new`: copies of old blocks that still fit, and new blocks."""
    matcher = _RunMatcher(new)
    matcher.match(runs)
    position, ended = 0, False
    for start, end, run in matcher.placed:
        yield from deflater.deflate(new, position, start, final=False)
        yield Copy(run.stream_start, run.stream_end)
        position, ended = end, run.final
    if not ended:
        yield from deflater.deflate(new, position, matcher.size, final=True)


class _PlacedRun(NamedTuple):
    """A run of old deflate blocks, and the range of the new data that it inflates to."""

    start: int
    end: int
    run: BlockRun


class _RunMatcher:
    """Finds where the new data still has the content of each run of old deflate blocks, so it can be copied."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, 2)
        self.placed: list[_PlacedRun] = []  # in order, and never overlapping

    def match(self, runs: Sequence[BlockRun]) -> None:
        """Find as many runs of old blocks in the new data as can be found quickly, and add them to `placed`.

        Runs that moved have mostly moved by the same distance.
        """
        if not runs:
            return
        growth = self.size - runs[-1].end
        unplaced = self._place_all(runs, 0)
        if growth:
            unplaced = self._place_all(unplaced, growth)
        failures = 0
        while failures < _MAX_FAILED_SEARCHES:
            distinct = [run for run in unplaced if _is_distinct(run.tail)]
            if not distinct:
                break
            # After each failure, search for a run from a later part of the data.
            wanted = distinct[len(distinct) * (2 * failures + 1) // (2 * _MAX_FAILED_SEARCHES)]
            shift = self._search(wanted)
            unplaced = [run for run in unplaced if run is not wanted]
            if shift is None:
                failures += 1
            else:
                unplaced = self._place_all(unplaced, shift)

    def _place_all(self, runs: Sequence[BlockRun], shift: int) -> list[BlockRun]:
        """Look for each run of blocks `shift` bytes after its old position. Record those found, and return the rest."""
        return [run for run in runs if not self._try_place(run, shift)]

    def _try_place(self, run: BlockRun, shift: int) -> bool:
        """Add a run of blocks to `placed` if its data is now `shift` bytes later, and overlaps no other placed run.

        Return whether it was added.
        """
        start, end = run.start + shift, run.end + shift
        if start < run.history or end > self.size or (run.final and end != self.size):
            return False
        index = bisect(self.placed, (start, end), key=lambda placed: (placed.start, placed.end))
        if index > 0:
            previous = self.placed[index - 1]
            if previous.end > start or previous.run.final:
                return False
        if index < len(self.placed) and self.placed[index].start < end:
            return False
        if self._read(end - len(run.tail), end) != run.tail or self._crc(start - run.history, end) != run.crc:
            return False
        self.placed.insert(index, _PlacedRun(start, end, run))
        return True

    def _search(self, run: BlockRun) -> int | None:
        """Look for a run's data anywhere between the placed runs. Record it and return how far it moved, or None."""
        for tried, end in enumerate(self._occurrences(run.tail)):
            if self._try_place(run, end - run.end):
                return end - run.end
            if tried == _MAX_CANDIDATES:
                break
        return None

    def _occurrences(self, tail: bytes) -> Iterator[int]:
        """Yield the end of each occurrence of these bytes in the gaps between the placed runs."""
        gap_starts = [0] + [placed.end for placed in self.placed]
        gap_ends = [placed.start for placed in self.placed] + [self.size]
        for gap_start, gap_end in zip(gap_starts, gap_ends, strict=True):
            for position in range(gap_start, gap_end, _CHUNK_SIZE):
                chunk = self._read(position, min(position + _CHUNK_SIZE + len(tail) - 1, gap_end))
                index = chunk.find(tail)
                while index >= 0:
                    yield position + index + len(tail)
                    index = chunk.find(tail, index + 1)

    def _crc(self, start: int, end: int) -> int:
        """Return the CRC-32 of a range of the new data."""
        crc = 0
        for position in range(start, end, _CHUNK_SIZE):
            crc = zlib_ng.crc32(self._read(position, min(position + _CHUNK_SIZE, end)), crc)
        return crc

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _is_distinct(tail: bytes) -> bool:
    """Return whether the last bytes of a run of blocks are varied enough to search for. Padding is everywhere."""
    return len(set(tail)) > 8
