"""Run every check on one wheel."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tms_wheelkit.analysis.cuda_use import has_device_code
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import spelled
from tms_wheelkit.analysis.target import arch_of, host_elves, platform_tags, python_of
from tms_wheelkit.analysis.wheel import WheelAnalysis, analyse, linked_majors
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.model import Finding, Report, Skipped, WheelSummary
from tms_wheelkit.report.words import some
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks import (
    archive,
    bundling,
    dependencies,
    elf,
    files,
    gpu,
    loading,
    metadata,
    python_symbols,
    symbols,
    tags,
    version_ranges,
)
from tms_wheelkit.verify.findings import Outcome
from tms_wheelkit.wheel.inventory import Inventory

_ON_ANY_WHEEL = (*archive.CHECKS, *metadata.CHECKS, *files.OF_ANY_WHEEL, *tags.OF_ANY_WHEEL)
_ON_THE_WHEEL_ALONE = (*tags.CHECKS, *elf.CHECKS, *gpu.CHECKS)
_WITH_REQUIREMENTS = (
    *loading.CHECKS,
    *bundling.CHECKS,
    *dependencies.CHECKS,
    *symbols.CHECKS,
    files.file_conflict,
    *version_ranges.CHECKS,
    *python_symbols.CHECKS,
)


def wheel_report(inventory: Inventory, options: WheelOptions, session: Session) -> Report:
    """A report on one wheel, before --ignore and --strict are applied."""
    outcomes: list[Outcome] = [found for check in _ON_ANY_WHEEL for found in check(inventory, options)]
    wheel = analyse(inventory, options, session)
    outcomes += archive.wheel_size(inventory, options, wheel)
    if wheel or _is_pure(inventory):
        outcomes += gpu.no_gpu_code(inventory, options, wheel)
    loaded: list[str] = []
    if wheel:
        outcomes += [found for check in (*_ON_THE_WHEEL_ALONE, *_WITH_REQUIREMENTS) for found in check(wheel)]
        if options.load:
            from tms_wheelkit.verify.real_load import load_for_real

            real = load_for_real(wheel)
            loaded, outcomes = real.loaded, outcomes + real.outcomes
    else:
        outcomes += _not_applicable(inventory, options)
        outcomes += _of_a_pure_wheel(inventory, options, session) if _is_pure(inventory) else []
    path = str(inventory.path)
    outcomes = [replace(outcome, wheel=path) for outcome in dict.fromkeys(outcomes)]
    return Report(
        command="verify",
        wheels=(summarize(inventory, options, loaded, wheel),),
        findings=tuple(outcome for outcome in outcomes if isinstance(outcome, Finding)),
        skipped=tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped)),
    )


def summarize(
    inventory: Inventory,
    options: WheelOptions,
    loaded: Iterable[str] = (),
    wheel: WheelAnalysis | None = None,
) -> WheelSummary:
    return WheelSummary(
        path=str(inventory.path),
        sha256=inventory.sha256,
        size=inventory.size,
        arch=arch_of(inventory),
        cuda=tuple(map(str, sorted(linked_majors(inventory)))),
        requires=tuple(map(spelled, inventory.metadata.requires)),
        gpus=gpu.gpu_grid(inventory, options, wheel),
        loaded=tuple(loaded),
    )


def _is_pure(inventory: Inventory) -> bool:
    return platform_tags(inventory) == ["any"] and not next(host_elves(inventory), None)


def _of_a_pure_wheel(inventory: Inventory, options: WheelOptions, session: Session) -> Iterator[Outcome]:
    """Its requirements are checked for each architecture. To fail on one that nobody named is a warning."""
    python = python_of(inventory, options.python)
    wheels = [
        WheelAnalysis(inventory, Platform(arch, python), options, session) for arch in options.arch or ARCHES
    ]
    checks = (*dependencies.OF_REQUIREMENTS_ALONE, files.file_conflict, *gpu.OF_DEVICE_CODE)
    each = [[found for check in checks for found in check(wheel)] for wheel in wheels]
    failing = [{f.subject for f in outcomes if isinstance(f, Finding)} for outcomes in each]
    for found in (found for outcomes in each for found in outcomes):
        if isinstance(found, Finding) and not options.arch and not all(found.subject in f for f in failing):
            yield replace(found, severity="warning") if found.severity == "error" else found
        else:
            yield found


def _not_applicable(inventory: Inventory, options: WheelOptions) -> Iterator[Skipped]:
    reason = f"the tag {some(platform_tags(inventory))} is not for aarch64 or x86_64 with glibc"
    if is_pure := _is_pure(inventory):
        reason = "the wheel has no binaries"
    left_out = {
        "library-not-found": not is_pure,
        "dependency-unavailable": not is_pure and inventory.metadata.requires,
        "gpu-unsupported": options.gpu and not (is_pure and has_device_code(inventory)),
        "load-failed": options.load,
    }
    for check in filter(left_out.get, left_out):
        yield Skipped(check=check, reason=reason if is_pure else f"{reason}, so only the archive was checked")
