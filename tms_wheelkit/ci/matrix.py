"""The `matrix` command: list the configured builds that are not published yet, as a GitHub Actions matrix."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit import cache, progress
from tms_wheelkit.builder import plan
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source.copy import ProjectSource
from tms_wheelkit.builder.source.project import Project
from tms_wheelkit.builder.source.read import read_source
from tms_wheelkit.ci.action import is_package_list
from tms_wheelkit.errors import InputError, SettingsError, WheelkitError
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.selection import allows_python, is_pinned
from tms_wheelkit.platforms import Arch
from tms_wheelkit.publish.published import WheelLookup
from tms_wheelkit.report.model import error_with_message
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.text_files import read_text_file

_RUNNERS: dict[Arch, str] = {"aarch64": "ubuntu-24.04-arm", "x86_64": "ubuntu-24.04"}
_MOST_JOBS = 256


class MatrixEntry(TypedDict):
    """One job of the matrix, as the workflow reads it."""

    name: str  # unique, and usable as the name of an artifact or a directory
    runner: str
    arch: str
    cuda: str
    python: str
    torch: NotRequired[str]
    source: NotRequired[str]  # only for a list of packages
    package: NotRequired[str]  # only for a list of packages
    shard: NotRequired[str]
    folder: str  # where its wheel belongs, relative to the release's output directory
    qemu: bool  # whether the runner needs binfmt emulation


class MatrixBuild(NamedTuple):
    """One wheel that the matrix may build."""

    job: Job
    settings: Settings
    # The name and version are None if the project was not read, or if only building it can tell them.
    name: str | None = None
    version: Version | None = None
    listed_as: str = ""  # its source, if it comes from a list of packages

    def published_wheel(self, published: WheelLookup) -> str | None:
        """Return the file name of this build's wheel if it is published already, and otherwise None."""
        if not self.name:
            return None
        for file in published(self.name):
            if self.version and plan.is_wheel_for_job(file, self.name, self.version, self.job, self.settings):
                return file
        return None


def planned_builds(source: Path, settings: Settings, *, reads_project: bool) -> list[MatrixBuild]:
    """Return every build that the settings ask for, of a project, an sdist or a list of packages.

    A project's directory is read for its name and version only with `reads_project`.
    """
    with cache.in_use(), ExitStack() as stack:
        if is_package_list(source):
            return _builds_of_list(source, settings)
        folder = source if source.is_dir() else None
        if folder and not reads_project:
            jobs = _jobs_whose_torch_exists(plan.plan_jobs(settings), settings, folder)
            return [MatrixBuild(job, settings) for job in jobs]
        _, project, settings, _ = read_source(source, settings, stack)
        jobs = _jobs_whose_torch_exists(plan.plan_jobs(settings), settings, folder, project.torch_bounds)
        return [MatrixBuild(job, settings, project.name, project.version) for job in jobs]


def _builds_of_list(file: Path, given: Settings) -> list[MatrixBuild]:
    """Return the builds of every package in a list. An error is given the number of its line."""
    builds = []
    for number, line in enumerate(read_text_file(file, "the list of packages").split("\n"), 1):
        listed_as = re.sub(r"(^|\s)#.*", "", line).strip()
        if not listed_as:
            continue
        try:
            with ExitStack() as stack:
                source, project, settings, _ = read_source(listed_as, given, stack)
            builds += _builds_of_package(listed_as, source, project, settings)
        except WheelkitError as error:
            raise error_with_message(error, f"{file}:{number}: {error.message}", error.fix) from None
    if not builds:
        raise InputError(f"{file} names no package", fix="write one on each line, as in name==1.0")
    return builds


def _builds_of_package(
    listed_as: str, source: ProjectSource, project: Project, settings: Settings
) -> list[MatrixBuild]:
    """Return one listed package's builds, for those of the list's Pythons and torch versions that it supports."""
    # A recipe's git source was chosen for a release, whose version its own files may not state.
    release_name, release_version = source.release or (source.folder.name, None)
    name = project.name or canonicalize_name(release_name)
    version = project.version or release_version
    requirement = parse_requirement(listed_as)
    is_from_index = requirement and not requirement.url and source.fetched
    if requirement and is_from_index and version and not is_pinned(requirement.specifier):
        # Pin it, since a new release may appear before the job starts.
        listed_as = f"{requirement.name}=={release_version or version}"
    all_jobs = plan.plan_jobs(settings)
    jobs = [job for job in all_jobs if allows_python(project.requires_python, job.python)]
    if not jobs:
        plan.check_requires_python(project.requires_python, all_jobs)
    if jobs != all_jobs:
        progress.step(f"{name} requires Python {project.requires_python}, so the others are left out")
    jobs = _jobs_whose_torch_exists(jobs, settings, None, project.torch_bounds)
    return [MatrixBuild(job, settings, name, version, listed_as) for job in jobs]


def _jobs_whose_torch_exists(
    jobs: list[Job], settings: Settings, project: Path | None, bounds: str = ""
) -> list[Job]:
    """Return the jobs for which an index has a torch within `bounds`, and say why any other is left out."""
    if settings.torch:
        with open_session(settings, project) as session:
            jobs, reasons = plan.drop_jobs_without_torch(jobs, settings, session, bounds)
        for reason in reasons:
            progress.step(reason)
    return jobs


def unpublished_builds(builds: Sequence[MatrixBuild], published: WheelLookup) -> list[MatrixBuild]:
    """Return the builds whose wheel is not published, and say which wheels are."""
    for build in builds:
        plan.check_wheel_names_differ(build.settings)
    wheels = [build.published_wheel(published) for build in builds]
    for wheel in dict.fromkeys(wheels):
        if wheel:
            progress.step(f"{wheel} is published already")
    unidentified = [build.name for build in builds if not (build.name and build.version)]
    for name in dict.fromkeys(unidentified):
        progress.step(
            f"Only a build can tell the name and version of {name or 'the project'}, so it is built"
        )
    if all(wheels):
        progress.step("Nothing to build: every wheel is published")
    return [build for build, wheel in zip(builds, wheels, strict=True) if not wheel]


def github_matrix(builds: Iterable[MatrixBuild], shards: int | None) -> dict[str, list[MatrixEntry]]:
    """Return the matrix with a job for each build, or with `shards` the matrix of the jobs that compile shards."""
    entries = {entry["name"]: entry for entry in map(_matrix_entry, builds)}
    if not shards:
        fix = "name fewer CUDA, torch or Python versions, or add packages a few at a time"
        _check_job_count(len(entries), fix)
        return {"include": list(entries.values())}
    groups = _merge_pythons(entries.values())
    _check_job_count(len(groups) * shards, "ask for fewer shards")
    shard_entries: list[MatrixEntry] = []
    for group in groups:
        for number in range(1, shards + 1):
            name = f"{group['name']}-shard{number}"
            shard_entries.append({**group, "name": name, "shard": f"{number}/{shards}"})
    return {"include": shard_entries}


def _check_job_count(count: int, fix: str) -> None:
    """Refuse more jobs than GitHub allows in a matrix."""
    if count > _MOST_JOBS:
        raise SettingsError(f"that makes {count} jobs, and GitHub allows {_MOST_JOBS} in a matrix", fix=fix)


def _merge_pythons(entries: Iterable[MatrixEntry]) -> list[MatrixEntry]:
    """Merge matrix jobs that differ only in Python. They share kernels, so one job can compile a shard for all."""
    groups: dict[str, MatrixEntry] = {}
    for entry in entries:
        name = entry["name"].rpartition("-")[0]
        pythons = f"{groups[name]['python']},{entry['python']}" if name in groups else entry["python"]
        groups[name] = {**entry, "name": name, "python": pythons}
    return list(groups.values())


def _matrix_entry(build: MatrixBuild) -> MatrixEntry:
    """Return the job that makes a build. Builds that are merged into one wheel get the same job."""
    job, settings = build.job, build.settings
    cudas = settings.cuda if plan.merges_cuda_versions(settings) else (job.cuda,)
    runner_arch: Arch = job.arch if settings.native_arm else "x86_64"
    in_container = settings.backend == "container" or (settings.backend == "auto" and bool(settings.image))
    name_parts = [job.arch, *(cuda.tag for cuda in cudas)]
    if job.torch:
        name_parts.append(f"torch{job.torch}")
    name_parts.append(job.python.abi_tag)
    entry = MatrixEntry(
        name="-".join(name_parts),
        runner=_RUNNERS[runner_arch],
        arch=job.arch,
        cuda=",".join(map(str, cudas)),
        python=str(job.python),
        folder=plan.output_folder(job, settings).relative_to(settings.output_dir).as_posix(),
        qemu=in_container and runner_arch != job.arch,
    )
    if job.torch:
        entry["torch"] = job.torch
    if build.listed_as:
        version = build.version or hashlib.sha256(build.listed_as.encode()).hexdigest()[:8]
        entry["source"] = build.listed_as
        entry["package"] = re.sub(r"[^\w.-]", "_", f"{build.name}-{version}")
        entry["name"] = f"{entry['package']}-{entry['name']}"
    return entry
