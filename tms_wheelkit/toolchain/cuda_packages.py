"""Choosing and unpacking the NVIDIA packages that a CUDA folder is made of."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit.cuda.versions import KNOWN_VERSIONS, CudaVersion
from tms_wheelkit.errors import SettingsError, ToolError
from tms_wheelkit.platforms import Arch, PythonVersion
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.index import Index
from tms_wheelkit.providers.model import Platform
from tms_wheelkit.providers.toolkit import ToolkitRelease, toolkit_release
from tms_wheelkit.toolchain import conda

# Small, and needed by nearly every build. A release has only some of them.
_ALWAYS = (
    "nvidia-cuda-runtime", "nvidia-cuda-crt", "nvidia-cuda-cccl", "nvidia-cuda-culibos", "nvidia-nvtx",
    "nvidia-cuda-profiler-api", "nvidia-nvml-dev",
)  # fmt: skip
# In CUDA 12 this one holds the crt headers, and no nvcc.
CUDA_12_COMPILER = "nvidia-cuda-nvcc-cu12"
HOST_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-nvvm")
_OLDEST = (12, 8)


def is_always_there(name: str) -> bool:
    return name.removesuffix("-cu12") in _ALWAYS or name == CUDA_12_COMPILER


def buildable_release(index: Index, cuda: CudaVersion, arch: Arch) -> ToolkitRelease:
    if cuda.release < _OLDEST:
        raise SettingsError(
            f"the toolchain backend cannot build with CUDA {cuda}", fix=f"use {KNOWN_VERSIONS}"
        )
    return toolkit_release(index, cuda, arch)


def target_wheels(
    index: Index, release: ToolkitRelease, arch: Arch, named: Iterable[str], at_hand: Collection[str]
) -> list[IndexFile]:
    """The packages that every build needs, those named that are not at hand, and those that they require."""
    always = [name for name in release.pins if is_always_there(name)]
    waiting = [*always, *(name for name in named if name not in at_hand)]
    chosen: dict[str, IndexFile] = {}
    while waiting:
        name = canonicalize_name(waiting.pop(0))
        if name not in chosen:
            chosen[name] = wheel_of(index, release, name, arch)
            required = (canonicalize_name(one.name) for one in index.requires(chosen[name]))
            if name not in always:
                waiting += (other for other in required if other in release.pins and other not in at_hand)
    return list(chosen.values())


def wheel_of(index: Index, release: ToolkitRelease, name: str, arch: Arch) -> IndexFile:
    """The toolkit's own version, or the newest of a package that is released apart from it."""
    requirement = Requirement(f"{name}=={release.pins[name]}" if name in release.pins else name)
    if file := index.best_wheel(requirement, Platform(arch, PythonVersion.running())):
        return file
    raise SettingsError(
        f"the index has no {requirement} for {arch}, which CUDA {release.version} needs here",
        fix="choose another --cuda, or add an index that has it",
    )


def unpacked(index: Index, file: IndexFile) -> Path:
    def fill(folder: Path) -> None:
        import zipfile
        import zlib

        try:
            with zipfile.ZipFile(index.download(file)) as archive:
                for member in archive.infolist():
                    path = Path(archive.extract(member, folder))
                    if path.parent.name == "bin" or ".so" in path.suffixes:
                        path.chmod(0o755)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ToolError(f"cannot unpack {file.filename}: {error}", fix="check the index's copy") from None

    return conda.cached_part(
        file.filename.partition("-py")[0], (file.filename, file.sha256), fill, section="cuda"
    )


def files_below(folder: Path) -> Iterator[tuple[Path, PurePosixPath]]:
    return ((path, PurePosixPath(path.relative_to(folder))) for path in folder.rglob("*") if path.is_file())


def installed_packages(site_packages: Path) -> dict[str, list[tuple[Path, PurePosixPath]]]:
    """The files of NVIDIA's libraries in an environment, less the parts that must match the compiler."""
    from importlib.metadata import PathDistribution

    from tms_wheelkit.cuda import catalogue

    found: dict[str, list[tuple[Path, PurePosixPath]]] = {}
    for distribution in map(PathDistribution, sorted(site_packages.glob("nv*.dist-info"))):
        name = canonicalize_name(distribution.name)
        if catalogue.package_named(name) and not is_always_there(name) and name not in HOST_PACKAGES:
            found[name] = [(site_packages / file, file) for file in distribution.files or ()]
    return found
