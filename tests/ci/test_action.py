"""The action's steps and the reusable workflow's jobs, run as a GitHub runner would run them."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support import binaries
from tests.support.cli import call_cli
from tests.support.github import ROOT, TOOL, Runner
from tests.support.github_server import GitHubServer
from tests.support.index_server import IndexServer
from tests.support.projects import write_files
from tests.support.session import default_session
from tests.support.wheels import make_wheel
from tms_wheelkit import cache
from tms_wheelkit.builder.compile.install import provision_build_tools
from tms_wheelkit.ci import action, job_cache
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.host import write_script

RELEASED = Path(__file__).parent / "released"  # what the first release's init wrote
DEMO = "wheelkit_demo-1.0-cp310-abi3-manylinux_2_28_{}.whl"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """One runner's disk, so that the tool is installed once.

    It has no Python 3.12, and setup-python's is as in a container: away from where its library is looked for.
    """
    folder = tmp_path_factory.mktemp("runner")
    write_script(folder / "bin/python3.12", "exit 127")
    python, libraries = folder / "tools/bin/python", folder / "tools/lib"
    python.parent.mkdir(parents=True)
    libraries.mkdir()
    shutil.copy(Path(sys.executable).resolve(), python)
    for own in (Path(sysconfig.get_path("stdlib")), *Path(sys.base_prefix).glob("lib/libpython3*")):
        (libraries / own.name).symlink_to(own)
    shutil.copy(binaries.library(arch=host_arch()), libraries / "libmoved.so")
    for edit in (["--remove-rpath"], ["--add-needed", "libmoved.so"]):
        subprocess.run([Path(sys.executable).with_name("patchelf"), *edit, python], check=True)
    assert (
        "cannot open shared object" in subprocess.run([python, "-V"], capture_output=True, text=True).stderr
    )
    return folder


@pytest.fixture
def runner(machine, tmp_path, monkeypatch):
    workspace = tmp_path / "work space"
    workspace.mkdir()
    for used in ("artifacts", "runner temp/built", "runner temp/release"):
        shutil.rmtree(machine / used, ignore_errors=True)
    monkeypatch.setenv("PATH", f"{machine / 'bin'}:{os.environ['PATH']}")
    return Runner(machine, workspace, python=machine / "tools/bin/python")


@pytest.fixture
def demo(runner, tmp_path):
    """A repository with one small build."""
    folder = shutil.copytree(ROOT / "csrc", tmp_path / "demo")
    settings = (folder / "pyproject.toml").read_text().replace('"aarch64", "x86_64"', '"x86_64"')
    (folder / "pyproject.toml").write_text(f'{settings}python = "3.12"\ngpu = "sm_90"\n')
    runner.repositories = {"": folder, TOOL: ROOT}
    return folder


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

    (_, compiled), (_, toolchain) = runner.saved_caches
    assert compiled == [str(cache.section("compiled")), str(cache.section("hints"))]
    archives = {file.name for pattern in toolchain for file in Path("/").glob(pattern[1:])}
    assert any(name.startswith("nvidia_cuda_nvcc") for name in archives)
    assert not any(name.startswith(("torch", "setuptools")) for name in archives)


def test_a_failed_or_cancelled_build_keeps_what_it_compiled_and_no_half_toolchain(runner):
    fails = "import subprocess; subprocess.run(['gcc', '-c', 'new.c']); raise SystemExit('no')"
    write_files(runner.workspace, {"setup.py": fails, "new.c": f"int salt_{os.urandom(8).hex()};"})
    inputs = action.ActionInputs({"command": "build", "source": "."})
    before = job_cache.compiled_key(inputs).rpartition("-")[2]
    runner.cancel_after = "run"
    runner.action({})
    ((saved, _),) = runner.saved_caches
    assert runner.failed and saved.startswith("tms-wheelkit-compiled-") and saved.rpartition("-")[2] != before


def test_a_python_3_12_on_the_path_is_used_in_place_of_setup_pythons(runner, tmp_path, monkeypatch):
    (tmp_path / "python3.12").symlink_to(sys.executable)
    monkeypatch.setattr(runner, "actions_setup_python", lambda given: pytest.fail("it may not start here"))
    runner.variables, runner.installs = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, False
    assert json.loads(runner.action({"command": "matrix"})["matrix"])["include"]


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
    assert action.ActionInputs({"command": "build"}).variables() == expected
    assert "--time-limit=2h" in action.ActionInputs({"command": "build", "time-limit": "2h"}).command_line()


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


@pytest.mark.parametrize("strict", [False, True])
def test_a_warning_fails_a_wheel_only_with_strict_whatever_else_fails(runner, strict):
    module = binaries.module(runpath="/opt/mine/lib")
    warned = make_wheel(runner.workspace / "dist", {"warned/_C.so": module}, name="warned")
    wheels = f"dist/{warned.name}\ndist/absent-1.0-py3-none-any.whl"
    outputs = runner.action(
        {"command": "verify", "wheels": wheels, "cache": "false", "args": "--strict" if strict else ""}
    )
    assert runner.failed and "/opt/mine/lib" in runner.summary
    assert outputs["wheels"] == ("" if strict else f"dist/{warned.name}")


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


@pytest.mark.parametrize("workflow", ["wheels-with-uses.yml", "wheels-with-copy.yml"])
def test_the_first_releases_workflows_still_build_and_publish(runner, demo, tmp_path, workflow):
    shutil.copytree(RELEASED, demo / ".github/workflows")
    runner.skips_spread = False  # their conditions do not allow for that
    runner.event, runner.tag = "release", "v7.0"  # which was never held to the version
    with IndexServer(tmp_path / "pypi") as runner.pypi:
        runner.workflow(RELEASED / workflow)
    assert not runner.failed, runner.log
    assert list(runner.pypi.files) == [DEMO.format("x86_64")]
    assert {(label, container) for _, label, container in runner.started} == {("ubuntu-24.04", "")}
    assert "```mermaid" in runner.summary.partition("tms-wheelkit verify: OK")[2]


def test_a_tag_goes_through_shards_in_a_container_to_a_github_release(runner, demo, tmp_path):
    assert call_cli("init", demo, "--publish", "github", "--uses", f"{TOOL}@v1").returncode == 0
    workflow, more = demo / ".github/workflows/wheels.yml", ["shards: 2", "container: image", "runner: big"]
    more.append("timeout-minutes: 3000")
    workflow.write_text(workflow.read_text().replace("source:", "\n      ".join([*more, "source:"])))
    runner.event, runner.tag, runner.in_container = "push", "v1.0", True
    with GitHubServer(tmp_path) as github:
        runner.variables = github.variables()
        runner.workflow(workflow)
    assert not runner.failed, runner.log
    shards = sorted((runner.folder / "artifacts").glob("objects-of-wheels--*"))
    assert len(shards) == 2 and all(any(shard.glob("*.compiled")) for shard in shards)
    assert "Shard 2/2 has" in runner.log and "Compiled 0 files" in runner.log.rpartition("Shard 2/2")[2]
    assert DEMO.format("x86_64") in github.uploaded and github.deployed
    assert ("build", "big", "image") in runner.started and runner.time_limits["build"] == 3000
    assert sum(key.startswith("tms-wheelkit-toolchain-") for key, _ in runner.saved_caches) == 1


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        ({"arm-runner": "gh200"}, ["gh200", "ubuntu-24.04"]),
        ({"native-arm": True}, ["ubuntu-24.04-arm", "ubuntu-24.04"]),
    ],
)
def test_the_runner_of_each_architecture(runner, monkeypatch, inputs, labels):
    runner.repositories, runner.installs = {"": ROOT / "csrc", TOOL: ROOT}, False
    run_steps = runner.steps

    def only_the_plans(steps, context, *more):
        return run_steps([] if context.get("needs") else steps, context, *more)

    monkeypatch.setattr(runner, "steps", only_the_plans)
    runner.workflow(ROOT / ".github/workflows/build-wheels.yml", inputs)
    assert [label for job, label, _ in runner.started if job == "build"] == labels


def test_a_copied_workflow_says_when_it_is_not_told_where_the_tool_is(runner):
    runner.repositories = {"": ROOT / "csrc", TOOL: ROOT / "csrc"}
    runner.workflow(ROOT / ".github/workflows/build-wheels.yml", {})
    assert runner.failed
    assert "set the input tool-repository" in runner.log


@pytest.mark.quick
def test_jobs_share_a_toolchain_entry_but_not_their_compile_results():
    one, other, x86 = (
        action.ActionInputs({"command": "build", "arch": "aarch64", "python": "3.11", **more})
        for more in ({}, {"python": "3.12", "torch": "2.11", "shard": "1/2"}, {"arch": "x86_64"})
    )
    assert job_cache.toolchain_key(one) == job_cache.toolchain_key(other) != job_cache.toolchain_key(x86)
    assert len(set(map(job_cache.compiled_prefix, (one, other, x86)))) == 3


def test_results_that_a_build_did_not_use_leave_its_entry(tmp_path, monkeypatch):
    ccache = provision_build_tools(host_arch(), default_session()) / "bin" / "ccache"
    compiler = binaries.compilers(host_arch()).cc
    monkeypatch.setenv("TMS_WHEELKIT_CACHE_DIR", str(tmp_path / "cache"))
    write_files(tmp_path, {"old.c": "int old;", "kept.c": "int kept;"})
    inputs = action.ActionInputs({"command": "build"})

    def key_after_compiling(name):
        command = [
            ccache,
            f"cache_dir={cache.section('compiled')}",
            "direct_mode=false",
            compiler,
            "-c",
            name,
        ]
        subprocess.run(command, cwd=tmp_path, check=True)
        return job_cache.compiled_key(inputs)

    alone = key_after_compiling("kept.c")
    assert key_after_compiling("old.c") != alone
    for restored in cache.section("compiled").rglob("*"):
        os.utime(restored, (1000, 1000))
    key_after_compiling("kept.c")
    job_cache.drop_unused_results(since=2000)
    assert job_cache.compiled_key(inputs) == alone


@pytest.mark.quick
def test_a_summary_over_the_limit_is_cut_between_wheels(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    action.write_summary(["a" * 600_000, "b" * 600_000])
    kept, notice = (tmp_path / "summary").read_text().split("\n\n")
    assert kept == "a" * 600_000
    assert "too long" in notice


@pytest.mark.quick
def test_the_summary_uses_the_indexes_that_the_command_used():
    inputs = action.ActionInputs(
        {"source": "absent", "args": "--strict --offline --find-links 'a b' -C x=1 --index-url=u"}
    )
    assert inputs.show_command_line("w.whl")[1:-3] == ["--offline", "--find-links", "a b", "--index-url=u"]
