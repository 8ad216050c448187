"""--time-limit stops cleanly, and the next run goes on."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import call_cli
from tests.support.long_compiles import build_elsewhere, many_files
from tests.support.processes import has_ended
from tests.support.projects import build, wheels_in
from tms_wheelkit import Settings, build_wheels
from tms_wheelkit.builder.time_limit import TimeIsUp, time_limit, uninterrupted

# Once its files are compiled, it has the limit's alarm ring, so that no machine is too slow for the test.
RUNS_OUT = """
import signal, time
if os.environ.get("RUNS_OUT"):
    print("waiting:", os.getpid(), flush=True)
    supervisor = open(f"/proc/{os.getppid()}/stat").read()
    os.kill(int(supervisor.rpartition(")")[2].split()[1]), signal.SIGALRM)
    time.sleep(600)
"""


def test_the_next_run_goes_on_from_the_objects(tmp_path):
    project, output = many_files(tmp_path / "project", 2), tmp_path / "out"
    with (project / "setup.py").open("a") as setup:
        setup.write(RUNS_OUT)
    limited = (project, "--objects", tmp_path / "objects", "--time-limit", "1h")

    stopped = build_elsewhere(*limited, output=output, exit_code=4, env={"RUNS_OUT": "1"})

    assert stopped.report["error"]["message"] == "stopped at the time limit, after compiling 3 files"
    assert stopped.report["compiles"] == {"run": 3, "reused": 0} and wheels_in(output) == []
    assert all(has_ended(rest.split()[0]) for rest in stopped.stderr.split("waiting:")[1:])
    assert build_elsewhere(*limited, output=output).report["compiles"] == {"run": 0, "reused": 3}


def test_a_limit_that_lets_nothing_finish_says_so(tmp_path):
    project = many_files(tmp_path / "project", prelude="import time; time.sleep(600)")
    error = build(project, "--time-limit", "4s", output=tmp_path / "out", exit_code=4).report["error"]
    assert error["message"].startswith("stopped at the time limit") and error["fix"] == "allow more time"


@pytest.mark.quick
def test_saving_is_not_cut_short_and_the_limit_still_holds_after_it():
    saved, before = False, signal.getsignal(signal.SIGALRM)
    with pytest.raises(TimeIsUp), time_limit(0.3):
        with uninterrupted():
            time.sleep(0.5)
            saved = True
        time.sleep(20)
    assert saved and signal.getsignal(signal.SIGALRM) == before
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.quick
def test_another_thread_gets_an_error(tmp_path):
    with ThreadPoolExecutor() as pool:
        report = pool.submit(build_wheels, many_files(tmp_path), Settings(time_limit="1h")).result()
    assert report.exit_code == 2 and "main thread" in report.error.message


@pytest.mark.quick
@pytest.mark.parametrize("limit", ["330", "0s", "soon", "99999w"])
def test_a_bad_limit(limit):
    result = call_cli("build", "--time-limit", limit)
    assert result.returncode == 2 and "5h30m" in result.stderr
