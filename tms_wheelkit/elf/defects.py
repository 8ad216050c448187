"""What glibc's loader, or for a program the kernel, rejects in an ELF file's headers."""

from collections.abc import Iterator

from tms_wheelkit.elf.facts import Segment
from tms_wheelkit.elf.image import Image

_SMALLEST_PAGE = 0x1000
_ADDRESS_SPACE = 1 << 48
_SYSTEM_V, _GNU, _ARM_EABI = 0, 3, 64
_NEWEST_GNU_ABI = 3


def header_defects(image: Image, *, is_library: bool) -> Iterator[str]:
    """Each reads on from the file's name. The kernel maps programs, and checks less than ld.so does."""
    if is_library:
        yield from _identity_defects(image)
    loads = image.loads
    if not loads:
        yield "has no segment to load"
        return
    for load in loads:
        if defect := _segment_defect(load, image.source.size, is_library):
            yield defect
            break
    # The span from the first to the last is reserved, and the others are mapped over it in any order.
    if loads[0].address > min(load.address for load in loads) or _end(loads[-1]) < max(map(_end, loads)):
        yield "has PT_LOAD segments that are not in order of address"


def _identity_defects(image: Image) -> Iterator[str]:
    version, system, abi_version = image.ident[6:9]
    if version != 1 or image.header.version != 1:
        yield "has an unknown ELF version"
    if system not in (_SYSTEM_V, _GNU) and (system, image.machine) != (_ARM_EABI, "armv7l"):
        yield f"is marked for another operating system (OS ABI {system})"
    elif abi_version > (_NEWEST_GNU_ABI if system == _GNU else 0):
        yield f"has the unknown ABI version {abi_version}"
    if any(image.ident[9:]):
        yield "has nonzero padding in its ELF header"


def _segment_defect(load: Segment, file_size: int, is_library: bool) -> str | None:
    where = f"a segment (offset {load.offset:#x}, address {load.address:#x})"
    if load.file_size and load.offset + load.file_size > file_size:
        return f"is cut short: {where} ends {load.offset + load.file_size - file_size:,} bytes past the file"
    if load.memory_size >= _ADDRESS_SPACE:
        return f"has {where} that is larger than the address space"
    if not is_library and load.file_size > load.memory_size:
        return f"has {where} that is larger in the file than in memory"
    if (load.address - load.offset) % _SMALLEST_PAGE and (is_library or load.file_size):
        return f"has {where} whose offset and address differ by a fraction of a page"
    if is_library and load.align % _SMALLEST_PAGE:
        return f"has {where} aligned to {load.align:#x}, not to pages, which glibc before 2.35 rejects"
    if is_library and (load.address - load.offset) & (load.align - 1):
        return (
            f"has {where} that breaks its own alignment of {load.align:#x}, which glibc before 2.35 rejects"
        )
    return None


def _end(load: Segment) -> int:
    return load.address + load.memory_size
