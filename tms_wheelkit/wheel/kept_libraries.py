"""Large libraries, kept on disk from the pass that reads them, so that an edit need not inflate them again."""

import hashlib
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.wheel.archive import DEFLATED, ENCRYPTED_FLAG, Entry
from tms_wheelkit.wheel.splice import Run, inflate_to

SMALLEST_KEPT = 8 << 20
_MOST_KEPT = 4 << 30


class Kept(NamedTuple):
    path: Path
    sha256: bytes
    runs: list[Run]


class KeptLibraries:
    """A guess at what will be edited. A wrong one costs time and changes no byte of the result."""

    def __init__(self, folder: Path, earlier: "KeptLibraries | None" = None) -> None:
        """It gets the room on the disk that the `earlier` wheel of the call has left."""
        self._folder = folder
        self._kept: dict[str, Kept] = {}
        self._room: int = earlier._room if earlier else _MOST_KEPT

    def reserve(self, entry: Entry) -> bool:
        """Whether to keep the member. Copies of NVIDIA's libraries are removed, not edited."""
        name = entry.name.rpartition("/")[2]
        is_likely = (
            ".so" in name and SMALLEST_KEPT <= entry.size <= self._room and not catalogue.unmangle(name)
        )
        if not is_likely or entry.method != DEFLATED or entry.flags & ENCRYPTED_FLAG:
            return False
        self._room -= entry.size
        return True

    def keep(self, entry: Entry, stream: Iterable[bytes]) -> Kept | None:
        """None if the member is damaged or the disk is full; the ordinary path then says which."""
        digest = hashlib.sha256()
        try:
            path = Path(tempfile.mkdtemp(dir=self._folder), "plain")
            with path.open("wb") as file:
                inflated = inflate_to(file, stream, entry.size, observe=digest.update)
        except (ValueError, OSError):
            return None
        if (inflated.size, inflated.crc, inflated.runs[-1].stream_end) != (
            entry.size,
            entry.crc,
            entry.compressed_size,
        ):
            return None
        self._kept[entry.name] = kept = Kept(path, digest.digest(), inflated.runs)
        return kept

    def path_of(self, name: str) -> Path | None:
        """To read only: the writer still needs the file."""
        return kept.path if (kept := self._kept.get(name)) else None

    def take(self, name: str) -> Kept | None:
        """The file is then the caller's to change."""
        return self._kept.pop(name, None)
