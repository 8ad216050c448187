"""The container backend: build through cibuildwheel, and take out what repair needs."""

import json
from pathlib import Path

from packaging.utils import canonicalize_name

from tms_wheelkit import progress
from tms_wheelkit.builder.container.container_payload import write_payload
from tms_wheelkit.builder.container.image import chosen_image
from tms_wheelkit.builder.container.invocation import Invocation
from tms_wheelkit.builder.container.options import read_project_options
from tms_wheelkit.builder.container.setup import Setup, set_up
from tms_wheelkit.builder.inputs import Attempt, BuildInputs, StepFailed
from tms_wheelkit.builder.job import Job, RawWheel
from tms_wheelkit.builder.nvidia_packages import packages_in_source, source_files
from tms_wheelkit.builder.requirements import pins
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.values import special_cpu


class ContainerBackend:
    in_container = True

    def __init__(self, session: Session, settings: Settings) -> None:
        if settings.conda_packages:
            raise SettingsError(
                "conda-packages are for the toolchain backend",
                fix="in a container, use --before-build, as in 'dnf install -y numactl-devel'",
            )
        toolchains = {
            "--translate-x86": settings.translate_x86,
            "--cpu": special_cpu(settings.cpu, "aarch64"),
            "--keep-build": settings.keep_build,
            "--objects": settings.objects,
        }
        for flag in filter(toolchains.get, toolchains):
            raise SettingsError(
                f"{flag} does not work with the container backend",
                fix=f"use --backend toolchain, or leave {flag} out",
            )
        self._session = session
        self._engine, self._image, self._excluded = settings.engine, settings.image, settings.exclude
        self._with_own_cuda: set[Job] = set()

    def check(self, inputs: BuildInputs, *, dry_run: bool) -> None:
        job, folder = inputs.job, inputs.project.folder
        if dry_run:  # which must pull nothing
            progress.step(
                f"The image for {job} is {chosen_image(job, self._image, read_project_options(folder, job))}"
            )
            return
        setup = set_up(
            inputs, packages_in_source(source_files(folder), job), self._engine, self._image, self._session
        )
        if setup.facts.image == setup.base:
            self._with_own_cuda.add(job)

    def brings_own_cuda(self, inputs: BuildInputs) -> bool:
        return inputs.job in self._with_own_cuda

    def build(self, attempt: Attempt) -> RawWheel:
        index = self._session.index
        setup = set_up(attempt.inputs, attempt.cuda_packages, self._engine, self._image, self._session)
        attempt = attempt.with_cuda_home(str(setup.toolkit.home))
        if setup.project.has_repair_command:
            progress.step(
                "The repair-wheel-command of [tool.cibuildwheel] is not run: our repair replaces it"
            )
        write_payload(setup, attempt, index, self._excluded)
        progress.step(f"Compiling in {setup.facts.image.name}, with {setup.engine.name}")
        output = attempt.folder.absolute() / "output"
        if Invocation(setup, attempt, index.sources).run(output):
            raise StepFailed
        return _collected(setup, attempt.job, output)


def _collected(setup: Setup, job: Job, output: Path) -> RawWheel:
    libraries = output / "libraries"
    for library in libraries.iterdir():
        if catalogue.is_driver(library.name):
            library.unlink()
    found = json.loads((output / "installed.json").read_text("utf-8"))
    versions: dict[str, str] = {
        canonicalize_name(name): version for name, version in found["packages"].items()
    }
    tools = found["tools"] | {
        "cuda": str(setup.toolkit.version),
        "python": str(job.python),
        "image": setup.base.name,
    }
    return RawWheel(
        path=next(output.glob("*.whl")),
        gpus=setup.gpus,
        lib_dirs=(libraries,),
        built_against=pins(setup.requirements.wanted, versions),
        tools=tuple((name, version) for name, version in tools.items() if version),
    )
