"""Find the source repository of a published release in its metadata."""

import re
from collections.abc import Iterable
from contextlib import suppress

from packaging.version import Version

from tms_wheelkit.errors import NetworkError
from tms_wheelkit.index.client import Index

_FORGE_URL = re.compile(
    r"https?://(?:www\.)?((?:github\.com|codeberg\.org|bitbucket\.org)/(?!sponsors/|orgs/)[\w.-]+/[\w.-]+"
    r"|gitlab\.[\w.-]+(?:/\w[\w.-]*){2,})"
)
# A Project-URL whose label says that it is the source, such as "Source code, https://...".
_LABELLED_AS_SOURCE = re.compile(
    r"(?i)[^,]*\b(source|repo(sitory)?|code|git)\b[^,]*,\s*(https://[\w./~-]+)\s*"
)


def find_repository(index: Index, name: str, version: Version) -> str | None:
    """Return the repository URL in the metadata of a release's first wheel, or None if none can be found."""
    with suppress(NetworkError):
        for file in index.listing(name).files(version):
            if file.is_wheel:
                return repository_from_urls(index.metadata(file).urls)
    return None


def repository_from_urls(urls: Iterable[str]) -> str | None:
    """Return the repository URL among the values of Project-URL, Home-page and Download-URL, if there is one."""
    labelled_first = sorted(urls, key=lambda url: not _LABELLED_AS_SOURCE.fullmatch(url))
    for url in labelled_first:
        if match := _FORGE_URL.search(url):
            return f"https://{match[1]}"
        if match := _LABELLED_AS_SOURCE.fullmatch(url):
            return match[3].rstrip("/")
    return None
