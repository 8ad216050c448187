"""verify, show and trace as a user meets them."""

import hashlib
import shutil

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli, run_cli
from tests.support.verifying import CUDART, TO_CU13, cuda_wheel
from tests.support.wheels import make_wheel

HOSTILE = 'demo/a|b`c<img src=x>"]\n::error::x%0A\x1b[2J.so'


def test_the_json_report(tmp_path):
    wheel = cuda_wheel(tmp_path, runpath=None)
    result = call_cli("verify", wheel, "--format", "json")
    report = result.json()
    assert (result.returncode, report["ok"], report["error"]) == (1, False, None)
    assert report["wheels"][0]["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    [finding] = report["findings"]
    assert (finding["wheel"], finding["file"], finding["subject"]) == (str(wheel), "demo/_C.so", CUDART)


def test_a_plain_run_imports_no_code_that_it_does_not_use(tmp_path):
    """Imports are most of a small wheel's time."""
    wheel = make_wheel(tmp_path, {"demo/_C.so": module()})
    result = run_cli("verify", wheel, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "tms_wheelkit.verify.report" in imported
    unused = (
        "report.overview",
        "runtime.load",
        "verify.environment.run",
        "verify.real_load",
        "wheel.text_order",
    )
    ours = {f"tms_wheelkit.{name}" for name in unused}
    assert not imported & {*ours, "difflib", "email_validator", "msgspec", "requests"}


def test_two_hundred_files_with_one_cause_read_as_one_finding(tmp_path):
    built = module(needs=[CUDART]).read_bytes()
    wheel = cuda_wheel(tmp_path, {f"demo/m{n}/_C.so": built + bytes(n) for n in range(1, 200)}, runpath=None)
    text = call_cli("verify", wheel).stdout
    assert text.count("[library-not-found]") == 1
    assert "in 200 files" in text
    assert len(call_cli("verify", wheel, "--format", "json").json()["findings"]) == 200


@pytest.mark.parametrize(
    ("flags", "exit_code"),
    [
        ([], 0),
        (["--strict"], 1),
        (["--strict", "--ignore", "search-path"], 0),
        (["--strict", "--ignore", "search-path:demo/*"], 0),
        (["--strict", "--ignore", "search-path:other/*"], 1),
    ],
)
def test_strict_and_ignore(tmp_path, flags, exit_code):
    assert call_cli("verify", cuda_wheel(tmp_path, runpath=f"{TO_CU13}:/opt"), *flags).returncode == exit_code


@pytest.mark.quick
def test_notes_take_one_line_for_each_check_and_leave_a_plain_ok(tmp_path):
    files = {f"demo/{name}.so": module(name, runpath=f"/build/{name}:/project") for name in "abc"}
    wheel = make_wheel(tmp_path, files)
    lines = call_cli("verify", wheel, "--strict").stdout.splitlines()
    assert (sum("search-path" in line or "fix:" in line for line in lines), lines[-1]) == (1, "OK")
    assert len(call_cli("verify", wheel, "--format", "json").json()["findings"]) == 6


def test_an_unknown_check_is_a_warning(tmp_path):
    result = call_cli("verify", make_wheel(tmp_path, {}), "--ignore", "serch-path")
    assert (result.returncode, "did you mean search-path?" in result.stdout) == (0, True)


@pytest.mark.quick
def test_unreadable_wheels_do_not_stop_the_others(tmp_path):
    good = make_wheel(tmp_path, {})
    (tmp_path / "page-1.0-py3-none-any.whl").write_text("<!DOCTYPE html><html>404</html>")
    (tmp_path / "void-1.0-py3-none-any.whl").touch()
    result = call_cli("verify", tmp_path, tmp_path / "gone.whl", "--format", "json")
    report = result.json()
    assert (result.returncode, [wheel["path"] for wheel in report["wheels"]]) == (2, [str(good)])
    assert all(cause in report["error"]["message"] for cause in ("HTML", "empty", "does not exist"))


@pytest.mark.quick
def test_bad_flags_still_give_a_report():
    result = call_cli("verify", "x.whl", "--no-such-flag", "--format=json")
    assert (result.returncode, result.json()["error"]["exit_code"]) == (2, 2)


@pytest.mark.parametrize("command", ["verify", "show", "trace"])
def test_a_members_name_stays_text(tmp_path, command):
    wheel = cuda_wheel(tmp_path, {HOSTILE: library(needs=[CUDART])})
    text, github, markdown = (
        call_cli(command, wheel, "--format", f).stdout for f in ("text", "github", "markdown")
    )
    assert "a|b`c" in text
    assert "\x1b" not in text + github + markdown
    assert not any(line.lstrip().startswith("::error::x") for line in (text + github + markdown).splitlines())
    assert "x%250A" in github
    assert all("<img" not in line or line.startswith("    ") for line in markdown.splitlines())


@pytest.fixture
def layered(tmp_path):
    inner = library("libinner.so", needs=[CUDART, "libcuda.so.1", "libgone.so"])
    outer = module(needs=[inner], rpath=f"/opt/x:$ORIGIN:{TO_CU13}")
    return cuda_wheel(
        tmp_path, {"demo/_C.so": outer, "demo/libinner.so": inner}, requires=["nvidia-cuda-runtime==13.0.96"]
    )


def test_show(layered):
    assert (
        "  demo/_C.so\n"
        "  └── libinner.so\n"
        "      ├── libcudart.so.13  (nvidia-cuda-runtime 13.0.96)\n"
        "      ├── libcuda.so.1  (the GPU driver)\n"
        "      └── libgone.so  (NOT FOUND)\n"
    ) in call_cli("show", layered).stdout
    assert "```mermaid\nflowchart LR" in call_cli("show", layered, "--format", "markdown").stdout
    shown = call_cli("show", layered, "--format", "json").json("show")
    assert [edge["source"] for edge in shown["needs"]["demo/libinner.so"]][:3] == [
        "requirement",
        "driver",
        "missing",
    ]
    assert sum(file["size"] for file in shown["files"]) < shown["size"]


def test_trace(layered):
    result = call_cli("trace", layered)
    assert result.returncode == 1
    assert (
        "  find library=libcudart.so.13 [0]; searching\t\t(needed by demo/libinner.so)\n"
        f"   search path=/opt/x:$ORIGIN:{TO_CU13}\t\t(RPATH from file demo/_C.so)\n"
        "    passing over /opt/x: not a directory of the installation\n"
        "    trying file=demo/libcudart.so.13\n"
        "    trying file=nvidia/cu13/lib/libcudart.so.13\n"
    ) in result.stdout
    [alone] = call_cli("trace", layered, "libinner.so", "--format", "json").json("trace")["loads"]
    assert (alone["searches"][0]["library"], alone["searches"][0]["outcome"]) == (CUDART, "missing")
    assert "did you mean demo/libinner.so?" in call_cli("trace", layered, "demo/libiner.so").stderr


def test_paths_with_spaces(tmp_path):
    folder = shutil.move(cuda_wheel(tmp_path / "a").parent, tmp_path / "my wheels")
    assert call_cli("verify", folder).returncode == 0


@pytest.mark.quick
def test_a_wheel_that_is_named_twice_is_checked_once(tmp_path):
    wheel = make_wheel(tmp_path / "dist", {})
    report = call_cli("verify", wheel, tmp_path / "dist/../dist", "--format", "json").json()
    assert [each["path"] for each in report["wheels"]] == [str(wheel)]


@pytest.mark.quick
def test_a_name_that_no_index_has():
    result = call_cli("verify", "no-such-project", "--no-index")
    assert (result.returncode, "no wheel of no-such-project" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["verify", "show", "trace"])
def test_a_cycle_longer_than_pythons_stack(tmp_path, command):
    flags, count = ("-nostdlib", "-s", "-Wl,-z,norelro"), 1100
    link = library("libAAAA.so", needs=["libBBBB.so"], rpath="$ORIGIN", flags=flags).read_bytes()
    files = {
        f"demo/lib{n:04}.so": link.replace(b"AAAA", b"%04d" % n).replace(b"BBBB", b"%04d" % ((n + 1) % count))
        for n in range(count)
    }
    assert call_cli(command, make_wheel(tmp_path, files)).returncode == 0
