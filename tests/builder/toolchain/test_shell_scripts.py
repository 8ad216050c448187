"""shellcheck's verdict on each shell script that we ship, or write for a build."""

import subprocess

from tests.support.driver import kept_build
from tests.support.github import ROOT, linters


def test_every_script_passes_shellcheck(tmp_path):
    with kept_build(tmp_path) as build:
        folders = [build.attempt / name for name in ("bin", "toolchain/bin", "toolchain/cuda/bin", "driver")]
        files = [
            build.attempt / "enter",
            *(file.resolve() for folder in folders for file in folder.iterdir()),
        ]
        written = {file for file in files if file.is_file() and file.open("rb").read(9) == b"#!/bin/sh"}
        written -= {file for file in written if "-conda-" in file.name}  # gcc's own c89 and c99
        shipped = [ROOT / ".ci" / "run", *(ROOT / "tms_wheelkit").rglob("*.sh")]
        assert len(written) > 15
        for scripts, options in ((written, []), (shipped, ["--shell=bash"])):
            done = subprocess.run(
                [linters() / "shellcheck", *options, *scripts], capture_output=True, text=True
            )
            assert done.stdout + done.stderr == ""
