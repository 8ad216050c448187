"""List the members of a rewritten wheel, and compress each with the least work: copy, splice or deflate."""

import hashlib
import shutil
import stat
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from zlib_ng import zlib_ng

from tms_wheelkit.elf.edit import apply_edit
from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel.archive import DEFLATED, STORED, ZipArchive, ZipEntry
from tms_wheelkit.wheel.inventory import Inventory, WheelChanges, WheelMember
from tms_wheelkit.wheel.record import SIGNATURE_FILES
from tms_wheelkit.wheel.splice import SHORTEST_RUN, BlockRun, Copy, Deflater, inflate_to, splice
from tms_wheelkit.wheel.unpack import DamagedError, member_chunks, until_stopped
from tms_wheelkit.wheel.zipwriter import MemberHeader, TimeAndMode

_UNIX = 3  # ZIP's number for the system whose file modes a header holds
_DEFAULT_MODE = 0o644
_FIRST_DATE, _LAST_DATE = 315532800, 4354819198  # ZIP has the years from 1980 to 2107
_CHUNK_SIZE = 1 << 20


@dataclass(frozen=True)
class OutputMember:
    """A member of the new wheel, and where its content comes from."""

    name: str
    member: WheelMember | None  # the member of the source wheel that it replaces
    content: bytes | Path | None = None  # None keeps the source member's content
    edit: ElfEdit | None = None
    mode: int | None = None  # None keeps the source member's mode


def list_output_members(inventory: Inventory, changes: WheelChanges) -> tuple[list[OutputMember], str]:
    """Return the new wheel's members in order, without RECORD, and the name of RECORD, which comes last."""
    members = {member.name: member for member in inventory.members}
    # Sorted, so that the order in which changes were listed has no effect on the wheel's bytes.
    new_names = sorted({*changes.write, *changes.add} - members.keys())
    unknown = {*changes.remove, *changes.edit, *changes.rename}.difference(members, new_names)
    if unknown:
        raise InputError(
            f"{inventory.path} has no member {min(unknown)}", fix="check the wheel, and try again"
        )

    # A signature of the old RECORD would not be valid for the new one.
    dropped = {f"{inventory.dist_info}/{name}" for name in ("RECORD", *SIGNATURE_FILES)}
    dropped.update(changes.remove.difference(changes.write, changes.add))
    names = [name for name in (*members, *new_names) if name not in dropped]
    items = [_output_member(name, members.get(name), changes) for name in names]

    metadata = f"{inventory.dist_info}/METADATA"
    dist_info = changes.rename.get(metadata, metadata).rpartition("/")[0]
    if changes.sort:
        items.sort(key=lambda item: item.name)
    items.sort(key=lambda item: item.name.startswith(f"{dist_info}/"))  # .dist-info goes last
    record = f"{dist_info}/RECORD"
    name_counts = Counter([record, *(item.name for item in items)])
    commonest, count = name_counts.most_common(1)[0]
    if count > 1:
        raise InputError(
            f"two members of the rewritten {inventory.path.name} would be named {commonest}",
            fix="rename one of them in the project and build the wheel again",
        )
    return items, record


def _output_member(name: str, member: WheelMember | None, changes: WheelChanges) -> OutputMember:
    """Collect all the changes for one name. `member` is the source wheel's member of that name, if any."""
    new_name = changes.rename.get(name, name)
    edit = changes.edit.get(name)
    added = changes.add.get(name)
    if added:
        return OutputMember(new_name, member, content=added.source, edit=added.edit or edit, mode=added.mode)
    return OutputMember(new_name, member, content=changes.write.get(name), edit=edit)


class Span(NamedTuple):
    """A range of compressed bytes: in `scratch_file` if that is set, and else in the source wheel."""

    start: int
    end: int
    scratch_file: Path | None = None


class EncodedMember(NamedTuple):
    """A member that is ready to be written: its header, and where its compressed bytes are."""

    header: MemberHeader
    sha256: bytes
    spans: Sequence[Span]
    facts: WheelMember | None  # its ELF facts and fatbins, if they are known without parsing it again
    is_copy: bool = False  # whether its only span is the source member's whole stream


def read_span(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Yield the bytes of a file from `start` to `end`, in chunks."""
    for position in range(start, end, _CHUNK_SIZE):
        file.seek(position)
        yield file.read(min(_CHUNK_SIZE, end - position))


def changed_while_reading(path: Path) -> InputError:
    """Return the error for a wheel that was modified during the rewrite."""
    return InputError(
        f"{path} changed while it was being read", fix="wait until it is complete, and try again"
    )


class Encoder:
    """Produces the compressed bytes of the new wheel's members. Threads may share it.

    Without a `date`, new members get the date of the member named `template`, so the clock has no effect.
    """

    def __init__(
        self, archive: ZipArchive, template: str, date: int | None, deflater: Deflater, scratch: Path
    ) -> None:
        self._source = archive.path
        self._entries = archive.files
        self._template = self._entries[template]
        self._date = date
        self._deflater = deflater
        self._scratch = scratch
        self.stop = threading.Event()  # set it to cancel the work in all threads

    def copy_if_unchanged(self, item: OutputMember) -> EncodedMember | None:
        """Return the source member's compressed bytes if it is clearly unchanged, or else None. This is quick."""
        if item.member is None or item.edit is not None or isinstance(item.content, Path):
            return None
        sha256 = item.member.sha256 if item.content is None else hashlib.sha256(item.content).digest()
        return self._copied_if_same(item, sha256)

    def encode(self, item: OutputMember) -> EncodedMember:
        """Compress a new or changed member, and reuse what still applies of its old stream."""
        try:
            return self._encode_in(item, Path(tempfile.mkdtemp(dir=self._scratch)))
        except OSError as error:
            error.filename = error.filename or self._scratch  # it may be on another disk than the output
            raise

    def _copied_if_same(self, item: OutputMember, sha256: bytes) -> EncodedMember | None:
        """Return the source member's compressed bytes, if its content has this hash and PyPI takes its method."""
        if item.member is None or item.member.sha256 != sha256:
            return None
        entry = self._entries[item.member.name]
        if entry.method not in (STORED, DEFLATED):
            return None
        method = entry.method if entry.compressed_size else STORED  # zero bytes are not a deflate stream
        header = MemberHeader(
            name=item.name,
            time_and_mode=self._time_and_mode(item),
            method=method,
            crc=entry.crc,
            size=entry.size,
            compressed_size=entry.compressed_size,
        )
        span = Span(entry.data_offset, entry.data_offset + entry.compressed_size)
        return EncodedMember(header, sha256, [span], item.member, is_copy=True)

    def _encode_in(self, item: OutputMember, folder: Path) -> EncodedMember:
        """Do the work of `encode`, with its temporary files in this folder."""
        plain = folder / "plain"
        runs: list[BlockRun] = []
        stream_offset = 0
        if item.member:
            entry = self._entries[item.member.name]
            runs = self._unpack(entry, plain, only_for_runs=item.content is not None)
            stream_offset = entry.data_offset
        facts = self._apply_changes(item, plain)

        checksums = self._deflater.pool.submit(self._checksums, plain)  # runs while this thread splices
        with plain.open("rb") as file:
            parts = splice(runs, file, self._deflater)
            spans = self._write_new_parts(parts, stream_offset, folder / "deflated")
        size, crc, sha256 = checksums.result()
        self._deflater.pool.submit(plain.unlink)  # removing a large file takes a while

        header = MemberHeader(
            name=item.name,
            time_and_mode=self._time_and_mode(item),
            method=DEFLATED,
            crc=crc,
            size=size,
            compressed_size=sum(span.end - span.start for span in spans),
        )
        if facts:
            facts = replace(facts, sha256=sha256)
        return self._copied_if_same(item, sha256) or EncodedMember(header, sha256, spans, facts)

    def _apply_changes(self, item: OutputMember, plain: Path) -> WheelMember | None:
        """Write a member's new content and ELF edit to the file `plain`.

        Return the source's record of the member with its ELF facts updated, or None if the content is replaced.
        """
        facts = None
        if isinstance(item.content, Path):
            shutil.copyfile(item.content, plain)
        elif item.content is not None:
            plain.write_bytes(item.content)
        else:
            facts = item.member
        if item.edit is not None:
            elf = apply_edit(plain, item.edit, name=item.name, facts=facts.elf if facts else None)
            if facts:
                facts = replace(facts, elf=elf)
        return facts

    def _unpack(self, entry: ZipEntry, plain: Path, *, only_for_runs: bool) -> list[BlockRun]:
        """Unpack a source member to the file `plain`, and return the runs of deflate blocks that can be copied.

        With `only_for_runs`, a member that is too small to have such runs, or is not deflated, is not unpacked at
        all.
        """
        has_runs = entry.method == DEFLATED and entry.size > SHORTEST_RUN
        if only_for_runs and not has_runs:
            return []
        with self._source.open("rb") as source, plain.open("wb") as file:
            try:
                if not has_runs:
                    file.writelines(until_stopped(self.stop, member_chunks(source, entry)))
                    return []
                stream = read_span(source, entry.data_offset, entry.data_offset + entry.compressed_size)
                inflated = inflate_to(file, until_stopped(self.stop, stream), entry.size)
            except (DamagedError, ValueError):
                raise changed_while_reading(self._source) from None
        if (inflated.size, inflated.crc) != (entry.size, entry.crc):
            raise changed_while_reading(self._source)
        return inflated.runs

    def _write_new_parts(self, parts: Iterable[bytes | Copy], stream_offset: int, path: Path) -> list[Span]:
        """Write the newly deflated parts to a scratch file, and return the spans that make up the stream.

        `stream_offset` is where the old stream, to which each Copy refers, starts in the source wheel.
        """
        spans: list[Span] = []
        with path.open("wb") as file:
            for part in until_stopped(self.stop, parts):
                if isinstance(part, Copy):
                    span = Span(stream_offset + part.start, stream_offset + part.end)
                else:
                    start = file.tell()
                    file.write(part)
                    span = Span(start, start + len(part), path)
                if spans and spans[-1].end == span.start and spans[-1].scratch_file == span.scratch_file:
                    spans[-1] = spans[-1]._replace(end=span.end)
                else:
                    spans.append(span)
        return spans

    def _checksums(self, path: Path) -> tuple[int, int, bytes]:
        """Return a file's size, CRC-32 and SHA-256."""
        size = path.stat().st_size
        crc = 0
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for chunk in until_stopped(self.stop, read_span(file, 0, size)):
                crc = zlib_ng.crc32(chunk, crc)
                digest.update(chunk)
        return size, crc, digest.digest()

    def _time_and_mode(self, item: OutputMember) -> TimeAndMode:
        """Return the time and mode for a member's header: the source's, unless a fixed date or a new mode is given."""
        entry = self._entries[item.member.name] if item.member else self._template
        link_becomes_file = entry.is_symlink and item.content is not None
        if item.member and item.mode is None and not link_becomes_file:
            system, attributes = entry.made_by >> 8, entry.external_attributes
        else:
            mode = _DEFAULT_MODE if item.mode is None else stat.S_IMODE(item.mode)
            system, attributes = _UNIX, (stat.S_IFREG | mode) << 16
        if self._date is not None:
            return _reproducible(attributes >> 16, self._date)
        return TimeAndMode(entry.dos_time, entry.dos_date, system, attributes)


def _reproducible(mode: int, date: int) -> TimeAndMode:
    """Return this date in UTC, and the mode as 644 or 755, so that the time zone and umask have no effect."""
    utc = time.gmtime(min(max(date, _FIRST_DATE), _LAST_DATE))
    dos_time = utc.tm_hour << 11 | utc.tm_min << 5 | utc.tm_sec // 2
    dos_date = (utc.tm_year - 1980) << 9 | utc.tm_mon << 5 | utc.tm_mday
    kind = stat.S_IFLNK if stat.S_ISLNK(mode) else stat.S_IFREG
    permissions = 0o755 if mode & 0o111 else _DEFAULT_MODE
    return TimeAndMode(dos_time, dos_date, _UNIX, (kind | permissions) << 16)
