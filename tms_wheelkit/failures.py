"""Turn any exception into an error with a cause and a next step."""

import errno
import os
import shutil
import tempfile
import traceback
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.errors import Interrupted, ToolError, WheelkitError
from tms_wheelkit.urls import redacted

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_CHECK_PATH = "check the path and its permissions"


def as_wheelkit_error(raised: BaseException) -> WheelkitError:
    """Return any exception as a WheelkitError. An unexpected one is reported as a bug, with a log."""
    if isinstance(raised, WheelkitError):
        return raised
    if isinstance(raised, KeyboardInterrupt):
        return Interrupted("interrupted", fix="run the command again to carry on from the cache")
    if isinstance(raised, OSError):
        return from_os_error(raised)
    if isinstance(raised, MemoryError):
        return ToolError("out of memory", fix="try again with a lower --jobs")
    log = _save_traceback(raised)
    fix = f"please report this bug, with {log}" if log else "please report this bug"
    return ToolError(f"internal error: {raised!r}", fix=fix)


def from_os_error(error: OSError) -> ToolError:
    """Return an error that says what the operating system refused, and what to do about it."""
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
        # copytree continues after a failure, and keeps only the text of each one.
        _, destination, reason = error.args[0][0]
        if any(os.strerror(code) in reason for code in _DISK_FULL):
            return full_disk_error(Path(destination))
        return ToolError(reason, fix=_CHECK_PATH)
    if error.errno in _DISK_FULL:
        destination = error.filename2 or error.filename  # a failed copy names its source first
        return full_disk_error(Path(os.fsdecode(destination))) if destination else full_disk_error()
    where = f" ({error.filename})" if error.filename else ""
    return ToolError(f"{error.strerror or error}{where}", fix=_CHECK_PATH)


def full_disk_error(*suspects: Path) -> ToolError:
    """Return the error for a full disk. It names whichever of these paths has the least free space.

    With no paths, the choice is between the cache and the temporary directory.
    """
    temporary = Path(tempfile.gettempdir())
    path = min(suspects or (cache.location(), temporary), key=free_bytes)
    disk = _mount_point(path)
    if path.resolve().is_relative_to(cache.location().resolve()):
        fix = f"free some space there, as with tms-wheelkit cache clean, or move {cache.CACHE_VARIABLE}"
    elif path == temporary:
        fix = "free some space there, or move TMPDIR"
    elif disk == _mount_point(cache.location()):
        fix = "free some space there, as with tms-wheelkit cache clean, or write to another disk"
    else:
        fix = "free some space there, or write to another disk"
    return ToolError(f"the disk is full at {path}, which is on {disk}", fix=fix)


def free_bytes(path: Path) -> int:
    """Return the free space on the disk that holds a path. The path need not exist."""
    return shutil.disk_usage(_mount_point(path)).free


def _mount_point(path: Path) -> Path:
    """Return the mount point of the file system that holds a path."""
    real = Path(os.path.realpath(path))
    return next(folder for folder in (real, *real.parents) if os.path.ismount(folder))


def _save_traceback(error: BaseException) -> Path | None:
    """Write an exception's traceback, without secrets, to a log. Return the log, or None if that failed."""
    text = redacted("".join(traceback.format_exception(error)))
    try:
        log = cache.section("logs") / f"crash-{os.getpid()}.log"
        log.write_text(text, "utf-8", "backslashreplace")
    except OSError:
        return None
    return log
