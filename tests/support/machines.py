"""Machines for `doctor` to look at, laid out in a folder from NVIDIA's real packages."""

import shutil
import subprocess
import sys
import venv
import zipfile
from functools import cache
from pathlib import Path

from tests.support.binaries import compilers
from tests.support.session import default_session
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.doctor.checks import diagnose
from tms_wheelkit.doctor.host import Host
from tms_wheelkit.doctor.machine import examine_machine
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import CONDA_PLATFORMS, PackageSet
from tms_wheelkit.runtime.toolkit import provision_cuda

TARGET = {"aarch64": "sbsa-linux", "x86_64": "x86_64-linux"}[host_arch()]


@cache
def toolkit(version="13.0", arch=None):
    return provision_cuda(arch or host_arch(), CudaVersion.parse(version), default_session()).home


@cache
def shell(name):
    packages = PackageSet(CONDA_PLATFORMS[host_arch()], ("bash", "zsh", "fish"))
    return conda.cached_prefix("shells", packages, default_session()) / "bin" / name


def place(source, destination, *, without=()):
    """Copy a folder as links to its files; programs are copied, since they look at where they lie."""

    def copy(file, to):
        shutil.copy(file, to) if Path(file).name == "nvcc" else Path(to).symlink_to(file)

    shutil.copytree(
        source, destination, copy_function=copy, ignore=shutil.ignore_patterns(*without), dirs_exist_ok=True
    )
    return destination


class FakeMachine:
    """A root folder with a compiler and a Python environment. Nothing of the real machine is on its PATH."""

    def __init__(self, root):
        self.root = root
        self.bin = root / "opt/tools"
        self.bin.mkdir(parents=True)
        for name in ("gcc", "g++"):
            (self.bin / name).symlink_to(compilers(host_arch()).tools / name)
        venv.create(root / "venv", symlinks=True)
        self.site = root / f"venv/lib/python3.{sys.version_info.minor}/site-packages"
        self.environ = {"PATH": str(self.bin), "VIRTUAL_ENV": str(root / "venv")}

    def script(self, name, text):
        (self.bin / name).unlink(missing_ok=True)
        (self.bin / name).write_text(f"#!/bin/sh\n{text}\n")
        (self.bin / name).chmod(0o755)

    def add_gpu(self, name, capability, driver, cuda):
        header = f"| NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}     |"
        self.script(
            "nvidia-smi", f'if [ "$1" ]; then echo "{name}, {capability}, {driver}"; else echo "{header}"; fi'
        )

    def add_nvidia_layout(self, version="13.0", *, links=True, without=()):
        """As NVIDIA's installers make it: include and lib64 are links into targets/."""
        home = self.root / f"usr/local/cuda-{version}"
        for folder in ("bin", "nvvm"):
            place(toolkit(version) / folder, home / folder, without=without)
        for link, folder in (("include", "include"), ("lib64", "lib")):
            place(toolkit(version) / folder, home / "targets" / TARGET / folder, without=without)
            if links:
                (home / link).symlink_to(f"targets/{TARGET}/{folder}")
        return home

    def install(self, wheel):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)

    def add_package(self, name, version, files=()):
        metadata = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (metadata / "RECORD").write_text(
            "".join(
                f"{path},,\n" for path in (*files, f"{metadata.name}/METADATA", f"{metadata.name}/RECORD")
            )
        )
        for path, content in dict(files).items():
            (self.site / path).parent.mkdir(parents=True, exist_ok=True)
            (self.site / path).write_bytes(content)

    def examine(self, **facts):
        return examine_machine(Host(dict(self.environ), self.root, **facts))

    def problems(self, *checks, **facts):
        findings = diagnose(self.examine(**facts)).findings
        return [finding for finding in findings if not checks or finding.check in checks]

    def run(self, command, **options):
        return subprocess.run(
            [shell("bash"), "-c", command], env=self.environ, capture_output=True, text=True, **options
        )

    def apply(self, cure):
        """Run a cure in a real shell, and keep the variables that it sets."""
        done = self.run(f"set -e; {cure}; printf '\\0'; {shutil.which('env')} -0")
        assert done.returncode == 0, done.stderr
        self.environ = dict(entry.split("=", 1) for entry in done.stdout.split("\0")[1:-1])
