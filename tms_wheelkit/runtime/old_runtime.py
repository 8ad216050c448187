"""Make a new gcc's output run on the libstdc++ and libgcc_s of manylinux_2_28.

Programs link to the old shared library, and take only what it lacks from a hidden static archive. Whatever
gcc 8's shared libstdc++ has comes from it alone, so that streams, locales and exceptions have one state in a process.
"""

import struct
from collections.abc import Iterator, Set
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.runtime.host import clean_environment

_START_ARCHIVE = "libstdc++_start.a"
_NONSHARED_ARCHIVE = "libstdc++_nonshared.a"
HIDDEN_ARCHIVES = (_START_ARCHIVE, _NONSHARED_ARCHIVE)
_FIX = "run tms-wheelkit cache clean, and try again"
# From gcc 13 on, <iostream> leaves it to the library to initialise std::cout, which the old library does not do.
_START_STREAMS = """
#include <ios>
namespace std { __attribute__((visibility("hidden"))) void ios_base_library_init() {} }
static std::ios_base::Init streams __attribute__((init_priority(101)));
"""
_AR_HEADER_SIZE = 60
_ELF_HEADER = struct.Struct("<40xQ12xH")  # e_shoff, e_shnum
_SECTION = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_SYMBOL = struct.Struct("<IBBHQQ")  # st_name, st_info, st_other, st_shndx, st_value, st_size
_SHT_SYMTAB = 2
_STB_LOCAL = 0
_STB_GLOBAL = 1


def write_link_folder(folder: Path, old_library: Path, tools: Path) -> None:
    """Create the first -L directory, so that -lstdc++ and -lgcc_s link the old libraries and static additions.

    `old_library` is the old libstdc++.so.6. `tools` holds g++ and binutils under their plain names.
    """
    folder.mkdir()
    _write_start_archive(folder / _START_ARCHIVE, tools)
    _write_nonshared_archive(folder / _NONSHARED_ARCHIVE, old_library, tools)
    (folder / old_library.name).symlink_to(old_library)
    (folder / "libstdc++.so").write_text(
        f"GROUP ( {old_library.name} {_START_ARCHIVE} {_NONSHARED_ARCHIVE} )\n"
    )
    # libgcc.a comes first, since the old libgcc_s lacks the helpers for half floats. It holds no unwinder.
    (folder / "libgcc_s.so").write_text("GROUP ( -lgcc libgcc_s.so.1 )\n")


def _write_start_archive(path: Path, tools: Path) -> None:
    """Write the static archive that initialises the standard streams."""
    source = path.with_name("start.cpp")
    compiled = path.with_name("start.o")
    source.write_text(_START_STREAMS)
    process.run(
        [tools / "g++", "-O2", "-fPIC", "-c", source, "-o", compiled], fix=_FIX, env=clean_environment()
    )
    process.run([tools / "ar", "rcs", path, compiled], fix=_FIX)


def _write_nonshared_archive(path: Path, old_library: Path, tools: Path) -> None:
    """Write a copy of the new libstdc++.a that defines only what the old shared library lacks."""
    new_archive = process.run(
        [tools / "g++", "-print-file-name=libstdc++.a"], fix=_FIX, env=clean_environment()
    )
    # Its debug information would add megabytes to every library that takes a function from it.
    process.run([tools / "strip", "--strip-debug", "-o", path, new_archive.strip()], fix=_FIX)
    archive = bytearray(path.read_bytes())
    exported = _exported_symbols(old_library, tools)
    for start in _object_offsets(archive):
        _undefine_symbols(archive, start, exported)
    path.write_bytes(archive)
    process.run([tools / "ranlib", path], fix=_FIX)


def _exported_symbols(library: Path, tools: Path) -> set[bytes]:
    """Return the symbols that a shared library defines, without their default versions."""
    listing = process.run([tools / "nm", "-D", "--defined-only", "--just-symbols", library], fix=_FIX)
    return {line.partition("@@")[0].encode() for line in listing.splitlines()}


def _object_offsets(archive: bytearray) -> Iterator[int]:
    """Yield the offset of each object file in an `ar` archive."""
    header = len(b"!<arch>\n")
    while header < len(archive):
        start = header + _AR_HEADER_SIZE
        size = int(archive[header + 48 : header + 58])  # the header has it in decimal digits
        if archive.startswith(b"\x7fELF", start):
            yield start
        header = start + size + size % 2  # members are padded to an even size


def _undefine_symbols(archive: bytearray, start: int, exported: Set[bytes]) -> None:
    """In the object file at `start`, turn each definition of an `exported` symbol into a reference to it.

    An object that is linked for one new function would otherwise bring second copies of state that must exist only
    once, such as the ids of locale facets.
    """
    section_table, count = _ELF_HEADER.unpack_from(archive, start)
    sections = [
        _SECTION.unpack_from(archive, start + section_table + n * _SECTION.size) for n in range(count)
    ]
    for section_type, offset, size, link in sections:
        if section_type != _SHT_SYMTAB:
            continue
        _, strings_offset, _, _ = sections[link]
        for position in range(start + offset, start + offset + size, _SYMBOL.size):
            name_offset, info, visibility, section_index, _, _ = _SYMBOL.unpack_from(archive, position)
            binding, symbol_type = info >> 4, info & 0xF
            is_public_definition = section_index and binding != _STB_LOCAL and not visibility
            name_start = start + strings_offset + name_offset
            name = bytes(archive[name_start : archive.index(0, name_start)])
            if is_public_definition and name in exported:
                _SYMBOL.pack_into(archive, position, name_offset, _STB_GLOBAL << 4 | symbol_type, 0, 0, 0, 0)
