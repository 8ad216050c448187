"""What stops one package from working in its environment. Most of it is verify's checks, for a user's eyes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tms_wheelkit.analysis.cuda_use import has_device_code
from tms_wheelkit.analysis.missing_libraries import is_indispensable
from tms_wheelkit.analysis.requirements import supplied_majors
from tms_wheelkit.analysis.wheel import cuda_majors
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library, minor_in_label
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.checks import dependencies, elf, gpu, loading, python_symbols, symbols, tags
from tms_wheelkit.verify.environment.model import PackageAnalysis
from tms_wheelkit.verify.findings import Outcome, error, finding

# The rest concern the maker of a wheel: its archive, its metadata, its size.
_CHECKS = (
    *gpu.CHECKS,
    dependencies.cuda_majors_differ,
    dependencies.driver_too_old,
    loading.missing_libraries,
    loading.unread_libraries,
    *symbols.CHECKS,
    *python_symbols.CHECKS,
    tags.wrong_architecture,
    tags.python_abi,
    elf.malformed,
    elf.page_size,
    elf.executable_stack,
)
_GRACE_GPUS = (90, 100, 103, 107)  # whose machines usually have 64 KiB pages


def faults_of(package: PackageAnalysis) -> list[Outcome]:
    outcomes: list[Outcome] = [found for check in _CHECKS for found in check(package)]
    outcomes += [*_label_of_another_torch(package), *_opens_another_cuda(package)]
    outcomes += [*_what_nothing_can_load_first(package), *_damaged_files(package)]
    found = [each for each in outcomes if isinstance(each, Finding) and each.severity != "note"]
    found = [_for_users(package, each, found) for each in found if not _is_needless(package, each, found)]
    skipped = [each for each in outcomes if isinstance(each, Skipped)]
    return [*dict.fromkeys(found), *dict.fromkeys(skipped)]


def _damaged_files(package: PackageAnalysis) -> Iterator[Finding]:
    unpacked = {member.name for member in package.inventory.members if member.sha256}
    for defect in package.inventory.defects:
        if defect.check == "elf-malformed" or (defect.fatal and defect.file and defect.file not in unpacked):
            yield error(defect.check, defect.file, defect.message, fix="")


def _is_needless(package: PackageAnalysis, found: Finding, others: Sequence[Finding]) -> bool:
    library = found.subject or ""
    if found.check not in ("library-not-found", "load-order"):
        return False
    if found.severity == "warning" and package.own_by_name.get(library):
        return True  # the order in which a package loads its own files is its own affair
    if found.check == "load-order" and (
        _is_loaded_by_python(package, found) or not package.tree.named(library)
    ):
        return True  # its own Python sees to it, or _what_nothing_can_load_first has checked it
    is_explained = any(
        each.check == "cuda-mismatch" and (each.file == found.file or _is_all_for_another_cuda(package))
        for each in others
    )
    return is_explained and catalogue.is_nvidia(library)


def _is_loaded_by_python(package: PackageAnalysis, found: Finding) -> bool:
    return any(
        (missing.file.label, missing.step.name) == (found.file, found.subject)
        and (missing.preloader or "").endswith(".py")
        for missing in package.missing_libraries
    )


def _is_all_for_another_cuda(package: PackageAnalysis) -> bool:
    supplied = supplied_majors(package.resolved.distributions)
    return bool(supplied and package.majors) and package.majors.isdisjoint(supplied)


def _for_users(package: PackageAnalysis, found: Finding, others: Sequence[Finding]) -> Finding:
    torch = package.environment.packages.get(TORCH)
    if (
        found.check == "symbol-missing"
        and torch
        and not package.is_torch
        and f" of {TORCH} " in found.message
    ):
        is_sure = found.severity == "error" or _no_alternative_is_spared(package, found, others)
        message = f"was built for another torch than {torch.distribution.version}: it {found.message}"
        return replace(found, check="torch-abi", severity="error" if is_sure else "warning", message=message)
    if found.check == "cuda-mismatch" and found.file and _is_all_for_another_cuda(package):
        supplied = supplied_majors(package.resolved.distributions)
        needed, there = (some(map(str, sorted(majors))) for majors in (package.majors, supplied))
        message = f"is built for CUDA {needed}, but the environment has CUDA {there}"
        return replace(found, severity="error", message=message)
    library = found.subject or "" if found.check == "library-not-found" else ""
    if torch and is_torch_library(library) and not package.tree.named(library):
        return replace(
            found, message=f"needs {library}, which torch {torch.distribution.version} does not have"
        )
    return replace(found, severity="warning") if _may_not_matter(package, found) else found


def _no_alternative_is_spared(package: PackageAnalysis, found: Finding, others: Sequence[Finding]) -> bool:
    hit = {each.file for each in others if each.check == found.check}
    alternatives = symbols.alternatives(package, found.file or "")
    return len(alternatives) > 1 and hit.issuperset(alternatives)


def _may_not_matter(package: PackageAnalysis, found: Finding) -> bool:
    """Faults that a maker must fix for all machines and uses, and that this user may never meet."""
    if found.check == "page-size":
        return not any(each.sm in _GRACE_GPUS for each in package.options.gpu)
    if found.check == "wrong-architecture":
        is_all_foreign = not package.own
        return not (is_all_foreign or ".cpython-" in (found.file or "") or ".abi3." in (found.file or ""))
    return found.check == "executable-stack"


def _what_nothing_can_load_first(package: PackageAnalysis) -> Iterator[Outcome]:
    """A wheel alone may count on the torch or the CUDA that its users bring. Here it is known what they bring."""
    if package.resolved.unmet:  # which is an error of its own
        return
    has_its_cuda = not package.majors.isdisjoint(supplied_majors(package.resolved.distributions))
    for missing in package.missing_libraries:
        name = missing.step.name
        if missing.verdict != "preloaded" or package.tree.named(name) or package.own_by_name.get(name):
            continue
        if unread := _unread_suppliers(package, name):
            reason = f"{name} may come from {some(unread)}, whose files are unknown"
            yield Skipped(check="library-not-found", reason=reason)
            continue
        # Python code that loads a library may find it on the machine, as torch does not.
        is_needed = missing.preloader == TORCH and is_indispensable(package, missing.load.root)
        # Otherwise it is one of several libraries, each for another CUDA.
        if is_needed or is_torch_library(name) or not has_its_cuda:
            is_for_gpu = (
                missing.preloader == TORCH and package.options.gpu and TORCH in package.environment.packages
            )
            message = f"needs {name}, which no package of the environment has"
            severity: Severity = "error" if is_needed or is_for_gpu else "warning"
            yield finding(severity, "library-not-found", missing.file, message, subject=name, fix="")


def _unread_suppliers(package: PackageAnalysis, library: str) -> list[str]:
    """An sdist of another project brings neither NVIDIA's libraries nor torch's."""
    has_known_maker = catalogue.is_nvidia(library) or is_torch_library(library)
    return [
        problem.name
        for problem in package.resolved.unread
        if not has_known_maker or problem.kind != "source-only" or problem.name == TORCH
    ]


def _label_of_another_torch(package: PackageAnalysis) -> Iterator[Finding]:
    torch, version = package.environment.packages.get(TORCH), package.inventory.version
    minor = minor_in_label(version)
    if torch and minor and minor != torch.distribution.version.release[:2] and package.torch_abi == "c++":
        message = f"was built for another torch than {torch.distribution.version}, as +{version.local} says"
        yield error("torch-abi", None, message, subject=TORCH, fix="")


def _opens_another_cuda(package: PackageAnalysis) -> Iterator[Finding]:
    """What is opened by name fails only at the first call, long after the import."""
    supplied = supplied_majors(package.resolved.distributions)
    for file, facts in package.own.items():
        absent = sorted(
            name
            for name in facts.dlopen_names
            if cuda_majors([name]) and not package.tree.named(name) and not package.is_excluded(name)
        )
        majors = cuda_majors([*facts.dlopen_names, *package.needed_names])
        if absent and supplied and majors.isdisjoint(supplied) and not catalogue.is_nvidia(file.name):
            message = f"opens {some(absent)}, but the environment has CUDA {some(map(str, sorted(supplied)))}"
            is_sure = has_device_code(package.inventory)
            yield finding(
                "error" if is_sure else "warning", "cuda-mismatch", file, message, subject=absent[0], fix=""
            )
