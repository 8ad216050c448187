"""Stubs of the driver's libraries: to link against, and to load where there is no GPU."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tms_wheelkit import cache, process
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.dynamic import Dynamic
from tms_wheelkit.elf.image import MAGIC, PT_DYNAMIC, FileSource, Image, MalformedError
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.platforms import Arch
from tms_wheelkit.runtime.compilers import Compilers, provision_compilers
from tms_wheelkit.runtime.host import clean_environment
from tms_wheelkit.session import Session

_NVML = "libnvidia-ml.so.1"
_HEADERS = {
    "libcuda.so.1": ("cuda.h", "cudaGL.h", "cudaEGL.h", "cudaVDPAU.h", "cudaProfiler.h"),
    _NVML: ("nvml.h",),
}
_DECLARED = re.compile(r"(?:CUDAAPI|DECLDIR)\s*\*?\s*((?:cu|nvml)\w+)\s*\(")
_RENAMED = re.compile(
    r"^\s*#\s*define\s+(?:cu|nvml)\w+\s+(?:__CUDA_API_PT\w\w\()?((?:cu|nvml)\w+)", re.MULTILINE
)
_PER_THREAD = re.compile(r"__CUDA_API_(PT\w\w)\((cu\w+)\)")
_CUDA_ERROR_STUB_LIBRARY = 34
_NVML_ERROR_DRIVER_NOT_LOADED = 9
# Callers print what these give without checking it.
_TEXT = '"this is a stub of the NVIDIA driver"'
_NAME = '"CUDA_ERROR_STUB_LIBRARY"'
_EXPLAINERS = {
    "cuGetErrorString": f"int cuGetErrorString(int code, const char **text) {{ *text = {_TEXT}; return 0; }}",
    "cuGetErrorName": f"int cuGetErrorName(int code, const char **text) {{ *text = {_NAME}; return 0; }}",
    "nvmlErrorString": f"const char *nvmlErrorString(int code) {{ return {_TEXT}; }}",
}
DRIVER = "libcuda.so.1"


def driver_stubs(arch: Arch, wanted: Mapping[str, Iterable[str]], session: Session) -> Path:
    """A folder with a library for each soname, whose functions report that there is no driver."""
    sources = {soname: stub_source(soname, symbols) for soname, symbols in sorted(wanted.items())}

    def fill(folder: Path) -> None:
        for soname, source in sources.items():
            compile_stub(provision_compilers(arch, session), soname, source, folder / Path(soname).name)

    return cache.part("toolchain", f"driver-{arch}", sources, fill, movable=True)


def link_stub_sources(include: Path) -> dict[str, str]:
    """C source, by soname, for each of the driver's libraries whose headers are in `include`."""
    sources = {}
    for soname, names in _HEADERS.items():
        text = "".join((include / name).read_text("latin-1") for name in names if (include / name).exists())
        symbols = {*_DECLARED.findall(text), *_RENAMED.findall(text)}
        symbols |= {f"{name}_{stream.lower()}" for stream, name in _PER_THREAD.findall(text)}
        if symbols:
            sources[soname] = stub_source(soname, symbols)
    return sources


def stub_source(soname: str, symbols: Iterable[str]) -> str:
    code = _NVML_ERROR_DRIVER_NOT_LOADED if soname == _NVML else _CUDA_ERROR_STUB_LIBRARY
    # The names may come from any wheel, and must not be read as code.
    names = sorted({name for name in symbols if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)})
    return "".join(_EXPLAINERS.get(name, f"int {name}(void) {{ return {code}; }}") + "\n" for name in names)


def compile_stub(compilers: Compilers, soname: str, source: str, destination: Path) -> None:
    file = destination.with_suffix(".c")
    file.write_text(source)
    process.run(
        [compilers.cc, "-w", "-shared", "-fPIC", "-Xlinker", f"-soname={soname}", file, "-o", destination],
        env=clean_environment(),
        fix="run tms-wheelkit cache clean, and try again",
    )
    file.unlink()


def driver_imports(environment: Path) -> dict[str, set[str]]:
    """The driver's libraries that files below `environment` link, each with the functions that they call."""
    wanted: dict[str, set[str]] = {}
    for path in _possible_binaries(environment):
        drivers = list(filter(catalogue.is_driver, needed_by(path)))
        if drivers and (elf := read_elf(path)) and elf.symbols:
            for soname in drivers:
                prefix = "nvml" if soname.startswith("libnvidia-ml") else "cu"
                names = (symbol.name for symbol in elf.symbols.imports)
                # cuInit is the driver's; cudaMalloc and cublasCreate are not, and must not be masked.
                wanted.setdefault(soname, set()).update(
                    name
                    for name in names
                    if name.startswith(prefix) and name.removeprefix(prefix)[:1].isupper()
                )
    return wanted


def driver_folders_on_path() -> list[str]:
    """Some GPU containers have the driver only on LD_LIBRARY_PATH."""
    folders = (
        Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry.startswith("/")
    )
    return [str(folder) for folder in folders if folder.name != "stubs" and (folder / DRIVER).is_file()]


def _possible_binaries(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        paths = (Path(parent, name) for name in names if ".so" in name or "." not in name)
        yield from (path for path in paths if not path.is_symlink())


def needed_by(path: Path) -> list[str]:
    """Reads DT_NEEDED alone: all the facts of torch's and NVIDIA's libraries would take seconds."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return []
        try:
            image = Image(FileSource(file))
            table = image.find(PT_DYNAMIC)
            needed = Dynamic(image, table.segment.address).needed() if table else ()
        except MalformedError:
            return []
    return list(needed)
