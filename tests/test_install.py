"""The package installs from a wheel and from a git URL, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.projects import CSRC
from tests.support.session import open_index
from tms_wheelkit.runtime import installer
from tms_wheelkit.settings.keys import Settings

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "tms_wheelkit", folder / "tms_wheelkit")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *arguments)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_builds_the_demo(tmp_path, repository, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    [requirement] = tmp_path.glob("*.whl") if source == "wheel" else [f"git+{repository.as_uri()}"]
    with open_index(Settings()) as index:
        run(find_uv_bin(), "venv", "--python", sys.executable, tmp_path / "env")
        run(
            find_uv_bin(),
            "pip",
            "install",
            "--python",
            tmp_path / "env",
            *installer.uv_index_options(index.sources),
            requirement,
            env=os.environ | installer.uv_index_variables(index.sources),
        )
    project = shutil.copytree(CSRC, tmp_path / "project")
    printed = run(
        tmp_path / "env" / "bin" / "tms-wheelkit", "build", "--arch", "aarch64", "--gpu", "gh200", cwd=project
    )
    assert "2 libraries with the real aarch64 loader" in printed
    (project / "pyproject.toml").write_text('[project]\nname = "pyvkfft"')
    planned = run(tmp_path / "env" / "bin" / "tms-wheelkit", "build", "--dry-run", cwd=project)
    assert "with the recipe for pyvkfft" in planned
