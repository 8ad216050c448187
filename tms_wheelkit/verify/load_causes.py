"""Find out why an import or a load failed: from its error message, or by retrying on another model machine."""

import re
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tms_wheelkit.runtime.machine import ALL_BUT_SVE, EVERY_FEATURE, SimulatedMachine
from tms_wheelkit.runtime.probe import LoadResult
from tms_wheelkit.verify.findings import RUN_REPAIR


class FailureCause(NamedTuple):
    """A known reason for a failed import or load, with its fix."""

    text: str
    fix: str


FLUSHES_SUBNORMALS = FailureCause(
    "turns subnormal numbers into zero for the whole process when it is loaded",
    "link without -ffast-math, -Ofast and -funsafe-math-optimizations, which add crtfastmath.o",
)
_SMALL_PAGES = FailureCause(
    "it fails with the 64 KiB pages of Grace, and passes when tried again with this machine's own",
    "ask sysconf(_SC_PAGESIZE) for the page size; build jemalloc with --with-lg-page=16 "
    "(in Rust, JEMALLOC_SYS_WITH_LG_PAGE=16)",
)
_SVE = FailureCause(
    "it runs SVE instructions on a CPU without them, and passes when tried again on one with SVE",
    "take +sve, armv9-a and -mcpu=native or neoverse-v2 out of the flags of code that every CPU runs, "
    "static constructors included",
)
_NEWER_CPU = FailureCause(
    "it runs instructions that an Armv8.2 CPU lacks, and passes when tried again on a newer one",
    "compile code that every CPU runs with -march=armv8-a, not -mcpu=native, +bf16 or +i8mm",
)
_NUMPY_1 = FailureCause(
    "it was built on NumPy 1, and its requirements let NumPy 2 be installed",
    "build with numpy>=2, whose modules also run on NumPy 1, or require numpy<2",
)
_NO_INIT = FailureCause(
    "it is imported, but exports no PyInit_ function of its name",
    "declare the function with PyMODINIT_FUNC, keep it in any version script, and name it after the file",
)
_SAYS_NUMPY_1 = re.compile(r"compiled using NumPy 1\.x|_ARRAY_API not found|numpy\.dtype size changed")
_WANTS_GPU = re.compile(
    r"\bGPUs?\b|(cuda|nvidia)[- ](capable|device|driver|error|runtime error)|CUDA_ERROR|cudaError|\bcuInit\b"
    r"|cuda (is )?(not |un)available|\bno cuda\b|libcuda\.so|libnvidia-|\bnvml|nvidia-smi|CUDA_(HOME|PATH)|\bnvcc\b",
    re.IGNORECASE,
)
# This must match the whole error, so an error that another exception caused, on a second line, does not match.
_ASKS_FOR_ORDER = re.compile(r"\w+: .*\b(be imported|(?<!to )[Ii]mport \S+) (before|first)\b.*")
_NAMES_A_CPU = re.compile(r"(?<![a-z])(s[vm]e|avx|amx|armv[89]|bf16|i8mm|neoverse)", re.IGNORECASE)
_NOT_FOUND = re.compile(r"([^\s:/]+): cannot open shared object file")
# The fix for each of ld.so's errors. The first that matches counts.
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
    """Return the name of the library that the loader could not find, if that is why an import or dlopen failed."""
    match = _NOT_FOUND.search(result.error or "")
    return match[1] if match else None


def loader_fix(result: LoadResult) -> str | None:
    """Return the fix if ld.so refused a file, or None if the import or dlopen failed in another way."""
    for sign, fix in _LOADER_FIXES.items():
        if sign in (result.error or ""):
            return fix
    return None


def general_fix(result: LoadResult) -> str:
    """Return the fix for a failure with no known cause, going by the signal or the loader's error."""
    if result.exit_status == -signal.SIGILL:
        return f"compile without -march=native or -mcpu=native, above all {_AT_LOAD}"
    if result.exit_status == -signal.SIGALRM:
        return f"look for a wait on a lock, a device or the network in {_AT_LOAD}"
    fix = loader_fix(result)
    if fix:
        return fix
    if result.exit_status is not None:
        return f"look at {_AT_LOAD}"
    if result.step.startswith("/"):
        return "run tms-wheelkit trace to see the search"
    return "install the wheel in a fresh environment and import it, to see the traceback"


def wants_gpu(result: LoadResult) -> bool:
    """Return whether a failure's message says that a GPU or NVIDIA's driver is needed."""
    message = result.error or ""
    if result.exit_status == -signal.SIGILL:
        return False
    if loader_fix(result):
        # Of the loader's errors, only those about the driver count. Its stub has only the functions that files link.
        match = re.search(r"(libcuda|libnvidia-[\w-]+)\.so[.\d]*: (undefined symbol|cannot open)", message)
        return match is not None
    # The words do not count in the name of a file or a module, such as demo/gpu/_C.so or demo.gpu.
    without_names = re.sub(r"\S*/\S*|'[\w.]+'|\w+\.gpu\b", "", message)
    return _WANTS_GPU.search(without_names) is not None


def wants_another_import(result: LoadResult) -> bool:
    """Return whether a failure is the project's own check of import order, as in "x must be imported before y"."""
    return _ASKS_FOR_ORDER.fullmatch(result.error or "") is not None


def is_for_another_cpu(result: LoadResult, name: str) -> bool:
    """Return whether a file hit an illegal instruction, and its name says that it is a build for one kind of CPU."""
    return result.exit_status == -signal.SIGILL and _NAMES_A_CPU.search(name) is not None


def cause_in_message(result: LoadResult) -> FailureCause | None:
    """Return the cause that a failure's message reveals: a missing init function, or a build for NumPy 1."""
    message = result.error or ""
    if "does not define module export function" in message:
        return _NO_INIT
    if _SAYS_NUMPY_1.search(f"{result.error}{result.output}"):
        # An unrelated failure may merely follow another package's complaint about NumPy.
        is_about_numpy = re.search("SystemError|numpy|_ARRAY_API", message, re.IGNORECASE)
        if is_about_numpy or result.exit_status is not None:
            return _NUMPY_1
    return None


def cause_by_retrying(
    result: LoadResult,
    machine: SimulatedMachine,
    retry: Callable[[SimulatedMachine], LoadResult],
    *,
    is_emulated: bool,
) -> FailureCause | None:
    """Retry a failed import or dlopen with smaller pages and newer CPUs, and return the cause that a success proves."""
    if not machine.large_pages:
        return None
    # Every retry uses small pages, since a fault with large ones would hide the effect of the CPU.
    small_pages = replace(machine, large_pages=False)

    def passes_on(other: SimulatedMachine) -> bool:
        """Return whether a retry on another simulated machine succeeds, or no longer crashes and only lacks a GPU."""
        second = retry(other)
        if second.ok:
            return True
        # Getting past the crash, as far as asking for a GPU, counts too.
        return (
            result.exit_status is not None and second.exit_status != result.exit_status and wants_gpu(second)
        )

    if result.exit_status == -signal.SIGILL and is_emulated:
        if not passes_on(replace(small_pages, cpu=EVERY_FEATURE)):
            return None
        if passes_on(small_pages):
            return _SMALL_PAGES
        return _NEWER_CPU if passes_on(replace(small_pages, cpu=ALL_BUT_SVE)) else _SVE
    if not loader_fix(result) and passes_on(small_pages):
        return _SMALL_PAGES
    return None
