"""The dynamic symbol table, unpacked in bulk."""

from collections.abc import Iterable

from tms_wheelkit.elf.dynamic import Dynamic, Tag, VersionNeed
from tms_wheelkit.elf.facts import Import, Symbols
from tms_wheelkit.elf.image import PT_TLS, MalformedError

MAX_SYMBOLS = 4_000_000
_LOCAL, _WEAK = 0, 2
_INTERNAL_OR_HIDDEN = (1, 2)
_SHT_DYNSYM = 11
_CHAIN_WINDOW = 1 << 18
# R_X86_64_TPOFF64 and TPOFF32; R_AARCH64_TLS_TPREL; R_386_TLS_TPOFF and TPOFF32; R_PPC64_TPREL64
_INITIAL_EXEC_RELOCATIONS = {"x86_64": (18, 23), "aarch64": (1030,), "i686": (14, 37), "ppc64le": (73,)}


class SymbolTable:
    def __init__(self, dynamic: Dynamic) -> None:
        self._dynamic = dynamic
        image = dynamic.image
        # Name, binding and type, visibility, section: the value and the size are passed over.
        self._layout = image.layout("IBBH16x" if image.bits == 64 else "I8xBBH")
        self._count = _symbol_count(dynamic)
        self._table = image.table(dynamic.tags[Tag.SYMTAB], self._count * self._layout.size, "symbol table")
        if self._count > MAX_SYMBOLS:
            raise MalformedError(f"has more dynamic symbols than the limit of {MAX_SYMBOLS:,}")

    def symbols(self, needs: Iterable[VersionNeed]) -> Symbols:
        name_at = self._dynamic.strings.at
        numbers = self._version_numbers()
        by_number = {need.number: (need.version, need.library) for need in needs}
        imports, exports = [], []
        for index, (name, info, other, section) in enumerate(self._layout.iter_unpack(self._table)):
            if info >> 4 == _LOCAL or not name:
                continue
            if not section:
                version, library = by_number.get(numbers[index] & 0x7FFF, (None, None))
                imports.append(Import(name_at(name), version, library, info >> 4 == _WEAK))
            elif other & 3 not in _INTERNAL_OR_HIDDEN:
                exports.append(name_at(name))
        return Symbols(tuple(imports), frozenset(exports))

    def _version_numbers(self) -> tuple[int, ...]:
        image, address = self._dynamic.image, self._dynamic.tags.get(Tag.VERSYM)
        if address is None:
            return (0,) * self._count
        return image.layout(f"{self._count}H").unpack(image.table(address, 2 * self._count, "version table"))

    def static_tls_size(self) -> int:
        """One initial-exec access to a variable of its own puts a library's whole TLS block in static TLS.

        DF_STATIC_TLS does not tell: aarch64's linker leaves it out, and x86_64's also sets it for access to
        another library's variables.
        """
        image = self._dynamic.image
        tls, kinds = image.find(PT_TLS), _INITIAL_EXEC_RELOCATIONS.get(image.machine)
        if not tls or not kinds:
            return 0
        uses = (symbol for symbol, kind in self._dynamic.relocations() if kind in kinds)
        return tls.segment.memory_size if any(map(self._is_own, uses)) else 0

    def _is_own(self, index: int) -> bool:
        if index == 0:  # the linker has resolved a local variable to its offset
            return True
        return (
            index < self._count and self._layout.unpack_from(self._table, index * self._layout.size)[3] != 0
        )


def _symbol_count(dynamic: Dynamic) -> int:
    """The dynamic section does not state it: the loader only follows hash chains and relocations."""
    image, tags = dynamic.image, dynamic.tags
    if Tag.GNU_HASH in tags:
        if count := _count_by_gnu_hash(dynamic):
            return count
    elif Tag.HASH in tags:
        layout = image.layout("QQ" if image.machine == "s390x" else "II")
        return int(layout.unpack(image.table(tags[Tag.HASH], layout.size, "hash table"))[1])
    for section in image.sections:
        if section.type == _SHT_DYNSYM and section.address == tags[Tag.SYMTAB]:
            return section.size // (24 if image.bits == 64 else 16)
    return 1 + max((symbol for symbol, _ in dynamic.relocations()), default=0)


def _count_by_gnu_hash(dynamic: Dynamic) -> int:
    """Zero where nothing is exported: the table then says nothing of the imports."""
    image, address = dynamic.image, dynamic.tags[Tag.GNU_HASH]
    buckets, first, filter_words, _ = image.layout("IIII").unpack(image.table(address, 16, "hash table"))
    if filter_words & (filter_words - 1):
        raise MalformedError("has a hash table whose filter size is not a power of two")
    address += 16 + filter_words * image.bits // 8
    word = image.layout("I")
    (last,) = max(word.iter_unpack(image.table(address, 4 * buckets, "hash table")), default=(0,))
    if last < max(first, 1):
        return 0
    chain = image.window(address + 4 * (buckets + last - first), _CHAIN_WINDOW, "hash table")
    for count, (value,) in enumerate(word.iter_unpack(chain[: len(chain) & ~3]), last + 1):
        if value & 1:
            return count
    raise MalformedError("has a hash chain with no end")
