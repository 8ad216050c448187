"""Every CUDA install on the machine, and the one that a build would pick."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.cuda.torch import INCLUDED_HEADERS
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.doctor.host import Host, exists, load_needs, matching, real, text_of

HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
NVCC, CICC, CUDART, DRIVER_STUB = "nvcc", "cicc", "libcudart.so", "libcuda.so"
RUNTIME_HEADERS = ("cuda_runtime_api.h", "cuda.h", "crt/host_config.h")
CCCL_HEADER = "nv/target"
_ON_PATH = "nvcc on PATH"
_TARGETS = {"aarch64": ("sbsa-linux", "aarch64-linux"), "x86_64": ("x86_64-linux",)}
_USUAL_PLACES = ("usr/local/cuda*", "opt/cuda*", "opt/nvidia/hpc_sdk/*/*/cuda/[0-9]*", "usr/lib/cuda")


@dataclass(frozen=True)
class Gap:
    """A file that a build would not find."""

    name: str
    nearby: Path | None = None  # a folder of the same install that does hold it
    detail: str = ""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    layout: str
    found_by: tuple[str, ...]
    version: CudaVersion | None  # of its headers, else of its nvcc or its runtime
    nvcc: Path | None
    nvcc_version: CudaVersion | None
    nvcc_trouble: str | None
    gpu_codes: tuple[int, ...]
    host_config: Path | None
    gaps: tuple[Gap, ...]

    @property
    def can_build(self) -> bool:
        optional = (*INCLUDED_HEADERS, CCCL_HEADER)
        return not self.nvcc_trouble and all(gap.name in optional for gap in self.gaps)


def picked_home(host: Host) -> tuple[Path, str]:
    """The folder that torch's extensions and most setup.py files take, and why."""
    for variable in HOME_VARIABLES:
        if value := host.environ.get(variable):
            return Path(value), variable
    if nvcc := host.which(NVCC):
        return nvcc.parent.parent, _ON_PATH
    return host.root / "usr/local/cuda", "the default directory"


def find_toolkits(host: Host, site_folders: Sequence[Path]) -> list[Toolkit]:
    found: dict[Path, tuple[Path, list[str]]] = {}
    picked = real(picked_home(host)[0])
    for home, how in _candidates(host, site_folders):
        if _holds_cuda(home, host) or (real(home) == picked and exists(home)):
            found.setdefault(real(home), (home, []))[1].append(how)
    return [_examine(home, tuple(dict.fromkeys(hows)), host) for home, hows in found.values()]


def _candidates(host: Host, site_folders: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    yield from ((Path(host.environ[name]), name) for name in HOME_VARIABLES if host.environ.get(name))
    for nvcc in (folder / NVCC for folder in host.folders("PATH")):
        if exists(nvcc):
            yield nvcc.parent.parent, _ON_PATH
            yield real(nvcc).parent.parent, _ON_PATH
    for pattern in _USUAL_PLACES:
        yield from ((home, "a usual directory") for home in matching(host.root, pattern))
    yield host.root / "usr", "a usual directory"
    yield from ((prefix, "CONDA_PREFIX") for prefix in host.folders("CONDA_PREFIX"))
    for site in site_folders:
        for pattern in ("nvidia/cu[0-9][0-9]", "nvidia/cuda_runtime"):
            yield from ((home, "the Python environment") for home in matching(site, pattern))


def _holds_cuda(home: Path, host: Host) -> bool:
    marks = ["bin/nvcc", "include/cuda_runtime_api.h", "targets/*/include/cuda_runtime_api.h"]
    marks += [
        f"{folder}/{CUDART}*" for folder in ("lib", "lib64", "targets/*/lib", f"lib/{host.arch}-linux-gnu")
    ]
    return any(matching(home, mark) for mark in marks)


def _layout(home: Path, host: Host) -> str:
    if real(home) in (real(host.root / "usr"), real(host.root / "usr/lib/cuda")):
        return "debian"
    if home.parent.name == "nvidia" and not exists(home / "lib64"):
        return "pip"
    if exists(home / "conda-meta"):
        return "conda"
    # An nvcc that is a link or a wrapper leads builds to a folder that is no toolkit.
    return (
        "nvidia" if any(exists(home / part) for part in ("nvvm", "targets", "include/cuda.h")) else "unknown"
    )


def _flag_folders(host: Host, options: str, *variables: str) -> list[Path]:
    flags = "\0".join(word for variable in variables for word in ("", *host.words(variable)))
    return [Path(folder) for folder in re.findall(rf"\0(?:{options})\0?([^\0]+)", flags)]


def _searched_for_headers(home: Path, host: Host) -> list[Path]:
    given = [*host.folders("CPATH"), *host.folders("CPLUS_INCLUDE_PATH")]
    given += _flag_folders(host, "-I|-isystem", "CPPFLAGS", "CFLAGS", "CXXFLAGS")
    return [home / "include", *given, host.root / "usr/local/include", host.root / "usr/include"]


def _searched_for_libraries(home: Path, host: Host) -> list[Path]:
    given = [*host.folders("LIBRARY_PATH"), *_flag_folders(host, "-L", "LDFLAGS")]
    system = [host.root / folder for folder in (f"usr/lib/{host.arch}-linux-gnu", "usr/lib64", "usr/lib")]
    return [home / "lib64", home / "lib64/stubs", *given, *system]


def _first(folders: Sequence[Path], name: str) -> Path | None:
    return next((folder for folder in folders if exists(folder / name)), None)


def _examine(home: Path, found_by: tuple[str, ...], host: Host) -> Toolkit:
    layout = _layout(home, host)
    nvcc = home / "bin" / NVCC if exists(home / "bin" / NVCC) else None
    # What belongs to this install without being where builds look.
    parts = [*(home / "targets" / name for name in _TARGETS.get(host.arch, ())), home]
    parts += matching(home.parent, "*") if layout == "pip" and home.name == "cuda_runtime" else []
    parts += [real(nvcc).parent.parent] if nvcc else []
    own_headers = [part / "include" for part in parts]
    own_libraries = [part / name for part in parts for name in ("lib64", "lib", "lib64/stubs", "lib/stubs")]
    own_libraries.append(home / f"lib/{host.arch}-linux-gnu")
    headers, libraries = _searched_for_headers(home, host), _searched_for_libraries(home, host)

    gaps = [] if nvcc else [Gap(NVCC)]
    # A script named nvcc, such as Debian's, runs one that lies elsewhere.
    if nvcc and layout != "debian" and load_needs(nvcc) and not _first(parts, f"nvvm/bin/{CICC}"):
        gaps.append(Gap(CICC))
    for name in (*RUNTIME_HEADERS, CCCL_HEADER, *INCLUDED_HEADERS):
        if not _first(headers, name) and not _first(headers, f"cccl/{name}"):
            gaps.append(Gap(name, _first(own_headers, name)))
    gaps += filter(
        None, (_library_gap(name, libraries, own_libraries, host) for name in (CUDART, DRIVER_STUB))
    )

    works, said = host.ask(nvcc, "--version") if nvcc else (True, "")
    nvcc_version = _version(re.search(r"release (\d+)\.(\d+)", said))
    listed, codes = host.ask(nvcc, "--list-gpu-code") if nvcc and works else (False, "")
    config = _first([*own_headers, *headers], "crt/host_config.h")
    own_headers += headers if layout == "debian" else []
    return Toolkit(
        home=home,
        layout=layout,
        found_by=found_by,
        version=_header_version(own_headers) or nvcc_version or _runtime_version(home, own_libraries),
        nvcc=nvcc,
        nvcc_version=nvcc_version,
        nvcc_trouble=None if works else said,
        gpu_codes=tuple(sorted({int(code) for code in re.findall(r"sm_(\d+)", codes) if listed})),
        host_config=config and config / "crt/host_config.h",
        gaps=tuple(gaps),
    )


def _library_gap(name: str, searched: Sequence[Path], own: Sequence[Path], host: Host) -> Gap | None:
    """The linker passes over a library for another architecture."""
    machines = {
        folder: (load_needs(folder / name) or (host.arch,))[0]
        for folder in (*searched, *own)
        if exists(folder / name)
    }
    usable = [folder for folder, machine in machines.items() if machine == host.arch]
    if not set(usable).isdisjoint(searched):
        return None
    if usable:
        return Gap(name, usable[0])
    if machines:
        return Gap(name, detail=f"the one there is for {next(iter(machines.values()))}")
    versioned = [path.name for folder in own for path in matching(folder, f"{name}.*")]
    return Gap(name, detail=f"there is only {versioned[0]}" if versioned else "")


def _version(match: re.Match[str] | None) -> CudaVersion | None:
    return CudaVersion(int(match[1]), int(match[2] or 0)) if match else None


def _header_version(folders: Sequence[Path]) -> CudaVersion | None:
    folder = _first(folders, RUNTIME_HEADERS[0])
    number = folder and re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text_of(folder / RUNTIME_HEADERS[0]))
    return CudaVersion(int(number[1]) // 1000, int(number[1]) % 1000 // 10) if number else None


def _runtime_version(home: Path, folders: Sequence[Path]) -> CudaVersion | None:
    if stated := re.search(r'"version"\s*:\s*"(\d+)\.(\d+)', text_of(home / "version.json")):
        return _version(stated)
    names = [real(path).name for folder in folders for path in matching(folder, f"{CUDART}.*")]
    return _version(re.search(r"\.so\.(\d+)(?:\.(\d+))?", max(names, key=len, default="")))
