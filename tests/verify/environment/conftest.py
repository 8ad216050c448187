import pytest

from tests.support.environments import isolated_index


@pytest.fixture
def index(tmp_path, monkeypatch):
    with isolated_index(tmp_path, monkeypatch) as server:
        yield server
