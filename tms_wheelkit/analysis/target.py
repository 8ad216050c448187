"""The machine that a wheel is meant for, as the wheel tells it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import admits_python, python_tags
from tms_wheelkit.platforms import ARCHES, PYTHON_MINORS, Arch, PythonVersion, known_pythons
from tms_wheelkit.wheel.inventory import Inventory, Member
from tms_wheelkit.wheel.names import TESTS_AND_DOCS

# For a wheel that fits many Pythons. A fixed choice keeps the answer the same on every host.
_USUAL_MINOR = 12
_MOST_MAIN_MODULES = 3  # more are plugins in a namespace, or folders that were packed by mistake
_NOT_CPUS = ("cuda", "amdgpu", "bpf")


def host_elves(inventory: Inventory) -> Iterator[tuple[Member, Elf]]:
    """The members that a CPU runs: no object files and no GPU code."""
    for member in inventory.members:
        if member.elf and member.elf.kind != "object" and member.elf.machine not in _NOT_CPUS:
            yield member, member.elf


def platform_tags(inventory: Inventory) -> list[str]:
    return sorted({tag.platform for tag in inventory.tags})


def arch_of(inventory: Inventory) -> Arch | None:
    """None for a wheel that is not for glibc on an architecture that we know."""
    tags = [tag for tag in platform_tags(inventory) if tag.startswith(("manylinux", "linux", "any"))]
    if named := [arch for arch in ARCHES if any(tag.endswith(f"_{arch}") for tag in tags)]:
        return named[0]
    # `any`, or a tag that no installer knows, such as manylinux2014_sbsa: go by the contents.
    machines = {elf.machine for _, elf in host_elves(inventory)}
    return next((arch for arch in ARCHES if tags and machines == {arch}), None)


def arches_of(inventory: Inventory) -> list[Arch]:
    """Return `arch_of`, and any other architecture that both the tags and the binaries are for."""
    if not (first := arch_of(inventory)):
        return []
    machines = {elf.machine for _, elf in host_elves(inventory)}
    tags = [tag for tag in platform_tags(inventory) if tag.startswith(("manylinux", "linux"))]
    named = (arch for arch in ARCHES if any(tag.endswith(f"_{arch}") for tag in tags))
    return list(dict.fromkeys([first, *(arch for arch in named if arch in machines or not machines)]))


def _named_pythons(inventory: Inventory) -> list[PythonVersion]:
    named = (re.fullmatch(r"cp3(\d+)(t?)m?", abi) for abi in sorted({tag.abi for tag in inventory.tags}))
    return [PythonVersion(int(match[1]), bool(match[2])) for match in named if match]


def is_for_one_python(inventory: Inventory) -> bool:
    """An abi3 wheel for the newest Python that we know is also for the next."""
    is_open = any(tag.abi.startswith("abi3") for tag in inventory.tags) and admits_python(
        inventory.metadata.requires_python, PythonVersion(PYTHON_MINORS[-1] + 1)
    )
    return len(admitted_pythons(inventory)) == 1 and not is_open


def admitted_pythons(inventory: Inventory) -> list[PythonVersion]:
    """The CPython that the tags name or, for abi3 and py3 wheels, the current ones that can install it."""
    pairs = {(tag.interpreter, tag.abi) for tag in inventory.tags}
    fitting = _named_pythons(inventory) or [
        python for python in known_pythons() if not pairs.isdisjoint(python_tags(python))
    ]
    return [
        python for python in fitting if admits_python(inventory.metadata.requires_python, python)
    ] or fitting


def module_suffixes(python: PythonVersion, arch: Arch) -> set[str]:
    """What may follow the first dot in the name of a module that this Python imports."""
    own = f"cpython-{python.abi_tag[2:]}{'m' if python.minor < 8 else ''}-{arch}-linux-gnu.so"
    stable = [] if python.free_threaded else ["abi3"]
    if python.minor >= 15:
        stable += ["abi3t", *(f"{abi}-{arch}-linux-gnu" for abi in (*stable, "abi3t"))]
    return {own, "so", *(f"{abi}.so" for abi in stable)}


def main_modules(inventory: Inventory) -> list[str]:
    """Return the dotted names that users import: the one that is named as the project, or else all at the top."""
    sources = [member.installed_path for member in inventory.members if member.installed_path.endswith(".py")]
    packages = {path.removesuffix("/__init__.py") for path in sources if path.endswith("/__init__.py")}
    outermost = [path for path in packages if packages.isdisjoint(map(str, PurePosixPath(path).parents))]
    modules = [path.removesuffix(".py") for path in sources if "/" not in path]

    def names(paths: list[str]) -> list[str]:
        usable = (path for path in paths if all(map(str.isidentifier, path.split("/"))))
        return sorted(path.replace("/", ".") for path in usable if not TESTS_AND_DOCS.search(f"{path}/"))

    named = [name for name in names(outermost + modules) if canonicalize_name(name) == inventory.name]
    # A module beside a package is often a script, which an import would run.
    others = [name for name in names(outermost) or names(modules) if not name.startswith("_")]
    return named or (others if len(others) <= _MOST_MAIN_MODULES else [])


def python_of(inventory: Inventory, preferred: Sequence[PythonVersion] = ()) -> PythonVersion:
    admitted = admitted_pythons(inventory) or [PythonVersion(_USUAL_MINOR)]
    nearest = min(admitted, key=lambda python: (python.free_threaded, abs(python.minor - _USUAL_MINOR)))
    return next((python for python in preferred if python in admitted), nearest)


def platform_of(inventory: Inventory, preferred: Sequence[PythonVersion] = ()) -> Platform | None:
    arch = arch_of(inventory)
    return Platform(arch, python_of(inventory, preferred)) if arch else None
