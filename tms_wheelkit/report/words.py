"""Wording that every format shares."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tms_wheelkit.report.model import Finding, Report

# Control characters and direction overrides: a file name must not be able to redraw the terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def human_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.2f} GiB"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Iterable[str], most: int = 3) -> str:
    """`a, b, c and 4 more`."""
    listed = list(names)
    if len(listed) > most + 1:
        return f"{', '.join(listed[:most])} and {len(listed) - most:,} more"
    return ", ".join(listed[:-1]) + " and " + listed[-1] if len(listed) > 1 else "".join(listed)


def place(finding: Finding) -> str:
    return f"{finding.file}:{finding.line}" if finding.file and finding.line else finding.file or ""


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings that differ only in their place or, below errors, in their subject, together.

    The first of each group has a message that speaks for all.
    """
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        varies = (
            finding.subject and finding.severity != "error" and finding.message.count(finding.subject) == 1
        )
        wording = tuple(finding.message.split(finding.subject)) if varies else (finding.message,)
        groups.setdefault((finding.wheel, finding.check, finding.severity, finding.fix, wording), []).append(
            finding
        )
    for group in groups.values():
        if len({finding.message for finding in group}) > 1:
            subjects = some(dict.fromkeys(finding.subject or "" for finding in group), 4)
            group[0] = replace(group[0], message=group[0].message.replace(group[0].subject or "", subjects))
    return list(groups.values())


def places(group: Sequence[Finding]) -> list[str]:
    return [where for where in dict.fromkeys(map(place, group)) if where]


def verdict(report: Report) -> str:
    """Return a report's last line. Notes do not count, since a healthy wheel has them."""
    causes = [group[0].severity for group in by_cause(report.findings)]
    counts = [counted(causes.count(s), s) for s in ("error", "warning") if s in causes]
    if report.ignored:
        counts.append(f"{len(by_cause(report.ignored))} ignored")
    if unmade := {skipped.check for skipped in report.skipped}:
        counts.append(f"{counted(len(unmade), 'check')} not made in full")
    return ("OK" if report.ok else "FAILED") + (": " + ", ".join(counts) if counts else "")


def gpu_lines(gpus: Iterable[tuple[str, str]]) -> list[str]:
    """`native on sm_90, sm_100`, and so on for each kind of support that occurs."""
    labels = {
        "native": "native on",
        "jit": "by JIT on",
        "partial": "only in part on",
        "unsupported": "not on",
    }
    pairs = list(gpus)
    groups = {label: [gpu for gpu, support in pairs if support == kind] for kind, label in labels.items()}
    return [f"{label} {', '.join(names)}" for label, names in groups.items() if names]
