"""Move an ELF file's debug information to a separate file with objcopy, and check the result."""

import hashlib
from dataclasses import replace
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.elf.edit import changes_in_layout
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import SHT_NOBITS, ElfImage, FileSource, MalformedFileError, pieces
from tms_wheelkit.elf.read import read_elf

# objcopy numbers the sections anew, and each symbol names its section by number.
_RENUMBERED = ".dynsym"


def strip_debug_info(path: Path, before: Elf, debug_file: Path, objcopy: Path) -> str | None:
    """Move the debug information of `path` to `debug_file`, and return None. `before` are the file's facts.

    If that cannot be done safely, leave the file as it is and return the reason.
    """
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
        done = process.capture([objcopy, *arguments])
        if done.returncode:
            return f"objcopy failed: {done.stderr.strip().rpartition(': ')[2]}"
    # objcopy lays a file out anew, and can get that wrong for one that patchelf has edited.
    after = read_elf(stripped)
    if (
        after is None
        or replace(after, segments=()) != replace(before, segments=())
        or any(changes_in_layout(before, after))
        or _loaded_contents(stripped) != _loaded_contents(path)
    ):
        return "objcopy would change what is loaded"
    stripped.replace(path)
    return None


def _has_appended_data(path: Path) -> bool:
    """Return whether data follows all that the ELF headers describe, as in a self-extracting program."""
    with path.open("rb") as file:
        image = ElfImage(FileSource(file))
        ends = [image.header.section_offset + len(image.sections) * image.header.section_entry_size]
        ends += [section.offset + section.size for section in image.sections if section.type != SHT_NOBITS]
        ends += [segment.offset + segment.file_size for segment in image.loads]
        return any(piece.strip(b"\0") for piece in pieces(image.source, max(ends), image.source.size))


def _loaded_contents(path: Path) -> dict[int, tuple[bytes, list[tuple[int, int]]]]:
    """Return, by each section's address, a hash of the bytes loaded there and the segments' types and flags."""
    contents = {}
    with path.open("rb") as file:
        image = ElfImage(FileSource(file))
        for name, kind, address, _, size in image.sections:
            if not address or not size or kind == SHT_NOBITS or name == _RENUMBERED:
                continue
            try:
                offset, _ = image.locate(address, name, size)
            except MalformedFileError:
                continue
            digest = hashlib.sha256()
            for piece in pieces(image.source, offset, size):
                digest.update(piece)
            permissions = [
                (each.type, each.flags)
                for each in image.program_headers
                if 0 <= address - each.segment.address < each.segment.memory_size
            ]
            contents[address] = (digest.digest(), sorted(permissions))
    return contents
