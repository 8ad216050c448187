"""The HTTP client: TLS trust, proxies, logins, retries, and downloads that are checked and cached.

No other module speaks HTTP. requests, urllib3 and truststore are imported inside the functions that use them:
loading them takes over 50 ms, and a run that finds everything in the cache does not need them.
"""

import copy
import functools
import hashlib
import netrc
import os
import ssl
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tms_wheelkit import cache, progress, urls
from tms_wheelkit.errors import NetworkError, SettingsError
from tms_wheelkit.failures import from_os_error
from tms_wheelkit.files import expand_home, sha256_of
from tms_wheelkit.version import __version__

if TYPE_CHECKING:
    from requests import Response, Session
    from urllib3 import Retry

CONNECTIONS = 12
FRESH_SECONDS = 600
# Headers that ask for a file's bytes without compression.
NO_COMPRESSION_HEADERS = {"Accept-Encoding": "identity"}
_CHUNK_SIZE = 1 << 18
_CONNECT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_MOST_REDIRECTS = 10
_TEMPORARY_STATUSES = frozenset({408, 429, 500, *range(502, 600)})
_CHECK_NETWORK = "check the network, the proxy and the URL, or use --offline"


@dataclass(frozen=True, kw_only=True)
class NetworkOptions:
    """The settings for reaching servers."""

    proxy: str | None = field(repr=False)
    cert: str | None
    client_cert: str | None
    trusted_hosts: tuple[str, ...]
    timeout: float
    retries: int
    offline: bool


class NotCached(NetworkError):
    """The run is offline, and needs something that is not in the cache."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not in the cache", fix="run once without --offline")


class UnusableFile(NetworkError):
    """A file that an index lists is gone, or is not what its name says."""

    def __init__(self, filename: str, reason: str) -> None:
        super().__init__(f"{filename} {reason}", fix="tell the index's owner, or use another index")


class WrongHash(NetworkError):
    """A downloaded file does not have the hash that is listed for it."""

    def __init__(self, filename: str) -> None:
        super().__init__(
            f"{filename} does not have the SHA-256 that is listed for it",
            fix="try again; if it stays so, the server or a proxy has a damaged file",
        )


class _BrokenTransfer(NetworkError):
    """A response's body stopped short. Asking again may help."""


class Reply(NamedTuple):
    """A server's answer to a request."""

    url: str  # after any redirects
    status: int
    headers: Mapping[str, str]
    had_login: bool
    body: bytes | None = None  # None if it is over the limit

    @property
    def ok(self) -> bool:
        return self.status < 400

    def status_error(self) -> NetworkError:
        """Return the error for this reply's failing status, with a fix that suits the status."""
        if self.status == 407:
            fix = "give the proxy's credentials in its URL"
        elif self.status not in (401, 403):
            fix = "check the URL"
        elif self.had_login:
            fix = "check the credentials, which were sent and refused"
        else:
            fix = "give credentials in the URL or in ~/.netrc"
        return NetworkError(f"{urls.for_display(self.url)} answers HTTP {self.status}", fix=fix)

    def require_file(self, filename: str) -> None:
        """Check that the server sent the file. Raise UnusableFile if it is gone, else NetworkError."""
        if self.status in (404, 410):
            raise UnusableFile(filename, f"is listed, but its link answers HTTP {self.status}")
        if not self.ok:
            raise self.status_error()


class _ThreadState(threading.local):
    """Settings that apply only to the requests of the current thread."""

    # Set while fetching ahead. The result may never be needed, so a failure is neither retried nor remembered.
    is_prefetch = False
    cancelled = threading.Event()  # stops this thread's download and retries; the default is never set


class HttpClient:
    """The HTTP client of one run. Threads may share it."""

    def __init__(self, options: NetworkOptions) -> None:
        """Set the client up, and remember any secrets in the proxies' URLs so that messages hide them."""
        self.options = options
        self.offline = options.offline
        self.thread_state = _ThreadState()
        self._lock = threading.Lock()
        self._sessions: list[Session] = []  # at most one; a list, so that copies of the client share it
        self._unreachable: dict[urls.Origin, NetworkError] = {}
        self._logins: dict[str, tuple[str, str]] = {}
        proxies = [value for name, value in os.environ.items() if name.lower().endswith("_proxy")]
        urls.remember_secrets_in(" ".join([options.proxy or "", *proxies]))

    def close(self) -> None:
        """Close all connections."""
        for session in self._sessions:
            session.close()

    def cached_only(self) -> "HttpClient":
        """Return an offline copy of this client, which only reads the cache."""
        other = copy.copy(self)
        other.offline = True
        return other

    def take_credentials(self, url: str) -> str:
        """Store a URL's login for later requests to its origin, and return the URL without the login."""
        plain = urls.without_credentials(url)
        login = urls.credentials(url) if plain != url else None
        if login:
            self._logins[plain] = login
            urls.remember_login(*login)
        return plain

    def login_key(self, url: str) -> str:
        """Return a hash of the login for a URL, for cache keys: a server may answer each user differently."""
        login = self._login_for(self.take_credentials(url))
        return hashlib.sha256(ascii((login, self.options.client_cert)).encode()).hexdigest()

    def read(self, url: str, headers: Mapping[str, str], limit: int) -> Reply:
        """Fetch a URL, and return the reply with a body of up to `limit` bytes. A 4xx status is not raised."""
        retries = self.options.retries
        while True:
            with self._get(url, headers) as response:
                try:
                    body = _read_body(response, limit) if response.ok else b""
                    return _reply(response)._replace(body=body)
                except _BrokenTransfer:
                    retries -= 1
                    if retries < 0:
                        raise

    def download(
        self,
        url: str,
        filename: str,
        sha256: str | None,
        *,
        identity: str | None = None,
        cancelled: threading.Event | None = None,
        to_discard: bool = False,
    ) -> Path:
        """Return a file's path in the cache, and download it first if it is missing or damaged.

        The caller must not change the file. It is cached under its `sha256`, or else under `identity`. A file
        with neither is taken for a list that changes, and is reused only while it is fresh. Set `to_discard` for
        a file that the caller will delete: it then gets a folder where nothing else looks for it.
        """
        key = sha256 or identity or hashlib.sha256((url + self.login_key(url)).encode()).hexdigest()
        if to_discard:
            key = f"once-{key}"
        may_change = not (sha256 or identity)

        def cached_copy() -> Path | None:
            """Return the cached file, or None if it is missing, damaged or due to be downloaded again."""
            path = cached_download(key, filename, sha256)
            if path and may_change and not self.offline and not is_fresh(path):
                return None
            return path

        try:
            path = cached_copy()
            if path:
                return path
            if self.offline:
                raise NotCached(filename)
            path = _download_path(key, filename)
            path.parent.mkdir(exist_ok=True)
            with cache.locked(path.parent):
                if not cached_copy():  # another run may have fetched it meanwhile
                    self.thread_state.cancelled = cancelled or _ThreadState.cancelled
                    headers = {} if may_change else NO_COMPRESSION_HEADERS
                    self._fetch(url, headers, path, sha256)
            return path
        except OSError as error:
            raise from_os_error(error) from None

    def _fetch(self, url: str, headers: Mapping[str, str], path: Path, sha256: str | None) -> None:
        """Download a file to `path`. Retry a broken transfer, and try once more after a wrong hash."""
        partial = path.with_name(f".{path.name}.part")
        retries = self.options.retries
        had_wrong_hash = False
        while True:
            if not sha256:  # never resume: nothing would show that the two halves are of different files
                partial.unlink(missing_ok=True)
            try:
                digest = self._receive(url, headers, partial, path.name)
            except _BrokenTransfer:
                retries -= 1
                if retries < 0:
                    raise
                continue
            if sha256 in (None, digest):
                partial.replace(path)
                _mark_checked(path, digest)
                return
            partial.unlink()
            if had_wrong_hash:
                raise WrongHash(path.name)
            had_wrong_hash = True

    def _receive(self, url: str, headers: Mapping[str, str], partial: Path, filename: str) -> str:
        """Download a file into `partial`, after any bytes that it already holds. Return the file's SHA-256."""
        done = partial.stat().st_size if partial.exists() else 0
        request_headers = dict(headers)
        if done:
            request_headers["Range"] = f"bytes={done}-"
        with self._get(url, request_headers) as response:
            if done and response.status_code in (400, 416, 501):  # the server refuses the range
                partial.unlink()
                return self._receive(url, headers, partial, filename)
            _reply(response).require_file(filename)
            is_resumed = response.status_code == 206
            with (
                partial.open("a+b" if is_resumed else "w+b") as output,
                progress.transfer(filename, _body_size(response)) as advance,
            ):
                output.seek(0)
                digest = hashlib.file_digest(output, "sha256")
                for chunk in _body_chunks(response):
                    if self.thread_state.cancelled.is_set():
                        raise NetworkError(f"the download of {filename} was cancelled")
                    output.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
        return digest.hexdigest()

    def _get(self, url: str, headers: Mapping[str, str]) -> "Response":
        """Send a GET request, follow its redirects, and return the response with its body still unread.

        Redirects are followed here and not by requests, so that each step gets its own origin's login and trust.
        """
        if self.offline:
            raise NotCached(urls.for_display(url))
        location = url
        for _ in range(_MOST_REDIRECTS):
            response = self._send(self.take_credentials(location), headers)
            if response.status_code in _TEMPORARY_STATUSES:
                response.close()
                pause = _retry_after(response.headers)
                when = f"in {pause:.0f} s" if pause > _LONGEST_PAUSE_SECONDS else "later"
                raise NetworkError(
                    f"{urls.for_display(location)} answers HTTP {response.status_code}",
                    fix=f"try again {when}, or use --offline",
                )
            if not response.is_redirect:
                return response
            response.close()
            location = urls.absolute(response.url, response.headers["location"])
            if not urls.is_http(location):
                break
        raise NetworkError(
            f"{urls.for_display(url)} redirects without end, or away from HTTP", fix="check the URL"
        )

    def _send(self, url: str, headers: Mapping[str, str]) -> "Response":
        """Send one GET request, with retries. Fail at once for an origin that was unreachable before."""
        import requests

        options = self.options
        origin = urls.origin(url)
        _, host, port = origin
        earlier = self._unreachable.get(origin)
        if earlier:
            raise NetworkError(earlier.message, fix=earlier.fix)
        with self._lock:
            if not self._sessions:
                self._sessions.append(_new_session(options, self.thread_state))
        login = self._login_for(url)
        skips_verification = host in options.trusted_hosts or f"{host}:{port}" in options.trusted_hosts
        try:
            if login:
                # requests encodes a login as Latin-1, and servers expect UTF-8.
                user, password = login
                login = user.encode().decode("latin-1"), password.encode().decode("latin-1")
            return self._sessions[0].get(
                url,
                headers=dict(headers),
                auth=login,
                stream=True,
                allow_redirects=False,
                timeout=(min(_CONNECT_SECONDS, options.timeout), options.timeout),
                verify=not skips_verification,
                proxies={"http": options.proxy, "https": options.proxy} if options.proxy else None,
            )
        except (requests.RequestException, ValueError) as error:
            failure = _connection_failure(host, error)
        # The retries are used up, so the run has failed. Its other wheels need not wait for the same failure.
        if not (self.thread_state.is_prefetch or self.thread_state.cancelled.is_set()):
            self._unreachable[origin] = failure
        raise failure

    def _login_for(self, url: str) -> tuple[str, str] | None:
        """Return the login of the index that holds the URL, or else another of its origin, or else netrc's."""
        scheme, host, port = urls.origin(url)
        origins = {(scheme, host, port)}
        if (scheme, port) == ("https", 443):  # a login for HTTP also holds after a redirect to HTTPS
            origins.add(("http", host, 80))
        same_origin = [base for base in list(self._logins) if urls.origin(base) in origins]
        if not same_origin:
            return netrc_login(url)
        prefixes = [base for base in same_origin if url.startswith(base)]
        best = max(prefixes, key=len, default=same_origin[0])
        return self._logins[best]


def cached_download(key: str, filename: str, sha256: str | None) -> Path | None:
    """Return a download from the cache, or None if it is missing or damaged.

    The file is hashed again only if it has changed since it was last checked.
    """
    path = _download_path(key, filename)
    recorded = ""
    with suppress(OSError):
        recorded = path.with_name(f".{filename}.checked").read_text("ascii", "replace")
    digest = sha256 or recorded.partition(" ")[0]
    try:
        if recorded != _fingerprint(path, digest):
            if sha256_of(path) != digest:
                return None
            _mark_checked(path, digest)
    except OSError:
        return None
    cache.mark_used(path.parent)
    return path


def is_fresh(path: Path) -> bool:
    """Return whether a cached file exists, and is recent enough to use without asking the server again."""
    try:
        age = time.time() - path.stat().st_mtime
    except OSError:
        return False
    # An age just below zero is the file system's rounding. Far below zero, the clock was set back.
    return -2 <= age < FRESH_SECONDS


def _download_path(key: str, filename: str) -> Path:
    """Return the path in the cache for a download with this key."""
    return cache.section("downloads") / key[:32] / filename


def _fingerprint(path: Path, digest: str) -> str:
    """Return a file's hash, size and date as one line, which no longer matches once the file is changed."""
    status = path.stat()
    return f"{digest} {status.st_size} {status.st_mtime_ns}"


def _mark_checked(path: Path, digest: str) -> None:
    """Note beside a download that it has this hash, so that later runs need not hash it again."""
    with suppress(OSError):
        path.with_name(f".{path.name}.checked").write_text(_fingerprint(path, digest), "ascii")


def _reply(response: "Response") -> Reply:
    """Return a response's URL, status and headers as a Reply without a body."""
    had_login = "Authorization" in response.request.headers
    return Reply(response.url, response.status_code, response.headers, had_login)


def _body_size(response: "Response") -> int | None:
    """Return the size of a response's decoded body, or None if the headers do not tell."""
    length = response.headers.get("Content-Length", "")
    if not length.isdecimal() or "Content-Encoding" in response.headers:
        return None
    return int(length)


def _body_chunks(response: "Response") -> Iterator[bytes]:
    """Yield a response's body in chunks. Raise _BrokenTransfer if it stops short."""
    import requests

    try:
        yield from response.iter_content(_CHUNK_SIZE)
    except requests.RequestException:
        raise _BrokenTransfer(
            f"the transfer of {urls.for_display(response.url)} broke off",
            fix="check the network and try again",
        ) from None


def _read_body(response: "Response", limit: int) -> bytes | None:
    """Return a response's body, or None if it has more than `limit` bytes or the limit is zero."""
    if not limit or (_body_size(response) or 0) > limit:
        return None
    body = bytearray()
    for chunk in _body_chunks(response):
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def _new_session(options: NetworkOptions, thread: _ThreadState) -> "Session":
    """Return a requests session with the run's TLS trust and retry policy."""
    import requests.adapters
    import urllib3

    # The context is slow to make, so that waits for the first HTTPS request.
    tls_context = functools.cache(lambda: _tls_context(options))
    lock = threading.Lock()

    class SharedTrust(requests.adapters.HTTPAdapter):
        """An adapter that gives all connections one TLS context, instead of requests' own CA bundle."""

        def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
            """Return a pool's host and TLS settings, with the shared TLS context if it is for verified HTTPS."""
            host, pool = super().build_connection_pool_key_attributes(request, verify, options.client_cert)
            if verify is False or host["scheme"] != "https":
                return host, pool
            with lock:
                return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": tls_context()}

        def proxy_manager_for(self, proxy: str, **keywords: Any) -> Any:
            """Return the pool manager for a proxy. An HTTPS proxy is verified with the shared TLS context."""
            if proxy.startswith("https:"):
                keywords["proxy_ssl_context"] = tls_context()
            return super().proxy_manager_for(proxy, **keywords)

        def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
            """Do nothing, since the connection pool's key already holds the TLS settings."""

    session = requests.Session()
    session.headers["User-Agent"] = f"tms-wheelkit/{__version__}"
    adapter = SharedTrust(pool_maxsize=2 * CONNECTIONS, max_retries=_retry_policy(options.retries, thread))
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    if options.trusted_hosts:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return session


def _configured_authorities(options: NetworkOptions) -> set[str]:
    """Return the files and folders of CA certificates that pip's settings or requests' variables name."""
    paths = {options.cert} if options.cert else set()
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        path = os.environ.get(variable, "")
        if os.path.exists(path):  # noqa: PTH110 (pathlib takes an empty path for ".")
            paths.add(path)
    return paths


def netrc_login(url: str) -> tuple[str, str] | None:
    """Return the user name and password for a URL from the netrc file, as requests would find them."""
    names = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    path = next(filter(os.path.exists, map(expand_home, names)), None)
    if path is None:
        return None
    try:
        _, host, _ = urls.origin(url)
        entry = netrc.netrc(path).authenticators(host)
    except (netrc.NetrcParseError, OSError, ValueError):
        return None
    if not entry or not any(entry):
        return None
    user, account, password = entry
    urls.remember_login(user, password)
    return user or account, password


def ca_bundle_file(options: NetworkOptions) -> Path | None:
    """Return one file with all trusted CA certificates, for uv and for a container.

    Return None if neither the system nor the settings have any, so that only requests' own bundle is trusted.
    """
    import requests.utils

    system = ssl.get_default_verify_paths().cafile
    configured = _configured_authorities(options)
    if not configured and not system:
        return None
    names = configured | {system or requests.utils.DEFAULT_CA_BUNDLE_PATH}
    files: list[Path] = []
    for path in sorted(map(Path, names)):
        files += sorted(path.iterdir()) if path.is_dir() else [path]
    text = b"\n".join(file.read_bytes() for file in files if file.is_file())

    def fill(folder: Path) -> None:
        (folder / "authorities.pem").write_bytes(text)

    return cache.part("toolchain", "authorities", text, fill, movable=True) / "authorities.pem"


def _tls_context(options: NetworkOptions) -> ssl.SSLContext:
    """Return a TLS context that trusts the system's CAs, and those that pip or requests is set to use.

    SSL_CERT_FILE and SSL_CERT_DIR replace the system's. The context also holds any client certificate.
    """
    import requests.utils
    import truststore

    system = ssl.get_default_verify_paths().cafile
    if system and sys.platform == "linux":
        # truststore would load this same file for each connection, and do only one handshake at a time.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    else:
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authorities = _configured_authorities(options) or {requests.utils.DEFAULT_CA_BUNDLE_PATH}
    try:
        for path in authorities - {system}:
            if Path(path).is_dir():
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        if options.client_cert:
            path = options.client_cert  # for the error below
            context.load_cert_chain(path)
    except OSError:
        raise SettingsError(
            f"{path} holds no certificates that can be read",
            fix="correct pip's cert or client-cert setting, or the variable that names it",
        ) from None
    return context


def _retry_policy(retries: int, thread: _ThreadState) -> "Retry":
    """Return urllib3's policy for which failures are retried, and how long to wait in between."""
    from urllib3 import Retry
    from urllib3.exceptions import MaxRetryError

    class Policy(Retry):
        """urllib3's Retry, with this tool's rules for when to give up and how long to wait."""

        def increment(self, method: Any = None, url: Any = None, *more: Any, **given: Any) -> Any:
            """Count a failed try. Give up at once if another try is useless or not worth the wait."""
            response, error = given.get("response"), given.get("error")
            too_long = response is not None and _retry_after(response.headers) > _LONGEST_PAUSE_SECONDS
            if too_long or _is_untrusted(error) or thread.is_prefetch or thread.cancelled.is_set():
                raise MaxRetryError(given["_pool"], url, error) from error
            return super().increment(method, url, *more, **given)

        def sleep(self, response: Any = None) -> None:
            """Wait before the next try, for as long as the server asks or else for the backoff time."""
            requested = _retry_after(response.headers) if response else 0
            pause = requested or self.get_backoff_time()
            if response and pause > 2:
                progress.step(f"Waiting {pause:.0f} s for a server that answers HTTP {response.status}")
            thread.cancelled.wait(pause)

    return Policy(
        total=retries,
        status_forcelist=_TEMPORARY_STATUSES,
        backoff_factor=_FIRST_PAUSE_SECONDS,
        backoff_max=8,
        raise_on_status=False,
        respect_retry_after_header=False,  # `sleep` reads it, and tolerates a malformed one
    )


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a Retry-After header asks to wait. Zero if it is missing or malformed."""
    import urllib3

    try:
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and then each exception that caused it or that it wraps."""
    while error:
        yield error
        wrapped = (each for each in error.args if isinstance(each, BaseException))
        error = error.__cause__ or next(wrapped, None) or error.__context__


def _is_untrusted(error: BaseException | None) -> bool:
    """Return whether an error was caused by a TLS certificate that could not be verified."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))


def _connection_failure(host: str, error: Exception) -> NetworkError:
    """Return the error for a failed connection.

    The text of requests' error is not used, because it quotes URLs, such as the proxy's with its password.
    """
    from requests import exceptions

    if _is_untrusted(error):
        fix = "name its certificate authority's file in PIP_CERT or SSL_CERT_FILE"
        return NetworkError(f"no trusted TLS connection to {host}", fix=fix)
    if isinstance(error, exceptions.ProxyError | exceptions.InvalidProxyURL):
        return NetworkError(f"cannot reach {host} through the proxy", fix=_CHECK_NETWORK)
    reason = "the connection failed"
    for cause in _causes(error):
        if isinstance(cause, TimeoutError):
            reason = "it does not answer in time"
        elif isinstance(cause, OSError) and isinstance(cause.errno, int) and cause.strerror:
            reason = cause.strerror.lower()
    return NetworkError(f"cannot reach {host}: {reason}", fix=_CHECK_NETWORK)
