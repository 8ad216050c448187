"""The layout of single ELF files."""

import pytest

from tests.support.binaries import library, module, program
from tests.support.verifying import defining, findings_for
from tests.support.wheels import X86_64


def test_a_file_cut_short(tmp_path):
    assert findings_for(tmp_path, module().read_bytes()[:2000]) == {("error", "elf-malformed")}


def test_a_file_with_nothing_but_the_magic(tmp_path):
    assert findings_for(tmp_path, b"\x7fELF\2\1\1") == {("error", "elf-malformed")}


def test_small_pages_are_a_fault_on_aarch64_only(tmp_path):
    flags = ("-Wl,-z,max-page-size=4096",)
    assert findings_for(tmp_path, module(flags=flags)) == {("error", "page-size")}
    assert not findings_for(tmp_path, module(flags=flags, arch="x86_64"), tag=X86_64)


def test_an_executable_stack_is_a_fault_in_libraries_only(tmp_path):
    flags = ("-Wl,-z,execstack",)
    assert findings_for(tmp_path, module(flags=flags)) == {("error", "executable-stack")}
    assert not findings_for(tmp_path, program(flags=flags), "demo/tool")


@pytest.mark.parametrize(
    ("size", "model", "expected"),
    [
        (4096, "initial-exec", {("error", "static-tls")}),
        (1024, "initial-exec", {("warning", "static-tls")}),
        (64, "initial-exec", set()),
        (4096, "global-dynamic", set()),
    ],
)
def test_static_tls(tmp_path, size, model, expected):
    source = f"__thread char room[{size}]; char *get(void) {{ return room; }}"
    assert findings_for(tmp_path, module(source=source, flags=(f"-ftls-model={model}",))) == expected


@pytest.mark.parametrize("hidden", [False, True])
def test_an_exported_static_libstdcxx(tmp_path, hidden):
    runtime = library(
        source=defining("__cxa_allocate_exception", "_ZNSt6localeC1Ev"), flags=("-c",), program=True
    )
    (tmp_path / "exports").write_text("{ global: PyInit_*; local: *; };")
    flags = (str(runtime), *([f"-Wl,--version-script={tmp_path / 'exports'}"] if hidden else []))
    assert findings_for(tmp_path, module(flags=flags)) == (
        set() if hidden else {("warning", "leaked-symbols")}
    )
