"""Choose a build's requirements, for both backends.

The build's torch must be one that was made for the build's CUDA, which no installer knows how to choose.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.job import Job
from tms_wheelkit.cuda import torch
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import InputError, NetworkError, SettingsError
from tms_wheelkit.index import selection
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, Platform, RequirementProblem
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.report.remedies import AddFlags, describe_remedy
from tms_wheelkit.urls import redacted

_MAX_TORCH_RELEASES = 16  # reaches back to well before the oldest CUDA that can be built with
FIX_PIN_ANOTHER_VERSION = (
    "use --build-requires to pin a version that has such a wheel, or add an index that has one"
)


class NoFittingTorch(SettingsError):
    """Raised when the indexes have no torch for a job's architecture, CUDA and Python."""

    cuda: CudaVersion | None = None  # the CUDA of the torch that was found instead


@dataclass(frozen=True)
class BuildRequirements:
    """A build's requirements, and the files that meet them."""

    wanted: tuple[Requirement, ...]
    wheels: tuple[IndexFile, ...] = ()
    # Whether `wheels` is incomplete, because some requirements have only an sdist or a URL.
    needs_installer: bool = False
    sdists: tuple[IndexFile, ...] = ()
    urls: tuple[Requirement, ...] = ()  # the requirements with a URL, including those of the wheels

    @property
    def names(self) -> frozenset[str]:
        """The normalized names of the packages that were asked for."""
        return frozenset(map(requirement_name, self.wanted))


class _TorchWheel(NamedTuple):
    """A wheel of torch on the index."""

    file: IndexFile
    cuda: CudaVersion | None  # the CUDA that it was built for, if its version or metadata names one

    def is_for(self, cuda: CudaVersion) -> bool:
        """Return whether it was built for exactly this major and minor version of CUDA."""
        return self.cuda is not None and self.cuda.release == cuda.release


def merged_requirements(declared: Iterable[str], given: Iterable[str], job: Job) -> list[Requirement]:
    """Return the project's and the user's build requirements that apply to a job, without their markers.

    A requirement that the user has `given` replaces all `declared` ones for the same package.
    """
    users = _applicable_requirements(map(job.fill_placeholders, given), job)
    replaced = set(map(requirement_name, users))
    projects = _applicable_requirements(declared, job)
    kept = [requirement for requirement in projects if requirement_name(requirement) not in replaced]
    return sorted({*kept, *users}, key=str)


def _applicable_requirements(lines: Iterable[str], job: Job) -> list[Requirement]:
    """Parse requirements, and return those whose markers hold for the job, without the markers."""
    applicable = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            raise InputError(
                f"the build requirement {redacted(line)!r} is not valid", fix="write it as in torch>=2.9"
            ) from None
        if selection.marker_applies(requirement, Platform(job.arch, job.python)):
            requirement.marker = None
            applicable.append(requirement)
    return applicable


def resolve_build_requirements(
    wanted: Sequence[Requirement], job: Job, platform: Platform, index: Index
) -> BuildRequirements:
    """Resolve a build's requirements to files. `platform` has the glibc that they will be loaded on."""
    wanted = pin_torch_for_cuda(wanted, job, platform, index)
    resolution = resolve(index, wanted, platform)

    indirect: list[Requirement] = []
    for distribution in resolution.installed:
        indirect += distribution.requires
    with_url = {
        requirement_name(requirement): requirement for requirement in (*indirect, *wanted) if requirement.url
    }
    for problem in resolution.problems:
        if problem.name not in with_url:
            _check_can_be_built(problem, platform, index)

    # A URL wins over the index's file of the same project, unless the index was already given the URL's wheel.
    to_fetch = {
        name: requirement
        for name, requirement in with_url.items()
        if name not in index.sources.explicit_files
    }
    chosen = [index.file_of(package) for package in resolution.installed]
    wheels = [file for file in chosen if file.name not in to_fetch]
    sdists = [
        problem.file
        for problem in resolution.problems
        if problem.file and not problem.file.is_wheel and problem.name not in to_fetch
    ]
    return BuildRequirements(
        wanted=tuple(wanted),
        wheels=tuple(wheels),
        needs_installer=bool(resolution.problems),
        sdists=tuple(sdists),
        urls=tuple(to_fetch.values()),
    )


def _check_can_be_built(problem: RequirementProblem, platform: Platform, index: Index) -> None:
    """Check that a requirement with no usable wheel can still be installed, as from an sdist."""
    if problem.kind == "source-only" or problem.installs:
        return
    if index.offline and not index.listing(problem.name).complete:
        raise NetworkError(f"the cache does not have {problem.requirement}", fix="run once without --offline")
    raise SettingsError(
        f"the build requirement {problem.requirement} cannot be installed for {platform.arch} and "
        f"Python {platform.python}: {problem.detail}",
        fix=FIX_PIN_ANOTHER_VERSION,
    )


def pin_torch_for_cuda(
    requirements: Sequence[Requirement], job: Job, platform: Platform, index: Index
) -> list[Requirement]:
    """Return the requirements, with torch pinned to the newest release that was built for the job's CUDA."""
    on_torch = [item for item in requirements if requirement_name(item) == TORCH and not item.url]
    others = [item for item in requirements if item not in on_torch]
    if not on_torch:
        return others
    specifier = SpecifierSet(",".join(str(requirement.specifier) for requirement in on_torch))
    file = choose_torch(specifier, job, platform, index)
    # With ==, 2.11.0 would also allow 2.11.0+cu128.
    return [*others, Requirement(f"{TORCH}==={file.version}")]


def with_torch_remedy(error: NoFittingTorch, job: Job, bounds: str, index: Index) -> NoFittingTorch:
    """Return the error with a better fix: the oldest --torch that works, which is nearest to an outdated pin.

    `bounds` are those of the project's own requirement on torch.
    """
    wheels = _torch_wheels(SpecifierSet(bounds), Platform(job.arch, job.python), index)
    fitting = [wheel.file.version for wheel in wheels if wheel.is_for(job.cuda)]
    if not fitting and bounds:
        # Building with a torch outside the bounds would give a wheel that cannot be installed.
        fix = (
            f"the project requires torch{bounds}, and the index has none such for CUDA {job.cuda}: widen that with "
            "--patch, or add PyTorch's own index for an older CUDA with --extra-index-url, and name that --cuda"
        )
        return NoFittingTorch(error.message, fix=fix)
    if not fitting:
        return error
    oldest = fitting[-1]
    remedy = AddFlags(("--torch", f"{oldest.major}.{oldest.minor}"))
    fix = f"{describe_remedy(remedy)}, which is for CUDA {job.cuda}"
    if error.cuda:
        fix += f"; or use --cuda {error.cuda}"
    return NoFittingTorch(error.message, fix=fix, remedy=remedy)


def why_torch_is_missing(job: Job, bounds: str, index: Index) -> str | None:
    """Return why the indexes have no torch for a job's --torch within the project's `bounds`, or None if they do."""
    if not job.torch:
        return None
    try:
        choose_torch(torch.torch_specifier(job.torch) & bounds, job, Platform(job.arch, job.python), index)
    except NoFittingTorch as error:
        return f"{error.message} (the project requires torch{bounds})" if bounds else error.message
    return None


def check_installed_torch(site_packages: Path, job: Job) -> None:
    """Check that the installed torch, if there is one, fits the job's CUDA.

    This catches a torch that came by a URL or through another requirement, or whose metadata names no CUDA.
    """
    installed = torch.installed_torch(site_packages)
    if not installed:
        return
    if not installed.cuda or not torch.fits_cuda(installed.cuda, job.cuda):
        raise _wrong_cuda_error(installed.version, installed.cuda, job)


def choose_torch(specifier: SpecifierSet, job: Job, platform: Platform, index: Index) -> IndexFile:
    """Return the newest torch that was built for the job's CUDA, or else the newest that works with it."""
    others = []
    for wheel in _torch_wheels(specifier, platform, index):
        if wheel.is_for(job.cuda):
            return wheel.file
        others.append(wheel)
    if not others:
        raise NoFittingTorch(
            f"the index has no wheel of torch{specifier} for {job.arch} and Python {job.python}",
            fix="pick another torch with --build-requires, or another --python",
        )
    for wheel in others:
        if wheel.cuda and torch.fits_cuda(wheel.cuda, job.cuda):
            return wheel.file

    # A pinned torch that names no CUDA may carry one inside, which shows only once it is installed. With --torch
    # that chance is taken only for a local version, because a job that fails so late stops the later jobs.
    newest = others[0]
    local = newest.file.version.local
    may_carry_cuda = not newest.cuda and local != "cpu"
    if may_carry_cuda and selection.is_pinned(specifier) and (local or not job.torch):
        return newest.file
    raise _wrong_cuda_error(str(newest.file.version), newest.cuda, job)


def _torch_wheels(specifier: SpecifierSet, platform: Platform, index: Index) -> Iterator[_TorchWheel]:
    """Yield the index's newest wheels of torch that meet the specifier, newest first."""

    def requirements_of(file: IndexFile) -> Iterator[Requirement]:
        """Yield a wheel's requirements whose markers hold for the platform."""
        # A generator, so that no metadata is fetched if the version alone names the CUDA.
        for requirement in index.requires(file):
            if selection.marker_applies(requirement, platform):
                yield requirement

    index.files(TORCH)  # raises an error if this run is offline and the list is not in the cache
    files = selection.candidate_files(index.listing(TORCH), specifier, platform, wheels_only=True)
    for file in islice(files, _MAX_TORCH_RELEASES):
        yield _TorchWheel(file, torch.cuda_of_release(file.version, requirements_of(file)))


def _wrong_cuda_error(version: str, cuda: CudaVersion | None, job: Job) -> NoFittingTorch:
    """Return the error for a torch that was built for another CUDA than the job's, or for none."""
    pick_another = (
        f"pick a torch for CUDA {job.cuda} with --build-requires, "
        "or add the PyTorch index for that CUDA with --extra-index-url"
    )
    if cuda is None:
        return NoFittingTorch(f"torch {version} for {job.arch} was built without CUDA", fix=pick_another)
    error = NoFittingTorch(
        f"torch {version} for {job.arch} needs CUDA {cuda}, and this build is for CUDA {job.cuda}",
        fix=f"use --cuda {cuda}, {pick_another}",
    )
    error.cuda = cuda
    return error


def installed_pins(wanted: Iterable[Requirement], installed: Mapping[str, str]) -> tuple[str, ...]:
    """Return `name==version` for each installed package that the build asked for, and for any installed torch."""
    names = {TORCH, *map(requirement_name, wanted)} & installed.keys()
    return tuple(f"{name}=={installed[name]}" for name in sorted(names))
