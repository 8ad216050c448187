"""Find the GitHub repository that this tool was installed from. It has no fixed home, so a workflow must name one."""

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
_GITHUB_URL = re.compile(rf"(?:[\w+]+://)?(?:[^/]*@)?github\.com[:/]({_REPOSITORY})(?:\.git)?/?", re.ASCII)


@dataclass(frozen=True)
class ToolOrigin:
    """The repository on GitHub, and the tag or commit in it, that a workflow takes this tool from."""

    repository: str
    ref: str

    @classmethod
    def parse(cls, text: str) -> "ToolOrigin":
        """Parse the OWNER/NAME@REF of `--uses`."""
        if match := re.fullmatch(f"({_REPOSITORY})@({_REF})", text.strip(), re.ASCII):
            return cls(match[1], match[2])
        raise SettingsError(
            f"--uses: {text!r} is not OWNER/NAME@REF",
            fix="name tms-wheelkit's repository on GitHub, and a tag or commit in it",
        )


def installed_origin() -> ToolOrigin | None:
    """Return the GitHub repository and commit that this tool was installed from, or None if it came from elsewhere."""
    try:
        direct_url = metadata.distribution("tms-wheelkit").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    return origin_of(direct_url) if direct_url else None


def origin_of(direct_url: str) -> ToolOrigin | None:
    """Return the GitHub origin in the text of a direct_url.json, which may name a git URL or a clone's directory."""
    record = json.loads(direct_url)
    url = record["url"]
    if "vcs_info" in record:
        return _github_origin(url, record["vcs_info"].get("commit_id", ""))
    if "dir_info" not in record or not shutil.which("git"):
        return None
    clone = Path(url2pathname(urlsplit(url).path))
    if not (clone / ".git").exists():
        return None
    remote = process.capture(["git", "-C", clone, "config", "remote.origin.url"])
    # HEAD itself may never have been pushed, so take the last commit that the remote has too.
    commit = process.capture(["git", "-C", clone, "merge-base", "HEAD", "origin/HEAD"])
    return _github_origin(remote.stdout.strip(), commit.stdout.strip())


def _github_origin(url: str, commit: str) -> ToolOrigin | None:
    """Return the origin for a git URL and a commit, or None if the URL is not on GitHub or the commit is unusable."""
    match = _GITHUB_URL.fullmatch(url)
    if not match or not re.fullmatch(_REF, commit, re.ASCII):
        return None
    return ToolOrigin(match[1], commit)
