"""The members of a rewritten wheel: their names, their order, and where each one's bytes come from."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel.changes import WheelChanges
from tms_wheelkit.wheel.inventory import Inventory, Member

# A signature would not hold for the new RECORD.
_NEVER_CARRIED_OVER = ("RECORD", "RECORD.jws", "RECORD.p7s")


@dataclass(frozen=True)
class Item:
    name: str
    member: Member | None  # the source wheel's member that it stands for
    content: bytes | Path | None = None  # None for the member's own
    edit: ElfEdit | None = None
    mode: int | None = None  # None for the member's own


def lay_out(inventory: Inventory, changes: WheelChanges) -> tuple[list[Item], str]:
    """Every member but RECORD, in order, and the name of RECORD, which follows them."""
    members = {member.name: member for member in inventory.members}
    # The order in which changes were listed must not reach the bytes.
    new_names = sorted({*changes.write, *changes.add} - members.keys())
    if unknown := {*changes.remove, *changes.edit, *changes.rename}.difference(members, new_names):
        raise InputError(
            f"{inventory.path} has no member {min(unknown)}", fix="check the wheel, and try again"
        )

    dropped = {f"{inventory.dist_info}/{name}" for name in _NEVER_CARRIED_OVER}
    dropped.update(changes.remove.difference(changes.write, changes.add))
    items = [
        _item(name, members.get(name), changes) for name in (*members, *new_names) if name not in dropped
    ]

    metadata = f"{inventory.dist_info}/METADATA"
    dist_info = changes.rename.get(metadata, metadata).rpartition("/")[0]
    items.sort(key=lambda item: item.name.startswith(f"{dist_info}/"))
    record = f"{dist_info}/RECORD"
    ((commonest, count),) = Counter([record, *(item.name for item in items)]).most_common(1)
    if count > 1:
        raise InputError(
            f"two members of the rewritten {inventory.path.name} would be named {commonest}",
            fix="rename one of them in the project and build the wheel again",
        )
    return items, record


def _item(name: str, member: Member | None, changes: WheelChanges) -> Item:
    new_name, edit = changes.rename.get(name, name), changes.edit.get(name)
    if added := changes.add.get(name):
        return Item(new_name, member, added.source, added.edit or edit, added.mode)
    return Item(new_name, member, changes.write.get(name), edit)
