"""Which GitHub repository this tool came from. It has no fixed home, so a workflow must be told."""

import json
import re
import shutil
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from tms_wheelkit import process
from tms_wheelkit.errors import SettingsError

_REPOSITORY = r"[A-Za-z0-9][\w-]*/[\w.-]+?"
_REF = r"\w[\w./+-]*"


@dataclass(frozen=True)
class Origin:
    repository: str
    ref: str

    @classmethod
    def parse(cls, text: str) -> "Origin":
        if match := re.fullmatch(f"({_REPOSITORY})@({_REF})", text.strip(), re.ASCII):
            return cls(match[1], match[2])
        raise SettingsError(
            f"--uses: {text!r} is not OWNER/NAME@REF",
            fix="name tms-wheelkit's repository on GitHub, and a tag or commit in it",
        )


def installed_origin() -> Origin | None:
    try:
        record = metadata.distribution("tms-wheelkit").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    return origin_of(record) if record else None


def origin_of(direct_url: str) -> Origin | None:
    """From an installer's direct_url.json: a git URL, or a directory that is a clone."""
    record = json.loads(direct_url)
    url = record["url"]
    if "vcs_info" in record:
        return _on_github(url, record["vcs_info"].get("commit_id", ""))
    if "dir_info" not in record or not shutil.which("git"):
        return None
    clone = Path(url2pathname(urlsplit(url).path))
    if not (clone / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return process.capture(["git", "-C", clone, *arguments]).stdout.strip()

    # Not HEAD itself, which GitHub may never have seen.
    return _on_github(git("config", "remote.origin.url"), git("merge-base", "HEAD", "origin/HEAD"))


def _on_github(url: str, commit: str) -> Origin | None:
    match = re.fullmatch(
        rf"(?:[\w+]+://)?(?:[^/]*@)?github\.com[:/]({_REPOSITORY})(?:\.git)?/?", url, re.ASCII
    )
    return Origin(match[1], commit) if match and re.fullmatch(_REF, commit, re.ASCII) else None
