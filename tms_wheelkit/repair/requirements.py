"""Decide the wheel's Requires-Dist from what its files link. The author's lines stay, unless they cannot work."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import Package
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.providers.selection import applies, is_pinned
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import Draft
from tms_wheelkit.repair.needs import Need, nvidia_needs, version_range
from tms_wheelkit.verify.bounds import open_bounds
from tms_wheelkit.verify.checks.dependencies import hidden_requirement
from tms_wheelkit.verify.subject import TORCH, is_torch_library
from tms_wheelkit.verify.supply import NO_EXTRA, TOOLKIT, Supply, can_supply, name_of


@dataclass
class Requires:
    """Requires-Dist and Provides-Extra."""

    lines: list[Requirement]
    extras: list[str]
    heirs: dict[Requirement, Requirement] = field(default_factory=dict)  # of the lines that were replaced

    def replace(self, old: Requirement, new: Requirement) -> None:
        if old != new:
            self.lines = [new if line == old else line for line in self.lines]
            self.heirs[next((first for first, heir in self.heirs.items() if heir == old), old)] = new


def supply_of(draft: Draft, requires: Requires) -> Supply:
    subject = draft.subject
    if requires.lines == list(subject.inventory.metadata.requires):
        return subject.supply
    return subject.supply_for(requires.lines, requires.extras)


def corrected(draft: Draft, built_against: Sequence[str]) -> Requires:
    """The author's lines, mended, and torch's if it is linked: torch decides what else is needed."""
    metadata = draft.subject.inventory.metadata
    requires = Requires(list(metadata.requires), list(metadata.extras))
    needs = nvidia_needs(draft, draft.subject.supply)
    for need in needs:
        if not draft.subject.supply.shipping(need.soname) and (
            line := hidden_requirement(draft.subject, need.package)
        ):
            requires.replace(line, markers.for_every_processor(line))
    for line in list(requires.lines):
        requires.replace(line, _with_right_major(draft, _without_placeholder(draft, line), needs))
    _require_torch(draft, requires, [pin for pin in map(Requirement, built_against) if name_of(pin) == TORCH])
    return requires


def _with(line: Requirement, name: str, specifier: SpecifierSet) -> Requirement:
    copy = Requirement(str(line))
    copy.name, copy.specifier = name, specifier
    return copy


def _without_placeholder(draft: Draft, line: Requirement) -> Requirement:
    real = catalogue.real_name(line.name)
    problems = (problem for _, problem in draft.subject.supply.problems() if problem.kind == "placeholder")
    if not real and not any(
        problem.name == name_of(line) and not problem.required_by for problem in problems
    ):
        return line
    if not (package := catalogue.package_named(real or line.name)):
        return line
    # A placeholder's own versions start with 0, and say nothing about the real package's.
    is_meant = line.specifier and not any(clause.version.startswith("0") for clause in line.specifier)
    return _with(line, package.name, line.specifier if is_meant else version_range(draft, package, ()))


def _with_right_major(draft: Draft, line: Requirement, needs: Sequence[Need]) -> Requirement:
    """Extras are left alone: one for another CUDA may well be meant."""
    majors = {need.package.cuda_major for need in needs if need.package.cuda_major}
    if len(majors) != 1 or not applies(line, draft.subject.platform):
        return line
    [major] = majors
    if name_of(line) == TOOLKIT:
        admitted = draft.subject.index.listing(TOOLKIT).versions
        fits = (
            any(version.major == major and version in line.specifier for version in admitted) or not admitted
        )
        return line if fits else _with(line, line.name, SpecifierSet(f"=={major}.*"))
    package = catalogue.package_named(line.name)
    if not package or package.cuda_major in (major, None):
        return line
    twins = (
        p for p in catalogue.packages().values() if (p.component, p.cuda_major) == (package.component, major)
    )
    if not (twin := next(twins, None)):
        return line
    return _with(line, twin.name, version_range(draft, twin, [n.soname for n in needs if n.package == twin]))


def _require_torch(draft: Draft, requires: Requires, pins: Sequence[Requirement]) -> None:
    if not any(map(is_torch_library, draft.outside_needs)):
        return
    platform = draft.subject.platform
    built = sorted(Version(Version(clause.version).public) for pin in pins for clause in pin.specifier)
    lines = [
        line for line in requires.lines if name_of(line) == TORCH and applies(line, platform, requires.extras)
    ]
    in_base = [line for line in lines if applies(line, platform)]
    for line in in_base if built else ():
        requires.replace(line, _with(line, line.name, _torch_range(line.specifier, built)))
    is_brought = lines or any(provider.name == TORCH for provider in draft.subject.supply.base.installed)
    if not in_base and (built or not is_brought):
        requires.lines.append(Requirement(f"{TORCH}{_torch_range(SpecifierSet(), built) if built else ''}"))


def _torch_range(authors: SpecifierSet, built: Sequence[Version]) -> SpecifierSet:
    """torch's C++ interface holds within one minor release only."""
    oldest, newest = built[0], built[-1]
    if is_pinned(authors) and authors.contains(oldest, prereleases=True):
        return authors
    # The new range implies a bound that the built version meets. One that it does not meet shows as a conflict.
    kept = [str(c) for c in authors if c.operator == "!=" or not c.contains(oldest, prereleases=True)]
    return SpecifierSet(",".join([f">={oldest}", f"<{newest.major}.{newest.minor + 1}", *kept]))


def complete(draft: Draft, requires: Requires) -> None:
    """Add a line for each of NVIDIA's packages that nothing brings yet, and raise bounds that are too low."""
    supply = supply_of(draft, requires)
    needs = nvidia_needs(draft, supply)
    several = len({need.package.cuda_major for need in needs} - {None}) > 1
    for package in dict.fromkeys(need.package for need in needs):
        sonames = [need.soname for need in needs if need.package == package]
        extra = f"cu{package.cuda_major}" if several and package.cuda_major else NO_EXTRA
        specifier = version_range(draft, package, sonames)
        if not _is_brought(supply, package, sonames, specifier, extra):
            machines = (
                markers.any_of("platform_machine", package.arches)
                if set(package.arches) != set(ARCHES)
                else ""
            )
            line = Requirement(f"{package.name}{specifier}")
            requires.lines.append(
                markers.narrowed(line, markers.LINUX, machines, extra and f'extra == "{extra}"')
            )
            requires.extras += [extra] if extra and extra not in requires.extras else []
    for bound in open_bounds(draft.subject, supply_of(draft, requires), draft.own):
        if len(bound.versions) > 1 and bound.lacking(bound.versions[0]):
            requires.replace(
                bound.requirement, _with(bound.requirement, bound.requirement.name, bound.raised())
            )


def _is_brought(
    supply: Supply, package: Package, sonames: Sequence[str], wanted: SpecifierSet, extra: str
) -> bool:
    extras = list(supply.by_extra)
    direct = [
        line
        for line in supply.requires
        if can_supply(line, package) and applies(line, supply.platform, extras)
    ]
    if any(name_of(line) == package.name for line in direct):
        return True
    # Another package's choice of CUDA is no promise for a wheel that offers both.
    if extra and not direct:
        return False
    shippers = [[provider for provider, _ in supply.shipping(soname)] for soname in sonames]
    return all(
        any(p.name != package.name or wanted.contains(p.version, True) for p in each) for each in shippers
    )
