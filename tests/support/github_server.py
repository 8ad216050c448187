"""One repository's releases and Pages site on the loopback interface, for the real `gh`, git and pip."""

import hashlib
import itertools
import json
import os
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.session import default_session
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import CONDA_PLATFORMS, PackageSet
from tms_wheelkit.runtime.host import shell_quote, write_script

REPOSITORY = "someone/demo"
_API = f"http://api.github.localhost/repos/{REPOSITORY}"
_NOT_FOUND = 404, {"message": "Not Found"}
_DENIED = (
    403,
    {"message": "Resource not accessible by integration"},
    {"X-Accepted-GitHub-Permissions": "x=write"},
)
WRITES, READS = "the-token", "the-token-that-reads"
# The three forms of a rate limit.
LIMITS = {
    "primary": lambda: (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": int(time.time()) + 900}),
    "secondary": lambda: (429, {"Retry-After": "1"}),
    "bare": lambda: (403, {}),
}


class GitHubServer:
    """It has GitHub's habits. Attributes may be changed while it runs.

    is_immutable: a release takes no more files once it is published.
    draft_lag: for how many requests a new draft cannot be found.
    limits: by the number of a request to the API, the rate limit that it meets.
    """

    def __init__(self, folder):
        self.folder, self.git = folder, folder / "demo.git"
        self.releases, self.assets, self.uploaded = {}, {}, []
        self.pages_source = {"branch": "gh-pages", "path": "/"}
        self.deployed = None  # a commit
        self.is_immutable = True
        self.breaks = None  # the name of a file whose upload breaks off
        self.is_private = False
        self.draft_lag, self.limits, self.requests = 1, {}, []
        self._hidden_until = {}
        self._ids = itertools.count(1)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.root = f"http://127.0.0.1:{self._server.server_port}"
        self.index = f"{self.root}/pages/whl"
        subprocess.run(["git", "init", "-q", "--bare", self.git], check=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._server.shutdown()
        self._server.server_close()

    def variables(self):
        """For a job's steps. With this server as its proxy, `gh` can reach nothing else."""
        packages = PackageSet(CONDA_PLATFORMS[host_arch()], ("gh 2.*",))
        gh = conda.cached_prefix("gh", packages, default_session()) / "bin" / "gh"
        own = [f"{name}={self.root}" for name in ("HTTP_PROXY", "HTTPS_PROXY")]
        own += [
            "GH_HOST=github.localhost",
            "GH_NO_UPDATE_NOTIFIER=1",
            "DO_NOT_TRACK=1",
            f"HOME={self.folder}",
        ]
        passed = 'GH_TOKEN="$GH_TOKEN" GH_REPO="$GH_REPO"'
        write_script(self.folder / "bin/gh", f'exec env -i {passed} {shell_quote(*own, gh)} "$@"')
        return {
            "PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}",
            "GITHUB_SERVER_URL": self.root,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": f"url.{self.git}.insteadOf",
            "GIT_CONFIG_VALUE_0": f"{self.root}/{REPOSITORY}.git",
        }

    def add_release(self, tag, files=(), *, draft=False, prerelease=False):
        number = next(self._ids)
        self.releases[number] = {"id": number, "tag_name": tag, "draft": draft, "prerelease": prerelease}
        self.releases[number]["immutable"] = self.is_immutable and not draft
        for file in files:
            self._add_asset(number, file.name, file.read_bytes())
        return self._described(number)

    def _add_asset(self, release, name, data, state="uploaded"):
        self.assets[next(self._ids)] = {"release": release, "name": name, "data": data, "state": state}

    def _described(self, number):
        assets = [
            {
                "id": key,
                "url": f"{_API}/releases/assets/{key}",
                "name": asset["name"],
                "state": asset["state"],
                "digest": f"sha256:{hashlib.sha256(asset['data']).hexdigest()}",
            }
            for key, asset in self.assets.items()
            if asset["release"] == number
        ]
        url = f"{_API}/releases/{number}"
        return self.releases[number] | {
            "url": url,
            "upload_url": f"{url}/assets{{?name,label}}",
            "assets": assets,
        }

    def _visible(self, token):
        """Newest first. Only those who may write see drafts."""
        return [
            number
            for number, release in reversed(self.releases.items())
            if (token == WRITES or not release["draft"])
            and len(self.requests) > self._hidden_until.get(number, -1)
        ]

    def _tagged(self, tag, *, draft):
        releases = (self.releases[number] for number in self._visible(WRITES))
        return next((r["id"] for r in releases if (r["tag_name"], r["draft"]) == (tag, draft)), None)

    def answer_publicly(self, path):
        if found := re.fullmatch(f"/{REPOSITORY}/releases/download/(.+)/([^/]+)", path):
            wanted = self._tagged(found[1], draft=False), found[2]
            files = (a["data"] for a in self.assets.values() if (a["release"], a["name"]) == wanted)
            return next(((200, data) for data in files), _NOT_FOUND)
        name = path.removeprefix("/pages/") + "index.html" * path.endswith("/")
        shown = subprocess.run(
            ["git", "-C", self.git, "show", f"{self.deployed}:{name}"], capture_output=True
        )
        return _NOT_FOUND if shown.returncode else (200, shown.stdout)

    def answer(self, method, url, body, token):
        self.requests.append(f"{method} {url.path.removeprefix(f'/repos/{REPOSITORY}')}")
        if limit := self.limits.pop(len(self.requests), None):
            status, headers = LIMITS[limit]()
            return status, {"message": "You have exceeded a rate limit"}, headers
        if token != WRITES and method != "GET" and url.path != "/graphql":
            return _DENIED
        return self._route(method, url, body, token)

    def _route(self, method, url, body, token):  # noqa: C901 (a table)
        match method, url.path.removeprefix(f"/repos/{REPOSITORY}").split("/")[1:]:
            case "GET", []:
                return 200, {"private": self.is_private, "has_pages": bool(self.pages_source)}
            case "GET", ["git", "ref", "tags", *_]:
                return 200, {}
            case "POST", ["graphql"]:
                return 200, {"data": {"repository": self._queried(json.loads(body))}}
            case _, ["pages", *rest]:
                return self._pages(method, rest)
            case _, ["releases", "assets", key]:
                return (
                    (200, self.assets[int(key)]["data"])
                    if method == "GET"
                    else (204, self.assets.pop(int(key)) and b"")
                )
            case "GET", ["releases"]:
                return self._page_of(self._visible(token), parse_qs(url.query))
            case "POST", ["releases"]:
                asked = json.loads(body)
                made = self.add_release(
                    asked["tag_name"], draft=asked["draft"], prerelease=asked["prerelease"]
                )
                self._hidden_until[made["id"]] = len(self.requests) + self.draft_lag
                return 201, made
            case "GET", ["releases", "tags", tag]:
                number = self._tagged(unquote(tag), draft=False)
                return (200, self._described(number)) if number else _NOT_FOUND
            case _, ["releases", number, *_] if int(number) not in self._visible(token):
                return _NOT_FOUND
            case "POST", ["releases", number, "assets"]:
                return self._upload(int(number), parse_qs(url.query)["name"][0], body)
            case _, ["releases", number]:
                release = self.releases[int(number)]
                if method == "PATCH" and release["draft"]:  # a draft loses a tag that is not named again
                    release |= {"tag_name": "untagged-1"} | json.loads(body)
                    release["immutable"] = self.is_immutable and not release["draft"]
                return 200, self._described(int(number))
        return _NOT_FOUND

    def _page_of(self, numbers, query):
        size, page = min(int(query.get("per_page", [30])[0]), 100), int(query.get("page", [1])[0])
        following = {"Link": f'<{_API}/releases?per_page={size}&page={page + 1}>; rel="next"'}
        shown = numbers[(page - 1) * size : page * size]
        return 200, [*map(self._described, shown)], following if len(numbers) > page * size else {}

    def _queried(self, query):
        if "tagName" in query["variables"] and "release(" in query["query"]:
            number = self._tagged(query["variables"]["tagName"], draft=True)
            return {"release": number and {"databaseId": number, "isDraft": True}}
        return {"ref": {"id": "the-tag"}}

    def _pages(self, method, rest):
        if not self.pages_source:
            return _NOT_FOUND
        if (method, rest) == ("POST", ["builds"]):
            self.deployed = subprocess.check_output(
                ["git", "-C", self.git, "rev-parse", "gh-pages"], text=True
            ).strip()
        return 200, {"html_url": f"{self.root}/pages/", "build_type": "legacy", "source": self.pages_source}

    def _upload(self, number, name, data):
        is_taken = any((asset["release"], asset["name"]) == (number, name) for asset in self.assets.values())
        if self.releases[number]["immutable"]:
            return 422, {"message": "Cannot upload assets to an immutable release."}
        if is_taken or len(self._described(number)["assets"]) >= 1000:
            return 422, {"message": "Validation Failed"}
        if name == self.breaks:
            self._add_asset(number, name, b"", "starter")
            return 400, {"message": "The upload broke off"}
        self._add_asset(number, name.replace("!", "."), data)  # GitHub renames a file with such a character
        self.uploaded.append(name)
        return 201, {"name": name.replace("!", ".")}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github, url = self.server.github, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").rpartition(" ")[2]
        if not url.netloc:
            status, answer, *headers = github.answer_publicly(unquote(url.path))
        elif token not in (WRITES, READS):
            status, answer, *headers = 401, {"message": "Bad credentials"}
        else:
            status, answer, *headers = github.answer(self.command, url, body, token)
        kind = "text/html" if url.path.endswith("/") else "application/octet-stream"
        if not isinstance(answer, bytes):
            kind, answer = "application/json", json.dumps(answer).encode()
        self.send_response(status)
        for name, value in {"Content-Type": kind, **dict(*headers)}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *words):
        pass
