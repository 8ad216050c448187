"""Make stubs of the NVIDIA driver's libraries, to link against and to load where there is no GPU."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.dynamic import DynamicSection
from tms_wheelkit.elf.image import MAGIC, PT_DYNAMIC, ElfImage, FileSource, MalformedFileError
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.platforms import Arch
from tms_wheelkit.runtime.compilers import GccToolchain, provision_compilers
from tms_wheelkit.runtime.host import clean_environment
from tms_wheelkit.session import Session

LIBCUDA = "libcuda.so.1"
_NVML = "libnvidia-ml.so.1"
_HEADERS = {
    LIBCUDA: ("cuda.h", "cudaGL.h", "cudaEGL.h", "cudaVDPAU.h", "cudaProfiler.h"),
    _NVML: ("nvml.h",),
}
# The headers name functions in three ways: in a declaration, in a macro that picks a version (cuMemAlloc_v2),
# and in a macro that picks the variant for per-thread streams (cuMemcpy_ptds).
_DECLARED = re.compile(r"(?:CUDAAPI|DECLDIR)\s*\*?\s*((?:cu|nvml)\w+)\s*\(")
_RENAMED = re.compile(
    r"^\s*#\s*define\s+(?:cu|nvml)\w+\s+(?:__CUDA_API_PT\w\w\()?((?:cu|nvml)\w+)", re.MULTILINE
)
_PER_THREAD = re.compile(r"__CUDA_API_(PT\w\w)\((cu\w+)\)")
_CUDA_ERROR_STUB_LIBRARY = 34
_NVML_ERROR_DRIVER_NOT_LOADED = 9
# These functions must give real text, since callers print it without checking for an error.
_TEXT = '"this is a stub of the NVIDIA driver"'
_NAME = '"CUDA_ERROR_STUB_LIBRARY"'
_ERROR_TEXT_FUNCTIONS = {
    "cuGetErrorString": f"int cuGetErrorString(int code, const char **text) {{ *text = {_TEXT}; return 0; }}",
    "cuGetErrorName": f"int cuGetErrorName(int code, const char **text) {{ *text = {_NAME}; return 0; }}",
    "nvmlErrorString": f"const char *nvmlErrorString(int code) {{ return {_TEXT}; }}",
}


def driver_stubs(arch: Arch, functions: Mapping[str, Iterable[str]], session: Session) -> Path:
    """Return a directory with a stub library for each soname in `functions`. Each function reports "no driver"."""
    sources = {soname: _stub_source(soname, names) for soname, names in sorted(functions.items())}

    def fill(folder: Path) -> None:
        for soname, source in sources.items():
            compile_library(provision_compilers(arch, session), soname, source, folder / Path(soname).name)

    return cache.part("toolchain", f"driver-{arch}", sources, fill, movable=True)


def link_stub_sources(include: Path) -> dict[str, str]:
    """Return the C source of a stub, by soname, for each driver library whose headers are in `include`."""
    sources = {}
    for soname, filenames in _HEADERS.items():
        headers = [include / filename for filename in filenames]
        text = "".join(header.read_text("latin-1") for header in headers if header.exists())
        functions = {*_DECLARED.findall(text), *_RENAMED.findall(text)}
        functions |= {f"{name}_{suffix.lower()}" for suffix, name in _PER_THREAD.findall(text)}
        if functions:
            sources[soname] = _stub_source(soname, functions)
    return sources


def _stub_source(soname: str, functions: Iterable[str]) -> str:
    """Return C source that defines these functions, each of which returns the error for a missing driver."""
    code = _NVML_ERROR_DRIVER_NOT_LOADED if soname == _NVML else _CUDA_ERROR_STUB_LIBRARY
    # The names may come from any wheel, so anything but an identifier could inject code.
    names = sorted({name for name in functions if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)})
    definitions = [
        _ERROR_TEXT_FUNCTIONS.get(name, f"int {name}(void) {{ return {code}; }}") for name in names
    ]
    return "".join(f"{definition}\n" for definition in definitions)


def compile_library(compilers: GccToolchain, soname: str, source: str, destination: Path) -> None:
    """Compile C source into a shared library."""
    file = destination.with_suffix(".c")
    file.write_text(source)
    process.run(
        [compilers.cc, "-w", "-shared", "-fPIC", "-Xlinker", f"-soname={soname}", file, "-o", destination],
        env=clean_environment(),
        fix="run tms-wheelkit cache clean, and try again",
    )
    file.unlink()


def driver_imports(environment: Path) -> dict[str, set[str]]:
    """Return the driver libraries that the files in a directory link, each with the functions that they call."""
    functions: dict[str, set[str]] = {}
    for path in _possible_binaries(environment):
        sonames = list(filter(catalogue.is_driver_library, needed_by(path)))
        elf = read_elf(path) if sonames else None
        if not (elf and elf.symbols):
            continue
        for soname in sonames:
            names = (symbol.name for symbol in elf.symbols.imports)
            functions.setdefault(soname, set()).update(name for name in names if _belongs_to(soname, name))
    return functions


def _belongs_to(soname: str, function: str) -> bool:
    """Return whether a function is a driver library's, by its name.

    cuInit is. cudaMalloc and cublasCreate are not, and a stub of them would hide a missing library.
    """
    prefix = "nvml" if soname.startswith("libnvidia-ml") else "cu"
    return function.startswith(prefix) and function.removeprefix(prefix)[:1].isupper()


def driver_folders_on_path() -> list[str]:
    """Return the directories on LD_LIBRARY_PATH that hold the real driver. Some GPU containers have it only there."""
    entries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    folders = [Path(entry) for entry in entries if entry.startswith("/")]
    return [str(folder) for folder in folders if folder.name != "stubs" and (folder / LIBCUDA).is_file()]


def _possible_binaries(folder: Path) -> Iterator[Path]:
    """Yield the files below a directory that are named like a library or a program, without symlinks."""
    for parent, _, names in os.walk(folder):
        for name in names:
            if ".so" in name or "." not in name:
                path = Path(parent, name)
                if not path.is_symlink():
                    yield path


def needed_by(path: Path) -> list[str]:
    """Return a file's DT_NEEDED entries, or none if it is no valid ELF file.

    Nothing else is read, since reading all of torch's and NVIDIA's libraries would take seconds.
    """
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return []
        try:
            image = ElfImage(FileSource(file))
            table = image.find(PT_DYNAMIC)
            needed = DynamicSection(image, table.segment.address).needed() if table else ()
        except MalformedFileError:
            return []
    return list(needed)
