"""Spell the paths of one run so that build tools can handle them and no build result depends on them."""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache

# A path that needs no quoting in a shell or a Makefile.
_PLAIN_PATH = re.compile(r"[\w./+@-]+")


def cache_spellings() -> list[str]:
    """Return each path by which a build may reach the cache: as configured, resolved, and through its link."""
    location = cache.location()
    through_link = with_plain_paths(f"{location}/").rstrip("/")
    return list(dict.fromkeys([str(location), str(location.resolve()), through_link]))


def prefix_maps(attempt_dir: Path, source_dir: Path) -> dict[str, str]:
    """Map each spelling of this run's directories to its fixed name in __FILE__ and debug information.

    Both arguments must be real paths. The outermost directory comes first.
    """
    real_cache = cache.location().resolve()
    names: dict[str, str] = {}
    for folder, name in ((real_cache, "/cache"), (attempt_dir, "/build"), (source_dir, "/build/source")):
        if folder.is_relative_to(real_cache):
            for spelling in cache_spellings():
                names[str(spelling / folder.relative_to(real_cache))] = name
        else:
            names[str(folder)] = name
    return names


def with_plain_paths(text: str) -> str:
    """Replace the cache's path in a text with a link to the cache, if that path would need quoting.

    nvcc and Makefiles do not quote paths, so they fail on one with spaces.
    """
    location = cache.location()
    if _PLAIN_PATH.fullmatch(str(location)):
        return text
    links_dir = _private_temporary_dir()
    if not links_dir:
        return text
    link = links_dir / hashlib.sha256(bytes(location)).hexdigest()[:10]
    with suppress(FileExistsError):
        link.symlink_to(location)
    return text.replace(f"{location}/", f"{link}/")


def plain_path(path: Path) -> Path:
    """Return a path in the cache, spelled so that it needs no quoting."""
    return Path(with_plain_paths(str(path)))


def _private_temporary_dir() -> Path | None:
    """Return a temporary directory with a plain path that only this user can write to, if one can be made."""
    for parent in (tempfile.gettempdir(), "/tmp"):
        if not _PLAIN_PATH.fullmatch(parent):
            continue
        folder = Path(parent, f"tms-wheelkit-{os.getuid()}")
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
            # Another user could have created it first, in order to choose the build's compilers.
            if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
                return folder
    return None
