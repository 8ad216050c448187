"""Read a wheel into an Inventory, and fetch its members afterwards."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from tms_wheelkit.errors import InputError
from tms_wheelkit.files import atomic_write
from tms_wheelkit.wheel import limits, metadata
from tms_wheelkit.wheel.archive import ZipEntry, read_archive
from tms_wheelkit.wheel.contents import ContentPass, MemberContent
from tms_wheelkit.wheel.inventory import Defect, Inventory, WheelMember
from tms_wheelkit.wheel.limits import FETCH_AGAIN, check_is_file, unreadable
from tms_wheelkit.wheel.names import collision_defects, installed_path, name_defects
from tms_wheelkit.wheel.record import parse_record, record_defects
from tms_wheelkit.wheel.unpack import DamagedError, member_chunks
from tms_wheelkit.wheel.zip_defects import zip_defects

_EXTENSION_MODULE = re.compile(r"\.(?:abi3t?|cpython-\w+-\w+-linux-\w+)\.so$")


def read_wheel(
    path: Path,
    *,
    jobs: int | None = None,
    published_as: Path | None = None,
    known: Mapping[str, WheelMember] | None = None,
    trusted: Container[str] = (),
    hash_file: bool = True,
    refuse: Callable[[Path, Iterable[Defect]], None] | None = None,
) -> Inventory:
    """Read a wheel and return its inventory. Raise InputError if it is unreadable or exceeds a limit.

    `published_as` is the path that a wheel with a temporary name will get. A member with the same name and hash
    as one in `known` takes that one's ELF facts and fatbins. If its name is also in `trusted`, it is not
    inflated at all, since the caller has checked its bytes. `refuse` is called with the defects that are known
    before the members are inflated, and may raise to save that work.
    """
    check_is_file(path)
    final_path = published_as or path
    known = known or {}
    with ContentPass(path, jobs, hash_file=hash_file) as reading:
        archive = read_archive(path)
        files = archive.files
        read_small = partial(_read_small_member, path, files)
        info = metadata.read_dist_info(path, final_path, files, read_small)
        record_name = f"{info.folder}/RECORD"
        record_data = read_small(record_name, limits.MAX_RECORD_SIZE) if record_name in files else None
        record = parse_record(record_name, record_data)
        trusted_contents = {
            name: MemberContent.from_member(member) for name, member in known.items() if name in trusted
        }
        unread = [entry for name, entry in files.items() if name not in trusted_contents]
        # Unless `refuse` needs them first, these checks run while the threads inflate.
        early: Iterable[Defect] = chain(name_defects(archive.entries), zip_defects(archive), info.defects)
        if refuse:
            early = list(early)
            refuse(path, early)
        reading.start(unread, record.other_algorithms(), known)
        defects = list(early)
        digest, contents = reading.finish()
    contents |= trusted_contents
    members = tuple(_make_member(entry, contents[name]) for name, entry in files.items())
    defects += collision_defects(members)
    defects += content_defects(contents)
    if any("linux" in tag.platform for tag in info.file_name.tags):
        defects += non_elf_module_defects(members)
    defects += record_defects(record, files, contents)
    return Inventory(
        path=final_path,
        size=archive.size,
        sha256=digest,
        name=info.file_name.name,
        version=info.file_name.version,
        tags=info.file_name.tags,
        declared_tags=info.declared_tags,
        dist_info=info.folder,
        metadata=info.metadata,
        members=members,
        defects=tuple(dict.fromkeys(defects)),
        archive=replace(archive, path=final_path),
    )


def read_members(inventory: Inventory, members: Iterable[WheelMember]) -> Iterator[tuple[WheelMember, bytes]]:
    """Yield each member with its content. Damaged members are skipped: the inventory has a defect for each."""
    if inventory.installed_in:
        for member in members:
            yield member, b"".join(_member_chunks(inventory, member.name))
        return
    with _opened(inventory.path) as file:
        for member in members:
            if member.sha256:
                entry = inventory.archive.files[member.name]
                yield member, b"".join(_checked_chunks(inventory.path, file, entry))


def search_member(inventory: Inventory, name: str, pattern: re.Pattern[bytes]) -> set[bytes]:
    """Return the matches of a short pattern in a member, without holding the whole member in memory."""
    found: set[bytes] = set()
    tail = b""
    for chunk in _member_chunks(inventory, name):
        text = tail + chunk
        found.update(pattern.findall(text))
        tail = text[-len(pattern.pattern) :]
    return found


def read_dist_info_file(inventory: Inventory, name: str) -> bytes:
    """Return the content of a file in the .dist-info folder. Empty if there is no such file."""
    wanted = [member for member in inventory.members if member.name == f"{inventory.dist_info}/{name}"]
    return b"".join(data for _, data in read_members(inventory, wanted))


def extract_member(inventory: Inventory, member: WheelMember, destination: Path) -> None:
    """Write a member to the file `destination`, whole or not at all. It is executable if the member is."""
    with atomic_write(destination) as unfinished:
        with unfinished.open("wb") as file:
            file.writelines(_member_chunks(inventory, member.name))
        unfinished.chmod(0o755 if member.mode & 0o111 else 0o644)


def _member_chunks(inventory: Inventory, name: str) -> Iterator[bytes]:
    """Yield a member's content, from the wheel or, for an installed package, from site-packages."""
    if inventory.installed_in:
        with _opened(inventory.installed_in / name) as file:
            yield from iter(partial(file.read, 1 << 20), b"")
    else:
        with _opened(inventory.path) as file:
            yield from _checked_chunks(inventory.path, file, inventory.archive.files[name])


def _checked_chunks(path: Path, file: BinaryIO, entry: ZipEntry) -> Iterator[bytes]:
    """Yield a member's content from the open wheel. Raise InputError if the member is damaged."""
    try:
        yield from member_chunks(file, entry)
    except DamagedError as error:
        raise InputError(f"{path}: {entry.name} {error}", fix=FETCH_AGAIN) from None


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and raise any OSError in the block as an InputError."""
    try:
        with path.open("rb", 64 << 10) as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from None


def _read_small_member(path: Path, files: Mapping[str, ZipEntry], name: str, limit: int) -> bytes:
    """Return a member's content. Raise InputError if it is missing or has more than `limit` bytes."""
    if name not in files:
        raise InputError(f"{path} has no {name}, so installers refuse it", fix="build the wheel again")
    if files[name].size > limit:
        raise limits.past_limit(path, f"has a {name} of {files[name].size:,} bytes", f"{limit >> 20} MiB")
    with _opened(path) as file:
        return b"".join(_checked_chunks(path, file, files[name]))


def _make_member(entry: ZipEntry, content: MemberContent) -> WheelMember:
    """Combine a member's ZIP entry with what was learned from its bytes."""
    return WheelMember(
        name=entry.name,
        installed_path=installed_path(entry.name),
        size=entry.size,
        compressed_size=entry.compressed_size,
        mode=entry.mode,
        sha256=content.sha256,
        crc=entry.crc,
        elf=content.elf,
        fatbins=content.fatbins,
    )


def content_defects(contents: Mapping[str, MemberContent]) -> Iterator[Defect]:
    """Yield a defect for each member that cannot be unpacked or has a damaged fatbin, in order of name."""
    faulty = [name for name, content in contents.items() if content.damage or content.fatbin_defect]
    for name in sorted(faulty):
        content = contents[name]
        if content.damage:
            yield Defect(check="archive-format", file=name, message=content.damage, fix=FETCH_AGAIN)
        if content.fatbin_defect:
            fix = "build it again, and check what edits it after linking"
            yield Defect(check="elf-malformed", file=name, message=content.fatbin_defect, fix=fix)


def non_elf_module_defects(members: Iterable[WheelMember]) -> Iterator[Defect]:
    """Yield a defect for each member that is named as an extension module, but is not an ELF file.

    A plain `.so` does not count: it may be a linker script, and matters only if something needs it.
    """
    for member in members:
        if member.elf is not None or not member.sha256:  # an unreadable member has its own defect
            continue
        if member.name.endswith(".so") and _EXTENSION_MODULE.search(member.name):
            problem = "not an ELF file" if member.size else "empty"
            yield Defect(
                check="elf-malformed",
                file=member.name,
                message=f"is named as a Linux extension module, but is {problem}",
                fix="build it again for Linux; if it comes from Git LFS, run git lfs pull first",
            )
