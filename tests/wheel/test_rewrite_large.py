"""Wheels past the limits of a plain ZIP, and libraries of PyTorch's size."""

import base64
import hashlib
import random
import shutil
import sys
import zipfile

import pytest

from benchmarks.harness import measure
from tests.support.binaries import library
from tests.support.rewriting import INFO, PURE, install, rewritten
from tests.support.wheels import make_wheel, members_of

MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    """pytest would keep gigabytes for three runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def crowded(folder):
    wheel = make_wheel(folder, {f"demo/{n // 1000}/{n}": b"" for n in range(65_540)}, tag=PURE)
    return rewritten(wheel, write={"demo/last": b"last"})


def test_over_65535_members(folder):
    result = crowded(folder)
    assert not result.defects
    with zipfile.ZipFile(result.path) as archive:
        assert len(archive.namelist()) == len(result.members) == 65_544
        assert archive.read("demo/last") == b"last"


@pytest.mark.real
def test_over_65535_members_install(folder):
    wheel = crowded(folder).path
    for installer in ("pip", "uv"):
        target = install(installer, wheel, folder / installer)
        assert len(list(target.glob("demo/*/*"))) == 65_540
        assert (target / "demo/last").read_bytes() == b"last"


def with_stored_member(folder, name, pieces):
    """A wheel whose first member is too large to hold in memory, and that member's hash."""
    members = members_of(path := make_wheel(folder, {"demo/after": "old"}, tag=PURE))
    digest = hashlib.sha256()
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(name, "w", force_zip64=True) as member:
            for piece in pieces:
                member.write(piece)
                digest.update(piece)
        encoded = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=")
        members[f"{INFO}/RECORD"] += b"%s,sha256=%s,%d\n" % (
            name.encode(),
            encoded,
            archive.getinfo(name).file_size,
        )
        for other, data in members.items():
            archive.writestr(other, data)
    return path, digest.digest()


@pytest.mark.real
def test_over_4_gib(folder):
    wheel, digest = with_stored_member(folder, "demo/huge", [random.Random(0).randbytes(MIB)] * 4100)
    result = rewritten(wheel, write={"demo/after": b"new"})
    wheel.unlink()
    assert result.size > 1 << 32
    assert not result.defects
    for installer in ("pip", "uv"):
        target = install(installer, result.path, folder / installer)
        with (target / "demo/huge").open("rb") as file:
            assert hashlib.file_digest(file, "sha256").digest() == digest
        assert (target / "demo/after").read_bytes() == b"new"
        shutil.rmtree(target)


REWRITE = """
import pathlib, sys
from tests.support.rewriting import rewritten
from tms_wheelkit.elf.facts import ElfEdit
edit = ElfEdit(search_path=("$ORIGIN/../nvidia/cu13/lib",))
result = rewritten(pathlib.Path(sys.argv[1]), jobs=16, edit={"demo/a.so": edit, "demo/b.so": edit})
assert [member.elf.runpath for member in result.members if member.elf] == [edit.search_path] * 2
"""


@pytest.mark.real
def test_libraries_of_half_a_gib_are_edited_in_little_memory(folder, pytestconfig):
    with (folder / "bulk").open("wb") as file:
        file.writelines([random.Random(0).randbytes(MIB // 8) + bytes(7 * MIB // 8)] * 512)
    built = library(source=f'__asm__(".section .rodata\\n.incbin \\"{folder}/bulk\\"");')
    wheel = make_wheel(folder, {"demo/a.so": built, "demo/b.so": built})
    run = measure("rewrite", [sys.executable, "-c", REWRITE, wheel], cwd=pytestconfig.rootpath)
    assert run.peak_bytes < 500e6
