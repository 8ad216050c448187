"""Read the metadata and the file list of a wheel on an index: from its server, from disk, or from the catalogue.

The WHEEL file is never read, because some of NVIDIA's wheels have false tags in it.
"""

import hashlib
import io
import re
from collections.abc import Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple
from zipfile import ZipFile

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import NormalizedName

from tms_wheelkit import net
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index.model import FileRow, IndexFile, Releases
from tms_wheelkit.index.store import SMALL_FILE_SIZE
from tms_wheelkit.net import UnusableFile
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.names import LIBRARY_NAME, installed_path

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

TOOLKIT = "cuda-toolkit"
MAX_METADATA_SIZE = 16 << 20
# This much of a wheel's end usually holds its ZIP directory and its METADATA, so one request is enough.
_TAIL_SIZE = 1 << 16
_MAX_CHUNK_SIZE = 1 << 24
_CODE_SUFFIXES = ("", ".bin", ".elf", ".o", ".a", ".cu", ".cubin", ".fatbin", ".ptx", ".ltoir")
_YANKED = "(yanked)"  # follows a version in the catalogue


class ListedMetadata(NamedTuple):
    """The fields of METADATA that are needed from a wheel on an index."""

    requires: list[str]
    requires_python: str | None
    summary: str
    urls: Sequence[str] = ()  # the project's URLs


class WheelLayout(NamedTuple):
    """What a wheel installs, as far as its file names and sizes show."""

    libraries: dict[str, int]  # the size of each shared library, by its path relative to site-packages
    is_empty: bool  # it installs only its own metadata and empty files
    # The names that it installs at the top of site-packages; `..` for anything outside.
    top_level_names: Sequence[str] = ()
    may_hold_code: bool = True  # some file is named like a binary, device code or CUDA source


def parse_metadata(text: bytes) -> ListedMetadata:
    """Parse the contents of a METADATA file."""
    fields = MetadataFields(text)
    return ListedMetadata(
        requires=[" ".join(line.split()) for line in fields.values("Requires-Dist")],
        requires_python=fields.value("Requires-Python"),
        summary=fields.value("Summary") or "",
        urls=project_urls(fields),
    )


def project_urls(fields: MetadataFields) -> list[str]:
    """Return the values of Project-URL, Home-page and Download-URL."""
    return fields.values("Project-URL") + fields.values("Home-page") + fields.values("Download-URL")


def read_metadata(archive: ZipFile, filename: str) -> ListedMetadata:
    """Read the METADATA of an open wheel. `filename` names the wheel in errors."""
    found = [
        entry for entry in archive.infolist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", entry.filename)
    ]
    if not found or found[0].file_size > MAX_METADATA_SIZE:
        raise UnusableFile(filename, "has no METADATA that can be read")
    return parse_metadata(archive.read(found[0]))


def read_layout(archive: ZipFile) -> WheelLayout:
    """Work out what an open wheel installs from its ZIP directory alone."""
    payload = [entry for entry in archive.infolist() if not re.match(r"[^/]+\.dist-info/", entry.filename)]
    non_empty = [entry.filename for entry in payload if entry.file_size]
    libraries = {
        installed_path(entry.filename): entry.file_size
        for entry in payload
        if LIBRARY_NAME.search(entry.filename)
    }
    return WheelLayout(
        libraries=libraries,
        is_empty=not non_empty,
        top_level_names=sorted({installed_path(entry.filename).partition("/")[0] for entry in payload}),
        may_hold_code=bool(libraries)
        or any(PurePosixPath(name).suffix in _CODE_SUFFIXES for name in non_empty),
    )


def read_checksums(archive: ZipFile, top: str) -> dict[str, tuple[int, int]]:
    """Return the size and CRC of each file that an open wheel installs under the top-level name `top`."""
    checksums = {}
    for entry in archive.infolist():
        path = installed_path(entry.filename)
        if not entry.is_dir() and path.partition("/")[0] == top:
            checksums[path] = (entry.file_size, entry.CRC)
    return checksums


@cache
def parse_requirement(line: str) -> Requirement | None:
    """Parse a requirement, or return None if it is invalid. The result is shared, so do not change it."""
    try:
        return Requirement(line)
    except InvalidRequirement:
        return None


class RangesUnsupported(Exception):
    """Raised when a server does not answer range requests properly."""


class _Chunk(NamedTuple):
    """Some consecutive bytes of a remote file."""

    start: int
    data: bytes
    file_size: int  # the size of the whole file, as the server reported it

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RemoteFile(io.RawIOBase):
    """A seekable file on a server, read with HTTP range requests.

    It keeps two chunks in memory: the end of the file, and the chunk that was fetched last.
    """

    def __init__(self, http: net.HttpClient, file: IndexFile) -> None:
        """Fetch the end of the file at once, which also gives its size."""
        self._http = http
        self._file = file
        self._position = 0
        self._read_ahead = _TAIL_SIZE
        self._tail = self._fetch_tail()
        self._latest = self._tail
        self._size = self._tail.file_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to another position, without making a request."""
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Fill the buffer from the current position, and return the number of bytes read."""
        view = memoryview(buffer).cast("B")
        wanted = max(min(len(view), self._size - self._position), 0)
        done = 0
        while done < wanted:
            chunk = self._chunk_at(self._position, wanted - done)
            offset = self._position - chunk.start
            part = memoryview(chunk.data)[offset : offset + wanted - done]
            view[done : done + len(part)] = part
            done += len(part)
            self._position += len(part)
        return done

    def _chunk_at(self, position: int, wanted: int) -> _Chunk:
        """Return a chunk that contains `position`, and fetch one if none in memory does."""
        for chunk in (self._tail, self._latest):
            if chunk.start <= position < chunk.end:
                return chunk

        # Fetch larger and larger chunks for as long as the reading is sequential.
        if position == self._latest.end:
            self._read_ahead = min(self._read_ahead * 4, _MAX_CHUNK_SIZE)
        else:
            self._read_ahead = _TAIL_SIZE
        length = min(max(wanted, self._read_ahead), _MAX_CHUNK_SIZE)
        end = min(position + length, self._tail.start)
        chunk = self._fetch(f"{position}-{end - 1}", end - position)
        if not chunk.start <= position < chunk.end or chunk.file_size != self._size:
            raise RangesUnsupported
        self._latest = chunk
        return chunk

    def _fetch_tail(self) -> _Chunk:
        """Fetch the end of the file, which also gives the file's true size."""

        def tail_range(size: int) -> str:
            """Return the HTTP byte range for the end of a file of this size."""
            return f"{max(size - _TAIL_SIZE, 0)}-{size - 1}"

        listed_size = self._file.size
        try:
            chunk = self._fetch(tail_range(listed_size) if listed_size else f"-{_TAIL_SIZE}")
            if chunk.end == chunk.file_size:
                return chunk
        except RangesUnsupported:
            # Some servers refuse only ranges that count from the end. Ask for one byte to learn the size.
            chunk = self._fetch("0-0")
        chunk = self._fetch(tail_range(chunk.file_size))
        if chunk.end != chunk.file_size:
            raise RangesUnsupported
        return chunk

    def _fetch(self, byte_range: str, length: int = _TAIL_SIZE) -> _Chunk:
        """Request one range of about `length` bytes. If the file is small, the server may send all of it."""
        headers = {"Range": f"bytes={byte_range}", **net.NO_COMPRESSION_HEADERS}
        reply = self._http.read(self._file.url, headers, max(length, SMALL_FILE_SIZE))
        if reply.status in (400, 405, 416, 501):
            raise RangesUnsupported
        reply.require_file(self._file.filename)
        if reply.body is None:  # it was too large
            raise RangesUnsupported

        content_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        if content_range and reply.status in (200, 206):
            chunk = _Chunk(start=int(content_range[1]), data=reply.body, file_size=int(content_range[2]))
        elif reply.status == 200:
            chunk = _Chunk(start=0, data=reply.body, file_size=len(reply.body))
        else:
            raise RangesUnsupported

        is_whole_file = len(chunk.data) == chunk.file_size
        if is_whole_file and self._file.sha256 not in (None, hashlib.sha256(chunk.data).hexdigest()):
            raise net.WrongHash(self._file.filename)
        return chunk


def built_in_releases(name: NormalizedName) -> Releases:
    """Return a project's files as the built-in catalogue lists them. This stands in for an index when offline."""
    stem = name.replace("-", "_")
    releases: dict[str, list[FileRow]] = {}
    if name == TOOLKIT:
        for version in catalogue.read_table("toolkit"):
            releases[version] = [[f"{stem}-{version}-py2.py3-none-any.whl", ""]]
        return releases
    for group in catalogue.read_table("releases").get(name, ()):
        for tags, versions in group["wheels"].items():
            for word in versions.split():
                version = word.removesuffix(_YANKED)
                is_yanked = version != word
                row = [f"{stem}-{version}-{tags}.whl", "", None, None, None, is_yanked]
                releases.setdefault(version, []).append(row)
    return releases


def built_in_contents(file: IndexFile) -> tuple[ListedMetadata, WheelLayout] | None:
    """Return a wheel's metadata and layout from the built-in catalogue, or None if the catalogue lacks the wheel."""
    if file.name == TOOLKIT:
        requires = toolkit_requirements(str(file.version))
        if not requires:
            return None
        return ListedMetadata(requires, requires_python=None, summary=""), WheelLayout({}, is_empty=True)

    tags = "-".join(file.filename[:-4].split("-")[-3:])
    for group in catalogue.read_table("releases").get(file.name, ()):
        versions = group["wheels"].get(tags, "").replace(_YANKED, "").split()
        if str(file.version) in versions:
            libraries = {}
            for folder, names in group["libraries"].items():
                for name in names.split():
                    libraries[f"{folder}/{name}"] = 0  # the catalogue has no sizes
            metadata = ListedMetadata(group["requires"], requires_python=None, summary="")
            return metadata, WheelLayout(libraries, is_empty=False)
    return None


def toolkit_requirements(version: str) -> list[str]:
    """Return the Requires-Dist lines of one version of `cuda-toolkit`, from the built-in catalogue."""
    lines = []
    for requirement, extras in catalogue.read_table("toolkit").get(version, {}).items():
        separator = " and" if ";" in requirement else ";"
        lines += [f"{requirement}{separator} extra == '{extra}'" for extra in extras.split()]
    return lines
