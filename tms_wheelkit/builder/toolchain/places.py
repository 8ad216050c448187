"""The folders of one run, spelt so that tools can take them and no result depends on them."""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache

_PLAIN = re.compile(r"[\w./+@-]+")


def cache_spellings() -> list[str]:
    """Return the paths by which a build may reach the cache."""
    location = cache.location()
    return list(
        dict.fromkeys([str(location), str(location.resolve()), with_plain_paths(f"{location}/").rstrip("/")])
    )


def prefix_maps(attempt: Path, source: Path) -> dict[str, str]:
    """Return the names that this run's folders get in __FILE__ and debug information. Both paths are real ones."""
    real_cache = cache.location().resolve()
    names: dict[str, str] = {}
    for folder, name in ((real_cache, "/cache"), (attempt, "/build"), (source, "/build/source")):
        if folder.is_relative_to(real_cache):
            names |= {str(top / folder.relative_to(real_cache)): name for top in cache_spellings()}
        else:
            names[str(folder)] = name
    return names


def with_plain_paths(text: str) -> str:
    """`text` with the cache's path replaced by a link to it, if it has spaces: nvcc and Makefiles do not quote."""
    location = cache.location()
    if _PLAIN.fullmatch(str(location)) or not (links := _private_folder()):
        return text
    link = links / hashlib.sha256(bytes(location)).hexdigest()[:10]
    with suppress(FileExistsError):
        link.symlink_to(location)
    return text.replace(f"{location}/", f"{link}/")


def _private_folder() -> Path | None:
    for parent in filter(_PLAIN.fullmatch, (tempfile.gettempdir(), "/tmp")):
        folder = Path(parent, f"tms-wheelkit-{os.getuid()}")
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
            # Another user could have made it first, to choose our compilers.
            if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
                return folder
    return None
