"""The configured builds as a GitHub Actions matrix."""

from collections.abc import Iterable
from pathlib import Path
from typing import NotRequired, TypedDict

from tms_wheelkit import progress
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.plan import merges, output_folder, plan_jobs, with_a_torch
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Arch
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

_RUNNERS: dict[Arch, str] = {"aarch64": "ubuntu-24.04-arm", "x86_64": "ubuntu-24.04"}
_MOST_JOBS = 256


class Entry(TypedDict):
    name: str  # unique, and fit for an artifact or a directory
    runner: str
    arch: str
    cuda: str
    python: str
    torch: NotRequired[str]
    shard: NotRequired[str]
    folder: str  # where its wheel belongs, from the release's output directory
    qemu: bool  # the runner needs binfmt emulation


def github_matrix(settings: Settings, project: Path | None = None) -> dict[str, list[Entry]]:
    jobs = plan_jobs(settings)
    if settings.torch:
        with open_session(settings, project) as session:
            jobs, left_out = with_a_torch(jobs, settings, session)
        for reason in left_out:
            progress.step(reason)
    entries = {entry["name"]: entry for entry in (_entry(job, settings) for job in jobs)}
    if not settings.shards:
        _check_count(len(entries), "name fewer CUDA, torch or Python versions")
        return {"include": list(entries.values())}
    groups = _for_all_pythons(entries.values())
    _check_count(len(groups) * settings.shards, "ask for fewer shards")
    numbers = range(1, settings.shards + 1)
    return {
        "include": [
            {**group, "name": f"{group['name']}-shard{number}", "shard": f"{number}/{settings.shards}"}
            for group in groups
            for number in numbers
        ]
    }


def _check_count(jobs: int, fix: str) -> None:
    if jobs > _MOST_JOBS:
        raise SettingsError(f"that makes {jobs} jobs, and GitHub allows {_MOST_JOBS} in a matrix", fix=fix)


def _for_all_pythons(builds: Iterable[Entry]) -> list[Entry]:
    """One shard job compiles for them all, since they share their kernels."""
    groups: dict[str, Entry] = {}
    for build in builds:
        name = build["name"].rpartition("-")[0]
        earlier = f"{groups[name]['python']}," if name in groups else ""
        groups[name] = {**build, "name": name, "python": earlier + build["python"]}
    return list(groups.values())


def _entry(job: Job, settings: Settings) -> Entry:
    # The builds that merge into one wheel have to share a job.
    cudas = settings.cuda if merges(settings) else (job.cuda,)
    machine: Arch = job.arch if settings.native_arm else "x86_64"
    in_container = settings.backend == "container" or (settings.backend == "auto" and bool(settings.image))
    torch = [f"torch{job.torch}"] if job.torch else []
    entry = Entry(
        name="-".join([job.arch, *(cuda.tag for cuda in cudas), *torch, job.python.abi_tag]),
        runner=_RUNNERS[machine],
        arch=job.arch,
        cuda=",".join(map(str, cudas)),
        python=str(job.python),
        folder=output_folder(job, settings).relative_to(settings.output_dir).as_posix(),
        qemu=in_container and machine != job.arch,
    )
    if job.torch:
        entry["torch"] = job.torch
    return entry
