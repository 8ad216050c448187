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
from tms_wheelkit.runtime.host import host_has_sve
from tms_wheelkit.settings import sources
from tms_wheelkit.settings.keys import Settings

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("[a-z]*/README.md")])
WITH_LARGE_DOWNLOADS = {"requirements", "smaller-wheels", "someone-elses-package", "torch-extension"}
GUIDES = [
    pytest.param(page, id=page.stem, marks=[pytest.mark.real] if page.stem in WITH_LARGE_DOWNLOADS else [])
    for page in sorted(DOCS.glob("guides/*.md"))
]
UNUSUAL_WORDS = re.compile(
    r"\b(processors?|folders?|cure[sd]?|mend(s|ed|ing)?|twins?|stand-ins?|serve[sd]?|judge[sd]?|floors?)\b",
    re.I,
)
ON_PATH = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shell_lines(page):
    return [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture
def workspace(tmp_path):
    """What the guides assume: the demo projects, and in dist/ a wheel that cannot find cudart."""
    for project in (CSRC, ROOT / "tests/projects/torch_extension"):
        shutil.copytree(project, tmp_path / project.relative_to(ROOT))
    cuda_wheel(tmp_path / "dist", runpath="$ORIGIN:/usr/local/cuda/lib64")
    return tmp_path


def transcript(page):
    """Each command of its console blocks, with the lines of output that are shown."""
    for block in blocks(page, "console"):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = entry.splitlines()
            yield command, [line for line in shown if line not in ("", "...")]


def without_figures(line):
    """Sizes, counts and the newest release's version are not the same on every day and machine."""
    return re.sub(r"\d[\d.,]*( files?)?", "0", " ".join(line.split()))


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guides_commands_print_what_it_shows(workspace, guide):
    commands = list(transcript(guide))
    assert any(shown for _, shown in commands)
    for command, shown in commands:
        done = subprocess.run(
            ["bash", "-c", f"exec 2>&1; {command}"],
            cwd=workspace,
            env=ON_PATH,
            capture_output=True,
            text=True,
        )
        assert done.returncode == int(command.partition("# exits with ")[2] or 0), f"{command}\n{done.stdout}"
        printed = map(without_figures, done.stdout.splitlines())
        for line in shown:
            start = without_figures(line.removesuffix("..."))
            assert any(each.startswith(start) for each in printed), f"{line}\n\n{done.stdout}"


def test_the_examples_of_repair_run(workspace):
    for line in shell_lines(REFERENCE / "repair.md"):
        done = subprocess.run(shlex.split(line), cwd=workspace, env=ON_PATH, capture_output=True, text=True)
        assert done.returncode == 0 and "OK" in done.stdout, f"{line}\n{done.stdout}{done.stderr}"


def test_the_readmes_sample_is_what_the_demo_prints(workspace):
    [demo] = re.findall(
        r"^\t\$\(BIN\)/(tms-wheelkit build .*)", (ROOT / "Makefile").read_text(), re.MULTILINE
    )
    done = subprocess.run(shlex.split(demo), cwd=workspace, env=ON_PATH, capture_output=True, text=True)
    [sample] = blocks(ROOT / "README.md", "text")
    varies = re.compile(r"[\d.]+ KiB|\d+ files?, and reused \d+")
    if host_has_sve():
        varies = re.compile(rf"{varies.pattern}|  skipped .* this CPU has SVE.*\n|: 1 check not made in full")
    assert varies.sub("", done.stdout) == varies.sub("", sample)


def test_the_api_example_runs(workspace):
    [example] = blocks(REFERENCE / "report.md", "python")
    done = subprocess.run([sys.executable, "-c", example], cwd=workspace, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.quick
@each_page
def test_commands_settings_and_links_on_a_page_exist(page, tmp_path, monkeypatch):
    (tmp_path / "packages.txt").touch()
    monkeypatch.chdir(tmp_path)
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
    text = (REFERENCE / "checks.md").read_text() + (REFERENCE / "source-checks.md").read_text()
    assert sorted(re.findall(r"^### `?([a-z0-9-]+)`?$", text, re.MULTILINE)) == sorted(CHECKS)


@pytest.mark.quick
def test_every_field_and_public_name_is_described():
    schema = json.loads((ROOT / "tms_wheelkit" / "data" / "report.schema.json").read_text())
    fields = [name for part in (schema, *schema["$defs"].values()) for name in part.get("properties", ())]
    names = [name for name in tms_wheelkit.__all__ if getattr(tms_wheelkit, name) and name != "__version__"]
    text = (REFERENCE / "report.md").read_text()
    assert [name for name in (*fields, *names) if not re.search(rf"`{name}[`(]", text)] == []


@pytest.mark.quick
def test_the_readme_lists_every_page():
    assert [
        page.name
        for page in DOCS.rglob("*.md")
        if f"({page.relative_to(ROOT)})" not in (ROOT / "README.md").read_text()
    ] == []


@pytest.mark.quick
@pytest.mark.parametrize("command", COMMANDS)
def test_help_uses_the_words_that_people_search_for(command):
    assert UNUSUAL_WORDS.findall(call_cli(command, "--help").stdout) == []


@pytest.mark.quick
@each_page
def test_a_page_uses_the_words_that_people_search_for(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    assert UNUSUAL_WORDS.findall(prose) == []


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
