"""Fix the file modes in a wheel: replace symbolic links with copies, and make programs executable."""

import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.analysis.file_modes import programs_without_execute_bit, symlinks
from tms_wheelkit.wheel.inventory import Defect, Inventory
from tms_wheelkit.wheel.limits import check_unpacked_size
from tms_wheelkit.wheel.rewrite import refuse_unfixable_defects

_MADE_ON_UNIX = 3 << 8  # a ZIP entry's mode counts only if the entry says that it was made on Unix


def refuse_defects_except_links(path: Path, defects: Iterable[Defect]) -> None:
    """Raise InputError if the ZIP directory shows a defect that repair cannot fix.

    Symbolic links pass for now, because the directory alone does not show where they lead.
    """
    refuse_unfixable_defects(path, (defect for defect in defects if not defect.is_link))


def with_fixed_modes(inventory: Inventory) -> Inventory:
    """Return the inventory as if its links and execute bits were already fixed.

    The plan and the writer can then treat these members like any others.
    """
    return _add_execute_bits(_replace_links_with_copies(inventory))


def _replace_links_with_copies(inventory: Inventory) -> Inventory:
    """Return the inventory with each symbolic link to another member replaced by a copy of that member."""
    targets = {link.name: target for link, target in symlinks(inventory) if target}
    if not targets:
        return inventory

    members = []
    for member in inventory.members:
        if member.name in targets:
            member = replace(targets[member.name], name=member.name, installed_path=member.installed_path)
        members.append(member)
    check_unpacked_size(inventory.path, inventory.size, sum(member.size for member in members))

    entries = []
    for name, entry in inventory.archive.files.items():
        if name in targets:
            entry = inventory.archive.files[targets[name].name]._replace(name=name)
        entries.append(entry)

    defects = []
    for defect in inventory.defects:
        if defect.is_link and defect.file in targets:
            message = f"was a symbolic link, and is now a copy of {targets[defect.file].name}"
            defect = defect._replace(message=message, fixed_by_rewrite=True)
        defects.append(defect)

    archive = replace(inventory.archive, entries=tuple(entries))
    return replace(inventory, members=tuple(members), defects=tuple(defects), archive=archive)


def _add_execute_bits(inventory: Inventory) -> Inventory:
    """Return the inventory with the execute bits set on each program that lacks them."""
    programs = {member.name for member in programs_without_execute_bit(inventory)}
    if not programs:
        return inventory
    mode = stat.S_IFREG | 0o755

    members = []
    for member in inventory.members:
        if member.name in programs:
            member = replace(member, mode=mode)
        members.append(member)

    entries = []
    for name, entry in inventory.archive.files.items():
        if name in programs:
            entry = entry._replace(made_by=_MADE_ON_UNIX, external_attributes=mode << 16)
        entries.append(entry)

    fixed = [
        Defect(check="not-executable", file=name, message="had no execute bit", fix="", fixed_by_rewrite=True)
        for name in sorted(programs)
    ]
    archive = replace(inventory.archive, entries=tuple(entries))
    return replace(inventory, members=tuple(members), defects=(*inventory.defects, *fixed), archive=archive)
