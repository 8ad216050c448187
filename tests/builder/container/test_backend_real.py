"""The slow ones: both architectures, a published project, the Dockerfile, and repair inside cibuildwheel."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support import engine, images
from tests.support.cli import COMMAND, call_cli
from tests.support.downloads import torch_memory_saver_sdist
from tests.support.long_compiles import many_files
from tests.support.session import open_index
from tests.support.wheels import members_of
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.index import selection
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.toolkit import toolkit_release
from tms_wheelkit.platforms import ARCHES, PythonVersion, host_arch
from tms_wheelkit.runtime import toolkit
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[3]


def built(podman, source, arch, output, *arguments, image=None):
    with engine.emulation(arch) as prefix:
        command = [
            *prefix,
            *COMMAND,
            "build",
            source,
            "--arch",
            arch,
            "--python",
            images.PYTHON,
            "-o",
            output,
        ]
        command += ["--image", image or images.cuda_image(podman, arch, prefix), "--format=json", *arguments]
        (wheel,) = json.loads(engine.run(*command, env=os.environ | podman.variables))["wheels"]
    assert wheel["arch"] == arch
    assert sorted(wheel["loaded"]) == sorted(
        name for name in members_of(wheel["path"]) if name.endswith(".so")
    )
    return wheel


def test_csrc_under_emulation(podman, tmp_path):
    (arch,) = set(ARCHES) - {host_arch()}
    test = f"python -c 'import platform, wheelkit_demo; assert platform.machine() == \"{arch}\"'"
    wheel = built(podman, ROOT / "csrc", arch, tmp_path, "--gpu=gh200", "--test-command", test)
    assert len(wheel["loaded"]) == 2
    assert wheel["gpus"]["sm_90"] == "native"


@pytest.mark.parametrize("arch", ARCHES)
def test_torch_memory_saver(podman, tmp_path, arch):
    wheel = built(podman, torch_memory_saver_sdist(), arch, tmp_path, "--env", "TMS_CUDA_MAJOR={cuda_major}")
    assert len(wheel["loaded"]) == 2
    assert "nvidia-cuda-runtime" in [Requirement(line).name for line in wheel["requires"]]


def test_cuda_12_is_added_to_a_plain_image(podman, plain_image, tmp_path):
    wheel = built(podman, ROOT / "csrc", host_arch(), tmp_path, "--cuda=12.8", "--gpu=90", image=plain_image)
    assert [Requirement(line).name for line in wheel["requires"]] == ["nvidia-cuda-runtime-cu12"]


@pytest.mark.parametrize(
    ("project", "tools"),
    [("cmake_kernels", ["cmake", "ninja"]), ("meson_kernel", ["ninja", "patchelf"])],
)
def test_other_build_systems(podman, tmp_path, project, tools):
    source = shutil.copytree(ROOT / "tests/projects" / project, tmp_path / project)
    for file in source.glob("CMakeLists.txt"):  # it checks that /usr is not used, which is right here
        file.write_text(file.read_text().replace("FATAL_ERROR", "STATUS"))
    arguments = ["--gpu=h100", f"--test-command=python -c 'import {project}'"]
    wheel = built(
        podman, source, host_arch(), tmp_path, *arguments, *(f"--build-requires={t}" for t in tools)
    )
    assert {gpu for gpu, support in wheel["gpus"].items() if support != "unsupported"} == {"sm_90"}


def test_cmake_comes_from_the_host_and_uv_is_done_without(podman, tmp_path):
    source = shutil.copytree(ROOT / "tests/projects/cmake_kernels", tmp_path / "project")
    (lists := source / "CMakeLists.txt").write_text(lists.read_text().replace("FATAL_ERROR", "STATUS"))
    with (source / "pyproject.toml").open("a") as file:
        file.write('\n[tool.cibuildwheel]\nbuild-frontend = "build[uv]"\n')
    assert built(podman, source, host_arch(), tmp_path, "--gpu=h100")["gpus"]["sm_90"] == "native"


def test_another_compiler_gets_none_of_the_first_ones_results(build, cuda_image, tmp_path):
    project = many_files(tmp_path / "project", 1)
    updated = ("--before-build", "touch -d 2001-01-01 $(gcc -print-prog-name=cc1)")
    counts = [
        build(project, "--image", cuda_image, *more).json()["compiles"]["run"] for more in ((), (), updated)
    ]
    assert counts == [2, 0, 2]


def test_a_wheel_from_the_default_image_is_held_to_its_policy(podman, plain_image, tiny_project, monkeypatch):
    """Debian's glibc stands for whatever would raise the tag, such as a library that before-all fetched."""
    with (tiny_project / "tiny.c").open("a") as source:
        source.write('#include <dlfcn.h>\nvoid *opened(void) { return dlopen("x", 1); }\n')
    for name, value in podman.variables.items():
        monkeypatch.setenv(name, value)
    command = ["build", tiny_project, "--python", images.PYTHON, "-o", tiny_project.parent / "out"]
    assert "manylinux_2_34" in call_cli(*command, "--image", plain_image).stdout
    for module in ("image", "backend"):
        monkeypatch.setattr(f"tms_wheelkit.builder.container.{module}.full_name", lambda *_: plain_image)
    held = call_cli(*command, "--backend", "container")
    assert held.returncode and "GLIBC_2.34" in held.stdout + held.stderr


def runs_in_image(file):
    return SpecifierSet(str(file.requires_python or "")).contains("3.11.2")  # Debian 12's


@pytest.fixture(scope="module")
def offline_index(tmp_path_factory):
    """What the tool and a CUDA 13.0 toolkit are installed from, since test containers have no network."""
    folder = tmp_path_factory.mktemp("wheels")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], "setuptools"]
    arch = host_arch()
    platform = Platform(arch, PythonVersion.parse(images.PYTHON), (2, 34))
    with open_index(Settings()) as index:
        release = toolkit_release(index, CudaVersion(13, 0), arch)
        files = toolkit.target_wheels(index, release, arch, toolkit.HOST_PACKAGES, ())
        for provider in resolve(
            index, map(Requirement, [*wanted, f"cuda-toolkit=={release.version}"]), platform
        ).installed:
            files += (file for file in index.files(provider.name) if file.filename == provider.filename)
        for file in [file for file in files if not runs_in_image(file)]:
            choices = selection.candidate_files(
                index.listing(file.name), SpecifierSet(), platform, wheels_only=True
            )
            files.append(next(filter(runs_in_image, choices)))
        for file in files:
            shutil.copy(index.download(file), folder)
    return folder


def test_the_dockerfile_makes_an_image_that_builds_csrc(podman, plain_image, offline_index, tmp_path):
    name = f"localhost/wheelkit-test:dockerfile-{os.getpid()}"
    context = tmp_path / "context"
    shutil.copytree(ROOT, context, ignore=shutil.ignore_patterns(".*", "wheelhouse"))
    podman(
        "build", "--network=none", "--pull=never", "--layers=false", f"--volume={offline_index}:/opt/wheels:ro",
        f"--build-arg=BASE={plain_image}", "--build-arg=CUDA=13.0", "--build-arg=LIBRARIES=none",
        "--file=docker/Dockerfile", f"--tag={name}", ".", cwd=context,
    )  # fmt: skip
    try:
        assert "release 13.0" in podman("run", "--rm", "--pull=never", name, "nvcc", "--version")
        wheel = built(podman, ROOT / "csrc", host_arch(), tmp_path / "out", "--gpu=90", image=name)
        assert len(wheel["loaded"]) == 2
    finally:
        podman("rmi", name)


def test_the_documented_repair_command_for_cibuildwheel(podman, cuda_image, offline_index, tmp_path):
    (block,) = re.findall(r"```toml\n(\[tool.*?)```", (ROOT / "docs/reference/ci.md").read_text(), re.DOTALL)
    documented = tomllib.loads(block)["tool"]["cibuildwheel"]["linux"]
    engine.run(sys.executable, "-m", "build", "-wnx", "--outdir", offline_index, ROOT)
    source = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    options = {
        f"CIBW_MANYLINUX_{host_arch().upper()}_IMAGE": cuda_image,
        "CIBW_CONTAINER_ENGINE": f"podman; disable_host_mount: true; create_args: -v {offline_index}:/opt/wheels:ro",
        "CIBW_BEFORE_ALL": re.sub(
            r"git\+\S+", "/opt/wheels/tms_wheelkit-*", " && ".join(documented["before-all"])
        ),
        "CIBW_REPAIR_WHEEL_COMMAND": documented["repair-wheel-command"].replace("/usr/lib64", "/usr/lib"),
        "CIBW_ENVIRONMENT": "CUDA_HOME=/usr/local/cuda",
        "CIBW_AUDIT_COMMAND": "",
    }
    only = f"--only=cp311-manylinux_{host_arch()}"
    engine.run(
        sys.executable, "-m", "cibuildwheel", only, cwd=source, env=os.environ | podman.variables | options
    )
    (wheel,) = source.glob("wheelhouse/*.whl")
    report = json.loads(engine.run(*COMMAND, "verify", "--load", "--format=json", wheel))
    assert len(report["wheels"][0]["loaded"]) == 2
