"""Find the fix for a package that fails: the nearest version that works, or else the command that builds it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit import cache
from tms_wheelkit.analysis.cuda_use import binaries_use_cuda
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import installed_cuda_majors, requirement_name
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import IndexFile, ResolvedPackage
from tms_wheelkit.index.placeholders import placeholder_kind
from tms_wheelkit.index.repository import find_repository
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import candidate_files, preferred_sdist
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.remedies import AddRequirements, BuildFromSource, UseVersion
from tms_wheelkit.scan.cuda_source import builds_with_torch, find_cuda_file
from tms_wheelkit.sdist import unpack
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks.dependencies import overlapping_packages
from tms_wheelkit.verify.environment.cpu_only import check_cpu_only, only_sibling_requires_cuda
from tms_wheelkit.verify.environment.faults import static_faults
from tms_wheelkit.verify.environment.model import Environment, EnvironmentPackage
from tms_wheelkit.verify.findings import Fix
from tms_wheelkit.verify.published import announce_download, has_platform_tag
from tms_wheelkit.wheel.inventory import Inventory

# For one package: how many other versions are resolved, and how many of those are downloaded and checked.
_MAX_RESOLVED = 8
_MAX_CHECKED = 3
# The CUDA major in a name such as nvidia-cublas-cu12 or cupy-cuda12x.
_CUDA_IN_NAME = re.compile(r"(?<=-cu)1\d(?=$|-)|(?<=-cuda)1\d")


def nearest_first(files: Sequence[IndexFile], version: Version | None) -> list[IndexFile]:
    """Return the files of other versions, from near to far, a newer and an older one in turn.

    `files` must have the newest first.
    """
    if not version:
        return list(files)
    newer = [file for file in reversed(files) if file.version > version]
    older = [file for file in files if file.version < version]
    ordered: list[IndexFile] = []
    for pair in zip_longest(newer, older):
        ordered += filter(None, pair)
    return ordered


def _inspect_sdist(sdist: IndexFile, index: Index) -> tuple[bool, bool]:
    """Return whether an sdist has CUDA, and whether its build uses torch."""

    def read() -> list[bool]:
        """Download and unpack the sdist, and return both answers as a list for the cache."""
        with cache.scratch("sdist") as folder:
            source = unpack(index.download(sdist), folder)
            return [bool(find_cuda_file(source)), builds_with_torch(source)]

    has_cuda, uses_torch = index.cached_fact(sdist, f"source {cache.hash_of_code('scan')}", read)
    return has_cuda, uses_torch


class _VersionTrial(NamedTuple):
    """Another version's wheel, and the environment that installing it would give."""

    file: IndexFile
    environment: Environment


class FixFinder:
    """Finds the fixes for the packages of one environment, by checking other versions in their place.

    Once it has advised another torch, it tries later fixes beside that torch, so that all can be applied together.
    """

    def __init__(self, environment: Environment, options: WheelOptions, session: Session) -> None:
        """`session` must see every version, whatever a lock or a constraint allows."""
        self._environment = replace(environment, session=session)
        self._platform = environment.platform
        self._options = options
        self._session = session
        self._index = session.index
        self._chosen_torch: Version | None = None

    def find_fix(
        self, name: str, version: Version | None, *, needs_cuda: bool, adding: Sequence[str] = ()
    ) -> Fix:
        """Return a package's fix: a version that works, or else to install the packages in `adding`, or to build it.

        With `needs_cuda`, a version without CUDA does not count as working.
        """
        failing = []
        with suppress(NetworkError):
            if version and name not in self._environment.packages:
                file = self._index.best_wheel(Requirement(f"{name}=={version}"), self._platform)
                if file and not placeholder_kind(self._index, file):
                    return f"the index has {file.filename}: lock again for this target, or loosen what rules it out"
            for trial in self._trials(name, version, needs_cuda=needs_cuda):
                if self._new_packages_work(trial, needs_cuda=needs_cuda):
                    return self._accept(name, trial)
                if trial.file.name == name:
                    failing.append(trial.file.version)
            if self._works_after_adding(name, adding):
                return AddRequirements(tuple(adding))
        return replace(self.build_fix(name, version, needs_cuda=needs_cuda), failing=tuple(sorted(failing)))

    def find_supplier_version(self, name: str, supplier: str) -> UseVersion | None:
        """Return a version of `supplier` with which package `name` works. The installed one lacks symbols."""
        version = self._environment.packages[supplier].distribution.version
        with suppress(NetworkError):
            for trial in self._trials(supplier, version, needs_cuda=False):
                if name in self._must_also_change(trial) or not self._works(name, trial.environment):
                    continue
                if self._new_packages_work(trial, needs_cuda=False):
                    return self._accept(supplier, trial)
        return None

    def is_on_index(self, name: str) -> bool:
        """Return whether any index lists a version of a package."""
        return bool(self._index.listing(name).versions)

    def build_fix(self, name: str, version: Version | None, *, needs_cuda: bool = False) -> BuildFromSource:
        """Return the command that builds a release, with only the flags that its source has a use for."""
        release = Version(version.public) if version else None
        sdist = None
        has_cuda = None  # None stands for unknown, here and in uses_torch
        uses_torch = None
        with suppress(NetworkError, InputError):
            sdist = preferred_sdist(self._index.listing(name).files(release)) if release else None
            if sdist:
                has_cuda, uses_torch = _inspect_sdist(sdist, self._index)
        repository = None
        sdist_lacks_cuda = needs_cuda and has_cuda is False
        if version and (not sdist or sdist_lacks_cuda):
            repository = find_repository(self._index, name, version)
            uses_torch = None  # the repository may differ from the sdist
        if uses_torch is None:
            uses_torch = self._may_use_torch(self._environment, name, version)

        flags = ["--arch", self._platform.arch, "--python", str(self._platform.python)]
        if self._options.gpu and (needs_cuda or has_cuda is not False):
            flags += ["--gpu", ",".join(map(str, self._options.gpu))]
        if name != TORCH and TORCH in self._environment.packages and uses_torch:
            torch = self._environment.packages[TORCH].distribution.version
            flags += ["--torch", f"{torch.major}.{torch.minor}"]
        return BuildFromSource(
            name,
            release,
            flags=tuple(flags),
            has_sdist=bool(sdist),
            repository=repository,
            has_cuda=has_cuda,
            needs_cuda=needs_cuda,
        )

    def _may_use_torch(self, environment: Environment, name: str, version: Version | None) -> bool:
        """Return whether a release's binaries use torch. A release with no wheel to look at is assumed to."""
        package = environment.packages.get(name)
        if package:
            if package.is_checked and isinstance(package.inventory, Inventory):
                return environment.analysis(package.inventory, self._options).torch_abi is not None
            return False
        if version:
            with suppress(NetworkError):
                for file in self._index.listing(name).files(version):
                    if file.is_wheel:  # a wheel for another machine tells as much
                        if any(
                            requirement_name(requirement) == TORCH
                            for requirement in self._index.requires(file)
                        ):
                            return True
                        return any("torch" in path for path in self._index.layout(file).libraries)
        return True

    def _trials(self, name: str, version: Version | None, *, needs_cuda: bool) -> list[_VersionTrial]:
        """Return the few other versions of a package worth checking. Those that need no other torch come first."""
        trials = []
        for file in islice(self._promising_wheels(name, version, needs_cuda=needs_cuda), _MAX_RESOLVED):
            environment = self._with_wheel(file, self._environment)
            if environment:
                trials.append(_VersionTrial(file, environment))
        trials = [trial for trial in trials if self._is_installable(trial)]
        if not trials:
            return []
        newest = max(trials, key=lambda trial: trial.file.version)
        trials.sort(key=lambda trial: TORCH in self._must_also_change(trial))
        # A fault is often fixed only long after, so the newest version takes the last place.
        ordered = [*trials[: _MAX_CHECKED - 1], newest, *trials]
        without_repeats = {trial.file: trial for trial in ordered}
        return list(without_repeats.values())[:_MAX_CHECKED]

    def _promising_wheels(
        self, name: str, version: Version | None, *, needs_cuda: bool
    ) -> Iterator[IndexFile]:
        """Yield the wheels that might replace a version, less pure stubs and, with `needs_cuda`, known CPU builds."""
        files = self._index.listing(name).files(version) if version else []
        is_compiled = any(map(has_platform_tag, files))
        for file in self._candidate_wheels(name, version):
            if is_compiled and file.filename.endswith("-any.whl"):
                continue  # an early stub, or a pure Python fallback
            if needs_cuda and only_sibling_requires_cuda(
                file.name, file.version, self._platform, self._index
            ):
                continue
            yield file

    def _candidate_wheels(self, name: str, version: Version | None) -> Iterator[IndexFile]:
        """Yield the wheels that might replace a version, best first.

        The package's variant for the environment's CUDA comes first (cupy-cuda13x for cupy-cuda12x), then its other
        versions from near to far.
        """
        major = max(installed_cuda_majors(list(self._environment.resolution.installed)), default=None)
        variant = _CUDA_IN_NAME.sub(str(major), name) if major else name
        if variant != name:
            wheels = self._wheels_newest_first(variant)
            same_version = [file for file in wheels if file.version == version]
            closest = same_version or nearest_first(wheels, version)
            yield from dict.fromkeys(closest[:1] + wheels[:1])

        wheels = self._wheels_newest_first(name)
        ordered = nearest_first(wheels, version)
        if version and wheels and wheels[0].version > version:
            ordered.insert(_MAX_RESOLVED - 1, wheels[0])  # so that the newest is always resolved
        yield from dict.fromkeys(ordered)

    def _wheels_newest_first(self, name: str) -> list[IndexFile]:
        """Return the wheel that pip would pick of each version of a package."""
        return list(
            candidate_files(self._index.listing(name), SpecifierSet(), self._platform, wheels_only=True)
        )

    def _is_installable(self, trial: _VersionTrial) -> bool:
        """Return whether a candidate version resolves together with the packages that would have to change for it.

        torch may not change once an earlier fix has chosen its version.
        """
        changing = self._must_also_change(trial)
        if not changing:
            return True
        if TORCH in changing and self._chosen_torch:
            return False
        requirements = [Requirement(f"{trial.file.name}=={trial.file.version}")]
        requirements += [Requirement(name) for name in changing if self.is_on_index(name)]
        resolution = resolve(self._index, requirements, self._platform)
        return not any(problem.kind == "conflict" for problem in resolution.problems)

    def _with_wheel(self, file: IndexFile, environment: Environment) -> Environment | None:
        """Return the environment after `pip install name==version`, or None if that would fail.

        Like pip, this keeps each installed package that meets the new wheel's requirements.
        """
        alone = resolve(self._index, [Requirement(f"{file.name}=={file.version}")], self._platform)
        resolved: dict[str, ResolvedPackage] = {each.name: each for each in alone.installed}
        if file.name not in resolved:
            return None
        unresolvable = {problem.name for problem in alone.problems if problem.kind != "source-only"}
        packages = dict(environment.packages)
        to_install = [str(file.name)]
        for name in to_install:
            if name not in resolved:
                if name in unresolvable:
                    return None
                continue
            packages[name] = EnvironmentPackage.from_index(resolved[name], self._session, self._options.jobs)
            for requirement in resolved[name].requires:
                required = requirement_name(requirement)
                if required not in to_install and not _is_met_by(requirement, packages.get(required)):
                    to_install.append(required)
        problems = tuple(problem for problem in environment.problems if problem.name not in to_install)
        return replace(environment, packages=packages, problems=problems)

    def _must_also_change(self, trial: _VersionTrial) -> list[str]:
        """Return the other packages that installing a candidate version replaces, or whose requirements rule it out."""
        file = trial.file
        changing = []
        for name, package in self._environment.packages.items():
            if name == file.name:
                continue
            is_replaced = (
                trial.environment.packages[name].distribution.version != package.distribution.version
            )
            bounds = (
                each.specifier
                for each in package.distribution.requires
                if requirement_name(each) == file.name
            )
            if is_replaced or not all(bound.contains(file.version, prereleases=True) for bound in bounds):
                changing.append(name)
        return changing

    def _works_after_adding(self, name: str, requirements: Sequence[str]) -> bool:
        """Return whether a package works once these are installed too, and they overwrite no other package's files."""
        if not requirements:
            return False
        environment = self._environment
        for requirement in requirements:
            file = self._index.best_wheel(Requirement(requirement), self._platform)
            extended = self._with_wheel(file, environment) if file else None
            if not extended:
                return False
            environment = extended
        if overlapping_packages(environment.resolution) != overlapping_packages(self._environment.resolution):
            return False
        return self._works(name, environment)

    def _new_packages_work(self, trial: _VersionTrial, *, needs_cuda: bool) -> bool:
        """Return whether a candidate version passes the checks, and so does each package that it adds or replaces."""
        file = trial.file
        new = {
            name: package
            for name, package in trial.environment.packages.items()
            if package.is_checked and not self._is_already_installed(package)
        }
        downloads = [package.file for package in new.values() if package.file]
        announce_download(downloads, self._index, f"to try {file.name} {file.version}")
        if not self._works(file.name, trial.environment, needs_cuda=needs_cuda):
            return False
        return all(self._works(name, trial.environment) for name in new if name != file.name)

    def _is_already_installed(self, package: EnvironmentPackage) -> bool:
        """Return whether the environment has the same version of a package."""
        installed = self._environment.packages.get(package.distribution.name)
        return installed is not None and installed.distribution.version == package.distribution.version

    def _works(self, name: str, environment: Environment, *, needs_cuda: bool = False) -> bool:
        """Return whether a package passes the static checks in an environment, and has CUDA if it must."""
        package = environment.packages[name]
        if not package.is_checked:
            return not needs_cuda or package.is_from_nvidia
        if not isinstance(package.inventory, Inventory):
            return False
        if needs_cuda and not binaries_use_cuda(package.inventory):
            return False
        analysis = environment.analysis(package.inventory, self._options)
        for outcome in (*static_faults(analysis), *check_cpu_only(analysis)):
            if not isinstance(outcome, Finding) or outcome.check == "system-library":  # apt fixes those
                continue
            if outcome.severity == "error" or outcome.check == "torch-abi":
                return False
        return True

    def _accept(self, name: str, trial: _VersionTrial) -> UseVersion:
        """Return the fix that installs a candidate version in place of package `name`.

        If the candidate is torch, later fixes are tried beside that version.
        """
        file = trial.file
        listed = self._environment.places or self._environment.packages
        also_changing = [
            other for other in self._must_also_change(trial) if other in listed and other != name
        ]
        uses_torch = self._may_use_torch(trial.environment, file.name, file.version)
        fix = UseVersion(
            file.name,
            file.version,
            in_place_of=None if file.name == name else name,
            also_changing=tuple(also_changing),
            beside_torch=self._chosen_torch if uses_torch else None,
        )
        # The fix for torch decides the fixes for other packages, and none of those may undo it.
        if file.name == TORCH:
            self._environment = trial.environment
            self._chosen_torch = file.version
        return fix


def _is_met_by(requirement: Requirement, package: EnvironmentPackage | None) -> bool:
    """Return whether an installed package meets a requirement. One with extras may need more, so it never does."""
    if not package or requirement.extras:
        return False
    return requirement.specifier.contains(package.distribution.version, prereleases=True)
