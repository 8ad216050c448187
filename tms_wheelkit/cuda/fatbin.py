"""Find the device code in a file: its fatbins, or the single cubin or PTX module that the file is.

A fatbin is a container with one entry for each GPU target. nvcc also writes a small wrapper record for each
fatbin that CUDA's runtime is to register. The format is undocumented.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from tms_wheelkit.cuda.gpus import DeviceCode, Fatbin
from tms_wheelkit.elf.dynamic import DynamicSection
from tms_wheelkit.elf.image import (
    MAGIC,
    PF_W,
    PT_DYNAMIC,
    PT_LOAD,
    SHT_NOBITS,
    DataSource,
    ElfImage,
    FileSource,
    MalformedFileError,
    Section,
    pieces,
)

MAX_ENTRIES = 1_000_000
_FINISHED, _RELOCATABLE, _WRAPPERS = ".nv_fatbin", "__nv_relfatbin", ".nvFatBinSegment"  # section names
_WRAPPER = struct.Struct("<4xIQ8x")  # version, address of the fatbin
_WRAPPER_START = re.compile(rb"\xb1CbF[\1\2]\0\0\0.{16}", re.DOTALL)
_DEVICE_LINK_VERSION = 2
_LARGEST_EMPTY_CUBIN = 4096  # a cubin without code takes under 2 KiB
_MAGIC = struct.pack("<I", 0xBA55ED50)
_CONTAINER = struct.Struct("<6xHQ")  # header size, size of the entries
_KNOWN_START = _MAGIC + struct.pack("<HH", 1, _CONTAINER.size)  # version, header size
_START = re.compile(re.escape(_KNOWN_START))  # twice as fast as bytes.find
_ARCHITECTURES = range(10, 1000)
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")  # kind, header and payload sizes, minor, major, architecture, flags
_UNPACKED_SIZE = struct.Struct("<56xQ")  # zero where the payload is not compressed
_KINDS: dict[int, Literal["cubin", "ptx", "lto"]] = {1: "ptx", 2: "cubin", 8: "lto"}
_ONE_GPU, _ONE_FAMILY, _PACKED = 0x100000, 0x200000, 0x2000 | 0x8000  # an entry's flags
_HEADER_READ_SIZE = 64  # enough for the header of a fatbin or of an entry
_PADDING_EXCERPT = 1024  # covers what _skip_padding reads between fatbins aligned to 512 bytes
_MAX_EXCERPTS = 100_000
_MAX_WRAPPER_RANGES = 16
_PADDING = re.compile(b"\0*")
_PTX_START = re.compile(rb"(?:\s|//.*\n)*\.version (\d\d?)\.(\d\d?)\s+\.target sm_(\d{2,3})([af]?)")
_PTX_START_SIZE = 4096
_CUBIN_ONE_GPU = b"\2\x09\1\0"  # the first attribute in .nv.compat, since CUDA 13


class FatbinEntry(NamedTuple):
    """One entry of a fatbin, and its position in the file."""

    offset: int
    length: int  # with its header
    code: DeviceCode | None  # None for an unknown kind, which a newer toolkit may add
    has_no_kernels: bool


class FatbinContainer(NamedTuple):
    """A fatbin and its position in the file. A bare cubin or PTX file counts as a fatbin with one entry."""

    offset: int
    size: int  # with its header
    entries: list[FatbinEntry]
    is_understood: bool  # whether its header and all its entries have known formats
    # CUDA's runtime registers "finished" and "relocatable" code. The program loads "loose" code itself.
    role: Literal["finished", "relocatable", "loose"] = "loose"

    @property
    def fatbin(self) -> Fatbin:
        """The device code of its entries. Empty if it has no kernels."""
        if all(entry.has_no_kernels for entry in self.entries):
            return ()
        is_loose = self.role == "loose"
        return tuple(entry.code._replace(is_loose=is_loose) for entry in self.entries if entry.code)


def containers_in_file(path: Path) -> Iterator[FatbinContainer]:
    """Yield each fatbin in a file of any kind. The driver can load the `size` bytes at its `offset`."""
    with path.open("rb") as file:
        yield from containers_of(FileSource(file))


def containers_of(source: DataSource, starts: Iterable[int] | None = None) -> list[FatbinContainer]:
    """Return a file's fatbins. Raise MalformedFileError if one in the sections that nvcc writes is damaged.

    To save a search, pass the `starts` of a HeaderSpotter that has seen the whole file.
    """
    image = _image_of(source)
    module = _cubin_code(image) if image else _ptx_code(source)
    if module:
        entry = FatbinEntry(offset=0, length=source.size, code=module, has_no_kernels=False)
        return [FatbinContainer(offset=0, size=source.size, entries=[entry], is_understood=False)]
    registered = list(_containers_in_sections(image)) if image else []
    if starts is None:
        spotter = HeaderSpotter()
        for piece in pieces(source, 0, source.size):
            spotter.search(piece)
        starts = spotter.starts
    others = list(_containers_elsewhere(source, starts, registered))
    if image and others and not registered:
        return _with_roles_from_wrappers(image, others)
    return registered + others


def read_fatbins(source: DataSource, starts: Iterable[int] | None = None) -> tuple[Fatbin, ...]:
    """Return a file's fatbins that hold kernels. For a GPU to be supported, each needs an entry that runs on it."""
    by_role: dict[str, dict[int, Fatbin]] = {"finished": {}, "relocatable": {}, "loose": {}}
    for container in containers_of(source, starts):
        fatbin = container.fatbin
        if fatbin:
            by_role[container.role][container.offset] = fatbin
    finished = by_role["finished"]
    relocatable = list(by_role["relocatable"].values())
    linked: list[Fatbin] = []  # the results of device links
    if len(finished) + len(relocatable) > 1:
        versions = _wrapper_versions(ElfImage(source))
        for offset in list(finished):
            if versions.get(offset) == _DEVICE_LINK_VERSION:
                linked.append(finished.pop(offset))
    if relocatable:
        # A device link keeps no PTX. If its cubins do not fit the GPU, the driver links the relocatable code
        # again. So those cubins are one more way to run that code, and do not count as a fatbin of their own.
        narrowest = min(relocatable, key=_count_cubins_and_ptx)
        relocatable[relocatable.index(narrowest)] += tuple(chain.from_iterable(linked))
        linked = []
    elif finished:
        # nvcc makes a device link even when there is nothing to link. The result holds no kernel, and is for
        # the GPU on the link's command line, or else for nvcc's default one.
        linked = [fatbin for fatbin in linked if not _is_empty_link(fatbin)]
    return (*finished.values(), *relocatable, *linked, *by_role["loose"].values())


def _count_cubins_and_ptx(fatbin: Fatbin) -> int:
    """Return how many of a fatbin's entries are cubins or PTX."""
    return len([code for code in fatbin if code.kind != "lto"])


def _is_empty_link(fatbin: Fatbin) -> bool:
    """Return whether a fatbin from nvcc's device link step has only entries that are too small to hold code."""
    return all(code.size <= _LARGEST_EMPTY_CUBIN for code in fatbin)


def _image_of(source: DataSource) -> ElfImage | None:
    """Return the file as an ELF image, or None if it has no valid ELF header."""
    if source.read(0, len(MAGIC)) != MAGIC:
        return None
    try:
        return ElfImage(source)
    except MalformedFileError:
        return None


def _cubin_code(image: ElfImage) -> DeviceCode | None:
    """Return the device code that an ELF file is, or None if the file is not a cubin."""
    if image.machine != "cuda":
        return None
    flags, version = image.header.flags, image.ident[8]
    if version >= 8:  # this version of the format rearranged the flags
        sm = (flags >> 8) & 0xFF
        is_for_one_gpu = bool(flags & 0x8)
    else:
        sm = flags & 0xFF
        is_for_one_gpu = bool(flags & 0x800)
    attributes = _find_section(image, ".nv.compat")
    if attributes and image.source.read(attributes.offset, len(_CUBIN_ONE_GPU)) == _CUBIN_ONE_GPU:
        is_for_one_gpu = True
    if sm not in _ARCHITECTURES or not image.sections:
        return None
    suffix = "a" if is_for_one_gpu else ""
    return DeviceCode("cubin", sm, suffix, size=image.source.size, isa=(1, version))


def _ptx_code(source: DataSource) -> DeviceCode | None:
    """Return the device code that a text file is, or None if the file is not PTX."""
    match = _PTX_START.match(source.read(0, _PTX_START_SIZE))
    if not match:
        return None
    major, minor, sm, suffix = match.groups()
    return DeviceCode("ptx", int(sm), suffix.decode(), size=source.size, isa=(int(major), int(minor)))


def _find_section(image: ElfImage, name: str) -> Section | None:
    """Return the first section with this name that has content in the file, or None."""
    return next((s for s in image.sections if s.name == name and s.type != SHT_NOBITS), None)


def _containers_in_sections(image: ElfImage) -> Iterator[FatbinContainer]:
    """Yield the fatbins in the two sections where nvcc puts them."""
    for name in (_FINISHED, _RELOCATABLE):
        section = _find_section(image, name)
        if not section:
            continue
        if section.offset + section.size > image.source.size:
            raise MalformedFileError(f"is cut short: its {name} section ends past the file")
        for container in read_containers(image.source, section.offset, section.offset + section.size):
            yield container._replace(role="finished" if name == _FINISHED else "relocatable")


def _containers_elsewhere(
    source: DataSource, starts: Iterable[int], known: list[FatbinContainer]
) -> Iterator[FatbinContainer]:
    """Yield the fatbins at the offsets in `starts`, apart from the `known` ones.

    The magic number also occurs in ordinary data, so a fatbin counts only if all its entries make sense.
    """
    sizes = {container.offset: container.size for container in known}
    budget = _HeaderBudget()
    done = 0  # the end of the last fatbin
    for at in starts:
        if at in sizes:
            done = at + sizes[at]
        if at < done:
            continue
        try:
            container = _read_container(source, at, source.size, budget)
        except MalformedFileError:
            budget.spend()
            continue
        codes = [entry.code for entry in container.entries if entry.code]
        if codes and all(code.sm in _ARCHITECTURES for code in codes):
            done = at + container.size
            yield container


def _with_roles_from_wrappers(image: ElfImage, containers: list[FatbinContainer]) -> list[FatbinContainer]:
    """Return the fatbins, with those that CUDA's runtime registers marked as "finished" or "relocatable".

    This is for a file with no fatbin section, so it goes by the wrappers, the records that register fatbins.
    """
    versions = _wrapper_versions(image)
    links = [each for each in containers if versions.get(each.offset) == _DEVICE_LINK_VERSION]
    has_linked_code = any(each.fatbin for each in links)
    marked = []
    for each in containers:
        if each not in links and has_linked_code:
            marked.append(each._replace(role="relocatable"))
        elif each.offset in versions:
            marked.append(each._replace(role="finished"))
        else:
            marked.append(each)
    return marked


class _Wrapper(NamedTuple):
    """The record through which CUDA's runtime registers a fatbin."""

    version: int  # _DEVICE_LINK_VERSION for the result of a device link
    fatbin_address: int


def _wrapper_versions(image: ElfImage) -> dict[int, int]:
    """Return the version field of each wrapper (the record that registers a fatbin), by the fatbin's file offset."""
    versions = {}
    with suppress(MalformedFileError):  # the file's ELF facts report such damage
        wrappers = dict(_wrappers(image))
        pointers = {address: wrapper.fatbin_address for address, wrapper in wrappers.items()}
        # lld and gold may leave a pointer at zero, for the loader to fill in.
        table = image.find(PT_DYNAMIC) if 0 in pointers.values() else None
        if table:
            for address, _, *addend in DynamicSection(image, table.segment.address).relocations():
                if addend and pointers.get(address) == 0:
                    pointers[address] = addend[0]
        for address, fatbin_address in pointers.items():
            offset, _ = image.locate(fatbin_address, "fatbin")
            versions[offset] = wrappers[address].version
    return versions


def _wrappers(image: ElfImage) -> Iterator[tuple[int, _Wrapper]]:
    """Yield each record that registers a fatbin with CUDA's runtime, with the address of its pointer field.

    In a file without sections, all writable segments are searched.
    """
    ranges = [(s.offset, s.address, s.size) for s in image.sections if s.name == _WRAPPERS]
    if not image.sections:
        for kind, flags, load in image.program_headers:
            if kind == PT_LOAD and flags & PF_W:
                ranges.append((load.offset, load.address, load.file_size))
    for offset, address, size in ranges[:_MAX_WRAPPER_RANGES]:
        end = address
        for piece in pieces(image.source, offset, size, _WRAPPER.size):
            # Each piece but the first repeats the end of the one before.
            start = end if end == address else end - _WRAPPER.size
            for found in _WRAPPER_START.finditer(piece):
                yield start + found.start() + 8, _Wrapper(*_WRAPPER.unpack(found[0]))
            end = start + len(piece)


class _HeaderBudget:
    """Counts the headers that are read, so that a hostile file cannot take unlimited time."""

    def __init__(self) -> None:
        self._left = MAX_ENTRIES

    def spend(self) -> None:
        """Count one header. Raise MalformedFileError once there are too many."""
        self._left -= 1
        if self._left < 0:
            raise MalformedFileError(f"has fatbin entries beyond the limit of {MAX_ENTRIES:,}")


def read_containers(source: DataSource, at: int, end: int) -> Iterator[FatbinContainer]:
    """Yield the fatbins that follow one another from `at` to `end`, with only zeros between them."""
    budget = _HeaderBudget()
    at = _skip_padding(source, at, end)
    while at < end:
        container = _read_container(source, at, end, budget)
        yield container
        at = _skip_padding(source, at + container.size, end)


def _read_container(source: DataSource, at: int, end: int, budget: _HeaderBudget) -> FatbinContainer:
    """Read the fatbin at an offset. Raise MalformedFileError if it is damaged or runs past `end`."""
    header = source.read(at, min(_CONTAINER.size, end - at))
    if len(header) < _CONTAINER.size or not header.startswith(_MAGIC):
        raise MalformedFileError(f"has a damaged fatbin: no header at offset {at:#x}")
    header_size, size = _CONTAINER.unpack(header)
    if header_size < _CONTAINER.size or at + header_size + size > end:
        raise MalformedFileError(f"has a damaged fatbin: the one at offset {at:#x} does not fit its section")
    entries = []
    for entry in _read_entries(source, at + header_size, at + header_size + size):
        budget.spend()
        entries.append(entry)
    if not entries:
        budget.spend()
    is_understood = header.startswith(_KNOWN_START) and all(entry.code for entry in entries)
    return FatbinContainer(at, header_size + size, entries, is_understood)


def _skip_padding(source: DataSource, at: int, end: int) -> int:
    """Return the offset of the first byte from `at` on that is not zero, or `end` if there is none."""
    step = _HEADER_READ_SIZE
    while at < end:
        data = source.read(at, min(step, end - at))
        if not data:
            break
        rest = data.lstrip(b"\0")
        if rest:
            return at + len(data) - len(rest)
        at += len(data)
        step = min(2 * step, 1 << 20)
    return end


def _read_entries(source: DataSource, at: int, end: int) -> Iterator[FatbinEntry]:
    """Yield the entries of the fatbin whose content runs from `at` to `end`."""
    while at < end:
        header = source.read(at, min(_HEADER_READ_SIZE, end - at)).ljust(_HEADER_READ_SIZE, b"\0")
        kind, header_size, size, minor, major, sm, flags = _ENTRY.unpack_from(header)
        if header_size < _ENTRY.size or at + header_size + size > end:
            raise MalformedFileError(f"has a damaged fatbin: the entry at offset {at:#x} does not fit it")
        code = None
        has_no_kernels = False
        if kind in _KINDS:
            is_packed = bool(flags & _PACKED)
            code = DeviceCode(_KINDS[kind], sm, _suffix_of(flags), size, (major, minor), is_packed)
            unpacked_size = _UNPACKED_SIZE.unpack(header)[0] if header_size >= _UNPACKED_SIZE.size else 0
            has_no_kernels = (unpacked_size or size) in _sizes_without_kernels(code)
        yield FatbinEntry(at, header_size + size, code, has_no_kernels)
        at += header_size + size


def _suffix_of(flags: int) -> str:
    """Return the letter after an entry's GPU number: "a" for one GPU, "f" for one family, or none."""
    if flags & _ONE_GPU:
        return "a"
    if flags & _ONE_FAMILY:
        return "f"
    return ""


def _sizes_without_kernels(code: DeviceCode) -> range:
    """Return the sizes of a fatbin entry of this kind whose source has no kernels. Even an empty kernel is larger."""
    if code.kind == "lto":
        return range(0)
    if code.kind == "ptx":
        return range(40, 72)
    if code.isa < (1, 8):  # the cubin's format, which CUDA 13 and Blackwell changed
        return range(256, 1280)
    return range(256, 2560 if code.sm < 100 else 4096)


def _starts_in(chunk: bytes) -> list[int]:
    """Return the offsets in a chunk at which a fatbin's header may start."""
    # Most chunks have none, and the C library finds that out three times as fast as Python does.
    if sys.platform == "linux" and not _memmem()(chunk, len(chunk), _KNOWN_START, len(_KNOWN_START)):
        return []
    return [match.start() for match in _START.finditer(chunk)]


@cache
def _memmem() -> Callable[[bytes, int, bytes, int], int | None]:
    """Return the C library's memmem function."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t
    )
    return prototype(("memmem", ctypes.PyDLL(None)))


class HeaderSpotter:
    """Finds where fatbins may start in a file that is read in chunks, and picks out their likely headers.

    Keeping those excerpts saves inflating hundreds of megabytes again. A wrong or missed excerpt only costs
    time, and changes no result.
    """

    def __init__(self) -> None:
        self.starts: list[int] = []
        self._seen = 0  # bytes searched so far
        self._tail = b""  # the last of them, for a start that spans two chunks
        self._next: int | None = None  # the offset of the next likely header
        self._container_end = 0
        self._budget = _MAX_EXCERPTS

    def search(self, chunk: bytes) -> list[int]:
        """Add to `starts` where fatbins may start in the next chunk. Return the offsets of matches wholly inside it."""
        reach = len(_KNOWN_START) - 1
        across = (self._tail + chunk[:reach]).find(_KNOWN_START)
        if across >= 0:
            self.starts.append(self._seen - len(self._tail) + across)
        found = [self._seen + at for at in _starts_in(chunk)]
        if len(self.starts) <= MAX_ENTRIES:
            self.starts += found
        self._seen += len(chunk)
        self._tail = (self._tail + chunk[-reach:])[-reach:]
        return found

    def excerpts(self, chunk: bytes) -> Iterator[tuple[int, bytes]]:
        """Search the next chunk, and yield the offset and bytes of each likely header in it."""
        chunk_offset = self._seen
        found = iter(self.search(chunk))
        if self._next is None:
            self._next = next(found, None)
        while self._next is not None and self._next < self._seen and self._budget:
            position = self._next
            start = position - chunk_offset
            self._budget -= 1
            size = _PADDING_EXCERPT if chunk[start] == 0 else _HEADER_READ_SIZE
            yield position, chunk[start : start + size]
            distance = self._distance_to_next_header(chunk, start, position)
            if distance:
                self._next = position + distance
            else:
                self._next = next((at for at in found if at > position), None)
                self._container_end = 0

    def _distance_to_next_header(self, chunk: bytes, start: int, position: int) -> int:
        """Return the distance from a header to the next one, or zero if that is not known.

        The header is at `start` in the chunk, and at `position` in the file.
        """
        if start + _ENTRY.size > len(chunk):
            return max(self._container_end - position, 0)
        if position < self._container_end:
            kind, header_size, size = _ENTRY.unpack_from(chunk, start)[:3]
            fits = kind in _KINDS and position + header_size + size <= self._container_end
            return int(header_size + size) if fits else 0
        if chunk.startswith(_MAGIC, start):
            header_size, size = _CONTAINER.unpack_from(chunk, start)
            self._container_end = position + header_size + size
            return int(header_size)
        padding = _PADDING.match(chunk, start)
        return padding.end() - start if padding else 0
