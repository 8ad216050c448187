"""Find every CUDA toolkit on the machine, the files that each one lacks, and the one that a build would pick."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.cuda.torch import INCLUDED_HEADERS
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.doctor.host import Host, exists, glob_existing, load_requirements, read_or_empty, real_path

HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
NVCC = "nvcc"
CICC = "cicc"  # the compiler of device code, which nvcc runs
CUDART = "libcudart.so"
HOST_CONFIG = "crt/host_config.h"
_RUNTIME_API = "cuda_runtime_api.h"
RUNTIME_HEADERS = (_RUNTIME_API, "cuda.h", HOST_CONFIG)
_DRIVER_STUB = "libcuda.so"
_CCCL_HEADER = "nv/target"
_ON_PATH = "nvcc on PATH"
_TARGET_FOLDERS = {"aarch64": ("sbsa-linux", "aarch64-linux"), "x86_64": ("x86_64-linux",)}
_USUAL_PLACES = ("usr/local/cuda*", "opt/cuda*", "opt/nvidia/hpc_sdk/*/*/cuda/[0-9]*", "usr/lib/cuda")


@dataclass(frozen=True)
class MissingFile:
    """A file of a toolkit that a build would not find."""

    name: str
    found_in: Path | None = None  # a directory of the toolkit that does hold it, but where builds do not look
    detail: str = ""


@dataclass(frozen=True)
class InstalledToolkit:
    """A CUDA toolkit on this machine, whole or not."""

    home: Path
    layout: str  # nvidia, debian, pip, conda or unknown
    found_by: str
    version: CudaVersion | None  # that of its headers, or else of its nvcc or its runtime library
    nvcc: Path | None
    nvcc_version: CudaVersion | None
    nvcc_error: str | None  # what nvcc printed, if it does not run
    gpu_codes: tuple[int, ...]  # the sm numbers that nvcc compiles for, in rising order
    host_config: Path | None
    missing: tuple[MissingFile, ...]

    @property
    def can_build(self) -> bool:
        """Whether nvcc runs, and nothing is missing but headers that only some projects include."""
        optional = (*INCLUDED_HEADERS, _CCCL_HEADER)
        return not self.nvcc_error and all(file.name in optional for file in self.missing)


def pick_cuda_home(host: Host) -> tuple[Path, str]:
    """Return the directory that torch's extensions and most setup.py files take CUDA from, and the reason."""
    for variable in HOME_VARIABLES:
        if value := host.environ.get(variable):
            return Path(value), variable
    if nvcc := host.which(NVCC):
        return nvcc.parent.parent, _ON_PATH
    return host.root / "usr/local/cuda", "the default directory"


def find_toolkits(host: Host, site_folders: Sequence[Path]) -> list[InstalledToolkit]:
    """Return each toolkit on the machine once. The directory that a build would pick counts even if it is empty."""
    picked_home, _ = pick_cuda_home(host)
    toolkits: dict[Path, InstalledToolkit] = {}
    for home, found_by in _candidate_homes(host, site_folders):
        real_home = real_path(home)
        is_picked = real_home == real_path(picked_home) and exists(home)
        if real_home not in toolkits and (is_picked or _holds_cuda(home, host)):
            toolkits[real_home] = _examine_toolkit(home, found_by, host)
    return list(toolkits.values())


def _candidate_homes(host: Host, site_folders: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each directory that may hold a CUDA toolkit, with the variable or other clue that named it."""
    for variable in HOME_VARIABLES:
        if value := host.environ.get(variable):
            yield Path(value), variable
    for folder in host.search_path("PATH"):
        nvcc = folder / NVCC
        if exists(nvcc):
            yield nvcc.parent.parent, _ON_PATH
            yield real_path(nvcc).parent.parent, _ON_PATH
    for pattern in _USUAL_PLACES:
        for home in glob_existing(host.root, pattern):
            yield home, "a usual directory"
    yield host.root / "usr", "a usual directory"
    for prefix in host.search_path("CONDA_PREFIX"):
        yield prefix, "CONDA_PREFIX"
    for site in site_folders:
        for home in glob_existing(site, "nvidia/cu[0-9][0-9]") + glob_existing(site, "nvidia/cuda_runtime"):
            yield home, "the Python environment"


def _holds_cuda(home: Path, host: Host) -> bool:
    """Return whether a directory has nvcc, or CUDA's runtime headers or library."""
    patterns = ["bin/nvcc", f"include/{_RUNTIME_API}", f"targets/*/include/{_RUNTIME_API}"]
    for folder in ("lib", "lib64", "targets/*/lib", f"lib/{host.arch}-linux-gnu"):
        patterns.append(f"{folder}/{CUDART}*")
    return any(glob_existing(home, pattern) for pattern in patterns)


def _layout_of(home: Path, host: Host) -> str:
    """Return how a toolkit was installed: "debian", "pip", "conda", "nvidia" or "unknown"."""
    if real_path(home) in (real_path(host.root / "usr"), real_path(host.root / "usr/lib/cuda")):
        return "debian"
    if home.parent.name == "nvidia" and not exists(home / "lib64"):
        return "pip"
    if exists(home / "conda-meta"):
        return "conda"
    if any(exists(home / part) for part in ("nvvm", "targets", "include/cuda.h")):
        return "nvidia"
    return "unknown"  # an nvcc that is a link or a wrapper leads builds to a directory that is no toolkit


def _folders_in_flags(host: Host, option_pattern: str, *variables: str) -> list[Path]:
    """Return the directories that variables such as CFLAGS give to an option, as in `-Idir` or `-I dir`."""
    words = []
    for variable in variables:
        words += ["", *host.shell_words(variable)]
    folders = re.findall(rf"\0(?:{option_pattern})\0?([^\0]+)", "\0".join(words))
    return [Path(folder) for folder in folders]


def _header_search_path(home: Path, host: Host) -> list[Path]:
    """Return the directories where a build with this toolkit would look for headers."""
    given = host.search_path("CPATH") + host.search_path("CPLUS_INCLUDE_PATH")
    given += _folders_in_flags(host, "-I|-isystem", "CPPFLAGS", "CFLAGS", "CXXFLAGS")
    return [home / "include", *given, host.root / "usr/local/include", host.root / "usr/include"]


def _library_search_path(home: Path, host: Host) -> list[Path]:
    """Return the directories where a build with this toolkit would look for libraries to link."""
    given = host.search_path("LIBRARY_PATH") + _folders_in_flags(host, "-L", "LDFLAGS")
    system = [host.root / folder for folder in (f"usr/lib/{host.arch}-linux-gnu", "usr/lib64", "usr/lib")]
    return [home / "lib64", home / "lib64/stubs", *given, *system]


def _folder_with(name: str, folders: Sequence[Path]) -> Path | None:
    """Return the first of `folders` that holds a file of this name."""
    return next((folder for folder in folders if exists(folder / name)), None)


def _toolkit_prefixes(home: Path, layout: str, nvcc: Path | None, host: Host) -> list[Path]:
    """Return the directories whose include and lib belong to a toolkit, whether or not builds look there."""
    prefixes = [home / "targets" / name for name in _TARGET_FOLDERS.get(host.arch, ())]
    prefixes.append(home)
    if layout == "pip" and home.name == "cuda_runtime":  # CUDA 12 has a directory for each package
        prefixes += glob_existing(home.parent, "*")
    if nvcc:
        prefixes.append(real_path(nvcc).parent.parent)
    return prefixes


def _examine_toolkit(home: Path, found_by: str, host: Host) -> InstalledToolkit:
    """Return a toolkit's layout, versions and missing files."""
    layout = _layout_of(home, host)
    nvcc = home / "bin" / NVCC if exists(home / "bin" / NVCC) else None
    prefixes = _toolkit_prefixes(home, layout, nvcc, host)
    header_folders = [prefix / "include" for prefix in prefixes]
    library_folders: list[Path] = []
    for prefix in prefixes:
        library_folders += [prefix / name for name in ("lib64", "lib", "lib64/stubs", "lib/stubs")]
    library_folders.append(home / f"lib/{host.arch}-linux-gnu")
    header_path = _header_search_path(home, host)

    missing = [] if nvcc else [MissingFile(NVCC)]
    # A script named nvcc, such as Debian's, runs a real one that lies elsewhere with its cicc.
    is_real_nvcc = nvcc and layout != "debian" and load_requirements(nvcc)
    if is_real_nvcc and not _folder_with(f"nvvm/bin/{CICC}", prefixes):
        missing.append(MissingFile(CICC))
    for name in (*RUNTIME_HEADERS, _CCCL_HEADER, *INCLUDED_HEADERS):
        if not _folder_with(name, header_path) and not _folder_with(f"cccl/{name}", header_path):
            missing.append(MissingFile(name, found_in=_folder_with(name, header_folders)))
    for name in (CUDART, _DRIVER_STUB):
        if library := _missing_library(name, _library_search_path(home, host), library_folders, host):
            missing.append(library)

    works, output = host.run(nvcc, "--version") if nvcc else (True, "")
    nvcc_version = _matched_version(re.search(r"release (\d+)\.(\d+)", output))
    config_folder = _folder_with(HOST_CONFIG, header_folders + header_path)
    if layout == "debian":  # its headers are among the system's
        header_folders += header_path
    return InstalledToolkit(
        home=home,
        layout=layout,
        found_by=found_by,
        version=_header_version(header_folders) or nvcc_version or _runtime_version(home, library_folders),
        nvcc=nvcc,
        nvcc_version=nvcc_version,
        nvcc_error=None if works else output,
        gpu_codes=_gpu_codes(nvcc, host) if nvcc and works else (),
        host_config=config_folder / HOST_CONFIG if config_folder else None,
        missing=tuple(missing),
    )


def _gpu_codes(nvcc: Path, host: Host) -> tuple[int, ...]:
    """Return the sm numbers of the GPUs that an nvcc can compile for."""
    works, output = host.run(nvcc, "--list-gpu-code")
    if not works:
        return ()
    return tuple(sorted({int(code) for code in re.findall(r"sm_(\d+)", output)}))


def _missing_library(
    name: str, search_path: Sequence[Path], toolkit_folders: Sequence[Path], host: Host
) -> MissingFile | None:
    """Return why the linker would not find a library, or None if it would. It skips one for another architecture."""
    arch_by_folder = {}
    for folder in (*search_path, *toolkit_folders):
        if exists(folder / name):
            needs = load_requirements(folder / name)
            arch_by_folder[folder] = needs.arch if needs else host.arch
    usable = [folder for folder, arch in arch_by_folder.items() if arch == host.arch]
    if any(folder in search_path for folder in usable):
        return None
    if usable:
        return MissingFile(name, found_in=usable[0])
    if arch_by_folder:
        other_arch, *_ = arch_by_folder.values()
        return MissingFile(name, detail=f"the one there is for {other_arch}")
    if versioned := _versioned_libraries(name, toolkit_folders):
        return MissingFile(name, detail=f"there is only {versioned[0].name}")
    return MissingFile(name)


def _versioned_libraries(name: str, folders: Sequence[Path]) -> list[Path]:
    """Return a library's files that have a version in their name, such as libcudart.so.13."""
    found = []
    for folder in folders:
        found += glob_existing(folder, f"{name}.*")
    return found


def _matched_version(match: re.Match[str] | None) -> CudaVersion | None:
    """Return the version whose major and optional minor are a match's two groups."""
    return CudaVersion(int(match[1]), int(match[2] or 0)) if match else None


def _header_version(folders: Sequence[Path]) -> CudaVersion | None:
    """Return the CUDA version that the runtime's header states."""
    folder = _folder_with(_RUNTIME_API, folders)
    if not folder:
        return None
    define = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", read_or_empty(folder / _RUNTIME_API))
    if not define:
        return None
    major, rest = divmod(int(define[1]), 1000)  # 12080 is 12.8
    return CudaVersion(major, rest // 10)


def _runtime_version(home: Path, library_folders: Sequence[Path]) -> CudaVersion | None:
    """Return the CUDA version from a toolkit's version.json, or else from the name of its runtime library."""
    if stated := re.search(r'"version"\s*:\s*"(\d+)\.(\d+)', read_or_empty(home / "version.json")):
        return _matched_version(stated)
    names = [real_path(path).name for path in _versioned_libraries(CUDART, library_folders)]
    return _matched_version(re.search(r"\.so\.(\d+)(?:\.(\d+))?", max(names, key=len, default="")))
