"""What a rewritten wheel holds, checked by zipfile, `wheel`, pip and uv."""

import hashlib
import os
import random
import struct
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from wheel.wheelfile import WheelFile

from tests.support.binaries import library
from tests.support.rewriting import INFO, PURE, install, repacked, rewritten
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.wheel.inventory import AddedFile
from tms_wheelkit.wheel.read import read_wheel

quick = pytest.mark.quick
FILES = {"demo/__init__.py": "answer = 42\n" * 50, 'demo/naïve, "odd" name.txt': "text", "demo/empty": ""}


def text(size, seed=0):
    rng = random.Random(seed)
    words = [b"%x " % rng.getrandbits(rng.choice([16, 48, 96])) for _ in range(2000)]
    return b"".join(rng.choices(words, k=size // 8))[:size]


def stream_of(wheel, name):
    """A member's compressed bytes."""
    with zipfile.ZipFile(wheel) as archive:
        entry = archive.getinfo(name)
    data = wheel.read_bytes()
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
    return data[start : start + entry.compress_size]


def entries_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {entry.filename: entry for entry in archive.infolist()}


def assert_sound(inventory):
    """Sound for our reader and for `wheel`, which checks RECORD, and a fixed point of rewriting."""
    assert inventory == read_wheel(inventory.path)
    assert not inventory.defects
    with WheelFile(inventory.path) as archive:
        for name in archive.namelist():
            archive.read(name)
    assert rewritten(inventory.path, "again").sha256 == inventory.sha256
    assert [path.name for path in inventory.path.parent.iterdir() if path.is_file()] == [inventory.path.name]


@quick
def test_each_kind_of_change(tmp_path):
    wheel = make_wheel(tmp_path / "with space", {**FILES, "demo/gone": "x", "demo/old": "moved"})
    (tmp_path / "extra").write_bytes(text(1_200_000))
    result = rewritten(
        wheel,
        remove=frozenset({"demo/gone"}),
        write={"demo/__init__.py": b"new", f"{INFO}/sboms/a.json": b"{}", "demo/b": b""},
        add={"demo.libs/extra": AddedFile(tmp_path / "extra")},
        rename={"demo/old": "demo/new", "demo/b": "demo/c"},
    )
    assert_sound(result)
    members, entries = members_of(result.path), entries_of(result.path)
    in_dist_info = [f"{INFO}/{name}" for name in ("METADATA", "WHEEL", "sboms/a.json", "RECORD")]
    assert list(members) == [*FILES, "demo/new", "demo.libs/extra", "demo/c", *in_dist_info]
    assert (members["demo/__init__.py"], members["demo/new"], members["demo/c"]) == (b"new", b"moved", b"")
    assert members["demo.libs/extra"] == (tmp_path / "extra").read_bytes()
    assert [entries[name].external_attr >> 16 for name in ("demo.libs/extra", "demo/c")] == [
        0o100755,
        0o100644,
    ]
    assert {entry.date_time for entry in entries.values()} == {(2024, 1, 1, 0, 0, 0)}


@quick
def test_record_follows_a_renamed_dist_info(tmp_path):
    wheel = make_wheel(tmp_path, FILES)
    rename = {f"{INFO}/{name}": f"Demo-1.0.dist-info/{name}" for name in ("METADATA", "WHEEL")}
    assert list(members_of(rewritten(wheel, rename=rename).path))[-3:] == [
        *rename.values(),
        "Demo-1.0.dist-info/RECORD",
    ]


@quick
def test_untouched_members_keep_their_compressed_bytes_modes_and_times(tmp_path):
    def vary(entry, data):
        if entry.filename == "demo/stored":
            entry.compress_type, entry.external_attr = zipfile.ZIP_STORED, 0o750 << 16
        if entry.filename == "demo/from_windows":
            entry.create_system, entry.external_attr, entry.date_time = 0, 0x20, (1999, 12, 31, 23, 59, 58)
        return data

    files = {f"demo/{name}": text(9000) for name in ("stored", "from_windows", "written_alike")}
    wheel = repacked(make_wheel(tmp_path, files), vary)
    result = rewritten(wheel, write={"demo/written_alike": text(9000)})
    assert_sound(result)
    for name in files:
        assert stream_of(result.path, name) == stream_of(wheel, name)
        for field in ("compress_type", "create_system", "external_attr", "date_time"):
            assert getattr(entries_of(result.path)[name], field) == getattr(entries_of(wheel)[name], field)


def _compressed_with(method):
    return lambda wheel: repacked(wheel, lambda entry, data: setattr(entry, "compress_type", method) or data)


def _unseekable(file):
    return SimpleNamespace(write=file.write, flush=file.flush)


ODDITIES = {
    "bzip2": _compressed_with(zipfile.ZIP_BZIP2),
    "lzma": _compressed_with(zipfile.ZIP_LZMA),
    "descriptors": lambda wheel: repacked(wheel, wrap=_unseekable),
    "comments": lambda wheel: repacked(
        wheel, lambda entry, data: setattr(entry, "comment", b"hello") or data
    ),
    "trailing": lambda wheel: wheel.write_bytes(wheel.read_bytes() + b"trailing"),
    "leading": lambda wheel: wheel.write_bytes(b"#!/bin/sh\n" + wheel.read_bytes()),
    "duplicate": lambda wheel: repacked(wheel, extra=[("demo/empty", "")]),
    "folders": lambda wheel: repacked(wheel, extra=[("demo/", ""), (f"{INFO}/", "")]),
    "signed": lambda wheel: repacked(
        wheel, extra=[(f"{INFO}/RECORD.jws", "{}"), (f"{INFO}/RECORD.p7s", "x")]
    ),
    "no-record": lambda wheel: repacked(
        wheel, lambda entry, data: None if "RECORD" in entry.filename else data
    ),
}


@quick
@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_archive_comes_out_plain(tmp_path, oddity):
    wheel = make_wheel(tmp_path, FILES)
    plain = members_of(wheel)
    ODDITIES[oddity](wheel)
    result = rewritten(wheel)
    assert_sound(result)
    members = members_of(result.path)
    assert members.keys() == plain.keys()
    assert all(members[name] == plain[name] for name in FILES)
    for entry in entries_of(result.path).values():
        assert entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        assert (entry.flag_bits & 8, entry.comment, entry.extra) == (0, b"", b"")


def test_an_edited_library_is_spliced_and_its_facts_are_returned(tmp_path):
    (tmp_path / "bulk").write_bytes(text(8_000_000))
    source = f'__asm__(".section .rodata\\n.incbin \\"{tmp_path}/bulk\\"");'
    built = library("libbig.so", source=source, needs=["libold.so"], runpath="/build")
    wheel = make_wheel(tmp_path, {"demo/libbig.so": built})
    edit = ElfEdit(search_path=("$ORIGIN/../demo.libs",), replace_needed={"libold.so": "libnew.so"})
    added = AddedFile(library("libold.so"), ElfEdit(soname="libnew.so"))

    result = rewritten(wheel, edit={"demo/libbig.so": edit}, add={"demo.libs/libnew.so": added})

    assert_sound(result)
    big, new = (member.elf for member in result.members if member.elf)
    assert (big.runpath, big.needed[0], new.soname) == (edit.search_path, "libnew.so", "libnew.so")
    old_stream = stream_of(wheel, "demo/libbig.so")
    assert old_stream[len(old_stream) // 3 :][:500_000] in stream_of(result.path, "demo/libbig.so")
    assert entries_of(result.path)["demo/libbig.so"].external_attr >> 16 == 0o100755
    assert rewritten(result.path, "twice", edit={"demo/libbig.so": edit}).sha256 == result.sha256


def test_an_edit_that_is_already_true_keeps_the_compressed_bytes(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/lib.so": library(runpath="$ORIGIN")})
    result = rewritten(wheel, edit={"demo/lib.so": ElfEdit(search_path=("$ORIGIN",))})
    assert stream_of(result.path, "demo/lib.so") == stream_of(wheel, "demo/lib.so")


REWRITE = """
import os, sys, pathlib
from tests.support.rewriting import rewritten
from tms_wheelkit.wheel.inventory import AddedFile
wheel, jobs = pathlib.Path(sys.argv[1]), int(sys.argv[2])
os.umask(0o77 if jobs == 1 else 0)
added = {name: AddedFile(wheel.with_name("extra")) for name in {"demo/a", "demo/b", "demo/c"}}
written = {"demo/big": b"new" + wheel.with_name("extra").read_bytes()}
print(rewritten(wheel, str(jobs), jobs, add=added, write=written).sha256)
"""


def test_the_bytes_do_not_depend_on_jobs_time_zone_umask_or_hash_seed(tmp_path, pytestconfig):
    (tmp_path / "extra").write_bytes(text(1_500_000))
    wheel = make_wheel(tmp_path, {"demo/big": tmp_path / "extra"})
    hashes = set()
    for jobs, zone in (("1", "UTC"), ("5", "Asia/Kathmandu")):
        os.utime(tmp_path / "extra", (0, int(jobs) * 10**8))
        env = os.environ | {"TZ": zone, "PYTHONHASHSEED": jobs}
        command = [sys.executable, "-c", REWRITE, wheel, jobs]
        hashes.add(subprocess.check_output(command, env=env, cwd=pytestconfig.rootpath))
    assert len(hashes) == 1


@quick
def test_deflating_gives_the_same_bytes_on_every_machine(tmp_path):
    """If a new zlib-ng, level or piece size changes this hash, users' wheels change too."""
    data = text(700_000) + random.Random(1).randbytes(100_000) + bytes(100_000)
    result = rewritten(make_wheel(tmp_path, {}), write={"demo/data": data})
    assert (
        hashlib.sha256(stream_of(result.path, "demo/data")).hexdigest()[:32]
        == "2a9993cdc397ddd02e2a68101d99b8d2"
    )


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installers_accept_it(tmp_path, installer):
    wheel = make_wheel(tmp_path, {**FILES, "demo/big": text(3_000_000)}, tag=PURE)
    new = b"shifted" + text(3_000_000)
    result = rewritten(wheel, write={"demo/big": new}, add={"demo/tool": AddedFile(wheel)})
    target = install(installer, result.path, tmp_path / "site")
    assert (target / "demo/big").read_bytes() == new
    assert (target / 'demo/naïve, "odd" name.txt').read_text() == "text"
    assert os.access(target / "demo/tool", os.X_OK)
