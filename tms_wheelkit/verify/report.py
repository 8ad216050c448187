"""Run every check on one wheel, and collect the results in a report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import format_requirement
from tms_wheelkit.analysis.target import arch_of, arches_of, host_binaries, platform_tags, python_of
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.analysis.wheel_files import linked_cuda_majors
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import ARCHES, Arch, host_arch
from tms_wheelkit.report.model import Finding, Report, Skipped, WheelSummary
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import Session
from tms_wheelkit.verify.checks import archive, gpu
from tms_wheelkit.verify.checks.alternatives import adjust_for_alternatives
from tms_wheelkit.verify.checks.registry import check_archive, check_binaries, check_pure_wheel
from tms_wheelkit.verify.findings import CheckOutcome
from tms_wheelkit.wheel.inventory import Inventory


def wheel_report(inventory: Inventory, options: WheelOptions, session: Session) -> Report:
    """Run every check on one wheel. Return the report, to which --ignore and --strict are not yet applied."""

    def analyse_for(arches: Iterable[Arch]) -> list[WheelAnalysis]:
        """Return an analysis of the wheel for each of these architectures."""
        python = python_of(inventory, options.python)
        return [WheelAnalysis(inventory, Platform(arch, python), options, session) for arch in arches]

    analyses = analyse_for(arches_of(inventory))
    main_analysis = analyses[0] if analyses else None
    is_pure = platform_tags(inventory) == ["any"] and not any(host_binaries(inventory))

    outcomes = list(check_archive(inventory, options, for_author=True))
    outcomes += archive.check_wheel_size(inventory, options, main_analysis)
    if main_analysis or is_pure:
        outcomes += gpu.check_uses_cuda(inventory, options, main_analysis)
    else:
        outcomes += _skipped_for_other_platform(inventory, options)

    # The findings on the binaries are kept apart, since --load may disprove some of them.
    checked = [(wheel, adjust_for_alternatives(wheel, list(check_binaries(wheel)))) for wheel in analyses]
    if is_pure:
        outcomes += _check_on_each_architecture(analyse_for(options.arch or ARCHES), options)
        checked = [(wheel, []) for wheel in analyse_for(options.arch or [host_arch()])]

    loaded_files: list[str] = []
    loaded_gpus: list[str] = []
    for wheel, static_outcomes in checked:
        if options.load:
            # Imported here because it brings in all of `runtime`, which would slow down every run without --load.
            from tms_wheelkit.verify.real_load import load_for_real

            real = load_for_real(wheel)
            outcomes += real.merge_with_static(wheel, static_outcomes)
            loaded_files += real.loaded
            loaded_gpus += real.device.gpus
        else:
            outcomes += static_outcomes

    summary = replace(
        summarize(inventory, options, main_analysis),
        loaded=tuple(dict.fromkeys(loaded_files)),
        loaded_on=tuple(dict.fromkeys(loaded_gpus)),
    )
    outcomes = [replace(outcome, wheel=summary.path) for outcome in dict.fromkeys(outcomes)]
    return Report(
        command="verify",
        wheels=(summary,),
        findings=tuple(outcome for outcome in outcomes if isinstance(outcome, Finding)),
        skipped=tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped)),
    )


def summarize(
    inventory: Inventory, options: WheelOptions, wheel: WheelAnalysis | None = None
) -> WheelSummary:
    """Return the facts that a report shows about a wheel: its size, CUDA majors, requirements and GPUs."""
    return WheelSummary(
        path=str(inventory.path),
        sha256=inventory.sha256,
        size=inventory.size,
        arch=arch_of(inventory),
        cuda=tuple(map(str, sorted(linked_cuda_majors(inventory)))),
        requires=tuple(map(format_requirement, inventory.metadata.requires)),
        gpus=gpu.gpu_support(inventory, options, wheel),
        extras=wheel.needed_extras if wheel else (),
    )


def _check_on_each_architecture(
    analyses: Sequence[WheelAnalysis], options: WheelOptions
) -> Iterator[CheckOutcome]:
    """Check a pure wheel for several architectures. Without --arch, an error on only some of them becomes a warning."""
    outcomes_by_arch = [list(check_pure_wheel(wheel)) for wheel in analyses]
    subjects_by_arch = []
    for outcomes in outcomes_by_arch:
        subjects_by_arch.append({each.subject for each in outcomes if isinstance(each, Finding)})
    for outcomes in outcomes_by_arch:
        for outcome in outcomes:
            if isinstance(outcome, Finding) and outcome.severity == "error" and not options.arch:
                fails_everywhere = all(outcome.subject in subjects for subjects in subjects_by_arch)
                if not fails_everywhere:
                    outcome = replace(outcome, severity="warning")
            yield outcome


def _skipped_for_other_platform(inventory: Inventory, options: WheelOptions) -> Iterator[Skipped]:
    """Yield a notice for each check that cannot be made on a wheel for an unsupported platform."""
    checks = ["library-not-found"]
    if inventory.metadata.requires:
        checks.append("dependency-unavailable")
    if options.gpu:
        checks.append("gpu-unsupported")
    if options.load:
        checks.append("load-failed")
    reason = f"the tag {join_names(platform_tags(inventory))} is not for aarch64 or x86_64 with glibc"
    for check in checks:
        yield Skipped(check=check, reason=f"{reason}, so only the archive was checked")
