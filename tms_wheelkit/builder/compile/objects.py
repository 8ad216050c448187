"""Keep compile results in the directory of --objects, as plain files that can be uploaded and merged by copying.

ccache would return any entry that lies under the right name, even a damaged one. So each file's name also has
a hash of its key and content, and ccache gets a storage directory of its own with only the intact files.
"""

import errno
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import progress
from tms_wheelkit.errors import SettingsError, ToolError
from tms_wheelkit.files import atomic_write
from tms_wheelkit.report.text import counted

_CCACHE_KEY = re.compile(r"[0-9a-z]{20,}")
_SUFFIX = ".compiled"
_MIN_FREE_BYTES = 16 << 20


def check_objects_folder(folder: Path, project: Path, *, dry_run: bool) -> None:
    """Check that the directory of --objects does not contain the project, is writable, and has free space.

    This creates the directory. A dry run makes only the first check.
    """
    if project.resolve().is_relative_to(os.path.realpath(folder)):
        raise SettingsError(
            f"--objects {folder} holds the project", fix="name a directory of its own, such as objects"
        )
    if dry_run:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(probe.fileno(), 0, _MIN_FREE_BYTES)
            else:  # macOS
                probe.write(bytes(_MIN_FREE_BYTES))
    except OSError as error:
        raise _write_error(SettingsError, folder, error) from None


def _write_error(kind: type[SettingsError | ToolError], folder: Path, error: OSError) -> Exception:
    """Return an error of the given class that says why the directory of --objects cannot be written to."""
    reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    fix = "free some space there" if is_full else "make it a writable directory"
    return kind(f"cannot write to --objects {folder}: {reason}", fix=f"{fix}, or name another")


@dataclass(frozen=True)
class ObjectsDirectory:
    """The user's directory of compile results, and the storage directory through which ccache uses it."""

    folder: Path
    storage: Path  # a link for each result that `folder` has, and a file for each new result

    @classmethod
    def load(cls, folder: Path, storage: Path) -> "ObjectsDirectory":
        """Create ccache's directory `storage`, with a link to each undamaged compile result in the user's `folder`."""
        storage.mkdir()
        damaged = 0
        for file in sorted(folder.absolute().rglob(f"*{_SUFFIX}")):
            key = file.name.partition("-")[0]
            if not _is_intact(file, key):
                damaged += 1
            elif not (storage / key).exists():
                (storage / key).symlink_to(file)
        if damaged:
            progress.step(f"Passing over {counted(damaged, 'damaged file')} in {folder}")
        return cls(folder, storage)

    def save(self) -> None:
        """Move the new results into the user's directory: those that were compiled or came from a cache."""
        for entry in sorted(self.storage.iterdir()):
            if entry.is_symlink() or not _CCACHE_KEY.fullmatch(entry.name):
                continue
            content = entry.read_bytes()
            file = self.folder.absolute() / _file_name(entry.name, content)
            try:
                with atomic_write(file) as partial:
                    partial.write_bytes(content)
            except OSError as error:
                raise _write_error(ToolError, self.folder, error) from None
            entry.unlink()
            entry.symlink_to(file)


def _file_name(key: str, content: bytes) -> str:
    """Return a result's name in the user's directory: KEY-HASH.compiled."""
    digest = hashlib.sha256(key.encode() + content).hexdigest()[:32]
    return f"{key}-{digest}{_SUFFIX}"


def _is_intact(file: Path, key: str) -> bool:
    """Return whether a result can be read, and its name matches its key and content."""
    if not _CCACHE_KEY.fullmatch(key):
        return False
    try:
        return file.is_file() and file.name == _file_name(key, file.read_bytes())
    except OSError:
        return False
