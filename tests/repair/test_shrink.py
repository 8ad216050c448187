"""--keep-gpu and --strip."""

import ctypes
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.binaries import compilers, library, module
from tests.support.cli import call_cli
from tests.support.elf_bytes import fatbin_bytes, fatbin_of, with_fatbins
from tests.support.gpu_cases import code, kernel_library
from tests.support.projects import build, tiny_project
from tests.support.verifying import elf_in, repair, repaired_twice, verify
from tests.support.wheels import make_wheel, members_of
from tms_wheelkit.cuda.coverage import DeviceLibraries
from tms_wheelkit.cuda.gpus import DeviceCode, GpuTarget, known_gpus, parse_gpu
from tms_wheelkit.cuda.prune import needed_entries
from tms_wheelkit.elf.edit import find_patchelf
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.wheel.read import read_wheel

PTX, CUBIN = 1, 2


def words(fatbin):
    kinds = {"cubin": "sm", "ptx": "compute", "lto": "lto"}
    return " ".join(sorted(f"{kinds[each.kind]}_{each.sm}{each.suffix}" for each in fatbin))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("held", "gpu", "kept"),
    [
        ("sm_75 sm_80 sm_86 sm_89 sm_90", "86", "sm_80 sm_86"),
        ("sm_90 sm_90a sm_100 compute_90", "90", "sm_90 sm_90a"),
        ("sm_90 compute_90 compute_100", "90+PTX", "compute_90 sm_90"),
        ("sm_90 compute_90a", "90", "compute_90a sm_90"),
        ("sm_100a sm_100f sm_103a sm_120f", "103", "sm_100f sm_103a"),
        ("sm_90 compute_80 compute_90 compute_120", "100", "compute_80 compute_90"),
        ("sm_80 compute_80", "orin", "compute_80 sm_80"),
        ("sm_100 sm_101", "thor", "sm_101"),
        ("sm_80 lto_80", "90", "lto_80"),
    ],
)
def test_what_a_gpu_could_choose(held, gpu, kept):
    fatbin = fatbin_of(held)
    assert words(fatbin[place] for place in needed_entries(fatbin, [parse_gpu(gpu)])) == kept


numbers = st.sampled_from(sorted(known_gpus()))
entries = st.builds(
    DeviceCode,
    st.sampled_from(["cubin", "ptx"]),
    numbers,
    st.sampled_from(["", "a", "f"]),
    st.just(1),
    st.just((9, 0)),
)


@pytest.mark.quick
@given(st.lists(entries, min_size=1, max_size=6), numbers, st.sampled_from([(12, 8), (13, 2)]))
def test_no_verdict_is_lowered(fatbin, sm, toolkit):
    kept = [fatbin[place] for place in needed_entries(fatbin, [GpuTarget(sm)])]
    before, after = (DeviceLibraries({"a": [each]}, toolkit).coverage(sm) for each in (fatbin, kept))
    assert before.support == after.support


def device_code(wheel, name="demo/k.so"):
    return [
        words(fatbin)
        for member in read_wheel(wheel).members
        if member.name == name
        for fatbin in member.fatbins
    ]


@pytest.mark.parametrize(
    ("flags", "left"),
    [((), "sm_90"), (("--compress-mode=size",), "sm_90"), (("-rdc=true",), "compute_80 sm_90 sm_90")],
)
def test_nvccs_own_output(tmp_path, flags, left):
    kernels = kernel_library((*code("sm_80", "sm_90", "sm_120", "compute_80"), *flags))
    wheel = make_wheel(tmp_path, {"demo/k.so": kernels})
    report, pruned = repaired_twice(wheel, keep_gpu="gh200", exclude="libcudart*")
    assert report.ok and device_code(pruned) == [left] and pruned.stat().st_size < wheel.stat().st_size
    assert report.wheels[0].gpus["sm_90"] == "native" and report.wheels[0].gpus["sm_120"] != "native"


def made_up(tmp_path, *containers, name="demo/k.so"):
    return make_wheel(tmp_path, {name: library(source=with_fatbins(b"".join(containers)))})


@pytest.mark.parametrize(
    ("held", "flags"),
    [((75, 80, 90), "--keep-gpu 80,90,"), ((80, 90), "--keep-gpu with the GPUs that matter,")],
)
def test_a_wheel_that_is_too_large_is_never_told_to_keep_one_old_gpu(tmp_path, held, flags):
    container = fatbin_bytes(*((CUBIN, sm, 0) for sm in held), payload=b"\1" * 8192)
    report = verify(made_up(tmp_path, container), max_size="1KiB")
    (fix,) = (each.fix for each in report.findings if each.check == "wheel-size")
    assert fix.startswith(f"run tms-wheelkit repair {flags}")


def test_a_gap_stays_visible(tmp_path):
    lacking = fatbin_bytes((CUBIN, 100, 0x100000), (CUBIN, 80, 0), (CUBIN, 75, 0))
    report, pruned = repair(made_up(tmp_path, fatbin_bytes((CUBIN, 90, 0)), lacking), keep_gpu="90")
    assert device_code(pruned) == ["sm_90", "sm_80"] and report.wheels[0].gpus["sm_90"] == "partial"
    assert any(each.severity == "warning" and "--keep-gpu names" in each.message for each in report.findings)


@pytest.mark.parametrize(
    ("container", "name", "reason"),
    [
        (
            fatbin_bytes((CUBIN, 80, 0), (CUBIN, 90, 0), (64, 0, 0)),
            "demo/k.so",
            "1 fatbin of an unknown form",
        ),
        (fatbin_bytes((CUBIN, 80, 0), (CUBIN, 90, 0)), "demo/libcudss.so.99", "NVIDIA's own"),
        (fatbin_bytes((CUBIN, 75, 0), (CUBIN, 80, 0)), "demo/k.so", "none for the GPUs to keep"),
    ],
)
def test_what_is_left_alone_is_said(tmp_path, container, name, reason):
    wheel = made_up(tmp_path, container, name=name)
    report, written = repair(wheel, keep_gpu="90")
    assert members_of(written)[name] == members_of(wheel)[name]
    assert any(reason in change.message for change in report.wheels[0].changes)


def test_an_archive_is_named_as_left_alone(tmp_path):
    report, _ = repair(make_wheel(tmp_path, {"demo/_C.so": module(), "demo/k.a": "!<arch>\n"}), keep_gpu="90")
    assert [(change.action, change.file) for change in report.wheels[0].changes] == [("keep", "demo/k.a")]


BULKY = "".join(
    f"struct s{n} {{ int field{n}; }}; static struct s{n} *v{n} __attribute__((used));" for n in range(2000)
)
ANSWER = "int answer(void) { return 42; }"


@pytest.mark.parametrize("arch", ["aarch64", "x86_64"])
@pytest.mark.parametrize("was_patched", [False, True])
def test_strip_keeps_the_code_and_the_debug_file_finds_its_lines(tmp_path, monkeypatch, arch, was_patched):
    built = tmp_path / "_C.so"
    built.write_bytes(module(source=BULKY + ANSWER, flags=["-g"], arch=arch, runpath="/build").read_bytes())
    if was_patched:
        subprocess.run(
            [find_patchelf(), "--page-size", "65536", "--set-rpath", "/x" * 200, built], check=True
        )
    wheel = make_wheel(tmp_path, {"demo/_C.so": built}, tag=f"cp312-cp312-manylinux_2_28_{arch}")
    estimate = call_cli("show", wheel, "--format", "json").json("show")["savings"]["--strip"]

    report, stripped = repaired_twice(wheel, strip=True)

    assert report.ok and elf_in(stripped, "demo/_C.so").debug_size == 0
    assert 0.5 < estimate / (wheel.stat().st_size - stripped.stat().st_size) < 2
    debug_file = stripped.parent / "debug" / stripped.stem / "demo/_C.so.debug"
    unpacked = stripped.parent / "unpacked/demo/_C.so"
    (unpacked.parent / debug_file.name).symlink_to(debug_file)
    lines = subprocess.run(
        [compilers(arch).tools / "nm", "-l", unpacked], capture_output=True, text=True
    ).stdout
    assert any(" answer\t" in line and "<stdin>:" in line for line in lines.splitlines())
    if arch == host_arch():
        assert ctypes.CDLL(unpacked).answer() == 42


def test_data_that_was_appended_to_a_file_is_not_stripped_off(tmp_path):
    whole = module(flags=["-g"]).read_bytes() + b"payload"
    report, written = repair(make_wheel(tmp_path, {"demo/_C.so": whole}), strip=True)
    assert (
        members_of(written)["demo/_C.so"] == whole and "data follows" in report.wheels[0].changes[0].message
    )


def test_a_dry_run_writes_no_debug_file(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(flags=["-g"])})
    report, _ = repair(wheel, strip=True, dry_run=True)
    assert [change.action for change in report.wheels[0].changes] == ["strip"] and not (
        tmp_path / "out"
    ).exists()


def test_a_build_strips(tmp_path):
    project = tiny_project(tmp_path / "tiny", extension_options='extra_compile_args=["-g"]')
    (wheel,) = build(project, "--strip", output=tmp_path / "out").report["wheels"]
    assert wheel["loaded"] and len(list((tmp_path / "out/debug").rglob("*.so.debug"))) == 1


@pytest.mark.real
def test_cufinufft_goes_under_the_limit_by_what_was_foretold(tmp_path):
    release = ("cufinufft==2.5.1", "--arch", "x86_64", "--format", "json")
    before = call_cli("verify", *release).json()
    (finding,) = (each for each in before["findings"] if each["check"] == "wheel-size")
    flags = finding["fix"].partition("repair ")[2].partition(", ")[0]
    assert flags.startswith("--keep-gpu 80,")
    after = call_cli("repair", *release, *flags.split(), "-o", tmp_path).json()
    old, new = before["wheels"][0], after["wheels"][0]
    assert after["ok"] and new["size"] < 100 << 20 < old["size"]
    assert all(new["gpus"][f"sm_{sm}"] == old["gpus"][f"sm_{sm}"] for sm in flags.split()[1].split(","))
    estimate = call_cli("show", *release).json("show")["savings"][flags]
    assert estimate == pytest.approx(old["size"] - new["size"], rel=0.1)
