"""Faults that show only on the user's machine, checked by uv, the loader and the interpreter."""

import itertools
import shutil
import subprocess
import sys

import pytest

from tests.support.binaries import library, module, program
from tests.support.cli import call_cli
from tests.support.installing import install, resolves
from tests.support.verifying import calling, defining, elf_in, local_index, repair, repaired_twice, verify
from tests.support.wheels import make_wheel, members_of, with_modes
from tms_wheelkit import Settings, repair_wheel
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.wheel.read import read_wheel

ARCH = host_arch()
TAG = f"py3-none-manylinux_2_28_{ARCH}"
GOMP, OWN_GOMP = "libgomp.so.1", "libgomp-1a2b3c4d.so.1.0.0"


def mapped(wheel, tmp_path, member="demo/_C.so", **environment):
    """The files in a process that has loaded the member; None if it does not load."""
    (tmp_path / "index").mkdir(exist_ok=True)
    site = tmp_path / "site"
    shutil.rmtree(site, ignore_errors=True)
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    command = [sys.executable, "-c", code, install(wheel, site, links=tmp_path / "index") / member]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return None if done.returncode else done.stdout


def holding(folder, name, symbol, **options):
    copy = library(name, source=defining(symbol), arch=ARCH)
    user = module(source=calling(symbol), needs=[copy], runpath="$ORIGIN", arch=ARCH)
    return make_wheel(folder, {"demo/_C.so": user, f"demo/{name}": copy}, tag=TAG, **options)


@pytest.mark.parametrize(
    ("bundled", "real", "goes"),
    [
        ("libibverbs-1a2b3c4d.so.1.14.56.0", "libibverbs.so.1", True),
        ("libnvbufsurface-1a2b3c4d.so.1.0.0", "libnvbufsurface.so.1.0.0", True),
        ("libfabric-1a2b3c4d.so.1.2.3", "libfabric.so.1", False),
    ],
)
def test_the_machines_libraries_are_taken_out_and_never_copied_in(tmp_path, bundled, real, goes):
    (machine := tmp_path / "machine").mkdir()
    shutil.copy(library(real, source=defining("list_devices"), arch=ARCH), machine / real)
    report, repaired = repaired_twice(holding(tmp_path, bundled, "list_devices"), lib_dir=machine)
    assert report.ok
    assert (str(machine / real) in mapped(repaired, tmp_path, LD_LIBRARY_PATH=str(machine))) == goes


@pytest.mark.parametrize(
    ("line", "symbol", "goes"),
    [
        ("torch>=2.11", "GOMP_parallel", True),
        ("torch>=2.11", "GOMP_newer", False),
        ("torch", "GOMP_parallel", False),
        ('torch>=2.11; extra == "gpu"', "GOMP_parallel", False),
    ],
)
def test_a_renamed_libgomp_gives_way_to_one_that_torch_surely_brings(tmp_path, line, symbol, goes):
    for version, name in (("2.5.0", "libgomp-a34b3233.so.1"), ("2.11.0", GOMP)):
        files = {f"torch/lib/{name}": library(name, source=defining("GOMP_parallel"), arch=ARCH)}
        make_wheel(tmp_path / "index", files, name="torch", version=version, tag=TAG)
    wheel = holding(tmp_path, OWN_GOMP, symbol, requires=[line], headers=["Provides-Extra: gpu"])
    fixes = [finding.fix for finding in verify(wheel, **local_index(tmp_path)).findings]
    assert any("run tms-wheelkit repair" in fix for fix in fixes) == goes
    files = mapped(repaired_twice(wheel, **local_index(tmp_path))[1], tmp_path)
    assert (f"torch/lib/{GOMP}" in files, OWN_GOMP in files) == (goes, not goes)


@pytest.mark.parametrize(("line", "is_copied"), [("torch", False), ('torch; extra == "gpu"', True)])
def test_libgomp_is_copied_in_unless_torch_brings_it(tmp_path, line, is_copied):
    make_wheel(tmp_path / "index", {f"torch/lib/{GOMP}": library(GOMP, arch=ARCH)}, name="torch", tag=TAG)
    files = {"demo/_C.so": module(needs=[GOMP], arch=ARCH)}
    wheel = make_wheel(tmp_path, files, tag=TAG, requires=[line], headers=["Provides-Extra: gpu"])
    loaded = mapped(repaired_twice(wheel, **local_index(tmp_path))[1], tmp_path)
    assert ("demo.libs/libgomp" in loaded, f"torch/lib/{GOMP}" in loaded) == (is_copied, not is_copied)


def with_torch(tmp_path, init, needs, libraries=(), **options):
    """A wheel, and the settings that give it a torch with libgomp and a --lib-dir."""
    torch = {f"torch/lib/{name}": library(name, arch=ARCH) for name in (GOMP, "libc10.so")}
    torch["torch/lib/libtorch.so"] = library("libtorch.so", needs=[GOMP], runpath="$ORIGIN", arch=ARCH)
    torch["torch/__init__.py"] = "import ctypes\nctypes.CDLL(__path__[0] + '/lib/libtorch.so')"
    make_wheel(tmp_path / "index", torch, name="torch", version="2.11.0", tag=TAG)
    (libs := tmp_path / "libs").mkdir()
    for name, wanted in {GOMP: [], **dict(libraries)}.items():
        shutil.copy(library(name, needs=wanted, arch=ARCH), libs / name)
    files = {"demo/__init__.py": init, "demo/other.py": "", "demo/_C.so": module(needs=needs, arch=ARCH)}
    return make_wheel(tmp_path, files, tag=TAG, **options), {"lib_dir": libs, **local_index(tmp_path)}


def torch_lines(wheel):
    return [str(line) for line in read_wheel(wheel).metadata.requires if not line.marker]


@pytest.mark.parametrize(
    ("init", "requires", "is_required"),
    [
        ("import torch", [], True),
        ("from torch.nn import Module", ['torch; extra == "all"'], True),
        ("try:\n    import torch\nexcept ImportError:\n    pass", [], False),
        ("def to_torch():\n    import torch", ['torch; extra == "gpu"'], False),
    ],
)
@pytest.mark.parametrize("needed", [GOMP, "libhelper.so"])
def test_a_wheel_that_imports_torch_gets_no_second_openmp(tmp_path, init, requires, is_required, needed):
    extras = ["Provides-Extra: gpu", "Provides-Extra: all"]
    wheel, settings = with_torch(
        tmp_path, init, [needed], {"libhelper.so": [GOMP]}, requires=requires, headers=extras
    )
    report, repaired = repaired_twice(wheel, **settings)
    assert report.ok and torch_lines(repaired) == ["torch"] * is_required
    assert mapped(repaired, tmp_path)
    site = install(next((tmp_path / "index").iterdir()), tmp_path / "site", links=tmp_path / "index")
    for steps in itertools.permutations(["import torch", "ctypes.CDLL('demo/_C.so')"]):
        code = "; ".join(["import ctypes", *steps, "print(open('/proc/self/maps').read())"])
        maps = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=site, text=True)
        assert len({word for word in maps.split() if "libgomp" in word}) == 1


def test_without_torch_a_copy_of_openmp_is_private(tmp_path):
    wheel, settings = with_torch(tmp_path, "import torchless", [GOMP])
    repaired = repaired_twice(wheel, **settings)[1]
    assert not torch_lines(repaired) and "demo.libs/libgomp-" in mapped(repaired, tmp_path)


@pytest.mark.parametrize(
    ("init", "is_refused"),
    [("import torch", True), ("if 0:\n    import torch", True), ("", False)],
)
def test_another_make_of_openmp_is_not_copied_in_beside_torch(tmp_path, init, is_refused):
    wheel, settings = with_torch(tmp_path, init, ["libomp.so"], {"libomp.so": []})
    result = call_cli(
        "repair", wheel, "--lib-dir", settings["lib_dir"], "--no-index", "--find-links", tmp_path / "index",
        "-o", tmp_path / "out",
    )  # fmt: skip
    assert ("second OpenMP" in result.stderr, result.returncode) == (is_refused, 2 * is_refused)


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("torch==2.9.0", True),
        ('torch==2.9.0; extra == "all"', True),
        ('torch==2.10.0; extra == "gpu"', True),
        ('torch; extra == "gpu"', False),
        ("torch", False),
    ],
)
def test_libgomp_is_not_copied_in_beside_one_that_cannot_replace_it(tmp_path, line, is_refused):
    def gomp(name, version):
        (script := tmp_path / f"{version}.map").write_text(f"{version} {{ global: *; }};")
        return library(name, source=defining("GOMP_x"), flags=[f"-Wl,--version-script={script}"], arch=ARCH)

    ours = gomp(GOMP, "GOMP_5.0")
    for version, files in {
        "2.9.0": {f"torch.libs/{OWN_GOMP}": gomp(OWN_GOMP, "GOMP_5.0")},
        "2.10.0": {f"torch/lib/{GOMP}": gomp(GOMP, "GOMP_4.0")},
        "2.11.0": {f"torch/lib/{GOMP}": ours},
    }.items():
        make_wheel(tmp_path / "index", files, name="torch", version=version, tag=TAG)
    (libs := tmp_path / "libs").mkdir()
    shutil.copy(ours, libs / GOMP)
    files = {
        "demo/__init__.py": "def f():\n    import torch",
        "demo/_C.so": module(source=calling("GOMP_x"), needs=[ours], arch=ARCH),
    }
    extras = ["Provides-Extra: gpu", "Provides-Extra: all"]
    wheel = make_wheel(tmp_path, files, tag=TAG, requires=[line], headers=extras)
    flags = ["--lib-dir", libs, "--no-index", "--find-links", tmp_path / "index", "-o", tmp_path / "out"]
    result = call_cli("repair", wheel, *flags)
    assert ("second OpenMP" in result.stderr, result.returncode) == (is_refused, 2 * is_refused)
    if is_refused:
        assert call_cli("repair", wheel, *flags, "--exclude", GOMP).returncode == 0


@pytest.mark.parametrize(
    ("init", "version", "expected"),
    [
        ("from . import _C", "1.0", ["torch"]),
        ("from . import _C", "1.0+torch2.11", ["torch<2.12,>=2.11"]),
        ("from . import other", "1.0", []),
    ],
)
def test_torch_that_only_a_copied_library_links_is_required(tmp_path, init, version, expected):
    libraries = {"libhelper.so": ["libdeep.so"], "libdeep.so": ["libc10.so"]}
    wheel, settings = with_torch(tmp_path, init, [GOMP, "libhelper.so"], libraries, version=version)
    repaired = repair(wheel, **settings)[1]
    assert torch_lines(repaired) == expected
    if expected:
        assert f"torch/lib/{GOMP}" in mapped(repaired_twice(wheel, **settings)[1], tmp_path)


def test_libpython_is_dropped_from_modules_and_their_libraries_only(tmp_path):
    python = "libpython3.9.so.1.0"
    core = library("libcore.so", source=calling("PyLong_FromLong"), needs=[python], arch=ARCH)
    files = {"demo/_C.so": module(needs=[python, "libcore.so"], arch=ARCH), "demo/libcore.so": core}
    wheel = make_wheel(tmp_path, files, tag=TAG)
    assert mapped(wheel, tmp_path) is None
    report, repaired = repaired_twice(wheel)
    assert (report.ok, python in mapped(repaired, tmp_path)) == (True, False)
    embedding = make_wheel(tmp_path / "other", {"demo/run": program(needs=[python], arch=ARCH)}, tag=TAG)
    assert python in elf_in(repair(embedding)[1], "demo/run").needed


@pytest.mark.parametrize("needed", ["libpython3.9.so.1.0", "/build/libdeep.so"])
def test_a_library_that_is_copied_in_is_fixed_like_the_wheels_own(tmp_path, needed):
    (libs := tmp_path / "libs").mkdir()
    shutil.copy(library("libdeep.so", arch=ARCH), libs / "libdeep.so")
    shutil.copy(library("libcore.so", needs=[needed], arch=ARCH), libs / "libcore.so")
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(needs=["libcore.so"], arch=ARCH)}, tag=TAG)
    report, repaired = repaired_twice(wheel, lib_dir=libs)
    assert report.ok and "demo.libs/libcore" in mapped(repaired, tmp_path)


@pytest.mark.parametrize(("line", "is_imported"), [("torch", True), ('torch; extra == "gpu"', False)])
def test_preload_imports_torch_only_if_it_is_always_installed(tmp_path, line, is_imported):
    torch = {"torch/__init__.py": "", "torch/lib/libc10.so": library("libc10.so", arch=ARCH)}
    make_wheel(tmp_path / "index", torch, name="torch", tag=TAG)
    files = {"demo/__init__.py": "", "demo/_C.so": module(needs=["libc10.so"], arch=ARCH)}
    wheel = make_wheel(tmp_path, files, tag=TAG, requires=[line], headers=["Provides-Extra: gpu"])
    report, repaired = repaired_twice(wheel, link_mode="preload", **local_index(tmp_path))
    assert report.ok
    site = install(repaired, tmp_path / "site", links=tmp_path / "index")
    command = [sys.executable, "-S", "-c", "import demo, sys; print('torch' in sys.modules)"]
    done = subprocess.run(command, cwd=site, capture_output=True, text=True)
    assert done.stdout.strip() == str(is_imported), done.stderr


NUMPY_1 = ["numpy.core._multiarray_umath", "module compiled against ABI version 0x%x"]
NUMPY_2 = ["numpy._core._multiarray_umath", *NUMPY_1]


@pytest.mark.parametrize(
    ("strings", "before", "after", "installed"),
    [
        (NUMPY_1, ["numpy>=1.21,<3"], "numpy>=1.21,<2", "1.26.4"),
        (NUMPY_1, [], "numpy<2", "1.26.4"),
        (NUMPY_1, ["numpy~=1.26"], "numpy~=1.26", "1.26.4"),
        (NUMPY_1, ['numpy; extra == "np"'], 'numpy<2; extra == "np"', None),
        (NUMPY_2, ["numpy>=1.21"], "numpy>=1.21", "2.1.0"),
        (NUMPY_1[:1], ["numpy"], "numpy", "2.1.0"),
    ],
)
def test_a_module_built_on_numpy_1_gets_the_bound(tmp_path, strings, before, after, installed):
    for version in ("1.26.4", "2.1.0"):
        make_wheel(tmp_path / "index", {}, name="numpy", version=version, tag="py3-none-any")
    texts = ", ".join(f'"{text}"' for text in strings)
    source = f"const char *texts[] = {{{texts}}};" + calling("PyImport_ImportModule", "PyCapsule_GetPointer")
    files = {"demo/_C.so": module(source=source)}
    wheel = make_wheel(tmp_path, files, requires=before, headers=["Provides-Extra: np"])
    report, repaired = repaired_twice(wheel, **local_index(tmp_path))
    assert report.wheels[0].requires == (after,)
    pins = resolves(repaired, links=tmp_path / "index")
    assert f"numpy=={installed}" in pins if installed else "numpy==" not in pins


def test_a_symlink_becomes_its_file(tmp_path):
    real = library("libx.so.1", needs=["liby.so"], arch=ARCH)
    files = {
        "demo/_C.so": module(needs=["libx.so.1"], runpath="$ORIGIN", arch=ARCH),
        "demo/libx.so.1.2": real,
    }
    files |= {"demo/lib/liby.so": library("liby.so", arch=ARCH), "demo/libx.so.1": "libx.so.1.2"}
    files |= {"demo/text": "libx.so.1.2"}
    wheel = with_modes(make_wheel(tmp_path, files, tag=TAG), {"demo/libx.so.1": 0o120777})
    report, repaired = repaired_twice(wheel)
    assert (report.ok, members_of(repaired)["demo/text"]) == (True, b"libx.so.1.2")
    assert "demo/lib/liby.so" in mapped(repaired, tmp_path)


@pytest.mark.quick
def test_a_librarys_link_that_leads_out_of_the_wheel_is_refused(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/libx.so.1": "/usr/lib/libx.so.1"}, tag=TAG)
    report = repair_wheel(
        with_modes(wheel, {"demo/libx.so.1": 0o120777}), Settings(output_dir=tmp_path / "out")
    )
    assert "symbolic link" in report.error.message


def test_a_program_gets_its_execute_bit_and_a_library_does_not(tmp_path):
    files = {"demo/tool": program(arch=ARCH), "demo/libx.so": library(arch=ARCH)}
    _, repaired = repaired_twice(with_modes(make_wheel(tmp_path, files, tag=TAG), {}))
    site = install(repaired, tmp_path / "site", links=tmp_path)
    assert subprocess.run([site / "demo/tool"]).returncode == 0
    assert not (site / "demo/libx.so").stat().st_mode & 0o111
