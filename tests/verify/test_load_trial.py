"""--load imports each module on a model of the target. The judges are the real interpreter and loader."""

import uuid
from pathlib import Path

import pytest

from tests.support.binaries import library, module
from tests.support.downloads import download
from tests.support.session import default_session
from tests.support.verifying import calling, found, local_index, provider, verify
from tests.support.wheels import AARCH64, make_wheel
from tms_wheelkit import cache
from tms_wheelkit.platforms import ARCHES, PythonVersion, host_arch
from tms_wheelkit.runtime import load
from tms_wheelkit.runtime.python import provision_python

PURE = "py3-none-any"
HEADERS = "".join(f"#include <{name}.h>\n" for name in ("stdio", "stdlib", "unistd", "sys/auxv", "sys/mman"))
SVE = '__asm__ volatile(".inst 0x04e0e3e0" ::: "x0");'  # cntd x0
BF16 = '__asm__ volatile(".inst 0x1e634000" ::: "v0");'  # bfcvt h0, s0
# What NumPy 1's import_array() does first.
NUMPY_1 = """
void *PyImport_ImportModule(const char *), *PyObject_GetAttrString(void *, const char *);
void *PyInit__C(void) {
    void *numpy = PyImport_ImportModule("numpy.core._multiarray_umath");
    static const void *definition[13] = {(void *)1, 0, 0, 0, 0, "_C"};
    void *PyModuleDef_Init(void *);
    return numpy && PyObject_GetAttrString(numpy, "_ARRAY_API") ? PyModuleDef_Init(definition) : 0;
}
"""
ODD_EXCEPTION = """
class Odd(Exception):
    __eq__ = __bool__ = __str__ = lambda *_: 1 / 0
raise ImportError('no GPU') from Odd()
"""


def at_load(code):
    return f"{HEADERS}__attribute__((constructor)) static void start(void) {{ {code} }}"


def demo(folder, binary=None, init="from . import _C", files=(), **options):
    members = {"demo/__init__.py": init, "demo/_C.so": binary or module()}
    return make_wheel(folder, members | dict(files), **options)


def tag_for(arch):
    return AARCH64.replace("aarch64", arch)


def said(wheel, **settings):
    """The load's own findings."""
    findings = verify(wheel, load=True, **settings).findings
    return [each for each in findings if each.check in ("load-failed", "import-failed")]


def only(wheel, severity, check="import-failed", **settings):
    [finding] = said(wheel, **settings)
    assert (finding.severity, finding.check) == (severity, check), finding
    return finding


def pure(folder, name, files, **options):
    return make_wheel(folder / "index", files, name=name, tag=PURE, **options)


if host_arch() != "aarch64":  # only an emulator can take a CPU's features away

    @pytest.mark.parametrize(("code", "flag"), [(SVE, "+sve"), (BF16, "+bf16")])
    def test_an_instruction_that_not_every_cpu_has(tmp_path, code, flag):
        assert flag in only(demo(tmp_path, module(source=at_load(code))), "error").fix

    def test_a_wheel_for_one_cpu_loads_on_that_one_alone(tmp_path):
        wheel = demo(tmp_path, module(source=at_load(SVE)))
        [noted] = verify(wheel, load=True, cpu="grace").findings
        assert (noted.severity, noted.subject) == ("note", "grace")
        # The pass that is now remembered does not count for these.
        only(wheel, "error")
        only(wheel, "error", cpu="orin")

    def test_sve_behind_a_check_or_in_a_build_of_its_own_is_healthy(tmp_path):
        guarded = module(source=at_load(f"if (getauxval(AT_HWCAP) & HWCAP_SVE) {SVE}"))
        variant = {"demo/_C_sve.so": module("_C_sve", source=at_load(SVE))}
        assert only(demo(tmp_path, guarded, files=variant), "note").file == "demo/_C_sve.so"


@pytest.mark.parametrize("asking", ["sysconf(_SC_PAGESIZE)", "getpagesize()", "getauxval(AT_PAGESZ)"])
def test_an_allocator_for_small_pages(tmp_path, asking):
    code = f'if ({asking} > 4096) {{ fputs("Unsupported system page size", stderr); abort(); }}'
    finding = only(demo(tmp_path, module(source=at_load(code))), "error")
    assert "64 KiB" in finding.message and "Unsupported" in finding.message and "lg-page" in finding.fix


@pytest.mark.parametrize(
    "call",
    [
        "mprotect(room + page, page, PROT_NONE)",
        "mmap(room + page, page, 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED",
        "mmap(0, page, PROT_READ, MAP_PRIVATE, fileno(tmpfile()), page) == MAP_FAILED",
    ],
    ids=["guard", "fixed", "offset"],
)
def test_code_that_assumes_small_pages_without_asking(tmp_path, call):
    code = f"char *room = mmap(0, 3 * page, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); if ({call}) abort();"
    assuming, asking = (
        module(source=at_load(f"long page = {size}; {code}")) for size in (4096, "getpagesize()")
    )
    assert "64 KiB" in only(demo(tmp_path, assuming), "error").message
    assert not said(demo(tmp_path, asking))


def test_code_that_asks_for_the_page_size_gets_whole_pages(tmp_path):
    code = """for (int n = 0; n < 20; n++) {
        long size = getpagesize(); char *page = mmap(0, 1, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if ((long)page % size || page[size - 1] || madvise(page, size, MADV_DONTNEED)) abort(); }"""
    init = "import mmap, resource\nassert mmap.PAGESIZE == resource.getpagesize() == 65536\nmmap.mmap(-1, 9).close()"
    assert not said(demo(tmp_path, module(source=at_load(code)), init))


@pytest.mark.parametrize("arch", ARCHES)
def test_fast_math_counts_only_where_this_wheel_turns_it_on(tmp_path, arch):
    flushing = {"flags": ("-ffast-math", "-l:crtfastmath.o"), "arch": arch}
    options = {"tag": tag_for(arch), "requires": ["wheelkit-fast"]}
    theirs = {"fast/__init__.py": "from . import _C", "fast/_C.so": module(**flushing)}
    theirs["fast/libfast.so"] = library("libfast.so", **flushing)
    make_wheel(tmp_path / "index", theirs, name="wheelkit-fast", tag=tag_for(arch))
    init, index = "import fast\nfrom . import _C", local_index(tmp_path)
    finding = only(demo(tmp_path, module(**flushing), init, **options), "warning", **index)
    assert finding.file == "demo/_C.so" and "-ffast-math" in finding.fix
    linking = module(arch=arch, needs=["libfast.so"], runpath="$ORIGIN/../fast")
    assert not said(demo(tmp_path, linking, init, **options), **index)


def test_a_module_built_on_numpy_1(tmp_path):
    binary = library(source=NUMPY_1)
    assert "numpy<2" in only(demo(tmp_path, binary, requires=["numpy>=1.21"]), "error").fix
    assert not said(demo(tmp_path, binary, requires=["numpy>=1.21,<2"]))


def test_a_file_needs_an_init_function_only_if_it_is_imported(tmp_path):
    assert "PyMODINIT_FUNC" in only(demo(tmp_path, library()), "error").fix
    assert not said(demo(tmp_path, library(), "import ctypes; ctypes.CDLL(__path__[0] + '/_C.so')"))


def test_a_stable_abi_module_is_tried_on_its_oldest_python(tmp_path):
    binary = module(source=calling("PyErr_GetRaisedException"))
    too_new = demo(tmp_path, binary, tag="cp311-abi3-manylinux_2_28_aarch64")
    assert "Py_LIMITED_API" in only(too_new, "error", "load-failed").fix
    assert not said(demo(tmp_path, binary, tag="cp312-abi3-manylinux_2_28_aarch64"))


@pytest.mark.parametrize(
    ("init", "severity", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", "error", "Segmentation fault"),
        ("import time; time.sleep(600)", "error", "did not end"),
        ("from . import forgotten", "error", "forgotten"),
        ("import demo.gpu", "error", "demo.gpu"),
        ("raise RuntimeError('set DEMO_LICENCE')", "error", "DEMO_LICENCE"),
        ("raise ImportError('no CUDA-capable device is detected')", "note", "GPU"),
        (ODD_EXCEPTION, "note", "GPU"),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuNothing", "note", "GPU"),
        ("raise ImportError('host should be imported before demo')", "note", "another import"),
        ("raise ImportError('please import host first')", "note", "another import"),
        ("raise ImportError('failed to import _C: build it first')", "error", "build it"),
        ("import wheelkit_undeclared", "error", "wheelkit_undeclared"),
        ("import torch", "note", "torch"),
        ("import wheelkit_beside, torch", "error", "wheelkit_beside"),
        ("import os; os.mkdir(__path__[0] + '/../space'); from space import theirs", "error", "space.theirs"),
        ("import importlib.metadata as m; m.version('wheelkit-undeclared')", "error", "wheelkit-undeclared"),
    ],
)
def test_a_package_that_does_not_import(tmp_path, monkeypatch, init, severity, words):
    if "sleep" in init:
        monkeypatch.setattr(load, "LOAD_TIMEOUT_SECONDS", 5)
    finding = only(demo(tmp_path, init=init), severity)
    assert finding.file == "demo/__init__.py" and words in finding.message


def test_a_pure_wheel_is_imported(tmp_path):
    files = {"demo/__init__.py": "from . import jit", "demo/jit.py": "open(__file__[:-6] + 'twice.cu')"}
    assert "twice.cu" in only(make_wheel(tmp_path, files, tag=PURE), "error").message
    whole = make_wheel(tmp_path, files | {"demo/twice.cu": "", "tests/__init__.py": "1 / 0"}, tag=PURE)
    report = verify(whole, load=True)
    assert (report.findings, report.skipped, report.wheels[0].loaded) == ((), (), ("demo/__init__.py",))


def test_a_file_that_the_code_opens_by_a_wrong_name_is_not_left_to_repair(tmp_path):
    files = {"demo/libops_aarch64.so": library()}
    wheel = demo(tmp_path, init="import ctypes; ctypes.CDLL(__path__[0] + '/libops_x86_64.so')", files=files)
    assert only(wheel, "error").fix.endswith("the file is demo/libops_aarch64.so")


def test_a_library_that_c_code_opens_first_is_no_error_and_the_load_drops_the_warning(tmp_path):
    provider(tmp_path)
    start = module("_start", source=at_load('void *dlopen(const char *, int); dlopen(getenv("FIRST"), 2);'))
    init = (
        "import os; os.environ['FIRST'] = __path__[0] + '/../dep/lib/libdep.so.1'\nfrom . import _start, _C"
    )
    wheel = demo(tmp_path, module(needs=["libdep.so.1"]), init, {"demo/_start.so": start}, requires=["dep"])
    assert found(verify(wheel, **local_index(tmp_path))) == {("warning", "load-order")}
    assert not verify(wheel, load=True, **local_index(tmp_path)).findings


def test_modules_that_are_not_for_everyone_are_no_fault(tmp_path):
    once = at_load('if (getenv("DEMO_ONCE")) abort(); setenv("DEMO_ONCE", "1", 1);')
    files = {
        "demo/_either.so": module("_either", source=once),
        "demo/_or.so": module("_or", source=once),
        "demo/_old.cpython-39-aarch64-linux-gnu.so": module("_old", source=calling("_PyGone")),
        "demo/plugin/__init__.py": "raise RuntimeError('only the host program imports this')",
        "demo/plugin/_P.so": module("_P"),
    }
    assert {each.severity for each in said(demo(tmp_path, files=files))} == {"note"}


def test_a_module_that_its_package_loads_by_other_means(tmp_path):
    init = "import ctypes, os, sys; ctypes.CDLL(__path__[0] + '/_C.so', os.RTLD_GLOBAL)"
    files = {"demo/_late.so": module("_late", source=calling("from_elsewhere")), "demo/_ok.so": module("_ok")}
    refusing = library(source="void *PyInit__C(void) { return 0; }")
    assert {each.severity for each in said(demo(tmp_path, refusing, init, files))} == {"note"}
    assert only(demo(tmp_path, refusing, init=""), "error").file == "demo/_C.so"
    assert only(demo(tmp_path, files=files), "error", "load-failed").file == "demo/_late.so"


def test_a_requirement_that_fails_by_itself_is_named(tmp_path):
    pure(tmp_path, "wheelkit-broken", {"broken.py": "import os; os.abort()"})
    wheel = demo(tmp_path, init="import broken", requires=["wheelkit-broken"])
    assert "broken does not import even by itself" in only(wheel, "error", **local_index(tmp_path)).message


def test_the_order_that_the_project_arranges_is_proved(tmp_path):
    loading = "import ctypes\ndef load_library(): ctypes.CDLL(__path__[0] + '/lib/libdep.so.1')"
    provider(tmp_path, files={"dep/__init__.py": loading})
    files = {"demo/liblater.so": library(needs=["libdep.so.1"])}
    init = "import dep; dep.load_library()"
    wheel = demo(tmp_path, module(needs=["libdep.so.1"]), init, files, requires=["dep"])
    assert not said(wheel, **local_index(tmp_path))
    wheel = demo(tmp_path, module(needs=["libdep.so.1"]), f"def later(): {init}", requires=["dep"])
    assert "has to come first" in only(wheel, "note", **local_index(tmp_path)).message
    wheel = demo(tmp_path, module(needs=["libdep.so.1"]), f"from . import _C\n{init}", requires=["dep"])
    assert "libdep.so.1" in only(wheel, "error", "load-failed", **local_index(tmp_path)).message


def test_a_bare_module_that_links_torch_is_imported_after_it(tmp_path):
    init = "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libc10.so')"
    torch = {"torch/__init__.py": init, "torch/lib/libc10.so": library("libc10.so")}
    make_wheel(tmp_path / "index", torch, name="torch", version="2.11.0")
    files, index = {"kernels.so": module("kernels", needs=["libc10.so"])}, local_index(tmp_path)
    report = verify(make_wheel(tmp_path, files, requires=["torch==2.11.*"]), load=True, **index)
    assert report.wheels[0].loaded == ("kernels.so",) and not found(report, "import-failed")
    assert "torch has to come first" in only(make_wheel(tmp_path, files), "note", **index).message


@pytest.mark.parametrize("arch", ARCHES)
def test_the_libraries_of_the_tools_own_python_are_out_of_reach(tmp_path, arch):
    assert (provision_python(arch, PythonVersion(12), default_session()).root / "lib/libgomp.so.1").exists()
    linking = demo(tmp_path / "a", module(arch=arch, needs=["libgomp.so.1"]), tag=tag_for(arch))
    assert "libgomp.so.1: cannot open" in only(linking, "error", "load-failed").message
    init = "import ctypes; ctypes.CDLL('libgomp.so.1')"
    opening = demo(tmp_path / "b", module(arch=arch, needs=["libz.so.1"]), init, tag=tag_for(arch))
    assert "libgomp.so.1: cannot open" in only(opening, "error").message
    assert not said(opening, exclude="libgomp*")


@pytest.mark.parametrize("arch", ARCHES)
def test_a_library_that_c_code_opens_from_this_machine_is_named(tmp_path, monkeypatch, arch):
    monkeypatch.setattr("tms_wheelkit.verify.real_load.host_has_sve", lambda: False)

    def reasons(wheel, **settings):
        return [each.reason for each in verify(wheel, load=True, **settings).skipped]

    code = at_load('void *dlopen(const char *, int); if (!dlopen("libgomp.so.1", 1)) abort();')
    opening = demo(tmp_path / "a", module(arch=arch, source=code), tag=tag_for(arch))
    [reason] = reasons(opening)
    assert "without libgomp.so.1" in reason
    assert not reasons(opening, exclude="libgomp*")
    init = "import ssl, sqlite3, lzma, bz2, uuid, curses, pwd, hashlib; pwd.getpwall()"
    assert not reasons(demo(tmp_path / "b", module(arch=arch), init, tag=tag_for(arch)))


@pytest.mark.parametrize("arch", ARCHES)
def test_libstdcxx_is_no_newer_than_the_tag_promises(tmp_path, arch):
    binary = module(
        arch=arch, source=calling("_ZSt28__throw_bad_array_new_lengthv"), needs=["libstdc++.so.6"]
    )
    assert (
        "undefined symbol" in only(demo(tmp_path, binary, tag=tag_for(arch)), "error", "load-failed").message
    )
    assert not said(demo(tmp_path, binary, tag=tag_for(arch).replace("2_28", "2_34")))
    healthy = module(arch=arch, source=calling("_ZSt9terminatev"), needs=["libstdc++.so.6"])
    assert not said(demo(tmp_path, healthy, "import sqlite3", tag=tag_for(arch)))


def test_only_what_the_import_asks_for_is_installed(tmp_path):
    files = {
        "tried": {"tried.py": "import inner"},
        "inner": {"inner.py": ""},
        "spaced": {"space/theirs/__init__.py": ""},
        "hooked": {"hooked.py": "import sys; sys.hook", "hooked.pth": "import sys; sys.hook = 1"},
        "counted": {"counted.py": ""},
        "unused": {"unused.py": ""},
    }
    for name, members in files.items():
        pure(tmp_path, f"wheelkit-{name}", members, requires=["wheelkit-inner"] if name == "tried" else [])
    init = """
import importlib.metadata, os
try:
    import tried
except ImportError:
    os.abort()
import space.theirs, hooked
assert importlib.metadata.version("wheelkit-counted") == "1.0"
if os.path.exists(__path__[0] + "/../unused.py"):
    os.abort()
"""
    requires = [f"wheelkit-{name}" for name in files if name != "inner"]
    assert not said(demo(tmp_path, init=init, requires=requires), **local_index(tmp_path))


@pytest.mark.parametrize(
    ("init", "line", "severity"),
    [
        ("import yummy", 'wheelkit-tasty; extra == "more"', "note"),
        ("import inner", 'wheelkit-tasty; extra == "more"', "note"),
        ("import tasty", 'wheelkit-tasty; extra == "more"', "error"),
        ("import yummy", 'wheelkit-tasty; sys_platform == "win32"', "error"),
        ("import yummy", 'wheelkit-tasty; sys_platform == "win32" and extra == "more"', "error"),
        ("import torch", None, "note"),
        ("import numpy, torch", None, "note"),
        ("import inner, torch", None, "note"),
        ("import yummy, torch", None, "error"),
    ],
)
def test_a_missing_module_is_excused_only_if_an_extra_or_torch_brings_it(tmp_path, init, line, severity):
    pure(tmp_path, "wheelkit-inner", {"inner.py": "x = 1"})
    pure(tmp_path, "wheelkit-tasty", {"yummy/__init__.py": "x = 1"}, requires=["wheelkit-inner"])
    pure(tmp_path, "torch", {"torch/__init__.py": "x = 1"}, requires=["wheelkit-inner"])
    metadata = {"requires": [line] if line else [], "headers": ["Provides-Extra: more"]}
    wheel = make_wheel(tmp_path, {"demo/__init__.py": init}, tag=PURE, **metadata)
    only(wheel, severity, **local_index(tmp_path))


def test_a_requirement_that_is_used_without_an_import_is_installed_after_all(tmp_path):
    pure(tmp_path, "wheelkit-data", {"data/table.txt": "1"})
    wheel = demo(tmp_path, init="open(__path__[0] + '/../data/table.txt')", requires=["wheelkit-data"])
    assert not said(wheel, **local_index(tmp_path))


def test_the_wheels_python_writes_neither_to_the_cache_nor_to_the_users_folders(tmp_path, monkeypatch):
    pure(tmp_path, "wheelkit-patched", {"patched.py": "# as published"})
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(cache.location()))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    init = "import os, patched\nfor name in patched.__file__, 'here', os.path.expanduser('~/there'): open(name, 'w')"
    assert not said(demo(tmp_path, init=init, requires=["wheelkit-patched"]), **local_index(tmp_path))
    kept = cache.section("packages").glob("wheelkit-patched-*/site-packages/patched.py")
    assert set(map(Path.read_text, kept)) == {"# as published"} and not list(home.iterdir())


def test_an_emulated_pass_is_remembered_until_something_changes(tmp_path):
    arch = next(arch for arch in ARCHES if arch != host_arch())
    runs = tmp_path / "runs"
    init = f"open({str(runs)!r}, 'a').write('x'); import helper; raise ImportError('no GPU')"

    def runs_so_far(comment="", **settings):
        wheel = demo(
            tmp_path, module(arch=arch), init + comment, tag=tag_for(arch), requires=["wheelkit-helper"]
        )
        report = verify(wheel, load=True, **local_index(tmp_path), **settings)
        assert found(report, "import-failed") == {("note", "demo/__init__.py", "demo")}
        assert report.wheels[0].loaded == ("demo/_C.so",)
        return len(runs.read_text())

    init += f"  # {uuid.uuid4()}"
    pure(tmp_path, "wheelkit-helper", {"helper.py": ""})
    assert [runs_so_far(), runs_so_far(), runs_so_far("."), runs_so_far(exclude="libx*")] == [1, 1, 2, 3]
    pure(tmp_path, "wheelkit-helper", {"helper.py": "# changed"})
    assert runs_so_far() == 4


@pytest.mark.real
def test_deltalake_aborts_on_large_pages():
    wheel = download("deltalake", "7baa94c7f8234c0840627e8f2f5e3f88a02ff011a2991b8e034c187ffafcb3a0")
    finding = only(wheel, "error")
    assert "64 KiB" in finding.message and "Unsupported system page size" in finding.message


@pytest.mark.real
@pytest.mark.parametrize(
    ("project", "sha256"),
    [
        ("pyarrow", "f31c4913cc787c483612727d6464d8925271902d5d54f508f05f04cb30d0b4a4"),
        ("pyzmq", "f3d14fc8a7b85156c67e3f6ebbe8f2af2f89da2a407997a66e2a578e1bdabf6a"),
        ("numpy", "a0750f2156d53446caca85663d0b65d67214e1664b9050454a731ea1418d176a"),
        ("rmm-cu13", "c15b9e3632f713e49912895ec3bc22d4cfb56fb6e9bddb21a635001dd9901322"),
    ],
)
def test_published_wheels_that_work(project, sha256):
    report = verify(download(project, sha256), load=True)
    assert report.ok and report.wheels[0].loaded
    assert not {check for _, check in found(report)} & {"load-failed", "import-failed"}


def test_an_import_that_outlasts_the_emulator_is_unknown_and_no_error(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "LOAD_TIMEOUT_SECONDS", 9)
    report = verify(demo(tmp_path, init="while True: pass"), load=True)
    assert report.findings == () and "still computing after 3 s" in report.skipped[0].reason


@pytest.mark.parametrize("init", ["raise ImportError('no GPU')", "import torch"])
def test_an_excused_import_is_counted_as_not_checked(tmp_path, init):
    report = verify(make_wheel(tmp_path, {"demo/__init__.py": init}, tag=PURE), load=True)
    [skipped] = report.skipped
    assert report.ok and skipped.reason == "the load does not show that demo imports"


def test_a_library_that_wants_a_gpu_is_counted_as_not_checked(tmp_path):
    wanting = library(source=at_load('fputs("no CUDA-capable device is detected", stderr); exit(1);'))
    report = verify(demo(tmp_path, files={"demo/libgpu.so": wanting}), load=True)
    assert report.ok and "does not show that demo/libgpu.so loads" in str(report.skipped)


@pytest.mark.parametrize(("features", "is_said"), [("fp asimd sve sve2", True), ("fp asimd", False)])
def test_a_host_with_sve_cannot_show_that_a_wheel_needs_it(tmp_path, monkeypatch, features, is_said):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {features}\n")
    monkeypatch.setattr("tms_wheelkit.runtime.host._CPU_INFO", tmp_path / "cpuinfo")
    for arch in ARCHES:
        report = verify(demo(tmp_path, module(arch=arch), tag=tag_for(arch)), load=True)
        assert report.ok and ("SVE" in str(report.skipped)) == (is_said and arch == host_arch())
    assert not verify(make_wheel(tmp_path, {"demo/__init__.py": ""}, tag=PURE), load=True).skipped
