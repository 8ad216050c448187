"""Whether the loader can write and run what it has to, once all of a file's segments are mapped."""

from collections.abc import Iterator

from tms_wheelkit.elf.dynamic import Dynamic, Tag
from tms_wheelkit.elf.image import ET_DYN, PF_W, PF_X, PT_INTERP, PT_LOAD, SMALL_PAGE, Image, Memory

# ld.so adds the load address to these entries in place.
_ADJUSTED = (Tag.HASH, Tag.PLTGOT, Tag.STRTAB, Tag.SYMTAB, Tag.RELA, Tag.JMPREL, Tag.VERSYM, Tag.GNU_HASH)
_DF_TEXTREL = 4
_LOST = {PF_W: "read-only", PF_X: "not executable"}


def access_defect(dynamic: Dynamic, address: int, page: int) -> str | None:
    """Return why the file crashes the loader with pages of this size. `address` is its dynamic section's."""
    image = dynamic.image
    if image.machine not in ("aarch64", "x86_64"):
        return None
    memory = Memory(image, page)
    for place, flag, what in _accesses(dynamic, address, memory):
        mapping, usual = memory.at(place), image.memory.at(place)
        if mapping and flag and not mapping.flags & flag:
            return f"has its {what} in a page that its segments leave {_LOST[flag]}"
        if mapping and usual and usual.shift is not None and mapping.shift != usual.shift:
            return f"has its {what} in a page that a later segment replaces"
    return None


def _accesses(dynamic: Dynamic, address: int, memory: Memory) -> Iterator[tuple[int, int, str]]:
    """Yield the addresses that are surely used, each with the permission that it takes and its name."""
    image, tags = dynamic.image, dynamic.tags
    is_program = image.find(PT_INTERP) is not None
    for index, (tag, value) in enumerate(dynamic.entries):
        is_written = (tag == Tag.DEBUG and is_program) or (tag in _ADJUSTED and image.header.type == ET_DYN)
        yield address + 16 * index + 8, PF_W if is_written else 0, "dynamic section"
        if tag in (Tag.STRTAB, Tag.SYMTAB):
            yield value, 0, "symbols"
        elif tag in (Tag.INIT, Tag.FINI):
            yield value, PF_X, "start-up or exit code"
    if is_program and Tag.DEBUG in tags:
        yield image.header.entry, PF_X, "start-up code"
    unlocks_pages = Tag.TEXTREL in tags or tags.get(Tag.FLAGS, 0) & _DF_TEXTREL
    if not unlocks_pages and _may_hide_data(image, memory):  # else reading a million of them is in vain
        by_page = {row[0] // SMALL_PAGE: row[0] for row in dynamic.relocations() if row[1]}
        yield from ((place, PF_W, "relocated data") for place in by_page.values())


def _may_hide_data(image: Image, memory: Memory) -> bool:
    """Tell whether anything read-only follows the start of the data, or a segment takes over another's end."""
    data = [load for kind, flags, load in image.program_headers if kind == PT_LOAD and flags & PF_W]
    start = min((load.address for load in data), default=0)
    if any(mapping.end > start and not mapping.flags & PF_W for mapping in memory.mappings):
        return True
    ends = ((load, memory.at(load.address + load.file_size - 1)) for load in data)
    return any(mapping and mapping.shift != load.offset - load.address for load, mapping in ends)
