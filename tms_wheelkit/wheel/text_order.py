"""Check in a wheel's ELF files that the linker put the prioritized functions first in .text, in order."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tms_wheelkit import cache
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import extract_member

_SYMBOL = struct.Struct("<IBxHQ8x")  # of Elf64_Sym: name, info, section, address
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_ENTRY_PADDING = 32  # bytes that patchable entries may put before a function


@dataclass(frozen=True, kw_only=True)
class FileOrder:
    """Which of the functions that should come first in .text one file defines, and whether they do so in order."""

    file: str
    found: tuple[str, ...]  # the listed symbols that it defines, in the list's order
    fault: str | None  # None if they lead .text in order, or else a clause such as "b lies before a"


@dataclass(frozen=True, kw_only=True)
class TextOrder:
    """Where the functions that should come first in .text are, and how they are ordered, in all of a wheel's files."""

    files: tuple[FileOrder, ...]  # those that define a listed symbol
    not_found: tuple[str, ...]  # listed, but a function in no file: misspelt, inlined, or hidden by stripping
    stripped: tuple[str, ...]  # files in which only exported functions can be seen


class _TextSection(NamedTuple):
    """The address of a file's .text section, and the functions in it."""

    start: int
    functions: list[tuple[int, str]]  # the address and name of each, sorted
    stripped: bool


def text_order(inventory: Inventory, symbols: Sequence[str]) -> TextOrder:
    """Return where the wheel's files define these functions, and whether they lead .text in this order."""
    files: list[FileOrder] = []
    stripped: list[str] = []
    seen: set[str] = set()
    for name, text in _text_sections(inventory):
        defined = {function for _, function in text.functions}
        found = tuple(symbol for symbol in symbols if symbol in defined)
        if found:
            files.append(FileOrder(file=name, found=found, fault=_order_fault(text, found, symbols[0])))
        seen.update(found)
        if text.stripped:
            stripped.append(name)
    not_found = tuple(symbol for symbol in symbols if symbol not in seen)
    return TextOrder(files=tuple(files), not_found=not_found, stripped=tuple(stripped))


def _order_fault(text: _TextSection, found: Sequence[str], first_listed: str) -> str | None:
    """Return why the functions in `found` do not lead .text in that order, or None if they do."""
    rank = {symbol: position for position, symbol in enumerate(found)}
    # Aliases share an address, which gets the rank of the alias that is listed first.
    rank_at: dict[int, int] = {}
    for address, name in text.functions:
        if name in rank:
            rank_at[address] = min(rank[name], rank_at.get(address, len(found)))
    for earlier, later in pairwise(rank_at.values()):
        if earlier > later:
            return f"{found[earlier]} lies before {found[later]}, against the list's order"
    last = max(rank_at)
    for address, name in text.functions:
        is_cold_part = name.partition(".cold")[0] in rank
        is_linker_stub = name.endswith("_veneer") or name.startswith("e843419@")
        if address < last and address not in rank_at and not is_cold_part and not is_linker_stub:
            return f"{name}, which is not listed, lies before {found[rank_at[last]]}"
    # Stripping hides the functions in between, but a gap before the list's first function still shows.
    gap = min(rank_at) - text.start
    if found[0] == first_listed and gap > _ENTRY_PADDING:
        return f"{first_listed} lies {gap:,} bytes into .text, not at its start"
    return None


def _text_sections(inventory: Inventory) -> Iterator[tuple[str, _TextSection]]:
    """Yield the name and the .text section of each ELF file in the wheel that the loader can load."""
    # The symbol table is at a file's end and its strings after it, so this needs a file to seek in.
    with cache.scratch("text-order") as folder:
        for member in inventory.members:
            if member.elf and member.elf.is_dynamic and not member.elf.defects:
                extract_member(inventory, member, folder / "elf")
                text = _read_text_section(folder / "elf")
                (folder / "elf").unlink()
                if text:
                    yield member.name, text


def _read_text_section(path: Path) -> _TextSection | None:
    """Return a file's .text section, or None if that or the symbol table cannot be read."""
    # The loader needs no section headers, so a file that loads can have none, or broken ones.
    with path.open("rb") as file, suppress(ELFError, struct.error, ValueError, OverflowError, MemoryError):
        elf = ELFFile(file)
        index = elf.get_section_index(".text")
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if index is None or table is None or elf.elfclass != 64 or not elf.little_endian:
            return None
        names = elf.get_section(table["sh_link"]).data()
        functions = []
        for name_at, info, section, address in _SYMBOL.iter_unpack(table.data()):
            if section == index and info & 0xF in _FUNCTION_TYPES:
                versioned_name = names[name_at : names.index(0, name_at)]
                functions.append((address, versioned_name.partition(b"@@")[0].decode("utf-8", "replace")))
        start = elf.get_section(index)["sh_addr"]
        return _TextSection(start, sorted(functions), stripped=table.name != ".symtab")
    return None
