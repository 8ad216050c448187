import pytest

from tests.support.machines import FakeMachine


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path / "Ann's machine")
