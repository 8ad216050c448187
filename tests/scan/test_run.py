"""`tms-wheelkit scan`: its inputs, its switches, and a published project."""

import io
import os
import shutil
import tarfile

import pytest

from tests.support.cli import call_cli, run_cli
from tests.support.downloads import download
from tests.support.scanning import found, write
from tms_wheelkit import sdist
from tms_wheelkit.scan.run import scan_source
from tms_wheelkit.settings.keys import Settings

FAULT = "// caf\xe9\n#include <immintrin.h>\n"
AT_LINE_2 = {("a.c", 2, "x86-header", "error")}
quick = pytest.mark.quick


@quick
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_any_encoding_and_line_ending(encoding, newline, tmp_path):
    (tmp_path / "a.c").write_bytes(FAULT.replace("\n", newline).encode(encoding))
    assert found(tmp_path) == AT_LINE_2


@quick
def test_ignored_binary_and_generated_files_are_skipped(tmp_path):
    skipped = ["out/b.c", "b.gen.c", "lib/local.c", ".hidden/b.c", "env/b.c", "build/lib.linux-x86_64/b.c"]
    ignores = {
        ".gitignore": "out/\n*.gen.c\n*.c\n!a.c\n!\\\n![b-z].c",
        "lib/.gitignore": "local.c",
        "env/pyvenv.cfg": "",
    }
    write(tmp_path, dict.fromkeys(["a.c", *skipped], FAULT) | ignores)
    (tmp_path / "x.c").write_bytes(b"\x7fELF\0\0\0\1" * 9 + b"\n" + FAULT.encode())
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "y.c").symlink_to("nowhere")
    os.mkfifo(tmp_path / "z.c")
    assert found(tmp_path) == AT_LINE_2


@quick
@pytest.mark.parametrize("form", ["gztar", "zip", "xztar"])
def test_an_sdist_reads_as_its_folder_does(form, tmp_path):
    settings = '[tool.tms-wheelkit]\nignore = "x86-header:b.c"'
    write(tmp_path / "my demo-1.0", {"a.c": FAULT, "b.c": FAULT, "pyproject.toml": settings})
    archive = shutil.make_archive(tmp_path / "my demo-1.0", form, tmp_path, "my demo-1.0")
    reports = [
        call_cli("scan", source, "--format", "json").json() for source in (archive, tmp_path / "my demo-1.0")
    ]
    assert reports[0] == reports[1]
    assert [(f["file"], f["line"]) for f in reports[0]["findings"]] == [("a.c", 2)]


@quick
def test_one_file(tmp_path):
    assert found(write(tmp_path, {"a.c": FAULT, "b.c": FAULT}) / "a.c") == AT_LINE_2


@quick
def test_a_setup_py_alone_lacks_no_source(tmp_path):
    assert not found(write(tmp_path, {"setup.py": "Extension('a', ['a.c'])", "a.c": ""}) / "setup.py")


@quick
def test_only_setuptools_own_directories_in_build_are_output(tmp_path):
    write(tmp_path, {"build/lib/a.c": FAULT, "build/libfoo/a.c": FAULT})
    assert {file for file, *_ in found(tmp_path)} == {"build/libfoo/a.c"}


@quick
def test_a_link_to_sources_outside_the_project_is_said_to_be_skipped(tmp_path):
    write(tmp_path, {"csrc/a.c": FAULT, "py/setup.py": "Extension('a', ['src/csrc/a.c'])", "py/src/b.c": ""})
    (tmp_path / "py/src/csrc").symlink_to("../../csrc")
    (tmp_path / "py/inside").symlink_to("src")
    report = call_cli("scan", tmp_path / "py", "--format", "json").json()
    (skipped,) = report["skipped"]
    assert skipped["reason"].startswith("src/csrc/ was not scanned: it is a link") and not report["findings"]


@quick
def test_exit_codes_follow_strict_and_ignore(tmp_path):
    write(tmp_path, {"a.c": f"#ifdef FAST\n{FAULT}#endif", "b.c": FAULT})
    shown = call_cli("scan", tmp_path)
    assert shown.returncode == 1
    assert "b.c:2" in shown.stdout
    assert "it depends on `#ifdef FAST`" in shown.stdout
    assert call_cli("scan", tmp_path, "--ignore", "x86-header:b.c").returncode == 0
    assert call_cli("scan", tmp_path, "--ignore", "x86-header:b.c", "--strict").returncode == 1


@quick
def test_annotations_name_files_from_the_working_folder(tmp_path):
    write(tmp_path, {"sub/a.c": FAULT})
    assert "::error file=sub/a.c,line=2," in run_cli("scan", "sub", "--format", "github", cwd=tmp_path).stdout


@quick
def test_what_was_not_scanned_is_said(tmp_path):
    assert "holds no source" in call_cli("scan", tmp_path).stdout
    write(tmp_path, {"setup.py": 'print "-mavx2"'})
    (skipped,) = call_cli("scan", tmp_path, "--format", "json").json()["skipped"]
    assert "setup.py was not scanned" in skipped["reason"]


def _archive(size):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        member = tarfile.TarInfo("a-1/a.c")
        member.size = size
        archive.addfile(member, io.BytesIO(os.urandom(size)))
    return data.getvalue()


@quick
@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("missing", None, "no directory or file"),
        ("a-1.tar.gz", b"", "is empty"),
        ("a-1.tar.gz", b"<html>404</html>", "a web page"),
        ("a-1.tar.gz", _archive(50_000)[:20_000], "cut short or corrupt"),
        ("a-1.zip", b"PK\3\4cut", "cut short or corrupt"),
        ("a-1-py3-none-any.whl", b"PK", "tms-wheelkit verify"),
    ],
    ids=["missing", "empty", "page", "cut tar", "cut zip", "wheel"],
)
def test_bad_input_is_named(name, content, said, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    result = call_cli("scan", tmp_path / name)
    assert result.returncode == 2
    assert said in result.stderr


@quick
def test_an_archive_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sdist, "MAX_UNPACKED_BYTES", 100)
    (tmp_path / "a-1.tar.gz").write_bytes(_archive(101))
    assert "unpack it" in call_cli("scan", tmp_path / "a-1.tar.gz").stderr


def test_moolib_has_its_live_lines_found_and_its_bundled_libraries_passed():
    sdist = download("moolib", "bfa9363c57498d02a89a8d573a1fcc94ee0956b9e99804479933831983567bb7")
    # synchronization.h has another _mm_pause, at line 45, under `#if 0`.
    assert found(sdist) == {
        ("src/mooenv.cc", 35, "x86-header", "error"),
        ("src/mooenv.cc", 2074, "x86-intrinsic", "error"),
        ("src/mooenv.cc", 2720, "x86-intrinsic", "error"),
        ("src/synchronization.h", 18, "x86-header", "error"),
        ("src/synchronization.h", 90, "x86-intrinsic", "error"),
    }


@pytest.mark.parametrize("count", [200, 201])
def test_sources_that_a_large_project_leaves_out_are_listed(tmp_path, count):
    files = {f"s{number:03}.c": '#include "a.h"\n#include "b.h"' for number in range(count - 1)}
    files["z.c"] = '#include "b.h"\n#include "a.h"'
    files["b.h"] = "#define FAST"
    files["a.h"] = "#ifdef FAST\n#include <immintrin.h>\n#endif"
    files["CMakeLists.txt"] = "file(GLOB S *.c)\nadd_library(a ${S})"
    report = scan_source(write(tmp_path, files), Settings())
    assert (bool(report.findings), "z.c" in str(report.skipped)) == (count == 200, count == 201)


@pytest.mark.parametrize(("included", "is_skipped"), [("HEADER", True), ("<stdio.h>", False)])
def test_an_include_through_a_macro_is_listed(tmp_path, included, is_skipped):
    files = {"a.c": f"#define HEADER <immintrin.h>\n#include {included}"}
    report = scan_source(write(tmp_path, files), Settings())
    assert not report.findings and ("a.c:2" in str(report.skipped)) is is_skipped
