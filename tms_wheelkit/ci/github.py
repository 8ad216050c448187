"""The releases and the Pages site of the repository that a job runs in, through `gh` and git."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from tms_wheelkit import process
from tms_wheelkit.errors import SettingsError

PAGES_BRANCH = "gh-pages"
_CHECK_ACCESS = "check that the step has GH_TOKEN in its env and the job its permissions, and run it again"
_BOT = ("user.name=github-actions[bot]", "user.email=41898282+github-actions[bot]@users.noreply.github.com")
_LOGIN = ("credential.helper=", "credential.helper=!gh auth git-credential")


class Release(NamedTuple):
    tag: str
    is_draft: bool
    assets: dict[str, str]  # those that arrived whole, each with its SHA-256 if GitHub has one


def pushed_tag() -> str | None:
    return os.environ["GITHUB_REF_NAME"] if os.environ.get("GITHUB_REF_TYPE") == "tag" else None


def releases() -> list[Release]:
    listed = _gh("api", "--paginate", "--jq=.[]", "repos/{owner}/{repo}/releases?per_page=100")
    return [
        Release(
            release["tag_name"],
            release["draft"],
            {
                asset["name"]: (asset.get("digest") or "").removeprefix("sha256:")
                for asset in release["assets"]
                if asset["state"] == "uploaded"
            },
        )
        for release in map(json.loads, filter(None, listed.split("\n")))
    ]


def release_of(tag: str) -> Release | None:
    """A draft may have the tag of a published release."""
    found = [release for release in releases() if release.tag == tag]
    return min(found, key=lambda release: release.is_draft, default=None)


def create_draft(tag: str, *, is_prerelease: bool) -> None:
    kind = f"--prerelease={str(is_prerelease).lower()}"
    _gh("release", "create", "--draft", "--verify-tag", "--generate-notes", kind, "--", tag)


def publish_draft(tag: str) -> None:
    _gh("release", "edit", "--draft=false", "--", tag)


def upload(tag: str, file: Path) -> None:
    """In place of what a broken upload left under the same name."""
    _gh("release", "upload", "--clobber", "--", tag, str(file.absolute()))


def download(tag: str, names: Iterable[str], folder: Path) -> None:
    _gh("release", "download", *(f"--pattern={name}" for name in names), f"--dir={folder}", "--", tag)


def assets_url(tag: str) -> str:
    return f"{_repository_url()}/releases/download/{quote(tag)}/"


def check_out_pages(folder: Path) -> None:
    """The branch as it is, or the start of one."""
    folder.mkdir()
    _git(folder, "init", "--quiet")
    branch = f"refs/heads/{PAGES_BRANCH}"
    if _git(folder, "ls-remote", f"{_repository_url()}.git", branch):
        _git(folder, "fetch", "--quiet", "--depth=1", f"{_repository_url()}.git", branch)
        _git(folder, "checkout", "--quiet", "FETCH_HEAD")
    else:
        (folder / ".nojekyll").touch()


def push_pages(folder: Path, message: str) -> None:
    _git(folder, "add", "--force", "--all")
    if _git(folder, "status", "--porcelain"):
        _git(folder, "commit", "--quiet", f"--message={message}")
        _git(folder, "push", "--quiet", f"{_repository_url()}.git", f"HEAD:refs/heads/{PAGES_BRANCH}")


def deploy_pages() -> str:
    """Return the site's address. A push with a job's own token starts no deployment, so one is asked for."""
    path = "repos/{owner}/{repo}/pages"
    asked = process.capture(["gh", "api", path], env=_variables())
    site = {} if "HTTP 404" in asked.stderr else json.loads(_gh("api", path))
    if site.get("build_type") == "workflow" or site.get("source") != {"branch": PAGES_BRANCH, "path": "/"}:
        raise SettingsError(
            f"the wheels are released and the index is on the branch {PAGES_BRANCH}, but Pages does not publish it",
            fix=f"in the repository's settings, have Pages deploy from the root of {PAGES_BRANCH}; "
            "then run this job again",
        )
    _gh("api", "--method=POST", f"{path}/builds")
    return f"{site['html_url'].rstrip('/')}/"


def _repository_url() -> str:
    return f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}"


def _variables() -> dict[str, str]:
    return {**os.environ, "GH_REPO": os.environ["GITHUB_REPOSITORY"], "GIT_TERMINAL_PROMPT": "0"}


def _gh(*arguments: str) -> str:
    return process.run(["gh", *arguments], env=_variables(), fix=_CHECK_ACCESS)


def _git(folder: Path, *arguments: str) -> str:
    options = [word for setting in (*_BOT, *_LOGIN) for word in ("-c", setting)]
    return process.run(["git", *options, *arguments], cwd=folder, env=_variables(), fix=_CHECK_ACCESS)
