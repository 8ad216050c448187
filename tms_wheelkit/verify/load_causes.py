"""Why an import or a load failed: read from its words, or proved by trying again on another machine."""

import re
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tms_wheelkit.runtime.machine import ALL_BUT_SVE, EVERY_FEATURE, Machine
from tms_wheelkit.runtime.probe import LoadResult
from tms_wheelkit.verify.findings import RUN_REPAIR


class Cause(NamedTuple):
    text: str
    fix: str


FLUSHES = Cause(
    "turns subnormal numbers into zero for the whole process when it is loaded",
    "link without -ffast-math, -Ofast and -funsafe-math-optimizations, which add crtfastmath.o",
)
_SMALL_PAGES = Cause(
    "it fails with the 64 KiB pages of Grace, and passes when tried again with this machine's own",
    "ask sysconf(_SC_PAGESIZE) for the page size; build jemalloc with --with-lg-page=16 "
    "(in Rust, JEMALLOC_SYS_WITH_LG_PAGE=16)",
)
_SVE = Cause(
    "it runs SVE instructions on a CPU without them, and passes when tried again on one with SVE",
    "take +sve, armv9-a and -mcpu=native or neoverse-v2 out of the flags of code that every CPU runs, "
    "static constructors included",
)
_NEWER_CPU = Cause(
    "it runs instructions that an Armv8.2 CPU lacks, and passes when tried again on a newer one",
    "compile code that every CPU runs with -march=armv8-a, not -mcpu=native, +bf16 or +i8mm",
)
_NUMPY_1 = Cause(
    "it was built on NumPy 1, and its requirements let NumPy 2 be installed",
    "build with numpy>=2, whose modules also run on NumPy 1, or require numpy<2",
)
_NO_INIT = Cause(
    "it is imported, but exports no PyInit_ function of its name",
    "declare the function with PyMODINIT_FUNC, keep it in any version script, and name it after the file",
)
_SAYS_NUMPY_1 = re.compile(r"compiled using NumPy 1\.x|_ARRAY_API not found|numpy\.dtype size changed")
_WANTS_GPU = re.compile(
    r"\bGPUs?\b|(cuda|nvidia)[- ](capable|device|driver|error|runtime error)|CUDA_ERROR|cudaError|\bcuInit\b"
    r"|cuda (is )?(not |un)available|\bno cuda\b|libcuda\.so|libnvidia-|\bnvml|nvidia-smi|CUDA_(HOME|PATH)|\bnvcc\b",
    re.IGNORECASE,
)
# With no exception behind it, which would take a second line.
_ASKS_FOR_ORDER = re.compile(r"\w+: .*\b(be imported|(?<!to )[Ii]mport \S+) (before|first)\b.*")
_NAMES_A_CPU = re.compile(r"(?<![a-z])(s[vm]e|avx|amx|armv[89]|bf16|i8mm|neoverse)", re.IGNORECASE)
_NOT_FOUND = re.compile(r"([^\s:/]+): cannot open shared object file")
_LOADER_FIXES = {
    "cannot open shared object file": RUN_REPAIR,
    "undefined symbol: Py": "set Py_LIMITED_API to the oldest Python that the tag names, or raise the tag",
    "undefined symbol": "link the library that defines the symbol, or require a version of it that does",
    "not found (required by": "build against an older version of that library, or with tms-wheelkit build",
    "static TLS": "compile without -ftls-model=initial-exec",
    "executable stack": f"link with -Wl,-z,noexecstack, or {RUN_REPAIR} --clear-execstack",
}
_AT_LOAD = "the code that runs when it is loaded: static constructors and init functions"


def missing_library(result: LoadResult) -> str | None:
    found = _NOT_FOUND.search(result.error or "")
    return found[1] if found else None


def loader_fix(result: LoadResult) -> str | None:
    """None unless the loader refused a file."""
    return next((fix for sign, fix in _LOADER_FIXES.items() if sign in (result.error or "")), None)


def fix_for(result: LoadResult) -> str:
    if result.died == -signal.SIGILL:
        return f"compile without -march=native or -mcpu=native, above all {_AT_LOAD}"
    if result.died == -signal.SIGALRM:
        return f"look for a wait on a lock, a device or the network in {_AT_LOAD}"
    if result.died is not None:
        return loader_fix(result) or f"look at {_AT_LOAD}"
    if result.step.startswith("/"):
        return loader_fix(result) or "run tms-wheelkit trace to see the search"
    return (
        loader_fix(result) or "install the wheel in a fresh environment and import it, to see the traceback"
    )


def wants_gpu(result: LoadResult) -> bool:
    said = result.error or ""
    if result.died == -signal.SIGILL:
        return False
    if loader_fix(result):  # but the driver's stub has only the functions that some file links
        return (
            re.search(r"(libcuda|libnvidia-[\w-]+)\.so[.\d]*: (undefined symbol|cannot open)", said)
            is not None
        )
    # Not in the name of a file or a module, such as demo/gpu/_C.so or demo.gpu.
    return _WANTS_GPU.search(re.sub(r"\S*/\S*|'[\w.]+'|\w+\.gpu\b", "", said)) is not None


def wants_another_import(result: LoadResult) -> bool:
    """The project's own guard, as in "x must be imported before y"."""
    return _ASKS_FOR_ORDER.fullmatch(result.error or "") is not None


def is_for_another_cpu(result: LoadResult, name: str) -> bool:
    """One of several builds, of which the project picks the one that the CPU can run."""
    return result.died == -signal.SIGILL and _NAMES_A_CPU.search(name) is not None


def stated_cause(result: LoadResult) -> Cause | None:
    if "does not define module export function" in (result.error or ""):
        return _NO_INIT
    return _NUMPY_1 if _SAYS_NUMPY_1.search(f"{result.error}{result.output}") and _ends_in_c(result) else None


def _ends_in_c(result: LoadResult) -> bool:
    """As against a failure that merely follows another package's complaint about NumPy."""
    return result.died is not None or bool(
        re.search("SystemError|numpy|_ARRAY_API", result.error or "", re.IGNORECASE)
    )


def modelled_cause(
    result: LoadResult, machine: Machine, is_emulated: bool, again: Callable[[Machine], LoadResult]
) -> Cause | None:
    """What the model has, without which the step no longer fails in this way."""

    def passes_on(other: Machine) -> bool:
        second = again(other)
        return second.ok or (result.died is not None and second.died != result.died and wants_gpu(second))

    if result.died == -signal.SIGILL and is_emulated and machine.large_pages:
        # Its next fault may be the pages, which would hide this one.
        if passes_on(replace(machine, cpu=EVERY_FEATURE, large_pages=False)):
            if passes_on(replace(machine, large_pages=False)):
                return _SMALL_PAGES
            return _NEWER_CPU if passes_on(replace(machine, cpu=ALL_BUT_SVE, large_pages=False)) else _SVE
    elif machine.large_pages and not loader_fix(result) and passes_on(replace(machine, large_pages=False)):
        return _SMALL_PAGES
    return None
