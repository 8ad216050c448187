"""Colour and progress bars appear on a terminal, and nowhere else."""

import os
import subprocess

import pytest

from tests.support.cli import COMMAND, on_a_terminal, run_cli
from tests.support.index_server import IndexServer, isolate

pytestmark = pytest.mark.quick


@pytest.fixture
def verify_a_download(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with IndexServer(tmp_path / "served") as server:
        server.wheel("demo", files={"demo/data": os.urandom(2**20)}, tag="py3-none-any")
        yield ["verify", "demo==1.0", "--index-url", server.url]


def test_on_a_terminal(verify_a_download):
    shown = on_a_terminal(*verify_a_download)
    assert b"/1.0 MiB" in shown
    assert b"\x1b[32m\x1b[1mOK" in shown


def test_in_a_pipe(verify_a_download):
    result = run_cli(*verify_a_download)
    assert "downloading demo-1.0-py3-none-any.whl" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    assert "downloading" not in result.stdout


def test_a_misspelt_command_gets_a_suggestion():
    result = run_cli("biuld")
    assert (result.returncode, result.stderr) == (2, "error: unknown command 'biuld'; did you mean build?\n")


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (["cache", "info"], 0),
        (["--help"], 0),
        (["matrix"], 0),
        (["verify", "absent.whl", "--format=json"], 2),
    ],
)
@pytest.mark.parametrize("redirection", ["", "2>&1", ">&- 2>&-"])
def test_a_reader_that_has_left_changes_no_exit_code(
    tmp_path, monkeypatch, arguments, exit_code, redirection
):
    isolate(monkeypatch, tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *arguments]
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    assert done.returncode == exit_code
    assert "pipe" not in done.stderr.lower()


@pytest.mark.parametrize("arguments", [["matrix"], ["verify", "absent.whl"]])
def test_a_full_disk_under_stdout_is_one_line(tmp_path, monkeypatch, arguments):
    isolate(monkeypatch, tmp_path)
    command = ["sh", "-c", 'exec "$@" --format=json >/dev/full', "sh", *COMMAND, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.stderr.count("\n"), done.stderr[:6]) == (1, "error:")
    assert done.returncode == 3
