"""A project's files in each source: local ones as they are now, remote ones cached briefly.

Pages come in the JSON (PEP 691) or the HTML (PEP 503) form.
"""

import re
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Required, TypedDict
from urllib.parse import unquote, urlsplit

from packaging.utils import NormalizedName, canonicalize_name

from tms_wheelkit import net, urls
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.failures import from_os_error
from tms_wheelkit.index.config import Sources, index_address
from tms_wheelkit.index.model import Releases, Row, group_by_version
from tms_wheelkit.index.store import Entry, Once

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.1, text/html;q=0.01"
_LARGEST_PAGE = 256 << 20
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
    files: list[_JsonFile]


class Pages:
    def __init__(self, sources: Sources, http: net.Client, folder: Path, known: Once) -> None:
        self._sources = sources
        self._http = http
        self._folder = folder
        self._known = known
        self._once = Once()
        for source in sources.set_by:
            http.take_credentials(source)
            urls.remember_secrets_in(source)
        self._logins = {source: http.login_key(source) for source in sources.set_by if urls.is_http(source)}

    def of(self, name: NormalizedName) -> list[Releases | None]:
        """One item per source, find-links first; None where it is offline and not cached."""
        sources = self._sources
        if name in sources.pinned:
            return [self._from_index(index, name) for index in sources.pinned[name]]
        links = [self._from_links(location, name) for location in sources.find_links]
        for index in sources.preferred:
            # Not even its name may reach a later index, where a stranger could publish under it.
            if (page := self._from_index(index, name)) is None or page:
                return [*links, page]
        rest = list(sources.indexes)
        if not sources.rules:
            # Local indexes first: of two copies of a file, theirs is the cheaper to read.
            rest.sort(key=lambda url: not url.startswith("file:"))
        return [*links, *(self._from_index(index, name) for index in rest)]

    def are_cached(self, name: NormalizedName) -> bool:
        indexes = self._sources.pinned.get(name, self._sources.indexes)
        remote = (index for index in indexes if not index.startswith("file:"))
        return self._http.offline or all(self._entry(index, name).is_fresh() for index in remote)

    def _from_index(self, index: str, name: NormalizedName) -> Releases | None:
        if index in self._sources.flat:
            return self._from_links(index, name)
        if root := urls.local_path(index):
            page = root / name / "index.html"
            return group_by_version(name, self._local_rows(page if page.exists() else page.parent))
        releases: Releases | None = self._remote(index, name)
        return releases

    def _from_links(self, location: str, name: NormalizedName) -> Releases | None:
        def by_first_word() -> dict[str, list[Row]] | None:
            path = urls.local_path(location)
            rows = self._local_rows(path) if path else self._remote(location, None)
            if rows is None:
                return None
            groups: dict[str, list[Row]] = {}
            for row in rows:
                groups.setdefault(canonicalize_name(row[0]).partition("-")[0], []).append(row)
            return groups

        groups = self._once(location, by_first_word)
        return None if groups is None else group_by_version(name, groups.get(name.partition("-")[0], ()))

    def _local_rows(self, path: Path) -> list[Row]:
        try:
            if path.is_dir():
                return [row for child in sorted(path.iterdir()) for row in self._file_rows(child)]
            return self._file_rows(path) if path.exists() else []
        except OSError as error:
            raise from_os_error(error) from None

    def _file_rows(self, path: Path) -> list[Row]:
        if path.suffix not in (".html", ".htm"):
            return [[path.name, path.as_uri()]]
        return self._without_credentials(parse_page(path.read_bytes(), path.as_uri(), "text/html"))

    def _without_credentials(self, rows: list[Row]) -> list[Row]:
        return [[row[0], self._http.take_credentials(row[1]), *row[2:]] for row in rows]

    def _entry(self, source: str, name: NormalizedName | None) -> Entry:
        """Return where a page is kept. Each login and token has its own, as an index may show each another."""
        code = ("index/pages.py", "index/model.py")
        key = (source.rstrip("/"), self._logins.get(source), name, self._sources.absent_codes.get(source))
        return Entry(self._folder, code, *key)

    def _remote(self, source: str, name: NormalizedName | None) -> Any:
        """An index's Releases for a name, or with no name the rows of a find-links page."""
        try:
            return self._known((source, name), lambda: self._kept_or_fetched(source, name))
        except NetworkError as error:
            setter = self._sources.set_by.get(source)
            if not setter or setter.name == "--index-url":
                raise
            raise NetworkError(
                f"{error.message} ({setter.name} names {urls.shown(source)})",
                fix=f"{error.fix}; to do without it, {setter.way_out}" if setter.way_out else error.fix,
            ) from None

    def _kept_or_fetched(self, source: str, name: NormalizedName | None) -> Any:
        entry = self._entry(source, name)
        kept = entry.read()
        if kept and any(self._http.login_key(host) != key for host, key in kept["redirects"].items()):
            kept = None
        if self._http.offline:
            return kept and kept["files"]
        if kept and kept["stripped"]:
            kept = None  # its links carried secrets, which only a fresh copy has
        if kept and entry.is_fresh():
            return kept["files"]
        base = urls.without_credentials(index_address(source))
        url = _project_url(base, name) if name else base
        headers = {"Accept": _ACCEPT, "Cache-Control": "max-age=0", **(kept["validators"] if kept else {})}
        reply = self._http.read(url, headers, _LARGEST_PAGE)
        if kept and reply.status == 304:
            entry.renew()
            return kept["files"]
        if not reply.ok and not (name and self._means_absent(reply, source, base)):
            raise reply.refusal()
        linked = parse_page(reply.body, reply.url, reply.headers.get("Content-Type", "")) if reply.ok else []

        def files(rows: list[Row]) -> object:
            return group_by_version(name, rows) if name else rows

        safe: list[Row] = [[row[0], urls.redacted(row[1]), *row[2:]] for row in linked]
        storable = files(safe)
        # The host that a redirect led to may have a login of its own.
        hosts = {urls.absolute(reply.url, "/")} - {urls.absolute(url, "/")}
        entry.write(
            {
                "files": storable,
                "validators": _validators(reply),
                "stripped": safe != linked,
                "redirects": {host: self._http.login_key(host) for host in hosts},
            }
        )
        return storable if safe == linked else files(self._without_credentials(linked))

    def _means_absent(self, reply: net.Reply, source: str, index: str) -> bool:
        codes = self._sources.absent_codes.get(source)
        if codes is not None and reply.status in codes:
            return True
        if codes is not None and reply.status == 403:
            raise NetworkError(
                f"{reply.refusal().message}, and uv stops searching there",
                fix=f"{reply.refusal().fix}; if the index says that of each project that it lacks, "
                "give it `ignore-error-codes = [403]` in uv's settings",
            )
        if reply.status != 403:
            return reply.status in (404, 410)
        # An index on an object store says 403 for a project that it lacks, but shows its root.
        return self._known(("root", index), lambda: self._http.read(_project_url(index, ""), {}, limit=0).ok)


def _project_url(index: str, name: str) -> str:
    parts = urlsplit(index)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}".rstrip("/") + "/").geturl()


def _validators(reply: net.Reply) -> dict[str, str]:
    pairs = (("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified"))
    return {ask: reply.headers[told] for ask, told in pairs if reply.ok and told in reply.headers}


def parse_page(body: bytes | None, url: str, content_type: str) -> list[Row]:
    if body is None:
        raise NetworkError(f"{urls.shown(url)} is larger than {_LARGEST_PAGE >> 20} MiB", fix="check the URL")
    try:
        if "json" in content_type:
            import msgspec

            page = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=_JsonPage)
            rows = [_json_row(file, url) for file in page["files"]]
        else:
            anchors = _Anchors(url)
            anchors.feed(body.decode("utf-8", "replace"))
            rows = anchors.rows
    except (ValueError, AssertionError):  # the last is how HTMLParser refuses
        raise NetworkError(f"{urls.shown(url)} is not an index page", fix="check the URL") from None
    # A remote page must not make us read this machine's files.
    schemes = ("https://", "http://", "file:") if url.startswith("file:") else ("https://", "http://")
    return [row for row in rows if row[1].startswith(schemes)]


def _json_row(file: _JsonFile, base: str) -> Row:
    size, metadata = file.get("size"), file.get("core-metadata") or file.get("dist-info-metadata")
    return [
        file["filename"],
        urls.absolute(base, file["url"]).partition("#")[0],
        _digest((file.get("hashes") or {}).get("sha256") or ""),
        size if isinstance(size, int) else None,
        file.get("requires-python") or None,
        bool(file.get("yanked")),
        bool(metadata),
        _digest(metadata.get("sha256") or "") if isinstance(metadata, dict) else None,
    ]


class _Anchors(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.base = base
        self.rows: list[Row] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = dict(attrs)
        if tag not in ("a", "base") or not (href := link.get("href")):
            return
        url, _, fragment = urls.absolute(self.base, href).partition("#")
        if tag == "base":
            self.base = url
            return
        digest = re.search(r"(?:^|&)sha256=(\w+)", fragment)
        metadata = link.get("data-core-metadata") or link.get("data-dist-info-metadata") or "false"
        self.rows.append(
            [
                unquote(url.partition("?")[0].rpartition("/")[2]),
                url,
                _digest(digest[1]) if digest else None,
                None,
                link.get("data-requires-python") or None,
                "data-yanked" in link,
                metadata != "false",
                _digest(metadata.removeprefix("sha256=")),
            ]
        )


def _digest(text: str) -> str | None:
    return text.lower() if re.fullmatch(r"[0-9a-fA-F]{64}", text) else None
