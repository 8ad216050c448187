"""Recognize placeholder packages, and tell them from metapackages and ordinary sdists. No sdist is built."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from packaging.version import Version

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.sdist import open_sdist

# "name": the package only reserves its name, and installs nothing useful.
# "stub": building the sdist downloads the real wheel from another index.
PlaceholderKind = Literal["name", "stub"]
FIRST_REAL_VERSION = Version("0.0.2")
_MAX_PLACEHOLDER_SIZE = 1 << 16
_PLACEHOLDER_SUMMARY = re.compile(
    r"(?i)\b(?:version placeholder|placeholder (?:package|project|for)|fake package)\b"
)
_STUB_BACKEND = re.compile(r"""(?m)^\s*build-backend\s*=\s*["'](?:wheel|nvidia)_stub\b""")


def placeholder_kind(index: Index, file: IndexFile) -> PlaceholderKind | None:
    """Return which kind of placeholder a wheel or an sdist is, or None if it is a real package."""
    if catalogue.package_behind_placeholder(file.name):
        # This is a known placeholder name, unless NVIDIA has since published a real wheel under it.
        has_files = file.is_wheel and not index.layout(file).is_empty
        return None if has_files else "name"
    if file.is_wheel:
        return "name" if _is_placeholder_wheel(index, file) else None
    if catalogue.package_named(file.name) and file.version < FIRST_REAL_VERSION:
        return "name"
    # The answer depends on the catalogue, which a new release of this tool may change, so that goes into the key.
    topic = f"placeholder {holds_libraries(file.name)}"
    kind: PlaceholderKind | None = index.cached_fact(file, topic, lambda: _sdist_kind(index, file))
    return kind


def holds_libraries(name: str) -> bool:
    """Return whether the catalogue says that the real package of this name installs libraries."""
    package = catalogue.package_named(name)
    return bool(package and package.sonames)


def _is_placeholder_wheel(index: Index, file: IndexFile) -> bool:
    """Return whether a wheel installs and requires nothing, and has some other sign of being a placeholder."""
    metadata = index.metadata(file)
    if metadata.requires or not index.layout(file).is_empty:
        return False
    says_so = bool(_PLACEHOLDER_SUMMARY.search(metadata.summary))
    return says_so or file.version < FIRST_REAL_VERSION or holds_libraries(file.name)


def _sdist_kind(index: Index, file: IndexFile) -> PlaceholderKind | None:
    """Return "name" if an sdist only reserves its name, "stub" if its build downloads the real wheel, or else None.

    The sdist is downloaded only if it is small enough to be such a placeholder.
    """
    size = index.size(file)
    if size is None or size > _MAX_PLACEHOLDER_SIZE:
        return None
    texts = _read_project_files(index.download(file))
    if _STUB_BACKEND.search(texts.get("pyproject.toml", "")):
        return "stub"
    summary = re.search(r"(?m)^Summary:.*", texts.get("PKG-INFO", ""))
    says_so = summary and _PLACEHOLDER_SUMMARY.search(summary[0])
    return "name" if says_so or holds_libraries(file.name) else None


def _read_project_files(sdist: Path) -> dict[str, str]:
    """Return the text of an sdist's PKG-INFO and pyproject.toml by file name, as far as they can be read."""
    texts = {}
    with suppress(InputError), open_sdist(sdist) as members:
        for member in members:
            name = member.path.partition("/")[2]
            if name in ("PKG-INFO", "pyproject.toml") and member.kind == "file":
                texts[name] = member.read(_MAX_PLACEHOLDER_SIZE).decode("utf-8", "replace")
    return texts
