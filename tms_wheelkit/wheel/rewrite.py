"""Write a new wheel from an old one and a list of changes. See docs/internals/splicing.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO

from tms_wheelkit import cache
from tms_wheelkit.errors import InputError, SettingsError, ToolError
from tms_wheelkit.failures import from_os_error
from tms_wheelkit.files import atomic_write
from tms_wheelkit.process import usable_cores
from tms_wheelkit.wheel.archive import ZipArchive, file_stamp
from tms_wheelkit.wheel.encode import (
    EncodedMember,
    Encoder,
    OutputMember,
    Span,
    changed_while_reading,
    list_output_members,
    read_span,
)
from tms_wheelkit.wheel.inventory import Defect, Inventory, WheelChanges
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.record import format_record
from tms_wheelkit.wheel.splice import Deflater
from tms_wheelkit.wheel.zipwriter import ZipWriter

_MOST_MEMBERS_AT_ONCE = 8  # each lies unpacked in the scratch folder
_MOST_DEFLATERS = 64  # each has a few pieces in memory
_BUFFER_SIZE = 1 << 18


def rewrite_wheel(
    inventory: Inventory, changes: WheelChanges, destination: Path, *, jobs: int | None = None
) -> Inventory:
    """Write the wheel with these changes to `destination`, and return the new wheel's inventory.

    The file appears whole and checked, or not at all.
    """
    check_rewritable(inventory)
    items, record = list_output_members(inventory, changes)
    jobs = jobs or usable_cores()
    archive = inventory.archive
    try:
        if destination.exists() and destination.samefile(inventory.path):
            raise SettingsError(
                f"{destination} is the input, which is never written over", fix="choose another --output-dir"
            )
        _check_unchanged(archive)
        with atomic_write(destination) as partial:
            with _encoder_and_pool(inventory, changes.date, jobs) as (encoder, pool):
                members = _encode_all(items, encoder, pool)
                encoded = _write_zip(archive.path, members, partial, encoder, record)
            _check_unchanged(archive)
            written = _read_back(partial, destination, encoded, archive, jobs)
            # The changes may have brought names that installers refuse.
            new_names = {*changes.write, *changes.add, *changes.rename.values()}
            of_new_names = [defect for defect in written.defects if defect.file in new_names]
            refuse_unfixable_defects(
                inventory.path, [each for each in of_new_names if each.check == "archive-format"]
            )
    except OSError as error:
        error.filename = error.filename or destination
        raise from_os_error(error) from None
    return written


def check_rewritable(inventory: Inventory) -> None:
    """Raise InputError if the wheel has a defect that a rewrite would keep, or would hide with a new RECORD."""
    refuse_unfixable_defects(inventory.path, inventory.defects)


def refuse_unfixable_defects(path: Path, defects: Iterable[Defect]) -> None:
    """Raise InputError if any of these defects is fatal, and is not fixed by rewriting the wheel."""
    unfixable = [defect for defect in defects if defect.fatal and not defect.fixed_by_rewrite]
    if unfixable:
        first = unfixable[0]
        others = f" (and {len(unfixable) - 1} more faults)" if len(unfixable) > 1 else ""
        raise InputError(f"cannot repair {path}: {first.file or 'it'} {first.message}{others}", fix=first.fix)


def _check_unchanged(archive: ZipArchive) -> None:
    """Raise InputError if the source wheel has changed since it was read."""
    if file_stamp(archive.path) != archive.stamp:
        raise changed_while_reading(archive.path)


@contextmanager
def _encoder_and_pool(
    inventory: Inventory, date: int | None, jobs: int
) -> Iterator[tuple[Encoder, ThreadPoolExecutor]]:
    """Yield an encoder, and the thread pool to run it on. Unfinished work is cancelled when the block ends.

    Members and their pieces have separate pools, since a member waits for its pieces and for the disk.
    """
    deflaters = min(jobs, _MOST_DEFLATERS)
    members_at_once = 1 if jobs == 1 else min(jobs + 1, _MOST_MEMBERS_AT_ONCE)
    with (
        cache.scratch("rewrite") as scratch,
        ThreadPoolExecutor(2 * deflaters) as piece_pool,
        ThreadPoolExecutor(members_at_once) as member_pool,
    ):
        encoder = Encoder(
            inventory.archive,
            template=f"{inventory.dist_info}/METADATA",
            date=date,
            deflater=Deflater(piece_pool, deflaters),
            scratch=scratch,
        )
        try:
            yield encoder, member_pool
        finally:
            encoder.stop.set()
            member_pool.shutdown(cancel_futures=True)


def _encode_all(
    items: Sequence[OutputMember], encoder: Encoder, pool: ThreadPoolExecutor
) -> Iterator[EncodedMember]:
    """Yield the encoded members in order. Work on the largest starts first."""
    copies = [encoder.copy_if_unchanged(item) for item in items]
    changed = [item for item, copy in zip(items, copies, strict=True) if copy is None]
    changed.sort(key=_expected_size, reverse=True)
    futures = {item.name: pool.submit(encoder.encode, item) for item in changed}
    for item, copy in zip(items, copies, strict=True):
        yield copy or futures[item.name].result()


def _expected_size(item: OutputMember) -> int:
    """Return about how many bytes must be processed to encode a member."""
    if isinstance(item.content, Path):
        return item.content.stat().st_size
    return item.member.size if item.member else 0


def _write_zip(
    source_path: Path, members: Iterable[EncodedMember], path: Path, encoder: Encoder, record: str
) -> list[EncodedMember]:
    """Write the members and then their RECORD to a new ZIP file. Return all that was written."""
    written: list[EncodedMember] = []
    with source_path.open("rb", _BUFFER_SIZE) as source, path.open("xb", _BUFFER_SIZE) as file:
        writer = ZipWriter(file)
        for member in members:
            writer.add(member.header, _compressed(member.spans, source))
            written.append(member)
        rows = ((member.header.name, member.sha256, member.header.size) for member in written)
        last = encoder.encode(OutputMember(record, member=None, content=format_record(rows, record)))
        writer.add(last.header, _compressed(last.spans, source))
        writer.finish()
    return [*written, last]


def _compressed(spans: Iterable[Span], source: BinaryIO) -> Iterator[bytes]:
    """Yield the bytes of these spans, from the source wheel or from their scratch files."""
    for start, end, scratch_file in spans:
        if scratch_file is None:
            yield from read_span(source, start, end)
        else:
            with scratch_file.open("rb") as file:
                yield from read_span(file, start, end)


def _read_back(
    path: Path, destination: Path, encoded: Sequence[EncodedMember], source: ZipArchive, jobs: int
) -> Inventory:
    """Read the new wheel and return its inventory. Raise ToolError if a member is not as it was meant to be.

    New streams are inflated and hashed. A copied stream need only equal the source's, whose hash was checked.
    """
    known = {member.header.name: member.facts for member in encoded if member.facts}
    copies = {member.header.name: member.spans[0] for member in encoded if member.is_copy}
    written = read_wheel(path, jobs=jobs, published_as=destination, known=known, trusted=copies)
    hashes = {member.header.name: member.sha256 for member in encoded}
    found = {member.name: member.sha256 for member in written.members}
    wrong = [name for name, _ in found.items() ^ hashes.items()]
    if not wrong:
        wrong = _miscopied(path, written, copies, source)
    if wrong:
        raise ToolError(
            f"{min(wrong)} did not read back from {destination.name} as it was written, so the wheel was not kept",
            fix="check that the input is not changing and that the disk is sound; if it recurs, report a bug",
        )
    return written


def _miscopied(path: Path, written: Inventory, copies: Mapping[str, Span], source: ZipArchive) -> list[str]:
    """Return the names of the copied members whose compressed bytes differ from the source's."""
    wrong = []
    with path.open("rb", _BUFFER_SIZE) as new, source.path.open("rb", _BUFFER_SIZE) as old:
        for name, (start, end, _) in copies.items():
            entry = written.archive.files[name]
            new_chunks = read_span(new, entry.data_offset, entry.data_offset + entry.compressed_size)
            old_chunks = read_span(old, start, end)
            if any(copy != original for copy, original in zip_longest(new_chunks, old_chunks)):
                wrong.append(name)
    return wrong
