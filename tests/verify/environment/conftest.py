import pytest

from tests.support.environments import isolated_index
from tms_wheelkit import cache


@pytest.fixture
def index(tmp_path, monkeypatch):
    with isolated_index(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def usual_cache(monkeypatch, request):
    """For tests that load: the usual cache has the emulator and Python. Its pages are never taken as fresh."""
    usual = cache.location()
    request.getfixturevalue("index")
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(usual))
    monkeypatch.setattr("tms_wheelkit.net.FRESH_SECONDS", 0)
