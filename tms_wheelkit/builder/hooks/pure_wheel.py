"""Let a pure wheel through cibuildwheel, which refuses any wheel whose name ends in -none-any.whl.

Only a container's Python imports this. `container/inside/collect.py` gives the wheel its name back.
"""

import atexit
import os

_BUILT_WHEEL_DIR = "/tmp/cibuildwheel/built_wheel"


@atexit.register
def rename_pure_wheel() -> None:
    """Rename a pure wheel that this process has built, to end in -none-pure.whl."""
    if not os.path.isdir(_BUILT_WHEEL_DIR):
        return
    for name in os.listdir(_BUILT_WHEEL_DIR):
        if name.endswith("-none-any.whl"):
            new_name = name.removesuffix("any.whl") + "pure.whl"
            os.rename(f"{_BUILT_WHEEL_DIR}/{name}", f"{_BUILT_WHEEL_DIR}/{new_name}")
