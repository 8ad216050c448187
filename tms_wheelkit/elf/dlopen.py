"""The NVIDIA libraries that a file may open at run time, judged by its read-only strings."""

import re
from collections.abc import Iterator

from tms_wheelkit.elf.dynamic import Dynamic, Tag
from tms_wheelkit.elf.image import PF_W, PT_LOAD, SHT_NOBITS
from tms_wheelkit.elf.source import pieces

# A bare "cu" or "nv" would take in libcurl, libcups and libnvme.
_NAME = re.compile(
    rb"lib(?:cu(?:blas|da|densitymat|dla|dnn|dss|fft|file|inj|obj|pti|rand|solver|sparse|statevec|tensor)"
    rb"|nv(?!me|im|ram)|nccl|npp)[\w-]{0,64}\.so((?:\.\d{1,9}){0,4})\0"
)
_OVERLAP = 256  # more than the longest match


def dlopen_names(dynamic: Dynamic) -> frozenset[str]:
    names = set()
    for offset, size in _string_ranges(dynamic):
        for number, piece in enumerate(pieces(dynamic.image.source, offset, size, _OVERLAP)):
            for match in _NAME.finditer(piece):
                was_seen = number > 0 and match.end() <= _OVERLAP
                if not was_seen and _stands_alone(match):
                    names.add(match[0][:-1].decode())
    return frozenset(names)


def _stands_alone(match: re.Match[bytes]) -> bool:
    before = match.string[max(match.start() - 1, 0) : match.start()]
    if not b" " <= before <= b"~":
        return True
    # Linkers store a string that ends another only once, so "cannot open libcuda.so.1" may be both a
    # message and the name. Without a version, such an ending is nearly always just prose or a path.
    return bool(match[1]) and not before.isalnum()


def _string_ranges(dynamic: Dynamic) -> Iterator[tuple[int, int]]:
    """File ranges in rising order that do not overlap."""
    image = dynamic.image
    ranges = [
        (section.offset, section.offset + section.size)
        for section in image.sections
        if section.name.startswith((".rodata", ".lrodata")) and section.type != SHT_NOBITS
    ]
    if not image.sections:
        # The dynamic string table names what is linked, not what is opened.
        names_start, _ = image.locate(dynamic.tags[Tag.STRTAB], "string table")
        names_end = names_start + dynamic.tags.get(Tag.STRSZ, 0)
        for kind, flags, load in image.program_headers:
            if kind == PT_LOAD and not flags & PF_W:
                end = load.offset + load.file_size
                ranges += [(load.offset, min(end, names_start)), (max(load.offset, names_end), end)]
    done = 0
    for start, end in sorted(ranges):
        if end > (start := max(start, done)):
            yield start, end - start
            done = end
