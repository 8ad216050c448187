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
    """Return the architecture for any of its names, such as arm64, or None for an unknown name."""
    return _ARCH_NAMES.get(name.strip().lower().replace("-", "_"))


def parse_arch(name: str) -> Arch:
    """Return the architecture that a user named. Raise SettingsError for an unknown name."""
    arch = arch_named(name)
    if arch:
        return arch
    raise SettingsError(
        f"unknown architecture {name!r}", fix="use aarch64 (also arm64, sbsa) or x86_64 (also amd64)"
    )


def host_arch() -> Arch:
    """Return this machine's architecture."""
    return parse_arch(platform.machine())


def parse_manylinux_tag(tag: str) -> tuple[Glibc, str] | None:
    """Return a manylinux tag's glibc version and architecture (empty if it has none). None for other tags."""
    match = re.fullmatch(r"manylinux_(\d+)_(\d+)(?:_(\w+))?", tag)
    if match:
        return (int(match[1]), int(match[2])), match[3] or ""
    legacy, _, machine = tag.partition("_")
    return (_LEGACY_TAGS[legacy], machine) if legacy in _LEGACY_TAGS else None


def promised_glibc(tags: Iterable[str]) -> Glibc | None:
    """Return the oldest glibc that any of these platform tags allows, or None if none is a manylinux tag."""
    manylinux_tags = filter(None, map(parse_manylinux_tag, tags))
    return min((glibc for glibc, _ in manylinux_tags), default=None)


@dataclass(frozen=True, order=True)
class PythonVersion:
    """A CPython 3 feature release, such as 3.12 or 3.14t."""

    minor: int
    free_threaded: bool = False

    @classmethod
    def running(cls) -> "PythonVersion":
        """Return the version of the Python that runs this code."""
        return cls(sys.version_info.minor, bool(sysconfig.get_config_var("Py_GIL_DISABLED")))

    @classmethod
    def parse(cls, text: str) -> "PythonVersion":
        """Parse text such as 3.12, 3.12.4, cp312 or 3.14t. Raise SettingsError for an unknown version."""
        match = re.fullmatch(r"(?:cp|py|python)?3\.?(\d{1,2})(?:\.\d+)?(t?)", text.strip().lower())
        if match:
            version = cls(int(match[1]), free_threaded=bool(match[2]))
            if version in known_pythons():
                return version
        known = ", ".join(map(str, known_pythons()))
        raise SettingsError(f"unknown Python version {text!r}", fix=f"use one of {known}")

    @property
    def release(self) -> str:
        """The version without the free-threading mark, such as 3.14."""
        return f"3.{self.minor}"

    @property
    def interpreter_tag(self) -> str:
        """The Python tag of a wheel, such as cp314."""
        return f"cp3{self.minor}"

    @property
    def abi_tag(self) -> str:
        """The ABI tag of a wheel, such as cp314 or cp314t."""
        return f"{self.interpreter_tag}t" if self.free_threaded else self.interpreter_tag

    def __str__(self) -> str:
        return f"{self.release}t" if self.free_threaded else self.release


def known_pythons() -> list[PythonVersion]:
    """Return all the Python versions that the tool supports, with the free-threaded ones last."""
    versions = [PythonVersion(minor) for minor in PYTHON_MINORS]
    for minor in PYTHON_MINORS:
        if minor >= _FIRST_FREE_THREADED_MINOR:
            versions.append(PythonVersion(minor, free_threaded=True))
    return versions
