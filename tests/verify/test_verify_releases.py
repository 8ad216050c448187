"""Whole releases: naming one, printing it as a table, and comparing it with the one before."""

import os
from pathlib import Path

import pytest

from tests.support.binaries import module
from tests.support.cli import call_cli
from tests.support.environments import isolated_index, kernels
from tests.support.verifying import opening
from tests.support.wheels import make_wheel


@pytest.fixture
def index(tmp_path, monkeypatch):
    with isolated_index(tmp_path, monkeypatch) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        yield server


def release(
    folder, version, *, arches=("aarch64", "x86_64"), minors=(11, 12), gpus=(90, 120), glibc=28, **more
):
    files, needs = more.pop("files", {}), more.pop("needs", ())
    return [
        make_wheel(
            folder,
            {"demo/_C.so": module(source=kernels(*gpus), arch=arch, needs=needs)} | files,
            version=version,
            tag=f"cp3{minor}-cp3{minor}-manylinux_2_{glibc}_{arch}",
            **more,
        )
        for arch in arches
        for minor in minors
    ]


def publish(index, version, **options):
    for wheel in release(index.folder, version, **options):
        index.add("demo", wheel)


def verify(*arguments):
    return call_cli("verify", *arguments, "--format", "json").json()


def regressions(report):
    return {(f["severity"], f["subject"]) for f in report["findings"] if f["check"] == "release-regression"}


def test_a_name_or_a_range_means_the_newest_release_that_fits(index):
    for version in ("1.0", "2.0", "3.0rc1"):
        publish(index, version)
    assert [wheel["path"][:8] for wheel in verify("demo")["wheels"]] == ["demo-2.0"] * 4
    one, name = (
        ("demo<2", "--arch", "arm64", "--python", "3.11"),
        "demo-1.0-cp311-cp311-manylinux_2_28_aarch64.whl",
    )
    report = verify(*one)
    assert [wheel["path"] for wheel in report["wheels"]] == [name] and "release-incomplete" not in str(report)
    for command in ("show", "trace"):
        assert name in call_cli(command, *one, "--format", "json").stdout
    assert call_cli("repair", *one, "-o", "out").returncode == 0 and Path("out", name).exists()
    assert verify("demo>4")["error"]["fix"] == "it has wheels of 3.0rc1, 2.0 and 1.0"


def test_a_missing_folder_is_not_looked_up(index):
    index.wheel("dist")
    assert "dist does not exist" in verify("dist")["error"]["message"] and not index.requests


def test_only_flags_narrow_the_wheels_that_are_named(index, tmp_path, monkeypatch):
    release("new", "1.0")
    (tmp_path / "pyproject.toml").write_text('[tool.tms-wheelkit]\narch = "aarch64"')
    monkeypatch.setenv("TMS_WHEELKIT_PYTHON", "3.11")
    assert len(verify("new")["wheels"]) == 4
    narrowed = verify("new", "--arch", "x86_64")
    assert len(narrowed["wheels"]) == 2 and "2 wheels in new" in narrowed["skipped"][0]["reason"]
    assert verify("new", "--python", "3.13")["error"]["exit_code"] == 2


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_what_the_wheels_share_is_said_once_and_what_one_has_is_not_lost(index, form):
    release("new", "1.0", needs=["libone.so"])
    release("new", "1.0", needs=["libone.so", "libtwo.so"], arches=["x86_64"], minors=[12])
    text = call_cli("verify", "new", "--format", form).stdout.replace("\\", "")
    assert (text.count("needs libone.so"), text.count("needs libtwo.so")) == (1, 1)
    assert "all 4 wheels" in text and text.count("cp312-cp312-manylinux_2_28_x86_64") == 2


def test_the_same_release_again_has_lost_nothing(index):
    release("old", "1.0")
    release("new", "1.1")
    report = verify("new", "--baseline", "old")
    assert not regressions(report) and {each["what"] for each in report["differences"]} == {"size"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gpus": [120]}, {("error", "sm_90")}),
        ({"arches": ["x86_64"]}, {("error", "aarch64")}),
        ({"minors": [12, 13]}, {("error", "3.11")}),
        ({"glibc": 34}, {("warning", "glibc")}),
        ({"needs": ["libcudart.so.13"]}, {("warning", "driver")}),
        ({"requires": ["torch", "six"]}, {("warning", "torch")}),
        ({"files": {"demo/data": os.urandom(2 << 20)}}, {("warning", "size")}),
        ({"gpus": [80, 90, 120], "glibc": 17}, set()),
    ],
)
def test_each_regression(index, change, expected):
    release("old", "1.0")
    release("new", "2.0", **change)
    assert regressions(verify("new", "--baseline", "old")) == expected


@pytest.mark.parametrize(("source", "lost"), [(opening("libcuda.so.1"), set()), ("", {("error", "cuda")})])
def test_a_wheel_without_kernels_that_stops_opening_the_driver(index, source, lost):
    for folder, version, text in (("old", "1.0", opening("libcuda.so.1")), ("new", "2.0", source)):
        make_wheel(folder, {"demo/_C.so": module(source=text)}, version=version)
    assert regressions(verify("new", "--baseline", "old")) == lost


OPENS = "import ctypes\nctypes.CDLL('libcuda.so.1')"
FINDS = "import ctypes.util\nctypes.CDLL(ctypes.util.find_library('cuda'))"


@pytest.mark.parametrize(
    ("before", "after", "is_lost"),
    [
        ((OPENS, ""), ("", ""), True),
        (("from cuda.bindings import driver", ""), ("# ctypes.CDLL('libcuda.so.1')", ""), True),
        ((OPENS, opening("libcuda.so.1")), (OPENS, ""), True),
        ((FINDS, ""), ("", ""), True),
        (
            ("from ctypes.util import find_library as f\nfor n in ('nvcuda', 'cuda'): f(n)", ""),
            ("", ""),
            True,
        ),
        (("import ctypes.util\nctypes.util.find_library('cudart')", ""), ("", ""), True),
        (("import ctypes\nctypes.CDLL('libnvrtc.so.13')", ""), ("", ""), True),
        (("import ctypes.util\nctypes.util.find_library('m'), 'cuda'", ""), ("", ""), False),
        ((OPENS, ""), (FINDS, ""), False),
        ((OPENS, ""), (OPENS, ""), False),
        ((OPENS, ""), ("", opening("libcuda.so.1")), False),
        (("", opening("libcuda.so.1")), (OPENS, ""), False),
    ],
)
def test_python_that_stops_opening_the_driver(index, before, after, is_lost):
    def built(folder, version, python, source):
        return make_wheel(
            folder, {"demo/__init__.py": python, "demo/_C.so": module(source=source)}, version=version
        )

    index.add("demo", built(index.folder, "1.0", *before))
    built("new", "2.0", *after)
    assert regressions(verify("new", "--baseline", "demo")) == ({("error", "cuda")} if is_lost else set())


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["+torch2.10", "+torch2.11"], ["+torch2.11", "+torch2.12"], {("error", "torch2.10")}),
        (["+pt210cu130"], ["+pt211cu130"], {("error", "torch2.10")}),
        (["==2.9.1+cu130", ">=2.10,<2.11"], ["==2.10.*"], {("error", "torch2.9")}),
        (["==2.10.0"], ["==2.11.0"], {("warning", "torch2.10")}),
        ([">=2.8"], [">=2.11"], {("warning", f"torch2.{minor}") for minor in (8, 9, 10)}),
        (["+torch2.10", "+torch2.11"], [">=2.10"], set()),
        (["==2.10.0"], ["==2.10.1+cu130"], set()),
        (["+torch2.10"], ["+torch2.10", "+torch2.11"], set()),
    ],
)
def test_a_lost_torch_version(index, before, after, expected):
    for folder, version, builds in (("old", "1.0", before), ("new", "2.0", after)):
        for number, build in enumerate(builds):
            label, bounds = (build, "") if build.startswith("+") else ("", build)
            release(f"{folder}/{number}", version + label, minors=[12], requires=[f"torch{bounds}"])
    assert regressions(verify("new", "--baseline", "old")) == expected


def test_a_torch_version_that_one_python_has_lost(index):
    for folder, version, minors in (("old", "1.0", [11, 12]), ("new", "2.0", [12])):
        release(folder, f"{version}+torch2.10", minors=minors)
        release(folder, f"{version}+torch2.11")
    assert regressions(verify("new", "--baseline", "old")) == {("error", "torch2.10")}
    assert not regressions(verify("new", "--baseline", "old", "--python", "3.12"))


def test_repair_says_which_wheels_the_flags_left_out(index):
    release("new", "1.0", minors=[12])
    report = call_cli("repair", "new", "--arch", "aarch64", "--format", "json").json()
    assert len(report["wheels"]) == 1
    assert "1 wheel in new not for aarch64" in [each["reason"] for each in report["skipped"]]


def test_a_name_means_the_release_before_and_markdown_shows_growth_by_file(index):
    for version in ("0.9", "1.0", "2.0"):
        publish(index, version, requires=["six"])
    release("new", "2.0", files={"demo/a|b": os.urandom(10_000)}, requires=["six>=1"])
    text = call_cli("verify", "new", "--baseline", "demo", "--format", "markdown").stdout
    assert "**Compared with demo 1.0**" in text and "| requirement | six | six&gt;=1 |" in text
    assert "| demo/a\\|b | none | 9.8 KiB |" in text


def test_a_folder_of_releases_stands_for_the_one_before(index):
    release("all", "1.0", headers=["Provides-Extra: gpu"])
    for folder, version in (("all", "2.0"), ("all", "3.0"), ("new", "2.0")):
        release(folder, version, gpus=[90])
    assert regressions(verify("new", "--baseline", "all")) == {
        ("error", "sm_120"),
        ("error", "sm_121"),
        ("warning", "gpu"),
    }


def test_a_post_release_and_a_first_release_for_an_architecture(index):
    for version in ("1.0", "2.0"):
        publish(index, version, arches=["x86_64"])
    release("new", "2.0.post1")
    assert {each["baseline"] for each in verify("new", "--baseline", "demo")["differences"]} == {"demo 2.0"}
    first = verify("new", "--baseline", "demo", "--arch", "aarch64")
    assert first["ok"] and "no wheel of demo for aarch64" in str(first["skipped"])


def test_a_baseline_of_another_project_is_refused(index):
    release("new", "2.0")
    release("old", "1.0", name="other")
    assert "--baseline has no wheel of demo" in verify("new", "--baseline", "old")["error"]["message"]


def test_an_empty_argument_is_not_the_working_directory(index):
    """As from a shell variable that is not set."""
    release("old", "1.0", arches=["aarch64"], minors=[12])
    assert verify("")["error"]["exit_code"] == 2


def test_a_project_with_only_sdists_is_not_taken_for_a_misspelling(index):
    index.sdist("demo")
    release("new", "2.0", arches=["aarch64"], minors=[12])
    assert verify("demo")["error"]["fix"] == "make one with tms-wheelkit build demo"
    assert verify("absent")["error"]["fix"] == "check the name and --index-url"
    assert verify("new", "--baseline", "demo")["error"]["fix"].endswith("leave --baseline out")
