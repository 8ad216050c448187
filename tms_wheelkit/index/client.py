"""The client for the user's package indexes, which sees them as pip would."""

import hashlib
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from zipfile import BadZipFile, ZipFile

from packaging.requirements import Requirement
from packaging.utils import NormalizedName, canonicalize_name

from tms_wheelkit import cache, net
from tms_wheelkit.index import contents, selection
from tms_wheelkit.index.config import IndexSources
from tms_wheelkit.index.contents import ListedMetadata, RangesUnsupported, RemoteFile, WheelLayout
from tms_wheelkit.index.model import (
    EVERY_PROJECT,
    NO_RULE,
    IndexFile,
    Listing,
    Platform,
    Releases,
    ResolvedPackage,
    group_by_version,
)
from tms_wheelkit.index.pages import ProjectPages
from tms_wheelkit.index.store import CacheEntry, FileStore, Memo
from tms_wheelkit.net import NotCached, UnusableFile

T = TypeVar("T")
# A change to this code invalidates the cached facts about files.
_READING_CODE = ("index/contents.py", "index/libraries.py", "index/model.py", "elf", "wheel")


class Index:
    """All configured indexes and find-links locations, seen as one.

    It is safe to share between threads. It never makes the same lookup twice, so a run sees one state of the indexes.
    """

    def __init__(self, sources: IndexSources, http: net.HttpClient, shared: Memo) -> None:
        """`shared` holds the servers' answers, and is the same object for every `Index` of a run."""
        self.sources = sources
        self.once = Memo()  # callers may also use this, for results that depend on these sources
        self._http = http
        self._shared = shared
        folder = cache.section("index")
        self._facts_folder = folder / "facts"
        self._pages = ProjectPages(sources, http, folder / "pages", shared)
        self._files = FileStore(http, self._facts_folder, shared)
        self._prefetch_slots = threading.Semaphore(net.CONNECTIONS)

    @property
    def offline(self) -> bool:
        """Whether only the cache may be used, because of --offline or because an index has failed."""
        return self._http.offline

    @property
    def why_not_cached(self) -> str:
        """The text that tells the user why something could not be looked up while offline."""
        cause = "--offline forbids looking it up" if self._http.options.offline else "an index has failed"
        return f"it is not in the cache, and {cause}"

    def listing(self, name: str) -> Listing:
        """Return a project's files from all sources, by version."""
        project = canonicalize_name(name)
        return self.once(project, lambda: self._read_listing(project))

    def files(self, name: str) -> list[IndexFile]:
        """Return all of a project's wheels and sdists, oldest version first. Empty if no source has the project."""
        listing = self.listing(name)
        if not listing.versions and not listing.complete:
            raise NotCached(f"the list of {name}'s files")
        return [file for version in reversed(listing.versions) for file in listing.files(version)]

    def file_of(self, distribution: ResolvedPackage) -> IndexFile:
        """Return the wheel that the resolver chose for a package."""
        for file in self.listing(distribution.name).files(distribution.version):
            if file.filename == distribution.filename:
                return file
        raise NotCached(distribution.filename)

    def best_wheel(self, requirement: Requirement, platform: Platform) -> IndexFile | None:
        """Return the newest wheel that fits the requirement and the platform. The requirement's marker is ignored."""
        listing = self.listing(requirement.name)
        best = next(
            selection.candidate_files(listing, requirement.specifier, platform, wheels_only=True), None
        )
        if best is None and not listing.complete:
            raise NotCached(f"a wheel of {requirement.name}{requirement.specifier}")
        return best

    def download(self, file: IndexFile) -> Path:
        """Download a file if needed, check it against the index's hash, and return its path. Do not change it."""
        return self._files.fetch(file)

    def unpack(self, file: IndexFile, install: Callable[[Path], Path]) -> None:
        """Download a wheel and have `install` unpack it into the cache. See `FileStore.unpack`."""
        self._files.unpack(file, install)

    def is_downloaded(self, file: IndexFile) -> bool:
        """Return whether the file is on this machine, as a local file or as a cached download."""
        return self._files.path_on_disk(file) is not None

    def content_hash(self, file: IndexFile) -> str:
        """Return a hash for use in cache keys. It changes with the file's bytes, but not with a token in its URL."""
        return self._files.identity(file)

    def requires(self, file: IndexFile) -> tuple[Requirement, ...]:
        """Return the valid requirements in a wheel's Requires-Dist, without evaluating their markers."""
        parsed = (contents.parse_requirement(line) for line in self.metadata(file).requires)
        return tuple(requirement for requirement in parsed if requirement)

    def metadata(self, file: IndexFile) -> ListedMetadata:
        """Return a wheel's metadata. Offline, the built-in catalogue answers for a wheel that is not cached."""

        def read() -> ListedMetadata:
            """Read the metadata from the index's separate METADATA file, or else from the wheel."""
            return self._fetch_metadata_file(file) or self._read_contents(file)[0]

        try:
            return ListedMetadata(*self.cached_fact(file, "metadata", read))
        except NotCached:
            return self._built_in_contents(file)[0]

    def layout(self, file: IndexFile) -> WheelLayout:
        """Return what a wheel installs. Offline, the built-in catalogue answers for a wheel that is not cached."""
        try:
            return WheelLayout(*self.cached_fact(file, "layout", lambda: self._read_contents(file)[1]))
        except NotCached:
            return self._built_in_contents(file)[1]

    def checksums(self, file: IndexFile, top: str) -> dict[str, Sequence[int]]:
        """Return the size and CRC of each file that a wheel installs under the top-level name `top`."""
        read = partial(contents.read_checksums, top=top)
        return dict(self.cached_fact(file, f"checksums {top}", lambda: self.read_archive(file, read)))

    def size(self, file: IndexFile) -> int | None:
        """Return a file's size in bytes, or None if neither the index nor the server gives it."""
        return file.size or self._files.size(file)

    def cached_fact(self, file: IndexFile, topic: str, compute: Callable[[], object]) -> Any:
        """Return a fact about a file's contents from the cache, and call `compute` if it is not there yet.

        `topic` names the fact. The result of `compute` is stored as JSON.
        """

        def read_or_compute() -> object:
            """Return the fact from the cache on disk, or compute it and store it there."""
            entry = CacheEntry(self._facts_folder, _READING_CODE, self._files.cache_key(file), topic)
            stored = entry.read()
            if stored is None:
                stored = [compute()]  # in a list, so that a result of None is not taken for a miss
                entry.write(stored)
            return stored[0]

        once = self._memo_for(file)
        return once((file.url, file.filename, topic), read_or_compute)

    def read_archive(self, file: IndexFile, read: Callable[[ZipFile], T]) -> T:
        """Open a wheel and return `read(archive)`. If the server allows, only the parts that are read are fetched."""
        try:
            path = self._files.path_on_disk(file)
            if not path:
                if unpacked := self._files.open_unpacked(file):
                    # The unpacked files may have been deleted or changed. If so, go on to the server.
                    with suppress(BadZipFile, EOFError, OSError), unpacked:
                        return read(unpacked)
                if self.offline:
                    raise NotCached(file.filename)
                try:
                    with RemoteFile(self._http, file) as remote, ZipFile(remote) as archive:
                        return read(archive)
                except RangesUnsupported:
                    if self._http.thread_state.is_prefetch:  # a prefetch never downloads a whole wheel
                        raise
                path = self.download(file)
            with ZipFile(path) as archive:
                return read(archive)
        except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
            raise UnusableFile(file.filename, f"is not a readable wheel ({error})") from None

    def is_cached(self, name: str) -> bool:
        """Return whether `listing` can answer for a project without the network."""
        project = canonicalize_name(name)
        return project in self.sources.explicit_files or self._pages.are_cached(project)

    def prefetch(self, lookup: Callable[[], object]) -> None:
        """Run a lookup in the background, so that its answer is ready when it is needed.

        Errors are ignored here. If the answer is needed, the real lookup tries again and reports its own error.
        """

        def work() -> None:
            """Run the lookup when a slot is free, with no retries, and ignore any error."""
            self._http.thread_state.is_prefetch = True
            with self._prefetch_slots, suppress(Exception):
                lookup()

        # Unlike a thread pool, a daemon thread does not make Ctrl-C wait for a slow server.
        threading.Thread(target=work, daemon=True).start()

    def _memo_for(self, file: IndexFile) -> Memo:
        """Return the in-memory store for facts about a file.

        Facts about a local file are not shared with the rest of the run, because the run may rebuild that file.
        """
        return self.once if file.url.startswith("file:") else self._shared

    def _read_listing(self, name: NormalizedName) -> Listing:
        """Look a project up in all sources, and merge their pages."""
        pages: Sequence[Releases | None]
        if given := self.sources.explicit_files.get(name):
            pages = [group_by_version(name, self._pages.take_credentials(given))]
        else:
            pages = self._pages.releases(name)
        available = [page for page in pages if page is not None]
        is_complete = len(available) == len(pages)
        if not is_complete:
            available.append(contents.built_in_releases(name))

        rules = self.sources.rules
        if rules and is_complete and not self.sources.by_uv:
            available.reverse()  # of two copies of a file, pip takes the last
        rule = rules.get(name) or rules.get(EVERY_PROJECT, NO_RULE)
        only = dict(self.sources.only_versions).get(name)
        return Listing(name, available, complete=is_complete, only=only, rule=rule)

    def _built_in_contents(self, file: IndexFile) -> tuple[ListedMetadata, WheelLayout]:
        """Return a wheel's metadata and layout from the built-in catalogue, or raise NotCached."""
        found = self.once(("built in", file.filename), lambda: contents.built_in_contents(file))
        if not found:
            raise NotCached(file.filename)
        return found

    def _fetch_metadata_file(self, file: IndexFile) -> ListedMetadata | None:
        """Fetch the separate METADATA file of a wheel (PEP 658). Return None if the wheel must be read instead."""
        if not file.has_metadata or self.offline or self._files.path_on_disk(file):
            return None
        parts = urlsplit(file.url)
        url = parts._replace(path=parts.path + ".metadata").geturl()
        reply = self._http.read(url, {}, contents.MAX_METADATA_SIZE)
        if reply.status in (401, 407):
            raise reply.status_error()
        # Some mirrors copy the page that announces this file, but not the file.
        if not reply.body or b"Metadata-Version:" not in reply.body:
            return None
        if file.metadata_sha256 not in (None, hashlib.sha256(reply.body).hexdigest()):
            raise net.WrongHash(f"{file.filename}.metadata")
        return contents.parse_metadata(reply.body)

    def _read_contents(self, file: IndexFile) -> tuple[ListedMetadata, WheelLayout]:
        """Read a wheel's metadata and layout together, so that the wheel is opened only once."""

        def read(archive: ZipFile) -> tuple[ListedMetadata, WheelLayout]:
            return contents.read_metadata(archive, file.filename), contents.read_layout(archive)

        once = self._memo_for(file)
        return once((file.url, file.filename), lambda: self.read_archive(file, read))
