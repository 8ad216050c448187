"""Have the emulator list the files that a program uses, so that a later run can tell whether any has changed."""

import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# qemu logs each system call, as in: 41 openat(AT_FDCWD,"/etc/hosts",O_RDONLY) = 3
_ABSOLUTE_PATH = re.compile(rb'[(,]"(/.*?)"[,)]([\w|]*)')
# After one of these calls the log no longer shows everything that the program depends on.
_UNTRACEABLE_CALL = re.compile(rb"\d (?:execve(?:at)?|connect|f?chdir)\(")
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))


class UsedFile(NamedTuple):
    """A path that a program used, whether it exists or not."""

    path: str
    is_listed: bool  # whether the program opened it as a directory
    state: int  # see `_state_of`

    def has_changed(self) -> bool:
        """Return whether the file differs from what the program saw."""
        return _state_of(self.path, is_listed=self.is_listed) != self.state


class FileTrace:
    """The emulator's log of one run's system calls. It is kept in an empty directory, with a file for each process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start = folder.stat().st_ctime_ns  # by the file system's clock
        self.variables = {"QEMU_STRACE": "1", "QEMU_LOG_FILENAME": str(folder / "%d")}

    def files_used(self, ignored: Sequence[Path]) -> list[UsedFile] | None:
        """Return the paths that the run used, apart from those under `ignored`.

        Return None if they do not show all that it depends on: it ran another program, changed directory or used
        the network, or one of the files changed while it ran.
        """
        calls = b"".join(log.read_bytes() for log in self._folder.iterdir())
        if not calls or _UNTRACEABLE_CALL.search(calls):
            return None
        prefixes = tuple(f"{parent}/" for parent in (*ignored, *_KERNEL_FOLDERS))
        used = []
        for raw_path, flags in dict.fromkeys(_ABSOLUTE_PATH.findall(calls)):
            path = os.fsdecode(raw_path)
            if not f"{path}/".startswith(prefixes):
                is_listed = b"O_DIRECTORY" in flags
                used.append(UsedFile(path, is_listed, _state_of(path, is_listed=is_listed)))
        if any(file.state >= self._start for file in used):
            return None
        return used


def _state_of(path: str, *, is_listed: bool) -> int:
    """Return when a file last changed, or a negative error number. A directory that was not listed gives 0."""
    try:
        status = Path(path).stat()
    except OSError as error:
        return -(error.errno or 1)
    if stat.S_ISDIR(status.st_mode) and not is_listed:
        return 0
    return status.st_ctime_ns
