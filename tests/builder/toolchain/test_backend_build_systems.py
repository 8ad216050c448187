"""Projects written for an x86 machine with a GPU build for aarch64 as they are."""

import shlex
import sys
import uuid

import pytest

from tests.support.toolchain_builds import (
    PROJECTS,
    build,
    device_code,
    python_check,
    required,
    run_in_build,
    write_project,
)
from tms_wheelkit.platforms import PythonVersion, host_arch

# What a machine set up for other work might have.
HOSTILE = {
    "CC": "/missing/gcc",
    "CXXFLAGS": "-mavx2",
    "LDFLAGS": "-lmissing",
    "CUDA_HOME": "/missing",
    "CUDAARCHS": "52",
    "NVCC_APPEND_FLAGS": "--no-such-flag",
    "CMAKE_GENERATOR": "Xcode",
}


def test_a_makefile_with_device_linking_and_a_generator(tmp_path):
    (tmp_path / "hot.txt").write_text("often_called\nrarely_called\n")
    (tmp_path / "cuda_runtime_api.h").write_text("#error the host's header")
    (wheel,), _ = build(
        PROJECTS / "setuptools_rdc",
        tmp_path / "out",
        *("--arch", "aarch64", "--cuda", "12.8", "--gpu", "gh200", "--strict"),
        *("--prioritized-text", tmp_path / "hot.txt"),
        *python_check(
            "import setuptools_rdc as m; assert (m.generated_on, m.cuda) == ('aarch64 aarch64', 12080)"
        ),
        env=HOSTILE | {"CPATH": tmp_path},
    )
    assert device_code(wheel) == {"cubin 90"}
    assert set(required(wheel)) == {"nvidia-cuda-runtime-cu12"}


@pytest.mark.parametrize(("test", "attempts"), [("-o probe && ./probe", 2), ("-c", 1)])
def test_a_script_that_hides_failures_finds_the_feature(tmp_path, test, attempts):
    script = f"(gcc probe.c {test}) > /dev/null 2>&1; echo $? > status.h"
    source = 'int answer(void) { return\n#include "status.h"\n; }'
    project = write_project(
        tmp_path / "tiny", source, preamble=f"import os; os.system({script!r})  # {uuid.uuid4()}"
    )
    (project / "probe.c").write_text("int main(void) { return 0; }")
    check = python_check("import tiny; assert tiny.answer == 0")
    _, said = build(project, tmp_path / "out", "--arch", "aarch64", *check)
    assert said.count("Building again") == (attempts - 1 if host_arch() != "aarch64" else 0)


def test_cmake_with_native_gpus_and_a_generator(tmp_path):
    (wheel,), _ = build(
        PROJECTS / "cmake_kernels",
        tmp_path,
        *("--arch", "aarch64", "--gpu", "gh200,thor"),
        *python_check(
            "import cmake_kernels as m; assert (m.generated_on, m.driver_status) == ('aarch64', 34)"
        ),
        env=HOSTILE,
    )
    assert device_code(wheel) == {"cubin 90", "cubin 110"}
    assert any(member.name.endswith("-aarch64-linux-gnu.so") for member in wheel.members)


def test_cmake_searches_the_toolkit_and_a_static_tool_runs(tmp_path):
    lists = """cmake_minimum_required(VERSION 3.24)
        project(search NONE)
        find_path(HEADERS cuda_runtime.h REQUIRED)
        find_library(RUNTIME cudart REQUIRED)
        find_library(DRIVER cuda REQUIRED)"""
    commands = """cmake -S . -B build -G Ninja > log 2>&1 || cat log
        gcc -static tool.c -o tool
        python -c 'import subprocess; subprocess.run(["./tool", "two words"], check=True)'"""
    tool = "#include <stdio.h>\nint main(int n, char **words) { puts(words[1]); }"
    assert run_in_build(tmp_path, commands, files={"CMakeLists.txt": lists, "tool.c": tool}) == ["two words"]


def test_meson_with_the_default_gpus(tmp_path):
    check = python_check("import meson_kernel; assert meson_kernel.pointer_size == 8")
    (wheel,), said = build(PROJECTS / "meson_kernel", tmp_path, "--arch", "aarch64", *check)
    assert "Building again" not in said
    assert device_code(wheel) == {*(f"cubin {sm}" for sm in (90, 100, 103, 110, 120, 121)), "ptx 121"}


@pytest.mark.real
def test_a_torch_extension_that_asks_for_this_machines_gpu(tmp_path):
    (wheel,), _ = build(
        PROJECTS / "torch_extension",
        tmp_path,
        *("--arch", "aarch64", "--gpu", "gh200", "--build-requires", "torch==2.11.0"),
        *python_check("from wheelkit_torch_demo import scale_add"),
    )
    assert device_code(wheel) == {"cubin 90"}
    assert "2.11.0" in required(wheel)["torch"].specifier
    assert "2.12.0" not in required(wheel)["torch"].specifier


@pytest.mark.real
def test_cmake_finds_torch(tmp_path):
    arguments = ("--arch", "aarch64", "--gpu", "gh200", "--build-requires", "torch==2.11.0")
    (wheel,), _ = build(PROJECTS / "cmake_torch", tmp_path, *arguments, *python_check("import cmake_torch"))
    assert device_code(wheel) == {"cubin 90"}
    assert "2.11.0" in required(wheel)["torch"].specifier


def test_cmake_takes_the_targets_python_though_this_machine_has_a_newer_one(tmp_path):
    lists = """cmake_minimum_required(VERSION 3.12)
        project(search C)
        find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
        find_package(Python3 COMPONENTS Interpreter REQUIRED)
        file(WRITE found "${Python_SOABI}\\n${Python3_VERSION_MINOR}\\n${Python_INCLUDE_DIRS}\\n")"""
    commands = f"""mkdir own; ln -s {shlex.quote(sys.executable)} own/python{PythonVersion.running().release}
        PATH=$PATH:$PWD/own cmake -S . -B build -G Ninja > log 2>&1 || cat log
        cat found"""
    abi, minor, headers = run_in_build(
        tmp_path, commands, "--python", "3.10", files={"CMakeLists.txt": lists}
    )
    assert (abi, minor) == ("cpython-310-aarch64-linux-gnu", "10") and "python-3.10-aarch64" in headers
