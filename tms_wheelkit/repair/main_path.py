"""Whether a wheel does its main job without some of its files, so that what they need is optional."""

from collections.abc import Collection

from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_module
from tms_wheelkit.loader.tree import File
from tms_wheelkit.wheel.names import module_path


def imported_with(wheel: WheelAnalysis, users: Collection[File]) -> set[str]:
    """Return the modules that the packages which hold these files cannot be imported without."""
    paths = {member.installed_path for member in wheel.inventory.members}
    tops = [path for path in paths if path.endswith(".py") and "/" not in path.removesuffix("/__init__.py")]
    # A second package in the wheel, such as a tool, says nothing of the one that holds these files.
    homes = {f"{file.path.partition('/')[0]}/__init__.py" for file in users}
    tops = list(homes) if homes <= paths else tops
    return {
        module
        for top in tops
        for module in wheel.hints.surely_imported(top.removesuffix(".py").partition("/")[0])
    }


def is_optional(wheel: WheelAnalysis, package: str, users: Collection[File]) -> bool:
    """True if importing the wheel needs neither the package nor its users, and yet gives something."""
    paths = {member.installed_path for member in wheel.inventory.members}
    imported = imported_with(wheel, users)
    modules = {
        module_path(load.root.path): any(f in users for f in load.files)
        for load in wheel.loads
        if is_module(load.root.path, wheel.own[load.root])
    }
    if any(name.partition("/")[0] == package or modules.get(name) for name in imported):
        return False
    inner = (name for name in imported if "/" in name)
    has_python = any(f"{name}.py" in paths or f"{name}/__init__.py" in paths for name in inner)
    return has_python or not all(modules.values())
