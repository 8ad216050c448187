"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from tms_wheelkit.cli.output import paint
from tms_wheelkit.progress import Advance, Listener
from tms_wheelkit.report.words import human_size, one_line

if TYPE_CHECKING:
    from rich.progress import Progress


class TerminalListener(Listener):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bars: Progress | None = None

    def step(self, text: str) -> None:
        self._say(f"{paint('==>', 'note')} {one_line(text)}")

    def output(self, line: str) -> None:
        # The bar keeps a CI runner from reading a line of the log as a command to itself.
        self._say(paint(f"  | {one_line(click.unstyle(line))}", "dim"))

    def _say(self, text: str) -> None:
        with self._lock:
            if self._bars:
                self._bars.console.print(click.unstyle(text), markup=False, highlight=False)
            else:
                click.echo(text, err=True)

    @contextmanager
    def transfer(self, label: str, total: int | None) -> Iterator[Advance]:
        if not sys.stderr.isatty():
            self._say(f"    downloading {one_line(label)}" + (f" ({human_size(total)})" if total else ""))
            yield lambda size: None
            return
        with self._lock:
            bars = self._bars = self._bars or _started_bars()
            task = bars.add_task(one_line(label), total=total)
        try:
            yield lambda size: bars.advance(task, size)
        finally:
            with self._lock:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()
                    self._bars = None


def _started_bars() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    bars = Progress(
        TextColumn("    {task.description:.48}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TransferSpeedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bars.start()
    return bars
