"""The last jobs of a release: one Requires-Dist, the comparison with the release before, and publishing."""

import subprocess
import sys

import pytest
from packaging.metadata import Metadata

from tests.support import binaries
from tests.support.cli import call_cli
from tests.support.github import ROOT, TOOL, Runner
from tests.support.github_server import GitHubServer
from tests.support.index_server import IndexServer
from tests.support.projects import write_files
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.ci.release import gather_release
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import ARCHES

TOKEN = {"GH_TOKEN": "the-token"}


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "work").mkdir()
    return Runner(tmp_path, tmp_path / "work", {TOOL: ROOT}, event="push", tag="v1.1", installs=False)


@pytest.fixture
def pypi(runner, tmp_path):
    with IndexServer(tmp_path / "pypi") as runner.pypi:
        runner.variables["TMS_WHEELKIT_INDEX_URL"] = runner.pypi.url
        yield runner.pypi


@pytest.fixture
def github(runner, tmp_path):
    with GitHubServer(tmp_path) as server:
        runner.variables |= server.variables()
        yield server


def wheel(folder, version="1.1", arch="aarch64", text="", **options):
    files = {"demo/_C.so": binaries.module(arch=arch), "demo/__init__.py": text}
    return make_wheel(folder, files, version=version, tag=f"cp312-cp312-manylinux_2_28_{arch}", **options)


def release(runner, place=""):
    inputs = {"command": "release", "wheels": "built/*", "output-dir": "dist", "publishes-to": place}
    return runner.action(inputs, env=TOKEN)


def publish(runner):
    runner.failed = False
    runner.action({"command": "publish", "wheels": "dist"}, env=TOKEN)


def installed(github, channel, folder):
    """The text of demo/__init__.py that pip gets for aarch64."""
    target = [
        "--platform=manylinux_2_28_aarch64",
        "--python-version=3.12",
        "--only-binary=:all:",
        "--no-compile",
    ]
    places = ["--index-url", f"{github.index}/{channel}/", "--target", folder, "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install", "-q"]
    subprocess.run([*pip, *target, *places, "demo"], check=True)
    return (folder / "demo/__init__.py").read_text()


def test_the_jobs_wheels_get_one_requires_dist_and_keep_their_binaries(runner, pypi):
    pypi.wheel("for-arm", tag="py3-none-any")
    built = runner.workspace / "built"
    arm = wheel(built / "aarch64-cp310/cu130", requires=["for-arm"])
    x86 = wheel(built / "x86_64-cp310/cu130", arch="x86_64")
    wheel(built / "x86_64-cp312/cu130", arch="x86_64", text="# a later Python's copy")
    apart = wheel(built / "x86_64-cp310/cu128", arch="x86_64")
    before = {path: path.read_bytes() for path in built.rglob("*.whl")}

    outputs = release(runner)

    assert not runner.failed and "release-inconsistent" not in runner.log, runner.log
    assert len(outputs["wheels"].splitlines()) == 3
    for own in (arm, x86):
        new = members_of(runner.workspace / "dist/cu130" / own.name)
        requires = Metadata.from_email(new["demo-1.1.dist-info/METADATA"]).requires_dist
        assert [*map(str, requires)] == ['for-arm; platform_machine == "aarch64"']
        assert all(new[name] == data for name, data in members_of(own).items() if name.startswith("demo/"))
    assert (runner.workspace / "dist/cu128" / apart.name).read_bytes() == before[apart]
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("place", ["pypi", "github"])
def test_what_the_previous_release_had_must_stay(runner, pypi, github, place):
    # Neither a pre-release, nor this release's own files from an earlier try, are the one before.
    for version, arches in {
        "0.9": ["aarch64"],
        "1.0": ARCHES,
        "1.1rc1": ["aarch64"],
        "1.1": ["aarch64"],
    }.items():
        files = [pypi.add("demo", wheel(pypi.folder, version, arch)) for arch in arches]
        github.add_release(f"v{version}", files)
    wheel(runner.workspace / "built/aarch64")
    release(runner, place)
    assert runner.failed and "demo 1.0 has x86_64 wheels, and this release has none" in runner.log


def test_a_first_release_has_nothing_to_compare_with(runner, pypi):
    pypi.wheel("demo", "0.0.1", tag="py3-none-any")  # which only holds the name
    wheel(runner.workspace / "built/aarch64")
    release(runner, "pypi")
    assert not runner.failed and "demo has no release before 1.1" in runner.log, runner.log


@pytest.mark.parametrize(
    ("tag", "place", "said"),
    [
        ("v1.2", "pypi", "the tag is v1.2, but demo has version 1.1"),
        ("v1.1.0", "github", "set local-version = true"),
        ("v1.1", "conda", "use pypi or github"),
    ],
)
def test_what_could_not_be_published_is_refused_before_it_is(runner, tag, place, said):
    for cuda in ("cu128", "cu130"):
        wheel(runner.workspace / "built" / cuda / cuda)
    runner.tag = tag
    release(runner, place)
    assert runner.failed and said in runner.log.rpartition("::error")[2]


@pytest.mark.quick
def test_the_release_is_not_gathered_inside_one_of_its_parts(tmp_path):
    with pytest.raises(SettingsError, match="is inside"):
        gather_release([tmp_path], tmp_path / "dist")
    assert not list(tmp_path.iterdir())


def test_a_rerun_skips_what_pypi_has(runner, pypi, tmp_path):
    project = write_files(tmp_path / "project", {"setup.py": ""})
    assert call_cli("init", project, "--publish", "pypi", "--uses", f"{TOOL}@v1").returncode == 0
    built = [wheel(tmp_path / "artifacts/wheels", arch=arch) for arch in ARCHES]
    write_files(tmp_path / "artifacts/wheels", {"debug/symbols.debug": ""})
    pypi.add("demo", built[0])
    runner.workflow(project / ".github/workflows/wheels.yml", only="publish")
    assert not runner.failed and list(pypi.files) == [each.name for each in built]


def test_a_broken_upload_publishes_nothing_and_a_rerun_adds_the_rest(runner, github, tmp_path):
    dist = runner.workspace / "dist"
    first, second = (wheel(dist, f"1.1+cu{cuda}", text=f"# {cuda}") for cuda in (128, 130))
    github.breaks = second.name
    publish(runner)
    assert runner.failed and "The upload broke off" in runner.log
    assert not github.deployed and all(each["draft"] for each in github.releases.values())

    github.breaks = None
    wheel(dist, "1.1+cu128", text="# built again, with other bytes")
    publish(runner)
    assert not runner.failed, runner.log
    assert len(github.releases) == 1 and len(github.uploaded) == len(set(github.uploaded)) == 4
    assert f"{first.name} is published already, with other bytes" in runner.log
    assert installed(github, "cu128", tmp_path / "cu128") == "# 128"

    site, github.uploaded = github.deployed, []
    publish(runner)
    assert not runner.failed and not github.uploaded and github.deployed == site


def test_the_next_release_adds_to_the_site_and_leaves_its_other_pages(runner, github, tmp_path):
    docs = write_files(tmp_path / "docs", {"index.html": "the manual"})
    git = ["git", "-C", docs, "-c", "user.name=t", "-c", "user.email=t@example.test"]
    for command in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "docs"],
        ["push", github.git, "HEAD:refs/heads/gh-pages"],
    ):
        subprocess.run([*git, *command], check=True, capture_output=True)
    old = wheel(runner.workspace / "dist")
    publish(runner)
    old.unlink()
    new = wheel(runner.workspace / "dist", "1.2rc1")
    runner.tag = "v1.2rc1"
    publish(runner)
    assert not runner.failed, runner.log
    assert [each["prerelease"] for each in github.releases.values()] == [False, True]
    page = github.answer_publicly("/pages/whl/simple/demo/")[1].decode()
    assert f"/download/v1.1/{old.name}" in page and f"/download/v1.2rc1/{new.name}" in page
    assert github.answer_publicly("/pages/") == (200, b"the manual")
    assert github.answer_publicly("/pages/.nojekyll")[0] == 404


@pytest.mark.parametrize(
    ("version", "source", "said"),
    [
        ("1.1", None, "have Pages deploy from the root of gh-pages"),
        ("1!1.1", {}, "has no file named demo-1!1.1"),
    ],
)
def test_an_index_that_pip_could_not_use_is_no_success(runner, github, version, source, said):
    github.pages_source = source
    wheel(runner.workspace / "dist", version)
    publish(runner)
    assert runner.failed and said in runner.log
