"""pyproject.toml, uv.lock and other tools' files as the input of -r."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import PURE, SPARK, judge, judged, versions

PROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.11"
dependencies = [
    "one<2",
    "absent; sys_platform == 'win32'",
]
[project.optional-dependencies]
Fast_GPU = ["two"]
all = ["app[fast-gpu]"]
[dependency-groups]
lint = ["three"]
ci = [{include-group = "lint"}]
"""
SELECTIONS = [
    ((), {"one"}),
    (("--extra", "all"), {"one", "two"}),
    (("--group", "ci"), {"one", "three"}),
    (("--extra", "fast-gpu", "--group", "lint"), {"one", "two", "three"}),
]


@pytest.fixture(autouse=True)
def packages(index):
    for name in ("one", "two", "three", "absent"):
        for version in ("1.0", "2.0"):
            index.wheel(name, version, tag=PURE)


def test_a_project_and_its_lock_give_the_same_packages_for_each_selection(index):
    Path("pyproject.toml").write_text(PROJECT)
    lock = [sys.executable, "-m", "uv", "lock", "-q", "--no-cache", "--python", sys.executable]
    subprocess.run([*lock, "--default-index", index.url], check=True)
    for arguments, names in SELECTIONS:
        expected = {name: "1.0" if name == "one" else "2.0" for name in names}
        for file in ("pyproject.toml", "uv.lock"):
            assert versions(judged("-r", file, "--index-url", index.url, *SPARK, *arguments)) == expected
    for file in ("pyproject.toml", "uv.lock"):
        assert "nope" in judged("-r", file, *SPARK, "--extra", "nope", exit_code=2)["error"]["message"]


def test_an_entry_is_named_by_its_line_and_the_rest_go_on(index):
    report = judge(
        index, PROJECT.replace('"one<2",', '"one<2",\n"two=1",\n"unknown",'), name="pyproject.toml"
    )
    assert [(each["file"].rpartition("/")[2], each["line"]) for each in report["findings"]] == [
        ("pyproject.toml", 8),
        ("pyproject.toml:9", None),
    ]
    assert versions(report)["one"] == "1.0"


def test_an_extra_of_its_own_that_is_gone_adds_nothing_as_in_uv(index):
    Path("pyproject.toml").write_text(PROJECT.replace("app[fast-gpu]", "app[fast-gpu,gone]"))
    lock = [sys.executable, "-m", "uv", "lock", "-q", "--no-cache", "--python", sys.executable]
    subprocess.run([*lock, "--default-index", index.url], check=True)
    for file in ("pyproject.toml", "uv.lock"):
        report = judged("-r", file, "--index-url", index.url, *SPARK, "--extra", "all")
        assert versions(report) == {"one": "1.0", "two": "2.0"}


def test_an_extra_of_its_own_that_only_a_build_can_list_is_skipped(index):
    text = '[project]\nname = "app"\ndynamic = ["optional-dependencies"]\ndependencies = ["one", "app[gpu]"]'
    report = judge(index, text, name="pyproject.toml")
    assert versions(report) == {"one": "2.0"} and "is source" in report["skipped"][0]["reason"]


@pytest.mark.parametrize("members", ["packages/*", "{}/packages/*"])
def test_a_workspace_member_is_found_by_a_relative_or_an_absolute_pattern(index, members):
    Path("packages/a").mkdir(parents=True)
    Path("packages/a/pyproject.toml").write_text('project.name = "two"')
    text = PROJECT.replace('"one<2",', '"one<2", "two",')
    text += f"[tool.uv]\nworkspace.members = ['{members.format(Path.cwd())}']\nsources.two.workspace = true"
    assert "packages/a is source" in str(judge(index, text, name="pyproject.toml")["skipped"])


def test_uvs_constraints_overrides_and_sources_count(index, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path.cwd()))
    index.wheel("top", tag=PURE, requires=["one>=2", "two", "intel-only"])
    text = f"""
        [project]
        name = "app"
        dependencies = ["top", "three"]
        [tool.uv]
        override-dependencies = ["one==1.0", "intel-only; platform_machine == 'x86_64'"]
        constraint-dependencies = ["two<2"]
        sources.three = {{path = "index/three-1.0-{PURE}.whl"}}
    """
    report = judge(index, text, name="pyproject.toml")
    assert versions(report) == dict.fromkeys(("top", "one", "two", "three"), "1.0") and not report["skipped"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("poetry.lock", "", "poetry export"),
        ("pyproject.toml", "[tool.poetry.dependencies]\none = '^1'", "poetry export"),
        ("Pipfile", "", "pipenv requirements"),
        ("environment.yml", "", "pip list --format=freeze"),
        ("pyproject.toml", "[project]\ndependencies = 'one'", "standard form"),
        ("pyproject.toml", "[project]\ndependencies = [1]", "standard form"),
        ("pyproject.toml", "project = 1", "standard form"),
        ("pyproject.toml", PROJECT + "[tool.uv]\nconstraint-dependencies = 'one'", "'one' is not a list"),
        ("pyproject.toml", PROJECT + "[tool.uv]\noverride-dependencies = 'one'", "'one' is not a list"),
        ("pyproject.toml", PROJECT + "[tool.uv]\ndev-dependencies = 'one'", "'one' is not a list"),
        ("pyproject.toml", PROJECT.replace(">=3.11", "<3.12"), "is for Python <3.12"),
        ("uv.lock", "version = 999", "uv export cannot read"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_next_step(index, name, text, words):
    assert words in str(judge(index, text, name=name, exit_code=2)["error"])
