"""The target's Python, and a virtual environment of it."""

import json
import subprocess

import pytest

from tests.support.session import PINNED_PYTHONS, default_session
from tms_wheelkit.platforms import ARCHES, PythonVersion
from tms_wheelkit.runtime.python import provision_python
from tms_wheelkit.runtime.venv import create_venv

FACTS = """
import json, platform, ssl, subprocess, sys, sysconfig
child = subprocess.check_output([sys.executable, "-c", "import sys; print(sys.prefix)"], text=True).strip()
variables = sysconfig.get_config_vars("SOABI", "LDSHARED")
print(json.dumps([platform.machine(), child, sysconfig.get_path("purelib"), variables]))
"""


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def marks(version):
    return () if version == PythonVersion.running() else pytest.mark.real


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    "version", [pytest.param(one, marks=marks(one), id=str(one)) for one in PINNED_PYTHONS]
)
def test_a_venv_is_the_targets(tmp_path, arch, version):
    python = provision_python(arch, version, default_session())
    venv = create_venv(tmp_path / "my venv", python, default_session())
    facts = json.loads(output(venv.python, "-c", FACTS, env=python.environment()))
    abi = f"cpython-{version.abi_tag[2:]}-{arch}-linux-gnu"
    assert facts == [arch, str(venv.root), str(venv.site_packages), [abi, "gcc -pthread -shared"]]


def test_a_newer_wheel_gets_a_newer_glibc():
    foreign = next(
        arch for arch in ARCHES if provision_python(arch, PythonVersion.running(), default_session()).system
    )
    for wanted, given in (((2, 17), "2.28"), ((2, 34), "2.39")):
        python = provision_python(foreign, PythonVersion.running(), default_session(), glibc=wanted)
        code = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
        assert output(python.executable, "-c", code, env=python.environment()) == f"glibc {given}\n"
