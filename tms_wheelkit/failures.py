"""Turn any exception into an error with a cause and a next step."""

import errno
import os
import shutil
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.errors import Interrupted, ToolError, WheelkitError
from tms_wheelkit.urls import redacted


def explained(raised: BaseException) -> WheelkitError:
    if isinstance(raised, WheelkitError):
        return raised
    if isinstance(raised, KeyboardInterrupt):
        return Interrupted("interrupted", fix="run the command again to carry on from the cache")
    if isinstance(raised, OSError):
        return from_os_error(raised)
    if isinstance(raised, MemoryError):
        return ToolError("out of memory", fix="try again with a lower --jobs")
    return ToolError(f"internal error: {raised!r}", fix=f"please report this bug{_saved_traceback(raised)}")


def from_os_error(error: OSError) -> ToolError:
    """Say what the operating system refused, and what to do about it."""
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
        # copytree goes on after a failure, and keeps only each one's text.
        _, written, why = error.args[0][0]
        is_full = any(os.strerror(code) in why for code in (errno.ENOSPC, errno.EDQUOT))
        return (
            full_disk(Path(written)) if is_full else ToolError(why, fix="check the path and its permissions")
        )
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        written = error.filename2 or error.filename  # a copy names its source first
        return full_disk(Path(os.fsdecode(written))) if written else full_disk()
    where = f" ({error.filename})" if error.filename else ""
    return ToolError(f"{error.strerror or error}{where}", fix="check the path and its permissions")


def full_disk(*suspects: Path) -> ToolError:
    """Blame the disk that has least room, of those that hold these paths, or else the cache and temporary files."""
    temporary = Path(tempfile.gettempdir())
    path = min(suspects or (cache.location(), temporary), key=free_bytes)
    disk = _disk_of(path)
    if path.resolve().is_relative_to(cache.location().resolve()):
        fix = f"free some space there, as with tms-wheelkit cache clean, or move {cache.CACHE_VARIABLE}"
    elif path == temporary:
        fix = "free some space there, or move TMPDIR"
    elif disk == _disk_of(cache.location()):
        fix = "free some space there, as with tms-wheelkit cache clean, or write to another disk"
    else:
        fix = "free some space there, or write to another disk"
    return ToolError(f"the disk is full at {path}, which is on {disk}", fix=fix)


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(_disk_of(path)).free


def _disk_of(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return next(folder for folder in (real, *real.parents) if os.path.ismount(folder))


def _saved_traceback(error: BaseException) -> str:
    with suppress(OSError):
        log = Path(cache.section("logs"), f"crash-{os.getpid()}.log")
        log.write_text(redacted("".join(traceback.format_exception(error))), "utf-8", "backslashreplace")
        return f", with {log}"
    return ""
