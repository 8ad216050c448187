"""The cache directory: its sections, its locks, its scratch folders and its clean-up.

An entry appears whole or not at all, even if a run is killed or several run at once. A part that was damaged
or changed is made again, and whatever no run can use is removed.
"""

import errno
import functools
import hashlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import progress
from tms_wheelkit.errors import SettingsError, ToolError
from tms_wheelkit.files import atomic_write, expand_home, remove_tree

if sys.platform != "win32":
    import fcntl

CACHE_VARIABLE = "TMS_WHEELKIT_CACHE_DIR"
MANIFEST = ".manifest"
# Everything is stored below this folder, so `clean` is safe in a directory that holds other things too.
_STORE = "wheelkit-store"
_LAST_LOCATION = ".place"  # a file that says where the cache was when it was last used
_UNDELIVERED = "rejected"  # the section for compiled wheels that the output directory could not take
# Each file in these sections is used, and expires, by itself.
_SECTIONS_OF_FILES = ("compiled", "hints", "index", "logs")
# Each top-level folder in these sections is used, and expires, as a whole.
_SECTIONS_OF_FOLDERS = (
    "bytecode",
    "cuda",
    "downloads",
    "kept",
    "packages",
    "scratch",
    "spares",
    "toolchain",
    "uv",
)
_SECTIONS = (*_SECTIONS_OF_FILES, *_SECTIONS_OF_FOLDERS, _UNDELIVERED)
_ABANDONED_AFTER_SECONDS = 60
# Search paths end at a colon, and nvcc hands its own path to a shell in double quotes.
_UNUSABLE_IN_A_PATH = re.compile(r'[:;$`"\\\n]')

FolderListing = dict[str, list[int | str]]
_removal_callbacks: dict[Path, Callable[[], None]] = {}


class _Manifest(NamedTuple):
    """The record of a cached folder's files as they were when `part` made it."""

    made_for: str  # the cache's location then; empty for a part that works anywhere
    files: FolderListing


def location() -> Path:
    """Return the cache directory: the one that the variable names, or else the user's default."""
    chosen = os.environ.get(CACHE_VARIABLE)
    if chosen:
        return expand_home(chosen).absolute()
    # Every command imports this module, and `doctor` must start with few libraries.
    import platformdirs

    return platformdirs.user_cache_path("tms-wheelkit", appauthor=False)


def _store() -> Path:
    """Return the folder that holds all the cache's sections, which are its top-level folders."""
    return location() / _STORE


def _store_lock() -> Path:
    """Return the lock file that runs share, and that `clean` takes for itself."""
    return _store().with_suffix(".lock")


@functools.cache
def hash_of_code(*parts: str) -> str:
    """Return a hash of these files and folders of the package, for the key of a result that they decide."""
    digest = hashlib.sha256()
    for name in parts:
        path = Path(__file__).parent / name
        for file in sorted([path, *path.rglob("*")]):
            if file.suffix != ".pyc" and file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()


def section(name: str) -> Path:
    """Return a top-level folder of the cache, and create it if needed. `cache info` lists it by this name."""
    assert name in _SECTIONS
    path = _store() / name
    with _reporting_cache_errors():
        path.mkdir(parents=True, exist_ok=True)
    return path


def check_path_suits_compilers() -> None:
    """Check that compilers and the loader can use the cache's path. Reading wheels works under any path."""
    for path in (str(location()), os.path.realpath(location())):
        found = _UNUSABLE_IN_A_PATH.search(path)
        if found:
            raise SettingsError(
                f"the cache's path {path} has {found[0]!r} in it, which compilers and the loader cannot take",
                fix=f"set {CACHE_VARIABLE} to a directory without it",
            )


@contextmanager
def _reporting_cache_errors() -> Iterator[None]:
    """Turn an OSError into an error that names the cache. A full disk has its own message, and passes."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ToolError(
            f"cannot use the cache {location()}: {error.strerror}",
            fix=f"set {CACHE_VARIABLE} to a writable directory",
        ) from None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, waiting for it if needed. The kernel frees a killed process's lock."""
    # Slow to import, and a run that finds everything in the cache takes no such lock.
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


def mark_used(entry: Path) -> None:
    """Record that a cached folder was used now, so that `clean --older-than` keeps it."""
    with suppress(OSError):
        os.utime(entry)


def part(
    section_name: str, name: str, inputs: object, fill: Callable[[Path], None], *, movable: bool = False
) -> Path:
    """Return the cached folder for `inputs`. If it is missing or was changed, call `fill` to make it first.

    The folder has the same name in every cache. It is filled where it will stay, since toolchains record their
    paths. So it is made again after the cache has moved, unless it is `movable`.
    """
    made_for = ""
    if not movable:
        check_path_suits_compilers()
        made_for = str(location())
    key = repr(inputs).replace(str(_store()), "")
    digest = hashlib.sha256(key.encode()).hexdigest()
    path = section(section_name) / f"{name}-{digest[:12]}"
    if not _is_intact(path, made_for):
        with locked(path):
            if not _is_intact(path, made_for):  # another run may have made it meanwhile
                _make_part(path, made_for, fill)
    mark_used(path)
    return path


def _make_part(path: Path, made_for: str, fill: Callable[[Path], None]) -> None:
    """Empty a cached folder, call `fill` on it, and then write the manifest that marks it as complete."""
    if (path / MANIFEST).exists():
        progress.step(f"{path.name} in the cache was damaged or changed, so it is made again")
    _remove_entry(path)
    path.mkdir()
    try:
        fill(path)
        with atomic_write(path / MANIFEST) as partial:
            manifest = {"place": made_for, "files": listing(path)}
            partial.write_text(json.dumps(manifest))
    except BaseException:
        remove_tree(path)
        raise


def _read_manifest(path: Path) -> _Manifest | None:
    """Return a cached folder's record of its files, or None if that is missing or damaged."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return _Manifest(manifest["place"], manifest["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def files_of(part: Path) -> FolderListing:
    """Return the `listing` of a cached folder that `part()` has just returned, without walking it again."""
    manifest = _read_manifest(part)
    return manifest.files if manifest else listing(part)


def _is_intact(path: Path, made_for: str) -> bool:
    """Return whether a cached folder was made for this cache location, and still matches its manifest."""
    manifest = _read_manifest(path)
    if manifest is None or manifest.made_for != made_for:
        return False
    try:
        files = listing(path)
    except OSError:
        return False
    # Python adds bytecode to its own library as it runs, and that is not damage.
    added_bytecode = [name for name in files if "__pycache__/" in name and name not in manifest.files]
    for name in added_bytecode:
        del files[name]
    return files == manifest.files


def listing(folder: Path) -> FolderListing:
    """Return each file's size, date and execute bit, and each link's target, by path within the folder.

    Dates are in whole seconds, which is all that tar keeps.
    """
    found: FolderListing = {}
    waiting = [""]
    while waiting:
        parent = waiting.pop()
        with os.scandir(f"{folder}/{parent}") as entries:
            for entry in entries:
                name = parent + entry.name
                if entry.is_symlink():
                    found[name] = [os.readlink(entry)]  # noqa: PTH115 (pathlib is slow here)
                elif entry.is_dir():
                    waiting.append(f"{name}/")
                else:
                    status = entry.stat()
                    found[name] = [status.st_size, int(status.st_mtime), status.st_mode & 0o100]
    found.pop(MANIFEST, None)
    return found


@contextmanager
def scratch(prefix: str, *, is_large: bool = False) -> Iterator[Path]:
    """Yield a temporary folder on the cache's disk: /tmp is often small, and hard links need one file system.

    A large folder is removed by a thread, so that the result need not wait. Python joins that thread at exit.
    """
    _remove_abandoned_scratch()
    path = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=section("scratch")))
    try:
        with _flock(path, exclusive=False):
            yield path
    finally:
        _run_removal_callbacks(path)
        if is_large:
            threading.Thread(target=remove_tree, args=[path], daemon=False).start()
        else:
            remove_tree(path)


def before_removal(folder: Path, save: Callable[[], None]) -> None:
    """Register `save` to be called before the scratch folder that holds `folder` is removed."""
    _removal_callbacks[folder] = save


def remove_from_scratch(folder: Path) -> None:
    """Remove a folder inside a scratch folder now, after calling what `before_removal` registered for it."""
    _run_removal_callbacks(folder)
    remove_tree(folder)


def _run_removal_callbacks(top: Path) -> None:
    """Call, and forget, the callbacks of all folders at or below `top`."""
    for folder in list(_removal_callbacks):
        if folder.resolve().is_relative_to(top.resolve()):
            save = _removal_callbacks.pop(folder)
            with suppress(OSError):
                save()


def _remove_abandoned_scratch() -> None:
    """Remove the scratch folders of killed runs, which nothing holds a lock on."""
    parent = section("scratch")
    if sys.platform == "win32":
        return
    for path in parent.iterdir():
        with suppress(OSError):
            # The owner of a new folder may be about to lock it.
            if time.time() - path.stat().st_ctime > _ABANDONED_AFTER_SECONDS:
                with _flock(path, exclusive=True) as is_abandoned:
                    if is_abandoned:
                        remove_tree(path)


@contextmanager
def in_use() -> Iterator[None]:
    """Keep `cache clean` from removing files while the block runs. If no other run is active, tidy up first."""
    with ExitStack() as lock:
        with _reporting_cache_errors():
            _store().mkdir(parents=True, exist_ok=True)
            with _flock(_store_lock(), exclusive=True) as is_alone:
                if is_alone:
                    _remove_unusable()
            lock.enter_context(_flock(_store_lock(), exclusive=False))
        yield


@contextmanager
def _flock(path: Path, *, exclusive: bool) -> Iterator[bool]:
    """Lock a file or folder, and yield whether that succeeded. Only a shared lock is waited for."""
    if sys.platform == "win32":  # Windows needs no lock: it refuses to delete open files
        yield True
        return
    flags = os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT
    operation = fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(descriptor)


def _remove_unusable() -> None:
    """Remove what killed runs left behind, and cached folders that work only at the cache's former location."""
    _remove_abandoned_scratch()
    last_location = _store() / _LAST_LOCATION
    here = os.fsencode(location())
    if last_location.exists() and last_location.read_bytes() == here:
        return
    for file in _store().glob(f"*/*/{MANIFEST}"):
        manifest = _read_manifest(file.parent)
        if manifest and manifest.made_for not in ("", str(location())):
            _remove_entry(file.parent)
    last_location.write_bytes(here)


def _remove_entry(path: Path) -> None:
    """Remove a file or folder of the cache, if it exists."""
    if path.is_dir() and not path.is_symlink():
        # The manifest goes first. If the run is killed half-way, the rest then counts as unfinished, not damaged.
        (path / MANIFEST).unlink(missing_ok=True)
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)


def sizes() -> dict[str, int]:
    """Return the bytes in each top-level folder of the cache. A file with several hard links counts once."""
    seen: set[int] = set()
    return {folder.name: _folder_size(folder, seen) for folder in sorted(_existing_sections())}


def _existing_sections() -> list[Path]:
    return [_store() / name for name in _SECTIONS if (_store() / name).exists()]


def undelivered_wheels() -> list[Path]:
    """Return the compiled wheels that are in the cache because the output directory could not take them."""
    return sorted(_store().glob(f"{_UNDELIVERED}/*/*.whl"))


def _folder_size(folder: Path, seen: set[int]) -> int:
    """Return the bytes of the files whose inodes are not in `seen`, and add those inodes to it."""
    total = 0
    # Plain strings are faster, and with torch there are hundreds of thousands of files.
    waiting = [str(folder)]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                elif entry.inode() not in seen:
                    seen.add(entry.inode())
                    with suppress(FileNotFoundError):
                        total += entry.stat(follow_symlinks=False).st_size
    return total


def clean(older_than: float | None = None) -> int:
    """Empty the cache, or remove only what was not used for `older_than` seconds. Return the bytes freed.

    Undelivered wheels always stay.
    """
    with _reporting_cache_errors():
        _store().mkdir(parents=True, exist_ok=True)
        with _flock(_store_lock(), exclusive=True) as is_alone:
            if not is_alone:
                raise ToolError("another run is using the cache", fix="try again when it has ended")
            before = sum(sizes().values())
            _remove_unusable()
            for folder in _existing_sections():
                if folder.name == _UNDELIVERED:
                    continue
                for entry in _entries_to_clean(folder, older_than):
                    _remove_entry(entry)
            return before - sum(sizes().values())


def _entries_to_clean(folder: Path, older_than: float | None) -> list[Path]:
    """Return a cache folder's entries that were unused for `older_than` seconds, or for None the whole folder."""
    if older_than is None:
        return [*folder.iterdir(), folder]
    cutoff = time.time() - older_than
    if folder.name not in _SECTIONS_OF_FILES:
        return [entry for entry in folder.iterdir() if entry.lstat().st_mtime < cutoff]
    unused = []
    for path in folder.rglob("*"):
        if not path.is_dir():
            status = path.lstat()
            if max(status.st_mtime, status.st_atime) < cutoff:
                unused.append(path)
    return unused
