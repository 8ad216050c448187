"""`eval "$(tms-wheelkit env)"`, in real shells."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.cli import call_cli
from tests.support.downloads import torch_memory_saver_sdist
from tests.support.machines import shell, toolkit
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.platforms import ARCHES, host_arch

SHELLS = {"bash": ["--norc"], "zsh": ["-f"], "fish": ["--no-config"]}
EVAL = 'eval "$(tms-wheelkit env --cuda 13.0)"'
AWKWARD = """Ann's "big" dir $HOME `id` \\ \\\\ (a|b) * ~ {x,y} #;!"""
PROGRAMS = str(Path(sys.executable).parent)


def run_in(name, command, cwd, **variables):
    environ = {key: value for key, value in os.environ.items() if not key.startswith(("CUDA", "VIRTUAL_ENV"))}
    environ |= {"PATH": f"{PROGRAMS}:{os.defpath}"} | {key: str(value) for key, value in variables.items()}
    words = [shell(name), *SHELLS[name], "-c", command]
    return subprocess.run(words, cwd=cwd, env=environ, capture_output=True, text=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("env") / "venv"
    venv.create(folder, symlinks=True, with_pip=True)
    return folder


def pip_install(name, command, folder, environment, **variables):
    """On a machine whose CUDA folder has no headers."""
    shutil.unpack_archive(torch_memory_saver_sdist(), folder)
    hollow = folder / "cuda"
    (hollow / "lib64").mkdir(parents=True, exist_ok=True)
    for old in environment.rglob("torch_memory_saver*.so"):
        old.unlink()
    variables = {"PATH": f"{environment}/bin:{PROGRAMS}:{os.defpath}", "CUDA_HOME": hollow} | variables
    return run_in(name, command, folder / "torch_memory_saver-0.0.10", **variables)


def assert_loads_with(home, environment):
    (hook,) = environment.rglob("torch_memory_saver_hook_mode_preload_cu13*.so")
    assert "libcudart.so.13" in read_elf(hook).needed
    found = subprocess.check_output(["ldd", hook], text=True, env={"PATH": os.defpath})
    assert f"libcudart.so.13 => {home}" in found


@pytest.mark.parametrize("name", SHELLS)
def test_a_plain_pip_install_works_where_the_headers_are_missing(name, environment, tmp_path):
    # One shell is also given a machine with no working compiler.
    compilers = {"CC": "no-such-cc", "CXX": "no-such-cxx"} if name == "zsh" else {}
    done = pip_install(name, f"{EVAL} && pip install .", tmp_path / "my project", environment, **compilers)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_loads_with(toolkit(), environment)


@pytest.mark.real
def test_without_env_it_fails_and_with_a_cache_of_any_name_it_works(environment, tmp_path):
    failed = pip_install("bash", "pip install .", tmp_path, environment, TMS_CUDA_MAJOR=13)
    assert failed.returncode
    cache = tmp_path / "Ann's cache"
    done = pip_install(
        "fish", f"{EVAL} && pip install .", tmp_path, environment, TMS_WHEELKIT_CACHE_DIR=cache, CXX="none"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert_loads_with(cache, environment)


@pytest.mark.parametrize("name", SHELLS)
def test_values_arrive_as_they_are_and_a_second_eval_changes_nothing(name, tmp_path):
    settings = f"[tool.tms-wheelkit.env]\nNOTE = {json.dumps(AWKWARD + chr(10) + '{cuda_major}')}\nEMPTY = ''"
    (tmp_path / "pyproject.toml").write_text(settings)
    (tmp_path / "venv/site-packages").mkdir(parents=True)
    (tmp_path / "venv/site-packages/other.h").write_text("#include <curand.h>")  # not this project's
    path = f"/{AWKWARD}:{PROGRAMS}:{os.defpath}"
    done = run_in(
        name, f"{EVAL} && {EVAL} && env -0", tmp_path, CPATH=f"/{AWKWARD}", PATH=path, LDFLAGS="'-L/a b'"
    )
    assert done.returncode == 0, done.stderr
    after = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])
    home = toolkit()
    assert (after["NOTE"], after["EMPTY"], after["CUDA_HOME"]) == (f"{AWKWARD}\n13", "", str(home))
    assert after["CPATH"] == f"{home}/include:{home}/include/cccl:/{AWKWARD}"
    assert after["PATH"].startswith(f"{home}/bin:")
    assert after["PATH"].endswith(path)
    assert after["LDFLAGS"] == f"'-L/a b' -Wl,-rpath,{home}/lib64"


def test_doctor_is_content_afterwards(tmp_path):
    (tmp_path / "docker").write_text("#!/bin/sh\n")
    (tmp_path / "docker").chmod(0o755)
    done = run_in(
        "bash", f"{EVAL} && tms-wheelkit doctor --format json", tmp_path, PATH=f"{tmp_path}:{PROGRAMS}"
    )
    assert json.loads(done.stdout)["findings"] == []


def test_nvcc_compiles_for_the_other_architecture(tmp_path):
    other = next(arch for arch in ARCHES if arch != host_arch())
    (tmp_path / "a.cu").write_text("__global__ void kernel() {}")
    build = 'nvcc -Xcompiler -fPIC -c a.cu && eval "$CXX $LDFLAGS -shared -o a.so a.o -lcudart"'
    done = run_in("bash", f'eval "$(tms-wheelkit env --arch {other})" && {build}', tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_elf(tmp_path / "a.so").machine == other


@pytest.mark.quick
def test_a_failure_prints_nothing_for_the_shell_to_run():
    result = call_cli("env", "--cuda", "12.8", "--cuda", "13.0")
    assert (result.returncode, result.stdout) == (2, "")
    assert "choose one" in result.stderr
