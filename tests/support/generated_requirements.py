"""Generate indexes and requirements files from a seed, and ask pip what it would install from them."""

import hashlib
import importlib
import json
import os
import random
import sys
from pathlib import Path

from pip._internal.cli.main import main as pip_main

from tests.support.wheels import make_wheel
from tms_wheelkit.platforms import host_arch

NAMES = ("aa", "b-b", "cc", "dd", "ee")
VERSIONS = ("1.0", "1.5", "2.0", "2.1rc1", "3.0", "4.0b1")
PURE = "py3-none-any"
NATIVE = f"py3-none-manylinux_2_17_{host_arch()}"
MARKERS = ("sys_platform == 'linux'", "sys_platform == 'win32'", f"platform_machine != '{host_arch()}'")
ODD_LINES = (
    "--no-index",
    "--require-hashes",
    "--no-require-hashes",
    "--prefer-b",
    "--no",
    "--only-binary",
    "--only-final --pre",
    "--allow-external aa",
    "--no-deps",
    "--pre aa",
    "--use-feature=truststore",
    "--trusted-host 127.0.0.1",
    "-f absent",
    "-r absent.txt",
    "-r requirements.txt",
    "aa --hash=md5:00",
    "aa\t--config-settings a=b",
    "aa --config-settings a=b",
    "aa -C a",
    "aa --pre",
    "aa --no-binary aa",
    "aa=1.0",
    "aa (>=1.0)",
    "absent",
    "# a comment \\",
)
BACKEND = """
import os, shutil

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(folder + "/x.dist-info")
    shutil.copy("PKG-INFO", folder + "/x.dist-info/METADATA")
    return "x.dist-info"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class Case:
    """Fills two indexes and `links`, and writes requirements.txt and the files that it includes."""

    def __init__(self, seed, folder, servers):
        self.random, self.folder, self.servers = random.Random(seed), folder, servers
        self.published = {name: [] for name in NAMES}
        self.requires = {}
        (folder / "links").mkdir()
        for server in servers:
            server.html_only, server.metadata, server.hashes = map(self.chance, (0.5, 0.5, 0.8))
        for name in NAMES:
            for version in self.random.sample(VERSIONS, self.random.randint(3, 6)):
                self.publish(name, version)
        self.variables = {"PIP_INDEX_URL": servers[0].url}
        if self.chance(0.5):
            self.variables["PIP_EXTRA_INDEX_URL"] = servers[1].url
        if self.chance(0.15):
            (folder / "limits.txt").write_text(self.requirement(NAMES))
            settings = {"PIP_PRE": "1", "PIP_ONLY_BINARY": ":all:", "PIP_CONSTRAINT": "limits.txt"}
            self.variables.update([self.random.choice(list(settings.items()))])
        self.write_files()

    def chance(self, probability):
        return self.random.random() < probability

    def requirement(self, names, *, may_have_extra=False):
        pick = self.random.choice
        extra = "[x]" if may_have_extra and self.chance(0.2) else ""
        specifier = pick(("==", ">=", ">=", "<", "<=", "!=", "!=", "~=")) + pick(VERSIONS)
        return pick(names) + extra + (specifier if self.chance(0.45) else "")

    def publish(self, name, version):
        others = [each for each in NAMES if each != name]
        requires = [self.requirement(others, may_have_extra=True) for _ in range(2) if self.chance(0.25)]
        requires += [f"{self.requirement(others)}; extra == 'x'"] * self.chance(0.5)
        requires += ["aa>=1.*"] * self.chance(0.02)
        headers = ["Provides-Extra: x", *["Requires-Python: <3"] * self.chance(0.03)]
        kinds = self.random.choice(
            [[PURE]] * 6 + [[PURE, NATIVE], ["py3-none-win32"], [PURE, "sdist"], ["sdist"]]
        )
        if "sdist" in kinds:
            requires, headers = [], []  # only building an sdist tells its requirements
        self.requires[f"{name}-{version}"] = requires
        requires_python = "<3" if self.chance(0.04) else None
        for server in self.random.choice([self.servers[:1]] * 3 + [self.servers[1:], self.servers]):
            marks = {"yanked": self.chance(0.1), "requires_python": requires_python}
            for kind in kinds:
                if kind == "sdist":
                    info = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                    files = {"PKG-INFO": info, "backend.py": BACKEND, "pyproject.toml": PYPROJECT}
                    path = server.sdist(name, version, files | {"origin": server.folder.name}, **marks)
                else:
                    files = {f"{name.replace('-', '_')}.py": f"# {server.folder.name}"}
                    path = server.wheel(
                        name, version, files, tag=kind, requires=requires, headers=headers, **marks
                    )
                self.published[name].append((version, path, f"{server.root}/files/{path.name}"))
        if self.chance(0.1) and not requires_python:
            files = {f"{name.replace('-', '_')}.py": "# links"}
            make_wheel(self.folder / "links", files, name=name, version=version, tag=PURE)

    def hash_of(self, path):
        kind = self.random.choice(("sha256", "sha256", "sha256", "sha384", "sha512"))
        return f"{kind}:{hashlib.new(kind, path.read_bytes() + b'x' * self.chance(0.04)).hexdigest()}"

    def hashed(self, name):
        version = self.random.choice(self.published[name])[0]
        paths = [path for each, path, _ in self.published[name] if each == version and self.chance(0.9)]
        pin = f"=={version}" if self.chance(0.9) else ""
        return (
            name
            + "[x]" * self.chance(0.1)
            + pin
            + "".join(f" \\\n    --hash={self.hash_of(path)}" for path in paths)
        )

    def direct(self):
        name = self.random.choice(NAMES)
        _, path, url = self.random.choice(self.published[name])
        if path.suffix != ".whl":
            return name
        fragment = "#" + self.hash_of(path).replace(":", "=") if self.chance(0.5) else ""
        return self.random.choice((f"{name} @ {url}{fragment}", url + fragment, str(path)))

    def option(self):
        pick = self.random.choice
        names = ",".join(self.random.sample([*NAMES, "B_b", ":all:", ":all:", ":none:"], pick((1, 1, 2))))
        url = pick(self.servers).url
        choice = pick(("--only-binary", "--only-binary", "--no-binary", "--all-releases", "--only-final"))
        return pick(
            (
                *[choice + pick(" =") + names] * 4,
                pick(("-i ", "--index-url=", "--pypi-url ")) + url,
                f"--extra-index-url {url}",
                f"--find-links {self.folder / 'links'}",
                "--pre",
                "--prefer-binary",
                pick(ODD_LINES),
            )
        )

    def write_files(self):
        pick, count = self.random.choice, self.random.randint
        constraints = [self.requirement(NAMES, may_have_extra=self.chance(0.1)) for _ in range(count(0, 2))]
        if self.chance(0.3):
            lines = [self.hashed(name) for name in self.random.sample(NAMES, count(1, 4))]
            constraints = [self.hashed(name) for name in NAMES if self.chance(0.3)]
            lines += ["--no-require-hashes"] * self.chance(0.4) + [pick(NAMES)] * self.chance(0.15)
        else:
            lines = [self.requirement(NAMES, may_have_extra=True) for _ in range(count(1, 3))]
            lines += [f"{self.requirement(NAMES)} ; {pick(MARKERS)}"] * self.chance(0.3)
        lines += [self.direct()] * self.chance(0.12)
        lines += [self.option() for _ in range(count(0, 3))]
        self.random.shuffle(lines)
        if "--no-require-hashes" in lines:
            for server in self.servers:
                server.metadata = False  # or the dry run would not fetch the files, and check no hash
        (self.folder / "deep").mkdir()
        cut = count(0, len(lines))
        inner = lines[cut:] + ["-c limits.txt"] * self.chance(0.6)
        outer = lines[:cut]
        outer.insert(count(0, cut), pick(("-r deep/more.txt", "--requirement=deep/more.txt")))
        self.texts = {"requirements.txt": outer, "deep/more.txt": inner, "deep/limits.txt": constraints}
        for name, text in self.texts.items():
            (self.folder / name).write_text("\n".join(text) + "\n")


def pip_installs(log):
    """Return the URL of each file of pip's dry run on ./requirements.txt by its project, or None if pip refuses."""
    report = Path("report.json")
    words = ["install", "--dry-run", "--ignore-installed", "--no-build-isolation", "--no-cache-dir"]
    words += ["--disable-pip-version-check", "--report", str(report), "-r", "requirements.txt"]
    for module in (
        "commands.install",
        "resolution.resolvelib.resolver",
        "network.session",
        "metadata.importlib",
    ):
        importlib.import_module(f"pip._internal.{module}")
    # A fork spares each case pip's imports, and keeps its global state out of this process.
    if not (child := os.fork()):
        status = 1
        try:
            with log.open("w") as sys.stdout:
                sys.stderr = sys.stdout
                status = pip_main(words)
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        return None
    installed = json.loads(report.read_text())["install"]
    return {each["metadata"]["name"]: each["download_info"]["url"] for each in installed}
