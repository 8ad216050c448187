"""Require `numpy<2` for a wheel that was built against NumPy 1.

Such a wheel cannot be imported with NumPy 2. A wheel that was built against NumPy 2 works with both.
"""

import re

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.repair.draft import PlannedRequirements, with_specifier
from tms_wheelkit.repair.optional_imports import is_optional
from tms_wheelkit.wheel.read import search_member

NUMPY = "numpy"
# Strings that NumPy's import_array() compiles into a module. NumPy 2's version has the old module name too,
# as a fallback.
_ABI_CHECK_MESSAGE = b"module compiled against ABI version"
_NUMPY_1_MODULES = {b"numpy.core._multiarray_umath", b"numpy.core.multiarray"}
_NUMPY_2_MODULE = b"numpy._core._multiarray_umath"
_NUMPY_STRINGS = re.compile(
    b"|".join(map(re.escape, (_ABI_CHECK_MESSAGE, _NUMPY_2_MODULE, *_NUMPY_1_MODULES)))
)
_LAST_PYTHON_MINOR = 12  # NumPy 1 does not run on Python 3.13 or later


def limit_numpy_version(wheel: WheelAnalysis, requires: PlannedRequirements) -> None:
    """Add `<2` to the wheel's requirement on NumPy if one of its modules was built against NumPy 1."""
    if wheel.platform.python.minor > _LAST_PYTHON_MINOR or wheel.inventory.name == NUMPY:
        return
    lines = requires.on_package(NUMPY, wheel.platform)
    too_wide = [line for line in lines if not line.url and _allows_numpy_2(line)]
    if lines and not too_wide:
        return
    modules = [file for file in wheel.own if _is_built_against_numpy_1(wheel, file)]
    if not modules:
        return

    for line in too_wide:
        kept = [str(clause) for clause in line.specifier if clause.operator not in ("<", "<=")]
        requires.replace(line, with_specifier(line, SpecifierSet("<2") & ",".join(kept)))
    if any(marker_applies(line, wheel.platform) for line in lines):
        return
    # The wheel requires NumPy at most in an extra. Add a requirement if NumPy is installed or needed anyway.
    if wheel.resolved.always_installs(NUMPY) or (not lines and not is_optional(wheel, NUMPY, modules)):
        requires.lines.append(Requirement(f"{NUMPY}<2"))


def _allows_numpy_2(requirement: Requirement) -> bool:
    """Return whether a requirement allows NumPy 2 or later, by trying 2.0, 99 and each 2.x that it names."""
    named = [clause.version.removesuffix(".*") for clause in requirement.specifier]
    samples = ["2.0", "99"] + [version for version in named if version.startswith("2")]
    return any(requirement.specifier.filter(samples))


def _is_built_against_numpy_1(wheel: WheelAnalysis, file: InstalledFile) -> bool:
    """Return whether a file is an extension module that contains NumPy 1's import_array()."""
    elf = wheel.own[file]
    if not elf.symbols or not is_extension_module(file.path, elf):
        return False
    # import_array() calls these two, so a module without them need not be searched.
    imports = {symbol.name for symbol in elf.symbols.imports}
    if not {"PyCapsule_GetPointer", "PyImport_ImportModule"} <= imports:
        return False
    found = search_member(wheel.inventory, file.label, _NUMPY_STRINGS)
    return (
        _ABI_CHECK_MESSAGE in found
        and _NUMPY_2_MODULE not in found
        and not found.isdisjoint(_NUMPY_1_MODULES)
    )
