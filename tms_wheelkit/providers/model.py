"""What a wheel's requirements would install."""

from dataclasses import dataclass
from typing import Literal

from packaging.requirements import Requirement
from packaging.utils import NormalizedName
from packaging.version import Version

from tms_wheelkit.platforms import Arch, PythonVersion


@dataclass(frozen=True)
class Platform:
    """The machine that an installer would run on. Markers and tags are judged for it, never for the host."""

    arch: Arch
    python: PythonVersion
    glibc: tuple[int, int] | None = None  # None admits every manylinux tag


@dataclass(frozen=True, kw_only=True)
class Provider:
    """One distribution that the installer would pick."""

    name: NormalizedName
    version: Version
    filename: str
    requires: tuple[Requirement, ...]  # those in force: markers and extras already judged
    required_by: tuple[NormalizedName, ...]  # empty where only the wheel itself asks for it
    libraries: frozenset[str]  # installed paths, from site-packages, of its files named *.so or *.so.*


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Why a requirement gave no provider.

    unavailable: the index has nothing for this platform that fits. placeholder: it has only a stand-in
    that holds no library. source-only: only an sdist fits, so its files are unknown. conflict: no set of
    versions satisfies all. unknown: it could not be looked up (offline, or a URL requirement).
    """

    kind: Literal["unavailable", "placeholder", "source-only", "conflict", "unknown"]
    name: NormalizedName
    requirement: str
    required_by: NormalizedName | None
    detail: str  # a clause for the user, such as "its wheels are for x86_64 only"
    installs: bool = False  # a placeholder that does install, by fetching the real wheel from elsewhere


@dataclass(frozen=True)
class Providers:
    """Everything that could be resolved; one bad requirement does not hide the others."""

    installed: tuple[Provider, ...] = ()
    problems: tuple[Problem, ...] = ()
