"""A command does the same through the driver as with the bare compiler, apart from the changes that the docs list."""

import random
import re
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builder.compile.driver.test_key import FILES
from tests.support.driver import (
    bare_gcc,
    bare_nvcc,
    draw_gcc_flag,
    draw_nvcc_flag,
    for_nvcc,
    gcc_options,
    nvcc_options,
)
from tms_wheelkit.builder.compile.driver.arguments import GCC, INPUT, NVCC, parse, split_words

GPUS = ["-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_100,code=sm_100"]
MODES = ["-c -o k.o", "-S -o -", "-E", "-shared -fPIC -o k.so", "-MM", "-c", "-r -o k.o"]
# These print or record the command itself, or the time.
SHOWS_THE_COMMAND = re.compile(
    r"-v$|--verbose|-###|-time|-fverbose-asm|report|-Q$|-dump|-print|-help|-d[A-Za-z]?$"
)


@pytest.fixture
def compare(cached, tmp_path):
    def same_as_bare(name, words, files=FILES, added=()):
        bare = [*bare_nvcc(), *added] if name == "nvcc" else bare_gcc(name)
        folder, variables = tmp_path / "work", {"PWD": "/proc/self/cwd"}
        expected = cached.run(files, [*bare, *words], variables, folder)
        got = cached.run(files, [name, *words], variables, folder)
        assert (got.status, got.files.keys()) == (expected.status, expected.files.keys()), (words, got.stderr)
        if (got.stdout, got.files) != (expected.stdout, expected.files):
            again = cached.run(files, [*bare, *words], variables, folder)
            assert again != expected or any(map(SHOWS_THE_COMMAND.search, words)), words
        return got, expected

    return same_as_bare


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.real)])
def test_gcc_with_flags_from_its_list(compare, count):
    draw, passed = random.Random(count), 0
    plain = [option for option in gcc_options() if not re.match(r"--?(W|warn|param|no-)", option)]
    for _ in range(count):
        flag = draw_gcc_flag(draw, draw.choice(plain))
        words, files = ["-Ilate", "-frandom-seed=1", "src/k.c", *draw.choice(MODES).split()], FILES
        if draw.random() < 0.3:
            flag, files = ["@flags"], FILES | {"flags": shlex.join(flag)}
        got, _ = compare(draw.choice(["gcc", "g++"]), draw.choice([flag + words, words + flag]), files)
        passed += not got.status
    assert passed > count / 3


@pytest.mark.parametrize("flag", ["--print-libgcc-file-name", "-dumpmachine", "-print-multi-lib"])
def test_a_compile_that_only_prints(compare, flag):
    got, _ = compare("g++", ["src/k.c", "-c", "-o", "k.o", flag])
    assert got.stdout and not got.status


REWRITTEN_NVCC_OPTIONS = ("-arch", "-code", "-gencode", "-t", "-dlto", "-lto")


def plan(words, folder):
    done = subprocess.run([*bare_nvcc(), "--dryrun", *words], cwd=folder, capture_output=True, text=True)
    return done.returncode, re.sub(r"tmpxft_\w+(-\d+)?", "", done.stderr)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.real) for seed in range(1, 5))])
def test_nvcc_plans_the_same_with_each_option_of_its_list(tmp_path, seed):
    draw = random.Random(seed)
    (tmp_path / "given.txt").write_text("-O1")
    for option in nvcc_options():
        if option[1] not in REWRITTEN_NVCC_OPTIONS:
            words = [
                *draw_nvcc_flag(draw, option),
                "k.cu",
                GPUS[0],
                "--objdir-as-tempdir",
                "--frandom-seed=1",
            ]
            assert plan(for_nvcc(*words, gpus=["90"]), tmp_path) == plan(words, tmp_path), words


def test_the_parser_knows_which_options_take_the_next_word():
    for long, short, values in nvcc_options():
        first, second = (parse([name, "next"], NVCC) for name in (long, short))
        assert first.has(INPUT) == second.has(INPUT) == (not values), long
        assert not values or first.arguments[0].option == second.arguments[0].option
    listed = set(gcc_options())
    for option in listed:
        is_flag = (
            re.match(r"-[Wfmg]|--(warn|machine|param|debug|std|no-)", option) or f"-f{option[2:]}" in listed
        )
        if not is_flag and "=" not in option:
            said = subprocess.run(
                [*bare_gcc(), "-###", "-c", option, "next.c"], capture_output=True, text=True
            )
            if "error" not in said.stderr or "no input files" in said.stderr:
                takes_it = "no input files" in said.stderr or (
                    "COLLECT_GCC" in said.stderr and "cc1" not in said.stderr
                )
                assert parse([option, "next.c"], GCC).has(INPUT) != takes_it or said.stdout, option


@settings(max_examples=150)
@given(st.text("ab \t\n\\'\"", max_size=12))
def test_an_options_file_is_split_as_gcc_splits_it(tmp_path_factory, text):
    (file := tmp_path_factory.mktemp("options") / "flags").write_text(f"x{text}x")
    said = subprocess.run([*bare_gcc(), "-c", f"@{file}"], capture_output=True, text=True).stderr
    words = re.findall(r"(?s)gcc: warning: (.*?): linker input file unused", said)
    # gcc indents the later lines of a message, so spaces after a line break cannot be told from its own.
    ours = split_words(f"x{text}x", GCC.quotes)
    assert [re.sub(r"\n +", "\n", each) for each in words] == [re.sub(r"\n +", "\n", each) for each in ours]


@pytest.mark.parametrize(
    "first", ["-DA=1", '-DA="1', "-DA=1\\", "-DA=1 -Ia\0b -DC=3", "@first @first @first"]
)
def test_an_options_file_ends_where_gcc_ends_it(compare, first):
    files = {"first": first, "second": "-DB=2", "k.c": "A B C"}
    got, expected = compare("gcc", ["-E", "-P", "@first", "@second", "k.c"], files)
    assert got == expected


SMALL = {
    "f.c": "const char *f(void) { return TEXT; }",
    "h.h": "#include <vector>",
    "d.cu": "__device__ int d(int x) { return x + 1; }\n__global__ void k(int *p) { *p = d(*p); }",
    "quotes.rsp": '-DA="x y" -DB=\\\\\\"z\\\\\\" -I"."',
    "macros.cu": "A B",
}


@pytest.mark.parametrize(
    "line",
    [
        "gcc -shared -fPIC '-DTEXT=\"a:/usr/local/cuda/b\"' f.c -o f.so '-Wl,-rpath,$ORIGIN:/usr/local/cuda/lib64'",
        "gcc -c '-DTEXT=\"/usr/local/cuda/b\"' f.c --output=f.o",
        "g++ -x c++-header h.h -o h.gch -fsyntax-only",
        "gcc -c '-DTEXT=0\n \n' f.c",
        "gcc -E -x c -",
        "gcc -c f.c -o",
        "gcc @missing",
        "gcc --version",
        "gcc -dumpmachine",
        "nvcc --version",
        "nvcc --list-gpu-code",
    ],
)
def test_what_a_project_may_run(compare, line):
    name, *words = shlex.split(line)
    got, expected = compare(name, words, SMALL)
    assert got == expected


def test_a_precompiled_header_needs_no_c(cached):
    done = cached.run(SMALL, shlex.split("g++ -shared -x c++-header h.h -o h.gch"))
    assert done.status == 0 and done.files["h.gch"].startswith(b"gpch")


def test_quotes_in_nvccs_options_file_keep_their_meaning(cached, tmp_path):
    words = ["-E", "-optf", "quotes.rsp", "macros.cu"]
    got, expected = (
        cached.run(SMALL, [*nvcc, *words]).stdout.splitlines()[-1] for nvcc in (["nvcc"], bare_nvcc())
    )
    assert got == expected == b'x y "z"'


@pytest.mark.parametrize("first", ["-DA=1", "-DA=1 -I"])
def test_nvcc_parses_each_options_file_by_itself(cached, first):
    files, words = SMALL | {"first": first, "second": "-DB=2"}, ["-E", "-optf", "first,second", "macros.cu"]
    got, expected = (cached.run(files, [*nvcc, *words]) for nvcc in (["nvcc"], bare_nvcc()))
    assert (got.status, got.stdout[-5:]) == (expected.status, expected.stdout[-5:])


def test_a_file_of_templates_alone_gives_the_same_object_each_time(cached):
    """nvcc names such a file's private symbols after its process id, unless it is given a seed."""
    source = "namespace { __global__ void k() {} } template <int> void f() { k<<<1, 1>>>(); } template void f<N>();"

    def symbols(number):
        command = ["nvcc", "-c", "k.cu", f"-DN={number}"]
        made = cached.run({"k.cu": source}, command, {"CCACHE_DISABLE": "1"}).files["k.o"]
        return set(re.findall(rb"_GLOBAL__N__\w+", made))

    assert symbols(1) == symbols(1) != symbols(2)


def test_nvcc_makes_the_same_object(compare):
    words = ["-c", "d.cu", "-O2", "-Xcompiler", "-fPIC", "-Xptxas=-v", *GPUS]
    got, expected = compare("nvcc", words, SMALL, added=["--compress-mode=size", "--objdir-as-tempdir"])
    assert got.files == expected.files and b"registers" in got.stderr


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        ("-c -lto -arch=sm_80", {"nvvm"}),
        ("-dw -dlto -arch=sm_80", {"nvvm"}),
        ("-fatbin -arch lto_80 -rdc=true", {"nvvm"}),
        ("-fatbin -dlto -arch=sm_80", {"nvvm"}),
        ("-dc -gencode arch=compute_80,code=[sm_80,lto_80]", {"elf", "nvvm"}),
        ("-c --options-file=gpus.rsp", {"elf"}),
        ("-dlto -arch=sm_80 -shared", {"elf"}),
    ],
)
def test_each_gpu_gets_the_kinds_of_code_that_the_project_asks_for(cached, flags, kinds):
    files = SMALL | {"gpus.rsp": "-gencode arch=compute_80,code=sm_80"}
    done = cached.run(files, ["nvcc", "--dryrun", "d.cu", *flags.split()])
    made = set(re.findall(r"image3=kind=(\w+),sm=(\d+)", done.stderr.decode()))
    assert done.status == 0 and made == {(kind, gpu) for kind in kinds for gpu in ("90", "100")}


def test_native_is_the_first_gpu_where_there_can_be_only_one(cached):
    done = cached.run(SMALL, shlex.split("nvcc -arch=native -ptx d.cu"))
    assert b".target sm_90" in done.files["d.ptx"]


def test_no_variable_beats_a_makefiles_own(cached):
    names = [
        "CC",
        "CXX",
        "AR",
        "NVCC",
        "CUDACXX",
        "RANLIB",
        "STRIP",
        "PKG_CONFIG",
        "NINJA",
        "CFLAGS",
        "CXXFLAGS",
        "LDFLAGS",
        "NVCCFLAGS",
    ]
    makefile = (
        "".join(f"{name} ?= tool -flag\n$(info $(findstring -flag,$({name})))\n" for name in names)
        + "all:;@:"
    )
    ours, bare = (
        cached.run({"Makefile": makefile}, [*before, "make", "--no-print-directory"]).stdout
        for before in ([], ["env", "-i", f"PATH={cached.variables['PATH']}"])
    )
    assert ours == bare and b"-flag" in ours


def test_the_locale_reaches_the_compiler_as_it_was(cached):
    assert (
        b"'TEXT' undeclared"
        in cached.run(SMALL, ["env", "-u", "LANG", "-u", "LC_ALL", "gcc", "-c", "f.c"]).stderr
    )
