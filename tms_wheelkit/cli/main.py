"""The entry point: finds the command, and turns every failure into a message and an exit code."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from tms_wheelkit import failures, progress
from tms_wheelkit.cli.output import FORMATS, TerminalListener, print_error, print_report
from tms_wheelkit.errors import SettingsError, WheelkitError
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.values import suggest
from tms_wheelkit.version import __version__

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

COMMANDS = (
    "build", "repair", "verify", "show", "trace", "index", "scan", "doctor", "env", "matrix", "init", "cache",
)  # fmt: skip
_READING_WHEELS = ("repair", "verify", "show", "trace", "index")
_EXAMPLES = """\b
Examples:
  tms-wheelkit build --arch aarch64 --cuda 13.0
  tms-wheelkit verify wheelhouse --gpu gh200

\b
Shell completion (or zsh_source, fish_source):
  eval "$(_TMS_WHEELKIT_COMPLETE=bash_source tms-wheelkit)"
"""


class _LazyGroup(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        found: click.Command = getattr(importlib.import_module("tms_wheelkit.cli.commands"), cmd_name)()
        return found

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            raise SettingsError(f"unknown command {args[0]!r}", fix=suggest(args[0], COMMANDS))
        return super().resolve_command(ctx, args)


@click.group(
    cls=_LazyGroup,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="tms-wheelkit")
def cli() -> None:
    """Build, repair and verify small CUDA wheels for aarch64 and x86_64."""


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit code."""
    result = result_of(arguments)
    return result.exit_code if isinstance(result, Report) else result


def result_of(arguments: Sequence[str]) -> Report | int:
    """Run a command line. Returns the report that it printed, or the exit code if it printed none."""
    listener = TerminalListener()
    try:
        with progress.listening(listener):
            return cli.main(list(arguments), "tms-wheelkit", standalone_mode=False, obj=listener) or 0
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        return 2
    except (Exception, KeyboardInterrupt) as raised:
        cause = raised.__cause__ or raised if isinstance(raised, click.Abort) else raised
    error = explained(cause)
    report = Report(command=_command_in(arguments), error=error)
    try:
        print_report(report, _format_asked_for(arguments))
    except OSError:  # stdout is on a full disk
        print_error(error)
    return report


def _command_in(arguments: Sequence[str]) -> str:
    return next((word for word in arguments if word in COMMANDS), "")


def explained(raised: BaseException) -> WheelkitError:
    """Return any exception, click's too, as an error with a cause and a next step."""
    if isinstance(raised, click.ClickException):
        context = getattr(raised, "ctx", None)
        where = context.command_path if context else "tms-wheelkit"
        return SettingsError(raised.format_message().rstrip("."), fix=f"see {where} --help")
    return failures.explained(KeyboardInterrupt() if isinstance(raised, click.Abort) else raised)


def _format_asked_for(arguments: Sequence[str]) -> str:
    """Read by hand, since scripts expect their format even when the flags do not parse."""
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith("--format=") else [word])
    ]
    asked = [value.lower() for flag, value in pairwise(words) if flag == "--format"]
    return asked[-1] if asked and asked[-1] in FORMATS else "text"


class _Pipe(io.FileIO):
    """Drops what its reader, such as `head`, no longer takes. The work goes on, and the exit code stays true."""

    _has_failed = False

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            if not self._has_failed:
                return super().write(data)
        except OSError as error:
            self._has_failed = True
            if not isinstance(error, BrokenPipeError):  # a full disk is told of, once
                raise OSError(
                    error.errno, error.strerror, os.path.realpath(f"/dev/fd/{self.fileno()}")
                ) from None
        return memoryview(data).nbytes


def _unfailing(stream: TextIO | None) -> TextIO:
    """A standard stream that neither an odd character nor a reader who has left can fail."""
    if stream is None:  # closed before we started
        return Path(os.devnull).open("w", errors="backslashreplace")
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty():
        return stream
    pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def _tune_for_reading_wheels() -> None:
    # A large wheel makes a million small objects and no cycles; collecting often costs a tenth of the run.
    gc.set_threshold(200_000, 50, 100)
    # Threads that inflate and hash need the GIL between pieces, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0001)


def main() -> None:
    if _command_in(sys.argv[1:]) in _READING_WHEELS:
        _tune_for_reading_wheels()
    # A CI runner cancels with SIGTERM, which must clean up as Ctrl-C does.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    sys.stdout, sys.stderr = _unfailing(sys.stdout), _unfailing(sys.stderr)
    exit_code = run(sys.argv[1:])
    gc.freeze()  # or Python would search the whole heap once more as it ends
    sys.exit(exit_code)
