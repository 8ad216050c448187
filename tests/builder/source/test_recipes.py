"""Which recipe a project gets, and what beats it."""

from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from tests.support.cli import call_cli
from tests.support.long_compiles import salt
from tests.support.projects import write_files
from tests.support.toolchain_builds import CONFIGS
from tms_wheelkit.builder.plan import plan_jobs
from tms_wheelkit.builder.requirements import merged_requirements
from tms_wheelkit.builder.source import recipes
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.recipes import find_recipe, read_recipes
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.report.model import Report, WheelSummary
from tms_wheelkit.report.render import render_markdown, render_text
from tms_wheelkit.settings.keys import Settings

RECIPES = """
[[wheelkit-demo]]
versions = ">=1,<2"
env.AGE = "old"
memory-per-compiler = "900000GiB"

[[wheelkit-demo]]
versions = ">=2"
env = { AGE = "new", WHEELKIT_A = "recipe", WHEELKIT_B = "recipe" }
config-settings = { a = "recipe", b = "recipe" }
build-requires = ["torch", "numpy", "cython<4"]
conda-packages = ["zstd=1.5", "libnuma"]
"""
PYPROJECT = '[project]\nname = "wheelkit_demo"\n'


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    monkeypatch.setattr(
        recipes, "BUILT_IN_RECIPES", write_files(tmp_path, {"recipes.toml": RECIPES}) / "recipes.toml"
    )


def recipe_of(project, **settings):
    return find_recipe(project.name, project.version, Settings(**settings))


@pytest.mark.quick
def test_the_shipped_recipes_are_those_in_configs_and_can_be_found():
    assert (CONFIGS / "recipes.toml").read_bytes() == recipes.BUILT_IN_RECIPES.read_bytes()
    names = [recipe.name for recipe in read_recipes(recipes.BUILT_IN_RECIPES)]
    assert names and names == sorted(map(canonicalize_name, names))
    manual = (Path(CONFIGS).parent / "docs/reference/projects.md").read_text()
    assert [name for name in names if f"| {name} " not in manual] == []


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "age"),
    [
        ({"PKG-INFO": "Name: Wheelkit.Demo\nVersion: 1.5\n"}, "old"),
        ({"PKG-INFO": "Name: wheelkit_demo\nVersion: 2.1rc1\n"}, "new"),
        ({"PKG-INFO": "Name: wheelkit_demo\nVersion: 0.9\n"}, None),
        ({"PKG-INFO": "Name: wheelkit_demo2\nVersion: 1.5\n"}, None),
        ({"pyproject.toml": PYPROJECT + 'version = "1.0"'}, "old"),
        ({"pyproject.toml": PYPROJECT, "PKG-INFO": "Version: 1.0\n"}, "old"),
        ({"pyproject.toml": PYPROJECT + 'dynamic = ["version"]'}, "new"),
        ({"setup.py": "setup(name='wheelkit_demo')"}, "new"),
        ({"setup.py": "NAME = 'wheelkit_demo'\nsetuptools.setup(name=NAME)"}, "new"),
        ({"setup.py": "NAME = 'wheelkit_demo'\nif cpu:\n    NAME = 'other'\nsetup(name=NAME)"}, None),
        ({"setup.py": "setup(name=read_name())"}, None),
    ],
)
def test_a_recipe_is_found_by_name_and_version(made_up, tmp_path, files, age):
    recipe = recipe_of(read_project(write_files(tmp_path / "project", files)))
    assert (recipe and recipe.settings.env["AGE"]) == age


@pytest.mark.quick
def test_the_user_and_the_project_win_name_by_name(made_up, tmp_path, monkeypatch):
    monkeypatch.setenv("WHEELKIT_B", "exported")
    requires = '[build-system]\nrequires = ["cython>=3"]'
    project = read_project(write_files(tmp_path, {"pyproject.toml": PYPROJECT + requires}))
    recipe = recipe_of(project)
    given = Settings(
        env={"WHEELKIT_A": "user"},
        config_settings=["a=user"],
        build_requires="Torch==2.11.0",
        conda_packages="zstd>1",
    )
    settings = recipe.as_defaults(given, in_container=False)
    assert settings.env == {"AGE": "new", "WHEELKIT_A": "user", "WHEELKIT_B": "exported"}
    assert settings.config_settings == {"a": ("user",), "b": ("recipe",)}
    assert settings.conda_packages == ("zstd>1", "libnuma")
    wanted = merged_requirements(
        recipe.apply_to_project(project).build_requires, settings.build_requires, *plan_jobs(given)
    )
    assert [*map(str, wanted)] == ["Torch==2.11.0", "cython<4", "cython>=3", "numpy"]
    contained = recipe.as_defaults(Settings(), in_container=True)
    assert (contained.env["WHEELKIT_B"], contained.conda_packages) == ("recipe", ())


@pytest.mark.quick
def test_the_users_recipes_lie_over_the_shipped_ones(made_up, tmp_path):
    (mine := tmp_path / "mine.toml").write_text('[Wheelkit_Demo]\nenv.AGE = "mine"\npatch = "a.patch"')
    settings = find_recipe("wheelkit-demo", None, Settings(recipes=mine)).settings
    assert settings.env == {"AGE": "mine", "WHEELKIT_A": "recipe", "WHEELKIT_B": "recipe"}
    assert settings.patch == (tmp_path / "a.patch",)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[[a]]\narch = "aarch64"', "sets arch"),
        ('[[a]]\nbefore-build = "true"', "sets before-build"),
        ('[[a]]\nsorce = "x"', "did you mean source"),
        ('[[a]]\nversions = "new"', "write a range"),
        ("[[a]]\nenv = 1", "NAME=VALUE"),
        ('[[a]]\nmemory-per-compiler = "much"', "not a size"),
        ('versions = ">1"', "is not a recipe"),
    ],
)
def test_a_recipe_picks_no_target_runs_nothing_and_is_checked(tmp_path, text, said):
    (mine := tmp_path / "mine.toml").write_text(text)
    with pytest.raises(SettingsError, match=said):
        find_recipe("other", None, Settings(recipes=mine))


@pytest.mark.quick
def test_the_plan_and_the_summary_name_the_recipe(made_up, tmp_path):
    project = write_files(tmp_path / "project", {"pyproject.toml": PYPROJECT + 'version = "1.0"'})
    assert "with the recipe for wheelkit-demo" in call_cli("build", project, "--dry-run").stdout
    without = call_cli("build", project, "--dry-run", "--no-recipe")
    assert without.returncode == 0 and "recipe for" not in without.stdout
    wheel = WheelSummary(path="a.whl", sha256=None, size=None, arch=None, recipe="demo")
    report = Report(command="build", wheels=(wheel,))
    assert "recipe    demo" in render_text(report) and "| a.whl | demo |" in render_markdown(report)


def test_a_build_runs_only_as_many_compilers_as_the_recipe_leaves_memory_for(made_up, tmp_path):
    files = {"pyproject.toml": PYPROJECT + 'version = "1.0"', "wheelkit_demo.py": ""}
    project, said = write_files(tmp_path / "project", files), tmp_path / "said"
    source = f"{salt()}.cu"  # of a file that was measured before, more is known than the recipe says
    write_files(project, {source: "", "pass.sh": 'echo in >> log; sleep 0.3; "$@"; echo out >> log'})
    compiles = f"gcc -wrapper sh,pass.sh -S -x c {source} -o"
    command = f"{compiles} a.s & {compiles} b.s; wait; "
    command += f"echo $(cat log) $AGE > {said}"
    result = call_cli(
        "build", project, "-o", tmp_path / "out", "--before-build", command, "--ignore", "no-gpu-code"
    )
    assert result.returncode == 0 and said.read_text() == "in out in out old\n", result.stderr
