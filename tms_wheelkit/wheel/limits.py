"""The size limits for a wheel (docs/reference/limits.md), and the errors for a file that is not a wheel."""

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
_TAR_MAGIC = slice(257, 262)
# How other kinds of file start, in lower case, with the message and the fix for each.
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
    """Return the error for a wheel that exceeds a limit. `what` continues a sentence after its path."""
    return InputError(
        f"{path} {what}, over the limit of {limit}",
        fix="check that it is the file you meant; if so, split it into several wheels",
    )


def check_unpacked_size(path: Path, size: int, unpacked: int) -> None:
    """Check that a wheel of `size` bytes does not unpack to too many bytes, or by too high a ratio.

    The stated sizes can be trusted here, since no member is ever inflated past its stated size.
    """
    if unpacked > MAX_UNPACKED_SIZE:
        raise past_limit(
            path, f"unpacks to {unpacked / (1 << 30):,.1f} GiB", f"{MAX_UNPACKED_SIZE >> 30} GiB"
        )
    if unpacked > max(RATIO_APPLIES_ABOVE, MAX_RATIO * size):
        what = f"unpacks to {unpacked / (1 << 30):,.1f} GiB, a compression ratio of {unpacked // size:,}"
        raise past_limit(path, what, str(MAX_RATIO))


def check_is_file(path: Path) -> int:
    """Check that a path is a regular file, and return its size. Opening a pipe could wait for ever."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
        raise InputError(f"{path} is {kind}, not a wheel", fix="name a .whl file")
    return status.st_size


def not_a_zip(path: Path, start: bytes) -> InputError:
    """Return the error for a file that is not a ZIP archive. Its first bytes tell what it is instead."""
    if not start:
        return InputError(f"{path} is empty", fix=FETCH_AGAIN)
    if start[_TAR_MAGIC] == b"ustar":
        return InputError(f"{path} is a tar archive such as an sdist, not a wheel", fix=BUILD_A_WHEEL)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for prefixes, what, fix in _KNOWN_STARTS:
        if text.startswith(prefixes):
            return InputError(f"{path} {what}", fix=fix)
    return InputError(
        f"{path} is not a ZIP archive, so not a wheel (it starts {start[:24]!r})", fix=FETCH_AGAIN
    )


def corrupt(path: Path, cause: str) -> InputError:
    """Return the error for a ZIP archive whose structure is broken."""
    return InputError(f"{path} is a corrupt ZIP archive: {cause}", fix=FETCH_AGAIN)


def unreadable(path: Path, error: OSError) -> InputError:
    """Return the error for a wheel that the operating system cannot open or read."""
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist", fix="check the path")
    return InputError(
        f"{path} cannot be read: {error.strerror or error}", fix="check the path and its permissions"
    )
