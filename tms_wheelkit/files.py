"""Writing, sharing and removing files."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tms_wheelkit.errors import SettingsError

# Projects patch headers and modules, which are smaller than this. Libraries of gigabytes are not worth copying.
LARGEST_COPIED = 4 << 20
DATA = Path(__file__).parent / "data"  # the tables, C sources and scripts that come with the package


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path` to write to. It is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write names no file, or the hidden one
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(file: str | Path, destination: str | Path) -> None:
    """Make a hard link to a file, or a copy where that is impossible. Nothing may change the file in place."""
    try:
        # Given a symlink, Linux would link the symlink itself and not its target.
        target = os.path.realpath(file) if os.path.islink(file) else file  # noqa: PTH114
        os.link(target, destination)
    except FileExistsError:
        raise
    except OSError:  # another file system, or one with no hard links
        shutil.copy2(file, destination)


def clone_tree(
    source: Path, destination: Path, *, private: bool, without: Collection[str] = (), replace: bool = True
) -> None:
    """Fill `destination` with hard links to the files of `source`, except the top-level names in `without`.

    A `private` tree gets copies of all but the large files, so these may be written to. A file that is already
    in `destination` stays, unless `replace` is set.
    """
    waiting = [(str(source), str(destination), without)]
    # Paths are plain strings for speed, since torch has 25,000 files.
    while waiting:
        folder, copy, left_out = waiting.pop()
        os.makedirs(copy, exist_ok=True)  # noqa: PTH103
        with os.scandir(folder) as entries:
            for entry in entries:
                path = f"{copy}/{entry.name}"
                if entry.name in left_out:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append((entry.path, path, ()))
                    continue
                try:
                    clone_file(entry.path, path, private=private)
                except FileExistsError:
                    if replace:
                        os.unlink(path)  # noqa: PTH108
                        clone_file(entry.path, path, private=private)


def clone_file(source: str, path: str, *, private: bool) -> None:
    """Hard-link `source` to `path`. With `private`, copy a small file, so it can be changed. A symlink stays one."""
    status = os.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), path)  # noqa: PTH115, PTH211
    elif not private or status.st_size > LARGEST_COPIED:
        link_or_copy(source, path)
    else:
        with open(source, "rb", 0) as original, open(path, "xb", 0) as copy:  # noqa: PTH123
            while os.sendfile(copy.fileno(), original.fileno(), None, LARGEST_COPIED):
                pass
            os.fchmod(copy.fileno(), status.st_mode)
            os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def sha256_of(path: Path) -> str:
    """Return a file's SHA-256, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_tree(path: Path) -> None:
    """Remove a folder if it exists, even if it has read-only subfolders."""
    shutil.rmtree(path, ignore_errors=True)
    if not path.exists():
        return
    for parent, folders, _ in os.walk(path):
        for name in folders:
            folder = Path(parent, name)
            if not folder.is_symlink():
                with suppress(OSError):
                    folder.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


def check_output_folder(folder: Path) -> None:
    """Check that a folder can be created and written to, before starting work that may take hours."""
    absolute = folder.absolute()
    existing = next(each for each in (absolute, *absolute.parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise SettingsError(
            f"cannot write to {folder}: {existing} is not a writable directory",
            fix="name another with --output-dir",
        )


def expand_home(text: str) -> Path:
    """Return the path with `~` expanded. An unknown `~user` stays as in a shell; Path.expanduser raises."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
