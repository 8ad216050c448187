"""Read an ELF file's facts as ld.so would find them: through the program headers."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.elf.defects import header_defects
from tms_wheelkit.elf.dlopen import dlopen_names
from tms_wheelkit.elf.dynamic import Dynamic, Tag
from tms_wheelkit.elf.facts import Elf, ElfKind
from tms_wheelkit.elf.image import (
    ACCELERATORS,
    ET_CORE,
    ET_DYN,
    ET_EXEC,
    ET_REL,
    MAGIC,
    PF_X,
    PT_DYNAMIC,
    PT_GNU_STACK,
    PT_INTERP,
    PT_LOAD,
    SHT_NOBITS,
    Image,
    MalformedError,
)
from tms_wheelkit.elf.source import FileSource, Source
from tms_wheelkit.elf.symbols import SymbolTable

UNKNOWN_MACHINE = "unknown"  # of a file whose ELF header cannot be read
_DF_1_PIE = 0x08000000
_SPOOL_SIZE = 64 << 20
_EXECUTABLE_STACK_BY_DEFAULT = ("x86_64", "x32", "i686", "armv7l", "s390x")


def read_elf(path: Path) -> Elf | None:
    """None if the file is not an ELF. A malformed one comes back with `defects`."""
    with path.open("rb") as file:
        return read_elf_source(FileSource(file))


def read_elf_stream(chunks: Iterable[bytes]) -> Elf | None:
    """Read a file that can be had only once and in order. A large one passes through a temporary file."""
    import tempfile

    with tempfile.SpooledTemporaryFile(_SPOOL_SIZE) as file:
        for chunk in chunks:
            file.write(chunk)
        return read_elf_source(FileSource(file))


def read_elf_source(source: Source) -> Elf | None:
    return open_elf(source)[0]


def open_elf(source: Source) -> tuple[Elf | None, Image | None]:
    """The facts and, for a host processor's file, the image from which more can be read."""
    if source.read(0, len(MAGIC)) != MAGIC:
        return None, None
    try:
        image = Image(source)
    except MalformedError as error:
        return Elf(machine=UNKNOWN_MACHINE, kind="object", defects=(str(error),)), None
    if image.header.machine in ACCELERATORS:
        return Elf(machine=image.machine, kind="object"), None
    if image.header.type in (ET_REL, ET_CORE):
        return Elf(machine=image.machine, kind="object"), image
    if image.header.type not in (ET_EXEC, ET_DYN):
        defect = f"has the unknown ELF type {image.header.type:#x}"
        return Elf(machine=image.machine, kind="library", defects=(defect,)), None
    return _read_loadable(image), image


def _read_loadable(image: Image) -> Elf:
    """Facts are added in stages, so that those read before a defect are kept."""
    elf = Elf(machine=image.machine, kind="library" if image.header.type == ET_DYN else "executable")
    try:
        if _is_debug_file(image):
            return replace(elf, kind="object")
        elf = replace(elf, segments=image.loads, stack_is_executable=_stack_is_executable(image))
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
        if not need.weak:  # the loader only remarks on a missing weak version
            by_library.setdefault(need.library, []).append(need.version)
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
