"""Turn the settings into jobs, name their wheels and directories, and refuse early what could not succeed."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Literal

from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.requirements import why_torch_is_missing
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, CudaVersion, check_buildable
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import allows_python, platform_tag_rank, python_tags
from tms_wheelkit.platforms import ARCHES, PythonVersion, host_arch
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings, refuse_flags, requested_arches

BackendName = Literal["toolchain", "container"]
_LOCAL_VERSION = re.compile(r"[a-z0-9]+(?:[._-][a-z0-9]+)*")


def plan_jobs(settings: Settings) -> list[Job]:
    """Return a job for each combination of architecture, CUDA, torch and Python that the settings name.

    The oldest torch and Python come first: if their wheel uses a stable ABI, it covers the later ones.
    """
    arches = requested_arches(settings) or (host_arch(),)
    cudas = settings.cuda or (DEFAULT_CUDA,)
    torches: Sequence[str | None] = sorted(settings.torch, key=Version) or [None]
    pythons = sorted(settings.python or (PythonVersion.running(),))
    _check_cuda_versions(cudas, settings)
    for arch in arches:
        if settings.plat and settings.plat.endswith(ARCHES) and not settings.plat.endswith(arch):
            raise SettingsError(
                f"--plat {settings.plat} is not a tag for {arch}", fix="leave the architecture out of the tag"
            )
    jobs = [
        Job(arch=arch, cuda=cuda, python=python, torch=torch)
        for arch, cuda, torch, python in product(arches, cudas, torches, pythons)
    ]
    if label_template(settings):
        _check_labels(jobs, settings)
    return jobs


def drop_jobs_without_torch(
    jobs: Sequence[Job], settings: Settings, session: Session, bounds: str = ""
) -> tuple[list[Job], list[str]]:
    """Return the jobs whose --torch the indexes have, and a sentence on why each of the others is left out.

    `bounds` are those of the project's own requirement on torch.
    """
    missing: dict[Job, str] = {}
    for job in jobs:
        if reason := why_torch_is_missing(job, bounds, session.for_target(job.placeholders).index):
            missing[job] = reason

    left_out = dict(missing)
    if merges_cuda_versions(settings):
        # A merged wheel needs the build for every CUDA.
        for job, cuda in product(missing, settings.cuda):
            sibling = replace(job, cuda=cuda)
            if sibling not in missing:
                left_out[sibling] = f"it is to be merged with the build for CUDA {job.cuda}"
    if len(left_out) == len(jobs):
        raise SettingsError(
            f"no build is left: {join_names(dict.fromkeys(missing.values()))}",
            fix="name another --torch, --cuda or --python, or add PyTorch's own index with --extra-index-url: "
            "its address for each CUDA ends in /whl/cu{cuda_major}{cuda_minor}",
        )
    sentences = [f"{job} is left out: {left_out[job]}" for job in jobs if job in left_out]
    return [job for job in jobs if job not in left_out], sentences


def choose_backend(settings: Settings) -> BackendName:
    """Return the backend that --backend names. The default is the toolchain on Linux, unless an image is named."""
    on_linux = sys.platform == "linux"
    if settings.backend == "toolchain" and not on_linux:
        raise SettingsError("the toolchain backend runs on Linux only", fix="use --backend container")
    if settings.backend == "toolchain" or (settings.backend == "auto" and on_linux and not settings.image):
        refuse_flags(settings, "image engine", "is for --backend container")
        return "toolchain"
    return "container"


def describe_job(job: Job, settings: Settings) -> str:
    """Return the line that --dry-run prints for a job."""
    line = str(job)
    if settings.gpu:
        line += f" for {', '.join(map(str, settings.gpu))}"
    backend = choose_backend(settings)
    line += f": {backend} backend"
    if backend == "container" and settings.image:
        line += f" in {job.fill_placeholders(settings.image)}"
    line += f", into {output_folder(job, settings)}"
    if merges_cuda_versions(settings):
        line += ", merged"
    elif label := local_label(job, settings):
        line += f", as +{label}"
    return line


def merges_cuda_versions(settings: Settings) -> bool:
    """Return whether the builds for several CUDA versions are merged into one wheel."""
    return settings.merge_cuda and len(settings.cuda) > 1


def label_template(settings: Settings) -> str:
    """Return the template of the local label: --local-label, or the default that --local-version stands for."""
    if settings.local_label:
        return settings.local_label
    if not settings.local_version:
        return ""
    return "cu{cuda_major}{cuda_minor}torch{torch}" if settings.torch else "cu{cuda_major}{cuda_minor}"


def local_label(job: Job, settings: Settings) -> str:
    """Return the label that is added to the wheel's version after a +, or "" if there is none."""
    return job.fill_placeholders(label_template(settings)).lower()


def with_local_label(version: Version, label: str) -> Version:
    """Return the version with a label, as in 1.0+cu130. The project's own local version stays: 1.0+g1a2b.cu130."""
    has_label = re.search(rf"(?<![a-z0-9]){re.escape(label)}(?!\d)", version.local or "")
    if not label or has_label:
        return version
    separator = "." if version.local else "+"
    return Version(f"{version}{separator}{label}")


def is_wheel_for_job(file_name: str, name: str, version: Version, job: Job, settings: Settings) -> bool:
    """Return whether a wheel has the name that this job would give it, or one that covers the job."""
    try:
        wheel_name, wheel_version, _, tags = parse_wheel_filename(file_name)
    except InvalidWheelFilename:
        return False
    label = local_label(job, settings)
    if wheel_name != name or wheel_version != with_local_label(version, label):
        return False
    if not tags_cover_python(tags, job.python):
        return False
    # With no label, a pure wheel may be only the project's fallback for other machines.
    platform_tags = [tag.platform for tag in tags if label or tag.platform != "any"]
    return any(platform_tag_rank(tag, Platform(job.arch, job.python)) is not None for tag in platform_tags)


def tags_cover_python(tags: Iterable[Tag], python: PythonVersion) -> bool:
    """Return whether an installer for this Python would accept a wheel with these tags, platform aside."""
    return any((tag.interpreter, tag.abi) in python_tags(python) for tag in tags)


def output_folder(job: Job, settings: Settings, *, is_raw: bool = False) -> Path:
    """Return the directory for a job's wheel. `is_raw` is whether it is not yet labelled or merged.

    The wheels for several CUDA or torch versions get a subdirectory each, unless their file names differ.
    """
    folder = settings.output_dir
    if local_label(job, settings) and not is_raw:
        return folder
    is_merged = settings.merge_cuda and not is_raw
    if len(settings.cuda) > 1 and not is_merged:
        folder /= job.cuda.tag
    if len(settings.torch) > 1:
        folder /= f"torch{job.torch}"
    return folder


def wheel_names_collide(settings: Settings) -> bool:
    """Return whether the wheels for several CUDA or torch versions would have the same file names."""
    has_several_cudas = len(settings.cuda) > 1 and not settings.merge_cuda
    return (has_several_cudas or len(settings.torch) > 1) and not label_template(settings)


def check_wheel_names_differ(settings: Settings) -> None:
    """Check that all the wheels get different file names, as an index requires."""
    if wheel_names_collide(settings):
        raise SettingsError(
            "the wheels for several CUDA or torch versions have the same names, and an index holds one of each",
            fix="add local-version = true to the settings",
        )


def check_requires_python(requires_python: str | None, jobs: Sequence[Job]) -> None:
    """Check that the project's Requires-Python allows the Python of every job."""
    for python in dict.fromkeys(job.python for job in jobs):
        if not allows_python(requires_python, python):
            raise SettingsError(
                f"the project requires Python {requires_python}, which {python} is not",
                fix="name another with --python",
            )


def check_shard_has_objects(settings: Settings) -> None:
    """Check that --shard comes with --objects."""
    if settings.shard and not settings.objects:
        raise SettingsError("--shard needs a directory for what it compiles", fix="add --objects DIR")


def _check_labels(jobs: Sequence[Job], settings: Settings) -> None:
    """Check that each job's local label is valid, and that no two jobs' wheels would get the same name."""
    job_by_name: dict[object, Job] = {}
    for job in jobs:
        label = local_label(job, settings)
        if not _LOCAL_VERSION.fullmatch(label):
            raise SettingsError(
                f"--local-label gives {label!r}, which is no valid local version",
                fix="name a --torch" if "{torch}" in label else "use letters, digits, dots and placeholders",
            )
        other = job_by_name.setdefault((job.arch, job.python, Version(f"0+{label}")), job)
        if other != job:
            placeholder = "{torch}" if other.cuda == job.cuda else "{cuda_major}{cuda_minor}"
            raise SettingsError(
                f"--local-label gives +{label} both for {other} and for {job}", fix=f"add {placeholder} to it"
            )


def _check_cuda_versions(cudas: Sequence[CudaVersion], settings: Settings) -> None:
    """Check that each CUDA version can be built for, and that their wheels can be told apart or merged."""
    if settings.merge_cuda and label_template(settings):
        raise SettingsError(
            "--merge-cuda makes one wheel for all CUDA versions, and a local version one for each",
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
                fix="merge one version of each major; the older works for the newer's users too",
            )
