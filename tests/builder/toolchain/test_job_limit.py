"""--jobs holds, whatever the project passes."""

import subprocess
from itertools import accumulate

import pytest
from tms_wheelkit.builder.wrappers.job_limit import in_slot, write_limited

from tests.support.toolchain_builds import run_in_build
from tms_wheelkit.runtime.host import write_script


@pytest.mark.quick
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("-j8 all", "-j2 all"),
        ("-j 8 all", "-j2 all"),
        ("-j all", "-j2 all"),
        ("all --jobs", "all -j2"),
        ("--jobs=64 -j0", "-j2 -j2"),
        ("-j 1 -C 8", "-j1 -C 8"),
        ("all", "all"),
    ],
)
def test_a_larger_j_is_lowered(tmp_path, given, expected):
    make = write_limited(tmp_path / "make", 2, "echo")
    assert subprocess.check_output([make, *given.split()], text=True).strip() == expected


@pytest.mark.quick
def test_a_killed_compiler_frees_its_slot(tmp_path):
    compiler = in_slot(write_script(tmp_path / "cc", "echo started", "read line"), tmp_path / "slots", 2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([compiler], **pipes) as first, subprocess.Popen([compiler], **pipes) as second:
        assert first.stdout.readline() and second.stdout.readline()
        first.kill()
        assert subprocess.check_output([compiler], input=b"\n", timeout=60) == b"started\n"


def test_one_compiler_at_a_time_and_no_deadlock(tmp_path):
    files = {
        "k.cu": "__global__ void kernel() {}",
        "a.c": "int a;",
        # gcc runs each of its passes through this.
        "pass.sh": 'echo 1 >> running; sleep 0.1; "$@"; echo -1 >> running',
        "Makefile": "all: a b c\na b c:\n\tgcc -wrapper sh,pass.sh -c a.c -o $@.o",
    }
    script = """export WHEELKIT_NO_COMPILE_CACHE=1
        nvcc -c k.cu -Xcompiler -w &
        MAKEFLAGS=-j8 make -s
        wait $!
        gcc -S a.c -o - | gcc -c -x assembler - -o piped.o
        cat running"""
    changes = run_in_build(tmp_path, script, "--jobs", "1", files=files)
    assert len(changes) == 12
    assert max(accumulate(map(int, changes))) == 1
