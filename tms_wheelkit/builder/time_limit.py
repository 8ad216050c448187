"""--time-limit ends a run as Ctrl-C does, and `uninterrupted` holds both off while results are saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tms_wheelkit.errors import SettingsError

# For ending the compilers and saving their results.
_SECONDS_TO_STOP = 30


class TimeIsUp(KeyboardInterrupt):
    """Of this kind so that all that cleans up after Ctrl-C does so for it too."""


def _stop(*_: object) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    raise TimeIsUp


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    if seconds is None:
        yield
        return
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        raise SettingsError(
            "a time limit works only on Linux and macOS, and in a program's main thread",
            fix="leave --time-limit out",
        )
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, _stop))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        # It rings each second until it is heard.
        signal.setitimer(signal.ITIMER_REAL, seconds - min(_SECONDS_TO_STOP, seconds / 10), 1)
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """An impatient user presses Ctrl-C twice, and a CI runner follows SIGINT with SIGTERM."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if signal.getsignal(number) in (signal.default_int_handler, _stop):
                    # Not SIG_IGN: Linux does not repeat an alarm that was ignored.
                    stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield
