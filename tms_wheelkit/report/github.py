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
    # A wheel's members are not files of the repository, so their names go in the text.
    for group in by_cause(finding for finding in report.findings if finding.wheel):
        first = group[0]
        where = ": ".join(filter(None, [PurePath(first.wheel or "").name, some(places(group))]))
        yield annotation(first.severity, f"{where}: {first.message}\nFix: {first.fix}", title=first.check)
    for found in report.findings:
        if not found.wheel:
            text = f"{found.message}\nFix: {found.fix}"
            yield annotation(found.severity, text, file=found.file, line=found.line, title=found.check)
    for skipped in report.skipped:
        where = f"{PurePath(skipped.wheel).name}: " if skipped.wheel else ""
        yield annotation("note", where + skipped.reason, title=f"{skipped.check} skipped")
    if report.error:
        yield annotation("error", str(report.error), title=f"tms-wheelkit {report.command}")
