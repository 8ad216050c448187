"""Results go to stdout and errors to stderr, in colour only on a terminal."""

import json
import os
from typing import Any

import click

from tms_wheelkit.errors import WheelkitError
from tms_wheelkit.report.github import render_github
from tms_wheelkit.report.markdown import render_markdown
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.text import render_text
from tms_wheelkit.report.words import one_line

FORMATS = ("text", "json", "github", "markdown")
_STYLES: dict[str, dict[str, Any]] = {
    "error": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow", "bold": True},
    "note": {"fg": "cyan"},
    "ok": {"fg": "green", "bold": True},
    "title": {"bold": True},
    "dim": {"dim": True},
}


def paint(text: str, role: str) -> str:
    """click.echo takes the colour out again when the stream is not a terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, **_STYLES[role])


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_error(error: WheelkitError) -> None:
    lines = [one_line(line) for line in error.message.split("\n")]
    if error.fix and len(lines) == 1:
        lines[0] += f"; {one_line(error.fix)}"
    elif error.fix:
        lines.append(f"{paint('fix:', 'title')} {one_line(error.fix)}")
    click.echo(f"{paint('error:', 'error')} " + "\n".join(lines), err=True)


def print_report(report: Report, output_format: str) -> None:
    if output_format == "json":
        print_json(report.to_dict())
    elif output_format == "github":
        click.echo(render_github(report))
    elif output_format == "markdown":
        click.echo(render_markdown(report))
    elif text := render_text(report, paint):
        click.echo(text)
    if report.error:
        print_error(report.error)
