"""The entry point. It finds the command, and turns every failure into a message and an exit code."""

import gc
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from tms_wheelkit import failures, progress
from tms_wheelkit.cli import commands
from tms_wheelkit.cli.output import FORMATS, TerminalListener, print_error, print_report
from tms_wheelkit.errors import SettingsError, WheelkitError
from tms_wheelkit.report.model import Report
from tms_wheelkit.settings.values import did_you_mean
from tms_wheelkit.version import __version__

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

COMMANDS = (
    "build", "repair", "verify", "show", "trace", "index", "scan", "doctor", "env", "matrix", "init", "cache",
)  # fmt: skip
_COMMANDS_THAT_READ_WHEELS = ("repair", "verify", "show", "trace", "index")
_EXAMPLES = """\b
Examples:
  tms-wheelkit build --arch aarch64 --cuda 13.0
  tms-wheelkit verify wheelhouse --gpu gh200

\b
Shell completion (or zsh_source, fish_source):
  eval "$(_TMS_WHEELKIT_COMPLETE=bash_source tms-wheelkit)"
"""


class _LazyGroup(click.Group):
    """The top-level command. It creates a subcommand only when that one is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Create and return the subcommand of this name, or None if there is none."""
        if cmd_name not in COMMANDS:
            return None
        create: Callable[[], click.Command] = getattr(commands, cmd_name)
        return create()

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the subcommand that `args` names. For an unknown one, raise an error that suggests the nearest."""
        if args[0] not in COMMANDS and not ctx.resilient_parsing:
            raise SettingsError(f"unknown command {args[0]!r}", fix=did_you_mean(args[0], COMMANDS))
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
    """Run a command line, and return the report that it printed, or its exit code if it printed none."""
    listener = TerminalListener()
    try:
        with progress.listening(listener):
            return cli.main(list(arguments), "tms-wheelkit", standalone_mode=False, obj=listener) or 0
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        return 2
    except click.Abort as abort:  # click wraps KeyboardInterrupt and EOFError in this
        error = as_wheelkit_error(abort.__cause__ or abort)
    except (Exception, KeyboardInterrupt) as raised:
        error = as_wheelkit_error(raised)
    report = Report(command=_command_name(arguments), error=error)
    try:
        print_report(report, _requested_format(arguments))
    except OSError:  # stdout is on a full disk
        print_error(error)
    return report


def _command_name(arguments: Sequence[str]) -> str:
    """Return the name of the command in the arguments, or an empty string."""
    return next((word for word in arguments if word in COMMANDS), "")


def as_wheelkit_error(raised: BaseException) -> WheelkitError:
    """Convert any exception, including click's, into an error with a cause and a next step."""
    if isinstance(raised, click.ClickException):
        context = getattr(raised, "ctx", None)
        where = context.command_path if context else "tms-wheelkit"
        return SettingsError(raised.format_message().rstrip("."), fix=f"see {where} --help")
    if isinstance(raised, click.Abort):
        return failures.as_wheelkit_error(KeyboardInterrupt())
    return failures.as_wheelkit_error(raised)


def _requested_format(arguments: Sequence[str]) -> str:
    """Find the value of --format without click, because scripts expect their format after a usage error too."""
    words = []
    for word in arguments:
        if word.startswith("--format="):
            words += word.split("=", 1)
        else:
            words.append(word)
    asked = [value.lower() for flag, value in pairwise(words) if flag == "--format"]
    return asked[-1] if asked and asked[-1] in FORMATS else "text"


class _TolerantPipe(io.FileIO):
    """An output file that discards data once its reader, such as `head`, has gone.

    The command then runs to its end and gives its real exit code.
    """

    _has_failed = False

    def write(self, data: "ReadableBuffer", /) -> int:
        """Write the data, or discard it once a write has failed. Raise the first error, unless it is a closed pipe."""
        try:
            if not self._has_failed:
                return super().write(data)
        except OSError as error:
            self._has_failed = True
            if not isinstance(error, BrokenPipeError):  # such as a full disk, which is reported once
                path = os.path.realpath(f"/dev/fd/{self.fileno()}")
                raise OSError(error.errno, error.strerror, path) from None
        return memoryview(data).nbytes


def _tolerant_stream(stream: TextIO | None) -> TextIO:
    """Wrap stdout or stderr so that a character it cannot encode, or a closed pipe, raises no error."""
    if stream is None:  # it was closed before the program started
        return Path(os.devnull).open("w", errors="backslashreplace")
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty():
        return stream
    pipe = io.BufferedWriter(_TolerantPipe(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


def _tune_for_reading_wheels() -> None:
    """Set the garbage collector and the thread switch interval for reading large wheels."""
    # A large wheel makes a million small objects and no cycles. Frequent collection would cost a tenth of the run.
    gc.set_threshold(200_000, 50, 100)
    # Threads that inflate and hash need the GIL between pieces, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0001)


def main() -> None:
    """Set the process up, run the command line in sys.argv, and exit."""
    if _command_name(sys.argv[1:]) in _COMMANDS_THAT_READ_WHEELS:
        _tune_for_reading_wheels()
    # A CI runner cancels with SIGTERM, which must clean up as Ctrl-C does.
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.stdout = _tolerant_stream(sys.stdout)
    sys.stderr = _tolerant_stream(sys.stderr)
    exit_code = run(sys.argv[1:])
    gc.freeze()  # saves a last collection of the whole heap at exit
    sys.exit(exit_code)
