"""Give each of a package's findings the fix that its user can apply."""

import shlex
from collections.abc import Sequence

from tms_wheelkit.analysis.bundled_libraries import nvidia_packages_with
from tms_wheelkit.analysis.cuda_use import binaries_use_cuda
from tms_wheelkit.analysis.requirements import asks_for_package
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.report.causes import (
    BrokenImport,
    Cause,
    LacksLibrary,
    LacksSymbols,
    OldDriver,
    OpensOtherCuda,
)
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.remedies import AddRequirements, BuildFromSource, RemovePackage
from tms_wheelkit.verify.environment.fixes import FixFinder
from tms_wheelkit.verify.environment.model import PackageAnalysis
from tms_wheelkit.verify.findings import CheckOutcome, Fix, with_fix

_REAL_LOAD_CHECKS = ("import-failed", "load-failed")
_WARNING_FIXES = {
    "load-order": "import that first",
    "file-conflict": "keep one of the two packages",
    "no-gpu-code": "if you need its GPU support, name your GPU with --gpu to look for a version that has it",
    "page-size": "it loads where `getconf PAGESIZE` prints 4096; elsewhere it must be built again",
    "executable-stack": "on such a system, install it from tms-wheelkit repair --clear-execstack",
    "platform-tag": "use a system that is new enough, or another version of the package",
}
_DEFAULT_WARNING_FIX = "it matters only if you use that part of the package"
_DEFAULT_ERROR_FIX = "try another version of the package, or report it to its makers"


def with_advice(
    package: PackageAnalysis, outcomes: Sequence[CheckOutcome], fixes: FixFinder
) -> list[CheckOutcome]:
    """Return a package's outcomes, with each fix for the wheel's maker replaced by one for its user."""
    findings = [outcome for outcome in outcomes if isinstance(outcome, Finding)]
    direct_fixes = {found: _direct_fix(package, found) for found in findings}
    errors = [found for found in findings if found.severity == "error"]

    # The errors with no direct fix share one. Other versions are never loaded,
    # so a version can be advised only for a fault that the static checks see.
    unfixed = [found for found in errors if not direct_fixes[found] and found.check not in _REAL_LOAD_CHECKS]
    if unfixed:
        shared_fix = _replacement_fix(package, unfixed, fixes)
    else:
        fixes_of_errors = filter(None, (direct_fixes[found] for found in errors))
        shared_fix = next(fixes_of_errors, _DEFAULT_ERROR_FIX)

    def with_user_fix(found: Finding) -> Finding:
        """Return the finding with its own fix for users, or else the errors' common fix or the advice for a warning."""
        if found.severity == "error":
            return with_fix(found, direct_fixes[found] or shared_fix)
        return with_fix(found, direct_fixes[found] or _warning_fix(package, found))

    return [with_user_fix(outcome) if isinstance(outcome, Finding) else outcome for outcome in outcomes]


def _warning_fix(package: PackageAnalysis, found: Finding) -> str:
    """Return the general advice for a warning for which `_direct_fix` has no specific fix."""
    if found.check == "no-gpu-code" and package.options.gpu:
        return "it matters only if you use the package's GPU support"
    return _WARNING_FIXES.get(found.check, _DEFAULT_WARNING_FIX)


def _replacement_fix(package: PackageAnalysis, errors: Sequence[Finding], fixes: FixFinder) -> Fix:
    """Return one fix for all these errors: usually a build from source, or another version of a package.

    That is the failing package, or the one whose libraries lack the symbols that it needs.
    """
    name = package.inventory.name
    causes = {found.cause for found in errors}
    supplier = _supplier_to_blame(causes)
    if supplier:
        supplier_fix = fixes.find_supplier_version(name, supplier)
        if supplier_fix:
            return supplier_fix

    lacking = _absent_libraries(package)
    for cause in causes:
        if isinstance(cause, OpensOtherCuda):
            lacking += cause.libraries
    fix = fixes.find_fix(
        name,
        package.inventory.version,
        needs_cuda=binaries_use_cuda(package.inventory)
        or any(found.check == "no-gpu-code" for found in errors),
        adding=[nvidia.name for nvidia in _nvidia_packages_with(package, lacking)],
    )
    if isinstance(fix, BuildFromSource):
        if OldDriver() in causes:
            return "install a newer driver, or choose packages for an older CUDA"
        if supplier and supplier not in package.required:
            return RemovePackage(supplier)
    return fix


def _supplier_to_blame(causes: set[Cause | None]) -> str | None:
    """Return the package, other than torch, whose libraries lack needed symbols, if that is the errors' only cause."""
    suppliers = {cause.supplier if isinstance(cause, LacksSymbols) else None for cause in causes}
    if len(suppliers) != 1 or TORCH in suppliers:
        return None
    return suppliers.pop()


def _direct_fix(package: PackageAnalysis, found: Finding) -> Fix | None:
    """Return the fix for a finding that no other version of the package would cure, or None for other findings."""
    if found.remedy:
        return found.remedy
    match found.cause:
        case BrokenImport():
            return found.fix
        case LacksLibrary(name) if not package.has_or_requires(name):
            return _missing_library_fix(package, name, is_error=found.severity == "error")
    return None


def _missing_library_fix(package: PackageAnalysis, library: str, *, is_error: bool) -> Fix:
    """Return how to get a library that neither the package nor its requirements have."""
    if is_torch_library(library):
        if TORCH in package.environment.packages:
            return "use a torch with CUDA"
        return AddRequirements((TORCH,))
    if nvidia_packages_with(package, library):
        return AddRequirements(_nvidia_requirements(package))
    if is_error or catalogue.is_nvidia_library(library):
        return f"install it on the machine, and pass --exclude {shlex.quote(library)}"
    return "if you use that part of the package, install the library on the machine"


def _absent_libraries(package: PackageAnalysis) -> list[str]:
    """Return the names of the libraries that the package needs, and that no package of the environment has."""
    names = (missing.step.name for missing in package.missing_libraries)
    return [name for name in names if not package.tree.named(name)]


def _nvidia_packages_with(
    package: PackageAnalysis, libraries: Sequence[str]
) -> list[catalogue.NvidiaPackage]:
    """Return the NVIDIA packages that hold these libraries, sorted by name. Other libraries are ignored."""
    by_name = {}
    for library in libraries:
        candidates = nvidia_packages_with(package, library)
        if candidates:
            by_name[candidates[0].name] = candidates[0]
    return [by_name[name] for name in sorted(by_name)]


def _nvidia_requirements(package: PackageAnalysis) -> tuple[str, ...]:
    """Return the requirements that install the NVIDIA libraries that a package lacks. Its own extras come first."""
    extras = set()
    requirements: list[str] = []
    for nvidia in _nvidia_packages_with(package, _absent_libraries(package)):
        extra = _extra_that_installs(package, nvidia)
        if extra:
            extras.add(extra)
        else:
            requirements.append(nvidia.name)
    if extras:
        requirements.insert(0, f"{package.inventory.name}[{','.join(sorted(extras))}]")
    return tuple(requirements)


def _extra_that_installs(package: PackageAnalysis, nvidia: catalogue.NvidiaPackage) -> str | None:
    """Return the package's first extra that installs one of NVIDIA's packages."""
    metadata = package.inventory.metadata
    optional = [
        requirement
        for requirement in metadata.requires
        if asks_for_package(requirement, nvidia) and not marker_applies(requirement, package.platform)
    ]
    for extra in metadata.extras:
        if any(marker_applies(requirement, package.platform, [extra]) for requirement in optional):
            return extra
    return None
