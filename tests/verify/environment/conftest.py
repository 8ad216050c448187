import pytest

from tests.support.binaries import compilers
from tests.support.index_server import IndexServer, isolate


@pytest.fixture
def index(tmp_path, monkeypatch):
    for arch in ("aarch64", "x86_64"):
        compilers(arch)  # from the usual cache, before it is hidden
    isolate(monkeypatch, tmp_path)
    monkeypatch.chdir(tmp_path)
    with IndexServer(tmp_path / "index") as server:
        yield server
