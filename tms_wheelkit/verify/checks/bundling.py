"""Check for libraries that the wheel should not bundle, and for NVIDIA libraries that dlopen will not find."""

import re
from collections.abc import Iterator

from tms_wheelkit.analysis.bundled_libraries import (
    BundledPackage,
    bundled_drivers,
    bundled_machine_libraries,
    bundled_packages,
    link_names,
    nvidia_packages_with,
    real_soname,
    replaceable_gomps,
)
from tms_wheelkit.analysis.missing_libraries import find_preloader, own_ancestor
from tms_wheelkit.analysis.opened_libraries import dlopened_nvidia_libraries, unreachable_companions
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.loader.runtimes import is_openmp, is_rdma_core
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.text import human_size
from tms_wheelkit.verify.checks.dependencies import hidden_requirement, marker_finding
from tms_wheelkit.verify.findings import RUN_REPAIR, error, finding, note, warning

_CORE_OF_CUDNN = {"libcudnn", "libcudnn_ops", "libcudnn_cnn"}
_WORTH_SAVING = 10 * 2**20


def check_bundled_driver(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the wheel has no copy of NVIDIA's driver. In an environment, only a copy that is used counts."""
    for file, soname in bundled_drivers(wheel).items():
        is_linked = any(load.loaded_by.get(file) for load in wheel.loads)
        if not (wheel.is_for_author or is_linked or wheel.hints.file_naming(file.name)):
            continue
        message = f"is the driver's {soname} or its stub, which must match the user's kernel module"
        yield error("bundled-driver", file, message, subject=soname, fix=f"{RUN_REPAIR}, which removes it")


def check_bundled_cuda(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Report bundled NVIDIA libraries that pip could provide, and those that a requirement installs as well."""
    sizes = {member.name: member.compressed_size for member in wheel.inventory.members}
    for bundled in bundled_packages(wheel):
        if bundled.is_unavailable_from_pip:
            continue
        size = sum(sizes[file.label] for file in bundled.copies)
        fix = way_to_unbundle(bundled)
        for file, soname in bundled.copies.items():
            # A copy gets another name only on purpose.
            is_renamed = not file.name.startswith(soname)
            is_intended = bundled.conflict or (is_renamed and size < _WORTH_SAVING)
            severity: Severity = "note" if is_intended else "warning"
            message = (
                f"bundles {soname}; requiring {bundled.package.name} instead would save {human_size(size)}"
            )
            yield finding(severity, "bundled-cuda", file, message, subject=soname, fix=fix)

            shipped = wheel.resolved.providers_of(soname)
            if not shipped:
                continue
            provider, _ = shipped[0]
            message = f"is a second copy of {soname} beside that of {provider.name}"
            # The CUDA runtime is one file, and is made to be linked into each library that uses it.
            stays_separate = wheel.uses_torch or soname not in link_names(wheel, file)
            if is_renamed and stays_separate and soname.startswith("libcudart."):
                yield note("library-shadowed", file, message, subject=soname, fix=fix)
            else:
                message += ", and parts of the two can mix"
                yield warning("library-shadowed", file, message, subject=soname, fix=fix)


def is_removed_by_repair(bundled: BundledPackage) -> bool:
    """Return whether `repair` is known to replace a bundled package with a requirement."""
    return not (
        bundled.is_unavailable_from_pip or bundled.conflict or bundled.wheel.is_torch or bundled.opener
    )


def way_to_unbundle(bundled: BundledPackage) -> str:
    """Return the fix for a bundled NVIDIA package: how to get rid of it, or why to keep it."""
    if bundled.is_unavailable_from_pip:
        return f"build against a version that {bundled.package.name} has for {bundled.wheel.platform.arch}"
    if bundled.conflict:
        return f"keep it bundled: {bundled.conflict}"
    # Searching all of torch's Python for an opener would take longer than every check.
    if bundled.wheel.is_torch:
        return (
            f"require {bundled.package.name} in its place; repair --dry-run says whether repair can do that"
        )
    if bundled.opener:
        return f"have {bundled.opener} open pip's copy, then {RUN_REPAIR}"
    return RUN_REPAIR


def check_partial_cudnn(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if only some of cuDNN is bundled. It opens its other parts by name, and crashes on another version's."""
    parts = []
    for bundled in bundled_packages(wheel):
        for file, soname in bundled.copies.items():
            if soname.startswith("libcudnn"):
                parts.append((bundled, file, soname))
    stems = {re.split(r"\.so|_infer|_train", soname)[0] for _, _, soname in parts}
    if stems >= _CORE_OF_CUDNN:
        return
    for bundled, file, soname in parts:
        if not wheel.resolved.providers_of(soname):
            message = "is only a part of cuDNN, so the rest comes from whichever version the user has"
            fix = (
                "bundle all of its libraries" if bundled.is_unavailable_from_pip else way_to_unbundle(bundled)
            )
            yield warning("library-shadowed", file, message, subject=soname, fix=fix)


def check_cudart_look_alikes(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn of other files with `libcudart` in their names, which programs look for in /proc/self/maps."""
    for file, elf in wheel.own.items():
        if "libcudart" in file.name and not real_soname(file, elf).startswith("libcudart.so"):
            message = "is not the CUDA runtime, but code that looks for the runtime by name takes it for that"
            yield warning("library-shadowed", file, message, subject="libcudart", fix="give it another name")


def check_second_runtimes(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn of a bundled copy of rdma-core, and of an OpenMP runtime that would run beside torch's."""
    for file, elf in wheel.own.items():
        name = elf.soname or file.name
        if is_rdma_core(name):
            message = (
                "is a private copy of a part of rdma-core, which then sees none of the machine's devices"
            )
            fix = "leave it out, and open the machine's copy"
            if file in bundled_machine_libraries(wheel):
                fix = f"{RUN_REPAIR}, which removes it; with auditwheel, pass --exclude"
            yield warning("second-runtime", file, message, subject=name, fix=fix)
        elif is_openmp(name) and wheel.uses_torch and not _is_torchs_openmp(wheel, name):
            message = "is an OpenMP runtime beside torch's, so two thread pools compete for the cores"
            fix = "link libgomp.so.1, and require only torches that ship it"
            if file in replaceable_gomps(wheel, wheel.resolved):
                fix = f"{RUN_REPAIR}, which uses torch's libgomp"
            yield warning("second-runtime", file, message, subject=name, fix=fix)


def _is_torchs_openmp(wheel: WheelAnalysis, soname: str) -> bool:
    """Return whether torch's OpenMP runtime has this soname, in which case ld.so loads only one of the two."""
    if any(distribution.name == TORCH for distribution in wheel.resolved.distributions):
        return any(distribution.name == TORCH for distribution, _ in wheel.resolved.providers_of(soname))
    return soname == "libgomp.so.1"


def check_companion_libraries(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that NVIDIA's libraries find the companions that they open on first use, such as nvrtc's builtins."""
    for load in wheel.loads:
        for file, name in unreachable_companions(load):
            opener = f"loads {file.name}, which opens" if file.distribution else "opens"
            may_be_loaded = find_preloader(wheel, name) or wheel.is_excluded(name)
            yield finding(
                "warning" if may_be_loaded else "error",
                "dlopen-name",
                own_ancestor(load, file),
                f"{opener} {name} on first use and cannot find it",
                subject=name,
                fix=f"{RUN_REPAIR} (with --link-mode auto or rpath)",
            )


def check_dlopen_names(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that the wheel's binaries can find the NVIDIA libraries that they open by name.

    A string is only a sign of a dlopen, and the call may be optional, so the findings are warnings.
    """
    if catalogue.package_named(wheel.inventory.name):
        return
    opened = {file: dlopened_nvidia_libraries(wheel, file, elf) for file, elf in wheel.own.items()}
    if not any(opened.values()):
        return
    for load in wheel.loads:
        for file in load.loaded_by:
            for names in opened.get(file, ()):
                if not any(load.search(file, name).file for name in names):
                    yield from _explain_failed_dlopen(wheel, file, names)


def _explain_failed_dlopen(wheel: WheelAnalysis, file: InstalledFile, names: list[str]) -> Iterator[Finding]:
    """Yield a warning for a library that a file finds under none of `names`, unless something else provides it."""
    # An unversioned name, such as libcublas.so, counts only if some package has a file of that name.
    real_names = [
        name
        for name in names
        if not name.endswith(".so") or wheel.tree.named(name) or nvidia_packages_with(wheel, name)
    ]
    if not real_names:
        # In NVIDIA's own libraries such a name is a fallback, which the wheel's author cannot change.
        if not catalogue.is_nvidia_library(real_soname(file, wheel.own[file])):
            message = f"opens {names[0]}, but pip's packages ship only versioned names"
            fix = "open the versioned name, as ldd shows it for a program that links the library"
            yield warning("dlopen-name", file, message, subject=names[0], fix=fix)
        return
    if any(find_preloader(wheel, name) for name in real_names):
        return

    installed = [name for name in real_names if wheel.tree.named(name)]
    if installed:
        # Python that imports `nvidia` looks the folder up, and passes the path down.
        if not wheel.hints.imports("nvidia"):
            message = f"opens {installed[-1]}, but its search path does not lead there"
            yield warning("dlopen-name", file, message, subject=installed[-1], fix=RUN_REPAIR)
        return

    name = real_names[-1]
    packages = nvidia_packages_with(wheel, name)
    hidden = hidden_requirement(wheel, packages)
    if hidden:
        yield marker_finding("warning", wheel, hidden, name)
    else:
        message = f"opens {name}, but nothing that the wheel requires provides it"
        fix = f"require {packages[0].name} and {RUN_REPAIR}" if packages else "open a name that pip ships"
        yield warning("dlopen-name", file, message, subject=name, fix=fix)


BINARY_CHECKS = (
    check_bundled_driver,
    check_bundled_cuda,
    check_partial_cudnn,
    check_cudart_look_alikes,
    check_second_runtimes,
    check_companion_libraries,
    check_dlopen_names,
)
