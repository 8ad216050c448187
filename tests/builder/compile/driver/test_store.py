"""What the compile cache reuses. test_key.py holds it to never reuse too much."""

import os
import sys

import pytest

from tests.support.long_compiles import salt
from tests.support.projects import MODULE, build, write_files
from tests.support.toolchain_builds import seed_cache
from tms_wheelkit.builder.compile.driver.store import CompileCacheEntry, LocalStore


def test_a_flag_for_another_tool_does_not_turn_the_cache_off(cached):
    command = ["sh", "-c", "nvcc -Xptxas -v -Xcompiler=-fPIC -I$PWD/include -c $PWD/k.cu -o k.o"]
    files = {"k.cu": f'#include "k.h"\n__global__ void {salt()}() {{}}', "include/k.h": ""}
    first, second = (cached.run(files, command) for _ in range(2))
    assert cached.take_outcomes() == ["compiled", "stored", "reused"]
    assert first == second and b"registers" in second.stderr


def test_the_place_of_the_tools_own_python_does_not_count(cached, tmp_path):
    files, command = {"k.cu": f"__global__ void {salt()}() {{}}"}, ["nvcc", "-c", "k.cu"]
    cached.run(files, command)
    (tmp_path / "python").symlink_to(sys.executable)
    launcher = cached.attempt / "toolchain/bin/g++"
    launcher.write_text(launcher.read_text().replace(sys.executable, str(tmp_path / "python")))
    cached.run(files, command)
    assert cached.take_outcomes()[-1] == "reused"


@pytest.mark.quick
def test_stored_passes_are_limited_and_the_ones_in_use_stay(tmp_path):
    stores = [LocalStore(f"{number:064x}", {"CCACHE_DIR": str(tmp_path)}) for number in range(100)]
    for store in stores:
        store.put(CompileCacheEntry(b"pass"))
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        for file in files:  # as if a minute had passed
            earlier = file.stat().st_mtime - 60
            os.utime(file, (earlier, earlier))
        assert stores[0].get() and store.get()
    assert len(files) == 16
    assert not stores[1].get()


def test_flags_from_nvccs_variables_are_held_to_the_gpus(cached):
    done = cached.run({}, ["nvcc", "--dryrun", "-c", "k.cu"], {"NVCC_APPEND_FLAGS": '-arch=sm_80 -DA="b c"'})
    assert b"sm_80" not in done.stderr and b'-D "A=\\"b c\\""' in done.stderr


KERNELS = """
import os, subprocess, sysconfig
from setuptools import Extension, setup
# As torch's are, this header is in site-packages, and puts its own name in the object.
folder = sysconfig.get_path("platlib") + "/library/include"
os.makedirs(folder)
open(folder + "/library.h", "w").write("#include <vector>\\ninline const char *where() { return __FILE__; }")
flags = ["-I" + folder, "-I" + sysconfig.get_path("include"), "-g", "-c"]
out = os.path.abspath("temp-" + sysconfig.get_python_version())
os.mkdir(out)
subprocess.run(["nvcc", "-G", "-Xcompiler", "-fPIC", *flags, "k.cu", "-o", out + "/k.o"], check=True)
subprocess.run(["g++", "-fPIC", *flags, "host.cpp", "-o", out + "/host.o"], check=True)
objects = [out + "/k.o", out + "/host.o"]
setup(name="k", version="1", ext_modules=[Extension("_C", ["m.c"], extra_objects=objects, libraries=["cudart"])])
"""


def kernels(folder):
    uses = "#include <library.h>\nconst char *{}() {{ return where(); }}\n"
    files = {"k.cu": uses.format(salt()) + "__global__ void kernel() {}", "host.cpp": uses.format(salt())}
    return write_files(folder, files | {"m.c": f"int {salt()};{MODULE}", "setup.py": KERNELS})


def test_only_what_includes_pythons_headers_is_compiled_for_the_next_python(tmp_path):
    project, target = kernels(tmp_path / "project"), ("--gpu", "9.0", "--python")
    both = build(project, *target, "3.11,3.12", output=tmp_path / "both").report
    assert both["compiles"] == {"run": 4, "reused": 2}
    alone = build(project, *target, "3.12", output=tmp_path / "alone", env={"CCACHE_DISABLE": "1"}).report
    assert alone["wheels"][0]["sha256"] == both["wheels"][1]["sha256"]


# The first Python's build waits, as if for a long kernel, until the second one's object is there.
WAITS = """
import glob, time
for _ in range(600 if sys.version_info[1] == 11 else 0):
    folder = os.path.dirname(os.environ["TMPDIR"])
    if glob.glob(folder + "/next-pythons/*/m.o") and not os.listdir(folder + "/notes"):
        break
    time.sleep(0.1)
"""


def test_an_idle_core_compiles_a_slow_file_for_the_next_python(tmp_path):
    # The compile is slow because the driver waits for the slot that another one holds.
    slow = "import os, subprocess, sys\nsubprocess.Popen('gcc -wrapper sh,-c,sleep\\\\ 3 -c x.c -o x.o', shell=True)\n"
    slow += "import time; time.sleep(1)\nfrom setuptools import Extension, setup\n"
    setup = slow + 'setup(name="k", version="1", ext_modules=[Extension("_C", ["m.c"])])\n' + WAITS
    project = write_files(
        tmp_path / "project", {"m.c": f"int {salt()};{MODULE}", "x.c": "", "setup.py": setup}
    )
    both = build(project, "-j1", "--python", "3.11,3.12", output=tmp_path / "both").report
    assert both["compiles"]["reused"] == 1
    alone = build(project, "--python", "3.12", output=tmp_path / "alone", env={"CCACHE_DISABLE": "1"}).report
    assert alone["wheels"][0]["sha256"] == both["wheels"][1]["sha256"]


@pytest.mark.parametrize("cuda", [pytest.param("12.8", marks=pytest.mark.real), "13.0"])
def test_results_serve_under_another_cache_path_and_project_name(tmp_path, cuda):
    project, arguments = (
        kernels(tmp_path / "project"),
        ("--gpu=9.0", "--cuda", cuda, "--objects", tmp_path / "o"),
    )
    first = build(project, *arguments, output=tmp_path / "first").report
    moved = project.rename(tmp_path / "another name")
    env = {"TMS_WHEELKIT_CACHE_DIR": seed_cache(tmp_path / "some where" / "else")}
    second = build(moved, *arguments, output=tmp_path / "second", env=env).report
    assert second["compiles"] == {"run": 0, "reused": 3}
    assert first["wheels"][0]["sha256"] == second["wheels"][0]["sha256"]
