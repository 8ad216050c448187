"""What the loader, and we, need to know of an ELF file."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# "library" can be loaded with dlopen; "executable" has an interpreter, PIE or not; "static" is a program
# without one; "object" is anything that the loader never sees: .o files, cubins, split debug files.
ElfKind = Literal["library", "executable", "static", "object"]


class Segment(NamedTuple):
    """A PT_LOAD program header."""

    offset: int
    address: int
    file_size: int
    memory_size: int
    align: int


class Import(NamedTuple):
    """An undefined dynamic symbol. `library` is the DT_NEEDED name that its `version` is tied to."""

    name: str
    version: str | None = None
    library: str | None = None
    weak: bool = False


@dataclass(frozen=True)
class Symbols:
    """What a file takes from others, and what it offers them."""

    imports: tuple[Import, ...]
    exports: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Elf:
    """What was read of one ELF file."""

    machine: str  # "aarch64", "x86_64", "cuda", "i686", "ppc64le", ...
    kind: ElfKind
    soname: str | None = None
    needed: tuple[str, ...] = ()
    # Entries as written, empty ones included; None where the tag is absent.
    rpath: tuple[str, ...] | None = None
    runpath: tuple[str, ...] | None = None
    segments: tuple[Segment, ...] = ()
    stack_is_executable: bool = False
    static_tls_size: int = 0  # bytes of its own TLS that it reaches with the initial-exec model
    version_needs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by DT_NEEDED name
    versions: frozenset[str] = frozenset()  # the symbol versions that it defines
    symbols: Symbols | None = None  # None where they were not read
    # If it imports dlopen: the NVIDIA library names among its read-only strings.
    dlopen_names: frozenset[str] = frozenset()
    debug_size: int = field(default=0, compare=False)  # bytes of DWARF; not kept for requirements
    # Why the loader would crash on a kernel with 64 KiB pages, where segments come to share one.
    large_page_defect: str | None = field(default=None, compare=False)
    defects: tuple[str, ...] = ()  # why the loader would reject it; the other facts may then be partial

    @property
    def is_dynamic(self) -> bool:
        return self.kind in ("library", "executable")

    @property
    def search_path(self) -> tuple[str, ...]:
        """Its own entries that glibc reads: a RUNPATH switches the RPATH off."""
        return self.runpath if self.runpath is not None else self.rpath or ()


@dataclass(frozen=True, kw_only=True)
class ElfEdit:
    """Changes to one file. What is left at its default stays as it is."""

    search_path: tuple[str, ...] | None = None  # replaces both tags; empty removes them
    search_tag: Literal["rpath", "runpath"] = "runpath"
    soname: str | None = None
    replace_needed: Mapping[str, str] = field(default_factory=dict)  # version needs follow
    add_needed: tuple[str, ...] = ()
    remove_needed: tuple[str, ...] = ()  # by the names as written; none may have version needs
    clear_execstack: bool = False

    def applied_to(self, elf: Elf) -> Elf:
        """The facts that a file has after the edit. Only its segments cannot be foretold."""
        if self.search_path is not None:
            entries, is_rpath = self.search_path or None, self.search_tag == "rpath"
            elf = replace(elf, rpath=entries if is_rpath else None, runpath=None if is_rpath else entries)
        renamed = self.replace_needed
        needed = tuple(
            renamed.get(library, library) for library in elf.needed if library not in self.remove_needed
        )
        version_needs: dict[str, tuple[str, ...]] = {}
        for old, versions in elf.version_needs.items():
            library = renamed.get(old, old)
            version_needs[library] = version_needs.get(library, ()) + versions
        if elf.symbols and renamed.keys() & elf.version_needs.keys():
            imports = (
                each._replace(library=renamed[each.library])
                if each.library and each.library in renamed
                else each
                for each in elf.symbols.imports
            )
            elf = replace(elf, symbols=replace(elf.symbols, imports=tuple(imports)))
        return replace(
            elf,
            soname=self.soname or elf.soname,
            needed=(*sorted(set(self.add_needed) - set(needed)), *needed),  # patchelf puts new ones first
            version_needs=version_needs,
            stack_is_executable=elf.stack_is_executable and not self.clear_execstack,
        )


def is_module(name: str, elf: Elf) -> bool:
    """Whether Python can import the file, as opposed to loading it with ctypes."""
    stem = posixpath.basename(name).partition(".")[0]
    stem = posixpath.basename(posixpath.dirname(name)) if stem == "__init__" else stem
    exports = elf.symbols.exports if elf.symbols else frozenset()
    return name.endswith(".so") and (f"PyInit_{stem}" in exports or f"PyModExport_{stem}" in exports)
