"""`index` refuses the wheels that pip cannot install, with pip as the judge."""

import multiprocessing
import os

import pytest

from tests.support.cli import call_cli
from tests.support.index_server import isolate
from tests.support.raw_zip import raw_zip
from tests.support.wheels import make_wheel
from tests.wheel import test_read_defects as wheels

RECORD, ENTRY_POINTS = f"{wheels.INFO}/RECORD", f"{wheels.INFO}/entry_points.txt"
WHOLE = wheels.members()
SCRIPTS = (
    b"a = demo.a:main",
    b"a = demo.a:main [extra]",
    b"a = demo.a:main\na = demo.a:other",
    b"a b = demo.a:main",
    b"a = demo.a",
    b"a = demo.a:b:c",
    b"a =",
    b"a",
    b"../a = demo.a:main",
    b"\xff = demo.a:main",
)
CASES = {
    **{f"ordinary: {name}": data for name, data in wheels.ORDINARY.items()},
    **{name: fault[0] for name, fault in (wheels.ARCHIVE_FAULTS | wheels.RECORD_FAULTS).items()},
    **{f"without {gone}": raw_zip({n: d for n, d in WHOLE.items() if n != gone}) for gone in WHOLE},
    **{
        f"{name} as {how}": raw_zip(WHOLE | {name: damaged})
        for name, data in WHOLE.items()
        for how, damaged in {"empty": b"", "binary": b"\xff" + data, "spaced": b"\n" + data}.items()
    },
    **{
        f"{group} {line!r}": wheels.packed({ENTRY_POINTS: b"[%s]\n%s\n" % (group.encode(), line)})
        for group in ("console_scripts", "plugins")
        for line in SCRIPTS
    },
}
# pip installs these, but not as they were meant, or only on some systems.
UNSOUND = {
    "bytes after deflate",
    "control character",
    "cut deflate",
    "drive",
    "escaping directory",
    "linked library",
    "other directory version",
    "other version",
    "overstated size",
    "same path",
    "Windows parent",
}


def pip_installs(wheel, folder):
    """In a fork, since starting pip takes longer than installing."""
    from pip._internal.cli.main import main
    from pip._internal.commands import install  # noqa: F401

    options = [
        "--isolated",
        "--no-index",
        "--no-cache-dir",
        "--no-compile",
        "--find-links",
        str(wheel.parent),
    ]
    command = ["install", *options, "--ignore-installed", "--prefix", str(folder), "demo"]
    run = multiprocessing.get_context("fork").Process(target=lambda: os._exit(main(command)))
    run.start()
    run.join()
    return run.exitcode == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_a_wheel_is_published_if_pip_installs_it(tmp_path, monkeypatch, case):
    isolate(monkeypatch, tmp_path)
    needed = make_wheel(tmp_path / "in", {}, name="a", tag="py3-none-any")
    data = CASES[case]
    if case == "URL":
        data = wheels.packed(metadata=f"{wheels.METADATA}Requires-Dist: a @ {needed.as_uri()}\n")
    wheel = wheels.saved(needed.parent, data)
    result = call_cli("index", wheel, "-o", tmp_path / "site")
    is_fit = pip_installs(wheel, tmp_path / "a/b/prefix") and case not in UNSOUND
    assert result.returncode == (0 if is_fit else 2), result.stderr
    assert (tmp_path / "site").exists() == is_fit
