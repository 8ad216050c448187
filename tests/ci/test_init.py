import json
import os
import subprocess
import tomllib

import pytest
import yaml

from tests.support.cli import call_cli, run_cli
from tms_wheelkit.builder.container.options import read_project_options
from tms_wheelkit.builder.job import Job
from tms_wheelkit.ci.origin import ToolOrigin, origin_of
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import PythonVersion

pytestmark = pytest.mark.quick
USES = ("--uses", "some-owner/the-tool@v1.2")
PROJECT = '# Keep me.\n[project]\nname = "demo"  # and me\nrequires-python = ">=3.12"\n'


def init(folder, pyproject=PROJECT, *arguments, setup=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (("pyproject.toml", pyproject), ("setup.py", setup)):
        if text is not None:
            (folder / name).write_bytes(text.encode())
    result = call_cli("init", folder, *(arguments or USES))
    assert result.returncode == 0, result.stderr
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))["tool"]["tms-wheelkit"]


def jobs(root):
    return yaml.safe_load((root / ".github/workflows/wheels.yml").read_text())["jobs"]


def test_settings_and_workflow_for_a_plain_project(tmp_path):
    assert init(tmp_path) == {
        "arch": ["aarch64", "x86_64"],
        "cuda": ["13.0"],
        "python": ["3.12", "3.13", "3.14"],
    }
    assert jobs(tmp_path)["wheels"]["uses"] == "some-owner/the-tool/.github/workflows/build-wheels.yml@v1.2"
    assert len(json.loads(call_cli("matrix", tmp_path).stdout)["include"]) == 6


@pytest.mark.parametrize("text", [PROJECT, PROJECT.rstrip(), "\ufeff" + PROJECT.replace("\n", "\r\n"), ""])
def test_every_byte_that_was_there_stays(tmp_path, text):
    init(tmp_path, text)
    written = (tmp_path / "pyproject.toml").read_bytes()
    assert written.startswith(text.encode())
    assert written.count(b"\r\n") == (written.count(b"\n") if "\r" in text else 0)


def test_a_second_run_changes_nothing_and_says_so(tmp_path):
    init(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    result = call_cli("init", tmp_path, "--cuda", "12.9", "--uses", "other/tool@main")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert result.stdout.count("Kept") == 2
    assert "change cuda there by hand" in result.stdout


def test_flags_become_settings(tmp_path):
    table = init(
        tmp_path,
        PROJECT,
        "--arch",
        "arm64",
        "--cuda",
        "12",
        "--python",
        "3.13t",
        "--native-arm",
        "--publish",
        "pypi",
        *USES,
    )
    assert table == {"arch": ["aarch64"], "cuda": ["12.8"], "python": ["3.13t"], "native-arm": True}
    assert jobs(tmp_path)["publish"]["steps"][-1]["with"] == {
        "packages-dir": "dist",
        "skip-existing": True,
        "attestations": True,
    }


def test_a_gpu_is_saved_and_an_arm_machines_name_sets_the_architecture(tmp_path):
    table = init(tmp_path / "arm", PROJECT, "--gpu", "spark,gh200", *USES)
    assert (table["arch"], table["gpu"]) == (["aarch64"], ["sm_121", "sm_90"])
    table = init(tmp_path / "card", PROJECT, "--gpu", "9.0+PTX", *USES)
    assert (table["arch"], table["gpu"]) == (["aarch64", "x86_64"], ["sm_90+PTX"])


def test_it_asks_for_uses_where_it_cannot_tell_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tms_wheelkit.ci.origin.installed_origin", lambda: None)
    (tmp_path / "setup.py").touch()
    result = call_cli("init", tmp_path)
    assert result.returncode == 2 and "add --uses OWNER/NAME@REF" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["setup.py"]


@pytest.mark.parametrize("name", ["cibuildwheel.toml", ".cibuildwheel.toml"])
def test_cibuildwheels_own_file_hides_the_table_in_pyproject_as_it_does_for_cibuildwheel(tmp_path, name):
    table = '[tool.cibuildwheel]\nmanylinux-x86_64-image = "example.test/manylinux_2_28_x86_64_cuda{}"\n'
    (tmp_path / name).write_text(table.format("12_9"))
    assert init(tmp_path, PROJECT + table.format("13_1"))["cuda"] == ["12.9"]
    job = Job("x86_64", CudaVersion(12, 9), PythonVersion(12))
    assert read_project_options(tmp_path, job).image.endswith("12_9")


def test_nothing_is_published_unless_a_place_is_named(tmp_path):
    init(tmp_path)
    assert list(jobs(tmp_path)) == ["wheels"]


def test_a_torch_extension_with_only_a_setup_py(tmp_path):
    setup = "from torch.utils.cpp_extension import CUDAExtension\nsetup(python_requires='>=3.11,<3.13')\n"
    table = init(tmp_path, None, setup=setup)
    assert (table["build-requires"], table["python"]) == (["torch"], ["3.11", "3.12"])


@pytest.mark.parametrize(
    ("pyproject", "setup", "count"),
    [
        (PROJECT + '[tool.scikit-build]\nwheel.py-api = "cp312"\n', None, 1),
        (PROJECT, "Extension(py_limited_api=True)", 1),
        (PROJECT, "Extension(py_limited_api = False)", 3),
        (PROJECT, "Extension(\n  # py_limited_api=True,\n)", 3),
        (PROJECT + "[[tool.setuptools.ext-modules]]\npy-limited-api = true\n", None, 1),
        (PROJECT + "[[tool.setuptools.ext-modules]]\npy-limited-api = false\n", None, 3),
    ],
)
def test_an_abi3_project_gets_one_python(tmp_path, pyproject, setup, count):
    assert len(init(tmp_path, pyproject, setup=setup)["python"]) == count


def test_only_pythons_that_build_takes_are_chosen(tmp_path):
    """As pip has it, <=3.12 leaves out 3.12.1 and later."""
    assert init(tmp_path, '[project]\nrequires-python = ">=3.10,<=3.12"\n')["python"] == ["3.10", "3.11"]


def test_an_optional_import_of_torch_is_no_build_requirement(tmp_path):
    setup = "try:\n    import torch\nexcept ImportError:\n    torch = None\n"
    assert "build-requires" not in init(tmp_path, setup=setup)


def test_cuda_follows_the_requirements(tmp_path):
    assert init(tmp_path, PROJECT + 'dependencies = ["nvidia-cublas-cu12"]\n')["cuda"] == ["12.8"]


def test_a_cibuildwheel_project_keeps_its_container_and_its_own_excludes(tmp_path):
    options = """
        [tool.cibuildwheel.linux]
        manylinux-x86_64-image = "example.test/manylinux_2_28_x86_64_cuda12_9:latest"
        repair-wheel-command = "fix --exclude libcuda.so.1 --exclude 'libcublas*' --exclude libmpi.so.40"
    """
    table = init(tmp_path, PROJECT + options)
    assert (table["backend"], table["cuda"], table["exclude"]) == ("container", ["12.9"], ["libmpi.so.40"])


def test_the_workflow_goes_to_the_repository_root_and_a_folder_name_stays_text(tmp_path):
    (tmp_path / ".git").mkdir()
    init(tmp_path / 'py: #"x" ${{ secrets.A }}')
    assert jobs(tmp_path)["wheels"]["with"] == {"source": "py: #\"x\" ${{ '${{' }} secrets.A }}"}


@pytest.mark.parametrize("name", ["a\x7fb", "a\x85b", "a\u2028 b", "caf\xe9 \U0001f600"])
def test_any_character_of_a_directory_name_reaches_the_workflow(tmp_path, name):
    (tmp_path / ".git").mkdir()
    init(tmp_path / name)
    assert jobs(tmp_path)["wheels"]["with"] == {"source": name}


@pytest.mark.parametrize(
    ("pyproject", "arguments", "said"),
    [
        (None, USES, "no pyproject.toml or setup.py"),
        ("[project", USES, "not valid TOML"),
        ("tool = { ruff = {} }\n", USES, "inline tool table"),
        ('[project]\nrequires-python = "<3.9"\n', USES, "requires-python"),
        (PROJECT, ("--uses", "a/b@main\n    x: y"), "OWNER/NAME@REF"),
        (PROJECT, ("--cuda", "11.8"), "12.8"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, pyproject, arguments, said):
    if pyproject:
        (tmp_path / "pyproject.toml").write_text(pyproject)
    result = call_cli("init", tmp_path, *arguments)
    assert result.returncode == 2
    assert said in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ([pyproject] if pyproject else [])


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://github.com/owner/tool.git", ToolOrigin("owner/tool", "abc123")),
        ("ssh://git@github.com/owner/my.tool", ToolOrigin("owner/my.tool", "abc123")),
        ("https://github.com.example.test/owner/tool", None),
        ("file:///srv/tool", None),
    ],
)
def test_the_origin_of_an_install_from_git(url, expected):
    assert origin_of(json.dumps({"url": url, "vcs_info": {"commit_id": "abc123"}})) == expected


def test_the_origin_of_an_install_from_a_clone_is_its_last_published_commit(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.test", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    record = json.dumps({"url": tmp_path.as_uri(), "dir_info": {}})
    git("init")
    git("commit", "--allow-empty", "-m", "published")
    assert origin_of(record) is None
    git("remote", "add", "origin", "git@github.com:owner/tool.git")
    git("update-ref", "refs/remotes/origin/HEAD", "HEAD")
    git("commit", "--allow-empty", "-m", "local")
    assert origin_of(record) == ToolOrigin("owner/tool", git("rev-parse", "HEAD~"))


def test_a_folder_that_no_workflow_can_name_is_refused_before_anything_is_written(tmp_path):
    project = tmp_path / os.fsdecode(b"caf\xe9")
    project.mkdir()
    (project / "setup.py").touch()
    (tmp_path / ".git").mkdir()
    result = run_cli("init", project, *USES)
    assert (result.returncode, "rename the directory" in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["setup.py"]
    (project / ".git").mkdir()
    assert run_cli("init", project, *USES).returncode == 0


@pytest.mark.parametrize("versions", ["--torch=2.11,2.10.0", "--cuda=12.8,13.0"])
def test_pypi_is_refused_for_wheels_of_one_name(tmp_path, versions):
    (tmp_path / "setup.py").touch()
    result = call_cli("init", tmp_path, versions, "--publish=pypi", *USES)
    assert result.returncode == 2 and "--publish github" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["setup.py"]


def test_merged_cuda_versions_go_to_pypi(tmp_path):
    init(
        tmp_path, '[tool.tms-wheelkit]\ncuda = ["12.8", "13.0"]\nmerge-cuda = true\n', "--publish=pypi", *USES
    )
    assert jobs(tmp_path)["publish"]["steps"][-1]["with"]["packages-dir"] == "dist"


def triggers(root):
    return yaml.safe_load((root / ".github/workflows/wheels.yml").read_text())[True]


def test_the_default_branch_is_built_so_that_the_others_start_from_its_caches(tmp_path):
    init(tmp_path / "new")
    assert triggers(tmp_path / "new")["push"]["branches"] == ["main", "master"]
    subprocess.run(["git", "init", "-q", tmp_path / "clone"], check=True)
    origin = ["refs/remotes/origin/HEAD", "refs/remotes/origin/1.x"]
    subprocess.run(["git", "-C", tmp_path / "clone", "symbolic-ref", *origin], check=True)
    init(tmp_path / "clone")
    assert triggers(tmp_path / "clone")["push"]["branches"] == ["1.x"]


def test_for_github_each_torch_gets_a_local_version_and_only_a_tag_publishes(tmp_path):
    assert init(tmp_path, PROJECT, "--torch", "2.11,2.10", "--publish", "GitHub", *USES)["local-version"]
    assert "release" not in triggers(tmp_path) and triggers(tmp_path)["push"]["tags"]
    assert "github.ref_type == 'tag'" in jobs(tmp_path)["publish"]["if"]
    assert jobs(tmp_path)["wheels"]["with"]["publishes-to"] == "github"
    assert "delete it to get one for --publish pypi" not in call_cli("init", tmp_path, *USES).stdout
    assert (
        "delete it to get one for --publish github" in call_cli("init", tmp_path, "--publish=github").stdout
    )


@pytest.mark.parametrize(
    ("settings", "place", "said"),
    [
        ("local-version = true", "pypi", "use --publish github"),
        ('cuda = ["12.8", "13.0"]', "github", "add local-version = true"),
        ('cuda = ["12.8", "13.0"]', "pypi", "merge-cuda"),
        ("", "conda", "'pypi', 'github'"),
    ],
)
def test_what_could_not_be_published_gets_no_workflow(tmp_path, settings, place, said):
    (tmp_path / "pyproject.toml").write_text(f"[tool.tms-wheelkit]\n{settings}\n")
    result = call_cli("init", tmp_path, "--publish", place, *USES)
    assert result.returncode == 2 and said in result.stderr
    assert not (tmp_path / ".github").exists()
