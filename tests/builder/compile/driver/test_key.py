"""After any change of a flag, a variable or a file, a cached compile equals one with the cache off.

The two run in different builds, whose folders have different names.
"""

import os
import random
import re
import subprocess

import pytest

from tests.support.driver import (
    bare_gcc,
    bare_nvcc,
    draw_gcc_flag,
    draw_nvcc_flag,
    gcc_options,
    nvcc_options,
    through_nvcc,
)
from tests.support.long_compiles import salt

# Most flags change something of this.
CODE = """
#include "quoted.h"
#include <searched.h>
#if __has_include("optional.h")
int present;
#endif
enum size { SMALL };
struct padded { char c; long l; enum size s; };
static int twice(int x) { return 2 * x; }
const char *name = __FILE__;
float sum(struct padded *p, float *x, int n) {
  char buffer[64]; float s = QUOTED + SEARCHED;
  for (int i = 0; i < n; i++) s += x[i] * x[i] / p[i].c + twice(p[i].s) + (buffer[i] = p[i].c);
  return s + buffer[n];
}
#ifdef __CUDACC__
__global__ void kernel(float *a) { a[0] = a[1] * a[2] + a[3] / sqrtf(a[4]) + QUOTED; }
#endif
"""
FILES = {
    "src/k.c": CODE,
    "src/k.cu": CODE,
    "src/quoted.h": "#define QUOTED 1\n",
    "early/other.h": "",
    "late/searched.h": "#define SEARCHED 2\n",
    "given.txt": "\n",
    "out/other.o": "",
}
SEARCH = ["-Iearly", "-Ilate"]
GCC = ["gcc", *SEARCH, "-O1", "-frandom-seed=1", "-c", "src/k.c", "-o", "out/k.o"]
NVCC = ["nvcc", *SEARCH, "-c", "src/k.cu", "-o", "out/k.o"]


@pytest.fixture
def check(cached, uncached):
    def same_with_and_without(files, command, variables=None):
        """Return what the cache did."""
        cached.take_outcomes()
        got, expected = (build.run(files, command, variables) for build in (cached, uncached))
        assert (got.status, got.files.keys()) == (expected.status, expected.files.keys()), command
        differing = {name for name in got.files if got.files[name] != expected.files[name]}
        outcomes = cached.take_outcomes()
        if "reused" in outcomes:
            assert not differing, command
        elif differing and outcomes:  # a few flags put the time or the build's folder in a file
            assert "out/k.o" not in differing or uncached.run(files, command, variables) != expected, command
        return outcomes

    return same_with_and_without


def check_flags(check, command, flags):
    """Each flag after a compile without it, and then again if that was stored. Return how many were."""
    assert check(FILES, command)[-1] in ("stored", "reused")
    stored = 0
    for words, files in flags:
        if "stored" in check(FILES | files, [*command, *words]):
            assert check(FILES | files, [*command, *words])[-1] == "reused", words
            stored += 1
    return stored


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.real)])
def test_flags_from_gccs_list(check, count):
    draw = random.Random(count)
    # Nine in ten options are warnings, parameters, or another language's, so each kind is drawn apart.
    kinds = {}
    for option in gcc_options():
        kinds.setdefault(re.match(r"--?(warn|param|machine|[Wfmg]|)", option)[0], []).append(option)
    options = [draw.choice(kinds[draw.choice([*kinds, "-f", "-f"])]) for _ in range(count)]
    assert check_flags(check, GCC, [(draw_gcc_flag(draw, option), {}) for option in options]) > count / 4


@pytest.mark.parametrize("count", [3, pytest.param(1000, marks=pytest.mark.real, id="all")])
def test_flags_from_nvccs_list(check, count):
    draw = random.Random(1)
    options = draw.sample(nvcc_options(), min(count, len(nvcc_options())))
    assert check_flags(check, NVCC, [(draw_nvcc_flag(draw, option), {}) for option in options])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.real) for seed in range(1, 8))])
def test_flags_for_nvccs_tools(check, seed):
    for option, flags in (("-Xcompiler", ("-fshort-enums", "-fpack-struct")), ("-Xptxas", ("-O0", "-O1"))):
        for flag in flags:
            words, files = through_nvcc(random.Random(f"{seed}{option}"), option, flag)
            assert check(FILES | files, [*NVCC, *words])[-1] in ("stored", "reused")


@pytest.mark.parametrize(
    "flags",
    [
        "-MD", "-MMD -MP -MF deps -MT target", "--write-dependencies", "-Wp,-MD,deps", "-g3", "-gsplit-dwarf",
        "-fstack-usage", "--coverage", "-save-temps=cwd", "-fopt-info-all=info", "-Wa,-a=listing", "-Wa,-a",
        "-fdump-tree-original", "-fsyntax-only", "-P", "-flto", "-aux-info protos", "-fcallgraph-info",
        "-fdiagnostics-format=sarif-file", "-time=times", "-fsave-optimization-record", "-dumpbase other -fstack-usage",
    ],
)  # fmt: skip
def test_a_compile_that_writes_other_files_writes_them_every_time(check, flags):
    for _ in range(2):
        assert "failed" not in check(FILES, [*GCC, *flags.split()])


def test_nvcc_writes_its_dependencies_for_a_reused_object(check):
    command = [*NVCC, "--generate-dependencies-with-compile", "--dependency-output", "out/k.o.d"]
    assert [check(FILES, command)[-1] for _ in range(2)][1] == "reused"


def test_nvcc_still_refuses_a_dependency_file_that_it_is_not_asked_to_write(check):
    check(FILES, NVCC)
    assert check(FILES, [*NVCC, "--dependency-output", "out/k.o.d"]) == ["failed"]


def traced(build, files, command):
    """Return the project's files that the compile opens or looks for."""
    trace = ["strace", "-f", "-qq", "-s999", "-e", "trace=%file", "-o", build.attempt / "trace"]
    assert build.run(files, [*trace, *command]).status == 0
    calls = re.findall(
        r'(?m)^\d+ +\w+\((?:AT_FDCWD, )?"([^"/][^"]*)"(.*)', (build.attempt / "trace").read_text()
    )
    paths = {os.path.normpath(path) for path, _ in calls}
    written = {os.path.normpath(path) for path, rest in calls if "O_CREAT" in rest}
    folders = {path.rpartition("/")[0] for path in (*paths, *files)}
    return sorted(path for path in paths - written - folders if not path.startswith(".") and path[-1] != "/")


ASSEMBLY = '__asm__(".section .rodata\\n\\t.incbin\\t\\"blob.txt\\"\\n\\t.include \\"more.inc\\"\\n.text");'
READERS = {
    "headers": (
        [*GCC, "-include", "forced.h", "-imacros", "macros.h", "-g"],
        {"forced.h": "", "macros.h": ""},
    ),
    "options": (
        [*GCC, "@outer.rsp", "-Wa,@as.rsp", "-Wp,@cpp.rsp", "-specs=own.specs", "-Btools"],
        {
            "outer.rsp": "@'in ner.rsp'",
            "in ner.rsp": "-g",
            "as.rsp": "@more.rsp",
            "more.rsp": "-W",
            "cpp.rsp": "-DA",
        }
        | {"own.specs": "%include <more.specs>\n", "more.specs": "", "tools/other": ""},
    ),
    "assembly": (GCC, {"src/quoted.h": f"#define QUOTED 1\n{ASSEMBLY}", "blob.txt": "", "more.inc": ""}),
    "profile": ([*GCC, "-fprofile-use", "-w"], {}),
    "nvcc": (
        [*NVCC, "-optf", "nvcc.rsp", "-Xptxas", "-optf,ptxas.rsp", "-Xcompiler", "@gcc.rsp"],
        {"nvcc.rsp": "-O1", "ptxas.rsp": "-O1", "gcc.rsp": "-fPIC"},
    ),
}


NVCC_LATE_HEADERS = ("early/crt/host_runtime.h", "late/fatbinary_section.h", "out/fatbinary_section.h")


@pytest.mark.parametrize(("name", "most"), [*((name, 12) for name in READERS if name != "nvcc"), ("nvcc", 4)])
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.real)], ids=["some", "all"])
def test_each_file_that_strace_sees_a_compile_use_counts(check, uncached, name, most, every):
    command, files = READERS[name][0], FILES | READERS[name][1]
    used = traced(uncached, files, command)
    assert READERS[name][1].keys() - {"tools/other"} <= set(used)
    absent = [path for path in used if path not in files]
    chosen = random.Random(name).sample(absent, min(len(absent), most * (5 if every else 1)))
    late = [path for path in absent if path in NVCC_LATE_HEADERS]
    assert "failed" not in check(files, command)
    for path in dict.fromkeys([*(path for path in used if path in files), *chosen, *late]):
        check(files | {path: "\n#error changed\n@!"}, command)


def test_a_change_that_the_preprocessor_drops_counts(check):
    """Debug information has columns."""
    for spaces in (" ", "  "):
        files = FILES | {"src/quoted.h": f"#define QUOTED 1\nint{spaces}spaced;"}
        assert check(files, [*GCC, "-g"]) == ["compiled", "stored"]


@pytest.mark.parametrize("macro", ["__DATE__", "__TIME__", "JOIN(__DA, TE__)"])
def test_the_date_counts(check, macro):
    files = FILES | {"src/quoted.h": f"#define QUOTED 1\n#define JOIN(a, b) a##b\nchar *date = {macro};"}
    for date in ("1700000000", "1800000001"):
        check(files, GCC, {"SOURCE_DATE_EPOCH": date})


def test_a_changed_part_of_nvcc_counts(check, cached, uncached):
    check(FILES, NVCC)
    headers = [build.attempt / "toolchain/cuda/include/crt/host_runtime.h" for build in (cached, uncached)]
    for header in headers:
        header.write_text(f"{header.read_text()}\n#ifndef ADDED\n#define ADDED\nint added;\n#endif\n")
    assert check(FILES, NVCC) == ["compiled", "stored"]


GETENV = r"""
#include <string.h>
#include <unistd.h>
#include <fcntl.h>
extern char **environ;
char *getenv(const char *name) {
  int log = open(LOG, O_WRONLY | O_APPEND), size = strlen(name);
  write(log, name, size); write(log, "\n", 1); close(log);
  for (char **each = environ; *each; each++)
    if (!strncmp(*each, name, size) && (*each)[size] == '=') return *each + size + 1;
  return 0;
}
"""


@pytest.mark.parametrize("command", [GCC, pytest.param(NVCC, marks=pytest.mark.real)], ids=["gcc", "nvcc"])
def test_each_variable_that_the_compilers_look_at_counts(check, uncached, tmp_path, command):
    (log := tmp_path / "log").touch()
    spy = ["gcc", "-w", "-shared", "-fPIC", f'-DLOG="{log}"', "-xc", "-", "-o", tmp_path / "spy.so"]
    subprocess.run(spy, input=GETENV.encode(), check=True)
    bare = bare_gcc() if command is GCC else bare_nvcc()
    dated = FILES | {"src/quoted.h": "#define QUOTED 1\nconst char *date = __DATE__;"}
    assert uncached.run(dated, [*bare, *command[1:]], {"LD_PRELOAD": str(tmp_path / "spy.so")}).status == 0
    names = sorted(set(log.read_text().split()) - {"PATH", "TMPDIR", "LD_LIBRARY_PATH"})
    assert {"CPATH", "SOURCE_DATE_EPOCH"} <= set(names)
    check(FILES, command)
    for name in names:
        value = "-O0" if "FLAGS" in name else "7" if "EPOCH" in name else "extra"
        check(FILES | {"extra/optional.h": ""}, command, {name: value})


# Ways to look for a header, with {} for its name. Each is followed by code that shows whether it was found.
LOOKUPS = [
    '#if __has_include("{0}")\n#include "{0}"\n#endif',
    "#if __has_include(<{0}>)\n#include <{0}>\n#endif",
    "#if defined(__has_include) && __has_include ( /* why */ \\\n<{0}>)\nint ONCE;\n#endif",
    "#define HAS(name) __has_include(name)\n#define ALSO(x) HAS(x)\n#if ALSO(<{0}>)\nint ONCE;\n#endif",
    '#define NAME "{0}"\n#if __has_include(NAME)\nint ONCE;\n#endif\n#undef NAME',
    "#define TEXT(x) #x\n#if __has_include(TEXT({0}))\nint ONCE;\n#endif",
    '#define ALIAS __has_include\n#if ALIAS("{0}")\nint ONCE;\n#endif',
    "#define HAS(name) __has_include(name)\n#define WORD {0}\n#if HAS(<WORD>)\nint ONCE;\n#endif\n#undef WORD",
    "#if __has_include_next(<{0}>)\n#include_next <{0}>\n#endif",
    '#include "{0}"',
    "#define ANGLED <{0}>\n#include ANGLED\n#undef ANGLED",
]
FOLDERS = ["", "src/", "early/", "early/sub/", "absent/", "late/", "late/sub/", "system/"]
NAMES = ["a.h", "sub/b.h", "../c.h", "d"]


@pytest.mark.parametrize(("command", "seed"), [*((GCC, seed) for seed in range(len(LOOKUPS))), (NVCC, 0)])
@pytest.mark.parametrize("steps", [6, pytest.param(40, marks=pytest.mark.real)])
def test_headers_that_appear_hide_another_change_or_go(check, command, seed, steps):
    draw = random.Random(seed)
    name, place = draw.choice(NAMES), draw.choice(["src/quoted.h", "late/searched.h"])
    files = FILES | {place: f"{FILES[place]}int {salt()};\n{LOOKUPS[seed].format(name)}\n"}
    paths = [os.path.normpath(folder + name) for folder in FOLDERS if folder or name[0] != "."]
    if "has_include" not in LOOKUPS[seed]:
        files[paths.pop()] = "int last;"
    command = [*command, "-Iabsent", "-isystem", "system", "-MD"]
    for step in range(steps if command[0] == "gcc" else steps // 2):
        assert "failed" not in check(files, command)
        path = draw.choice(paths)
        if path in files and draw.random() < 0.6:
            del files[path]
        else:
            files[path] = f"int step{step};"


@pytest.mark.parametrize(("command", "source"), [(GCC, "src/k.c"), (NVCC, "src/k.cu")], ids=["gcc", "nvcc"])
def test_a_hit_runs_the_preprocessor_only_if_a_header_may_have_changed(cached, command, source):
    def preprocesses(files):
        trace = ["strace", "-f", "-qq", "-s999", "-e", "trace=execve", "-o", cached.attempt / "trace"]
        assert cached.run(files, [*trace, *command, "-MD"]).status == 0
        lines = (cached.attempt / "trace").read_text().splitlines()
        return any("/cc1" in line and '"-dI"' in line for line in lines)

    files = FILES | {source: f"int {salt()};{CODE}"}
    assert preprocesses(files)
    assert not preprocesses(files | {"src/unrelated.h": "", "early/new.o": ""})
    assert preprocesses(files | {"early/optional.h": ""})


PASSES = {"later GPU": "defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 1000", "host": "!defined(__CUDA_ARCH__)"}
ONE_PASS = """
#if {}
#include "only.h"
#else
#define ONLY 0
#endif
int on_host() {{ return ONLY; }}
__global__ void on_device(int *out) {{ *out = ONLY; }}
"""


@pytest.mark.parametrize("condition", PASSES.values(), ids=PASSES)
def test_an_edit_that_only_one_of_nvccs_passes_sees(check, condition):
    files = FILES | {"src/k.cu": f"int {salt()};{ONE_PASS.format(condition)}"}
    # As a project that brings a cache of its own calls it.
    outcomes = [
        check(files | {"src/only.h": f"#define ONLY {value}"}, ["ccache", *NVCC]) for value in (1, 2, 1)
    ]
    assert outcomes == [["compiled", "stored"], ["compiled", "stored"], ["reused"]]
