"""What is kept of indexes and their files: between runs in the cache, and within a run in memory."""

import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tms_wheelkit import cache, net, urls
from tms_wheelkit.files import remove_tree, sha256_of, whole_file
from tms_wheelkit.index.model import IndexFile

if TYPE_CHECKING:
    from zipfile import ZipFile

T = TypeVar("T")
SMALL_FILE = 1 << 20  # up to here, reading the whole costs no more than reading a part
# Up to here a wheel is kept beside its unpacked files, which can then be made again offline.
LARGEST_KEPT_TWICE = 100 << 20
UNPACKING_CODE = ("index/unpacked.py",)
_OWN_CODE = ("index/store.py",)


class Entry:
    """A JSON value in the cache. One that is damaged reads as absent."""

    def __init__(self, folder: Path, code: Sequence[str], *key: object) -> None:
        """`code` names the parts of this package that decide the value. When they change, it is found out anew."""
        self._path = (
            folder / hashlib.sha256(repr((cache.hash_of_code(*code), *key)).encode()).hexdigest()[:40]
        )

    def read(self) -> Any:
        try:
            header, _, body = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if header == _header(body) else None

    def write(self, value: object) -> None:
        body = json.dumps(value, separators=(",", ":")).encode()
        # A cache that is full or read-only costs the next run time, not this run its answer.
        with suppress(OSError), whole_file(self._path) as partial:
            partial.write_bytes(_header(body) + b"\n" + body)

    def is_fresh(self) -> bool:
        return net.is_fresh(self._path)

    def renew(self) -> None:
        with suppress(OSError):
            self._path.touch()


def _header(body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body)


class Once:
    """Computes each key's value once, however many threads ask."""

    def __init__(self) -> None:
        self._values: dict[Hashable, object] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._values:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._values:
                    self._values[key] = compute()
        return cast(T, self._values[key])

    def copy(self) -> "Once":
        other = Once()
        other._values = self._values.copy()
        return other


class Files:
    """The files that sources list, whether they are on this disk or on a server."""

    def __init__(self, http: net.Client, records: Path, known: Once) -> None:
        self._http = http
        self._records = records
        self._known = known

    def key(self, file: IndexFile) -> object:
        """Changes at least as often as `identity`, without reading gigabytes for a fact at the end of a file."""
        path = urls.local_path(file.url)
        if path and (state := _state(path, file))[0] > SMALL_FILE:
            return str(path), state
        return self.identity(file)

    def identity(self, file: IndexFile) -> str:
        if path := urls.local_path(file.url):
            entry, state = Entry(self._records, _OWN_CODE, "hash", str(path)), _state(path, file)
            kept: list[Any] | None = entry.read()
            if not kept or kept[1:] != state:
                with _reading(file):
                    entry.write(kept := [sha256_of(path), *state])
            if file.sha256 not in (None, kept[0]):
                raise net.WrongHash(file.filename)
            return str(kept[0])
        if not file.url:
            raise net.NotCached(file.filename)
        # Without a hash, what the server says of the file has to do.
        return file.sha256 or hashlib.sha256(repr(self._stamp(file)).encode()).hexdigest()

    def size(self, file: IndexFile) -> int | None:
        if path := urls.local_path(file.url):
            return _state(path, file)[0]
        length = self._stamp(file)[-1]
        return int(length) if length.isdecimal() else None

    def on_disk(self, file: IndexFile) -> Path | None:
        """For reading parts of it."""
        path = urls.local_path(file.url)
        return path or net.kept_download(self.identity(file), file.filename, file.sha256)

    def fetch(self, file: IndexFile) -> Path:
        identity, path = self.identity(file), urls.local_path(file.url)
        return path or self._http.download(file.url, file.filename, file.sha256, identity=identity)

    def unpack(self, file: IndexFile, install: Callable[[Path], Path]) -> None:
        """Hand the wheel to `install`, which returns the site-packages in the cache that it filled.

        A large one that is downloaded for this is not kept. The caller sees that only one run does this at a time.
        """
        if (
            self._http.offline
            or self.on_disk(file)
            or (file.size or self.size(file) or 0) <= LARGEST_KEPT_TWICE
        ):
            install(self.fetch(file))
            return
        from tms_wheelkit.index.unpacked import members_of

        identity = self.identity(file)
        wheel = self._http.download(file.url, file.filename, file.sha256, identity=identity, to_discard=True)
        place = install(wheel).relative_to(cache.location())
        Entry(self._records, UNPACKING_CODE, "unpacked", identity).write([str(place), members_of(wheel)])
        remove_tree(wheel.parent)

    def unpacked(self, file: IndexFile) -> "ZipFile | None":
        """A wheel that `unpack` did not keep, read from its unpacked files."""
        if not (kept := Entry(self._records, UNPACKING_CODE, "unpacked", self.identity(file)).read()):
            return None
        from tms_wheelkit.index.unpacked import UnpackedWheel

        return UnpackedWheel(cache.location() / kept[0], kept[1])

    def _stamp(self, file: IndexFile) -> list[str]:
        address = [urls.redacted(file.url), file.filename]
        # A value that is redacted may be a commit that chooses the file, and no token.
        key = ("stamp", urls.cache_key(file.url), file.filename, self._http.login_key(file.url))

        def ask() -> list[str]:
            # Offline, links come from kept pages, which are redacted.
            entry, latest = (Entry(self._records, _OWN_CODE, *each) for each in (key, ("latest", *address)))
            stamp: list[str] | None = entry.read() or (latest.read() if self._http.offline else None)
            if not stamp or not (self._http.offline or entry.is_fresh()):
                reply = self._http.read(file.url, net.AS_STORED, limit=0)
                reply.require_file(file.filename)
                stamp = [hashlib.sha256(urls.cache_key(file.url).partition("?")[0].encode()).hexdigest()]
                stamp += [reply.headers.get(name, "") for name in ("ETag", "Last-Modified", "Content-Length")]
                entry.write(stamp)
                latest.write(stamp)
            return stamp

        return [*address, *self._known(key, ask)]


def _state(path: Path, file: IndexFile) -> list[int]:
    """Any write changes the ctime, which no program can set back."""
    with _reading(file):
        status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def _reading(file: IndexFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise net.UnusableFile(file.filename, f"is listed, but cannot be read: {error.strerror}") from None
