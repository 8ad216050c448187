"""The steps of action.yml: `python -m tms_wheelkit.cli.action cache|run`. Not a command for users."""

import io
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import click

from tms_wheelkit.ci import action
from tms_wheelkit.cli import main
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.render import escape, render_github, render_markdown, render_text


def name_cache(inputs: action.Inputs) -> int:
    action.set_outputs({"paths": action.cache_paths(), "prefix": action.cache_prefix(inputs)})
    if inputs["command"] == "build":
        action.set_outputs(
            {"compiled-path": action.compiled_path(), "compiled-prefix": action.compiled_prefix(inputs)}
        )
    return 0


def run(inputs: action.Inputs) -> int:
    os.environ.update(inputs.variables())
    with _commands_stopped():
        exit_code, printed = _call(inputs.arguments())
        if inputs["command"] == "matrix" and not exit_code:
            click.echo(printed)
            action.set_outputs({"matrix": printed.strip()})
            return 0
        report = action.parse_report(printed)
        click.echo(render_text(report, lambda text, role: text))
        action.write_summary(_summary(report, inputs))
    click.echo(render_github(report))
    saved = Path(tempfile.mkdtemp(prefix="tms-wheelkit-", dir=os.environ["RUNNER_TEMP"]), "report.json")
    saved.write_text(printed, "utf-8")
    wheels = "\n".join(action.passed_wheels(report))
    action.set_outputs({"wheels": wheels, "report": str(saved), "cache-key": action.cache_key(inputs)})
    action.set_outputs({"compiled-key": action.compiled_key(inputs)})
    return exit_code


def _call(arguments: Sequence[str]) -> tuple[int, str]:
    with redirect_stdout(io.StringIO()) as printed:
        return main.run(arguments), printed.getvalue()


@contextmanager
def _commands_stopped() -> Iterator[None]:
    """A line of a build's log, or a file's name, must not be taken for a command to the runner."""
    token = os.urandom(16).hex()
    click.echo(f"::stop-commands::{token}")
    try:
        yield
    finally:
        click.echo(f"::{token}::")


def _summary(report: Report, inputs: action.Inputs) -> Iterator[str]:
    yield render_markdown(report)
    wheels = [Path(wheel.path) for wheel in report.wheels if Path(wheel.path).is_file()]
    for wheel in wheels:
        exit_code, details = _call(inputs.show_arguments(str(wheel)))
        yield f"{escape(wheel.name)} could not be shown." if exit_code else details


def _step(name: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return {"cache": name_cache, "run": run}[name](action.Inputs.from_environment())
    except (Exception, KeyboardInterrupt) as raised:
        report = Report(command="action", error=main.explained(raised))
    click.echo(render_github(report))
    action.write_summary([render_markdown(report)])
    return report.exit_code


if __name__ == "__main__":
    sys.exit(_step(sys.argv[1]))
