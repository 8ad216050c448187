"""Small packages on a loopback index, and requirements files that are judged against them."""

import subprocess
import sys
from pathlib import Path

from tests.support.binaries import compilers, library, module
from tests.support.cli import call_cli
from tests.support.elf_bytes import fatbin_bytes, with_fatbins
from tests.support.index_server import IndexServer, isolate
from tests.support.verifying import calling, defining
from tests.support.wheels import AARCH64, X86_64

SPARK = ("--arch", "aarch64", "--python", "3.12", "--gpu", "spark")
PURE = "py3-none-any"
OLD_TORCH, NEW_TORCH = "_ZN3c103oldEv", "_ZN3c103newEv"


def isolated_index(folder, monkeypatch):
    for arch in ("aarch64", "x86_64"):
        compilers(arch)  # from the usual cache, before it is hidden
    isolate(monkeypatch, folder)
    monkeypatch.chdir(folder)
    return IndexServer(folder / "index")


def kernels(*numbers):
    return with_fatbins(fatbin_bytes(*((2, sm, 0) for sm in numbers)))


def binary(index, name, version="1.0", *, gpus=(), arch="aarch64", needs=(), source="", files=(), **options):
    built = module(source=source + (kernels(*gpus) if gpus else ""), needs=needs, arch=arch)
    members = {f"{name}/__init__.py": "from . import _C", f"{name}/_C.so": built} | dict(files)
    return index.wheel(name, version, members, tag=AARCH64 if arch == "aarch64" else X86_64, **options)


def torch(index, version, symbol):
    files = {"torch/lib/libc10.so": library("libc10.so", source=defining(symbol))}
    return binary(index, "torch", version, gpus=[120], files=files)


def extension(index, version, symbol, name="ext"):
    files = {f"{name}/__init__.py": "import torch\nfrom . import _C"}
    return binary(index, name, version, gpus=[120], needs=["libc10.so"], source=calling(symbol), files=files)


def install(*wheels, arch="aarch64"):
    """Have uv install these into env/, for an architecture that need not be this one."""
    site = Path("env/lib/python3.12/site-packages")
    target = [
        "--python-platform",
        f"{arch}-manylinux_2_28",
        "--python-version",
        "3.12",
        "--python",
        sys.executable,
    ]
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-cache",
        "--target",
        site,
    ]
    subprocess.run([*command, *target, *wheels], check=True)
    return site


def judge(index, text, *arguments, name="requirements.txt", exit_code=None):
    """The JSON report, with the errors as {package: (check, fix)} under "errors"."""
    path = index.folder.parent / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return judged("-r", path, "--index-url", index.url, *(arguments or SPARK), exit_code=exit_code)


def judged(*arguments, exit_code=None):
    result = call_cli("verify", *arguments, "--format", "json")
    report = result.json()
    report["errors"] = {
        f["wheel"]: (f["check"], f["fix"]) for f in report["findings"] if f["severity"] == "error"
    }
    assert result.returncode == (int(bool(report["errors"])) if exit_code is None else exit_code), report
    return report


def versions(report):
    return {package["name"]: package["version"] for package in report["packages"]}
