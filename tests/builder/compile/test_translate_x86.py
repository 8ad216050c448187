"""--translate-x86. The judge is the same source, compiled for x86."""

import re
import subprocess

import pytest

from tests.support.cli import run_cli
from tests.support.driver import for_gcc
from tests.support.scanning import compilers
from tests.support.toolchain_builds import PROJECTS, run_in_build, write_project
from tms_wheelkit.builder.diagnose.known_causes import known_cause_advice
from tms_wheelkit.scan import x86

NUMBERS = PROJECTS / "x86_intrinsics" / "numbers.c"
RUN = '"${WHEELKIT_RUNNER:-env}"'


def test_translated_code_gives_the_numbers_of_x86(tmp_path):
    native = compilers("x86_64")
    subprocess.run([native.cc, "-march=haswell", NUMBERS, "-o", tmp_path / "x86"], check=True)
    expected = subprocess.check_output([*native.run_prefix, tmp_path / "x86"], text=True).splitlines()
    commands = [
        "gcc -std=c99 -Wall -Werror -mavx2 -mfma -msse4.2 numbers.c -lm",
        "g++ -O2 -Wall -Werror -march=haswell numbers.cpp",
        "nvcc -w -Xcompiler -mavx2,-mfma -Xcompiler=-march=haswell numbers.cu",
    ]
    files = {f"numbers.{suffix}": NUMBERS.read_text() for suffix in ("c", "cpp", "cu")}
    script = "\n".join(f"{command} -o numbers\n{RUN} ./numbers" for command in commands)
    assert len(expected) > 100
    assert run_in_build(tmp_path, script, "--translate-x86", files=files) == expected * len(commands)


@pytest.mark.real
def test_each_header_stands_alone_and_sse2_code_is_not_fused(tmp_path):
    files = {f"{name}.c": f"#include <{name}>\n" for name in x86.TRANSLATED_HEADERS}
    files["sum.c"] = (
        "#include <emmintrin.h>\n__m128 f(__m128 a, __m128 b) { return _mm_add_ps(_mm_mul_ps(a, a), b); }"
    )
    script = "gcc -fsyntax-only *.h.c\ngcc -O2 -msse2 -S sum.c -o - | grep -o 'fm[ul][la]'"
    assert run_in_build(tmp_path, script, "--translate-x86", files=files) == ["fmul"]


def test_an_x86_job_is_left_alone(tmp_path):
    source = "#include <immintrin.h>\n#if !defined __AVX2__ || defined SIMDE_VERSION\n#error\n#endif\n"
    flags = ("--arch", "x86_64", "--translate-x86", "--cpu", "grace")
    assert run_in_build(tmp_path, "gcc -mavx2 -E a.c > a.i", *flags, files={"a.c": source}, arch=()) == []


@pytest.mark.quick
def test_the_driver_drops_the_flags_that_scan_finds():
    listed = """-msse4.2 -mavx512vl -mno-avx -march=x86-64-v3 -mtune=skylake-avx512 -m64 -mfpmath=sse,387 -mamx-tile
        -fcf-protection -fcf-protection=full -fcf-protection=none -march=armv8.2-a+fp16 -mtune=generic
        -moutline-atomics -mcmodel=small -march=znver3 -DFLAG=-mavx"""
    flags = listed.split()
    kept = [flag for flag in flags if not re.fullmatch(x86.FLAG, flag)]
    assert for_gcc(*flags, x86_flags=x86.FLAG) == kept
    assert len(kept) == 6


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "helps"),
    [
        ("a.c:2:10: fatal error: x86intrin.h: No such file or directory", True),
        ("g++: error: unrecognized command-line option '-mavx2'", True),
        ("cc1: error: unknown value 'haswell' for '-march'", True),
        ("a.c:2:10: fatal error: cpuid.h: No such file or directory", False),
        ("a.s:9: Error: unknown mnemonic `pause' -- `pause'", False),
    ],
)
def test_the_flag_is_suggested_where_it_helps(line, helps):
    assert ("build with --translate-x86" in known_cause_advice(line).text) == helps
    assert "build with --translate-x86" not in known_cause_advice(line, translated=True).text


@pytest.mark.parametrize(
    "statement", ['__asm__ volatile("pause")', pytest.param("_xbegin()", marks=pytest.mark.real)]
)
def test_what_cannot_be_translated_is_named_by_its_line(tmp_path, statement):
    source = f"#include <mm_malloc.h>\nint answer(void) {{ {statement}; return 1; }}"
    project = write_project(tmp_path / "tiny", source)
    result = run_cli(
        "build", project, "--arch", "aarch64", "--translate-x86", "-o", tmp_path, "--format", "json"
    )
    error = result.json()["error"]
    assert "tiny.c:3" in error["message"]
    assert "--translate-x86 cannot translate this" in error["fix"]
