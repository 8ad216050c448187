"""Run the command line as a user would."""

import contextlib
import io
import json
import os
import pty
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema

import tms_wheelkit
from tms_wheelkit.cli import main

COMMAND = [sys.executable, "-m", "tms_wheelkit"]


@dataclass
class Result:
    returncode: int
    stdout: str
    stderr: str

    def json(self, schema="report"):
        """The printed JSON, after checking it against the package's schema."""
        document = json.loads(self.stdout)
        schema_file = Path(tms_wheelkit.__file__).parent / "data" / f"{schema}.schema.json"
        jsonschema.validate(document, json.loads(schema_file.read_text()))
        return document


def _checked(result):
    assert "internal error" not in result.stderr, result.stderr
    assert "Traceback (most recent call last)" not in result.stderr.replace("| Traceback", ""), result.stderr
    return result


def run_cli(*arguments, cwd=None, env=None):
    """In a process of its own; `env` adds to the environment."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
    )
    return _checked(Result(done.returncode, done.stdout, done.stderr))


def on_a_terminal(*arguments):
    """The bytes that a terminal gets."""
    ours, theirs = pty.openpty()
    shown, env = b"", os.environ | {"TERM": "xterm"}
    with (
        subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env),
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while piece := screen.read(4096):
                shown += piece
    return shown


def call_cli(*arguments):
    """In this process, which is quicker."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        returncode = main.run([str(argument) for argument in arguments])
    return _checked(Result(returncode, stdout.getvalue(), stderr.getvalue()))
