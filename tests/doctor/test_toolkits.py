"""CUDA installs, the compiler and the driver. The real compiler decides, and fixes are run."""

import pytest

from tests.support.cli import run_cli
from tests.support.machines import TARGET, place, toolkit
from tms_wheelkit.platforms import ARCHES, host_arch

ENV_13 = 'eval "$(tms-wheelkit env --cuda 13.0)"'


def builds(machine):
    """As a setup.py builds: with include and lib64 of the folder that it picked."""
    machine.environ["PICKED"] = str(machine.examine().picked_home)
    command = 'g++ -x c++ - -shared -o "$PICKED/out.so" "-I$PICKED/include" "-L$PICKED/lib64" "-L$PICKED/lib64/stubs"'
    return machine.run(f"{command} -lcudart -lcuda", input="#include <cuda_runtime_api.h>").returncode == 0


def test_a_whole_install_has_no_problem(machine):
    home = machine.add_nvidia_layout()
    (home.parent / "cuda").symlink_to(home.name)
    machine.add_gpu("NVIDIA GH200 480GB", "9.0", "580.65.06", "13.0")
    (found,) = machine.examine().toolkits
    assert (found.home.name, str(found.version), str(found.nvcc_version), found.layout) == (
        "cuda",
        "13.0",
        "13.0",
        "nvidia",
    )
    assert builds(machine)
    assert machine.problems() == []


def test_headers_that_are_only_under_targets_are_found_and_the_fix_works(machine):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout(links=False))
    (problem,) = machine.problems()
    assert (problem.check, problem.severity) == ("cuda-incomplete", "error")
    assert "cuda_runtime_api.h" in problem.message
    assert f"targets/{TARGET}/include" in problem.message
    assert not builds(machine)
    machine.apply(problem.fix)
    assert builds(machine)
    assert machine.problems() == []


@pytest.mark.parametrize(
    ("without", "severity", "said"),
    [
        ("cuda_runtime_api.h", "error", "lacks cuda_runtime_api.h"),
        ("crt", "error", "lacks crt/host_config.h"),
        ("libcudart.so", "error", "libcudart.so (there is only libcudart.so.13)"),
        ("stubs", "warning", "lacks libcuda.so"),
    ],
)
def test_a_missing_file_is_named(machine, without, severity, said):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout(without=[without]))
    (problem,) = machine.problems()
    assert not builds(machine)
    assert (problem.severity, problem.fix) == (severity, ENV_13)
    assert said in problem.message


def test_libraries_for_the_other_architecture_do_not_count(machine):
    other = next(arch for arch in ARCHES if arch != host_arch())
    machine.environ["CUDA_HOME"] = str(place(toolkit(arch=other), machine.root / "cuda", without=["targets"]))
    assert not builds(machine)
    assert f"libcudart.so (the one there is for {other})" in machine.problems()[0].message


def test_a_linked_nvcc_misleads_builds_and_the_fix_picks_the_real_folder(machine):
    home = machine.add_nvidia_layout()
    (machine.root / "usr/local/bin").mkdir()
    (machine.root / "usr/local/bin/nvcc").symlink_to(home / "bin/nvcc")
    machine.environ["PATH"] += f":{machine.root}/usr/local/bin"
    assert not builds(machine)
    machine.apply(machine.problems()[0].fix)
    assert builds(machine)
    assert machine.problems() == []


def test_debians_layout_is_whole(machine):
    usr = machine.root / "usr"
    place(toolkit() / "include", usr / "include")
    place(toolkit() / "lib", usr / f"lib/{host_arch()}-linux-gnu")
    (usr / f"lib/{host_arch()}-linux-gnu/libcuda.so").symlink_to("stubs/libcuda.so")
    place(toolkit() / "bin", usr / "bin")
    machine.environ["PATH"] += f":{usr}/bin"
    picked = machine.examine().picked
    assert (picked.home, picked.layout, str(picked.version)) == (usr, "debian", "13.0")
    assert machine.problems() == []


def test_a_conda_install_is_found_though_no_build_would_pick_it(machine):
    prefix = machine.add_nvidia_layout(links=False).rename(machine.root / "conda")
    (prefix / "conda-meta").mkdir()
    machine.environ["CONDA_PREFIX"] = str(prefix)
    assert [(one.layout, str(one.version)) for one in machine.examine().toolkits] == [("conda", "13.0")]
    assert [(problem.check, problem.severity) for problem in machine.problems()] == [
        ("cuda-missing", "warning")
    ]


def test_a_cuda_home_that_does_not_exist(machine):
    home = machine.add_nvidia_layout()
    machine.environ["CUDA_HOME"] = str(home.with_name("cuda-11.8"))
    (problem,) = machine.problems()
    assert (problem.check, problem.severity) == ("cuda-missing", "error")
    machine.apply(problem.fix)
    assert machine.problems() == []


def test_another_nvcc_on_path_than_cuda_homes(machine):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout())
    machine.environ["PATH"] += f":{machine.add_nvidia_layout('12.8')}/bin"
    (problem,) = machine.problems()
    assert problem.check == "cuda-mixed"
    machine.apply(problem.fix)
    assert machine.problems() == []


@pytest.mark.parametrize(
    ("banner", "refused"),
    [
        ("gcc (Ubuntu 15.2.0-4ubuntu4) 15.2.0", False),
        ("gcc (GCC) 16.1.1 20260501 (Red Hat 16.1.1-2)", True),
        ("Debian clang version 20.1.8 (1)", False),
        ("clang version 21.1.0", True),
    ],
)
def test_a_compiler_too_new_for_nvcc(machine, banner, refused):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout())
    (machine.bin / "g++").rename(machine.bin / "g++-14")
    machine.script("gcc", f"echo '{banner}'")
    machine.script("g++", f"echo '{banner}'")
    problems = machine.problems()
    assert [problem.check for problem in problems] == ["compiler"] * refused
    for problem in problems:
        machine.apply(problem.fix)
    assert machine.problems() == []


@pytest.mark.parametrize("variable", ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"])
@pytest.mark.parametrize("dashes", ["-", "--"])
def test_nvcc_may_be_told_to_accept_any_compiler(machine, variable, dashes):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout())
    machine.script("gcc", "echo 'gcc (GCC) 99.1.0'")
    assert [problem.check for problem in machine.problems()] == ["compiler"]
    machine.environ[variable] = f"-O2 {dashes}allow-unsupported-compiler"
    assert machine.problems() == []


@pytest.mark.parametrize(
    ("cuda", "gpu", "expected"),
    [
        ("13.0", ("H100", "9.0", "570.86.10", "12.8"), [("driver-too-old", "error", "--cuda 12.8")]),
        ("12.8", ("H100", "9.0", "550.54.15", "12.4"), [("driver-too-old", "warning", "nvidia-open")]),
        ("13.0", ("V100", "7.0", "580.65.06", "13.0"), [("gpu-unsupported", "error", "--cuda 12.8")]),
        ("12.8", ("GB10", "12.1", "580.95.05", "13.0"), [("gpu-unsupported", "warning", "--cuda 13.0")]),
        ("12.8", ("Thor", "11.0", "580.00", "13.0"), []),
    ],
)
def test_driver_and_gpu_against_the_toolkit(machine, cuda, gpu, expected):
    machine.environ["CUDA_HOME"] = str(toolkit(cuda))
    machine.add_gpu(*gpu)
    problems = machine.problems()
    assert [(problem.check, problem.severity) for problem in problems] == [row[:2] for row in expected]
    assert all(row[2] in problem.fix for problem, row in zip(problems, expected, strict=True))


def test_a_driver_that_fails_or_is_absent(machine):
    device = machine.root / "sys/bus/pci/devices/0009:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    assert "no driver" in machine.problems("driver")[0].message
    machine.script("nvidia-smi", "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert [(problem.severity, problem.fix) for problem in machine.problems("driver")] == [
        ("error", "sudo reboot")
    ]


def test_a_stub_in_place_of_the_driver(machine):
    stubs = machine.add_nvidia_layout() / "lib64/stubs"
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
    machine.environ["LD_LIBRARY_PATH"] = f"{stubs}:/opt/other"
    machine.apply(machine.problems("driver-stub")[0].fix)
    assert machine.environ["LD_LIBRARY_PATH"] == "/opt/other"


def test_the_command_in_every_format(machine):
    machine.environ["CUDA_HOME"] = str(machine.add_nvidia_layout(without=["cuda_runtime_api.h"]))
    machine.add_gpu("NVIDIA GB10", "12.1", "580.95.05", "13.0")
    machine.script("docker", "echo 'permission denied while trying to connect' >&2; exit 1")
    shown = {
        form: run_cli("doctor", "--format", form, env=machine.environ)
        for form in ("text", "json", "github", "markdown")
    }
    assert {result.returncode for result in shown.values()} == {1}
    document = shown["json"].json("doctor")
    assert [one["home"] for one in document["toolkits"] if one["picked"]] == [machine.environ["CUDA_HOME"]]
    assert document["gpus"] == [{"name": "NVIDIA GB10", "code": "sm_121"}]
    assert document["engines"] == {"docker": False}
    assert "usermod" in document["findings"][-1]["fix"]
    assert "a build picks it, by CUDA_HOME" in shown["text"].stdout
    assert "::error title=cuda-incomplete::" in shown["github"].stdout
    assert "| GPU | NVIDIA GB10" in shown["markdown"].stdout
