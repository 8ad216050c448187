"""Find what stops one package from working in its environment.

Most of this is verify's checks, with their findings reworded and reweighed for the package's user.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tms_wheelkit.analysis.cuda_use import has_device_code
from tms_wheelkit.analysis.missing_libraries import is_indispensable
from tms_wheelkit.analysis.requirements import installed_cuda_majors
from tms_wheelkit.analysis.wheel_files import cuda_majors
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library, minor_in_label
from tms_wheelkit.loader.distributions import package_of_any_version, system_package
from tms_wheelkit.loader.manylinux import system_libraries
from tms_wheelkit.report.causes import LacksLibrary, LacksSymbols, NeedsOtherCuda, OpensOtherCuda
from tms_wheelkit.report.model import Finding, Skipped
from tms_wheelkit.report.remedies import InstallSystemPackages
from tms_wheelkit.report.text import counted, join_names
from tms_wheelkit.verify.checks.alternatives import adjust_for_alternatives
from tms_wheelkit.verify.checks.gpu import cuda_sources
from tms_wheelkit.verify.checks.loading import describe_need
from tms_wheelkit.verify.checks.registry import check_archive, check_binaries
from tms_wheelkit.verify.environment.model import PackageAnalysis
from tms_wheelkit.verify.findings import CheckOutcome, error, finding, note

# Every system that runs Python has these apt packages.
_IN_THE_BASE_SYSTEM = ("libc6", "libgcc-s1", "libstdc++6", "zlib1g")
_REFUSES_EXECUTABLE_STACK = (2, 41)  # the first glibc that does


def static_faults(package: PackageAnalysis) -> list[CheckOutcome]:
    """Return the errors, warnings and skipped checks of a package, without loading it.

    Each finding still has the fix for the wheel's maker. `with_advice` replaces it.
    """
    outcomes = [
        *check_archive(package.inventory, package.options, for_author=False),
        *check_binaries(package),
        *_check_torch_label(package),
        *_check_opened_cuda(package),
        *_check_preloaded_libraries(package),
        *_check_damaged_files(package),
    ]
    outcomes = adjust_for_alternatives(package, outcomes)
    findings = [
        outcome for outcome in outcomes if isinstance(outcome, Finding) and _matters(package, outcome)
    ]
    kept = [found for found in findings if not _is_needless(package, found, findings)]
    reworded = [_reword_for_user(package, found) for found in kept]
    skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
    return [*dict.fromkeys(reworded), *dict.fromkeys(skipped)]


def check_needs_compiler(package: PackageAnalysis) -> Iterator[Finding]:
    """Yield a note if a package ships CUDA source, and has code that compiles it with nvcc when it runs."""
    sources = cuda_sources(package.inventory)
    if not sources or package.is_torch:
        return
    # A package with kernels of its own, such as CuPy, may mention nvcc and yet use NVRTC.
    calls_nvcc = package.hints.mentions("nvcc") and not has_device_code(package.inventory)
    if calls_nvcc or package.hints.mentions("cpp_extension"):
        message = f"compiles CUDA when it runs, from {counted(len(sources), '.cu file')}"
        yield note("needs-compiler", None, message, fix="install nvcc and a C++ compiler on the target")


def join_system_libraries(package: PackageAnalysis, outcomes: Sequence[CheckOutcome]) -> list[CheckOutcome]:
    """Return the outcomes with all `system-library` findings joined into one, whose fix is one apt command."""
    lacking = [found for found in outcomes if isinstance(found, Finding) and found.check == "system-library"]
    if not lacking:
        return list(outcomes)
    apt_packages = {_apt_package_for(package, found.file, found.subject or "") for found in lacking}
    if package.environment.machine_libraries is None:
        state = "the target's system must supply"
        # manylinux assumes these, but a machine that lacks the others often lacks them too.
        apt_packages.update(map(system_package, package.needed_names & system_libraries()))
    elif package.environment.site_packages:
        state = "this machine lacks"
    else:
        state = "the target lacks"
    to_install = sorted(name for name in apt_packages if name and name not in _IN_THE_BASE_SYSTEM)

    worst = next((found for found in lacking if found.severity == "error"), lacking[0])
    libraries = dict.fromkeys(found.subject or "" for found in (worst, *lacking))
    is_one_file = all(found.file == worst.file for found in lacking)
    joined = finding(
        worst.severity,
        "system-library",
        worst.file if is_one_file else None,
        f"needs {join_names(libraries)}, which {state}",
        subject=worst.subject,
        fix=InstallSystemPackages(tuple(to_install)),
    )
    others = [outcome for outcome in outcomes if outcome not in lacking]
    return [joined, *others]


def _apt_package_for(package: PackageAnalysis, file_label: str | None, library: str) -> str | None:
    """Return the apt package for a library that a file lacks. If the file has alternatives, any version will do."""
    if package.has_or_requires(library):
        return None
    file = next((file for file in package.own if file.label == file_label), None)
    if file and package.alternatives(file):
        return package_of_any_version(library)
    return system_package(library)


def _matters(package: PackageAnalysis, found: Finding) -> bool:
    """Return whether a finding concerns the package's user. Notes do not, except on a library to get with apt.

    Such a note says that another package may load its own copy first, but the checked package does not require it.
    """
    if found.severity != "note":
        return True
    return isinstance(found.cause, LacksLibrary) and package.comes_from_apt(found.cause.name)


def _is_needless(package: PackageAnalysis, found: Finding, findings: Sequence[Finding]) -> bool:
    """Return whether to drop a finding about a missing library, as harmless or as explained by a CUDA mismatch."""
    if not isinstance(found.cause, LacksLibrary):
        return False
    library = found.cause.name
    if found.severity == "warning" and package.own_by_name.get(library):
        return True  # the package decides in which order it loads its own files
    mismatched_files = [
        other.file for other in findings if isinstance(other.cause, NeedsOtherCuda | OpensOtherCuda)
    ]
    if not mismatched_files:
        return False
    is_explained = found.file in mismatched_files or _is_all_for_another_cuda(package)
    return is_explained and catalogue.is_nvidia_library(library)


def _is_all_for_another_cuda(package: PackageAnalysis) -> bool:
    """Return whether the package links CUDA, but none of the CUDA majors that the environment has."""
    supplied = installed_cuda_majors(package.resolved.distributions)
    return bool(supplied and package.majors) and package.majors.isdisjoint(supplied)


def _reword_for_user(package: PackageAnalysis, found: Finding) -> Finding:
    """Return a finding with the check, severity and message that fit the package's user and environment."""
    torch = None if package.is_torch else package.environment.packages.get(TORCH)
    match found.cause:
        case LacksSymbols(supplier) if torch and supplier == TORCH:
            message = f"was built for another torch than {torch.distribution.version}: it {found.message}"
            return replace(found, check="torch-abi", message=message)
        case NeedsOtherCuda() if _is_all_for_another_cuda(package):
            return replace(found, severity="error", message=_describe_cuda_mismatch(package))
        case LacksLibrary(name) if _apt_package_for(package, found.file, name):
            is_machine_known = package.environment.machine_libraries is not None
            is_error = is_machine_known and found.severity == "error"
            return replace(found, check="system-library", severity="error" if is_error else "warning")
        case LacksLibrary(name) if torch and is_torch_library(name) and not package.tree.named(name):
            message = f"needs {name}, which torch {torch.distribution.version} does not have"
            return replace(found, message=message)
        case LacksLibrary(name) if not package.has_or_requires(name):
            need = _describe_need(package, found.file, name)
            return replace(found, message=f"{need}, which nothing that it requires has")
    if _may_not_matter(package, found):
        return replace(found, severity="warning")
    return found


def _describe_cuda_mismatch(package: PackageAnalysis) -> str:
    """Return the message for a package that is built for another CUDA than the environment has."""
    needed = _list_majors(package.majors)
    supplied = _list_majors(installed_cuda_majors(package.resolved.distributions))
    missing_names = {missing.step.name for missing in package.missing_libraries}
    lacking = join_names(sorted(name for name in missing_names if cuda_majors([name])))
    return f"is built for CUDA {needed} and needs {lacking}, but the environment has CUDA {supplied}"


def _list_majors(majors: Iterable[int]) -> str:
    """Return CUDA majors as text, such as "12 and 13"."""
    return join_names(map(str, sorted(majors)))


def _describe_need(package: PackageAnalysis, file_label: str | None, library: str) -> str:
    """Return the start of a message, which says that a file needs a library and through which other file."""
    for missing in package.missing_libraries:
        if missing.step.name == library and missing.file.label == file_label:
            return describe_need(missing)
    return f"needs {library}"


def _may_not_matter(package: PackageAnalysis, found: Finding) -> bool:
    """Return whether a fault shows only on some machines or in some uses, so that this user may never meet it."""
    if found.check == "page-size":
        return not package.is_for_large_pages
    if found.check == "wrong-architecture":
        path = found.file or ""
        is_extension_module = ".cpython-" in path or ".abi3." in path
        has_files_for_target = bool(package.own)
        return has_files_for_target and not is_extension_module
    if found.check == "executable-stack":
        return not _is_stack_refused(package, found.file)
    return found.check == "platform-tag"


def _is_stack_refused(package: PackageAnalysis, file_label: str | None) -> bool:
    """Return whether the target's glibc is known to refuse an executable stack, in a file that users must open."""
    glibc = package.environment.machine_glibc
    if not glibc or glibc < _REFUSES_EXECUTABLE_STACK:
        return False
    for load in package.loads:
        is_opened = package.own[load.root].kind == "library"  # a program may still link such a library
        has_file = any(file.label == file_label for file in load.files)
        if is_opened and has_file and is_indispensable(package, load.root):
            return True
    return False


def _check_damaged_files(package: PackageAnalysis) -> Iterator[Finding]:
    """Report malformed ELF files, and files that could not be unpacked."""
    unpacked = {member.name for member in package.inventory.members if member.sha256}
    for defect in package.inventory.defects:
        is_unreadable = defect.fatal and defect.file and defect.file not in unpacked
        if defect.check == "elf-malformed" or is_unreadable:
            yield error(defect.check, defect.file, defect.message, fix="")


def _check_preloaded_libraries(package: PackageAnalysis) -> Iterator[CheckOutcome]:
    """Report libraries that the package expects to be loaded already, but that no package of the environment has.

    A wheel alone may rely on the torch or the CUDA that its users install. Here, what they install is known.
    """
    if package.resolved.unmet:
        return  # the unmet requirement has its own error
    has_its_cuda = not package.majors.isdisjoint(installed_cuda_majors(package.resolved.distributions))
    for missing in package.missing_libraries:
        name = missing.step.name
        if missing.verdict != "preloaded" or package.tree.named(name) or package.own_by_name.get(name):
            continue
        if package.comes_from_apt(name):
            continue
        unread = _unread_suppliers(package, name)
        if unread:
            reason = f"{name} may come from {join_names(unread)}, whose files are unknown"
            yield Skipped(check="library-not-found", reason=reason)
            continue
        # Other Python code that preloads a library may find it on the machine. torch does not look there.
        relies_on_torch = missing.preloader == TORCH
        is_needed = relies_on_torch and is_indispensable(package, missing.load.root)
        if has_its_cuda and not is_needed and not is_torch_library(name):
            continue  # the file is one of several, each for a different CUDA
        is_needed_on_gpu = relies_on_torch and package.options.gpu and TORCH in package.environment.packages
        yield finding(
            "error" if is_needed or is_needed_on_gpu else "warning",
            "library-not-found",
            missing.file,
            f"needs {name}, which no package of the environment has",
            subject=name,
            fix="",
            cause=LacksLibrary(name),
        )


def _unread_suppliers(package: PackageAnalysis, library: str) -> list[str]:
    """Return the required packages whose files are unknown, and which may hold a library."""
    unread = list(package.resolved.unread)
    if catalogue.is_nvidia_library(library) or is_torch_library(library):
        # Another project's sdist brings neither NVIDIA's libraries nor torch's.
        unread = [problem for problem in unread if problem.kind != "source-only" or problem.name == TORCH]
    return [problem.name for problem in unread]


def _check_torch_label(package: PackageAnalysis) -> Iterator[Finding]:
    """Report a C++ extension whose local version, such as +torch2.9, names another torch than the installed one."""
    torch = package.environment.packages.get(TORCH)
    version = package.inventory.version
    built_for = minor_in_label(version)
    if not (torch and built_for):
        return
    if built_for != torch.distribution.version.release[:2] and package.torch_abi == "c++":
        message = f"was built for another torch than {torch.distribution.version}, as +{version.local} says"
        yield error("torch-abi", None, message, subject=TORCH, fix="")


def _check_opened_cuda(package: PackageAnalysis) -> Iterator[Finding]:
    """Report files that dlopen libraries of a CUDA major that the environment lacks.

    Such a file imports well, and fails only at its first CUDA call.
    """
    supplied = installed_cuda_majors(package.resolved.distributions)
    for file, elf in package.own.items():
        absent = sorted(
            name
            for name in elf.dlopen_names
            if cuda_majors([name]) and not package.tree.named(name) and not package.is_excluded(name)
        )
        if not absent or not supplied or catalogue.is_nvidia_library(file.name):
            continue
        usable_majors = cuda_majors([*elf.dlopen_names, *package.needed_names])
        if usable_majors.isdisjoint(supplied):
            yield finding(
                "error" if has_device_code(package.inventory) else "warning",
                "cuda-mismatch",
                file,
                f"opens {join_names(absent)}, but the environment has CUDA {_list_majors(supplied)}",
                subject=absent[0],
                fix="",
                cause=OpensOtherCuda(tuple(absent)),
            )
