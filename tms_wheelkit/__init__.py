"""Build, repair and verify small CUDA wheels for aarch64 and x86_64.

The names in `__all__` are the whole public API; every module is internal.
"""

import importlib
from typing import TYPE_CHECKING

from tms_wheelkit.errors import BuildError, InputError, NetworkError, SettingsError, ToolError, WheelkitError
from tms_wheelkit.version import __version__

if TYPE_CHECKING:
    from tms_wheelkit.builder.run import build_wheels
    from tms_wheelkit.repair.run import repair_wheel
    from tms_wheelkit.report.model import Finding, Report
    from tms_wheelkit.settings.keys import Settings
    from tms_wheelkit.verify.run import verify_wheels

__all__ = [
    "BuildError",
    "Finding",
    "InputError",
    "NetworkError",
    "Report",
    "Settings",
    "SettingsError",
    "ToolError",
    "WheelkitError",
    "__version__",
    "build_wheels",
    "repair_wheel",
    "verify_wheels",
]
# The module that defines each name. It is imported on first use, so that each command loads only its own code.
_MODULE_OF = {
    "build_wheels": "builder.run",
    "repair_wheel": "repair.run",
    "verify_wheels": "verify.run",
    "Finding": "report.model",
    "Report": "report.model",
    "Settings": "settings.keys",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the module that defines a public name, and return the value of that name."""
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
