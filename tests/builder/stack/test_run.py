"""`build -r` with real builds. The usual index gives the toolchain, and a directory the set's own packages."""

from pathlib import Path

import pytest

from tests.support.cli import call_cli
from tests.support.environments import PURE, binary
from tests.support.index_server import IndexServer
from tests.support.projects import git, tiny_project, write_files
from tests.support.stacks import SPARK, fill, installed_by_pip, project

LOCKED = Path("out/locked.txt")


@pytest.fixture
def links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with IndexServer(tmp_path / "links") as server:
        server.wheel("wheelkit-late", tag=PURE)
        yield server


def run(text, *arguments, **options):
    return fill(text, *SPARK, "--find-links", "links", "-o", "out", *arguments, **options)


def built(report):
    return [
        line.split()[2]
        for line in report["progress"].splitlines()
        if line.startswith("==> Building wheelkit")
    ]


def test_sources_are_built_in_order_a_failure_stops_no_other_and_a_second_run_does_the_rest(links):
    tool = write_files(Path("tool").absolute(), project("wheelkit-tool", unstated=["wheelkit-late"]))
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(tool, *command)
    user = project("wheelkit-user", build_requires=["wheelkit-tool"], first="import wheelkit_tool")
    links.sdist("wheelkit-user", files=user)
    write_files(Path(), project("wheelkit-app", first="raise SystemExit('not yet')"))
    text = f"-e .\nwheelkit-user\ngit+{tool.as_uri()}"

    first = run(text, exit_code=3)
    assert built(first) == ["wheelkit-app", "wheelkit-tool", "wheelkit-user"]
    assert list(first["errors"]) == ["wheelkit-app"] and not LOCKED.exists()

    write_files(Path(), project("wheelkit-app"))
    second = run(text)
    assert built(second) == ["wheelkit-app"]
    assert installed_by_pip(second) == dict.fromkeys(second["versions"], "1.0")
    origins = {each["name"].removeprefix("wheelkit-"): each["origin"] for each in second["packages"]}
    assert origins == {"app": "built", "tool": "built", "user": "built", "late": "index"}

    assert built(run(text)) == []
    Path("code.py").write_text("x = 2")
    assert [line.split()[1] for line in run(text, "--dry-run")["plan"]] == ["3", "wheelkit-app"]
    assert len(run(text, "--dry-run", "--env", "A=1")["plan"]) == 3


def test_with_relax_a_pin_moves_once_its_build_has_failed(links):
    links.sdist("wheelkit-old", files=project("wheelkit-old", first="raise SystemExit('too old')"))
    binary(links, "wheelkit_old", arch="x86_64")
    binary(links, "wheelkit_old", "2.0")
    report = run("wheelkit-old==1.0", "--relax")
    assert built(report) == ["wheelkit-old"] and report["differences"][0]["what"] == "moved: its build failed"
    assert built(run("wheelkit-old==1.0", "--relax")) == []


def test_a_built_wheel_without_the_cuda_that_its_release_has_elsewhere_fails(links):
    files = project("wheelkit-gpu") | {"setup.py": "", "pyproject.toml": ""}
    files["setup.py"] = (
        "from setuptools import Extension, setup\n"
        "setup(name='wheelkit-gpu', version='1.0', py_modules=[], ext_modules=[Extension('libplain', ['a.c'])])"
    )
    links.sdist("wheelkit-gpu", files=files | {"a.c": "int answer = 42;"})
    binary(links, "wheelkit_gpu", arch="x86_64", gpus=[90])
    assert run("wheelkit-gpu", exit_code=1)["errors"] == {"wheelkit-gpu": "no-gpu-code"}


def test_shards_compile_the_set_and_the_last_run_only_links(links):
    tiny_project(Path("tiny"))
    shards = [run("./tiny", "--shard", f"{number}/2", "--objects", "objects") for number in (1, 2)]
    assert not Path("out").exists() and any(Path("objects").iterdir()) and all(each["ok"] for each in shards)
    report = run("./tiny", "--objects", "objects")
    assert report["compiles"]["run"] == 0 and "nvidia-cuda-runtime" in installed_by_pip(report)


def test_the_time_limit_stops_the_whole_set(links):
    for name in ("wheelkit-slow", "wheelkit-then"):
        links.sdist(name, files=project(name, first="import time; time.sleep(600)"))
    report = run("wheelkit-slow\nwheelkit-then", "--time-limit", "3s", exit_code=4)
    assert "wheelkit-then" not in built(report) and not LOCKED.exists()


def test_a_well_known_package_that_an_import_lacks_is_added_and_remembered(links):
    links.wheel("wheelkit-old", files={"wheelkit_old/__init__.py": "import six"}, tag=PURE)
    first, second = run("wheelkit-old"), run("wheelkit-old")
    assert installed_by_pip(first).keys() == {"wheelkit-old", "six"} == second["versions"].keys()
    assert [each["what"] for each in second["differences"]] == ["added: wheelkit-old needs it"]
    assert "Loading" not in second["progress"]


@pytest.mark.parametrize(
    ("module", "more"),
    [("wheelkit_late", ""), ("pkg_resources", "setuptools>=82")],
    ids=["unknown", "pinned"],
)
def test_nothing_is_added_for_an_unknown_module_or_against_a_pin(links, module, more):
    links.wheel("wheelkit-old", files={"wheelkit_old/__init__.py": f"import {module}"}, tag=PURE)
    report = run(f"wheelkit-old\n{more}", exit_code=1)
    assert report["errors"] == {"wheelkit-old": "import-failed"}
    assert report["differences"] == [] and not LOCKED.exists()


def test_the_driver_is_named_for_a_build_that_links_cuda_statically(links):
    options = "extra_link_args=['-ldl', '-lrt', '-lpthread']"
    tiny_project(Path("tiny"), libraries=["cudart_static"], extension_options=options)
    report = run("./tiny")
    assert (list(report["versions"]), report["driver"]) == (["tiny"], 580)


def test_a_recipes_patch_mends_an_import_and_is_reported(links):
    links.sdist("wheelkit-stale", files=project("wheelkit-stale", code="import os.gone\n"))
    ignored = run("wheelkit-stale", "--ignore", "import-failed:wheelkit-stale")
    assert ignored["differences"] == []
    table = call_cli(
        "build", "-r", "requirements.txt", *SPARK, "--find-links", "links", "--ignore", "import-failed"
    )
    assert "ignored: does not import" in table.stdout and "OK, loaded" not in table.stdout

    patch = "--- a/code.py\n+++ b/code.py\n@@ -1 +1 @@\n-import os.gone\n+import os.path\n"
    write_files(Path(), {"mend.patch": patch, "recipes.toml": '[[wheelkit-stale]]\npatch = ["mend.patch"]'})
    for _ in range(2):  # the second run reuses the wheel
        [difference] = run("wheelkit-stale", "--recipes", "recipes.toml")["differences"]
        assert (difference["what"], difference["after"]) == (
            "built with its recipe",
            "patched with mend.patch",
        )


def test_only_the_patch_that_the_build_applied_is_reported(links):
    patch = "--- a/code.py\n+++ b/code.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"
    files = project("wheelkit-own", code="x = 1\n") | {"own.patch": patch}
    files["pyproject.toml"] += '\n[tool.tms-wheelkit]\npatch = "own.patch"\n'
    write_files(Path("own"), files)
    write_files(Path(), {"unused.patch": patch, "recipes.toml": '[[wheelkit-own]]\npatch = ["unused.patch"]'})
    [difference] = run("./own", "--recipes", "recipes.toml")["differences"]
    assert difference["after"] == "patched with own.patch"
