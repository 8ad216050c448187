"""A remote file that can be read at any offset, by HTTP range."""

import io
import re
from typing import TYPE_CHECKING

from tms_wheelkit.providers.failures import UnusableFile
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.transport import BrokenTransfer, Transport, read_body, refusal

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from requests import Response

# Holds the directory and the METADATA of most wheels, so that one request is enough.
_TAIL = 1 << 17
_LARGEST_PIECE = 1 << 24
AS_STORED = {"Accept-Encoding": "identity"}


class NoRanges(Exception):
    """The server sends whole files only."""


class RemoteFile(io.RawIOBase):
    def __init__(self, transport: Transport, file: IndexFile) -> None:
        self._transport = transport
        self._file = file
        self._position = 0
        self._step = _TAIL
        start, tail, self._size = self._fetch_tail()
        self._tail = self._piece = (start, tail)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        wanted = max(min(len(view), self._size - self._position), 0)
        done = 0
        while done < wanted:
            start, data = self._piece_at(self._position, wanted - done)
            part = memoryview(data)[self._position - start :][: wanted - done]
            view[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _piece_at(self, position: int, wanted: int) -> tuple[int, bytes]:
        for start, data in (self._tail, self._piece):
            if start <= position < start + len(data):
                return start, data
        # Reading straight on earns larger pieces.
        follows = position == self._piece[0] + len(self._piece[1])
        self._step = min(self._step * 4, _LARGEST_PIECE) if follows else _TAIL
        end = min(position + min(max(wanted, self._step), _LARGEST_PIECE), self._tail[0])
        start, data, size = self._fetch(f"{position}-{end - 1}")
        if not start <= position < start + len(data) or size != self._size:
            raise NoRanges
        self._piece = (start, data)
        return self._piece

    def _fetch_tail(self) -> tuple[int, bytes, int]:
        size = self._file.size
        try:
            start, data, size = self._fetch(f"{max(size - _TAIL, 0)}-{size - 1}" if size else f"-{_TAIL}")
            if start + len(data) == size:
                return start, data, size
        except NoRanges:
            # Some servers refuse only ranges that count from the end; the first byte brings the size.
            size = self._fetch("0-0")[2]
        start, data, size = self._fetch(f"{max(size - _TAIL, 0)}-{size - 1}")
        if start + len(data) != size:
            raise NoRanges
        return start, data, size

    def _fetch(self, span: str) -> tuple[int, bytes, int]:
        """The first offset, the bytes, and the size of the whole file."""
        retries = self._transport.sources.retries
        while True:
            with self._transport.get(self._file.url, {"Range": f"bytes={span}", **AS_STORED}) as response:
                try:
                    return self._read_range(response)
                except BrokenTransfer:
                    if (retries := retries - 1) < 0:
                        raise

    def _read_range(self, response: "Response") -> tuple[int, bytes, int]:
        if response.status_code in (400, 405, 416, 501):
            raise NoRanges
        require_file(response, self._file)
        told = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code == 206 and told:
            return int(told[1]), read_body(response, _LARGEST_PIECE), int(told[2])
        length = response.headers.get("Content-Length", "")
        if response.status_code == 200 and length.isdigit() and int(length) <= 8 * _TAIL:
            whole = read_body(response, _LARGEST_PIECE)
            return 0, whole, len(whole)
        raise NoRanges


def require_file(response: "Response", file: IndexFile) -> None:
    if response.status_code in (404, 410):
        raise UnusableFile(file.filename, f"is listed, but its link answers HTTP {response.status_code}")
    if not response.ok:
        raise refusal(response)
