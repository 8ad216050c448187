"""Sharing files between folders of the cache."""

import os
import shutil
from pathlib import Path


def link_or_copy(file: Path, destination: Path) -> None:
    """A destination that is there already stays as it is."""
    if destination.exists():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file.resolve(), destination)
    except OSError:  # a file system with no hard links
        shutil.copy2(file, destination)
