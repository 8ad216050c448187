"""Taking URLs apart, and keeping secrets out of text.

A secret is known by its place in a URL, or by its value once that is remembered. Neither survives a cut, so call
`redacted` before shortening any text.
"""

import os
import re
from functools import lru_cache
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
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|_PWD$|KEY$|(?:^|_)(?:PAT|AUTH)(?:_|$)")
_VERSION = re.compile(r"v?\d+(?:\.\d+)+(?:\.?[a-z]+\d+)?")
# A long run of letters and digits that is no word.
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{16,}")
# So short that other text may hold it by chance: hiding it everywhere would garble that text, and give it away.
_COMMON = re.compile(r".{0,7}|[a-z]{8,11}")
_UP_TO_PATH = re.compile(r"://[^/\s]+/\S*$")

# The pattern of each secret that this process has met, and what is shown in its place.
_remembered: dict[str, str] = {}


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
    address = without_credentials(_without_remembered(url)).partition("?")[0].partition("#")[0]
    return str(local_path(url) or _without_conda_token(address))


def _without_conda_token(address: str) -> str:
    return re.sub(r"/t/[^/]+(?=/conda-forge/)", "", address)


def with_variables(text: str) -> str:
    """Fill in each ${NAME} that has a value, as pip does, and remember the secrets that the result holds."""
    filled, *rest = _VARIABLE.split(text)
    for name, following in zip(rest[::2], rest[1::2], strict=True):
        value = os.environ.get(name)
        if value and not _VERSION.fullmatch(value):
            _remember_variable(name, value, filled)
        filled += (value or f"${{{name}}}") + following
    remember_secrets_in(filled)
    return filled


def _remember_variable(name: str, value: str, before: str) -> None:
    label = f"${{{name}}}"
    is_secret = bool(_SECRET_VARIABLE.search(name))
    if is_secret:
        remember(value, label)
    elif not value.startswith(("/", ".", "file:")):
        for token in _RANDOM.findall(value):
            remember(token, label if token == value else "****")
    # Any value in a URL's path may be a token. One that is not surely so is hidden in that place alone.
    if is_secret or (len(value) >= 8 and _UP_TO_PATH.search(before)):
        place = re.split(r"[\s@]", before)[-1][-12:]
        if len(place) >= 4:
            _remembered[rf"(?<={re.escape(place)}){_spellings(value)}(?![a-z0-9])"] = label


def remember_secrets_in(text: str) -> None:
    """Remember the logins and tokens of the URLs in a text that the user gave."""
    for _, rest in _AFTER_SCHEME.findall(text):
        if login := re.match(r"([^/:]*)(?::([^/]*))?@", rest):
            remember_login(*login.groups(""))
        for field in rest.partition("?")[2].partition("#")[0].split("&"):
            name, _, value = field.partition("=")
            for token in [value] if _SECRET_NAME.search(name) else _RANDOM.findall(field):
                remember(token)
        # A shell may have filled a token into the path.
        for name in filter(_SECRET_VARIABLE.search, os.environ):
            if os.environ[name] in rest:
                remember(os.environ[name], f"${{{name}}}")


def remember_login(user: str, password: str) -> None:
    """Remember the password, and the user's name where that is a token."""
    remember(password)
    if _RANDOM.search(user):
        remember(user)


def remember(secret: str, label: str = "****") -> None:
    """Make `redacted` show the label wherever this value stands, unless it is short or a plain word."""
    for form in (secret, unquote(secret), *secret.split()):
        if not _COMMON.fullmatch(form):
            _remembered.setdefault(_spellings(form), label)


def _spellings(value: str) -> str:
    """Return a pattern for the value with any of its characters percent-encoded."""
    pattern = ""
    for character in value:
        encoded = os.fsencode(character).hex("%")
        pattern += f"(?:{re.escape(character)}|%{encoded})"
    return pattern


@lru_cache(maxsize=1)
def _finder(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"({pattern})" for pattern in patterns), re.IGNORECASE)


def _without_remembered(text: str) -> str:
    if not _remembered:
        return text
    # The longest first, since one secret may start with another.
    patterns = tuple(sorted(_remembered, key=len, reverse=True))
    return _finder(patterns).sub(lambda match: _remembered[patterns[(match.lastindex or 1) - 1]], text)


def redacted(text: str) -> str:
    """Return text from anywhere without the remembered secrets, and without the login and tokens of any URL."""
    text = _without_remembered(text)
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
