"""Telling a package that only holds a name from a metapackage or an ordinary sdist. None is ever built."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from packaging.version import Version

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import InputError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile

# "name": it holds the name and installs nothing of use. "stub": building it fetches the real wheel elsewhere.
Kind = Literal["name", "stub"]
FIRST_REAL_VERSION = Version("0.0.2")
_LARGEST_PLACEHOLDER = 1 << 16
_CONFESSION = re.compile(r"(?i)\b(?:version placeholder|placeholder (?:package|project|for)|fake package)\b")
_STUB_BACKEND = re.compile(r"""(?m)^\s*build-backend\s*=\s*["'](?:wheel|nvidia)_stub\b""")


def placeholder_kind(index: Index, file: IndexFile) -> Kind | None:
    if catalogue.real_name(file.name):
        # Should NVIDIA ever publish under such a name, its files will show it.
        return None if file.is_wheel and not index.layout(file).is_empty else "name"
    if file.is_wheel:
        metadata = index.metadata(file)
        suspect = file.version < FIRST_REAL_VERSION or _CONFESSION.search(metadata.summary)
        hollow = not metadata.requires and index.layout(file).is_empty
        return "name" if hollow and (suspect or holds_libraries(file.name)) else None
    if catalogue.package_named(file.name) and file.version < FIRST_REAL_VERSION:
        return "name"
    # The catalogue has a say, and changes with our releases.
    topic = f"placeholder {holds_libraries(file.name)}"
    kind: Kind | None = index.remembered(file, topic, lambda: _sdist_kind(index, file))
    return kind


def holds_libraries(name: str) -> bool:
    package = catalogue.package_named(name)
    return bool(package and package.sonames)


def _sdist_kind(index: Index, file: IndexFile) -> Kind | None:
    size = index.size(file)
    if size is None or size > _LARGEST_PLACEHOLDER:
        return None
    texts = dict(_top_files(index.download(file)))
    if _STUB_BACKEND.search(texts.get("pyproject.toml", "")):
        return "stub"
    summary = re.search(r"(?m)^Summary:.*", texts.get("PKG-INFO", ""))
    confessed = summary and _CONFESSION.search(summary[0])
    return "name" if confessed or holds_libraries(file.name) else None


def _top_files(sdist: Path) -> Iterator[tuple[str, str]]:
    from tms_wheelkit.sdist import open_sdist

    with suppress(InputError), open_sdist(sdist) as members:  # a damaged sdist is no placeholder
        for member in members:
            name = member.path.partition("/")[2]
            if name in ("PKG-INFO", "pyproject.toml") and member.kind == "file":
                yield name, member.read(_LARGEST_PLACEHOLDER).decode("utf-8", "replace")
