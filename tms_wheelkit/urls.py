"""Taking URLs apart, and keeping the secrets in them out of text."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

Origin = tuple[str, str, int]

# A URL from its scheme's colon to a space or the next URL. pathlib leaves only one slash of the two.
_AFTER_SCHEME = re.compile(r"(:(?://|(?<=http:)/|(?<=https:)/))((?:(?!://)\S)*)")
# A user's name and what ends it. Digits before a path are a port, not a password.
_LOGIN_START = re.compile(r"""[^/?#:@'"<>\[]*(?:@|:(?!\d+[/?#"]))""")
# A host and the start of its path. A name of one word may as well be part of a password, unless more speaks for it.
_HOST = re.compile(r"(?:[\w-]+\.[\w.-]+|[\w-]+(?=:\d|/.*\.git$)|localhost|\[[\w:.]+\])(?::\d+)?[/?#]")
_QUERY = re.compile(r"""\?([^#'"<>]*)""")
# Names of tokens, and of the parts of S3's, Google's, CloudFront's and Azure's signed links.
_SECRET_NAME = re.compile(
    r"(?i)token|secret|passw|pwd|auth|credential|signature|key|jwt|session"
    r"|^(?:x-amz-|x-goog-|(?:t|k|pat|pass|code|sig|hmac|expires|policy|s[etpvr]|sk\w{1,3})$)"
)
_SHORTEST_UNNAMED_TOKEN = 16


def local_path(url: str) -> Path | None:
    if not url.startswith("file:"):
        return None
    parts = urlsplit(url)
    host = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    path = unquote(parts.path, errors="surrogateescape")
    return Path(host + (path.removeprefix("/") if os.name == "nt" and not host else path))


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def absolute(base: str, link: str) -> str:
    """Empty for a link that is no URL."""
    try:
        url = link if link.startswith(("https://", "http://")) else urljoin(base, link.strip())
        return url if urlsplit(url).port != 0 else ""
    except ValueError:
        return ""


def origin(url: str) -> Origin:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def credentials(url: str) -> tuple[str, str] | None:
    parts = urlsplit(url)
    return None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))


def without_credentials(url: str) -> str:
    if "@" not in url:
        return url
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def cache_key(url: str) -> str:
    """Without what rotates. The rest of the query stays, as it may choose the content: so hash the result."""
    address, _, query = without_credentials(url).partition("?")
    kept = [field for field in query.split("&") if not _SECRET_NAME.search(field.partition("=")[0])]
    return f"{_without_conda_token(address).rstrip('/')}?{'&'.join(kept)}"


def shown(url: str) -> str:
    """For our own messages, which can do without all of the query."""
    address = without_credentials(url).partition("?")[0].partition("#")[0]
    return str(local_path(url) or _without_conda_token(address))


def _without_conda_token(address: str) -> str:
    return re.sub(r"/t/[^/]+(?=/conda-forge/)", "", address)


def redacted(text: str) -> str:
    """Text from anywhere, with the login and any token taken out of each URL in it."""
    return _AFTER_SCHEME.sub(_redacted_url, text) if ":/" in text else text


def _redacted_url(match: re.Match[str]) -> str:
    rest = match[2]
    is_ssh_user = rest.startswith("git@")
    if "@" in rest and not is_ssh_user and _LOGIN_START.match(rest):
        # A password that was not percent-encoded may hold anything, so it ends where a host follows.
        parts = rest.split("@")
        host = next((n for n in range(1, len(parts) - 1) if _HOST.match(parts[n])), len(parts) - 1)
        rest = "@".join(parts[host:])
    return match[1] + _QUERY.sub(_redacted_query, rest)


def _redacted_query(match: re.Match[str]) -> str:
    query = match[1].rstrip(".,;:)]`")
    kept = [field for field in query.split("&") if not _is_secret(field)]
    return (f"?{'&'.join(kept)}" if kept else "") + match[1][len(query) :]


def _is_secret(field: str) -> bool:
    name, equals, value = field.partition("=")
    return bool(_SECRET_NAME.search(name)) or len(value if equals else name) >= _SHORTEST_UNNAMED_TOKEN
