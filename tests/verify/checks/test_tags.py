"""Platform and Python tags, against the files that the wheel holds."""

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import calling, defining, found, verify
from tests.support.wheels import X86_64, make_wheel


@pytest.mark.parametrize(
    ("platform", "in_wheel_file", "expected"),
    [
        ("manylinux2014_sbsa", None, {("error", "platform-tag")}),
        ("linux_aarch64", None, {("warning", "platform-tag")}),
        ("any", None, {("warning", "platform-tag")}),
        ("manylinux_2_28_aarch64", "linux_aarch64", set()),
        ("manylinux_2_28_aarch64", "linux_x86_64", {("warning", "platform-tag")}),
        ("manylinux_2_28_aarch64", "manylinux_2_34_aarch64", {("warning", "platform-tag")}),
        (
            "manylinux2014_aarch64.manylinux_2_17_aarch64",
            "manylinux_2_17_aarch64.manylinux2014_aarch64",
            set(),
        ),
    ],
)
def test_platform_tags(tmp_path, platform, in_wheel_file, expected):
    wheel_tag = in_wheel_file and f"py3-none-{in_wheel_file}"
    wheel = make_wheel(tmp_path, {"demo/_C.so": module()}, tag=f"py3-none-{platform}", wheel_tag=wheel_tag)
    assert found(verify(wheel)) == expected


def needing(tmp_path, soname, version):
    (tmp_path / "versions").write_text(f"{version} {{ global: newer; }};")
    flags = (f"-Wl,--version-script={tmp_path / 'versions'}", "-nostdlib", f"-D{version.replace('.', '_')}")
    system = library(soname, source=defining("newer"), flags=flags)
    return module(source=calling("newer"), needs=[system], runpath="$ORIGIN"), system


@pytest.mark.parametrize(
    ("soname", "version", "fits"),
    [
        ("libm.so.6", "GLIBC_2.28", True),
        ("libm.so.6", "GLIBC_2.29", False),
        ("libm.so.6", "GLIBC_2.100", False),
        ("libstdc++.so.6", "GLIBCXX_3.4.24", True),
        ("libstdc++.so.6", "GLIBCXX_3.4.26", False),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", False),
        ("libstdc++.so.6", "CXXABI_1.3.13", False),
    ],
)
def test_symbols_newer_than_the_tag(tmp_path, soname, version, fits):
    wheel = make_wheel(tmp_path, {"demo/_C.so": needing(tmp_path, soname, version)[0]})
    assert found(verify(wheel), "platform-tag") == (set() if fits else {("error", "demo/_C.so", version)})


@pytest.mark.parametrize(("version", "fits"), [("GLIBC_2.18", True), ("GLIBC_2.22", False)])
def test_a_policy_that_promises_more_than_its_number(tmp_path, version, fits):
    files = {"demo/_C.so": needing(tmp_path, "libm.so.6", version)[0]}
    wheel = make_wheel(tmp_path, files, tag="cp312-cp312-manylinux_2_17_aarch64")
    assert found(verify(wheel), "platform-tag") == (set() if fits else {("error", "demo/_C.so", version)})


def test_versions_of_a_bundled_runtime_do_not_count_against_the_tag(tmp_path):
    user, runtime = needing(tmp_path, "libstdc++.so.6", "GLIBCXX_3.4.32")
    assert not found(verify(make_wheel(tmp_path, {"demo/_C.so": user, "demo/libstdc++.so.6": runtime})))


def test_plat_holds_a_stricter_policy_than_the_tag(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": needing(tmp_path, "libm.so.6", "GLIBC_2.27")[0]})
    assert found(verify(wheel, plat="manylinux2014")) == {("error", "platform-tag")}


def test_a_library_for_another_architecture(tmp_path):
    wheel = make_wheel(tmp_path, {"demo/_C.so": module(), "demo/libx.so": library(arch="x86_64")})
    assert found(verify(wheel), "wrong-architecture") == {("error", "demo/libx.so", "x86_64")}


def test_libraries_to_choose_from_by_architecture_are_no_error(tmp_path):
    files = {"demo/x86_64/libx.so": library(arch="x86_64"), "demo/aarch64/libx.so": library()}
    assert verify(make_wheel(tmp_path, files)).ok
    assert verify(make_wheel(tmp_path, files, tag=X86_64)).ok


@pytest.mark.parametrize(
    ("tag", "suffixes", "severity"),
    [
        ("cp312-cp312", ["cpython-312-aarch64-linux-gnu"], None),
        ("cp312-cp312", ["abi3"], None),
        ("cp314-cp314t", ["cpython-314t-aarch64-linux-gnu"], None),
        ("cp39-abi3", ["abi3"], None),
        ("py3-none", [f"cpython-3{minor}-aarch64-linux-gnu" for minor in range(10, 16)], None),
        ("py3-none", ["cpython-311-aarch64-linux-gnu", "cpython-312-aarch64-linux-gnu"], "warning"),
        ("cp39-abi3", ["cpython-312-aarch64-linux-gnu"], "error"),
        ("cp312-cp312", ["cpython-311-aarch64-linux-gnu"], "error"),
        ("cp312-cp312", ["cpython-312-x86_64-linux-gnu"], "error"),
        ("cp314-cp314t", ["abi3"], "error"),
    ],
)
def test_modules_that_the_tags_cannot_import(tmp_path, tag, suffixes, severity):
    files = {f"demo/_C.{suffix}.so": module(source=f"int variant{n};") for n, suffix in enumerate(suffixes)}
    wheel = make_wheel(tmp_path, files, tag=f"{tag}-manylinux_2_28_aarch64")
    assert found(verify(wheel)) == ({(severity, "python-abi")} if severity else set())


def test_a_library_that_is_only_named_like_a_module(tmp_path):
    files = {"demo/ops.cpython-312-aarch64-linux-gnu.so": library()}
    assert not found(verify(make_wheel(tmp_path, files, tag="cp39-abi3-manylinux_2_28_aarch64")))


@pytest.mark.quick
def test_a_wheel_for_another_system_is_skipped_not_passed(tmp_path):
    report = verify(make_wheel(tmp_path, {"demo/_C.pyd": "MZ"}, tag="cp312-cp312-win_amd64"))
    assert report.ok
    assert [skipped.check for skipped in report.skipped] == ["library-not-found"]


def test_the_tag_that_a_fix_names_fits_the_whole_wheel(tmp_path):
    files = {f"demo/{v}/_C.so": needing(tmp_path, "libm.so.6", f"GLIBC_2.{v}")[0] for v in (29, 35)}
    assert {f.fix.split()[-1] for f in verify(make_wheel(tmp_path, files)).findings} == {
        "manylinux_2_35_aarch64"
    }


@pytest.mark.parametrize(
    ("platform", "unserved"),
    [
        ("manylinux_2_28_aarch64.manylinux_2_28_x86_64", "x86_64"),
        ("manylinux_2_28_ppc64le", "ppc64le"),
        ("musllinux_1_2_x86_64", "x86_64"),
        ("musllinux_1_2_aarch64", None),
    ],
)
def test_a_tag_for_an_architecture_that_no_binary_is_for(tmp_path, platform, unserved):
    report = verify(make_wheel(tmp_path, {"demo/_C.so": module()}, tag=f"py3-none-{platform}"))
    assert found(report, "wrong-architecture") == ({("error", None, unserved)} if unserved else set())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tag", "required", "installs"),
    [
        ("cp312-cp311", ">=3.9", False),
        ("cp312-cp312", ">=3.13", False),
        ("cp312-cp312", ">=3.12.2", True),
        ("cp39-abi3", ">=3.13", True),
        ("cp37-cp37m", ">=3.7", True),
    ],
)
def test_a_wheel_that_no_python_installs(tmp_path, tag, required, installs):
    wheel = make_wheel(
        tmp_path, {}, tag=f"{tag}-manylinux_2_28_aarch64", headers=[f"Requires-Python: {required}"]
    )
    assert found(verify(wheel)) == (set() if installs else {("error", "python-abi")})


@pytest.mark.parametrize(
    ("directory", "python", "warns"),
    [("demo", "", False), ("demo/lib", "", True), ("demo/lib", "CDLL(here + '/lib/libstdc++.so.6')", False)],
)
def test_a_bundled_libstdcxx_counts_only_where_it_is_found(tmp_path, directory, python, warns):
    user, copy = needing(tmp_path, "libstdc++.so.6", "GLIBCXX_3.4.32")
    files = {"demo/__init__.py": python, "demo/_C.so": user, f"{directory}/libstdc++.so.6": copy}
    expected = {("warning", "demo/_C.so", "GLIBCXX_3.4.32")} if warns else set()
    assert found(verify(make_wheel(tmp_path, files)), "platform-tag") == expected
