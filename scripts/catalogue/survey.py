"""The file list and requirements of every Linux wheel of NVIDIA's library packages."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.index.toolkit import read_pins
from tms_wheelkit.platforms import ARCHES, Arch

# Packages outside the toolkit, each with the CUDA majors that it is made for.
OTHER_PACKAGES = {
    "cutensor": (11, 12, 13),
    "nvidia-cudnn": (11, 12, 13),
    "nvidia-cudss": (12, 13),
    "nvidia-cusparselt": (12, 13),
    "nvidia-libnvcomp": (12, 13),
    "nvidia-nccl": (11, 12, 13),
    "nvidia-nvjpeg2k": (11, 12, 13),
    "nvidia-nvshmem": (11, 12, 13),
    "nvidia-nvtiff": (11, 12, 13),
}
CPU_PACKAGES = ("nvpl-blas", "nvpl-fft", "nvpl-lapack", "nvpl-rand", "nvpl-sparse", "nvpl-tensor")
# Other files (libOpenCL.so.1, libcheckpoint.so, the driver's stubs) share their names with other people's.
_OWN_LIBRARY = re.compile(r"(?!.*/stubs/)(.*/)?(lib)?(cu|nv|npp|nccl)[^/.]*(\.alt)?\.so[.\d]*")
_LINKABLE = re.compile(r"(?!.*/stubs/).*/lib((?:cu|nv|npp|nccl)[^/.]*)\.(?:a|so[.\d]*)")


@dataclass(frozen=True)
class Wheel:
    file: IndexFile
    arch: Arch
    requires: tuple[str, ...]
    libraries: dict[str, int]
    headers: frozenset[str]
    link_names: frozenset[str]

    @property
    def own_libraries(self) -> dict[str, str]:
        """Paths by soname. Of the copies libx.so, libx.so.3 and libx.so.3.9.1, that is the middle one."""
        best: dict[str, str] = {}
        for path in sorted(
            filter(_OWN_LIBRARY.fullmatch, self.libraries), key=lambda p: (p.endswith(".so"), p)
        ):
            best.setdefault(path.partition(".so")[0], path)
        return {path.rpartition("/")[2]: path for path in best.values()}


@dataclass(frozen=True)
class Project:
    name: str
    cuda_major: int | None
    in_toolkit: bool
    wheels: list[Wheel]  # oldest first


def toolkit_wheels(index: Index) -> list[IndexFile]:
    return [file for file in index.files(TOOLKIT) if file.is_wheel and file.version.major > 0]


def survey(index: Index, pool: ThreadPoolExecutor) -> list[Project]:
    toolkit = {
        name: file.version.major
        for file in toolkit_wheels(index)
        for name in read_pins(index.metadata(file).requires)
    }
    others = {f"{stem}-cu{major}": major for stem, majors in OTHER_PACKAGES.items() for major in majors}
    projects = []
    for name, major in sorted({**toolkit, **others, **dict.fromkeys(CPU_PACKAGES)}.items()):
        files = {
            (file.version, arch): file
            for file in index.files(name)
            for arch in ARCHES
            if "linux" in file.filename and file.filename.endswith(f"_{arch}.whl")
        }
        wheels = list(pool.map(lambda item: _read(index, item[1], item[0][1]), sorted(files.items())))
        print(f"{name}: {len(wheels)} wheels", flush=True)
        if wheels:
            projects.append(Project(name, major, name in toolkit, wheels))
    return projects


def _read(index: Index, file: IndexFile, arch: Arch) -> Wheel:
    names = index.cached_fact(file, "names", lambda: index.read_archive(file, lambda zip_: zip_.namelist()))
    return Wheel(
        file,
        arch,
        tuple(index.metadata(file).requires),
        index.layout(file).libraries,
        frozenset(name.partition("/include/")[2] for name in names if "/include/" in name),
        frozenset(match[1] for name in names if (match := _LINKABLE.fullmatch(name))),
    )
