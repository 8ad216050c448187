"""Read and unpack an sdist safely, even if its author is not trusted."""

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
_DAMAGE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeError)
_MemberKind = Literal["file", "folder", "symlink", "hardlink", "special"]


@dataclass(frozen=True)
class SdistMember:
    """A file, folder or link in an sdist, whether that is a tar or a ZIP archive."""

    name: str
    kind: _MemberKind
    size: int
    mode: int
    mtime: float
    target: str  # of a link
    open: Callable[[], IO[bytes]]  # opens a file's content

    @property
    def path(self) -> str:
        """The path from the top of the archive, without `./`."""
        return str(PurePosixPath(self.name))

    def read(self, most: int = -1) -> bytes:
        """Return a file's content, or only its first `most` bytes."""
        with self.open() as content:
            return content.read(most)


@contextmanager
def open_sdist(archive: Path) -> Iterator[Iterator[SdistMember]]:
    """Yield an iterator over an sdist's members, which refuses unsafe names and sizes past the limits.

    Damage that shows inside the block, for example while a member is read, is raised as an InputError.
    """
    try:
        with closing(_read_members(archive)) as members:
            yield _check_members(archive, members)
    except (*_DAMAGE_ERRORS, NotImplementedError, OSError) as error:
        # gzip and bz2 report damage as an OSError without a number.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise InputError(f"{archive} is cut short or corrupt ({error})", fix=_DOWNLOAD_AGAIN) from None


def _check_members(archive: Path, members: Iterator[SdistMember]) -> Iterator[SdistMember]:
    """Yield the members, and raise InputError at the first that is unsafe or exceeds a limit."""
    allowed_by_ratio = max(_RATIO_APPLIES_ABOVE, MAX_RATIO * archive.stat().st_size)
    budget = min(MAX_UNPACKED_BYTES, allowed_by_ratio)
    sizes: dict[str, int] = {}
    for count, member in enumerate(members, 1):
        path = PurePosixPath(member.name)
        if path.is_absolute() or ".." in path.parts or "\0" in member.name:
            raise _unsafe_error(archive, member.name, "lies outside the archive's directory")
        if member.kind == "special":
            raise _unsafe_error(archive, member.name, "is a device or a pipe")
        if member.kind in ("file", "hardlink"):
            # A hard link is unpacked as a copy of its target.
            size = member.size if member.kind == "file" else sizes.get(str(PurePosixPath(member.target)))
            if size is None:
                raise _unsafe_error(archive, member.name, "is a link to a file that the archive lacks")
            sizes[str(path)] = size
            budget -= size
        if count > MAX_MEMBERS or budget < 0:
            raise _too_large_error(archive)
        yield member


def unpack(archive: Path, destination: Path) -> Path:
    """Unpack an sdist into an empty folder, and return the project's folder there. The umask is ignored."""
    try:
        with open_sdist(archive) as members:
            _extract(archive, members, destination.resolve())
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        name = Path(error.filename2 or error.filename).name
        raise _unsafe_error(archive, name, "is stored as two kinds of file") from None
    tops = [path for path in destination.iterdir() if not path.name.startswith(("._", "__MACOSX"))]
    project = tops[0] if len(tops) == 1 and tops[0].is_dir() else destination
    for folder, _, _ in os.walk(project):
        Path(folder).chmod(0o755)
    return project


def _extract(archive: Path, members: Iterator[SdistMember], root: Path) -> None:
    """Write the members below `root`. Raise InputError if a symlink leads out of it."""
    # Symlinks are made last, so that nothing is ever written through one.
    symlinks: list[tuple[SdistMember, Path]] = []
    for member in members:
        path = root / member.path
        folder = path if member.kind == "folder" else path.parent
        folder.mkdir(parents=True, exist_ok=True)
        if member.kind == "symlink":
            symlinks.append((member, path))
        elif member.kind == "hardlink" and root / member.target != path:
            shutil.copy2(root / member.target, path)
        elif member.kind == "file":
            _write_file(member, path)
    for member, path in symlinks:
        _check_link_stays_inside(archive, member, path.parent, root)
        path.symlink_to(member.target)
    for member, path in symlinks:
        _check_link_stays_inside(archive, member, path, root)


def _check_link_stays_inside(archive: Path, link: SdistMember, path: Path, root: Path) -> None:
    """Raise InputError about this link if `path`, with all symlinks resolved, is outside `root`."""
    if "\0" in link.target or not Path(os.path.realpath(path)).is_relative_to(root):
        raise _unsafe_error(archive, link.name, "is a link that leaves the archive's directory")


def _write_file(member: SdistMember, path: Path) -> None:
    """Write a file member, with the mode 644 or 755 and a date that is not in the future."""
    with path.open("wb") as file, member.open() as content:
        shutil.copyfileobj(content, file)
    path.chmod(0o755 if member.mode & 0o100 else 0o644)
    # make and ninja never settle on files from the future.
    mtime = min(max(member.mtime, 0), time.time())
    os.utime(path, (mtime, mtime))


def _read_members(archive: Path) -> Generator[SdistMember, None, None]:
    """Return the members of a tar or ZIP archive. For any other file, raise an error that says what it is."""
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
    if not start:
        raise InputError(f"{archive} is empty, not an sdist", fix=_DOWNLOAD_AGAIN)
    if start.lstrip().startswith(b"<"):
        raise InputError(f"{archive} is a web page, not an sdist", fix=_DOWNLOAD_AGAIN)
    raise InputError(f"{archive} is not an sdist", fix="name a project directory, or a .tar.gz or .zip sdist")


def _tar_members(archive: Path) -> Generator[SdistMember, None, None]:
    """Yield the members of a tar archive, which may be compressed."""

    def open_file(info: tarfile.TarInfo) -> IO[bytes]:
        """Open a member for reading. One with no content, such as a folder, reads as empty."""
        return tar.extractfile(info) or io.BytesIO()

    with tarfile.open(archive) as tar:
        for info in tar:
            yield SdistMember(
                name=info.name,
                kind=_tar_kind(info),
                size=info.size,
                mode=info.mode,
                mtime=info.mtime,
                target=info.linkname,
                open=partial(open_file, info),
            )
        # tarfile stops silently at a damaged header. Reading to the end of the stream checks its checksum.
        if tar.fileobj and len(tar.fileobj.read(_LONGEST_TRAILER)) == _LONGEST_TRAILER:
            raise tarfile.ReadError("data follows the last member")


def _tar_kind(info: tarfile.TarInfo) -> _MemberKind:
    """Return what kind of file a tar member is."""
    if info.isfile():
        return "file"
    if info.isdir():
        return "folder"
    if info.issym():
        return "symlink"
    if info.islnk():
        return "hardlink"
    return "special"


def _zip_members(archive: Path) -> Generator[SdistMember, None, None]:
    """Yield the members of a ZIP archive."""
    size = archive.stat().st_size
    with zipfile.ZipFile(archive) as file:
        for info in file.infolist():
            if not 0 <= info.header_offset < size:  # zipfile would seek there, and raise a disk's error
                raise zipfile.BadZipFile("a member lies outside the file")
            if info.flag_bits & 1:
                raise InputError(f"{archive} is encrypted", fix="unpack it yourself, and name the directory")
            if not info.filename:
                raise zipfile.BadZipFile("a member has no name")
            yield _zip_member(file, info)


def _zip_member(file: zipfile.ZipFile, info: zipfile.ZipInfo) -> SdistMember:
    """Return one entry of a ZIP archive as a member."""
    # A ZIP names no time zone, and may hold month 0. UTC gives every machine the same date.
    year, month, *rest = info.date_time
    mtime = calendar.timegm((year, min(max(month, 1), 12), *rest))
    mode = info.external_attr >> 16
    kind: _MemberKind = "folder" if info.is_dir() else "file"
    target = ""
    if stat.S_ISLNK(mode):
        kind = "symlink"
        with file.open(info) as link:
            target = os.fsdecode(link.read(_LONGEST_LINK))
    return SdistMember(
        name=info.filename,
        kind=kind,
        size=info.file_size if kind == "file" else 0,
        mode=mode,
        mtime=mtime,
        target=target,
        open=partial(file.open, info),
    )


def _unsafe_error(archive: Path, name: str, fault: str) -> InputError:
    """Return the error for a member that is not safe to unpack. `fault` continues the member's name."""
    return InputError(
        f"{archive} is not safe to unpack: {name!r} {fault}",
        fix="get a sound copy, or unpack it yourself and name the directory",
    )


def _too_large_error(archive: Path) -> InputError:
    """Return the error for an sdist that has too many members or unpacks to too many bytes."""
    return InputError(
        f"{archive} is past the limits for an sdist ({MAX_MEMBERS:,} members; {MAX_UNPACKED_BYTES >> 30} GiB "
        f"or {MAX_RATIO} times its own size, unpacked)",
        fix="if you trust it, unpack it yourself and name the directory",
    )
