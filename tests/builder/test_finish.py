"""What follows the compile: the test command, the same bytes, the SBOM, and wheels that are never lost."""

import errno
import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.binaries import library, module
from tests.support.built import job
from tests.support.projects import tiny_project, wheels_in, write_files
from tests.support.verifying import CUDART, found, header_values, repair
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import cache
from tms_wheelkit.builder.finish import finish
from tms_wheelkit.builder.job import CompiledWheel, RawWheel
from tms_wheelkit.builder.source.copy import ProjectSource
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.errors import NetworkError
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

ARCH = host_arch()
RAW = f"cp312-cp312-linux_{ARCH}"
DATE = 1_700_000_001
SBOM = "demo-1.0.dist-info/sboms/tms-wheelkit.cdx.json"


@pytest.fixture
def work():
    with cache.scratch("build") as folder:
        yield folder


def compiled(folder, files=None, cuda="13.0", tag="py3-none-any", requires=(), **facts):
    path = make_wheel(folder / cuda, files or {"demo/__init__.py": ""}, tag=tag, requires=requires)
    return CompiledWheel(job(cuda, ARCH), RawWheel(path=path, **({"gpus": (), "date": DATE} | facts)))


def with_own_library(work):
    """Its module needs a library that lies only in the build's scratch folder."""
    own = library("libown.so.1", arch=ARCH)
    (lib_dir := work / "made").mkdir(exist_ok=True)
    shutil.copy(own, lib_dir / "libown.so.1.2")
    (lib_dir / "libown.so.1").symlink_to("libown.so.1.2")
    files = {"demo/z.py": "", "demo/_C.so": module(needs=[own], arch=ARCH)}
    return compiled(work, files, tag=RAW, lib_dirs=(lib_dir,), plat="manylinux_2_31")


def finished(built, work, output, **given):
    settings = Settings(output_dir=output, **given)
    with open_session(settings) as session:
        return finish(built, ProjectSource(work), settings, session, work)


def keep_unfinished(built, settings):
    """Return the advice that an interrupt after the compile gives."""

    def builds():
        yield built
        raise KeyboardInterrupt

    work = built.wheel.path.parent
    with open_session(settings) as session:
        return finish(builds(), ProjectSource(work), settings, session, work).error.fix


def follow(advice):
    command = advice.partition("to finish, run: ")[2]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert command and done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def failing(monkeypatch, name, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(f"tms_wheelkit.{name}", fail)


def test_a_pure_wheel_is_tested_and_an_older_wheel_is_mentioned(tmp_path, work):
    built = [compiled(work)]
    passed = finished(built, work, tmp_path, test_command="python -c 'import demo'")
    assert (passed.exit_code, passed.findings, wheels_in(tmp_path)) == (0, (), ["demo-1.0"])

    failed = finished(built, work, tmp_path, test_command="python -c 'import demo._C'")
    test, older = failed.findings
    assert (failed.exit_code, test.check, test.wheel) == (1, "test-failed", failed.wheels[0].path)
    assert "No module named 'demo._C'" in test.message and passed.wheels[0].path in older.message
    assert wheels_in(tmp_path) == ["demo-1.0", "rejected/demo-1.0"]


def test_a_package_that_imports_what_it_does_not_require_is_delivered_with_a_warning(tmp_path, work):
    report = finished([compiled(work, {"demo/__init__.py": "import wheelkit_undeclared"})], work, tmp_path)
    assert (found(report), wheels_in(tmp_path)) == ({("warning", "import-failed")}, ["demo-1.0"])


def test_a_wheel_for_several_pythons_is_loaded_and_tested_with_each(tmp_path, work):
    def for_both(init, **given):
        first, raw = compiled(work, {"demo/__init__.py": init})
        jobs = [replace(first, python=PythonVersion.parse(name)) for name in ("3.11", "3.12")]
        return finished([CompiledWheel(each, raw) for each in jobs], work, tmp_path, **given)

    passed = for_both("import unittest", test_command=f"python -V >> {tmp_path}/seen")
    assert (passed.exit_code, passed.findings, len(passed.wheels)) == (0, (), 1)
    assert [line[:11] for line in (tmp_path / "seen").read_text().splitlines()] == [
        "Python 3.11",
        "Python 3.12",
    ]

    failed = for_both("from unittest import _TextTestResult")  # Python 3.12 removed it
    assert ("error", "import-failed") in found(failed) and "Python 3.12: " in failed.findings[0].message


def test_a_translation_that_nobody_asked_for_is_a_warning(tmp_path, work):
    report = finished([compiled(work, switches=("--translate-x86",))], work, tmp_path)
    assert report.ok and found(report) == {("warning", "x86-translated")}
    assert not finished([compiled(work)], work, tmp_path, translate_x86=True).findings


def test_a_merged_wheel_is_tested_afresh_with_each_extra(tmp_path, work):
    built = []
    for cuda, name in (("12.8", "twelve"), ("13.0", "thirteen")):
        make_wheel(tmp_path / "index", {f"{name}.py": ""}, name=name, tag="py3-none-any")
        built.append(compiled(work, cuda=cuda, requires=[name]))
    command = f"echo {{cuda}} $(ls $VIRTUAL_ENV/lib/*/site-packages | grep '^t.*py$') >> {tmp_path}/seen"
    given = {"cuda": "12.8,13.0", "merge_cuda": True, "no_index": True, "find_links": str(tmp_path / "index")}
    report = finished(built, work, tmp_path / "out", test_command=command, **given)
    assert report.ok and (tmp_path / "seen").read_text() == "12.8 twelve.py\n13.0 thirteen.py\n"


@pytest.mark.quick
def test_a_test_that_cannot_run_is_reported_as_skipped(tmp_path, work, monkeypatch):
    monkeypatch.setattr("tms_wheelkit.builder.user_tests.sys", type("sys", (), {"platform": "darwin"}))
    report = finished([compiled(work)], work, tmp_path, test_command="false")
    assert report.ok and "test-failed" in {skipped.check for skipped in report.skipped}


def repacked(wheel):
    """As another backend would write it, on another day and under umask 077."""
    with zipfile.ZipFile(wheel) as archive:
        members = [(entry, archive.read(entry)) for entry in archive.infolist()]
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.mkdir("demo")
        for entry, data in reversed(members):
            entry.date_time, entry.comment = (2031, 2, 3, 4, 5, 6), b"comment"
            entry.external_attr &= ~(0o077 << 16)
            archive.writestr(entry, data)


@pytest.mark.parametrize("form", ["pure", "binary", "merged", "marked"])
def test_the_same_inputs_give_the_same_bytes(tmp_path, work, monkeypatch, form):
    given = {"merged": {"cuda": "12.8,13.0", "merge_cuda": True}, "marked": {"local_version": True}}.get(
        form, {}
    )

    def result(name, change):
        (folder := work / name).mkdir()
        built = [with_own_library(folder) if form == "binary" else compiled(folder, {"z.py": "", "a.py": ""})]
        if form == "merged":
            built.insert(0, compiled(folder, {"z.py": "", "zz.py": ""}, "12.8"))
        for done in built:
            change(done.wheel.path)
        report = finished(built, folder, tmp_path / name, **given)
        assert report.ok, report
        return Path(report.wheels[0].path)

    first = result("first", lambda wheel: None)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TZ", "JST-9")
        time.tzset()
        second = result("second", repacked)
    time.tzset()
    assert first.read_bytes() == second.read_bytes() == repair(first)[1].read_bytes()
    with zipfile.ZipFile(second) as archive:
        entries, names = archive.infolist(), archive.namelist()
    assert names == sorted(names, key=lambda name: (".dist-info/" in name, name.endswith("/RECORD"), name))
    for entry in entries:
        mode = stat.S_IFREG | (0o755 if ".so" in entry.filename else 0o644)
        assert (entry.date_time, entry.external_attr >> 16) == ((2023, 11, 14, 22, 13, 20), mode)


@pytest.mark.quick
@pytest.mark.parametrize(("date", "held"), [(0, (1980, 1, 1, 0, 0, 0)), (10**12, (2107, 12, 31, 23, 59, 58))])
def test_a_date_is_one_that_zip_can_hold(tmp_path, work, date, held):
    with zipfile.ZipFile(finished([compiled(work, date=date)], work, tmp_path).wheels[0].path) as archive:
        assert {entry.date_time for entry in archive.infolist()} == {held}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("named", "shipped", "in_source", "expected"),
    [
        ("gh200", "k.txt", None, ["note"]),
        ("gh200", "k.txt", "a.c", ["error"]),
        ("gh200", "k.cu", "k.cu", ["warning"]),
        ((), "k.cu", "k.cu", ["warning"]),
        ((), "k.txt", "k.cu", ["error"]),
        ((), "k.txt", "a.c", []),
    ],
)
def test_only_a_source_with_cuda_calls_for_gpu_code(tmp_path, work, named, shipped, in_source, expected):
    built = compiled(work, {f"demo/{shipped}": ""}, gpus=(GpuTarget(90),), cuda_file=in_source)
    findings = finished([built], work, tmp_path, gpu=named).findings
    assert [each.severity for each in findings if each.check == "no-gpu-code"] == expected


@pytest.mark.quick
def test_the_sbom_records_each_build(tmp_path, work):
    built = [
        compiled(
            work,
            cuda=cuda,
            gpus=(GpuTarget(90),),
            source_sha256="ab" * 32,
            tools=(("nvcc", f"{cuda}.1"), ("image", "builder:1")),
            built_against=(f"torch==2.11.0+cu{cuda[:2]}",),
        )
        for cuda in ("12.8", "13.0")
    ]
    report = finished(built, work, tmp_path, cuda="12.8,13.0", merge_cuda=True)
    builds = json.loads(members_of(report.wheels[0].path)[SBOM])["formulation"]
    for build, cuda in zip(builds, ("12.8", "13.0"), strict=True):
        assert [(each["type"], each["name"], each["version"]) for each in build["components"]] == [
            ("container", "image", "builder:1"),
            ("application", "nvcc", f"{cuda}.1"),
            ("library", "torch", f"2.11.0+cu{cuda[:2]}"),
        ]
        facts = {each["name"].removeprefix("tms-wheelkit:"): each["value"] for each in build["properties"]}
        assert facts == {
            "source-sha256": "ab" * 32,
            "arch": ARCH,
            "cuda": cuda,
            "python": "3.12",
            "gpus": "sm_90",
        }


@pytest.mark.parametrize(
    ("step", "error", "platform"),
    [
        ("repair.run.plan_contents", NetworkError("the index is down", fix="wait"), "linux"),
        ("repair.run.rewrite_wheel", OSError(errno.ENOSPC, "No space left on device"), "linux"),
        ("repair.run.rewrite_wheel", KeyboardInterrupt(), "linux"),
        ("repair.run.wheel_report", ZeroDivisionError(), "manylinux_2_31"),
    ],
)
def test_the_advice_finishes_the_wheel_that_the_build_would_have_made(
    tmp_path, monkeypatch, step, error, platform
):
    output = tmp_path / "my wheels"
    with cache.scratch("build") as work:
        built = [with_own_library(work)]
        whole = Path(finished(built, work, output, link_mode="rpath").wheels[0].path)
        expected = whole.read_bytes()
        failing(monkeypatch, step, error)
        report = finished(built, work, output, link_mode="rpath")
    advice = report.error.fix
    kept = output / "rejected" / f"demo-1.0-cp312-cp312-{platform}_{ARCH}.whl"
    assert [wheel.path for wheel in report.wheels] == [str(kept)] and f"kept in {kept}" in advice
    assert not report.ok and str(whole) in report.findings[-1].message
    whole.unlink()
    assert "with the real" in follow(advice) and whole.read_bytes() == expected


def test_a_wheel_that_is_finished_later_keeps_its_torch_range(tmp_path, work):
    files = {"demo/_C.so": module(needs=["libc10.so", CUDART], arch=ARCH)}
    built = compiled(work, files, tag=RAW, requires=["torch"], built_against=("torch==2.11.0+cu130",))
    advice = keep_unfinished(built, Settings(output_dir=tmp_path))
    follow(advice.partition(" && ")[0])  # the load would fetch torch
    assert header_values(next(tmp_path.glob("*.whl"))) == ["torch>=2.11.0,<2.12"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("step", "given"),
    [
        ("builder.finish.stamp_wheel", {"local_version": True}),
        ("builder.finish.merge_wheels", {"merge_cuda": True}),
        ("repair.run.wheel_report", {}),
    ],
)
def test_wheels_of_one_name_are_all_kept(tmp_path, work, monkeypatch, step, given):
    built = [compiled(work, {"cuda.py": cuda}, cuda) for cuda in ("12.8", "13.0")]
    failing(monkeypatch, step, OSError(errno.EIO, "Input/output error"))
    report = finished(built, work, tmp_path, cuda="12.8,13.0", **given)
    assert (report.exit_code, wheels_in(tmp_path)) == (
        3,
        ["cu128/rejected/demo-1.0", "cu130/rejected/demo-1.0"],
    )
    follow(report.error.fix)
    assert [members_of(wheel)["cuda.py"] for wheel in sorted(tmp_path.glob("*/*.whl"))] == [b"12.8", b"13.0"]


@pytest.mark.quick
def test_a_wheel_that_the_output_folder_cannot_take_stays_in_the_cache(tmp_path, work, monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_CACHE_DIR", str(tmp_path / "cache"))
    (output := tmp_path / "out").touch()
    report = finished([compiled(work)], work, output)
    assert found(report) == {("error", "load-failed")} and report.wheels[0].path in report.error.fix
    output.unlink()
    follow(report.error.fix)
    assert wheels_in(output) == ["demo-1.0"]


@pytest.mark.quick
def test_the_advice_shows_no_secret(tmp_path, work):
    settings = Settings(
        output_dir=tmp_path, index_url="https://me:hunter2@example.invalid/simple", strict=True
    )
    advice = keep_unfinished(compiled(work), settings)
    assert "hunter2" not in advice and "give --index-url again" in advice and "--strict" in advice


@pytest.mark.quick
def test_the_advice_loads_the_wheel_on_the_cpu_that_it_is_for(tmp_path, work):
    advice = keep_unfinished(compiled(work), Settings(output_dir=tmp_path, cpu="grace"))
    repair, verify = advice.split(" && ")
    assert "--cpu=grace" in verify and "--cpu" not in repair


@pytest.mark.quick
def test_a_second_interrupt_does_not_lose_the_wheel(tmp_path, work, monkeypatch):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(
        "tms_wheelkit.builder.finish.stamp_wheel", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    assert finished([compiled(work)], work, tmp_path).exit_code == 130
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert wheels_in(tmp_path) == ["rejected/demo-1.0"]


def test_the_advice_says_that_the_test_command_has_not_run(tmp_path, work):
    advice = keep_unfinished(compiled(work), Settings(output_dir=tmp_path, test_command="true"))
    assert "the test command has yet to pass" in advice


def test_an_interrupted_test_leaves_the_wheel_and_says_how_to_finish_it(tmp_path):
    project, output, pid = tiny_project(tmp_path / "tiny"), tmp_path / "out", tmp_path / "pid"
    write_files(tmp_path, {"start": f'echo $$ > {shlex.quote(str(pid))}; exec "$@"'})
    arguments = [
        "build",
        project,
        "-o",
        output,
        "--format",
        "json",
        "--test-command",
        f"kill $(cat {pid}); sleep 60",
    ]
    command = ["sh", tmp_path / "start", sys.executable, "-m", "tms_wheelkit", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["error"]["exit_code"], wheels_in(output)) == (
        130,
        130,
        ["rejected/tiny-1.0"],
    )
    assert f"error: interrupted; what was compiled is kept in {report['wheels'][0]['path']}" in done.stderr
    follow(report["error"]["fix"])
    assert wheels_in(output) == ["rejected/tiny-1.0", "tiny-1.0"]
