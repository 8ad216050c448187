"""One repository's releases and Pages site on the loopback interface, for the real `gh`, git and pip."""

import hashlib
import itertools
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.session import default_session
from tms_wheelkit.platforms import host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import CONDA_PLATFORMS, PackageSet
from tms_wheelkit.runtime.host import words, write_script

REPOSITORY = "someone/demo"
_API = f"http://api.github.localhost/repos/{REPOSITORY}"
_NOT_FOUND = 404, {"message": "Not Found"}


class GitHubServer:
    """As with immutable releases, only a draft takes files, unless `is_immutable` is cleared."""

    def __init__(self, folder):
        self.folder, self.git = folder, folder / "demo.git"
        self.releases, self.assets, self.uploaded = {}, {}, []
        self.pages_source = {"branch": "gh-pages", "path": "/"}
        self.deployed = None  # a commit
        self.is_immutable = True
        self.breaks = None  # the name of a file whose upload breaks off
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
        gh = conda.prefix("gh", packages, default_session()) / "bin" / "gh"
        own = [f"{name}={self.root}" for name in ("HTTP_PROXY", "HTTPS_PROXY")]
        own += [
            "GH_HOST=github.localhost",
            "GH_NO_UPDATE_NOTIFIER=1",
            "DO_NOT_TRACK=1",
            f"HOME={self.folder}",
        ]
        passed = 'GH_TOKEN="$GH_TOKEN" GH_REPO="$GH_REPO"'
        write_script(self.folder / "bin/gh", f'exec env -i {passed} {words(*own, gh)} "$@"')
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

    def _tagged(self, tag, *, draft):
        return next(
            (n for n, r in self.releases.items() if (r["tag_name"], r["draft"]) == (tag, draft)), None
        )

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

    def answer(self, method, url, body):
        match method, url.path.removeprefix(f"/repos/{REPOSITORY}").split("/")[1:]:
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
                return 200, [*map(self._described, self.releases)]
            case "POST", ["releases"]:
                asked = json.loads(body)
                return 201, self.add_release(
                    asked["tag_name"], draft=asked["draft"], prerelease=asked["prerelease"]
                )
            case "GET", ["releases", "tags", tag]:
                number = self._tagged(unquote(tag), draft=False)
                return (200, self._described(number)) if number else _NOT_FOUND
            case "POST", ["releases", number, "assets"]:
                return self._upload(int(number), parse_qs(url.query)["name"][0], body)
            case _, ["releases", number]:
                self.releases[int(number)] |= json.loads(body or "{}")
                return 200, self._described(int(number))
        return _NOT_FOUND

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
        if is_taken or (self.is_immutable and not self.releases[number]["draft"]):
            return 422, {"message": "Cannot upload this asset"}
        if name == self.breaks:
            self._add_asset(number, name, b"", "starter")
            return 400, {"message": "The upload broke off"}
        self._add_asset(number, name.replace("!", "."), data)  # GitHub renames a file with such a character
        self.uploaded.append(name)
        return 201, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        github, url = self.server.github, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not url.netloc:
            status, answer = github.answer_publicly(unquote(url.path))
        elif not self.headers.get("Authorization", "").endswith("the-token"):
            status, answer = 401, {"message": "Bad credentials"}
        else:
            status, answer = github.answer(self.command, url, body)
        kind = "text/html" if url.path.endswith("/") else "application/octet-stream"
        if not isinstance(answer, bytes):
            kind, answer = "application/json", json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_PATCH = do_DELETE = do_GET

    def log_message(self, *words):
        pass
