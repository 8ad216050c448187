"""Whole builds in a real container."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from packaging.requirements import Requirement

from tests.support import images
from tests.support.cli import COMMAND
from tests.support.index_server import IndexServer, isolate
from tests.support.processes import wait_until
from tests.support.projects import write_files
from tests.support.session import open_index
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import cache
from tms_wheelkit.builder.container.engine import Engine
from tms_wheelkit.builder.container.payload import network_variables
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime.host import write_script
from tms_wheelkit.settings.keys import Settings

CSRC = Path(__file__).parents[3] / "csrc"
AWKWARD = 'it\'s "$HOME" `id` {wheel}; \\n\nsecret-line'


def test_csrc_builds_and_loads(build, podman, cuda_image, tmp_path):
    source = shutil.copytree(CSRC, tmp_path / "my project")
    before = sorted(source.rglob("*"))
    result = build(source, "--image", cuda_image, "--gpu", "sm_90")
    assert result.returncode == 0, result.stdout + result.stderr

    (wheel,) = result.json()["wheels"]
    libraries = ["wheelkit_demo/_native.abi3.so", "wheelkit_demo/libdemo_kernels.so"]
    assert sorted(wheel["loaded"]) == libraries
    assert (
        sorted(name for name in members_of(wheel["path"]) if ".so" in name) == libraries
    )  # no cudart or stub
    assert [Requirement(line).name for line in wheel["requires"]] == ["nvidia-cuda-runtime"]
    assert wheel["gpus"]["sm_90"] == "native"
    assert Path(wheel["path"]).stat().st_uid == os.getuid()
    assert sorted(source.rglob("*")) == before
    assert podman.containers() == []


PYPROJECT = """
[build-system]
requires = ["setuptools", "helper<2"]
build-backend = "backend"
backend-path = ["."]

[tool.cibuildwheel]
manylinux-{arch}-image = "{image}"
container-engine = {{ name = "podman", create-args = ["--env=FROM_CREATE_ARGS=a b"] }}
before-all = ["sh */like_published_images.sh", "echo all >> /steps  # a comment"]
before-build = "cd /; echo project >> /steps"
environment = {{ FROM_PROJECT = "$(echo computed)", CONTESTED = "project" }}
environment-pass = ["PASSED"]
config-settings = {{ kept = "{{package}}", contested = "project" }}
repair-wheel-command = "false"

[[tool.cibuildwheel.overrides]]
select = "cp311-*"
inherit.environment = "append"
environment = {{ FROM_OVERRIDE = "yes" }}
"""
# manylinux_2_34 has a wrapper that picks the compiler by its own name, and PyTorch's leave CUDA off the loader's path.
LIKE_PUBLISHED_IMAGES = """
set -e
rm /etc/ld.so.conf.d/cuda.conf
ldconfig
cd /usr/local/bin
printf '#!/bin/sh\\necho numactl-libs 2.0.16 4.el8 x86_64\\n' > rpm
chmod +x rpm
gcc -w -o manylinux-gcc-wrapper -x c - << END
#include <stdio.h>
#include <string.h>
#include <libgen.h>
#include <unistd.h>
int main(int count, char **words) {
    char path[99];
    sprintf(path, "/usr/bin/%s", basename(words[0]));
    words[0] = path;
    return execv(path, words);
}
END
for name in gcc g++ $(uname -m)-linux-gnu-gcc; do ln -s manylinux-gcc-wrapper $name; done
"""
BACKEND = """
import ctypes, json, os, pathlib, subprocess
from setuptools import build_meta

def build_wheel(folder, settings=None, metadata=None):
    import helper
    seen = {
        "variables": dict(os.environ), "settings": settings, "helper": helper.VERSION,
        "steps": open("/steps").read().split(), "host_mount": os.path.exists("/host"),
        "files": os.listdir("/project"), "cudart": bool(ctypes.CDLL("libcudart.so.13")),
        "netrc": open(os.environ["NETRC"]).read(),
    }
    pathlib.Path("busy/seen.json").write_text(json.dumps(seen))
    subprocess.run(
        "/usr/local/cuda/bin/nvcc -gencode arch=compute_75,code=sm_75 -cudart shared -shared -Xcompiler -fPIC "
        "kernel.cu -lnuma -lcuda -o busy/libkernel.so", shell=True, check=True,
    )
    return build_meta.build_wheel(folder)
"""
SETUP = """
from setuptools import Extension, setup
module = Extension("busy.ordered", ["ordered.c"])
setup(name="busy", version="1", packages=["busy"], package_data={"busy": ["*.so", "*.json"]}, ext_modules=[module])
"""
KERNEL = """
#include <cuda.h>
#include <numa.h>
__global__ void kernel(int *out) { *out = 1; }
extern "C" int start(int *out) { kernel<<<1, 1>>>(out); return cuInit(0) + numa_available(); }
"""
ORDERED = """
#include <Python.h>
int cold(int x) { return x + 1; }
int hot(int x) { return x * 3; }
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "ordered"};
PyMODINIT_FUNC PyInit_ordered(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(scope="module")
def busy(build, plain_image, tmp_path_factory):
    """One build with every option, of a project in a repository's subfolder, whose image has no CUDA."""
    folder = tmp_path_factory.mktemp("busy")
    source = folder / "repository/python package"
    (source / "busy").mkdir(parents=True)
    files = {"backend.py": BACKEND, "setup.py": SETUP, "kernel.cu": KERNEL, "ordered.c": ORDERED}
    files |= {"like_published_images.sh": LIKE_PUBLISHED_IMAGES}
    files |= {"pyproject.toml": PYPROJECT.format(arch=host_arch(), image=plain_image), "busy/__init__.py": ""}
    for name, text in files.items():
        (source / name).write_text(text)
    subprocess.run("git init -q && git add .", shell=True, cwd=source.parent, check=True)
    for version in ("1.0", "3.0"):
        module = {"helper.py": f"VERSION = {version!r}"}
        make_wheel(folder / "links", module, name="helper", version=version, tag="py3-none-any")
    (folder / "hot.txt").write_text("hot\ncold\n")
    (folder / "netrc").write_text(
        "machine 127.0.0.1 login ci password right\nmachine other login no password no\n"
    )
    variables = {"PASSED": "through", "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": folder / "summary"}
    with IndexServer(folder / "index") as server:
        server.login = ("ci", "right")
        result = build(
            source, "--backend", "container", "--gpu", "gh200", "--jobs", "1", "--find-links", folder / "links",
            "--env", "CONTESTED={arch}", "--env", f"AWKWARD={AWKWARD}", "-C", "contested=it's {cuda_major}",
            "--before-build", "python -c 'import helper' && test -f setup.py && echo flag-{cuda} >> /steps",
            "--build-requires", "helper==3.0", "--prioritized-text", folder / "hot.txt",
            "--extra-index-url", server.url, env=variables | {"NETRC": folder / "netrc"},
        )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (folder / "summary").exists()
    return result


@pytest.fixture(scope="module")
def wheel(busy):
    return busy.json()["wheels"][0]


@pytest.fixture(scope="module")
def seen(wheel):
    return json.loads(members_of(wheel["path"])["busy/seen.json"])


def test_the_projects_cibuildwheel_options_are_honoured(seen, busy):
    expected = {
        "FROM_PROJECT": "computed",
        "FROM_OVERRIDE": "yes",
        "FROM_CREATE_ARGS": "a b",
        "PASSED": "through",
    }
    assert expected.items() <= seen["variables"].items()
    assert seen["settings"]["kept"] == "/project/python package"
    assert "repair-wheel-command of [tool.cibuildwheel] is not run" in busy.stderr


def test_flags_beat_them(seen):
    assert seen["variables"]["CONTESTED"] == host_arch()
    assert seen["settings"]["contested"] == "it's 13"
    assert seen["variables"]["MAX_JOBS"] == "1"


def test_a_variable_arrives_as_typed_and_is_not_logged(seen, busy):
    assert seen["variables"]["AWKWARD"] == AWKWARD
    assert "secret-line" not in busy.stderr


def test_before_build_runs_last_with_the_requirements_installed(seen):
    assert seen["steps"] == ["all", "project", "flag-13.0"]


def test_build_requires_replaces_the_projects_pin_from_the_hosts_folder(seen):
    assert seen["helper"] == "3.0"


def test_the_container_sees_neither_the_host_nor_our_files_in_the_project(seen):
    assert not seen["host_mount"]
    assert sorted(seen["files"]) == [".git", "python package"]


def test_cuda_is_on_the_loaders_path_for_cibuildwheels_own_tests(seen):
    assert seen["cudart"]


def test_only_the_indexes_logins_reach_the_container(seen):
    assert seen["netrc"] == "machine 127.0.0.1 login ci password right\n"


@pytest.mark.quick
def test_a_client_certificate_and_the_proxies_within_reach_go_too(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    (tmp_path / "client.pem").write_text("key")
    proxies = {"HTTPS_PROXY": "http://proxy.invalid:3128", "no_proxy": "localhost"}
    for name, value in (proxies | {"http_proxy": "http://127.0.0.1:3128"}).items():
        monkeypatch.setenv(name, value)
    with open_index(Settings()) as index:
        variables = network_variables(replace(index.sources, client_cert=str(tmp_path / "client.pem")))
    assert variables.keys() - {"PIP_CERT"} == {*proxies, "PIP_CLIENT_CERT"}


def test_the_images_gcc_and_nvcc_are_not_taken_for_other_compilers(busy):
    assert "platform-tag" not in [each["check"] for each in busy.json()["skipped"]]


def test_gpu_beats_a_hard_coded_gencode(wheel):
    assert wheel["gpus"]["sm_90"] == "native"
    assert wheel["gpus"].get("sm_75", "unsupported") == "unsupported"


def test_only_the_system_library_is_collected(wheel):
    names = (Path(name).name for name in members_of(wheel["path"]) if ".so" in name)
    assert sorted(name.partition("-")[0] for name in names) == ["libkernel.so", "libnuma", "ordered.cpython"]
    assert "busy/libkernel.so" in wheel["loaded"]


def test_prioritized_text_orders_the_functions(wheel, tmp_path):
    (content,) = (data for name, data in members_of(wheel["path"]).items() if "ordered" in name)
    (tmp_path / "module").write_bytes(content)
    with (tmp_path / "module").open("rb") as file:
        elf = ELFFile(file)
        address = {each.name: each["st_value"] for each in elf.get_section_by_name(".dynsym").iter_symbols()}
        assert elf.get_section_by_name(".text")["sh_addr"] == address["hot"] < address["cold"]


def test_the_sbom_names_the_images_package_of_a_library_that_was_collected(wheel):
    sbom = json.loads(members_of(wheel["path"])["busy-1.dist-info/sboms/tms-wheelkit.cdx.json"])
    (numa,) = sbom["components"]
    assert (numa["purl"], numa["version"]) == ("pkg:rpm/debian/numactl-libs@2.0.16-4.el8", "2.0.16-4.el8")


@pytest.mark.quick
@pytest.mark.parametrize(("failures", "reason"), [(1, None), (9, "not mounted")])
def test_a_copy_that_breaks_as_the_container_stops_is_made_again(tmp_path, failures, reason):
    engine = write_script(
        tmp_path / "engine",
        f'echo >> {tmp_path}/calls; mkdir "$3" || exit',
        f'[ $(wc -l < {tmp_path}/calls) -gt {failures} ] || {{ echo "not mounted" >&2; exit 125; }}',
    )
    assert Engine(str(engine)).copy_out("container", Path("/results"), tmp_path / "copy") == reason


ASKING_BACKEND = """
from setuptools import build_meta

def get_requires_for_build_wheel(settings=None):
    return ["wheelkit-helper"]

def build_wheel(folder, settings=None, metadata=None):
    import helper
    print("the helper is", helper.OWNER)
    return build_meta.build_wheel(folder)
"""
PRIVATE_INDEX = """
[build-system]
requires = ["setuptools"]
build-backend = "backend"
backend-path = ["."]

[tool.cibuildwheel]
before-all = "cp public/*.whl /opt/wheels"  # which the image's pip has in place of PyPI

[[tool.uv.index]]
url = "../index"
"""


@pytest.mark.parametrize("form", ["wheel", "sdist"])
def test_a_backends_request_follows_uvs_index_order(build, cuda_image, tiny_project, tmp_path, form):
    write_files(tiny_project, {"backend.py": ASKING_BACKEND, "pyproject.toml": PRIVATE_INDEX})
    helper = partial(make_wheel, name="wheelkit_helper", tag="py3-none-any")
    helper(tiny_project / "public", {"helper.py": "OWNER = 'a stranger'"}, version="9")
    private = tiny_project.parent / "index/wheelkit-helper"
    ours = {"helper.py": "OWNER = 'ours'"}
    if form == "wheel":
        helper(private, ours, version="1")
    else:
        setup = (
            "import setuptools\nsetuptools.setup(name='wheelkit-helper', version='1', py_modules=['helper'])"
        )
        source = write_files(tmp_path / "sdist/wheelkit_helper-1", ours | {"setup.py": setup})
        shutil.make_archive(private / source.name, "gztar", source.parent)
    result = build(tiny_project, "--image", cuda_image)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the helper is ours" in result.stderr


SPARSE_SETUP = """
from setuptools import Extension, setup
cuda = {"include_dirs": ["/usr/local/cuda/include"], "library_dirs": ["/usr/local/cuda/lib64"]}
setup(name="tiny", version="1", ext_modules=[Extension("tiny", ["tiny.c"], libraries=["cusp" + "arse"], **cuda)])
"""


# The source tells of the first form, and only the failed compile of the second.
@pytest.mark.parametrize(
    "include", ["<cusparse.h>", pytest.param("HEADER", marks=pytest.mark.real)], ids=["named", "hidden"]
)
def test_a_cuda_image_gets_the_library_that_it_lacks(build, podman, cuda_image, tiny_project, include):
    assert "cusparse.h" not in podman(
        "run", "--rm", "--pull=never", cuda_image, "ls", "/usr/local/cuda/include/"
    )
    (tiny_project / "setup.py").write_text(SPARSE_SETUP)
    with (tiny_project / "tiny.c").open("a") as source:
        source.write(f"#define HEADER <cusparse.h>\n#include {include}\n")
        source.write("int start(cusparseHandle_t *handle) { return cusparseCreate(handle); }\n")
    result = build(tiny_project, "--image", cuda_image)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("Building again, with nvidia-cusparse" in result.stderr) == (include == "HEADER")
    (wheel,) = result.json()["wheels"]
    assert "nvidia-cusparse" in [Requirement(line).name for line in wheel["requires"]]
    assert [name for name in members_of(wheel["path"]) if ".so" in name] == wheel["loaded"]
    assert len(wheel["loaded"]) == 1


def test_a_failed_compile_shows_its_first_error_and_the_log(build, podman, cuda_image, tiny_project):
    (tiny_project / "tiny.c").write_text("#include <absent.h>\n")
    result = build(tiny_project, "--image", cuda_image)
    error = result.json()["error"]
    assert result.returncode == 3
    assert "tiny.c:1:10: fatal error: absent.h" in error["message"]
    assert Path(error["fix"].rpartition("log is ")[2]).is_file()
    assert podman.containers() == []


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.real)]
)
def test_an_interrupted_build_leaves_no_container(podman, cuda_image, tiny_project, signal_number):
    (tiny_project / "pyproject.toml").write_text(
        "[tool.cibuildwheel]\nbefore-all = \"trap '' INT TERM; echo wait$((1))ing; sleep 600\"\n"
    )
    command = [*COMMAND, "build", "--image", cuda_image, "--python", images.PYTHON]
    with subprocess.Popen(
        command,
        cwd=tiny_project,
        env=os.environ | podman.variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as running:
        assert any("wait1ing" in line for line in running.stderr)
        assert len(podman.containers()) == 1
        running.send_signal(signal_number)
        said = running.stderr.read()
    if signal_number == signal.SIGKILL:
        wait_until(lambda: not podman.containers())
    else:
        assert (running.returncode, "interrupted" in said) == (130, True)
    assert podman.containers() == []


def test_on_macos_a_container_is_the_default_and_the_load_is_skipped(podman, cuda_image, tiny_project):
    script = (
        "import sys, filelock, subprocess, sysconfig, uuid, urllib.request; sysconfig.get_config_vars()\n"
        "from tms_wheelkit.cli.main import main; sys.platform = 'darwin'; main()"
    )
    variables = {
        f"CIBW_MANYLINUX_{host_arch().upper()}_IMAGE": cuda_image,
        cache.CACHE_VARIABLE: cache.location(),
    }
    done = subprocess.run(
        [sys.executable, "-c", script, "build", "--python", images.PYTHON, "--format", "json"],
        cwd=tiny_project,
        env=os.environ | podman.variables | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["wheels"][0]["loaded"] == []
    assert any("Linux" in skipped["reason"] for skipped in report["skipped"])
