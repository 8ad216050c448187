"""Write ZIP files field by field, so that a test can get any one field wrong."""

import io
import struct
import zipfile
import zlib

FULL = 0xFFFFFFFF


def raw_zip(members, *, method=8, zip64=False, change=None, end=None):
    """`members` is a dict or pairs. `change` maps a name to fields to replace, in both of its headers or,
    with the prefix `local_` or `central_`, in one. `end` replaces fields of the end records.
    """
    pairs = list(members.items() if isinstance(members, dict) else members)
    body, directory = io.BytesIO(), io.BytesIO()
    for name, content in pairs:
        changed = (change or {}).get(name, {})
        data = changed.get("data", compress(content, changed.get("method", method)))
        fields = {
            "name": name.encode(), "version": 45, "flags": 0 if name.isascii() else 0x800, "method": method,
            "crc": zlib.crc32(content), "compressed": len(data), "size": len(content), "extra": b"",
            "comment": b"", "mode": 0o100644, "offset": body.tell(),
        }  # fmt: skip
        if zip64:
            fields |= {"compressed": FULL, "size": FULL, "extra": zip64_field(len(content), len(data))}
        local, central = (
            fields | changed | {key.removeprefix(side): value for key, value in changed.items()}
            for side in ("local_", "central_")
        )
        body.write(
            b"PK\3\4" + _shared(local) + local["name"] + local["extra"] + data + changed.get("after", b"")
        )
        rest = struct.pack("<HHHII", len(central["comment"]), 0, 0, central["mode"] << 16, central["offset"])
        directory.write(b"PK\1\2\x2d\3" + _shared(central) + rest)
        directory.write(central["name"] + central["extra"] + central["comment"])
    totals = {"count": len(pairs), "size": directory.tell(), "offset": body.tell(), "comment": b""}
    totals["locator"] = body.tell() + directory.tell()
    ends = _ends(totals | (end or {}), zip64 or len(pairs) > 0xFFFF)
    return body.getvalue() + directory.getvalue() + ends


def zip64_field(*values):
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values)


def compress(content, method):
    if method == zipfile.ZIP_DEFLATED:
        return zlib.compress(content, wbits=-15)
    if method not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        return content
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        archive.writestr("x", content)
        return buffer.getvalue()[31 : 31 + archive.getinfo("x").compress_size]


def _shared(fields):
    numbers = [fields[key] for key in ("version", "flags", "method", "crc", "compressed", "size")]
    return struct.pack(
        "<HHH2xHIIIHH", *numbers[:3], 0x21, *numbers[3:], len(fields["name"]), len(fields["extra"])
    )


def _ends(totals, zip64):
    count, size, offset, comment = (totals[key] for key in ("count", "size", "offset", "comment"))
    ends = b""
    if zip64:
        ends = struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, 45, 45, count, count, size, offset)
        ends += struct.pack(
            "<4sIQI", b"PK\6\7", totals.get("disk", 0), totals["locator"], totals.get("disks", 1)
        )
    count = min(count, 0xFFFF)
    return ends + struct.pack("<4s4xHHIIH", b"PK\5\6", count, count, size, offset, len(comment)) + comment
