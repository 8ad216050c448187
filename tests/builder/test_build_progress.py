"""What a person sees of a build: the progress line, the log, and a kept folder."""

import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import on_a_terminal
from tests.support.projects import build, started_until, tiny_project, write_files
from tms_wheelkit.cli.compile_count import CompileCount
from tms_wheelkit.files import remove_tree
from tms_wheelkit.report.model import Report, WheelSummary
from tms_wheelkit.report.render import render_text

COUNTS = """
import time
print("a line of the log", flush=True)
print("[2/5] nvcc -c a.cu", flush=True)
time.sleep(60 if os.environ.get("WAIT") else 0)
raise SystemExit("error: that is all")
"""


@pytest.mark.quick
def test_the_time_left_follows_the_rate_of_the_present_count():
    count = CompileCount()
    for now, line in [
        (0, "importing"),
        (600, "building"),
        (660, "[1/11] a"),
        (720, "[2/11] b"),
        (721, "note"),
    ]:
        count.read(line, now)
    assert count.with_time_left(720) == "2 of 11 files, about 9 min left"
    count.read("[11/11] z", 1000)
    assert not count.is_under_way
    count.read("[ 10%] Building", 1600)
    assert count.with_time_left(1600) == "10%, about 1 h 30 min left"


def test_a_terminal_shows_one_line_in_place_of_the_log(tmp_path):
    arguments = ["build", tiny_project(tmp_path / "tiny", prelude=COUNTS), "-o", tmp_path / "out"]
    shown = on_a_terminal(*arguments)
    assert b"2 of 5 files, " in shown
    lasting = [line.rpartition(b"\r\x1b[K")[2] for line in shown.split(b"\r\n")]
    assert not any(b"a line of the log" in line or b"2 of 5" in line for line in lasting)
    assert b"that is all" in lasting[-2] and b"\x1b[?7l" not in lasting[-2]
    assert b"| a line of the log" in on_a_terminal(*arguments, "--verbose")


def test_a_terminal_shows_how_long_a_silent_step_has_run(tmp_path):
    project = tiny_project(tmp_path / "tiny", prelude="import time\ntime.sleep(3.2)\nraise SystemExit('no')")
    shown = on_a_terminal("build", project, "-o", tmp_path / "out")
    assert b"0:02" in shown
    assert not any(b"0:0" in line.rpartition(b"\r\x1b[K")[2] for line in shown.split(b"\r\n"))


def test_an_interrupt_says_how_far_it_got(tmp_path):
    project = tiny_project(tmp_path / "tiny", prelude=COUNTS)
    run, _ = started_until("[2/5]", project, "-o", tmp_path / "out", "--env", "WAIT=1")
    run.send_signal(signal.SIGINT)
    assert "error: interrupted after compiling 2 of 5 files" in run.communicate()[1]


def test_a_failed_build_can_be_entered_and_its_log_has_the_real_flags(tmp_path):
    setup = "import os\nraise SystemExit(os.system('nvcc -gencode arch=compute_80,code=sm_80 -c k.cu') and 1)"
    project = write_files(tmp_path / "project", {"setup.py": setup, "k.cu": "#error broken"})
    arguments = ["--arch", "aarch64", "--gpu", "gh200", "--keep-build"]
    result = build(project, *arguments, output=tmp_path / "out", exit_code=3, env={"DEMO_TOKEN": "hush-hush"})
    [script] = map(Path, shlex.split(re.search(r"compilers and Python, run (.*)", result.stderr)[1]))
    try:
        log = Path(result.report["error"]["fix"].rpartition("the full log is ")[2]).read_text()
        [used] = [
            line for line in log.partition("as the compilers got them")[2].splitlines() if "k.cu" in line
        ]
        assert "code=sm_90" in used and "sm_80" not in used
        inside = "echo '' > k.cu && nvcc -c k.cu && python -c 'import platform; print(platform.machine())'"
        done = subprocess.run([script, "sh", "-c", inside], capture_output=True, text=True)
        assert (done.stdout, done.stderr) == ("aarch64\n", "")
        assert "hush-hush" not in script.read_text() and (project / "k.cu").read_text() == "#error broken"
    finally:
        remove_tree(script.parents[1])


@pytest.mark.quick
def test_the_summary_counts_extras_but_lists_those_for_cuda():
    requires = ("numpy", 'a; extra == "dev"', 'b; extra == "dev"', 'c; extra == "docs"', 'd; extra == "cu13"')
    wheel = WheelSummary(path="a.whl", sha256=None, size=None, arch=None, cuda=(), requires=requires)
    lines = render_text(Report(command="build", wheels=(wheel,)), lambda text, role: text).splitlines()
    assert [line[12:] for line in lines[1:4]] == ["numpy", 'd; extra == "cu13"', "and more in 2 extras"]
