"""The compile cache against a compiler that has none, over generated edits.

Each edit puts a new marker where only one pass of the compiler can see it. One build command runs them all, since
what is under test is the compilers that a build is given.
"""

import json
import random
import shlex
import sys

import pytest

from tests.support.long_compiles import salt
from tests.support.projects import MODULE, build, write_files
from tests.support.toolchain_builds import run_in_build, seed_cache

PASSES = {
    "later GPU": "defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 1000",
    "host": "!defined(__CUDA_ARCH__)",
}
# Runs in the build's environment: for each step, its files, then the compile with and without the cache.
PLAYER = """
import json, os, pathlib, re, subprocess, sys
results = []
for step in json.loads(pathlib.Path("steps.json").read_text()):
    for name, text in step["files"].items():
        path = pathlib.Path(name)
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True) if text is None else path.write_text(text)
    seen = []
    for off in ("", "1"):
        pathlib.Path("stats").write_text("")
        env = os.environ | step["env"] | {"WHEELKIT_NO_COMPILE_CACHE": off, "CCACHE_STATSLOG": "stats"}
        subprocess.run([*step["command"], "-c", "-o", "k.o"], env=env, check=True)
        found = re.findall(rb"MARK_\\w+|-arch sm_\\d+[ -~]*", pathlib.Path("k.o").read_bytes())
        seen.append(sorted({each.decode() for each in found}))
        seen.append("cache_hit" in pathlib.Path("stats").read_text())
    results.append(seen)
pathlib.Path(sys.argv[1]).write_text(json.dumps(results))
"""
KERNEL = """
#if {condition}
#include "quoted.h"
#include <searched.h>
#include <system.h>
#if __has_include("optional.h")
#define OPTIONAL "MARK_present"
#else
#define OPTIONAL "MARK_absent"
#endif
#define TEXT(x) #x
#define TEXT_OF(x) TEXT(x)
#define DEFINED TEXT_OF(A) " " TEXT_OF(B) " " TEXT_OF(C)
#define MARKS "{source} " QUOTED " " SEARCHED " " SYSTEM " " OPTIONAL " " FORCED " " DEFINED
#else
#define MARKS ""
#endif
const char *on_host() {{ return MARKS; }}
#ifdef __CUDACC__
__global__ void on_device(const char **out) {{ *out = MARKS; }}
#endif
"""


def generated_steps(compiler, condition, salt, seed):
    """Every kind of edit once, in an order that the seed decides, and then no edit at all."""
    source = "k.cu" if compiler == "nvcc" else "k.cpp"
    flags = {"A": "-DA=MARK_a", "B": "-DB=MARK_b"}
    env = {}

    def header(name, macro):
        return lambda mark: {name: f'#define {macro} "{mark}"\n'}

    def flag(key, template):
        return lambda mark: flags.update({key: template.format(mark)})

    edits = {
        "source": lambda mark: {source: f"int {salt};" + KERNEL.format(condition=condition, source=mark)},
        "header": header("quoted.h", "QUOTED"),
        "system header": header("system/system.h", "SYSTEM"),
        "forced header": header("forced.h", "FORCED"),
        "new header that hides another": header("early/searched.h", "SEARCHED"),
        "new header that is only asked about": lambda mark: {"optional.h": ""},
        "definition": flag("A", "-DA={}"),
    }
    first = {"late/searched.h": '#define SEARCHED "MARK_late"\n', "early/other.h": ""}
    for name in ("source", "header", "system header", "forced header"):
        first |= edits[name]("MARK_first")
    if compiler == "nvcc":
        flags["plain"] = "--no-compress"  # so that the marks can be seen in the object
        edits |= {
            "host compiler's definition": flag("B", "-Xcompiler=-DB={}"),
            "variable": lambda mark: env.update(NVCC_APPEND_FLAGS=f"-DC={mark}"),
            "GPU": flag("GPU", "-gencode=arch=compute_90a,code=sm_90a -arch=sm_80"),
        }

    def step(name, files):
        searched = "-Iearly -Ilate -isystem system -include forced.h -MMD"
        # As a project that brings a cache of its own calls it.
        command = f"ccache {compiler} {searched} {' '.join(flags.values())} {source}".split()
        return {"name": name, "files": files or {}, "command": command, "env": dict(env)}

    steps = [step("first", first)]
    for number, name in enumerate(random.Random(seed).sample(sorted(edits), len(edits))):
        steps.append(step(name, edits[name](f"MARK_{number}")))
    return [*steps, step("nothing", {})]


@pytest.mark.parametrize(
    ("compiler", "seen_by"), [("nvcc", "later GPU"), ("nvcc", "host"), ("g++", "host")], ids=str
)
def test_no_edit_is_missed(tmp_path, compiler, seen_by):
    new = salt()  # so that no earlier run has stored these
    steps = generated_steps(compiler, PASSES[seen_by], new, seed=seen_by)
    files = {"steps.json": json.dumps(steps), "play.py": PLAYER, "demo.py": ""}
    setup = "from setuptools import setup; setup(name='demo', version='1', py_modules=['demo'])"
    project = write_files(tmp_path / "project", files | {"setup.py": setup})
    play = shlex.join([sys.executable, "play.py", str(tmp_path / "results.json")])

    build(
        project,
        "--gpu",
        "h100,b200",
        "--ignore",
        "no-gpu-code",
        "--before-build",
        play,
        output=tmp_path / "out",
    )

    results = json.loads((tmp_path / "results.json").read_text())
    before = None
    for step, (cached, was_hit, uncached, _) in zip(steps, results, strict=True):
        assert cached == uncached, step["name"]
        assert (uncached == before) == was_hit == (step["name"] == "nothing"), step["name"]
        before = uncached


def test_a_flag_for_another_tool_does_not_turn_the_cache_off(tmp_path):
    compile_once = "nvcc -Xptxas -v -Xcompiler=-fPIC -I$PWD/include -c $PWD/k.cu -o k.o"
    script = f"export CCACHE_STATSLOG=stats; {compile_once}; grep -c cache_hit stats || true"
    files = {"k.cu": f'#include "k.h"\n__global__ void {salt()}() {{}}', "include/k.h": ""}
    first, second = (run_in_build(tmp_path, script, files=files, arch=()) for _ in range(2))
    assert (first[-1], second[-1]) == ("0", "1") and first[:-1] == second[:-1]
    assert any("registers" in line for line in first)


def test_nvccs_key_says_which_cpu_native_stands_for(tmp_path):
    script = """
    key() { WHEELKIT_KEYING=1 "$CUDA_HOME/../passes/nvcc" -E "$@" k.cu | grep -E '^ +-m(arch|cpu)=' || true; }
    key -Xcompiler -O2,-mtune=native,-march=native | sort -u > in_key
    gcc -mtune=native -march=native -Q --help=target | grep -E '^ +-m(arch|cpu)=' | sort | cmp - in_key
    key -Xcompiler -O2
    """
    assert run_in_build(tmp_path, script, files={"k.cu": ""}, arch=()) == []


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


@pytest.mark.real
@pytest.mark.parametrize("cuda", ["12.8", "13.0"])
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
