"""The ELF facts of a library that a requirement installs."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from tms_wheelkit import progress
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf, Symbols
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import Distribution, IndexFile
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.wheel.names import installed_path

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

_LARGEST_LIBRARY = 8 << 30
_PIECE = 1 << 20


def library_facts(index: Index, provider: Distribution, path: str, *, symbols: bool = False) -> Elf | None:
    """Return a library's facts. None if it is offline and not cached, is damaged, or is no ELF.

    The facts have their symbols only if `symbols` asks for them.
    """
    package = catalogue.package_named(provider.name)
    soname = path.rpartition("/")[2]
    arch = next((arch for arch in ARCHES if provider.filename.endswith(f"_{arch}.whl")), None)
    known = package.known_facts(soname, arch, provider.version) if package and arch else None
    if known and not symbols:
        return known
    try:
        file = index.file_of(provider)
        size = index.layout(file).libraries.get(path)
        if size is not None and size <= _LARGEST_LIBRARY:
            # The catalogue has all but the exports, and those of a large library are often at its start.
            if known and size > _PIECE:
                exports = catalogue.recorded_exports(soname, file.sha256) or exports_at_start(
                    index, file, path
                )
                if exports:
                    return replace(known, symbols=Symbols((), frozenset(exports)))
            return read_library(index, file, path, symbols=symbols)
    except (NotCached, UnusableFile):
        pass
    return None if symbols else known


def read_library(index: Index, file: IndexFile, path: str, *, symbols: bool) -> Elf | None:
    """Read it from its wheel, once for ever. The symbols are kept apart, being most of the bytes."""
    read: list[Elf | None] = []

    def elf() -> Elf | None:
        if not read:
            read.append(index.read_archive(file, lambda archive: read_member(archive, path)))
        return read[0]

    # msgspec is slow to import, and a wheel with no requirements never comes here.
    from msgspec import convert, to_builtins

    def without_symbols() -> object:
        found = elf()
        return found and to_builtins(replace(found, symbols=None, debug_size=0))

    def only_symbols() -> object:
        found = elf()
        return found and to_builtins(found.symbols)

    plain = index.remembered(file, f"elf {path}", without_symbols)
    if plain is None:
        return None
    table = index.remembered(file, f"symbols {path}", only_symbols) if symbols or read else None
    return convert(plain | {"symbols": table if symbols else None}, Elf)


def exports_at_start(index: Index, file: IndexFile, path: str) -> list[str]:
    """Return a library's exports if its first megabyte has them, or else an empty list."""

    def read(archive: "ZipFile") -> list[str]:
        from tms_wheelkit.elf.leading_exports import leading_exports

        with archive.open(_entry(archive, path)) as member:
            return sorted(leading_exports(member.read(_PIECE)) or ())

    return list(index.remembered(file, f"exports {path}", lambda: index.read_archive(file, read)))


def _entry(archive: "ZipFile", path: str) -> "ZipInfo":
    return next(entry for entry in archive.infolist() if installed_path(entry.filename) == path)


def read_member(archive: "ZipFile", path: str) -> Elf | None:
    from tms_wheelkit.elf.read import read_elf, read_elf_stream
    from tms_wheelkit.index.unpacked import UnpackedWheel

    entry = _entry(archive, path)
    if isinstance(archive, UnpackedWheel):
        return read_elf(archive.checked_path(entry))
    with closing(_pieces(archive, entry)) as pieces:
        return read_elf_stream(pieces)


def _pieces(archive: "ZipFile", entry: "ZipInfo") -> Generator[bytes, None, None]:
    """The member's bytes. zlib-ng inflates them, which is much faster than zipfile's zlib."""
    from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile

    from zlib_ng import zlib_ng

    if entry.compress_type != ZIP_DEFLATED:
        yield from _as_stored(archive, entry)
        return
    packed = copy(entry)
    packed.compress_type, packed.file_size = ZIP_STORED, entry.compress_size
    del packed.CRC
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    crc = size = 0
    with suppress(zlib_ng.error):  # type: ignore[arg-type]
        for data in _as_stored(archive, packed):
            while size <= entry.file_size and (piece := inflater.decompress(data, _PIECE)):
                crc, size = zlib_ng.crc32(piece, crc), size + len(piece)
                data = inflater.unconsumed_tail
                yield piece
    if (crc, size) != (entry.CRC, entry.file_size):
        raise BadZipFile(f"{entry.filename} is damaged")


def _as_stored(archive: "ZipFile", entry: "ZipInfo") -> Iterator[bytes]:
    with archive.open(entry) as member, progress.transfer(entry.filename, entry.file_size) as advance:
        while piece := member.read(_PIECE):
            advance(len(piece))
            yield piece
