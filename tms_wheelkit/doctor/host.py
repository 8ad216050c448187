"""Read the variables and files of the machine that is examined, and run its programs, without ever failing."""

import mmap
import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tms_wheelkit import process
from tms_wheelkit.elf.image import MAGIC, ElfImage, FileSource, MalformedFileError
from tms_wheelkit.errors import ToolError

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Host:
    """The machine that is examined. Tests give it other variables and another root directory."""

    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    root: Path = Path("/")  # where /usr, /opt, /proc and /sys are looked for
    arch: str = field(default_factory=platform.machine)
    page_size: int = mmap.PAGESIZE

    def search_path(self, variable: str) -> list[Path]:
        """Return the directories in a variable such as PATH."""
        return [Path(entry) for entry in self.environ.get(variable, "").split(os.pathsep) if entry]

    def shell_words(self, variable: str) -> list[str]:
        """Return the value of an environment variable such as CXX or CFLAGS, split as a shell would split it."""
        value = self.environ.get(variable, "")
        try:
            return shlex.split(value)
        except ValueError:
            return value.split()

    def which(self, name: str) -> Path | None:
        """Return the program of this name on the machine's PATH, if there is one."""
        found = shutil.which(name, path=self.environ.get("PATH", ""))
        return Path(found) if found else None

    def run(self, *command: str | Path) -> tuple[bool, str]:
        """Run a program, and return whether it succeeded, with its output or else the first line of its error.

        This never raises, since a broken program is something for doctor to report.
        """
        try:
            done = process.capture(command, env={**self.environ, "LC_ALL": "C"}, timeout=_TIMEOUT_SECONDS)
        except ToolError as error:
            return False, error.message
        except OSError as error:
            return False, error.strerror or str(error)
        if done.returncode:
            lines = (done.stderr or done.stdout).strip().splitlines()
            return False, lines[0] if lines else f"exit status {done.returncode}"
        return True, done.stdout


def exists(path: Path) -> bool:
    """Return whether a path exists. Unlike Path.exists, return False if permission is denied."""
    return os.path.exists(path)  # noqa: PTH110


def real_path(path: Path) -> Path:
    """Return a path with its links resolved. Unlike Path.resolve, do not raise for a loop of links."""
    return Path(os.path.realpath(path))


def glob_existing(folder: Path, pattern: str) -> list[Path]:
    """Return the sorted paths that match a pattern, without broken links. An unreadable directory has none."""
    try:
        return sorted(path for path in folder.glob(pattern) if exists(path))
    except OSError:
        return []


def read_or_empty(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


class LoadRequirements(NamedTuple):
    """What an ELF file needs of a machine in order to load."""

    arch: str
    largest_page_size: int


def load_requirements(path: Path) -> LoadRequirements | None:
    """Return the architecture and page size that a file needs, or None if it is not a readable ELF file."""
    with suppress(OSError, MalformedFileError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            image = ElfImage(FileSource(file))
            # A segment can be mapped only if its address and its offset differ by a whole number of pages.
            shifts = [abs(load.address - load.offset) for load in image.loads]
            alignments = [shift & -shift for shift in shifts if shift]  # the lowest bit that is set
            return LoadRequirements(image.machine, min(alignments, default=1 << 30))
    return None
