"""A real podman for tests and benchmarks, with a store and settings of its own. It reaches no registry."""

import os
import resource
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from tests.support.system import install_missing
from tms_wheelkit.platforms import host_arch

# Not in the product's cache: a container store does not survive being copied or half deleted.
HOME = platformdirs.user_cache_path("tms-wheelkit-tests")
_IS_ROOT = os.geteuid() == 0
_LABEL = f"wheelkit-test={os.getpid()}"  # other test runs share the store
_BINFMT = Path("/proc/sys/fs/binfmt_misc")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, (
        f"{shlex.join(map(str, command))}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    )
    return done.stdout


def locked(name):
    HOME.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(HOME / f"{name}.lock")


@dataclass
class Podman:
    variables: dict  # with these, `podman` is this engine and `docker` has none

    def __call__(self, *arguments, prefix=(), **options):
        return run(*prefix, "podman", *arguments, env=os.environ | self.variables, **options)

    def containers(self):
        """Those that this process, or a command that it ran, has left."""
        return self("ps", "--all", "--quiet", f"--filter=label={_LABEL}").split()

    def has(self, image):
        return bool(self("images", "--quiet", f"--filter=reference={image}").strip())


@contextmanager
def podman():
    install_missing()
    cgroup = own_cgroup()
    with tempfile.TemporaryDirectory(prefix="wheelkit-engine-") as folder:
        try:
            # The store remembers the second path, which must be short.
            state = Path(f"/tmp/wheelkit-podman-{os.geteuid()}")
            yield Podman(configure(Path(folder), cgroup, store=HOME, state=state))
        finally:
            remove_cgroup(cgroup)


def remove_cgroup(cgroup):
    for left in Path("/sys/fs/cgroup").glob(f"*{cgroup}") if cgroup else ():
        for empty in [*(path for path in left.iterdir() if path.is_dir()), left]:
            with suppress(OSError):
                empty.rmdir()


def own_cgroup():
    """As root with version 1 cgroups, podman would put containers outside our memory limit."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if _IS_ROOT and "memory" in controllers.split(","):
            return f"{group.rstrip('/')}/wheelkit-{os.getpid()}"
    return None


def configure(folder, cgroup, *, store, state):
    files = min(20000, resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63)
    texts = {
        "CONTAINERS_CONF": f"""
            [containers]
            default_ulimits = ["nofile={files}:{files}", "nproc=4096:4096"]
            netns = "none"
            [engine]
            runtime = "runc"
            cgroup_manager = "cgroupfs"
            events_logger = "none"
            tmp_dir = "{state}/libpod"
            [network]
            network_config_dir = "{store}/networks"
        """,
        "CONTAINERS_STORAGE_CONF": f"""
            [storage]
            driver = "overlay"
            graphroot = "{store}/store"
            rootless_storage_path = "{store}/store"
            runroot = "{state}/store"
        """,
        "CONTAINERS_REGISTRIES_CONF": "".join(
            f'[[registry]]\nprefix = "{registry}"\nlocation = "{registry}"\nblocked = true\n'
            for registry in ("docker.io", "quay.io", "localhost")
        ),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    # No setting names the parent cgroup, so a script adds the option. `build` runs in the very one named.
    parent, own = (shlex.quote(f"--cgroup-parent={cgroup}{end}") if cgroup else "" for end in ("", "/build"))
    script = folder / "bin" / "podman"
    script.parent.mkdir()
    script.write_text(
        f'#!/bin/sh\nverb=$1; shift\ncase $verb in create|run) set -- {parent} --label={_LABEL} "$@";; '
        f'build) set -- {own} "$@";; esac\nexec {shlex.quote(shutil.which("podman"))} "$verb" "$@"\n'
    )
    script.chmod(0o755)
    return {name: str(folder / name) for name in texts} | {
        "PATH": f"{script.parent}:{os.environ['PATH']}:/usr/sbin",
        "DOCKER_HOST": f"unix://{folder}/no-docker.sock",
    }


@contextmanager
def emulation(arch):
    """Yield words to put before a command, so that its containers can be for `arch`.

    QEMU is registered in a namespace of our own; the machine's binfmt_misc stays as it is.
    """
    if arch == host_arch() or (_BINFMT / f"qemu-{arch}").exists():
        yield ()
        return
    assert _IS_ROOT, f"to run {arch} containers, install qemu-user-static or run the tests as root"
    rule = _qemu_rule(arch)
    holder = ["unshare", "--user", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        assert namespace.stdout.readline(), "this kernel gives no user namespace"
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{namespace.pid}/{name}").write_text("0 0 65536")
        enter = ("nsenter", f"--target={namespace.pid}", "--user", "--mount", "--wd=.")
        run(*enter, "mount", "-t", "binfmt_misc", "none", _BINFMT)
        run(*enter, "tee", _BINFMT / "register", input=rule)
        yield enter


def _qemu_rule(arch):
    root = debian_files("qemu", "qemu-user-static")  # installing would register it for the whole machine
    return (root / f"usr/lib/binfmt.d/qemu-{arch}.conf").read_text().replace(":/usr/", f":{root}/usr/")


def debian_files(name, *packages):
    """A folder with these packages, only unpacked."""
    root = HOME / name
    with locked(name), tempfile.TemporaryDirectory(dir=HOME) as folder:
        if not root.exists():
            run("apt-get", "download", *packages, cwd=folder)
            for package in Path(folder).glob("*.deb"):
                run("dpkg-deb", "--extract", package, f"{folder}/root")
            Path(folder, "root").rename(root)
    return root
