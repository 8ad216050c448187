"""Whether Requires-Dist brings what the binaries need."""

from collections.abc import Iterator

from packaging.requirements import Requirement

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import LOWEST_DRIVER
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.providers.model import Platform, Problem, Provider, Providers
from tms_wheelkit.providers.selection import applies, is_pinned
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.case import RUN_REPAIR, Case, Outcome, error, finding, warning
from tms_wheelkit.verify.checks.bundling import packages_with
from tms_wheelkit.verify.subject import Subject
from tms_wheelkit.verify.supply import NO_EXTRA, can_supply, installs_anyway, is_cuda_requirement, name_of


def hidden_requirement(subject: Subject, package: catalogue.Package) -> Requirement | None:
    """A requirement for the package that holds on the other processor, but not on this one."""
    platform, extras = subject.platform, subject.inventory.metadata.extras
    others = [Platform(arch, platform.python) for arch in ARCHES if arch != platform.arch]
    for requirement in subject.inventory.metadata.requires:
        hidden = not applies(requirement, platform, extras) and any(
            applies(requirement, o, extras) for o in others
        )
        if hidden and can_supply(requirement, package):
            return requirement
    return None


def supplied_majors(providers: list[Provider]) -> dict[int, Provider]:
    packages = ((catalogue.package_named(provider.name), provider) for provider in reversed(providers))
    return {package.cuda_major: provider for package, provider in packages if package and package.cuda_major}


def missing_requirements(case: Case) -> Iterator[Finding]:
    """These explain a library that is not found, and are errors only when that is."""
    unusable = {problem.name for _, problem in case.supply.problems()}
    supplied = case.majors & supplied_majors(case.supply.providers).keys()
    for leftover in case.leftovers:
        name = leftover.step.name
        if leftover.verdict != "fatal" and supplied and supplied.isdisjoint(case.majors_of(leftover.load)):
            continue  # an alternative for users of another CUDA, who bring their own
        packages = packages_with(case, name)
        if not packages or case.tree.named(name) or leftover.verdict == "unknown":
            continue
        severity: Severity = "error" if leftover.verdict == "fatal" else "warning"
        if hidden := next(filter(None, (hidden_requirement(case, package) for package in packages)), None):
            message = f"the marker of `{hidden}` hides it on {case.platform.arch}, where {name} is needed"
            fix = f'write platform_system == "Linux", or {RUN_REPAIR}'
            yield finding(severity, "dependency-marker", None, message, subject=name_of(hidden), fix=fix)
        elif not any(package.name in unusable for package in packages):
            message = f"needs {name}, but the wheel does not require {packages[0].name}"
            yield finding(
                severity, "dependency-missing", leftover.file, message, subject=name, fix=RUN_REPAIR
            )


def unusable_requirements(case: Case) -> Iterator[Outcome]:
    for extra, problem in case.supply.problems():
        what = f"`{problem.requirement}`" + (
            f", which {problem.required_by} requires," if problem.required_by else ""
        )
        what += f" (extra {extra})" if extra else ""
        if problem.kind == "unknown":
            yield Skipped(
                check="dependency-unavailable", reason=f"{what} was not looked up: {problem.detail}"
            )
            continue
        check, trouble, fix = _explain(case, problem)
        severity: Severity = "warning" if extra or installs_anyway(problem) else "error"
        yield finding(
            severity, check, None, f"{what} {trouble}: {problem.detail}", subject=problem.name, fix=fix
        )


def _explain(case: Case, problem: Problem) -> tuple[str, str, str]:
    where = f"{case.platform.arch} and Python {case.platform.python}"
    if problem.kind == "conflict":
        fix = "widen the range, or build with the CUDA version that the other requirement pins"
        return "dependency-conflict", "cannot be installed with the other requirements", fix
    if problem.kind == "placeholder" and not problem.installs:
        real = catalogue.real_name(problem.name)
        fix = (
            f"require {real}, or {RUN_REPAIR}"
            if real
            else "require a real release, or pass the index that has one"
        )
        return "dependency-unavailable", "gives no library", fix
    fix = "change the requirement, give it a marker, or pass the index that has it with --extra-index-url"
    return "dependency-unavailable", f"has no wheel for {where}", fix


def cuda_majors_differ(case: Case) -> Iterator[Finding]:
    """Judged per root: a wheel may hold libraries for several majors and pick one at run time."""
    supplied = supplied_majors(case.supply.providers)
    for load in case.loads:
        if len(majors := case.majors_of(load)) > 1:
            message = f"mixes libraries of CUDA {some(map(str, sorted(majors)))} in one process"
            yield warning(
                "cuda-mismatch", load.root, message, fix="build all of its parts with one CUDA major"
            )
    if not supplied or not case.majors.isdisjoint(supplied):
        return
    major, provider = min(supplied.items())
    for leftover in case.leftovers:
        if needed := catalogue.cuda_major_of(leftover.step.name):
            yield finding(
                "error" if leftover.verdict == "fatal" or _is_fixed(case, provider) else "warning",
                "cuda-mismatch",
                leftover.file,
                f"is built for CUDA {needed}, but the requirements install CUDA {major} ({provider.name})",
                subject=provider.name,
                fix=f"{RUN_REPAIR}, or build with --cuda {major}",
            )


def _is_fixed(case: Case, provider: Provider) -> bool:
    """Whether the author chose this CUDA. Under a loose `torch`, users pick their own."""
    by_name = {each.name: each for each in case.supply.base.installed}
    reasons = [provider.name]
    for name in reasons:
        reasons += [parent for parent in by_name.get(name, provider).required_by if parent not in reasons]
    chosen = (r for r in case.supply.in_force() if is_cuda_requirement(r) or is_pinned(r.specifier))
    return any(name_of(requirement) in reasons for requirement in chosen)


def shared_paths(case: Case) -> Iterator[Finding]:
    """The cu12 and cu13 builds of NCCL and cuDNN install the same files, and the last one wins."""
    in_base = _overlaps(case.supply.base)
    for extra, providers in case.supply.by_extra.items():
        for (first, second), path in _overlaps(providers).items():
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


def _overlaps(providers: Providers) -> dict[tuple[str, str], str]:
    writer: dict[str, str] = {}
    overlaps: dict[tuple[str, str], str] = {}
    for provider in sorted(providers.installed, key=lambda provider: provider.name):
        for path in sorted(provider.libraries) if catalogue.package_named(provider.name) else ():
            if writer.setdefault(path, provider.name) != provider.name:
                overlaps.setdefault((writer[path], provider.name), path)
    return overlaps


def driver_too_old(case: Case) -> Iterator[Finding]:
    driver = case.settings.driver_cuda
    if driver and case.majors and (major := min(case.majors)) > driver.major:
        branch = f" ({LOWEST_DRIVER[major]} or later)" if major in LOWEST_DRIVER else ""
        message = f"the wheel needs a driver for CUDA {major}{branch}, and the users' supports {driver}"
        yield error("cuda-mismatch", None, message, subject="driver", fix=f"build with --cuda {driver.major}")


CHECKS = (missing_requirements, unusable_requirements, cuda_majors_differ, shared_paths, driver_too_old)
