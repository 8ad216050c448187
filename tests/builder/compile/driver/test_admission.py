"""--jobs holds, whatever the project passes."""

import os
import signal
import subprocess
from itertools import accumulate

from tests.support.driver import kept_build
from tests.support.toolchain_builds import run_in_build


def test_a_killed_compiler_frees_its_slot(tmp_path):
    with kept_build(tmp_path, "--jobs", "1") as build:
        (build.project / "wait.sh").write_text("echo started; read line")
        command = ["gcc", "-wrapper", "sh,wait.sh", "-E", "-xc", "/dev/null"]
        options = {"env": build.variables, "cwd": build.project, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options) as first:
            assert first.stdout.readline()
            os.killpg(first.pid, signal.SIGKILL)
            assert subprocess.run(command, input=b"\n", timeout=60, **options).stdout == b"started\n"


def test_one_compiler_at_a_time_and_no_deadlock(tmp_path):
    files = {
        "k.cu": "__global__ void kernel() {}",
        "a.c": "int a;",
        # gcc runs each of its passes through this.
        "pass.sh": 'echo 1 >> running; sleep 0.1; "$@"; echo -1 >> running',
        "Makefile": "all: a b c\na b c:\n\tgcc -wrapper sh,pass.sh -c a.c -o $@.o",
    }
    script = """
        nvcc -c k.cu -Xcompiler -w &
        MAKEFLAGS=-j8 make -s
        wait $!
        gcc -S a.c -o - | gcc -c -x assembler - -o piped.o
        cat running"""
    changes = run_in_build(tmp_path, script, "--jobs", "1", files=files)
    assert len(changes) == 12
    assert max(accumulate(map(int, changes))) == 1
