import pytest

from tests.support.binaries import library, module, program
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    cuda_wheel,
    found,
    local_index,
    opening,
    provider,
    verify,
)
from tests.support.wheels import make_wheel

NVRTC = "nvidia-cuda-nvrtc==13.0.88"


@pytest.mark.parametrize(
    "runpath", [None, "$ORIGIN", "$ORIGIN/../nvidia/cuda_runtime/lib", "$ORIGIN/none/../../nvidia/cu13/lib"]
)
def test_cudart_out_of_reach(tmp_path, runpath):
    [finding] = verify(cuda_wheel(tmp_path, runpath=runpath)).findings
    assert (finding.check, finding.severity, finding.file) == ("library-not-found", "error", "demo/_C.so")
    assert "nvidia/cu13/lib/libcudart.so.13 of nvidia-cuda-runtime" in finding.message


def test_the_hosts_cuda_plays_no_part(tmp_path, monkeypatch):
    (tmp_path / CUDART).write_bytes(library(CUDART).read_bytes())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    report = verify(cuda_wheel(tmp_path, runpath=f"$ORIGIN:{tmp_path}"))
    assert found(report) == {("error", "library-not-found"), ("warning", "search-path")}


@pytest.mark.parametrize(("tag", "loads"), [("rpath", True), ("runpath", False)])
def test_only_an_rpath_serves_the_second_hop(tmp_path, tag, loads):
    inner = library("libinner.so", needs=[CUDART])
    files = {"demo/_C.so": module(needs=[inner], **{tag: f"$ORIGIN:{TO_CU13}"}), "demo/libinner.so": inner}
    expected = set() if loads else {("error", "demo/libinner.so", CUDART)}
    assert found(verify(cuda_wheel(tmp_path, files)), "library-not-found") == expected


def test_paths_count_from_where_a_file_is_installed(tmp_path):
    tool = program(needs=["libx.so"], runpath="$ORIGIN/../lib/python3.12/site-packages/demo")
    files = {"demo-1.0.data/scripts/tool": tool, "demo-1.0.data/platlib/demo/libx.so": library("libx.so")}
    assert not found(verify(make_wheel(tmp_path, files)))


@pytest.mark.parametrize(
    ("name", "build", "need", "severity"),
    [
        ("demo/_C.so", module, "libnuma.so.1", "error"),
        ("demo/tool", program, "libnuma.so.1", "error"),
        ("hook.so", library, CUDART, "error"),
        ("demo/libplugin.so", library, "libnuma.so.1", "warning"),
    ],
)
def test_how_much_a_miss_matters_depends_on_the_root(tmp_path, name, build, need, severity):
    wheel = make_wheel(tmp_path, {name: build(needs=[need])})
    assert found(verify(wheel), "library-not-found") == {(severity, name, need)}
    assert not found(verify(wheel, exclude="libnuma*, libcudart*"))


def test_the_driver_and_manylinux_libraries_are_the_machines(tmp_path):
    needs = ["libcuda.so.1", "libnvidia-ml.so.1", "libz.so.1", "libstdc++.so.6"]
    assert not found(verify(make_wheel(tmp_path, {"demo/_C.so": module(needs=needs)})))


@pytest.mark.parametrize(
    ("python", "is_evidence"),
    [
        ("from cuda import pathfinder\npathfinder.load_nvidia_dynamic_lib('cudart')", True),
        ("import ctypes\nctypes.CDLL('libcudart.so.13')", True),
        ("import ctypes\nctypes.CDLL(f'{folder}/libcudart.so.{major}')", True),
        ("import libs\nlibs.load_library()", True),
        ("type X = int\nmatch $ newer syntax\nctypes.CDLL('libcudart.so.13')", True),
        ("# ctypes.CDLL('libcudart.so.13')", False),
        ("'''Call load_nvidia_dynamic_lib or CDLL on libcudart.so.13 via pathfinder.'''", False),
        ("import ctypes\nctypes.CDLL('libother.so')", False),
    ],
)
def test_evidence_that_python_loads_it_first(tmp_path, python, is_evidence):
    report = verify(cuda_wheel(tmp_path, {"demo/__init__.py": python}, runpath=None))
    assert found(report) == {("warning", "load-order") if is_evidence else ("error", "library-not-found")}


def test_a_probe_for_a_library_that_nothing_provides_is_no_evidence(tmp_path):
    probe = {"demo/__init__.py": "ctypes.CDLL(f'libcudart.so.{major}')"}
    report = verify(cuda_wheel(tmp_path, probe, runpath=None, requires=()))
    assert found(report) == {("error", "library-not-found"), ("error", "dependency-missing")}


def test_torch_loads_its_own_and_nvidias_libraries_first(tmp_path):
    report = verify(
        cuda_wheel(tmp_path, needs=["libc10.so", CUDART, "libnuma.so.1"], runpath=None, requires=())
    )
    assert {subject for _, _, subject in found(report, "load-order")} == {"libc10.so", CUDART}
    assert found(report, "library-not-found") == {("error", "demo/_C.so", "libnuma.so.1")}


def test_a_wheel_that_holds_torch_cannot_count_on_torch(tmp_path):
    core = library("libtorch_cuda.so", needs=[CUDART], runpath="$ORIGIN:/usr/local/cuda/lib64")
    files = {"demo/_C.so": module(needs=[core], runpath="$ORIGIN"), "demo/libtorch_cuda.so": core}
    assert found(verify(cuda_wheel(tmp_path, files)), "library-not-found") == {
        ("error", "demo/libtorch_cuda.so", CUDART)
    }


@pytest.mark.parametrize(
    ("has_module", "expected"), [(True, ("warning", "load-order")), (False, ("error", "library-not-found"))]
)
def test_importing_a_package_with_modules_loads_its_libraries(tmp_path, has_module, expected):
    provider(tmp_path, files={"dep/lib.abi3.so": module("lib")} if has_module else {})
    wheel = cuda_wheel(tmp_path, {"demo/__init__.py": "import dep"}, needs=["libdep.so.1"], requires=["dep"])
    assert found(verify(wheel, **local_index(tmp_path))) == {expected}


@pytest.mark.parametrize(
    ("runpath", "expected"),
    [
        ("$ORIGIN:${ORIGIN}/../lib", set()),
        ("", set()),
        ("/build/lib", {("warning", "/build/lib")}),
        ("$ORIGIN:", {("error", "")}),
        ("lib:$ORIGINAL", {("error", "lib"), ("error", "$ORIGINAL")}),
    ],
)
def test_search_path_entries(tmp_path, runpath, expected):
    report = verify(make_wheel(tmp_path, {"demo/_C.so": module(runpath=runpath)}))
    assert {(severity, subject) for severity, _, subject in found(report, "search-path")} == expected


@pytest.mark.parametrize(
    ("runpath", "shadowed"), [(f"/usr/local/cuda/lib64:{TO_CU13}", True), (f"{TO_CU13}:/opt/lib", False)]
)
def test_a_system_folder_before_pips(tmp_path, runpath, shadowed):
    assert bool(found(verify(cuda_wheel(tmp_path, runpath=runpath)), "library-shadowed")) == shadowed


def test_a_bundled_copy_beside_the_required_one(tmp_path):
    report = verify(cuda_wheel(tmp_path, {f"demo/{CUDART}": library(CUDART)}, runpath=f"$ORIGIN:{TO_CU13}"))
    assert found(report) == {("warning", "library-shadowed"), ("warning", "bundled-cuda")}


def test_a_library_that_passes_for_cudart(tmp_path):
    report = verify(cuda_wheel(tmp_path, {"demo/libcudart_stub.so": library("libcudart_stub.so")}))
    assert found(report) == {("warning", "library-shadowed")}


@pytest.mark.parametrize(
    ("needs", "exposed"),
    [(["libcusparse.so.12"], True), (["libnvJitLink.so.13", "libcusparse.so.12"], False)],
)
def test_cusparse_and_an_older_nvjitlink(tmp_path, needs, exposed):
    wheel = cuda_wheel(
        tmp_path, {"demo/_C.so": module(needs=needs, rpath=TO_CU13)}, requires=["nvidia-cusparse==12.6.3.3"]
    )
    assert found(verify(wheel)) == ({("warning", "library-shadowed")} if exposed else set())


@pytest.mark.parametrize("name", ["libcuda.so.1", "libcuda-1a2b3c4d.so.580.65.06", "libnvidia-ml.so.1"])
def test_a_bundled_driver(tmp_path, name):
    assert found(verify(make_wheel(tmp_path, {f"demo.libs/{name}": library(name)}))) == {
        ("error", "bundled-driver")
    }


@pytest.mark.parametrize("name", [CUDART, "libcudart.3eda8113.so.13", "libnvjpeg-1fcab983.so.13.1.0.59"])
def test_a_bundled_library_that_pip_provides(tmp_path, name):
    assert found(verify(make_wheel(tmp_path, {f"demo.libs/{name}": library(name)}))) == {
        ("warning", "bundled-cuda")
    }


def test_look_alikes_are_not_nvidias(tmp_path):
    files = {f"demo/{name}": library(name) for name in ("libcuda_utils.so", "libcublas_wrapper.so.13")}
    assert not found(verify(make_wheel(tmp_path, files)))


@pytest.mark.parametrize(
    ("names", "runpath", "warns"),
    [
        (["libcudart.so"], TO_CU13, True),
        ([CUDART], None, True),
        (["libcublas.so.13"], TO_CU13, True),
        ([CUDART], TO_CU13, False),
        (["libcudart.so", "libcudart.so.12", CUDART], TO_CU13, False),
        (["libcuda.so.1", "libcuda.so"], None, False),
    ],
)
def test_names_given_to_dlopen(tmp_path, names, runpath, warns):
    wheel = cuda_wheel(tmp_path, {"demo/_C.so": module(source=opening(*names), runpath=runpath)})
    assert found(verify(wheel)) == ({("warning", "dlopen-name")} if warns else set())


@pytest.mark.parametrize("with_builtins", [False, True])
def test_bundled_nvrtc_needs_its_builtins(tmp_path, with_builtins):
    builtins = "libnvrtc-builtins.so.13.0"
    files = {"demo/libnvrtc.so.13": library("libnvrtc.so.13", source=opening(builtins), runpath="$ORIGIN")}
    files |= {f"demo/{builtins}": library(builtins)} if with_builtins else {}
    expected = set() if with_builtins else {("error", "demo/libnvrtc.so.13", builtins)}
    assert found(verify(make_wheel(tmp_path, files)), "dlopen-name") == expected


@pytest.mark.parametrize(("tag", "expected"), [("runpath", {("error", "dlopen-name")}), ("rpath", set())])
def test_pips_nvrtc_finds_its_builtins_only_through_an_rpath(tmp_path, tag, expected):
    files = {"demo/_C.so": module(needs=["libnvrtc.so.13"], **{tag: TO_CU13})}
    assert found(verify(cuda_wheel(tmp_path, files, requires=[RUNTIME, NVRTC]))) == expected
