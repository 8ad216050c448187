"""Narrow a wheel's Python and ABI tags to what its extension modules allow."""

from collections.abc import Sequence

from packaging.tags import Tag

from tms_wheelkit.analysis.target import admitted_pythons, arch_of, host_binaries, module_suffixes
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.loader.known_symbols import is_python_symbol, stable_since
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.names import module_path


def narrowed_tags(inventory: Inventory, built_for: Sequence[PythonVersion] = ()) -> frozenset[Tag]:
    """Return the wheel's tags, narrowed to the Pythons that can import all its extension modules.

    If that would leave out a Python in `built_for`, the tags stay as they are, so that the checks report the fault.
    """
    arch = arch_of(inventory)
    if not arch or all(tag.abi.startswith("cp") for tag in inventory.tags):
        return inventory.tags
    suffixes_by_module, stable_minors = _inspect_modules(inventory, arch)
    if not suffixes_by_module:
        return inventory.tags

    def can_import_all(python: PythonVersion) -> bool:
        """Return whether a Python recognizes a file suffix of every extension module."""
        return all(suffixes & module_suffixes(python, arch) for suffixes in suffixes_by_module.values())

    admitted = admitted_pythons(inventory)
    fitting = [python for python in admitted if can_import_all(python)]
    if not fitting or not set(built_for) <= set(fitting):
        return inventory.tags

    # A module whose name ends in a plain .so does not show which Python it is for. Only its build knows that.
    uses_only_stable_abi = None not in stable_minors
    has_plain_so = {"so"} in suffixes_by_module.values()
    has_no_abi_tag = all(tag.abi == "none" for tag in inventory.tags)
    if built_for and has_plain_so and has_no_abi_tag and not uses_only_stable_abi:
        fitting = list(built_for)

    is_abi3 = uses_only_stable_abi and all("abi3.so" in suffixes for suffixes in suffixes_by_module.values())
    oldest_minor = max(filter(None, stable_minors), default=0)
    if len(fitting) == 1 and fitting != admitted:
        interpreter, abi = f"cp3{fitting[0].minor}", fitting[0].abi_tag
    elif is_abi3 and oldest_minor > min(fitting).minor:
        interpreter, abi = f"cp3{oldest_minor}", "abi3"
    else:
        return inventory.tags
    return frozenset(Tag(interpreter, abi, tag.platform) for tag in inventory.tags)


def _inspect_modules(inventory: Inventory, arch: Arch) -> tuple[dict[str, set[str]], set[int | None]]:
    """Return the file suffixes of each extension module, and when the Python symbols that they use became stable.

    The second value holds the minor version in which each symbol joined the stable ABI, or None if it never did.
    """
    suffixes_by_module: dict[str, set[str]] = {}
    stable_minors = set()
    for member, elf in host_binaries(inventory):
        if not elf.symbols or elf.machine != arch or not is_extension_module(member.installed_path, elf):
            continue
        suffix = member.name.rpartition("/")[2].partition(".")[2]
        suffixes_by_module.setdefault(module_path(member.installed_path), set()).add(suffix)
        for symbol in elf.symbols.imports:
            if is_python_symbol(symbol.name) and not symbol.weak:
                stable_minors.add(stable_since(symbol.name))
    return suffixes_by_module, stable_minors
