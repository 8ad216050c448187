"""A report as GitHub Actions annotations."""

from collections.abc import Iterator
from pathlib import PurePath

from tms_wheelkit.report.model import Report
from tms_wheelkit.report.words import by_cause, one_line, places, some, verdict

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


def annotation(severity: str, message: str, **properties: object) -> str:
    """One workflow command. Escaping keeps a user's text from ending it or starting another."""

    def escaped(text: str) -> str:
        lines = map(one_line, text.replace("%", "%25").replace("\r", "%0D").split("\n"))
        return "%0A".join(lines)

    given = {name: str(value) for name, value in properties.items() if value is not None}
    listed = ",".join(f"{n}={escaped(v).replace(':', '%3A').replace(',', '%2C')}" for n, v in given.items())
    return f"::{_LEVELS[severity]} {listed}::{escaped(message)}"


def render_github(report: Report) -> str:
    return "\n".join([*_annotations(report), verdict(report)])


def _annotations(report: Report) -> Iterator[str]:
    for group in by_cause(report.findings):
        first = group[0]
        text = f"{first.message}\nFix: {first.fix}"
        if first.wheel:  # its members are not files of the repository, so they go in the text
            where = ": ".join(filter(None, [PurePath(first.wheel).name, some(places(group))]))
            yield annotation(first.severity, f"{where}: {text}", title=first.check)
        else:
            yield from (annotation(f.severity, text, file=f.file, line=f.line, title=f.check) for f in group)
    for skipped in report.skipped:
        where = f"{PurePath(skipped.wheel).name}: " if skipped.wheel else ""
        yield annotation("note", where + skipped.reason, title=f"{skipped.check} skipped")
    if report.error:
        yield annotation("error", str(report.error), title=f"tms-wheelkit {report.command}")
