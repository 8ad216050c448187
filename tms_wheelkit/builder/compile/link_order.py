"""Write the linker script for --prioritized-text, which puts chosen functions at the start of `.text`."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from tms_wheelkit.errors import ToolError

# With these arguments, the target's `ld` prints its default script for shared libraries.
DEFAULT_SCRIPT_ARGUMENTS = ("-shared", "-z", "relro", "--verbose")
# gcc puts a function into one of these sections, by how often it guesses that the function runs.
_ENTRY_SECTION_PREFIXES = (".text.", ".text.hot.", ".text.startup.")
_COLD_SECTION_PREFIXES = (".text.unlikely.",)
_SCRIPT_FILE = "prioritized-text.ld"
_SPECS_FILE = "prioritized-text.specs"
# The script is used only for shared libraries, since it would break CMake's test programs, and only with GNU ld.
# With -dT, unlike -T, a project's own script still wins. ld finds the script through -L.
_SPECS = f"*link:\n+ -z max-page-size=0x10000 %{{fuse-ld=gold|fuse-ld=lld|fuse-ld=mold:;shared:-dT {_SCRIPT_FILE}}}\n\n"


def write_link_order(
    symbols: Sequence[str], linker_output: str, folder: Path, seen_as: PurePath | None = None
) -> list[str]:
    """Write a linker script that puts these functions first, and return the gcc flags that use it.

    `linker_output` is what the target's `ld` printed for `DEFAULT_SCRIPT_ARGUMENTS`. `seen_as` is the path
    at which gcc will see `folder`, if that differs.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _SCRIPT_FILE).write_text(linker_script(symbols, linker_output), "utf-8")
    (folder / _SPECS_FILE).write_text(_SPECS, "utf-8")
    seen_as = seen_as or folder
    return ["-ffunction-sections", f"-L{seen_as}", f"-specs={seen_as / _SPECS_FILE}"]


def linker_script(symbols: Sequence[str], linker_output: str) -> str:
    """Return ld's default script, with the sections of these functions added at the start of `.text`."""
    parts = re.split(r"^={10,}\s*$", linker_output, flags=re.MULTILINE)
    script = parts[1] if len(parts) > 2 else ""
    text_start = re.search(r"^\s*\.text\s*:[^{]*\{[^\n]*\n", script, flags=re.MULTILINE)
    if not text_start:
        raise ToolError(
            "the target's linker printed no default script with a .text section",
            fix="prioritized text needs GNU ld: use an image that has it, or --backend toolchain",
        )

    # Each function gets its own patterns, because ld does not order the sections that one pattern matches.
    patterns = []
    for symbol in symbols:
        # No function's name has other characters, and ld would read them as script syntax.
        if re.fullmatch(r"[\w.$]+", symbol):
            patterns.append(_input_pattern(symbol, _ENTRY_SECTION_PREFIXES))
            patterns.append(_input_pattern(symbol, _COLD_SECTION_PREFIXES))  # it must follow the entry
    return script[: text_start.end()] + "".join(patterns) + script[text_start.end() :]


def _input_pattern(symbol: str, prefixes: Sequence[str]) -> str:
    """Return the line of a linker script that matches a function's sections with these prefixes."""
    names = [symbol]
    if symbol.startswith("_Z"):
        # C++'s complete constructor (C1) and destructor (D1) are mostly aliases, in the section of C2 and D2.
        for match in re.finditer(r"(?<=[CD])1(?=[BEI])", symbol):
            names.append(f"{symbol[: match.start()]}2{symbol[match.end() :]}")
    sections = []
    for name in names:
        sections += [f'"{prefix}{name}"' for prefix in prefixes]
    return f"    *({' '.join(sections)})\n"
