"""Check that every version which a requirement admits has the symbols that the wheel uses."""

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.bounds import open_requirements
from tms_wheelkit.analysis.requirements import format_requirement, requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.torch import TORCH, allows_one_minor_only, torch_abi
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.report.model import Finding, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.findings import RUN_REPAIR, CheckOutcome, finding, warning


def check_lower_bounds(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Check that the oldest version which each requirement admits has the symbols that the wheel uses.

    That version matters because pip keeps an old version that is already installed.
    """
    not_found = {missing.step.name for missing in wheel.missing_libraries}
    for bound in open_requirements(wheel, wheel.resolved, wheel.own):
        if len(bound.versions) < 2:
            continue
        name = bound.distribution.name
        oldest = bound.versions[0]
        lacking = bound.missing_symbols(oldest)
        if lacking is None:
            yield Skipped(
                check="symbol-missing", reason=f"{name} {oldest}, the oldest admitted, could not be read"
            )
        elif lacking:
            library, _, user = lacking[0]
            symbols = [symbol for each, symbol, _ in lacking if each == library]
            has_lower_bound = any(
                clause.operator in (">", ">=", "~=") for clause in bound.requirement.specifier
            )
            is_sure = has_lower_bound and not bound.extra and library not in not_found
            raised = Requirement(f"{name}{bound.raised_specifier()}")
            yield finding(
                "error" if is_sure else "warning",
                "symbol-missing",
                user,
                f"needs {join_names(symbols, 2)} from {library}, "
                f"which {name} {oldest} lacks, though the requirement admits it",
                subject=symbols[0],
                fix=f"require {format_requirement(raised)}, or {RUN_REPAIR}",
            )


def check_torch_range(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that a wheel which uses torch's C++ interface admits only one minor release, since each changes it."""
    if wheel.torch_abi != "c++":
        return
    metadata = wheel.inventory.metadata
    platform = wheel.platform
    direct = [
        each
        for each in metadata.requires
        if requirement_name(each) == TORCH and marker_applies(each, platform, metadata.extras)
    ]
    without_extras = [each for each in direct if marker_applies(each, platform)]
    indirect = []
    for distribution in wheel.resolved.base.installed:
        indirect += [
            each
            for each in distribution.requires
            if requirement_name(each) == TORCH and marker_applies(each, platform)
        ]
    always = SpecifierSet(",".join(str(each.specifier) for each in without_extras + indirect))

    # If only extras require torch, then each of them has to be narrow.
    too_wide = [
        each for each in without_extras or direct if not allows_one_minor_only(always & each.specifier)
    ]
    if too_wide:
        trouble = f"`{format_requirement(too_wide[0])}` admits others"
    elif not direct and not allows_one_minor_only(always):
        trouble = "the wheel does not require torch"
    else:
        return
    message = f"uses torch's C++ interface, which holds for one minor release, but {trouble}"
    fix = (
        "require the minor release that it was built with, as in torch==2.11.*, or move to torch's stable ABI"
    )
    for file, elf in wheel.own.items():
        if torch_abi([elf]) == "c++":
            yield warning("torch-abi", file, message, subject=TORCH, fix=fix)


BINARY_CHECKS = (check_lower_bounds, check_torch_range)
