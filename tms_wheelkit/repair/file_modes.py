"""The wheel as its author meant it: a file for each symbolic link, and programs that can be started."""

import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.analysis.file_modes import symlinks, unmarked_programs
from tms_wheelkit.wheel.inventory import Defect, Inventory
from tms_wheelkit.wheel.limits import check_unpacked_size
from tms_wheelkit.wheel.rewrite import refuse_lasting

_MADE_ON_UNIX = 3 << 8


def refuse_all_but_links(path: Path, defects: Iterable[Defect]) -> None:
    """For the ZIP's directory alone, which does not tell where a link leads."""
    refuse_lasting(path, (defect for defect in defects if not defect.is_link))


def with_true_modes(inventory: Inventory) -> Inventory:
    """The plan and the writer then treat these members as any other."""
    return _with_execute_bits(_with_files_for_links(inventory))


def _with_files_for_links(inventory: Inventory) -> Inventory:
    targets = {link.name: target for link, target in symlinks(inventory) if target}
    if not targets:
        return inventory
    files = inventory.archive.files
    members = tuple(
        replace(targets[m.name], name=m.name, installed_path=m.installed_path) if m.name in targets else m
        for m in inventory.members
    )
    check_unpacked_size(inventory.path, inventory.size, sum(member.size for member in members))
    entries = tuple(
        files[targets[name].name]._replace(name=name) if name in targets else entry
        for name, entry in files.items()
    )
    defects = tuple(
        d._replace(
            message=f"was a symbolic link, and is now a copy of {targets[d.file].name}",
            fixed_by_rewrite=True,
        )
        if d.is_link and d.file in targets
        else d
        for d in inventory.defects
    )
    return replace(
        inventory, members=members, defects=defects, archive=replace(inventory.archive, entries=entries)
    )


def _with_execute_bits(inventory: Inventory) -> Inventory:
    names = {member.name for member in unmarked_programs(inventory)}
    if not names:
        return inventory
    mode = stat.S_IFREG | 0o755
    members = tuple(replace(m, mode=mode) if m.name in names else m for m in inventory.members)
    entries = tuple(
        entry._replace(made_by=_MADE_ON_UNIX, external_attributes=mode << 16) if name in names else entry
        for name, entry in inventory.archive.files.items()
    )
    fixed = (
        Defect(check="not-executable", file=name, message="had no execute bit", fix="", fixed_by_rewrite=True)
        for name in sorted(names)
    )
    archive = replace(inventory.archive, entries=entries)
    return replace(inventory, members=members, defects=(*inventory.defects, *fixed), archive=archive)
