"""Find out why the loader would reject an ELF file, or would crash on it.

Each defect is a message that continues a sentence starting with the file's name.
"""

from collections.abc import Iterator

from tms_wheelkit.elf.dynamic import DynamicSection, DynamicTag
from tms_wheelkit.elf.facts import Segment
from tms_wheelkit.elf.image import (
    ET_DYN,
    PF_W,
    PF_X,
    PT_INTERP,
    PT_LOAD,
    SMALL_PAGE,
    ElfImage,
    MemoryMap,
    page_up,
)

ADDRESS_SPACE = 1 << 48
_SYSTEM_V, _GNU, _ARM_EABI = 0, 3, 64  # values of the OS ABI in the ELF header
_NEWEST_GNU_ABI = 3
# ld.so adds the load address to these entries in place.
_RELOCATED_TAGS = (
    DynamicTag.HASH,
    DynamicTag.PLTGOT,
    DynamicTag.STRTAB,
    DynamicTag.SYMTAB,
    DynamicTag.RELA,
    DynamicTag.JMPREL,
    DynamicTag.VERSYM,
    DynamicTag.GNU_HASH,
)
_DF_TEXTREL = 4
_WITHOUT_PERMISSION = {PF_W: "read-only", PF_X: "not executable"}


def header_defects(image: ElfImage, *, is_library: bool) -> Iterator[str]:
    """Yield the defects in a file's ELF header and its PT_LOAD segments.

    A program is held to fewer rules, since the kernel maps it and checks less than ld.so does.
    """
    if is_library:
        yield from _identity_defects(image)
    loads = image.loads
    if not loads:
        yield "has no segment to load"
        return
    for load in loads:
        defect = _segment_defect(load, image.source.size, is_library)
        if defect:
            yield defect
            break
    # The loader reserves the span from the first segment to the last, and maps the others over it in any order.
    starts = [load.address - load.address % SMALL_PAGE for load in loads]
    ends = [page_up(load.address + load.memory_size) for load in loads]
    is_in_span = starts[0] == min(starts) and ends[-1] == max(ends)
    if image.header.type == ET_DYN and not is_in_span:
        yield "has PT_LOAD segments that are not in order of address"


def _identity_defects(image: ElfImage) -> Iterator[str]:
    """Yield the defects in the ELF version, the OS ABI and the padding of a library's header."""
    version, system, abi_version = image.ident[6:9]
    if version != 1 or image.header.version != 1:
        yield "has an unknown ELF version"
    newest_abi = _NEWEST_GNU_ABI if system == _GNU else 0
    if system not in (_SYSTEM_V, _GNU) and (system, image.machine) != (_ARM_EABI, "armv7l"):
        yield f"is marked for another operating system (OS ABI {system})"
    elif abi_version > newest_abi:
        yield f"has the unknown ABI version {abi_version}"
    if any(image.ident[9:]):
        yield "has nonzero padding in its ELF header"


def _segment_defect(load: Segment, file_size: int, is_library: bool) -> str | None:
    """Return why a PT_LOAD segment cannot be mapped, or None if it can."""
    where = f"a segment (offset {load.offset:#x}, address {load.address:#x})"
    if load.file_size and load.offset + load.file_size > file_size:
        return f"is cut short: {where} ends {load.offset + load.file_size - file_size:,} bytes past the file"
    if load.memory_size >= ADDRESS_SPACE:
        return f"has {where} that is larger than the address space"
    if not is_library and load.file_size > load.memory_size:
        return f"has {where} that is larger in the file than in memory"
    if (load.address - load.offset) % SMALL_PAGE and (is_library or load.file_size):
        return f"has {where} whose offset and address differ by a fraction of a page"
    if is_library and load.align % SMALL_PAGE:
        return f"has {where} aligned to {load.align:#x}, not to pages, which glibc before 2.35 rejects"
    if is_library and (load.address - load.offset) & (load.align - 1):
        return (
            f"has {where} that breaks its own alignment of {load.align:#x}, which glibc before 2.35 rejects"
        )
    return None


def access_defect(dynamic: DynamicSection, address: int, page: int) -> str | None:
    """Return why the loader would crash with pages of this size, or None if it would not.

    It crashes if segments overlap so that it cannot write or run what it must. `address` is the address of the
    dynamic section.
    """
    image = dynamic.image
    if image.machine not in ("aarch64", "x86_64"):
        return None
    memory = MemoryMap(image, page)
    for used_address, permission, what in _accesses(dynamic, address, memory):
        mapping = memory.at(used_address)
        if mapping is None:
            continue
        if permission and not mapping.flags & permission:
            return f"has its {what} in a page that its segments leave {_WITHOUT_PERMISSION[permission]}"
        usual = image.memory.at(used_address)  # with small pages
        if usual and usual.shift is not None and mapping.shift != usual.shift:
            return f"has its {what} in a page that a later segment replaces"
    return None


def _accesses(dynamic: DynamicSection, address: int, memory: MemoryMap) -> Iterator[tuple[int, int, str]]:
    """Yield each address that loading is sure to use, the permission it needs (0 to read), and its name."""
    image, tags = dynamic.image, dynamic.tags
    is_program = image.find(PT_INTERP) is not None
    for index, (tag, value) in enumerate(dynamic.entries):
        is_relocated = tag in _RELOCATED_TAGS and image.header.type == ET_DYN
        is_written = is_relocated or (tag == DynamicTag.DEBUG and is_program)
        value_address = address + 16 * index + 8  # an entry is a tag and a value, of 8 bytes each
        yield value_address, PF_W if is_written else 0, "dynamic section"
        if tag in (DynamicTag.STRTAB, DynamicTag.SYMTAB):
            yield value, 0, "symbols"
        elif tag in (DynamicTag.INIT, DynamicTag.FINI):
            yield value, PF_X, "start-up or exit code"
    if is_program and DynamicTag.DEBUG in tags:
        yield image.header.entry, PF_X, "start-up code"
    # For text relocations, the loader itself makes the pages writable.
    has_text_relocations = DynamicTag.TEXTREL in tags or tags.get(DynamicTag.FLAGS, 0) & _DF_TEXTREL
    # There may be a million relocations, so they are read only if the layout is suspect.
    if not has_text_relocations and _may_cover_data(image, memory):
        one_per_page = {row[0] // SMALL_PAGE: row[0] for row in dynamic.relocations() if row[1]}
        for relocated in one_per_page.values():
            yield relocated, PF_W, "relocated data"


def _may_cover_data(image: ElfImage, memory: MemoryMap) -> bool:
    """Return whether the segments' layout may leave data unwritable, so that the relocations must be checked.

    It may if read-only memory follows the start of the writable data, or another segment covers that data's end.
    """
    writable = [load for kind, flags, load in image.program_headers if kind == PT_LOAD and flags & PF_W]
    start = min((load.address for load in writable), default=0)
    if any(mapping.end > start and not mapping.flags & PF_W for mapping in memory.mappings):
        return True
    for load in writable:
        at_end = memory.at(load.address + load.file_size - 1)
        if at_end and at_end.shift != load.offset - load.address:
            return True
    return False
