"""What is not a readable wheel, or is past a limit, gets an error that names the cause."""

import gzip
import io
import os
import tarfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz import targets
from tests.support.raw_zip import FULL, raw_zip, zip64_field
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.errors import InputError
from tms_wheelkit.wheel import limits
from tms_wheelkit.wheel.read import read_wheel

pytestmark = pytest.mark.quick
METADATA, WHEEL = "demo-1.0.dist-info/METADATA", "demo-1.0.dist-info/WHEEL"


def tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("demo-1.0/PKG-INFO"))
    return buffer.getvalue()


def without(members, name):
    return raw_zip({key: value for key, value in members.items() if key != name})


def claiming(members, size):
    return raw_zip(members, change={"a": {"central_size": FULL, "central_extra": zip64_field(size)}})


CASES = {
    "is empty": lambda _: b"",
    "HTML page": lambda _: b"\n<!DOCTYPE html><title>404</title>",
    "XML": lambda _: b'<?xml version="1.0"?><Error>AccessDenied</Error>',
    "JSON": lambda _: b'{"message": "Not Found"}',
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "compressed file such as an sdist": lambda _: gzip.compress(tar()),
    "tar archive": lambda _: tar(),
    "not a ZIP archive.*Not Found": lambda _: b"404: Not Found",
    "cut short": lambda m: raw_zip(m)[:-30],
    "directory is not where": lambda m: raw_zip(m)[40:],
    "record 2 of its directory": lambda m: raw_zip(m).replace(b"aPK\1\2", b"aXXXX"),
    "'a' is not where": lambda m: raw_zip(m, change={"a": {"offset": 3}}),
    "ZIP64 field of 'a'": lambda m: raw_zip(m, change={"a": {"size": FULL}}),
    "more bytes than the file has": lambda m: raw_zip(m, change={"a": {"compressed": 1 << 30}}),
    "no .dist-info directory": lambda _: raw_zip({}),
    "holds wheels": lambda m: raw_zip({"demo-1.0-py3-none-any.whl": raw_zip(m)}, method=0),
    "sdist or egg": lambda _: raw_zip({"demo-1.0/PKG-INFO": b""}),
    f"has no {METADATA}": lambda m: without(m, METADATA),
    f"has no {WHEEL}": lambda m: without(m, WHEEL),
    "METADATA is not UTF-8": lambda m: raw_zip(m | {METADATA: b"\xff\xfe"}),
    "METADATA cannot be parsed": lambda m: raw_zip(m | {METADATA: b"just some words"}),
    "no Version field": lambda m: raw_zip(m | {METADATA: b"Metadata-Version: 2.1\nName: demo\n"}),
    "METADATA is corrupt": lambda m: raw_zip(m, change={METADATA: {"crc": 0}}),
    "limit of 64 GiB": lambda m: claiming(m, 1 << 50),
    "ratio of .*, over the limit of 100": lambda m: claiming(m, 7 << 30),
    "limit of 250,000": lambda m: raw_zip(m, zip64=True, end={"count": 10**9}),
    "limit of 2 MiB": lambda m: raw_zip(m | {METADATA: b"Requires-Dist: a\n" * 130_000}),
    "limit of 16 MiB": lambda m: raw_zip(m, change={METADATA: {"size": 17 << 20}}),
}


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path, {"a": "text " * 9}, tag="py3-none-any")


def assert_refused(path, words):
    with pytest.raises(InputError, match=words) as caught:
        read_wheel(path)
    assert str(path) in caught.value.message
    assert caught.value.fix


@pytest.mark.parametrize("words", CASES)
def test_the_cause_is_named(words, wheel):
    wheel.write_bytes(CASES[words](members_of(wheel)))
    assert_refused(wheel, words)


def test_paths_that_are_not_wheels(wheel, tmp_path):
    os.mkfifo(tmp_path / "pipe.whl")
    assert_refused(tmp_path / "pipe.whl", "a pipe")
    assert_refused(tmp_path, "a directory")
    assert_refused(tmp_path / "absent.whl", "does not exist")
    for name in ("demo.whl", "demo-one-py3-none-any.whl", "demo-1.0-py3-none-any.zip"):
        wheel = wheel.rename(tmp_path / name)
        assert_refused(wheel, "wheel's file name")


def test_members_are_counted_when_the_stated_count_lies(wheel, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 3)
    wheel.write_bytes(raw_zip(members_of(wheel), end={"count": 1}))
    assert_refused(wheel, "over the limit of 3")


@pytest.mark.parametrize("method", [8, 12])
def test_a_member_is_not_inflated_past_its_stated_size(wheel, method):
    lie = {"a": {"size": 45, "method": method}}
    wheel.write_bytes(raw_zip(members_of(wheel) | {"a": bytes(32 << 20)}, change=lie))
    tracemalloc.start()
    try:
        defects = read_wheel(wheel, jobs=1).defects
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "more than the 45 bytes" in defects[-1].message
    assert peak < 16 << 20


@settings(max_examples=150)
@given(edits=st.lists(st.tuples(st.integers(0, 1000), st.binary(min_size=1, max_size=8)), max_size=3))
def test_damage_anywhere_is_reported_or_harmless(wheel, edits):
    data = bytearray(raw_zip(members_of(wheel), zip64=True))
    for at, new in edits:
        data[at : at + len(new)] = new
    targets.zip_file(bytes(data))
