"""The line that a failed build is reported by."""

import pytest

from tms_wheelkit import cache
from tms_wheelkit.builder.diagnose.log import build_error
from tms_wheelkit.builder.job import Job
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import PythonVersion

pytestmark = pytest.mark.quick
BEFORE = """running build_ext
gcc -Werror=format-security -c error.c -o error.o
-- Performing Test HAS_FLAG - Failed
a.c:1:1: warning: 'error' is deprecated
"""
AFTER = """
ninja: build stopped: subcommand failed.
subprocess.CalledProcessError: Command '['ninja']' returned non-zero exit status 1.
ERROR Backend subprocess exited when trying to invoke build_wheel
"""


@pytest.fixture
def error_for(tmp_path):
    def read(text):
        log = tmp_path / "build.log"
        log.write_bytes(text.encode() + b"\xff\n")
        error = build_error(Job("aarch64", CudaVersion(13, 0), PythonVersion(12)), log)
        assert str(log) in error.fix and "\n" not in str(error) and error.exit_code == 3
        return error

    return read


@pytest.mark.parametrize(
    "line",
    [
        "my src/a.cpp:3:10: error: 'x' was not declared in this scope",
        'k.cu(12): error: identifier "y" is undefined',
        "nvcc fatal   : Unknown option '-x86'",
        "ptxas k.ptx, line 9; error   : Feature 'wgmma' not supported",
        "aarch64-conda-linux-gnu-g++: error: unrecognized command-line option '-mavx2'",
        "/x/bin/aarch64-conda-linux-gnu-ld: cannot find -lnuma: No such file or directory",
        "a.o: undefined reference to `f()'",
        'meson.build:4:0: ERROR: Dependency "zlib" not found',
        "RuntimeError: TMS_CUDA_MAJOR env var must be set",
        "error: package directory 'x' does not exist",
        "sh: 1: protoc: not found",
    ],
)
def test_the_first_real_error_is_shown(error_for, line):
    assert error_for(BEFORE + line + AFTER).message.endswith(f"Python 3.12 failed: {line}")


def test_the_first_of_several_wins_without_its_colour(error_for):
    error = error_for(
        "\x1b[01ma.c:1:1:\x1b[m\x1b[K error: one\nb.c:1:1: error: two\nRuntimeError: compiling failed"
    )
    assert error.message.endswith("a.c:1:1: error: one")


def test_the_words_of_a_cmake_error_are_included(error_for):
    log = "CMake Error at CMakeLists.txt:4 (find_package):\n  Could not find\n  Foo.\n\n-- Configuring incomplete"
    assert error_for(log).message.endswith("failed: Could not find Foo (at CMakeLists.txt:4)")


def test_a_python_error_that_was_survived_is_passed_over(error_for):
    log = "ModuleNotFoundError: No module named 'numpy'\nrunning build\nRuntimeError: CUDA is too old" + AFTER
    assert error_for(log).message.endswith("CUDA is too old")


def test_a_known_cause_stands_beside_the_error(error_for):
    error = error_for("a.cc:2:10: fatal error: x86intrin.h: No such file or directory" + AFTER)
    assert "x86intrin.h" in error.message and "exists only on x86" in error.fix


def test_an_unknown_cause_still_has_a_next_step(error_for):
    assert error_for("RuntimeError: no luck" + AFTER).fix.startswith("run it again with --keep-build")


@pytest.mark.parametrize(
    "line",
    [
        "g++: fatal error: Killed signal terminated program cc1plus",
        "nvcc error   : 'cicc' died due to signal 9 (Kill signal)",
        "Killed",
        "cc1plus: out of memory allocating 65536 bytes",
        "FAILED: [code=137] k.o",
    ],
)
def test_a_compiler_killed_for_memory_suggests_jobs(error_for, line):
    error = error_for(BEFORE + line + AFTER)
    assert "memory" in error.message and "--jobs" in error.fix


@pytest.mark.parametrize("line", ["RuntimeError: the MAJOR env var must be set.", "KeyError: 'CUDA_MAJOR'"])
def test_a_missing_variable_points_to_env(error_for, line):
    assert "--env" in error_for(line + AFTER).fix


def test_cargo_linking_for_this_machine_is_no_case_for_translation(error_for):
    error = error_for(
        "error: linking with `cc` failed: exit status: 1\n"
        "  = note: aarch64-conda-linux-gnu-gcc: error: unrecognized command-line option '-m64'" + AFTER
    )
    assert "no Rust compiler" in error.fix and "--translate-x86" not in error.fix


def test_a_full_disk_is_named(error_for):
    assert (
        "disk is full"
        in error_for("a.c:9:1: fatal error: error writing to a.s: No space left on device").message
    )


def test_with_no_error_line_the_last_words_are_shown(error_for):
    assert error_for(
        "running\nThis package needs a GPU.\nERROR Backend subprocess exited\n"
    ).message.endswith("GPU")


def test_paths_are_shortened_and_the_cause_is_not(error_for):
    folder = f"{cache.location()}/v2/scratch/build-1/{'x' * 300}"
    log = f"""CMake Error at {folder}/Modules/Standard.cmake:233 (message):
  Could NOT find NCCL (missing: NCCL_LIBRARY NCCL_INCLUDE_DIR)
Call Stack (most recent call first):
  {folder}/Modules/Other.cmake:1 (x)"""
    error = error_for(log + AFTER)
    said = "Could NOT find NCCL (missing: NCCL_LIBRARY NCCL_INCLUDE_DIR) (at .../Standard.cmake:233)"
    assert error.message.endswith(f"failed: {said}") and "--conda-packages" in error.fix
    assert error_for(f"{folder}/private-copy/demo/src/a.c:1:1: error: no\n").message.endswith(
        ": src/a.c:1:1: error: no"
    )


@pytest.mark.parametrize(
    ("log", "cause", "fix"),
    [
        (
            "ninja: error: 'csrc/a.cpp', needed by 'a.o', missing and no known rule to make it\n"
            "RuntimeError: Error compiling objects for extension",
            "'csrc/a.cpp', needed by",
            "git+URL",
        ),
        ("cc1plus: fatal error: csrc/a.cpp: No such file or directory", "csrc/a.cpp", "git+URL"),
        ("make: *** No rule to make target 'a.cu', needed by 'a.o'.  Stop.", "a.cu", "git+URL"),
        (
            "CMake Error at CMakeLists.txt:3 (add_library):\n  Cannot find source file:\n\n    a.cu\n\n  Tried more",
            "Cannot find source file: a.cu (at",
            "git+URL",
        ),
        ("a.c:1:10: fatal error: numa.h: No such file or directory", "numa.h", "--conda-packages libnuma"),
        ("a.c:1:10: fatal error: rare.h: No such file or directory", "rare.h", "--conda-packages NAME"),
        (
            "CMake Error at download.cmake:163 (message):\n  Each download failed!\n\n"
            "    error: downloading 'https://example.com/x.zip' failed",
            "Each download failed",
            "downloads https://example.com/x.zip",
        ),
        (
            "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure>",
            "URLError",
            "downloads a file",
        ),
        ("src/cargo/a.c:1:10: fatal error: zlib.h: No such file", "zlib.h", "--conda-packages zlib"),
        (
            "../env/lib/python3.11/site-packages/torch/include/ATen/ATen.h:5:2: error: "
            "#error C++20 or later compatible compiler is required to use ATen.",
            "failed: torch/include/ATen/ATen.h:5:2",
            "name an older torch, as with --torch 2.11",
        ),
        (
            'src/a.cu(167): error: class "cudaDeviceProp" has no member "clockRate"',
            "src/a.cu(167)",
            "--cuda 12.9",
        ),
        (
            "src/a.cpp:3:9: error: 'struct cudaDeviceProp' has no member named 'computeMode'",
            "src/a.cpp:3:9",
            "--cuda 12.9",
        ),
        ("error: can't find Rust compiler", "Rust", "no Rust compiler"),
        (
            "CMake Error at CMakeLists.txt:1 (project):\n  No CMAKE_Fortran_COMPILER could be found.",
            "Fortran",
            "no Fortran compiler",
        ),
    ],
)
def test_what_a_build_lacks(error_for, log, cause, fix):
    error = error_for(BEFORE + log + "\n" + AFTER)
    assert cause in error.message and fix in error.fix


def test_a_full_disk_is_named_though_it_left_null_bytes_in_the_log(error_for):
    assert "the disk is full" in error_for("cannot write /tmp/k\0\0.o: No space left on device").message
