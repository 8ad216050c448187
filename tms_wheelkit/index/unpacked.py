"""A wheel that is kept only unpacked, read as if its archive were still there."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipExtFile, ZipFile, ZipInfo

from zlib_ng import zlib_ng

from tms_wheelkit.wheel.names import installed_path

Member = tuple[str, int, int]  # its name, size and CRC
_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)


def members_of(wheel: Path) -> list[Member]:
    with ZipFile(wheel) as archive:
        return [(entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist()]


class UnpackedWheel(ZipFile):
    """A file that is no longer the wheel's fails its CRC, as a damaged member would."""

    def __init__(self, site_packages: Path, members: Iterable[Member]) -> None:
        super().__init__(io.BytesIO(_EMPTY_ZIP))
        self._site_packages = site_packages
        for name, size, crc in members:
            entry = self.NameToInfo[name] = ZipInfo(name)
            entry.file_size, entry.compress_size, entry.CRC = size, size, crc
            self.filelist.append(entry)

    def checked_path(self, entry: ZipInfo) -> Path:
        """Return a member's file, so that it can be read at any offset."""
        path, crc = self._site_packages / installed_path(entry.filename), 0
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                crc = zlib_ng.crc32(piece, crc)
        if crc != entry.CRC:
            raise BadZipFile(f"{entry.filename} has changed")
        return path

    def open(self, name: str | ZipInfo, *unused: Any, **unused_options: Any) -> IO[bytes]:
        entry = name if isinstance(name, ZipInfo) else self.getinfo(name)
        file = (self._site_packages / installed_path(entry.filename)).open("rb")
        return ZipExtFile(file, "r", entry, None, True)  # type: ignore[return-value]
