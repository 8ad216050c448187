"""The scanner's tables and logic, held to the real compilers."""

import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scanning import compile_file, compilers, found, write
from tms_wheelkit.builder.diagnose.known_causes import known_cause_advice
from tms_wheelkit.scan import advice, x86
from tms_wheelkit.scan.c import predefined


def gcc(*arguments, text="", arch="aarch64", cwd=None):
    command = [compilers(arch).cc, *arguments]
    return subprocess.run(command, input=text, cwd=cwd, capture_output=True, text=True)


def macros(language, *flags, text="", arch="aarch64"):
    listing = gcc("-dM", "-E", "-x", language, *flags, "-", text=text, arch=arch).stdout
    return dict(re.findall(r"^#define (\w+) ?(.*)$", listing, re.MULTILINE))


@pytest.mark.parametrize("language", ["c", "c++"])
def test_predefined_macros_have_the_compilers_values(language):
    table = predefined.predefined_macros(language) | predefined.FROM_LIBC
    tests = {name: f"({name}) == {value}" if value else f"defined({name})" for name, value in table.items()}
    text = "#include <limits.h>\n#include <stdint.h>\n#include <endian.h>\n"
    text += "".join(f"#if !({test})\n#error {name}\n#endif\n" for name, test in tests.items())
    assert gcc("-E", "-x", language, "-", text=text).stderr == ""


def test_foreign_macros_are_x86s_and_never_aarch64s():
    text = "#include <stdlib.h>\n#include <pthread.h>\n#include <arm_acle.h>\n"
    assert [name for name in macros("c++", "-march=armv9-a", text=text) if predefined.is_foreign(name)] == []
    features = set(macros("c", "-march=x86-64-v4", arch="x86_64")) - set(macros("c"))
    simd = {name for name in features if re.search("SSE|AVX|MMX|BMI|x86|amd64|FMA__", name)}
    assert len(simd) > 15
    assert {name for name in simd if not predefined.is_foreign(name)} == set()


def test_x86_headers_and_intrinsics_are_those_of_x86s_compiler_alone():
    def folder(arch):
        return next(compilers(arch).root.glob("lib/gcc/*/*/include"))

    assert [path.name for path in folder("aarch64").iterdir() if x86.is_header(path.name)] == []
    headers = list(folder("x86_64").glob("*intrin.h"))
    assert len(headers) > 50
    assert [path.name for path in headers if not x86.is_header(path.name)] == []
    names = {name for path in headers for name in re.findall(r"^(_mm\w+) \(", path.read_text(), re.MULTILINE)}
    assert len(names) > 4000
    assert {name for name in names if not re.fullmatch(x86.INTRINSIC, name)} == set()


def test_flags_are_x86s_exactly_when_the_aarch64_compiler_refuses_them():
    listed = """-mavx2 -mavx512f -msse4.2 -mssse3 -mno-sse -mfma -mf16c -mbmi2 -mpopcnt -maes -mcx16 -m64 -m32
        -mfpmath=sse -masm=intel -march=haswell -march=x86-64-v3 -mtune=skylake -march=znver2
        -fcf-protection -mamx-tile -march=armv8.2-a+fp16 -mtune=generic -mcpu=neoverse-v2
        -moutline-atomics -mcmodel=small -fcf-protection=none -mno-omit-leaf-frame-pointer
        -fsigned-char"""
    flags = listed.split()
    refused = {flag for flag in flags if gcc("-fsyntax-only", "-x", "c", flag, "-").returncode}
    assert {flag for flag in flags if re.fullmatch(x86.FLAG, flag)} == refused


def test_x86_instructions_are_none_of_aarch64s():
    program = compilers().tools / "as"
    words = set(re.findall(rb"\0([a-z][a-z0-9]{1,11})(?=\0)", program.read_bytes()))
    ours = sorted(word.decode() for word in words if re.fullmatch(x86.MNEMONIC, word.decode()))
    ours += ["pause", "rdtsc", "cpuid", "mfence", "xchg", "movq", "bsrl"]
    said = gcc(
        "-c", "-o", "/dev/null", "-march=armv9-a", "-x", "assembler", "-", text="\n".join(ours) + "\n"
    ).stderr
    assert set(ours) - set(re.findall(r"unknown mnemonic `(\w+)'", said)) == set()


@pytest.mark.parametrize("language", ["c", "c++"])
def test_every_replacement_compiles(language):
    listed = """_mm_pause __rdtsc _mm_mfence _mm_prefetch __cpuid _mm_popcnt_u64 _tzcnt_u64 _lzcnt_u64
        _bit_scan_reverse _bswap64 _mm_malloc _mm_free _rdrand64_step cmpxchg xchg lock int3
        _mm_add_ps _mm256_sub_ps _mm_mul_ps _mm_div_ps _mm_min_ps _mm_max_ps _mm_fmadd_ps
        _mm_loadu_ps _mm_store_ps _mm_set1_ps __m128 __m256d __m128i"""
    names = listed.split()
    assert all(any(re.fullmatch(pattern, name) for name in names) for pattern, _, _ in advice.REPLACEMENTS)
    includes, functions = set(), []
    fixes = [
        *map(advice.fix_for_intrinsic, names),
        *map(advice.fix_for_header, ["immintrin.h", "cpuid.h", "mm_malloc.h"]),
    ]
    for number, fix in enumerate(fixes):
        guard, *code = re.findall(r"`([^`]+)`", fix)
        includes |= {line for line in code if line.startswith("#include")}
        statement = "".join(line for line in code if not line.startswith("#"))
        functions.append(
            f"void f{number}(void *p, unsigned long x, unsigned long n, float32x4_t a, float32x4_t b) {{\n"
            f"{guard}\n_mm_pause();\n#else\n{statement}\n#endif\n}}"
        )
    text = "\n".join([*includes, *functions])
    assert gcc("-c", "-o", "/dev/null", "-x", language, "-", text=text).stderr == ""


# A and B are the project's own macros; OUTSIDE may come from the command line.
_NAMES = st.sampled_from(
    ["__x86_64__", "__aarch64__", "__SSE2__", "__linux__", "_WIN32", "A", "B", "OUTSIDE"]
)
_CONDITIONS = st.recursive(
    st.one_of(
        _NAMES,
        _NAMES.map("defined({})".format),
        st.sampled_from(["0", "1", "2", "__has_include(<immintrin.h>)", "__has_include(<arm_neon.h>)"]),
    ),
    lambda inner: st.one_of(
        inner.map("!{}".format),
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(["&&", "||", "==", "!=", ">", "+", "&", "-"]), inner
        ),
        st.builds("({} ? {} : {})".format, inner, inner, inner),
    ),
    max_leaves=4,
)
_OPENINGS = st.one_of(
    _CONDITIONS.map("#if {}".format), st.builds("#if{}def {}".format, st.sampled_from(["", "n"]), _NAMES)
)
_SIMPLE = st.one_of(
    st.just("_mm_pause();"),
    st.builds(
        "#undef {0}\n#define {0} {1}".format,
        st.sampled_from("AB"),
        st.sampled_from(["0", "1", "__SSE2__", "OUTSIDE"]),
    ),
    st.sampled_from(["#undef A", "#undef B", '#include "shared.h"']),
)


def _blocks(inner):
    body = st.lists(inner, min_size=1, max_size=3).map("\n".join)
    rest = st.one_of(
        st.just(""), body.map("#else\n{}\n".format), st.builds("#elif {}\n{}\n".format, _CONDITIONS, body)
    )
    return st.builds("{}\n{}\n_mm_pause();\n{}#endif".format, _OPENINGS, body, rest)


_FILES = st.lists(st.recursive(_SIMPLE, _blocks, max_leaves=8), min_size=1, max_size=5).map("\n".join)


@settings(max_examples=80)
@given(main=_FILES, header=_FILES)
def test_generated_guards_are_evaluated_as_by_the_preprocessor(main, header, tmp_path_factory):
    def numbered(name, text):
        lines = text.split("\n")
        return "\n".join(line.replace("();", f"(); AT {name} {n}") for n, line in enumerate(lines, 1))

    main = f'#if 0\n#define A\n#define B\n#include "shared.h"\n#endif\n{main}'
    files = {"main.c": main, "shared.h": header.replace('#include "shared.h"', "//")}
    folder = write(
        tmp_path_factory.mktemp("guards"), {name: numbered(name, text) for name, text in files.items()}
    )
    outputs = [
        gcc("-E", "main.c", *flags, cwd=folder).stdout for flags in ([], ["-DOUTSIDE=0"], ["-DOUTSIDE=2"])
    ]
    reached = [
        {(name, int(line)) for name, line in re.findall(r"AT (\S+) (\d+)", output)} for output in outputs
    ]
    findings = found(folder)
    errors = {(file, line) for file, line, _, severity in findings if severity == "error"}
    assert errors <= set.intersection(*reached)
    if len(findings) - len(errors) < 5:  # or some warnings were left out as repeats
        assert set.union(*reached) <= {(file, line) for file, line, _, _ in findings}
    if "OUTSIDE" not in main + header:
        assert errors == reached[0]
        assert len(findings) == len(errors)


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("a.cpp", "#include <x86intrin.h>", [], "x86intrin.h exists only on x86"),
        ("a.cpp", "void f() { _mm_pause(); }", [], 'asm volatile("yield")'),
        ("a.c", "void f() { _mm_pause(); }", [], 'asm volatile("yield")'),
        ("a.cpp", "__m256 a;", [], "__m256 exists only on x86"),
        ("a.c", "__m128i a;", ["-fdiagnostics-color=always"], "__m128i exists only on x86"),
        ("a.c", 'void f() { asm("rdtsc"); }', [], "cntvct_el0"),
        ("a.c", 'void f() { int a; asm volatile("" : "=a"(a)); }', [], "x86 assembly"),
        ("a.c", 'void f() { asm("" ::: "rax"); }', [], "x86 assembly"),
        ("a.c", "", ["-mavx2"], "-mavx2 is an option of x86"),
        ("a.c", "", ["-march=haswell"], "-march=haswell is an option of x86"),
        ("a.c", '__attribute__((target("avx2"))) void f() {}', [], "names an x86 feature"),
        ("a.cpp", "char a[] = {-1};", [], "plain char is unsigned"),
        ("a.cpp", "#include <cuda_runtime_api.h>", [], "cannot find CUDA's cuda_runtime_api.h"),
        ("a.cpp", "#include <missing.h>", [], None),
        ("a.cpp", "int f() { return g(); }", [], None),
    ],
)
def test_the_cause_is_read_from_the_compilers_own_words(name, text, flags, expected, tmp_path):
    failed = compile_file(write(tmp_path, {name: text}) / name, *flags)
    assert failed.returncode
    cause = known_cause_advice(f"gcc -mavx2 -c x86intrin.h\n{failed.stderr}")
    assert cause is None if expected is None else expected in cause.text
