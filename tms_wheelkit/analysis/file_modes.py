"""Members whose mode an installer does not turn into what was meant: symbolic links, and programs."""

import posixpath
import stat

from tms_wheelkit.analysis.target import arch_of
from tms_wheelkit.wheel.inventory import Inventory, Member
from tms_wheelkit.wheel.names import LIBRARY_NAME
from tms_wheelkit.wheel.read import read_members

_LONGEST_LINK = 4096
_MOST_HOPS = 40  # as the kernel


def symlinks(inventory: Inventory) -> list[tuple[Member, Member | None]]:
    """Each link with the file that it leads to in the end. None for a directory, a loop, or what the wheel lacks."""
    links = (m for m in inventory.members if stat.S_ISLNK(m.mode) and m.size <= _LONGEST_LINK)
    targets = {
        link.name: posixpath.normpath(
            posixpath.join(posixpath.dirname(link.name), text.decode("utf-8", "replace"))
        )
        for link, text in read_members(inventory, links)
    }
    by_name = {member.name: member for member in inventory.members} if targets else {}

    def followed(name: str) -> Member | None:
        for _ in range(_MOST_HOPS):
            if name not in targets:
                return by_name.get(name)
            name = targets[name]
        return None

    return [(by_name[name], followed(name)) for name in targets]


def is_on_path(member: Member) -> bool:
    return posixpath.dirname(member.installed_path) == "../../../bin"


def unmarked_programs(inventory: Inventory) -> list[Member]:
    """Programs that pip installs without an execute bit. It sets one only where the mode also says "regular file"."""
    arch = arch_of(inventory)
    unmarked = [
        member
        for member in inventory.members
        if not (stat.S_ISREG(member.mode) and member.mode & 0o111) and not stat.S_ISLNK(member.mode)
    ]
    binaries = [
        member
        for member in unmarked
        if (elf := member.elf)
        and elf.kind in ("executable", "static")
        and elf.machine == arch
        and not (elf.soname or elf.defects or LIBRARY_NAME.search(member.name))
    ]
    # Elsewhere a #! line is mostly a habit, in a file that is imported or handed to an interpreter.
    texts = read_members(inventory, (member for member in unmarked if is_on_path(member) and not member.elf))
    return binaries + [member for member, text in texts if text.startswith(b"#!")]
