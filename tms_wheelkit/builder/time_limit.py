"""End a run at --time-limit as Ctrl-C would, and hold both off while results are saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tms_wheelkit.errors import SettingsError

# The run is stopped this long before the limit, to leave time for ending the compilers and saving their results.
_SECONDS_TO_STOP = 30


class TimeIsUp(KeyboardInterrupt):
    """Raised at the time limit. It is a KeyboardInterrupt, so the same clean-up runs."""


def _on_alarm(*_: object) -> None:
    """Cancel the timer, and raise TimeIsUp."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    raise TimeIsUp


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeIsUp inside the block, shortly before `seconds` have passed. None means no limit."""
    if seconds is None:
        yield
        return
    if not _is_main_thread() or not hasattr(signal, "setitimer"):
        raise SettingsError(
            "a time limit works only on Linux and macOS, and in a program's main thread",
            fix="leave --time-limit out",
        )
    with ExitStack() as restore:
        previous = signal.signal(signal.SIGALRM, _on_alarm)
        restore.callback(signal.signal, signal.SIGALRM, previous)
        restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        delay = seconds - min(_SECONDS_TO_STOP, seconds / 10)
        # The alarm repeats every second, in case `uninterrupted` swallows it.
        signal.setitimer(signal.ITIMER_REAL, delay, 1)
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore Ctrl-C, the time limit, and every other signal that is handled like them, inside the block.

    An impatient user presses Ctrl-C twice, and a CI runner follows SIGINT with SIGTERM.
    """
    with ExitStack() as restore:
        if _is_main_thread():
            for number in signal.valid_signals():
                if signal.getsignal(number) in (signal.default_int_handler, _on_alarm):
                    # Not SIG_IGN, because Linux does not repeat an alarm that was ignored.
                    previous = signal.signal(number, lambda *_: None)
                    restore.callback(signal.signal, number, previous)
        yield


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
