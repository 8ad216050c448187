"""The small shell scripts that stand in for programs."""

import shlex
from pathlib import Path, PurePath


def words(*arguments: str | PurePath) -> str:
    return shlex.join(map(str, arguments))


def write_script(path: Path, *lines: str) -> Path:
    return write_executable(path, "\n".join(["#!/bin/sh", *lines, ""]))


def write_executable(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text, "utf-8", "surrogateescape")
    path.chmod(0o755)
    return path


def write_launcher(path: Path, *command: str | Path) -> Path:
    """A script that runs `command` with its own arguments added."""
    return write_script(path, f'exec {words(*command)} "$@"')
