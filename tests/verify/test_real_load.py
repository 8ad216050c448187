"""--load, with the aarch64 loader under the emulator."""

from tests.support.binaries import library, module, program
from tests.support.verifying import CUDART, TO_CU13, calling, cuda_wheel, found, verify
from tests.support.wheels import make_wheel


def test_every_file_of_a_healthy_wheel_loads(tmp_path):
    files = {
        "demo/libdriver_user.so": library(source=calling("cuInit"), needs=["libcuda.so.1"]),
        "demo/tool": program(needs=[CUDART], runpath=TO_CU13),
    }
    report = verify(cuda_wheel(tmp_path, files), load=True)
    assert not report.findings
    assert sorted(report.wheels[0].loaded) == ["demo/_C.so", "demo/libdriver_user.so", "demo/tool"]


def test_failures_are_explained_and_weighed_as_by_the_static_checks(tmp_path):
    files = {
        "demo/crash.so": module(
            "crash", source="void abort(void); __attribute__((constructor)) void f(void) { abort(); }"
        ),
        "demo/libplugin.so": library(needs=["libnuma.so.1"]),
        "demo/_outer.so": module("_outer", needs=["libinner.so"], rpath=f"$ORIGIN:{TO_CU13}"),
        "demo/libinner.so": library("libinner.so", needs=[CUDART]),
    }
    report = verify(cuda_wheel(tmp_path, files, runpath="/usr/local/cuda/lib64"), load=True)
    failures = {finding.file: finding for finding in report.findings if finding.check == "load-failed"}
    assert {file: finding.severity for file, finding in failures.items()} == {
        "demo/_C.so": "error",
        "demo/crash.so": "error",
        "demo/libplugin.so": "note",
    }
    assert f"{CUDART}: cannot open shared object file" in failures["demo/_C.so"].message
    assert "constructors" in failures["demo/crash.so"].fix


def test_plain_verify_runs_none_of_the_wheels_code(tmp_path):
    mark = tmp_path / "ran"
    wheel = cuda_wheel(
        tmp_path, {"demo/__init__.py": f"open({str(mark)!r}, 'w'); ctypes.CDLL('x')"}, runpath=None
    )
    assert found(verify(wheel)) == {("error", "library-not-found")}
    assert not mark.exists()


def test_a_roots_failure_is_not_blamed_on_the_libraries_that_inherit_its_path(tmp_path):
    inner = library("libinner.so")
    outer = library("libouter.so", needs=[inner])

    def errors(**path):
        root = module(needs=[outer, "libwheelkit_absent.so.1"], **path)
        files = {"demo/_C.so": root, "demo/libs/libouter.so": outer, "demo/libs/libinner.so": inner}
        findings = verify(make_wheel(tmp_path, files), load=True).findings
        return {each.file for each in findings if (each.check, each.severity) == ("load-failed", "error")}

    assert errors(rpath="$ORIGIN/libs") == {"demo/_C.so"}
    assert errors(runpath="$ORIGIN/libs") == {"demo/_C.so", "demo/libs/libouter.so"}
