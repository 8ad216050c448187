"""Read the ELF facts of a library in a wheel on an index."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from zlib_ng import zlib_ng

from tms_wheelkit import progress
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf, Symbols
from tms_wheelkit.elf.leading_exports import leading_exports
from tms_wheelkit.elf.read import read_elf, read_elf_stream
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, ResolvedPackage
from tms_wheelkit.index.unpacked import UnpackedWheel
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.wheel.names import installed_path

_MAX_LIBRARY_SIZE = 8 << 30
_CHUNK_SIZE = 1 << 20
_PIECE_SIZE = 1 << 16


def library_facts(index: Index, provider: ResolvedPackage, path: str, *, symbols: bool = False) -> Elf | None:
    """Return the facts of the library that `provider` installs at `path`, with its symbols only if asked for.

    Return None if the file is damaged or is not an ELF, or if the run is offline and the file is not cached.
    """
    in_catalogue = _facts_in_catalogue(provider, path)
    if in_catalogue and not symbols:
        return in_catalogue
    with suppress(NotCached, UnusableFile):
        file = index.file_of(provider)
        size = index.layout(file).libraries.get(path)
        if size is None or size > _MAX_LIBRARY_SIZE:
            return None
        if in_catalogue and size > _CHUNK_SIZE:
            # Only the exports are missing. The catalogue has them for some large libraries, and many others have
            # them at the start of the file.
            soname = path.rpartition("/")[2]
            exports = catalogue.recorded_exports(soname, file.sha256) or exports_at_start(index, file, path)
            if exports:
                return replace(in_catalogue, symbols=Symbols((), frozenset(exports)))
        return read_library(index, file, path, symbols=symbols)
    return None


def _facts_in_catalogue(provider: ResolvedPackage, path: str) -> Elf | None:
    """Return the facts that the built-in catalogue has for one of NVIDIA's libraries, or None.

    The catalogue holds them because a dynamic section can lie hundreds of megabytes into its wheel, and a
    deflate stream can only be read from its start.
    """
    package = catalogue.package_named(provider.name)
    arch = next((arch for arch in ARCHES if provider.filename.endswith(f"_{arch}.whl")), None)
    if not package or not arch:
        return None
    soname = path.rpartition("/")[2]
    return package.library_facts(soname, arch, provider.version)


def read_library(index: Index, file: IndexFile, path: str, *, symbols: bool) -> Elf | None:
    """Read a library's facts from its wheel, or from the cache if they were read before.

    The symbols have their own cache entry, because they are large and often not needed.
    """
    import msgspec  # imported here, because verifying a wheel with no requirements never needs it

    symbols_topic = f"symbols {path}"

    def read_from_wheel() -> Elf | None:
        return index.read_archive(file, lambda archive: read_elf_member(archive, path))

    def compute_facts() -> object:
        """Read the library, cache its symbols, and return its other ELF facts as JSON data. None if it is not ELF."""
        elf = read_from_wheel()
        if elf is None:
            return None
        # Cache the symbols now, so that the library need not be read again for them.
        index.cached_fact(file, symbols_topic, lambda: msgspec.to_builtins(elf.symbols))
        return msgspec.to_builtins(replace(elf, symbols=None, debug_size=0))

    def compute_symbols() -> object:
        """Read the library, and return its symbols as JSON data. None if it is not ELF."""
        elf = read_from_wheel()
        return msgspec.to_builtins(elf.symbols) if elf else None

    facts = index.cached_fact(file, f"elf {path}", compute_facts)
    if facts is None:
        return None
    if symbols:
        facts = facts | {"symbols": index.cached_fact(file, symbols_topic, compute_symbols)}
    return msgspec.convert(facts, Elf)


def exports_at_start(index: Index, file: IndexFile, path: str) -> list[str]:
    """Return a library's exported symbols if its first chunk holds them all, and otherwise an empty list."""

    def read(archive: ZipFile) -> list[str]:
        """Read the start of the library piece by piece, until its exports are found or the limit is reached."""
        head = b""
        with archive.open(_find_member(archive, path)) as member:
            # Most libraries' tables fit in the first piece, and then no more is downloaded.
            for _ in range(_CHUNK_SIZE // _PIECE_SIZE):
                head += member.read(_PIECE_SIZE)
                exports = leading_exports(head)
                if exports:
                    return sorted(exports)
        return []

    return list(index.cached_fact(file, f"exports {path}", lambda: index.read_archive(file, read)))


def _find_member(archive: ZipFile, path: str) -> ZipInfo:
    """Return the member of a wheel that is installed at `path`."""
    return next(entry for entry in archive.infolist() if installed_path(entry.filename) == path)


def read_elf_member(archive: ZipFile, path: str) -> Elf | None:
    """Parse the member that is installed at `path` as an ELF file. Return None if it is not one."""
    entry = _find_member(archive, path)
    if isinstance(archive, UnpackedWheel):
        return read_elf(archive.checked_path(entry))
    with closing(_inflated_chunks(archive, entry)) as chunks:
        return read_elf_stream(chunks)


def _inflated_chunks(archive: ZipFile, entry: ZipInfo) -> Generator[bytes, None, None]:
    """Yield a member's contents in chunks, inflated by zlib-ng, which is much faster than zipfile's zlib."""
    if entry.compress_type != ZIP_DEFLATED:
        yield from _read_chunks(archive, entry)
        return
    # Describe the member as uncompressed and without a CRC, so that zipfile returns the raw deflate stream.
    raw_entry = copy(entry)
    raw_entry.compress_type = ZIP_STORED
    raw_entry.file_size = entry.compress_size
    del raw_entry.CRC

    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    crc = 0
    size = 0
    # A damaged stream fails the check below.
    with suppress(zlib_ng.error):  # type: ignore[arg-type]
        for compressed in _read_chunks(archive, raw_entry):
            while size <= entry.file_size:
                chunk = inflater.decompress(compressed, _CHUNK_SIZE)
                if not chunk:
                    break
                crc = zlib_ng.crc32(chunk, crc)
                size += len(chunk)
                compressed = inflater.unconsumed_tail
                yield chunk
    if crc != entry.CRC or size != entry.file_size:
        raise BadZipFile(f"{entry.filename} is damaged")


def _read_chunks(archive: ZipFile, entry: ZipInfo) -> Iterator[bytes]:
    """Yield a member in chunks as zipfile reads it, and report the progress."""
    with archive.open(entry) as member, progress.transfer(entry.filename, entry.file_size) as advance:
        while chunk := member.read(_CHUNK_SIZE):
            advance(len(chunk))
            yield chunk
