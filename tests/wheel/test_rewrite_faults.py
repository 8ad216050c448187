"""Whatever goes wrong, the input stays whole and nothing half-made has a wheel's name."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rewriting import INFO, repacked, rewritten
from tests.support.wheels import make_wheel
from tms_wheelkit import cache
from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.errors import InputError, SettingsError, ToolError
from tms_wheelkit.wheel import rewrite, splice
from tms_wheelkit.wheel.inventory import AddedFile, WheelChanges
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import rewrite_wheel

quick = pytest.mark.quick


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """Afterwards, checks that the wheel is as it was."""
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    path = make_wheel(tmp_path, {"demo/a": "old", "demo/big": random.Random(0).randbytes(600_000)})
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


def leftovers(wheel):
    return [*wheel.parent.glob("out/*"), *cache.section("scratch").iterdir()]


@quick
@pytest.mark.parametrize("changes", [{}, {"write": {"demo/a": b"new"}}, {"remove": frozenset({"demo/a"})}])
def test_a_member_that_fails_its_hash_never_gets_a_fresh_one(tmp_path, changes):
    wheel = make_wheel(tmp_path, {"demo/a": "old"})
    repacked(wheel, lambda entry, data: b"bad" if entry.filename == "demo/a" else data)
    with pytest.raises(InputError, match="demo/a does not match its hash in RECORD"):
        rewritten(wheel, **changes)
    assert not (tmp_path / "out").exists()


@quick
@pytest.mark.parametrize("name", ["../outside", "/etc/absolute", "demo/../../outside"])
def test_a_name_that_escapes_is_refused(wheel, name):
    with pytest.raises(InputError, match="escapes the directory"):
        rewritten(make_wheel(wheel.parent / "other", {name: "x"}))
    with pytest.raises(InputError, match="escapes the directory"):
        rewritten(wheel, rename={"demo/a": name})
    assert not leftovers(wheel)


@quick
@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_the_input_is_not_written_over(wheel, link):
    destination = wheel.parent / "out" / ".." / wheel.name
    (wheel.parent / "out").mkdir()
    if link:
        link(destination := wheel.parent / "out" / wheel.name, wheel)
    with pytest.raises(SettingsError, match="is the input"):
        rewrite_wheel(read_wheel(wheel), WheelChanges(write={"demo/a": b"new"}), destination)


@quick
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rename": {"demo/a": "demo/big"}}, InputError, "would be named demo/big"),
        ({"rename": {"demo/a": f"{INFO}/RECORD"}}, InputError, "would be named .*RECORD"),
        ({"edit": {"demo/absent": ElfEdit()}}, InputError, "has no member demo/absent"),
        ({"edit": {"demo/big": ElfEdit()}}, InputError, "cannot edit demo/big: it is not a shared library"),
        ({"add": {"demo/b": AddedFile(Path("absent.so"))}}, ToolError, r"No such file.*absent\.so"),
    ],
)
def test_changes_that_cannot_be_made(wheel, changes, error, message):
    with pytest.raises(error, match=message):
        rewritten(wheel, **changes)
    assert not leftovers(wheel)


@quick
def test_an_input_that_changed_since_it_was_read_is_refused(tmp_path):
    inventory = read_wheel(make_wheel(tmp_path, {"demo/a": "old"}))
    make_wheel(tmp_path, {"demo/a": "new"})
    with pytest.raises(InputError, match="changed while it was being read"):
        rewrite_wheel(inventory, WheelChanges(), tmp_path / "out" / inventory.path.name)


@quick
def test_wrong_bytes_are_caught_and_an_earlier_output_survives(wheel, monkeypatch):
    earlier = rewritten(wheel)
    real = splice.deflate_piece
    monkeypatch.setattr(
        splice, "deflate_piece", lambda data, *a, **k: real(data.replace(b"new", b"bad"), *a, **k)
    )
    with pytest.raises(ToolError, match="demo/a did not read back"):
        rewritten(wheel, write={"demo/a": b"new"})
    assert leftovers(wheel) == [earlier.path]
    assert read_wheel(earlier.path) == earlier


@quick
def test_a_full_disk_is_named(wheel, monkeypatch):
    real = rewrite.ZipWriter
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr(rewrite, "ZipWriter", lambda file: real(full))
        with pytest.raises(ToolError, match=r"the disk is full .*demo-1\.0"):
            rewritten(wheel, write={"demo/big": b"new"})
    assert not leftovers(wheel)


CHILD = """
import os, pathlib, resource, signal, sys
from tests.support.rewriting import rewritten
from tms_wheelkit.wheel import encode, rewrite, zipwriter
signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background inherits it ignored
wheel = pathlib.Path(sys.argv[1])
def signalling(number):
    return lambda *arguments, **options: os.kill(os.getpid(), number)
{setup}
rewritten(wheel, write={{"demo/big": b"new", "demo/copy": wheel.read_bytes()}})
"""


def run_child(wheel, setup, root):
    command = [sys.executable, "-c", CHILD.format(setup=setup), wheel]
    return subprocess.run(command, cwd=root, env=os.environ, capture_output=True, text=True)


@pytest.mark.parametrize(
    "step", ["encode.splice", "zipwriter.ZipWriter.finish", "rewrite.read_wheel", "pathlib.Path.replace"]
)
def test_a_kill_leaves_no_wheel(wheel, step, pytestconfig):
    done = run_child(wheel, f"{step} = signalling(9)", pytestconfig.rootpath)
    assert done.returncode == -signal.SIGKILL
    assert not list(wheel.parent.glob("*/**/*.whl"))
    assert not rewritten(wheel).defects


def test_ctrl_c_leaves_nothing(wheel, pytestconfig):
    done = run_child(wheel, "zipwriter.ZipWriter.add = signalling(2)", pytestconfig.rootpath)
    assert "KeyboardInterrupt" in done.stderr
    assert not leftovers(wheel)


@pytest.mark.parametrize("limit", [100_000, 600_500])
def test_a_write_that_the_system_refuses_leaves_nothing(wheel, limit, pytestconfig):
    done = run_child(
        wheel, f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))", pytestconfig.rootpath
    )
    assert "ToolError: File too large" in done.stderr
    assert not leftovers(wheel)


@quick
def test_a_copied_member_that_was_written_wrongly_is_caught(wheel, monkeypatch):
    real = rewrite._compressed
    monkeypatch.setattr(
        rewrite,
        "_compressed",
        lambda *a: (p[:-1] + bytes([p[-1] ^ 1]) if len(p) > 1000 else p for p in real(*a)),
    )
    with pytest.raises(ToolError, match="demo/big did not read back"):
        rewritten(wheel)
    assert not leftovers(wheel)
