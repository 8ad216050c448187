"""A published sdist, built by name with no flag but the target, with auditwheel as the second opinion."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.downloads import torch_memory_saver_sdist
from tests.support.installing import load
from tests.support.projects import build
from tests.support.session import default_session
from tests.support.wheels import members_of
from tms_wheelkit.files import sha256_of
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.runtime.load import installed

RUNTIMES = {
    "12.8": ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/lib/libcudart.so.12"),
    "13.0": ("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart.so.13"),
}


@pytest.mark.parametrize(
    ("arch", "cuda"),
    [
        ("aarch64", "13.0"),
        pytest.param("aarch64", "12.8", marks=pytest.mark.real),
        pytest.param("x86_64", "13.0", marks=pytest.mark.real),
        pytest.param("x86_64", "12.8", marks=pytest.mark.real),
    ],
)
def test_it_builds_and_takes_cudart_from_pip(tmp_path, arch, cuda):
    arguments = ("--arch", arch, "--cuda", cuda)
    report = build("torch-memory-saver==0.0.10", *arguments, output=tmp_path).report
    (summary,) = report["wheels"]
    assert summary["recipe"] == "torch-memory-saver"
    sbom = members_of(summary["path"])["torch_memory_saver-0.0.10.dist-info/sboms/tms-wheelkit.cdx.json"]
    assert sha256_of(torch_memory_saver_sdist()).encode() in sbom
    wheel, (package, cudart) = Path(summary["path"]), RUNTIMES[cuda]
    assert wheel.name.endswith(f"-manylinux_2_28_{arch}.whl")
    (noted,) = report["findings"]  # its users bring torch and numpy, which it does not require
    assert noted["severity"] == "note" and "has numpy" in noted["message"]
    (requirement,) = summary["requires"]
    assert re.fullmatch(rf'{package}[<>][^;]*; platform_system == "Linux"', requirement)

    with installed(wheel, Platform(arch, PythonVersion.running()), default_session()) as installation:
        hooks = [f"torch_memory_saver_hook_mode_{mode}_cu{cuda[:2]}.abi3.so" for mode in ("preload", "torch")]
        for result in (load(installation, hook) for hook in hooks):
            assert result.ok and result.loaded[Path(cudart).name] == installation.site_packages / cudart

    shown = subprocess.run(
        [sys.executable, "-m", "auditwheel", "show", wheel], capture_output=True, text=True
    )
    said = " ".join(shown.stdout.split())
    fit = re.search(rf'constrains the platform tag to "manylinux_2_(\d+)_{arch}"', said)
    assert fit and int(fit[1]) <= 28, said + shown.stderr
