"""Sound inputs for each fuzzer to start from."""

import io
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

from fuzz.targets import SEPARATOR
from tests.support.binaries import library, program
from tests.support.elf_bytes import fatbin_bytes, with_fatbins
from tests.support.raw_zip import raw_zip
from tests.support.wheels import make_wheel, members_of

_SOURCE = """
#include <dlfcn.h>
__thread int slot __attribute__((tls_model("initial-exec")));
int f(void) { return slot + !dlopen("libcuda.so.1", 1); }
"""
_SMALL = ("-s", "-Wl,-z,max-page-size=4096,-z,noseparate-code,-z,norelro", "-ldl")


def seeds(target: str) -> list[bytes]:
    makers = {"zip": _zips, "dist-info": _dist_infos, "elf": _elves, "fatbin": _fatbins, "sdist": _sdists}
    if target in makers:
        return makers[target]()
    return [file.read_bytes() for file in sorted(Path(__file__).with_name("texts").glob(f"{target}.*"))]


def _sdists() -> list[bytes]:
    archives = []
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
            for name, kind in (("a", tarfile.REGTYPE), ("é", tarfile.LNKTYPE), ("c" * 110, tarfile.SYMTYPE)):
                member = tarfile.TarInfo(f"demo/{name}")
                member.type, member.linkname = kind, "demo/a"
                archive.addfile(member)
        archives.append(buffer.getvalue().rstrip(b"\0") + bytes(1536))
    return [*archives, *_zips()]


def _members() -> dict[str, bytes]:
    files = {"demo/__init__.py": "", "demo-1.0.data/scripts/é": "run " * 20}
    headers = ["Requires-Python: >=3.10", "Provides-Extra: gpu", "License-File: LICENSE"]
    requires = ['cudart[x]>=13,<14; extra == "gpu" and os_name != "nt"']
    with tempfile.TemporaryDirectory() as folder:
        return members_of(make_wheel(folder, files, tag="py3-none-any", headers=headers, requires=requires))


def _zips() -> list[bytes]:
    members = _members()
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    return [*(raw_zip(members, method=method) for method in methods), raw_zip(members, zip64=True)]


def _dist_infos() -> list[bytes]:
    text = SEPARATOR.join(
        _members()[f"demo-1.0.dist-info/{name}"] for name in ("METADATA", "WHEEL", "RECORD")
    )
    return [text, text.replace(b"Version: 2.1", b"Version: 2.4").replace(b"sha256", b"sha512")]


def _elves() -> list[bytes]:
    files = [
        library("libx.so.1", source=_SOURCE, runpath="$ORIGIN", flags=(*_SMALL, "-Wl,--default-symver")),
        library(source=_SOURCE, rpath="/a:", flags=(*_SMALL, "-Wl,--hash-style=sysv"), arch="x86_64"),
        library(source=with_fatbins(_fatbins()[0], _fatbins()[1], linked=True), flags=_SMALL),
        program(flags=_SMALL),
    ]
    return [file.read_bytes() for file in files]


def _fatbins() -> list[bytes]:
    cubins, ptx = fatbin_bytes((2, 90, 0), (2, 100, 0x100000)), fatbin_bytes((1, 80, 0), (8, 80, 0))
    return [cubins + struct.pack("16x") + ptx, ptx]
