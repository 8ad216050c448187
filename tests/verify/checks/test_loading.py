import pytest

from tests.support.binaries import library, module, program
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    cuda_wheel,
    defining,
    found,
    local_index,
    noted,
    provider,
    verify,
)
from tests.support.wheels import make_wheel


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
def test_only_an_rpath_reaches_the_second_hop(tmp_path, tag, loads):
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
        ("for path in glob(f'{folder}/*') + glob('lib/libcudart.so*'): CDLL(path)", True),
        ("CDLL(folder / ('libcudart.so.%d' % major))", True),
        ("for name in ['cudart']: CDLL(f'lib{name}.so.{major}')", True),
        ("import nvidia.cu13\nfor path in folder.glob('*.so*'): CDLL(path)", True),
        ("ctypes.CDLL('libcudart.so')", False),
        ("for path in folder.glob('*.so*'): CDLL(path)", False),
        ("# ctypes.CDLL('libcudart.so.13')", False),
        ("'''Call load_nvidia_dynamic_lib or CDLL on libcudart.so.13 via pathfinder.'''", False),
        ("import ctypes\nctypes.CDLL('libother.so')", False),
    ],
)
def test_evidence_that_python_loads_it_first(tmp_path, python, is_evidence):
    report = verify(cuda_wheel(tmp_path, {"demo/__init__.py": python}, runpath=None))
    assert {check for _, check in noted(report)} == {"load-order" if is_evidence else "library-not-found"}
    assert report.ok == is_evidence


@pytest.mark.parametrize(
    ("python", "severity"),
    [
        (f"CDLL('{CUDART}')\nfrom . import _C", "note"),
        ("import libs\nlibs.load_library()\nfrom . import _C", "note"),
        ("from . import _C\nimport libs\nlibs.load_library()", "warning"),
        ("CDLL(f'{folder}/libcudart.so.{major}')\nfrom . import _C", "warning"),
    ],
)
def test_sure_evidence_makes_a_note(tmp_path, python, severity):
    report = verify(cuda_wheel(tmp_path, {"demo/__init__.py": python}, runpath=None), strict=True)
    assert (noted(report), report.ok) == ({(severity, "load-order")}, severity == "note")


@pytest.mark.parametrize(("runpath", "is_ok"), [("$ORIGIN/../../nvidia/cu13/lib", True), (None, False)])
def test_a_plugin_that_is_loaded_after_its_sibling(tmp_path, runpath, is_ok):
    first = library("libfirst.so", needs=[CUDART], runpath=runpath)
    files = {"demo/plugins/libfirst.so": first, "demo/plugins/libnext.so": library(needs=[first, CUDART])}
    assert verify(make_wheel(tmp_path, files, requires=[RUNTIME])).ok == is_ok


@pytest.mark.parametrize(("majors", "is_ok"), [([13], True), ([12], False), ([12, 13], True)])
def test_torch_loads_no_library_of_another_cuda(tmp_path, majors, is_ok):
    files = {f"demo/ops{major}.so": library(needs=[f"libcudart.so.{major}"]) for major in majors}
    wheel = make_wheel(tmp_path, files | {"demo/__init__.py": "import torch"}, requires=["torch>=2.11,<2.12"])
    assert verify(wheel).ok == is_ok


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
    files["demo/__init__.py"] = "CDLL(glob('nvidia/*/lib/libcudart.so.*[0-9]')[0])"
    assert found(verify(cuda_wheel(tmp_path, files)), "library-not-found") == {
        ("error", "demo/libtorch_cuda.so", CUDART)
    }


@pytest.mark.parametrize(
    ("has_module", "expected"), [(True, ("note", "load-order")), (False, ("error", "library-not-found"))]
)
def test_importing_a_package_with_modules_loads_its_libraries(tmp_path, has_module, expected):
    provider(tmp_path, files={"dep/lib.abi3.so": module("lib")} if has_module else {})
    wheel = cuda_wheel(tmp_path, {"demo/__init__.py": "import dep"}, needs=["libdep.so.1"], requires=["dep"])
    assert noted(verify(wheel, **local_index(tmp_path))) == {expected}


@pytest.mark.parametrize(
    ("runpath", "expected"),
    [
        ("$ORIGIN:${ORIGIN}/../lib", set()),
        ("", set()),
        ("/tmp/build/lib", {("warning", "/tmp/build/lib")}),
        ("/build/lib", {("note", "/build/lib")}),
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
    ("needs", "versions", "exposed"),
    [
        (["libcusparse.so.12"], "==12.6.3.3", True),
        (["libcusparse.so.12"], "==12.8.1.7", True),  # opens it at run time
        (["libcusparse.so.12"], "==12.8.6.72", False),  # has an RPATH
        (["libcusparse.so.12"], ">=12.6,<=12.8.6.72", True),
        (["libnvJitLink.so.13", "libcusparse.so.12"], "==12.6.3.3", False),
    ],
)
def test_cusparse_and_an_older_nvjitlink(tmp_path, needs, versions, exposed):
    files = {"demo/_C.so": module(needs=needs, rpath=TO_CU13)}
    wheel = cuda_wheel(tmp_path, files, requires=[f"nvidia-cusparse{versions}"])
    assert found(verify(wheel)) == ({("warning", "library-shadowed")} if exposed else set())


@pytest.mark.parametrize(
    ("read", "expected"),
    [("libs.json", ("note", "load-order")), ("other.json", ("error", "library-not-found"))],
)
def test_names_in_a_data_file_that_the_loading_file_reads(tmp_path, read, expected):
    files = {
        "demo/__init__.py": f"for name in json.load(open(here / '{read}')): CDLL(find(name))",
        "demo/libs.json": f'["{CUDART}"]',
    }
    assert noted(verify(cuda_wheel(tmp_path, files, runpath=None))) == {expected}


@pytest.mark.parametrize(
    ("python", "is_first"),
    [
        ("from . import _first, _C", True),
        ("from demo._first import *", True),
        ("from .core import run\nfrom . import _C", True),
        ("from . import _C, _first", False),
        ("def later():\n    from . import _first", False),
        ("", False),
    ],
)
def test_a_module_that_counts_on_one_imported_before_it(tmp_path, python, is_first):
    files = {
        "demo/__init__.py": python,
        "demo/core.py": "import demo._first",
        "demo/_first.abi3.so": module("_first", needs=[CUDART], runpath=TO_CU13),
    }
    expected = ("note", "load-order") if is_first else ("error", "library-not-found")
    assert noted(verify(cuda_wheel(tmp_path, files, runpath=None))) == {expected}


@pytest.mark.parametrize(
    ("python", "expected"), [("import dep", ("warning", "load-order")), ("", ("error", "library-not-found"))]
)
def test_importing_a_cuda_package_loads_the_runtime_that_it_requires(tmp_path, python, expected):
    provider(tmp_path, files={"dep/lib.abi3.so": module("lib")}, requires=[RUNTIME])
    wheel = cuda_wheel(tmp_path, {"demo/__init__.py": python}, runpath=None, requires=["dep"])
    provider(
        tmp_path, "13.0.96", name="nvidia-cuda-runtime", files={f"nvidia/cu13/lib/{CUDART}": library(CUDART)}
    )
    assert found(verify(wheel, **local_index(tmp_path))) == {expected}


@pytest.mark.parametrize(
    ("exported", "check"), [("cudaMalloc", "library-not-found"), ("helper", "load-order")]
)
def test_torch_cannot_come_before_an_ld_preload_hook(tmp_path, exported, check):
    files = {
        "demo/__init__.py": "os.environ['LD_PRELOAD'] = hook",
        "demo/hook.so": library(source=defining(exported), needs=[CUDART]),
    }
    report = verify(cuda_wheel(tmp_path, files, needs=["libc10.so"]))
    assert {f.check for f in report.findings if f.file == "demo/hook.so"} == {check}


def test_a_bundled_copy_of_the_loader_is_found(tmp_path):
    name = "ld-linux-aarch64.5cbc5e90.so.1"
    loader = library("ld-linux-aarch64.so.1", source=defining("_dl_debug_state"), flags=("-nostdlib",))
    files = {"demo/_C.so": module(needs=[name], runpath="$ORIGIN")}
    assert found(verify(make_wheel(tmp_path, files))) == {("error", "library-not-found")}
    assert not found(verify(make_wheel(tmp_path, files | {f"demo/{name}": loader})))


@pytest.mark.parametrize(("is_text", "cause"), [(True, "is no ELF file"), (False, "is no aarch64 library")])
def test_a_file_of_the_right_name_that_the_loader_cannot_take(tmp_path, is_text, cause):
    held = "libx.so.1.2" if is_text else library("libx.so.1", arch="x86_64")
    files = {"demo/_C.so": module(needs=["libx.so.1"], runpath="$ORIGIN"), "demo/libx.so.1": held}
    [finding] = (f for f in verify(make_wheel(tmp_path, files)).findings if f.check == "library-not-found")
    assert cause in finding.message
    assert "repair" not in finding.fix


def test_the_cusparse_that_torch_loads_is_no_fault_of_an_extension(tmp_path):
    to_nvidia = "$ORIGIN/../../nvidia/cu13/lib"
    torch = {
        "torch/lib/libtorch_cuda.so": library(
            "libtorch_cuda.so", needs=["libcusparse.so.12"], rpath=to_nvidia
        )
    }
    make_wheel(
        tmp_path / "index", torch, name="torch", version="2.11.0+own", requires=["nvidia-cusparse==12.6.3.3"]
    )
    files = {"demo/_C.so": module(needs=["libtorch_cuda.so"], runpath="$ORIGIN/../torch/lib")}
    wheel = make_wheel(tmp_path, files, requires=["torch==2.11.0+own"])
    assert not found(verify(wheel, find_links=str(tmp_path / "index")), "library-shadowed")


@pytest.mark.parametrize(("version", "is_skipped"), [("13.0.88", False), ("13.99.0", True)])
def test_an_nvidia_library_that_is_newer_than_the_catalogue_is_listed(tmp_path, version, is_skipped):
    files = {f"nvidia/cu13/lib/{CUDART}": library(CUDART)}
    make_wheel(tmp_path / "index", files, name="nvidia-cuda-runtime", version=version)
    report = verify(cuda_wheel(tmp_path), **local_index(tmp_path))
    assert not report.findings
    assert [each.check for each in report.skipped] == ["library-not-found"] * is_skipped
