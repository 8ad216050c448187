"""Check, from their symbols, that each Python which the tags admit can import the wheel's modules."""

import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.index.selection import allows_python
from tms_wheelkit.loader.known_symbols import is_python_symbol, python_symbols, stable_since
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.findings import error, finding, warning

_MODULE_FILE = re.compile(
    r"(?P<name>[A-Za-z_]\w*)"
    r"(?:\.abi3t?(?:-\w+-linux-gnu)?|\.cpython-3(?P<minor>\d+)(?P<free_threaded>t?)[\w-]*)?"
    r"\.so",
    re.ASCII,
)


def pythons_of(wheel: WheelAnalysis, root: InstalledFile) -> list[PythonVersion]:
    """Return the Pythons that would import a file. Empty if it is no module, or its name and the tags do not tell."""
    match = _MODULE_FILE.fullmatch(root.name)
    if not match or not is_extension_module(root.path, wheel.own[root]):
        return []
    if match["minor"]:
        return [PythonVersion(int(match["minor"]), free_threaded=bool(match["free_threaded"]))]
    if ".abi3" not in root.name and all(tag.abi == "none" for tag in wheel.inventory.tags):
        return []
    with_gil = [python for python in wheel.pythons if not python.free_threaded]
    return with_gil or wheel.pythons


def check_python_symbols(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that each admitted Python defines the C API symbols that the modules use, and that abi3 holds."""
    oldest_abi3 = _oldest_abi3_minor(wheel) if wheel.is_for_author else None
    tables = {file: elf.symbols for file, elf in wheel.own.items() if elf.symbols}
    # A wheel may define some of these symbols itself, as one that bundles libpython does.
    all_used = {
        each.name for table in tables.values() for each in table.imports if is_python_symbol(each.name)
    }
    definers = [file for file, table in tables.items() if not all_used.isdisjoint(table.exports)]

    checked: set[InstalledFile] = set()
    for root, loaded in wheel.roots.items():
        pythons = pythons_of(wheel, root)
        if not pythons:
            continue
        abi3_minor = None if ".cpython-" in root.name else oldest_abi3
        own_exports = [tables[file].exports for file in definers if file in loaded]
        unchecked = [file for file in loaded - checked if file in tables]
        for file in sorted(unchecked, key=lambda file: file.path):
            checked.add(file)
            imported = [
                each.name for each in tables[file].imports if not each.weak and is_python_symbol(each.name)
            ]
            used = sorted(name for name in imported if not any(name in exports for exports in own_exports))
            yield from _check_used_symbols(file, used, pythons, abi3_minor)


def _oldest_abi3_minor(wheel: WheelAnalysis) -> int | None:
    """Return the minor version of the oldest Python that can install an abi3 wheel, or None for other wheels."""
    minors = []
    for tag in wheel.inventory.tags:
        match = re.fullmatch(r"cp3(\d+)", tag.interpreter)
        if match and tag.abi == "abi3":
            minors.append(int(match[1]))
    if not minors:
        return None
    oldest = min(minors)
    for minor in range(oldest, oldest + 20):
        if allows_python(wheel.inventory.metadata.requires_python, PythonVersion(minor)):
            return minor
    return oldest


def _check_used_symbols(
    file: InstalledFile, used: list[str], pythons: list[PythonVersion], abi3_minor: int | None
) -> Iterator[Finding]:
    """Check that these Pythons define the C API symbols that a file uses, and that the stable ABI promises them."""
    defined_by = {}
    for python in pythons:
        defined = python_symbols(python)
        if defined:
            defined_by[python] = defined
    fix = "compile it with the headers of the Python that the wheel is tagged for"
    if abi3_minor is not None:
        fix = (
            f"compile with -DPy_LIMITED_API=0x03{abi3_minor:02X}0000, "
            "or tag the wheel for the Pythons that it works with"
        )

    absent = [name for name in used if any(name not in symbols for symbols in defined_by.values())]
    if absent:
        lacking = [str(python) for python, symbols in defined_by.items() if not symbols.issuperset(absent)]
        message = f"needs {join_names(absent, 2)}, which Python {join_names(lacking, 5)} does not define"
        yield error("python-abi", file, message, subject=absent[0], fix=fix)
    elif abi3_minor is not None:
        unstable = [name for name in used if not _is_in_stable_abi(name, abi3_minor)]
        if unstable:
            message = f"uses {join_names(unstable, 2)}, which the stable ABI of Python 3.{abi3_minor} does not promise"
            yield warning("python-abi", file, message, subject=unstable[0], fix=fix)


def _is_in_stable_abi(symbol: str, minor: int) -> bool:
    """Return whether the stable ABI of Python 3.`minor` includes a symbol."""
    since = stable_since(symbol)
    return since is not None and since <= minor


def check_init_functions(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that each file that is imported as a module exports its PyInit_ function.

    Libraries for ctypes or torch.ops are often named like modules, so the name alone is not enough.
    """
    for file, elf in wheel.own.items():
        match = _MODULE_FILE.fullmatch(file.name)
        if not match or elf.kind != "library" or elf.defects or is_extension_module(file.path, elf):
            continue
        name = match["name"]
        if file.name == f"{name}.so" and (name.startswith("lib") or file.name in wheel.needed_names):
            continue  # an ordinary shared library
        imports = wheel.hints.imports_of_module(file.path)
        is_named_like_project = not file.folder and canonicalize_name(name) == wheel.inventory.name
        if imports:
            surest = next((each for each in imports if not each.may_fail), imports[0])
            importer, may_fail = surest.file, surest.may_fail
        elif is_named_like_project:
            importer, may_fail = "Python", False
        else:
            continue
        if wheel.is_for_author or not may_fail:
            yield finding(
                "warning" if may_fail else "error",
                "python-abi",
                file,
                f"does not export PyInit_{name}, so {importer} cannot import it",
                subject=f"PyInit_{name}",
                fix="declare it with PyMODINIT_FUNC under the file's name, and let any version script export it",
            )


BINARY_CHECKS = (check_python_symbols, check_init_functions)
