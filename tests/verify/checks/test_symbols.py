"""Each verdict on a symbol is held against this machine's own Python and loader."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import calling, defining, found, local_index, provider, verify
from tests.support.wheels import make_wheel
from tms_wheelkit.platforms import PythonVersion, host_arch

ARCH, PYTHON = host_arch(), PythonVersion.running()
TAG = f"{PYTHON.interpreter_tag}-{PYTHON.abi_tag}-manylinux_2_28_{ARCH}"
IMPORT = "from . import _C"
OPEN = "import ctypes, os\nPATH = os.path.join(os.path.dirname(__file__), 'libk.so')\n"
# Python takes a module's definition for a result, and needs none of its headers for that.
INIT = """
void *PyModuleDef_Init(void *);
static struct { long head[%d]; const char *name; long rest[7]; } definition = {{1}, "_C"};
%%s void *PyInit__C(void) { return PyModuleDef_Init(&definition); }
""" % (object.__basicsize__ // 8 + 3)  # noqa: UP031
AT_ERROR = "_ZN3c106detail14torchCheckFailEPKcS2_jS2_"


def extension(*symbols, attribute="", **options):
    return library(source=INIT % attribute + calling(*symbols), arch=ARCH, **options)


def judged(tmp_path, files, python=IMPORT):
    """The report, and whether the package really imports."""
    wheel = make_wheel(tmp_path, {"demo/__init__.py": python} | files, tag=TAG)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    done = subprocess.run([sys.executable, "-Sc", "import demo"], cwd=tmp_path / "site", capture_output=True)
    return verify(wheel), done.returncode == 0


@pytest.mark.parametrize(
    ("symbol", "fix"),
    [
        ("__cudaRegisterLinkedBinary_1_k_cu_2", "-dlink"),
        ("__kmpc_fork_call", "-fopenmp"),
        ("GOMP_parallel", "-fopenmp"),
        ("__asan_init", "-fsanitize"),
        ("cuMemCreate", "-lcuda"),
        ("__cxa_guard_acquire", "-lstdc++"),
        ("_Znwm", "-lstdc++"),
        ("__helper", "source file"),
        ("cuHelper", "source file"),
        ("PyHelper_New", "source file"),
    ],
)
def test_an_undefined_symbol_and_its_likely_cause(tmp_path, symbol, fix):
    report, imports = judged(tmp_path, {"demo/_C.so": extension(symbol)})
    [finding] = report.findings
    assert (finding.check, finding.severity, finding.subject, imports) == (
        "symbol-missing",
        "error",
        symbol,
        False,
    )
    assert fix in finding.fix


@pytest.mark.parametrize(
    ("symbols", "needs"),
    [
        (("PyList_New", "_Py_NoneStruct", "pthread_create", "sinf", "dlopen", "__tls_get_addr"), ()),
        (("_Znwm", "__cxa_guard_acquire", "_Unwind_Resume"), ("libstdc++.so.6",)),
    ],
)
def test_symbols_that_the_process_has(tmp_path, symbols, needs):
    report, imports = judged(tmp_path, {"demo/_C.so": extension(*symbols, needs=needs)})
    assert (report.findings, imports) == ((), True)


def test_a_weak_symbol_may_stay_undefined(tmp_path):
    source = INIT % "" + "__attribute__((weak)) int cuInit(int); void *used = cuInit;"
    report, imports = judged(tmp_path, {"demo/_C.so": library(source=source, arch=ARCH)})
    assert (report.findings, imports) == ((), True)


def test_a_library_that_was_loaded_for_all_to_see(tmp_path):
    python = f"import ctypes\nctypes.CDLL('libstdc++.so.6', ctypes.RTLD_GLOBAL)\n{IMPORT}"
    report, imports = judged(tmp_path, {"demo/_C.so": extension("_Znwm")}, python)
    assert (report.findings, imports) == ((), True)


def test_a_linked_driver_may_be_newer_than_the_table(tmp_path):
    built = module(source=calling("cuMemCreate", "cuYetToCome"), needs=["libcuda.so.1"])
    assert not verify(make_wheel(tmp_path, {"demo/_C.so": built})).findings


@pytest.mark.parametrize(
    "fault", [{"source": calling("scale")}, {"needs": ["libwheelkit_absent.so.1"]}], ids=["symbol", "library"]
)
@pytest.mark.parametrize(
    "python",
    [
        "ctypes.CDLL(PATH)",
        "import sys\nif sys.platform == 'linux':\n ctypes.CDLL(PATH)",
        "def load():\n return ctypes.CDLL(PATH)\nlib = load()",
        "try:\n ctypes.CDLL(PATH)\nexcept OSError:\n raise ImportError",
        "try:\n ctypes.CDLL(PATH)\nexcept OSError:\n pass",
        "def load():\n return ctypes.CDLL(PATH)",
        "if os.environ.get('WHEELKIT_PLUGIN'):\n ctypes.CDLL(PATH)",
    ],
)
def test_a_library_that_the_package_opens_is_no_plugin(tmp_path, python, fault):
    files = {"demo/libk.so": library(arch=ARCH, **fault), "demo/_C.so": extension()}
    report, imports = judged(tmp_path, files, OPEN + python)
    assert [finding.severity for finding in report.findings] == ["warning" if imports else "error"]


@pytest.mark.parametrize(
    ("fault", "check"),
    [({"source": calling("scale")}, "symbol-missing"), ({"needs": ["libgomp.so.1"]}, "library-not-found")],
)
def test_the_only_library_is_no_plugin(tmp_path, fault, check):
    files = {"demo/libk.so": library(**fault), "demo/api.py": OPEN + "def f(): ctypes.CDLL(PATH)"}
    assert found(verify(make_wheel(tmp_path, files))) == {("error", check)}
    assert found(verify(make_wheel(tmp_path, files | {"demo/_C.so": module()}))) == {("warning", check)}


@pytest.mark.parametrize(
    ("python", "severity"),
    [
        ("def pool():\n try:\n  from . import _C\n except ImportError:\n  pass", "warning"),
        ("def pool():\n from . import _C", "error"),
        ("try:\n from . import _C\nexcept ImportError:\n pass", "error"),
    ],
)
def test_a_backend_that_is_tried_on_demand(tmp_path, python, severity):
    files = {
        "demo/_C.so": module(needs=["libtbb.so.12"]),
        "demo/core.so": module("core"),
        "demo/__init__.py": python,
    }
    assert found(verify(make_wheel(tmp_path, files))) == {(severity, "library-not-found")}


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        (IMPORT, {("error", "python-abi")}),
        ("import demo._C", {("error", "python-abi")}),
        (f"try:\n {IMPORT}\nexcept ImportError:\n pass", {("warning", "python-abi")}),
        ("import ctypes\nctypes.CDLL(__path__[0] + '/_C.so')", set()),
        (f"_C = None\n{IMPORT}", set()),
    ],
)
def test_a_module_that_hides_its_init_function(tmp_path, python, expected):
    hidden = extension(attribute='__attribute__((visibility("hidden")))')
    report, imports = judged(tmp_path, {"demo/_C.so": hidden}, python)
    assert (found(report), report.ok) == (expected, imports)


@pytest.mark.parametrize(
    "symbol", ["PyErr_GetRaisedException", "PyList_GetItemRef", "PyEval_CallFunction", "PyCode_New"]
)
def test_functions_that_come_and_go(tmp_path, symbol):
    report, imports = judged(tmp_path, {"demo/_C.so": extension(symbol)})
    assert found(report) == (set() if imports else {("error", "python-abi")})


@pytest.mark.parametrize(
    ("tag", "requires", "symbol", "severity"),
    [
        ("cp311-abi3", "", "PyErr_GetRaisedException", "error"),
        ("cp312-abi3", "", "PyErr_GetRaisedException", None),
        ("cp311-abi3", ">=3.12", "PyErr_GetRaisedException", None),
        ("cp311-abi3", "", "PyRun_StringFlags", "warning"),
        ("cp311-cp311", "", "PyRun_StringFlags", None),
        ("cp315-cp315t", "", "PyYetToCome", None),
    ],
)
def test_the_stable_abi(tmp_path, tag, requires, symbol, severity):
    headers = [f"Requires-Python: {requires}"] if requires else []
    files = {"demo/_C.so": module(source=calling(symbol))}
    wheel = make_wheel(tmp_path, files, tag=f"{tag}-manylinux_2_28_aarch64", headers=headers)
    assert found(verify(wheel)) == ({(severity, "python-abi")} if severity else set())


def on_torch(tmp_path, symbol, requires, files=(), python=f"import torch\n{IMPORT}", **options):
    held = {
        "torch/lib/libc10.so": library("libc10.so", source=defining(AT_ERROR, "aoti_torch_empty")),
        "torch/lib/libgomp.so.1": library("libgomp.so.1"),
    }
    provider(tmp_path, "2.11.0", name="torch", files=held)
    main = {"demo/__init__.py": python, "demo/_C.so": module(source=calling(symbol), needs=["libc10.so"])}
    return verify(
        make_wheel(tmp_path, main | dict(files), requires=requires, **options), **local_index(tmp_path)
    )


@pytest.mark.parametrize(
    ("requires", "is_wide"),
    [
        ([], True),
        (["torch"], True),
        (["torch>=2.11"], True),
        (["torch~=2.11"], True),
        (["torch<2.12"], True),
        (["torch>=2.10,<2.12"], True),
        (["torch>=2.11,<=2.12"], True),
        (["torch==2.11.0"], False),
        (["torch==2.11.*"], False),
        (["torch~=2.11.0"], False),
        (["torch>=2.11", "torch<2.12"], False),
    ],
)
def test_torchs_cxx_interface_wants_one_minor(tmp_path, requires, is_wide):
    assert found(on_torch(tmp_path, AT_ERROR, requires)) == ({("warning", "torch-abi")} if is_wide else set())
    assert not found(on_torch(tmp_path, "aoti_torch_empty", requires))


@pytest.mark.parametrize("gone", ["_ZN3c104goneEv", "_ZNR5torch7Library4goneEv"])
def test_a_symbol_that_the_chosen_torch_lacks(tmp_path, gone):
    ops = {"demo/ops.so": library(source=calling(gone), needs=["libc10.so"])}
    report = on_torch(tmp_path, AT_ERROR, ["torch==2.11.0"], ops)
    assert found(report, "symbol-missing") == {("error", "demo/ops.so", gone)}


@pytest.mark.parametrize(
    ("python", "severity"),
    [(f"import torch.nn\n{IMPORT}", "note"), (f"{IMPORT}\nimport torch", "warning"), ("", "warning")],
)
def test_torch_has_to_come_first(tmp_path, python, severity):
    report = on_torch(tmp_path, AT_ERROR, ["torch==2.11.0"], python=python)
    assert found(report, "load-order") == {(severity, "demo/_C.so", "libc10.so")}


@pytest.mark.parametrize(
    ("soname", "beside_torch", "alone"),
    [
        ("libgomp-1a2b3c4d.so.1.0.0", True, False),
        ("libomp.so", True, False),
        ("libgomp.so.1", False, False),
        ("libompl.so.1", False, False),
        ("libibverbs-1a2b3c4d.so.1", True, True),
    ],
)
def test_second_runtimes(tmp_path, soname, beside_torch, alone):
    files = {f"demo.libs/{soname}": library(soname)}
    assert (
        bool(found(on_torch(tmp_path, AT_ERROR, ["torch==2.11.0"], files), "second-runtime")) == beside_torch
    )
    assert bool(found(verify(make_wheel(tmp_path / "alone", files)), "second-runtime")) == alone


@pytest.mark.parametrize("soname", ["libibverbs.so.1", "libmlx5.so.1", "libnvbufsurface.so.1.0.0"])
def test_what_belongs_to_the_machine_is_not_to_be_copied(tmp_path, soname):
    [finding] = verify(make_wheel(tmp_path, {"demo/_C.so": module(needs=[soname])})).findings
    assert (finding.check, finding.severity) == ("library-not-found", "warning")
    assert "repair" not in finding.fix


def without_own_symbol(symbol="sig_missing"):
    return library("libk.so", source=defining("sig_run") + calling(symbol), arch=ARCH)


@pytest.mark.parametrize(
    ("python", "severity"),
    [
        ("import ctypes, demo\nctypes.CDLL(demo.__path__[0] + '/libk.so')", "error"),
        ("import ctypes\ndef load(folder):\n    return ctypes.CDLL(folder + '/libk.so')", "error"),
        ("import ctypes\nctypes.CDLL('libhost.so', ctypes.RTLD_GLOBAL)\nctypes.CDLL('libk.so')", "warning"),
        ("import ctypes\nctypes.CDLL('libother.so')", "warning"),
    ],
)
def test_a_library_that_a_sibling_opens(tmp_path, python, severity):
    make_wheel(tmp_path / "index", {"front/__init__.py": python}, name="front", tag="py3-none-any")
    wheel = make_wheel(tmp_path, {"demo/libk.so": without_own_symbol()}, tag=TAG, requires=["front"])
    assert found(verify(wheel, **local_index(tmp_path))) == {(severity, "symbol-missing")}


@pytest.mark.parametrize(
    ("symbol", "defined", "severity"),
    [
        ("sig_missing", "dep_old", "error"),
        ("_Z6kernelIfEvPT_", "dep_old", "error"),
        ("sig_missing", "sig_missing", "warning"),
        ("other_missing", "dep_old", "warning"),
    ],
)
def test_an_imported_package_excuses_only_what_it_may_bring(tmp_path, symbol, defined, severity):
    files = {"dep/libdep.so": library(source=defining(defined), arch=ARCH)}
    make_wheel(tmp_path / "index", files, name="dep", tag=TAG)
    files = {
        "demo/__init__.py": f"import dep\n{OPEN}ctypes.CDLL(PATH)",
        "demo/libk.so": without_own_symbol(symbol),
    }
    wheel = make_wheel(tmp_path, files, tag=TAG, requires=["dep"])
    assert found(verify(wheel, **local_index(tmp_path))) == {(severity, "symbol-missing")}


@pytest.mark.parametrize("symbol", ["dep_new", "unlike_its_others"])
def test_the_package_whose_library_lacks_a_symbol_is_named(tmp_path, symbol):
    provider(tmp_path, "0.9")
    user = module(source=calling(symbol), needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib")
    [finding] = verify(
        make_wheel(tmp_path, {"demo/_C.so": user}, requires=["dep"]), **local_index(tmp_path)
    ).findings
    assert finding.severity == "error" and "of dep 0.9" in finding.message


@pytest.mark.parametrize(("defined", "severity"), [("dep_new", "warning"), ("dep_other", "error")])
def test_another_library_of_an_imported_package_may_have_the_symbol(tmp_path, defined, severity):
    provider(
        tmp_path, files={"lib/libmore.so": library(source=defining(defined)), "lib/libscript.so": "INPUT()"}
    )
    user = module(source=calling("dep_new"), needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib")
    wheel = make_wheel(tmp_path, {"demo/__init__.py": "import dep", "demo/_C.so": user}, requires=["dep"])
    assert found(verify(wheel, **local_index(tmp_path))) == {(severity, "symbol-missing")}
