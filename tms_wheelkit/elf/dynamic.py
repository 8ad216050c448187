"""Read an ELF file's dynamic section, and the names, versions, relocations and symbols that it points to."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import NamedTuple

from tms_wheelkit.elf.facts import ImportedSymbol, Symbols
from tms_wheelkit.elf.image import MAX_TABLE_SIZE, PT_TLS, ElfImage, MalformedFileError, pieces

_MAX_DYNAMIC_SIZE = 1 << 20
_MAX_VERSION_TABLE_SIZE = 1 << 20
_MAX_VERSIONS = 1 << 15  # an index has 15 bits
_WEAK_VERSION = 2
_BASE_VERSION = 1
_VERSION_INDEX_MASK = 0x7FFF  # the top bit marks a hidden version
_MAX_SYMBOLS = 4_000_000
_LOCAL, _WEAK = 0, 2
_INTERNAL_OR_HIDDEN = (1, 2)
_SHT_DYNSYM = 11
_CHAIN_WINDOW = 1 << 18
_NAMES_AT_ONCE, _LONGEST_USUAL_NAME = 256, 1 << 14
# R_X86_64_TPOFF64 and TPOFF32; R_AARCH64_TLS_TPREL; R_386_TLS_TPOFF and TPOFF32; R_PPC64_TPREL64
_INITIAL_EXEC_RELOCATIONS = {"x86_64": (18, 23), "aarch64": (1030,), "i686": (14, 37), "ppc64le": (73,)}


class DynamicTag(IntEnum):
    """The DT_ constants: the kinds of entry in a dynamic section."""

    NEEDED = 1
    PLTRELSZ = 2
    PLTGOT = 3
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    RELA = 7
    RELASZ = 8
    RELAENT = 9
    STRSZ = 10
    INIT = 12
    FINI = 13
    SONAME = 14
    RPATH = 15
    REL = 17
    RELSZ = 18
    PLTREL = 20
    DEBUG = 21
    TEXTREL = 22
    JMPREL = 23
    INIT_ARRAY = 25
    INIT_ARRAYSZ = 27
    RUNPATH = 29
    FLAGS = 30
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    RELACOUNT = 0x6FFFFFF9
    FLAGS_1 = 0x6FFFFFFB
    VERDEF = 0x6FFFFFFC
    VERNEED = 0x6FFFFFFE


class VersionNeed(NamedTuple):
    """A symbol version that a file needs from a library."""

    number: int  # by which the table of symbol versions refers to it
    library: str
    version: str
    weak: bool


class StringTable:
    """The dynamic string table."""

    def __init__(self, image: ElfImage, address: int, size: int) -> None:
        """Read the table at an address, and limit how many bytes of names it may yield."""
        self._image, self._address = image, address
        self._data = self._read(size)
        self._is_extended = False
        # Names may share bytes, so a small table could otherwise spell gigabytes of them.
        self._budget = 8 * len(self._data) + (1 << 20)

    def _read(self, size: int) -> str:
        """Return up to `size` bytes of the table as text."""
        # Latin-1 keeps offsets as they are, and saves decoding each of many thousand names.
        return self._image.window(self._address, min(size, MAX_TABLE_SIZE), "string table").decode("latin-1")

    def at(self, offset: int) -> str:
        """Return the name at an offset of the table."""
        end = self._data.find("\0", offset) if offset < len(self._data) else -1
        if end < 0:
            if self._is_extended:
                raise MalformedFileError("has a library or symbol name outside its string table")
            # The loader ignores the table's stated size, so look past it once.
            self._data, self._is_extended = self._read(MAX_TABLE_SIZE), True
            return self.at(offset)
        self._budget -= end - offset
        if self._budget < 0:
            raise MalformedFileError("has names that add up to many times its string table")
        name = self._data[offset:end]
        return name if name.isascii() else name.encode("latin-1").decode("utf-8", "backslashreplace")

    def at_each(self, offsets: Sequence[int]) -> list[str]:
        """Return the names at these offsets. This takes half the time of `at`, for libraries with many exports."""
        names: list[str] = []
        for start in range(0, len(offsets), _NAMES_AT_ONCE):
            data, batch = self._data, offsets[start : start + _NAMES_AT_ONCE]
            try:
                found = [data[at : data.index("\0", at, at + _LONGEST_USUAL_NAME)] for at in batch]
            except ValueError:
                found = []
            text = "".join(found)
            if text and text.isascii() and len(text) <= self._budget:
                self._budget -= len(text)
                names += found
            else:  # `at` handles, or reports, whatever is unusual
                names += map(self.at, batch)
        return names


class DynamicSection:
    """A file's dynamic section. A damaged table raises MalformedFileError when it is read."""

    def __init__(self, image: ElfImage, place: int | list[tuple[int, int]]) -> None:
        """Read the section at the address `place`, or take `place` as its list of tags and values."""
        self.image = image
        self.entries = list(_read_entries(image, place)) if isinstance(place, int) else place
        self.tags = dict(self.entries)  # of a repeated tag, glibc keeps the last
        for tag, what in ((DynamicTag.STRTAB, "string table"), (DynamicTag.SYMTAB, "symbol table")):
            if tag not in self.tags:
                raise MalformedFileError(f"has a dynamic section with no {what}")
        self.strings = StringTable(image, self.tags[DynamicTag.STRTAB], self.tags.get(DynamicTag.STRSZ, 0))

    def text(self, tag: DynamicTag) -> str | None:
        """Return the string that a tag points to, or None if the tag is absent."""
        return self.strings.at(self.tags[tag]) if tag in self.tags else None

    def search_path(self, tag: DynamicTag) -> tuple[str, ...] | None:
        """Return the entries of the RPATH or RUNPATH, or None if that tag is absent."""
        text = self.text(tag)
        if text is None:
            return None
        # glibc ignores an empty string, though it reads an empty entry in a list as the working folder.
        return tuple(text.split(":")) if text else ()

    def needed(self) -> tuple[str, ...]:
        """Return the DT_NEEDED library names, in order."""
        return tuple(self.strings.at(value) for tag, value in self.entries if tag == DynamicTag.NEEDED)

    def version_needs(self) -> list[VersionNeed]:
        """Return the symbol versions that the file needs from other libraries."""
        if DynamicTag.VERNEED not in self.tags:
            return []
        table = self.image.window(self.tags[DynamicTag.VERNEED], _MAX_VERSION_TABLE_SIZE, "version needs")
        needs = []
        for at, (revision, _, file, first) in self._linked_records(table, 0, "HHIII"):
            if at == 0 and revision != 1:
                raise MalformedFileError(f"has version needs of the unsupported revision {revision}")
            library = self.strings.at(file)
            for _, (_, flags, number, name) in self._linked_records(table, at + first, "IHHII"):
                weak = bool(flags & _WEAK_VERSION)
                needs.append(VersionNeed(number & _VERSION_INDEX_MASK, library, self.strings.at(name), weak))
            if len(needs) > _MAX_VERSIONS:
                raise MalformedFileError("has more version needs than symbols can refer to")
        return needs

    def versions(self) -> frozenset[str]:
        """Return the symbol versions that the file defines."""
        if DynamicTag.VERDEF not in self.tags:
            return frozenset()
        table = self.image.window(
            self.tags[DynamicTag.VERDEF], _MAX_VERSION_TABLE_SIZE, "version definitions"
        )
        names = set()
        for at, (_, flags, _, _, _, first) in self._linked_records(table, 0, "HHHHIII"):
            if not flags & _BASE_VERSION:  # the base version only repeats the file's name
                _, (name,) = next(self._linked_records(table, at + first, "II"))
                names.add(self.strings.at(name))
        return frozenset(names)

    def _linked_records(self, table: bytes, at: int, fields: str) -> Iterator[tuple[int, list[int]]]:
        """Yield the offset and fields of each record in a list where the last field is the distance to the next."""
        layout = self.image.layout(fields)
        while at + layout.size <= len(table):
            *record, step = layout.unpack_from(table, at)
            yield at, record
            if step == 0:
                return
            at += step
        raise MalformedFileError("has a symbol version table that runs past its segment")

    def check_tables(self) -> None:
        """Raise MalformedFileError if the loader could not use the relocations or the start-up code."""
        list(self._relocation_tables())
        if DynamicTag.INIT in self.tags:
            self.image.locate(self.tags[DynamicTag.INIT], "start-up code")
        size = self.tags.get(DynamicTag.INIT_ARRAYSZ)
        if size and DynamicTag.INIT_ARRAY in self.tags:
            self.image.locate(self.tags[DynamicTag.INIT_ARRAY], "list of constructors", size)

    def _relocation_tables(self, *, relative: bool = False) -> Iterator[tuple[int, int, str]]:
        """Yield the file offset, size and record layout of each relocation table.

        The relative relocations at the start of a table name no symbol. They are skipped unless `relative` is set.
        """
        tags = self.tags
        with_addend, without_addend = "WWW", "WW"
        record_size = self.image.layout(with_addend).size
        if DynamicTag.RELA in tags and tags.get(DynamicTag.RELAENT) != record_size:
            raise MalformedFileError(f"does not give its relocations the size of {record_size} bytes")
        plt_form = tags.get(DynamicTag.PLTREL, DynamicTag.RELA)
        if plt_form not in (DynamicTag.RELA, DynamicTag.REL):
            raise MalformedFileError("has PLT relocations of an unknown form")
        plt_fields = with_addend if plt_form == DynamicTag.RELA else without_addend
        skipped_bytes = 0 if relative else tags.get(DynamicTag.RELACOUNT, 0) * record_size
        for address_tag, size_tag, fields, skip in (
            (DynamicTag.RELA, DynamicTag.RELASZ, with_addend, skipped_bytes),
            (DynamicTag.REL, DynamicTag.RELSZ, without_addend, 0),
            (DynamicTag.JMPREL, DynamicTag.PLTRELSZ, plt_fields, 0),
        ):
            address, size = tags.get(address_tag), tags.get(size_tag)
            if address and size:
                offset, _ = self.image.locate(address, "relocations", size)
                yield offset + skip, max(size - skip, 0), fields

    def relocations(self, *, relative: bool = True) -> Iterator[tuple[int, ...]]:
        """Yield each relocation: its address, its symbol and type in one word, and its addend if it has one."""
        for offset, size, fields in self._relocation_tables(relative=relative):
            layout = self.image.layout(fields)
            for piece in pieces(self.image.source, offset, size - size % layout.size):
                yield from layout.iter_unpack(piece)

    def relocated_symbols(self, kinds: Collection[int] | None = None) -> Iterator[int]:
        """Yield the symbol index of each relocation, or only of the relocations of these types."""
        shift = 32 if self.image.bits == 64 else 8
        mask = (1 << shift) - 1
        infos = map(itemgetter(1), self.relocations(relative=False))
        return (info >> shift for info in infos if kinds is None or info & mask in kinds)


def _read_entries(image: ElfImage, address: int) -> Iterator[tuple[int, int]]:
    """Yield each tag of the dynamic section at an address, with its value."""
    layout = image.layout("WW")
    table = image.window(address, _MAX_DYNAMIC_SIZE, "dynamic section")
    for tag, value in layout.iter_unpack(table[: len(table) - len(table) % layout.size]):
        if tag == 0:
            return
        yield tag, value
    if len(table) == _MAX_DYNAMIC_SIZE:  # a shorter table is ended by the zeros after its segment
        raise MalformedFileError("has a dynamic section with no end")


class SymbolTable:
    """A file's dynamic symbol table."""

    def __init__(self, dynamic: DynamicSection) -> None:
        """Read the table's bytes. Raise MalformedFileError if they are not mapped or there are too many symbols."""
        self._dynamic = dynamic
        image = dynamic.image
        # The fields are name, binding and type, visibility, and section. The value and the size are skipped.
        self._layout = image.layout("IBBH16x" if image.bits == 64 else "I8xBBH")
        self._count = _symbol_count(dynamic)
        self._table = image.table(
            dynamic.tags[DynamicTag.SYMTAB], self._count * self._layout.size, "symbol table"
        )
        if self._count > _MAX_SYMBOLS:
            raise MalformedFileError(f"has more dynamic symbols than the limit of {_MAX_SYMBOLS:,}")

    def symbols(self, needs: Iterable[VersionNeed]) -> Symbols:
        """Return the file's imports and exports. `needs` gives each import its version and library."""
        name_at = self._dynamic.strings.at
        numbers = self._version_numbers()
        by_number = {need.number: (need.version, need.library) for need in needs}
        imports, exports = [], []
        for index, (name, info, other, section) in enumerate(self._layout.iter_unpack(self._table)):
            if info >> 4 == _LOCAL or not name:
                continue
            if not section:
                version, library = by_number.get(numbers[index] & _VERSION_INDEX_MASK, (None, None))
                imports.append(ImportedSymbol(name_at(name), version, library, info >> 4 == _WEAK))
            elif other & 3 not in _INTERNAL_OR_HIDDEN:
                exports.append(name)
        return Symbols(tuple(imports), frozenset(self._dynamic.strings.at_each(exports)))

    def _version_numbers(self) -> tuple[int, ...]:
        """Return each symbol's version number, which is zero in a file without versions."""
        image = self._dynamic.image
        address = self._dynamic.tags.get(DynamicTag.VERSYM)
        if address is None:
            return (0,) * self._count
        table = image.table(address, 2 * self._count, "version table")
        return image.layout(f"{self._count}H").unpack(table)

    def static_tls_size(self) -> int:
        """Return the bytes of static TLS that the library takes when it is loaded.

        One initial-exec access to one of its own variables puts its whole TLS block there. The DF_STATIC_TLS flag
        does not tell: aarch64's linker leaves it out, and x86_64's also sets it for another library's variables.
        """
        image = self._dynamic.image
        tls = image.find(PT_TLS)
        kinds = _INITIAL_EXEC_RELOCATIONS.get(image.machine)
        if not tls or not kinds:
            return 0
        uses = self._dynamic.relocated_symbols(kinds)
        return tls.segment.memory_size if any(map(self._is_defined_here, uses)) else 0

    def _is_defined_here(self, index: int) -> bool:
        """Return whether this file defines the symbol with this index."""
        if index == 0:  # the linker has resolved a local variable to its offset
            return True
        if index >= self._count:
            return False
        _, _, _, section = self._layout.unpack_from(self._table, index * self._layout.size)
        return bool(section)


def _symbol_count(dynamic: DynamicSection) -> int:
    """Return the number of dynamic symbols.

    The dynamic section does not state it, since the loader only follows hash chains and relocations.
    """
    image, tags = dynamic.image, dynamic.tags
    if DynamicTag.GNU_HASH in tags:
        first, hashes, _ = gnu_hash_chain(image, tags[DynamicTag.GNU_HASH])
        if hashes:  # where nothing is exported, the table says nothing of the imports
            return first + len(hashes)
    elif DynamicTag.HASH in tags:
        layout = image.layout("QQ" if image.machine == "s390x" else "II")
        _, count = layout.unpack(image.table(tags[DynamicTag.HASH], layout.size, "hash table"))
        return int(count)
    for section in image.sections:
        if section.type == _SHT_DYNSYM and section.address == tags[DynamicTag.SYMTAB]:
            return section.size // (24 if image.bits == 64 else 16)
    return 1 + max(dynamic.relocated_symbols(), default=0)


def gnu_hash_chain(image: ElfImage, address: int) -> tuple[int, Sequence[int], int]:
    """Return the index of the first symbol in a GNU hash table, the hashes from there on, and where they end."""
    buckets, first, filter_words, _ = image.layout("IIII").unpack(image.table(address, 16, "hash table"))
    if filter_words & (filter_words - 1):
        raise MalformedFileError("has a hash table whose filter size is not a power of two")
    address += 16 + filter_words * image.bits // 8
    word = image.layout("I")
    # The highest bucket gives the start of the last chain, and that chain ends at the last symbol.
    (last,) = max(word.iter_unpack(image.table(address, 4 * buckets, "hash table")), default=(0,))
    address += 4 * buckets
    if last < max(first, 1):
        return first, (), address
    chain = image.window(address + 4 * (last - first), _CHAIN_WINDOW, "hash table")
    whole_words = chain[: len(chain) - len(chain) % 4]
    for count, (value,) in enumerate(word.iter_unpack(whole_words), last - first + 1):
        if value & 1:  # the lowest bit ends a chain
            hashes = image.table(address, 4 * count, "hash table")
            return first, memoryview(hashes).cast("I"), address + len(hashes)
    raise MalformedFileError("has a hash chain with no end")
