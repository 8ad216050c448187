"""The machine under examination: its files, its variables and its programs."""

import mmap
import os
import platform
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.elf.image import MAGIC, FileSource, Image, MalformedError
from tms_wheelkit.errors import ToolError

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Host:
    environ: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    root: Path = Path("/")  # where /usr, /opt, /proc and /sys are looked for
    arch: str = field(default_factory=platform.machine)
    page_size: int = mmap.PAGESIZE

    def folders(self, variable: str) -> list[Path]:
        return [Path(entry) for entry in self.environ.get(variable, "").split(os.pathsep) if entry]

    def words(self, variable: str) -> list[str]:
        """A variable that holds a command or flags, split as a shell would."""
        value = self.environ.get(variable, "")
        try:
            return shlex.split(value)
        except ValueError:
            return value.split()

    def which(self, name: str) -> Path | None:
        found = shutil.which(name, path=self.environ.get("PATH", ""))
        return Path(found) if found else None

    def ask(self, *command: str | Path) -> tuple[bool, str]:
        """Whether a program succeeded, and what it said. A broken one is a finding, never our failure."""
        try:
            done = process.capture(command, env={**self.environ, "LC_ALL": "C"}, timeout=_ANSWER_SECONDS)
        except ToolError as error:
            return False, error.message
        except OSError as error:
            return False, error.strerror or str(error)
        if done.returncode:
            said = (done.stderr or done.stdout).strip().splitlines()
            return False, said[0] if said else f"exit status {done.returncode}"
        return True, done.stdout


def exists(path: Path) -> bool:
    """Unlike Path.exists, false where we may not look."""
    return os.path.exists(path)  # noqa: PTH110


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def matching(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in folder.glob(pattern) if exists(path))
    return []


def text_of(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "replace")
    return ""


def load_needs(path: Path) -> tuple[str, int] | None:
    """A library's architecture, and the largest page size that its segments allow. None if it is no ELF."""
    with suppress(OSError, MalformedError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            image = Image(FileSource(file))
            shifts = [abs(load.address - load.offset) for load in image.loads]
            return image.machine, min((shift & -shift for shift in shifts if shift), default=1 << 30)
    return None
