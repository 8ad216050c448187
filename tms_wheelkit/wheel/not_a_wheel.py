"""Errors that say what a file is, when it is not a wheel."""

import stat
from pathlib import Path

from tms_wheelkit.errors import InputError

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


def check_is_file(path: Path) -> int:
    """Its size. A pipe is refused unopened, since opening one can wait for ever."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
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
