"""What the backend supplies to a build, and what it refuses before compiling."""

import shutil

import pytest

from tests.support import projects
from tests.support.cli import run_cli
from tests.support.long_compiles import salt
from tests.support.projects import build as run_build
from tests.support.projects import tiny_project
from tests.support.toolchain_builds import PROJECTS, build, python_check, required, seed_cache, write_project
from tests.support.wheels import X86_64, make_wheel
from tms_wheelkit import cache
from tms_wheelkit.files import remove_tree

ANSWER = "int answer(void) { return 42; }"


def test_a_conda_library_is_built_against_and_copied_in(tmp_path):
    source = "#include <zstd.h>\nint answer(void) { return ZSTD_versionNumber(); }"
    project = write_project(tmp_path / "project", source, libraries=["zstd"])
    check = python_check("import tiny; assert tiny.answer == 10507")
    (wheel,), _ = build(
        project, tmp_path / "out", "--arch", "aarch64", "--conda-packages", "zstd=1.5.7", *check
    )
    assert any("libzstd-" in member.name for member in wheel.members)
    assert not required(wheel)


def test_before_build_changes_an_environment_of_its_own(tmp_path):
    helper = make_wheel(tmp_path, {"wheelkit_helper.py": ""}, name="wheelkit_helper", tag="py3-none-any")
    project = write_project(tmp_path / "project", '#include "generated.h"', preamble="import wheelkit_helper")
    command = f"pip install --no-index {helper} && echo 'int answer(void) {{ return {{cuda_major}}; }}' > generated.h"
    build(
        project,
        tmp_path / "out",
        "--before-build",
        command,
        *python_check("import tiny; assert tiny.answer == 13"),
    )

    without = run_cli("build", project, "-o", tmp_path / "out")
    assert without.returncode == 3
    assert "needs wheelkit_helper" in without.stderr and "--build-requires" in without.stderr
    assert not (project / "generated.h").exists()


def test_a_requirement_with_no_wheel_for_the_target_is_explained(tmp_path):
    make_wheel(tmp_path / "links", {}, name="x86-only", tag=X86_64)
    project = write_project(tmp_path / "project", ANSWER, requires=["x86-only"])
    arguments = ("--arch", "aarch64", "--find-links", tmp_path / "links", "-o", tmp_path / "out")
    result = run_cli("build", project, *arguments)
    assert result.returncode == 2
    assert "cannot be installed for aarch64" in result.stderr
    assert "x86-only" in result.stderr.splitlines()[-1] + result.stderr.splitlines()[-2]
    assert "Compiling" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--cuda", "12.8", "--gpu", "gb10"), "CUDA 12.8 cannot compile for sm_121"),
        (("--cuda", "12.4"), "use 12.8, 12.9 or a 13.x"),
        (("--cuda", "13.99"), "12.8, 12.9, 13.0"),
        (("--cuda", "12.8", "--build-requires", "torch==2.11.0"), "torch 2.11.0 for aarch64 needs CUDA 13.0"),
        (("--conda-packages", "zstd=0.0.1"), "conda-forge has nothing that fits"),
    ],
)
def test_what_cannot_work_is_refused_before_building(tmp_path, arguments, message):
    project = write_project(tmp_path / "project", ANSWER)
    result = run_cli("build", project, "--arch", "aarch64", "-o", tmp_path / "out", *arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Building for" not in result.stderr


def test_an_empty_cache_with_spaces_then_a_cached_rebuild_offline(tmp_path):
    own_cache = tmp_path / "my cache"
    seed_cache(own_cache)
    project = shutil.copytree(PROJECTS / "setuptools_rdc", tmp_path / "my project")
    arguments = ("--arch", "x86_64", "--gpu", "h100", *python_check("import setuptools_rdc"))
    env = {cache.CACHE_VARIABLE: own_cache}
    try:
        (first,), _ = build(project, tmp_path / "first", *arguments, env=env)
        second = projects.build(project, *arguments, "--offline", output=tmp_path / "second", env=env).report
    finally:
        remove_tree(own_cache)
    # The one is the generator, which is compiled and linked in one command.
    assert second["compiles"] == {"run": 1, "reused": 3}
    assert first.sha256 == second["wheels"][0]["sha256"]


def test_a_module_gets_libstdcxx_only_if_it_uses_it(tmp_path):
    uses = "void *_Znwm(size_t);\nint answer(void) { return _Znwm(1) != 0; }"
    for name, source in (("uses", uses), ("plain", "int answer(void) { return 1; }")):
        [wheel], _ = build(
            write_project(tmp_path / name, source), tmp_path / name / "out", "--arch", "aarch64"
        )
        [needed] = [member.elf.needed for member in wheel.members if member.elf]
        assert ("libstdc++.so.6" in needed) == (name == "uses")


NOTES_ITS_RUN = "print('setup.py runs')"
# As a library that wraps setup() may, where no reading of the project shows it.
HIDES_A_REQUIREMENT = "**{'setup_' + 'requires': ['six']}"


def test_a_plain_setup_py_runs_once(tmp_path):
    project = tiny_project(tmp_path / "tiny", prelude=f"{NOTES_ITS_RUN}; {salt()} = 1")
    assert run_build(project, output=tmp_path / "out").stderr.count("| setup.py runs") == 1


@pytest.mark.parametrize(("options", "runs"), [("setup_requires=['six']", 2), (HIDES_A_REQUIREMENT, 3)])
def test_setup_requires_are_installed_however_they_are_named(tmp_path, options, runs):
    project = tiny_project(tmp_path / "tiny", prelude=f"{NOTES_ITS_RUN}; {salt()} = 1", setup_options=options)
    with (project / "setup.py").open("a") as setup:
        setup.write("import six")
    assert run_build(project, output=tmp_path / "out").stderr.count("| setup.py runs") == runs
