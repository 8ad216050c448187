"""Change single fields of a 64-bit ELF file, found with pyelftools; and put made-up fatbins in one."""

import io
import struct

from elftools.elf.elffile import ELFFile

from tms_wheelkit.cuda.gpus import DeviceCode

_PROGRAM_FIELDS = ("type", "flags", "offset", "vaddr", "paddr", "filesz", "memsz", "align")
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
UNUSED_TAG = 0x6FFFFDF8  # DT_CHECKSUM, which the loader ignores


class ElfBytes(bytearray):
    """Each change returns the object itself, so changes chain."""

    def __init__(self, path):
        super().__init__(path.read_bytes())
        self.parsed = ELFFile(io.BytesIO(bytes(self)))

    def put(self, offset, layout, *values):
        struct.pack_into("<" + layout, self, offset, *values)
        return self

    def cut(self, size):
        del self[size:]
        return self

    def without_sections(self):
        return self.put(40, "Q", 0).put(58, "HHH", 0, 0, 0)

    def section(self, name):
        return self.parsed.get_section_by_name(name)["sh_offset"]

    def _header_offsets(self, kind):
        found = [i for i, segment in enumerate(self.parsed.iter_segments()) if segment["p_type"] == kind]
        return [self.parsed["e_phoff"] + index * _PROGRAM_HEADER.size for index in found]

    def segment(self, kind, index=-1, **fields):
        """A field's new value may be a function of its old one."""
        at = self._header_offsets(kind)[index]
        header = dict(zip(_PROGRAM_FIELDS, _PROGRAM_HEADER.unpack_from(self, at), strict=True))
        header |= {name: new(header[name]) if callable(new) else new for name, new in fields.items()}
        _PROGRAM_HEADER.pack_into(self, at, *header.values())
        return self

    def swap_loads(self, first, second):
        a, b = (
            slice(at, at + _PROGRAM_HEADER.size)
            for at in map(self._header_offsets("PT_LOAD").__getitem__, (first, second))
        )
        self[a], self[b] = self[b], self[a]
        return self

    def tag(self, name, value=None):
        """With no value, take the tag out."""
        tags = [tag["d_tag"] for tag in self.parsed.get_section_by_name(".dynamic").iter_tags()]
        at = self.section(".dynamic") + 16 * tags.index(name)
        return self.put(at, "Q", UNUSED_TAG) if value is None else self.put(at + 8, "Q", value)

    def saved(self, path):
        path.write_bytes(self)
        path.chmod(0o755)
        return path


def fatbin_of(text):
    """The facts of one, from words such as "sm_90a compute_90"."""
    kinds = {"sm": "cubin", "compute": "ptx", "lto": "lto"}
    return tuple(
        DeviceCode(kinds[kind], int(number.rstrip("af")), number.lstrip("0123456789"), 1, (9, 0))
        for kind, number in (word.split("_") for word in text.split())
    )


def fatbin_bytes(*entries, payload=b"\1" * 16):
    """One container. Each entry is a kind, an architecture and flags."""
    body = b"".join(
        struct.pack("<HHIQ8xHHI8xQ16x", kind, 0x101, 64, len(payload), 0, 9, sm, flags) + payload
        for kind, sm, flags in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def with_fatbins(finished, relocatable=b"", *, linked=False):
    """C source that puts these bytes in the two fatbin sections. `linked`: the first is a device link."""
    source = "".join(
        f'__attribute__((section("{section}"), used, aligned(8)))\n'
        f"static const unsigned char {name}[] = {{{','.join(map(str, data))}}};\n"
        for name, section, data in (("done", ".nv_fatbin", finished), ("rel", "__nv_relfatbin", relocatable))
        if data
    )
    return source + (
        '__attribute__((section(".nvFatBinSegment"), used))\n'
        "static struct { int magic, version; const void *data, *parts; }\n"
        f"wrapper = {{0x466243b1, {2 if linked else 1}, done, 0}};\n"
    )
