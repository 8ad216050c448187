"""From settings to the builds to make, refusing before any compile what could not end well."""

import sys
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal

from packaging.utils import parse_wheel_filename

from tms_wheelkit.builder.job import Job
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, CudaVersion, check_buildable
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.selection import admits_python, python_tags
from tms_wheelkit.platforms import ARCHES, PythonVersion, host_arch
from tms_wheelkit.settings.keys import Settings

BackendName = Literal["toolchain", "container"]


def plan_jobs(settings: Settings) -> list[Job]:
    """Oldest Python first: if its wheel turns out to be abi3, it serves the later ones."""
    arches = settings.arch or (host_arch(),)
    cudas = settings.cuda or (DEFAULT_CUDA,)
    pythons = sorted(settings.python or (PythonVersion.running(),))
    _check_cuda_versions(cudas, settings)
    for arch in arches:
        if settings.plat and settings.plat.endswith(ARCHES) and not settings.plat.endswith(arch):
            raise SettingsError(
                f"--plat {settings.plat} is not a tag for {arch}", fix="leave the processor out of the tag"
            )
    return [Job(arch, cuda, python) for arch in arches for cuda in cudas for python in pythons]


def _check_cuda_versions(cudas: Sequence[CudaVersion], settings: Settings) -> None:
    if settings.merge_cuda and settings.local_version:
        raise SettingsError(
            "--merge-cuda makes one wheel for all CUDA versions, and --local-version one for each",
            fix="choose one of the two",
        )
    for cuda in cudas:
        check_buildable(cuda)
    for one, other in combinations(cudas, 2):
        if one.tag == other.tag:
            raise SettingsError(
                f"the wheels for CUDA {one} and {other} would have the same file names (both are {one.tag})",
                fix="name one of them, or build them in two calls with different --output-dir",
            )
        if settings.merge_cuda and one.major == other.major:
            raise SettingsError(
                f"CUDA {one} and {other} would collide in a merged wheel, which has one cu{one.major} extra",
                fix="merge one version of each major; the older serves the newer's users too",
            )


def merges(settings: Settings) -> bool:
    return settings.merge_cuda and len(settings.cuda) > 1


def output_folder(cuda: CudaVersion, settings: Settings) -> Path:
    """Wheels for several CUDA versions have the same names, unless they are merged or marked."""
    apart = len(settings.cuda) > 1 and not settings.merge_cuda and not settings.local_version
    return settings.output_dir / cuda.tag if apart else settings.output_dir


def choose_backend(settings: Settings) -> BackendName:
    on_linux = sys.platform == "linux"
    if settings.backend == "toolchain" and not on_linux:
        raise SettingsError("the toolchain backend runs on Linux only", fix="use --backend container")
    if settings.backend == "toolchain" or (settings.backend == "auto" and on_linux and not settings.image):
        return "toolchain"
    return "container"


def describe_plan(jobs: Sequence[Job], backend: BackendName, settings: Settings) -> tuple[str, ...]:
    def line(job: Job) -> str:
        image = f" in {job.fill(settings.image)}" if backend == "container" and settings.image else ""
        gpus = f" for {', '.join(map(str, settings.gpu))}" if settings.gpu else ""
        form = ", merged" if merges(settings) else f", as +{job.cuda.tag}" if settings.local_version else ""
        return f"{job}{gpus}: {backend} backend{image}, into {output_folder(job.cuda, settings)}{form}"

    return tuple(map(line, jobs))


def serves(wheel_name: str, python: PythonVersion) -> bool:
    """Whether an installer would take this wheel for `python`, platform aside."""
    return any(
        (tag.interpreter, tag.abi) in python_tags(python) for tag in parse_wheel_filename(wheel_name)[3]
    )


def check_requires_python(allowed: str | None, jobs: Sequence[Job]) -> None:
    for python in dict.fromkeys(job.python for job in jobs):
        if not admits_python(allowed, python):
            raise SettingsError(
                f"the project requires Python {allowed}, which {python} is not",
                fix="name another with --python",
            )
