"""Stand-ins for the driver's libraries: stubs to link against, and to load where there is no GPU."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.platforms import Arch
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.toolchain import conda
from tms_wheelkit.toolchain.compilers import Compilers, provision_compilers
from tms_wheelkit.toolchain.host import clean_environment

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
_TEXT = '"this is a stand-in for the NVIDIA driver"'
_NAME = '"CUDA_ERROR_STUB_LIBRARY"'
_EXPLAINERS = {
    "cuGetErrorString": f"int cuGetErrorString(int code, const char **text) {{ *text = {_TEXT}; return 0; }}",
    "cuGetErrorName": f"int cuGetErrorName(int code, const char **text) {{ *text = {_NAME}; return 0; }}",
    "nvmlErrorString": f"const char *nvmlErrorString(int code) {{ return {_TEXT}; }}",
}


def driver_stand_in(arch: Arch, wanted: Mapping[str, Iterable[str]], settings: Settings) -> Path:
    """A folder with a library for each soname, whose functions report that there is no driver."""
    sources = {soname: stub_source(soname, symbols) for soname, symbols in sorted(wanted.items())}

    def fill(folder: Path) -> None:
        for soname, source in sources.items():
            compile_stub(provision_compilers(arch, settings), soname, source, folder / Path(soname).name)

    return conda.cached_part(f"driver-{arch}", sources, fill)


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
