"""Check that Requires-Dist can be installed, and that it provides what the binaries need."""

import re
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from tms_wheelkit.analysis.bundled_libraries import nvidia_packages_with
from tms_wheelkit.analysis.cuda_use import majors_by_ptx
from tms_wheelkit.analysis.requirements import (
    NO_EXTRA,
    asks_for_package,
    installed_cuda_majors,
    installs_anyway,
    is_cuda_requirement,
    requirement_name,
)
from tms_wheelkit.analysis.target import arch_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import LOWEST_DRIVER
from tms_wheelkit.index.model import Platform, RequirementProblem, Resolution, ResolvedPackage
from tms_wheelkit.index.selection import is_pinned, marker_applies
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.causes import LacksLibrary, NeedsOtherCuda, OldDriver
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.findings import RUN_REPAIR, CheckOutcome, error, finding, warning


def check_missing_requirements(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Name the NVIDIA package that the wheel should require for each missing library.

    The finding is an error only if the missing library is one.
    """
    unusable = {problem.name for _, problem in wheel.resolved.problems()}
    supplied = wheel.majors & installed_cuda_majors(wheel.resolved.distributions).keys()
    majors_by_root = {load.root: wheel.majors_of(load) for load in wheel.loads if load.missing}
    for missing in wheel.missing_libraries:
        name = missing.step.name
        if missing.verdict != "fatal" and supplied and supplied.isdisjoint(majors_by_root[missing.load.root]):
            continue  # the file is an alternative for users of another CUDA, who install that themselves
        packages = nvidia_packages_with(wheel, name)
        if not packages or wheel.tree.named(name) or missing.verdict == "unknown":
            continue
        severity: Severity = "error" if missing.verdict == "fatal" else "warning"
        hidden = hidden_requirement(wheel, packages)
        if hidden:
            yield marker_finding(severity, wheel, hidden, name)
        elif not any(package.name in unusable for package in packages):
            yield finding(
                severity,
                "dependency-missing",
                missing.file,
                f"needs {name}, but the wheel does not require {packages[0].name}",
                subject=name,
                fix=RUN_REPAIR,
                cause=LacksLibrary(name, missing.preloader),
            )


def hidden_requirement(
    wheel: WheelAnalysis, packages: Sequence[catalogue.NvidiaPackage]
) -> Requirement | None:
    """Return a requirement on one of these packages whose marker wrongly leaves out the wheel's platform."""
    platform = wheel.platform
    metadata = wheel.inventory.metadata
    other_platforms = [Platform(arch, platform.python) for arch in ARCHES if arch != platform.arch]
    for package in packages:
        on_package = [each for each in metadata.requires if asks_for_package(each, package)]
        hidden = [each for each in on_package if not marker_applies(each, platform, metadata.extras)]
        are_all_hidden = len(hidden) == len(on_package)
        for requirement in hidden:
            # A marker that means Linux or ARM but never holds, such as sys_platform == "Linux", is a mistake.
            if are_all_hidden and re.search(r"(?i)linux|arm64|aarch64", str(requirement.marker)):
                return requirement
            if any(marker_applies(requirement, other, metadata.extras) for other in other_platforms):
                return requirement
    return None


def marker_finding(severity: Severity, wheel: WheelAnalysis, hidden: Requirement, library: str) -> Finding:
    """Create the finding for a requirement whose marker hides it on a platform where its library is needed."""
    message = f"the marker of `{hidden}` hides it on {wheel.platform.arch}, where {library} is needed"
    fix = 'write platform_system == "Linux"'
    if library in wheel.needed_names:
        fix += f", or {RUN_REPAIR}"
    return finding(severity, "dependency-marker", None, message, subject=requirement_name(hidden), fix=fix)


def check_requirements_install(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Check that every requirement has a wheel for the platform, and that they can be installed together."""
    for extra, problem in wheel.resolved.problems():
        what = f"`{problem.requirement}`"
        if problem.required_by:
            what += f", which {problem.required_by} requires,"
        if extra:
            what += f" (extra {extra})"
        if problem.kind == "unknown":
            yield Skipped(
                check="dependency-unavailable", reason=f"{what} was not looked up: {problem.detail}"
            )
            continue
        severity: Severity = "warning" if extra or installs_anyway(problem) else "error"
        check = "dependency-conflict" if problem.kind == "conflict" else "dependency-unavailable"
        trouble, fix = _describe_problem(wheel, problem)
        yield finding(
            severity, check, None, f"{what} {trouble}: {problem.detail}", subject=problem.name, fix=fix
        )


def check_unsure_indexes(wheel: WheelAnalysis) -> Iterator[Skipped]:
    """Report the requirements for which uv's choice of index depends on an extra, a group or a marker."""
    required = {distribution.name for distribution in wheel.resolved.distributions}
    names = sorted(required & wheel.index.sources.unsure_pins)
    if names:
        reason = (
            f"{join_names(names)} may come from another index: [tool.uv.sources] chooses it by a condition"
        )
        yield Skipped(check="dependency-unavailable", reason=reason)


def _describe_problem(wheel: WheelAnalysis, problem: RequirementProblem) -> tuple[str, str]:
    """Return what is wrong with a requirement that the resolver could not use, and the fix."""
    target = f"{wheel.platform.arch} and Python {wheel.platform.python}"
    if problem.kind == "conflict":
        fix = "widen the range, or build with the CUDA version that the other requirement pins"
        return "cannot be installed with the other requirements", fix
    if problem.kind == "placeholder" and not problem.installs:
        fix = "require a real release, or pass the index that has one"
        real = catalogue.package_behind_placeholder(problem.name)
        if real:
            fix = f"require {real}, or {RUN_REPAIR}" if arch_of(wheel.inventory) else f"require {real}"
        return "gives no library", fix
    if installs_anyway(problem):
        return "installs only by running an sdist", f"make sure that it builds on {target}"
    fix = "change the requirement, give it a marker, or pass the index that has it with --extra-index-url"
    return f"has no wheel for {target}", fix


def check_mixed_cuda_majors(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn of a file that loads libraries of several CUDA majors.

    Each binary that no other loads is checked by itself, since a wheel may hold files for several majors and pick
    one at run time.
    """
    for load in wheel.loads:
        majors = wheel.majors_of(load)
        if len(majors) > 1:
            message = f"mixes libraries of CUDA {join_names(map(str, sorted(majors)))} in one process"
            yield warning(
                "cuda-mismatch", load.root, message, fix="build all of its parts with one CUDA major"
            )


def check_required_cuda_major(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Report a library that is missing because the requirements install another CUDA major than the file needs."""
    supplied = installed_cuda_majors(wheel.resolved.distributions)
    for missing in wheel.missing_libraries:
        needed = catalogue.cuda_major_of(missing.step.name)
        if not needed:
            continue
        other = _other_major_installed(wheel, missing.step.name, supplied)
        if not other:
            continue
        major, distribution = other
        requirers = {each.name for each in wheel.resolved.requirers(distribution)}
        requirements = [each for each in wheel.resolved.applicable() if requirement_name(each) in requirers]
        # With a loose requirement such as `torch`, users pick their own CUDA.
        is_chosen_by_wheel = any(
            is_cuda_requirement(each) or is_pinned(each.specifier) for each in requirements
        )
        indirect = [requirement_name(each) for each in requirements if not is_cuda_requirement(each)]
        if indirect:
            source = indirect[0]
            fix = f"require a {source} that is built for CUDA {needed}"
        else:
            source = distribution.name
            fix = RUN_REPAIR
        yield finding(
            "error" if missing.verdict == "fatal" or is_chosen_by_wheel else "warning",
            "cuda-mismatch",
            missing.file,
            f"is built for CUDA {needed}, but the requirements install CUDA {major}, through {source}",
            subject=source,
            fix=f"{fix}, or build with --cuda {major}",
            cause=NeedsOtherCuda(missing.step.name),
        )


def _other_major_installed(
    wheel: WheelAnalysis, library: str, supplied: dict[int, ResolvedPackage]
) -> tuple[int, ResolvedPackage] | None:
    """Return the CUDA major and the package that the requirements install in place of a library.

    That is the library's own package for another major, or else any package of a CUDA that the wheel does not use.
    """
    if not wheel.tree.named(library):
        components = {package.component for package in catalogue.packages_for_library(library)}
        for distribution in wheel.resolved.base.installed:
            package = catalogue.package_named(distribution.name)
            if not package or package.component not in components:
                continue
            if package.cuda_major and package.cuda_major not in wheel.majors:
                return package.cuda_major, distribution
    if supplied and wheel.majors.isdisjoint(supplied):
        return min(supplied.items())
    return None


def check_overlapping_packages(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that no two required NVIDIA packages install the same file, as NCCL's cu12 and cu13 builds do."""
    in_base = overlapping_packages(wheel.resolved.base)
    for extra, resolution in wheel.resolved.by_extra.items():
        for (first, second), path in overlapping_packages(resolution).items():
            if extra == NO_EXTRA or (first, second) not in in_base:
                when = f" with extra {extra}" if extra else ""
                yield finding(
                    "warning" if extra else "error",
                    "cuda-mismatch",
                    None,
                    f"{first} and {second} are both installed{when}, and both write {path}",
                    subject=path,
                    fix="require packages of one CUDA major only",
                )


def overlapping_packages(resolution: Resolution) -> dict[tuple[str, str], str]:
    """Map each pair of NVIDIA packages that install a library at the same path to one such path."""
    owner_by_path: dict[str, str] = {}
    found: dict[tuple[str, str], str] = {}
    for distribution in sorted(resolution.installed, key=lambda distribution: distribution.name):
        if not catalogue.package_named(distribution.name):
            continue
        for path in sorted(distribution.libraries):
            owner = owner_by_path.setdefault(path, distribution.name)
            if owner != distribution.name:
                found.setdefault((owner, distribution.name), path)
    return found


def check_driver_version(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Check that the driver of --driver-cuda supports the wheel's CUDA major."""
    driver = wheel.options.driver_cuda
    if not driver:
        return
    # nvcc links the runtime statically by default, and then only the PTX tells the major.
    majors = wheel.majors or majors_by_ptx(wheel.inventory)
    if None in majors:
        if driver.major < max(LOWEST_DRIVER):
            reason = "neither a linked library nor PTX tells which CUDA major the wheel needs of the driver"
            yield Skipped(check="cuda-mismatch", reason=reason)
        return
    major = min(filter(None, majors), default=0)
    if major > driver.major:
        branch = f" ({LOWEST_DRIVER[major]} or later)" if major in LOWEST_DRIVER else ""
        message = (
            f"the wheel needs a driver for CUDA {major}{branch}, and the users' driver supports {driver}"
        )
        fix = f"build with --cuda {driver.major}"
        yield error("cuda-mismatch", None, message, subject="driver", fix=fix, cause=OldDriver())


# These look only at the requirements, so they apply to pure wheels too.
REQUIREMENT_CHECKS = (check_requirements_install, check_unsure_indexes, check_overlapping_packages)
BINARY_CHECKS = (
    check_missing_requirements,
    check_mixed_cuda_majors,
    check_required_cuda_major,
    *REQUIREMENT_CHECKS,
    check_driver_version,
)
