"""Find the faults in a ZIP file's structure that PyPI refuses, or that installers misread."""

from collections.abc import Iterator
from operator import attrgetter

from tms_wheelkit.wheel.archive import (
    DESCRIPTOR_FLAG,
    ENCRYPTED_FLAG,
    IN_ZIP64,
    STORED,
    UTF8_FLAG,
    ZIP64_EXTRA,
    ZipArchive,
    ZipEntry,
    extra_fields,
    zip64_data,
)
from tms_wheelkit.wheel.inventory import Defect
from tms_wheelkit.wheel.unpack import BZIP2, LZMA

_REWRITE = "run tms-wheelkit repair, which writes the archive anew"
_REBUILD = "build the wheel again"
_PYPI_RATIO, _PYPI_RATIO_APPLIES_ABOVE = 50, 64 << 20
_UNSUPPORTED_FLAGS = 0x20 | 0x40  # patched data, strong encryption
_NEWEST_ZIP_VERSION = 63
_UNICODE_PATH_EXTRA = 0x7075
_DESCRIPTOR_SIZES = (12, 16, 20, 24)  # with or without a signature, and with 32-bit or 64-bit sizes
_RARE_METHODS = {BZIP2: "bzip2", LZMA: "LZMA"}


def zip_defects(archive: ZipArchive) -> Iterator[Defect]:
    """Yield each defect in the archive's structure. No member is inflated for this."""
    yield from _end_defects(archive)
    yield from _placement_defects(archive)
    yield from _duplicate_name_defects(archive)
    for entry in archive.entries:
        for message in _entry_problems(entry):
            yield _fixable(entry.name, message)
    unpacked = sum(entry.size for entry in archive.entries)
    if unpacked > max(_PYPI_RATIO_APPLIES_ABOVE, _PYPI_RATIO * archive.size):
        yield Defect(
            check="archive-format",
            file=None,
            message=f"unpacks to {unpacked / archive.size:.1f} times its size; PyPI refuses a compression "
            f"ratio over {_PYPI_RATIO} in a file that unpacks to over {_PYPI_RATIO_APPLIES_ABOVE >> 20} MiB",
            fix="leave out padding and repetitive data, or store some of it uncompressed",
        )


def _fixable(file: str | None, message: str) -> Defect:
    """Return a defect that rewriting the archive fixes."""
    return Defect(check="archive-format", file=file, message=message, fix=_REWRITE, fixed_by_rewrite=True)


def _end_defects(archive: ZipArchive) -> Iterator[Defect]:
    """Yield the defects in the archive's end records, and in what follows them."""
    directory = archive.directory
    if directory.trailing > 0:
        yield _fixable(None, f"has {directory.trailing:,} bytes of trailing data, which PyPI refuses")
    if directory.trailing < 0:
        yield _fixable(None, "ends in the middle of its ZIP comment")
    if directory.stated_count != len(archive.entries):
        stated, held = directory.stated_count, len(archive.entries)
        yield _fixable(
            None, f"states {stated:,} members but its directory holds {held:,}, which PyPI refuses"
        )
    if not directory.ends_agree:
        yield _fixable(None, "has ZIP and ZIP64 end records that disagree, which installers read differently")


def _placement_defects(archive: ZipArchive) -> Iterator[Defect]:
    """Yield a defect for each gap or overlap among the ZIP entries that come before the central directory."""
    ordered = sorted(archive.entries, key=attrgetter("header_offset"))
    leading = ordered[0].header_offset if ordered else 0
    if leading:
        yield _fixable(None, f"has {leading:,} bytes of leading data before the archive, which PyPI refuses")
    starts = [entry.header_offset for entry in ordered] + [archive.directory.offset]
    for entry, following in zip(ordered, starts[1:], strict=True):
        gap = following - entry.data_offset - entry.compressed_size
        is_descriptor = entry.local.flags & DESCRIPTOR_FLAG and gap in _DESCRIPTOR_SIZES
        if gap < 0:
            message = "overlaps what follows it in the archive"
            yield Defect(check="archive-format", file=entry.name, message=message, fix=_REBUILD)
        elif gap and not is_descriptor:
            yield _fixable(
                entry.name,
                f"is followed by {gap:,} bytes that the directory does not list, which PyPI refuses",
            )


def _duplicate_name_defects(archive: ZipArchive) -> Iterator[Defect]:
    """Yield a defect for each repeated name. It is fixable if all copies have the same content."""
    first: dict[str, ZipEntry] = {}
    alike: dict[str, bool] = {}
    for entry in archive.entries:
        other = first.setdefault(entry.name, entry)
        if other is not entry:
            is_same = other.crc == entry.crc and other.size == entry.size
            alike[entry.name] = alike.get(entry.name, True) and is_same
    for name, is_alike in alike.items():
        if is_alike:
            yield _fixable(name, "is a duplicate name in the archive, which PyPI refuses")
        else:
            yield Defect(
                check="archive-format",
                file=name,
                message="is a duplicate name with different contents: PyPI refuses it, and installers differ "
                "on which copy they take",
                fix="build the wheel again; replace files in it, never append them",
            )


def _entry_problems(entry: ZipEntry) -> Iterator[str]:
    """Yield a message for each fault in one entry's headers. A rewrite fixes all of them."""
    local = entry.local
    if (entry.flags | local.flags) & DESCRIPTOR_FLAG:
        yield "has its sizes in a data descriptor, which PyPI refuses"
    differing = _local_header_differences(entry)
    if differing:
        yield f"has a local header that disagrees with the directory on its {' and '.join(differing)}"
    if entry.method in _RARE_METHODS:
        yield f"is compressed with {_RARE_METHODS[entry.method]}; PyPI accepts only deflate"
    if entry.flags & _UNSUPPORTED_FLAGS or entry.version_needed & 0xFF > _NEWEST_ZIP_VERSION:
        yield "is marked as needing ZIP features that pip does not have"
    if entry.comment:
        yield "has a comment in the ZIP directory, which PyPI refuses"
    is_marked = entry.flags & local.flags & UTF8_FLAG
    if not is_marked and not entry.name.isascii() and entry.name.encode() == entry.raw_name:
        yield "has a UTF-8 name that is not marked as such, which PyPI refuses and pip garbles"
    if local.extra or entry.extra:
        problem = _extra_field_problem(entry)
        if problem:
            yield problem


def _local_header_differences(entry: ZipEntry) -> list[str]:
    """Return the names of the fields on which an entry's local header and the directory disagree."""
    local = entry.local
    pairs: list[tuple[str, object, object]] = [
        ("name", local.raw_name, entry.raw_name),
        ("compression method", local.method, entry.method),
        ("encryption", local.flags & ENCRYPTED_FLAG, entry.flags & ENCRYPTED_FLAG),
    ]
    if not local.flags & DESCRIPTOR_FLAG:
        pairs += [
            ("CRC", local.crc, entry.crc),
            ("sizes", _local_sizes(entry), (entry.size, entry.compressed_size)),
        ]
    return [what for what, in_header, in_directory in pairs if in_header != in_directory]


def _local_sizes(entry: ZipEntry) -> tuple[int, int]:
    """Return the size and the compressed size in an entry's local header, with ZIP64 values filled in."""
    size, compressed = entry.local.size, entry.local.compressed_size
    if IN_ZIP64 in (size, compressed):
        data = zip64_data(entry.local.extra)
        if size == IN_ZIP64:
            size = int.from_bytes(data[:8], "little")
        if compressed == IN_ZIP64:
            compressed = int.from_bytes(data[8:16] or data[:8], "little")
    return size, compressed


def _extra_field_problem(entry: ZipEntry) -> str | None:
    """Return a message for the first fault in an entry's extra fields, or None."""
    local, central = list(extra_fields(entry.local.extra)), list(extra_fields(entry.extra))
    for fields in (local, central):
        kinds = [kind for kind, _ in fields]
        if None in kinds:
            return "has a malformed extra field, which PyPI or installers refuse"
        if kinds.count(ZIP64_EXTRA) > 1 or kinds.count(_UNICODE_PATH_EXTRA) > 1:
            return "has a ZIP64 or Unicode name field twice, which PyPI and uv refuse"
        # In a Unicode path field, the name follows a version byte and a CRC.
        second_names = [data[5:] for kind, data in fields if kind == _UNICODE_PATH_EXTRA]
        if any(name not in (b"", entry.raw_name) for name in second_names):
            return "has a second name in an extra field, so installers differ on where it goes"
    if any(kind == ZIP64_EXTRA and not _is_valid_local_zip64(data, entry) for kind, data in local):
        return "has a wrong ZIP64 field in its local header, which PyPI or uv refuses"
    if any(kind == ZIP64_EXTRA and len(data) != 8 * entry.zip64_fields for kind, data in central):
        return "has a ZIP64 field with values that its directory record does not call for, which uv refuses"
    return None


def _is_valid_local_zip64(data: bytes, entry: ZipEntry) -> bool:
    """Return whether both PyPI and uv accept this ZIP64 field in an entry's local header.

    PyPI takes the compressed size from the field whenever it is there, and uv refuses a spare value.
    """
    local = entry.local
    if local.flags & DESCRIPTOR_FLAG or not data:
        return True
    size, compressed = entry.size.to_bytes(8, "little"), entry.compressed_size.to_bytes(8, "little")
    zip64_fields = (local.size, local.compressed_size).count(IN_ZIP64)
    if zip64_fields == 1:
        return entry.method == STORED and data == size
    # Before Python 3.11.4, zipfile wrote this even if neither size needed ZIP64. PyPI and uv tolerate that.
    return data == size + compressed
