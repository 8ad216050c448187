"""The causes of findings, as data.

Code that acts on a finding reads its cause and never its message, so rewording a message cannot change a verdict.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LacksLibrary:
    """The loader's search does not find a library."""

    name: str
    preloader: str | None = None  # the package or file that may load it first


@dataclass(frozen=True)
class LacksSymbols:
    """A file needs symbols that none of the libraries it loads defines."""

    supplier: str | None = None  # the other package whose library should define them


@dataclass(frozen=True)
class NeedsOtherCuda:
    """A file needs a library of another CUDA major than the one that is installed."""

    library: str


@dataclass(frozen=True)
class OpensOtherCuda:
    """A file opens libraries of another CUDA major with dlopen. The file loads, but its first call fails."""

    libraries: tuple[str, ...]


@dataclass(frozen=True)
class OldDriver:
    """The driver is too old for the wheel's CUDA."""


@dataclass(frozen=True)
class LacksGpuCode:
    """A file has kernels with no code for a GPU."""

    sm: int  # the GPU's architecture, such as 90


@dataclass(frozen=True)
class BrokenImport:
    """A module of another package fails to import."""

    module: str


Cause = (
    LacksLibrary | LacksSymbols | NeedsOtherCuda | OpensOtherCuda | OldDriver | LacksGpuCode | BrokenImport
)
# The causes that predict that a file will not load. A real load can disprove them.
LoadFault = LacksLibrary | LacksSymbols | NeedsOtherCuda
