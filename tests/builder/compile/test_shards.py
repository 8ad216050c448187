"""Shards that share nothing but their objects give the wheel that one build gives."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import call_cli
from tests.support.long_compiles import build_elsewhere, copy_of, many_files, only_wheel
from tests.support.projects import build, snapshot, write_files
from tms_wheelkit.builder.compile.records import SeenFile
from tms_wheelkit.builder.compile.shards import divide


def in_shards(project, tmp_path, *arguments, count=2):
    """The number of files that each shard compiled, and the last build."""
    compiled = []
    for number in range(1, count + 1):
        objects = tmp_path / f"shard {number}"
        shard = ("--shard", f"{number}/{count}", "--objects", objects)
        report = build_elsewhere(project, *arguments, *shard, output=tmp_path / "none").report
        assert report["wheels"] == [] and not (tmp_path / "none").exists()
        compiled.append(report["compiles"]["run"])
        shutil.copytree(objects, tmp_path / "all", dirs_exist_ok=True)
    return compiled, build_elsewhere(
        project, *arguments, "--objects", tmp_path / "all", output=tmp_path / "out"
    )


def test_setuptools(tmp_path):
    # This -v is no question to gcc.
    project = many_files(tmp_path / "project", 5, prelude="os.environ['CFLAGS'] = '-Xassembler -v'")
    before = snapshot(project)
    compiled, last = in_shards(project, tmp_path)
    assert compiled == [3, 3] and last.report["compiles"] == {"run": 0, "reused": 6}
    whole = build_elsewhere(project, output=tmp_path / "whole")
    assert whole.report["compiles"] == {"run": 6, "reused": 0}
    assert only_wheel(last) == only_wheel(whole) and snapshot(project) == before


CMAKE_FILES = {
    "pyproject.toml": '[build-system]\nrequires = ["scikit-build-core"]\nbuild-backend = "scikit_build_core.build"\n'
    '[project]\nname = "generated"\nversion = "1"',
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.24)
        project(generated C)
        include(CheckIncludeFile)
        check_include_file(no_such_header.h WRONG)
        if(WRONG)
          message(FATAL_ERROR "a probe got a stub")
        endif()
        add_library(words STATIC words.c)
        set(CMAKE_C_ARCHIVE_CREATE "<CMAKE_AR> qcT <TARGET> <OBJECTS>")  # thin, as meson's are
        add_executable(generate generate.c)
        target_link_libraries(generate words)
        add_custom_command(OUTPUT made.h COMMAND generate > made.h DEPENDS generate)
        add_library(both SHARED a.c b.c made.h)
        target_include_directories(both PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
        install(TARGETS both DESTINATION generated)""",
    "words.c": 'const char *words = "#define MADE 1";',
    "generate.c": "#include <stdio.h>\nextern const char *words; int main(void) { puts(words); }",
    "a.c": '#include "made.h"\nint a = MADE;',
    "b.c": '#include "made.h"\nint b = MADE;',
}


def test_cmake_with_a_probe_and_a_generator(tmp_path):
    compiled, last = in_shards(write_files(tmp_path / "project", CMAKE_FILES), tmp_path)
    # Each shard needs the generator's two files, and has one of the others.
    assert compiled == [3, 3] and last.report["compiles"] == {"run": 0, "reused": 4}


@pytest.mark.real
def test_cmake_across_processors_with_a_device_link(tmp_path):
    project, target = copy_of("cmake_kernels", tmp_path / "project"), ("--arch", "aarch64", "--gpu", "9.0")
    compiled, last = in_shards(project, tmp_path, *target)
    # Each shard needs the generator, and has one of the two CUDA files.
    assert compiled == [2, 2] and last.report["compiles"] == {"run": 0, "reused": 3}
    assert only_wheel(last) == only_wheel(build(project, *target, output=tmp_path / "whole"))


@pytest.mark.real
def test_torch(tmp_path):
    project, target = copy_of("torch_extension", tmp_path / "project"), ("--gpu", "9.0", "--torch", "2.11")
    compiled, last = in_shards(project, tmp_path, *target)
    assert compiled == [1, 1] and last.report["compiles"] == {"run": 0, "reused": 2}
    assert only_wheel(last) == only_wheel(build_elsewhere(project, *target, output=tmp_path / "whole"))


PROBES = """
import subprocess, tempfile
for folder in (tempfile.mkdtemp(), "."):
    open(f"{folder}/probe.cc", "w").write("#include <no_such_header.h>")
    assert subprocess.run(["gcc", "-c", f"{folder}/probe.cc", "-o", f"{folder}/probe.o"]).returncode
"""


def test_a_probe_gets_its_true_answer_and_a_compile_error_fails_its_own_shard(tmp_path):
    project = many_files(tmp_path / "project", 1, prelude=PROBES)
    (project / "part0.c").write_text("int broken = ;")
    (project / "setup.py").write_text((project / "setup.py").read_text().replace("*.c", "./*.c"))
    shard = (project, "--objects", tmp_path / "objects", "--shard")
    assert build(*shard, "1/2", output=tmp_path / "out").report["compiles"]["run"] == 1
    (project / "setup.py").write_text((project / "setup.py").read_text().replace(PROBES, ""))
    failed = build(*shard, "2/2", output=tmp_path / "out", exit_code=3)
    assert "part0.c:1:14: error" in failed.report["error"]["message"]


def test_a_build_that_uses_what_it_has_linked_is_still_shared_out(tmp_path):
    project = many_files(tmp_path / "project", 1)
    # setuptools puts a source's whole path into its object's, and each attempt has another.
    (project / "setup.py").write_text(
        (project / "setup.py").read_text().replace('"*.c"', 'os.path.abspath("*.c")')
    )
    with (project / "setup.py").open("a") as setup:
        setup.write("import ctypes; ctypes.CDLL(glob.glob('build/lib*/_C*.so')[0]).PyInit__C")
    compiled, last = in_shards(project, tmp_path)
    assert compiled == [1, 1] and last.report["compiles"] == {"run": 0, "reused": 2}


KEEPS_A_LIBRARY = """
import shutil, subprocess
if not os.path.exists(kept := os.environ["KEPT"]):
    subprocess.run(os.environ["MAKE_IT"], shell=True, check=True)
os.makedirs("lib/kept", exist_ok=True)
shutil.copy(kept, "lib/kept")
setup(name="kept", version="1", packages=["kept"], package_dir={"": "lib"}, package_data={"kept": ["*.so"]})
"""


def test_a_stub_that_outlives_its_shard_never_reaches_a_wheel(tmp_path):
    project = many_files(tmp_path / "project", 1, prelude=KEEPS_A_LIBRARY)
    (project / "setup.py").write_text((project / "setup.py").read_text().rpartition("setup(")[0])
    shard, kept = ("--shard", "2/2", "--objects", tmp_path / "objects"), tmp_path / "libkept.so"
    link = "gcc -fPIC -c part0.c && gcc -shared part0.o -o"

    build(project, *shard, output=tmp_path / "out", env={"KEPT": kept, "MAKE_IT": f"{link} $KEPT"})
    assert b"salt_" in kept.read_bytes()

    kept.unlink()
    env = {"KEPT": kept, "MAKE_IT": f"{link} a.so && cp a.so $KEPT"}
    build(project, *shard, output=tmp_path / "out", env=env)
    error = build(project, output=tmp_path / "out", env=env, exit_code=3).report["error"]
    assert error["message"].startswith("kept/libkept.so holds a shard's stub")
    assert not (tmp_path / "out").exists()


def test_a_failure_before_any_stub_fails_the_shard(tmp_path):
    project = many_files(tmp_path / "project", prelude="raise ValueError('no good')")
    shard = ("--shard", "1/2", "--objects", tmp_path / "objects")
    assert "no good" in build(project, *shard, output=tmp_path, exit_code=3).report["error"]["message"]


@pytest.mark.quick
@given(
    st.lists(st.tuples(st.sampled_from(["c", "cpp", "cu"]), st.integers(0, 10**6)), max_size=40),
    st.integers(1, 8),
    st.randoms(),
)
def test_each_file_has_one_shard_in_whatever_order_they_came(kinds, count, random):
    files = [
        SeenFile(f"mark{n}", f"{n}.{kind}", f"{n}.{kind} {n}.o", size) for n, (kind, size) in enumerate(kinds)
    ]
    shares = divide(files, count)
    assert sorted(mark for share in shares for mark in share) == sorted(file.mark for file in files)
    assert divide(random.sample(files, len(files)), count) == shares


@pytest.mark.quick
def test_kernels_are_spread_evenly_among_small_files():
    files = [
        SeenFile(f"{n}.{kind}", f"{n}.{kind}", f"{n}.{kind}", 500) for n in range(8) for kind in ("c", "cu")
    ]
    assert [sum(mark.endswith(".cu") for mark in share) for share in divide(files, 4)] == [2, 2, 2, 2]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--shard 0/4 --objects o", "there is no shard 0 of 4; count from 1/4 to 4/4"),
        ("--shard 5/4 --objects o", "there is no shard 5 of 4"),
        ("--shard 1/0 --objects o", "there is no shard 1 of 0"),
        ("--shard 2 --objects o", "is not a shard"),
        ("--shard 1/2", "add --objects DIR"),
    ],
)
def test_what_is_refused(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(many_files(tmp_path))
    result = call_cli("build", *arguments.split())
    assert result.returncode == 2 and said in result.stderr and not (tmp_path / "o").exists()
