"""The modules that a build's Python imports when it starts, on both backends.

They are copied into the build's site-packages as `_wheelkit_NAME.py`, so they import nothing from tms_wheelkit.
"""

import py_compile
import shutil
from pathlib import Path


def write_startup_hook(site_packages: Path, *, in_container: bool = False) -> None:
    """Copy the hook modules into site-packages, with a .pth file that makes Python import them at start-up."""
    imported_at_start = ["startup", "pure_wheel"] if in_container else ["startup"]
    site_packages.mkdir(exist_ok=True)
    for name in (*imported_at_start, "parallel_compile", "lazy_torch"):
        copy = site_packages / f"_wheelkit_{name}.py"
        shutil.copyfile(Path(__file__).with_name(f"{name}.py"), copy)
        # If the build's Python has the same version as this one, it need not compile them under the emulator.
        py_compile.compile(str(copy))
    imports = "".join(f"import _wheelkit_{name}\n" for name in imported_at_start)
    (site_packages / "_wheelkit_startup.pth").write_text(imports)
