"""The wheel's Requires-Dist: fix the author's lines that cannot work, and add what its files link."""

from collections.abc import Collection, Mapping, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.bounds import open_bounds
from tms_wheelkit.analysis.requirements import (
    NO_EXTRA,
    TOOLKIT,
    ResolvedRequirements,
    can_supply,
    is_cuda_requirement,
    name_of,
)
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import Package
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.selection import applies
from tms_wheelkit.loader.tree import File
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import Draft, Requires, reworded
from tms_wheelkit.repair.numpy_bound import bound_numpy
from tms_wheelkit.repair.nvidia_packages import (
    Need,
    indirect_needs,
    nvidia_needs,
    unsupplied,
    version_range,
)
from tms_wheelkit.repair.torch_requirement import require_torch


def corrected(draft: Draft, files: Mapping[File, Elf]) -> Requires:
    """The author's lines, fixed, and torch's if it is linked: torch decides what else is needed."""
    metadata = draft.wheel.inventory.metadata
    requires = Requires(list(metadata.requires), list(metadata.extras))
    needs = nvidia_needs(draft, draft.wheel.resolved)
    for line in list(requires.lines):
        requires.replace(line, _with_right_major(draft, _without_placeholder(draft, line), needs))
    # What one line brings may need what another hides.
    while hidden := _wrongly_hidden(draft, requires, _majors(needs)):
        for line in hidden:
            requires.replace(line, markers.widened(line, draft.wheel.platform))
    require_torch(draft.wheel, requires, files)
    bound_numpy(draft.wheel, requires)
    return requires


def _majors(needs: Sequence[Need]) -> set[int]:
    return {need.package.cuda_major for need in needs if need.package.cuda_major}


def _without_placeholder(draft: Draft, line: Requirement) -> Requirement:
    if (real := catalogue.real_name(line.name)) and (package := catalogue.package_named(real)):
        # A placeholder's own versions start with 0, and say nothing about the real package's.
        is_meant = line.specifier and not any(clause.version.startswith("0") for clause in line.specifier)
        return reworded(line, line.specifier if is_meant else version_range(draft, package, ()), real)
    # The name is right, but the versions admit only the placeholder that once held it.
    problems = (problem for _, problem in draft.wheel.resolved.problems() if problem.kind == "placeholder")
    package = catalogue.package_named(line.name)
    if package and any(problem.name == package.name and not problem.required_by for problem in problems):
        return reworded(line, version_range(draft, package, ()))
    return line


def _with_right_major(draft: Draft, line: Requirement, needs: Sequence[Need]) -> Requirement:
    """Extras are left alone: one for another CUDA may well be meant."""
    wheel, majors = draft.wheel, _majors(needs)
    if len(majors) != 1 or not applies(line, wheel.platform) or _fits(wheel, line, majors):
        return line
    [major] = majors
    if not (package := catalogue.package_named(line.name)):
        return reworded(line, SpecifierSet(f"=={major}.*"))
    counterparts = (
        p for p in catalogue.packages().values() if (p.component, p.cuda_major) == (package.component, major)
    )
    if not (right := next(counterparts, None)):
        return line
    specifier = version_range(draft, right, [need.soname for need in needs if need.package == right])
    # cuDNN, NCCL and the like are numbered alike for each CUDA, so the author's choice carries over.
    if line.specifier and not right.in_toolkit and wheel.is_offered(right.name, line.specifier & specifier):
        specifier = line.specifier
    return reworded(line, specifier, right.name)


def _fits(wheel: WheelAnalysis, line: Requirement, majors: Collection[int]) -> bool:
    """False only for a line that asks for another CUDA than these."""
    if name_of(line) == TOOLKIT:
        versions = wheel.index.listing(TOOLKIT).versions
        return not versions or any(each.major in majors and each in line.specifier for each in versions)
    package = catalogue.package_named(line.name)
    return not package or package.cuda_major in (*majors, None)


def _wrongly_hidden(draft: Draft, requires: Requires, majors: Collection[int]) -> list[Requirement]:
    """The lines for the other architecture that would bring a missing library, and NVIDIA's of the same marker.

    Such a block is one mistake: its other packages are opened at run time, or pin what the linked ones bring.
    """
    wheel = draft.wheel
    in_force = {name_of(line) for line in requires.lines if applies(line, wheel.platform)}
    hidden = [
        line
        for line in requires.lines
        if markers.is_for_other_arch(line, wheel.platform, requires.extras)
        and applies(markers.widened(line, wheel.platform), wheel.platform, requires.extras)
        and name_of(line) not in in_force
        and (not majors or _fits(wheel, line, majors))
    ]
    missing = unsupplied(draft, requires.resolved(wheel)) if hidden else set()
    needed = [line for line in hidden if missing and _brings(wheel, line, missing)]
    return [
        line
        for line in hidden
        if line in needed
        or (
            any(line.marker == other.marker and is_cuda_requirement(other) for other in needed)
            and is_cuda_requirement(line)
            and _installs(wheel, line)
        )
    ]


def _installs(wheel: WheelAnalysis, line: Requirement) -> bool:
    problems = wheel.resolve([markers.with_marker(line, None)], ()).base.problems
    return all(problem.kind == "unknown" for problem in problems)


def _brings(wheel: WheelAnalysis, line: Requirement, libraries: Collection[str]) -> bool:
    """Whether the package that a line names has one of the libraries here. The toolkit stands for its parts."""
    resolved = wheel.resolve([markers.with_marker(line, None)], ())
    shippers = {distribution.name for name in libraries for distribution, _ in resolved.shipping(name)}
    return bool(shippers) and name_of(line) in (*shippers, TOOLKIT)


def complete(draft: Draft, requires: Requires) -> None:
    """Require each of NVIDIA's packages that nothing brings yet, and fix bounds that admit what cannot load."""
    wheel = draft.wheel
    needs = nvidia_needs(draft, requires.resolved(wheel))
    several = len({need.package.cuda_major for need in needs} - {None}) > 1
    _require(draft, requires, needs, in_extras=several)
    _require(draft, requires, indirect_needs(draft, requires.resolved(wheel)), in_extras=False)
    for bound in open_bounds(wheel, requires.resolved(wheel), draft.own):
        if len(bound.versions) > 1 and bound.lacking(bound.versions[0]):
            requires.replace(bound.requirement, reworded(bound.requirement, bound.raised()))


def _require(draft: Draft, requires: Requires, needs: Sequence[Need], *, in_extras: bool) -> None:
    resolved = requires.resolved(draft.wheel)
    for package in dict.fromkeys(need.package for need in needs):
        sonames = [need.soname for need in needs if need.package == package]
        extra = f"cu{package.cuda_major}" if in_extras and package.cuda_major else NO_EXTRA
        wanted = version_range(draft, package, sonames)
        for line in _lines_that_miss(resolved, package, sonames):
            both = line.specifier & wanted
            requires.replace(
                line, reworded(line, both if draft.wheel.is_offered(line.name, both) else wanted)
            )
        if not _is_brought(resolved, package, sonames, wanted, extra):
            conditions = (markers.LINUX, _machines(resolved, package), extra and f'extra == "{extra}"')
            requires.lines.append(markers.narrowed(Requirement(f"{package.name}{wanted}"), *conditions))
            requires.extras += [extra] if extra and extra not in requires.extras else []


def _lines_that_miss(
    resolved: ResolvedRequirements, package: Package, sonames: Sequence[str]
) -> list[Requirement]:
    """Those for the package under which the version that is installed has none of the libraries."""
    return [
        line
        for extra, resolution in resolved.by_extra.items()
        if any(distribution.name == package.name for distribution in resolution.installed)
        and not any(resolved.shipping(soname) for soname in sonames)
        for line in resolved.in_force(extra)
        if name_of(line) == package.name
    ]


def _machines(resolved: ResolvedRequirements, package: Package) -> str:
    """The condition on the architecture. The other one keeps a line of its own, such as for another CUDA."""
    for line in resolved.requires:
        named = catalogue.package_named(line.name)
        is_rival = (
            named.component == package.component if named else name_of(line) == TOOLKIT and package.in_toolkit
        )
        if is_rival and markers.is_for_other_arch(line, resolved.platform, ()):
            return markers.any_of("platform_machine", [resolved.platform.arch])
    return markers.any_of("platform_machine", package.arches) if set(package.arches) != set(ARCHES) else ""


def _is_brought(
    resolved: ResolvedRequirements, package: Package, sonames: Sequence[str], wanted: SpecifierSet, extra: str
) -> bool:
    extras = list(resolved.by_extra)
    direct = [
        line
        for line in resolved.requires
        if can_supply(line, package) and applies(line, resolved.platform, extras)
    ]
    if any(name_of(line) == package.name for line in direct):
        return True
    # Another package's choice of CUDA is no promise for a wheel that offers both.
    if extra and not direct:
        return False
    shippers = [[distribution for distribution, _ in resolved.shipping(soname)] for soname in sonames]
    return all(
        any(p.name != package.name or wanted.contains(p.version, True) for p in each) for each in shippers
    )
