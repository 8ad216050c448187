"""Helpers with which the checks create their findings."""

from dataclasses import replace
from functools import partial

from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.causes import Cause
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.remedies import Remedy, describe_remedy

RUN_REPAIR = "run tms-wheelkit repair"
BUILD_WITH_CUDA = (
    "turn CUDA on with the project's own switch (--env or -C), and see that its build finds nvcc"
)
CheckOutcome = Finding | Skipped  # what a check yields
Fix = str | Remedy  # advice in words for a person, or a remedy that a program can carry out


def finding(
    severity: Severity,
    check: str,
    file: InstalledFile | str | None,
    message: str,
    *,
    fix: Fix,
    subject: str | None = None,
    cause: Cause | None = None,
) -> Finding:
    """Create a finding. `message` continues a sentence that starts with the file's name."""
    name = file.label if isinstance(file, InstalledFile) else file
    found = Finding(
        check=check, severity=severity, file=name, subject=subject, message=message, fix="", cause=cause
    )
    return with_fix(found, fix)


def with_fix(found: Finding, fix: Fix) -> Finding:
    """Return a copy of a finding with another fix."""
    if isinstance(fix, str):
        return replace(found, fix=fix, remedy=None)
    return replace(found, fix=describe_remedy(fix), remedy=fix)


# `finding` with the severity filled in.
error = partial(finding, "error")
warning = partial(finding, "warning")
note = partial(finding, "note")


def dotted(release: tuple[int, ...]) -> str:
    """Format a version for a message, such as "12.8" for (12, 8)."""
    return ".".join(map(str, release))
