"""Published sdists, built for aarch64 with no edits and loaded under the emulator."""

import shutil

import pytest
from packaging.requirements import Requirement

from tests.support import projects
from tests.support.broken_torch import broken_torch
from tests.support.cli import run_cli
from tests.support.downloads import download, torch_memory_saver_sdist
from tests.support.toolchain_builds import CONFIGS, build, device_code, python_check, required, seed_cache
from tms_wheelkit.sdist import unpack

pytestmark = pytest.mark.real
GH200 = ("--arch", "aarch64", "--gpu", "gh200")


def causal_conv1d():
    return download("causal-conv1d", "3202758494eaa7b597ce1c282dfa188889506bfcb92cad3c407d26736bfcd32b")


def test_torch_memory_saver_merged(tmp_path):
    wheels, _ = build(torch_memory_saver_sdist(), tmp_path, "--config", CONFIGS / "torch-memory-saver.toml")
    assert [wheel.path.name.rpartition("-")[2] for wheel in wheels] == [
        "manylinux_2_28_aarch64.whl",
        "manylinux_2_28_x86_64.whl",
    ]
    for wheel in wheels:
        assert set(wheel.metadata.extras) == {"cu12", "cu13"}
        assert sum(member.elf is not None for member in wheel.members) == 4


def test_causal_conv1d(tmp_path):
    config = CONFIGS / "causal-conv1d.toml"
    (wheel,), _ = build(causal_conv1d(), tmp_path, "--config", config, "--gpu", "gh200")
    assert device_code(wheel) == {"cubin 90"}
    assert "2.12.0" not in required(wheel)["torch"].specifier


def test_causal_conv1d_for_two_torches_and_two_pythons_in_shards_with_separate_caches(tmp_path):
    target = (*GH200, "--torch", "2.11,2.12", "--python", "3.11,3.12", "--objects", tmp_path / "objects")

    def on_new_machine(name, *arguments):
        cache = seed_cache(tmp_path / name)
        env = {"TMS_WHEELKIT_CACHE_DIR": cache}
        result = projects.build(causal_conv1d(), *target, *arguments, output=tmp_path / "out", env=env)
        shutil.rmtree(cache)
        return result.report

    compiled = [on_new_machine(f"shard{n}", "--shard", f"{n}/2")["compiles"]["run"] for n in (1, 2)]
    check = python_check("import torch, causal_conv1d_cuda; assert torch.__version__.startswith('{torch}.')")
    last = on_new_machine("last", *check)

    # For each torch: three files of kernels once, and the bindings for each Python.
    assert sum(compiled) == 2 * (3 + 2) and all(compiled)
    assert last["compiles"] == {"run": 0, "reused": 16}
    admitted = [
        list(requirement.specifier.filter(["2.11.0", "2.12.1"]))
        for wheel in last["wheels"]
        for requirement in map(Requirement, wheel["requires"])
        if requirement.name == "torch"
    ]
    assert admitted == [["2.11.0"], ["2.11.0"], ["2.12.1"], ["2.12.1"]]


def test_torch_memory_saver_is_the_same_bytes_from_two_folders(tmp_path):
    hashes = set()
    for folder in (tmp_path / "one", tmp_path / "a longer name"):
        folder.mkdir()
        project = unpack(torch_memory_saver_sdist(), folder)
        arguments = (*GH200, "--env", "TMS_CUDA_MAJOR={cuda_major}")
        (wheel,), _ = build(project, folder / "out", *arguments, env={"CCACHE_DISABLE": 1})
        hashes.add(wheel.sha256)
    assert len(hashes) == 1


def test_pytorchs_small_wheel(tmp_path):
    config = CONFIGS / "pytorch-aarch64.toml"
    result = run_cli("repair", broken_torch(), "--config", config, "-o", tmp_path, "--format", "json")
    assert result.returncode == 0, result.stdout
    (wheel,) = result.json()["wheels"]
    assert wheel["path"].endswith("manylinux_2_28_aarch64.whl")
    assert "nvidia-cublas" in str(wheel["changes"])
    for path in tmp_path.glob("*.whl"):
        path.unlink()


def test_s2fft_through_cmake(tmp_path):
    sdist = download("s2fft", "5d8f9376ae9495727281cb4df40f3a4e4ce6b173e8acb43fff1b36b244e9ea36")
    check = python_check("from s2fft_lib import _s2fft; assert _s2fft.COMPILED_WITH_CUDA")
    (wheel,), _ = build(sdist, tmp_path, *GH200, *check)
    assert device_code(wheel) == {"cubin 90"}
    assert "nvidia-cufft" in required(wheel)


def test_diso_with_an_undeclared_torch(tmp_path):
    sdist = download("diso", "2ada1c21b84f72fdcec6abc3c4e09200824a7cc9d5de9623a28052e8b1f22c95")
    check = python_check("from diso import DiffMC")
    (wheel,), _ = build(sdist, tmp_path, *GH200, "--build-requires", "torch==2.11.0", *check)
    assert device_code(wheel) == {"cubin 90"}
    assert "2.11.0" in required(wheel)["torch"].specifier


def test_pycuda_with_the_driver_and_curand(tmp_path):
    sdist = download("pycuda", "759516160628ba06f32ce7e563e3f5b9214691dc9528a03ea99ea1073f4e14ba")
    (wheel,), _ = build(sdist, tmp_path, *GH200)
    assert "nvidia-curand" in required(wheel)
