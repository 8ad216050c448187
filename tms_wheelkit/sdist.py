"""Reading and unpacking an sdist, whoever made it."""

import calendar
import io
import lzma
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal

from tms_wheelkit.errors import InputError

MAX_MEMBERS = 500_000
MAX_UNPACKED_BYTES = 16 << 30
MAX_RATIO = 200
_RATIO_APPLIES_ABOVE = 256 << 20
_LONGEST_LINK = 4096
_LONGEST_TRAILER = 16 << 20
_DOWNLOAD_AGAIN = "download it again, and compare its hash with the published one"
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError)
_Kind = Literal["file", "folder", "symlink", "hardlink", "special"]


@dataclass(frozen=True)
class Member:
    name: str
    kind: _Kind
    size: int
    mode: int
    mtime: float
    target: str  # of a link
    open: Callable[[], IO[bytes]]  # a file's content

    @property
    def path(self) -> str:
        """From the archive's top, without `./`."""
        return str(PurePosixPath(self.name))

    def read(self, most: int = -1) -> bytes:
        with self.open() as content:
            return content.read(most)


@contextmanager
def open_sdist(archive: Path) -> Iterator[Iterator[Member]]:
    """The members in order, each with a safe name and within the limits.

    Damage that is met inside the block, as while a member is read, becomes an InputError.
    """
    try:
        with closing(_members(archive)) as members:
            yield _checked(archive, members)
    except (*_DAMAGE, NotImplementedError, OSError) as error:
        # gzip and bz2 report damage as an OSError without a number.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise InputError(f"{archive} is cut short or corrupt ({error})", fix=_DOWNLOAD_AGAIN) from None


def _checked(archive: Path, members: Iterator[Member]) -> Iterator[Member]:
    budget = min(MAX_UNPACKED_BYTES, max(_RATIO_APPLIES_ABOVE, MAX_RATIO * archive.stat().st_size))
    sizes: dict[str, int] = {}
    for count, member in enumerate(members, 1):
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts or "\0" in member.name:
            raise _unsafe(archive, member.name, "lies outside the archive's directory")
        if member.kind == "special":
            raise _unsafe(archive, member.name, "is a device or a pipe")
        if member.kind in ("file", "hardlink"):
            size = member.size if member.kind == "file" else sizes.get(str(PurePosixPath(member.target)))
            if size is None:
                raise _unsafe(archive, member.name, "is a link to a file that the archive lacks")
            sizes[str(path)] = size
            budget -= size
        if count > MAX_MEMBERS or budget < 0:
            raise _too_large(archive)
        yield member


def unpack(archive: Path, destination: Path) -> Path:
    """Unpack into an empty folder, and return the project's folder within it. The umask plays no part."""
    try:
        with open_sdist(archive) as members:
            _extract(archive, members, destination.resolve())
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise _unsafe(
            archive, Path(error.filename2 or error.filename).name, "is stored as two kinds of file"
        ) from None
    tops = [path for path in destination.iterdir() if not path.name.startswith(("._", "__MACOSX"))]
    project = tops[0] if len(tops) == 1 and tops[0].is_dir() else destination
    for folder, _, _ in os.walk(project):
        Path(folder).chmod(0o755)
    return project


def _extract(archive: Path, members: Iterator[Member], root: Path) -> None:
    # Symlinks are made last, so that nothing is ever written through one.
    symlinks: list[tuple[Member, Path]] = []
    for member in members:
        path = root / member.path
        (path if member.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if member.kind == "symlink":
            symlinks.append((member, path))
        elif member.kind == "hardlink" and root / member.target != path:
            shutil.copy2(root / member.target, path)
        elif member.kind == "file":
            _write(member, path)
    for member, path in symlinks:
        _require_inside(archive, member, path.parent, root)
        path.symlink_to(member.target)
    for member, path in symlinks:
        _require_inside(archive, member, path, root)


def _require_inside(archive: Path, link: Member, path: Path, root: Path) -> None:
    if "\0" in link.target or not Path(os.path.realpath(path)).is_relative_to(root):
        raise _unsafe(archive, link.name, "is a link that leaves the archive's directory")


def _write(member: Member, path: Path) -> None:
    with path.open("wb") as file, member.open() as content:
        shutil.copyfileobj(content, file)
    path.chmod(0o755 if member.mode & 0o100 else 0o644)
    # make and ninja never settle on files from the future.
    mtime = min(max(member.mtime, 0), time.time())
    os.utime(path, (mtime, mtime))


def _members(archive: Path) -> Generator[Member, None, None]:
    try:
        with archive.open("rb") as file:
            start = file.read(512)
    except PermissionError as error:
        raise InputError(f"cannot read {archive}: {error.strerror}", fix="check its permissions") from None
    if start.startswith(b"PK"):
        return _zip_members(archive)
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or start[257:262] == b"ustar":
        return _tar_members(archive)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{archive} is a Git LFS pointer, not an sdist", fix="run git lfs pull")
    if not start or start.lstrip().startswith(b"<"):
        raise InputError(
            f"{archive} is {'a web page' if start else 'empty'}, not an sdist", fix=_DOWNLOAD_AGAIN
        )
    raise InputError(f"{archive} is not an sdist", fix="name a project directory, or a .tar.gz or .zip sdist")


def _tar_members(archive: Path) -> Generator[Member, None, None]:
    def open_file(member: tarfile.TarInfo) -> IO[bytes]:
        return tar.extractfile(member) or io.BytesIO()

    with tarfile.open(archive) as tar:
        for member in tar:
            kind: _Kind = (
                "file" if member.isfile()
                else "folder" if member.isdir()
                else "symlink" if member.issym()
                else "hardlink" if member.islnk()
                else "special"
            )  # fmt: skip
            content = partial(open_file, member)
            yield Member(member.name, kind, member.size, member.mode, member.mtime, member.linkname, content)
        # tarfile stops quietly at a damaged header; the checksum that tells is at the stream's end.
        if tar.fileobj and len(tar.fileobj.read(_LONGEST_TRAILER)) == _LONGEST_TRAILER:
            raise tarfile.ReadError("data follows the last member")


def _zip_members(archive: Path) -> Generator[Member, None, None]:
    size = archive.stat().st_size
    with zipfile.ZipFile(archive) as file:
        for member in file.infolist():
            if not 0 <= member.header_offset < size:  # zipfile would seek there, and fail as a disk does
                raise zipfile.BadZipFile("a member lies outside the file")
            if member.flag_bits & 1:
                raise InputError(f"{archive} is encrypted", fix="unpack it yourself, and name the directory")
            if not member.filename:
                raise zipfile.BadZipFile("a member has no name")
            # A ZIP names no time zone, and may hold month 0. UTC gives every machine the same date.
            year, month, *rest = member.date_time
            mode, mtime = member.external_attr >> 16, calendar.timegm((year, min(max(month, 1), 12), *rest))
            content = partial(file.open, member)
            if stat.S_ISLNK(mode):
                with content() as link:
                    target = os.fsdecode(link.read(_LONGEST_LINK))
                yield Member(member.filename, "symlink", 0, mode, mtime, target, content)
            elif member.is_dir():
                yield Member(member.filename, "folder", 0, mode, mtime, "", content)
            else:
                yield Member(member.filename, "file", member.file_size, mode, mtime, "", content)


def _unsafe(archive: Path, name: str, fault: str) -> InputError:
    return InputError(
        f"{archive} is not safe to unpack: {name!r} {fault}",
        fix="get a sound copy, or unpack it yourself and name the directory",
    )


def _too_large(archive: Path) -> InputError:
    return InputError(
        f"{archive} is past the limits for an sdist ({MAX_MEMBERS:,} members; {MAX_UNPACKED_BYTES >> 30} GiB "
        f"or {MAX_RATIO} times its own size, unpacked)",
        fix="if you trust it, unpack it yourself and name the directory",
    )
