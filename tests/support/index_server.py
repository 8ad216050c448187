"""A package index on the loopback interface, with the habits and faults of real ones.

with IndexServer(tmp_path / "index") as server:
    server.wheel("demo", "1.0", {"demo/libx.so": b"..."})
    Settings(index_url=server.url)
"""

import base64
import hashlib
import html
import io
import json
import os
import re
import tarfile
import threading
import zipfile
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

from tests.support.wheels import make_wheel

_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def isolate(monkeypatch, folder):
    """Hide this machine's pip and uv settings, logins, proxies, authorities and cache from the code under test."""
    for name in list(os.environ):
        if (
            name.startswith(("PIP_", "UV_"))
            or name.lower().endswith("_proxy")
            or name in _CERTIFICATE_VARIABLES
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setattr("tms_wheelkit.net._FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("NETRC", str(folder / "netrc"))
    monkeypatch.setenv("TMS_WHEELKIT_CACHE_DIR", str(folder / "cache"))


@dataclass
class Request:
    path: str
    headers: dict
    status: int = 0
    sent: int = 0


@dataclass
class _File:
    project: str
    path: Path
    sha256: str
    yanked: bool
    requires_python: str | None


class IndexServer:
    """Attributes may be changed while it runs.

    ranges: True, False, or "from-start" for a server that refuses ranges counted from the end.
    metadata: True serves PEP 658 files; "promised" only says that it does.
    tls: the ssl.SSLContext of a server that speaks HTTPS.
    files_at: a URL prefix to which requests for files are redirected.
    others: the bodies of further paths, such as a conda channel's.
    faults: what the next requests get in place of their answer: (status, headers), "drop", or "cut".
    """

    def __init__(
        self, folder, *, html_only=False, ranges=True, metadata=False, hashes=True, login=None, tls=None
    ):
        self.folder = Path(folder)
        self.html_only, self.ranges, self.metadata, self.hashes = html_only, ranges, metadata, hashes
        self.login = login
        self.files_at = None
        self.link_prefix = "../../files"
        self.absent_status = 404
        self.link_query = ""
        self.others = {}
        self.faults = []
        self.requests = []
        self.files = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size = 64
        self._server.server_bind()
        self._server.server_activate()
        self._server.handle_error = lambda *_: None  # clients hang up on bodies that they do not want
        self._server.index = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.root = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.root}/simple/"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._server.shutdown()
        self._server.server_close()

    def url_with(self, user, password):
        return self.url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@")

    def add(self, project, path, *, yanked=False, requires_python=None):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        self.files[path.name] = _File(canonicalize_name(project), path, digest, yanked, requires_python)
        return path

    def wheel(self, name, version="1.0", files=None, *, yanked=False, requires_python=None, **options):
        """`options` are those of make_wheel."""
        files = {f"{name.replace('-', '_')}/__init__.py": "x = 1"} if files is None else files
        path = make_wheel(self.folder, files, name=name, version=version, **options)
        return self.add(name, path, yanked=yanked, requires_python=requires_python)

    def sdist(self, name, version="1.0", files=None, **options):
        path = self.folder / f"{name}-{version}.tar.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w:gz") as archive:
            for member, text in (files or {"setup.py": "raise SystemExit('never run')"}).items():
                entry = tarfile.TarInfo(f"{name}-{version}/{member}")
                entry.size = len(text.encode())
                archive.addfile(entry, io.BytesIO(text.encode()))
        return self.add(name, path, **options)

    def answer(self, path, headers):
        """The status, headers and body for a request."""
        if self.login:
            expected = "Basic " + base64.b64encode(":".join(self.login).encode()).decode()
            if headers.get("Authorization") != expected:
                return 401, {"WWW-Authenticate": 'Basic realm="index"'}, b""
        if path in self.others:
            return self._bytes(self.others[path], headers.get("Range"))
        if page := re.fullmatch(r"/simple/(?:([^/]+)/)?|/links/", path):
            return self._page(page[1], headers)
        if self.files_at:
            return 302, {"Location": self.files_at + quote(path)}, b""
        name = path.removeprefix("/files/")
        if (
            self.metadata is True
            and (file := self.files.get(name.removesuffix(".metadata")))
            and name not in self.files
        ):
            with zipfile.ZipFile(file.path) as archive:
                return 200, {}, archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA")))
        if name in self.files and self.files[name].path.exists():
            return self._bytes(self.files[name].path.read_bytes(), headers.get("Range"))
        return 404, {}, b""

    def _page(self, project, headers):
        files = [file for file in self.files.values() if project in (None, file.project)]
        if project and not files:
            return self.absent_status, {}, b""
        if self.html_only or not project or "json" not in headers.get("Accept", ""):
            kind, text = "text/html", f"<!DOCTYPE html><body>{''.join(map(self._anchor, files))}</body>"
        else:
            kind = "application/vnd.pypi.simple.v1+json"
            page = {"meta": {"api-version": "1.0"}, "name": project, "files": [*map(self._entry, files)]}
            text = json.dumps(page)
        tag = _etag(text.encode())
        if headers.get("If-None-Match") == tag:
            return 304, {"ETag": tag}, b""
        return 200, {"Content-Type": kind, "ETag": tag}, text.encode()

    def _promises_metadata(self, file):
        return bool(self.metadata) and file.path.suffix == ".whl"

    def _anchor(self, file):
        href = (
            f"{self.link_prefix}/{quote(file.path.name)}{self.link_query}"
            + f"#sha256={file.sha256}" * self.hashes
        )
        marks = ' data-yanked=""' * file.yanked + ' data-core-metadata="true"' * self._promises_metadata(file)
        if file.requires_python:
            marks += f' data-requires-python="{html.escape(file.requires_python)}"'
        return f'<a href="{href}"{marks}>{file.path.name}</a><br>\n'

    def _entry(self, file):
        return {
            "filename": file.path.name,
            "url": f"{self.link_prefix}/{quote(file.path.name)}{self.link_query}",
            "hashes": {"sha256": file.sha256} if self.hashes else {},
            "requires-python": file.requires_python,
            "yanked": file.yanked and "broken",
            "core-metadata": self._promises_metadata(file),
        } | ({"size": file.path.stat().st_size} if file.path.exists() else {})

    def _bytes(self, data, wanted):
        if not (wanted and self.ranges):
            return 200, {"ETag": _etag(data)}, data
        first, last = wanted.removeprefix("bytes=").split("-")
        if not first and self.ranges == "from-start":
            return 501, {}, b""
        start = int(first) if first else max(len(data) - int(last), 0)
        part = data[start : int(last) + 1 if first and last else None]
        return 206, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}, part


def _etag(data):
    return f'"{hashlib.sha256(data).hexdigest()[:16]}"'


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        request = Request(self.path, dict(self.headers))
        index.requests.append(request)
        fault = index.faults.pop(0) if index.faults else None
        if fault == "drop":
            return
        if isinstance(fault, tuple):
            status, headers, body = (*fault, b"")[:3]
        else:
            status, headers, body = index.answer(unquote(urlsplit(self.path).path), self.headers)
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "cut" else body
        request.status, request.sent = status, len(sent)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    do_HEAD = do_GET

    def log_message(self, *words):
        pass
