"""Which large wheels are downloaded to find CPU builds and device code, and which are only listed."""

import random

import pytest

from tests.support.binaries import library
from tests.support.environments import PURE, binary, judge, kernels
from tests.support.verifying import calling
from tms_wheelkit import cache

BULK = {"demo/table.dat": random.Random(0).randbytes(3 << 20)}


def downloaded():
    return [path.name for path in cache.section("downloads").rglob("*.whl")]


@pytest.mark.parametrize(
    "sign", ["a library that links it", "a library that has grown", "one that has not", "a file of kernels"]
)
def test_a_large_cpu_build_is_still_found(index, sign):
    binary(index, "demo", files=BULK | {"demo/libcore.so": library("libcore.so")})
    grown = kernels(90) + "\nchar more[200000] = {1};"
    files = {
        "a library that links it": {
            "demo/libgpu.so": library("libgpu.so", arch="x86_64", needs=["libcudart.so.13"])
        },
        "a library that has grown": {
            "demo/libcore.so": library("libcore.so", arch="x86_64", needs=["libcuda.so.1"], source=grown)
        },
        "one that has not": {
            "demo/libcore.so": library("libcore.so", arch="x86_64", needs=["libcudart.so.13"])
        },
        "a file of kernels": {"demo/kernels.ptx": ".version 8.0"},
    }
    binary(index, "demo", arch="x86_64", files=BULK | files[sign])
    assert judge(index, "demo")["errors"]["demo"][0] == "no-gpu-code"


def test_a_large_pure_wheel_is_downloaded_only_if_it_may_hold_code(index):
    index.wheel("pictures", files=BULK, tag=PURE)
    jit = index.wheel("jit", files=BULK | {"jit/a.cu": "//", "jit/__init__.py": "'nvcc'"}, tag=PURE)
    report = judge(index, "pictures\njit")
    assert [each["check"] for each in report["findings"]] == ["needs-compiler"] and downloaded() == [jit.name]


def large_library(arch, **options):
    """A library of 3 MB that does not compress, so that reading it is not cheap."""
    padding = random.Random(1).randbytes(3 << 20)
    return library("libcore.so", arch=arch, **options).read_bytes() + padding


def test_a_large_wheel_that_plainly_has_no_cuda_is_not_downloaded_for_the_other_architecture(index):
    own = binary(index, "demo", files={"demo/libcore.so": large_library("aarch64")})
    binary(index, "demo", arch="x86_64", files={"demo/libcore.so": large_library("x86_64")})
    assert judge(index, "demo")["findings"] == [] and downloaded() == [own.name]


@pytest.mark.parametrize("summary", ["Runs on CUDA", "For your GPU", "With NVIDIA's help"])
def test_a_cpu_build_of_the_same_size_is_found_by_its_metadata(index, summary):
    headers = [f"Summary: {summary}"]
    binary(index, "demo", files={"demo/libcore.so": large_library("aarch64")}, headers=headers)
    linked = large_library("x86_64", needs=["libcudart.so.13"])
    binary(index, "demo", arch="x86_64", files={"demo/libcore.so": linked}, headers=headers)
    assert judge(index, "demo")["errors"]["demo"][0] == "no-gpu-code"


def test_the_fix_for_a_likely_cpu_build_asks_for_no_gpu_that_was_named(index):
    binary(index, "demo")
    binary(index, "demo", arch="x86_64", source='const char *driver = "libcuda.so.1";' + calling("dlopen"))
    [found] = judge(index, "demo")["findings"]
    assert (found["check"], found["severity"]) == ("no-gpu-code", "warning") and "--gpu" not in found["fix"]
