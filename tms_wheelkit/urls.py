"""Take URLs apart, and keep secrets out of text.

A secret is recognized by its place in a URL, or by its value once that has been remembered. Neither works on
a text that was cut in the middle of the secret, so call `redacted` before shortening any text.
"""

import os
import re
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

Origin = tuple[str, str, int]

# A URL from its scheme's colon to a space or the next URL. pathlib leaves only one slash of the two.
_AFTER_SCHEME = re.compile(r"(:(?://|(?<=http:)/|(?<=https:)/))((?:(?!://)\S)*)")
# A user name and the character that ends it. Digits before a path are a port, not a password.
_LOGIN_START = re.compile(r"""[^/?#:@'"<>\[]*(?:@|:(?!\d+[/?#"]))""")
# A host and the start of its path. A name without a dot could also be part of a password, so it counts as a host
# only before a port or the path of a git repository.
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
# A long run of letters and digits that is not a word.
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{16,}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Parts of a path that are long, and yet no token: words in CamelCase, and a file's name.
_NAME_IN_PATH = re.compile(r"[a-z]*(?:[A-Z][a-z]{2,})*\d*|.*\.(?:whl|gz|zip|html?)")
# Other text may hold such a value by chance. Hiding it everywhere would garble that text, and reveal the value.
_TOO_COMMON_TO_HIDE = re.compile(r".{0,7}|[a-z]{8,11}")
_UP_TO_PATH = re.compile(r"://[^/\s]+/\S*$")

# The pattern of each secret that this process has met, and what is shown in its place.
_remembered: dict[str, str] = {}


def local_path(url: str) -> Path | None:
    """Return the path that a file: URL names, or None for any other URL."""
    if not url.startswith("file:"):
        return None
    parts = urlsplit(url)
    path = unquote(parts.path, errors="surrogateescape")
    if parts.netloc not in ("", "localhost"):
        return Path(f"//{parts.netloc}{path}")
    if os.name == "nt":
        return Path(path.removeprefix("/"))  # the slash before the drive letter
    return Path(path)


def is_http(url: str) -> bool:
    """Return whether this is an HTTP or HTTPS URL with a host and a valid port."""
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def absolute(base: str, link: str) -> str:
    """Return the absolute URL of a link on the page `base`, or an empty string if the link is invalid."""
    try:
        url = link if link.startswith(("https://", "http://")) else urljoin(base, link.strip())
        return url if urlsplit(url).port != 0 else ""
    except ValueError:
        return ""


def filename(url: str) -> str:
    """Return the last part of a URL's path. It is decoded first, so the result never holds a slash."""
    return unquote(urlsplit(url).path).rpartition("/")[2]


def origin(url: str) -> Origin:
    """Return a URL's scheme, host and port."""
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname or "", parts.port or default_port


def credentials(url: str) -> tuple[str, str] | None:
    """Return the user name and password in a URL, or None if it has none."""
    parts = urlsplit(url)
    if parts.username is None:
        return None
    return unquote(parts.username), unquote(parts.password or "")


def without_credentials(url: str) -> str:
    """Return a URL without its user name and password."""
    if "@" not in url:
        return url
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def cache_key(url: str) -> str:
    """Return a URL without its login and tokens, which change while the content stays the same.

    The rest of the query stays, since it may choose the content. It may still be secret, so hash the result.
    """
    address, _, query = without_credentials(url).partition("?")
    kept = [field for field in query.split("&") if not _SECRET_NAME.search(field.partition("=")[0])]
    return f"{_without_conda_token(address).rstrip('/')}?{'&'.join(kept)}"


def for_display(url: str) -> str:
    """Return a URL as messages show it: without login, secrets, query and fragment. A file: URL becomes a path."""
    address = without_credentials(_without_remembered(url))
    address = address.partition("?")[0].partition("#")[0]
    return str(local_path(url) or _without_conda_token(address))


def _without_conda_token(address: str) -> str:
    """Return a conda channel's address without the /t/TOKEN in its path."""
    return re.sub(r"/t/[^/]+(?=/conda-forge/)", "", address)


def expand_variables(text: str) -> str:
    """Fill in each ${NAME} that has a value, as pip does, and remember the secrets that the result holds."""
    filled, *rest = _VARIABLE.split(text)
    for name, following in zip(rest[::2], rest[1::2], strict=True):
        value = os.environ.get(name)
        if value and not _VERSION.fullmatch(value):
            _remember_variable(name, value, filled)
        filled += value or _variable_reference(name)
        filled += following
    remember_secrets_in(filled)
    return filled


def _variable_reference(name: str) -> str:
    """Return `${NAME}` for a variable's name."""
    return "${" + name + "}"


def _remember_variable(name: str, value: str, before: str) -> None:
    """Remember whatever may be secret in a variable's value. `before` is the text that precedes the value."""
    label = _variable_reference(name)
    is_secret = bool(_SECRET_VARIABLE.search(name))
    if is_secret:
        remember(value, label)
    elif not value.startswith(("/", ".", "file:")):
        for token in _RANDOM.findall(value):
            remember(token, label if token == value else "****")
    # Any value in a URL's path may be a token, and a short secret cannot be hidden everywhere. Such values are
    # hidden only where they follow the same text as here.
    if is_secret or (len(value) >= 8 and _UP_TO_PATH.search(before)):
        context = re.split(r"[\s@]", before)[-1][-12:]
        if len(context) >= 4:
            _remembered[rf"(?<={re.escape(context)}){_pattern_for(value)}(?![a-z0-9])"] = label


def remember_secrets_in(text: str) -> None:
    """Remember the logins and tokens of the URLs in a text that the user gave."""
    for _, address in _AFTER_SCHEME.findall(text):
        login = re.match(r"([^/:]*)(?::([^/]*))?@", address)
        if login:
            remember_login(login[1], login[2] or "")
        query = address.partition("?")[2].partition("#")[0]
        for field in query.split("&"):
            name, _, value = field.partition("=")
            tokens = [value] if _SECRET_NAME.search(name) else _RANDOM.findall(field)
            for token in tokens:
                remember(token)
        # A shell may have put a variable's token into the path.
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.search(name) and value in address:
                remember(value, _variable_reference(name))


def remember_tokens_in_path(url: str) -> None:
    """Remember each part of an index's path that looks random.

    It may also be a commit, so it is hidden only after a slash, and stays in versions and git references.
    """
    for part in urlsplit(url).path.split("/"):
        looks_random = (_RANDOM.search(part) or _UUID.search(part)) and not _NAME_IN_PATH.fullmatch(part)
        if looks_random and part in _without_remembered(url):
            _remembered[f"(?<=/){_pattern_for(unquote(part))}"] = "****"


def remember_login(user: str, password: str) -> None:
    """Remember a password as a secret, and the user name too if it looks like a token."""
    remember(password)
    if _RANDOM.search(user):
        remember(user)


def remember(secret: str, label: str = "****") -> None:
    """Make `redacted` replace this value with the label everywhere, unless it is short or a plain word."""
    for form in (secret, unquote(secret), *secret.split()):
        if not _TOO_COMMON_TO_HIDE.fullmatch(form):
            _remembered.setdefault(_pattern_for(form), label)


def _pattern_for(value: str) -> str:
    """Return a pattern that matches the value, even with some of its characters percent-encoded."""
    pattern = ""
    for character in value:
        encoded = os.fsencode(character).hex("%")
        pattern += f"(?:{re.escape(character)}|%{encoded})"
    return pattern


@lru_cache(maxsize=1)
def _compile_alternatives(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern that matches any of these, with one group for each."""
    return re.compile("|".join(f"({pattern})" for pattern in patterns), re.IGNORECASE)


def _without_remembered(text: str) -> str:
    """Return the text with each remembered secret replaced by its label."""
    if not _remembered:
        return text
    # The longest comes first, since one secret may start with another.
    patterns = tuple(sorted(_remembered, key=len, reverse=True))

    def label(match: re.Match[str]) -> str:
        """Return the label that replaces the secret which was matched."""
        group = match.lastindex or 1
        return _remembered[patterns[group - 1]]

    return _compile_alternatives(patterns).sub(label, text)


def redacted(text: str) -> str:
    """Return any text without the remembered secrets, and without the login and tokens of its URLs."""
    text = _without_remembered(text)
    return _AFTER_SCHEME.sub(_redacted_url, text) if ":/" in text else text


def _redacted_url(match: re.Match[str]) -> str:
    """Return a match of _AFTER_SCHEME without its login, and without the secret fields of its query."""
    slashes, address = match[1], match[2]
    is_ssh_user = address.startswith("git@")
    if "@" in address and not is_ssh_user and _LOGIN_START.match(address):
        # A password that is not percent-encoded may hold an @. It ends where a host follows, or at the last @.
        parts = address.split("@")
        host = 1
        while host < len(parts) - 1 and not _HOST.match(parts[host]):
            host += 1
        address = "@".join(parts[host:])
    return slashes + _QUERY.sub(_redacted_query, address)


def _redacted_query(match: re.Match[str]) -> str:
    """Return a match of _QUERY without its secret fields. Punctuation of the surrounding sentence stays."""
    query = match[1].rstrip(".,;:)]`")
    punctuation = match[1][len(query) :]
    kept = [field for field in query.split("&") if not _is_secret_field(field)]
    if not kept:
        return punctuation
    return "?" + "&".join(kept) + punctuation


def _is_secret_field(field: str) -> bool:
    """Return whether a field of a query has a secret's name, or a value that is long enough to be a token."""
    name, equals, value = field.partition("=")
    if not equals:
        value = name
    return bool(_SECRET_NAME.search(name)) or len(value) >= _SHORTEST_UNNAMED_TOKEN
