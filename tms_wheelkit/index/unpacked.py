"""Read a wheel that the cache holds only unpacked, as if its archive were still there."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipExtFile, ZipFile, ZipInfo

from zlib_ng import zlib_ng

from tms_wheelkit.wheel.names import installed_path

MemberRecord = tuple[str, int, int]  # a member's name, size and CRC
_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)


def list_members(wheel: Path) -> list[MemberRecord]:
    """Return the name, size and CRC of each member of a wheel."""
    with ZipFile(wheel) as archive:
        return [(entry.filename, entry.file_size, entry.CRC) for entry in archive.infolist()]


class UnpackedWheel(ZipFile):
    """A ZipFile whose members are read from the site-packages directory that the wheel was installed in.

    A file that has changed since then fails its CRC check, just as a damaged member would.
    """

    def __init__(self, site_packages: Path, members: Iterable[MemberRecord]) -> None:
        """Start as an empty ZIP file, and add a directory entry for each member's name, size and CRC."""
        super().__init__(io.BytesIO(_EMPTY_ZIP))
        self._site_packages = site_packages
        for name, size, crc in members:
            entry = ZipInfo(name)
            entry.file_size = size
            entry.compress_size = size
            entry.CRC = crc
            self.NameToInfo[name] = entry
            self.filelist.append(entry)

    def checked_path(self, entry: ZipInfo) -> Path:
        """Check a member's CRC and return the path of its file, which can be read at any offset."""
        path = self._site_packages / installed_path(entry.filename)
        crc = 0
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                crc = zlib_ng.crc32(piece, crc)
        if crc != entry.CRC:
            raise BadZipFile(f"{entry.filename} has changed")
        return path

    def open(self, name: str | ZipInfo, *unused: Any, **unused_options: Any) -> IO[bytes]:
        """Open a member's file for reading. Its CRC is checked when the end is reached."""
        entry = name if isinstance(name, ZipInfo) else self.getinfo(name)
        file = (self._site_packages / installed_path(entry.filename)).open("rb")
        return ZipExtFile(file, "r", entry, pwd=None, close_fileobj=True)  # type: ignore[return-value]
