"""Check that the wheel has device code, and that it runs on the GPUs that matter."""

import re
from collections.abc import Iterator, Sequence

from tms_wheelkit.analysis.cuda_use import (
    binaries_use_cuda,
    installed_cuda,
    is_device_code_file,
    uses_cuda_indirectly,
)
from tms_wheelkit.analysis.device_code import device_libraries
from tms_wheelkit.analysis.jit_compilers import newest_compilers
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.coverage import newest_isa, toolkit_of_isa
from tms_wheelkit.cuda.gpus import current_sm_number, describe_gpu, known_gpus
from tms_wheelkit.loader.known_symbols import LIBCUDA
from tms_wheelkit.report.causes import LacksGpuCode
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import counted, join_names
from tms_wheelkit.verify.findings import BUILD_WITH_CUDA, CheckOutcome, dotted, error, finding, note, warning
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.names import TESTS_AND_DOCS
from tms_wheelkit.wheel.read import search_member

_MOST_LOOSE_FILES = 10
_CUBIN_START = re.compile(rb"\x7fELF\x02\x01\x01[3A]")
_PTX_START = re.compile(rb"\.target sm_\d\d")


def gpu_support(inventory: Inventory, options: WheelOptions, wheel: WheelAnalysis | None) -> dict[str, str]:
    """Return the wheel's support ("native", "jit" and so on) for each known or named GPU. Empty without device code."""
    libraries = wheel.device_libraries if wheel else device_libraries(inventory)
    if not libraries:
        return {}
    named = {current_sm_number(gpu.sm) for gpu in options.gpu}
    ruled_out = _gpus_needing_newer_cuda(wheel) if wheel else {}
    grid: dict[str, str] = {}
    for sm in sorted({*known_gpus(), *named}):
        grid[f"sm_{sm}"] = "unsupported" if sm in ruled_out else libraries.coverage(sm).support
    return grid


def _gpus_needing_newer_cuda(wheel: WheelAnalysis) -> dict[int, str]:
    """Return the Jetson GPUs that the CUDA which pip installs for the wheel does not run on, each with the reason."""
    if wheel.platform.arch != "aarch64":
        return {}
    cuda = installed_cuda(wheel)
    if not cuda:
        return {}
    return {
        gpu.sm: f"pip's CUDA libraries run on it from {dotted(gpu.pip_since)}, "
        f"and the requirements install {dotted(cuda)}"
        for gpu in known_gpus().values()
        if not gpu.works_with(cuda)
    }


def _gpus_that_matter(wheel: WheelAnalysis) -> list[int]:
    """Return the GPUs of --gpu, or else those that are sold with the wheel's CPU architecture."""
    named = sorted({current_sm_number(gpu.sm) for gpu in wheel.options.gpu})
    return named or [gpu.sm for gpu in known_gpus().values() if wheel.platform.arch in gpu.hosts]


def check_gpu_coverage(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that every kernel runs on each GPU of --gpu. Without --gpu, only note the GPUs that are left out."""
    libraries = wheel.device_libraries
    if not libraries:
        return
    lacking = {}
    for sm in _gpus_that_matter(wheel):
        files = libraries.coverage(sm).lacking
        if files:
            lacking[sm] = files

    if not wheel.options.gpu:
        if lacking:
            all_files = dict.fromkeys(file for files in lacking.values() for file in files)
            message = f"kernels in {join_names(all_files, 2)} cannot run on {join_names(map(describe_gpu, lacking), 8)}"
            fix = "build for them too, or name the GPUs that matter with --gpu"
            yield note("gpu-unsupported", None, message, fix=fix)
        return

    severity: Severity = "error"
    most_files = None
    if libraries.is_all_loose:
        # Loose code can come in thousands of files, which all lack the GPU for one reason.
        most_files = _MOST_LOOSE_FILES
        if _can_compile_kernels(wheel) or _files_with_unread_code(wheel):
            severity = "warning"
    for sm, files in lacking.items():
        for file in files[:most_files]:
            yield _coverage_finding(wheel, severity, file, sm)


def _coverage_finding(wheel: WheelAnalysis, severity: Severity, file: str, sm: int) -> Finding:
    """Create the finding for a file with kernels that cannot run on a named GPU."""
    built_for = join_names(wheel.device_libraries.unsupported_targets(file, sm), 10)
    message = f"has kernels that cannot run on {describe_gpu(sm)}: they are built for {built_for}"
    if wheel.options.is_build:
        fix = f"build every CUDA source, and any static library that it links, for sm_{sm}"
    else:
        fix = f"build it with --gpu sm_{sm}, and any static library that it links too"
    return finding(
        severity, "gpu-unsupported", file, message, subject=f"sm_{sm}", fix=fix, cause=LacksGpuCode(sm)
    )


def check_ptx_present(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if --gpu asks for PTX and the wheel's device code has none."""
    libraries = wheel.device_libraries
    if libraries and any(gpu.ptx for gpu in wheel.options.gpu) and not libraries.has_ptx:
        message = "PTX was asked for, but the wheel has none, so it will not run on later GPUs"
        yield warning(
            "gpu-unsupported", None, message, subject="PTX", fix="build with a --gpu that ends in +PTX"
        )


def cuda_sources(inventory: Inventory) -> list[str]:
    """Return the wheel's .cu files, except those of tests and docs."""
    names = (member.name for member in inventory.members)
    return [name for name in names if name.endswith(".cu") and not TESTS_AND_DOCS.search(name)]


def _can_compile_kernels(wheel: WheelAnalysis) -> bool:
    """Return whether the wheel can compile kernels at run time: with a compiler of its own, or from .cu files."""
    if cuda_sources(wheel.inventory):
        return True
    for elf in wheel.own.values():
        if any(name.startswith("libnvrtc") for name in (*elf.needed, *elf.dlopen_names)):
            return True
    return bool(newest_compilers(wheel))


def _files_with_unread_code(
    wheel: WheelAnalysis, patterns: Sequence[re.Pattern[bytes]] = (_CUBIN_START, _PTX_START)
) -> list[str]:
    """Return the files with device code of a form that is not read, such as a bare cubin in a library."""
    files = []
    for member in wheel.inventory.members:
        if member.fatbins or TESTS_AND_DOCS.search(member.name):
            continue
        if is_device_code_file(member) or _embeds_device_code(wheel.inventory, member, patterns):
            files.append(member.name)
    return files


def _embeds_device_code(
    inventory: Inventory, member: WheelMember, patterns: Sequence[re.Pattern[bytes]]
) -> bool:
    """Return whether a binary uses the driver, and has bytes that match one of these starts of device code."""
    if not member.elf or LIBCUDA not in (*member.elf.needed, *member.elf.dlopen_names):
        return False
    return any(search_member(inventory, member.name, pattern) for pattern in patterns)


def check_loose_code(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if a GPU of --gpu can run less of the wheel's "loose" device code than another GPU can.

    Loose code is not registered by CUDA's runtime, so the package loads it by itself.
    """
    if not wheel.options.gpu:
        return
    for sm in _gpus_that_matter(wheel):
        files = wheel.device_libraries.coverage(sm).in_doubt
        if files:
            message = (
                f"some device code in {join_names(files, 2)} cannot run on {describe_gpu(sm)}, "
                "which matters if the package loads it there"
            )
            fix = f"build it for sm_{sm} too, or try the package on that GPU"
            yield warning("gpu-unsupported", None, message, subject=f"sm_{sm}", fix=fix)


def check_specific_code(wheel: WheelAnalysis) -> Iterator[Skipped]:
    """Report the GPUs of --gpu that a file's GPU-specific kernels (as for sm_90a or sm_100f) leave out.

    It is a skipped check, since the package may or may not need those kernels there.
    """
    if not wheel.options.gpu:
        return
    libraries = wheel.device_libraries
    gpus_by_files: dict[str, list[str]] = {}
    for sm in _gpus_that_matter(wheel):
        files = libraries.files_specific_to_others(sm)
        if files and not libraries.coverage(sm).lacking:
            gpus_by_files.setdefault(join_names(dict.fromkeys(files), 2), []).append(f"sm_{sm}")
    for names, gpus in gpus_by_files.items():
        reason = (
            f"some kernels in {names} are only for other GPUs than {join_names(gpus, 8)}, "
            "and only a run shows whether the package needs them there"
        )
        yield Skipped(check="gpu-unsupported", reason=reason)


def check_unread_device_code(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Report that --gpu cannot be checked, if all the wheel's device code is of a form that is not read."""
    if not wheel.options.gpu or wheel.options.gpu_is_default or wheel.device_libraries:
        return
    unread = _files_with_unread_code(wheel)
    if not unread:
        return
    message = f"the device code in {join_names(unread, 2)} is of a form that cannot be checked for a GPU"
    # PTX in a library is most often only the input of its own code generator.
    if _can_compile_kernels(wheel) or not _files_with_unread_code(wheel, [_CUBIN_START]):
        yield Skipped(check="gpu-unsupported", reason=message)
    else:
        fix = "try it on that GPU, and then pass --ignore gpu-unsupported"
        yield error("gpu-unsupported", None, message, fix=fix)


def check_cuda_supports_gpus(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the CUDA which pip installs runs on each named GPU, or else on each that has native code."""
    libraries = wheel.device_libraries
    if not (wheel.options.gpu or libraries):
        return
    reasons = _gpus_needing_newer_cuda(wheel)
    if not reasons or not binaries_use_cuda(wheel.inventory):
        return
    for sm in _gpus_that_matter(wheel):
        if sm in reasons and (wheel.options.gpu or libraries.coverage(sm).support == "native"):
            yield finding(
                "error" if wheel.options.gpu else "note",
                "gpu-unsupported",
                None,
                f"the wheel cannot run on {describe_gpu(sm)}: {reasons[sm]}",
                subject=f"sm_{sm}",
                fix="build with a later --cuda; or, for JetPack's own CUDA, --exclude its libraries and require none",
            )


def check_uses_cuda(
    inventory: Inventory, options: WheelOptions, wheel: WheelAnalysis | None
) -> Iterator[CheckOutcome]:
    """Check that a wheel uses CUDA, if GPUs were named or it has CUDA sources.

    A build that finds no nvcc often falls back on the CPU without saying so.
    """
    are_gpus_named = bool(options.gpu) and not options.gpu_is_default
    expects_cuda = are_gpus_named or (options.cuda_file or "").endswith(".cu")
    was_compiled = options.is_build or any(host_binaries(inventory))
    sources = cuda_sources(inventory)
    if sources and wheel and wheel.is_torch:
        sources = []  # torch's .cu files are templates for its code generator
    is_worth_checking = (expects_cuda or was_compiled) if sources else (expects_cuda and was_compiled)
    if not is_worth_checking or binaries_use_cuda(inventory):
        return

    indirect_use = uses_cuda_indirectly(wheel) if wheel else "no"
    if indirect_use == "unknown" and expects_cuda:
        yield Skipped(
            check="no-gpu-code", reason="a library that the wheel links was not read, and may use CUDA"
        )
    if indirect_use != "no":
        return

    message = "the wheel has no device code, and neither links nor opens CUDA"
    if sources:
        yield finding(
            "warning" if expects_cuda or options.is_build else "note",
            "no-gpu-code",
            None,
            f"{message}; its {counted(len(sources), '.cu file')} can only be compiled on the user's machine",
            fix="compile them in the build, with the project's switch for that; or else users need nvcc",
        )
    elif options.is_build and not options.cuda_file:
        fix = "if you expected kernels, check that this is the right project and release"
        yield note("no-gpu-code", None, "the source has no CUDA, so --gpu changes nothing", fix=fix)
    else:
        why = f"the source has CUDA in {options.cuda_file}" if options.is_build else "GPUs were named"
        yield error("no-gpu-code", None, f"{why}, but {message}", fix=BUILD_WITH_CUDA)


def check_ptx_version(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the users' driver can compile the PTX for each GPU that has no machine code.

    Machine code runs on any driver of its CUDA major, but PTX needs a driver as new as its compiler.
    """
    libraries = wheel.device_libraries
    if not libraries:
        return
    driver = wheel.options.driver_cuda
    for sm in _gpus_that_matter(wheel):
        isa = libraries.coverage(sm).ptx_isa
        if not isa:
            continue
        message = f"{describe_gpu(sm)} has only PTX that needs a driver for CUDA {toolkit_of_isa(isa)}"
        fix = f"build with --gpu sm_{sm}, or with an older --cuda"
        if wheel.options.is_build:
            fix = f"compile the files that the source brings ready-made for sm_{sm}"
        if driver:
            if isa > newest_isa(driver):
                yield error("ptx-too-new", None, f"{message}, not {driver}", subject=f"sm_{sm}", fix=fix)
        elif wheel.options.gpu and isa[1] > 0 and not _installs_later_cuda_major(wheel, isa):
            yield warning("ptx-too-new", None, message, subject=f"sm_{sm}", fix=fix)


def _installs_later_cuda_major(wheel: WheelAnalysis, isa: tuple[int, int]) -> bool:
    """Return whether the requirements install a later CUDA major than the PTX's, and so need a newer driver anyway."""
    installed = installed_cuda(wheel)
    return installed is not None and installed[0] > toolkit_of_isa(isa).major


def check_jit_compilers(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the wheel's newest ptxas and NVRTC can compile for each GPU of --gpu."""
    if not wheel.options.gpu:
        return
    gpus = [known_gpus()[sm] for sm in _gpus_that_matter(wheel) if sm in known_gpus()]
    if not gpus:
        return
    for compiler in newest_compilers(wheel):
        what = f"{compiler.description} of CUDA {dotted(compiler.cuda)}"
        for gpu in gpus:
            if compiler.cuda < gpu.compiled_since:
                yield error(
                    "gpu-unsupported",
                    compiler.file,
                    f"{what}, which cannot compile for {describe_gpu(gpu.sm)}",
                    subject=f"sm_{gpu.sm}",
                    fix=f"use that of CUDA {dotted(gpu.compiled_since)} or later",
                )


def check_kept_gpus(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if --keep-gpu names a GPU that some kernels were never built for."""
    libraries = wheel.device_libraries
    for sm in sorted({gpu.sm for gpu in wheel.options.keep_gpu}):
        if libraries and libraries.coverage(sm).lacking:
            message = f"--keep-gpu names {describe_gpu(sm)}, but not all kernels were built for it"
            yield warning(
                "gpu-unsupported", None, message, subject=f"sm_{sm}", fix="check the list, or build for it"
            )


# These look only at the device code, which a pure wheel can have too.
DEVICE_CODE_CHECKS = (
    check_gpu_coverage,
    check_ptx_present,
    check_loose_code,
    check_specific_code,
    check_unread_device_code,
    check_ptx_version,
)
BINARY_CHECKS = (*DEVICE_CODE_CHECKS, check_cuda_supports_gpus, check_jit_compilers, check_kept_gpus)
