"""Write the shell commands that fix a machine's problems. Each one runs unchanged in bash, zsh and fish."""

import re
from collections.abc import Iterable
from pathlib import Path

from tms_wheelkit.cuda.versions import OLDEST_BUILDABLE, CudaVersion


def shell_quote(text: str | Path) -> str:
    """Quote text as one word for any of the three shells."""
    if re.fullmatch(r"[\w/.:+,-][\w/.:+,=@-]*", str(text), re.ASCII):
        return str(text)
    quoted = ""
    for part in re.split(r"(['\\])", str(text)):
        if part in ("'", "\\"):
            quoted += f"\\{part}"  # outside the quotes, since fish and sh read these differently inside
        elif part:
            quoted += f"'{part}'"
    return quoted or "''"


def export(name: str, value: str | Path) -> str:
    """Return the command that sets a variable."""
    return f"export {name}={shell_quote(value)}"


def export_search_path(name: str, folders: Iterable[str | Path]) -> str:
    """Return the command that sets a variable to a list of directories, without repeats."""
    return export(name, ":".join(dict.fromkeys(map(str, folders))))


def prepend_to_path(*folders: Path) -> str:
    """Return the command that puts directories at the start of PATH."""
    return f'{export_search_path("PATH", folders)}:"$PATH"'


def use_toolkit(home: Path) -> str:
    """Return the commands that make builds use the CUDA toolkit in `home`."""
    return f"{export('CUDA_HOME', home)}; {prepend_to_path(home / 'bin')}"


def provide_toolkit(version: CudaVersion | None) -> str:
    """Return the `tms-wheelkit env` command for this CUDA version, or for the oldest one that `env` has."""
    if not version:
        return 'eval "$(tms-wheelkit env)"'
    major, minor = max(version.release, OLDEST_BUILDABLE.release)
    return f'eval "$(tms-wheelkit env --cuda {major}.{minor})"'
