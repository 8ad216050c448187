"""Read a library's exports from its first bytes, without the dynamic section, which may be gigabytes further on."""

import struct
from contextlib import suppress

from tms_wheelkit.elf.dynamic import DynamicSection, DynamicTag, SymbolTable, gnu_hash_chain
from tms_wheelkit.elf.image import PT_NOTE, BytesSource, ElfImage, MalformedFileError, page_up

_TABLE_ALIGNMENT = 8
_SYMBOL_SIZE = 24


def leading_exports(head: bytes) -> frozenset[str] | None:
    """Return a library's exports from its first bytes, or None unless its tables are where GNU ld puts them.

    GNU ld writes the headers, any notes, an optional SysV hash table, the GNU one, the symbols, and their names.
    """
    with suppress(MalformedFileError, struct.error):
        image = ElfImage(BytesSource(head))
        header = image.header
        headers_end = header.program_offset + header.program_count * header.program_entry_size
        notes = [note for kind, _, note in image.program_headers if kind == PT_NOTE]
        notes_end = max((note.address + note.file_size for note in notes), default=headers_end)
        first_table = page_up(notes_end, _TABLE_ALIGNMENT)
        # If the first table is a SysV hash table, the GNU one follows it.
        buckets, chains = image.layout("II").unpack(image.table(first_table, 8, "hash table"))
        second_table = page_up(first_table + 4 * (2 + buckets + chains), _TABLE_ALIGNMENT)
        for address in (first_table, second_table):
            with suppress(MalformedFileError):
                return _exports(image, address)
    return None


def _exports(image: ElfImage, hash_table: int) -> frozenset[str]:
    """Return the exports, assuming that the GNU hash table is at this address and the other tables follow it.

    Raise MalformedFileError if the names do not match the table's hashes, which shows that the guess was wrong.
    """
    first, hashes, end = gnu_hash_chain(image, hash_table)
    symbols = page_up(end, _TABLE_ALIGNMENT)
    names = symbols + _SYMBOL_SIZE * (first + len(hashes))
    dynamic = DynamicSection(
        image, [(DynamicTag.GNU_HASH, hash_table), (DynamicTag.SYMTAB, symbols), (DynamicTag.STRTAB, names)]
    )
    exports = SymbolTable(dynamic).symbols([]).exports
    # The lowest bit of a stored hash marks the end of a chain, so it is ignored.
    if not exports or {_gnu_hash(name) | 1 for name in exports} != {each | 1 for each in hashes}:
        raise MalformedFileError("has its tables elsewhere")
    return exports


def _gnu_hash(name: str) -> int:
    """Return a symbol name's hash as a GNU hash table stores it."""
    value = 5381
    for byte in name.encode():
        value = (33 * value + byte) & 0xFFFFFFFF
    return value
