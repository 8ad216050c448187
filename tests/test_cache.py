import os
import subprocess
import sys
import time

import pytest

from tests.support.cli import call_cli
from tms_wheelkit import cache

pytestmark = pytest.mark.quick
FILLS = """
import sys, time
from tms_wheelkit import cache
def fill(folder):
    (folder / "half").write_text("x")
    print("filling", flush=True)
    sys.stdin.read()
    (folder / "whole").write_text("x")
with cache.in_use(), cache.scratch("work"):
    cache.part("toolchain", "one", (), fill)
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "my cache"))


def filling():
    return subprocess.Popen(
        [sys.executable, "-c", FILLS], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_a_killed_run_leaves_nothing_that_counts(monkeypatch):
    with filling() as child:
        assert child.stdout.readline() == "filling\n"
        monkeypatch.setattr(cache, "_ABANDONED_AFTER_SECONDS", -1)
        with cache.scratch("other"):
            assert len(list(cache.section("scratch").iterdir())) == 2
        child.kill()
    folder = cache.part("toolchain", "one", (), lambda folder: (folder / "fresh").touch())
    assert {path.name for path in folder.glob("[!.]*")} == {"fresh"}
    with cache.scratch("other") as only:
        assert list(cache.section("scratch").iterdir()) == [only]


def test_two_runs_at_once_fill_an_entry_once():
    with filling() as first:
        first.stdout.readline()
        with filling() as second:
            first.communicate("")
            assert second.communicate("")[0] == ""
    assert (first.returncode, second.returncode) == (0, 0)


def test_clean_waits_for_no_run_and_spares_what_is_not_ours():
    with filling() as child:
        child.stdout.readline()
        assert "another run is using the cache" in call_cli("cache", "clean").stderr
        child.communicate("")
    (cache.location() / "notes.txt").write_text("mine")
    assert "toolchain" in call_cli("cache", "info").stdout
    assert "Freed 1" in call_cli("cache", "clean").stdout
    assert (cache.sizes(), (cache.location() / "notes.txt").read_text()) == ({}, "mine")


def test_a_cache_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "file" / "cache"))
    result = call_cli("verify", "any.whl")
    assert (result.returncode, "set TMS_WHEELKIT_CACHE_DIR to a writable directory" in result.stderr) == (
        3,
        True,
    )


def part(name="one", inputs=(), **options):
    """The part, and whether it had to be made."""
    made = []

    def fill(folder):
        made.append(folder)
        (folder / "bin").mkdir()
        (folder / "bin/tool").write_text("good")
        (folder / "bin/tool").chmod(0o755)
        os.utime(folder / "bin/tool", (1e9, 1e9))
        (folder / "link").symlink_to("bin/tool")

    with cache.in_use():
        return cache.part("toolchain", name, inputs, fill, **options), bool(made)


@pytest.mark.parametrize(
    "damage",
    [
        ": > bin/tool",
        "printf evil > bin/tool",
        "rm bin/tool",
        "rm -r bin",
        "chmod -x bin/tool",
        "touch bin/added",
        "ln -sf elsewhere link",
        ": > .manifest",
        "echo '[1]' > .manifest",
    ],
)
def test_a_damaged_part_is_made_again(damage):
    folder, _ = part()
    sound = cache.listing(folder)
    assert part() == (folder, False)
    subprocess.run(damage, shell=True, cwd=folder, check=True)
    assert part() == (folder, True) and cache.listing(folder) == sound


def test_a_part_is_named_by_its_inputs():
    assert len({part(inputs=inputs)[0] for inputs in ("a", "b", "a")}) == 2


def test_a_move_drops_only_the_parts_that_record_their_place(tmp_path, monkeypatch):
    names = [part("bound")[0].name, part("unused")[0].name, part("free", movable=True)[0].name]
    cache.location().rename(tmp_path / "moved")
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "moved"))
    assert (part("bound")[1], part("free", movable=True)[1]) == (True, False)
    assert {path.name for path in cache.section("toolchain").iterdir() if path.is_dir()} == {
        names[0],
        names[2],
    }


def test_clean_removes_only_what_the_tool_made_and_no_undelivered_wheel():
    part()
    foreign = [cache.location() / "v2/logs/mine.log", cache.section("logs").parent / "mine/data.csv"]
    kept = cache.section("rejected") / "tmp1" / "demo-1.0-py3-none-any.whl"
    for file in (*foreign, kept):
        file.parent.mkdir(parents=True)
        file.write_text("x")
    assert f"Kept {kept}" in call_cli("cache", "clean").stdout
    assert all(file.exists() for file in (*foreign, kept)) and cache.sizes() == {"rejected": 1}


def test_clean_older_than_frees_only_what_was_not_used():
    (unused, _), (used, _) = part("unused"), part("used")
    old, new = cache.section("compiled") / "old", cache.section("compiled") / "new"
    old.write_text("x")
    new.write_text("x")
    for path in (unused, used, old):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    part("used")
    assert call_cli("cache", "clean", "--older-than", "5w").returncode == 0 and unused.exists()
    assert call_cli("cache", "clean", "--older-than", "30d").returncode == 0
    assert [path.exists() for path in (unused, old, new)] == [False, False, True] and part("used") == (
        used,
        False,
    )


@pytest.mark.parametrize("age", ["30", "-1d", "", "soon", "1y"])
def test_an_age_that_is_none_is_refused_and_nothing_is_removed(age):
    folder, _ = part()
    result = call_cli("cache", "clean", f"--older-than={age}")
    assert (result.returncode, "such as 30d" in result.stderr, folder.exists()) == (2, True, True)
