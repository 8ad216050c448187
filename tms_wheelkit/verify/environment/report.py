"""Make the report on an environment: each package's faults, worded for its user, and each with its fix."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit.analysis.cuda_use import binaries_use_cuda, has_device_code
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import current_sm_number, describe_gpu
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.model import RequirementProblem
from tms_wheelkit.index.selection import pinned_version
from tms_wheelkit.index.store import SMALL_FILE_SIZE
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.report.model import Finding, PackageSummary, Report, Skipped
from tms_wheelkit.report.remedies import BuildFromSource, InstallSystemPackages
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks.dependencies import overlapping_packages
from tms_wheelkit.verify.checks.files import conflicts_with
from tms_wheelkit.verify.checks.gpu import gpu_support
from tms_wheelkit.verify.environment.advice import with_advice
from tms_wheelkit.verify.environment.cpu_only import check_cpu_only, sibling_to_read
from tms_wheelkit.verify.environment.faults import check_needs_compiler, join_system_libraries, static_faults
from tms_wheelkit.verify.environment.fixes import FixFinder
from tms_wheelkit.verify.environment.model import Environment, EnvironmentPackage, PackageAnalysis
from tms_wheelkit.verify.findings import CheckOutcome, Fix, error, note, warning
from tms_wheelkit.verify.published import announce_download, has_platform_tag, is_for_glibc
from tms_wheelkit.wheel.inventory import Inventory

if TYPE_CHECKING:
    from tms_wheelkit.verify.real_load import RealLoad

_UNAVAILABLE = "dependency-unavailable"
_ADD_MAKERS_INDEX = "add its maker's index with --extra-index-url"


class EnvironmentChecker:
    """Runs every check on the packages of one environment, and makes the report."""

    def __init__(
        self,
        environment: Environment,
        options: WheelOptions,
        session: Session,
        *,
        is_one_of_several: bool = False,
    ) -> None:
        """Prepare the checks. `session` is where fixes look for other versions.

        Set `is_one_of_several` if the run checks several targets: labels then start like `aarch64-3.12/`.
        """
        self._environment = environment
        self._packages = environment.packages
        self._platform = environment.platform
        self._index = environment.session.index
        self._is_on_disk = bool(environment.site_packages)
        self._options = options
        self._fixes = FixFinder(environment, options, session)
        self._target_name = f"{self._platform.arch} and Python {self._platform.python}"
        # The prefix has the form of a directory, so that the package's name alone still matches in --ignore.
        self._label_prefix = f"{self._platform.arch}-{self._platform.python}/" if is_one_of_several else ""
        self._gpus = sorted({current_sm_number(gpu.sm) for gpu in options.gpu})
        self._loads: dict[str, RealLoad] = {}

    def report(self, known: Sequence[CheckOutcome]) -> Report:
        """Check the environment and return the report. It starts with `known`, the caller's own outcomes."""
        analyses = self._analyse_packages()
        outcomes = list(known)
        outcomes += self._check_nvidia_overlaps()
        outcomes += self._report_unread_packages()
        outcomes += self._run_real_load(analyses)
        with_kernels = [name for name, analysis in analyses.items() if has_device_code(analysis.inventory)]
        if with_kernels and not self._gpus:
            message = f"the GPU code of {join_names(with_kernels)} may not be for your GPU"
            outcomes.append(note("gpu-unsupported", None, message, fix="name your GPU with --gpu"))

        problems: dict[str, list[RequirementProblem]] = {}
        for problem in self._environment.problems:
            problems.setdefault(problem.name, []).append(problem)
        names = sorted({*self._packages, *problems})
        # torch comes first, since its fix decides the fixes of its extensions.
        for name in sorted(names, key=lambda name: name != TORCH):
            found = self._package_outcomes(name, analyses.get(name), problems.get(name, ()))
            outcomes += [replace(outcome, wheel=name) for outcome in found]
        rows = [self._table_row(name, analyses.get(name), problems.get(name, ())) for name in names]
        return _make_report([self._with_label_prefix(outcome) for outcome in outcomes], rows)

    def _with_label_prefix(self, outcome: CheckOutcome) -> CheckOutcome:
        """Return an outcome with the architecture and Python before its package's label, if a run has several."""
        if not outcome.wheel:
            return outcome
        return replace(outcome, wheel=self._label_prefix + outcome.wheel)

    def _analyse_packages(self) -> dict[str, PackageAnalysis]:
        """Read each package that is worth reading, and return the analyses of those that could be read."""
        to_read = {name: package for name, package in self._packages.items() if self._is_worth_reading(name)}
        downloads = [package.file for package in to_read.values() if package.file]
        announce_download(downloads, self._index, "to read them")
        inventories = {
            name: package.inventory
            for name, package in to_read.items()
            if isinstance(package.inventory, Inventory)
        }
        with suppress(NetworkError):  # check_cpu_only reports it for each package
            siblings = [sibling_to_read(each, self._platform, self._index) for each in inventories.values()]
            announce_download(
                filter(None, siblings), self._index, "for the other architecture, to find CPU builds"
            )
        return {name: self._environment.analysis(each, self._options) for name, each in inventories.items()}

    def _is_worth_reading(self, name: str) -> bool:
        """Return whether to read a package's files. A pure one is read only to be loaded, or for its device code."""
        package = self._packages[name]
        if package.is_checked:
            return True
        is_pure = package.has_binaries is False and not package.is_from_nvidia
        if not is_pure:
            return False
        if self._options.load and self._is_worth_loading(name):
            return True
        return bool(self._gpus) and self._may_hold_code(package)

    def _is_worth_loading(self, name: str) -> bool:
        """Return whether --load imports a package by itself.

        A pure package that only other packages require is left for them to import, in the way that they need.
        """
        package = self._packages[name]
        return package.is_checked or name in self._environment.places or not package.distribution.required_by

    def _may_hold_code(self, package: EnvironmentPackage) -> bool:
        """Return False if a large wheel's file list shows no binary code. A small wheel is as cheap to download."""
        with suppress(NetworkError):
            if package.file and (self._index.size(package.file) or 0) > SMALL_FILE_SIZE:
                return self._index.layout(package.file).may_hold_code
        return True

    def _check_nvidia_overlaps(self) -> Iterator[Finding]:
        """Report each pair of NVIDIA packages that write the same library."""
        for (first, second), path in overlapping_packages(self._environment.resolution).items():
            both = f"{self._name_with_dependents(first)} and {self._name_with_dependents(second)}"
            message = f"{both} both write {path}, and the last to be installed wins"
            fix = "choose packages of one CUDA major"
            yield replace(error("cuda-mismatch", None, message, subject=second, fix=fix), wheel=first)

    def _name_with_dependents(self, name: str) -> str:
        """Return a package's name, with the packages that require it: "nvidia-nccl-cu12 (for torch)"."""
        dependents = self._packages[name].distribution.required_by
        return f"{name} (for {join_names(dependents)})" if dependents else name

    def _report_unread_packages(self) -> Iterator[CheckOutcome]:
        """Report the packages that could not be read. A network error is raised, unless the run is offline."""
        if not (self._packages or self._environment.problems):
            yield Skipped(check=_UNAVAILABLE, reason=f"there is no package to check for {self._target_name}")
        for name, package in self._packages.items():
            if not self._is_worth_reading(name):
                continue
            failure = package.inventory
            if isinstance(failure, NetworkError):
                if not self._index.offline:
                    raise failure
                if package.is_checked:
                    outcome = self._not_checked("library-not-found", f"it was not read: {failure.message}")
                    yield replace(outcome, wheel=name)
            elif isinstance(failure, InputError):
                fix = failure.fix if self._is_on_disk and failure.fix else "use another version"
                outcome = error("archive-format", None, failure.message, subject=name, fix=fix)
                yield replace(outcome, wheel=name)

    def _not_checked(self, check: str, reason: str) -> CheckOutcome:
        """Return a skipped check. Offline with --gpu it is an error, since an OK would vouch for that GPU."""
        if self._gpus and self._index.offline and not self._is_on_disk:
            return error(check, None, reason, fix="run once without --offline")
        return Skipped(check=check, reason=reason)

    def _run_real_load(self, analyses: dict[str, PackageAnalysis]) -> list[CheckOutcome]:
        """With --load, load the packages and keep the results. Return an error if nothing could be loaded."""
        if not self._options.load:
            return []
        # Imported here because they bring in all of runtime/, which would add 60 ms to every run without --load.
        from tms_wheelkit.verify.environment.loading import load_environment
        from tms_wheelkit.verify.real_load import not_loaded_error, why_target_cannot_run

        reason = why_target_cannot_run(self._platform, self._environment.session)
        if reason:
            return [not_loaded_error(reason)]
        if any(package.is_checked and name not in analyses for name, package in self._packages.items()):
            return [not_loaded_error("a package could not be read")]
        to_load = {name: analysis for name, analysis in analyses.items() if self._is_worth_loading(name)}
        self._loads = load_environment(self._environment, to_load, self._options)
        return []

    def _package_outcomes(
        self, name: str, analysis: PackageAnalysis | None, problems: Sequence[RequirementProblem]
    ) -> list[CheckOutcome]:
        """Return all outcomes for one package. The files of a badly damaged one are not checked further."""
        outcomes = self._report_problems(problems) if problems else []
        damage = self._packages[name].damage if name in self._packages else ()
        outcomes += damage
        if analysis and not any(found.severity == "error" for found in damage):
            outcomes += self._check_files(analysis)
        return outcomes

    def _check_files(self, package: PackageAnalysis) -> list[CheckOutcome]:
        """Return the outcomes of a package's static checks and real load, each with a fix for its user."""
        outcomes = [*static_faults(package), *check_cpu_only(package), *self._check_file_conflicts(package)]
        load = self._loads.get(package.inventory.name)
        if load:
            outcomes = load.merge_with_static(package, outcomes)
        outcomes = join_system_libraries(package, outcomes)
        return [*with_advice(package, outcomes, self._fixes), *check_needs_compiler(package)]

    def _check_file_conflicts(self, package: PackageAnalysis) -> Iterator[CheckOutcome]:
        """Warn of code that another package overwrites. It is no error: many such pairs work, as OpenCV's do."""
        name = package.inventory.name
        if self._is_on_disk or not self._packages[name].is_checked:
            return
        rivals = set(self._packages_by_top_level.get(None, ()))
        for top_level in {member.installed_path.partition("/")[0] for member in package.inventory.members}:
            rivals.update(self._packages_by_top_level.get(top_level, ()))
        distributions = [self._packages[rival].distribution for rival in sorted(rivals - {name})]
        for outcome in conflicts_with(package, distributions):
            if isinstance(outcome, Skipped):
                yield outcome
            elif outcome.severity == "error":
                yield replace(outcome, severity="warning")

    @cached_property
    def _packages_by_top_level(self) -> dict[str | None, list[str]]:
        """The packages that write to each entry of site-packages. Those with an unknown file list are under None."""
        writers: dict[str | None, list[str]] = {}
        for name, package in self._packages.items():
            if not package.file:
                continue
            top_levels: Iterable[str | None]
            try:
                top_levels = self._index.layout(package.file).top_level_names
            except (NotCached, UnusableFile):
                top_levels = [None]
            for top_level in top_levels:
                writers.setdefault(top_level, []).append(name)
        return writers

    def _report_problems(self, problems: Sequence[RequirementProblem]) -> list[CheckOutcome]:
        """Return the outcomes for the resolver's problems with one package. The first problem decides their kind."""
        problem = problems[0]
        name = problem.name
        place = self._environment.place_of(problem.required_by or name)
        dependents = dict.fromkeys(each.required_by for each in problems if each.required_by)
        what = problem.requirement
        if dependents:
            what += f", which {join_names(dependents)} requires,"

        if problem.kind == "unknown":
            return [self._not_checked(_UNAVAILABLE, f"{what} was not looked up: {problem.detail}")]
        if problem.kind == "conflict":
            return [self._conflict_finding(each, None if each.required_by else place) for each in problems]
        if problem.kind == "unavailable" and self._is_on_disk:
            fix = f"pip install {shlex.quote(problem.requirement)}"
            return [error("dependency-missing", None, f"{what} is not installed", subject=name, fix=fix)]
        if problem.kind == "placeholder" and not problem.installs:
            real_name = catalogue.package_behind_placeholder(name)
            if real_name:
                message = f"{what} is a placeholder, with no library in it"
                return [error(_UNAVAILABLE, place, message, subject=name, fix=f"use {real_name}")]
        return [self._no_wheel_finding(problem, what, place)]

    def _conflict_finding(self, problem: RequirementProblem, place: str | None) -> Finding:
        """Return the error for requirements that no one version meets."""
        chosen = self._packages.get(problem.name)
        fix = "loosen one of the two"
        message = problem.detail
        if chosen and self._is_on_disk:
            message = f"{chosen.distribution.version} is installed, but {problem.detail}"
            fix = f"pip install {shlex.quote(problem.requirement)}, or a {problem.required_by} that takes this one"
        elif chosen and not problem.required_by:
            fix = f"use {problem.name}=={chosen.distribution.version}, which the others take"
        return error("dependency-conflict", place, message, subject=problem.name, fix=fix)

    def _no_wheel_finding(self, problem: RequirementProblem, what: str, place: str | None) -> Finding:
        """Return the finding for a requirement with no usable wheel. `what` names it in the message.

        It is a warning if pip would install the package anyway and it is likely to work, and an error otherwise.
        """
        name = problem.name
        version = self._intended_version(problem)
        files = self._index.listing(name).files(version) if version else []
        is_compiled = any(is_for_glibc(file) and has_platform_tag(file) for file in files)
        if problem.installs or (problem.kind == "source-only" and not is_compiled):
            fix: Fix = _ADD_MAKERS_INDEX if problem.installs else self._fixes.build_fix(name, version)
            return warning(
                _UNAVAILABLE, place, f"{what} was not read: {problem.detail}", subject=name, fix=fix
            )

        fix = "check its name, or add the index that has it with --extra-index-url"
        if self._index.listing(name).versions or self._fixes.is_on_index(name):
            fix = self._fixes.find_fix(name, version, needs_cuda=False)
        trouble = f"has no wheel for {self._target_name}"
        if problem.kind == "placeholder":
            trouble = "is a placeholder"
            if isinstance(fix, BuildFromSource):
                fix = f"{_ADD_MAKERS_INDEX}, or give the git+ URL of its repository"
        return error(_UNAVAILABLE, place, f"{what} {trouble}: {problem.detail}", subject=name, fix=fix)

    def _intended_version(self, problem: RequirementProblem) -> Version | None:
        """Return the version that an unmet requirement stands for: pip's pick, the newest that fits, or its pin."""
        if problem.file:
            return problem.file.version
        versions = self._index.listing(problem.name).versions
        specifier = Requirement(problem.requirement).specifier
        return max(specifier.filter(versions), default=pinned_version(specifier))

    def _table_row(
        self, name: str, analysis: PackageAnalysis | None, problems: Sequence[RequirementProblem]
    ) -> PackageSummary:
        """Return a package's row in the report's table of packages."""
        package = self._packages.get(name)
        dependents = {problem.required_by for problem in problems if problem.required_by}
        version = None
        if package:
            version = package.distribution.version
            dependents.update(package.distribution.required_by)
        elif not self._is_on_disk and problems[0].kind != "unknown":
            version = self._intended_version(problems[0])

        gpus = {}
        uses_cuda = False
        cuda_majors = []
        if analysis:
            grid = gpu_support(analysis.inventory, self._options, analysis)
            if grid:
                gpus = {f"sm_{sm}": grid[f"sm_{sm}"] for sm in self._gpus}
            uses_cuda = binaries_use_cuda(analysis.inventory) or any(check_needs_compiler(analysis))
            cuda_majors = sorted(analysis.majors)

        load = self._loads.get(name)
        is_pure = package is not None and package.has_binaries is False
        target = [self._platform.arch, f"Python {self._platform.python}", *map(describe_gpu, self._gpus)]
        return PackageSummary(
            name=name,
            label=self._label_prefix + name,
            version=str(version) if version else None,
            target=join_names(target, 9),
            read=bool(analysis) or is_pure,
            uses_cuda=uses_cuda,
            cuda=tuple(map(str, cuda_majors)),
            gpus=gpus,
            loaded=bool(load and load.loaded),
            loaded_on=tuple(load.device.gpus) if load else (),
            origin="index" if package and not self._is_on_disk else None,
            required_by=tuple(sorted(dependents)),
        )


def _make_report(outcomes: Sequence[CheckOutcome], packages: Sequence[PackageSummary]) -> Report:
    """Return the report for these outcomes, with one list of all the apt packages that their fixes name."""
    findings = tuple(outcome for outcome in outcomes if isinstance(outcome, Finding))
    apt_packages: set[str] = set()
    for found in findings:
        if isinstance(found.remedy, InstallSystemPackages):
            apt_packages.update(found.remedy.names)
    return Report(
        command="verify",
        packages=tuple(packages),
        system_packages=tuple(sorted(apt_packages)),
        findings=findings,
        skipped=tuple(dict.fromkeys(outcome for outcome in outcomes if isinstance(outcome, Skipped))),
    )
