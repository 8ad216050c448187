"""Read an ELF file's facts as ld.so would find them, with what it would reject and what the file may open."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.elf.access import access_defect
from tms_wheelkit.elf.dynamic import Dynamic, SymbolTable, Tag
from tms_wheelkit.elf.facts import Elf, ElfKind, Segment
from tms_wheelkit.elf.image import (
    ACCELERATORS,
    ET_CORE,
    ET_DYN,
    ET_EXEC,
    ET_REL,
    LARGE_PAGE,
    MAGIC,
    PF_W,
    PF_X,
    PT_DYNAMIC,
    PT_GNU_STACK,
    PT_INTERP,
    PT_LOAD,
    SHT_NOBITS,
    SMALL_PAGE,
    BytesSource,
    FileSource,
    Image,
    MalformedError,
    Source,
    page_up,
    pieces,
)

_ADDRESS_SPACE = 1 << 48
_SYSTEM_V, _GNU, _ARM_EABI = 0, 3, 64
_NEWEST_GNU_ABI = 3
# A bare "cu" or "nv" would take in libcurl, libcups and libnvme.
_NAME = re.compile(
    rb"lib(?:cu(?:blas|da|densitymat|dla|dnn|dss|fft|file|inj|obj|pti|rand|solver|sparse|statevec|tensor)"
    rb"|nv(?!me|im|ram)|nccl|npp)[\w-]{0,64}\.so((?:\.\d{1,9}){0,4})\0"
)
_OVERLAP = 256  # more than the longest match
UNKNOWN_MACHINE = "unknown"  # of a file whose ELF header cannot be read
_DF_1_PIE = 0x08000000
_SPOOL_SIZE = 16 << 20
_LONGEST_TAIL = 8 << 20  # of a stream, past its last segment
_EXECUTABLE_STACK_BY_DEFAULT = ("x86_64", "x32", "i686", "armv7l", "s390x")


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
    is_in_span = _start(loads[0]) == min(map(_start, loads)) and _end(loads[-1]) == max(map(_end, loads))
    if image.header.type == ET_DYN and not is_in_span:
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
    if (load.address - load.offset) % SMALL_PAGE and (is_library or load.file_size):
        return f"has {where} whose offset and address differ by a fraction of a page"
    if is_library and load.align % SMALL_PAGE:
        return f"has {where} aligned to {load.align:#x}, not to pages, which glibc before 2.35 rejects"
    if is_library and (load.address - load.offset) & (load.align - 1):
        return (
            f"has {where} that breaks its own alignment of {load.align:#x}, which glibc before 2.35 rejects"
        )
    return None


def _start(load: Segment) -> int:
    return load.address - load.address % SMALL_PAGE


def _end(load: Segment) -> int:
    return page_up(load.address + load.memory_size)


def dlopen_names(dynamic: Dynamic) -> frozenset[str]:
    names = set()
    for offset, size in _string_ranges(dynamic):
        for number, piece in enumerate(pieces(dynamic.image.source, offset, size, _OVERLAP)):
            for match in _NAME.finditer(piece):
                was_seen = number > 0 and match.end() <= _OVERLAP
                if not was_seen and _stands_alone(match):
                    names.add(match[0][:-1].decode())
    return frozenset(names)


def _stands_alone(match: re.Match[bytes]) -> bool:
    before = match.string[max(match.start() - 1, 0) : match.start()]
    if not b" " <= before <= b"~":
        return True
    # Linkers store a string that ends another only once, so "cannot open libcuda.so.1" may be both a
    # message and the name. Without a version, such an ending is nearly always just prose or a path.
    return bool(match[1]) and not before.isalnum()


def _string_ranges(dynamic: Dynamic) -> Iterator[tuple[int, int]]:
    """File ranges in rising order that do not overlap."""
    image = dynamic.image
    ranges = [
        (section.offset, section.offset + section.size)
        for section in image.sections
        if section.name.startswith((".rodata", ".lrodata")) and section.type != SHT_NOBITS
    ]
    if not image.sections:
        # The dynamic string table names what is linked, not what is opened.
        names_start, _ = image.locate(dynamic.tags[Tag.STRTAB], "string table")
        names_end = names_start + dynamic.tags.get(Tag.STRSZ, 0)
        for kind, flags, load in image.program_headers:
            if kind == PT_LOAD and not flags & PF_W:
                end = load.offset + load.file_size
                ranges += [(load.offset, min(end, names_start)), (max(load.offset, names_end), end)]
    done = 0
    for start, end in sorted(ranges):
        if end > (start := max(start, done)):
            yield start, end - start
            done = end


def read_elf(path: Path) -> Elf | None:
    """None if the file is not an ELF. A malformed one comes back with `defects`."""
    with path.open("rb") as file:
        return read_elf_source(FileSource(file))


def read_elf_stream(chunks: Iterable[bytes]) -> Elf | None:
    """Read a file that can be had only once and in order. A large one passes through a temporary file.

    A long tail that the loader does not map, such as debug information, is left unread.
    """
    import tempfile

    with tempfile.SpooledTemporaryFile(_SPOOL_SIZE) as file:
        mapped = None
        for chunk in chunks:
            mapped = mapped or _mapped_size(chunk)
            file.write(chunk)
            if file.tell() > mapped + _LONGEST_TAIL:
                break
        return read_elf_source(FileSource(file))


def _mapped_size(head: bytes) -> int:
    """Return where the last segment ends in a file, or a huge size if its first bytes do not tell."""
    with suppress(MalformedError):
        loads = Image(BytesSource(head)).loads
        return max((load.offset + load.file_size for load in loads), default=0) or _ADDRESS_SPACE
    return _ADDRESS_SPACE


def read_elf_source(source: Source) -> Elf | None:
    if source.read(0, len(MAGIC)) != MAGIC:
        return None
    try:
        image = Image(source)
    except MalformedError as error:
        return Elf(machine=UNKNOWN_MACHINE, kind="object", defects=(str(error),))
    if image.header.machine in ACCELERATORS or image.header.type in (ET_REL, ET_CORE):
        return Elf(machine=image.machine, kind="object")
    if image.header.type not in (ET_EXEC, ET_DYN):
        defect = f"has the unknown ELF type {image.header.type:#x}"
        return Elf(machine=image.machine, kind="library", defects=(defect,))
    return _read_loadable(image)


def _read_loadable(image: Image) -> Elf:
    """Facts are added in stages, so that those read before a defect are kept."""
    elf = Elf(machine=image.machine, kind="library" if image.header.type == ET_DYN else "executable")
    try:
        if _is_debug_file(image):
            return replace(elf, kind="object")
        elf = replace(elf, segments=image.loads, stack_is_executable=_stack_is_executable(image))
        debug = (s.size for s in image.sections if s.name.startswith((".debug_", ".zdebug_")))
        elf = replace(elf, debug_size=min(sum(debug), image.source.size))
        table = image.find(PT_DYNAMIC)
        if table is None:
            elf = replace(elf, kind=_kind(image, {}))
            if elf.kind == "library":
                raise MalformedError("has no dynamic section")
        else:
            dynamic = Dynamic(image, table.segment.address)
            elf = replace(elf, kind=_kind(image, dynamic.tags))
            elf = _with_names(elf, dynamic)
            elf = _with_symbols(elf, dynamic)
            if defect := access_defect(dynamic, table.segment.address, SMALL_PAGE):
                raise MalformedError(defect)
            if image.machine == "aarch64":
                elf = replace(
                    elf, large_page_defect=access_defect(dynamic, table.segment.address, LARGE_PAGE)
                )
    except MalformedError as error:
        # A table out of reach is mostly the result of a bad segment, so that is named first.
        causes = header_defects(image, is_library=elf.kind == "library") if elf.segments else ()
        return replace(elf, defects=tuple(causes) or (str(error),))
    return replace(elf, defects=tuple(header_defects(image, is_library=elf.kind == "library")))


def _is_debug_file(image: Image) -> bool:
    """A split debug file keeps the headers of its binary, but not the contents."""
    if any(
        section.type == SHT_NOBITS and section.name in (".text", ".dynamic") for section in image.sections
    ):
        return True
    code = [load for kind, flags, load in image.program_headers if kind == PT_LOAD and flags & PF_X]
    return bool(code) and not any(load.file_size for load in code)


def _kind(image: Image, tags: dict[int, int]) -> ElfKind:
    # An interpreter proves nothing: libc has one. Linkers too old for DF_1_PIE still give only programs a
    # DT_DEBUG.
    has_interpreter = image.find(PT_INTERP) is not None
    if (
        image.header.type == ET_EXEC
        or tags.get(Tag.FLAGS_1, 0) & _DF_1_PIE
        or (Tag.DEBUG in tags and Tag.SONAME not in tags and (has_interpreter or Tag.NEEDED not in tags))
    ):
        return "executable" if has_interpreter else "static"
    return "library"


def _stack_is_executable(image: Image) -> bool:
    stack = image.find(PT_GNU_STACK)
    return bool(stack.flags & PF_X) if stack else image.machine in _EXECUTABLE_STACK_BY_DEFAULT


def _with_names(elf: Elf, dynamic: Dynamic) -> Elf:
    return replace(
        elf,
        soname=dynamic.text(Tag.SONAME),
        needed=dynamic.needed(),
        rpath=dynamic.search_path(Tag.RPATH),
        runpath=dynamic.search_path(Tag.RUNPATH),
    )


def _with_symbols(elf: Elf, dynamic: Dynamic) -> Elf:
    dynamic.check_tables()
    needs = dynamic.version_needs()
    by_library: dict[str, list[str]] = {}
    for need in needs:
        versions = by_library.setdefault(need.library, [])
        if not need.weak:  # the loader only remarks on a missing weak version
            versions.append(need.version)
    table = SymbolTable(dynamic)
    symbols = table.symbols(needs)
    # ld.so has a library's form, but is a program that needs no interpreter.
    is_loader = not elf.needed and "_dl_debug_state" in symbols.exports
    kind = "static" if is_loader else elf.kind
    opens = any(symbol.name in ("dlopen", "dlmopen") for symbol in symbols.imports)
    return replace(
        elf,
        kind=kind,
        version_needs={library: tuple(versions) for library, versions in by_library.items()},
        versions=dynamic.versions(),
        symbols=symbols,
        static_tls_size=table.static_tls_size() if kind == "library" else 0,
        dlopen_names=dlopen_names(dynamic) - {elf.soname} if opens else frozenset(),
    )
