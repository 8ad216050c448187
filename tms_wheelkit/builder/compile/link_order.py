"""Prioritized text: the linker script and flags that put chosen functions at the start of `.text`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from tms_wheelkit.errors import ToolError

# Given these, the target's `ld` prints its default script for shared libraries.
DEFAULT_SCRIPT_ARGUMENTS = ("-shared", "-z", "relro", "--verbose")
# gcc moves a function to one of these by what it guesses of its use. Its cold part must follow its entry.
_SECTION_PREFIXES = ((".text.", ".text.hot.", ".text.startup."), (".text.unlikely.",))
_SCRIPT = "prioritized-text.ld"
_SPECS = "prioritized-text.specs"
# The script is for shared libraries only (it would break CMake's test programs), and only GNU ld reads it.
# With -dT, unlike -T, a project's own script still wins. ld finds it through -L.
_SPECS_TEXT = (
    f"*link:\n+ -z max-page-size=0x10000 %{{fuse-ld=gold|fuse-ld=lld|fuse-ld=mold:;shared:-dT {_SCRIPT}}}\n\n"
)


def write_link_order(
    symbols: Sequence[str], linker_output: str, folder: Path, seen_as: PurePath | None = None
) -> list[str]:
    """Write the script into `folder`, which gcc will see at `seen_as` if that is given. Return gcc's flags.

    `linker_output` is what the target's `ld` printed for `DEFAULT_SCRIPT_ARGUMENTS`.
    """
    place = seen_as or folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _SCRIPT).write_text(linker_script(symbols, linker_output), "utf-8")
    (folder / _SPECS).write_text(_SPECS_TEXT, "utf-8")
    return ["-ffunction-sections", f"-L{place}", f"-specs={place / _SPECS}"]


def linker_script(symbols: Sequence[str], linker_output: str) -> str:
    """The default script, with one input pattern per symbol: a shared pattern would lose their order."""
    parts = re.split(r"^={10,}\s*$", linker_output, flags=re.MULTILINE)
    script = parts[1] if len(parts) > 2 else ""
    opening = re.search(r"^\s*\.text\s*:[^{]*\{[^\n]*\n", script, flags=re.MULTILINE)
    if not opening:
        raise ToolError(
            "the target's linker printed no default script with a .text section",
            fix="prioritized text needs GNU ld: use an image that has it, or --backend toolchain",
        )
    # A name with other characters is no function's, and would be read as script syntax.
    names = (symbol for symbol in symbols if re.fullmatch(r"[\w.$]+", symbol))
    patterns = "".join(
        f"    *({' '.join(_sections_of(name, prefixes))})\n"
        for name in names
        for prefixes in _SECTION_PREFIXES
    )
    return script[: opening.end()] + patterns + script[opening.end() :]


def _sections_of(symbol: str, prefixes: Sequence[str]) -> Iterator[str]:
    # C++'s complete constructor (C1) and destructor (D1) are mostly aliases, in the section of C2 and D2.
    variants = re.finditer(r"(?<=[CD])1(?=[BEI])", symbol) if symbol.startswith("_Z") else ()
    for name in (symbol, *(f"{symbol[: found.start()]}2{symbol[found.end() :]}" for found in variants)):
        yield from (f'"{prefix}{name}"' for prefix in prefixes)
