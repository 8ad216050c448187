"""The modules that a build's Python imports as it starts, on either backend."""

import py_compile
from pathlib import Path

from tms_wheelkit.builder.nvcc_wrapper import packaged_text

_MODULES = {"_wheelkit_startup": "startup_hook.py.txt", "_wheelkit_parallel": "parallel_compile.py.txt"}


def write_startup_hook(site_packages: Path) -> None:
    site_packages.mkdir(exist_ok=True)
    for module, source in _MODULES.items():
        (file := site_packages / f"{module}.py").write_text(packaged_text(source), "utf-8")
        py_compile.compile(str(file))  # which a Python of our own version then need not do under the emulator
    (site_packages / "_wheelkit_startup.pth").write_text("import _wheelkit_startup\n")
