"""Deflating changed data by copying what is still true of its old stream."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from tms_wheelkit.wheel.blocks import Run
from tms_wheelkit.wheel.deflate import Deflater

# Searching is some fifty times as fast as deflating, so a few vain searches of what is left cost little.
_VAIN_SEARCHES = 4
_SIGHTINGS_TRIED = 8
_CHUNK = 1 << 20


class Copy(NamedTuple):
    """Bytes of the old stream."""

    start: int
    end: int


def splice(runs: Sequence[Run], new: BinaryIO, deflater: Deflater) -> Iterator[bytes | Copy]:
    """The parts of a deflate stream for the file `new`, given the runs of the stream that it replaces."""
    matcher = _Matcher(new)
    matcher.match(runs)
    position, ended = 0, False
    for start, end, run in matcher.placed:
        yield from deflater.deflate(new, position, start, final=False)
        yield Copy(run.stream_start, run.stream_end)
        position, ended = end, run.final
    if not ended:
        yield from deflater.deflate(new, position, matcher.size, final=True)


class _Matcher:
    """Finds runs in the new data by their content. Those that moved mostly moved together."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, 2)
        self.placed: list[tuple[int, int, Run]] = []  # by start in the new data, never overlapping

    def match(self, runs: Sequence[Run]) -> None:
        if not runs:
            return
        for shift in dict.fromkeys((0, self.size - runs[-1].end)):
            runs = [run for run in runs if not self._place(run, shift)]
        vain = 0
        while vain < _VAIN_SEARCHES and (distinct := [run for run in runs if _is_distinct(run.tail)]):
            # Each vain search is followed by one for a run from another part of the data.
            wanted = distinct[len(distinct) * (2 * vain + 1) // (2 * _VAIN_SEARCHES)]
            found = self._search(wanted)
            runs = [run for run in runs if run is not wanted]
            if found is None:
                vain += 1
            else:
                runs = [run for run in runs if not self._place(run, found)]

    def _place(self, run: Run, shift: int) -> bool:
        """Claim for a run the bytes `shift` further on than it was, if they are free and the same."""
        start, end = run.start + shift, run.end + shift
        if start < run.history or end > self.size or (run.final and end != self.size):
            return False
        index = bisect(self.placed, (start, end), key=lambda placed: placed[:2])
        if index and (self.placed[index - 1][1] > start or self.placed[index - 1][2].final):
            return False
        if index < len(self.placed) and self.placed[index][0] < end:
            return False
        if self._read(end - len(run.tail), end) != run.tail or self._crc(start - run.history, end) != run.crc:
            return False
        self.placed.insert(index, (start, end, run))
        return True

    def _search(self, run: Run) -> int | None:
        """Place a run anywhere in the unclaimed data, and return how far it moved."""
        for tried, end in enumerate(self._sightings(run.tail)):
            if self._place(run, end - run.end):
                return end - run.end
            if tried == _SIGHTINGS_TRIED:
                break
        return None

    def _sightings(self, tail: bytes) -> Iterator[int]:
        """Where these bytes end, in the gaps between the runs placed so far."""
        gap_starts = [0, *(end for _, end, _ in self.placed)]
        gap_ends = [*(start for start, _, _ in self.placed), self.size]
        for gap_start, gap_end in zip(gap_starts, gap_ends, strict=True):
            for position in range(gap_start, gap_end, _CHUNK):
                chunk = self._read(position, min(position + _CHUNK + len(tail) - 1, gap_end))
                index = -1
                while (index := chunk.find(tail, index + 1)) >= 0:
                    yield position + index + len(tail)

    def _crc(self, start: int, end: int) -> int:
        crc = 0
        for position in range(start, end, _CHUNK):
            crc = zlib_ng.crc32(self._read(position, min(position + _CHUNK, end)), crc)
        return crc

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _is_distinct(tail: bytes) -> bool:
    """Padding and tables of like entries are found everywhere, so they are not searched for."""
    return len(set(tail)) > 8
