"""The names of all checks, and the code that applies --ignore and --strict to a report."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import PurePath

from tms_wheelkit.report.model import Finding, Report

# Each check also has an entry in docs/reference/.
FAMILIES = {
    "archive": (
        "archive-format",
        "record-mismatch",
        "file-missing",
        "wheel-size",
        "duplicate-library",
        "metadata-invalid",
        "not-executable",
        "debug-info",
    ),
    "tags": ("wrong-architecture", "platform-tag", "python-abi"),
    "loading": (
        "library-not-found",
        "system-library",
        "load-order",
        "search-path",
        "library-shadowed",
        "symbol-missing",
        "dlopen-name",
        "bundled-driver",
        "bundled-cuda",
        "second-runtime",
        "torch-abi",
    ),
    "elf": ("elf-malformed", "page-size", "executable-stack", "static-tls", "leaked-symbols", "text-order"),
    "dependencies": (
        "dependency-missing",
        "dependency-marker",
        "dependency-unavailable",
        "cuda-mismatch",
        "dependency-conflict",
        "file-conflict",
        "release-inconsistent",
        "release-incomplete",
        "release-regression",
    ),
    "gpu": ("gpu-unsupported", "ptx-too-new", "no-gpu-code", "needs-compiler"),
    "run": (
        "load-failed",
        "import-failed",
        "test-failed",
        "merged-member",
        "undeclared-import",
        "x86-translated",
        "unknown-check",
    ),
    "source": (
        "x86-header",
        "x86-intrinsic",
        "x86-assembly",
        "x86-flag",
        "char-signedness",
        "hard-coded-platform",
        "hard-coded-cuda-path",
        "gpu-list",
        "source-missing",
        "build-needs",
    ),
}
CHECKS = tuple(check for family in FAMILIES.values() for check in family)
_SEVERITY_ORDER = {"error": 0, "warning": 1, "note": 2}


def apply_ignore_and_strict(report: Report, ignore: Sequence[str], strict: bool) -> Report:
    """Return the report with --ignore and --strict applied, and its findings sorted with the worst first.

    Each item of `ignore` is `CHECK` or `CHECK:GLOB`.
    """
    findings = list(report.findings)
    rules = []
    for rule in ignore:
        check, _, glob = rule.partition(":")
        check = check.strip().lower()
        rules.append((check, glob.strip()))
        if check not in CHECKS:
            findings.append(_unknown_check_warning(check))

    kept = []
    ignored = list(report.ignored)
    for finding in sorted(dict.fromkeys(findings), key=lambda finding: _SEVERITY_ORDER[finding.severity]):
        if any(_matches_rule(finding, check, glob) for check, glob in rules):
            ignored.append(finding)
        else:
            kept.append(finding)
    return replace(report, findings=tuple(kept), ignored=tuple(ignored), strict=strict)


def _matches_rule(finding: Finding, check: str, glob: str) -> bool:
    """Return whether an --ignore rule covers the finding.

    The glob may match the finding's file, subject or wheel, either whole or by its base name.
    """
    if finding.check != check:
        return False
    if not glob:
        return True
    paths = [path for path in (finding.file, finding.subject, finding.wheel) if path]
    return any(fnmatchcase(path, glob) or fnmatchcase(PurePath(path).name, glob) for path in paths)


def _unknown_check_warning(check: str) -> Finding:
    """Return the warning that --ignore names a check which does not exist."""
    import difflib  # imported here, because only a mistyped --ignore needs it

    nearest = difflib.get_close_matches(check, CHECKS, n=1, cutoff=0)[0]
    return Finding(
        check="unknown-check",
        severity="warning",
        subject=check,
        message=f"--ignore names {check!r}, which is not a check",
        fix=f"did you mean {nearest}?",
    )
