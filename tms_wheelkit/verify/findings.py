"""The short forms in which the checks answer."""

from dataclasses import replace
from functools import partial

from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.causes import Cause
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.remedies import Remedy, in_words

RUN_REPAIR = "run tms-wheelkit repair"
BUILD_WITH_CUDA = (
    "turn CUDA on with the project's own switch (--env or -C), and see that its build finds nvcc"
)
Outcome = Finding | Skipped
Fix = str | Remedy  # text is advice that only a person can follow


def finding(
    severity: Severity,
    check: str,
    file: File | str | None,
    message: str,
    *,
    fix: Fix,
    subject: str | None = None,
    cause: Cause | None = None,
) -> Finding:
    name = file.label if isinstance(file, File) else file
    found = Finding(
        check=check, severity=severity, file=name, subject=subject, message=message, fix="", cause=cause
    )
    return with_fix(found, fix)


def with_fix(found: Finding, fix: Fix) -> Finding:
    if isinstance(fix, str):
        return replace(found, fix=fix, remedy=None)
    return replace(found, fix=in_words(fix), remedy=fix)


error = partial(finding, "error")
warning = partial(finding, "warning")
note = partial(finding, "note")
