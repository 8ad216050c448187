"""What is refused before anything is compiled, each with its cause and next step."""

import ast
import os
import shutil
import socket
from pathlib import Path

import pytest

from tests.support import images
from tests.support.cli import call_cli, run_cli
from tests.support.wheels import make_wheel
from tms_wheelkit.builder.container.image import INSIDE
from tms_wheelkit.platforms import ARCHES, host_arch

(FOREIGN,) = set(ARCHES) - {host_arch()}


def refusal(result, exit_code):
    assert result.returncode == exit_code, result.stdout + result.stderr
    assert "Compiling" not in result.stderr
    error = result.json()["error"]
    return f"{error['message']}; {error['fix']}"


@pytest.mark.quick
def test_a_python_that_cibuildwheel_has_dropped(tiny_project):
    arguments = ("--backend", "container", "--python", "3.13t", "--dry-run", "--format", "json")
    assert "does not build for Python 3.13t" in refusal(call_cli("build", tiny_project, *arguments), 2)


@pytest.mark.quick
def test_conda_packages_are_for_the_toolchain(tiny_project):
    result = call_cli("build", tiny_project, "--backend", "container", "--conda-packages", "libnuma")
    assert result.returncode == 2 and "use --before-build" in result.stderr


def test_an_image_with_another_cuda(build, cuda_image, tiny_project):
    said = refusal(build(tiny_project, "--image", cuda_image, "--cuda", "12.8"), 2)
    assert "has CUDA 13.0, not 12.8; pass --cuda 13.0" in said


def test_a_later_build_is_refused_before_the_first_is_made(build, cuda_image, tiny_project):
    said = refusal(build(tiny_project, "--image", cuda_image, "--python", "3.13"), 2)
    assert "has no Python 3.13" in said


def test_a_gpu_that_the_images_nvcc_lacks(build, cuda_image, tiny_project):
    assert "cannot compile for sm_70" in refusal(
        build(tiny_project, "--image", cuda_image, "--gpu", "7.0"), 2
    )


def test_a_build_requirement_with_no_wheel_for_the_target(build, cuda_image, tiny_project, tmp_path):
    make_wheel(tmp_path / "links", {}, name="helper", tag=f"py3-none-manylinux_2_28_{FOREIGN}")
    (tiny_project / "pyproject.toml").write_text('[build-system]\nrequires = ["helper"]\n')
    result = build(tiny_project, "--image", cuda_image, "--no-index", "--find-links", tmp_path / "links")
    assert f"helper cannot be installed for {host_arch()}" in refusal(result, 2)


def test_an_image_that_cannot_be_pulled(build, tiny_project):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{closed.getsockname()[1]}/absent:{{arch}}"
        said = refusal(build(tiny_project, "--image", image), 3)
        offline = build(tiny_project, "--image", image, "--offline")
    assert f"absent:{host_arch()}" in said
    assert "connection refused" in said
    assert "--backend toolchain" in said
    assert "without --offline" in refusal(offline, 3)
    assert "Pulling" not in offline.stderr


def test_an_image_name_cannot_be_an_option(build, tiny_project):
    assert "is not an image name" in refusal(build(tiny_project, "--image=--privileged"), 2)


@pytest.fixture(scope="module")
def unrunnable_image(podman, tmp_path_factory):
    """Labelled as foreign. Its shell is for a processor that no emulator knows, whatever this machine has."""
    root = tmp_path_factory.mktemp("image") / "root"
    (root / "bin").mkdir(parents=True)
    program = Path(shutil.which("true")).read_bytes()
    (root / "bin/bash").write_bytes(program[:18] + b"\xfe\xfe" + program[20:])
    (root / "bin/bash").chmod(0o755)
    name = images.import_folder(podman, root, FOREIGN, f"localhost/wheelkit-test:unrunnable-{os.getpid()}")
    yield name
    podman("rmi", name)


def test_no_emulation(podman, unrunnable_image, tiny_project):
    arguments = ["--arch", FOREIGN, "--image", unrunnable_image, "--format", "json"]
    said = refusal(run_cli("build", tiny_project, *arguments, env=podman.variables), 3)
    assert f"cannot run {FOREIGN} containers here: it has no emulation" in said
    assert "qemu-user-static" in said


def test_an_image_for_the_other_processor(build, unrunnable_image, tiny_project):
    said = refusal(build(tiny_project, "--image", unrunnable_image, "--offline"), 2)
    assert f"is for {FOREIGN}, not {host_arch()}" in said


@pytest.mark.quick
class TestWithNoEngine:
    @pytest.fixture(autouse=True)
    def programs(self, tmp_path, monkeypatch):
        (tmp_path / "bin").mkdir()
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        return tmp_path / "bin"

    def build(self, project, *arguments):
        return call_cli("build", project, "--backend", "container", "--format", "json", *arguments)

    def test_none_is_installed(self, tiny_project):
        said = refusal(self.build(tiny_project), 3)
        assert "docker is not installed; podman is not installed; install docker or podman" in said

    @pytest.mark.parametrize(
        ("complaint", "fix"),
        [
            ("Is the docker daemon running?", "start docker"),
            ("connect: permission denied", "the docker group"),
        ],
    )
    def test_one_does_not_answer(self, tiny_project, programs, complaint, fix):
        (programs / "docker").write_text(f"#!/bin/sh\necho '{complaint}' >&2; exit 1\n")
        (programs / "docker").chmod(0o755)
        said = refusal(self.build(tiny_project, "--engine", "docker"), 3)
        assert complaint in said
        assert fix in said
        assert "podman is not installed" not in said

    def test_bad_cibuildwheel_options(self, tiny_project):
        (tiny_project / "pyproject.toml").write_text('[tool.cibuildwheel]\nbefor-all = "true"\n')
        assert "Perhaps you meant 'before-all'" in refusal(self.build(tiny_project), 2)

    def test_the_projects_image_beats_the_default_and_the_flag_beats_both(self, tiny_project):
        (tiny_project / "pyproject.toml").write_text(
            '[tool.cibuildwheel]\nmanylinux-aarch64-image = "manylinux_2_34"\n'
        )
        plan = [tiny_project, "--dry-run", "--arch", "aarch64"]
        assert "manylinux_2_34_aarch64@sha256" in self.build(*plan).stderr
        assert "is mine:aarch64-13" in self.build(*plan, "--image", "mine:{arch}-{cuda_major}").stderr

    @pytest.mark.parametrize("arch", ARCHES)
    @pytest.mark.parametrize("cuda", ["12.8", "13.0.2", "13.7"])
    def test_a_dry_run_names_a_default_image_for_every_target(self, tiny_project, arch, cuda):
        result = self.build(tiny_project, "--dry-run", "--arch", arch, "--cuda", cuda)
        image = result.stderr.split()[-1]
        assert result.returncode == 0
        assert f"manylinux_2_28_{arch}@sha256:" in image


@pytest.mark.quick
def test_the_scripts_for_the_container_need_only_python_3_10():
    for script in INSIDE.glob("*.py"):
        tree = ast.parse(script.read_text(), feature_version=(3, 10))
        modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
        modules |= {
            name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names
        }
        assert not {module.partition(".")[0] for module in modules} & {"tms_wheelkit", "tomllib", "packaging"}
