"""Sound sdists unpack whole; unsafe, cut and oversized ones are refused."""

import errno
import gzip
import io
import os
import random
import stat
import tarfile
import time
import zipfile

import pytest

from tms_wheelkit import sdist
from tms_wheelkit.errors import InputError

pytestmark = pytest.mark.quick
DATE = 1_600_000_000


def entry(name, kind=tarfile.REGTYPE, *, data=b"", target="", mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.linkname, info.mode = kind, len(data), target, mode
    info.mtime = DATE
    return info, data


def tar(*entries, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zipped(*entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for info, data in entries:
            member = zipfile.ZipInfo(info.name, time.gmtime(info.mtime)[:6])
            member.external_attr = (info.mode | (stat.S_IFLNK if info.issym() else stat.S_IFREG)) << 16
            archive.writestr(member, info.linkname or data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@pytest.fixture
def unpack(tmp_path):
    def run(content):
        (tmp_path / "sdist").write_bytes(content)
        (tmp_path / "out").mkdir(exist_ok=True)
        return sdist.unpack(tmp_path / "sdist", tmp_path / "out")

    yield run
    assert {path.name for path in tmp_path.iterdir()} == {"sdist", "out"}


@pytest.mark.parametrize("pack", [tar, zipped, lambda *entries: tar(*entries, compression="xz")])
def test_files_modes_and_links_survive(unpack, pack):
    folder = unpack(
        pack(
            entry("p-1/sub/link", tarfile.SYMTYPE, target="../configure"),
            entry("p-1/configure", data=b"text", mode=0o4755),
        )
    )
    assert folder.name == "p-1" and (folder / "sub/link").read_text() == "text"
    assert stat.S_IMODE((folder / "configure").stat().st_mode) == 0o755


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(("umask", "zone"), [(0o077, "WEST+8"), (0, "EAST-9")])
def test_modes_and_dates_do_not_depend_on_the_umask_or_time_zone(unpack, pack, umask, zone, monkeypatch):
    old = os.umask(umask)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            folder = unpack(pack(entry("p/sub/a", mode=0o600)))
    finally:
        os.umask(old)
        time.tzset()
    modes = [stat.S_IMODE((folder / name).stat().st_mode) for name in ("", "sub", "sub/a")]
    assert modes == [0o755, 0o755, 0o644]
    assert (folder / "sub/a").stat().st_mtime == DATE


def test_hard_links_count_toward_the_size_limit(unpack, monkeypatch):
    monkeypatch.setattr(sdist, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(InputError, match="past the limits"):
        unpack(tar(entry("a", data=b"text"), *(entry(name, tarfile.LNKTYPE, target="a") for name in "bc")))


def test_a_hard_link_and_no_top_folder(unpack):
    folder = unpack(tar(entry("./a", data=b"text"), entry("./b", tarfile.LNKTYPE, target="./a")))
    assert (folder / "b").read_text() == "text"


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize(
    "entries",
    [
        [entry("../escaped")],
        [entry("p/../../escaped")],
        [entry("p/link", tarfile.SYMTYPE, target="../..")],
        [entry("p/link", tarfile.SYMTYPE, target="../.."), entry("p/link/escaped")],
        [entry("p/a", tarfile.SYMTYPE, target=".."), entry("p/b", tarfile.SYMTYPE, target="a/..")],
        [entry("p/a"), entry("p/a/b")],
    ],
)
def test_nothing_leaves_the_folder(unpack, pack, entries):
    with pytest.raises(InputError, match="not safe to unpack"):
        unpack(pack(*entries))


def test_absolute_names_pipes_and_hard_links_out_are_refused(unpack, tmp_path):
    for bad in (
        entry(str(tmp_path / "escaped")),
        entry("p/pipe", tarfile.FIFOTYPE),
        entry("p/link", tarfile.LNKTYPE, target="../sdist"),
    ):
        with pytest.raises(InputError, match="not safe to unpack"):
            unpack(tar(bad))


@pytest.mark.parametrize("pack", [tar, zipped, lambda *entries: tar(*entries, compression="bz2")])
def test_a_cut_or_damaged_archive_is_refused(unpack, pack):
    whole = pack(*(entry(f"p/{n}", data=random.Random(n).randbytes(3000)) for n in range(4)))
    middle = len(whole) // 2
    damaged = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (
        damaged,
        whole[:middle] + whole[middle + 9 :],
        *(whole[:size] for size in (20, middle, len(whole) - 4)),
    ):
        with pytest.raises(InputError, match="cut short or corrupt"):
            unpack(content)


def test_a_fault_of_the_disk_is_not_blamed_on_the_archive(tmp_path):
    (tmp_path / "sdist").write_bytes(zipped(entry("p/name")))
    with pytest.raises(OSError, match="refused"), sdist.open_sdist(tmp_path / "sdist"):
        raise OSError(errno.EINVAL, "refused")


def test_a_zip_member_without_a_name_is_refused(unpack):
    with pytest.raises(InputError, match="a member has no name"):
        unpack(zipped(entry("p/name")).replace(b"p/name", b"\0/name"))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><title>404</title>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"import setuptools", "not an sdist"),
    ],
)
def test_what_is_no_archive_is_named(unpack, content, said):
    with pytest.raises(InputError, match=said):
        unpack(content)


def test_a_huge_member_is_refused_by_its_header(unpack):
    info = tarfile.TarInfo("p/zeros")
    info.size = 1 << 30
    with pytest.raises(InputError, match="past the limits"):
        unpack(gzip.compress(info.tobuf() + bytes(1 << 20)))


def test_too_many_members_are_refused(unpack, monkeypatch):
    monkeypatch.setattr(sdist, "MAX_MEMBERS", 3)
    with pytest.raises(InputError, match="past the limits"):
        unpack(tar(*(entry(f"p/{n}") for n in range(4))))
