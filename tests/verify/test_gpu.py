import pytest

from tests.support.gpu_cases import CASES, code, kernel_library
from tests.support.verifying import cuda_wheel, found, verify
from tms_wheelkit.cuda.coverage import DeviceLibraries, newest_isa, toolkit_of_isa
from tms_wheelkit.cuda.gpus import DeviceCode
from tms_wheelkit.cuda.versions import CudaVersion


def judged(tmp_path, *flags_by_file, **settings):
    wheel = cuda_wheel(tmp_path, {"demo/k.so": kernel_library(*flags_by_file)})
    return verify(wheel, exclude="libcudart*", **settings)


@pytest.mark.parametrize("case", CASES)
def test_coverage_is_what_a_launch_shows(tmp_path, case):
    flags_by_file, support = CASES[case]
    report = judged(tmp_path, *flags_by_file, gpu="gh200")
    assert report.wheels[0].gpus["sm_90"] == support
    runs = support in ("native", "jit")
    assert found(report, "gpu-unsupported") == (set() if runs else {("error", "demo/k.so", "sm_90")})


def test_a_gap_is_an_error_only_for_a_named_gpu(tmp_path):
    report = judged(tmp_path, code("sm_90"))
    [finding] = report.findings
    assert (finding.check, finding.severity, report.ok) == ("gpu-unsupported", "note", True)
    assert "sm_110 (Thor)" in finding.message


def test_ptx_that_was_asked_for_and_is_absent(tmp_path):
    assert found(judged(tmp_path, code("sm_90"), gpu="9.0+PTX")) == {("warning", "gpu-unsupported")}


def test_ptx_needs_a_driver_as_new_as_its_compiler(tmp_path):
    assert found(judged(tmp_path, code("compute_75"), gpu="90", driver_cuda="12.9"), "ptx-too-new") == {
        ("error", None, "sm_90")
    }
    assert not found(judged(tmp_path, code("compute_75"), gpu="90", driver_cuda="13.0"))
    assert not found(judged(tmp_path, code("sm_90"), gpu="90", driver_cuda="12.9"), "ptx-too-new")


def fatbin(text):
    words = (word.split("_") for word in text.split())
    return tuple(
        DeviceCode("cubin" if kind == "sm" else "ptx", int(n.rstrip("af")), n.lstrip("0123456789"), 1, (9, 0))
        for kind, n in words
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "gpu", "support"),
    [
        ({"a.so": ["sm_100"]}, 103, "native"),
        ({"a.so": ["sm_100a"]}, 103, "unsupported"),
        ({"a.so": ["sm_100f"]}, 103, "native"),
        ({"a.so": ["sm_103"]}, 100, "unsupported"),
        ({"a.so": ["sm_100"]}, 110, "unsupported"),
        ({"a.so": ["sm_101"]}, 110, "native"),
        ({"a.so": ["sm_101"]}, 103, "unsupported"),
        ({"a.so": ["compute_100f"]}, 120, "unsupported"),
        ({"a.so": ["sm_120f"]}, 121, "native"),
        ({"a.so": ["sm_90", "sm_80 compute_80"]}, 90, "jit"),
        ({"a.so": ["sm_90 sm_100", "sm_90a"]}, 100, "native"),
        ({"a.so": ["sm_90 sm_100"], "hopper.so": ["sm_90a"]}, 100, "native"),
        ({"a.so": ["sm_80", "sm_90a"]}, 90, "partial"),
        ({"a.so": ["sm_100"], "b.so": ["sm_90"]}, 100, "partial"),
        ({"libx_cuda118.so": ["sm_90"], "libx_cuda130.so": ["sm_100"]}, 100, "native"),
        ({"cu12/libx.so": ["sm_90"], "cu13/libx.so": ["sm_100"]}, 100, "native"),
    ],
)
def test_which_code_runs_where(files, gpu, support):
    libraries = DeviceLibraries({name: [fatbin(text) for text in texts] for name, texts in files.items()})
    assert libraries.coverage(gpu).support == support


@pytest.mark.quick
@pytest.mark.parametrize(
    ("toolkit", "isa"),
    [("11.8", (7, 8)), ("12.4", (8, 4)), ("12.8", (8, 7)), ("12.9", (8, 8)), ("13.2", (9, 2))],
)
def test_ptx_versions(toolkit, isa):
    assert newest_isa(CudaVersion.parse(toolkit)) == isa
    assert str(toolkit_of_isa(isa)) == toolkit


def test_a_gap_names_what_the_stuck_kernels_are_built_for(tmp_path):
    [finding] = judged(tmp_path, code("sm_90"), code("sm_80"), gpu="gh200").findings
    assert finding.message.endswith("they are built for sm_80")
