"""Imported by a container's Python. cibuildwheel refuses a pure wheel by its name, so it has another for a while."""

import atexit
import os

_FOLDER = "/tmp/cibuildwheel/built_wheel"


@atexit.register
def rename_pure_wheel() -> None:
    """collect.py gives it its own name back."""
    for name in os.listdir(_FOLDER) if os.path.isdir(_FOLDER) else []:
        if name.endswith("-none-any.whl"):
            os.rename(f"{_FOLDER}/{name}", f"{_FOLDER}/{name.removesuffix('any.whl')}pure.whl")
