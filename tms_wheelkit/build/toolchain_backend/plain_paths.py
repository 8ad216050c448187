"""A name without spaces for a cache whose path has them: nvcc and most Makefiles do not quote paths."""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache

_PLAIN = re.compile(r"[\w./+@-]+")


def with_plain_paths(text: str) -> str:
    """`text` with the cache's path replaced by a link to it, if it needs one and one can be made."""
    location = cache.location()
    if _PLAIN.fullmatch(str(location)) or not (links := _private_folder()):
        return text
    # The same name in every run, since the compile cache keys on it.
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
