"""Notice a write to the large files that all builds share as hard links, and then give a build its own copies."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.settings import OUTCOMES, RECORDS
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.files import LARGEST_COPIED, atomic_write


class SharedFiles:
    """Detects writes to the large files that an attempt has as hard links into the cache."""

    def __init__(self, attempt: BuildAttempt) -> None:
        self._attempt = attempt
        self._stamps: dict[Path, tuple[int, int] | None] = {}

    def watch(self, parts: Iterable[Path]) -> None:
        """Note the state of the large files in these cache directories, to detect writes.

        If an earlier attempt saw one change, replace the attempt's hard links with copies instead.
        """
        if self._attempt.hints.needs_own_files:
            for file in _large_files(self._attempt.folder, cache.listing(self._attempt.folder)):
                if file.stat().st_nlink > 1:
                    with atomic_write(file) as copy:
                        shutil.copy2(file, copy)
            return
        for part in parts:
            for file in _large_files(part, cache.files_of(part)):
                self._stamps.setdefault(file, _stamp(file))

    def record_changes(self) -> None:
        """Add each watched file that was written to, or restored, to the attempt's outcomes."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                with (self._attempt.folder / RECORDS / OUTCOMES).open("ab") as record:
                    record.write(b"overwritten %s\n" % bytes(file))


def _large_files(folder: Path, listing: cache.FolderListing) -> list[Path]:
    """Return the files of a directory's listing that are too large to be copied for every build."""
    sizes = {name: facts[0] for name, facts in listing.items()}  # or a link's target
    return [folder / name for name, size in sizes.items() if isinstance(size, int) and size > LARGEST_COPIED]


def _stamp(file: Path) -> tuple[int, int] | None:
    """Return a file's inode and modification time, or None if it is gone."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
