"""Each link mode on the case that it exists for, with NVIDIA's libraries and the real loader."""

import shutil
from contextlib import contextmanager

import pytest

from tests.support.binaries import library, module
from tests.support.installing import run_python
from tests.support.session import default_session
from tests.support.verifying import CUDART, cuda_wheel, elf_in, found, repair
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit import Settings, repair_wheel
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.runtime.load import installed

ARCH = host_arch()
TAG = f"cp312-cp312-manylinux_2_28_{ARCH}"
COMPILES = """
int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *);
int nvrtcCompileProgram(void *, int, void *);
int compile(void) {
    void *program;
    nvrtcCreateProgram(&program, "__global__ void k(int *p) { *p = 1; }", "k.cu", 0, 0, 0);
    return nvrtcCompileProgram(program, 0, 0);
}
"""
FROM_PIP = "import demo; print(next(l.split()[-1] for l in open('/proc/self/maps') if 'libcudart' in l))"


@contextmanager
def installing(wheel):
    with installed(wheel, Platform(ARCH, PythonVersion(12)), default_session()) as site:
        yield site


def native_wheel(folder, built, requires, init=""):
    return make_wheel(folder, {"demo/__init__.py": init, "demo/_C.so": built}, tag=TAG, requires=requires)


@pytest.mark.parametrize(("mode", "compiles"), [("auto", True), ("preload", True), ("runpath", False)])
def test_nvrtc_compiles_a_kernel(tmp_path, mode, compiles):
    built = module(source=COMPILES, needs=["libnvrtc.so.13"], runpath="$ORIGIN", arch=ARCH)
    report, repaired = repair(native_wheel(tmp_path, built, ["nvidia-cuda-nvrtc==13.0.88"]), link_mode=mode)
    assert found(report) == (set() if compiles else {("error", "dlopen-name")})
    with installing(repaired) as site:
        answer = run_python(
            site,
            "import ctypes, demo; print(ctypes.CDLL(demo.__path__[0] + '/_C.so').compile());"
            "print([l.split()[-1] for l in open('/proc/self/maps') if 'builtins' in l][:1])",
        )
        status, builtins = answer.stdout.splitlines()
    # A CUDA install on this machine could replace pip's builtins, so the file is what counts.
    assert (status == "0" and "site-packages/nvidia/" in builtins) == compiles, answer


@pytest.mark.parametrize(("mode", "pips_wins"), [("auto", False), ("rpath", True), ("preload", True)])
def test_an_old_nvjitlink_on_ld_library_path_loses(tmp_path, mode, pips_wins):
    old = tmp_path / "old" / "libnvJitLink.so.13"
    old.parent.mkdir()
    shutil.copy(library(old.name, arch=ARCH), old)
    built = module(needs=["libcusparse.so.12"], arch=ARCH)
    wheel = native_wheel(tmp_path, built, ["nvidia-cusparse==12.6.3.3", "nvidia-nvjitlink==13.0.88"])
    report, repaired = repair(wheel, link_mode=mode)
    assert found(report) == (set() if pips_wins else {("warning", "library-shadowed")})
    with installing(repaired) as site:
        answer = run_python(
            site,
            "import ctypes, demo; ctypes.CDLL(demo.__path__[0] + '/_C.so');"
            "print({l.split()[-1] for l in open('/proc/self/maps') if 'nvJitLink' in l})",
            env={"LD_LIBRARY_PATH": str(old.parent)},
        )
    assert (answer.returncode == 0 and str(old) not in answer.stdout) == pips_wins, answer


@pytest.mark.parametrize(("mode", "loads"), [("auto", False), ("preload", True)])
def test_packages_in_different_site_folders(tmp_path, mode, loads):
    """On aarch64, where no CUDA install of this machine can hide a failure."""
    init = (
        '"""Docs."""\nfrom __future__ import annotations\nimport ctypes\nctypes.CDLL(__path__[0] + "/_C.so")'
    )
    _, repaired = repair(cuda_wheel(tmp_path, {"demo/__init__.py": init}, runpath=None), link_mode=mode)
    with installed(repaired, Platform("aarch64", PythonVersion(12)), default_session()) as site:
        (tmp_path / "lib64").mkdir()
        shutil.move(site.site_packages / "nvidia", tmp_path / "lib64")
        answer = run_python(site, f"import sys; sys.path.append({str(tmp_path / 'lib64')!r}); {FROM_PIP}")
    assert answer.stdout.startswith(str(tmp_path / "lib64")) == loads, answer


def test_runpath_lets_users_override_and_rpath_does_not(tmp_path):
    (tmp_path / "mine").mkdir()
    shutil.copy(library(CUDART), tmp_path / "mine" / CUDART)
    wheel = cuda_wheel(tmp_path, {"demo/_C.so": module(needs=[CUDART], rpath="$ORIGIN")})
    for mode, folder in (("runpath", "mine"), ("rpath", "lib")):
        _, repaired = repair(wheel, link_mode=mode)
        assert getattr(elf_in(repaired, "demo/_C.so"), mode)
        with installed(repaired, Platform("aarch64", PythonVersion(12)), default_session()) as site:
            code = (
                "import ctypes, demo; ctypes.CDLL(demo.__path__[0] + '/_C.so');"
                "print(*{l.split('/')[-2] for l in open('/proc/self/maps') if 'libcudart' in l})"
            )
            result = run_python(site, code, env={"LD_LIBRARY_PATH": str(tmp_path / "mine")})
        assert result.stdout == f"{folder}\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b"@\n"),
        (b"x = 1", b"@\nx = 1"),
        (b"(  # no docstring\n x)", b"@\n(  # no docstring\n x)"),
        (
            b'("Docs.")\nfrom __future__ import annotations\n',
            b'("Docs.")\nfrom __future__ import annotations\n@\n',
        ),
        (b'"""Docs."""', b'"""Docs."""\n@\n'),
        (
            b'\xef\xbb\xbf# coding: utf-8\r\n"""A\r\nB"""\r\nimport os\r\n',
            b'\xef\xbb\xbf# coding: utf-8\r\n"""A\r\nB"""\r\n@\r\nimport os\r\n',
        ),
        (
            b"from __future__ import (\n annotations,\n)\nfrom . import _C\n",
            b"from __future__ import (\n annotations,\n)\n@\nfrom . import _C\n",
        ),
    ],
)
def test_the_preload_import_comes_first_and_only_once(tmp_path, before, after):
    _, once = repair(cuda_wheel(tmp_path, {"demo/__init__.py": before}), link_mode="preload")
    assert members_of(once)["demo/__init__.py"] == after.replace(
        b"@", b"from . import _wheelkit_preload  # noqa: F401"
    )
    assert repair(once, link_mode="preload")[1].read_bytes() == once.read_bytes()


def test_preload_needs_a_package(tmp_path):
    wheel = make_wheel(tmp_path, {"hook.so": library(needs=[CUDART])})
    report = repair_wheel(wheel, Settings(link_mode="preload", output_dir=tmp_path / "out"))
    assert (report.exit_code, "__init__.py" in report.error.message) == (2, True)
