"""Progress reports from long jobs. Nothing is shown unless the command line has installed a listener."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tms_wheelkit.urls import redacted

Advance = Callable[[int], None]


class Listener:
    """Receives progress reports, from any thread. This one ignores them, and `cli` has one that prints."""

    def step(self, text: str) -> None:
        """Show that a new stage has begun."""

    def output(self, line: str) -> None:
        """Show a line of a build's log."""

    def output_ended(self) -> None:
        """Note that the program that wrote the log lines has ended."""

    def finished(self) -> None:
        """Note that the last step has ended, and that the result is about to be printed."""

    def transfer(self, label: str, total: int | None) -> AbstractContextManager[Advance]:
        """Show a download of `total` bytes. The context yields a function to call with each chunk's size."""
        return nullcontext(lambda size: None)


class _TransfersOnly(Listener):
    """A listener that passes downloads on to another listener, and ignores everything else."""

    def __init__(self, outer: Listener) -> None:
        self._outer = outer

    def transfer(self, label: str, total: int | None) -> AbstractContextManager[Advance]:
        """Have the other listener show a download's progress."""
        return self._outer.transfer(label, total)


_listeners = [Listener()]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send all progress reports to this listener while the block runs."""
    _listeners.append(listener)
    try:
        yield
    finally:
        listener.finished()
        _listeners.remove(listener)


def only_transfers() -> AbstractContextManager[None]:
    """Return a context that hides steps and log lines, but still shows downloads. It is for side jobs."""
    return listening(_TransfersOnly(_listeners[-1]))


def step(text: str) -> None:
    """Report that a new stage has begun. Secrets are removed from the text."""
    _listeners[-1].step(redacted(text))


def output(line: str) -> None:
    """Report a line of a build's log. Secrets are removed from it."""
    _listeners[-1].output(redacted(line))


def output_ended() -> None:
    """Report that the program that wrote the log lines has ended."""
    _listeners[-1].output_ended()


def finished() -> None:
    """Report that the last step has ended, and that the result is about to be printed."""
    _listeners[-1].finished()


def transfer(label: str, total: int | None) -> AbstractContextManager[Advance]:
    """Report a download of `total` bytes. The context yields a function to call with each chunk's size."""
    return _listeners[-1].transfer(label, total)
