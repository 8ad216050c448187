"""The action's steps and the reusable workflow's jobs, run as a GitHub runner would run them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import binaries
from tests.support.github import ROOT, TOOL, Runner
from tests.support.projects import write_files
from tests.support.wheels import make_wheel
from tms_wheelkit import cache
from tms_wheelkit.ci import action


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """One runner's disk, so that the tool is installed once."""
    return tmp_path_factory.mktemp("runner")


@pytest.fixture
def runner(machine, tmp_path):
    workspace = tmp_path / "work space"
    workspace.mkdir()
    for used in ("artifacts", "runner temp/built", "runner temp/release"):
        shutil.rmtree(machine / used, ignore_errors=True)
    return Runner(machine, workspace)


def test_a_build_gives_outputs_a_summary_and_a_cache(runner):
    shutil.copytree(ROOT / "csrc", runner.workspace / "-my project")
    outputs = runner.action(
        {"source": "-my project", "arch": "arm64", "gpu": "gh200", "output-dir": "the dist"}
    )
    assert not runner.failed, runner.log

    assert outputs["wheels"] == "the dist/wheelkit_demo-1.0-cp310-abi3-manylinux_2_28_aarch64.whl"
    assert (runner.workspace / outputs["wheels"]).is_file()
    assert json.loads(Path(outputs["report"]).read_text())["ok"]
    for expected in ("KiB", "nvidia-cuda-runtime", "sm\\_90", "```mermaid", "libcudart.so.13"):
        assert expected in runner.summary

    (compiled_key, compiled), (key, patterns) = runner.saved_caches
    assert key.startswith("tms-wheelkit-") and compiled_key.startswith("tms-wheelkit-compiled-")
    assert compiled == [str(cache.section("compiled"))]
    left_out = [Path(pattern).name for pattern in patterns if pattern.startswith("!")]
    assert left_out == ["logs", "scratch", "compiled"]


def test_a_failed_build_keeps_what_it_compiled(runner):
    fails = "import subprocess; subprocess.run(['gcc', '-c', 'new.c']); raise SystemExit('no')"
    write_files(runner.workspace, {"setup.py": fails, "new.c": f"int salt_{os.urandom(8).hex()};"})
    inputs = action.Inputs({"command": "build", "source": "."})
    before = action.compiled_key(inputs).rpartition("-")[2]
    runner.action({})
    (saved,) = [key for key, _ in runner.saved_caches if key.startswith("tms-wheelkit-compiled-")]
    assert runner.failed and saved.rpartition("-")[2] != before


@pytest.mark.quick
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RUNNER_ENVIRONMENT": "github-hosted"}, {"TMS_WHEELKIT_TIME_LIMIT": "5h30m"}),
        ({"RUNNER_ENVIRONMENT": "github-hosted", "TMS_WHEELKIT_TIME_LIMIT": "1h"}, {}),
        ({"RUNNER_ENVIRONMENT": "self-hosted"}, {}),
    ],
)
def test_only_githubs_own_runners_get_a_time_limit(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert action.Inputs({"command": "build"}).variables() == expected
    assert "--time-limit=2h" in action.Inputs({"command": "build", "time-limit": "2h"}).arguments()


def test_verify_annotates_a_fault_and_fails_the_step(runner):
    lost = binaries.module(needs=["libmissing.so.1"])
    make_wheel(runner.workspace / "dist", {"bad/_C.so": lost}, name="bad")
    good = make_wheel(runner.workspace / "dist", {"good/_C.so": binaries.module()}, name="good")
    outputs = runner.action({"command": "verify", "wheels": "dist/*.whl\n", "cache": "false"})
    assert runner.failed
    assert "::error title=library-not-found::bad-1.0-" in runner.log
    assert "libmissing.so.1" in runner.summary
    assert outputs["wheels"] == f"dist/{good.name}"
    assert runner.saved_caches == []


def test_verify_takes_its_settings_from_the_source(runner):
    make_wheel(runner.workspace / "wheelhouse", {"demo/_C.so": binaries.module(needs=["libmpi.so.40"])})
    (runner.workspace / "python").mkdir()
    (runner.workspace / "python/pyproject.toml").write_text('[tool.tms-wheelkit]\nexclude = "libmpi*"\n')
    runner.action({"command": "verify", "source": "python"})
    assert not runner.failed, runner.log


@pytest.mark.parametrize(
    "inputs",
    [
        {"arch": '"; touch marker; "'},
        {"args": "--cuda $(touch marker) `touch marker`"},
        {"source": "$(touch marker)\n::set-output name=wheels::x"},
        {"args": "'unclosed"},
        {"command": "build; touch marker"},
    ],
)
def test_inputs_stay_text_and_a_bad_one_is_annotated(runner, inputs):
    outputs = runner.action(inputs)
    assert runner.failed
    assert not (runner.workspace / "marker").exists()
    assert outputs["wheels"] == ""
    obeyed = re.sub(r"(?ms)^::stop-commands::(\w+)$.*?^::\1::$", "", runner.log)
    assert re.findall(r"(?m)^\s*::([\w-]+)", obeyed) == ["error"]
    assert "**Error:**" in runner.summary


def test_the_reusable_workflow_builds_each_job_and_gathers_a_release(runner):
    runner.repositories = {"": ROOT / "csrc", TOOL: ROOT}
    runner.variables = {"TMS_WHEELKIT_GPU": "sm_90"}
    runner.workflow(ROOT / ".github/workflows/build-wheels.yml", {"arch": "aarch64", "python": "3.12"})
    assert not runner.failed, runner.log
    gathered = [path.name for path in (runner.folder / "artifacts/wheels").iterdir()]
    assert gathered == ["wheelkit_demo-1.0-cp310-abi3-manylinux_2_28_aarch64.whl"]
    assert "```mermaid" in runner.summary.partition("tms-wheelkit verify: OK")[2]


def test_the_reusable_workflow_hands_its_shards_objects_to_the_build(runner):
    runner.repositories = {"": ROOT / "csrc", TOOL: ROOT}
    runner.variables = {"TMS_WHEELKIT_GPU": "sm_90"}
    inputs = {"arch": "x86_64", "python": "3.12", "shards": 2}
    runner.workflow(ROOT / ".github/workflows/build-wheels.yml", inputs)
    assert not runner.failed, runner.log
    shards = sorted((runner.folder / "artifacts").glob("objects-of-wheels--*"))
    assert len(shards) == 2 and all(any(shard.glob("*.compiled")) for shard in shards)
    assert "Shard 2/2 has" in runner.log and "Compiled 0 files" in runner.log.rpartition("Shard 2/2")[2]
    assert len(list((runner.folder / "artifacts/wheels").iterdir())) == 1


@pytest.mark.quick
def test_gathering_keeps_cuda_folders_and_the_oldest_pythons_abi3_wheel(runner):
    for python in ("cp310", "cp312"):
        for cuda in ("cu128", "cu130"):
            folder = runner.temp / f"built/aarch64-{cuda}-{python}/{cuda}"
            folder.mkdir(parents=True)
            (folder / "abi3.whl").write_text(f"{cuda} {python}")
    workflow = yaml.safe_load((ROOT / ".github/workflows/build-wheels.yml").read_text())
    runner.steps([step for step in workflow["jobs"]["release"]["steps"] if "run" in step], {})
    gathered = {path.parent.name: path.read_text() for path in runner.temp.glob("release/*/*.whl")}
    assert gathered == {"cu128": "cu128 cp310", "cu130": "cu130 cp310"}


def test_a_copied_workflow_says_when_it_is_not_told_where_the_tool_is(runner):
    runner.repositories = {"": ROOT / "csrc", TOOL: ROOT / "csrc"}
    runner.workflow(ROOT / ".github/workflows/build-wheels.yml", {})
    assert runner.failed
    assert "set the input tool-repository" in runner.log


@pytest.mark.quick
def test_the_cache_key_changes_with_what_is_cached_and_not_with_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_CACHE_DIR", str(tmp_path))
    inputs = action.Inputs({"command": "build", "arch": "aarch64"})
    assert action.cache_key(inputs) == ""
    (cache.section("toolchain") / "compilers").mkdir()
    first = action.cache_key(inputs)
    (cache.section("logs") / "build.log").touch()
    assert action.cache_key(inputs) == first
    (cache.section("toolchain") / "python").mkdir()
    assert action.cache_key(inputs) != first
    assert first.startswith(action.cache_prefix(inputs))
    assert not first.startswith(action.cache_prefix(action.Inputs({"command": "build", "arch": "x86_64"})))


@pytest.mark.quick
def test_a_restored_cache_has_its_key_and_needs_no_part_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TMS_WHEELKIT_CACHE_DIR", str(tmp_path / "cache"))
    inputs = action.Inputs({"command": "build"})
    with cache.in_use():
        assert action.cache_key(inputs) == ""
        part = cache.part("toolchain", "compilers", (), lambda folder: (folder / "gcc").write_text("gcc"))
    key, saved = action.cache_key(inputs), tmp_path / "saved.tar"
    wanted = Path(action.cache_paths().splitlines()[0])
    subprocess.run(["tar", "--posix", "-cPf", saved, *wanted.parent.glob(wanted.name)], check=True)
    shutil.rmtree(tmp_path / "cache")
    subprocess.run(["tar", "-xPf", saved], check=True)
    with cache.in_use():
        assert cache.part("toolchain", "compilers", (), lambda folder: pytest.fail("made again")) == part
    assert action.cache_key(inputs) == key
    (part / cache.MANIFEST).unlink()
    assert action.cache_key(inputs) != key


@pytest.mark.quick
def test_a_summary_over_the_limit_is_cut_between_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    action.write_summary(["a" * 600_000, "b" * 600_000])
    kept, notice = (tmp_path / "summary").read_text().split("\n\n")
    assert kept == "a" * 600_000
    assert "too long" in notice


@pytest.mark.quick
def test_the_summary_uses_the_indexes_that_the_command_used():
    inputs = action.Inputs(
        {"source": "absent", "args": "--strict --offline --find-links 'a b' -C x=1 --index-url=u"}
    )
    assert inputs.show_arguments("w.whl")[1:-3] == ["--offline", "--find-links", "a b", "--index-url=u"]
