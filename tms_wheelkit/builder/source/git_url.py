"""Clone the source that a git+ URL names, without leaving its login in any file, command line or message."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tms_wheelkit import cache, process, progress, urls
from tms_wheelkit.builder.source import git
from tms_wheelkit.builder.source.copy import ProjectSource
from tms_wheelkit.errors import InputError, NetworkError

GIT_URL_FORM = "git+https://HOST/PATH@REF"
_SCHEMES = ("https", "http", "ssh", "git", "file")


@dataclass(frozen=True, repr=False)
class _GitUrl:
    """The parts of a git+ URL. It has no repr, which would show the login."""

    url: str  # with any login
    ref: str
    subdirectory: str

    @classmethod
    def parse(cls, text: str) -> "_GitUrl":
        """Parse what follows `git+`, as pip does.

        No error quotes the text, because a malformed login cannot be told from the rest.
        """
        urls.remember_secrets_in(text)
        try:
            parts = urlsplit(text)
            is_valid = parts.scheme in _SCHEMES and parts.port != 0 and text.isprintable()
            is_valid = is_valid and parts.path.startswith("/")  # or it would be taken for the host below
        except ValueError:
            is_valid = False
        if not is_valid or not parts.path.strip("/") or (parts.hostname or "").startswith("-"):
            raise InputError(
                "the git+ source is not a URL that git can fetch",
                fix=f"write it as {GIT_URL_FORM}, or with ssh:// or file://; percent-encode a password",
            )
        path, ref = parts.path, ""
        if "@" in path:
            path, _, quoted_ref = path.rpartition("@")
            ref = unquote(quoted_ref)
            if not re.fullmatch(r"\w[\w./+-]*", ref):
                raise InputError(
                    "what follows @ in the git+ source is not a branch, tag or commit",
                    fix=f"write it as {GIT_URL_FORM}, with %40 for an @ in the path",
                )
        url = f"{parts.scheme}://{parts.netloc}{path}"
        if parts.query:
            url += f"?{parts.query}"
        subdirectory = parse_qs(parts.fragment).get("subdirectory", [""])[0]
        return cls(url, ref, subdirectory)

    @property
    def is_local(self) -> bool:
        return self.url.startswith("file:")

    @property
    def origin(self) -> str:
        """The URL that the clone records, where a build can read it. It keeps only an ssh user, which is no secret."""
        if urlsplit(self.url).scheme in ("http", "https"):
            return urls.without_credentials(self.url)
        return self.url

    @property
    def folder_name(self) -> str:
        """A safe name for the clone's directory, from the last part of the URL."""
        name = urlsplit(self.url).path.removesuffix("/.git").rstrip("/").rpartition("/")[2]
        return re.sub(r"^\.+|\.git$|[^\w.+-]", "", name) or "source"

    def __str__(self) -> str:
        shown = urls.for_display(self.url)
        return f"{shown}@{self.ref}" if self.ref else shown


@dataclass(frozen=True, repr=False)
class _GitRunner:
    """Runs git in one directory. It has no repr, because `env` may hold a login."""

    env: dict[str, str]
    folder: Path | None = None

    def query(self, *arguments: str) -> str:
        """Return what git prints, or "" if it fails."""
        result = process.capture(["git", *arguments], cwd=self.folder, env=self.env)
        return "" if result.returncode else result.stdout.strip()

    def run(self, *arguments: str, fetching: str) -> None:
        """Run git. If it fails, raise an error that says what it was `fetching`."""
        result = process.capture(["git", *arguments], cwd=self.folder, env=self.env)
        if result.returncode:
            lines = result.stderr.strip().splitlines() or [f"exit {result.returncode}"]
            cause = next((line for line in lines if line.startswith(("fatal:", "error:"))), lines[-1])
            raise NetworkError(
                f"git cannot fetch {fetching}: {cause}",
                fix="check the URL, and that git clone works without a prompt",
            )

    def commit_of(self, revision: str) -> str:
        """Return the hash of a revision's commit, or "" if the repository has no such revision."""
        return self.query("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")


@contextmanager
def clone(address: str, *, offline: bool) -> Iterator[ProjectSource]:
    """Clone a repository and its submodules into a temporary directory. `address` is what follows `git+`."""
    repository = _GitUrl.parse(address)
    _check_may_fetch(repository, offline=offline)
    progress.step(f"Fetching {repository}")
    with cache.scratch("git") as scratch:
        top = scratch.resolve() / repository.folder_name
        top.mkdir()
        runner = _GitRunner(_git_variables(repository, offline=offline), top)
        # Fetch all commits and tags, which may decide the version, but only the files of the one that is built.
        options = ("--quiet", "--no-checkout", "--filter=blob:none", "--origin=origin")
        runner.run("clone", *options, "--", repository.origin, ".", fetching=str(repository))
        commit = _find_commit(repository, runner)
        runner.run("checkout", "--quiet", "--detach", commit, "--", fetching=str(repository))
        submodules = f"the submodules of {repository}"
        runner.run("submodule", "--quiet", "update", "--init", "--recursive", fetching=submodules)
        folder = find_subdirectory(top, repository.subdirectory, label=str(repository))
        yield ProjectSource(
            folder, fetched=f"{urls.for_display(repository.url)}@{commit[:12]}", commit=commit
        )


def check_reachable(url: str, *, offline: bool) -> None:
    """Check that a git+ URL can be cloned, without cloning it."""
    repository = _GitUrl.parse(url.removeprefix("git+"))
    _check_may_fetch(repository, offline=offline)
    runner = _GitRunner(_git_variables(repository, offline=offline))
    runner.run("ls-remote", "--", repository.origin, "HEAD", fetching=str(repository))


def find_subdirectory(top: Path, subdirectory: str, *, label: str) -> Path:
    """Return the directory that a URL's #subdirectory= names. It must exist, and lie inside `top`."""
    folder = (top / subdirectory).resolve()
    if not folder.is_relative_to(top) or not folder.is_dir():
        raise InputError(f"{label} has no directory {subdirectory}", fix="check #subdirectory=")
    return folder


def _check_may_fetch(repository: _GitUrl, *, offline: bool) -> None:
    """Check that --offline does not forbid fetching the repository."""
    if offline and not repository.is_local:
        raise NetworkError(
            f"--offline forbids fetching {repository}", fix="clone it yourself, and name the directory"
        )


def _find_commit(repository: _GitUrl, runner: _GitRunner) -> str:
    """Return the hash of the commit that the URL's ref names in a fresh clone."""
    ref = repository.ref or "HEAD"
    commit = runner.commit_of(ref) or runner.commit_of(f"refs/remotes/origin/{ref}")
    if not commit:
        tag = _tag_for_version(ref, runner.query("tag", "--list").split())
        if tag:
            progress.step(f"Taking the tag {tag}, since there is no {ref}")
            commit = runner.commit_of(f"refs/tags/{tag}")
    if not commit:
        # A clone lacks the heads of pull requests, and commits that are on no branch.
        runner.query("fetch", "--quiet", "--", "origin", ref)
        commit = runner.commit_of("FETCH_HEAD")
    if not commit:
        raise InputError(
            f"{urls.for_display(repository.url)} has no branch, tag or commit {ref}",
            fix="name one that git ls-remote lists, or a commit's hash",
        )
    return commit


def _tag_for_version(ref: str, tags: Sequence[str]) -> str | None:
    """Return the only tag that spells a version such as v1.2 in another way, such as 1.2 or demo-1.2."""
    if not re.match(r"v?\d+\.\d", ref):
        return None
    pattern = re.compile(rf"(?:\D*[-_/])?v?{re.escape(ref.removeprefix('v'))}")
    matching = [tag for tag in tags if pattern.fullmatch(tag)]
    return matching[0] if len(matching) == 1 else None


def _git_variables(repository: _GitUrl, *, offline: bool) -> dict[str, str]:
    """Return the environment in which git fetches the repository.

    Its settings are passed as variables, which reach the submodules and keep a login out of files and commands.
    """
    config = {"core.autocrlf": "false", "core.eol": "lf"}
    if repository.is_local:
        # By default, git refuses a submodule with a local URL.
        config["protocol.file.allow"] = "always"
    if repository.origin != repository.url:
        with_login, without = urlsplit(repository.url), urlsplit(repository.origin)
        key = f"url.{with_login.scheme}://{with_login.netloc}/.insteadOf"
        config[key] = f"{without.scheme}://{without.netloc}/"

    env = git.environment() | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    if offline:
        env["GIT_ALLOW_PROTOCOL"] = "file"
    # Number these settings after any that the user passes in the same way.
    inherited = env.get("GIT_CONFIG_COUNT", "")
    first = int(inherited) if inherited.isdecimal() else 0
    for number, (key, value) in enumerate(config.items(), first):
        env[f"GIT_CONFIG_KEY_{number}"] = key
        env[f"GIT_CONFIG_VALUE_{number}"] = value
    env["GIT_CONFIG_COUNT"] = str(first + len(config))
    return env
