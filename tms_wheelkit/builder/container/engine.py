"""docker or podman: finding one that answers, fetching images, and leaving no container behind."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, process, progress
from tms_wheelkit.errors import NetworkError, SettingsError, ToolError
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import Arch, arch_named

ENGINES = ("docker", "podman")
LABEL = "tms-wheelkit.run"
_PLATFORMS: dict[Arch, str] = {"aarch64": "linux/arm64", "x86_64": "linux/amd64"}
_ANSWER_SECONDS = 60


@dataclass(frozen=True)
class Image:
    name: str
    id: str
    arch: Arch

    @property
    def run_arguments(self) -> list[str]:
        """The last arguments of `run` or `create` before the command."""
        return [f"--platform={_PLATFORMS[self.arch]}", "--pull=never", self.name]


@dataclass(frozen=True)
class Engine:
    name: str

    def capture(self, *arguments: str | Path) -> "subprocess.CompletedProcess[str]":
        return process.capture([self.name, *arguments])

    def run(self, *arguments: str | Path) -> str:
        return process.run([self.name, *arguments], fix=f"check that {self.name} works, and has disk space")

    def local_image(self, name: str, arch: Arch) -> Image | None:
        # Docker's containerd store keeps several platforms under one name, and shows the host's unless asked.
        for options in ((), (f"--platform={_PLATFORMS[arch]}",)):
            image_id, found = self._inspect(name, *options)
            if arch_named(found) == arch:
                return Image(name, image_id, arch)
        return None

    def image(self, name: str, arch: Arch, *, offline: bool) -> Image:
        """The image for `arch`, pulled only if the engine does not have it."""
        # Anything else would be read as an option, or as one of podman's other transports.
        if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", name, re.ASCII):
            raise SettingsError(f"{name!r} is not an image name", fix="write REGISTRY/NAME:TAG")
        if image := self.local_image(name, arch):
            return image
        failure = None if offline else self._pull(name, arch)
        if image := self.local_image(name, arch):
            return image
        if other := self._inspect(name)[1]:
            raise SettingsError(
                f"the image {name} is for {arch_named(other) or other}, not {arch}",
                fix="name one for this architecture; {arch} in --image is filled in for each build",
            )
        if offline:
            raise NetworkError(
                f"{self.name} does not have the image {name}", fix="run once without --offline"
            )
        raise NetworkError(
            f"{self.name} does not have the image {name} for {arch}, and cannot pull it: {failure}",
            fix=f"check the name, the network and `{self.name} login`, or name another --image"
            + _or_toolchain(),
        )

    def _inspect(self, name: str, *options: str) -> tuple[str, str]:
        """A local image's id and architecture, or two empty strings."""
        words = self.capture(
            "image", "inspect", *options, "--format={{.Id}} {{.Architecture}}", name
        ).stdout.split()
        return (words[0], words[1]) if len(words) == 2 else ("", "")

    def _pull(self, name: str, arch: Arch) -> str:
        """Returns the engine's last words, which say why if it failed."""
        progress.step(f"Pulling {name}")
        with cache.scratch("pull") as folder:
            process.stream(
                [self.name, "pull", f"--platform={_PLATFORMS[arch]}", name],
                folder / "log",
                spare_daemons=True,
            )
            return last_line((folder / "log").read_text("utf-8"))

    @contextmanager
    def labelled(self, *, keep: bool = False) -> Iterator[str]:
        """Yield an option that marks containers as ours. However the block ends, they are removed, or only stopped."""
        label = f"{LABEL}={os.urandom(8).hex()}"
        ending = [
            sys.executable,
            "-IS",
            str(DATA / "remove_containers.py"),
            self.name,
            label,
            "" if keep else "remove",
        ]
        with process.afterwards(ending):
            yield f"--label={label}"

    def stopped(self, label: str) -> str | None:
        """Stop the container that was made with this option, if there is one, and return its id."""
        found = self.capture("ps", "--all", "--quiet", f"--filter={label.removeprefix('--')}").stdout.split()
        if found:
            self.capture("kill", *found)
        return next(iter(found), None)


def find_engine(candidates: Sequence[str] = ENGINES) -> Engine:
    """The first that answers."""
    troubles = {}
    for name in dict.fromkeys(candidates):
        trouble = engine_trouble(name)
        if not trouble:
            return Engine(name)
        troubles[name] = trouble
    if any("permission denied" in trouble.lower() for trouble in troubles.values()):
        fix = "add your user to the docker group, or use podman"
    elif installed := [name for name in troubles if shutil.which(name)]:
        fix = f"start {' or '.join(installed)}"
    else:
        fix = f"install {' or '.join(troubles)}"
    said = "; ".join(f"{name} {trouble}" for name, trouble in troubles.items())
    raise ToolError(f"no container engine: {said}", fix=fix + _or_toolchain())


def engine_trouble(name: str) -> str | None:
    """Why the engine cannot be used, as words that follow its name."""
    if not shutil.which(name):
        return "is not installed"
    try:
        answer = process.capture([name, "version"], timeout=_ANSWER_SECONDS)
    except ToolError:
        return "does not answer"
    if answer.returncode:
        return f"does not answer ({last_line(answer.stderr or answer.stdout)})"
    # cibuildwheel reads each engine's version in its own form, so it must get the true name.
    if name == "docker" and re.match(r"Client:\s+Podman", answer.stdout):
        return "is another name for podman here"
    return None


def last_line(output: str) -> str:
    return (output.strip().splitlines() or ["it printed nothing"])[-1].strip()


def _or_toolchain() -> str:
    return ", or use --backend toolchain, which needs no container" if sys.platform == "linux" else ""
