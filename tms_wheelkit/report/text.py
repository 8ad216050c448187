"""Text helpers that all output formats share: sizes, counts, lists, groups of findings and the verdict."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tms_wheelkit.report.model import Finding, Report

# Control characters and direction overrides: a file name must not be able to redraw the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_GPU_SUPPORT_LABELS = {
    "native": "native on",
    "jit": "by JIT on",
    "partial": "only in part on",
    "unsupported": "not on",
}

# Findings of one wheel that are printed as one. The first one's message describes them all.
FindingGroup = list[Finding]


def escape_control_characters(text: str) -> str:
    """Return the text with newlines and other control characters escaped, so that it is safe to print."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def human_size(size: float) -> str:
    """Format a number of bytes, as in `12.3 MiB`."""
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            decimals = 0 if unit == "B" or size >= 100 else 1
            return f"{size:.{decimals}f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Format a number with its noun, as in `1 file` or `1,200 files`."""
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number:,} {noun}"


def join_names(names: Iterable[str], most: int = 3) -> str:
    """Join names as `a, b and c`, and shorten a long list to `a, b, c and 4 more`."""
    listed = list(names)
    if len(listed) <= 1:
        return "".join(listed)
    if len(listed) > most + 1:  # "and 1 more" would be no shorter than the name
        return f"{', '.join(listed[:most])} and {len(listed) - most:,} more"
    return f"{', '.join(listed[:-1])} and {listed[-1]}"


def location(finding: Finding) -> str:
    """Return a finding's location as `file:line` or `file`, or an empty string if it has no file."""
    if finding.file and finding.line:
        return f"{finding.file}:{finding.line}"
    return finding.file or ""


def locations(group: Sequence[Finding]) -> list[str]:
    """Return the distinct locations of the findings that have one."""
    return list(dict.fromkeys(location(finding) for finding in group if finding.file))


def group_findings(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Group the findings that differ only in their file and line.

    Warnings and notes may also differ in their subject, such as a library. The first message is then rewritten to
    list all the subjects.
    """
    groups: dict[tuple[object, ...], FindingGroup] = {}
    for finding in findings:
        key = (finding.wheel, finding.check, finding.severity, finding.fix, _message_key(finding))
        groups.setdefault(key, []).append(finding)

    for group in groups.values():
        if len({finding.message for finding in group}) > 1:
            first = group[0]
            subjects = dict.fromkeys(finding.subject or "" for finding in group)
            message = first.message.replace(first.subject or "", join_names(subjects, most=4))
            group[0] = replace(first, message=message)
    return list(groups.values())


def _message_key(finding: Finding) -> tuple[str, ...]:
    """Return the parts of a finding's message that all findings in its group must share."""
    if finding.subject and finding.severity != "error" and finding.message.count(finding.subject) == 1:
        return tuple(finding.message.split(finding.subject))
    return (finding.message,)


def verdict(report: Report) -> str:
    """Return a report's last line, such as `FAILED: 2 errors, 1 warning`.

    Notes are not counted, because healthy wheels have them too.
    """
    severities = [group[0].severity for group in group_findings(report.findings)]
    counts = []
    for severity in ("error", "warning"):
        if severity in severities:
            counts.append(counted(severities.count(severity), severity))
    if report.ignored:
        counts.append(f"{len(group_findings(report.ignored))} ignored")
    if report.skipped:
        checks = {skipped.check for skipped in report.skipped}
        counts.append(f"{counted(len(checks), 'check')} not made in full")

    result = "OK" if report.ok else "FAILED"
    if counts:
        result += ": " + ", ".join(counts)
    return result


def gpu_support_lines(support_by_gpu: Mapping[str, str]) -> list[str]:
    """Return one line for each kind of GPU support that occurs, such as `native on sm_90, sm_100`."""
    lines = []
    for kind, label in _GPU_SUPPORT_LABELS.items():
        gpus = [gpu for gpu, support in support_by_gpu.items() if support == kind]
        if gpus:
            lines.append(f"{label} {', '.join(gpus)}")
    return lines
