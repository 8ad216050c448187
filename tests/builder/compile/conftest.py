import pytest

from tests.support.driver import kept_build


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    with kept_build(tmp_path_factory.mktemp("cached"), "--gpu", "h100,b200") as build:
        yield build


@pytest.fixture(scope="module")
def uncached(tmp_path_factory):
    with kept_build(
        tmp_path_factory.mktemp("uncached"), "--gpu", "h100,b200", "--env=CCACHE_DISABLE=1"
    ) as build:
        yield build
