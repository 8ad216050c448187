"""The facts that are known of an ELF file, and the edits that can be made to one."""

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


class ImportedSymbol(NamedTuple):
    """An undefined dynamic symbol. `library` is the DT_NEEDED name that its `version` is tied to."""

    name: str
    version: str | None = None
    library: str | None = None
    weak: bool = False


@dataclass(frozen=True)
class Symbols:
    """The dynamic symbols that a file imports, and the names that it exports."""

    imports: tuple[ImportedSymbol, ...]
    exports: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Elf:
    """The facts that were read from one ELF file."""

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
    # Why the loader would crash on a kernel with 64 KiB pages, where two segments may share a page.
    large_page_defect: str | None = field(default=None, compare=False)
    defects: tuple[str, ...] = ()  # why the loader would reject it; the other facts may then be partial

    @property
    def is_dynamic(self) -> bool:
        """Whether ld.so loads the file: it is a library or a dynamically linked program."""
        return self.kind in ("library", "executable")

    @property
    def search_path(self) -> tuple[str, ...]:
        """The file's own search path entries that glibc uses: the RUNPATH if it has one, else the RPATH."""
        if self.runpath is not None:
            return self.runpath
        return self.rpath or ()


@dataclass(frozen=True, kw_only=True)
class ElfEdit:
    """Changes to one ELF file. A field that is left at its default changes nothing."""

    search_path: tuple[str, ...] | None = None  # replaces both tags; empty removes them
    search_tag: Literal["rpath", "runpath"] = "runpath"
    soname: str | None = None
    # From old name to new, also in version needs.
    replace_needed: Mapping[str, str] = field(default_factory=dict)
    add_needed: tuple[str, ...] = ()
    remove_needed: tuple[str, ...] = ()  # by the names as written; none may have version needs
    clear_execstack: bool = False

    def applied_to(self, elf: Elf) -> Elf:
        """Return the facts that a file will have after this edit. Only its segments cannot be predicted."""
        if self.search_path is not None:
            entries = self.search_path or None
            if self.search_tag == "rpath":
                elf = replace(elf, rpath=entries, runpath=None)
            else:
                elf = replace(elf, rpath=None, runpath=entries)
        renamed = self.replace_needed
        kept = [renamed.get(library, library) for library in elf.needed if library not in self.remove_needed]
        added = sorted(set(self.add_needed) - set(kept))
        version_needs: dict[str, tuple[str, ...]] = {}
        for old, versions in elf.version_needs.items():
            library = renamed.get(old, old)
            version_needs[library] = version_needs.get(library, ()) + versions
        symbols = elf.symbols
        if symbols and renamed.keys() & elf.version_needs.keys():
            symbols = replace(symbols, imports=tuple(map(self._with_new_library, symbols.imports)))
        return replace(
            elf,
            soname=self.soname or elf.soname,
            needed=(*added, *kept),  # patchelf puts new ones first
            version_needs=version_needs,
            symbols=symbols,
            stack_is_executable=elf.stack_is_executable and not self.clear_execstack,
        )

    def _with_new_library(self, symbol: ImportedSymbol) -> ImportedSymbol:
        """Return an import with its library's new name, if this edit renames that library."""
        if symbol.library and symbol.library in self.replace_needed:
            return symbol._replace(library=self.replace_needed[symbol.library])
        return symbol


def is_extension_module(name: str, elf: Elf) -> bool:
    """Return whether the file at this path is an extension module, which Python can import."""
    if not name.endswith(".so") or elf.symbols is None:
        return False
    module = posixpath.basename(name).partition(".")[0]
    if module == "__init__":
        module = posixpath.basename(posixpath.dirname(name))
    return f"PyInit_{module}" in elf.symbols.exports or f"PyModExport_{module}" in elf.symbols.exports
