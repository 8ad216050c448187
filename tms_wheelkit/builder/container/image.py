"""Choose the image that a build runs in, find out what it holds, and add the parts of CUDA that it lacks."""

import configparser
import hashlib
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path, PurePosixPath

from tms_wheelkit import cache, progress
from tms_wheelkit.builder.compile.link_order import DEFAULT_SCRIPT_ARGUMENTS
from tms_wheelkit.builder.container.engine import ContainerImage, Engine, last_line
from tms_wheelkit.builder.container.options import ProjectOptions
from tms_wheelkit.builder.job import MANYLINUX_POLICY, Job
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.errors import SettingsError, ToolError, WheelkitError
from tms_wheelkit.index.toolkit import toolkit_release
from tms_wheelkit.loader.manylinux import DEFAULT_GLIBC
from tms_wheelkit.platforms import Arch, PythonVersion, host_arch
from tms_wheelkit.report.text import join_names
from tms_wheelkit.runtime.driver_stubs import link_stub_sources
from tms_wheelkit.runtime.toolkit import (
    choose_toolkit,
    is_base_package,
    lay_out_cuda,
    lay_out_libraries,
    target_wheels,
)
from tms_wheelkit.session import Session
from tms_wheelkit.version import __version__

# The scripts that run inside a container.
INSIDE = Path(__file__).parent / "inside"
_EXTENDED_IMAGE_REPOSITORY = "localhost/tms-wheelkit-cuda"
# Not /usr/local/cuda-X.Y, where a project's before-all may install NVIDIA's RPMs.
_ADDED_CUDA_HOME = "/opt/cuda"
_INSTALL_CUDA_SCRIPT = "install_cuda.sh"
_ADD_LIBRARIES_SCRIPT = "add_libraries.sh"


def choose_image_name(job: Job, image: str | None, project: ProjectOptions) -> str:
    """Return the full name of a job's image: that of --image, else the project's, else the default."""
    return full_name(job.fill_placeholders(image or project.image or MANYLINUX_POLICY), job.arch)


def full_name(image: str, arch: Arch) -> str:
    """Expand a short name such as manylinux_2_28 to the image that cibuildwheel pins. Other names are kept."""
    pins_file = resources.files("cibuildwheel").joinpath("resources/pinned_docker_images.cfg")
    pins = configparser.ConfigParser(inline_comment_prefixes=("#",))
    pins.read_string(pins_file.read_text("utf-8"))
    return pins[arch].get(image, image)


@dataclass(frozen=True)
class ImageToolkit:
    """A CUDA toolkit that is installed in an image."""

    version: CudaVersion
    home: PurePosixPath
    gpu_codes: frozenset[int]  # the GPUs that its nvcc supports
    files: frozenset[str]  # the names in its include and library directories, and in the system's

    def has(self, package: catalogue.NvidiaPackage) -> bool:
        """Return whether the image has the headers and libraries of one of NVIDIA's packages."""
        headers = [name.rstrip("/") for name in catalogue.read_table("headers").get(package.name, "").split()]
        if headers and self.files.isdisjoint(headers):
            return False
        if is_base_package(package.name) or not package.link_names:
            return True
        return any(f"lib{name}.so" in self.files for name in package.link_names)


@dataclass(frozen=True, kw_only=True)
class ImageFacts:
    """What `inside/probe.sh` found in an image."""

    image: ContainerImage
    toolkits: tuple[ImageToolkit, ...]
    pythons: frozenset[str]  # the directory names in /opt/python
    installs_pythons: bool  # whether it can download a Python that it lacks, as manylinux can
    has_uv: bool
    cmake: tuple[int, ...]  # CMake's version, or () if it has none
    glibc: tuple[int, int]
    cores: int  # on macOS, the cores and the memory are those of the engine's virtual machine
    memory: int
    linker_output: str  # what its ld prints for DEFAULT_SCRIPT_ARGUMENTS

    def find_toolkit(self, cuda: CudaVersion) -> ImageToolkit | None:
        """Return the image's toolkit for a CUDA version, or None if the image has no CUDA at all.

        Raise an error if it has only other versions.
        """
        if not self.toolkits:
            return None
        for toolkit in self.toolkits:
            if toolkit.version.release == cuda.release:
                return toolkit
        versions = list(dict.fromkeys(str(toolkit.version) for toolkit in self.toolkits))
        raise SettingsError(
            f"the image {self.image.name} has CUDA {' and '.join(versions)}, not {cuda}",
            fix=f"pass --cuda {versions[0]}, or name another image; {{cuda}} in --image is filled in",
        )

    def require_python(self, python: PythonVersion) -> None:
        """Raise an error unless the image has, or can install, this Python, and has cibuildwheel's own."""
        # Imported here because cibuildwheel is slow to import, and a toolchain build loads this module too.
        from cibuildwheel.oci_container import OCIContainer

        # cibuildwheel runs its own small jobs with this Python, so every image that it pins has it.
        utility = PurePosixPath(OCIContainer.UTILITY_PYTHON).parents[1]
        if utility.name not in self.pythons:
            raise SettingsError(
                f"the image {self.image.name} has no {utility}, which cibuildwheel needs",
                fix="name an image that is based on manylinux",
            )
        if f"{python.interpreter_tag}-{python.abi_tag}" not in self.pythons and not self.installs_pythons:
            raise SettingsError(
                f"the image {self.image.name} has no Python {python}",
                fix=f"pass a --python that it has ({', '.join(sorted(self.pythons))}), or name another image",
            )


def probe_image(engine: Engine, image: ContainerImage) -> ImageFacts:
    """Run a short script in an image, with no network, and return what the image holds."""
    script = (INSIDE / "probe.sh").read_text("utf-8")
    command = ["/bin/bash", "-c", script, "probe", *DEFAULT_SCRIPT_ARGUMENTS]
    with engine.cleanup_label() as label:
        result = engine.capture("run", "--rm", "--network=none", label, *image.run_arguments, *command)
    facts, separator, linker_output = result.stdout.partition("\nlinker\n")
    if result.returncode or not separator:
        raise _cannot_start_error(engine, image, result.stderr or result.stdout)

    def values(name: str) -> list[str]:
        """Return the rest of each line that starts with this word."""
        return re.findall(rf"^{name} (.+)$", facts, re.MULTILINE)

    cmake_version: list[int] = []
    for version in values("cmake"):
        cmake_version += map(int, version.split("."))
    glibc_minors = re.findall(r"(?m)^glibc 2\.(\d+)", facts)
    memory_kib = max([0, *map(int, values("memory"))])
    return ImageFacts(
        image=image,
        toolkits=tuple(map(_parse_toolkit, values("toolkit"))),
        pythons=frozenset(PurePosixPath(folder).name for folder in values("python")),
        installs_pythons=bool(values("installs-pythons")),
        has_uv=bool(values("uv")),
        cmake=tuple(cmake_version),
        glibc=(2, max(map(int, glibc_minors), default=DEFAULT_GLIBC[1])),
        cores=max([1, *map(int, values("cores"))]),
        memory=memory_kib * 1024,
        linker_output=linker_output,
    )


def _parse_toolkit(line: str) -> ImageToolkit:
    """Parse the line that `inside/probe.sh` prints for a CUDA toolkit: its release, GPUs, files and directory."""
    release, gpus, files, home = line.split(" ", 3)
    major, minor = map(int, release.split("."))
    return ImageToolkit(
        version=CudaVersion(major, minor),
        home=PurePosixPath(home or "/"),
        gpu_codes=frozenset(map(int, re.findall(r"sm_(\d+)", gpus))),
        files=frozenset(files.split(",")),
    )


def _cannot_start_error(engine: Engine, image: ContainerImage, output: str) -> WheelkitError:
    """Return the error for an image that did not start, given the engine's output."""
    # If an emulator is registered without binfmt's F flag, the kernel looks for it inside the container.
    emulator_not_found = image.arch != host_arch() and re.search(r"(?m)^exec \S+: no such file", output)
    if "exec format error" not in output.lower() and not emulator_not_found:
        return ToolError(
            f"{engine.name} cannot start {image.name}: {last_line(output)}",
            fix=f"the image needs /bin/bash; check that `{engine.name} run --rm {image.name} true` works",
        )
    if sys.platform == "linux":
        fix = (
            "use --backend toolchain, which needs no set-up and is several times faster, or install "
            "qemu-user-static (on GitHub: docker/setup-qemu-action)"
        )
    else:
        fix = "turn on QEMU or Rosetta emulation in the engine's virtual machine"
    return ToolError(f"{engine.name} cannot run {image.arch} containers here: it has no emulation", fix=fix)


def write_toolkit(
    home: Path, arch: Arch, cuda: CudaVersion, session: Session, packages: Iterable[str]
) -> None:
    """Write a CUDA toolkit for a container of `arch` into `home`, with these further packages of NVIDIA's.

    To complete it, run its install_cuda.sh in that container.
    """
    lay_out_cuda(home, arch, cuda, session, packages, host=arch)
    for soname, source in link_stub_sources(home / "include").items():
        (home / "lib" / "stubs" / f"{soname}.c").write_text(source, "utf-8")
    shutil.copyfile(INSIDE / _INSTALL_CUDA_SCRIPT, home / _INSTALL_CUDA_SCRIPT)


def image_with_cuda(
    engine: Engine, base: ContainerImage, cuda: CudaVersion, session: Session, packages: Iterable[str] = ()
) -> ContainerImage:
    """Return an image that is `base` with a CUDA toolkit and these further packages of NVIDIA's."""
    names = sorted(set(packages))
    toolkit = choose_toolkit(session.index, base.arch, cuda, names, host=base.arch)

    def fill(folder: Path) -> None:
        progress.step(f"{base.name} has no CUDA: adding {cuda} to it")
        write_toolkit(folder, base.arch, cuda, session, names)

    script = [f"{_ADDED_CUDA_HOME}/{_INSTALL_CUDA_SCRIPT}"]
    return _extend_image(
        engine, base, cuda, identity=toolkit.identity(session.index), fill=fill, script=script
    )


def image_with_libraries(
    engine: Engine, base: ContainerImage, toolkit: ImageToolkit, session: Session, packages: Collection[str]
) -> ContainerImage:
    """Return an image that is `base` with any of NVIDIA's packages that the build needs and its toolkit lacks.

    The build needs `packages`, and those that every build needs.
    """
    index, cuda = session.index, toolkit.version
    known = [package for package in catalogue.packages().values() if package.cuda_major in (cuda.major, None)]
    present = {package.name for package in known if toolkit.has(package)}
    always_needed = {package.name for package in known if is_base_package(package.name)}
    if always_needed.union(packages) <= present:  # checked first, since it needs no index
        return base
    release = toolkit_release(index, cuda, base.arch)
    needed = target_wheels(index, release, base.arch, sorted(packages), present)
    missing = [wheel for wheel in needed if wheel.name not in present]
    if not missing:
        return base

    def fill(folder: Path) -> None:
        """Write the missing headers and libraries, and the script that adds them to the image's toolkit."""
        progress.step(f"{base.name} lacks {join_names([wheel.name for wheel in missing], 10)}: adding pip's")
        lay_out_libraries(folder, missing, session)
        shutil.copyfile(INSIDE / _ADD_LIBRARIES_SCRIPT, folder / _ADD_LIBRARIES_SCRIPT)

    identity = (toolkit.home, [index.content_hash(wheel) for wheel in missing])
    script = [f"/opt/added-cuda/{_ADD_LIBRARIES_SCRIPT}", str(toolkit.home)]
    return _extend_image(engine, base, cuda, identity=identity, fill=fill, script=script)


def _extend_image(
    engine: Engine,
    base: ContainerImage,
    cuda: CudaVersion,
    *,
    identity: object,
    fill: Callable[[Path], None],
    script: list[str],
) -> ContainerImage:
    """Return an image that is `base` with added files. The engine keeps it, so it is made only once.

    `fill` writes the files, and `identity` stands for them in the image's name. `script` is the path in the
    image of a script among those files, and its arguments. The files are copied to that script's directory,
    and the script is then run.
    """
    digest = hashlib.sha256(repr((__version__, base.id, identity)).encode()).hexdigest()[:12]
    name = f"{_EXTENDED_IMAGE_REPOSITORY}:{cuda}-{base.arch}-{digest}"
    with cache.locked(cache.section("cuda") / f"image-{digest}"):
        image = engine.local_image(name, base.arch)
        if image:
            return image
        with cache.scratch("toolkit") as folder, engine.cleanup_label() as label:
            fill(folder / "cuda")
            command = ["/bin/bash", *script]
            container = engine.run("create", "--network=none", label, *base.run_arguments, *command).strip()
            engine.run("cp", folder / "cuda", f"{container}:{PurePosixPath(script[0]).parent}")
            engine.run("start", "--attach", container)
            engine.run("commit", '--change=CMD ["/bin/bash"]', container, name)
    return engine.get_or_pull_image(name, base.arch, offline=True)
