"""The same builds under a Docker daemon, under podman as root, and under podman as an ordinary user."""

import json
import shutil

import pytest

from tests.support import images, other_engines
from tests.support.cli import COMMAND
from tests.support.long_compiles import salt
from tests.support.projects import CSRC
from tests.support.toolchain_builds import PROJECTS
from tms_wheelkit.platforms import host_arch

pytestmark = pytest.mark.real


@pytest.fixture
def engine(request, podman, plain_image, tmp_path):
    if request.param == "podman":
        yield other_engines.OtherEngine("podman", podman.variables, tmp_path)
        return
    with getattr(other_engines, request.param)() as started:
        started.take(podman, plain_image)
        yield started


def built_twice(engine, image, source, *arguments):
    project = shutil.copytree(source, engine.folder / "project")
    for file in (*project.rglob("*.c"), *project.rglob("*.cpp"), *project.rglob("*.cu")):
        file.write_text(f"{file.read_text()}\nint {salt()};\n")  # so that no earlier run has compiled it
    command = [*COMMAND, "build", project, "--engine", engine.name, "--image", image]
    command += ["--arch", host_arch(), "--python", images.PYTHON]
    first, again = (
        json.loads(engine.run(*command, "--gpu=h100", "--format=json", *arguments)) for _ in range(2)
    )
    assert first["compiles"]["run"] and not first["compiles"]["reused"]
    assert again["compiles"] == {"run": 0, "reused": first["compiles"]["run"]}
    assert first["wheels"][0]["sha256"] == again["wheels"][0]["sha256"]
    return again["wheels"][0]


@pytest.mark.parametrize("engine", ["docker", "rootless_podman"], indirect=True)
def test_csrc_and_a_rebuild_that_compiles_nothing(engine, plain_image):
    wheel = built_twice(engine, plain_image, CSRC)
    assert len(wheel["loaded"]) == 2 and wheel["gpus"]["sm_90"] == "native"
    assert (engine.folder / wheel["path"]).stat().st_uid == engine.folder.stat().st_uid
    assert engine.run(engine.name, "ps", "--all", "--quiet") == ""


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
def test_a_torch_extension_and_a_rebuild_that_compiles_nothing(engine, plain_image):
    wheel = built_twice(engine, plain_image, PROJECTS / "torch_extension", "--torch", "2.11")
    assert wheel["loaded"] and wheel["torch"].startswith("2.11") and wheel["gpus"]["sm_90"] == "native"
