import tarfile

import pytest

from tests.support.binaries import library, module
from tests.support.cli import call_cli
from tests.support.index_server import IndexServer, isolate
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    cuda_wheel,
    found,
    local_index,
    opening,
    provider,
    verify,
)
from tests.support.wheels import X86_64, make_wheel

NOT_FOUND = ("error", "library-not-found")


@pytest.mark.parametrize(
    ("requires", "expected"),
    [
        ([], {NOT_FOUND, ("error", "dependency-missing")}),
        (['nvidia-cuda-runtime; platform_machine == "x86_64"'], {NOT_FOUND, ("error", "dependency-marker")}),
        (
            ['cuda-toolkit[cudart]==13.0.2; platform_machine != "aarch64"'],
            {NOT_FOUND, ("error", "dependency-marker")},
        ),
        (
            ["nvidia-cuda-runtime-cu13"],
            {NOT_FOUND, ("error", "dependency-unavailable"), ("error", "dependency-missing")},
        ),
        (
            ["nvidia-cuda-runtime-cu12"],
            {NOT_FOUND, ("error", "cuda-mismatch"), ("error", "dependency-missing")},
        ),
        (['nvidia-cuda-runtime; sys_platform == "Linux"'], {NOT_FOUND, ("error", "dependency-marker")}),
        (["cuda-toolkit[cudart]==13.0.2"], set()),
        (['nvidia-cuda-runtime; platform_machine == "aarch64"', 'pywin32; sys_platform == "win32"'], set()),
        (
            [
                'nvidia-cuda-runtime; extra == "cuda"',
                'not-on-any-index; extra == "docs"',
                'demo[cuda]; extra == "all"',
            ],
            set(),
        ),
    ],
)
def test_requirements_for_cudart(tmp_path, requires, expected):
    extras = [f"Provides-Extra: {extra}" for extra in ("cuda", "docs", "all")]
    assert found(verify(cuda_wheel(tmp_path, requires=requires, headers=extras))) == expected


def test_a_missing_requirement_is_a_warning_where_something_else_may_load_the_library(tmp_path):
    report = verify(cuda_wheel(tmp_path, needs=["libc10.so", CUDART], requires=()))
    assert found(report) == {("warning", "load-order"), ("warning", "dependency-missing")}


def test_libraries_for_several_cuda_majors_are_alternatives(tmp_path):
    files = {
        "demo/__init__.py": "ctypes.CDLL('libcudart.so.12')",
        "demo/libops_cu12.so": library(needs=["libcudart.so.12"]),
    }
    assert found(verify(cuda_wheel(tmp_path, files))) == {("warning", "load-order")}


def test_two_packages_that_write_one_path(tmp_path):
    requires = [RUNTIME, "nvidia-nccl-cu12==2.28.9", "nvidia-nccl-cu13==2.28.9"]
    assert found(verify(cuda_wheel(tmp_path, requires=requires)), "cuda-mismatch") == {
        ("error", None, "nvidia/nccl/lib/libnccl.so.2")
    }


@pytest.mark.parametrize(("driver", "expected"), [("12.9", {("error", "cuda-mismatch")}), ("13.0", set())])
def test_a_driver_of_an_earlier_major(tmp_path, driver, expected):
    assert found(verify(cuda_wheel(tmp_path), driver_cuda=driver)) == expected


@pytest.mark.parametrize(
    ("floor", "expected"), [("13.1", {("error", "dependency-conflict")}), ("13.0", set())]
)
def test_a_floor_above_torchs_pin(tmp_path, floor, expected):
    assert (
        found(verify(cuda_wheel(tmp_path, requires=[f"nvidia-cuda-runtime>={floor},<14", "torch==2.11.0"])))
        & {("error", "dependency-conflict")}
        == expected
    )


def test_a_requirement_with_wheels_for_x86_64_only(tmp_path):
    provider(tmp_path, tag=X86_64)
    make_wheel(tmp_path / "index", {}, name="middle", tag="py3-none-any", requires=["dep"])
    [finding] = verify(make_wheel(tmp_path, {}, requires=["middle"]), **local_index(tmp_path)).findings
    assert (finding.check, finding.severity, finding.subject) == ("dependency-unavailable", "error", "dep")
    assert "which middle requires" in finding.message


def test_what_cannot_be_looked_up_offline_is_skipped(tmp_path, monkeypatch):
    wheel = cuda_wheel(
        tmp_path,
        needs=[CUDART, "libdep.so.1"],
        runpath=f"{TO_CU13}:$ORIGIN/../dep/lib",
        requires=[RUNTIME, "dep"],
    )
    isolate(monkeypatch, tmp_path)
    report = verify(wheel, offline=True)
    assert not report.findings
    assert {skipped.check for skipped in report.skipped} >= {"library-not-found", "dependency-unavailable"}


def test_a_wheel_may_require_another_of_the_same_call(tmp_path):
    sibling = provider(tmp_path)
    wheel = cuda_wheel(tmp_path, needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib", requires=["dep==1.0"])
    assert not verify(wheel, no_index=True).ok
    assert not found(verify(wheel, sibling, no_index=True))


def release(folder, x86_requires):
    arm = make_wheel(folder, {"demo/_C.so": module()}, requires=[RUNTIME])
    return arm, make_wheel(folder, {"demo/_C.so": module(arch="x86_64")}, tag=X86_64, requires=x86_requires)


def test_wheels_of_a_release_with_different_requirements(tmp_path):
    assert found(verify(*release(tmp_path, []))) == {("warning", "release-inconsistent")}
    assert not found(
        verify(*release(tmp_path, ["NVIDIA_cuda_runtime <14, >=13.0 ; platform_system=='Linux'"]))
    )


def test_cuda_subfolders_are_separate_releases_and_rejected_wheels_are_left_out(tmp_path):
    cuda_wheel(tmp_path / "cu130")
    cuda_wheel(tmp_path / "rejected", runpath=None)
    make_wheel(tmp_path / "cu128", {})
    report = verify(tmp_path)
    assert (len(report.wheels), report.findings) == (2, ())


def test_a_configured_architecture_without_a_wheel(tmp_path):
    arm, x86 = release(tmp_path, [RUNTIME])
    assert found(verify(x86, arch="aarch64, x86_64"), "release-incomplete") == {("warning", None, "aarch64")}
    assert not found(verify(x86))
    assert not found(verify(arm, x86, arch="aarch64, x86_64"))


@pytest.mark.quick
def test_a_published_release(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with IndexServer(tmp_path / "served") as server:
        wheel = server.wheel("demo", tag=X86_64)
        server.wheel("demo", tag="cp312-cp312-win_amd64", requires=["colorama"])
        report = call_cli("verify", "demo==1.0", "--index-url", server.url, "--format", "json").json()
        unknown = call_cli("verify", "demo==2.0", "--index-url", server.url)
    assert [each["path"] for each in report["wheels"]] == [wheel.name]
    assert {finding["check"] for finding in report["findings"]} == {
        "release-incomplete",
        "release-inconsistent",
    }
    assert (unknown.returncode, "it has wheels of 1.0" in unknown.stderr) == (2, True)


def test_a_marker_that_hides_a_library_opened_at_run_time(tmp_path):
    files = {"demo/_C.so": module(source=opening(CUDART), runpath=TO_CU13)}
    hidden = cuda_wheel(tmp_path, files, requires=['nvidia-cuda-runtime; platform_machine == "x86_64"'])
    assert found(verify(hidden)) == {("warning", "dependency-marker")}
    assert not found(
        verify(
            make_wheel(
                tmp_path,
                {"demo/_C.so": module()},
                requires=['nvidia-cuda-runtime; platform_machine == "x86_64"'],
            )
        )
    )


def test_one_requirement_of_the_other_major(tmp_path):
    wheel = cuda_wheel(tmp_path, needs=[CUDART, "libcublas.so.13"], requires=[RUNTIME, "nvidia-cublas-cu12"])
    assert found(verify(wheel), "cuda-mismatch") == {("error", "demo/_C.so", "nvidia-cublas-cu12")}


@pytest.mark.parametrize(("extra", "expected"), [("cu13", set()), ("docs", {NOT_FOUND})])
def test_a_gpu_extra_counts_with_all_that_it_names(tmp_path, extra, expected):
    provider(tmp_path)
    wheel = cuda_wheel(
        tmp_path,
        needs=["libdep.so.1"],
        runpath="$ORIGIN/../dep/lib",
        requires=[f'dep; extra == "{extra}"'],
        headers=[f"Provides-Extra: {extra}"],
    )
    assert found(verify(wheel, **local_index(tmp_path))) == expected


def test_a_requirement_that_cannot_be_installed_is_named_as_the_cause(tmp_path):
    provider(tmp_path)
    wheel = cuda_wheel(tmp_path, needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib", requires=["dep>=2"])
    [fix] = (f.fix for f in verify(wheel, **local_index(tmp_path)).findings if f.check == "library-not-found")
    assert fix == "fix the requirement on dep first"


def test_an_sdist_among_the_requirements_does_not_excuse_a_missing_cudart(tmp_path):
    (tmp_path / "index").mkdir()
    with tarfile.open(tmp_path / "index" / "plain-1.0.tar.gz", "w:gz") as sdist:
        sdist.addfile(tarfile.TarInfo("plain-1.0/setup.py"))
    report = verify(cuda_wheel(tmp_path, requires=["plain"]), **local_index(tmp_path))
    assert found(report) == {
        NOT_FOUND,
        ("error", "dependency-missing"),
        ("warning", "dependency-unavailable"),
    }


@pytest.mark.parametrize(
    ("requirement", "settings", "severities"),
    [
        ("absent", {}, {"error"}),
        ("dep", {}, {"warning"}),
        ("dep", {"arch": "aarch64"}, {"error"}),
        ('dep; platform_machine == "x86_64"', {}, set()),
    ],
)
def test_a_pure_wheels_requirements_are_checked_for_each_architecture(
    tmp_path, requirement, settings, severities
):
    provider(tmp_path, tag=X86_64)
    wheel = make_wheel(tmp_path, {"demo.py": ""}, tag="py3-none-any", requires=[requirement])
    report = verify(wheel, **settings, **local_index(tmp_path))
    assert (found(report), report.skipped) == ({(s, "dependency-unavailable") for s in severities}, ())


def test_a_dead_index_fails_the_run_but_not_the_other_checks(tmp_path, monkeypatch):
    wheel = cuda_wheel(tmp_path, runpath="lib")
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("PIP_RETRIES", "0")
    with IndexServer(tmp_path / "served") as server:
        url = server.url
    result = call_cli("verify", wheel, "--index-url", url, "--format", "json")
    assert result.returncode == 3
    assert "search-path" in {finding["check"] for finding in result.json()["findings"]}
