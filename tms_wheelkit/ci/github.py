"""Read and change the releases and the Pages site of the repository that a job runs in, through `gh` and git."""

import email
import itertools
import json
import os
import time
from collections.abc import Container, Iterable
from email.message import Message
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from tms_wheelkit import process, progress
from tms_wheelkit.errors import InputError, SettingsError, ToolError

PAGES_BRANCH = "gh-pages"
SITE_FOLDER = "whl"  # the index is not at the top of the branch, which may hold the project's manual
PAGES_SETUP_FIX = (
    f"in the repository's settings, have Pages deploy from the root of {PAGES_BRANCH}. To start that branch, run "
    f"git push origin $(git commit-tree -m Pages $(git mktree < /dev/null)):refs/heads/{PAGES_BRANCH}"
)
_CHECK_ACCESS = "check that the step has GH_TOKEN in its env and the job its permissions, and run it again"
_GIT_CONFIG = (
    "user.name=github-actions[bot]",
    "user.email=41898282+github-actions[bot]@users.noreply.github.com",
    "credential.helper=",
    "credential.helper=!gh auth git-credential",
)
_REPOSITORY = "repos/{owner}/{repo}"  # gh fills these in
_FIND_DRAFT = """query($owner: String!, $name: String!, $tagName: String!) {
  repository(owner: $owner, name: $name) { release(tagName: $tagName) { databaseId } }
}"""
_PAGE_SIZE = 100
_MOST_ASSETS = 1000
_RETRIES = 6
_SERVER_ERRORS = (500, 502, 503, 504)


class GitHubRelease(NamedTuple):
    """A release on GitHub, or a draft of one."""

    tag: str
    url: str  # in the API; a new draft cannot be found by its tag at once
    upload_url: str
    is_draft: bool
    is_immutable: bool
    assets: dict[str, str]  # the files that were uploaded whole, each with its SHA-256 if GitHub has one
    asset_urls: dict[str, str]  # the API's URL of each file, including those that a failed upload left

    @classmethod
    def from_json(cls, release: dict[str, Any]) -> "GitHubRelease":
        """Return the release that an answer of the API describes."""
        whole = [asset for asset in release["assets"] if asset["state"] == "uploaded"]
        return cls(
            tag=release["tag_name"],
            url=release["url"],
            upload_url=release["upload_url"].partition("{")[0],
            is_draft=release["draft"],
            is_immutable=release.get("immutable", False),
            assets={asset["name"]: (asset.get("digest") or "").removeprefix("sha256:") for asset in whole},
            asset_urls={asset["name"]: asset["url"] for asset in release["assets"]},
        )


def pushed_tag() -> str | None:
    """Return the tag that the job runs on, or None for a branch or a pull request."""
    return os.environ["GITHUB_REF_NAME"] if os.environ.get("GITHUB_REF_TYPE") == "tag" else None


def releases() -> list[GitHubRelease]:
    """Return all of the repository's releases."""
    found: list[GitHubRelease] = []
    for number in itertools.count(1):
        page = _call_api("GET", f"{_REPOSITORY}/releases?per_page={_PAGE_SIZE}&page={number}")
        found += map(GitHubRelease.from_json, page)
        if len(page) < _PAGE_SIZE:
            break
    return found


def published_release(tag: str) -> GitHubRelease | None:
    """Return a tag's release, or None if it has none or only a draft."""
    release = _call_api("GET", f"{_REPOSITORY}/releases/tags/{quote(tag, safe='')}", none_on=[404])
    return GitHubRelease.from_json(release) if release else None


def draft_release(tag: str) -> GitHubRelease | None:
    """Return a tag's release even if it is a draft, which only GraphQL can find by its tag."""
    fields = ("-F=owner={owner}", "-F=name={repo}", f"-f=tagName={tag}", f"-f=query={_FIND_DRAFT}")
    found = _call_api("POST", "graphql", *fields)["data"]["repository"]["release"]
    if not found:
        return None
    return GitHubRelease.from_json(_call_api("GET", f"{_REPOSITORY}/releases/{found['databaseId']}"))


def check_has_room(release: GitHubRelease, wheel_count: int) -> None:
    """Refuse a release that cannot take this many more wheels, each with its metadata file."""
    if not wheel_count:
        return
    if release.is_immutable:
        reason = "is published and immutable"
    elif len(release.assets) + 2 * wheel_count > _MOST_ASSETS:
        reason = f"would have over {_MOST_ASSETS} files"
    else:
        return
    new_tag = f"{release.tag.partition('+')[0]}+{time.strftime('%Y%m%d%H%M')}"
    raise SettingsError(
        f"the release {release.tag} {reason}, so it takes no more wheels",
        fix=f"push another tag for them, such as {new_tag}",
    )


def create_draft(tag: str, *, is_prerelease: bool) -> GitHubRelease:
    """Create a draft release for a tag, and return it."""
    # Fail if the tag has been deleted, since GitHub would otherwise create it again.
    _call_api("GET", f"{_REPOSITORY}/git/ref/tags/{quote(tag)}")
    fields = (
        f"-f=tag_name={tag}",
        "-F=draft=true",
        "-F=generate_release_notes=true",
        f"-F=prerelease={json.dumps(is_prerelease)}",
    )
    return GitHubRelease.from_json(_call_api("POST", f"{_REPOSITORY}/releases", *fields))


def publish_draft(release: GitHubRelease) -> None:
    """Turn a draft into a published release."""
    # With "legacy", more wheels for an old version do not become the latest release.
    fields = (f"-f=tag_name={release.tag}", "-F=draft=false", "-f=make_latest=legacy")
    _call_api("PATCH", release.url, *fields, retry_on=[404])


def upload(release: GitHubRelease, file: Path) -> None:
    """Upload a file to a release, replacing any that has its name."""
    if file.name in release.asset_urls:
        _call_api("DELETE", release.asset_urls[file.name])
    content = ("--header=Content-Type: application/octet-stream", f"--input={file.absolute()}")
    asset = _call_api("POST", f"{release.upload_url}?name={quote(file.name)}", *content, retry_on=[404])
    if asset["name"] != file.name:
        raise InputError(
            f"after the upload, the release {release.tag} has no file named {file.name}",
            fix="GitHub renames a file with a special character, such as an epoch's; choose another version",
        )


def download(release: GitHubRelease, names: Iterable[str], folder: Path) -> None:
    """Download these files of a release into `folder`, trying a second time if that fails."""
    patterns = [f"--pattern={name}" for name in names]
    command = ["gh", "release", "download", "--clobber", *patterns, f"--dir={folder}", "--", release.tag]
    if process.capture(command, env=_environment()).returncode:
        _call_api("GET", release.url)  # this waits, if the cause was a rate limit
        process.run(command, env=_environment(), fix=_CHECK_ACCESS)


def assets_url(tag: str) -> str:
    """Return the public URL of the directory that holds a release's files."""
    return f"{_repository_url()}/releases/download/{quote(tag)}/"


def check_out_site(folder: Path) -> Path:
    """Check out the Pages branch in an empty directory, or start a new one. Return the index's directory in it."""
    _git(folder, "init", "--quiet")
    remote = f"{_repository_url()}.git"
    branch = f"refs/heads/{PAGES_BRANCH}"
    if _git(folder, "ls-remote", remote, branch):
        _git(folder, "fetch", "--quiet", "--depth=1", remote, branch)
        _git(folder, "checkout", "--quiet", "FETCH_HEAD")
    if not _git(folder, "ls-files"):
        (folder / ".nojekyll").touch()
    return folder / SITE_FOLDER


def push_pages(folder: Path, message: str) -> None:
    """Commit any changes in a checkout of the Pages branch, and push them."""
    _git(folder, "add", "--force", "--all")
    if _git(folder, "status", "--porcelain"):
        _git(folder, "commit", "--quiet", f"--message={message}")
        _git(folder, "push", "--quiet", f"{_repository_url()}.git", f"HEAD:refs/heads/{PAGES_BRANCH}")


def check_can_host_an_index() -> None:
    """Refuse a repository that is private or has no suitable Pages site. This needs only permission to read."""
    repository = _call_api("GET", _REPOSITORY)
    if repository["private"]:
        raise SettingsError(
            "the repository is private, so pip could not fetch the wheels of its releases",
            fix="make it public, or write a site with tms-wheelkit index and host it yourself",
        )
    if not repository["has_pages"]:
        _check_pages_source({})
    elif pages := _call_api("GET", f"{_REPOSITORY}/pages", none_on=[403, 404]):
        _check_pages_source(pages)


def deploy_pages() -> str:
    """Start a deployment of Pages, which a push with a job's own token does not do. Return the index's address."""
    pages = _call_api("GET", f"{_REPOSITORY}/pages", none_on=[404]) or {}
    _check_pages_source(pages)
    _call_api("POST", f"{_REPOSITORY}/pages/builds", retry_on=_SERVER_ERRORS)
    return f"{pages['html_url'].rstrip('/')}/{SITE_FOLDER}/"


def _check_pages_source(pages: dict[str, Any]) -> None:
    """Check that a repository's Pages settings deploy from the top of the Pages branch."""
    if pages.get("build_type") == "workflow" or pages.get("source") != {"branch": PAGES_BRANCH, "path": "/"}:
        raise SettingsError(
            f"Pages does not publish the branch {PAGES_BRANCH}, which holds the index",
            fix=PAGES_SETUP_FIX,
        )


def _call_api(
    method: str, path: str, *options: str, none_on: Container[int] = (), retry_on: Container[int] = ()
) -> Any:
    """Call GitHub's API with `gh api`, and return the parsed answer, or None for an HTTP status in `none_on`.

    Wait and try again after a rate limit, a status in `retry_on`, or a server error on a GET.
    """
    command = ["gh", "api", "--include", f"--method={method}", *options, path]
    for retry in range(_RETRIES + 1):
        done = process.capture(command, env=_environment())
        head, _, body = done.stdout.partition("\n\n")
        if not done.returncode:
            return json.loads(body.strip() or "null")
        status_line, _, headers = head.partition("\n")
        status = int(status_line.split()[1]) if status_line.startswith("HTTP/") else 0
        pause = _rate_limit_pause(status, email.message_from_string(headers), retry)
        if not pause and status in none_on:
            return None
        if status in retry_on or (method == "GET" and status in _SERVER_ERRORS):
            pause = 2**retry
        if not pause or retry == _RETRIES:
            break
        progress.step(f"GitHub answers HTTP {status}: asking again in {pause:.0f} s")
        time.sleep(pause)
    is_denied = status in (0, 401, 403) and not pause
    raise ToolError(
        f"{method} {path} failed: {' '.join(done.stderr.split())}",
        fix=_CHECK_ACCESS if is_denied else "run the job again: it goes on from here",
    )


def _rate_limit_pause(status: int, headers: Message, retry: int) -> float:
    """Return the seconds to wait after a rate limit, or 0 if the answer is not a rate limit."""
    if status not in (403, 429):
        return 0
    if headers["Retry-After"]:
        return max(float(headers["Retry-After"]), 1)
    if headers["X-RateLimit-Remaining"] == "0":
        return max(float(headers["X-RateLimit-Reset"]) - time.time(), 0) + 1
    if status == 403 and "X-Accepted-GitHub-Permissions" in headers:
        return 0  # the token lacks a permission
    return 60 << retry  # a secondary rate limit may have no header


def _repository_url() -> str:
    """Return the web address of the job's repository."""
    return f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}"


def _environment() -> dict[str, str]:
    """Return the environment for gh and git, which names the repository and forbids prompts."""
    return {**os.environ, "GH_REPO": os.environ["GITHUB_REPOSITORY"], "GIT_TERMINAL_PROMPT": "0"}


def _git(folder: Path, *arguments: str) -> str:
    """Run git in `folder` as the Actions bot, logged in through gh, and return its output."""
    command = ["git"]
    for setting in _GIT_CONFIG:
        command += ["-c", setting]
    return process.run([*command, *arguments], cwd=folder, env=_environment(), fix=_CHECK_ACCESS)
