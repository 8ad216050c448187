"""What a backend is given for one attempt at a build, and the variables that both backends set."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from packaging.requirements import Requirement

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.build_hints import BuildHints
from tms_wheelkit.builder.job import Job, RawWheel
from tms_wheelkit.builder.source.project import Project
from tms_wheelkit.cuda import torch
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.config import IndexSources
from tms_wheelkit.index.location import DEFAULT_INDEX
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.placeholders import fill_placeholders
from tms_wheelkit.settings.text_files import read_symbol_list
from tms_wheelkit.settings.values import non_baseline_cpu

_DATE_VARIABLE = "SOURCE_DATE_EPOCH"
ENTER_SCRIPT = "enter"  # opens a shell in a build that was kept
_CUDA_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT", "CUDAToolkit_ROOT")
_MEMORY_PER_COMPILER = 2 << 30
# The memory that a file takes while it is looked up in the compile cache, and while it waits for its turn.
_MEMORY_PER_JOB = 1 << 30
# Builds a build requirement. It takes a SOURCE of `build`, the job and the session, and returns the wheel.
RequirementBuilder = Callable[[str | Path, Job, Session], Path]


@dataclass(frozen=True, kw_only=True)
class BuildInputs:
    """What the user and the project ask of one job, with the placeholders filled in."""

    job: Job
    project: Project
    build_requires: tuple[str, ...]  # the user's; the project's own are in `project`
    variables: dict[str, str]
    config_settings: dict[str, list[str]]
    before_build: str
    gpus: tuple[GpuTarget, ...]  # empty for the toolkit's default
    prioritized_symbols: tuple[str, ...]  # of --prioritized-text
    translate_x86: bool
    cpu: str | None  # None for the architecture's baseline
    compilers_at_once: int | None  # --jobs
    date: int | None  # SOURCE_DATE_EPOCH, if the user sets it
    switches: tuple[str, ...] = ()  # the flags that were added to the user's

    @classmethod
    def for_job(cls, job: Job, project: Project, settings: Settings) -> "BuildInputs":
        """Return the inputs that the settings give for a job."""
        variables = job.fill_values(settings.env)
        return cls(
            job=job,
            project=project,
            build_requires=_with_jobs_torch(settings.build_requires, job, project),
            variables=variables,
            config_settings={
                key: list(map(job.fill_placeholders, values))
                for key, values in settings.config_settings.items()
            },
            before_build=job.fill_placeholders(settings.before_build or ""),
            gpus=settings.gpu,
            prioritized_symbols=read_symbol_list(settings.prioritized_text)
            if settings.prioritized_text
            else (),
            translate_x86=settings.translate_x86 and job.arch == "aarch64",
            cpu=non_baseline_cpu(settings.cpu, job.arch),
            compilers_at_once=settings.jobs,
            date=_source_date_epoch(variables),
        )

    @property
    def identity(self) -> object:
        """These inputs as a key for saved build hints: without the project's path, --jobs and the date."""
        return replace(self, project=replace(self.project, folder=Path()), compilers_at_once=None, date=None)

    def with_cuda_home(self, home: str) -> "BuildInputs":
        """Return the inputs with {cuda_home} filled in, whose value only the backend knows."""
        fill = partial(fill_placeholders, values={"cuda_home": home})
        return replace(
            self,
            variables={name: fill(value) for name, value in self.variables.items()},
            config_settings={key: list(map(fill, values)) for key, values in self.config_settings.items()},
            before_build=fill(self.before_build),
        )


@dataclass(frozen=True, kw_only=True)
class StubPlan:
    """Which object files an attempt really compiles, and which are empty stubs. Each is named by its mark, a hash."""

    # In a survey, which only lists the build's files, every object is a stub except those in `compiled`.
    is_survey: bool
    # Whether a survey ends at the first call of nvcc, because it only asks whether any CUDA is compiled.
    stops_at_nvcc: bool = False
    compiled: frozenset[str] = frozenset()
    # The objects that are left to the other shards.
    others: frozenset[str] = frozenset()
    # The names of the source files to start with, so that no slow one is left to the end.
    first: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class BuildAttempt:
    """All that a backend needs for one run of the project's build."""

    inputs: BuildInputs
    project_copy: Path  # a fresh copy of the project, below `folder`
    folder: Path  # the attempt's own directory; if the build succeeds, it stays until after repair
    log: Path
    date: int  # for SOURCE_DATE_EPOCH
    cuda_packages: frozenset[str]  # NVIDIA's packages, besides the compiler and the runtime
    hints: BuildHints
    build_requirement: RequirementBuilder
    lib_dirs: tuple[Path, ...] = ()  # each --lib-dir that lies in `project_copy`
    keep_build: bool = False  # --keep-build, for which the backend writes ENTER_SCRIPT into `folder`
    objects: Path | None = None  # ccache's storage for --objects
    stub_plan: StubPlan | None = None  # set in a shard or a survey, whose wheel has stubs and is discarded
    next_pythons: tuple[PythonVersion, ...] = ()  # those that the same source is built for next
    # The backend calls this with the version of the build's torch, once that is in the cache.
    on_torch_cached: Callable[[str], None] = lambda version: None

    @property
    def job(self) -> Job:
        return self.inputs.job

    def with_cuda_home(self, home: str) -> "BuildAttempt":
        """Return the attempt with {cuda_home} filled in."""
        return replace(self, inputs=self.inputs.with_cuda_home(home))


class ProjectBuildFailed(Exception):
    """Raised when the project's own code fails. The attempt's log says why."""


class Backend(Protocol):
    """A way to run a project's build: with the toolchain, or in a container."""

    # If False, the build's shells and make run on this machine's CPU, whatever the target is.
    in_container: bool

    def check(self, inputs: BuildInputs, *, dry_run: bool) -> None:
        """Raise an error for a job that cannot work.

        This is called for all jobs before any is compiled. A dry run downloads nothing large.
        """

    def build(self, attempt: BuildAttempt) -> RawWheel:
        """Run the project's build, and return its wheel. Raise ProjectBuildFailed if the build fails."""


def _with_jobs_torch(requirements: tuple[str, ...], job: Job, project: Project) -> tuple[str, ...]:
    """Return the user's build requirements, with the job's --torch in place of any other torch."""
    if not job.torch:
        return requirements
    others = [line for line in requirements if requirement_name(Requirement(line)) != torch.TORCH]
    specifier = torch.torch_specifier(job.torch) & project.torch_bounds
    return (*others, f"{torch.TORCH}{specifier}")


def uses_compile_cache(variables: Mapping[str, str]) -> bool:
    """Return whether the compile cache is on. CCACHE_DISABLE, in --env or inherited, turns it off."""
    return not variables.get("CCACHE_DISABLE", os.environ.get("CCACHE_DISABLE"))


def _source_date_epoch(variables: Mapping[str, str]) -> int | None:
    """Return SOURCE_DATE_EPOCH from --env or from this process's environment, or None if it is not set."""
    text = variables.get(_DATE_VARIABLE, os.environ.get(_DATE_VARIABLE, "")).strip()
    if not text:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 12):
        raise SettingsError(
            f"{_DATE_VARIABLE} is {text!r}",
            fix="set it to seconds since 1970, as `git log -1 --format=%ct` prints",
        )
    return int(text)


def default_variables(attempt: BuildAttempt, cuda_home: str) -> dict[str, str]:
    """Return the environment variables that every build gets. The project's own settings may override them."""
    variables = dict.fromkeys(_CUDA_HOME_VARIABLES, cuda_home)
    variables[_DATE_VARIABLE] = str(attempt.date)
    # Otherwise a setup.py that keeps its sources in a set links them in a random order.
    variables["PYTHONHASHSEED"] = "0"
    variables["PYTHONUNBUFFERED"] = "1"
    if attempt.stub_plan:
        variables["WHEELKIT_FIRST"] = "/".join(attempt.stub_plan.first)
    # CMake 4 refuses projects that ask for an older version than this.
    variables["CMAKE_POLICY_VERSION_MINIMUM"] = "3.5"
    return variables


def gpu_variables(job: Job, gpus: tuple[GpuTarget, ...]) -> dict[str, str]:
    """Return the variables that name the GPUs for torch, CMake and the start-up hook.

    They are for builds that choose their source files by GPU.
    """
    return torch.build_variables(job.cuda, gpus) | {
        "CUDAARCHS": cmake_architectures(gpus),
        "WHEELKIT_GPUS": " ".join(dict.fromkeys(str(gpu.sm) for gpu in gpus)),
    }


def cmake_architectures(gpus: tuple[GpuTarget, ...]) -> str:
    """Return the GPUs as a value for CMAKE_CUDA_ARCHITECTURES, such as "90a-real;100"."""
    entries = []
    for gpu in gpus:
        # Not every CMake knows the family targets, such as 100f.
        name = f"{gpu.sm}{gpu.suffix.replace('f', '')}"
        entries.append(name if gpu.ptx else f"{name}-real")
    return ";".join(dict.fromkeys(entries))


@dataclass(frozen=True, kw_only=True)
class CompileCapacity:
    """How much a machine can compile at once."""

    jobs: int  # how many compiles the build system may start; the driver holds back those that lack memory
    nvcc_threads: int  # for how many GPUs each nvcc compiles at once
    memory_per_compiler: int  # the bytes that one compiler is expected to take, if nothing else is known
    free_memory: int

    @classmethod
    def for_machine(
        cls, inputs: BuildInputs, cores: int, memory: int, free: int, *, with_torch: bool
    ) -> "CompileCapacity":
        """Return the capacity of a machine with these cores and this total and free memory. --jobs overrides it."""
        usual = torch.MEMORY_PER_COMPILER if with_torch else _MEMORY_PER_COMPILER
        per_compiler = inputs.project.memory_per_compiler or usual
        if inputs.compilers_at_once:
            jobs, threads = inputs.compilers_at_once, 1
        else:
            jobs = max(1, min(cores, memory // _MEMORY_PER_JOB))
            # nvcc gets more threads only if there is memory for several compilers on each core.
            compilers_in_memory = max(1, memory // per_compiler)
            threads = min(cores, max(1, compilers_in_memory // cores))
        return cls(jobs=jobs, nvcc_threads=threads, memory_per_compiler=per_compiler, free_memory=free)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that tell torch's and CMake's builds how many compiles to start at once."""
        return {"MAX_JOBS": str(self.jobs), "CMAKE_BUILD_PARALLEL_LEVEL": str(self.jobs)}


def pip_variables(sources: IndexSources, *, local: bool) -> dict[str, str]:
    """Return the variables that point a pip, which the build may run, at this run's indexes.

    `local` is whether that pip can see this machine's directories.
    """

    def is_reachable(url: str) -> bool:
        """Return whether that pip may use a URL: a file: URL if `local`, and any other unless offline."""
        return local if url.startswith("file:") else not sources.offline

    indexes = list(filter(is_reachable, sources.indexes))
    main_index = indexes[0] if indexes else DEFAULT_INDEX
    variables = {
        "PIP_NO_INDEX": "" if indexes else "1",
        "PIP_INDEX_URL": "" if main_index == DEFAULT_INDEX else main_index,
        "PIP_EXTRA_INDEX_URL": " ".join(indexes[1:]),
        "PIP_FIND_LINKS": " ".join(filter(is_reachable, sources.find_links)),
        "PIP_TRUSTED_HOST": " ".join(sources.trusted_hosts),
        "PIP_PROXY": sources.proxy,
    }
    return {name: value for name, value in variables.items() if value}


def pep517_config_settings(config_settings: dict[str, list[str]]) -> dict[str, str | list[str]]:
    """Return config settings as a PEP 517 backend takes them: a string for one value, and a list for several."""
    return {key: values[0] if len(values) == 1 else values for key, values in config_settings.items()}
