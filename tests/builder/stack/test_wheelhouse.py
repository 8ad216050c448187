"""The directory that `build -r` leaves. pip is asked whether it installs."""

import errno
from pathlib import Path

import pytest

from tests.support.cli import call_cli
from tests.support.environments import PURE, binary
from tests.support.projects import snapshot
from tests.support.stacks import SPARK, fill, installed_by_pip

pytestmark = pytest.mark.usefixtures("usual_cache")
LOCKED = Path("wheelhouse/locked.txt")


@pytest.fixture
def run(index):
    for version in ("1.0", "2.0"):
        index.wheel("one", version, tag=PURE)
    return lambda text, *more, **options: fill(text, *SPARK, "--index-url", index.url, *more, **options)


def wheels():
    return sorted(path.name.rsplit("-", 3)[0] for path in LOCKED.parent.glob("*.whl"))


def test_pip_installs_it_and_a_second_run_changes_and_loads_nothing(index, run):
    binary(index, "kernels", gpus=[120], requires=['one; extra == "more"'], headers=["Provides-Extra: more"])
    jit = {"jit/__init__.py": "COMPILER = 'nvcc'", "jit/kernel.cu": "__global__ void k() {}"}
    index.wheel("jit", files=jit, tag=PURE, requires=["kernels[more]"])
    binary(index, "viewer", needs=["libxcb.so.1"])
    report = run("jit\nviewer")
    assert installed_by_pip(report) == report["versions"] and len(report["versions"]) == 4
    before = snapshot(LOCKED.parent)
    again = call_cli("build", "-r", "requirements.txt", *SPARK, "--index-url", index.url)
    assert snapshot(LOCKED.parent) == before and "Loading" not in again.stderr
    assert again.stdout.splitlines()[-6:-2] == [
        "Loaded 2 packages with the target's real Python and loader.",
        "The target needs nvcc and a C++ compiler, for the CUDA that is compiled at run time by jit.",
        "On the target, run: sudo apt install libxcb1",
        "To install there: pip install --no-index --find-links wheelhouse -r wheelhouse/locked.txt",
    ]


def test_a_package_that_does_not_import_leaves_no_lock(index, run):
    index.wheel("broken", files={"broken/__init__.py": "1 / 0"}, tag=PURE)
    run("one")
    report = run("one\nbroken", exit_code=1)
    assert report["errors"] == {"broken": "import-failed"} and "install" not in report and not LOCKED.exists()


def test_a_skipped_package_is_left_out_with_who_required_it(index, run):
    index.wheel("top", tag=PURE, requires=["Absent", "one"])
    assert run("top\nabsent", exit_code=1)["errors"] == {"absent": "dependency-unavailable"}
    report = run("top\nabsent", "--skip", "ABSENT")
    assert report["differences"][0]["before"] == "required by requirements.txt:2 and top"
    assert installed_by_pip(report) == {"top": "1.0", "one": "2.0"}


def test_only_what_it_wrote_is_replaced_or_removed(index, run):
    run("one==1.0")
    theirs = LOCKED.with_name(f"theirs-1.0-{PURE}.whl")
    theirs.write_text("kept")
    run("one==2.0")
    assert wheels() == ["one-2.0", "theirs-1.0"]
    same_name = LOCKED.with_name(f"one-1.0-{PURE}.whl")
    same_name.write_text("kept")
    assert "is in the way" in run("one==1.0", exit_code=2)["error"]["message"]
    LOCKED.write_text("kept")
    assert "is in the way" in run("one==2.0", exit_code=2)["error"]["message"]
    assert [path.read_text() for path in (theirs, same_name, LOCKED)] == ["kept"] * 3


def test_its_own_lock_is_not_overwritten_when_that_is_an_input(run):
    run("one")
    before = LOCKED.read_text()
    assert "overwrite the input" in run(f"-r {LOCKED}", exit_code=2)["error"]["message"]
    assert LOCKED.read_text() == before


@pytest.mark.parametrize(
    ("stop", "exit_code"), [(OSError(errno.ENOSPC, "No space left on device"), 3), (KeyboardInterrupt(), 130)]
)
def test_a_run_that_is_cut_short_leaves_no_lock_and_the_next_goes_on(run, monkeypatch, stop, exit_code):
    def half_a_copy(_source, destination):
        destination.write_text("half")
        assert not LOCKED.exists()
        raise stop

    run("one==1.0")
    with monkeypatch.context() as patch:
        patch.setattr("tms_wheelkit.builder.stack.wheelhouse.shutil.copyfile", half_a_copy)
        run("one==2.0", exit_code=exit_code)
    assert wheels() == ["one-1.0"] and not LOCKED.exists()
    run("one==2.0")
    assert wheels() == ["one-2.0"] and "one==2.0 " in LOCKED.read_text()


def test_no_credential_reaches_the_directory(index, run):
    index.login = ("user", "hunter2-secret")
    address = index.url_with(*index.login)
    wheel = address.replace("/simple/", f"/files/one-1.0-{PURE}.whl")
    report = fill(f"-i {address}\none @ {wheel}", *SPARK)
    assert "hunter2" not in str(report) and installed_by_pip(report) == {"one": "1.0"}
    assert not [path for path in LOCKED.parent.iterdir() if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    "record",
    [
        b'{"files": {"../one.whl": {"sha256": ""}}}',
        b'{"files": {"\xff": {"sha256": ""}}}',
        b'{"files": {"a\\u0000": {"sha256": ""}}}',
        b'{"files": {"%s": {"sha256": ""}}}' % (b"a" * 300),
        b'{"files": {}, "undeclared": {"one-2.0-py3-none-any.whl": ["=="]}}',
        b'{"other":' + b"[" * 100_000,
    ],
    ids=["outside", "not UTF-8", "null", "long name", "requirement", "deep"],
)
def test_a_damaged_record_is_named(run, record):
    LOCKED.parent.mkdir()
    LOCKED.with_name(".tms-wheelkit.json").write_bytes(record)
    assert ".tms-wheelkit.json is damaged" in run("one", exit_code=2)["error"]["message"]
