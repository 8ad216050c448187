"""Version needs and glibc's symbols, against glibc 2.28's loader under the emulator."""

import random
import shutil
import subprocess

import pytest

from tests.support.binaries import compilers, library, program
from tests.support.elf_bytes import ElfBytes
from tests.support.verifying import calling, defining, found, verify
from tests.support.wheels import make_wheel
from tms_wheelkit.loader import known_symbols

OPEN = "import ctypes\nctypes.CDLL(__path__[0] + '/libk.so')"
OPENER = "#include <dlfcn.h>\nint main(int count, char **words) { return !dlopen(words[1], RTLD_NOW); }"
AS_PYTHON = ("-Wl,--no-as-needed", "-ldl", "-lpthread", "-lutil", "-lm")


def judged(folder, files, *, python=OPEN, tag="py3-none-manylinux_2_28_aarch64"):
    """Return the errors and warnings, and whether a process with Python's libraries can open libk.so."""
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        shutil.copy(path, folder / name)
    opener = program(source=OPENER, flags=AS_PYTHON)
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *compilers("aarch64").run_prefix, opener]
    opens = subprocess.run([*command, folder / "libk.so"], capture_output=True, timeout=60).returncode == 0
    members = {f"demo/{name}": path for name, path in files.items()} | {"demo/__init__.py": python}
    return found(verify(make_wheel(folder, members, tag=tag))), opens


def without_first_need(path, folder):
    return ElfBytes(path).tag("DT_NEEDED").saved(folder / "edited")


@pytest.mark.parametrize("through", [None, "libv.so", "libother.so"])
@pytest.mark.parametrize("is_weak", [False, True])
def test_a_version_need_of_a_library_that_is_not_linked(tmp_path, through, is_weak):
    versioned = library("libv.so", flags=["-Wl,--default-symver"])
    files = {"libv.so": versioned}
    if through:
        files["libother.so"] = library("libother.so", source=defining("other"), runpath="$ORIGIN")
        needs = [files[through]] if through == "libv.so" else []
        files["libmiddle.so"] = library("libmiddle.so", source="", needs=needs, runpath="$ORIGIN")
    needs = [versioned, *([files["libmiddle.so"]] if through else [])]
    elf = ElfBytes(library(source=calling("answer"), needs=needs, runpath="$ORIGIN")).tag("DT_NEEDED")
    if is_weak:
        elf.put(elf.section(".gnu.version_r") + 20, "H", 2)
    findings, opens = judged(tmp_path / "site", files | {"libk.so": elf.saved(tmp_path / "edited")})
    assert opens is (through == "libv.so")
    assert findings == (set() if opens else {("error", "elf-malformed")})


@pytest.mark.parametrize(("symbol", "flag"), [("cos", "-lm"), ("shm_open", "-lrt"), ("_Znwm", "-lstdc++")])
def test_a_version_need_of_one_of_the_machines_libraries(tmp_path, symbol, flag):
    edited = without_first_need(library(source=calling(symbol), flags=["-Wl,--no-as-needed", flag]), tmp_path)
    findings, opens = judged(tmp_path / "site", {"libk.so": edited})
    assert opens is (flag == "-lm")
    assert findings == (set() if opens else {("error", "elf-malformed")})


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.real)])
def test_which_of_glibcs_libraries_had_a_symbol(tmp_path, count):
    rng, groups = random.Random(0), {}
    for name, fact in known_symbols.symbols_missing_in_old_glibc().items():
        if not name.startswith("_") and "f128" not in name:
            groups.setdefault(fact, []).append(name)
    groups[(2, 0), ""] = ["cos", "dlopen", "forkpty", "pthread_create", "clock_gettime", "sem_open"]
    for (_, home), names in sorted(groups.items()):
        for name in rng.sample(names, min(count, len(names))):
            for needs in [[], [home]] if home else [[]]:
                # With no libc to link against, the symbol gets no version.
                built = library(source=calling(name), flags=["-nostdlib", "-w"], needs=needs)
                findings, opens = judged(tmp_path / name, {"libk.so": built})
                assert findings == (set() if opens else {("error", "symbol-missing")}), (name, needs)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, {("error", "symbol-missing")}),
        ({"tag": "py3-none-manylinux_2_34_aarch64"}, set()),
        ({"python": f"import torch\n{OPEN}"}, {("warning", "symbol-missing")}),
    ],
)
def test_librt_matters_only_under_an_old_tag(tmp_path, change, expected):
    assert judged(tmp_path, {"libk.so": library(source=calling("shm_open"))}, **change)[0] == expected


@pytest.mark.parametrize("inner", [{"needs": ["librt.so.1"]}, {"source": defining("shm_open")}])
def test_a_late_symbol_may_come_through_another_library(tmp_path, inner):
    files = {"libinner.so": library("libinner.so", **inner)}
    files["libk.so"] = library(source=calling("shm_open"), needs=["libinner.so"], runpath="$ORIGIN")
    assert judged(tmp_path, files) == (set(), True)
