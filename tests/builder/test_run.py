"""The build command's entry points."""

import subprocess
import sys

import pytest


@pytest.mark.quick
def test_sets_and_containers_are_not_imported_before_they_are_used():
    """Imports are much of an unchanged rebuild's time."""
    program = "import sys, tms_wheelkit.builder.run; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "tms_wheelkit.builder.toolchain.backend" in imported
    unused = {f"tms_wheelkit.{name}" for name in ("builder.container", "builder.stack", "verify.environment")}
    assert not imported & {*unused, "cibuildwheel", "elftools", "pip_requirements_parser", "requests"}
