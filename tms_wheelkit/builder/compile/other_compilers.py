"""Find code in a wheel from a compiler that the driver does not wrap, and that may have obeyed -march=native."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from tms_wheelkit.elf.image import ACCELERATORS, MAGIC, ElfImage, FileSource, MalformedFileError

_LINKER = re.compile(r"Linker: |mold ")


def find_other_compilers(wheel: Path, samples: Iterable[Path]) -> tuple[str, ...]:
    """Return the compilers that a wheel's binaries name, apart from those that the `samples` name.

    The samples are start files, such as crt1.o, of the gcc that the driver wraps and of its glibc.
    """
    names: set[str] = set()
    # A wheel that cannot be read is reported later, by repair.
    with suppress(BadZipFile, zlib.error, NotImplementedError), ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                if stream.peek(len(MAGIC)).startswith(MAGIC):  # type: ignore[attr-defined]
                    with tempfile.TemporaryFile(dir=wheel.parent) as copy:
                        shutil.copyfileobj(stream, copy)
                        names |= _compilers_of(copy)
    for sample in samples:
        with sample.open("rb") as file:
            names -= _compilers_of(file)
    return tuple(sorted(names))


def _compilers_of(file: IO[bytes]) -> set[str]:
    """Return the names that compilers have left in an ELF file's .comment section. Device code has none."""
    comments = []
    with suppress(MalformedFileError):
        image = ElfImage(FileSource(file))
        for section in image.sections:
            if section.name == ".comment" and image.header.machine not in ACCELERATORS:
                comments += image.source.read(section.offset, section.size).decode("latin-1").split("\0")
    return {comment for comment in comments if comment and not _LINKER.match(comment)}
