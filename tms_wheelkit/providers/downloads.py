"""Whole files from an index: checked against their hash, and kept."""

import hashlib
from pathlib import Path
from typing import BinaryIO

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import NetworkError, from_os_error
from tms_wheelkit.providers import urls
from tms_wheelkit.providers.failures import NotCached, UnusableFile
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.ranges import AS_STORED, require_file
from tms_wheelkit.providers.store import Entry, Once
from tms_wheelkit.providers.transport import BrokenTransfer, Transport, chunks


class Downloads:
    def __init__(self, transport: Transport, records: Path) -> None:
        self._transport = transport
        self._records = records
        self._once = Once()

    def identity(self, file: IndexFile) -> str:
        """Changes when the file's bytes do. Without a hash, its size and date have to serve."""
        if path := urls.local_path(file.url):
            try:
                status = path.stat()
            except OSError as error:
                raise UnusableFile(
                    file.filename, f"is listed, but cannot be read: {error.strerror}"
                ) from None
            return _digest(file.url, status.st_size, status.st_mtime_ns)
        if not file.url:
            raise NotCached(file.filename)
        return file.sha256 or self._once(file.url, lambda: _digest(file.filename, *self._stamp(file)))

    def size(self, file: IndexFile) -> int | None:
        if path := urls.local_path(file.url):
            return path.stat().st_size
        length = self._stamp(file)[-1]
        return int(length) if length.isdigit() else None

    def at_hand(self, file: IndexFile) -> Path | None:
        """The file, if it takes no network to have it."""
        if path := urls.local_path(file.url):
            return path
        path = self._place(file)
        return path if path.is_file() and self._is_sound(path, file) else None

    def fetch(self, file: IndexFile) -> Path:
        try:
            if path := urls.local_path(file.url):
                self.identity(file)
                if not self._is_sound(path, file):
                    raise _wrong_hash(file)
                return path
            return self.at_hand(file) or self._download(file)
        except OSError as error:
            raise from_os_error(error) from None

    def _place(self, file: IndexFile) -> Path:
        return self._records.parent.parent / "downloads" / self.identity(file)[:32] / file.filename

    def _stamp(self, file: IndexFile) -> list[str]:
        address = urls.shown(file.url)
        entry = Entry(self._records, "stamp", address)
        stamp: list[str] | None = entry.read()
        if stamp and (self._transport.sources.offline or entry.is_fresh()):
            return stamp
        with self._transport.get(file.url, AS_STORED) as response:
            require_file(response, file)
            told = [response.headers.get(name, "") for name in ("ETag", "Last-Modified", "Content-Length")]
        entry.write([address, *told])
        return [address, *told]

    def _checked(self, path: Path, file: IndexFile) -> tuple[Entry, list[int]]:
        status = path.stat()
        return Entry(self._records, "checked", str(path), file.sha256), [status.st_size, status.st_mtime_ns]

    def _is_sound(self, path: Path, file: IndexFile) -> bool:
        """Hashes it only if it was touched since it was last found good."""
        entry, state = self._checked(path, file)
        if entry.read() == state:
            return True
        if not file.sha256:
            return file.url.startswith("file:")
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != file.sha256:
                return False
        entry.write(state)
        return True

    def _download(self, file: IndexFile) -> Path:
        if self._transport.sources.offline:
            raise NotCached(file.filename)
        path = self._place(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        with cache.locked(path.parent):
            if self.at_hand(file):
                return path
            for left_by_a_kill in path.parent.glob(".*.part"):
                left_by_a_kill.unlink()
            with cache.whole_file(path) as partial, partial.open("wb") as output:
                if self._receive(file, output) != file.sha256 and file.sha256:
                    raise _wrong_hash(file)
            entry, state = self._checked(path, file)
            entry.write(state)
        return path

    def _receive(self, file: IndexFile, output: BinaryIO) -> str:
        """Write the file and return its hash. A transfer that breaks goes on where it stopped."""
        digest = hashlib.sha256()
        retries = self._transport.sources.retries
        while True:
            done = output.tell()
            with self._transport.get(
                file.url, AS_STORED | ({"Range": f"bytes={done}-"} if done else {})
            ) as reply:
                require_file(reply, file)
                if reply.status_code != 206:
                    digest = hashlib.sha256()
                    output.truncate(output.seek(0))
                length = reply.headers.get("Content-Length", "")
                try:
                    with progress.transfer(
                        file.filename, int(length) if length.isdigit() else file.size
                    ) as advance:
                        for chunk in chunks(reply):
                            output.write(chunk)
                            digest.update(chunk)
                            advance(len(chunk))
                    return digest.hexdigest()
                except BrokenTransfer:
                    if (retries := retries - 1) < 0:
                        raise


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _wrong_hash(file: IndexFile) -> NetworkError:
    return NetworkError(
        f"{file.filename} does not have the SHA-256 that its index gives",
        fix="try again; if it stays so, the index or a proxy serves a damaged file",
    )
