"""Pack small wheels with the standard library, independently of the code under test."""

import base64
import hashlib
import zipfile
from pathlib import Path

AARCH64 = "cp312-cp312-manylinux_2_28_aarch64"
X86_64 = "cp312-cp312-manylinux_2_28_x86_64"


def make_wheel(
    folder,
    files,
    *,
    name="demo",
    version="1.0",
    tag=AARCH64,
    requires=(),
    headers=(),
    wheel_tag=None,
    standard="2.1",
):
    """`files` maps member names to bytes, text, or the Path of a file. `headers` are more METADATA lines."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: {standard}", f"Name: {name}", f"Version: {version}", *headers]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    pythons, abis, platforms = (part.split(".") for part in (wheel_tag or tag).split("-"))
    tags = "".join(f"Tag: {p}-{a}-{plat}\n" for p in pythons for a in abis for plat in platforms)
    members = {member: _content(value) for member, value in files.items()}
    members[f"{stem}.dist-info/METADATA"] = _content("\n".join(metadata) + "\n\nA test wheel.\n")
    members[f"{stem}.dist-info/WHEEL"] = _content(
        f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: false\n{tags}"
    )
    record = "".join(f"{member},sha256={_digest(data)},{len(data)}\n" for member, data in members.items())
    members[f"{stem}.dist-info/RECORD"] = _content(f"{record}{stem}.dist-info/RECORD,,\n")

    path = Path(folder) / f"{stem}-{tag}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            entry = zipfile.ZipInfo(member, (2024, 1, 1, 0, 0, 0))
            entry.external_attr = (0o100755 if data.startswith(b"\x7fELF") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def members_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _content(value):
    return (
        value.read_bytes() if isinstance(value, Path) else value.encode() if isinstance(value, str) else value
    )


def _digest(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def with_modes(wheel, modes, others=0o100644):
    members = members_of(wheel)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = modes.get(name, others) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel
