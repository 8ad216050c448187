"""The manual's commands run, and its reference agrees with the code."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import tms_wheelkit
from scripts.write_reference import pages
from tests.support.cli import call_cli
from tests.support.projects import CSRC
from tests.support.verifying import cuda_wheel
from tms_wheelkit.cli.main import COMMANDS, cli
from tms_wheelkit.report.triage import CHECKS
from tms_wheelkit.settings import sources
from tms_wheelkit.settings.keys import Settings

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("[a-z]*/README.md")])
ON_PATH = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture
def workspace(tmp_path):
    """What the guides assume: the demo project, and in dist/ a wheel that cannot find cudart."""
    shutil.copytree(CSRC, tmp_path / "csrc")
    cuda_wheel(tmp_path / "dist", runpath="$ORIGIN:/usr/local/cuda/lib64")
    return tmp_path


@pytest.mark.parametrize("guide", ["first-wheel.md", "repair.md", "debugging.md"])
def test_a_guides_commands_run_as_written(workspace, guide):
    printed = ""
    for line in shell_lines(DOCS / guide):
        done = subprocess.run(
            ["bash", "-c", line], cwd=workspace, env=ON_PATH, capture_output=True, text=True
        )
        assert done.returncode == line.endswith("# exits with 1"), f"{line}\n{done.stdout}{done.stderr}"
        printed += done.stdout
    assert "OK" in printed
    assert all(sample in printed for sample in blocks(DOCS / guide, "text") if sample.startswith("loading"))


def test_the_readmes_sample_is_what_the_demo_prints(workspace):
    [demo] = re.findall(
        r"^\t\$\(BIN\)/(tms-wheelkit build .*)", (ROOT / "Makefile").read_text(), re.MULTILINE
    )
    done = subprocess.run(shlex.split(demo), cwd=workspace, env=ON_PATH, capture_output=True, text=True)
    [sample] = blocks(ROOT / "README.md", "text")
    varies = re.compile(r"[\d.]+ KiB|\d+ files?, and reused \d+")
    assert varies.sub("", done.stdout) == varies.sub("", sample)


def test_the_api_example_runs(workspace):
    [example] = blocks(DOCS / "report.md", "python")
    done = subprocess.run([sys.executable, "-c", example], cwd=workspace, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.quick
@each_page
def test_commands_settings_and_links_on_a_page_exist(page, tmp_path):
    for line in shell_lines(page):
        if found := re.search(r"(?:^|[ /(])tms-wheelkit ([a-z][^|>)&#]*)", line):
            name, *arguments = shlex.split(found[1])
            command = cli.get_command(click.Context(cli), name)
            given = command.make_context(name, arguments).params
            sources.from_flags({k: v for k, v in given.items() if hasattr(Settings, k) and v})
    for block in blocks(page, "toml"):
        (tmp_path / "pyproject.toml").write_text(block)
        sources.with_project_settings(Settings(), tmp_path)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.quick
def test_the_generated_reference_is_current():
    assert [page.name for page, text in pages().items() if page.read_text() != text] == [], "run make format"


@pytest.mark.quick
def test_every_check_has_an_entry():
    text = (DOCS / "checks.md").read_text() + (DOCS / "source-checks.md").read_text()
    assert sorted(re.findall(r"^### `?([a-z0-9-]+)`?$", text, re.MULTILINE)) == sorted(CHECKS)


@pytest.mark.quick
def test_every_field_and_public_name_is_described():
    schema = json.loads((ROOT / "tms_wheelkit" / "data" / "report.schema.json").read_text())
    fields = [name for part in (schema, *schema["$defs"].values()) for name in part.get("properties", ())]
    names = [name for name in tms_wheelkit.__all__ if getattr(tms_wheelkit, name) and name != "__version__"]
    text = (DOCS / "report.md").read_text()
    assert [name for name in (*fields, *names) if not re.search(rf"`{name}[`(]", text)] == []


@pytest.mark.quick
def test_the_readme_lists_every_page():
    assert [
        page.name
        for page in DOCS.glob("*.md")
        if f"(docs/{page.name})" not in (ROOT / "README.md").read_text()
    ] == []


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"tms-wheelkit {command}" in call_cli(command, "--help").stdout.partition("Examples:")[2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ver", "verify"), ("build --link-m", "--link-mode"), ("repair --link-mode pre", "preload")],
)
def test_completion_in_bash(typed, offered):
    words = ["tms-wheelkit", *typed.split()]
    script = (
        'eval "$(_TMS_WHEELKIT_COMPLETE=bash_source tms-wheelkit)"\n'
        f"COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}\n"
        '_tms_wheelkit_completion tms-wheelkit; echo "${COMPREPLY[@]}"'
    )
    assert (
        subprocess.run(["bash", "-c", script], env=ON_PATH, capture_output=True, text=True).stdout
        == f"{offered}\n"
    )
