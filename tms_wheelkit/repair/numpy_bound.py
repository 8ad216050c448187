"""A module that was built on NumPy 1 cannot be imported with NumPy 2. One built on 2 runs on both."""

import re

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_module
from tms_wheelkit.index.selection import applies
from tms_wheelkit.loader.tree import File
from tms_wheelkit.repair.draft import Requires, reworded
from tms_wheelkit.repair.main_path import is_optional
from tms_wheelkit.wheel.read import search_member

NUMPY = "numpy"
# What import_array() compiles in. NumPy 2's tries numpy._core first, and only then NumPy 1's name.
_CHECK = b"module compiled against ABI version"
_OLD = {b"numpy.core._multiarray_umath", b"numpy.core.multiarray"}
_NEW = b"numpy._core._multiarray_umath"
_STRINGS = re.compile(b"|".join(map(re.escape, (_CHECK, _NEW, *_OLD))))
_LAST_PYTHON = 12  # that NumPy 1 runs on


def bound_numpy(wheel: WheelAnalysis, requires: Requires) -> None:
    lines = [r for r in requires.lines if name_of(r) == NUMPY and applies(r, wheel.platform, requires.extras)]
    open_lines = [line for line in lines if not line.url and _admits_numpy_2(line)]
    if (
        wheel.platform.python.minor > _LAST_PYTHON
        or wheel.inventory.name == NUMPY
        or (lines and not open_lines)
    ):
        return
    if not (users := [file for file in wheel.own if _is_built_on_numpy_1(wheel, file)]):
        return
    for line in open_lines:
        wider = [str(c) for c in line.specifier if c.operator not in ("<", "<=")]
        requires.replace(line, reworded(line, SpecifierSet("<2") & ",".join(wider)))
    if any(applies(line, wheel.platform) for line in lines):
        return
    is_brought = wheel.resolved.always_installs(NUMPY)
    if is_brought or not (lines or is_optional(wheel, NUMPY, users)):
        requires.lines.append(Requirement(f"{NUMPY}<2"))


def _admits_numpy_2(line: Requirement) -> bool:
    named = (clause.version.removesuffix(".*") for clause in line.specifier)
    return any(line.specifier.filter(["2.0", "99", *(each for each in named if each.startswith("2"))]))


def _is_built_on_numpy_1(wheel: WheelAnalysis, file: File) -> bool:
    elf = wheel.own[file]
    imports = {each.name for each in elf.symbols.imports} if elf.symbols else set()
    if not (is_module(file.path, elf) and {"PyCapsule_GetPointer", "PyImport_ImportModule"} <= imports):
        return False
    found = search_member(wheel.inventory, file.label, _STRINGS)
    return _CHECK in found and _NEW not in found and not found.isdisjoint(_OLD)
