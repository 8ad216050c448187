"""Problems, and the commands that fix them. Each command runs as it is in bash, zsh and fish."""

import re
from collections.abc import Iterable
from pathlib import Path

from tms_wheelkit.cuda.versions import OLDEST_BUILDABLE, CudaVersion
from tms_wheelkit.report.model import Finding, Severity


def problem(check: str, severity: Severity, subject: object, message: str, fix: str) -> Finding:
    return Finding(check=check, severity=severity, subject=str(subject), message=message, fix=fix)


def quote(text: str | Path) -> str:
    """Quotes and backslashes go outside the quoting, since fish and sh read them differently inside."""
    if re.fullmatch(r"[\w/.:+,-][\w/.:+,=@-]*", str(text), re.ASCII):
        return str(text)
    parts = filter(None, re.split(r"(['\\])", str(text)))
    return "".join(f"\\{part}" if part in "'\\" else f"'{part}'" for part in parts) or "''"


def export(name: str, value: str | Path) -> str:
    return f"export {name}={quote(value)}"


def export_list(name: str, folders: Iterable[str | Path]) -> str:
    return export(name, ":".join(dict.fromkeys(map(str, folders))))


def first_on_path(*folders: Path) -> str:
    return f'{export_list("PATH", folders)}:"$PATH"'


def use_toolkit(home: Path) -> str:
    return f"{export('CUDA_HOME', home)}; {first_on_path(home / 'bin')}"


def provide_toolkit(version: CudaVersion | None) -> str:
    """`env`, for the nearest CUDA that it can provide."""
    release = max(version.release, OLDEST_BUILDABLE.release) if version else None
    flag = f" --cuda {release[0]}.{release[1]}" if release else ""
    return f'eval "$(tms-wheelkit env{flag})"'


def pip(python: Path, action: str, *arguments: str, with_uv: bool) -> str:
    """An environment that uv made has no pip."""
    words = " ".join(map(quote, arguments))
    if with_uv:
        return f"uv pip {action} --python {quote(python)} {words}"
    if action == "uninstall":
        action += " -y"
    return f"{quote(python)} -m pip {action} {words}"
