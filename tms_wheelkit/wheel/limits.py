"""The largest input that is read (docs/reference/limits.md), and errors that say what a file is when it is no wheel."""

import stat
from pathlib import Path

from tms_wheelkit.errors import InputError

MAX_ENTRIES = 250_000
MAX_DIRECTORY_SIZE = 128 << 20
MAX_UNPACKED_SIZE = 64 << 30
MAX_RATIO = 100
RATIO_APPLIES_ABOVE = 6 << 30
MAX_METADATA_SIZE = 16 << 20  # METADATA and WHEEL
MAX_FIELDS_SIZE = 2 << 20  # the part of either before the description
MAX_RECORD_SIZE = 128 << 20
FETCH_AGAIN = "download or build it again"
BUILD_A_WHEEL = "make a wheel from it with tms-wheelkit build"
_CHECK_ADDRESS = "the download failed: check its address and credentials"
_TAR = slice(257, 262)
_KNOWN_STARTS: tuple[tuple[tuple[bytes, ...], str, str], ...] = (
    ((b"version https://git-lfs",), "is a Git LFS pointer, not the wheel itself", "run git lfs pull"),
    ((b"<!doctype", b"<html", b"<head", b"<body", b"<!--"), "is an HTML page, not a wheel", _CHECK_ADDRESS),
    ((b"<",), "is an XML or HTML document, not a wheel", _CHECK_ADDRESS),
    ((b"{",), "is a JSON document, not a wheel", _CHECK_ADDRESS),
    ((b"\x1f\x8b", b"bzh", b"\xfd7zxz"), "is a compressed file such as an sdist, not a wheel", BUILD_A_WHEEL),
    ((b"\x7felf",), "is an ELF file, not a wheel", "name the wheel that holds it"),
    ((b"pk",), "is cut short: the ZIP directory at its end is missing", FETCH_AGAIN),
)


def past_limit(path: Path, what: str, limit: str) -> InputError:
    return InputError(
        f"{path} {what}, over the limit of {limit}",
        fix="check that it is the file you meant; if so, split it into several wheels",
    )


def check_unpacked_size(path: Path, size: int, unpacked: int) -> None:
    """Stated sizes can be trusted here, since no member is ever inflated past its own."""
    if unpacked > MAX_UNPACKED_SIZE:
        raise past_limit(
            path, f"unpacks to {unpacked / (1 << 30):,.1f} GiB", f"{MAX_UNPACKED_SIZE >> 30} GiB"
        )
    if unpacked > max(RATIO_APPLIES_ABOVE, MAX_RATIO * size):
        what = f"unpacks to {unpacked / (1 << 30):,.1f} GiB, a compression ratio of {unpacked // size:,}"
        raise past_limit(path, what, str(MAX_RATIO))


def check_is_file(path: Path) -> int:
    """Its size. A pipe is refused unopened, since opening one can wait for ever."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise InputError(f"{path} is {kind}, not a wheel", fix="name a .whl file")
    return status.st_size


def not_a_zip(path: Path, start: bytes) -> InputError:
    if not start:
        return InputError(f"{path} is empty", fix=FETCH_AGAIN)
    if start[_TAR] == b"ustar":
        return InputError(f"{path} is a tar archive such as an sdist, not a wheel", fix=BUILD_A_WHEEL)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, what, fix in _KNOWN_STARTS:
        if text.startswith(prefixes):
            return InputError(f"{path} {what}", fix=fix)
    return InputError(
        f"{path} is not a ZIP archive, so not a wheel (it starts {start[:24]!r})", fix=FETCH_AGAIN
    )


def corrupt(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is a corrupt ZIP archive: {cause}", fix=FETCH_AGAIN)


def unreadable(path: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist", fix="check the path")
    return InputError(
        f"{path} cannot be read: {error.strerror or error}", fix="check the path and its permissions"
    )
