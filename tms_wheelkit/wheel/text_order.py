"""Whether prioritized text took effect, read from the linked files themselves."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import extract_member

_SYMBOL = struct.Struct("<IBxHQ8x")  # of Elf64_Sym: name, info, section, address
_FUNCTION_TYPES = (2, 10)  # STT_FUNC, STT_GNU_IFUNC
_ENTRY_PADDING = 32  # bytes that patchable entries may put before a function


@dataclass(frozen=True, kw_only=True)
class FileOrder:
    file: str
    found: tuple[str, ...]  # the listed symbols that it defines, in the list's order
    fault: str | None  # None where they lead .text in order; else a clause such as "b lies before a"


@dataclass(frozen=True, kw_only=True)
class TextOrder:
    files: tuple[FileOrder, ...]  # those that define a listed symbol
    not_found: tuple[str, ...]  # listed, but a function in no file: misspelt, inlined, or hidden by stripping
    stripped: tuple[str, ...]  # files in which only exported functions can be seen


class _Text(NamedTuple):
    start: int
    functions: list[tuple[int, str]]  # by address
    stripped: bool


def text_order(inventory: Inventory, symbols: Sequence[str]) -> TextOrder:
    files: list[FileOrder] = []
    stripped: list[str] = []
    for name, text in _texts(inventory):
        defined = {function for _, function in text.functions}
        if found := tuple(symbol for symbol in symbols if symbol in defined):
            files.append(FileOrder(file=name, found=found, fault=_fault(text, found, symbols[0])))
        if text.stripped:
            stripped.append(name)
    seen = {symbol for file in files for symbol in file.found}
    not_found = tuple(symbol for symbol in symbols if symbol not in seen)
    return TextOrder(files=tuple(files), not_found=not_found, stripped=tuple(stripped))


def _fault(text: _Text, found: Sequence[str], first_listed: str) -> str | None:
    rank = {symbol: position for position, symbol in enumerate(found)}
    # Aliases share an address, which the first listed of them decides.
    ranks: dict[int, int] = {}
    for address, name in text.functions:
        if name in rank:
            ranks[address] = min(rank[name], ranks.get(address, len(found)))
    for earlier, later in pairwise(ranks.values()):
        if earlier > later:
            return f"{found[earlier]} lies before {found[later]}, against the list's order"
    last = max(ranks)
    for address, name in text.functions:
        is_part = (
            name.partition(".cold")[0] in rank or name.endswith("_veneer") or name.startswith("e843419@")
        )
        if address < last and address not in ranks and not is_part:
            return f"{name}, which is not listed, lies before {found[ranks[last]]}"
    # Stripping hides what lies between, but nothing may come before the list's first.
    if found[0] == first_listed and (gap := min(ranks) - text.start) > _ENTRY_PADDING:
        return f"{first_listed} lies {gap:,} bytes into .text, not at its start"
    return None


def _texts(inventory: Inventory) -> Iterator[tuple[str, _Text]]:
    # The symbol table is at a file's end and its strings after it, so this needs a file to seek in.
    with cache.scratch("text-order") as folder:
        for member in inventory.members:
            if member.elf and member.elf.is_dynamic and not member.elf.defects:
                extract_member(inventory, member, folder / "elf")
                text = _read_text(folder / "elf")
                (folder / "elf").unlink()
                if text:
                    yield member.name, text


def _read_text(path: Path) -> _Text | None:
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    # The loader needs no section headers, so a file that loads can have none, or broken ones.
    with path.open("rb") as file, suppress(ELFError, struct.error, ValueError, OverflowError, MemoryError):
        elf = ELFFile(file)
        index = elf.get_section_index(".text")
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if index is None or table is None or elf.elfclass != 64 or not elf.little_endian:
            return None
        names = elf.get_section(table["sh_link"]).data()
        functions = sorted(
            (address, names[name : names.index(0, name)].partition(b"@@")[0].decode("utf-8", "replace"))
            for name, info, section, address in _SYMBOL.iter_unpack(table.data())
            if section == index and info & 0xF in _FUNCTION_TYPES
        )
        return _Text(elf.get_section(index)["sh_addr"], functions, table.name != ".symtab")
    return None
