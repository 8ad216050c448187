"""URLs, and keeping their credentials out of messages and the cache."""

import os
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

Origin = tuple[str, str, int]


def local_path(url: str) -> Path | None:
    if not url.startswith("file:"):
        return None
    parts = urlsplit(url)
    host = "" if parts.netloc in ("", "localhost") else f"//{parts.netloc}"
    path = unquote(parts.path)
    return Path(host + (path.removeprefix("/") if os.name == "nt" and not host else path))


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


def shown(url: str) -> str:
    """For messages. The query goes too: signed links keep their token there."""
    return str(local_path(url) or without_credentials(url).partition("?")[0].partition("#")[0])
