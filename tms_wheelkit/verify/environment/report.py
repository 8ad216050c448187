"""The report on an environment: each package's faults, worded for its user, and each with its fix."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.version import Version

from tms_wheelkit.analysis.bundled_libraries import packages_with
from tms_wheelkit.analysis.cuda_use import has_device_code, holds_cuda
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import can_supply
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import current_number, describe
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.errors import InputError, NetworkError
from tms_wheelkit.index.model import IndexFile, Problem
from tms_wheelkit.index.selection import applies
from tms_wheelkit.report.model import Finding, Package, Report, Skipped
from tms_wheelkit.report.words import some
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks.dependencies import overlaps
from tms_wheelkit.verify.checks.files import file_conflict
from tms_wheelkit.verify.checks.gpu import gpu_grid
from tms_wheelkit.verify.environment.cpu_only import cpu_only, sibling_to_read
from tms_wheelkit.verify.environment.faults import faults_of
from tms_wheelkit.verify.environment.fixes import Fixes
from tms_wheelkit.verify.environment.model import Environment, Installed, PackageAnalysis
from tms_wheelkit.verify.findings import Outcome, error, finding
from tms_wheelkit.verify.published import announce_download, has_platform_tag, is_for_glibc
from tms_wheelkit.wheel.inventory import Inventory

_UNAVAILABLE = "dependency-unavailable"
_FIXES = {
    "load-order": "import that first",
    "file-conflict": "keep one of the two packages",
    "no-gpu-code": "if you need its GPU support, name your GPU with --gpu to look for a version that has it",
    "page-size": "it loads where `getconf PAGESIZE` prints 4096; elsewhere it must be built again",
    "executable-stack": "on such a system, install it from tms-wheelkit repair --clear-execstack",
}


def _report(outcomes: Sequence[Outcome], packages: Sequence[Package] = ()) -> Report:
    return Report(
        command="verify",
        packages=tuple(packages),
        findings=tuple(each for each in outcomes if isinstance(each, Finding)),
        skipped=tuple(dict.fromkeys(each for each in outcomes if isinstance(each, Skipped))),
    )


def _cuda_extras(package: PackageAnalysis) -> list[str]:
    """Those that would install the NVIDIA libraries which it misses."""
    metadata, platform = package.inventory.metadata, package.platform
    wanted = [
        each
        for missing in package.missing_libraries
        for each in packages_with(package, missing.step.name)[:1]
    ]
    lines = [line for line in metadata.requires if any(can_supply(line, each) for each in wanted)]
    optional = [line for line in lines if not applies(line, platform)]
    return sorted(
        {
            extra
            for line in optional
            for extra in [e for e in metadata.extras if applies(line, platform, [e])][:1]
        }
    )


class Reporter:
    def __init__(
        self,
        environment: Environment,
        options: WheelOptions,
        session: Session,
        *,
        is_on_disk: bool = False,
        is_one_of_several: bool = False,
    ) -> None:
        self._environment, self._options, self._index = environment, options, environment.session.index
        self._platform, self._is_on_disk = environment.platform, is_on_disk
        self._fixes = Fixes(environment, options, session)
        self._where = f"{self._platform.arch} and Python {self._platform.python}"
        # As a directory, so that the package's name alone still matches in --ignore.
        self._prefix = f"{self._platform.arch}-{self._platform.python}/" if is_one_of_several else ""
        self._gpus = sorted({current_number(gpu.sm) for gpu in options.gpu})

    def report(self, known: Sequence[Outcome]) -> Report:
        """`known` has what the caller has found out."""
        packages, analyses = self._environment.packages, self._analyses()
        outcomes = [*known, *self._shared_paths(), *self._not_read()]
        kernels = [name for name, each in analyses.items() if has_device_code(each.inventory)]
        if kernels and not self._gpus:
            reason = f"the GPU code of {some(kernels)} was not checked: name your GPU with --gpu"
            outcomes.append(Skipped(check="gpu-unsupported", reason=reason))
        problems: dict[str, list[Problem]] = {}
        for problem in self._environment.problems:
            problems.setdefault(problem.name, []).append(problem)
        # The fix for torch decides those of its extensions.
        names = sorted({*packages, *problems}, key=lambda name: (name != TORCH, name))
        for name in names:
            own = [*self._of_problems(problems[name])] if name in problems else []
            damage = packages[name].damage if name in packages else ()
            own += damage or (self._of_package(analyses[name]) if name in analyses else [])
            outcomes += (replace(each, wheel=name) for each in own)
        rows = [self._row(name, analyses.get(name), problems.get(name, ())) for name in sorted(names)]
        return _report(
            [replace(each, wheel=each.wheel and self._prefix + each.wheel) for each in outcomes], rows
        )

    def _analyses(self) -> dict[str, PackageAnalysis]:
        checked = {
            name: package for name, package in self._environment.packages.items() if package.is_checked
        }
        announce_download(
            filter(None, (package.file for package in checked.values())), self._index, "to read them"
        )
        inventories = {
            name: each.inventory for name, each in checked.items() if isinstance(each.inventory, Inventory)
        }
        with suppress(NetworkError):  # each package's own check says so
            siblings = [sibling_to_read(each, self._platform, self._index) for each in inventories.values()]
            announce_download(
                filter(None, siblings), self._index, "for the other architecture, to find CPU builds"
            )
        return {name: self._environment.analysis(each, self._options) for name, each in inventories.items()}

    def _not_read(self) -> Iterator[Outcome]:
        packages = self._environment.packages
        if not (packages or self._environment.problems):
            yield Skipped(check=_UNAVAILABLE, reason=f"there is no package to check for {self._where}")
        if nvidia := [
            name for name, package in packages.items() if package.is_nvidias and package.has_binaries
        ]:
            reason = f"the GPU code of NVIDIA's own packages was not read: {some(nvidia, 2)}"
            yield Skipped(check="gpu-unsupported", reason=reason)
        for name, package in packages.items():
            failure = package.inventory if package.is_checked else None
            if isinstance(failure, NetworkError):
                if not self._index.offline:
                    raise failure
                reason = f"it was not read: {failure.message}"
                yield Skipped(check="library-not-found", wheel=name, reason=reason)
            elif isinstance(failure, InputError):
                fix = failure.fix if self._is_on_disk and failure.fix else "use another version"
                yield replace(
                    error("archive-format", None, failure.message, subject=name, fix=fix), wheel=name
                )

    def _shared_paths(self) -> Iterator[Finding]:
        for (first, second), path in overlaps(self._environment.resolution).items():
            askers = {
                each: self._environment.packages[each].distribution.required_by for each in (first, second)
            }
            both = " and ".join(f"{name} (for {some(by)})" if by else name for name, by in askers.items())
            message = f"{both} both write {path}, and the last to be installed wins"
            fix = "choose packages of one CUDA major"
            yield replace(error("cuda-mismatch", None, message, subject=second, fix=fix), wheel=first)

    def _of_package(self, package: PackageAnalysis) -> list[Outcome]:
        outcomes = [*faults_of(package), *cpu_only(package)]
        if not self._is_on_disk:
            # Many such pairs work, as OpenCV's two do.
            outcomes += (
                replace(each, severity="warning") if isinstance(each, Finding) else each
                for each in file_conflict(package)
                if isinstance(each, Skipped) or each.severity == "error"
            )
        findings = [each for each in outcomes if isinstance(each, Finding)]
        errors = [each for each in findings if each.severity == "error" and not self._own_fix(package, each)]
        replacement = ""
        if errors:
            needs_cuda = holds_cuda(package.inventory) or any(each.check == "no-gpu-code" for each in errors)
            replacement = self._fixes.of(
                package.inventory.name, package.inventory.version, needs_cuda=needs_cuda
            )
        usual = "it matters only if you use that part of the package"
        return [
            replace(
                each,
                fix=replacement
                if each in errors
                else self._own_fix(package, each) or _FIXES.get(each.check, usual),
            )
            if isinstance(each, Finding)
            else each
            for each in outcomes
        ]

    def _own_fix(self, package: PackageAnalysis, found: Finding) -> str | None:
        """Where no other version of the package would help."""
        library = found.subject or ""
        if found.subject == "driver":
            return "install a newer driver, or choose packages for an older CUDA"
        if found.check != "library-not-found" or package.tree.named(library):
            return None
        if is_torch_library(library):
            return "use a torch with CUDA" if TORCH in self._environment.packages else "add torch"
        if catalogue.is_nvidia(library):
            own = "install that CUDA on the machine, and pass --exclude 'libcu*,libnv*,libnccl*'"
            extras = _cuda_extras(package)
            return f"install {package.inventory.name}[{','.join(extras)}]; or {own}" if extras else own
        if found.severity == "error":
            return f"install it on the machine, and pass --exclude {library}"
        return "if you use that part of the package, install the library on the machine"

    def _of_problems(self, problems: Sequence[Problem]) -> Iterator[Outcome]:
        """All concern one package."""
        problem = problems[0]
        name, place = (
            problem.name,
            None if problem.required_by else self._environment.places.get(problem.name),
        )
        askers = some(dict.fromkeys(each.required_by for each in problems if each.required_by))
        what = problem.requirement + (f", which {askers} requires," if askers else "")
        if problem.kind == "unknown":
            yield Skipped(check=_UNAVAILABLE, reason=f"{what} was not looked up: {problem.detail}")
        elif problem.kind == "conflict":
            yield from (self._conflict(each, place) for each in problems)
        elif self._is_on_disk and problem.kind == "unavailable":
            fix = f"pip install '{problem.requirement}'"
            yield error("dependency-missing", None, f"{what} is not installed", subject=name, fix=fix)
        elif problem.kind == "placeholder" and not problem.installs and (real := catalogue.real_name(name)):
            message = f"{what} is a placeholder, with no library in it"
            yield error(_UNAVAILABLE, place, message, subject=name, fix=f"use {real}")
        else:
            yield from self._without_wheel(problem, what, place)

    def _conflict(self, problem: Problem, place: str | None) -> Finding:
        there = self._environment.packages.get(problem.name)
        fix = "loosen one of the two"
        message = problem.detail
        if there and self._is_on_disk:
            message = f"{there.distribution.version} is installed, but {problem.detail}"
            fix = f"pip install '{problem.requirement}', or a {problem.required_by} that takes this one"
        elif there and not problem.required_by:
            fix = f"use {problem.name}=={there.distribution.version}, which the others take"
        return error("dependency-conflict", place, message, subject=problem.name, fix=fix)

    def _without_wheel(self, problem: Problem, what: str, place: str | None) -> Iterator[Outcome]:
        name, version = problem.name, self._version_meant(problem)
        files: Sequence[IndexFile] = self._index.listing(name).files(version) if version else ()
        is_compiled = any(is_for_glibc(file) and has_platform_tag(file) for file in files)
        if problem.installs or (problem.kind == "source-only" and not is_compiled):
            fix = "if it has GPU code, " + self._fixes.build_command(name, version)
            fix = "add its maker's index with --extra-index-url" if problem.installs else fix
            yield finding(
                "warning",
                _UNAVAILABLE,
                place,
                f"{what} was not read: {problem.detail}",
                subject=name,
                fix=fix,
            )
            return
        trouble = "is a placeholder" if problem.kind == "placeholder" else f"has no wheel for {self._where}"
        fix = "check its name, or add the index that has it with --extra-index-url"
        if self._index.listing(name).versions or self._fixes.knows(name):
            fix = self._fixes.of(name, version, needs_cuda=False)
        yield error(_UNAVAILABLE, place, f"{what} {trouble}: {problem.detail}", subject=name, fix=fix)

    def _version_meant(self, problem: Problem) -> Version | None:
        versions = self._index.listing(problem.name).versions
        return max(Requirement(problem.requirement).specifier.filter(versions), default=None)

    def _row(self, name: str, analysis: PackageAnalysis | None, problems: Sequence[Problem]) -> Package:
        package: Installed | None = self._environment.packages.get(name)
        version = package.distribution.version if package else None
        if not package and not self._is_on_disk and problems[0].kind != "unknown":
            version = self._version_meant(problems[0])
        grid = gpu_grid(analysis.inventory, self._options, analysis) if analysis else {}
        uses_cuda = bool(analysis and holds_cuda(analysis.inventory))
        return Package(
            name=name,
            label=self._prefix + name,
            version=str(version) if version else None,
            target=some(
                [self._platform.arch, f"Python {self._platform.python}", *map(describe, self._gpus)], 9
            ),
            read=bool(analysis) or bool(package and package.has_binaries is False),
            uses_cuda=uses_cuda,
            cuda=tuple(map(str, sorted(analysis.majors))) if analysis else (),
            gpus={f"sm_{sm}": grid[f"sm_{sm}"] for sm in self._gpus if grid},
        )
