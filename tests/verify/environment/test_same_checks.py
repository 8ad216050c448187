"""A wheel, a requirements file and an environment get one verdict, and a fix that fits each."""

import pytest

from tests.support.binaries import library, module, program
from tests.support.cli import call_cli
from tests.support.elf_bytes import fatbin_bytes
from tests.support.environments import PURE, SPARK, binary, install, judge, judged, kernels, versions
from tests.support.verifying import calling, defining
from tests.support.wheels import AARCH64, X86_64, with_modes
from tms_wheelkit.platforms import host_arch

BIG_TLS = "__thread char b[100000]; char *tls(void) { return b; }"
FAULTS = {
    "static-tls": lambda: {"demo/_C.so": module(source=BIG_TLS, flags=("-ftls-model=initial-exec",))},
    "bundled-driver": lambda: {
        "demo/_C.so": module(needs=["libcuda.so.1"], runpath="$ORIGIN"),
        "demo/libcuda.so.1": library("libcuda.so.1"),
    },
    "symbol-missing": lambda: {"demo/_C.so": module(source=calling("nowhere"))},
    "gpu-unsupported": lambda: {"demo/_C.so": module(source=kernels(90))},
    "not-executable": lambda: {"demo/_C.so": module(), "demo/tool": program(), "demo/run.py": "run('tool')"},
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_fault_of_the_wheel_is_a_fault_of_the_environment(index, check):
    files = {"demo/__init__.py": "from . import _C", "demo/_G.so": module("_G", source=kernels(120))}
    wheel = index.wheel("demo", files=files | FAULTS[check]())
    with_modes(wheel, {})
    install(wheel)
    for arguments in ([wheel], ["-r", "r.txt", wheel], ["--venv", "env"]):
        (index.folder.parent / "r.txt").write_text("")
        report = judged(*arguments, "--no-index", *SPARK)
        assert {each["check"] for each in report["findings"] if each["severity"] == "error"} == {check}


def test_a_pure_packages_device_code_is_checked_too(index):
    index.wheel("demo", files={"demo/kernels.fatbin": fatbin_bytes((2, 80, 0))}, tag=PURE)
    assert judge(index, "demo")["errors"]["demo"][0] == "gpu-unsupported"


@pytest.mark.parametrize(
    "flag", [("--max-size", "1MiB"), ("--plat", "manylinux_2_28"), ("--baseline", "x"), ("--cpu", "grace")]
)
def test_a_flag_that_would_be_ignored_is_refused(index, flag):
    assert flag[0] in judge(index, "demo", *SPARK, *flag, exit_code=2)["error"]["message"]


@pytest.mark.parametrize(
    ("gpus", "arch"),
    [("spark", "aarch64"), ("gh200,thor", "aarch64"), ("gh200,h100", host_arch()), ("121", host_arch())],
)
def test_the_name_of_an_arm_machine_means_aarch64(index, gpus, arch):
    index.wheel("demo", tag=PURE)
    assert judge(index, "demo", "--gpu", gpus)["packages"][0]["target"].startswith(arch)
    assert judge(index, "demo", "--gpu", gpus, "--arch", "x86_64")["packages"][0]["target"].startswith(
        "x86_64"
    )


def test_a_published_release_with_no_wheel_for_the_arm_machine_is_not_ok(index):
    wheel = binary(index, "demo", arch="x86_64", gpus=[120])
    assert (
        "no wheel"
        in judged("demo", "--index-url", index.url, "--gpu", "spark", exit_code=2)["error"]["message"]
    )
    assert judged(wheel, "--no-index", "--gpu", "spark")["ok"]


def test_system_libraries_become_one_apt_line(index):
    binary(index, "viewer", needs=["libxcb.so.1", "libGL.so.1"])
    binary(index, "mesher", needs=["libharfbuzz.so.0", "libidn2.so.0"])
    binary(index, "unrelated", files={"unrelated/libidn2.so.0": library("libidn2.so.0")})
    report = judge(index, "viewer\nmesher\nunrelated")
    assert report["system_packages"] == ["libgl1", "libharfbuzz0b", "libidn2-0", "libxcb1"]
    assert {(each["severity"], each["check"]) for each in report["findings"]} == {
        ("warning", "system-library")
    }
    text = call_cli("verify", "-r", "requirements.txt", "--index-url", index.url, *SPARK).stdout
    assert "On the target, run: sudo apt install libgl1 libharfbuzz0b libidn2-0 libxcb1\n" in text


def test_a_version_that_needs_only_a_system_library_works(index):
    binary(index, "demo", "1.0", arch="x86_64")
    binary(index, "demo", "2.0", needs=["libharfbuzz.so.0"])
    assert judge(index, "demo==1.0")["errors"]["demo"][1] == "use demo==2.0"


def test_an_environment_here_is_held_to_this_machines_libraries(index, tmp_path, monkeypatch):
    arch, name = host_arch(), "libgphoto2.so.6"
    install(binary(index, "demo", arch=arch, needs=[name]), arch=arch)
    assert judged("--venv", "env", "--no-index")["errors"] == {
        "demo": ("system-library", "sudo apt install libgphoto2-6")
    }
    (tmp_path / name).write_bytes(library(name, arch=arch).read_bytes())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert judged("--venv", "env", "--no-index")["findings"] == []


@pytest.mark.parametrize(
    ("gone", "expected"),
    [("demo/part.py", ["error"]), ("demo/table.json", ["warning"]), ("demo/tests/test_it.py", [])],
)
def test_a_file_that_is_gone(index, gone, expected):
    files = dict.fromkeys(
        ["demo/__init__.py", "demo/part.py", "demo/table.json", "demo/tests/test_it.py"], ""
    )
    (install(index.wheel("demo", files=files, tag=PURE)) / gone).unlink()
    findings = judged("--venv", "env", "--no-index")["findings"]
    assert [each["severity"] for each in findings] == expected
    assert all(each["check"] == "file-missing" and "--force-reinstall" in each["fix"] for each in findings)


def test_an_nvidia_library_that_nothing_brings_is_added(index):
    files = {"nvidia/cu13/lib/libcurand.so.10": library("libcurand.so.10")}
    index.wheel("nvidia-curand", "10.4.0.35", files)
    needing = module(needs=["libcudart.so.13", "libcurand.so.10"], runpath="$ORIGIN/../nvidia/cu13/lib")
    index.wheel(
        "nvidia-cuda-runtime", "13.0.96", {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    )
    binary(index, "demo", files={"demo/_C.so": needing}, requires=["nvidia-cuda-runtime"])
    assert judge(index, "demo")["errors"] == {"demo": ("library-not-found", "add nvidia-curand")}
    assert judge(index, "demo\nnvidia-curand")["findings"] == []


def test_the_runtime_of_another_cuda_is_added_where_that_works(index):
    index.wheel(
        "nvidia-cuda-runtime", "13.0.96", {"nvidia/cu13/lib/libcudart.so.13": library("libcudart.so.13")}
    )
    old = {"nvidia/cuda_runtime/lib/libcudart.so.12": library("libcudart.so.12")}
    index.wheel("nvidia-cuda-runtime-cu12", "12.9.79", old)
    needing = module(needs=["libcudart.so.12"], runpath="$ORIGIN/../nvidia/cuda_runtime/lib")
    binary(index, "demo", files={"demo/_C.so": needing})
    errors = judge(index, "demo\nnvidia-cuda-runtime")["errors"]
    assert errors == {"demo": ("cuda-mismatch", "add nvidia-cuda-runtime-cu12")}


@pytest.mark.parametrize(("newer", "fix"), [(True, "use core==2.0"), (False, "remove core")])
def test_an_older_sibling_whose_library_lacks_a_symbol(index, newer, fix):
    def core(version, symbol):
        index.wheel("core", version, {"core/libcore.so": library("libcore.so", source=defining(symbol))})

    core("1.0", "core_old")
    if newer:
        core("2.0", "core_new")
    needing = module(needs=["libcore.so"], runpath="$ORIGIN/../core", source=calling("core_new"))
    binary(index, "demo", files={"demo/_C.so": needing})
    report = judge(index, "demo\ncore==1.0")
    assert report["errors"]["demo"][1].startswith(fix) and versions(report)["core"] == "1.0"


def test_both_halves_of_a_wheel_for_two_architectures_are_checked(index):
    def wheel(x86_needs):
        files = {
            "demo/__init__.py": "",
            "demo/_C.cpython-312-aarch64-linux-gnu.so": module(),
            "demo/_C.cpython-312-x86_64-linux-gnu.so": module(arch="x86_64", needs=x86_needs),
        }
        return index.wheel("demo", files=files, tag=f"{AARCH64}.{X86_64.rpartition('-')[2]}")

    assert judged(wheel([]), "--no-index", "--arch", "aarch64,x86_64")["findings"] == []
    assert "libgone.so" in judged(wheel(["libgone.so"]), "--no-index")["findings"][0]["message"]


def test_what_was_asked_for_and_could_not_be_checked_is_not_ok(index):
    musl = index.wheel("demo", files={"demo/_C.so": module()}, tag="cp312-cp312-musllinux_1_2_aarch64")
    assert judged(musl, "--no-index")["ok"]
    for arguments in ([musl, "--gpu", "90"], [musl, "--load"], ["demo"]):
        assert not judged(*arguments, "--index-url", index.url)["ok"]
    arm = binary(index, "other")
    assert not judged(arm, "--no-index", "--arch", "aarch64,x86_64")["ok"]
