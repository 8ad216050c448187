"""Text files as editors on any system save them."""

import codecs
from pathlib import Path

from tms_wheelkit.errors import SettingsError

_LARGEST = 64 * 2**20


def read_text_file(path: Path, what: str) -> str:
    """The file's text with Unix line ends, from UTF-8 or, given a BOM, UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {what} {path}: {error.strerror}", fix="check the path") from None
    if len(data) > _LARGEST:
        raise SettingsError(f"{what} {path} is over 64 MiB", fix="check that it is the right file")
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{what} {path} is not UTF-8 on line {line}", fix="save it as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{what} {path} is not UTF-8 text", fix="save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
