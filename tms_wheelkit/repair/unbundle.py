"""Take out what the wheel should not hold, and point its files at the real names."""

import posixpath
import re

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.loader.entries import expand
from tms_wheelkit.repair.draft import Draft
from tms_wheelkit.report.words import human_size
from tms_wheelkit.verify.checks.archive import identical_libraries
from tms_wheelkit.verify.checks.bundling import bundled_drivers, bundled_libraries, packages_with
from tms_wheelkit.verify.subject import is_module
from tms_wheelkit.wheel.inventory import Member
from tms_wheelkit.wheel.read import read_members

_LARGEST_SEARCHED = 64 * 2**20


def unbundle(draft: Draft) -> None:
    subject = draft.subject
    sizes = {member.name: member.compressed_size for member in subject.inventory.members}
    drivers = bundled_drivers(subject)
    for file, soname in (drivers | bundled_libraries(subject)).items():
        names = {file.name, subject.own[file].soname or file.name}
        # Python that opens the copy by its path would be left with nothing.
        if (
            file not in drivers
            and names.isdisjoint(subject.needed_names)
            and subject.hints.file_naming(file.name)
        ):
            continue
        supplier = "the driver" if file in drivers else packages_with(subject, soname)[0].name
        draft.remove(
            file.label, f"removed, since {supplier} provides it: saves {human_size(sizes[file.label])}"
        )
        if file not in drivers:
            draft.unbundled.add(soname)
        for name in sorted(names):
            draft.relink(name, soname)


def mend_needed_names(draft: Draft) -> None:
    """Point each DT_NEEDED at a file name that exists, where the linker or an earlier tool left another."""
    subject = draft.subject
    files = [library.file for library in draft.libraries.values()]
    by_soname = {file.elf.soname: file.name for file in reversed(files) if file.elf}
    held = {file.name for file in files}
    for file in files:
        for written in file.elf.needed if file.elf else ():
            # A library without a soname is recorded under the path at which the linker found it.
            if "/" in written and subject.tree.at(expand(written, file, subject.tree) or ""):
                continue
            name = posixpath.basename(written)
            if name not in held and not subject.is_excluded(name):
                name = by_soname.get(name) or catalogue.unmangle(name) or name
            draft.relink(written, name)


def drop_duplicates(draft: Draft) -> None:
    """Of a library's copies in one folder keep the soname's, and any that another file mentions."""
    for copies in identical_libraries(draft.subject.inventory):
        for kept in copies:
            folder, name = posixpath.split(kept.name)
            if kept.name not in draft.libraries or not kept.elf or kept.elf.soname != name:
                continue
            spare = [c for c in copies if c is not kept and posixpath.dirname(c.name) == folder]
            mentioned = _mentioned(draft, copies)
            # If nothing asks for the soname, the library is opened by a name put together at run time.
            in_use = mentioned | draft.subject.needed_names
            for copy in spare if name in in_use else ():
                spare_name = posixpath.basename(copy.name)
                if spare_name not in mentioned and not is_module(copy.name, kept.elf):
                    draft.remove(
                        copy.name, f"removed as a copy of {name}: saves {human_size(copy.compressed_size)}"
                    )
                    draft.relink(spare_name, name)


def _mentioned(draft: Draft, copies: list[Member]) -> set[str]:
    """The copies' names that occur in other members, DT_NEEDED entries aside."""
    inventory = draft.subject.inventory
    names = {posixpath.basename(copy.name) for copy in copies}
    pattern = re.compile(b"(%b)(?![.]?[0-9])" % b"|".join(re.escape(name.encode()) for name in sorted(names)))
    others = [
        member
        for member in inventory.members
        if member not in copies
        and member.size <= _LARGEST_SEARCHED
        and not member.name.startswith(inventory.dist_info)
    ]
    mentioned: set[str] = set()
    for member, data in read_members(inventory, others):
        mentioned |= {found.decode() for found in pattern.findall(data)} - set(
            member.elf.needed if member.elf else ()
        )
    return mentioned
