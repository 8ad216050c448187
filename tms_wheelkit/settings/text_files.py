"""Read text files that users wrote, whichever editor or system saved them."""

import codecs
import re
from pathlib import Path

from tms_wheelkit.errors import SettingsError

_MAX_FILE_SIZE = 64 * 2**20


def read_text_file(path: Path, what: str) -> str:
    """Return a file's text with Unix line endings. `what` describes the file in error messages.

    The file may be UTF-8, or UTF-16 with a byte order mark.
    """
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {what} {path}: {error.strerror}", fix="check the path") from None
    if len(data) > _MAX_FILE_SIZE:
        raise SettingsError(f"{what} {path} is over 64 MiB", fix="check that it is the right file")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{what} {path} is not UTF-8 on line {line}", fix="save it as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{what} {path} is not UTF-8 text", fix="save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_symbol_list(path: Path) -> tuple[str, ...]:
    """Return the linker symbols in a file, in order and without repeats. `#` and `//` start comments."""
    symbols: dict[str, None] = {}
    for number, line in enumerate(read_text_file(path, "the symbol list").split("\n"), 1):
        symbol = re.split("#|//", line)[0].strip()
        if not symbol:
            continue
        # The names go into a linker script, which would read any other character as syntax.
        if not re.fullmatch(r"[A-Za-z_$][\w.$]*", symbol, re.ASCII):
            raise SettingsError(
                f"{path}:{number}: {symbol[:80]!r} is not a linker symbol",
                fix="write one mangled name per line, as nm prints them without -C",
            )
        symbols[symbol] = None
    if not symbols:
        raise SettingsError(f"the symbol list {path} is empty", fix="write one symbol per line")
    return tuple(symbols)
