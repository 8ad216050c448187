import pytest

from tests.support.binaries import library, module
from tests.support.built import marked
from tests.support.cli import call_cli
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    calling,
    cuda_wheel,
    defining,
    found,
    header_values,
    local_index,
    provider,
    repair,
    verify,
)
from tests.support.wheels import X86_64, make_wheel, members_of
from tms_wheelkit import Settings, repair_wheel

LINUX = 'platform_system == "Linux"'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [RUNTIME]),
        (["nvidia-cuda-runtime==13.0.96"], ["nvidia-cuda-runtime==13.0.96"]),
        (["cuda-toolkit[cudart]==13.0.2"], ["cuda-toolkit[cudart]==13.0.2"]),
        (["torch==2.11.0"], ["torch==2.11.0"]),
        (['nvidia-cuda-runtime; extra == "cuda"'], ['nvidia-cuda-runtime; extra == "cuda"']),
        (["nvidia-cuda-runtime-cu13"], ["nvidia-cuda-runtime>=13.0,<14"]),
        (["nvidia-cuda-runtime-cu13==0.0.0a0"], ["nvidia-cuda-runtime>=13.0,<14"]),
        (["nvidia-cuda-runtime-cu13>=13.0.96"], ["nvidia-cuda-runtime>=13.0.96"]),
        (["nvidia-cuda-runtime-cu12==12.8.90"], ["nvidia-cuda-runtime>=13.0,<14"]),
        (["cuda-toolkit[cudart]==12.8.1"], ["cuda-toolkit[cudart]==13.*"]),
        (
            ['nvidia-cuda-runtime==13.0.96; platform_machine == "x86_64"'],
            [f"nvidia-cuda-runtime==13.0.96; {LINUX}"],
        ),
        (
            [f'nvidia-cuda-runtime; {LINUX} and platform_machine == "x86_64" and extra == "cuda"'],
            [f'nvidia-cuda-runtime; {LINUX} and extra == "cuda"'],
        ),
    ],
)
def test_the_line_for_cudart(tmp_path, before, after):
    report, repaired = repair(
        cuda_wheel(tmp_path, runpath=None, requires=before, headers=["Provides-Extra: cuda"])
    )
    assert (header_values(repaired), found(report)) == (after, set())


@pytest.mark.parametrize(
    ("cuda", "needs", "lines"),
    [
        (
            "12.8",
            ["libcudart.so.12", "libcufft.so.11"],
            ["nvidia-cuda-runtime-cu12>=12.8,<13", "nvidia-cufft-cu12>=11.3.3.41,<12"],
        ),
        ("13.1", [CUDART], ["nvidia-cuda-runtime>=13.1,<14"]),
        (
            None,
            [CUDART, "libcurand.so.10"],
            ["nvidia-cuda-runtime>=13.0,<14", "nvidia-curand>=10.4.0.35,<11"],
        ),
        ("12.9", ["libcurand.so.10"], ["nvidia-curand-cu12>=10.3.10.19,<11"]),
    ],
)
def test_lower_bounds_come_from_the_toolkit_that_was_built_with(tmp_path, cuda, needs, lines):
    _, repaired = repair(cuda_wheel(tmp_path, needs=needs, requires=()), cuda=cuda)
    assert header_values(repaired) == [f"{line}; {LINUX}" for line in lines]


def test_a_soname_that_every_cuda_shares_needs_the_flag(tmp_path):
    report = repair_wheel(
        cuda_wheel(tmp_path, needs=["libcurand.so.10"], requires=()), Settings(output_dir=tmp_path / "out")
    )
    assert (report.exit_code, "--cuda" in report.error.fix) == (2, True)


def test_a_newer_cuda_than_torch_pins_is_a_conflict(tmp_path):
    report, _ = repair(cuda_wheel(tmp_path, requires=["torch==2.11.0"]), cuda="13.1")
    assert ("error", "dependency-conflict") in found(report)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], "torch>=2.11.0,<2.12"),
        (["torch>=2.0"], "torch>=2.11.0,<2.12"),
        (["torch==2.11.0"], "torch==2.11.0"),
    ],
)
def test_a_torch_extension_requires_a_torch_that_it_loads_with(tmp_path, before, after):
    wheel = cuda_wheel(tmp_path, needs=["libc10.so", CUDART], requires=before)
    report, _ = repair(marked(wheel, built_against=("torch==2.11.0+cu130",)).path, cuda="13.0")
    assert (report.ok, report.wheels[0].requires) == (True, (after,))


def test_each_cuda_major_gets_its_extra(tmp_path):
    files = {f"demo/libops_cu{major}.so": library(needs=[f"libcudart.so.{major}"]) for major in (12, 13)}
    report, repaired = repair(make_wheel(tmp_path, files), cuda="12.8, 13.0", load=True)
    assert header_values(repaired) == [
        f'nvidia-cuda-runtime-cu12>=12.8,<13; {LINUX} and extra == "cu12"',
        f'{RUNTIME} and extra == "cu13"',
    ]
    assert header_values(repaired, "Provides-Extra") == ["cu12", "cu13"]
    assert (report.findings, len(report.wheels[0].loaded)) == ((), 2)


def test_a_bound_is_raised_for_a_needed_symbol(tmp_path):
    for version in ("1.0", "1.1", "1.2"):
        provider(tmp_path, version, source=defining("dep_old", *["dep_new"] * (version != "1.0")))
    wheel = make_wheel(
        tmp_path,
        {"demo/_C.so": module(source=calling("dep_new"), needs=["libdep.so.1"])},
        requires=["dep>=1.0,<2"],
    )
    assert header_values(repair(wheel, **local_index(tmp_path))[1]) == ["dep>=1.1,<2"]


def test_the_rest_of_metadata_stays_byte_for_byte(tmp_path):
    headers = ["Summary: Grüße", "License: one\n        two", "Requires-Dist:   six (>=1.0)"]
    wheel = cuda_wheel(tmp_path, requires=(), headers=headers)
    before, after = (members_of(each)["demo-1.0.dist-info/METADATA"] for each in (wheel, repair(wheel)[1]))
    assert after.replace(f"Requires-Dist: {RUNTIME}\n".encode(), b"") == before != after


def test_all_wheels_of_a_call_get_one_list(tmp_path):
    hidden = 'nvidia-cuda-runtime==13.0.96; platform_machine == "x86_64"'
    cuda_wheel(tmp_path, needs=[CUDART, "libcufile.so.0"], requires=[hidden])
    make_wheel(
        tmp_path, {"demo/_C.so": module(needs=[CUDART], arch="x86_64")}, tag=X86_64, requires=[hidden, "six"]
    )
    assert call_cli("repair", tmp_path, "-o", tmp_path / "out").returncode == 0
    arm, x86 = (set(header_values(wheel)) for wheel in sorted((tmp_path / "out").iterdir()))
    assert (
        arm
        == x86
        == {
            f"nvidia-cuda-runtime==13.0.96; {LINUX}",
            f'nvidia-cufile>=1.15.0.42,<2; {LINUX} and platform_machine == "aarch64"',
            'six; platform_machine == "x86_64"',
        }
    )
    assert not found(verify(tmp_path / "out"))
    assert call_cli("repair", tmp_path / "out", "-o", tmp_path / "again").returncode == 0
    assert all(
        w.read_bytes() == (tmp_path / "again" / w.name).read_bytes() for w in (tmp_path / "out").iterdir()
    )


def test_a_cuda_that_the_binaries_contradict(tmp_path):
    report = repair_wheel(cuda_wheel(tmp_path), Settings(cuda="12.8", output_dir=tmp_path / "out"))
    assert (report.exit_code, "links CUDA 13, but --cuda says 12.8" in report.error.message) == (2, True)
