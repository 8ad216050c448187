"""Inflating a stream while noting the runs of its blocks that could be copied into another.

This takes zlib's Z_BLOCK mode, which no Python module exposes: zlib-ng is called through ctypes.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from tms_wheelkit.errors import ToolError
from tms_wheelkit.wheel.deflate import WINDOW

Observe = Callable[[memoryview], object]  # sees each piece of the output as it is written
SHORTEST_RUN = 1 << 17
_TAIL = 64
_BUFFER = 1 << 20
_Z_OK, _Z_STREAM_END, _Z_BUF_ERROR, _Z_BLOCK = 0, 1, -5, 5
# zlib's data_type between two blocks, with no bits of the last byte left over and the final block to come.
_BETWEEN_BLOCKS_ON_A_BYTE = 128


class Run(NamedTuple):
    """Whole blocks that start and end on a byte. They inflate alike wherever they have the same history."""

    stream_start: int
    stream_end: int
    start: int  # in the inflated data, as is `end`
    end: int
    crc: int  # of the history and the run
    tail: bytes  # their last bytes, to find them by
    final: bool

    @property
    def history(self) -> int:
        """How many bytes before its start it may refer to."""
        return min(self.start, WINDOW)


class Inflated(NamedTuple):
    runs: list[Run]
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
    library = ctypes.CDLL(zlib_ng.__file__)
    if not hasattr(library, "zng_inflate"):
        raise ToolError(
            "this build of zlib-ng does not export its inflate functions", fix="repair the wheel on Linux"
        )
    return library


@contextmanager
def _inflating() -> Iterator[_Stream]:
    stream = _Stream()
    if _library().zng_inflateInit2(ctypes.byref(stream), -zlib_ng.MAX_WBITS) != _Z_OK:
        raise MemoryError
    try:
        yield stream
    finally:
        _library().zng_inflateEnd(ctypes.byref(stream))


class _Output:
    """Where zlib-ng writes: a buffer that always holds the latest history before its free space."""

    def __init__(self, stream: _Stream, file: BinaryIO, shortest_run: int, observe: Observe | None) -> None:
        self.runs: list[Run] = []
        self.crc = 0
        self._stream, self._file, self._shortest_run = stream, file, shortest_run
        self._observe = observe
        self._buffer = (ctypes.c_char * (WINDOW + _BUFFER))()
        self._view = memoryview(self._buffer).cast("B")
        self._run_start = self._run_stream_start = self._run_crc = 0
        self._rewind()

    def _rewind(self) -> None:
        self._stream.next_out = ctypes.addressof(self._buffer) + WINDOW
        self._stream.avail_out = _BUFFER
        self._summed = WINDOW

    def _sum_up(self) -> int:
        """Bring the run's CRC up to date, and return where the output ends in the buffer."""
        end: int = len(self._view) - self._stream.avail_out
        self._run_crc = zlib_ng.crc32(self._view[self._summed : end], self._run_crc)
        self._summed = end
        return end

    def flush(self) -> None:
        end = self._sum_up()
        self.crc = zlib_ng.crc32(self._view[WINDOW:end], self.crc)
        self._file.write(self._view[WINDOW:end])
        if self._observe:
            self._observe(self._view[WINDOW:end])
        self._view[:WINDOW] = self._view[end - WINDOW : end]
        self._rewind()

    def end_run(self, *, final: bool) -> None:
        consumed, size = self._stream.total_in, self._stream.total_out
        if final or size - self._run_start >= self._shortest_run:
            end = self._sum_up()
            history = self._view[end - min(size, WINDOW) : end]
            tail = bytes(history[-_TAIL:])
            self.runs.append(
                Run(self._run_stream_start, consumed, self._run_start, size, self._run_crc, tail, final)
            )
            self._run_stream_start, self._run_start, self._run_crc = consumed, size, zlib_ng.crc32(history)


def inflate_to(
    file: BinaryIO,
    chunks: Iterable[bytes],
    limit: int,
    shortest_run: int = SHORTEST_RUN,
    observe: Observe | None = None,
) -> Inflated:
    """Inflate a raw stream into a file. ValueError if it is corrupt, cut short or over `limit` bytes."""
    inflate, source = _library().zng_inflate, filter(None, chunks)
    with _inflating() as stream:
        output, pointer = _Output(stream, file, shortest_run, observe), ctypes.byref(stream)
        while (status := inflate(pointer, _Z_BLOCK)) != _Z_STREAM_END:
            if status not in (_Z_OK, _Z_BUF_ERROR) or stream.total_out > limit:
                raise ValueError((stream.msg or b"more data than declared").decode())
            if stream.data_type == _BETWEEN_BLOCKS_ON_A_BYTE:
                output.end_run(final=False)
            if not stream.avail_out:
                output.flush()
            elif not stream.avail_in and stream.data_type < _BETWEEN_BLOCKS_ON_A_BYTE:
                if not (chunk := next(source, b"")):
                    raise ValueError("the stream is cut short")
                stream.next_in, stream.avail_in = chunk, len(chunk)
        output.end_run(final=True)
        output.flush()
        return Inflated(output.runs, stream.total_out, output.crc)
