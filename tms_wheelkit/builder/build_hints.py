"""Remember what a build found out by trial, so that a rebuild of the same inputs does not try again.

A hint only saves time. It is stored under a key of all that could change it, so a build would find it again.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tms_wheelkit import cache, urls
from tms_wheelkit.builder.source.copy import copy_root
from tms_wheelkit.builder.source.nvidia_packages import COMPILED_SUFFIX
from tms_wheelkit.files import atomic_write

# Variables that cannot change a hint: the shell's own, the compile cache's, and those in which a CI runner or a
# scheduler describes the current run.
_IRRELEVANT_VARIABLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|HOSTNAME|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|ImageVersion"
    r"|(CCACHE|GITHUB|ACTIONS|RUNNER|STATS|CI|GITLAB|SLURM|MEMORY_PRESSURE)_\w+|WHEELKIT_(INPUTS|HOST_PATHS)"
)
# A preprocessor directive, or Cython's import or include, with its continuation lines.
_DIRECTIVE = re.compile(rb"(?m)^[ \t]*(?:#|cdef extern|(?:from \S+ )?c?import |include ).*(?:\\\r?\n.*)*")


@dataclass
class BuildHints:
    """What earlier attempts found that the build needs."""

    # NVIDIA's packages that a failed attempt lacked.
    cuda_packages: list[str] = field(default_factory=list)
    # The requirements for the modules that a failed attempt could not import.
    imports: list[str] = field(default_factory=list)
    # What the build backend asked for in a container whose pip must not choose it.
    requested: list[str] = field(default_factory=list)
    # Whether the build runs programs that it compiled for the target, and so needs the emulator.
    runs_foreign_programs: bool = False
    # Whether a large file that builds share was written to, so that this build must have copies.
    needs_own_files: bool = False
    # The switches with which the build was seen to compile CUDA. None if that was never surveyed.
    switches: list[str] | None = None
    # The source's hash and the local label of the last wheel. The same wheel is not loaded again.
    last_built: str = ""


def inherited_variables() -> list[tuple[str, str]]:
    """Return the environment variables that could change a build or its test, with their secrets hidden."""
    return sorted(
        (name, urls.redacted(value))
        for name, value in os.environ.items()
        if not _IRRELEVANT_VARIABLE.fullmatch(name)
    )


def hints_file(copy: Path, file_hashes: Mapping[Path, str], options: object) -> Path:
    """Return the file that keeps what builds learned by trial with this source, options and environment.

    Of a compiled file only # directives and Cython imports count, so editing a kernel's body keeps the hints.
    """
    top = copy_root(copy)
    digest = hashlib.sha256(ascii((options, inherited_variables(), str(copy.relative_to(top)))).encode())
    for name, file_hash in file_hashes.items():
        digest.update(bytes(name) + b"\0")
        if COMPILED_SUFFIX.fullmatch(name.suffix) and not (top / name).is_symlink():
            digest.update(b"\n".join(_DIRECTIVE.findall((top / name).read_bytes())))
        else:
            digest.update(os.fsencode(file_hash))
    return cache.section("hints") / f"{digest.hexdigest()[:32]}.json"


def load(file: Path) -> BuildHints:
    """Read the hints, or return empty ones if the file is missing or damaged."""
    try:
        return BuildHints(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return BuildHints()


def save(file: Path, hints: BuildHints) -> None:
    """Write the hints. A failure is ignored, so that a full disk does not cost the wheel."""
    with suppress(OSError), atomic_write(file) as partial:
        partial.write_text(json.dumps(asdict(hints)))
