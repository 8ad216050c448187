"""What a private copy holds, and that the original is left alone."""

import os
import subprocess

import pytest

from tests.support.projects import git, snapshot, write_files
from tms_wheelkit.builder.plan import plan_jobs
from tms_wheelkit.builder.source import copy as source_module
from tms_wheelkit.builder.source.copy import check_is_project, copy_root, make_private_copy, open_source
from tms_wheelkit.errors import InputError
from tms_wheelkit.settings.keys import Settings

pytestmark = pytest.mark.quick
(JOB,) = plan_jobs(Settings(arch="aarch64"))
SOURCES = ["setup.py", "build/helper.py", "pkg/__init__.py", "pkg/build/lib/code.c", "cpp/CMakeLists.txt"]
LEFTOVERS = [
    "build/lib.linux-x86_64-cpython-312/pkg/_C.so",
    "build/lib/pkg/removed.py",
    "build/temp.linux-x86_64-cpython-312/a.o.d",
    "build/cp312-cp312-linux_x86_64/CMakeCache.txt",
    "build/cp312-cp312-linux_x86_64/config.h",
    "cpp/CMakeCache.txt",
    "cpp/CMakeFiles/x.cmake",
    "cpp/libhalf.a",
    "cpp/main.o",
    "meson-out/meson-private/coredata.dat",
    "pkg/_C.cpython-312-x86_64-linux-gnu.so",
    "pkg/libkernels.so.1",
    "pkg/__pycache__/x.pyc",
    "pkg.egg-info/SOURCES.txt",
    "dist/pkg-1.0.tar.gz",
    "out/cu130/pkg-1.0-py3-none-any.whl",
    "env/pyvenv.cfg",
    ".tms-wheelkit/csrc/native/saxpy.cu",
    "wheelhouse/cu128/pkg-1.0-py3-none-any.whl",
]


@pytest.fixture
def project(tmp_path):
    return write_files(tmp_path / "my project", dict.fromkeys(SOURCES, ""))


@pytest.fixture
def copy_of(tmp_path_factory):
    def copy(folder, **settings):
        with open_source(folder) as source:
            check_is_project(source, source.folder)
            return make_private_copy(source, JOB, Settings(**settings), tmp_path_factory.mktemp("copy"))

    return copy


def files_in(folder):
    return {
        name for name in snapshot(folder) if not name.startswith(".git/") and not (folder / name).is_dir()
    }


def committed(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    git(folder, "tag", "v1.2")
    return folder


@pytest.mark.parametrize("prepare", [committed, lambda folder: folder], ids=["git", "plain"])
def test_leftovers_stay_out_and_sources_get_in(project, copy_of, prepare):
    write_files(prepare(project), dict.fromkeys([*LEFTOVERS, "new.cu"], ""))
    os.mkfifo(project / "pipe")
    before = snapshot(project)
    assert files_in(copy_of(project, output_dir=project / "out")) == {*SOURCES, "new.cu"}
    assert snapshot(project) == before


def test_tracked_files_and_lib_dirs_are_always_kept(project, copy_of):
    kept = ["build/lib/tracked.c", "vendor/libtracked.so"]
    committed(write_files(project, dict.fromkeys(kept, "")))
    write_files(project, {"deps/lib/libfetched.so": "", "deps/libother.so": "", "deps/CMakeCache.txt": ""})
    copy = copy_of(project, lib_dir=project / "deps/lib")
    assert files_in(copy) == {*SOURCES, *kept, "deps/lib/libfetched.so"}


def test_ignored_files_are_kept_unless_they_are_builds_or_data(project, copy_of, monkeypatch):
    monkeypatch.setattr(source_module, "LARGEST_EXTRA_BYTES", 100_000)
    committed(write_files(project, {".gitignore": "_version.py\nbuild-x86/\ndata/\n"}))
    write_files(project, {"pkg/_version.py": "", "build-x86/config.h": "", "data/weights": "x" * 200_000})
    assert files_in(copy_of(project)) == {*SOURCES, ".gitignore", "pkg/_version.py"}


def test_an_output_folder_that_is_the_project_loses_only_its_wheels(project, copy_of):
    write_files(project, {"pkg-1.0-py3-none-any.whl": ""})
    assert files_in(copy_of(project, output_dir=project)) == set(SOURCES)


@pytest.mark.parametrize("worktree", [False, True])
def test_git_describes_the_copy_with_its_submodule_as_clean(project, copy_of, tmp_path, worktree):
    library = committed(write_files(tmp_path / "library", {"prebuilt.so": ""}))
    git(project, "init")
    git(project, "submodule", "add", library, "third_party/library")
    committed(project)
    if worktree:
        git(project, "worktree", "add", tmp_path / "worktree")
        git(tmp_path / "worktree", "submodule", "update", "--init")
    copy = copy_of(tmp_path / "worktree" if worktree else project)
    before = snapshot(tmp_path)
    assert git(copy, "describe", "--tags", "--dirty") == "v1.2"
    git(copy, "submodule", "update", "--init")
    assert git(copy / "third_party/library", "rev-parse", "--show-toplevel") == str(
        copy / "third_party/library"
    )
    assert (copy / "third_party/library/prebuilt.so").exists()
    assert snapshot(tmp_path) == before


def test_a_project_in_a_subfolder_keeps_its_tracked_neighbours(tmp_path, copy_of):
    repository = committed(write_files(tmp_path / "repo", {"python/setup.py": "", "cpp/a.cu": ""}))
    write_files(repository, {"notes/private.txt": "", "python/new.py": "", "guest/setup.py": ""})
    copy = copy_of(repository / "python")
    assert files_in(copy_root(copy)) == {"python/setup.py", "python/new.py", "cpp/a.cu"}
    assert git(copy, "describe", "--tags", "--dirty") == "v1.2"
    assert files_in(copy_root(copy_of(repository / "guest"))) == {"setup.py"}


def test_symlinks_work_and_none_leads_back(project, copy_of, tmp_path):
    write_files(tmp_path, {"shared/util.h": "util", "LICENSE": "licence"})
    links = {
        "relative": "pkg", "absolute": project / "pkg", "roundabout": f"../{project.name}/pkg",
        "include": "../shared", "LICENSE": "../LICENSE", "dangling": "nowhere", "up": "..", "loop": "loop",
    }  # fmt: skip
    for name, target in links.items():
        (project / name).symlink_to(target)
    copy = copy_of(project)
    assert {(copy / name).resolve() for name in ("relative", "absolute", "roundabout")} == {copy / "pkg"}
    assert (copy / "include/util.h").read_text() == "util" and not (copy / "include").is_symlink()
    assert (copy / "LICENSE").read_text() == "licence" and not (copy / "LICENSE").is_symlink()
    assert (copy / "dangling").is_symlink() and not (copy / "up").exists()


def test_modes_and_times_are_kept_but_the_copy_is_writable(project, copy_of):
    (project / "setup.py").chmod(0o555)
    os.utime(project / "setup.py", (1e9, 1e9))
    status = (copy_of(project) / "setup.py").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o755, 1e9)


def test_an_sdist_keeps_what_it_ships_but_not_stale_modules(project, copy_of, tmp_path):
    shipped = ["PKG-INFO", "pkg.egg-info/SOURCES.txt", "vendor/libshipped.so"]
    write_files(project, dict.fromkeys([*shipped, "pkg/_C.abi3.so", "build/lib/pkg/old.py"], ""))
    subprocess.run(["tar", "czf", "pkg.tar.gz", project.name], cwd=tmp_path, check=True)
    assert files_in(copy_of(tmp_path / "pkg.tar.gz")) == {*SOURCES, *shipped}


@pytest.mark.parametrize(
    ("name", "said"),
    [("missing", "does not exist"), (".", "no pyproject.toml or setup.py"), ("a.whl", "already built")],
)
def test_what_is_no_project_is_refused(tmp_path, copy_of, name, said):
    (tmp_path / "a.whl").touch()
    with pytest.raises(InputError, match=said):
        copy_of(tmp_path / name)
