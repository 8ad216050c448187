"""Symbols that a wheel takes from its requirements and from its own libraries."""

import pytest

from tests.support.binaries import library, module
from tests.support.verifying import (
    calling,
    cuda_wheel,
    defining,
    findings_for,
    found,
    local_index,
    provider,
    verify,
)
from tests.support.wheels import make_wheel

OLD_STRING, NEW_STRING = (
    "_ZN3dep4failEPKcRKSs",
    "_ZN3dep4failEPKcRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
)


def using_dep(tmp_path, *symbols, requirement="dep", python=""):
    built = module(source=calling(*symbols), needs=["libdep.so.1"], runpath="$ORIGIN/../dep/lib")
    return verify(
        cuda_wheel(tmp_path, {"demo/_C.so": built, "demo/__init__.py": python}, requires=[requirement]),
        **local_index(tmp_path),
    )


def test_a_symbol_that_the_provider_lacks(tmp_path):
    provider(tmp_path)
    assert found(using_dep(tmp_path, "dep_old", "dep_new"), "symbol-missing") == {
        ("error", "demo/_C.so", "dep_new")
    }


def test_symbols_that_any_python_process_has(tmp_path):
    provider(tmp_path, source=defining("dep_old", "pthread_helper"))
    assert not found(using_dep(tmp_path, "dep_old", "PyList_New", "pthread_create", "sinf"))


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("", {("error", "symbol-missing")}),
        ("from mpi4py import MPI", {("warning", "symbol-missing")}),
        ("ctypes.CDLL(find_library('mpi'), ctypes.RTLD_GLOBAL)", set()),
    ],
)
def test_a_symbol_of_unknown_origin_may_have_been_loaded_for_all_to_see(tmp_path, python, expected):
    provider(tmp_path)
    assert found(using_dep(tmp_path, "MPI_Init", python=python)) == expected


@pytest.mark.parametrize(
    ("needs", "expected"), [(["libGL.so.1"], set()), ([], {("error", "symbol-missing")})]
)
def test_the_desktops_libraries_define_their_own_names(tmp_path, needs, expected):
    assert findings_for(tmp_path, module(source=calling("glBegin"), needs=needs)) == expected


def test_a_plugin_may_use_the_symbols_of_its_host(tmp_path):
    plugin = {"demo/plugin.so": library(source=calling("host_call"))}
    assert found(verify(make_wheel(tmp_path, plugin))) == {("warning", "symbol-missing")}
    assert not found(
        verify(make_wheel(tmp_path, plugin | {"demo/_C.so": module(source=defining("host_call"))}))
    )


def test_a_lower_bound_that_admits_a_version_without_the_symbol(tmp_path):
    for version in ("1.0", "1.1", "1.2", "1.3", "1.4"):
        provider(tmp_path, version, source=defining("dep_old", *["dep_new"] * (version >= "1.2")))
    [finding] = using_dep(tmp_path, "dep_new", requirement="dep>=1.0,<2").findings
    assert (finding.check, finding.severity, finding.subject) == ("symbol-missing", "error", "dep_new")
    assert "require dep>=1.2,<2" in finding.fix
    assert not found(using_dep(tmp_path, "dep_new", requirement="dep>=1.2"))


@pytest.mark.parametrize(
    "template",
    ["_ZNSt6vectorIiSaIiEE5clearEv", "_ZNKRSt7__cxx1115basic_stringbufIcSt11char_traitsIcESaIcEE3strEv"],
)
def test_a_template_that_newer_versions_export_by_accident_raises_no_bound(tmp_path, template):
    provider(tmp_path, "1.0")
    provider(tmp_path, "1.1", source=defining("dep_old", template))
    assert not found(using_dep(tmp_path, "dep_old", template, requirement="dep>=1.0"))


@pytest.mark.parametrize(("used", "defined"), [(OLD_STRING, NEW_STRING), (NEW_STRING, OLD_STRING)])
def test_the_other_cxx_abi(tmp_path, used, defined):
    provider(tmp_path, source=defining(defined))
    [finding] = using_dep(tmp_path, used).findings
    assert (finding.check, finding.severity) == ("symbol-missing", "error")
    assert "other C++ ABI" in finding.message
    assert not found(using_dep(tmp_path, defined))


def test_a_symbol_version_that_a_bundled_library_lacks(tmp_path):
    def versioned(version):
        (tmp_path / version).write_text(f"{version} {{ global: *; }};")
        return library("libx.so", flags=(f"-Wl,--version-script={tmp_path / version}",))

    user = module(source=calling("answer"), needs=[versioned("X_2")], runpath="$ORIGIN")
    stale = make_wheel(tmp_path / "stale", {"demo/_C.so": user, "demo/libx.so": versioned("X_1")})
    assert found(verify(stale), "symbol-missing") == {("error", "demo/_C.so", "X_2")}
    assert not found(verify(make_wheel(tmp_path, {"demo/_C.so": user, "demo/libx.so": versioned("X_2")})))


@pytest.mark.parametrize(
    ("symbol", "needs", "expected"),
    [
        ("dep_old", [], set()),
        ("dep_new", [], {("error", "symbol-missing")}),
        ("dep_old", ["libcudart.so.13"], {("error", "library-not-found"), ("error", "dependency-missing")}),
    ],
)
def test_a_large_library_of_a_requirement_is_read(tmp_path, symbol, needs, expected):
    padding = 'asm(".pushsection .rodata; .zero 34000000; .popsection");'
    large = library("libdep.so.1", source=padding + defining("dep_old"), needs=needs)
    provider(tmp_path, files={"dep/lib/libdep.so.1": large})
    report = using_dep(tmp_path, symbol)
    assert {each for each in found(report) if each[0] == "error"} == expected
    assert not report.skipped


@pytest.mark.parametrize(
    ("symbol", "expected"), [("dep_inner", set()), ("dep_gone", {("error", "symbol-missing")})]
)
def test_symbols_are_looked_for_in_what_a_provider_links(tmp_path, symbol, expected):
    inner = library("libinner.so", source=defining("dep_inner"))
    outer = library("libdep.so.1", source=defining("dep_old"), needs=[inner], runpath="$ORIGIN")
    provider(tmp_path, files={"dep/lib/libdep.so.1": outer, "dep/lib/libinner.so": inner})
    report = using_dep(tmp_path, symbol)
    assert (found(report), report.skipped) == (expected, ())
