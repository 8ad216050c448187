"""Find the source of each package that a set needs built, read what it declares, and build it."""

import hashlib
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit import cache, urls
from tms_wheelkit.analysis.requirements import installed_cuda_majors, requirement_name
from tms_wheelkit.builder.build_sources import build_sources
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source.copy import (
    ProjectSource,
    check_is_project,
    file_hashes,
    make_private_copy,
    source_sha256,
)
from tms_wheelkit.builder.source.fetch import fetch_recipe_source, fetch_source
from tms_wheelkit.builder.source.git_url import check_reachable, find_subdirectory
from tms_wheelkit.builder.source.project import read_project
from tms_wheelkit.builder.source.recipes import Recipe, find_recipe
from tms_wheelkit.cuda.torch import TORCH, cuda_of_release
from tms_wheelkit.cuda.versions import DEFAULT_CUDA, OLDEST_BUILDABLE, CudaVersion
from tms_wheelkit.errors import InputError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import FileRow, IndexFile
from tms_wheelkit.index.selection import preferred_sdist
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.remedies import BuildFromSource, git_source
from tms_wheelkit.scan.cuda_source import find_cuda_file
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings, with_values
from tms_wheelkit.verify.environment.model import Environment
from tms_wheelkit.verify.environment.requirement_lines import UncheckedLine
from tms_wheelkit.verify.environment.resolved import matches_any_hash

# The settings that can change a wheel's bytes, besides the target.
_SETTINGS_IN_BUILD_KEY = (
    "backend",
    "image",
    "env",
    "config_settings",
    "build_requires",
    "conda_packages",
    "translate_x86",
    "cpu",
    "before_build",
    "local_version",
    "local_label",
    "link_mode",
    "lib_dir",
    "exclude",
    "clear_execstack",
)
# A single build ignores these checks: only the whole set shows whether a wheel's requirements are met.
_CHECKS_LEFT_TO_THE_SET = ("dependency-unavailable", "dependency-conflict")


@dataclass(frozen=True, eq=False, kw_only=True)
class SetSource:
    """A package of the set that has to be built."""

    label: str  # its name, or the place of its line if only the build can tell the name
    version: Version | None
    source: ProjectSource | str  # a string is a release's git+ URL, which is not fetched until it is built
    identity: str  # changes whenever the source does
    requires: tuple[Requirement, ...]  # as far as they are known before the build
    build_requires: tuple[Requirement, ...] = ()
    cuda_file: str | None = None  # a file that shows that the source has CUDA
    line: UncheckedLine | None = None  # the user's line, if one names this source
    recipe: Recipe | None = None

    @property
    def is_remote(self) -> bool:
        """Whether the source is a git URL that has not been fetched."""
        return isinstance(self.source, str)

    @property
    def may_have_cuda(self) -> bool:
        """Whether the source has CUDA code, or has not been fetched and so might."""
        return self.is_remote or bool(self.cuda_file)

    @property
    def builds_with_torch(self) -> bool:
        """Whether torch is one of the build requirements."""
        return any(requirement_name(requirement) == TORCH for requirement in self.build_requires)

    def check_project_name(self, wheel: Path) -> str:
        """Check that the wheel built from this source is of the project that was asked for, and return its name."""
        name = canonicalize_name(wheel.name.partition("-")[0])
        expected = self.line.name if self.line else self.label
        if expected is not None and expected != name:
            raise InputError(f"its build gives {wheel.name}", fix=f"require it as {name}")
        return name

    def __str__(self) -> str:
        return f"{self.label} {self.version}" if self.version else self.label


class SourceFinder:
    """Finds and opens sources, which stay on disk until `cleanup` closes. If there is none, an error says why."""

    def __init__(self, settings: Settings, job: Job, cleanup: ExitStack) -> None:
        self._settings = settings
        self._job = job
        self._cleanup = cleanup

    def for_line(self, line: UncheckedLine, session: Session) -> SetSource:
        """Return the source that a user's line names: a git+ URL, a directory, or an archive's path or URL."""
        url = line.source or ""
        if url.startswith("git+"):
            return self._read(self._open(url), line.name, line=line)

        address, _, fragment = url.partition("#")
        path = urls.local_path(address)
        if not path and not urls.is_http(address):
            raise InputError(
                f"{urls.for_display(address)} cannot be fetched", fix="use a path, https or git+"
            )
        if not path or not path.is_dir():
            filename = urls.filename(address)
            name = canonicalize_name(line.name or "source")
            archive = IndexFile(name, Version("0"), filename, session.http.take_credentials(address))
            _check_hash(archive, line.hashes, session)
            path = path or session.index.download(archive)
        source = self._open(path)
        subdirectory = urllib.parse.parse_qs(fragment).get("subdirectory", [""])[0]
        folder = find_subdirectory(source.folder, subdirectory, label=str(source))
        return self._read(replace(source, folder=folder), line.name, line=line)

    def for_release(self, build: BuildFromSource, session: Session) -> SetSource:
        """Return the source of a published release: its recipe's git URL, its sdist, or its repository's tag."""
        name, version, index = build.name, build.version, session.index
        listing = index.listing(name)
        if not version:
            raise InputError("no release fits")
        if listing.rule.wheels:
            raise InputError("--only-binary rules out a build")

        recipe = find_recipe(name, version, self._settings)
        if recipe and recipe.source:
            source = self._cleanup.enter_context(fetch_recipe_source(recipe, version, self._settings))
            return self._read(source, name, version)

        if build.repository:
            url = git_source(build.repository, version)
            wheels = [file for file in listing.files(version) if file.is_wheel]
            requires = index.requires(wheels[0]) if wheels else ()
            return SetSource(
                label=name, version=version, source=url, identity=url, requires=requires, recipe=recipe
            )

        sdist = preferred_sdist(listing.files(version))
        if not sdist:
            raise InputError("it has no sdist, and its metadata names no repository")
        _check_hash(sdist, listing.rule.hashes, session)
        source = replace(self._open(index.download(sdist)), fetched=sdist.filename)
        found = self._read(source, name, version)
        if build.needs_cuda and not found.cuda_file:
            raise InputError("its sdist has no CUDA, and its metadata names no repository")
        return found

    def require_reachable(self, source: SetSource) -> SetSource:
        """Return the source, or raise an error if it is a git URL that cannot be reached."""
        if isinstance(source.source, str):
            check_reachable(source.source, offline=self._settings.offline)
        return source

    def _open(self, path_or_url: str | Path) -> ProjectSource:
        """Fetch or unpack a source, and keep it until the run ends."""
        return self._cleanup.enter_context(fetch_source(path_or_url, self._settings))

    def _read(
        self,
        source: ProjectSource,
        name: str | None,
        version: Version | None = None,
        line: UncheckedLine | None = None,
    ) -> SetSource:
        """Read what a source declares. `name` and `version` win over its own, if they are known."""
        check_is_project(source, source.folder)
        project = read_project(source.folder)
        name = name or project.name
        version = version or project.version
        recipe = find_recipe(name, version, self._settings)
        if recipe:
            project = recipe.apply_to_project(project)

        if source.is_temporary:
            digest = source.commit or source_sha256(source, {})
            cuda_file = find_cuda_file(source.folder)
        else:
            # Only the files that a build would get count, and a private copy has exactly those.
            with cache.scratch("source") as folder:
                copy = make_private_copy(source, self._job, self._settings, folder)
                digest = source_sha256(source, file_hashes(copy))
                cuda_file = find_cuda_file(copy)

        place, url = "", ""
        if line:
            place, url = line.place, urls.redacted(line.source or "")
        return SetSource(
            label=name or place,
            version=version,
            source=source,
            identity=f"{digest} {url}",
            requires=_valid_requirements(project.requires),
            build_requires=_valid_requirements((*project.build_requires, *project.setup_imports)),
            cuda_file=cuda_file,
            line=line,
            recipe=recipe,
        )


def _valid_requirements(lines: Iterable[str]) -> tuple[Requirement, ...]:
    """Parse requirements, and leave out the invalid ones."""
    return tuple(requirement for requirement in map(parse_requirement, lines) if requirement)


def _check_hash(file: IndexFile, hashes: frozenset[str], session: Session) -> None:
    """Check that a file has one of the hashes that the user's line lists, if it lists any."""
    if hashes and not matches_any_hash(hashes, file, session.index):
        raise InputError(f"none of its hashes is that of {file.filename}", fix="lock again")


def torch_version(environment: Environment) -> Version | None:
    """Return the version of the set's torch, or None if it has none."""
    package = environment.packages.get(TORCH)
    return package.distribution.version if package else None


def cuda_for_builds(environment: Environment, settings: Settings) -> CudaVersion:
    """Return the CUDA to build with: that of --cuda, or else torch's, or else one that fits the set or the driver."""
    if settings.cuda:
        return settings.cuda[0]
    torch = environment.packages.get(TORCH)
    cuda = cuda_of_release(torch.distribution.version, torch.distribution.requires) if torch else None
    if not cuda:
        default_major = DEFAULT_CUDA.major
        if settings.driver_cuda:
            default_major = min(settings.driver_cuda.major, default_major)
        major = max(installed_cuda_majors(list(environment.resolution.installed)), default=default_major)
        runtime = environment.packages.get(f"nvidia-cuda-runtime-cu{major}")
        cuda = CudaVersion(major, runtime.distribution.version.minor if runtime else 0)
    return cuda if cuda.release >= OLDEST_BUILDABLE.release else OLDEST_BUILDABLE


def build_key(
    source: SetSource, environment: Environment, settings: Settings, known_sources: Mapping[str, SetSource]
) -> str:
    """Return a hash of everything that decides a source's wheel, except the version of torch."""
    values = [getattr(settings, name) for name in _SETTINGS_IN_BUILD_KEY]
    patches = []
    if recipe := source.recipe:
        values += [getattr(recipe.settings, name) for name in _SETTINGS_IN_BUILD_KEY]
        patches = [sha256_of(file) for file in recipe.settings.patch if file.is_file()]
    target = (environment.platform.arch, environment.platform.python)
    cuda = (cuda_for_builds(environment, settings), settings.gpu) if source.may_have_cuda else None
    needed = map(requirement_name, source.build_requires)
    dependencies = [known_sources[name].identity for name in needed if name in known_sources]
    parts = [source.identity, target, cuda, values, patches, dependencies]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def build_for_set(
    source: SetSource,
    environment: Environment,
    built: Mapping[str, Sequence[FileRow]],
    session: Session,
    settings: Settings,
) -> Report:
    """Build a source against the set's torch and CUDA. The wheels in `built` may serve as build requirements."""
    usable = dict(built)
    for requirement in source.build_requires:
        package = environment.packages.get(requirement_name(requirement))
        if package and not requirement.specifier.contains(package.distribution.version, prereleases=True):
            usable.pop(package.distribution.name, None)
    session = session.with_files(usable)

    torch = environment.packages.get(TORCH)
    if torch and torch.file and source.label != TORCH:
        given = environment.session.index.sources.explicit_files
        session = session.with_files({TORCH: given[TORCH]} if TORCH in given else {})
        session = session.with_only_version(TORCH, torch.file.version)

    build_settings = with_values(
        settings,
        arch=(environment.platform.arch,),
        python=(environment.platform.python,),
        cuda=(cuda_for_builds(environment, settings),),
        gpu=settings.gpu if source.may_have_cuda else (),
        torch=(),
        merge_cuda=False,
        time_limit=None,
        ignore=(*settings.ignore, *_CHECKS_LEFT_TO_THE_SET),
    )
    return build_sources([source.source], build_settings, session)
