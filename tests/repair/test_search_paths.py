import pytest

from tests.support.binaries import library, module, program
from tests.support.verifying import (
    CUDART,
    RUNTIME,
    TO_CU13,
    cuda_wheel,
    elf_in,
    found,
    local_index,
    opening,
    provider,
    repair,
    verify,
)
from tests.support.wheels import make_wheel, members_of


def test_every_file_loads_first_and_alone_afterwards(tmp_path):
    inner = library("libinner.so", needs=[CUDART], runpath="/usr/local/cuda/lib64")
    files = {
        "demo/_C.so": module(needs=[inner], runpath="/build/lib::lib"),
        "demo/lib/libinner.so": inner,
        "hook.so": library(needs=[CUDART]),
        "demo-1.0.data/scripts/tool": program(needs=["libinner.so"]),
        "demo-1.0.data/platlib/demo/deep/_D.so": module("_D", needs=[CUDART]),
    }
    report, repaired = repair(cuda_wheel(tmp_path, files, requires=()), load=True)
    assert (report.findings, len(report.wheels[0].loaded)) == ((), 5)
    assert {name: elf_in(repaired, name).runpath for name in files} == {
        "demo/_C.so": ("$ORIGIN/lib",),
        "demo/lib/libinner.so": ("$ORIGIN/../../nvidia/cu13/lib",),
        "hook.so": ("$ORIGIN/nvidia/cu13/lib",),
        "demo-1.0.data/scripts/tool": ("$ORIGIN/../lib/python3.12/site-packages/demo/lib",),
        "demo-1.0.data/platlib/demo/deep/_D.so": ("$ORIGIN/../../nvidia/cu13/lib",),
    }


def test_entries_that_may_be_used_stay_and_those_for_another_cuda_go(tmp_path):
    wheel = cuda_wheel(tmp_path, runpath="${ORIGIN}:$ORIGIN/../plugins:$ORIGIN/../nvidia/cuda_runtime/lib")
    assert elf_in(repair(wheel)[1], "demo/_C.so").runpath == ("${ORIGIN}", "$ORIGIN/../plugins", TO_CU13)


def test_an_rpath_stays_one_and_a_file_that_inherits_gets_one(tmp_path):
    inner = library("libinner.so", needs=[CUDART])
    files = {"demo/_C.so": module(needs=[inner], rpath="$ORIGIN:/opt"), "demo/libinner.so": inner}
    _, repaired = repair(cuda_wheel(tmp_path, files))
    assert [(elf_in(repaired, name).rpath, elf_in(repaired, name).runpath) for name in files] == [
        (("$ORIGIN",), None),
        ((TO_CU13,), None),
    ]


def test_paths_toward_any_requirement_and_toward_what_is_opened(tmp_path):
    provider(tmp_path)
    wheel = cuda_wheel(
        tmp_path,
        {"demo/_C.so": module(source=opening(CUDART), needs=["libdep.so.1"])},
        requires=["dep", RUNTIME],
    )
    report, repaired = repair(wheel, find_links=local_index(tmp_path)["find_links"])
    assert not report.findings
    assert elf_in(repaired, "demo/_C.so").runpath == ("$ORIGIN/../dep/lib", TO_CU13)


def test_paths_toward_torch(tmp_path):
    wheel = cuda_wheel(tmp_path, needs=["libc10.so", CUDART], runpath=None, requires=["torch==2.11.0"])
    report, repaired = repair(wheel)
    assert not found(report)
    assert elf_in(repaired, "demo/_C.so").runpath == ("$ORIGIN/../torch/lib", TO_CU13)
    assert report.wheels[0].requires == ("torch==2.11.0",)


def test_every_folder_that_a_range_admits_is_written(tmp_path):
    _, repaired = repair(cuda_wheel(tmp_path, needs=[CUDART, "libcusparseLt.so.0"], runpath=TO_CU13))
    assert elf_in(repaired, "demo/_C.so").search_path == (TO_CU13, "$ORIGIN/../nvidia/cusparselt/lib")


def test_a_new_folder_does_not_hide_the_copy_that_was_in_use(tmp_path):
    files = {
        "demo/_C.so": module(needs=["libmiddle.so", "libdouble.so"], rpath="$ORIGIN/lib"),
        "demo/lib/libmiddle.so": library("libmiddle.so", needs=["libfar.so", "libdouble.so"]),
        "demo/lib/libdouble.so": library("libdouble.so"),
        "far/libdouble.so": library("libdouble.so", source=""),
        "far/libfar.so": library("libfar.so"),
    }
    _, repaired = repair(make_wheel(tmp_path, files))
    assert elf_in(repaired, "demo/lib/libmiddle.so").rpath == ("$ORIGIN", "$ORIGIN/../../far")


def test_a_script_finds_site_packages_under_each_python_that_the_wheel_fits(tmp_path):
    tool = "demo-1.0.data/scripts/tool"
    wheel = make_wheel(tmp_path, {tool: program(needs=[CUDART])}, tag="cp312-abi3-linux_aarch64")
    _, repaired = repair(wheel)
    wanted = {f"$ORIGIN/../lib/python3.{minor}/site-packages/nvidia/cu13/lib" for minor in (12, 13, 14)}
    assert wanted <= set(elf_in(repaired, tool).runpath)
    assert repair(repaired)[0].wheels[0].changes == ()


def test_without_an_index_the_catalogue_gives_the_paths(tmp_path):
    report, written = repair(cuda_wheel(tmp_path, runpath=None), no_index=True)
    assert ("error", "dependency-unavailable") in found(report)
    assert elf_in(written, "demo/_C.so").runpath == (TO_CU13,)


def test_the_machines_library_is_not_swapped_for_a_copy_in_the_wheel(tmp_path):
    files = {"demo/_C.so": module(needs=["libz.so.1"]), "demo/data/libz.so.1.2": library("libz.so.1")}
    assert repair(make_wheel(tmp_path, files))[0].wheels[0].changes == ()


def test_needed_names_that_match_no_file(tmp_path):
    nameless = library(source="int nameless;")
    files = {
        "demo/_C.so": module(needs=["libx.so.1", nameless]),
        "demo/libx.so.1.2.3": library("libx.so.1"),
        f"demo/{nameless.name}": nameless,
    }
    report, repaired = repair(make_wheel(tmp_path, files), load=True)
    assert not report.findings
    assert elf_in(repaired, "demo/_C.so").needed[:2] == ("libx.so.1.2.3", nameless.name)


def test_what_needs_nothing_keeps_its_bytes(tmp_path):
    files = {
        "demo/static": program(flags=("-static",)),
        "demo/object.o": library(flags=("-c",), program=True),
        "demo/libplain.so": library("libplain.so"),
    }
    wheel = cuda_wheel(tmp_path, files)
    report, repaired = repair(wheel)
    assert (report.wheels[0].changes, repaired.name) == ((), wheel.name)
    assert members_of(repaired).keys() == members_of(wheel).keys()
    assert all(
        data == members_of(wheel)[name] for name, data in members_of(repaired).items() if "RECORD" not in name
    )


@pytest.mark.parametrize("asked", [False, True])
def test_an_executable_stack_is_cleared_on_request(tmp_path, asked):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(flags=("-Wl,-z,execstack",))})
    report, written = repair(wheel, clear_execstack=asked)
    assert (report.ok, written.parent.name) == ((True, "out") if asked else (False, "rejected"))
    assert verify(written).ok == asked
