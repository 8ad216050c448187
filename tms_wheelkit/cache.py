"""The cache folder. Entries appear whole or not at all, whatever kills a run and however many run at once."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tms_wheelkit import progress
from tms_wheelkit.errors import ToolError

CACHE_VARIABLE = "TMS_WHEELKIT_CACHE_DIR"
# Everything that we store lies below this folder, so `clean` is safe in a folder that holds other things.
_LAYOUT = "v1"
_COMPLETE = ".complete"


def location() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tms-wheelkit", appauthor=False)


def section(name: str) -> Path:
    """A top-level folder of the cache, which `cache info` lists by this name."""
    path = location() / _LAYOUT / name
    path.mkdir(parents=True, exist_ok=True)
    return path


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
    """A temporary folder on the cache's disk: /tmp is often too small, and hard links need one file system."""
    path = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=section("scratch")))
    try:
        yield path
    finally:
        remove_tree(path)


@contextmanager
def in_use(*, exclusive: bool = False) -> Iterator[None]:
    """Keep `cache clean` from pulling files out from under a run."""
    try:
        import fcntl
    except ImportError:  # Windows, which itself refuses to delete open files
        yield
        return
    location().mkdir(parents=True, exist_ok=True)
    with (location() / f"{_LAYOUT}.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except BlockingIOError:
            raise ToolError("another run is using the cache", fix="try again when it has ended") from None
        yield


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
