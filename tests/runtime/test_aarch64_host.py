"""tms-wheelkit as an aarch64 program: its Python, uv, patchelf, gcc and nvcc all run under QEMU.

The shell and the programs of /usr/bin stay this machine's.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.engine import emulation, run
from tests.support.projects import CSRC
from tests.support.session import default_session
from tests.support.verifying import cuda_wheel
from tms_wheelkit import Settings, repair_wheel
from tms_wheelkit.files import remove_tree
from tms_wheelkit.platforms import LOADERS, PythonVersion
from tms_wheelkit.runtime import installer
from tms_wheelkit.runtime.python import provision_python

pytestmark = pytest.mark.real
ROOT = Path(__file__).parents[2]
# In a mount namespace of its own, the loader and glibc lie where an ARM machine has them.
_WITH_GLIBC = """
for folder in lib lib64; do
    mount -t overlay -o "lowerdir=$0/$folder:/usr/$folder" overlay "/usr/$folder" || exit
done
exec "$@"
"""


def install_for_aarch64(venv, python):
    """The locked requirements' aarch64 wheels, and this checkout."""
    (venv / "bin").mkdir(parents=True)
    (venv / "bin" / "python").symlink_to(python)
    (venv / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    sources = default_session().index.sources
    run(
        *(find_uv_bin(), "pip", "install", "--no-config", "--no-cache", "--compile-bytecode"),
        *("--python", sys.executable, "--prefix", venv, "--python-platform", "aarch64-manylinux_2_28"),
        *("-r", ROOT / "pyproject.toml", "-c", ROOT / "requirements-dev.txt"),
        *installer.uv_index_options(sources),
        env=os.environ | installer.uv_index_variables(sources),
    )
    (next(venv.glob("lib/*/site-packages")) / "checkout.pth").write_text(f"{ROOT}\n")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64-host")
    yield folder
    remove_tree(folder)


@pytest.fixture(scope="module")
def on_aarch64(host):
    """Runs the tool with a cache that starts empty, and returns its JSON report."""
    target = provision_python("aarch64", PythonVersion.running(), default_session())
    assert target.system, "this test is for an x86_64 machine; on aarch64, all the others do its job"
    install_for_aarch64(host / "venv", target.executable.with_name("python.elf"))
    (host / "lib").mkdir()
    (host / "lib" / LOADERS["aarch64"]).symlink_to(target.system / "lib64" / LOADERS["aarch64"])
    (host / "lib64").symlink_to(target.system / "lib64")
    environment = os.environ | {"TMS_WHEELKIT_CACHE_DIR": str(host / "cache")}

    with emulation("aarch64") as enter:
        python = [
            *enter,
            "unshare",
            "--mount",
            "sh",
            "-c",
            _WITH_GLIBC,
            host,
            host / "venv" / "bin" / "python",
        ]
        assert run(*python, "-c", "import platform; print(platform.machine())") == "aarch64\n"

        def tool(*arguments, exit_code=0):
            command = [*python, "-m", "tms_wheelkit", *arguments, "--format", "json"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == exit_code, done.stdout + done.stderr
            return json.loads(done.stdout)

        yield tool


def test_verify_finds_a_fault_and_repair_writes_the_same_bytes_as_on_x86_64(on_aarch64, tmp_path):
    tag = f"{PythonVersion.running().interpreter_tag}-abi3-manylinux_2_28_aarch64"
    broken = cuda_wheel(tmp_path, runpath="/usr/local/cuda/lib64", requires=(), tag=tag)
    assert "library-not-found" in {
        each["check"] for each in on_aarch64("verify", broken, exit_code=1)["findings"]
    }

    [repaired] = on_aarch64("repair", broken, "-o", tmp_path / "there")["wheels"]
    [expected] = repair_wheel(broken, Settings(output_dir=tmp_path / "here")).wheels
    assert repaired["sha256"] == expected.sha256
    [loaded] = on_aarch64("verify", repaired["path"], "--load")["wheels"]
    assert loaded["loaded"] == ["demo/_C.so"]


def test_a_native_cuda_build_needs_no_emulator_and_nothing_for_x86_64(on_aarch64, host, tmp_path):
    report = on_aarch64("build", CSRC, "--arch", "aarch64", "--gpu", "gh200", "-o", tmp_path)
    [wheel] = report["wheels"]
    assert wheel["path"].endswith("manylinux_2_28_aarch64.whl")
    assert (wheel["gpus"]["sm_90"], len(wheel["loaded"]), report["compiles"]["run"]) == ("native", 2, 2)
    parts = [part.name for part in host.glob("cache/*/toolchain/*")]
    assert any(name.startswith("compilers-aarch64") for name in parts)
    assert [name for name in parts if "emulator" in name or "x86_64" in name] == []
