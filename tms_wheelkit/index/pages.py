"""Fetch and parse the pages that list a project's files, in JSON (PEP 691) or in HTML (PEP 503).

Remote pages are cached for a short time. Local sources are read anew in every run.
"""

import codecs
import re
from collections.abc import Iterable
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Required, TypedDict
from urllib.parse import unquote, urlsplit

from packaging.utils import NormalizedName, canonicalize_name

from tms_wheelkit import net, urls
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.failures import from_os_error
from tms_wheelkit.index.config import IndexSources, index_address
from tms_wheelkit.index.model import FileRow, Releases, group_by_version
from tms_wheelkit.index.store import CacheEntry, Memo

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.1, text/html;q=0.01"
_MAX_PAGE_SIZE = 256 << 20
_PARSING_CODE = ("index/pages.py", "index/model.py")  # a change to these files invalidates cached pages
# One item of a JSON page's `files`.
_JsonFile = TypedDict(
    "_JsonFile",
    {
        "filename": Required[str],
        "url": Required[str],
        "hashes": dict[str, str | None] | None,
        "size": Any,
        "requires-python": str | None,
        "yanked": bool | str | None,
        "core-metadata": bool | str | dict[str, str | None] | None,
        "dist-info-metadata": bool | str | dict[str, str | None] | None,
    },
    total=False,
)


class _JsonPage(TypedDict):
    """A project's page in JSON."""

    files: list[_JsonFile]


class ProjectPages:
    """Looks a project up in each configured index and find-links location."""

    def __init__(self, sources: IndexSources, http: net.HttpClient, folder: Path, shared: Memo) -> None:
        """`folder` is where pages are cached. `shared` holds the servers' answers for the whole run."""
        self._sources = sources
        self._http = http
        self._folder = folder
        self._shared = shared
        self._once = Memo()
        for source in sources.origins:
            http.take_credentials(source)
            urls.remember_secrets_in(source)
        self._logins = {source: http.login_key(source) for source in sources.origins if urls.is_http(source)}

    def releases(self, name: NormalizedName) -> list[Releases | None]:
        """Return the project's releases in each source, with the find-links locations first.

        An item is None if the run is offline and that source's page is not cached.
        """
        sources = self._sources
        if name in sources.pinned:
            return [self._from_index(index, name) for index in sources.pinned[name]]

        from_links = [self._from_links(location, name) for location in sources.find_links]
        for index in sources.preferred:
            page = self._from_index(index, name)
            # Stop if this index has the project, or may have it. The name must not even be sent to a later
            # index, where a stranger could publish under it.
            if page is None or len(page) > 0:
                return [*from_links, page]

        indexes = list(sources.indexes)
        if not sources.rules:
            # Put local indexes first, because a local copy of a file is cheaper to read.
            indexes.sort(key=lambda url: not url.startswith("file:"))
        return from_links + [self._from_index(index, name) for index in indexes]

    def are_cached(self, name: NormalizedName) -> bool:
        """Return whether the project can be looked up in its indexes without a request."""
        if self._http.offline:
            return True
        indexes = self._sources.pinned.get(name, self._sources.indexes)
        remote = [index for index in indexes if not index.startswith("file:")]
        return all(self._is_current(self._cache_entry(index, name)) for index in remote)

    def _is_current(self, entry: CacheEntry) -> bool:
        """Return whether a cached page may be used without asking its server."""
        return not self._sources.revalidates and entry.is_fresh()

    def _from_index(self, index: str, name: NormalizedName) -> Releases | None:
        """Return the project's releases in one index."""
        if index in self._sources.flat:
            return self._from_links(index, name)
        if root := urls.local_path(index):
            page = root / name / "index.html"
            return group_by_version(name, self._local_rows(page if page.exists() else page.parent))
        releases: Releases | None = self._remote_page(index, name)
        return releases

    def _from_links(self, location: str, name: NormalizedName) -> Releases | None:
        """Return the project's releases in one find-links location."""
        groups = self._once(location, lambda: self._links_by_first_word(location))
        if groups is None:
            return None
        return group_by_version(name, groups.get(name.partition("-")[0], ()))

    def _links_by_first_word(self, location: str) -> dict[str, list[FileRow]] | None:
        """Return a find-links location's files by the first word of their names, so that lookups are quick."""
        path = urls.local_path(location)
        rows = self._local_rows(path) if path else self._remote_page(location, None)
        if rows is None:
            return None
        groups: dict[str, list[FileRow]] = {}
        for row in rows:
            first_word = canonicalize_name(row[0]).partition("-")[0]
            groups.setdefault(first_word, []).append(row)
        return groups

    def _local_rows(self, path: Path) -> list[FileRow]:
        """Return a record of each file that a local directory or file offers. A path that does not exist has none."""
        try:
            if path.is_dir():
                return [row for child in sorted(path.iterdir()) for row in self._rows_for_file(child)]
            return self._rows_for_file(path) if path.exists() else []
        except OSError as error:
            raise from_os_error(error) from None

    def _rows_for_file(self, path: Path) -> list[FileRow]:
        """Return a record of each link in a local HTML file or, for any other file, one record of the file itself."""
        if path.suffix not in (".html", ".htm"):
            return [[path.name, path.as_uri()]]
        return self.take_credentials(parse_page(path.read_bytes(), path.as_uri(), "text/html"))

    def take_credentials(self, rows: Iterable[FileRow]) -> list[FileRow]:
        """Return these file records without the credentials in their URLs, which the HTTP client keeps instead."""
        return [[filename, self._http.take_credentials(url), *rest] for filename, url, *rest in rows]

    def _cache_entry(self, source: str, name: NormalizedName | None) -> CacheEntry:
        """Return the cache entry for a page. Each login has its own, since an index may show each one other files."""
        key = (source.rstrip("/"), self._logins.get(source), name, self._sources.absent_codes.get(source))
        return CacheEntry(self._folder, _PARSING_CODE, *key)

    def _remote_page(self, source: str, name: NormalizedName | None) -> Any:
        """Return a project's `Releases` in a remote index or, if `name` is None, the rows of a find-links page.

        If the source fails, the error says which setting named it. pip carries on without an extra index that
        it cannot reach. This stops instead, because the answer could be wrong without that index.
        """
        try:
            return self._shared((source, name), lambda: self._cached_or_fetched(source, name))
        except NetworkError as error:
            origin = self._sources.origins.get(source)
            if not origin or origin.name == "--index-url":
                raise
            fix = error.fix
            if origin.how_to_remove:
                fix = f"{fix}; to do without it, {origin.how_to_remove}"
            raise NetworkError(
                f"{error.message} ({origin.name} names {urls.for_display(source)})", fix=fix
            ) from None

    def _cached_or_fetched(self, source: str, name: NormalizedName | None) -> Any:
        """Return a page's files from the cache if they are fresh, and otherwise from the server."""
        entry = self._cache_entry(source, name)
        cached = entry.read()
        if cached and any(self._http.login_key(host) != key for host, key in cached["redirects"].items()):
            cached = None  # it came through a redirect to a host whose login has changed
        if self._http.offline:
            return cached["files"] if cached else None
        if cached and cached["stripped"]:
            cached = None  # its links had secrets in them, which the cached copy lacks
        if cached and self._is_current(entry):
            return cached["files"]

        base = urls.without_credentials(index_address(source))
        url = _project_url(base, name) if name else base
        headers = {"Accept": _ACCEPT, "Cache-Control": "max-age=0"}
        if cached:
            headers |= cached["validators"]
        reply = self._http.read(url, headers, _MAX_PAGE_SIZE)
        if cached and reply.status == 304:
            entry.renew()
            return cached["files"]
        if reply.ok:
            rows = parse_page(reply.body, reply.url, reply.headers.get("Content-Type", ""))
        elif name and self._means_no_such_project(reply, source, base):
            rows = []
        else:
            raise reply.status_error()
        return self._store_page(entry, name, rows, url, reply)

    def _store_page(
        self,
        entry: CacheEntry,
        name: NormalizedName | None,
        rows: list[FileRow],
        requested_url: str,
        reply: net.Reply,
    ) -> Any:
        """Write a fetched page to the cache without its secrets, and return its files for use in this run."""
        redacted: list[FileRow] = [[filename, urls.redacted(url), *rest] for filename, url, *rest in rows]
        has_secrets = redacted != rows
        files = group_by_version(name, redacted) if name else redacted

        # The host that a redirect led to may have its own login.
        redirects = {}
        final_host = urls.absolute(reply.url, "/")
        if final_host != urls.absolute(requested_url, "/"):
            redirects[final_host] = self._http.login_key(final_host)
        entry.write(
            {
                "files": files,
                "validators": _validators(reply),
                "stripped": has_secrets,
                "redirects": redirects,
            }
        )
        if not has_secrets:
            return files
        rows = self.take_credentials(rows)
        return group_by_version(name, rows) if name else rows

    def _means_no_such_project(self, reply: net.Reply, source: str, index: str) -> bool:
        """Return whether an error status only means that the index does not have the project."""
        uv_codes = self._sources.absent_codes.get(source)
        if uv_codes is not None and reply.status in uv_codes:
            return True
        if uv_codes is not None and reply.status == 403:
            raise NetworkError(
                f"{reply.status_error().message}, and uv stops searching there",
                fix=f"{reply.status_error().fix}; if the index says that of each project that it lacks, "
                "give it `ignore-error-codes = [403]` in uv's settings",
            )
        if reply.status != 403:
            return reply.status in (404, 410)
        # An index on an object store answers 403 for a project that it lacks, but its root page can be read.
        root = _project_url(index, "")
        return self._shared(("root", index), lambda: self._http.read(root, {}, limit=0).ok)


def _project_url(index: str, name: str) -> str:
    """Return the URL of a project's page in an index. An empty name gives the index's root page."""
    parts = urlsplit(index)
    path = f"{parts.path.rstrip('/')}/{name}".rstrip("/") + "/"
    return parts._replace(path=path).geturl()


def _validators(reply: net.Reply) -> dict[str, str]:
    """Return the headers with which a later request can ask whether this page has changed."""
    headers = {}
    if reply.ok and "ETag" in reply.headers:
        headers["If-None-Match"] = reply.headers["ETag"]
    if reply.ok and "Last-Modified" in reply.headers:
        headers["If-Modified-Since"] = reply.headers["Last-Modified"]
    return headers


def parse_page(body: bytes | None, url: str, content_type: str) -> list[FileRow]:
    """Return the files that a JSON or HTML page links to. `body` is None if the page was too large to read."""
    if body is None:
        raise NetworkError(
            f"{urls.for_display(url)} is larger than {_MAX_PAGE_SIZE >> 20} MiB", fix="check the URL"
        )
    try:
        if "json" in content_type:
            import msgspec  # imported here, so that resolving from cached pages does not wait for it

            page = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_JsonPage)
            rows = [_json_row(file, url) for file in page["files"]]
        else:
            parser = _LinkParser(url)
            parser.feed(body.decode("utf-8", "replace"))
            rows = parser.rows
    except (ValueError, AssertionError):  # HTMLParser raises AssertionError for some malformed pages
        raise NetworkError(f"{urls.for_display(url)} is not an index page", fix="check the URL") from None
    # A remote page must not be able to point at this machine's files.
    schemes = ("https://", "http://", "file:") if url.startswith("file:") else ("https://", "http://")
    return [row for row in rows if row[1].startswith(schemes)]


def _json_row(file: _JsonFile, base: str) -> FileRow:
    """Return one file of an index's JSON page as a list of IndexFile's fields. `base` is the page's URL."""
    url = urls.absolute(base, file["url"]).partition("#")[0]
    hashes = file.get("hashes") or {}
    size = file.get("size")
    metadata = file.get("core-metadata") or file.get("dist-info-metadata")
    metadata_hashes = metadata if isinstance(metadata, dict) else {}
    return [
        file["filename"],
        url,
        _valid_sha256(hashes.get("sha256")),
        size if isinstance(size, int) else None,
        file.get("requires-python") or None,
        bool(file.get("yanked")),
        bool(metadata),
        _valid_sha256(metadata_hashes.get("sha256")),
    ]


class _LinkParser(HTMLParser):
    """Collects each link of an index's HTML page in `rows`, as a list of IndexFile's fields."""

    def __init__(self, base: str) -> None:
        super().__init__()
        self.base = base
        self.rows: list[FileRow] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        """Record the file that an `<a>` tag links to, or take the new base URL from a `<base>` tag."""
        attributes = dict(attrs)
        href = attributes.get("href")
        if tag not in ("a", "base") or not href:
            return
        url, _, fragment = urls.absolute(self.base, href).partition("#")
        if tag == "base":
            self.base = url
            return
        filename = unquote(url.partition("?")[0].rpartition("/")[2])
        sha256 = re.search(r"(?:^|&)sha256=(\w+)", fragment)
        metadata = (
            attributes.get("data-core-metadata") or attributes.get("data-dist-info-metadata") or "false"
        )
        self.rows.append(
            [
                filename,
                url,
                _valid_sha256(sha256[1]) if sha256 else None,
                None,  # HTML pages give no size
                attributes.get("data-requires-python") or None,
                "data-yanked" in attributes,
                metadata != "false",
                _valid_sha256(metadata.removeprefix("sha256=")),
            ]
        )


def _valid_sha256(text: str | None) -> str | None:
    """Return the text in lower case if it is a SHA-256 digest, and otherwise None."""
    if text and re.fullmatch(r"[0-9a-fA-F]{64}", text):
        return text.lower()
    return None
