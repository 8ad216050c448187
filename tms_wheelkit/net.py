"""The only HTTP: trust, proxies, logins by origin, retries, and downloads that are checked and kept.

requests is imported late, because it takes longer to load than a warm run takes in all.
"""

import copy
import hashlib
import netrc
import os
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
from tms_wheelkit.files import sha256_of, with_home
from tms_wheelkit.version import __version__

if TYPE_CHECKING:
    from ssl import SSLContext

    from requests import Response, Session
    from urllib3 import Retry

CONNECTIONS = 12
FRESH_SECONDS = 600
AS_STORED = {"Accept-Encoding": "identity"}
_CHUNK = 1 << 18
_CONNECT_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60.0
_MOST_REDIRECTS = 10
_PASSING_STATUSES = frozenset({408, 429, 500, *range(502, 600)})
_CHECK_NETWORK = "check the network, the proxy and the URL, or use --offline"


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to reach servers."""

    proxy: str | None = field(repr=False)
    cert: str | None
    client_cert: str | None
    trusted_hosts: tuple[str, ...]
    timeout: float
    retries: int
    offline: bool


class NotCached(NetworkError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not in the cache", fix="run once without --offline")


class UnusableFile(NetworkError):
    """A listed file is gone, or is not what its name says."""

    def __init__(self, filename: str, reason: str) -> None:
        super().__init__(f"{filename} {reason}", fix="tell the index's owner, or use another index")


class WrongHash(NetworkError):
    def __init__(self, filename: str) -> None:
        super().__init__(
            f"{filename} does not have the SHA-256 that is listed for it",
            fix="try again; if it stays so, the server or a proxy has a damaged file",
        )


class _BrokenTransfer(NetworkError):
    """A body that stopped short, which asking again may fix."""


class Reply(NamedTuple):
    url: str  # after any redirects
    status: int
    headers: Mapping[str, str]
    had_login: bool
    body: bytes | None = None  # None if it is over the limit

    @property
    def ok(self) -> bool:
        return self.status < 400

    def refusal(self) -> NetworkError:
        if self.status == 407:
            fix = "give the proxy's credentials in its URL"
        elif self.status not in (401, 403):
            fix = "check the URL"
        elif self.had_login:
            fix = "check the credentials, which were sent and refused"
        else:
            fix = "give credentials in the URL or in ~/.netrc"
        return NetworkError(f"{urls.shown(self.url)} answers HTTP {self.status}", fix=fix)

    def require_file(self, filename: str) -> None:
        if self.status in (404, 410):
            raise UnusableFile(filename, f"is listed, but its link answers HTTP {self.status}")
        if not self.ok:
            raise self.refusal()


class _Errand(threading.local):
    """How the calling thread's requests are treated."""

    is_guess = False  # a look-ahead may never be wanted, so its failure is neither retried nor remembered
    cancelled = threading.Event()


class Client:
    """One for each run. Safe to share between threads."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.offline = options.offline
        self.errand = _Errand()
        self._lock = threading.Lock()
        self._sessions: list[Session] = []
        self._unreachable: dict[urls.Origin, NetworkError] = {}
        self._logins: dict[str, tuple[str, str]] = {}
        proxies = [value for name, value in os.environ.items() if name.lower().endswith("_proxy")]
        urls.remember_secrets_in(" ".join([options.proxy or "", *proxies]))

    def close(self) -> None:
        for session in self._sessions:
            session.close()

    def cached_only(self) -> "Client":
        other = copy.copy(self)
        other.offline = True
        return other

    def take_credentials(self, url: str) -> str:
        """Keep the URL's credentials for its origin, and return it without them."""
        plain = urls.without_credentials(url)
        if plain != url and (login := urls.credentials(url)):
            self._logins[plain] = login
            urls.remember_login(*login)
        return plain

    def login_key(self, url: str) -> str:
        """Return a hash of who asks for the URL, for cache keys: a server may show each user something else."""
        login = self._login_for(self.take_credentials(url))
        return hashlib.sha256(ascii((login, self.options.client_cert)).encode()).hexdigest()

    def read(self, url: str, headers: Mapping[str, str], limit: int) -> Reply:
        """A small body, whole. What a 4xx means is the caller's to say."""
        retries = self.options.retries
        while True:
            with self._get(url, headers) as response:
                try:
                    return _reply(response)._replace(body=_body(response, limit) if response.ok else b"")
                except _BrokenTransfer:
                    if (retries := retries - 1) < 0:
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
        """The file in the cache, fetched if it is absent or damaged. Do not change it.

        With no `sha256`, it is kept under `identity`. With neither it is a list that changes, and is kept briefly.
        One that the caller is `to_discard` gets a folder where nothing else looks for it.
        """
        key = sha256 or identity or hashlib.sha256((url + self.login_key(url)).encode()).hexdigest()
        key = f"once-{key}" if to_discard else key
        is_list = not (sha256 or identity)

        def usable() -> Path | None:
            path = kept_download(key, filename, sha256)
            return None if path and is_list and not (self.offline or is_fresh(path)) else path

        try:
            if path := usable():
                return path
            if self.offline:
                raise NotCached(filename)
            path = _place(key, filename)
            path.parent.mkdir(exist_ok=True)
            with cache.locked(path.parent):
                if not usable():
                    self.errand.cancelled = cancelled or _Errand.cancelled
                    self._fetch(url, {} if is_list else AS_STORED, path, sha256)
            return path
        except OSError as error:
            raise from_os_error(error) from None

    def _fetch(self, url: str, headers: Mapping[str, str], path: Path, sha256: str | None) -> None:
        partial = path.with_name(f".{path.name}.part")
        retries, wrong_hashes = self.options.retries, 0
        while True:
            if not sha256:  # nothing would show that two halves are of different files
                partial.unlink(missing_ok=True)
            try:
                digest = self._receive(url, headers, partial, path.name)
            except _BrokenTransfer:
                if (retries := retries - 1) < 0:
                    raise
                continue
            if sha256 in (None, digest):
                partial.replace(path)
                _record(path, digest)
                return
            partial.unlink()
            if (wrong_hashes := wrong_hashes + 1) == 2:
                raise WrongHash(path.name)

    def _receive(self, url: str, headers: Mapping[str, str], partial: Path, filename: str) -> str:
        """Add the rest to what this or an earlier run got, and return the hash of it all."""
        done = partial.stat().st_size if partial.exists() else 0
        with self._get(url, {**headers, "Range": f"bytes={done}-"} if done else headers) as response:
            if done and response.status_code in (400, 416, 501):
                partial.unlink()
                return self._receive(url, headers, partial, filename)
            _reply(response).require_file(filename)
            with (
                partial.open("a+b" if response.status_code == 206 else "w+b") as output,
                progress.transfer(filename, _length(response)) as advance,
            ):
                output.seek(0)
                digest = hashlib.file_digest(output, "sha256")
                for chunk in _chunks(response):
                    if self.errand.cancelled.is_set():
                        raise NetworkError(f"the download of {filename} was cancelled")
                    output.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
        return digest.hexdigest()

    def _get(self, url: str, headers: Mapping[str, str]) -> "Response":
        """Redirects are followed here, so that each step gets the login and the trust of its own origin."""
        if self.offline:
            raise NotCached(urls.shown(url))
        location = url
        for _ in range(_MOST_REDIRECTS):
            response = self._send(self.take_credentials(location), headers)
            if response.status_code in _PASSING_STATUSES:
                response.close()
                pause = _retry_after(response.headers)
                when = f"in {pause:.0f} s" if pause > _LONGEST_PAUSE_SECONDS else "later"
                raise NetworkError(
                    f"{urls.shown(location)} answers HTTP {response.status_code}",
                    fix=f"try again {when}, or use --offline",
                )
            if not response.is_redirect:
                return response
            response.close()
            location = urls.absolute(response.url, response.headers["location"])
            if not urls.is_http(location):
                break
        raise NetworkError(f"{urls.shown(url)} redirects without end, or away from HTTP", fix="check the URL")

    def _send(self, url: str, headers: Mapping[str, str]) -> "Response":
        import requests

        options = self.options
        _, host, port = origin = urls.origin(url)
        if known := self._unreachable.get(origin):
            raise NetworkError(known.message, fix=known.fix)
        with self._lock:
            if not self._sessions:
                self._sessions.append(_new_session(options, self.errand))
        login = self._login_for(url)
        try:
            return self._sessions[0].get(
                url,
                headers=dict(headers),
                # requests encodes a login as Latin-1, and servers expect UTF-8.
                auth=login and (login[0].encode().decode("latin-1"), login[1].encode().decode("latin-1")),
                stream=True,
                allow_redirects=False,
                timeout=(min(_CONNECT_SECONDS, options.timeout), options.timeout),
                verify=not {host, f"{host}:{port}"} & set(options.trusted_hosts),
                proxies={"http": options.proxy, "https": options.proxy} if options.proxy else None,
            )
        except (requests.RequestException, ValueError) as error:
            failure = _connection_failure(host, error)
        # The retries are used up, so the run has failed: its other wheels need not wait for the same.
        if not (self.errand.is_guess or self.errand.cancelled.is_set()):
            self._unreachable[origin] = failure
        raise failure

    def _login_for(self, url: str) -> tuple[str, str] | None:
        """Return the login of the index that holds the URL, or else another of its origin, or else netrc's."""
        scheme, host, port = urls.origin(url)
        origins = {(scheme, host, port)}
        if (scheme, port) == ("https", 443):
            origins.add(("http", host, 80))
        fitting = [base for base in list(self._logins) if urls.origin(base) in origins]
        best = max(fitting, key=lambda base: len(base) if url.startswith(base) else 0, default=None)
        return self._logins[best] if best else netrc_login(url)


def kept_download(key: str, filename: str, sha256: str | None) -> Path | None:
    """A sound copy from the cache. It is hashed again only if it was touched since it was last found good."""
    path = _place(key, filename)
    recorded = ""
    with suppress(OSError):
        recorded = path.with_name(f".{filename}.checked").read_text("ascii", "replace")
    digest = sha256 or recorded.partition(" ")[0]
    try:
        if recorded != _state(path, digest):
            if sha256_of(path) != digest:
                return None
            _record(path, digest)
    except OSError:
        return None
    cache.mark_used(path.parent)
    return path


def is_fresh(path: Path) -> bool:
    try:
        # A little below zero is the file system's rounding; far below is a clock that was set back.
        return -2 <= time.time() - path.stat().st_mtime < FRESH_SECONDS
    except OSError:
        return False


def _place(key: str, filename: str) -> Path:
    return cache.section("downloads") / key[:32] / filename


def _state(path: Path, digest: str) -> str:
    status = path.stat()
    return f"{digest} {status.st_size} {status.st_mtime_ns}"


def _record(path: Path, digest: str) -> None:
    with suppress(OSError):
        path.with_name(f".{path.name}.checked").write_text(_state(path, digest), "ascii")


def _reply(response: "Response") -> Reply:
    had_login = "Authorization" in response.request.headers
    return Reply(response.url, response.status_code, response.headers, had_login)


def _length(response: "Response") -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() and "Content-Encoding" not in response.headers else None


def _chunks(response: "Response") -> Iterator[bytes]:
    import requests

    try:
        yield from response.iter_content(_CHUNK)
    except requests.RequestException:
        raise _BrokenTransfer(
            f"the transfer of {urls.shown(response.url)} broke off", fix="check the network and try again"
        ) from None


def _body(response: "Response", limit: int) -> bytes | None:
    if not limit or (_length(response) or 0) > limit:
        return None
    body = bytearray()
    for chunk in _chunks(response):
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)


def _new_session(options: Options, errand: _Errand) -> "Session":
    import functools

    import requests.adapters
    import urllib3

    trust, lock = functools.cache(lambda: _trust(options)), threading.Lock()

    class SharedTrust(requests.adapters.HTTPAdapter):
        """One TLS context for all connections, in place of the one bundle that requests would load."""

        def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
            host, pool = super().build_connection_pool_key_attributes(request, verify, options.client_cert)
            if verify is False or host["scheme"] != "https":
                return host, pool
            with lock:
                return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": trust()}

        def proxy_manager_for(self, proxy: str, **keywords: Any) -> Any:
            if proxy.startswith("https:"):
                keywords["proxy_ssl_context"] = trust()
            return super().proxy_manager_for(proxy, **keywords)

        def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
            """The pool's key has settled all of this."""

    session = requests.Session()
    session.headers["User-Agent"] = f"tms-wheelkit/{__version__}"
    adapter = SharedTrust(pool_maxsize=2 * CONNECTIONS, max_retries=_retry_policy(options.retries, errand))
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    if options.trusted_hosts:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return session


def _named_authorities(options: Options) -> set[str]:
    variables = (os.environ.get(name, "") for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    return {*filter(None, [options.cert]), *filter(os.path.exists, variables)}


def netrc_login(url: str) -> tuple[str, str] | None:
    """Return the login that requests would find, without the time that importing it takes."""
    names = [os.environ["NETRC"]] if "NETRC" in os.environ else ["~/.netrc", "~/_netrc"]
    for path in filter(os.path.exists, map(with_home, names)):
        try:
            user, account, password = netrc.netrc(path).authenticators(urls.origin(url)[1]) or ("", "", "")
        except (netrc.NetrcParseError, OSError, ValueError):
            return None
        urls.remember_login(user, password)
        return (user or account, password) if user or account or password else None
    return None


def authorities_file(options: Options) -> Path | None:
    """All that we trust in one file, for uv and for a container. None where that is only requests' own list."""
    import ssl

    import requests.utils

    system = ssl.get_default_verify_paths().cafile
    if not (named := _named_authorities(options)) and not system:
        return None
    paths = sorted(map(Path, {system or requests.utils.DEFAULT_CA_BUNDLE_PATH, *named}))
    files = (file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]))
    text = b"\n".join(file.read_bytes() for file in files if file.is_file())

    def fill(folder: Path) -> None:
        (folder / "authorities.pem").write_bytes(text)

    return cache.part("toolchain", "authorities", text, fill, movable=True) / "authorities.pem"


def _trust(options: Options) -> "SSLContext":
    """The system's authorities (or SSL_CERT_FILE's and SSL_CERT_DIR's), and those that pip or requests is given."""
    import ssl

    import requests.utils
    import truststore

    system = ssl.get_default_verify_paths().cafile
    if system and sys.platform == "linux":
        # truststore would load this same file for each connection, and shake hands one at a time.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_default_certs()
    else:
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    named = _named_authorities(options)
    try:
        for path in (named or {requests.utils.DEFAULT_CA_BUNDLE_PATH}) - {system}:
            context.load_verify_locations(**{"capath" if Path(path).is_dir() else "cafile": path})
        if options.client_cert:
            context.load_cert_chain(path := options.client_cert)
    except OSError:
        raise SettingsError(
            f"{path} holds no certificates that can be read",
            fix="correct pip's cert or client-cert setting, or the variable that names it",
        ) from None
    return context


def _retry_policy(retries: int, errand: _Errand) -> "Retry":
    from urllib3 import Retry
    from urllib3.exceptions import MaxRetryError

    class Policy(Retry):
        def increment(self, method: Any = None, url: Any = None, *more: Any, **given: Any) -> Any:
            response, error = given.get("response"), given.get("error")
            too_long = response is not None and _retry_after(response.headers) > _LONGEST_PAUSE_SECONDS
            if too_long or _is_untrusted(error) or errand.is_guess or errand.cancelled.is_set():
                raise MaxRetryError(given["_pool"], url, error) from error
            return super().increment(method, url, *more, **given)

        def sleep(self, response: Any = None) -> None:
            pause = (response and _retry_after(response.headers)) or self.get_backoff_time()
            if response and pause > 2:
                progress.step(f"Waiting {pause:.0f} s for a server that answers HTTP {response.status}")
            errand.cancelled.wait(pause)

    return Policy(
        total=retries,
        status_forcelist=_PASSING_STATUSES,
        backoff_factor=_FIRST_PAUSE_SECONDS,
        backoff_max=8,
        raise_on_status=False,
        respect_retry_after_header=False,  # `sleep` does, and bears with one that is malformed
    )


def _retry_after(headers: Mapping[str, str]) -> float:
    import urllib3

    try:
        return urllib3.Retry().parse_retry_after(headers.get("Retry-After", "0"))
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        wrapped = (each for each in error.args if isinstance(each, BaseException))
        error = error.__cause__ or next(wrapped, None) or error.__context__


def _is_untrusted(error: BaseException | None) -> bool:
    import ssl

    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error))


def _connection_failure(host: str, error: Exception) -> NetworkError:
    """In our own words: the library's quote URLs, the proxy's with its password among them."""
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
