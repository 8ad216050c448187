"""Each failing project is built again with the very words of its printed fix."""

import re
import shlex

import pytest

from tests.support.cli import call_cli, run_cli
from tests.support.index_server import IndexServer
from tests.support.projects import CALLS_CUDART, MODULE, build, git, tiny_project, wheels_in, write_files
from tests.support.wheels import make_wheel
from tms_wheelkit.index.repository import repository_from_urls

NAME = "wheelkit_demo"
SETUP = f'from setuptools import setup\nsetup(name="{NAME}", version="2.0", py_modules=[])\n'


def flags_in(fix):
    return shlex.split(re.search(r"(?:add|with|conda-forge:) (--[^,;]+)", fix)[1])


@pytest.fixture
def repository(tmp_path):
    """A repository that git reaches by the project's public address, and the variables that make it so."""
    folder = write_files(tmp_path / "forge" / "demo", {"setup.py": SETUP})
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "one"], ["tag", "demo-2.0"]):
        git(folder, *arguments)
    return {
        "GIT_CONFIG_COUNT": 1,
        "GIT_CONFIG_KEY_0": f"url.{folder.parent.as_uri()}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://forge.invalid/",
    }


@pytest.mark.parametrize("has_sdist", [False, True])
def test_a_release_without_a_usable_sdist(tmp_path, repository, has_sdist):
    url = "Project-URL: Source, https://forge.invalid/demo"
    with IndexServer(tmp_path / "index") as server:
        server.wheel(NAME, "2.0", headers=[url])
        if has_sdist:
            setup = SETUP.replace(
                "py_modules=[]", "ext_modules=[__import__('setuptools').Extension('a', ['a.c'])]"
            )
            server.sdist(NAME, "2.0", {"setup.py": setup, "PKG-INFO": f"Name: {NAME}\nVersion: 2.0\n{url}\n"})
        flags = ("--extra-index-url", server.url, "-o", tmp_path / "my out", "--env", "A=b c", "--strict")
        fix = run_cli("build", NAME, *flags, "--format", "json").json()["error"]["fix"]
        command = shlex.split(fix.partition("tms-wheelkit ")[2].partition("; ")[0])
        assert command[1] == "git+https://forge.invalid/demo@v2.0" and "A=b c" in command
        assert run_cli(*command, env=repository).returncode == 0
    assert wheels_in(tmp_path / "my out") == [f"{NAME}-2.0"]


def test_a_recipe_of_the_users_brings_the_source_and_a_patch(tmp_path, repository):
    files = {
        "mine.toml": f'[[{NAME}]]\nsource = "git+https://forge.invalid/demo@v{{version}}"\npatch = "a.patch"',
        "a.patch": "--- /dev/null\n+++ b/setup.cfg\n@@ -0,0 +1,2 @@\n+[egg_info]\n+tag_build = .post1\n",
    }
    with IndexServer(tmp_path / "index") as server:
        server.wheel(NAME, "2.0")
        flags = ("--extra-index-url", server.url, "--recipes", write_files(tmp_path, files) / "mine.toml")
        [wheel] = build(NAME, *flags, output=tmp_path / "out", env=repository).report["wheels"]
    assert wheel["recipe"] == "wheelkit-demo" and wheels_in(tmp_path / "out") == [f"{NAME}-2.0.post1"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("urls", "expected"),
    [
        (["Docs, https://demo.invalid", "Issues, https://github.com/a/b/issues"], "https://github.com/a/b"),
        (["https://github.com/a/site", "Source Code, https://git.invalid/b/"], "https://git.invalid/b"),
        (["Home, https://gitlab.com/a/b/c/-/tree/main"], "https://gitlab.com/a/b/c"),
        (["Funding, https://github.com/sponsors/a", "https://demo.invalid"], None),
    ],
)
def test_the_repository_among_a_projects_urls(urls, expected):
    assert repository_from_urls(urls) == expected


def test_a_build_pin_on_a_torch_without_cuda(tmp_path):
    for version in ("8.0", "9.1+cu130", "9.2+cu130"):
        make_wheel(tmp_path / "links", {"torch.py": ""}, name="torch", version=version, tag="py3-none-any")
    files = {"setup.py": SETUP, "pyproject.toml": '[build-system]\nrequires = ["torch>7,<9"]'}
    with IndexServer(tmp_path / "index") as server:
        flags = ("--find-links", tmp_path / "links", "--extra-index-url", server.url, "--dry-run")
        command = ("build", write_files(tmp_path / "project", files), *flags, "--format", "json")
        fix = call_cli(*command).json()["error"]["fix"]
        assert flags_in(fix)[0] == "--torch" and call_cli(*command, *flags_in(fix)).returncode == 0
        write_files(command[1], {"PKG-INFO": "Name: a\nRequires-Dist: torch>7,<9\n"})
        fix = call_cli(*command).json()["error"]["fix"]
        assert "--patch" in fix and "--torch" not in fix and "--build-requires" not in fix


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"code": f"#include <emmintrin.h>\n{MODULE}"}, ("--arch", "aarch64")),
        ({"code": f"#include <numa.h>\n{MODULE}"}, ()),
        ({"prelude": "os.environ['DEMO_MAJOR']"}, ()),
    ],
)
def test_a_build_that_lacks_something(tmp_path, options, flags):
    project = tiny_project(tmp_path / "tiny", **options)
    fix = build(project, *flags, output=tmp_path / "out", exit_code=3).report["error"]["fix"]
    if scan := re.search("`tms-wheelkit (scan .*)`", fix):
        assert "emmintrin.h" in call_cli(*shlex.split(scan[1])).stdout
    build(project, *flags, *flags_in(fix), "--ignore", "no-gpu-code", output=tmp_path / "out")


def test_a_fetched_source_is_translated_unasked(tmp_path):
    project = tiny_project(tmp_path / "tiny", code=f"#include <emmintrin.h>\n{MODULE}", libraries=())
    with IndexServer(tmp_path / "index") as server:
        files = {name: (project / name).read_text() for name in ("setup.py", "module.c", "tiny/__init__.py")}
        server.sdist(NAME, "1.0", files)
        flags = ("--arch", "aarch64", "--extra-index-url", server.url)
        [wheel] = build(NAME, *flags, output=tmp_path / "out").report["wheels"]
    assert wheel["switches"] == ["--translate-x86"] and wheel["loaded"]


def test_the_install_line_has_the_extra_that_brings_cuda_and_quiet_prints_no_more(tmp_path):
    extras = "extras_require={'old': ['nvidia-cuda-runtime-cu12'], 'new': ['nvidia-cuda-runtime>=13,<14']}"
    project = tiny_project(tmp_path / "tiny", code=MODULE + CALLS_CUDART, setup_options=extras)
    result = run_cli("build", project, "-o", tmp_path / "out", "-q", "-j", "1")
    assert re.search(r"pip install '\S+\.whl\[new\]'", result.stdout) and result.stderr == ""


@pytest.mark.quick
@pytest.mark.parametrize(("typed", "meant"), [("sprak", "spark"), ("gh2000", "gh200"), ("nativ", "native")])
def test_a_mistyped_gpu(typed, meant):
    assert f"did you mean {meant}?" in call_cli("build", "--gpu", typed).stderr


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("cd two && gcc -c util.c", "int f(void) { return absent; }", "failed: two/util.c:1:22: error: "),
        ("a=$PWD; cd $TMPDIR && gcc -c $a/two/util.c", "int f = absent;", "failed: two/util.c:1:9: error: "),
        (
            "gcc -fno-pic -shared two/util.c",
            "int calls; int f(void) { return calls; }",
            "recompile with -fPIC",
        ),
    ],
)
def test_the_error_has_the_files_path_in_the_project_or_the_linkers_words(tmp_path, command, code, said):
    files = {
        "setup.py": f"import os\nassert not os.system({command!r})",
        "util.c": "int g;",
        "two/util.c": code,
    }
    result = build(
        write_files(tmp_path / "project", files), "--keep-build", output=tmp_path / "out", exit_code=3
    )
    assert said in result.report["error"]["message"] and "--keep-build" not in result.report["error"]["fix"]
