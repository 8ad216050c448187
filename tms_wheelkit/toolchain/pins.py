"""Which conda-forge packages make up each part of the toolchain."""

import json
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit.platforms import Arch, PythonVersion

_DATA = Path(__file__).parent.parent / "data"
LOCK_FILE = _DATA / "toolchain-lock.json"
CONDA_PLATFORMS: dict[Arch, str] = {"aarch64": "linux-aarch64", "x86_64": "linux-64"}
GLIBC_VERSIONS = ((2, 28), (2, 39))  # what wheels are built for, and what loads any other


class Archive(NamedTuple):
    path: str  # below the channel
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class PackageSet:
    """Packages that are installed together."""

    platform: str
    specs: tuple[str, ...]
    alone: bool = False  # without their dependencies

    def __str__(self) -> str:
        return f"{self.platform}: {', '.join(self.specs)}"

    def pinned(self) -> list[Archive] | None:
        lines = _lock().get(str(self))
        if lines is None:
            return None
        return [Archive(path, int(size), sha256) for path, size, sha256 in map(str.split, lines)]


def package_set(name: str, host: Arch, target: Arch, **fields: str) -> PackageSet:
    entry = tomllib.loads((_DATA / "toolchain.toml").read_text("utf-8"))[name]
    roles = {"host": CONDA_PLATFORMS[host], "target": CONDA_PLATFORMS[target]}
    specs = (spec.format(arch=target, conda=CONDA_PLATFORMS[target], **fields) for spec in entry["specs"])
    return PackageSet(
        roles.get(entry["platform"], entry["platform"]), tuple(specs), entry.get("alone", False)
    )


def python_set(arch: Arch, python: PythonVersion) -> PackageSet:
    build = python.abi_tag if python.minor >= 13 else "cpython"
    return package_set("python", arch, arch, python=python.release, build=build)


def emulator_set(host: Arch, target: Arch, glibc: tuple[int, int]) -> PackageSet:
    return package_set("emulator", host, target, glibc=f"{glibc[0]}.{glibc[1]}")


@cache
def _lock() -> dict[str, list[str]]:
    lock: dict[str, list[str]] = json.loads(LOCK_FILE.read_text("utf-8"))
    return lock
