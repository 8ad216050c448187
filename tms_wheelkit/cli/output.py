"""Print results to stdout, and progress and errors to stderr. Colour is used only on a terminal."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from tms_wheelkit import progress
from tms_wheelkit.cli.compile_count import CompileCount
from tms_wheelkit.errors import BuildError, WheelkitError
from tms_wheelkit.progress import Advance, Listener
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.render import render_github, render_markdown, render_text
from tms_wheelkit.report.text import escape_control_characters, human_size

if TYPE_CHECKING:
    from rich.progress import Progress

FORMATS = ("text", "json", "github", "markdown")
_LONG_MESSAGE = 100
_SECONDS_BEFORE_THE_CLOCK = 2
_ERASE_LINE = "\r\x1b[K"
_WRAP_OFF = "\x1b[?7l"
_WRAP_ON = "\x1b[?7h"
_STYLES: dict[str, dict[str, Any]] = {
    "error": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow", "bold": True},
    "note": {"fg": "cyan"},
    "ok": {"fg": "green", "bold": True},
    "title": {"bold": True},
    "dim": {"dim": True},
}


def paint(text: str, role: str) -> str:
    """Colour the text for its role, such as "error". click.echo removes the colour if it is not on a terminal."""
    return text if os.environ.get("NO_COLOR") else click.style(text, **_STYLES[role])


def print_result(text: str | bytes) -> None:
    """End the progress display, and print a command's result to stdout."""
    progress.finished()
    click.echo(text)


def print_json(document: object) -> None:
    print_result(json.dumps(document, indent=2))


def print_error(error: WheelkitError) -> None:
    """Print an error and its fix to stderr."""
    lines = [escape_control_characters(line) for line in error.message.split("\n")]
    # A fix is easy to miss at the end of a long compiler error, so there it gets a line of its own.
    is_long = isinstance(error, BuildError) and len(error.message) > _LONG_MESSAGE
    if error.fix and len(lines) == 1 and not is_long:
        lines[0] += f"; {escape_control_characters(error.fix)}"
    elif error.fix:
        lines.append(f"{paint('fix:', 'title')} {escape_control_characters(error.fix)}")
    click.echo(f"{paint('error:', 'error')} " + "\n".join(lines), err=True)


def print_report(report: Report, output_format: str) -> None:
    """Print a report to stdout in the given format, and its error, if any, to stderr."""
    progress.finished()
    if output_format == "json":
        print_json(report.to_dict())
    elif output_format == "github":
        click.echo(render_github(report))
    elif output_format == "markdown":
        click.echo(render_markdown(report))
    else:
        text = render_text(report, paint)
        if text:
            click.echo(text)
    if report.error:
        print_error(report.error)


class TerminalListener(Listener):
    """Show progress on stderr: steps, download bars, and the build's log or one status line in its place."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bars: Progress | None = None
        self._status_is_drawn = False
        self.count = CompileCount()
        self._can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.shows_log = not self._can_redraw
        self._status = ""  # shown in place of the log
        self._step_began: float | None = None
        self._clock = threading.Thread(target=self._run_clock, daemon=True)

    def step(self, text: str) -> None:
        """Print the heading of a new step, and restart the running time and the count of compiled files."""
        self.count = CompileCount()
        self._status = ""
        self._step_began = time.monotonic()
        self._print_line(f"{paint('==>', 'note')} {escape_control_characters(text)}")
        with self._lock:
            if self._can_redraw and not self._clock.is_alive():
                self._clock.start()

    def finished(self) -> None:
        self._step_began = None
        self._set_status("")

    def _run_clock(self) -> None:
        """Redraw the status line twice a second, so that the running time advances."""
        while True:
            time.sleep(0.5)
            self._redraw()

    def output(self, line: str) -> None:
        """Print a line of the build's log, or else show it or the count of compiled files in the status line."""
        line = escape_control_characters(click.unstyle(line))
        now = time.monotonic()
        self.count.read(line, now)
        if self.shows_log:
            # The | prefix stops a CI runner from taking a line of the log for a workflow command.
            self._print_line(paint(f"  | {line}", "dim"))
        elif self.count.is_under_way:
            self._set_status(self.count.with_time_left(now))
        elif line.strip():
            self._set_status(line.strip())

    def output_ended(self) -> None:
        self._set_status("")

    def _set_status(self, status: str) -> None:
        """Set the status line's text and draw it."""
        self._status = status
        self._redraw()

    def _redraw(self) -> None:
        """Draw the status line. It starts with the step's running time once that passes a few seconds."""
        with self._lock:
            began, text = self._step_began, self._status
            seconds = int(time.monotonic() - began) if began and self._can_redraw else 0
            if seconds >= _SECONDS_BEFORE_THE_CLOCK:
                text = f"{seconds // 60}:{seconds % 60:02}  {text}".rstrip()
            self._replace_last_line("" if self._bars else text)

    def _replace_last_line(self, text: str) -> None:
        """Replace the terminal's last line with the text, which may be empty."""
        if text or self._status_is_drawn:
            # Wrapping is turned off, or a long line would become two and only the second could be erased.
            line = f"{_WRAP_OFF}    {paint(text[:500], 'dim')}{_WRAP_ON}" if text else ""
            click.echo(f"{_ERASE_LINE}{line}", err=True, nl=False)
        self._status_is_drawn = bool(text)

    def _print_line(self, text: str) -> None:
        """Print a line that stays on the screen, above the status line and any download bars."""
        with self._lock:
            self._replace_last_line("")
            if self._bars:
                self._bars.console.print(click.unstyle(text), markup=False, highlight=False)
            else:
                click.echo(text, err=True)

    @contextmanager
    def transfer(self, label: str, total: int | None) -> Iterator[Advance]:
        """Show a download as a bar, or as one line if there is no terminal. Yield a function that adds bytes to it."""
        if not sys.stderr.isatty():
            size_note = f" ({human_size(total)})" if total else ""
            self._print_line(f"    downloading {escape_control_characters(label)}{size_note}")
            yield lambda size: None
            return
        with self._lock:
            self._replace_last_line("")
            if not self._bars:
                self._bars = _start_download_bars()
            bars = self._bars
            task = bars.add_task(escape_control_characters(label), total=total)
        try:
            yield lambda size: bars.advance(task, size)
        finally:
            with self._lock:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()
                    self._bars = None


def _start_download_bars() -> "Progress":
    """Start and return a display for download bars, which disappears when it is stopped."""
    # rich is slow to import, and only a download on a terminal needs it.
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        DownloadColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TransferSpeedColumn,
    )

    bars = Progress(
        TextColumn("    {task.description:.48}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bars.start()
    return bars
