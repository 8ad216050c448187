"""--load hands device code to the NVIDIA driver. Here the driver is a small library that answers as a GPU would."""

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli
from tests.support.elf_bytes import fatbin_bytes
from tests.support.environments import kernels
from tests.support.verifying import found, verify
from tests.support.wheels import make_wheel
from tms_wheelkit.platforms import host_arch

# It takes a fatbin whose first entry is for sm_90, unless the variable ANSWER holds another result.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetName(char *name, int size, int gpu) { strcpy(name, "Test GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int which, int gpu) { *value = which == 75 ? 9 : 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int gpu) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleUnload(void *module) { return 0; }
int cuModuleLoadData(void **module, const int *fatbin) {
    return getenv("ANSWER") ? atoi(getenv("ANSWER")) : fatbin[11] == 90 ? 0 : 209;
}
int cuGetErrorName(int code, const char **name) {
    *name = code == 209 ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : code == 200 ? "CUDA_ERROR_INVALID_IMAGE"
        : code == 222 ? "CUDA_ERROR_UNSUPPORTED_PTX_VERSION" : "CUDA_ERROR_OUT_OF_MEMORY";
    return 0;
}
"""


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_bytes(
        library("libcuda.so.1", source=DRIVER, arch=host_arch()).read_bytes()
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr("tms_wheelkit.verify.real_load.host_has_sve", lambda: False)


def wheel_for(folder, sm):
    return make_wheel(
        folder, {"demo/__init__.py": "from . import _C", "demo/_C.so": module(source=kernels(sm))}
    )


def test_the_report_says_that_the_gpu_loaded_an_arm_wheels_code(tmp_path):
    text = call_cli("verify", wheel_for(tmp_path, 90), "--load", "--gpu", "gh200").stdout
    assert "its device code on this machine's Test GPU (sm_90)" in text and text.endswith("\nOK\n")


@pytest.mark.parametrize(("gpu", "severity"), [(["gh200"], "error"), ([], "warning"), (["spark"], "note")])
def test_a_refusal_weighs_as_much_as_this_gpu_matters(tmp_path, gpu, severity):
    report = verify(wheel_for(tmp_path, 120), load=True, gpu=gpu)
    [refusal] = (each for each in report.findings if each.file)
    assert "refuses" in refusal.message and "built for sm_120" in refusal.message
    assert (refusal.severity, refusal.file, report.wheels[0].loaded_on) == (severity, "demo/_C.so", ())


def test_the_driver_has_the_last_word_both_ways(tmp_path, monkeypatch):
    monkeypatch.setenv("ANSWER", "0")
    assert not found(verify(wheel_for(tmp_path, 120), load=True, gpu="gh200"))
    monkeypatch.setenv("ANSWER", "200")
    assert found(verify(wheel_for(tmp_path, 90), load=True, gpu="gh200")) == {("error", "gpu-unsupported")}


def test_a_driver_that_is_too_old_does_not_excuse_missing_code(tmp_path, monkeypatch):
    monkeypatch.setenv("ANSWER", "222")
    report = verify(wheel_for(tmp_path, 120), load=True, gpu="gh200", driver_cuda="13.0")
    assert found(report) == {("error", "gpu-unsupported")}


@pytest.mark.parametrize(("sources", "severity"), [({}, "error"), ({"demo/kernel.cu": ""}, "warning")])
def test_loose_code_for_other_gpus_keeps_its_static_verdict(tmp_path, sources, severity):
    files = {"demo/__init__.py": "", "demo/_C.so": module(), "demo/k.fatbin": fatbin_bytes((2, 120, 0))}
    report = verify(make_wheel(tmp_path, files | sources), load=True, gpu="gh200")
    assert found(report) == {(severity, "gpu-unsupported")} and not report.wheels[0].loaded_on


def test_a_gpu_that_is_full_says_nothing_of_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("ANSWER", "2")
    report = verify(wheel_for(tmp_path, 90), load=True, gpu="gh200")
    assert report.ok and "OUT_OF_MEMORY" in report.skipped[0].reason and not report.wheels[0].loaded_on
