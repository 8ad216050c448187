"""The one pass over a wheel's bytes: hashes, ELF facts and fatbins."""

import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tms_wheelkit.cuda.fatbin import HeaderSpotter, read_fatbins
from tms_wheelkit.cuda.gpus import Fatbin
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import MAGIC, MalformedError
from tms_wheelkit.elf.read import open_elf
from tms_wheelkit.elf.source import BytesSource, Source
from tms_wheelkit.wheel.archive import Archive, Entry
from tms_wheelkit.wheel.inventory import Member
from tms_wheelkit.wheel.unpack import DamagedError, MemberSource, member_bytes, member_chunks

_HELD_WHOLE = 8 << 20
# Members smaller than this cost more in Python than in inflating, and threads would only fight for the GIL.
_WORTH_A_THREAD = 128 << 10
_MAX_THREADS = 8  # each holds buffers, and the largest member sets the pace long before this
_HEAD_SIZE = 4096


class Content(NamedTuple):
    sha256: bytes = b""
    other_digest: bytes = b""  # by the algorithm that RECORD names, where that is not SHA-256
    elf: Elf | None = None
    fatbins: tuple[Fatbin, ...] = ()
    fatbin_defect: str | None = None
    damage: str | None = None  # why it could not be unpacked; the rest is then empty


def read_contents(
    archive: Archive,
    entries: Iterable[Entry],
    algorithms: Mapping[str, str],
    known: Mapping[str, Member],
    jobs: int | None,
) -> tuple[str, dict[str, Content]]:
    """The file's own SHA-256, and each member's content. `algorithms` names second hashes to take."""
    small: list[Entry] = []
    batches = [small]
    for entry in entries:
        if entry.size < _WORTH_A_THREAD:
            small.append(entry)
        else:
            batches.append([entry])
    batches.sort(key=lambda batch: -sum(entry.size + (16 << 10) for entry in batch))
    threads = min(jobs or _usable_cores(), _MAX_THREADS)
    reader = _Reader(archive.path, algorithms, known)
    if threads == 1 or len(batches) == 1:
        return reader.file_digest(), reader.members([entry for batch in batches for entry in batch])

    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads)
    try:
        results = [pool.submit(reader.members, batch) for batch in batches[:2]]
        digest = pool.submit(reader.file_digest)
        results += [pool.submit(reader.members, batch) for batch in batches[2:]]
        contents = {name: content for result in results for name, content in result.result().items()}
        return digest.result(), contents
    finally:
        reader.stop.set()  # so that Ctrl-C does not wait for a member of gigabytes
        pool.shutdown(cancel_futures=True)


def read_binary(source: Source) -> tuple[Elf | None, tuple[Fatbin, ...], str | None]:
    """A file's ELF facts, its fatbins, and why these could not be read."""
    elf, image = open_elf(source)
    try:
        return elf, read_fatbins(image) if image else (), None
    except MalformedError as error:
        return elf, (), str(error)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _StoppedError(Exception):
    """Nobody is waiting for the result any more."""


class _Reader:
    def __init__(self, path: Path, algorithms: Mapping[str, str], known: Mapping[str, Member]) -> None:
        self._path, self._algorithms, self._known = path, algorithms, known
        self.stop = threading.Event()

    def file_digest(self) -> str:
        digest = hashlib.sha256()
        with self._path.open("rb", buffering=0) as file:
            for chunk in self._until_stopped(iter(lambda: file.read(2 << 20), b"")):
                digest.update(chunk)
        return digest.hexdigest()

    def members(self, entries: Sequence[Entry]) -> dict[str, Content]:
        contents = {}
        with self._path.open("rb", buffering=256 << 10) as file:
            for entry in entries:
                if self.stop.is_set():
                    raise _StoppedError
                try:
                    read = self._held if entry.size <= _HELD_WHOLE else self._streamed
                    contents[entry.name] = read(file, entry)
                except DamagedError as error:
                    contents[entry.name] = Content(damage=str(error))
        return contents

    def _held(self, file: BinaryIO, entry: Entry) -> Content:
        data = member_bytes(file, entry)
        algorithm = self._algorithms.get(entry.name)
        other = hashlib.new(algorithm, data).digest() if algorithm else b""
        content = Content(hashlib.sha256(data).digest(), other)
        return self._with_facts(content, entry, BytesSource(data)) if data.startswith(MAGIC) else content

    def _streamed(self, file: BinaryIO, entry: Entry) -> Content:
        algorithm = self._algorithms.get(entry.name)
        digest, other = hashlib.sha256(), hashlib.new(algorithm) if algorithm else None
        source, spotter = MemberSource(file, entry), HeaderSpotter()
        offset, is_elf = 0, False
        for chunk in self._until_stopped(member_chunks(file, entry, source.bookmarks)):
            digest.update(chunk)
            if other:
                other.update(chunk)
            if offset == 0 and chunk:
                source.excerpts.append((0, chunk[:_HEAD_SIZE]))
                is_elf = chunk.startswith(MAGIC)
            if is_elf:
                source.excerpts.extend(spotter.excerpts(offset, chunk))
            offset += len(chunk)
        return self._with_facts(Content(digest.digest(), other.digest() if other else b""), entry, source)

    def _with_facts(self, content: Content, entry: Entry, source: Source) -> Content:
        known = self._known.get(entry.name)
        if known and known.sha256 == content.sha256:
            return content._replace(elf=known.elf, fatbins=known.fatbins)
        elf, fatbins, defect = read_binary(source)
        return content._replace(elf=elf, fatbins=fatbins, fatbin_defect=defect)

    def _until_stopped(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self.stop.is_set():
                raise _StoppedError
            yield chunk
