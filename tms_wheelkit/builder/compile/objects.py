"""--objects: compile results as plain files, which can be uploaded, and merged by copying.

ccache would serve any entry that lies under the right name. So each file's name also has a hash of its key and its
content, and ccache gets a storage folder of its own with only the files that agree with theirs.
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
from tms_wheelkit.files import whole_file
from tms_wheelkit.report.words import counted

_KEY = re.compile(r"[0-9a-z]{20,}")
_SUFFIX = ".compiled"
_LEAST_ROOM = 16 << 20


def check_objects_folder(folder: Path, project: Path, *, dry_run: bool) -> None:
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
                os.posix_fallocate(probe.fileno(), 0, _LEAST_ROOM)
            else:  # macOS
                probe.write(bytes(_LEAST_ROOM))
    except OSError as error:
        raise SettingsError(_cannot_write(folder, error), fix=_fix(error)) from None


def _cannot_write(folder: Path, error: OSError) -> str:
    reason = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
    return f"cannot write to --objects {folder}: {reason}"


def _fix(error: OSError) -> str:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return f"{'free some space there' if is_full else 'make it a writable directory'}, or name another"


@dataclass(frozen=True)
class Objects:
    folder: Path  # the user's
    storage: Path  # ccache's: a link for each file that the folder has, and a file for each that it lacks

    @classmethod
    def taken_from(cls, folder: Path, storage: Path) -> "Objects":
        storage.mkdir()
        damaged = 0
        for file in sorted(folder.absolute().rglob(f"*{_SUFFIX}")):
            key = file.name.partition("-")[0]
            if not _is_sound(file, key):
                damaged += 1
            elif not (storage / key).exists():
                (storage / key).symlink_to(file)
        if damaged:
            progress.step(f"Passing over {counted(damaged, 'damaged file')} in {folder}")
        return cls(folder, storage)

    def save(self) -> None:
        """Add what the builds have compiled, or have taken from a cache."""
        for entry in sorted(self.storage.iterdir()):
            if _KEY.fullmatch(entry.name) and not entry.is_symlink():
                content = entry.read_bytes()
                file = self.folder.absolute() / _name(entry.name, content)
                try:
                    with whole_file(file) as partial:
                        partial.write_bytes(content)
                except OSError as error:
                    raise ToolError(_cannot_write(self.folder, error), fix=_fix(error)) from None
                entry.unlink()
                entry.symlink_to(file)


def _name(key: str, content: bytes) -> str:
    return f"{key}-{hashlib.sha256(key.encode() + content).hexdigest()[:32]}{_SUFFIX}"


def _is_sound(file: Path, key: str) -> bool:
    try:
        return bool(_KEY.fullmatch(key)) and file.is_file() and file.name == _name(key, file.read_bytes())
    except OSError:
        return False
