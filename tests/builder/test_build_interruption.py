"""Ctrl-C, a kill, and two runs at once leave the cache usable and no wheel half made."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.cli import COMMAND
from tests.support.processes import has_ended
from tests.support.projects import MODULE, build, snapshot, started_until, tiny_project, wheels_in
from tms_wheelkit.runtime.load import LOAD_TIMEOUT_SECONDS

# It prints as it waits, so it ends by itself once nobody reads.
WAITS = """
import time
for _ in range(600 if os.environ.get("WAIT") else 0):
    print("waiting:", os.getpid(), os.getcwd(), flush=True)
    time.sleep(0.1)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_is_one_line_and_leaves_nothing(tmp_path, ending):
    project = tiny_project(tmp_path / "tiny", prelude=WAITS)
    before = snapshot(tmp_path)
    run, line = started_until("waiting:", project, "-o", tmp_path / "out", "--env", "WAIT=1")
    run.send_signal(ending)
    said = run.communicate()[1]
    pid, copy = line.partition("waiting:")[2].strip().split(" ", 1)
    assert run.returncode == 130 and said.splitlines()[-1].startswith("error: interrupted")
    assert "Traceback" not in said
    assert has_ended(pid) and not Path(copy).exists() and snapshot(tmp_path) == before


def test_an_interruption_does_not_wait_for_a_library_that_hangs(tmp_path):
    sign = tmp_path / "loading"
    hangs = f'__attribute__((constructor)) static void start(void) {{ fopen("{sign}", "w"); sleep(600); }}'
    project = tiny_project(tmp_path / "tiny", code=MODULE + hangs)
    run, _ = started_until("loading", project, "-o", tmp_path / "out")
    while not sign.exists() and run.poll() is None:
        time.sleep(0.1)
    run.send_signal(signal.SIGINT)
    run.communicate(timeout=LOAD_TIMEOUT_SECONDS / 2)
    assert run.returncode == 130 and wheels_in(tmp_path / "out") == ["rejected/tiny-1.0"]


def test_after_a_kill_two_runs_at_once_succeed(tmp_path):
    project, output = tiny_project(tmp_path / "tiny", prelude=WAITS), tmp_path / "out"
    run, _ = started_until("waiting:", project, "-o", output, "--env", "WAIT=1")
    run.kill()
    run.communicate()
    assert wheels_in(output) == []
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: build(project, output=output), range(2)))
    assert len(list(output.iterdir())) == 1 and wheels_in(output) == ["tiny-1.0"]


@pytest.mark.real
def test_an_empty_cache_survives_kills_while_it_fills(tmp_path):
    project, output = tiny_project(tmp_path / "tiny"), tmp_path / "out"
    env = {"TMS_WHEELKIT_CACHE_DIR": str(tmp_path / "my cache")}
    for marker, ending in (
        ("downloading", signal.SIGINT),
        ("downloading", signal.SIGKILL),
        ("Setting up Python", signal.SIGKILL),
    ):
        run, _ = started_until(marker, project, "--arch", "aarch64", "-o", output, env=env)
        time.sleep(1)
        run.send_signal(ending)
        run.communicate()
        assert run.returncode in (130, -signal.SIGKILL)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: build(project, "--arch", "aarch64", output=output, env=env), range(2)))
    build(
        project,
        "--arch",
        "aarch64",
        "--offline",
        "--test-command",
        "python -c 'import tiny._C'",
        output=output,
        env=env,
    )
    assert wheels_in(output) == ["tiny-1.0"]
    subprocess.run([*COMMAND, "cache", "clean"], env=os.environ | env, check=True)
