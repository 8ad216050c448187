"""A report as Markdown, for job summaries and pull requests."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from tms_wheelkit.report.model import Report
from tms_wheelkit.report.text import change_lines
from tms_wheelkit.report.words import by_cause, gpu_lines, human_size, one_line, places, some, verdict


def escape(text: str) -> str:
    """Text that renders as itself, in a paragraph or a table cell."""
    lines = (
        re.sub(r"[\\`*_\[\]|~#$!@:]|(?<=www)\.", r"\\\g<0>", one_line(line)) for line in text.split("\n")
    )
    return "<br>".join(line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") for line in lines)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of plain-text cells; empty if there are no rows."""
    body = [[escape(cell) for cell in row] for row in rows]
    lines = [[escape(heading) for heading in headings], ["---"] * len(headings), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if body else ""


def render_markdown(report: Report) -> str:
    return "\n\n".join(filter(None, _parts(report)))


def _name(wheel: str | None) -> str:
    return PurePath(wheel).name if wheel else ""


def _parts(report: Report) -> Iterator[str]:
    yield f"## tms-wheelkit {report.command}: {verdict(report)}"
    if report.error:
        yield f"**Error:** {escape(str(report.error))}"
    yield table(["Would build"], [[line] for line in report.plan])
    yield table(
        ["Wheel", "Size", "Requires", "Runs"],
        [
            [
                w.path,
                human_size(w.size) if w.size else "",
                "\n".join(w.requires),
                "\n".join(gpu_lines(w.gpus.items())),
            ]
            for w in report.wheels
        ],
    )
    yield table(
        ["Severity", "Check", "Where", "Finding", "Fix"],
        [
            [
                f.severity,
                f.check,
                "\n".join(filter(None, [_name(f.wheel), some(places(group))])),
                f.message,
                f.fix,
            ]
            for group in by_cause(report.findings)
            for f in group[:1]
        ],
    )
    yield table(
        ["Wheel", "Change"], [[_name(w.path), line] for w in report.wheels for line in change_lines(w)]
    )
    yield table(["Skipped", "Wheel", "Reason"], [[s.check, _name(s.wheel), s.reason] for s in report.skipped])
