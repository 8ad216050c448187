"""setuptools compiles files at once, and a project cannot tell. The compiler here is a script that logs its runs."""

import os
import subprocess
import sys

import pytest

from tests.support.projects import write_files
from tms_wheelkit.builder.hooks import write_startup_hook

pytestmark = pytest.mark.quick

# With MEET, each compile waits until so many have started, which they never would one after another.
COMPILER = """#!/bin/sh
echo "start $*" >> runs
case $* in *bad.c*) echo "bad.c:1:1: error: no"; exit 3 ;; esac
for _ in $(seq 600); do [ "$(grep -c ^start runs)" -ge "${MEET:-0}" ] && break; sleep 0.05; done
sleep 0.1
for word do [ "$previous" = -o ] && echo "$*" > "$word"; previous=$word; done
echo end >> runs
"""
SCRIPT = """
import os, site
site.addsitedir("site")
import setuptools
from distutils.ccompiler import new_compiler
compiler = new_compiler()
compiler.set_executables(compiler_so=["./cc"], compiler_so_cxx=["./cc"])
plain = compiler._compile
{prelude}
print(*compiler.compile({sources}, "out"))
"""


def compile_files(folder, sources, prelude="", jobs=2, **variables):
    script = SCRIPT.format(sources=sources, prelude=prelude)
    write_files(folder, {"cc": COMPILER, "script.py": script, **dict.fromkeys(sources, "")})
    (folder / "cc").chmod(0o755)
    write_startup_hook(folder / "site")
    env = os.environ | variables | {"MAX_JOBS": str(jobs)}
    return subprocess.run([sys.executable, "script.py"], cwd=folder, env=env, capture_output=True, text=True)


def most_at_once(folder):
    running = most = 0
    for line in (folder / "runs").read_text().splitlines():
        running += 1 if line.startswith("start") else -1
        most = max(most, running)
    return most


@pytest.mark.parametrize("jobs", [1, 3])
def test_as_many_files_at_once_as_there_are_jobs(tmp_path, jobs):
    done = compile_files(tmp_path, [f"{name}.c" for name in "abcde"], jobs=jobs, MEET=str(jobs))
    assert done.stdout.endswith("out/a.o out/b.o out/c.o out/d.o out/e.o\n"), done.stderr
    assert most_at_once(tmp_path) == jobs
    assert jobs == 1 or "\n[5/5] ./cc -c " in done.stdout
    assert len(list(tmp_path.glob("out/*.o"))) == 5


def test_a_project_that_switches_compilers_gets_each_file_its_own(tmp_path):
    prelude = """
def switching(obj, src, *rest):
    if src == "kernel.c":
        compiler.compiler_so = ["./cc", "-DAS_NVCC"]
    plain(obj, src, *rest)
    compiler.compiler_so = ["./cc"]
compiler._compile = switching
"""
    assert compile_files(tmp_path, ["kernel.c", "host.c"], prelude, MEET="2").returncode == 0
    assert most_at_once(tmp_path) == 2
    assert "-DAS_NVCC" in (tmp_path / "out/kernel.o").read_text()
    assert "-DAS_NVCC" not in (tmp_path / "out/host.o").read_text()


@pytest.mark.parametrize(
    "use", ["open(obj).close()", "os.rename(obj, obj)", "assert not os.system('cat ' + obj)"]
)
def test_a_project_that_uses_an_object_at_once_finds_it(tmp_path, use):
    prelude = f"def using(obj, *rest):\n    plain(obj, *rest)\n    {use}\ncompiler._compile = using"
    done = compile_files(tmp_path, ["a.c", "b.c"], prelude)
    assert done.returncode == 0, done.stderr


def test_of_two_sources_with_one_object_the_later_wins(tmp_path):
    assert compile_files(tmp_path, ["a.c", "a.cpp"]).returncode == 0
    assert most_at_once(tmp_path) == 1
    assert "a.cpp" in (tmp_path / "out/a.o").read_text()


@pytest.mark.parametrize("sources", [["a.c", "bad.c"], ["bad.c", "a.c", "b.c", "c.c", "d.c", "never.c"]])
def test_a_failure_is_a_compile_error_with_the_compilers_words(tmp_path, sources):
    done = compile_files(tmp_path, sources)
    assert "bad.c:1:1: error: no" in done.stderr
    assert done.stderr.endswith("CompileError: command './cc' failed with exit code 3\n")
    assert "never.c" not in (tmp_path / "runs").read_text()
