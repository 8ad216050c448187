"""The cache folder. Entries appear whole or not at all, whatever kills a run and however many run at once."""

import errno
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tms_wheelkit import progress
from tms_wheelkit.errors import ToolError

CACHE_VARIABLE = "TMS_WHEELKIT_CACHE_DIR"
# Everything that we store lies below this folder, so `clean` is safe in a folder that holds other things.
_LAYOUT = "v1"
_COMPLETE = ".complete"
_ABANDONED_AFTER_SECONDS = 3600


def location() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tms-wheelkit", appauthor=False)


def section(name: str) -> Path:
    """A top-level folder of the cache, which `cache info` lists by this name."""
    path = location() / _LAYOUT / name
    with _naming_the_cache():
        path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def _naming_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ToolError(
            f"cannot use the cache {location()}: {error.strerror}",
            fix=f"set {CACHE_VARIABLE} to a writable folder",
        ) from None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process at work on `path`. The kernel frees the lock of one that is killed."""
    import filelock

    lock = filelock.FileLock(path.with_name(path.name + ".lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        progress.step(f"Waiting for another run that is using {path.name}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def folder(section_name: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key`, filled once. It is filled where it will stay, since toolchains record paths."""
    path = section(section_name) / key
    if (path / _COMPLETE).exists():
        return path
    with locked(path):
        if not (path / _COMPLETE).exists():
            remove_tree(path)
            path.mkdir()
            try:
                fill(path)
            except BaseException:
                remove_tree(path)
                raise
            (path / _COMPLETE).touch()
    return path


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch(prefix: str) -> Iterator[Path]:
    """A temporary folder on the cache's disk: /tmp is often small, and hard links need one file system."""
    _remove_abandoned(section("scratch"))
    path = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=section("scratch")))
    try:
        with _held(path, exclusive=False):
            yield path
    finally:
        remove_tree(path)


def _remove_abandoned(parent: Path) -> None:
    """A run that was killed leaves its folder behind, unlocked. A young one may be about to be locked."""
    for path in parent.iterdir() if sys.platform != "win32" else ():
        with suppress(OSError):
            if time.time() - path.stat().st_ctime > _ABANDONED_AFTER_SECONDS:
                with _held(path, exclusive=True) as is_free:
                    if is_free:
                        remove_tree(path)


@contextmanager
def in_use(*, exclusive: bool = False) -> Iterator[None]:
    """Keep `cache clean` from pulling files out from under a run."""
    with ExitStack() as lock:
        with _naming_the_cache():
            location().mkdir(parents=True, exist_ok=True)
            is_held = lock.enter_context(_held(location() / f"{_LAYOUT}.lock", exclusive=exclusive))
        if not is_held:
            raise ToolError("another run is using the cache", fix="try again when it has ended")
        yield


@contextmanager
def _held(path: Path, *, exclusive: bool) -> Iterator[bool]:
    """Share a lock, or take it alone if it is free. Yields whether it was had."""
    if sys.platform == "win32":  # which itself refuses to delete open files
        yield True
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | (0 if path.is_dir() else os.O_CREAT), 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


def sizes() -> dict[str, int]:
    """Bytes in each section. A file with several hard links counts once."""
    seen: set[int] = set()
    totals: dict[str, int] = {}
    for top in sorted((location() / _LAYOUT).glob("*")):
        totals[top.name] = 0
        for parent, _, names in os.walk(top):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(parent, name).lstat()
                    totals[top.name] += 0 if status.st_ino in seen else status.st_size
                    seen.add(status.st_ino)
    return totals


def clean() -> int:
    """Empty the cache, and return the bytes freed."""
    with in_use(exclusive=True):
        freed = sum(sizes().values())
        # Renamed first: a kill half-way must not leave a gutted folder that is still marked complete.
        with suppress(FileNotFoundError):
            (location() / _LAYOUT).rename(location() / f"{_LAYOUT}.removed-{os.urandom(4).hex()}")
        for removed in location().glob(f"{_LAYOUT}.removed-*"):
            remove_tree(removed)
    return freed


def remove_tree(path: Path) -> None:
    """Remove a folder if it is there, read-only subfolders and all."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for child in (Path(parent, name) for name in folders):
                if not child.is_symlink():
                    with suppress(OSError):
                        child.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
