"""Check the groups of files among which a package chooses. What counts is whether the group works."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from tms_wheelkit.analysis.alternatives import Alternatives
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.loader.distributions import package_of_any_version
from tms_wheelkit.report.causes import Cause, LacksLibrary, LacksSymbols, LoadFault
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.findings import CheckOutcome, dotted, finding


def _installed_torch(wheel: WheelAnalysis) -> Version | None:
    """Return the version of torch that is installed with the wheel, if any."""
    return next((each.version for each in wheel.resolved.distributions if each.name == TORCH), None)


def check_file_for_torch(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that a package with one file per torch version has one for the installed torch."""
    torch = _installed_torch(wheel)
    if not torch:
        return
    lacking = [group for group in wheel.groups.by_torch() if not group.for_torch(torch)]
    if not lacking:
        return
    group = next((each for each in lacking if each.is_needed), lacking[0])
    versions = [dotted(version) for version in sorted(set(group.torch_versions.values()))]
    yield finding(
        "error" if group.is_needed else "warning",
        "torch-abi",
        None,
        f"the package has files such as {group.files[-1].name} for torch {join_names(versions, 5)}, "
        f"and none for torch {torch}",
        subject=TORCH,
        fix=f"build one for torch {torch.major}.{torch.minor}, or require a torch that has one",
    )


def adjust_for_alternatives(wheel: WheelAnalysis, outcomes: Sequence[CheckOutcome]) -> list[CheckOutcome]:
    """Return the outcomes, with a new severity for each failure to load a file that has a substitute in the wheel."""
    faults = [each for each in outcomes if isinstance(each, Finding) and _stops_the_load(each)]
    failing = {fault.file for fault in faults}
    files = {file.label: file for file in wheel.own}
    adjusted: dict[CheckOutcome, Finding] = {}
    for fault in faults:
        if fault.file not in files:
            continue
        group = wheel.alternatives(files[fault.file])
        if group:
            adjusted[fault] = replace(fault, severity=_severity_in_group(wheel, fault, group, failing))
    return [adjusted.get(each, each) for each in outcomes]


def _stops_the_load(found: Finding) -> bool:
    """Return whether a finding says that its file cannot load."""
    is_preloaded = isinstance(found.cause, LacksLibrary) and found.cause.preloader
    return isinstance(found.cause, LoadFault) and found.severity != "note" and not is_preloaded


def _severity_in_group(
    wheel: WheelAnalysis, fault: Finding, group: Alternatives, failing: set[str | None]
) -> Severity:
    """Return how severe it is that one file fails to load, when the package picks only one file of its `group`.

    `failing` names all files that cannot load.
    """
    is_for_another_torch = _is_for_another_torch(fault.cause)
    torch = _installed_torch(wheel)
    if torch and group.torch_versions:
        if fault.file not in [file.label for file in group.for_torch(torch)]:
            return "note"
        return "error" if group.is_needed or is_for_another_torch else fault.severity

    if all(file.label in failing for file in group.files):
        return "error" if group.is_needed or is_for_another_torch else "warning"
    is_for_another_system = isinstance(fault.cause, LacksLibrary) and package_of_any_version(fault.cause.name)
    return "note" if is_for_another_system or is_for_another_torch else "warning"


def _is_for_another_torch(cause: Cause | None) -> bool:
    """Return whether a file fails for lack of one of torch's symbols or libraries."""
    return cause == LacksSymbols(TORCH) or (isinstance(cause, LacksLibrary) and is_torch_library(cause.name))


BINARY_CHECKS = (check_file_for_torch,)
