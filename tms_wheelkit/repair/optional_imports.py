"""Decide whether a wheel is still useful without a package, such as torch, that only some of its files need."""

from collections.abc import Collection

from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.wheel.names import module_path


def required_imports(wheel: WheelAnalysis, files: Collection[InstalledFile]) -> set[str]:
    """Return the modules without which the top-level packages that hold `files` cannot be imported.

    If some file is in no package, look at all the wheel's top-level modules. Names are paths, such as `torch/nn`.
    """
    paths = {member.installed_path for member in wheel.inventory.members}
    # Another package in the wheel, such as a command-line tool, says nothing about the ones that hold the files.
    top_levels = {f"{file.path.partition('/')[0]}/__init__.py" for file in files}
    if not top_levels <= paths:
        top_levels = {
            path for path in paths if path.endswith(".py") and "/" not in path.removesuffix("/__init__.py")
        }
    imported: set[str] = set()
    for path in top_levels:
        imported |= wheel.hints.surely_imported(path.removesuffix(".py").partition("/")[0])
    return imported


def is_optional(wheel: WheelAnalysis, package: str, users: Collection[InstalledFile]) -> bool:
    """Return whether the wheel can be imported and used without `package`, which the ELF files `users` need."""
    # For each extension module, whether loading it loads one of the users.
    needs_package: dict[str, bool] = {}
    for load in wheel.loads:
        if is_extension_module(load.root.path, wheel.own[load.root]):
            needs_package[module_path(load.root.path)] = any(file in users for file in load.files)

    imported = required_imports(wheel, users)
    if any(name.partition("/")[0] == package or needs_package.get(name) for name in imported):
        return False

    # Something of use must be left: a Python submodule that gets imported, or an extension module that loads.
    paths = {member.installed_path for member in wheel.inventory.members}
    submodules = [name for name in imported if "/" in name]
    has_python_code = any(f"{name}.py" in paths or f"{name}/__init__.py" in paths for name in submodules)
    return has_python_code or not all(needs_package.values())
