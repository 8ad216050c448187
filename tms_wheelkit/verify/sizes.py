"""Where a wheel's bytes go."""

from collections import Counter

from tms_wheelkit.wheel.inventory import Inventory, Member


def largest_members(inventory: Inventory) -> list[Member]:
    return sorted(inventory.members, key=lambda member: (-member.compressed_size, member.name))


def device_code_sizes(inventory: Inventory) -> list[tuple[str, int]]:
    """Unpacked bytes for each GPU architecture, largest first."""
    sizes: Counter[str] = Counter()
    prefixes = {"cubin": "sm_", "ptx": "compute_", "lto": "lto_"}
    for member in inventory.members:
        for fatbin in member.fatbins:
            for code in fatbin:
                sizes[f"{prefixes[code.kind]}{code.sm}{code.suffix}"] += code.size
    return sizes.most_common()
