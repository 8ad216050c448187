"""Read an ELF file's facts as ld.so would find them, with its defects and the libraries that it may dlopen."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.elf.defects import ADDRESS_SPACE, access_defect, header_defects
from tms_wheelkit.elf.dynamic import DynamicSection, DynamicTag, SymbolTable
from tms_wheelkit.elf.facts import Elf, ElfKind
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
    DataSource,
    ElfImage,
    FileSource,
    MalformedFileError,
    pieces,
)

# A bare "cu" or "nv" would also match libcurl, libcups and libnvme.
_NVIDIA_LIBRARY = re.compile(
    rb"lib(?:cu(?:blas|da|densitymat|dla|dnn|dss|fft|file|inj|obj|pti|rand|solver|sparse|statevec|tensor)"
    rb"|nv(?!me|im|ram)|nccl|npp)[\w-]{0,64}\.so((?:\.\d{1,9}){0,4})\0"
)
_OVERLAP = 256  # more than the longest match
_UNKNOWN_MACHINE = "unknown"  # of a file whose ELF header cannot be read
_DF_1_PIE = 0x08000000
_SPOOL_SIZE = 16 << 20
_LONGEST_TAIL = 8 << 20  # how much of a stream is read after its last segment
_EXECUTABLE_STACK_BY_DEFAULT = ("x86_64", "x32", "i686", "armv7l", "s390x")


def _dlopen_names(dynamic: DynamicSection) -> frozenset[str]:
    """Return the names of NVIDIA's libraries that occur among a file's read-only strings."""
    names = set()
    for offset, size in _string_ranges(dynamic):
        for number, piece in enumerate(pieces(dynamic.image.source, offset, size, _OVERLAP)):
            for match in _NVIDIA_LIBRARY.finditer(piece):
                was_seen = number > 0 and match.end() <= _OVERLAP
                if not was_seen and _is_whole_name(match):
                    names.add(match[0][:-1].decode())
    return frozenset(names)


def _is_whole_name(match: re.Match[bytes]) -> bool:
    """Return whether a match is likely a string of its own, and not only the end of a longer string."""
    before = match.string[max(match.start() - 1, 0) : match.start()]
    follows_text = b" " <= before <= b"~"
    if not follows_text:
        return True
    # Linkers store a string that ends another only once, so "cannot open libcuda.so.1" may be both a
    # message and the name. Without a version, such an ending is nearly always just prose or a path.
    has_version = bool(match[1])
    return has_version and not before.isalnum()


def _string_ranges(dynamic: DynamicSection) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each part of the file with read-only strings, in order and without overlap."""
    image = dynamic.image
    ranges = [
        (section.offset, section.offset + section.size)
        for section in image.sections
        if section.name.startswith((".rodata", ".lrodata")) and section.type != SHT_NOBITS
    ]
    if not image.sections:
        # Take the read-only segments, without the dynamic string table: that names what is linked, not opened.
        names_start, _ = image.locate(dynamic.tags[DynamicTag.STRTAB], "string table")
        names_end = names_start + dynamic.tags.get(DynamicTag.STRSZ, 0)
        for kind, flags, load in image.program_headers:
            if kind == PT_LOAD and not flags & PF_W:
                end = load.offset + load.file_size
                ranges += [(load.offset, min(end, names_start)), (max(load.offset, names_end), end)]
    done = 0
    for start, end in sorted(ranges):
        start = max(start, done)
        if start < end:
            yield start, end - start
            done = end


def read_elf(path: Path) -> Elf | None:
    """Return a file's ELF facts, or None if it is not ELF. The facts of a malformed file have `defects`."""
    with path.open("rb") as file:
        return read_elf_source(FileSource(file))


def read_elf_stream(chunks: Iterable[bytes]) -> Elf | None:
    """Return the ELF facts of a file that arrives in chunks. A large one goes through a temporary file.

    A long tail that the loader does not map, such as debug information, is left unread.
    """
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
    with suppress(MalformedFileError):
        loads = ElfImage(BytesSource(head)).loads
        return max((load.offset + load.file_size for load in loads), default=0) or ADDRESS_SPACE
    return ADDRESS_SPACE


def read_elf_source(source: DataSource) -> Elf | None:
    """Return the ELF facts of the bytes in a source, or None if they are not an ELF file."""
    if source.read(0, len(MAGIC)) != MAGIC:
        return None
    try:
        image = ElfImage(source)
    except MalformedFileError as error:
        return Elf(machine=_UNKNOWN_MACHINE, kind="object", defects=(str(error),))
    if image.header.machine in ACCELERATORS or image.header.type in (ET_REL, ET_CORE):
        return Elf(machine=image.machine, kind="object")
    if image.header.type not in (ET_EXEC, ET_DYN):
        defect = f"has the unknown ELF type {image.header.type:#x}"
        return Elf(machine=image.machine, kind="library", defects=(defect,))
    return _read_loadable(image)


def _read_loadable(image: ElfImage) -> Elf:
    """Return the facts of a library or program. They are read in stages, and a defect keeps the earlier ones."""
    elf = Elf(machine=image.machine, kind="library" if image.header.type == ET_DYN else "executable")
    try:
        if _is_debug_file(image):
            return replace(elf, kind="object")
        elf = replace(elf, segments=image.loads, stack_is_executable=_stack_is_executable(image))
        debug_sizes = [each.size for each in image.sections if each.name.startswith((".debug_", ".zdebug_"))]
        elf = replace(elf, debug_size=min(sum(debug_sizes), image.source.size))
        table = image.find(PT_DYNAMIC)
        if table is None:
            elf = replace(elf, kind=_file_kind(image, {}))
            if elf.kind == "library":
                raise MalformedFileError("has no dynamic section")
        else:
            dynamic = DynamicSection(image, table.segment.address)
            elf = replace(elf, kind=_file_kind(image, dynamic.tags))
            elf = _with_names(elf, dynamic)
            elf = _with_symbols(elf, dynamic)
            defect = access_defect(dynamic, table.segment.address, SMALL_PAGE)
            if defect:
                raise MalformedFileError(defect)
            if image.machine == "aarch64":
                defect = access_defect(dynamic, table.segment.address, LARGE_PAGE)
                elf = replace(elf, large_page_defect=defect)
    except MalformedFileError as error:
        # A table that cannot be reached usually comes from a bad segment, so report the segment if there is one.
        causes = header_defects(image, is_library=elf.kind == "library") if elf.segments else ()
        return replace(elf, defects=tuple(causes) or (str(error),))
    return replace(elf, defects=tuple(header_defects(image, is_library=elf.kind == "library")))


def _is_debug_file(image: ElfImage) -> bool:
    """Return whether this is a split debug file, which has a binary's headers but not its code."""
    for section in image.sections:
        if section.type == SHT_NOBITS and section.name in (".text", ".dynamic"):
            return True
    code = [load for kind, flags, load in image.program_headers if kind == PT_LOAD and flags & PF_X]
    return bool(code) and not any(load.file_size for load in code)


def _file_kind(image: ElfImage, tags: dict[int, int]) -> ElfKind:
    """Return whether a file is a library, a dynamically linked program or a static one."""
    # An interpreter alone does not make a program: libc has one.
    has_interpreter = image.find(PT_INTERP) is not None
    is_pie = tags.get(DynamicTag.FLAGS_1, 0) & _DF_1_PIE
    # Linkers that are too old for DF_1_PIE still give a DT_DEBUG only to programs.
    is_old_pie = (
        DynamicTag.DEBUG in tags
        and DynamicTag.SONAME not in tags
        and (has_interpreter or DynamicTag.NEEDED not in tags)
    )
    if image.header.type == ET_EXEC or is_pie or is_old_pie:
        return "executable" if has_interpreter else "static"
    return "library"


def _stack_is_executable(image: ElfImage) -> bool:
    """Return whether the file asks for an executable stack, explicitly or by its architecture's default."""
    stack = image.find(PT_GNU_STACK)
    return bool(stack.flags & PF_X) if stack else image.machine in _EXECUTABLE_STACK_BY_DEFAULT


def _with_names(elf: Elf, dynamic: DynamicSection) -> Elf:
    """Return the facts with the soname, the needed libraries and the search paths added."""
    return replace(
        elf,
        soname=dynamic.text(DynamicTag.SONAME),
        needed=dynamic.needed(),
        rpath=dynamic.search_path(DynamicTag.RPATH),
        runpath=dynamic.search_path(DynamicTag.RUNPATH),
    )


def _with_symbols(elf: Elf, dynamic: DynamicSection) -> Elf:
    """Return the facts with the symbols, their versions, the static TLS and the dlopen names added."""
    dynamic.check_tables()
    needs = dynamic.version_needs()
    by_library: dict[str, list[str]] = {}
    for need in needs:
        versions = by_library.setdefault(need.library, [])
        if not need.weak:  # a missing weak version only makes the loader warn
            versions.append(need.version)
    table = SymbolTable(dynamic)
    symbols = table.symbols(needs)
    # ld.so looks like a library, but is a program that needs no interpreter.
    is_loader = not elf.needed and "_dl_debug_state" in symbols.exports
    kind = "static" if is_loader else elf.kind
    uses_dlopen = any(symbol.name in ("dlopen", "dlmopen") for symbol in symbols.imports)
    return replace(
        elf,
        kind=kind,
        version_needs={library: tuple(versions) for library, versions in by_library.items()},
        versions=dynamic.versions(),
        symbols=symbols,
        static_tls_size=table.static_tls_size() if kind == "library" else 0,
        dlopen_names=_dlopen_names(dynamic) - {elf.soname} if uses_dlopen else frozenset(),
    )
