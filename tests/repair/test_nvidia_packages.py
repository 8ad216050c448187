"""The versions that replace a bundled library still install beside what the wheel installed with before."""

import pytest

from tests.support.binaries import library, module
from tests.support.installing import resolves
from tests.support.verifying import CUDART, calling, defining, local_index, repair, repaired_twice, verify
from tests.support.wheels import make_wheel, members_of

LINUX = 'platform_system == "Linux"'


@pytest.fixture
def index(tmp_path):
    """Three runtimes, and a torch that pins the second, as the real one does."""
    symbols = []
    for version, symbol in (("13.0.48", "cudaOld"), ("13.0.96", "cudaNewer"), ("13.3.29", "cudaNewest")):
        symbols.append(symbol)
        files = {f"nvidia/cu13/lib/{CUDART}": library(CUDART, source=defining(*symbols))}
        make_wheel(tmp_path / "index", files, name="nvidia-cuda-runtime", version=version)
    make_wheel(
        tmp_path / "index", {}, name="torch", version="2.11.0", requires=["nvidia-cuda-runtime==13.0.96"]
    )
    return local_index(tmp_path)


def bundling(folder, symbol, name="libcudart-1a2b3c4d.so.13.3.29", **options):
    copy = library(name, source=defining("cudaOld", "cudaNewer", "cudaNewest"))
    files = {
        "demo/_C.so": module(source=calling(symbol), needs=[copy], runpath="$ORIGIN"),
        f"demo/{name}": copy,
    }
    return make_wheel(folder, files, **options)


@pytest.mark.parametrize("cuda", [None, "13.3"])
@pytest.mark.parametrize(
    ("symbol", "floor"), [("cudaOld", "13.0"), ("cudaNewer", "13.0.96"), ("cudaNewest", None)]
)
def test_the_lower_bound_comes_from_the_symbols_and_never_shuts_torch_out(
    tmp_path, index, symbol, floor, cuda
):
    wheel = bundling(tmp_path, symbol)
    report, repaired = repaired_twice(wheel, cuda=cuda, **index)
    assert report.wheels[0].requires == ((f"nvidia-cuda-runtime>={floor},<14; {LINUX}",) if floor else ())
    assert resolves(repaired, "torch==2.11.0", links=tmp_path / "index")
    [fix] = (f.fix for f in verify(wheel, cuda=cuda, **index).findings if f.check == "bundled-cuda")
    assert ("run tms-wheelkit repair" in fix, "lacks cudaNewest" in fix) == (bool(floor), not floor)
    assert any("libcudart" in name for name in members_of(repaired)) == (not floor)


@pytest.mark.parametrize(
    ("line", "stays"),
    [("nvidia-cuda-runtime==13.0.48", True), ("torch", True), ("nvidia-cuda-runtime>=13.3", False)],
)
def test_the_wheels_own_requirements_count(tmp_path, index, line, stays):
    report, repaired = repaired_twice(bundling(tmp_path, "cudaNewest", requires=[line]), **index)
    assert (report.ok, report.wheels[0].requires) == (True, (line,))
    assert any("libcudart" in name for name in members_of(repaired)) == stays


@pytest.mark.parametrize(("version", "stays"), [("13.3.29", True), ("13.0.96", False)])
def test_where_symbols_cannot_be_read_the_copys_version_decides(tmp_path, version, stays):
    (tmp_path / "index").mkdir()
    wheel = bundling(tmp_path, "cudaOld", f"libcudart-1a2b3c4d.so.{version}", tag="cp312-cp312-linux_aarch64")
    report, repaired = repair(wheel, **local_index(tmp_path))
    assert any("libcudart" in name for name in members_of(repaired)) == stays
    assert (
        any("stays bundled: torch 2.11.0 pins" in each.message for each in report.wheels[0].changes) == stays
    )


@pytest.mark.parametrize("stays", [True, False])
def test_linking_nvrtcs_builtins_ties_a_wheel_to_one_minor(tmp_path, stays):
    names = ["libnvrtc.so.13", "libnvrtc-builtins.so.13.0"]
    files = {f"demo/{name}": library(name) for name in names}
    files["demo/_C.so"] = module(needs=names if stays else names[:1], runpath="$ORIGIN")
    report, _ = repaired_twice(make_wheel(tmp_path, files))
    assert (report.ok, not report.wheels[0].requires) == (True, stays)
