"""The architectures, glibcs and Pythons that wheels are made for."""

import platform
import re
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tms_wheelkit.errors import SettingsError

Arch = Literal["aarch64", "x86_64"]
ARCHES: tuple[Arch, ...] = ("aarch64", "x86_64")
_ARCH_NAMES: dict[str, Arch] = {
    "aarch64": "aarch64",
    "arm64": "aarch64",
    "sbsa": "aarch64",
    "x86_64": "x86_64",
    "amd64": "x86_64",
}
LOADERS: dict[Arch, str] = {"aarch64": "ld-linux-aarch64.so.1", "x86_64": "ld-linux-x86-64.so.2"}
Glibc = tuple[int, int]
_LEGACY_TAGS = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
PYTHON_MINORS = range(10, 16)
LOCKED_MINORS = range(10, 15)  # those that the toolchain's lock has for both architectures
_FIRST_FREE_THREADED_MINOR = 13


def arch_named(name: str) -> Arch | None:
    return _ARCH_NAMES.get(name.strip().lower().replace("-", "_"))


def parse_arch(name: str) -> Arch:
    if arch := arch_named(name):
        return arch
    raise SettingsError(
        f"unknown architecture {name!r}", fix="use aarch64 (also arm64, sbsa) or x86_64 (also amd64)"
    )


def host_arch() -> Arch:
    return parse_arch(platform.machine())


def split_tag(tag: str) -> tuple[Glibc, str] | None:
    """A manylinux tag's glibc version and architecture; the architecture is empty if the tag has none."""
    match = re.fullmatch(r"manylinux_(\d+)_(\d+)(?:_(\w+))?", tag)
    if match:
        return (int(match[1]), int(match[2])), match[3] or ""
    legacy, _, machine = tag.partition("_")
    return (_LEGACY_TAGS[legacy], machine) if legacy in _LEGACY_TAGS else None


def promised_glibc(tags: Iterable[str]) -> Glibc | None:
    """The oldest glibc that any of these platform tags admits; None if none is a manylinux tag."""
    return min((parts[0] for parts in map(split_tag, tags) if parts), default=None)


@dataclass(frozen=True, order=True)
class PythonVersion:
    """A CPython 3 feature release."""

    minor: int
    free_threaded: bool = False

    @classmethod
    def running(cls) -> "PythonVersion":
        return cls(sys.version_info.minor, bool(sysconfig.get_config_var("Py_GIL_DISABLED")))

    @classmethod
    def parse(cls, text: str) -> "PythonVersion":
        match = re.fullmatch(r"(?:cp|py|python)?3\.?(\d{1,2})(?:\.\d+)?(t?)", text.strip().lower())
        if match and (version := cls(int(match[1]), bool(match[2]))) in known_pythons():
            return version
        known = ", ".join(map(str, known_pythons()))
        raise SettingsError(f"unknown Python version {text!r}", fix=f"use one of {known}")

    @property
    def release(self) -> str:
        return f"3.{self.minor}"

    @property
    def interpreter_tag(self) -> str:
        return f"cp3{self.minor}"

    @property
    def abi_tag(self) -> str:
        return f"{self.interpreter_tag}t" if self.free_threaded else self.interpreter_tag

    def __str__(self) -> str:
        return f"{self.release}t" if self.free_threaded else self.release


def known_pythons() -> list[PythonVersion]:
    free_threaded = [PythonVersion(m, True) for m in PYTHON_MINORS if m >= _FIRST_FREE_THREADED_MINOR]
    return [*map(PythonVersion, PYTHON_MINORS), *free_threaded]
