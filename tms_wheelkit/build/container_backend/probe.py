"""What an image really holds, learnt by running it once."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tms_wheelkit.build.container_backend.engine import Engine, Image, last_line
from tms_wheelkit.build.link_order import DEFAULT_SCRIPT_ARGUMENTS
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError, ToolError, WheelkitError
from tms_wheelkit.loader.manylinux import DEFAULT_GLIBC
from tms_wheelkit.platforms import PythonVersion, host_arch

INSIDE = Path(__file__).parent / "inside"
# cibuildwheel runs its own small jobs with this one.
_UTILITY_PYTHON = "cp39-cp39"


@dataclass(frozen=True)
class Toolkit:
    version: CudaVersion
    home: PurePosixPath
    gpu_codes: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class ImageFacts:
    image: Image
    toolkits: tuple[Toolkit, ...]
    pythons: frozenset[str]  # folder names in /opt/python
    installs_pythons: bool  # manylinux can fetch those that it lacks
    glibc: tuple[int, int]
    cores: int  # on macOS these two are the engine's virtual machine's
    memory: int
    linker_output: str

    def toolkit(self, cuda: CudaVersion) -> Toolkit | None:
        """The toolkit for `cuda`, or None if the image has none at all."""
        for toolkit in self.toolkits:
            if toolkit.version.release == cuda.release:
                return toolkit
        if not self.toolkits:
            return None
        found = list(dict.fromkeys(str(toolkit.version) for toolkit in self.toolkits))
        raise SettingsError(
            f"the image {self.image.name} has CUDA {' and '.join(found)}, not {cuda}",
            fix=f"pass --cuda {found[0]}, or name another image; {{cuda}} in --image is filled in",
        )

    def require_python(self, python: PythonVersion) -> None:
        if _UTILITY_PYTHON not in self.pythons:
            raise SettingsError(
                f"the image {self.image.name} has no /opt/python/{_UTILITY_PYTHON}, which cibuildwheel needs",
                fix="name an image that is based on manylinux",
            )
        if f"{python.interpreter_tag}-{python.abi_tag}" not in self.pythons and not self.installs_pythons:
            raise SettingsError(
                f"the image {self.image.name} has no Python {python}",
                fix=f"pass a --python that it has ({', '.join(sorted(self.pythons))}), or name another image",
            )


def probe(engine: Engine, image: Image) -> ImageFacts:
    script = (INSIDE / "probe.sh").read_text("utf-8")
    command = ["/bin/bash", "-c", script, "probe", *DEFAULT_SCRIPT_ARGUMENTS]
    with engine.labelled() as label:
        result = engine.capture("run", "--rm", "--network=none", label, *image.run_arguments, *command)
    facts, marker, linker_output = result.stdout.partition("\nlinker\n")
    if result.returncode or not marker:
        raise _cannot_start(engine, image, result.stderr or result.stdout)

    def values(name: str) -> list[str]:
        return re.findall(rf"^{name} (.+)$", facts, re.MULTILINE)

    return ImageFacts(
        image=image,
        toolkits=tuple(map(_toolkit, values("toolkit"))),
        pythons=frozenset(PurePosixPath(folder).name for folder in values("python")),
        installs_pythons=bool(values("installs-pythons")),
        glibc=(2, max(map(int, re.findall(r"(?m)^glibc 2\.(\d+)", facts)), default=DEFAULT_GLIBC[1])),
        cores=max([1, *map(int, values("cores"))]),
        memory=max([0, *map(int, values("memory"))]) * 1024,
        linker_output=linker_output,
    )


def _toolkit(line: str) -> Toolkit:
    release, codes, home = line.split(" ", 2)
    major, minor = map(int, release.split("."))
    numbers = frozenset(map(int, re.findall(r"sm_(\d+)", codes)))
    return Toolkit(CudaVersion(major, minor), PurePosixPath(home or "/"), numbers)


def _cannot_start(engine: Engine, image: Image, output: str) -> WheelkitError:
    # An emulator that is registered without binfmt's F flag is looked for, in vain, inside the container.
    lost_emulator = image.arch != host_arch() and re.search(r"(?m)^exec \S+: no such file", output)
    if "exec format error" not in output.lower() and not lost_emulator:
        return ToolError(
            f"{engine.name} cannot start {image.name}: {last_line(output)}",
            fix=f"the image needs /bin/bash; check that `{engine.name} run --rm {image.name} true` works",
        )
    if sys.platform == "linux":
        cure = (
            "use --backend toolchain, which needs no set-up and is several times faster, or install "
            "qemu-user-static (on GitHub: docker/setup-qemu-action)"
        )
    else:
        cure = "turn on QEMU or Rosetta emulation in the engine's virtual machine"
    return ToolError(f"{engine.name} cannot run {image.arch} containers here: it has no emulation", fix=cure)
