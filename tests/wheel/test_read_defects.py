"""Each fault of an archive or its records, and the healthy wheels that resemble them."""

import base64
import hashlib
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

from tests.support.raw_zip import FULL, compress, raw_zip, zip64_field
from tms_wheelkit.wheel import zip_defects
from tms_wheelkit.wheel.read import read_members, read_wheel

pytestmark = pytest.mark.quick

NAME = "demo-1.0-py3-none-any.whl"
A, TEXT = "demo/a.py", b"answer = 42\n" * 9
PACKED = compress(TEXT, 8)
INFO = "demo-1.0.dist-info"
METADATA = "Metadata-Version: 2.4\nName: demo\nVersion: 1.0\n"
WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# What becomes of the wheel: an error that repair fixes, one that it cannot fix, or a warning.
FIXED, LASTING, WARNING = "fixed", "lasting", "warning"


def hashed(data, algorithm="sha256"):
    digest = base64.urlsafe_b64encode(hashlib.new(algorithm, data).digest())
    return f"{algorithm}={digest.decode().rstrip('=')}"


def members(files=(), *, metadata=METADATA, wheel=WHEEL, info=INFO, rows=(), newline="\n"):
    """`rows` replaces RECORD's hash and size by name; None takes the line out."""
    found = {A: TEXT, **dict(files), f"{info}/METADATA": metadata.encode(), f"{info}/WHEEL": wheel.encode()}
    lines = {name: f"{hashed(data)},{len(data)}" for name, data in found.items() if name[-1] != "/"}
    lines |= {f"{info}/RECORD": ",", **dict(rows)}
    record = "".join(f'"{name}",{rest}{newline}' for name, rest in lines.items() if rest is not None)
    return {**found, f"{info}/RECORD": record.encode()}


def packed(*arguments, **options):
    return raw_zip(members(*arguments, **options))


def changed(**fields):
    return raw_zip(members(), change={A: fields})


def with_file(name, **fields):
    return raw_zip(members({name: b"target"}), change={name: fields})


def saved(folder, data, name=NAME):
    (folder / name).write_bytes(data)
    return folder / name


DESCRIPTOR = b"PK\7\x08" + struct.pack("<III", zlib.crc32(TEXT), len(PACKED), len(TEXT))
SIZES = zip64_field(len(TEXT), len(PACKED))
ORDINARY = {
    "plain": packed(),
    "CRLF": packed(newline="\r\n", metadata=METADATA.replace("\n", "\r\n") + "\r\nRequires-Dist: !\r\n"),
    "folders": packed({"demo/": b"", f"{INFO}/": b"", "demo-1.0.data/": b""}),
    "RECORD first": raw_zip(list(reversed(members().items()))),
    "stored": raw_zip(members(), method=0),
    "no file type": changed(mode=0o644),
    "no mode": changed(mode=0),
    "odd names": packed(dict.fromkeys([".libs/a,b.so", "demo/é 中", "demo/..a..", "demo/A.py"], b"x")),
    "empty file": packed({"demo/empty": b""}),
    "ZIP64 without need": raw_zip(members(), zip64=True),
    "ZIP64 in the local header": changed(local_size=FULL, local_compressed=FULL, local_extra=SIZES),
    "ZIP64 of old zipfile": changed(local_extra=SIZES),
    "ZIP64 offset": changed(central_offset=FULL, central_extra=zip64_field(0)),
    "time stamps": changed(extra=b"UT\5\0\1\0\0\0\0"),
    "archive comment": raw_zip(members(), end={"comment": b"built on Tuesday"}),
    "sha512": packed(rows={A: f"{hashed(TEXT, 'sha512')},{len(TEXT)}"}),
    "blake2b, no size": packed(rows={A: f"{hashed(TEXT, 'blake2b')},"}),
    "signature": packed({f"{INFO}/RECORD.jws": b"{}"}, rows={f"{INFO}/RECORD.jws": None}),
    "licence": packed({f"{INFO}/licenses/a/B": b""}, metadata=METADATA + "License-File: a/B\n"),
    "old licence": packed(metadata=METADATA.replace("2.4", "2.1") + "License-File: LICENSE\n"),
    "vendored dist-info": packed({"demo/_vendor/six-1.0.dist-info/METADATA": b""}),
    "name spelt otherwise": packed(metadata=METADATA.replace("demo", "Demo").replace("1.0", "1.0.0")),
    "one member at 1000 to 1": packed({"demo/zeros": bytes(1 << 20)}),
}
ARCHIVE_FAULTS = {
    "trailing": (packed() + b"junk", "4 bytes of trailing data", FIXED),
    "leading": (b"#!/bin/sh\n" + packed(), "10 bytes of leading data", FIXED),
    "two archives": (packed() + packed(), "leading data", FIXED),
    "gap": (changed(after=b"hidden"), "followed by 6 bytes", FIXED),
    "descriptor": (changed(flags=8, local_crc=0, local_size=0, after=DESCRIPTOR), "data descriptor", FIXED),
    "same twice": (raw_zip([(A, TEXT), *members().items()]), "duplicate name", FIXED),
    "different twice": (raw_zip([(A, b"old"), *members().items()]), "different contents", LASTING),
    "local name": (changed(local_name=b"demo/b.py"), "on its name", FIXED),
    "local size": (changed(local_size=1), "on its sizes", FIXED),
    "local method": (changed(local_method=0), "on its compression method", FIXED),
    "local CRC": (changed(local_crc=1), "on its CRC", FIXED),
    "count": (raw_zip(members(), end={"count": 9}), "states 9 members", FIXED),
    "locator": (raw_zip(members(), zip64=True, end={"locator": 1}), "end records that disagree", FIXED),
    "locator's disk": (raw_zip(members(), zip64=True, end={"disk": 1}), "end records that disagree", FIXED),
    "locator's disks": (raw_zip(members(), zip64=True, end={"disks": 2}), "end records that disagree", FIXED),
    "offset in a local ZIP64 field": (changed(local_extra=zip64_field(1 << 31)), "wrong ZIP64 field", FIXED),
    "stale directory ZIP64 field": (changed(central_extra=zip64_field(7)), "does not call for", FIXED),
    "needless directory ZIP64 field": (changed(central_extra=SIZES), "does not call for", FIXED),
    "spare local ZIP64 value": (changed(local_size=FULL, local_extra=SIZES), "wrong ZIP64 field", FIXED),
    "ZIP64 twice": (changed(local_extra=SIZES * 2), "twice", FIXED),
    "broken extra": (changed(local_extra=b"UT\x09\0a"), "malformed extra", FIXED),
    "second name": (changed(extra=b"up\6\0\1\0\0\0\0b"), "second name", FIXED),
    "member comment": (changed(comment=b"hello"), "comment", FIXED),
    "bzip2": (changed(method=zipfile.ZIP_BZIP2), "bzip2", FIXED),
    "LZMA": (changed(method=zipfile.ZIP_LZMA), "LZMA", FIXED),
    "unmarked UTF-8": (with_file("é", flags=0), "not marked", FIXED),
    "unmarked local UTF-8": (with_file("é", local_flags=0), "not marked", FIXED),
    "strong encryption flag": (changed(flags=0x40), "ZIP features", FIXED),
    "future ZIP version": (changed(version=99), "ZIP features", FIXED),
    "zstd": (changed(method=93), "method 93", LASTING),
    "encrypted": (changed(flags=1), "encrypted", LASTING),
    "CRC": (changed(crc=1), "CRC check", LASTING),
    "bad deflate": (changed(data=b"\xff" * 9), "cannot be inflated", LASTING),
    "cut deflate": (changed(data=PACKED[:-2]), "cut short", LASTING),
    "bytes after deflate": (changed(data=PACKED + b"x"), "stray bytes", LASTING),
    "understated size": (changed(size=5), "more than the 5 bytes", LASTING),
    "overstated size": (changed(size=500), "not the 500", LASTING),
    "parent": (with_file("demo/../../x"), "escapes", LASTING),
    "absolute": (with_file("/etc/x"), "escapes", LASTING),
    "Windows parent": (with_file("..\\x"), "escapes", LASTING),
    "drive": (with_file("C:/x"), "escapes", LASTING),
    "escape from .data": (with_file("demo-1.0.data/scripts/../../../x"), "escapes", LASTING),
    "escaping directory": (packed({"../x/": b""}), "escapes", LASTING),
    "control character": (with_file("demo/a\x1b"), "control character", LASTING),
    "long name": (with_file("x" * 256), "too long", LASTING),
    "linked library": (with_file("demo/libx.so.1", mode=0o120777), "symbolic link", LASTING),
    "linked text": (with_file("demo/README", mode=0o120777), "symbolic link", WARNING),
    "unknown scheme": (with_file("demo-1.0.data/lib/x"), "directory of .data", LASTING),
    "no scheme": (with_file("demo-1.0.data/scripts"), "directory of .data", LASTING),
    "same path": (with_file(f"demo-1.0.data/platlib/{A}"), f"same path as {A}", LASTING),
    "file and directory": (with_file(f"{A}/b"), "both a file and a directory", LASTING),
    "second dist-info": (with_file("a-1.dist-info/METADATA"), "second .dist-info", LASTING),
    "other directory": (packed(info="other-1.0.dist-info"), "project 'other'", LASTING),
    "other directory version": (packed(info="demo-2.dist-info"), "version '2'", LASTING),
    "directory spelt otherwise": (packed(info="Demo-1.0.dist-info"), "not spelt as", WARNING),
    "other name": (packed(metadata=METADATA.replace("demo", "other")), "project 'other'", LASTING),
    "other version": (packed(metadata=METADATA.replace("1.0", "1.1")), "version '1.1'", LASTING),
    "stray line": (packed(metadata=METADATA + "oops\nRequires-Dist: a\n"), "not a field", LASTING),
    "requirement": (packed(metadata=METADATA + "Requires-Dist: a >>1\n"), "'a >>1'", LASTING),
    "URL": (packed(metadata=METADATA + "Requires-Dist: a @ file:///a.whl\n"), "a by URL", LASTING),
    "python": (packed(metadata=METADATA + "Requires-Python: 3.x\n"), "Requires-Python", LASTING),
    "licence": (
        packed(metadata=METADATA + "License-File: LICENSE\n"),
        "licenses/LICENSE is missing",
        LASTING,
    ),
    "wheel version": (packed(wheel=WHEEL.replace("1.0", "2.0")), "Wheel-Version '2.0'", LASTING),
    "tag": (packed(wheel=WHEEL + "Tag: any\n"), "invalid Tag", WARNING),
}
RECORD_FAULTS = {
    "stale": (raw_zip(members() | {A: b"patched"}), "does not match its hash", LASTING),
    "stale sha512": (packed(rows={A: f"{hashed(b'', 'sha512')},"}), "does not match its hash", LASTING),
    "stale md5": (packed(rows={A: f"{hashed(b'', 'md5')},"}), "does not match its hash", LASTING),
    "md5": (packed(rows={A: f"{hashed(TEXT, 'md5')},"}), "sha256 or better", FIXED),
    "unknown algorithm": (packed(rows={A: "rot13=abc,"}), "unknown algorithm", LASTING),
    "hexadecimal": (packed(rows={A: f"sha256={hashlib.sha256(TEXT).hexdigest()},"}), "base64", WARNING),
    "size": (packed(rows={A: f"{hashed(TEXT)},1"}), "size in RECORD is 1", FIXED),
    "no hash": (packed(rows={A: ","}), "no hash", FIXED),
    "two fields": (packed(rows={A: hashed(TEXT)}), "2 fields on line 1", FIXED),
    "unlisted": (packed(rows={A: None}), "not listed", FIXED),
    "lost": (packed(rows={"demo/b.so": f"{hashed(b'')},0"}), "missing from the wheel", LASTING),
    "listed directory": (packed(rows={"demo/": ","}), "is a directory", WARNING),
    "no RECORD": (raw_zip(list(members().items())[:-1]), "is missing", FIXED),
    "binary RECORD": (raw_zip(members() | {f"{INFO}/RECORD": b"\xff"}), "UTF-8", LASTING),
}


def only_defect(path):
    (defect,) = read_wheel(path).defects
    assert defect.fix
    outcome = WARNING if not defect.fatal else FIXED if defect.fixed_by_rewrite else LASTING
    return defect, outcome


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_wheels_have_no_defect(case, tmp_path):
    assert read_wheel(saved(tmp_path, ORDINARY[case])).defects == ()


@pytest.mark.parametrize(
    ("check", "data", "words", "expected"),
    [
        pytest.param(check, *fault, id=case)
        for check, faults in (("archive-format", ARCHIVE_FAULTS), ("record-mismatch", RECORD_FAULTS))
        for case, fault in faults.items()
    ],
)
def test_each_fault_is_one_defect(check, data, words, expected, tmp_path):
    defect, outcome = only_defect(saved(tmp_path, data))
    assert words in defect.message
    assert (defect.check, outcome) == (check, expected)


@pytest.mark.parametrize("case", [*(case for case in ARCHIVE_FAULTS if "ZIP64" in case), "unknown scheme"])
def test_uv_refuses_what_we_say_it_does(case, tmp_path):
    def install(data):
        uv = [
            Path(sys.executable).with_name("uv"),
            "pip",
            "install",
            "--no-config",
            "--no-cache",
            "--offline",
        ]
        where = ["--python", sys.executable, "--target", tmp_path / "site", "--reinstall"]
        return subprocess.run([*uv, *where, saved(tmp_path, data).as_uri()], capture_output=True).returncode

    assert install(ORDINARY["ZIP64 of old zipfile"]) == 0
    assert install(ARCHIVE_FAULTS[case][0]) != 0


def test_overlapping_members(tmp_path):
    data = raw_zip(members({"demo/b.py": TEXT}), change={"demo/b.py": {"central_offset": 0}})
    overlaps = [d for d in read_wheel(saved(tmp_path, data)).defects if "overlaps" in d.message]
    assert [(d.fatal, d.fixed_by_rewrite) for d in overlaps] == [(True, False)]


def test_pypis_ratio_is_for_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(zip_defects, "_PYPI_RATIO_APPLIES_ABOVE", 1 << 20)
    zeros = bytes(2 << 20)
    defect, outcome = only_defect(saved(tmp_path, packed({"demo/zeros": zeros})))
    assert ("ratio over 50" in defect.message, defect.file, outcome) == (True, None, LASTING)
    diluted = raw_zip(members({"demo/zeros": zeros, "b": bytes(50_000)}), change={"b": {"method": 0}})
    assert read_wheel(saved(tmp_path, diluted)).defects == ()


def test_a_local_version_added_to_the_file_name_is_a_warning(tmp_path):
    defects = read_wheel(saved(tmp_path, packed(), NAME.replace("1.0", "1.0+cu130"))).defects
    assert [defect.fatal for defect in defects] == [False, False]


def test_a_damaged_member_does_not_hide_the_others(tmp_path):
    inventory = read_wheel(saved(tmp_path, changed(crc=1)))
    assert [member.name for member, _ in read_members(inventory, inventory.members)] == list(members())[1:]


def test_a_module_that_is_not_an_elf_file(tmp_path):
    modules = ["demo/a.abi3.so", "demo/b.cpython-312-aarch64-linux-gnu.so"]
    data = packed(dict.fromkeys([*modules, "demo/libscript.so"], b"INPUT(libx.so.1)"))
    defects = read_wheel(saved(tmp_path, data, NAME.replace("any", "manylinux_2_28_aarch64"))).defects
    assert [(defect.check, defect.file) for defect in defects] == [
        ("elf-malformed", name) for name in modules
    ]
    assert read_wheel(saved(tmp_path, data, NAME.replace("any", "macosx_11_0_arm64"))).defects == ()
