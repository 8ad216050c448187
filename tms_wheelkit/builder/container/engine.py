"""Use docker or podman: find an engine that works, pull images, and leave no container behind."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from tms_wheelkit import cache, process, progress
from tms_wheelkit.errors import NetworkError, SettingsError, ToolError
from tms_wheelkit.files import DATA, remove_tree
from tms_wheelkit.platforms import Arch, arch_named

ENGINES = ("docker", "podman")
_LABEL_NAME = "tms-wheelkit.run"
_PLATFORMS: dict[Arch, str] = {"aarch64": "linux/arm64", "x86_64": "linux/amd64"}
_VERSION_TIMEOUT_SECONDS = 60
_COPY_ATTEMPTS = 3


@dataclass(frozen=True)
class ContainerImage:
    """An image that the engine has locally."""

    name: str
    id: str
    arch: Arch

    @property
    def run_arguments(self) -> list[str]:
        """The arguments that select this image for `run` or `create`. The container's command follows them."""
        return [f"--platform={_PLATFORMS[self.arch]}", "--pull=never", self.name]


@dataclass(frozen=True)
class Engine:
    """A container engine's command line: docker or podman."""

    name: str

    def capture(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        """Run a command of the engine, and return its status and output even if it fails."""
        return process.capture([self.name, *arguments])

    def run(self, *arguments: str | Path) -> str:
        """Run a command of the engine, and return its output. Raise an error if it fails."""
        return process.run([self.name, *arguments], fix=f"check that {self.name} works, and has disk space")

    def local_image(self, name: str, arch: Arch) -> ContainerImage | None:
        """Return the named image if the engine already has it for this architecture."""
        # Docker's containerd store keeps several platforms under one name, and shows the host's unless asked.
        for options in ((), (f"--platform={_PLATFORMS[arch]}",)):
            image_id, image_arch = self._inspect(name, *options)
            if arch_named(image_arch) == arch:
                return ContainerImage(name, image_id, arch)
        return None

    def get_or_pull_image(self, name: str, arch: Arch, *, offline: bool) -> ContainerImage:
        """Return the named image for this architecture, and pull it first if the engine does not have it."""
        # Any other name would be read as an option, or as one of podman's other transports.
        if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", name, re.ASCII):
            raise SettingsError(f"{name!r} is not an image name", fix="write REGISTRY/NAME:TAG")
        image = self.local_image(name, arch)
        if image:
            return image
        pull_message = None if offline else self._pull(name, arch)
        image = self.local_image(name, arch)
        if image:
            return image

        _, other_arch = self._inspect(name)
        if other_arch:
            raise SettingsError(
                f"the image {name} is for {arch_named(other_arch) or other_arch}, not {arch}",
                fix="name one for this architecture; {arch} in --image is filled in for each build",
            )
        if offline:
            raise NetworkError(
                f"{self.name} does not have the image {name}", fix="run once without --offline"
            )
        raise NetworkError(
            f"{self.name} does not have the image {name} for {arch}, and cannot pull it: {pull_message}",
            fix=f"check the name, the network and `{self.name} login`, or name another --image"
            + _toolchain_hint(),
        )

    def _inspect(self, name: str, *options: str) -> tuple[str, str]:
        """Return a local image's id and architecture, or two empty strings if there is no such image."""
        result = self.capture("image", "inspect", *options, "--format={{.Id}} {{.Architecture}}", name)
        fields = result.stdout.split()
        if len(fields) != 2:
            return "", ""
        return fields[0], fields[1]

    def _pull(self, name: str, arch: Arch) -> str:
        """Pull an image. Return the last line of the engine's output, which gives the reason if it failed."""
        progress.step(f"Pulling {name}")
        with cache.scratch("pull") as folder:
            command = [self.name, "pull", f"--platform={_PLATFORMS[arch]}", name]
            process.stream(command, folder / "log", spare_daemons=True)
            return last_line((folder / "log").read_text("utf-8"))

    @contextmanager
    def cleanup_label(self, *, keep: bool = False) -> Iterator[str]:
        """Yield a --label option. However the block ends, the containers made with it are then removed.

        With `keep`, they are only stopped.
        """
        label = f"{_LABEL_NAME}={os.urandom(8).hex()}"
        script = str(DATA / "remove_containers.py")
        action = "" if keep else "remove"
        with process.run_afterwards([sys.executable, "-IS", script, self.name, label, action]):
            yield f"--label={label}"

    def stop_container(self, label_option: str) -> str | None:
        """Stop the container that was made with this --label option, and return its id, or None if it is gone."""
        label_filter = f"--filter={label_option.removeprefix('--')}"
        containers = self.capture("ps", "--all", "--quiet", label_filter).stdout.split()
        if not containers:
            return None
        self.capture("kill", *containers)
        return containers[0]

    def copy_out(self, container: str, path: PurePath, destination: Path) -> str | None:
        """Copy a directory of a stopped container to a new path. Return the reason if that fails."""
        # podman unmounts a container a moment after it stops, which breaks a copy that has just begun.
        for _ in range(_COPY_ATTEMPTS):
            remove_tree(destination)
            copied = self.capture("cp", f"{container}:{path}", destination)
            if not copied.returncode:
                return None
        return last_line(copied.stderr)


def find_engine(candidates: Sequence[str]) -> Engine:
    """Return the first of these engines that works, or raise an error that says what is wrong with each."""
    problems = {}
    for name in dict.fromkeys(candidates):
        problem = engine_problem(name)
        if not problem:
            return Engine(name)
        problems[name] = problem

    installed = [name for name in problems if shutil.which(name)]
    if any("permission denied" in problem.lower() for problem in problems.values()):
        fix = "add your user to the docker group, or use podman"
    elif installed:
        fix = f"start {' or '.join(installed)}"
    else:
        fix = f"install {' or '.join(problems)}"
    details = "; ".join(f"{name} {problem}" for name, problem in problems.items())
    raise ToolError(f"no container engine: {details}", fix=fix + _toolchain_hint())


def engine_problem(name: str) -> str | None:
    """Return why an engine cannot be used, as in "is not installed", or None if it works."""
    if not shutil.which(name):
        return "is not installed"
    try:
        result = process.capture([name, "version"], timeout=_VERSION_TIMEOUT_SECONDS)
    except ToolError:
        return "does not answer"
    if result.returncode:
        return f"does not answer ({last_line(result.stderr or result.stdout)})"
    # cibuildwheel reads each engine's version in that engine's own format, so it must get the true name.
    if name == "docker" and re.match(r"Client:\s+Podman", result.stdout):
        return "is another name for podman here"
    return None


def last_line(output: str) -> str:
    """Return the last line of a program's output, for use in an error message."""
    lines = output.strip().splitlines()
    return lines[-1].strip() if lines else "it printed nothing"


def _toolchain_hint() -> str:
    """Return the words that add the toolchain backend to a suggested fix. That backend runs only on Linux."""
    return ", or use --backend toolchain, which needs no container" if sys.platform == "linux" else ""
