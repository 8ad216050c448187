"""The Python environment: which one is meant, and what is wrong with its NVIDIA packages."""

import os
import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.binaries import library
from tests.support.cli import call_cli, run_cli
from tests.support.machines import toolkit
from tests.support.session import open_index
from tms_wheelkit.doctor.host import Host
from tms_wheelkit.doctor.python_environment import find_environment
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.settings.keys import Settings

RUNTIME_13, RUNTIME_12 = "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-runtime-cu12==12.8.90"


@cache
def wheel(pin):
    with open_index(Settings()) as index:
        return index.download(
            index.best_wheel(Requirement(pin), Platform(host_arch(), PythonVersion.running()))
        )


def add_torch(machine, cuda):
    machine.add_package("torch", "2.11.0", {"torch/version.py": f"cuda: Optional[str] = {cuda!r}\n".encode()})


def test_pips_folder_is_no_toolkit(machine):
    machine.install(wheel(RUNTIME_13))
    machine.environ["CUDA_HOME"] = str(machine.site / "nvidia/cu13")
    picked = machine.examine().picked
    assert (picked.layout, str(picked.version)) == ("pip", "13.0")
    (problem,) = machine.problems()
    assert "crt/host_config.h" in problem.message
    assert "there is only libcudart.so.13" in problem.message


def test_mixed_majors_are_fixed_in_torchs_favour(machine):
    machine.install(wheel(RUNTIME_13))
    machine.install(wheel(RUNTIME_12))
    add_torch(machine, "12.8")
    assert sorted(str(one.version) for one in machine.examine().toolkits) == ["12.8", "13.0"]
    (problem,) = machine.problems("mixed-cuda-majors")
    assert (problem.severity, problem.subject) == ("warning", "nvidia-cuda-runtime")
    (machine.bin / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    machine.apply(problem.fix)
    assert machine.problems("mixed-cuda-majors", "package-damaged") == []
    assert "nvidia-cuda-runtime-cu12" in machine.examine().python.packages


def test_two_majors_that_write_one_file(machine):
    files = {"nvidia/nccl/lib/libnccl.so.2": b""}
    machine.add_package("nvidia-nccl-cu12", "2.27.5", files)
    machine.add_package("nvidia-nccl-cu13", "2.28.9", files)
    machine.add_package("pip", "25.0")
    (problem,) = machine.problems("mixed-cuda-majors")
    assert problem.severity == "error"
    assert "-m pip uninstall -y nvidia-nccl-cu12 && " in problem.fix
    assert problem.fix.endswith("--force-reinstall --no-deps nvidia-nccl-cu13==2.28.9")
    (machine.site / "nvidia/nccl/lib/libnccl.so.2").unlink()
    assert "has lost libnccl.so.2" in machine.problems("package-damaged")[0].message


@pytest.mark.parametrize(
    ("name", "version", "meant"),
    [
        ("nvidia-cuda-runtime-cu13", "0.0.1", "nvidia-cuda-runtime"),
        ("nvidia-nccl-cu13", "0.0.0a0", "'nvidia-nccl-cu13>=0.1'"),
    ],
)
def test_placeholders(machine, name, version, meant):
    machine.add_package(name, version)
    (problem,) = machine.problems("placeholder-package")
    assert problem.severity == "error"
    assert problem.fix.endswith(f" {meant}")


def test_a_shadow_on_ld_library_path_is_the_one_that_the_loader_takes(machine):
    machine.install(wheel(RUNTIME_13))
    pips = machine.site / "nvidia/cu13/lib"
    extension = library("ext.so", needs=["libcudart.so.13"], runpath=str(pips), arch=host_arch())

    def loads_pips():
        code = f"import ctypes; ctypes.CDLL({str(extension)!r}); print(open('/proc/self/maps').read())"
        return str(pips) in subprocess.check_output(
            [sys.executable, "-c", code], env=machine.environ, text=True
        )

    machine.environ["LD_LIBRARY_PATH"] = f"{pips}:{toolkit()}/lib64"
    assert loads_pips()
    assert machine.problems("library-shadowed") == []
    machine.environ["LD_LIBRARY_PATH"] = f"{toolkit()}/lib64:/opt/other"
    assert not loads_pips()
    (problem,) = machine.problems("library-shadowed")
    assert "libcudart.so.13" in problem.message
    machine.apply(problem.fix)
    assert loads_pips()
    assert machine.environ["LD_LIBRARY_PATH"] == "/opt/other"


def test_libraries_linked_for_small_pages(machine):
    for name, size in (("small", 4096), ("large", 65536)):
        built = library(f"lib{name}.so", flags=[f"-Wl,-z,max-page-size={size}"])
        machine.add_package(name, "1.0", {f"{name}/_C.so": built.read_bytes()})
    assert [problem.subject for problem in machine.problems("page-size", page_size=65536)] == ["small"]
    assert machine.problems("page-size", page_size=4096) == []


@pytest.mark.parametrize(("cuda", "said"), [("12.8", "refuses to build"), (None, "without CUDA")])
def test_a_torch_that_does_not_fit(machine, cuda, said):
    machine.environ["CUDA_HOME"] = str(toolkit())
    machine.add_gpu("NVIDIA GH200 480GB", "9.0", "580.65.06", "13.0")
    add_torch(machine, cuda)
    (problem,) = machine.problems("torch-mismatch")
    assert said in problem.message


@pytest.mark.parametrize("way", ["VIRTUAL_ENV", "PATH", "flag"])
def test_the_users_environment_is_read_not_the_tools(machine, way):
    machine.add_package("nvidia-cublas-cu13", "0.0.1")
    folder = machine.environ["VIRTUAL_ENV"]
    environ = machine.environ | {"CONDA_PREFIX": "", "VIRTUAL_ENV": folder * (way == "VIRTUAL_ENV")}
    environ["PATH"] += f":{folder}/bin" * (way == "PATH")
    result = run_cli("doctor", "--format", "json", *["--interpreter", folder] * (way == "flag"), env=environ)
    assert result.json("doctor")["python"]["packages"] == {"nvidia-cublas-cu13": "0.0.1"}


@pytest.mark.quick
def test_an_interpreter_that_is_none(tmp_path):
    result = call_cli("doctor", "--interpreter", tmp_path)
    assert result.returncode == 2
    assert "no working Python" in result.stderr


@pytest.mark.quick
def test_doctor_loads_only_small_pure_python_libraries(tmp_path):
    code = """
import sys
before = set(sys.modules)
from tms_wheelkit.cli import main
main.run(["doctor"])
tops = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(name for name in tops - sys.stdlib_module_names if not name.startswith("_")))
"""
    said = subprocess.check_output([sys.executable, "-c", code], env={"PATH": str(tmp_path)}, text=True)
    assert (
        {"click"} < set(said.splitlines()[-1].split()) <= {"click", "packaging", "resolvelib", "tms_wheelkit"}
    )


def test_an_environment_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    folder = (tmp_path / "env").rename(tmp_path / os.fsdecode(b"caf\xe9 \\n \xc3\xa9"))
    [site] = folder.glob("lib/*/site-packages")
    (site / "torch-2.11.0.dist-info").mkdir()
    assert str(find_environment(Host(), str(folder)).torch) == "torch 2.11.0"
