"""A Docker daemon and a rootless podman that the tests start for themselves. Both need the tests to run as root."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.engine import configure, debian_files, own_cgroup, remove_cgroup, run
from tests.support.processes import wait_until
from tests.support.toolchain_builds import seed_cache
from tms_wheelkit import cache

_ROOT = Path(__file__).parents[2]
_USER = 54321


@dataclass
class OtherEngine:
    name: str
    variables: dict
    folder: Path  # where its user may write
    prefix: tuple = ()  # words to put before a command

    def run(self, *command, **options):
        return run(*self.prefix, *command, env=os.environ | self.variables, cwd=self.folder, **options)

    def take(self, podman, image):
        archive = self.folder / "image.tar"
        podman("save", "--quiet", "--output", archive, image)
        archive.chmod(0o644)
        self.run(self.name, "load", "--quiet", "--input", archive)
        archive.unlink()


@contextmanager
def docker():
    """With no network, so it reaches no registry. Debian's packages are only unpacked, and start no service."""
    assert os.geteuid() == 0, "a Docker daemon of our own needs root"
    programs = debian_files("docker", "docker.io", "containerd", "runc") / "usr"
    cgroup = own_cgroup()
    with tempfile.TemporaryDirectory(prefix="docker-") as name:
        folder = Path(name)
        variables = {
            "DOCKER_HOST": f"unix://{folder}/d.sock",
            "DOCKER_CONFIG": f"{folder}/client",
            "PATH": f"{programs}/bin:{programs}/sbin:{os.environ['PATH']}:/usr/sbin",
        }
        # Or it would write to /etc/docker.
        (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": f"{folder}/key.json"}))
        daemon = [
            "dockerd", "--host", variables["DOCKER_HOST"], "--config-file", f"{folder}/daemon.json",
            "--data-root", f"{folder}/data", "--exec-root", f"{folder}/x", "--pidfile", f"{folder}/pid",
            "--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false",
            "--default-ulimit", "nofile=20000:20000", *([f"--cgroup-parent={cgroup}-docker"] if cgroup else []),
        ]  # fmt: skip
        apart = ["unshare", "--net", "--mount", "sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "sh"]
        env = os.environ | variables

        def answers():
            assert process.poll() is None, (folder / "log").read_text()
            return not subprocess.run(["docker", "version"], env=env, capture_output=True).returncode

        with (
            (folder / "log").open("w") as log,
            subprocess.Popen([*apart, *daemon], env=env, stderr=log) as process,
        ):
            try:
                assert wait_until(answers), (folder / "log").read_text()
                (folder / "work").mkdir()
                yield OtherEngine("docker", variables, folder / "work")
            finally:
                process.terminate()
                process.wait()
                remove_cgroup(cgroup and f"{cgroup}-docker")


@contextmanager
def rootless_podman():
    """Its user exists only in a mount namespace of ours, where it may read this Python and this project."""
    assert os.geteuid() == 0, "making an ordinary user needs root"
    tools = debian_files("uidmap", "uidmap", "libsubid4")
    with tempfile.TemporaryDirectory(prefix="rootless-") as name:
        folder = Path(name)
        home = folder / "home"
        for own in ("run", "work"):
            (home / own).mkdir(parents=True, mode=0o700)
        variables = configure(home, None, store=home, state=home / "run") | {
            "HOME": str(home),
            "USER": "builder",
            "XDG_RUNTIME_DIR": str(home / "run"),
            cache.CACHE_VARIABLE: str(_own_copies(seed_cache(home / "cache"))),
        }
        run("chown", "--recursive", f"{_USER}:{_USER}", home)
        folder.chmod(0o755)
        holder = ["unshare", "--mount", "sh", "-ec", f"{_as_if_installed(folder, tools)}\necho; exec cat"]
        with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
            assert namespace.stdout.readline(), "the namespace could not be set up"
            enter = ("nsenter", f"--target={namespace.pid}", "--mount", f"--wd={home}/work")
            user = ("setpriv", f"--reuid={_USER}", f"--regid={_USER}", "--clear-groups")
            try:
                yield OtherEngine("podman", variables, home / "work", (*enter, *user))
            finally:
                with suppress(FileNotFoundError, ProcessLookupError):  # what holds podman's user namespace
                    os.kill(int(next((home / "run").rglob("pause.pid"), home / "none").read_text()), 9)


def _own_copies(folder):
    """The user will own these files, and so must not share them with our cache."""
    for file in filter(Path.is_file, list(folder.rglob("*"))):
        shutil.copyfile(file, copy := file.with_suffix(".copy"))
        copy.replace(file)
    return folder


def _as_if_installed(folder, tools):
    """Shell code that adds the user, and newuidmap, over the machine's own files."""
    layer = folder / "layer"
    shutil.copytree(tools / "usr", layer / "usr", symlinks=True)
    (layer / "etc").mkdir()
    lines = {
        "passwd": f"builder:x:{_USER}:{_USER}::{folder}/home:/bin/sh\n",
        "group": f"builder:x:{_USER}:\n",
    }
    for name, line in lines.items():
        (layer / "etc" / name).write_text(Path("/etc", name).read_text() + line)
    for name in ("subuid", "subgid"):
        (layer / "etc" / name).write_text("builder:300000:65536\n")
    commands = [
        ("mount", "-t", "overlay", "none", "-o", f"lowerdir={layer}/{top}:/{top}", f"/{top}")
        for top in ("usr", "etc")
    ]
    # A top layer decides only the mode of the folder itself, such as root's home with a Python in it.
    wanted = (Path(sys.base_prefix).resolve(), _ROOT)
    closed = {each for path in wanted for each in (path, *path.parents) if not each.stat().st_mode & 1}
    for number, each in enumerate(sorted(closed)):
        (top := layer / str(number)).mkdir(mode=0o755)
        commands.append(("mount", "-t", "overlay", "none", "-o", f"lowerdir={top}:{each}", str(each)))
    return "\n".join(map(shlex.join, commands))
