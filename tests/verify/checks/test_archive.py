"""The archive's integrity, size, version and duplicate libraries."""

import zipfile

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import cuda_wheel, found, verify
from tests.support.wheels import make_wheel, members_of


def test_a_healthy_cuda_wheel_has_no_findings(tmp_path):
    report = verify(cuda_wheel(tmp_path))
    assert (report.findings, report.skipped, report.exit_code) == ((), (), 0)
    assert (report.wheels[0].arch, report.wheels[0].cuda) == ("aarch64", ("13",))


def test_a_member_that_was_patched_after_packing(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module()})
    members = members_of(wheel) | {"demo/_C.so": module(source="int patched;").read_bytes()}
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    assert found(verify(wheel), "record-mismatch") == {("error", "demo/_C.so", None)}


def test_bytes_after_the_end_of_the_archive(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module()})
    wheel.write_bytes(wheel.read_bytes() + b"trailing")
    assert found(verify(wheel)) == {("error", "archive-format")}


def test_size_limit_names_the_largest_member(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(), "demo/small.txt": "x"})
    [finding] = verify(wheel, max_size="1kB").findings
    assert (finding.check, finding.severity) == ("wheel-size", "error")
    assert "largest members: demo/_C.so" in finding.message
    assert not verify(wheel, max_size=wheel.stat().st_size).findings


def test_symlinks_that_became_copies(tmp_path):
    copy = library("libx.so.1")
    files = {
        "demo/libx.so": copy,
        "demo/libx.so.1": copy,
        "demo/libx.so.1.2": copy,
        "demo/liby.so": library("liby.so"),
    }
    assert found(verify(make_wheel(tmp_path, files)), "duplicate-library") == {
        ("warning", "demo/libx.so", "libx.so.1"),
        ("warning", "demo/libx.so.1.2", "libx.so.1"),
    }


@pytest.mark.parametrize(("folders", "warns"), [(("cu12", "cu13"), False), (("one", "two"), True)])
def test_equal_builds_for_two_cuda_versions_are_no_copies(tmp_path, folders, warns):
    report = verify(make_wheel(tmp_path, {f"demo/{folder}/_C.so": module() for folder in folders}))
    assert bool(found(report, "duplicate-library")) == warns
    assert all("repair" not in finding.fix for finding in report.findings)


@pytest.mark.quick
def test_a_local_version_is_a_note(tmp_path):
    [finding] = verify(make_wheel(tmp_path, {}, version="1.0+cu130")).findings
    assert (finding.check, finding.severity) == ("archive-format", "note")
