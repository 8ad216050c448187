"""Decide everything that a container build needs before it starts: engine, image, CUDA, GPUs and requirements."""

import sys
from collections.abc import Collection
from dataclasses import dataclass

from tms_wheelkit import process
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.container.engine import ENGINES, ContainerImage, Engine, find_engine
from tms_wheelkit.builder.container.image import (
    ImageFacts,
    ImageToolkit,
    choose_image_name,
    image_with_cuda,
    image_with_libraries,
    probe_image,
)
from tms_wheelkit.builder.container.options import ProjectOptions, read_project_options
from tms_wheelkit.builder.inputs import BuildInputs, CompileCapacity
from tms_wheelkit.builder.requirements import (
    BuildRequirements,
    merged_requirements,
    resolve_build_requirements,
)
from tms_wheelkit.builder.source.nvidia_packages import has_cmake_lists, packages_for_torch
from tms_wheelkit.cuda.gpus import GpuTarget, targets_for_toolkit
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import ToolError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.session import Session

_MIN_CMAKE = (3, 24)  # the first version that reads CUDAARCHS and knows "native"


@dataclass(frozen=True, kw_only=True)
class ContainerSetup:
    """The choices for one container build."""

    project: ProjectOptions
    engine: Engine
    base: ContainerImage  # the image as it was named
    facts: ImageFacts  # about the image that the build runs in: `base`, with any CUDA that was added
    toolkit: ImageToolkit
    gpus: tuple[GpuTarget, ...]
    requirements: BuildRequirements
    capacity: CompileCapacity


def set_up_container(
    inputs: BuildInputs,
    cuda_packages: Collection[str],
    session: Session,
    *,
    engine_name: str,
    image_name: str | None,
) -> ContainerSetup:
    """Find an engine, get an image with CUDA and `cuda_packages`, and choose the build requirements."""
    job = inputs.job
    project = read_project_options(inputs.project.folder, job)
    if engine_name != "auto":
        engine = find_engine([engine_name])
    elif project.engine:
        engine = find_engine([project.engine, *ENGINES])
    else:
        engine = find_engine(ENGINES)

    def probe_once(image: ContainerImage) -> ImageFacts:
        """Return what an image holds. Each image is examined only once in a session."""
        return session.once((engine, image), lambda: probe_image(engine, image))

    base = engine.get_or_pull_image(
        choose_image_name(job, image_name, project), job.arch, offline=session.index.offline
    )
    facts = probe_once(base)
    toolkit = facts.find_toolkit(job.cuda)
    facts.require_python(job.python)
    requirements = _choose_build_requirements(inputs, project, facts, session)

    with_torch = TORCH in requirements.names
    packages = set(cuda_packages)
    if with_torch:
        packages.update(packages_for_torch(job))
    if toolkit:
        facts = probe_once(image_with_libraries(engine, base, toolkit, session, packages))
    else:
        facts = probe_once(image_with_cuda(engine, base, job.cuda, session, packages))
        toolkit = facts.find_toolkit(job.cuda)
    if not toolkit:
        raise ToolError(f"nvcc does not run in {base.name}", fix="name an image that is based on manylinux")

    return ContainerSetup(
        project=project,
        engine=engine,
        base=base,
        facts=facts,
        toolkit=toolkit,
        gpus=targets_for_toolkit(inputs.gpus, job.arch, toolkit.gpu_codes, job.cuda),
        requirements=requirements,
        capacity=_container_capacity(inputs, facts, with_torch=with_torch),
    )


def _container_capacity(inputs: BuildInputs, facts: ImageFacts, *, with_torch: bool) -> CompileCapacity:
    """Return how many files the container can compile at once."""
    cores = facts.cores
    memory = free_memory = facts.memory
    # On Linux a container sees the whole machine, and not this process's limits. On other systems it runs in
    # a virtual machine of its own.
    if sys.platform == "linux":
        cores = min(cores, process.usable_cores())
        memory = min(memory, process.usable_memory())
        free_memory = min(memory, process.free_memory())
    return CompileCapacity.for_machine(inputs, cores, memory, free_memory, with_torch=with_torch)


def _choose_build_requirements(
    inputs: BuildInputs, project: ProjectOptions, facts: ImageFacts, session: Session
) -> BuildRequirements:
    """Resolve the build requirements on the host, so that the host's indexes and cache serve the container."""
    declared = list(inputs.project.build_requires) if project.isolated else []
    may_install_own_cmake = project.before_all or project.before_build or not project.isolated
    if facts.cmake < _MIN_CMAKE and not may_install_own_cmake and has_cmake_lists(inputs.project.folder):
        declared += ["cmake", "ninja"]
    requirements = merged_requirements(declared, inputs.build_requires, inputs.job)
    if TORCH in map(requirement_name, requirements):  # without ninja, torch compiles one file at a time
        requirements = merged_requirements([*declared, "ninja"], inputs.build_requires, inputs.job)

    if project.configures_installer:  # only pip in the container knows those indexes or constraints
        return BuildRequirements(tuple(requirements), needs_installer=True)
    platform = Platform(inputs.job.arch, inputs.job.python, facts.glibc)
    return resolve_build_requirements(requirements, inputs.job, platform, session.index)
