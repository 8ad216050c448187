"""Moving a file's debug information to a file of its own with objcopy, and checking what came of it."""

import hashlib
from dataclasses import replace
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.elf.edit import changes_in_layout
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import SHT_NOBITS, FileSource, Image, MalformedError, pieces
from tms_wheelkit.elf.read import read_elf

# objcopy numbers the sections anew, and each symbol names its section by number.
_RENUMBERED = ".dynsym"


def strip(path: Path, before: Elf, debug_file: Path, objcopy: Path) -> str | None:
    """Edit a scratch copy in place. If that cannot be done safely, leave it as it is and return the reason."""
    if _has_appended_data(path):
        return "data follows its last section, and objcopy would drop that"
    stripped = path.with_name(f"{path.name}.stripped")
    debug_file.parent.mkdir(parents=True, exist_ok=True)
    calls: tuple[list[str | Path], ...] = (
        ["--only-keep-debug", path, debug_file],
        [
            "--strip-debug",
            f"--add-gnu-debuglink={debug_file}",
            "--remove-section=.gnu_debuglink",
            path,
            stripped,
        ],
    )
    for arguments in calls:
        if (done := process.capture([objcopy, *arguments])).returncode:
            return f"objcopy failed: {done.stderr.strip().rpartition(': ')[2]}"
    # objcopy lays a file out anew, and can get that wrong for one that patchelf has edited.
    after = read_elf(stripped)
    if (
        after is None
        or replace(after, segments=()) != replace(before, segments=())
        or any(changes_in_layout(before, after))
        or _loaded(stripped) != _loaded(path)
    ):
        return "objcopy would change what is loaded"
    stripped.replace(path)
    return None


def _has_appended_data(path: Path) -> bool:
    """As a self-extracting program has."""
    with path.open("rb") as file:
        image = Image(FileSource(file))
        header = image.header
        ends = (
            header.section_offset + len(image.sections) * header.section_entry_size,
            *(each.offset + each.size for each in image.sections if each.type != SHT_NOBITS),
            *(each.offset + each.file_size for each in image.loads),
        )
        return any(piece.strip(b"\0") for piece in pieces(image.source, max(ends), image.source.size))


def _loaded(path: Path) -> object:
    """What the loader maps at each section's address, and with which rights."""
    contents = {}
    with path.open("rb") as file:
        image = Image(FileSource(file))
        for name, kind, address, _, size in image.sections:
            if address and size and kind != SHT_NOBITS and name != _RENUMBERED:
                try:
                    offset, _ = image.locate(address, name, size)
                except MalformedError:
                    continue
                digest = hashlib.sha256()
                for piece in pieces(image.source, offset, size):
                    digest.update(piece)
                rights = [
                    (each.type, each.flags)
                    for each in image.program_headers
                    if 0 <= address - each.segment.address < each.segment.memory_size
                ]
                contents[address] = (digest.digest(), sorted(rights))
    return contents
