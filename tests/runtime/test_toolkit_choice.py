"""Which of NVIDIA's packages make up a toolkit."""

import pytest

from tests.support.index_server import IndexServer, isolate
from tests.support.session import open_index
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.runtime.toolkit import choose_toolkit
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
PARTS = {
    "12.9": ("nvidia-cuda-runtime-cu12", "nvidia-cuda-nvcc-cu12"),
    "13.0": ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-nvvm"),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with IndexServer(tmp_path / "index") as running:
        for cuda, names in PARTS.items():
            pins = [f"{name}=={cuda}.1.*; extra == 'all'" for name in names]
            running.wheel("cuda-toolkit", f"{cuda}.0", {}, requires=pins, tag="py3-none-any")
            publish(running, names[:1], f"{cuda}.1", "aarch64")
        yield running


def publish(server, names, version, *arches):
    for name in names:
        for arch in arches:
            server.wheel(name, version, tag=f"py3-none-manylinux_2_28_{arch}")


def choose(server, cuda, packages=(), **options):
    with open_index(Settings(index_url=server.url)) as index:
        return choose_toolkit(index, "aarch64", CudaVersion.parse(cuda), packages, host="x86_64", **options)


def test_nvcc_is_the_releases_own_where_only_the_host_has_it(server):
    for version in ("13.0.1", "13.1.1"):
        publish(server, PARTS["13.0"][1:], version, "x86_64")
    assert [str(file.version) for file in choose(server, "13.0").compiler] == ["13.0.1", "13.0.1"]


@pytest.mark.parametrize(("cuda", "other"), [("12.9", "12.8.1"), ("13.0", "13.1.1")])
def test_no_other_releases_nvcc_replaces_a_missing_one(server, cuda, other):
    publish(server, PARTS[cuda][1:], other, "aarch64", "x86_64")
    with pytest.raises(SettingsError, match=f"the index has no {PARTS[cuda][1]}=={cuda}.1 for"):
        choose(server, cuda)


@pytest.mark.parametrize(
    ("cuda", "cublas"), [("12.9", "nvidia_cublas_cu12-12.9"), ("13.0", "nvidia_cublas-13.0")]
)
def test_only_libraries_for_the_same_major_are_borrowed(server, tmp_path, cuda, cublas):
    publish(server, PARTS[cuda][1:], f"{cuda}.1", "aarch64", "x86_64")
    for name in ("nvidia_cublas_cu12-12.9", "nvidia_cublas-13.0", "nvpl_blas-0.4"):
        (tmp_path / "site" / f"{name}.dist-info").mkdir(parents=True)
    borrowed = choose(server, cuda, borrow_from=[tmp_path / "site"]).borrowed
    assert [path.stem for path in borrowed] == [cublas, "nvpl_blas-0.4"]
