import subprocess
import zipfile

import pytest

from tests.support.binaries import compilers, library, module
from tests.support.elf_bytes import ElfBytes, fatbin_bytes, fatbin_of, with_fatbins
from tests.support.gpu_cases import CASES, code, kernel_library
from tests.support.session import default_session
from tests.support.verifying import CUDART, cuda_wheel, found, local_index, opening, provider, repair, verify
from tests.support.wheels import AARCH64, X86_64, make_wheel
from tms_wheelkit.cuda.coverage import DeviceLibraries, newest_isa, toolkit_of_isa
from tms_wheelkit.cuda.gpus import targets_for_toolkit
from tms_wheelkit.cuda.torch import arch_list
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.runtime.toolkit import provision_cuda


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
        ({"a.so": ["sm_100f compute_100f"]}, 101, "unsupported"),
        ({"a.so": ["sm_100f"]}, 107, "native"),
        ({"a.so": ["sm_80 sm_86"]}, 87, "unsupported"),
        ({"a.so": ["sm_80 compute_80"]}, 87, "jit"),
        ({"a.so": ["sm_87"]}, 89, "unsupported"),
        ({"a.so": ["compute_100f"]}, 120, "unsupported"),
        ({"a.so": ["sm_120f"]}, 121, "native"),
        ({"a.so": ["sm_90", "sm_80 compute_80"]}, 90, "jit"),
        ({"a.so": ["sm_90 sm_100", "sm_90a"]}, 100, "native"),
        ({"a.so": ["sm_90 sm_100"], "hopper.so": ["sm_90a"]}, 100, "native"),
        ({"a.so": ["sm_80", "sm_90a"]}, 90, "partial"),
        ({"a.so": ["sm_100"], "b.so": ["sm_90"]}, 100, "partial"),
        ({"libx_cuda118.so": ["sm_90"], "libx_cuda130.so": ["sm_100"]}, 100, "native"),
        ({"cu12/libx.so": ["sm_90"], "cu13/libx.so": ["sm_100"]}, 100, "native"),
        ({"sm90/ops.so": ["sm_90"], "sm100/ops.so": ["sm_100"]}, 100, "native"),
        ({"a_sm90.so": ["sm_90"], "b_sm100.so": ["sm_100"]}, 100, "partial"),
    ],
)
def test_which_code_runs_where(files, gpu, support):
    libraries = DeviceLibraries({name: [fatbin_of(text) for text in texts] for name, texts in files.items()})
    assert libraries.coverage(gpu).support == support


@pytest.mark.quick
@pytest.mark.parametrize(
    ("files", "unknown"),
    [
        ({"a.so": ["sm_90 sm_100", "sm_90a"]}, ["a.so"]),
        ({"a.so": ["sm_90 sm_100", "sm_90a", "sm_100f"]}, []),
        ({"a.so": ["sm_90 sm_100", "sm_100a"], "hopper.so": ["sm_90a"]}, ["hopper.so"]),
        ({"sm90/ops.so": ["sm_90a"], "sm100/ops.so": ["sm_100"]}, []),
        ({"cu12/x.so": ["sm_90"], "cu13/x.so": ["sm_100", "sm_90a"]}, ["cu13/x.so"]),
    ],
)
def test_code_for_certain_gpus_needs_a_counterpart(files, unknown):
    libraries = DeviceLibraries({name: [fatbin_of(text) for text in texts] for name, texts in files.items()})
    assert libraries.coverage(100).support == "native"
    assert libraries.files_specific_to_others(100) == unknown


@pytest.mark.parametrize(("gpu", "is_skipped"), [("gb200", True), ("gh200", False), ([], False)])
def test_kernels_for_another_gpu_alone_are_neither_passed_nor_failed(tmp_path, gpu, is_skipped):
    report = judged(tmp_path, code("sm_90", "sm_100"), code("sm_90a"), gpu=gpu)
    assert {each.severity for each in report.findings} <= {"note"}
    assert [each.check for each in report.skipped] == ["gpu-unsupported"] * is_skipped


@pytest.mark.parametrize(("specific", "is_skipped"), [([90], True), ([90, 100], False)])
def test_loose_kernels_for_another_gpu_alone(tmp_path, specific, is_skipped):
    files = {f"demo/{sm}.fatbin": fatbin_bytes((2, sm, 0x100000)) for sm in specific}
    report = verify(make_wheel(tmp_path, files | {"demo/all.fatbin": loose(90, 100)}), gpu="gb200")
    assert (found(report), bool(report.skipped)) == (set(), is_skipped)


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


@pytest.mark.parametrize(("lowest", "runs"), [("13.0", False), ("13.2", True)])
def test_orin_runs_the_code_of_other_gpus_from_cuda_13_2(tmp_path, lowest, runs):
    files = {"demo/k.so": kernel_library(code("sm_80"))}
    wheel = cuda_wheel(tmp_path, files, requires=[f"nvidia-cuda-runtime>={lowest},<14"])
    assert bool(found(verify(wheel, gpu="orin"), "gpu-unsupported")) is not runs


@pytest.mark.parametrize(
    ("requirement", "served"),
    [
        ("nvidia-cuda-runtime-cu12", set()),
        ("nvidia-cuda-runtime==13.0.*", {"sm_110"}),
        ("nvidia-cuda-runtime>=13.0,<14", {"sm_87", "sm_110"}),
        (None, {"sm_87", "sm_110"}),  # JetPack's own
    ],
)
def test_the_jetsons_that_pips_cuda_runs_on(tmp_path, requirement, served):
    files = {"demo/k.so": kernel_library(code("sm_87", "sm_110"))}
    wheel = cuda_wheel(tmp_path, files, requires=[requirement] if requirement else [])
    report = verify(wheel, gpu="orin,thor", exclude="libcudart*")
    assert {gpu for gpu, support in report.wheels[0].gpus.items() if support == "native"} == served
    assert found(report, "gpu-unsupported") == {("error", None, gpu) for gpu in {"sm_87", "sm_110"} - served}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("cuda", "compilable", "expected"),
    [
        ("12.8", "75 80 87 90 100 101 120", "9.0;10.0;12.0+PTX"),
        ("13.0", "75 80 87 90 100 103 110 120 121", "9.0;10.0;10.3;11.0;12.0;12.1+PTX"),
        ("13.4", "75 80 87 90 100 103 107 110 120 121", "8.7;9.0;10.0;10.3;11.0;12.0;12.1+PTX"),
    ],
)
def test_the_default_for_aarch64_is_what_can_run(cuda, compilable, expected):
    numbers = [int(word) for word in compilable.split()]
    assert arch_list(targets_for_toolkit((), "aarch64", numbers, CudaVersion.parse(cuda))) == expected


@pytest.mark.parametrize("cuda", ["12.8", "13.0"])
@pytest.mark.parametrize("flags", [code("compute_75"), (*code("sm_75", "sm_120"), "-Xfatbin=-compress-all")])
@pytest.mark.parametrize("kernel", ["", 'extern "C" __global__ void k() {}'])
def test_an_empty_fatbin_has_no_kernels(tmp_path, cuda, flags, kernel):
    (tmp_path / "a.cu").write_text(kernel + "int devices() { int n; cudaGetDeviceCount(&n); return n; }")
    nvcc = provision_cuda("aarch64", CudaVersion.parse(cuda), default_session()).nvcc
    command = [nvcc, "-ccbin", compilers("aarch64").cxx, "-Xcompiler=-fPIC", "-shared", "-cudart=shared"]
    subprocess.run([*command, *flags, "a.cu", "-o", "a.so"], cwd=tmp_path, check=True)
    report = verify(make_wheel(tmp_path, {"a.so": tmp_path / "a.so"}), gpu="70", exclude="libcudart*")
    assert bool(report.wheels[0].gpus) is bool(kernel)
    assert found(report) == ({("error", "gpu-unsupported")} if kernel else set())


@pytest.mark.parametrize(
    ("linked", "files", "severity"),
    [
        ({}, {}, "error"),
        ({}, {"demo/k.cu": ""}, "warning"),
        ({}, {"demo/examples/k.cu": ""}, "error"),
        ({}, {"demo/k.ptx": ""}, None),
        ({}, {"demo/__init__.py": "from cuda.bindings import driver"}, None),
        ({"needs": ["libcuda.so.1"]}, {}, None),
        ({"source": opening("libcuda.so.1")}, {}, None),
        ({"needs": ["libtorch.so", "libc10.so"]}, {}, "error"),
        ({"needs": ["libtorch.so", "libc10_cuda.so"]}, {}, None),
    ],
)
def test_no_gpu_code_where_gpus_were_named(tmp_path, linked, files, severity):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(**linked)} | files)
    assert {each[0] for each in found(verify(wheel, gpu="gh200"), "no-gpu-code")} == {severity} - {None}
    assert not any(check == "no-gpu-code" for _, check in found(verify(wheel)))


@pytest.mark.parametrize("needs", [[], ["libcuda.so.1"]])
def test_cuda_may_be_reached_through_a_requirement(tmp_path, needs):
    provider(tmp_path, files={"dep/lib/libdep.so.1": library("libdep.so.1", needs=needs)})
    wheel = cuda_wheel(tmp_path, needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib", requires=["dep"])
    expected = set() if needs else {("error", "no-gpu-code")}
    assert found(verify(wheel, gpu="gh200", **local_index(tmp_path))) == expected


@pytest.mark.parametrize("needs", [[], [CUDART]])
def test_a_wheel_without_cuda_beside_one_with_it(tmp_path, needs):
    arm = make_wheel(tmp_path, {"demo/_C.so": module(needs=needs)})
    intel = make_wheel(tmp_path, {"demo/_C.so": module(needs=[CUDART], arch="x86_64")}, tag=X86_64)
    findings = verify(arm, intel, exclude="libcudart*").findings
    expected = [] if needs else [("warning", "no-gpu-code", str(arm))]
    assert [(each.severity, each.check, each.wheel) for each in findings] == expected


def embedding(*kinds, isa=9):
    """A module with code for sm_90 that links no CUDA library, as with nvcc's static runtime."""
    fatbin = fatbin_bytes(*(({"ptx": 1, "cubin": 2}[kind], 90, 0) for kind in kinds))
    return module(source=with_fatbins(fatbin.replace(b"\x09\0\x5a", bytes([isa, 0, 90]))))


@pytest.mark.parametrize(
    ("isas", "driver", "fails"),
    [([9], "12.8", True), ([9], "13.0", False), ([8], "12.8", False), ([8, 9], "12.8", False)],
)
def test_the_driver_that_a_static_runtime_needs(tmp_path, isas, driver, fails):
    files = {f"demo/cu{isa + 4}/_C.so": embedding("cubin", "ptx", isa=isa) for isa in isas}
    report = verify(make_wheel(tmp_path, files), gpu="gh200", driver_cuda=driver)
    assert found(report, "cuda-mismatch") == ({("error", None, "driver")} if fails else set())
    assert not report.skipped


@pytest.mark.parametrize(("driver", "skipped"), [("12.8", ["cuda-mismatch"]), ("13.0", [])])
def test_a_static_runtime_of_unknown_age_is_not_passed(tmp_path, driver, skipped):
    report = verify(make_wheel(tmp_path, {"demo/_C.so": embedding("cubin")}), driver_cuda=driver)
    assert report.ok and [each.check for each in report.skipped] == skipped


def loose(*numbers):
    return fatbin_bytes(*((2, sm, 0) for sm in numbers))


def in_rodata(*fatbins):
    return f"const unsigned char held[] = {{{','.join(map(str, b''.join(fatbins)))}}};"


@pytest.mark.parametrize("tag", ["py3-none-any", AARCH64])
@pytest.mark.parametrize(
    ("files", "severity"),
    [
        ({"k.fatbin": loose(80, 90)}, None),
        ({"k.fatbin": loose(80, 100)}, "error"),
        ({"k.dat": b"a header" + loose(80)}, "error"),
        ({"ampere.bin": loose(80), "hopper.bin": loose(90)}, None),
        ({"a80.bin": loose(80), "a90.bin": loose(90), "b80.bin": loose(80)}, "warning"),
        ({"a.fatbin": loose(80, 90), "b.fatbin": loose(80)}, "warning"),
        ({"a.fatbin": loose(80, 90), "tests/b.fatbin": loose(80)}, None),
        ({"a.fatbin": loose(80), "a.ptx": ".version 8.0\n.target sm_80\n"}, None),
        ({"a.ptx": ".version 8.0\n.target sm_100\n"}, "error"),
        ({"a.fatbin": loose(80), "a.ltoir": "not read"}, "warning"),
    ],
)
def test_code_in_data_files_is_judged_together(tmp_path, tag, files, severity):
    wheel = make_wheel(tmp_path, {f"demo/{name}": data for name, data in files.items()}, tag=tag)
    report = verify(wheel, gpu="gh200")
    assert found(report) == ({(severity, "gpu-unsupported")} if severity else set())
    assert not report.skipped


@pytest.mark.parametrize(
    ("source", "severity"),
    [
        (in_rodata(loose(80), loose(90)), None),
        (in_rodata(loose(80), loose(100)), "error"),
        (in_rodata(loose(80)) + opening("libnvrtc.so"), "warning"),
        (in_rodata(loose(80)) + with_fatbins(loose(90)), "warning"),
        (in_rodata(loose(90)) + with_fatbins(loose(80)), "error"),
    ],
    ids=["one each", "none", "compiles", "loose lacks", "registered lacks"],
)
@pytest.mark.parametrize("has_sections", [True, False])
def test_code_among_a_librarys_data(tmp_path, source, severity, has_sections):
    elf = ElfBytes(module(source=source))
    wheel = make_wheel(tmp_path, {"demo/_C.so": bytes(elf if has_sections else elf.without_sections())})
    report = verify(wheel, gpu="gh200")
    assert {each[0] for each in found(report, "gpu-unsupported")} == {severity} - {None}
    assert not found(report, "no-gpu-code")


@pytest.mark.parametrize(
    ("held", "ok", "skipped"),
    [(b"\x7fELF\2\1\1A", False, False), (b".target sm_80", True, True), (b".target sm_%d", True, False)],
)
def test_a_bare_module_inside_a_library_is_not_passed(tmp_path, held, ok, skipped):
    files = {"demo/_C.so": module(source=in_rodata(held), needs=["libcuda.so.1"])}
    report = verify(make_wheel(tmp_path, files), gpu="gh200")
    assert (report.ok, bool(report.skipped)) == (ok, skipped)


def test_keep_gpu_leaves_loose_code_alone(tmp_path):
    held = loose(80, 90, 100)
    files = {
        "demo/_C.so": module(source=in_rodata(held) + with_fatbins(loose(75, 90))),
        "demo/k.fatbin": held,
    }
    _, repaired = repair(make_wheel(tmp_path, files), keep_gpu="90")
    with zipfile.ZipFile(repaired) as archive:
        assert all(held in archive.read(name) for name in files)
        assert loose(75, 90) not in archive.read("demo/_C.so")


@pytest.mark.parametrize(
    ("path", "gpu", "failing"),
    [
        ("demo/kernel.cubin", ["gh200"], ["gpu-unsupported"]),
        ("demo/kernel.ptx", ["gh200"], ["gpu-unsupported"]),
        ("demo/kernel.cubin", [], []),
        ("demo/tests/kernel.cubin", ["gh200"], []),
    ],
)
def test_device_code_that_was_not_read_is_not_passed(tmp_path, path, gpu, failing):
    report = verify(make_wheel(tmp_path, {"demo/_C.so": module(), path: "for sm_120"}), gpu=gpu)
    assert [each.check for each in report.findings if each.severity == "error"] == failing
