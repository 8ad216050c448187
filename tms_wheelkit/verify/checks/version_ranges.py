"""Whether every version that a requirement admits has the symbols that the wheel uses."""

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.bounds import open_bounds
from tms_wheelkit.analysis.requirements import name_of, spelled
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.torch import TORCH, admits_one_minor, torch_abi
from tms_wheelkit.index.selection import applies
from tms_wheelkit.report.model import Finding, Skipped
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.findings import RUN_REPAIR, Outcome, finding, warning


def lower_bounds(wheel: WheelAnalysis) -> Iterator[Outcome]:
    """pip keeps an old version that is installed already, so the oldest that is admitted has to work."""
    preloaded = {missing.step.name for missing in wheel.missing_libraries}
    for bound in open_bounds(wheel, wheel.resolved, wheel.own):
        if len(bound.versions) < 2:
            continue
        oldest, name = bound.versions[0], bound.distribution.name
        if (lacking := bound.lacking(oldest)) is None:
            yield Skipped(
                check="symbol-missing", reason=f"{name} {oldest}, the oldest admitted, could not be read"
            )
        elif lacking:
            library, symbol, user = lacking[0]
            is_promised = not bound.extra and any(
                c.operator in (">", ">=", "~=") for c in bound.requirement.specifier
            )
            yield finding(
                "error" if is_promised and library not in preloaded else "warning",
                "symbol-missing",
                user,
                f"needs {some((symbol for each, symbol, _ in lacking if each == library), 2)} from {library}, "
                f"which {name} {oldest} lacks, though the requirement admits it",
                subject=symbol,
                fix=f"require {spelled(Requirement(f'{name}{bound.raised()}'))}, or {RUN_REPAIR}",
            )


def torch_range(wheel: WheelAnalysis) -> Iterator[Finding]:
    """torch's C++ interface changes with each minor release."""
    if wheel.torch_abi != "c++":
        return
    users = [file for file, elf in wheel.own.items() if torch_abi([elf]) == "c++"]
    metadata, platform = wheel.inventory.metadata, wheel.platform
    asked = [r for r in metadata.requires if name_of(r) == TORCH and applies(r, platform, metadata.extras)]
    # Without its extras the wheel may not use torch at all, and then each of them has to be narrow.
    always = [r for r in asked if applies(r, platform)]
    through = [
        r
        for each in wheel.resolved.base.installed
        for r in each.requires
        if name_of(r) == TORCH and applies(r, platform)
    ]
    base = SpecifierSet(",".join(str(r.specifier) for r in (*always, *through)))
    wide = [r for r in always or asked if not admits_one_minor(base & r.specifier)]
    if wide or not (asked or admits_one_minor(base)):
        trouble = f"`{spelled(wide[0])}` admits others" if wide else "the wheel does not require torch"
        message = f"uses torch's C++ interface, which holds for one minor release, but {trouble}"
        fix = "require the minor release that it was built with, as in torch==2.11.*, or move to torch's stable ABI"
        yield from (warning("torch-abi", file, message, subject=TORCH, fix=fix) for file in users)


CHECKS = (lower_bounds, torch_range)
