"""All that is known of torch: its libraries, its versions, the CUDA of each, and how its extensions build."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit.cuda.gpus import GpuTarget
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.elf.facts import Elf

TORCH = "torch"
TORCH_LIBRARY_FOLDER = "torch/lib"
TORCH_LIBRARY_PREFIXES = ("libtorch", "libc10")  # for matching globs, where no whole name is known
# Its CUDA headers include these, so every extension needs them to compile.
INCLUDED_HEADERS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
# What one compiler may take for a source that includes its headers.
MEMORY_PER_COMPILER = 4 * 2**30

_LIBRARY = re.compile(
    r"lib(torch(_cpu|_cuda|_python|_cuda_linalg|_nvshmem)?|c10(_cuda)?|shm|caffe2_nvrtc)\.so"
)
_CUDA_RUNTIME = re.compile(r"cuda-toolkit|nvidia-cuda-runtime(-cu\d+)?")
# Functions, data, vtables and type information in its namespaces, and what libtorch_python has outside them.
_CXX_SYMBOL = re.compile(
    r"_Z(?:T[VISHW]|GV)?Z?N[KRO]*(?:2at|3c10|4c10d|5torch|6caffe2)\d"
    r"|(?:_Z\d+)?THP[A-Z]|_ZN8pybind116detail11type_casterIN(?:2at|3c10)\d"
)
# As in +cu130torch2.11, +torch2.9.1cxx11abiTRUE, +pt29cu128 and +pt210. Not +torch211, which may mean 2.1.1.
_LABEL = re.compile(
    r"torch\.?(\d)\.(\d+)|torch([12])(\d)(?!\.?\d)|(?<![a-z])pt([12])(?:\.(\d+)|(1?\d)(?!\.?\d))"
)
TorchAbi = Literal["c++", "stable"]


def is_torch_library(name: str) -> bool:
    return bool(_LIBRARY.fullmatch(name))


def is_cxx_symbol(name: str) -> bool:
    return bool(_CXX_SYMBOL.match(name))


def torch_abi(elves: Iterable[Elf]) -> TorchAbi | None:
    """The interface through which these files use torch. What they define for each other does not count.

    The C++ one holds within one minor release, and the stable one for all later releases too.
    """
    tables = [(elf.symbols, any(map(is_torch_library, elf.needed))) for elf in elves if elf.symbols]
    abi: TorchAbi | None = None
    for symbols, links_torch in tables:
        stable = ("aoti_torch_", "torch_") if links_torch else ("aoti_torch_",)
        for each in symbols.imports:
            is_cxx = is_cxx_symbol(each.name)
            if each.weak or not (is_cxx or each.name.startswith(stable)):
                continue
            if not any(each.name in other.exports for other, _ in tables):
                if is_cxx:
                    return "c++"
                abi = "stable"
    return abi


class InstalledTorch(NamedTuple):
    version: str
    cuda: CudaVersion | None


def installed_torch(site_packages: Path) -> InstalledTorch | None:
    """From its version.py, since importing it takes seconds and it may be for another architecture."""
    try:
        text = (site_packages / TORCH / "version.py").read_text("utf-8", errors="replace")
    except OSError:
        return None
    facts = dict(re.findall(r"(?m)^(\w+)[^=\n]*= *['\"](.*?)['\"]", text))
    return InstalledTorch(facts.get("__version__", ""), _cuda_at_start(facts.get("cuda", "")))


def cuda_of_release(version: Version, requires: Iterable[Requirement]) -> CudaVersion | None:
    """By a label such as +cu128, or else by the CUDA that its requirements, those in force, pin."""
    if label := re.match(r"cu\d{3,4}", version.local or ""):
        return CudaVersion.parse(label[0])
    pins = (
        _cuda_at_start(clause.version)
        for requirement in requires
        if _CUDA_RUNTIME.fullmatch(canonicalize_name(requirement.name))
        for clause in requirement.specifier
        if clause.operator in ("==", ">=", "~=")
    )
    return next(filter(None, pins), None)


def _cuda_at_start(text: str) -> CudaVersion | None:
    release = re.match(r"(\d+)\.(\d+)", text)
    return CudaVersion(int(release[1]), int(release[2])) if release else None


def minor_in_label(version: Version) -> tuple[int, int] | None:
    """The torch that a local version such as +cu130torch2.9 or +pt210cu130 names."""
    if not (label := _LABEL.search(version.local or "")):
        return None
    major, minor = map(int, filter(None, label.groups()))
    return major, minor


def fits_cuda(torch_cuda: CudaVersion, build_cuda: CudaVersion) -> bool:
    """torch pins its CUDA libraries, and a wheel needs at least those that it was built with."""
    return torch_cuda.major == build_cuda.major and torch_cuda.minor >= build_cuda.minor


def abi_range(built_against: Version, newest: Version) -> SpecifierSet:
    """The releases that load an extension: the C++ interface holds within one minor release only."""
    return SpecifierSet(f">={built_against},<{newest.major}.{newest.minor + 1}")


def admits_one_minor(specifier: SpecifierSet) -> bool:
    """Releases that are yet to come count too, so only the bounds are looked at."""
    named = (re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", clause.version) for clause in specifier)
    bounds = [[int(part or 0) for part in match.groups()] for match in named if match]
    near = [(1, 0, 0), (99, 0, 0)] + [
        (major, max(minor + step, 0), each)
        for major, minor, patch in bounds
        for step in (-1, 0, 1)
        for each in (0, patch, patch + 1)
    ]
    return len({release[:2] for release in near if specifier.contains(".".join(map(str, release)))}) <= 1


def arch_list(gpus: Sequence[GpuTarget]) -> str:
    """The value of TORCH_CUDA_ARCH_LIST. Not every torch knows the families, such as 10.0f."""
    entries = (
        f"{gpu.sm // 10}.{gpu.sm % 10}{gpu.suffix.replace('f', '')}{'+PTX' if gpu.ptx else ''}"
        for gpu in gpus
    )
    return ";".join(dict.fromkeys(entries))


def build_variables(cuda: CudaVersion, gpus: Sequence[GpuTarget]) -> dict[str, str]:
    variables = {
        "TORCH_CUDA_ARCH_LIST": arch_list(gpus),
        "FORCE_CUDA": "1",  # what most extensions take to mean "though there is no GPU here"
    }
    if cuda.major == 12:  # torch refuses gcc 14 with any CUDA 12, though nvcc takes it from 12.8 on
        variables["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"
    return variables


def admits_named(requires: Iterable[Requirement], version: str) -> bool:
    """Whether a wheel with these requirements takes a --torch. For 2.11, any patch will do."""
    releases = [f"{version}.{patch}" for patch in range(100)] if version.count(".") == 1 else [version]
    bounds = (each.specifier for each in requires if canonicalize_name(each.name) == TORCH)
    return all(any(bound.filter(releases)) for bound in bounds)


def releases_named(version: str) -> SpecifierSet:
    """Those that a --torch means: 2.11 is any patch of it."""
    return SpecifierSet(f"=={version}" + (".*" if version.count(".") == 1 else ""))
