"""pip and uv as the judges of what resolves and installs."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import uv

from tests.support.session import default_session
from tms_wheelkit.runtime.installer import uv_index_options, uv_index_variables
from tms_wheelkit.runtime.machine import SimulatedMachine

INSTALLERS = {
    "pip": [sys.executable, "-m", "pip", "--isolated"],
    "uv": [uv.find_uv_bin(), "--no-config", "--no-cache", "pip"],
}


def _uv(*arguments, links=None, text=None):
    sources = default_session().index.sources
    options = ["--no-index", "--no-cache", "--find-links", links] if links else uv_index_options(sources)
    environment = os.environ | ({} if links else uv_index_variables(sources))
    command = [uv.find_uv_bin(), "pip", *arguments, "--no-config", "--python", sys.executable, *options]
    return subprocess.run(command, input=text, env=environment, capture_output=True, text=True)


def resolves(wheel, *beside, links=None, python="3.12"):
    """The pins, or nothing if there is a conflict. With `links`, only that folder's wheels exist."""
    arch = "x86_64" if wheel.name.endswith("x86_64.whl") else "aarch64"
    target = ["--python-platform", f"{arch}-manylinux_2_28", "--python-version", python, "--no-header"]
    done = _uv("compile", "-", *target, links=links, text="\n".join([wheel.as_uri(), *beside]))
    assert not done.returncode or "No solution found" in done.stderr, done.stderr
    return done.stdout


def install(wheel, folder, *, links):
    """For this machine and Python."""
    done = _uv("install", "--target", folder, wheel, links=links)
    assert not done.returncode, done.stderr
    return folder


def installs(installer, target, wheel):
    """Whether it takes the wheel, without its requirements."""
    own = ["--python", sys.executable] if installer == "uv" else ["--no-compile"]
    command = [*INSTALLERS[installer], "install", *own, "--no-index", "--no-deps", "--target", target, wheel]
    return subprocess.run(command).returncode == 0


def run_python(installation, code, env=None):
    """Run Python code as a --test-command would be. What it prints to either stream is the `stdout`."""
    log = Path(tempfile.mkdtemp(dir=installation.venv.root.parent), "log")
    status = installation.run_shell_command(shlex.join(["python", "-c", code]), log, env=env or {})
    return subprocess.CompletedProcess(code, status, log.read_text(), log.read_text())


def load(installation, *paths):
    """dlopen these files in one fresh process, and return what came of the last."""
    return installation.run_steps([*map(installation.path_of, paths)], SimulatedMachine())[-1]
