"""What the workflow's first job refuses, and leaves out, with a token that may only read."""

import json
import subprocess

import pytest

from tests.support.cli import call_cli
from tests.support.github_server import READS, WRITES, GitHubServer
from tests.support.index_server import IndexServer
from tests.support.projects import write_files
from tests.support.sites import wheel
from tms_wheelkit.ci.publish import publish_on_github

TAG = "cp312-cp312-manylinux_2_28_aarch64"
PROJECT = (
    '[project]\nname = "demo"\n{}\n[tool.tms-wheelkit]\narch = "aarch64"\npython = ["3.12", "3.13"]\n{}\n'
)


@pytest.fixture
def github(tmp_path, monkeypatch):
    with GitHubServer(tmp_path) as server:
        server.draft_lag = 0
        job = {"GH_TOKEN": WRITES, "GITHUB_REF_TYPE": "tag", "GITHUB_REF_NAME": "v1.0"}
        for name, value in (server.variables() | job).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def run(tag="v1.0", *, version='version = "1.0"', settings="", place="github"):
        project = write_files(tmp_path / "demo", {"pyproject.toml": PROJECT.format(version, settings)})
        monkeypatch.setenv("GH_TOKEN", READS)
        monkeypatch.setenv("GITHUB_REF_NAME", tag)
        return call_cli("matrix", project, f"--publishes-to={place}", "--only-missing=true")

    return run


def pythons(result):
    assert result.returncode == 0, result.stderr
    return [entry["python"] for entry in json.loads(result.stdout)["include"]]


@pytest.mark.parametrize(
    ("server", "given", "said"),
    [
        ({"pages_source": None}, {}, "Pages does not publish the branch gh-pages"),
        ({"pages_source": {"branch": "main", "path": "/docs"}}, {}, "Pages does not publish"),
        ({"is_private": True}, {}, "the repository is private"),
        ({}, {"tag": "v1.1"}, "the tag is v1.1, but demo has version 1.0"),
        ({}, {"tag": "1!1.0", "version": 'version = "1!1.0"'}, "GitHub renames a file"),
        ({}, {"settings": 'cuda = ["12.8", "13.0"]'}, "add local-version = true"),
    ],
)
def test_what_would_stop_a_publish(github, plan, server, given, said):
    vars(github).update(server)
    result = plan(**given)
    assert (result.returncode, result.stdout) == (2, "") and said in result.stderr


def test_an_immutable_release_is_found_and_the_tag_that_is_offered_works(github, plan, tmp_path):
    publish_on_github([wheel(tmp_path, tag=TAG)])
    said = plan().stderr
    assert "the release v1.0 is published and immutable" in said
    offered = said.split()[-1]
    assert pythons(plan(offered)) == pythons(plan(offered, version='dynamic = ["version"]')) == ["3.13"]
    github.releases.clear()
    assert pythons(plan()) == ["3.12", "3.13"]  # the site's link is dead


def test_a_release_that_is_nearly_full(github, plan, tmp_path):
    github.is_immutable = False
    write_files(tmp_path / "assets", {f"{number}.txt": "" for number in range(997)})
    github.add_release("v1.0", (tmp_path / "assets").iterdir())
    assert "would have over 1000 files" in plan().stderr


def test_a_site_that_cannot_be_read_is_not_taken_for_an_empty_one(github, plan, tmp_path):
    pages = write_files(tmp_path / "pages", {"whl/tms-wheelkit-index.json": "<<<<<<< HEAD"})
    git = ["git", "-C", pages, "-c", "user.name=t", "-c", "user.email=t@example.test"]
    for command in (
        ["init"],
        ["add", "."],
        ["commit", "-mx"],
        ["push", github.git, "HEAD:refs/heads/gh-pages"],
    ):
        subprocess.run([*git, *command], check=True, capture_output=True)
    assert "is damaged" in plan().stderr
    github.git.rename(tmp_path / "out of reach")
    result = plan()
    assert (result.returncode, result.stdout) == (3, "") and "git failed" in result.stderr


def test_for_pypi_only_the_main_index_counts(plan, tmp_path, monkeypatch):
    with IndexServer(tmp_path / "pypi") as pypi, IndexServer(tmp_path / "nightly") as nightly:
        pypi.wheel("demo", tag=TAG)
        nightly.wheel("demo", tag=TAG.replace("312", "313"))
        monkeypatch.setenv("GITHUB_REF_TYPE", "tag")
        indexes = f'index-url = "{pypi.url}"\nextra-index-url = "{nightly.url}"'
        assert pythons(plan(place="pypi", settings=indexes)) == ["3.13"]


@pytest.mark.parametrize("merges", ["false", "true"])
def test_a_run_names_the_wheels_that_pypi_cannot_take_together(plan, monkeypatch, merges):
    monkeypatch.setenv("GITHUB_REF_TYPE", "tag")
    result = plan(place="pypi", settings=f'cuda = ["12.8", "13.0"]\nno-index = true\nmerge-cuda = {merges}')
    assert pythons(result)
    assert ("cu128 and cu130" in result.stderr) is (merges == "false")
