"""Work out, from a wheel's tags and files, the architecture and the Pythons that it is meant for."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import allows_python, python_tags
from tms_wheelkit.platforms import ARCHES, PYTHON_MINORS, Arch, PythonVersion, known_pythons
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.names import TESTS_AND_DOCS

# The Python to check a wheel for when it fits many. A fixed choice keeps the answer the same on every host.
_DEFAULT_MINOR = 12
_MOST_MAIN_MODULES = 3  # more are plugins in a namespace, or folders that were packed by mistake
_NOT_CPUS = ("cuda", "amdgpu", "bpf")


def host_binaries(inventory: Inventory) -> Iterator[tuple[WheelMember, Elf]]:
    """Yield the libraries and programs that run on a CPU, with their ELF facts. Skip object files and GPU code."""
    for member in inventory.members:
        if member.elf and member.elf.kind != "object" and member.elf.machine not in _NOT_CPUS:
            yield member, member.elf


def platform_tags(inventory: Inventory) -> list[str]:
    """Return the platform tags in a wheel's file name, sorted."""
    return sorted({tag.platform for tag in inventory.tags})


def _arches_in_tags(tags: Sequence[str]) -> list[Arch]:
    """Return the supported architectures that these platform tags name."""
    return [arch for arch in ARCHES if any(tag.endswith(f"_{arch}") for tag in tags)]


def arch_of(inventory: Inventory) -> Arch | None:
    """Return a wheel's architecture, or None if the wheel is not for glibc on a supported architecture."""
    tags = [tag for tag in platform_tags(inventory) if tag.startswith(("manylinux", "linux", "any"))]
    if not tags:
        return None
    tagged = _arches_in_tags(tags)
    if tagged:
        return tagged[0]
    # The tag is `any`, or one that no installer knows, such as manylinux2014_sbsa. Go by the binaries.
    machines = {elf.machine for _, elf in host_binaries(inventory)}
    for arch in ARCHES:
        if machines == {arch}:
            return arch
    return None


def arches_of(inventory: Inventory) -> list[Arch]:
    """Return a wheel's main architecture, followed by any other that both its tags and its binaries are for."""
    main_arch = arch_of(inventory)
    if not main_arch:
        return []
    machines = {elf.machine for _, elf in host_binaries(inventory)}
    tags = [tag for tag in platform_tags(inventory) if tag.startswith(("manylinux", "linux"))]
    arches = [main_arch]
    for arch in _arches_in_tags(tags):
        if arch != main_arch and (arch in machines or not machines):
            arches.append(arch)
    return arches


def _pythons_in_abi_tags(inventory: Inventory) -> list[PythonVersion]:
    """Return the CPython versions that ABI tags such as cp312 or cp313t name."""
    pythons = []
    for abi in sorted({tag.abi for tag in inventory.tags}):
        match = re.fullmatch(r"cp3(\d+)(t?)m?", abi)
        if match:
            pythons.append(PythonVersion(int(match[1]), free_threaded=bool(match[2])))
    return pythons


def is_for_one_python(inventory: Inventory) -> bool:
    """Return whether exactly one Python version can install a wheel, counting versions that are yet to come."""
    is_abi3 = any(tag.abi.startswith("abi3") for tag in inventory.tags)
    next_python = PythonVersion(PYTHON_MINORS[-1] + 1)
    if is_abi3 and allows_python(inventory.metadata.requires_python, next_python):
        return False
    return len(admitted_pythons(inventory)) == 1


def admitted_pythons(inventory: Inventory) -> list[PythonVersion]:
    """Return the CPython versions that a wheel's tags and Requires-Python admit.

    For abi3 and py3 wheels these are the current versions. If Requires-Python admits none, the tags alone count.
    """
    pythons = _pythons_in_abi_tags(inventory)
    if not pythons:
        pairs = {(tag.interpreter, tag.abi) for tag in inventory.tags}
        pythons = [python for python in known_pythons() if not pairs.isdisjoint(python_tags(python))]
    admitted = [python for python in pythons if allows_python(inventory.metadata.requires_python, python)]
    return admitted or pythons


def module_suffixes(python: PythonVersion, arch: Arch) -> set[str]:
    """Return the file name suffixes, such as "abi3.so", under which a Python finds extension modules."""
    abi_flag = "m" if python.minor < 8 else ""
    suffixes = {f"cpython-{python.abi_tag[2:]}{abi_flag}-{arch}-linux-gnu.so", "so"}
    stable_abis = [] if python.free_threaded else ["abi3"]
    if python.minor >= 15:
        stable_abis.append("abi3t")
        suffixes.update(f"{abi}-{arch}-linux-gnu.so" for abi in stable_abis)
    suffixes.update(f"{abi}.so" for abi in stable_abis)
    return suffixes


def main_modules(inventory: Inventory) -> list[str]:
    """Return the modules that users import: the one named like the project, or else the public top-level ones."""
    sources = [member.installed_path for member in inventory.members if member.installed_path.endswith(".py")]
    folders = {path.removesuffix("/__init__.py") for path in sources if path.endswith("/__init__.py")}
    outermost = [path for path in folders if folders.isdisjoint(map(str, PurePosixPath(path).parents))]
    packages = _importable_names(outermost)
    modules = _importable_names([path.removesuffix(".py") for path in sources if "/" not in path])

    named_like_project = [
        name for name in sorted(packages + modules) if canonicalize_name(name) == inventory.name
    ]
    if named_like_project:
        return named_like_project
    # A module beside a package is often a script, which an import would run.
    public = [name for name in packages or modules if not name.startswith("_")]
    return public if len(public) <= _MOST_MAIN_MODULES else []


def _importable_names(paths: list[str]) -> list[str]:
    """Turn paths into sorted dotted names. Skip tests, docs, and paths that are not made of identifiers."""
    names = []
    for path in paths:
        if all(part.isidentifier() for part in path.split("/")) and not TESTS_AND_DOCS.search(f"{path}/"):
            names.append(path.replace("/", "."))
    return sorted(names)


def python_of(inventory: Inventory, preferred: Sequence[PythonVersion] = ()) -> PythonVersion:
    """Return the Python to check a wheel for: the first of `preferred` that it supports, or the nearest to 3.12."""
    admitted = admitted_pythons(inventory) or [PythonVersion(_DEFAULT_MINOR)]
    for python in preferred:
        if python in admitted:
            return python
    return min(admitted, key=lambda python: (python.free_threaded, abs(python.minor - _DEFAULT_MINOR)))


def platform_of(inventory: Inventory, preferred: Sequence[PythonVersion] = ()) -> Platform | None:
    """Return the architecture and Python to check a wheel for, or None if its platform is not supported."""
    arch = arch_of(inventory)
    return Platform(arch, python_of(inventory, preferred)) if arch else None
