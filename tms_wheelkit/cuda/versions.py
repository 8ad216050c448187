"""CUDA versions: parsing them, which of them can be built with, and which driver each needs."""

import re
from dataclasses import dataclass

from tms_wheelkit.errors import SettingsError

KNOWN_VERSIONS = "12.8, 12.9 or a 13.x release such as 13.0"
# The oldest driver branch that runs each CUDA major.
LOWEST_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True)
class CudaVersion:
    """A CUDA release, such as 13.0."""

    major: int
    minor: int
    patch: int | None = None

    @classmethod
    def parse(cls, text: str) -> "CudaVersion":
        """Parse 13.0, 13.0.2 or cu130. A bare major means its oldest supported minor, which most drivers run."""
        word = text.strip().lower()
        tag = re.fullmatch(r"cu(\d\d)(\d{1,2})", word)
        if tag:
            return cls(int(tag[1]), int(tag[2]))
        match = re.fullmatch(r"(?:cuda|cu)?[- ]?(\d\d)(?:\.(\d{1,2})(?:\.(\d{1,3}))?)?", word)
        if not match:
            raise SettingsError(f"unknown CUDA version {text!r}", fix=f"use {KNOWN_VERSIONS}")
        major = int(match[1])
        oldest_minor = OLDEST_BUILDABLE.minor if major == OLDEST_BUILDABLE.major else 0
        minor = int(match[2]) if match[2] else oldest_minor
        patch = int(match[3]) if match[3] else None
        return cls(major, minor, patch)

    @property
    def release(self) -> tuple[int, int]:
        """The major and minor version, without the patch."""
        return (self.major, self.minor)

    @property
    def tag(self) -> str:
        """The version as wheel labels spell it, such as cu130."""
        return f"cu{self.major}{self.minor}"

    def __str__(self) -> str:
        if self.patch is None:
            return f"{self.major}.{self.minor}"
        return f"{self.major}.{self.minor}.{self.patch}"


OLDEST_BUILDABLE = CudaVersion(12, 8)
DEFAULT_CUDA = CudaVersion(13, 0)


def major_of_driver(version: str) -> int:
    """Return the newest CUDA major that a driver of this version runs."""
    branch = int(version.partition(".")[0])
    return max((major for major, lowest in LOWEST_DRIVER.items() if branch >= lowest), default=10)


def check_buildable(cuda: CudaVersion) -> None:
    """Raise SettingsError if this CUDA version is too old to build with."""
    if cuda.release < OLDEST_BUILDABLE.release:
        raise SettingsError(f"cannot build with CUDA {cuda}", fix=f"use {KNOWN_VERSIONS}")
