"""Find the members whose file mode is lost on installation: symbolic links, and programs with no execute bit."""

import posixpath
import stat

from tms_wheelkit.analysis.target import arch_of
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.names import LIBRARY_NAME
from tms_wheelkit.wheel.read import read_members

_LONGEST_LINK = 4096
_MOST_HOPS = 40  # the kernel's limit


def symlinks(inventory: Inventory) -> list[tuple[WheelMember, WheelMember | None]]:
    """Return each symbolic link with its final target. The target is None for a directory, a loop or a missing file."""
    links = (each for each in inventory.members if stat.S_ISLNK(each.mode) and each.size <= _LONGEST_LINK)
    targets = {}
    for link, contents in read_members(inventory, links):
        target = posixpath.join(posixpath.dirname(link.name), contents.decode("utf-8", "replace"))
        targets[link.name] = posixpath.normpath(target)
    if not targets:
        return []
    by_name = {member.name: member for member in inventory.members}

    def follow(name: str) -> WheelMember | None:
        """Return the member that a chain of links ends at, or None if there is none or the chain is too long."""
        for _ in range(_MOST_HOPS):
            if name not in targets:
                return by_name.get(name)
            name = targets[name]
        return None

    return [(by_name[name], follow(name)) for name in targets]


def is_on_path(member: WheelMember) -> bool:
    """Return whether a member is installed into the environment's bin directory."""
    return posixpath.dirname(member.installed_path) == "../../../bin"


def programs_without_execute_bit(inventory: Inventory) -> list[WheelMember]:
    """Return the programs that pip would install without an execute bit."""
    arch = arch_of(inventory)
    binaries = []
    possible_scripts = []
    for member in inventory.members:
        # pip sets the bit only if the mode also says "regular file".
        gets_execute_bit = stat.S_ISREG(member.mode) and member.mode & 0o111
        if gets_execute_bit or stat.S_ISLNK(member.mode):
            continue
        if member.elf:
            if member.elf.machine == arch and _is_program(member.name, member.elf):
                binaries.append(member)
        # Outside bin, a #! line is mostly a habit, in a file that is imported or handed to an interpreter.
        elif is_on_path(member):
            possible_scripts.append(member)
    scripts = [member for member, text in read_members(inventory, possible_scripts) if text.startswith(b"#!")]
    return binaries + scripts


def _is_program(name: str, elf: Elf) -> bool:
    """Return whether an ELF file is an undamaged program, and not a library that can also be run."""
    if elf.soname or elf.defects or LIBRARY_NAME.search(name):
        return False
    return elf.kind in ("executable", "static")
