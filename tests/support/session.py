"""Sessions for tests that call the lower layers."""

from contextlib import ExitStack, contextmanager
from functools import cache

from tms_wheelkit.platforms import LOCKED_MINORS, known_pythons
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings

_OPEN = ExitStack()


@cache
def default_session():
    """With this machine's index and cache. It stays open until the tests end."""
    return _OPEN.enter_context(open_session(Settings()))


@contextmanager
def open_index(settings, project=None):
    with open_session(settings, project) as session:
        yield session.index


PINNED_PYTHONS = [python for python in known_pythons() if python.minor in LOCKED_MINORS]
