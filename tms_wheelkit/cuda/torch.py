"""What the tool knows about torch: its libraries, its versions, their CUDA, and how extensions are built."""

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
# torch's CUDA headers include these, so every extension needs them to compile.
INCLUDED_HEADERS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h")
# A release that has CUDA 13 on both architectures, and whose headers take C++17.
TORCH_FOR_CXX_17 = "2.11"
# The memory that one compiler may take for a source that includes torch's headers.
MEMORY_PER_COMPILER = 4 * 2**30

_LIBRARY = re.compile(
    r"lib(torch(_cpu|_cuda|_python|_cuda_linalg|_nvshmem)?|c10(_cuda)?|shm|caffe2_nvrtc)\.so"
)
_CUDA_RUNTIME = re.compile(r"cuda-toolkit|nvidia-cuda-runtime(-cu\d+)?")
# Functions, data, vtables and type information in torch's namespaces, and what libtorch_python has outside them.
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
    """Return whether this is the name of one of torch's own libraries, such as libc10.so."""
    return bool(_LIBRARY.fullmatch(name))


def is_cxx_symbol(name: str) -> bool:
    """Return whether a symbol belongs to torch's C++ interface."""
    return bool(_CXX_SYMBOL.match(name))


def torch_abi(elves: Iterable[Elf]) -> TorchAbi | None:
    """Return the interface through which these files use torch, or None if they do not use it.

    The C++ interface holds within one minor release, and the stable one for all later releases too. Symbols
    that the files define for each other do not count.
    """
    tables = [(elf.symbols, elf.needed) for elf in elves if elf.symbols]
    abi: TorchAbi | None = None
    for symbols, needed in tables:
        links_torch = any(map(is_torch_library, needed))
        stable_prefixes = ("aoti_torch_", "torch_") if links_torch else ("aoti_torch_",)
        for symbol in symbols.imports:
            is_cxx = is_cxx_symbol(symbol.name)
            if symbol.weak or not (is_cxx or symbol.name.startswith(stable_prefixes)):
                continue
            if any(symbol.name in other.exports for other, _ in tables):
                continue
            if is_cxx:
                return "c++"
            abi = "stable"
    return abi


class InstalledTorch(NamedTuple):
    """The version of an installed torch, and the CUDA that it was built for."""

    version: str
    cuda: CudaVersion | None


def installed_torch(site_packages: Path) -> InstalledTorch | None:
    """Return the torch that is installed in site-packages, or None.

    Its version.py is read as text, since importing torch takes seconds and it may be for another architecture.
    """
    try:
        text = (site_packages / TORCH / "version.py").read_text("utf-8", errors="replace")
    except OSError:
        return None
    facts = dict(re.findall(r"(?m)^(\w+)[^=\n]*= *['\"](.*?)['\"]", text))
    return InstalledTorch(facts.get("__version__", ""), _leading_cuda_version(facts.get("cuda", "")))


def cuda_of_release(version: Version, requires: Iterable[Requirement]) -> CudaVersion | None:
    """Return the CUDA version of a torch release, or None if it is not known.

    It comes from a label such as +cu128, or else from the CUDA runtime that the requirements pin. Pass only the
    requirements whose markers hold.
    """
    label = re.match(r"cu\d{3,4}", version.local or "")
    if label:
        return CudaVersion.parse(label[0])
    for requirement in requires:
        if not _CUDA_RUNTIME.fullmatch(canonicalize_name(requirement.name)):
            continue
        for clause in requirement.specifier:
            if clause.operator in ("==", ">=", "~="):
                pinned = _leading_cuda_version(clause.version)
                if pinned:
                    return pinned
    return None


def _leading_cuda_version(text: str) -> CudaVersion | None:
    """Return the major and minor version at the start of a text, or None."""
    release = re.match(r"(\d+)\.(\d+)", text)
    return CudaVersion(int(release[1]), int(release[2])) if release else None


def minor_in_label(version: Version) -> tuple[int, int] | None:
    """Return the torch major and minor that a label such as +cu130torch2.9 or +pt210cu130 names, or None."""
    label = _LABEL.search(version.local or "")
    if not label:
        return None
    major, minor = map(int, filter(None, label.groups()))
    return major, minor


def fits_cuda(torch_cuda: CudaVersion, build_cuda: CudaVersion) -> bool:
    """Return whether a wheel built with `build_cuda` works beside a torch for `torch_cuda`.

    torch pins its CUDA libraries, and a wheel needs at least the versions that it was built with.
    """
    return torch_cuda.major == build_cuda.major and torch_cuda.minor >= build_cuda.minor


def abi_range(built_against: Version, newest: Version) -> SpecifierSet:
    """Return the torch versions from `built_against` to the end of the minor release of `newest`.

    These can load an extension, since the C++ interface holds within one minor release only.
    """
    return SpecifierSet(f">={built_against},<{newest.major}.{newest.minor + 1}")


def allows_one_minor_only(specifier: SpecifierSet) -> bool:
    """Return whether a specifier allows versions of at most one minor release, future releases included."""
    # No list has the future releases. So try a very old and a very new version, and those around each bound.
    samples = [(1, 0, 0), (99, 0, 0)]
    for clause in specifier:
        bound = re.match(r"(\d+)(?:\.(\d+))?(?:\.(\d+))?", clause.version)
        if not bound:
            continue
        major, minor, patch = map(int, bound.groups("0"))
        for near_minor in (max(minor - 1, 0), minor, minor + 1):
            samples += [(major, near_minor, near_patch) for near_patch in (0, patch, patch + 1)]
    allowed = {
        (major, minor) for major, minor, patch in samples if specifier.contains(f"{major}.{minor}.{patch}")
    }
    return len(allowed) <= 1


def arch_list(gpus: Sequence[GpuTarget]) -> str:
    """Return the value of TORCH_CUDA_ARCH_LIST for these GPUs."""
    entries = []
    for gpu in gpus:
        major, minor = divmod(gpu.sm, 10)
        suffix = gpu.suffix.replace("f", "")  # not every torch knows the families, such as 10.0f
        ptx = "+PTX" if gpu.ptx else ""
        entries.append(f"{major}.{minor}{suffix}{ptx}")
    return ";".join(dict.fromkeys(entries))


def build_variables(cuda: CudaVersion, gpus: Sequence[GpuTarget]) -> dict[str, str]:
    """Return the environment variables that make a torch extension build for this CUDA and these GPUs."""
    variables = {
        "TORCH_CUDA_ARCH_LIST": arch_list(gpus),
        "FORCE_CUDA": "1",  # most extensions then build for CUDA even on a machine without a GPU
    }
    if cuda.major == 12:  # torch refuses gcc 14 with any CUDA 12, though nvcc takes it from 12.8 on
        variables["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"
    return variables


def allows_torch_version(requires: Iterable[Requirement], version: str) -> bool:
    """Return whether a wheel with these requirements allows a --torch value. For 2.11, any patch will do."""
    releases = [version]
    if version.count(".") == 1:
        releases = [f"{version}.{patch}" for patch in range(100)]
    bounds = (each.specifier for each in requires if canonicalize_name(each.name) == TORCH)
    return all(any(bound.filter(releases)) for bound in bounds)


def torch_specifier(version: str) -> SpecifierSet:
    """Return the specifier for a --torch value: 2.11 means any patch of 2.11."""
    if version.count(".") == 1:
        return SpecifierSet(f"=={version}.*")
    return SpecifierSet(f"=={version}")
