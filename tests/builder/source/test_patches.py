"""Patches as people make and save them, held to the files that they were made from."""

import os
import subprocess
from dataclasses import replace

import pytest

from tests.support.cli import call_cli
from tests.support.projects import git, snapshot, write_files
from tms_wheelkit.builder.plan import plan_jobs
from tms_wheelkit.builder.source.copy import copy_root, make_private_copy, open_source
from tms_wheelkit.builder.source.patches import apply_patches, read_patch
from tms_wheelkit.errors import InputError
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
(JOB,) = plan_jobs(Settings(arch="aarch64"))
OLD = "".join(f"int é{number};\n" for number in range(1, 31))
NEW = OLD.replace("é2;", "two; ").replace("é25;", "late;")


def repository(folder, files):
    git(write_files(folder, files), "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


def made_by(tool, folder, old, new):
    repository(folder / "a", old)
    if tool == "diff":
        write_files(folder / "b", new)
        command = ["diff", "-ruN", "-x", ".git", "a", "b"]
    else:
        git(write_files(folder / "a", new), "add", ".")
        git(folder / "a", "commit", "-m", "Second")
        command = ["git", "-C", "a", *tool.split()]
    return subprocess.run(command, cwd=folder, capture_output=True).stdout


@pytest.fixture(scope="module")
def patch(tmp_path_factory):
    return made_by("diff HEAD~", tmp_path_factory.mktemp("made"), {"src/k.cu": OLD}, {"src/k.cu": NEW})


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "project", {"setup.py": "", "src/k.cu": OLD})


@pytest.fixture
def patched(tmp_path, tmp_path_factory):
    def copy(folder, *texts, into=None):
        files = [tmp_path / f"{number}.patch" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text)
        with open_source(folder) as source:
            source = replace(source, patches=tuple(map(read_patch, files)))
            return make_private_copy(source, JOB, Settings(), into or tmp_path_factory.mktemp("copy"))

    return copy


@pytest.mark.parametrize("tool", ["diff HEAD~", "format-patch -1 --stdout", "diff"])
def test_each_tools_patch_applies_however_it_is_saved(tmp_path, project, patched, tool):
    text = made_by(tool, tmp_path, {"src/k.cu": OLD}, {"src/k.cu": NEW, "new/file.h": "new\n"})
    crlf, before = text.replace(b"\n", b"\r\n"), snapshot(project)
    for saved in (text, crlf, b"\xef\xbb\xbf" + text, crlf.decode().encode("utf-16"), text[:-1], crlf[:-2]):
        copy = patched(project, saved)
        assert (copy / "src/k.cu").read_bytes() == NEW.encode()
        assert (copy / "new/file.h").read_bytes() == b"new\n"
    assert snapshot(project) == before


def test_a_source_keeps_its_own_line_ends_and_encoding(project, patched, patch):
    (project / "src/k.cu").write_bytes(OLD.replace("\n", "\r\n").encode("latin-1"))
    head, hunks = patch.decode().encode("latin-1").split(b"@@", 1)
    as_git_writes = head + b"".join(
        line + (b"\n" if line.startswith(b"@@") else b"\r\n") for line in (b"@@" + hunks).splitlines()
    )
    for saved in (as_git_writes, (head + b"@@" + hunks).replace(b"\n", b"\r\n")):
        assert (patched(project, saved) / "src/k.cu").read_bytes() == NEW.replace("\n", "\r\n").encode(
            "latin-1"
        )


def test_patches_apply_in_order(tmp_path, project, patched, patch):
    second = made_by("diff HEAD~", tmp_path, {"src/k.cu": NEW}, {"src/k.cu": NEW.replace("late", "last")})
    assert "last" in (patched(project, patch, second) / "src/k.cu").read_text()
    with pytest.raises(InputError, match=r"0\.patch does not apply"):
        patched(project, second, patch)


def test_neither_a_repository_around_the_copy_nor_the_user_changes_the_result(
    tmp_path, project, patched, patch, monkeypatch
):
    other = repository(
        tmp_path / "home", {".gitconfig": "[apply]\nwhitespace = fix\n[core]\nautocrlf = true\n"}
    )
    monkeypatch.setenv("HOME", str(other))
    monkeypatch.setenv("GIT_DIR", str(other / ".git"))
    for name in ("setup.py", "src/k.cu"):
        os.utime(project / name, (1e9, 1e9))
    usual = os.umask(0o077)
    try:
        file = patched(project, patch, into=other / "cache") / "src/k.cu"
    finally:
        os.umask(usual)
    assert file.read_bytes() == NEW.encode()
    assert (file.stat().st_mode & 0o777, file.stat().st_mtime) == (0o644, 1e9 + 1)


def test_paths_count_from_the_project_or_its_repository(tmp_path, patched, patch):
    files = {"python/setup.py": "", "python/src/k.cu": OLD, "cpp/a.cu": OLD}
    project = repository(tmp_path / "repo", files) / "python"
    from_root = made_by("diff HEAD~", tmp_path, files, {"python/src/k.cu": NEW, "cpp/a.cu": NEW})
    assert (patched(project, patch) / "src/k.cu").read_text() == NEW
    copy = patched(project, from_root)
    assert (copy / "src/k.cu").read_text() == (copy_root(copy) / "cpp/a.cu").read_text() == NEW


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (OLD.replace("é24;", "other;"), "the hunk at line 22 of src/k.cu does not match; make it again"),
        (NEW, "has this change already"),
        (OLD.replace("\n", "\r\n"), "line ends"),
        (None, "src/k.cu: No such file"),
    ],
    ids=["changed", "applied", "crlf", "absent"],
)
def test_a_dry_run_names_the_hunk_that_does_not_apply(tmp_path, project, patch, source, said):
    (project / "src/k.cu").unlink()
    if source:
        (project / "src/k.cu").write_bytes(source.encode())
    (tmp_path / "arm.patch").write_bytes(patch)
    result = call_cli("build", project, "--patch", tmp_path / "arm.patch", "--dry-run")
    assert result.returncode == 2 and "arm.patch does not apply" in result.stderr and said in result.stderr


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: b"\n", "is empty"),
        (lambda text: b"<html>Sign in</html>", "not a patch"),
        (lambda text: text.replace(b"\n", b"\r"), "CR alone"),
        (lambda text: text.replace(b"\n", b"  \n"), "trailing spaces"),
        (lambda text: text[:-30], "corrupt patch at line"),
        (lambda text: text.decode().encode("utf-16-le"), "not UTF-8"),
        (lambda text: b"Content-Transfer-Encoding: quoted-printable\n\n" + text, "quoted-printable"),
        (lambda text: text.replace(b"src/k.cu", b"../k.cu"), "does not apply"),
    ],
)
def test_what_is_no_patch_is_refused(project, patched, patch, spoil, said):
    with pytest.raises(InputError, match=said):
        patched(project, spoil(patch))


def test_the_project_and_its_settings_are_read_after_the_patch(tmp_path):
    old = '[project]\nrequires-python = "<3"\n[tool.tms-wheelkit]\npatch = "fix.patch"\noutput-dir = "old"\n'
    new = old.replace("<3", ">3").replace("old", "new")
    project = write_files(tmp_path / "project", {"pyproject.toml": old})
    (project / "fix.patch").write_bytes(
        made_by("diff", tmp_path, {"pyproject.toml": old}, {"pyproject.toml": new})
    )
    (line,) = call_cli("build", project, "--dry-run", "--format", "json").json()["plan"]
    assert line.endswith(f"into {project / 'new'}, patched with fix.patch")


@pytest.mark.parametrize("name", [b"a b.c", "caf\xe9.c".encode(), b"caf\xe9.c", b"\xd4" * 150, b'a"b.c'])
def test_a_patched_file_gets_the_fixed_date_whatever_its_name(tmp_path, name):
    (tmp_path / "p.patch").write_bytes(b"--- /dev/null\n+++ b/%s\t\n@@ -0,0 +1 @@\n+one\n" % name)
    project = tmp_path / "project"
    project.mkdir()
    apply_patches([read_patch(tmp_path / "p.patch")], project, project, date=1000)
    assert (project / os.fsdecode(name)).stat().st_mtime == 1000


@pytest.mark.parametrize(("name", "mode"), [("link", "120000"), ("x" * 300, "100644")])
def test_a_file_that_cannot_be_written_is_named(tmp_path, name, mode):
    (tmp_path / "p.patch").write_text(f"diff --git a/b/{name} b/b/{name}\nnew file mode {mode}\n")
    project = tmp_path / "project"
    project.mkdir()
    with pytest.raises(InputError, match=f"git cannot write .*b/{name}"):
        apply_patches([read_patch(tmp_path / "p.patch")], project, project, date=1000)
