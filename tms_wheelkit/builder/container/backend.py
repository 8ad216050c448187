"""The steps of one attempt on the container backend: run cibuildwheel, and copy out what repair needs."""

import filecmp
import json
import sys
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path

from packaging.utils import canonicalize_name

from tms_wheelkit import progress
from tms_wheelkit.builder.compile.other_compilers import find_other_compilers
from tms_wheelkit.builder.container.compile_results import CompileResults
from tms_wheelkit.builder.container.engine import Engine
from tms_wheelkit.builder.container.image import choose_image_name, full_name
from tms_wheelkit.builder.container.invocation import CibuildwheelCommand
from tms_wheelkit.builder.container.options import read_project_options
from tms_wheelkit.builder.container.payload import ATTEMPT_DIR, PAYLOAD_DIR, PAYLOAD_IN_PROJECT, write_payload
from tms_wheelkit.builder.container.setup import ContainerSetup, set_up_container
from tms_wheelkit.builder.inputs import ENTER_SCRIPT, BuildAttempt, BuildInputs, ProjectBuildFailed
from tms_wheelkit.builder.job import MANYLINUX_POLICY, Job, RawWheel
from tms_wheelkit.builder.requirements import installed_pins
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.builder.source.nvidia_packages import packages_in_source
from tms_wheelkit.builder.time_limit import uninterrupted
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import SettingsError, ToolError, WheelkitError
from tms_wheelkit.files import link_or_copy, remove_tree
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.host import write_script
from tms_wheelkit.scan.cuda_source import source_files
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings


class ContainerBackend:
    """The backend that builds in a manylinux container with CUDA, through cibuildwheel."""

    in_container = True

    def __init__(self, session: Session, settings: Settings) -> None:
        """Raise an error for --conda-packages, which only the toolchain backend supports."""
        if settings.conda_packages:
            raise SettingsError(
                "conda-packages are for the toolchain backend",
                fix="in a container, use --before-build, as in 'dnf install -y numactl-devel'",
            )
        self._session = session
        self._settings = settings
        self._kept_container: str | None = None  # the id of the container that --keep-build has kept

    def check(self, inputs: BuildInputs, *, dry_run: bool) -> None:
        """Raise an error if there is no engine, or if the image cannot build the job.

        A dry run must pull nothing, so it only prints the image's name.
        """
        job, project_dir = inputs.job, inputs.project.folder
        if dry_run:
            image = choose_image_name(job, self._settings.image, read_project_options(project_dir, job))
            progress.step(f"The image for {job} is {image}")
            return
        if inputs.cpu:
            if sys.platform != "linux":
                raise SettingsError("--cpu works on Linux only", fix="put -mcpu in the project's own flags")
            find_cpu(inputs.cpu, self._session)
        self._set_up(inputs, packages_in_source(source_files(project_dir), job))

    def build(self, attempt: BuildAttempt) -> RawWheel:
        """Build the wheel in a new container, and collect its libraries. Raise ProjectBuildFailed on failure."""
        setup = self._set_up(attempt.inputs, attempt.cuda_packages)
        attempt = attempt.with_cuda_home(str(setup.toolkit.home))
        if setup.project.has_repair_command:
            progress.step(
                "The repair-wheel-command of [tool.cibuildwheel] is not run: our repair replaces it"
            )
        if self._kept_container:  # only the latest attempt is kept
            setup.engine.capture("rm", "--force", "--volumes", self._kept_container)

        results = CompileResults(attempt)
        output_dir = attempt.folder.absolute() / "output"
        with ExitStack() as cleanup:
            label = cleanup.enter_context(setup.engine.cleanup_label(keep=attempt.keep_build))
            cleanup.callback(remove_tree, copy_root(attempt.project_copy) / PAYLOAD_IN_PROJECT)
            write_payload(setup, attempt, results, self._session, self._settings.exclude)
            progress.step(f"Compiling in {setup.facts.image.name}, with {setup.engine.name}")
            try:
                status = CibuildwheelCommand(setup, attempt, self._session.index.sources).run(
                    output_dir, label
                )
            finally:
                with uninterrupted():
                    copy_error = self._stop_and_copy_results(setup.engine, label, attempt, results)
                if copy_error:
                    progress.step(f"The compile results could not be kept: {copy_error}")

        if status:
            raise ProjectBuildFailed
        if copy_error and attempt.stub_plan:
            raise ToolError(
                f"cannot copy the shard's objects out of the container: {copy_error}", fix="free some space"
            )
        _update_lib_dirs(attempt.lib_dirs, output_dir / "libraries")
        return _read_output(setup, attempt.job, output_dir)

    def _set_up(self, inputs: BuildInputs, cuda_packages: Collection[str]) -> ContainerSetup:
        """Choose the engine, the image and the requirements for a job, with the user's --engine and --image."""
        settings = self._settings
        return set_up_container(
            inputs, cuda_packages, self._session, engine_name=settings.engine, image_name=settings.image
        )

    def _stop_and_copy_results(
        self, engine: Engine, label: str, attempt: BuildAttempt, results: CompileResults
    ) -> str | None:
        """Stop the build's container and copy the compile results out. Return the reason if that fails."""
        container = engine.stop_container(label)
        if not container:
            return "the container is gone"
        if attempt.keep_build:
            self._kept_container = container
            _write_enter_script(attempt.folder / ENTER_SCRIPT, engine, container)
            progress.step(f"The container is kept until you run {engine.name} rm --force {container}")

        copy = attempt.folder.absolute() / "returned"
        try:
            copy_error = engine.copy_out(container, ATTEMPT_DIR, copy)
            if copy_error:
                return copy_error
            results.unpack(copy)
        except (OSError, WheelkitError) as error:
            return str(error)
        finally:
            remove_tree(copy)
        return None


def _write_enter_script(path: Path, engine: Engine, container: str) -> None:
    """Write the script with which a user enters the container that --keep-build has kept."""
    write_script(
        path,
        "# Starts a shell in the build's container, or runs the command that it is given.",
        "[ $# = 0 ] && set -- /bin/bash -i",
        "terminal=; [ -t 0 ] && terminal=--tty",
        f"{engine.name} start {container} > /dev/null || exit",
        f'exec {engine.name} exec --interactive $terminal {container} {PAYLOAD_DIR / ENTER_SCRIPT} "$@"',
    )


def _update_lib_dirs(lib_dirs: Sequence[Path], collected_dir: Path) -> None:
    """Replace each library in the host's copy of a --lib-dir with the one collected in the container.

    The build may have changed the library there, and repair looks in the host's copy first.
    """
    for library in collected_dir.iterdir():
        for folder in lib_dirs:
            on_host = folder / library.name
            if on_host.is_file() and not filecmp.cmp(on_host, library, shallow=False):
                on_host.unlink()
                link_or_copy(library, on_host)


def _read_output(setup: ContainerSetup, job: Job, output_dir: Path) -> RawWheel:
    """Describe the wheel that `inside/collect.py` handed over, and delete any collected GPU driver library."""
    libraries_dir = output_dir / "libraries"
    for library in libraries_dir.iterdir():
        if catalogue.is_driver_library(library.name):
            library.unlink()

    installed = json.loads((output_dir / "installed.json").read_text("utf-8"))
    versions: dict[str, str] = {
        canonicalize_name(name): version for name, version in installed["packages"].items()
    }
    tools = installed["tools"] | {
        "cuda": str(setup.toolkit.version),
        "python": str(job.python),
        "image": setup.base.name,
    }
    is_default_image = setup.base.name == full_name(MANYLINUX_POLICY, job.arch)
    wheel = next(output_dir.glob("*.whl"))
    return RawWheel(
        path=wheel,
        gpus=setup.gpus,
        lib_dirs=(libraries_dir,),
        built_against=installed_pins(setup.requirements.wanted, versions),
        tools=tuple((name, version) for name, version in tools.items() if version),
        other_compilers=find_other_compilers(wheel, output_dir.glob("*.o")),
        plat=MANYLINUX_POLICY if is_default_image else None,
    )
