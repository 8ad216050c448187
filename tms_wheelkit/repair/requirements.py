"""Plan a wheel's Requires-Dist: correct the requirements that cannot work, and add those that are missing."""

from collections.abc import Collection, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.bounds import open_requirements
from tms_wheelkit.analysis.requirements import (
    NO_EXTRA,
    ResolvedRequirements,
    asks_for_package,
    is_cuda_requirement,
    requirement_name,
)
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import NvidiaPackage
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.contents import TOOLKIT
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import Draft, PlannedRequirements, with_specifier
from tms_wheelkit.repair.numpy_bound import limit_numpy_version
from tms_wheelkit.repair.nvidia_packages import (
    NvidiaLibrary,
    direct_nvidia_libraries,
    indirect_nvidia_libraries,
    unprovided_libraries,
    version_range,
)
from tms_wheelkit.repair.torch_requirement import require_torch


def corrected_requirements(draft: Draft, files: Mapping[InstalledFile, Elf]) -> PlannedRequirements:
    """Return the wheel's requirements with their mistakes corrected, and with the right torch and NumPy.

    torch is settled here, before NVIDIA's packages are added, because it installs some of those itself.
    `files` are the wheel's ELF files and those that will be copied in.
    """
    wheel = draft.wheel
    requires = PlannedRequirements.of(wheel.inventory)
    needed = direct_nvidia_libraries(draft, wheel.resolved)
    for line in list(requires.lines):
        corrected = _correct_placeholder(draft, line)
        corrected = _correct_cuda_major(draft, corrected, needed)
        requires.replace(line, corrected)
    # Repeat, because a package that now gets installed may need a library from another wrongly marked one.
    while wrongly_marked := _wrongly_marked_lines(draft, requires, _cuda_majors(needed)):
        for line in wrongly_marked:
            requires.replace(line, markers.widened(line, wheel.platform))
    require_torch(wheel, requires, files)
    limit_numpy_version(wheel, requires)
    return requires


def _cuda_majors(libraries: Sequence[NvidiaLibrary]) -> set[int]:
    """Return the CUDA majors that these libraries belong to."""
    return {library.package.cuda_major for library in libraries if library.package.cuda_major}


def _correct_placeholder(draft: Draft, line: Requirement) -> Requirement:
    """If a requirement would install a placeholder, return one for the real package. Otherwise return it as it is."""
    real_name = catalogue.package_behind_placeholder(line.name)
    real_package = catalogue.package_named(real_name) if real_name else None
    if real_package:
        # A placeholder's own versions start with 0, and say nothing about the real package's versions.
        specifier = line.specifier
        if not specifier or any(clause.version.startswith("0") for clause in specifier):
            specifier = version_range(draft, real_package)
        return with_specifier(line, specifier, name=real_name)

    # The name may be right, while the specifier allows only the placeholder that once reserved that name.
    if package := catalogue.package_named(line.name):
        for _, problem in draft.wheel.resolved.problems():
            if problem.kind == "placeholder" and problem.name == package.name and not problem.required_by:
                return with_specifier(line, version_range(draft, package))
    return line


def _correct_cuda_major(draft: Draft, line: Requirement, needed: Sequence[NvidiaLibrary]) -> Requirement:
    """If a requirement is for another CUDA major than the wheel links, return the one for the right major.

    A requirement in an extra is returned as it is, because an extra for another CUDA may be intended.
    """
    wheel = draft.wheel
    majors = _cuda_majors(needed)
    if (
        len(majors) != 1
        or not marker_applies(line, wheel.platform)
        or not _is_for_other_cuda(wheel, line, majors)
    ):
        return line
    [major] = majors
    wrong = catalogue.package_named(line.name)
    if not wrong:  # so it is cuda-toolkit
        return with_specifier(line, SpecifierSet(f"=={major}.*"))

    same_component = [
        package for package in catalogue.packages().values() if package.component == wrong.component
    ]
    right = next((package for package in same_component if package.cuda_major == major), None)
    if not right:
        return line
    sonames = [library.soname for library in needed if library.package == right]
    specifier = version_range(draft, right, sonames)
    # cuDNN, NCCL and the like have the same version numbers for every CUDA, so the author's choice carries over.
    if (
        line.specifier
        and not right.in_toolkit
        and wheel.index_has_wheel(right.name, line.specifier & specifier)
    ):
        specifier = line.specifier
    return with_specifier(line, specifier, name=right.name)


def _is_for_other_cuda(wheel: WheelAnalysis, line: Requirement, majors: Collection[int]) -> bool:
    """Return whether a requirement asks for a CUDA major that is not among `majors`."""
    if requirement_name(line) == TOOLKIT:
        versions = wheel.index.listing(TOOLKIT).versions
        if not versions:
            return False
        return not any(version.major in majors and version in line.specifier for version in versions)
    package = catalogue.package_named(line.name)
    if not package or package.cuda_major is None:
        return False
    return package.cuda_major not in majors


def _wrongly_marked_lines(
    draft: Draft, requires: PlannedRequirements, majors: Collection[int]
) -> list[Requirement]:
    """Return the requirements that are marked for the other architecture, but that this wheel needs too.

    These are the ones that provide a missing library, and the NVIDIA packages with the same marker. Such a block
    is one mistake: its other packages are opened at run time, or pin what the linked packages install.
    """
    wheel = draft.wheel
    platform = wheel.platform
    required_here = {requirement_name(line) for line in requires.lines if marker_applies(line, platform)}

    def could_be_widened(line: Requirement) -> bool:
        """Return whether only its marker keeps a suitable requirement from applying on this architecture."""
        if not markers.is_for_other_arch(line, platform, requires.extras):
            return False
        if not marker_applies(markers.widened(line, platform), platform, requires.extras):
            return False
        if requirement_name(line) in required_here:
            return False
        return not majors or not _is_for_other_cuda(wheel, line, majors)

    candidates = [line for line in requires.lines if could_be_widened(line)]
    if not candidates:
        return []
    missing = unprovided_libraries(draft, requires.resolved(wheel))
    if not missing:
        return []

    providers = [line for line in candidates if _provides_any(wheel, line, missing)]
    block_markers = [line.marker for line in providers if is_cuda_requirement(line)]
    wrongly_marked = []
    for line in candidates:
        is_in_block = line.marker in block_markers and is_cuda_requirement(line)
        if line in providers or (is_in_block and _is_installable(wheel, line)):
            wrongly_marked.append(line)
    return wrongly_marked


def _is_installable(wheel: WheelAnalysis, line: Requirement) -> bool:
    """Return whether a requirement, without its marker, resolves on the wheel's platform with no known problem."""
    problems = wheel.resolve([markers.with_marker(line, None)], ()).base.problems
    return all(problem.kind == "unknown" for problem in problems)


def _provides_any(wheel: WheelAnalysis, line: Requirement, libraries: Collection[str]) -> bool:
    """Return whether the required package has one of these libraries. cuda-toolkit counts for its components."""
    resolved = wheel.resolve([markers.with_marker(line, None)], ())
    providers = {distribution.name for name in libraries for distribution, _ in resolved.providers_of(name)}
    if requirement_name(line) == TOOLKIT:
        return bool(providers)
    return requirement_name(line) in providers


def add_missing_requirements(draft: Draft, requires: PlannedRequirements) -> None:
    """Require each NVIDIA package that is needed and not yet installed, and raise lower bounds that are too low."""
    wheel = draft.wheel
    direct = direct_nvidia_libraries(draft, requires.resolved(wheel))
    _require_packages(draft, requires, direct, in_extras=len(_cuda_majors(direct)) > 1)
    indirect = indirect_nvidia_libraries(draft, requires.resolved(wheel))
    _require_packages(draft, requires, indirect, in_extras=False)

    for bound in open_requirements(wheel, requires.resolved(wheel), draft.elf_files):
        # The oldest version lacks a symbol.
        if len(bound.versions) > 1 and bound.missing_symbols(bound.versions[0]):
            requires.replace(bound.requirement, with_specifier(bound.requirement, bound.raised_specifier()))


def _require_packages(
    draft: Draft, requires: PlannedRequirements, needed: Sequence[NvidiaLibrary], *, in_extras: bool
) -> None:
    """Add or correct requirements so that these libraries get installed.

    With `in_extras`, a new requirement goes in the extra for its CUDA major, such as `cu13`.
    """
    wheel = draft.wheel
    resolved = requires.resolved(wheel)
    for package in dict.fromkeys(library.package for library in needed):
        sonames = [library.soname for library in needed if library.package == package]
        wanted = version_range(draft, package, sonames)
        for line in _lines_with_wrong_version(resolved, package, sonames):
            narrowed = line.specifier & wanted
            specifier = narrowed if wheel.index_has_wheel(line.name, narrowed) else wanted
            requires.replace(line, with_specifier(line, specifier))

        extra = f"cu{package.cuda_major}" if in_extras and package.cuda_major else NO_EXTRA
        if _is_already_required(resolved, package, sonames, wanted, for_extra=bool(extra)):
            continue
        conditions = [markers.LINUX, _arch_condition(resolved, package)]
        if extra:
            conditions.append(f'extra == "{extra}"')
            if extra not in requires.extras:
                requires.extras.append(extra)
        requires.lines.append(markers.narrowed(Requirement(f"{package.name}{wanted}"), *conditions))


def _lines_with_wrong_version(
    resolved: ResolvedRequirements, package: NvidiaPackage, sonames: Sequence[str]
) -> list[Requirement]:
    """Return the requirements on a package that install a version with none of these libraries."""
    if any(resolved.providers_of(soname) for soname in sonames):
        return []
    lines = []
    for extra, resolution in resolved.by_extra.items():
        if any(distribution.name == package.name for distribution in resolution.installed):
            lines += [line for line in resolved.applicable(extra) if requirement_name(line) == package.name]
    return lines


def _arch_condition(resolved: ResolvedRequirements, package: NvidiaPackage) -> str:
    """Return the condition on the architecture for a new requirement on a package, or an empty string."""
    for line in resolved.requires:
        if named := catalogue.package_named(line.name):
            covers_same_component = named.component == package.component
        else:
            covers_same_component = requirement_name(line) == TOOLKIT and package.in_toolkit
        if covers_same_component and markers.is_for_other_arch(line, resolved.platform, ()):
            # The other architecture keeps its own requirement, which may be for another CUDA.
            return markers.any_of("platform_machine", [resolved.platform.arch])
    if set(package.arches) != set(ARCHES):
        return markers.any_of("platform_machine", package.arches)
    return ""


def _is_already_required(
    resolved: ResolvedRequirements,
    package: NvidiaPackage,
    sonames: Sequence[str],
    wanted: SpecifierSet,
    *,
    for_extra: bool,
) -> bool:
    """Return whether the wheel requires the package itself, or gets its libraries through another requirement."""
    extras = list(resolved.by_extra)
    direct = [
        line
        for line in resolved.requires
        if asks_for_package(line, package) and marker_applies(line, resolved.platform, extras)
    ]
    if any(requirement_name(line) == package.name for line in direct):
        return True
    # A wheel with an extra for each CUDA cannot rely on the CUDA that some other package happens to install.
    if for_extra and not direct:
        return False

    def is_provided(soname: str) -> bool:
        """Return whether a library is installed already, by another package or by a `wanted` version of this one."""
        for provider, _ in resolved.providers_of(soname):
            if provider.name != package.name or wanted.contains(provider.version, prereleases=True):
                return True
        return False

    return all(is_provided(soname) for soname in sonames)
