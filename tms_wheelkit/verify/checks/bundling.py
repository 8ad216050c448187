"""NVIDIA's libraries inside the wheel, and those that are opened by name at run time."""

import posixpath
from collections.abc import Iterator

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import Load
from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.words import human_size
from tms_wheelkit.verify.case import RUN_REPAIR, Case, error, finding, warning
from tms_wheelkit.verify.leftovers import find_preloader, own_ancestor
from tms_wheelkit.verify.subject import Subject


def real_soname(file: File, elf: Elf) -> str:
    """The name that the library had before any tool mangled it."""
    name = elf.soname or file.name
    return catalogue.unmangle(name) or name


def bundled_drivers(subject: Subject) -> dict[File, str]:
    names = {file: real_soname(file, elf) for file, elf in subject.own.items() if elf.kind == "library"}
    return {file: name for file, name in names.items() if catalogue.is_driver(name)}


def bundled_libraries(subject: Subject) -> dict[File, str]:
    """Copies of what a pip package provides for this platform, with their real sonames."""
    if catalogue.package_named(subject.inventory.name):
        return {}
    names = {file: real_soname(file, elf) for file, elf in subject.own.items() if elf.kind == "library"}
    return {file: name for file, name in names.items() if packages_with(subject, name)}


def packages_with(subject: Subject, soname: str) -> list[catalogue.Package]:
    """The packages that ship a library for the platform; those of the wheel's CUDA majors come first."""
    packages = (
        package for package in catalogue.packages_for(soname) if subject.platform.arch in package.arches
    )
    return sorted(
        packages,
        key=lambda package: (package.cuda_major not in subject.likely_majors, -(package.cuda_major or 0)),
    )


def bundled_driver(case: Case) -> Iterator[Finding]:
    for file, soname in bundled_drivers(case).items():
        message = f"is the driver's {soname} or its stub, which must match the user's kernel module"
        yield error("bundled-driver", file, message, subject=soname, fix=f"{RUN_REPAIR}, which removes it")


def bundled_cuda(case: Case) -> Iterator[Finding]:
    sizes = {member.name: member.compressed_size for member in case.inventory.members}
    for file, soname in bundled_libraries(case).items():
        package = packages_with(case, soname)[0].name
        message = f"adds {human_size(sizes[file.label])} for {soname}, which {package} provides"
        yield warning(
            "bundled-cuda", file, message, subject=soname, fix=f"{RUN_REPAIR} to require it instead"
        )
        if shipped := case.supply.shipping(soname):
            provider = shipped[0][0].name
            message = f"is a second copy of {soname} beside that of {provider}, and parts of the two can mix"
            yield warning("library-shadowed", file, message, subject=soname, fix=RUN_REPAIR)


def cudart_look_alike(case: Case) -> Iterator[Finding]:
    """Programs find the loaded runtime by looking for `libcudart` in /proc/self/maps."""
    for file, elf in case.own.items():
        if "libcudart" in file.name and not real_soname(file, elf).startswith("libcudart.so"):
            message = "is not the CUDA runtime, but code that looks for the runtime by name takes it for that"
            yield warning("library-shadowed", file, message, subject="libcudart", fix="give it another name")


def companions(file: File) -> list[str]:
    """The libraries of its own package that one of NVIDIA's opens to do its work: nvrtc's builtins."""
    if not file.elf:
        return []
    if file.provider:
        shipped = {posixpath.basename(path) for path in file.provider.libraries}
        return sorted(file.elf.dlopen_names & shipped - {file.name})
    is_nvrtc = real_soname(file, file.elf).startswith("libnvrtc.so")
    return sorted(
        name for name in file.elf.dlopen_names if is_nvrtc and name.startswith("libnvrtc-builtins.so.")
    )


def unreachable_companions(load: Load) -> Iterator[tuple[File, str]]:
    for file in load.files:
        yield from ((file, name) for name in companions(file) if not load.search(file, name).file)


def opened_companions(case: Case) -> Iterator[Finding]:
    for load in case.loads:
        for file, name in unreachable_companions(load):
            opener = f"loads {file.name}, which opens" if file.provider else "opens"
            yield finding(
                "warning" if find_preloader(case, name) or case.is_excluded(name) else "error",
                "dlopen-name",
                own_ancestor(load, file),
                f"{opener} {name} on first use and cannot find it",
                subject=name,
                fix=f"{RUN_REPAIR} (with --link-mode auto or rpath)",
            )


def opened_names(case: Case) -> Iterator[Finding]:
    """A string is only a sign of a dlopen, and the call may be optional, so these are warnings."""
    for load in case.loads:
        for file, elf in case.own_files(load):
            for names in openable(case, file, elf):
                if not any(load.search(file, name).file for name in names):
                    yield from _unopenable(case, file, names)


def openable(subject: Subject, file: File, elf: Elf) -> list[list[str]]:
    """The NVIDIA libraries that a file may open, each as the list of names that it tries."""
    by_library: dict[str, list[str]] = {}
    skipped = {*companions(file), real_soname(file, elf), *elf.needed}
    for name in sorted(elf.dlopen_names):
        by_library.setdefault(name.partition(".so")[0], []).append(name)
    return [
        names
        for names in by_library.values()
        if skipped.isdisjoint(names)
        and catalogue.is_nvidia(names[0])
        and not any(map(subject.is_system, names))
    ]


def _unopenable(case: Case, file: File, names: list[str]) -> Iterator[Finding]:
    versioned = [name for name in names if not name.endswith((".so", ".so."))]
    if not versioned:
        # `libx.so.` is the start of a name that is completed at run time.
        if not names[-1].endswith("."):
            message = f"opens {names[0]}, a name that pip's packages do not ship"
            fix = "open the versioned name, as ldd shows it for a program that links the library"
            yield warning("dlopen-name", file, message, subject=names[0], fix=fix)
    elif not any(find_preloader(case, name) for name in versioned):
        shipped = [name for name in versioned if case.tree.named(name)]
        name = (shipped or versioned)[-1]
        cause = "is not on its search path" if shipped else "nothing that the wheel requires provides"
        packages = packages_with(case, name)
        fix = (
            RUN_REPAIR
            if shipped
            else f"require {packages[0].name} and {RUN_REPAIR}"
            if packages
            else "open a name that pip's packages ship"
        )
        yield warning("dlopen-name", file, f"opens {name}, which {cause}", subject=name, fix=fix)


CHECKS = (bundled_driver, bundled_cuda, cudart_look_alike, opened_companions, opened_names)
