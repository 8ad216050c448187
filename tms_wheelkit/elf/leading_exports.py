"""A library's exports from its first bytes, without the dynamic section, which may lie gigabytes further on."""

import struct
from contextlib import suppress

from tms_wheelkit.elf.dynamic import Dynamic, SymbolTable, Tag, gnu_hash_chain
from tms_wheelkit.elf.image import PT_NOTE, BytesSource, Image, MalformedError


def leading_exports(head: bytes) -> frozenset[str] | None:
    """Return the exports of a library whose tables lie where GNU ld puts them. None for any other file.

    That is after the headers and any notes: an optional SysV hash table, the GNU one, the symbols, and their names.
    """
    with suppress(MalformedError, struct.error):
        image = Image(BytesSource(head))
        notes = [note for kind, _, note in image.program_headers if kind == PT_NOTE]
        headers_end = (
            image.header.program_offset + image.header.program_count * image.header.program_entry_size
        )
        start = _aligned(max((note.address + note.file_size for note in notes), default=headers_end))
        buckets, chains = image.layout("II").unpack(image.table(start, 8, "hash table"))
        for address in (start, _aligned(start + 4 * (2 + buckets + chains))):
            with suppress(MalformedError):
                return _exports(image, address)
    return None


def _exports(image: Image, hash_table: int) -> frozenset[str]:
    """Read the tables as if they lay there. The hash of every name proves that they do."""
    first, hashes, end = gnu_hash_chain(image, hash_table)
    symbols = _aligned(end)
    names = symbols + 24 * (first + len(hashes))
    dynamic = Dynamic(image, [(Tag.GNU_HASH, hash_table), (Tag.SYMTAB, symbols), (Tag.STRTAB, names)])
    exports = SymbolTable(dynamic).symbols([]).exports
    if not exports or {_gnu_hash(name) | 1 for name in exports} != {each | 1 for each in hashes}:
        raise MalformedError("has its tables elsewhere")
    return exports


def _aligned(address: int) -> int:
    return address + -address % 8


def _gnu_hash(name: str) -> int:
    value = 5381
    for byte in name.encode():
        value = (33 * value + byte) & 0xFFFFFFFF
    return value
