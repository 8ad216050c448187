"""Store what was read from indexes: on disk between runs, and in memory within a run."""

import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from tms_wheelkit import cache, net, urls
from tms_wheelkit.files import atomic_write, remove_tree, sha256_of
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.unpacked import UnpackedWheel, list_members

T = TypeVar("T")
SMALL_FILE_SIZE = 1 << 20  # up to this size, reading a whole file costs no more than reading a part
# Up to this size, a wheel stays in the cache beside its unpacked files, so that it can be unpacked again offline.
LARGEST_KEPT_TWICE = 100 << 20
# A change to these files invalidates the cache entries that they write.
UNPACKING_CODE = ("index/unpacked.py",)
_STORE_CODE = ("index/store.py",)


class CacheEntry:
    """One JSON value in the cache. A damaged entry reads as missing."""

    def __init__(self, folder: Path, code: Sequence[str], *key: object) -> None:
        """`code` lists the source files that compute the value. Their hash is part of the entry's key."""
        full_key = repr((cache.hash_of_code(*code), *key))
        self._path = folder / hashlib.sha256(full_key.encode()).hexdigest()[:40]

    def read(self) -> Any:
        """Return the stored value, or None if it is missing or damaged."""
        try:
            checksum, _, body = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == _checksum(body) else None

    def write(self, value: object) -> None:
        """Store the value. A full or read-only cache is not an error, since it only slows down the next run."""
        body = json.dumps(value, separators=(",", ":")).encode()
        with suppress(OSError), atomic_write(self._path) as partial:
            partial.write_bytes(_checksum(body) + b"\n" + body)

    def is_fresh(self) -> bool:
        """Return whether the entry is recent enough to use without asking the server."""
        return net.is_fresh(self._path)

    def renew(self) -> None:
        """Mark the entry as fresh again."""
        with suppress(OSError):
            self._path.touch()


def _checksum(body: bytes) -> bytes:
    """Return the CRC that forms the first line of a cache entry."""
    return b"%08x" % zlib.crc32(body)


class Memo:
    """An in-memory cache that computes each key's value only once, however many threads ask for it."""

    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key`, and call `compute` if there is none yet."""
        if key not in self._values:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._values:
                    self._values[key] = compute()
        return cast(T, self._values[key])

    def copy(self) -> "Memo":
        """Return an independent cache that starts with the values computed so far."""
        other = Memo()
        other._values = self._values.copy()
        return other


class FileStore:
    """Identifies, finds and downloads the files that sources list, whether they are local or on a server."""

    def __init__(self, http: net.HttpClient, folder: Path, shared: Memo) -> None:
        """`folder` holds the cache entries. `shared` holds the servers' answers for the whole run."""
        self._http = http
        self._folder = folder
        self._shared = shared

    def cache_key(self, file: IndexFile) -> object:
        """Return a key that changes whenever the file's bytes do.

        Unlike `content_hash`, this does not hash a large local file, of which only the end may be needed.
        """
        if path := urls.local_path(file.url):
            state = _size_and_times(path, file)
            if state[0] > SMALL_FILE_SIZE:
                return str(path), state
        return self.identity(file)

    def identity(self, file: IndexFile) -> str:
        """Return the file's SHA-256 or, if the index gives none, a hash of what the server says about the file."""
        if path := urls.local_path(file.url):
            sha256 = self._local_sha256(path, file)
            if file.sha256 not in (None, sha256):
                raise net.WrongHash(file.filename)
            return sha256
        if not file.url:
            raise net.NotCached(file.filename)
        if file.sha256:
            return file.sha256
        return hashlib.sha256(repr(self._server_stamp(file)).encode()).hexdigest()

    def _local_sha256(self, path: Path, file: IndexFile) -> str:
        """Return a local file's SHA-256, from the cache if the file has not changed since it was hashed."""
        entry = CacheEntry(self._folder, _STORE_CODE, "hash", str(path))
        state = _size_and_times(path, file)
        stored = entry.read()
        if stored and stored[1:] == state:
            return str(stored[0])
        with _reporting_unreadable(file):
            sha256 = sha256_of(path)
        entry.write([sha256, *state])
        return sha256

    def size(self, file: IndexFile) -> int | None:
        """Return the file's size from the disk or from its server, or None if the server does not give it."""
        if path := urls.local_path(file.url):
            return _size_and_times(path, file)[0]
        content_length = self._server_stamp(file)[-1]
        return int(content_length) if content_length.isdecimal() else None

    def path_on_disk(self, file: IndexFile) -> Path | None:
        """Return the path of a local or already downloaded file, or None. A local file's hash is not checked."""
        if path := urls.local_path(file.url):
            return path
        return net.cached_download(self.identity(file), file.filename, file.sha256)

    def fetch(self, file: IndexFile) -> Path:
        """Download the file if needed, check its hash, and return its path."""
        identity = self.identity(file)  # this checks a local file's hash
        if path := urls.local_path(file.url):
            return path
        return self._http.download(file.url, file.filename, file.sha256, identity=identity)

    def unpack(self, file: IndexFile, install: Callable[[Path], Path]) -> None:
        """Fetch a wheel and call `install`, which unpacks it into the cache and returns the site-packages there.

        A large wheel that was downloaded only for this is then deleted. The caller must hold a lock, so that only
        one run unpacks the wheel at a time.
        """
        keep_wheel = (
            self._http.offline
            or self.path_on_disk(file)
            or (file.size or self.size(file) or 0) <= LARGEST_KEPT_TWICE
        )
        if keep_wheel:
            install(self.fetch(file))
            return
        identity = self.identity(file)
        wheel = self._http.download(file.url, file.filename, file.sha256, identity=identity, to_discard=True)
        site_packages = install(wheel).relative_to(cache.location())
        entry = CacheEntry(self._folder, UNPACKING_CODE, "unpacked", identity)
        entry.write([str(site_packages), list_members(wheel)])
        remove_tree(wheel.parent)

    def open_unpacked(self, file: IndexFile) -> UnpackedWheel | None:
        """Open the unpacked files of a wheel that `unpack` deleted. Return None for any other wheel."""
        stored = CacheEntry(self._folder, UNPACKING_CODE, "unpacked", self.identity(file)).read()
        if not stored:
            return None
        site_packages, members = stored
        return UnpackedWheel(cache.location() / site_packages, members)

    def _server_stamp(self, file: IndexFile) -> list[str]:
        """Return values that identify a remote file without its hash: its address, ETag, date and, last, its size."""
        address = [urls.redacted(file.url), file.filename]
        # The key needs more than the redacted URL: what looks like a token may be a commit that selects the file.
        key = ("stamp", urls.cache_key(file.url), file.filename, self._http.login_key(file.url))

        def cached_or_fetched() -> list[str]:
            """Return the values from the cache if they are fresh or the run is offline, and else ask the server."""
            entry = CacheEntry(self._folder, _STORE_CODE, *key)
            # Offline, links come from cached pages and are redacted, so the stamp is also stored under that form.
            latest = CacheEntry(self._folder, _STORE_CODE, "latest", *address)
            stamp: list[str] | None = entry.read()
            if not stamp and self._http.offline:
                stamp = latest.read()
            if stamp and (self._http.offline or entry.is_fresh()):
                return stamp

            reply = self._http.read(file.url, net.NO_COMPRESSION_HEADERS, limit=0)
            reply.require_file(file.filename)
            without_query = urls.cache_key(file.url).partition("?")[0]
            stamp = [hashlib.sha256(without_query.encode()).hexdigest()]
            stamp += [reply.headers.get(name, "") for name in ("ETag", "Last-Modified", "Content-Length")]
            entry.write(stamp)
            latest.write(stamp)
            return stamp

        return address + self._shared(key, cached_or_fetched)


def _size_and_times(path: Path, file: IndexFile) -> list[int]:
    """Return a local file's size, mtime and ctime. Every write changes the ctime, and no program can set it back."""
    with _reporting_unreadable(file):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def _reporting_unreadable(file: IndexFile) -> Iterator[None]:
    """Turn an OSError into an UnusableFile error that names the file."""
    try:
        yield
    except OSError as error:
        raise net.UnusableFile(file.filename, f"is listed, but cannot be read: {error.strerror}") from None
