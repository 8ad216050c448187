"""Read each member of a wheel once, for its hashes, its ELF facts and its fatbins."""

import hashlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from tms_wheelkit.cuda.fatbin import HeaderSpotter, read_fatbins
from tms_wheelkit.cuda.gpus import Fatbin
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import BytesSource, DataSource, MalformedFileError
from tms_wheelkit.elf.read import read_elf_source
from tms_wheelkit.process import usable_cores
from tms_wheelkit.wheel.archive import ZipEntry
from tms_wheelkit.wheel.inventory import WheelMember
from tms_wheelkit.wheel.limits import unreadable
from tms_wheelkit.wheel.unpack import DamagedError, MemberSource, member_chunks, until_stopped

_HELD_WHOLE = 8 << 20  # members up to this size are read into memory, and larger ones are streamed
# Members smaller than this cost more in Python than in inflating, and threads would only fight for the GIL.
_MIN_SIZE_FOR_A_THREAD = 128 << 10
_MAX_THREADS = 8  # each holds buffers, and the largest member sets the pace long before this
_COST_OF_A_MEMBER = 16 << 10  # a member's fixed cost, as the bytes that take as long to inflate
_HEAD_SIZE = 4096  # how much of a streamed member's start is kept, for its ELF headers


class MemberContent(NamedTuple):
    """What was learned from one member's bytes."""

    sha256: bytes = b""
    other_digest: bytes = b""  # by the algorithm that RECORD names, where that is not SHA-256
    elf: Elf | None = None
    fatbins: tuple[Fatbin, ...] = ()
    fatbin_defect: str | None = None
    damage: str | None = None  # why it could not be unpacked; the rest is then empty

    @classmethod
    def from_member(cls, member: WheelMember) -> "MemberContent":
        """Return the content facts of a member that was read before."""
        return cls(member.sha256, elf=member.elf, fatbins=member.fatbins)


class ContentPass:
    """Reads a wheel's members on threads, so that the caller can do other work meanwhile.

    Entering the context starts to hash the wheel itself. Then call `start`, and later `finish`.
    """

    def __init__(self, path: Path, jobs: int | None, *, hash_file: bool) -> None:
        """`jobs` limits the threads. With `hash_file`, the wheel's own SHA-256 is computed too."""
        self._path = path
        self._hash_file = hash_file
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(min(jobs or usable_cores(), _MAX_THREADS))
        self._batches: list[Future[dict[str, MemberContent]]] = []

    def __enter__(self) -> Self:
        self._digest = self._pool.submit(self._file_digest)
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the threads, and cancel the work that has not begun."""
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)

    def start(
        self, entries: Iterable[ZipEntry], algorithms: Mapping[str, str], known: Mapping[str, WheelMember]
    ) -> None:
        """Start reading these entries.

        `algorithms` names, by member, a hash to compute besides SHA-256. A member that has the same name and hash
        as one in `known` takes that one's ELF facts and fatbins.
        """
        small: list[ZipEntry] = []
        batches = [small]
        for entry in entries:
            if entry.size < _MIN_SIZE_FOR_A_THREAD:
                small.append(entry)
            else:
                batches.append([entry])
        # The slowest batch starts first.
        batches.sort(key=lambda batch: -sum(entry.size + _COST_OF_A_MEMBER for entry in batch))
        reader = _MemberReader(self._path, algorithms, known, self._stop)
        self._batches = [self._pool.submit(reader.members, batch) for batch in batches]

    def finish(self) -> tuple[str, dict[str, MemberContent]]:
        """Wait for the threads. Return the wheel's own SHA-256, and each member's content by name."""
        contents: dict[str, MemberContent] = {}
        try:
            for batch in self._batches:
                contents.update(batch.result())
            return self._digest.result(), contents
        except OSError as error:
            raise unreadable(self._path, error) from None

    def _file_digest(self) -> str:
        """Return the wheel's own SHA-256, or an empty string if the caller did not ask for it."""
        if not self._hash_file:
            return ""
        digest = hashlib.sha256()
        with self._path.open("rb", buffering=0) as file:
            for chunk in until_stopped(self._stop, iter(lambda: file.read(4 << 20), b"")):
                digest.update(chunk)
        return digest.hexdigest()


def read_binary(
    source: DataSource, starts: Iterable[int] | None = None
) -> tuple[Elf | None, tuple[Fatbin, ...], str | None]:
    """Return a file's ELF facts (None if it is not ELF), its fatbins, and any reason that those are damaged.

    `starts` are the offsets where fatbins may start, if these are already known.
    """
    elf = read_elf_source(source)
    try:
        return elf, read_fatbins(source, starts), None
    except MalformedFileError as error:
        return elf, (), str(error)


class _MemberReader(NamedTuple):
    """Reads members for a ContentPass. All of its threads share one reader."""

    path: Path
    algorithms: Mapping[str, str]
    known: Mapping[str, WheelMember]
    stop: threading.Event

    def members(self, entries: Sequence[ZipEntry]) -> dict[str, MemberContent]:
        """Read these entries, and return their contents by name."""
        contents = {}
        with self.path.open("rb", buffering=64 << 10) as file:
            for entry in until_stopped(self.stop, entries):
                try:
                    read = self._read_whole if entry.size <= _HELD_WHOLE else self._read_streaming
                    contents[entry.name] = read(file, entry)
                except DamagedError as error:
                    contents[entry.name] = MemberContent(damage=str(error))
        return contents

    def _read_whole(self, file: BinaryIO, entry: ZipEntry) -> MemberContent:
        """Read a small member into memory, and return its content facts."""
        data = b"".join(member_chunks(file, entry))
        algorithm = self.algorithms.get(entry.name)
        other = hashlib.new(algorithm, data).digest() if algorithm else b""
        content = MemberContent(hashlib.sha256(data).digest(), other)
        return self._with_facts(content, entry, BytesSource(data))

    def _read_streaming(self, file: BinaryIO, entry: ZipEntry) -> MemberContent:
        """Stream a large member, and return its content facts. Only the pieces with headers stay in memory."""
        algorithm = self.algorithms.get(entry.name)
        digest = hashlib.sha256()
        other = hashlib.new(algorithm) if algorithm else None
        source = MemberSource(file, entry)
        # A known member's facts are reused if its hash agrees, so it is not searched for fatbins as it streams.
        spotter = None if entry.name in self.known else HeaderSpotter()
        for chunk in until_stopped(self.stop, member_chunks(file, entry, source.bookmarks)):
            digest.update(chunk)
            if other:
                other.update(chunk)
            if chunk and not source.excerpts:
                source.excerpts.append((0, chunk[:_HEAD_SIZE]))
            if spotter:
                source.excerpts.extend(spotter.excerpts(chunk))
        content = MemberContent(digest.digest(), other.digest() if other else b"")
        return self._with_facts(content, entry, source, spotter.starts if spotter else None)

    def _with_facts(
        self, content: MemberContent, entry: ZipEntry, source: DataSource, starts: Iterable[int] | None = None
    ) -> MemberContent:
        """Return the content with the member's ELF facts and fatbins added."""
        known = self.known.get(entry.name)
        if known and known.sha256 == content.sha256:
            return content._replace(elf=known.elf, fatbins=known.fatbins)
        elf, fatbins, defect = read_binary(source, starts)
        return content._replace(elf=elf, fatbins=fatbins, fatbin_defect=defect)
