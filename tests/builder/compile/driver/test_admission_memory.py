"""Compilers under a real memory limit, which the kernel holds them to."""

import json
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import pytest

from tests.support.cli import COMMAND
from tests.support.engine import own_cgroup
from tests.support.long_compiles import many_files

LIMIT = 1100 << 20
# gcc runs its passes through this. It stands for the templates that make a compiler large, and takes less time.
HUNGRY = """
import os, sys, time
log, *command = sys.argv[1:]
if "-E" not in command and any(word.startswith("part") and word.endswith(".c") for word in command):
    print(1, file=open(log, "a"), flush=True)
    taken = b"x" * (int(os.environ["MEGABYTES"]) << 20)
    print(0, file=open(log, "a"), flush=True)
    deadline = time.time() + float(os.environ["PATIENCE"])
    while time.time() < deadline and open(log).read().split().count("0") < 2:
        time.sleep(0.05)
    print(-1, file=open(log, "a"), flush=True)
os.execvp(command[0], command)
"""


@pytest.fixture
def limited():
    """Words to put before a command. The group lies within our own, so any limit on the tests still holds."""
    if not (group := own_cgroup()):
        yield ["systemd-run", "--user", "--scope", "--quiet", f"-pMemoryMax={LIMIT}", "-pMemorySwapMax=0"]
        return
    (folder := Path(f"/sys/fs/cgroup/memory{group}-limited")).mkdir()
    try:
        (folder / "memory.limit_in_bytes").write_text(str(LIMIT))
        (folder / "memory.swappiness").write_text("0")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
    finally:
        folder.rmdir()


def test_a_killed_compiler_runs_again_alone_and_the_next_build_knows_better(tmp_path, limited):
    project, log = many_files(tmp_path / "project", 2), tmp_path / "running"
    (project / "hungry.py").write_text(HUNGRY)

    def build(megabytes, patience):
        log.write_text("")
        variables = {
            "CFLAGS": f"-wrapper {sys.executable},-IS,hungry.py,{log}",
            "CCACHE_DISABLE": 1,
            "MEGABYTES": megabytes,
            "PATIENCE": patience,
        }
        settings = [f"--env={name}={value}" for name, value in variables.items()]
        command = [*limited, *COMMAND, "build", project, "-o", tmp_path / "out", "--jobs=2", "--format=json"]
        done = subprocess.run([*command, *settings], capture_output=True, text=True)
        return json.loads(done.stdout), done.stderr

    # The two files were small last time, so they start together.
    assert build(0, 0)[0]["ok"]
    report, said = build(600, 5)
    assert report["ok"] and report["compiles"]["run"] == 3, said
    assert "Killed for memory, and started again alone: part" in said

    report, said = build(600, 1)
    assert report["ok"] and "Killed" not in said, said
    assert max(accumulate(map(int, log.read_text().split()))) == 1

    report, _ = build(1500, 0)
    assert report["error"]["exit_code"] == 3
    assert "ran out of memory on part" in report["error"]["message"]
