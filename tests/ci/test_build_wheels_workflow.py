"""Whole workflows over several runs. A build job here only writes the wheel that its inputs name."""

import hashlib
import re
import shutil
from pathlib import Path

import pytest

from tests.support import binaries
from tests.support.cli import call_cli
from tests.support.environments import kernels
from tests.support.github import ROOT, TOOL, Runner
from tests.support.github_server import GitHubServer
from tests.support.index_server import IndexServer
from tests.support.projects import write_files
from tests.support.wheels import make_wheel
from tests.verify.test_device_load import DRIVER
from tms_wheelkit.platforms import host_arch

RELEASED = Path(__file__).parent / "released-0.2.0"  # as its init wrote them
PROJECT = '[project]\nname = "demo"\nversion = "1.0"\n'
TARGET = ("--arch", "aarch64", "--python", "3.12", "--publish", "github", "--uses", f"{TOOL}@v1")


class QuickRunner(Runner):
    module_source = ""

    def action(self, inputs, path=ROOT, env=None):
        if inputs.get("command", "build") != "build":
            return super().action(inputs | {"cache": "false"}, path, env)
        if inputs.get("shard"):
            return Path(inputs["objects"]).mkdir()
        name, _, version = (
            inputs["source"].rpartition("==") if "==" in inputs["source"] else ("demo", "", self.version)
        )
        abi = "cp" + inputs["python"].replace(".", "")
        files = {f"{name}/__init__.py": "", f"{name}/_C.so": binaries.module(source=self.module_source)}
        version += "+cu" + inputs["cuda"].replace(".", "")
        tag = f"{abi}-{abi}-manylinux_2_28_aarch64"
        self.built.append(
            make_wheel(Path(inputs["output-dir"]), files, name=name, version=version, tag=tag).name
        )
        return {}


@pytest.fixture
def github(tmp_path):
    with GitHubServer(tmp_path) as server:
        server.draft_lag = 0
        yield server


@pytest.fixture
def push(tmp_path, github):
    """Runs the workflow of tmp_path/repository for a tag, or with none for a pull request."""

    def run(tag, *, variables=None, **attributes):
        shutil.rmtree(tmp_path / "artifacts", ignore_errors=True)
        repositories = {"": tmp_path / "repository", TOOL: ROOT}
        runner = QuickRunner(tmp_path, tmp_path / "work", repositories, tag=tag, installs=False)
        vars(runner).update(built=[], version=tag.lstrip("v").partition("+")[0] or "1.0", **attributes)
        runner.variables = github.variables() | (variables or {})
        runner.workflow(tmp_path / "repository/.github/workflows/wheels.yml")
        return runner

    return run


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def jobs(runner):
    assert not runner.failed, runner.log
    return [job for job, *_ in runner.started]


def test_a_python_that_is_added_is_all_that_is_built_and_the_release_is_compared_whole(
    push, github, tmp_path
):
    project = write_files(tmp_path / "repository", {"pyproject.toml": PROJECT})
    assert call_cli("init", project, *TARGET).returncode == 0
    files, tag = {"demo/_C.so": binaries.module()}, "cp312-cp312-manylinux_2_28_aarch64"
    github.add_release("v0.9", [make_wheel(tmp_path, files, version="0.9+cu130", tag=tag)])
    first = push("v1.0")
    assert jobs(first) == ["plan", "build", "release", "gpu", "publish"]
    assert github.requests.count("GET /releases") == 1
    uploaded = next(each["data"] for each in github.assets.values() if each["name"] == first.built[0])
    assert first.attested == {hashlib.sha256(uploaded).hexdigest()}

    again = push("v1.0")
    assert jobs(again) == ["plan"] and "Nothing to build" in again.summary
    assert jobs(push("")) == ["plan", "build", "release", "gpu"]  # a pull request may have changed the code

    # Alone, the new wheel would have lost 0.9's Python 3.12.
    edit(project / "pyproject.toml", '["3.12"]', '["3.12", "3.13"]')
    more = push("v1.0+2")
    assert jobs(more)[-1] == "publish" and more.built == [first.built[0].replace("312", "313")]
    assert github.answer_publicly("/pages/whl/cu130/demo/")[1].count(b"data-core-metadata") == 2


def test_the_documented_repository_of_other_peoples_packages(push, github, tmp_path):
    guide = (ROOT / "docs/reference/ci.md").read_text()
    (command,) = re.findall(r"(?m)^tms-wheelkit (init packages\.txt .*)", guide)
    project = write_files(tmp_path / "repository", {"packages.txt": "one==2.0\n", "recipes.toml": ""})
    # This index has no torch.
    arguments = re.sub(r"--torch \S+", "", command).replace("OWNER/tms-wheelkit", TOOL).split()
    assert call_cli("init", project / "packages.txt", *arguments[2:]).returncode == 0
    assert 'recipes = ["recipes.toml"]' in (project / "pyproject.toml").read_text()
    with IndexServer(tmp_path / "index") as index:
        for name, version in (("one", "2.0"), ("two", "0.3")):
            index.sdist(name, version, {"setup.py": "", "PKG-INFO": f"Name: {name}\nVersion: {version}\n"})
        given = {"variables": {"TMS_WHEELKIT_INDEX_URL": index.url, "TMS_WHEELKIT_IGNORE": "no-gpu-code"}}
        assert jobs(push("2027.1", **given))[-1] == "publish"
        edit(project / "packages.txt", "\n", "\ntwo  # its newest release\n")
        second = push("2027.2", **given)
    assert jobs(second)[-1] == "publish" and [name.split("-")[:2] for name in second.built] == [
        ["two", "0.3+cu130"]
    ]
    assert re.findall(rb'href="(\w+)/"', github.answer_publicly("/pages/whl/cu130/")[1]) == [b"one", b"two"]


@pytest.mark.parametrize("has_gpu", [True, False])
def test_with_a_gpu_runner_only_what_a_gpu_loaded_is_published(push, github, tmp_path, has_gpu):
    project = write_files(tmp_path / "repository", {"pyproject.toml": PROJECT})
    assert call_cli("init", project, *TARGET).returncode == 0
    edit(project / ".github/workflows/wheels.yml", "source:", "gpu-runner: h100\n      source:")
    driver = DRIVER if has_gpu else DRIVER.replace("*count = 1", "*count = 0")
    shutil.copy(binaries.library("libcuda.so.1", source=driver, arch=host_arch()), tmp_path / "libcuda.so.1")
    runner = push("v1.0", variables={"LD_LIBRARY_PATH": str(tmp_path)}, module_source=kernels(90))
    assert ("gpu", "h100", "") in runner.started, runner.log
    assert (runner.failed, bool(github.uploaded)) == (not has_gpu, has_gpu), runner.log
    assert ("on this machine's Test GPU" if has_gpu else "no GPU of this runner loaded") in runner.log


@pytest.mark.parametrize("workflow", ["wheels-with-uses.yml", "wheels-with-copy.yml"])
def test_the_last_releases_workflows_still_publish(push, github, tmp_path, workflow):
    settings = '[tool.tms-wheelkit]\narch = "aarch64"\npython = "3.12"\nlocal-version = true\n'
    project = write_files(tmp_path / "repository", {"pyproject.toml": PROJECT + settings})
    folder = shutil.copytree(RELEASED, project / ".github/workflows")
    (folder / workflow).rename(folder / "wheels.yml")
    # Their publish job runs only if no job before it is skipped.
    edit(folder / "wheels.yml", "source:", "shards: 1\n      source:")
    for _ in range(2 if "uses" in workflow else 1):  # it needs the artifact on a rerun too
        runner = push("v1.0")
        assert jobs(runner)[-1] == "publish"
    assert github.uploaded[0] == runner.built[0] and github.deployed
