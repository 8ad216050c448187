"""The probe's journal, from this machine's own Python."""

import signal
import sys

import pytest

from tms_wheelkit.runtime.probe import ProbePlan, run_probe

pytestmark = pytest.mark.quick
# As a thread that the module started might, but always just after its step is written down as done.
DIES_AFTER_ITS_IMPORT = """
import os, signal, sys
def watch(frame, event, _):
    if event == "return" and frame.f_code.co_name == "write" and frame.f_locals["event"][0] == "done":
        os.kill(os.getpid(), signal.SIGKILL)
sys.setprofile(watch)
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [("", [("first", None), ("json", None)]), (DIES_AFTER_ITS_IMPORT, [("first", -signal.SIGKILL)])],
    ids=["healthy", "dies"],
)
def test_a_death_between_steps_fails_the_one_before(tmp_path, source, expected):
    (tmp_path / "first.py").write_text(source)
    (folder := tmp_path / "run").mkdir()
    start = (
        f"import runpy, sys; sys.path.append({str(tmp_path)!r}); del sys.argv[:2]; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    plan = ProbePlan(steps=["first", "json"], timeout=60, root=tmp_path)
    results = run_probe([sys.executable, "-c", start], plan, {}, folder, lambda kind, name: "n")
    assert [(result.step, result.exit_status) for result in results] == expected
    assert all(result.ok == (result.exit_status is None) for result in results)
