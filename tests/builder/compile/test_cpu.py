"""--cpu, with the real gcc and the emulator as judges."""

import shutil
import subprocess
import tomllib

import pytest

from tests.support.cli import call_cli
from tests.support.driver import for_gcc
from tests.support.scanning import compilers
from tests.support.session import default_session
from tests.support.toolchain_builds import python_check, run_in_build, write_project
from tms_wheelkit.runtime import cpus

SVE = """#include <arm_sve.h>
int answer(void) { return svcntb(); }
"""
# Each instruction that gcc may emit for a CPU, if it says that the CPU has it.
FEATURES = {
    "SVE2": "eor3 z0.d, z0.d, z0.d, z0.d", "SVE2_BITPERM": "bdep z0.b, z0.b, z0.b", "BF16": "bfcvt h0, s0",
    "SVE2_SHA3": "rax1 z0.d, z0.d, z0.d", "SVE2_AES": "aese z0.b, z0.b, z0.b", "SM4": "sm4e v0.4s, v0.4s",
    "MATMUL_INT8": "smmla v0.4s, v0.16b, v0.16b", "DOTPROD": "sdot v0.4s, v0.16b, v0.16b",
    "SHA3": "rax1 v0.2d, v0.2d, v0.2d", "AES": "aese v0.16b, v0.16b", "FP16_FML": "fmlal v0.2s, v0.2h, v0.2h",
}  # fmt: skip


@pytest.mark.parametrize("name", [*tomllib.loads(cpus._TABLE.read_text()), "cortex-a72", "neoverse-v3"])
def test_the_emulator_has_what_gcc_may_use(tmp_path, name):
    cpu = cpus.find_cpu(name, default_session())
    uses = "".join(f'#ifdef __ARM_FEATURE_{key}\nasm("{code}");\n#endif\n' for key, code in FEATURES.items())
    (tmp_path / "a.c").write_text(f"int main(void) {{\n{uses}}}")
    subprocess.run([compilers().cc, f"-mcpu={cpu.mcpu}", "a.c"], cwd=tmp_path, check=True)
    environment = {"QEMU_CPU": cpu.qemu, "PATH": "/usr/bin:/bin"}
    subprocess.run([*compilers().run_prefix, tmp_path / "a.out"], env=environment, check=True)


def test_a_wheel_for_grace_is_loaded_and_tested_on_one(tmp_path):
    project = write_project(tmp_path / "tiny", SVE)
    check = python_check("import tiny; assert tiny.answer == 16")
    result = call_cli("build", project, "--arch", "aarch64", "--cpu", "Grace", "-o", tmp_path / "out", *check)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "needs a CPU with the instructions of grace" in result.stdout


def test_nvccs_host_code_follows_the_cpu_through_the_cache(tmp_path):
    """The two CPUs define the same macros, so only the flag tells their compiles apart."""
    files = {"k.cu": "int f(int *p) { int n = 0; for (int i = 0; i < p[0]; i++) n += p[i] * 7; return n; }"}
    script = (
        "nvcc -O3 -Xcompiler -march=native,-frecord-gcc-switches -c k.cu\nstrings k.o | grep -o 'mcpu=[^ ]*'"
    )
    for name in ("cortex-a57", "cortex-a72"):
        assert run_in_build(tmp_path, script, "--cpu", name, files=files) == [f"mcpu={name}"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("graec", "did you mean grace?"),
        ("neoverse-v2+svee", "after a +"),
        ("native", "not the name of a CPU"),
    ],
)
def test_an_unknown_cpu_is_refused_before_any_compile(tmp_path, name, said):
    project = write_project(tmp_path / "tiny", SVE)
    result = call_cli("build", project, "--arch", "aarch64", "--cpu", name, "-o", tmp_path / "out")
    assert result.returncode == 2
    assert said in result.stderr and "Building" not in result.stderr


@pytest.mark.quick
def test_it_replaces_native_and_the_baseline_but_not_a_files_own_instructions():
    assert for_gcc("-march=native", "-mcpu=native+sve", "-march=armv8-a", mcpu="grace") == ["-mcpu=grace"]
    assert for_gcc("-march=armv9-a+sme", mcpu="grace") == ["-march=armv9-a+sme"]


def test_a_native_build_is_not_for_this_machines_cpu(tmp_path):
    source = (
        "#if defined __AVX__ || defined __ARM_FEATURE_ATOMICS\n#error\n#endif\nint answer(void) { return 1; }"
    )
    project = write_project(
        tmp_path / "tiny", source, preamble="import os; os.environ['CFLAGS'] = '-march=native'"
    )
    result = call_cli("build", project, "-o", tmp_path / "out")
    assert result.returncode == 0 and "Left -march=native out" in result.stderr
    assert "whose flags the build cannot see" not in result.stdout


def test_code_from_the_hosts_own_compiler_is_not_passed_as_portable(tmp_path):
    """The build's own gcc links it, so the module names both compilers."""
    compile_it = f"{shutil.which('gcc')} -march=native -fPIC -c fast.c"
    preamble = f"import os; assert not os.system({compile_it!r}); os.environ['LDFLAGS'] = 'fast.o'"
    project = write_project(tmp_path / "tiny", "int answer(void);", preamble=preamble)
    (project / "fast.c").write_text("int answer(void) { return 1; }")
    report = call_cli("build", project, "-o", tmp_path / "out", "--format", "json").json()
    [reason] = [each["reason"] for each in report["skipped"] if each["check"] == "platform-tag"]
    version = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).strip()
    assert report["ok"] and version in reason and "may need this machine's CPU" in reason


def test_code_that_needs_more_than_the_baseline_is_told_how_to_name_a_cpu(tmp_path):
    source = "#include <immintrin.h>\nint answer(void) { return _mm_popcnt_u32(3); }"
    project = write_project(
        tmp_path / "tiny", source, preamble="import os; os.environ['CPPFLAGS'] = '-march=native'"
    )
    command = ("build", project, "--arch", "x86_64", "-o", tmp_path / "out")
    assert "--env CFLAGS=-march=x86-64-v3" in call_cli(*command).stderr
    assert call_cli(*command, "--env", "CFLAGS=-march=x86-64-v3").returncode == 0
