"""The steps of one attempt on the toolchain backend, from installing the build requirements to the raw wheel."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit import cache, progress
from tms_wheelkit.builder.compile.other_compilers import find_other_compilers
from tms_wheelkit.builder.inputs import (
    BuildAttempt,
    BuildInputs,
    ProjectBuildFailed,
    pep517_config_settings,
    pip_variables,
)
from tms_wheelkit.builder.job import MANYLINUX_POLICY, RawWheel
from tms_wheelkit.builder.requirements import installed_pins, merged_requirements, pin_torch_for_cuda
from tms_wheelkit.builder.source.nvidia_packages import has_cmake_lists
from tms_wheelkit.builder.toolchain.compilers import Toolchain, add_to_cuda_home, write_toolchain
from tms_wheelkit.builder.toolchain.environment import BuildEnvironment
from tms_wheelkit.builder.toolchain.paths import plain_path
from tms_wheelkit.builder.toolchain.pep517 import Pep517Frontend
from tms_wheelkit.builder.toolchain.shared_files import SharedFiles
from tms_wheelkit.builder.toolchain.variables import build_variables, write_enter_script
from tms_wheelkit.cuda.gpus import GpuTarget, targets_for_toolkit
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import Arch, host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.host import require_linux
from tms_wheelkit.runtime.toolkit import AssembledToolkit, choose_toolkit, provision_cuda
from tms_wheelkit.session import Session

_SETUPTOOLS_WITHOUT_WHEEL = Version("70.1")  # earlier versions also ask for the package `wheel`


class ToolchainBackend:
    """The backend that builds on this machine, with downloaded compilers and the target's Python."""

    in_container = False

    def __init__(self, session: Session, conda_packages: tuple[str, ...]) -> None:
        self._session = session
        self._conda_packages = conda_packages

    def check(self, inputs: BuildInputs, *, dry_run: bool) -> None:
        """Raise an error if this machine, CUDA, torch, the GPUs or the CPU rule the job out.

        A dry run leaves out the checks that need large downloads.
        """
        require_linux()
        cache.check_path_suits_compilers()
        job, index = inputs.job, self._session.index
        choose_toolkit(index, job.arch, job.cuda, host=host_arch())
        requirements = merged_requirements(inputs.project.build_requires, inputs.build_requires, job)
        pin_torch_for_cuda(requirements, job, Platform(job.arch, job.python), index)
        if dry_run:
            return
        _gpu_targets(inputs, provision_cuda(job.arch, job.cuda, self._session))
        self._provision_conda_packages(job.arch)
        if inputs.cpu:
            find_cpu(inputs.cpu, self._session)

    def build(self, attempt: BuildAttempt) -> RawWheel:
        """Set up the build's environment and compilers, and build the wheel. Raise ProjectBuildFailed if that fails."""
        job, inputs = attempt.job, attempt.inputs
        declared = [*inputs.project.build_requires, *_implicit_requirements(attempt)]
        environment = BuildEnvironment(attempt, self._session)
        requirements = merged_requirements(declared, inputs.build_requires, job)
        environment.install(requirements)
        torch_version = environment.venv.versions().get(TORCH)
        if torch_version:
            attempt.on_torch_cached(torch_version)

        cuda = self._provision_cuda(attempt, environment)
        toolchain = write_toolchain(
            attempt,
            self._session,
            cuda=cuda,
            gpus=_gpu_targets(inputs, cuda),
            conda_prefix=self._provision_conda_packages(job.arch),
            venv=environment.venv,
        )
        attempt = attempt.with_cuda_home(str(toolchain.cuda_home))
        frontend = _make_frontend(attempt, toolchain, environment)

        shared_files = SharedFiles(attempt)
        shared_files.watch([cuda.home, *(folder.parent for folder in environment.unpacked_wheels)])

        # A server that the before-build command starts lives until the wheel is built.
        with ExitStack() as background:
            background.callback(shared_files.record_changes)
            if attempt.inputs.before_build:
                self._run_before_build(attempt.inputs, frontend, background)
            else:
                wheel = _try_build_without_asking(attempt, environment, frontend)
                if wheel:
                    return _describe_wheel(wheel, toolchain, environment, requirements)

            declared += frontend.backend_requirements()
            requirements = merged_requirements(declared, inputs.build_requires, job)
            if environment.install(requirements):
                cuda = self._provision_cuda(attempt, environment)
                add_to_cuda_home(toolchain, cuda)
                shared_files.watch([cuda.home, *(folder.parent for folder in environment.unpacked_wheels)])
                frontend = _make_frontend(attempt, toolchain, environment)
            progress.step("Compiling")
            wheel = frontend.build_wheel(attempt.folder / "dist")
        return _describe_wheel(wheel, toolchain, environment, requirements)

    def _provision_cuda(self, attempt: BuildAttempt, environment: BuildEnvironment) -> AssembledToolkit:
        """Return a CUDA toolkit with the libraries that the source uses and those that the environment has."""
        job = attempt.job
        return provision_cuda(
            job.arch, job.cuda, self._session, attempt.cuda_packages, borrow_from=environment.unpacked_wheels
        )

    def _provision_conda_packages(self, arch: Arch) -> Path | None:
        """Return a prefix with the user's conda packages installed, or None if the user named none."""
        if not self._conda_packages:
            return None
        packages = conda.PackageSet(conda.CONDA_PLATFORMS[arch], tuple(sorted(self._conda_packages)))
        return conda.cached_prefix(f"libraries-{arch}", packages, self._session)

    def _run_before_build(self, inputs: BuildInputs, frontend: Pep517Frontend, background: ExitStack) -> None:
        """Run the --before-build command, with pip set to use this run's indexes unless --env says otherwise."""
        progress.step("Running the before-build command")
        for_pip = pip_variables(self._session.index.sources, local=True)
        not_overridden = {name: value for name, value in for_pip.items() if name not in inputs.variables}
        frontend.run_before_build(inputs.before_build, not_overridden, lifetime=background)


def _make_frontend(
    attempt: BuildAttempt, toolchain: Toolchain, environment: BuildEnvironment
) -> Pep517Frontend:
    """Return a PEP 517 frontend for the environment as it is now. For --keep-build, write the `enter` script."""
    variables = build_variables(attempt, toolchain, environment.venv)
    if not attempt.inputs.before_build:  # that command may change torch, or install another
        variables |= _lazy_torch_variables(environment)
    if attempt.keep_build:
        write_enter_script(attempt, variables)
    return Pep517Frontend(
        source=attempt.project_copy,
        python=plain_path(environment.venv.python),
        variables=variables,
        config_settings=pep517_config_settings(attempt.inputs.config_settings),
        log=attempt.log,
    )


def _lazy_torch_variables(environment: BuildEnvironment) -> dict[str, str]:
    """Return the variable that names the file where `hooks/lazy_torch.py` saves values from this torch's import."""
    for folder in environment.unpacked_wheels:
        if any(folder.glob(f"{TORCH}-*.dist-info")):
            name = f"{folder.parent.name}-{cache.hash_of_code('builder/hooks')[:12]}.json"
            return {"WHEELKIT_TORCH_ANSWERS": str(cache.section("hints") / name)}
    return {}


def _try_build_without_asking(
    attempt: BuildAttempt, environment: BuildEnvironment, frontend: Pep517Frontend
) -> Path | None:
    """Build a plain setuptools project without asking it for its requirements. Return None if it must be asked.

    Asking runs setup.py once more, which takes a second or more under the emulator, and the answer is only
    ever `setup_requires`. If the project turns out to have those, `hooks/startup.py` stops the build at once.
    """
    setuptools_version = Version(environment.venv.versions().get("setuptools", "0"))
    if not attempt.inputs.project.is_plain_setuptools or setuptools_version < _SETUPTOOLS_WITHOUT_WHEEL:
        return None
    progress.step("Compiling")
    flag_file = attempt.folder / "has-setup-requires"
    frontend = replace(frontend, variables={**frontend.variables, "WHEELKIT_NOT_ASKED": str(flag_file)})
    try:
        return frontend.build_wheel(attempt.folder / "dist")
    except ProjectBuildFailed:
        if flag_file.exists():
            return None
        raise


def _gpu_targets(inputs: BuildInputs, cuda: AssembledToolkit) -> tuple[GpuTarget, ...]:
    """Return the GPUs to compile for. Raise an error if this toolkit does not support one of them."""
    return targets_for_toolkit(inputs.gpus, inputs.job.arch, cuda.gpu_codes, inputs.job.cuda)


def _implicit_requirements(attempt: BuildAttempt) -> list[str]:
    """Return the tools that projects expect on a build machine without declaring them."""
    tools = ["ninja"]  # without it, torch compiles one file at a time
    if has_cmake_lists(attempt.project_copy):
        tools.append("cmake")
    if attempt.inputs.before_build:
        tools.append("pip")
    return tools


def _describe_wheel(
    wheel: Path, toolchain: Toolchain, environment: BuildEnvironment, requirements: list[Requirement]
) -> RawWheel:
    """Return the built wheel together with the tools, requirements and libraries that it was built with."""
    compilers, cuda = toolchain.compilers, toolchain.cuda
    lib_dirs = list(compilers.library_dirs)
    if toolchain.conda_prefix:
        lib_dirs.append(toolchain.conda_prefix / "lib")
    samples = [compilers.sysroot / "usr/lib64/crt1.o", *compilers.root.glob("lib/gcc/*/*/crtbegin.o")]
    return RawWheel(
        path=wheel,
        gpus=toolchain.gpus,
        lib_dirs=tuple(lib_dirs),
        built_against=installed_pins(requirements, environment.venv.versions()),
        tools=(
            ("gcc", compilers.gcc_version),
            ("nvcc", cuda.nvcc_version),
            ("cuda", str(cuda.version)),
            ("python", str(environment.venv.target.version)),
        ),
        # In a cross build, no compiler can make code for the CPU that it runs on.
        other_compilers=() if toolchain.is_cross else find_other_compilers(wheel, samples),
        plat=MANYLINUX_POLICY,
    )
