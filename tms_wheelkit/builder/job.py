"""A job, which is one target to build for, and the wheel and the log that come of it."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import cache
from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.settings.placeholders import fill_placeholders, placeholder_values

MANYLINUX_POLICY = "manylinux_2_28"  # of the toolchain, and of the default image
_LOGS_KEPT = 200
# The heading of the last part of a build's log, which the diagnosis does not read.
COMMANDS_HEADING = "The commands as the compilers got them, from our driver:\n"


@dataclass(frozen=True)
class Job:
    """One combination of architecture, CUDA, Python and torch to build for."""

    arch: Arch
    cuda: CudaVersion
    python: PythonVersion
    torch: str | None = None  # as --torch names it

    @property
    def placeholders(self) -> dict[str, str]:
        """The values of placeholders such as {arch} and {cuda} for this job."""
        return placeholder_values(self.arch, self.cuda, self.python, self.torch)

    def fill_placeholders(self, text: str) -> str:
        """Return the text with this job's placeholders filled in."""
        return fill_placeholders(text, self.placeholders)

    def fill_values(self, table: Mapping[str, str]) -> dict[str, str]:
        """Return the table with this job's placeholders filled in, in its values."""
        return {name: self.fill_placeholders(value) for name, value in table.items()}

    def __str__(self) -> str:
        text = f"{self.arch}, CUDA {self.cuda}, Python {self.python}"
        return f"{text}, torch {self.torch}" if self.torch else text


@dataclass(frozen=True, kw_only=True)
class RawWheel:
    """A wheel as the project's build left it, before repair, with the facts about its build."""

    path: Path
    gpus: tuple[GpuTarget, ...]  # what the compiler was told to target
    lib_dirs: tuple[Path, ...] = ()  # where repair finds the libraries that pip cannot provide
    built_against: tuple[str, ...] = ()  # pins of the build requirements, such as "torch==2.11.0"
    tools: tuple[tuple[str, str], ...] = ()  # names and versions: gcc, nvcc, cuda, python, and any image
    source_sha256: str = ""  # of the sdist, or of the names and contents of the files that were built
    commit: str = ""  # of a source that was fetched with git
    patches: tuple[tuple[str, str], ...] = ()  # names and hashes, in order
    date: int = 0  # for the wheel's members, in seconds: SOURCE_DATE_EPOCH, or else the source's own
    undeclared: tuple[str, ...] = ()  # the build requirements that were added for its setup.py's imports
    cuda_file: str | None = None  # a file that shows that the source has CUDA
    switches: tuple[str, ...] = ()  # the flags that were added because the project needs them
    fix_for_no_cuda: str = ""  # the fix to show if the wheel has no CUDA
    other_compilers: tuple[str, ...] = ()  # those that its binaries name, and that the driver does not wrap
    plat: str | None = None  # the manylinux policy that the compilers keep to, if they promise one

    @property
    def torch(self) -> str | None:
        """The version of torch that the wheel was built against, if any."""
        for pin in self.built_against:
            name, _, version = pin.partition("==")
            if name == TORCH:
                return version
        return None


class CompiledWheel(NamedTuple):
    """A raw wheel, and the job that it was built for."""

    job: Job
    wheel: RawWheel


def create_log(kind: str, project: str, job: Job) -> Path:
    """Create an empty log file in the cache, and remove the oldest logs if there are too many."""
    folder = cache.section("logs")
    # A log's name begins with its time, so the oldest sort first.
    for old in sorted(folder.glob("[0-9]*.log"))[:-_LOGS_KEPT]:
        old.unlink(missing_ok=True)
    when = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    name = re.sub(r"[^\w.-]+", "_", project, flags=re.ASCII)[:60]
    target = f"{job.arch}-{job.cuda.tag}-{job.python.abi_tag}"
    log = folder / f"{when}-{kind}-{name}-{target}-{os.urandom(2).hex()}.log"
    log.touch()
    return log
