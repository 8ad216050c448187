"""Nothing that a command starts outlives it, or holds the run."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import has_ended, is_running, wait_until
from tms_wheelkit import process
from tms_wheelkit.errors import ToolError

pytestmark = pytest.mark.quick
# One in the background, one in a group of its own as ninja's compilers are, and a daemon.
CHILDREN = (
    "sleep 3600 & echo $!; setsid sleep 3600 & echo $!; (trap '' INT TERM; setsid sleep 3600 & echo $!)"
)


def test_children_end_with_their_command(tmp_path):
    assert process.stream(["sh", "-c", f"{CHILDREN}; exit 3"], tmp_path / "log") == 3
    pids = (tmp_path / "log").read_text().split()
    assert len(pids) == 3 and not any(map(is_running, pids))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_children_end_with_a_run_that_is_killed(tmp_path, ending):
    log = tmp_path / "log"
    log.touch()
    script = (
        "import pathlib, signal, sys; from tms_wheelkit import process\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with process.run_afterwards(['touch', sys.argv[2] + '.after']):\n"
        "    process.stream(['sh', '-c', sys.argv[1]], pathlib.Path(sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, f"{CHILDREN}; echo $$; exec sleep 3600", log]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as run:
        assert wait_until(lambda: len(log.read_text().split()) == 4)
        os.killpg(run.pid, ending)
    assert all(map(has_ended, log.read_text().split()))
    assert wait_until((tmp_path / "log.after").exists)


def test_all_output_the_status_and_the_environment_arrive_unchanged(tmp_path):
    command = ["/bin/sh", "-c", 'yes | head -n 200000; printf "%s" "${LC_CTYPE-unset} $(umask)"; kill -9 $$']
    assert process.stream(command, tmp_path / "log", env={"PATH": os.defpath, "LANG": "C"}) == -9
    assert (tmp_path / "log").read_text() == "y\n" * 200000 + "unset 0022"


def test_a_program_that_is_not_there_is_named(tmp_path):
    with pytest.raises(ToolError, match="cannot run no-such-program: No such file"):
        process.stream(["no-such-program"], tmp_path / "log")


def test_a_failure_in_one_thread_ends_the_programs_of_the_others(tmp_path):
    def work(number):
        if number:
            return process.capture(
                ["sh", "-c", f"echo $$ > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; exec sleep 3600"]
            )
        wait_until((tmp_path / "pid").exists)
        raise ValueError

    with pytest.raises(ValueError):
        process.in_parallel(work, [0, 1], 2)
    assert has_ended((tmp_path / "pid").read_text().strip())
