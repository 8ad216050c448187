"""The list of symbols behind --prioritized-text."""

import re
from pathlib import Path

from tms_wheelkit.errors import SettingsError
from tms_wheelkit.settings.text_file import read_text_file


def read_symbol_list(path: Path) -> tuple[str, ...]:
    """One linker symbol per line, in order, without repeats. `#` and `//` start comments."""
    symbols: dict[str, None] = {}
    for number, line in enumerate(read_text_file(path, "the symbol list").split("\n"), 1):
        symbol = re.split("#|//", line)[0].strip()
        # Names go into a linker script, where anything else would be syntax.
        if symbol and not re.fullmatch(r"[A-Za-z_$][\w.$]*", symbol, re.ASCII):
            raise SettingsError(
                f"{path}:{number}: {symbol[:80]!r} is not a linker symbol",
                fix="write one mangled name per line, as nm prints them without -C",
            )
        symbols[symbol] = None
    symbols.pop("", None)
    if not symbols:
        raise SettingsError(f"the symbol list {path} is empty", fix="write one symbol per line")
    return tuple(symbols)
