"""The stubs of the driver's libraries."""

import subprocess

from tests.support.session import default_session
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.runtime.driver_stubs import driver_stubs
from tms_wheelkit.runtime.python import provision_python


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_stub_reports_that_there_is_no_driver():
    python = provision_python("aarch64", PythonVersion.running(), default_session())
    wanted = {"libcuda.so.1": ["cuInit", "not C; at all"], "libnvidia-ml.so.1": ["nvmlInit_v2"]}
    folder = driver_stubs("aarch64", wanted, default_session())
    code = "from ctypes import CDLL; print(CDLL('libcuda.so.1').cuInit(0), CDLL('libnvidia-ml.so.1').nvmlInit_v2())"
    environment = python.environment({"LD_LIBRARY_PATH": str(folder)})
    assert output(python.executable, "-c", code, env=environment) == "34 9\n"
