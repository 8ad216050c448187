"""Complete the wheel's Requires-Dist from what its files link."""

from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import Package
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.providers.selection import applies
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import Draft
from tms_wheelkit.repair.needs import Need, indirect_needs, is_offered, nvidia_needs, version_range
from tms_wheelkit.repair.requires import Requires, reworded
from tms_wheelkit.verify.bounds import open_bounds
from tms_wheelkit.verify.supply import NO_EXTRA, TOOLKIT, Supply, can_supply, name_of


def complete(draft: Draft, requires: Requires) -> None:
    """Require each of NVIDIA's packages that nothing brings yet, and mend bounds that admit what cannot load."""
    subject = draft.subject
    needs = nvidia_needs(draft, requires.supply(subject))
    several = len({need.package.cuda_major for need in needs} - {None}) > 1
    _require(draft, requires, needs, in_extras=several)
    _require(draft, requires, indirect_needs(draft, requires.supply(subject)), in_extras=False)
    for bound in open_bounds(subject, requires.supply(subject), draft.own):
        if len(bound.versions) > 1 and bound.lacking(bound.versions[0]):
            requires.replace(bound.requirement, reworded(bound.requirement, bound.raised()))


def _require(draft: Draft, requires: Requires, needs: Sequence[Need], *, in_extras: bool) -> None:
    supply = requires.supply(draft.subject)
    for package in dict.fromkeys(need.package for need in needs):
        sonames = [need.soname for need in needs if need.package == package]
        extra = f"cu{package.cuda_major}" if in_extras and package.cuda_major else NO_EXTRA
        wanted = version_range(draft, package, sonames)
        for line in _lines_that_miss(supply, package, sonames):
            both = line.specifier & wanted
            requires.replace(
                line, reworded(line, both if is_offered(draft.subject, line.name, both) else wanted)
            )
        if not _is_brought(supply, package, sonames, wanted, extra):
            conditions = (markers.LINUX, _machines(supply, package), extra and f'extra == "{extra}"')
            requires.lines.append(markers.narrowed(Requirement(f"{package.name}{wanted}"), *conditions))
            requires.extras += [extra] if extra and extra not in requires.extras else []


def _lines_that_miss(supply: Supply, package: Package, sonames: Sequence[str]) -> list[Requirement]:
    """Those for the package under which the version that is installed has none of the libraries."""
    return [
        line
        for extra, providers in supply.by_extra.items()
        if any(provider.name == package.name for provider in providers.installed)
        and not any(supply.shipping(soname) for soname in sonames)
        for line in supply.in_force(extra)
        if name_of(line) == package.name
    ]


def _machines(supply: Supply, package: Package) -> str:
    """The condition on the processor. The other one keeps a line of its own, such as for another CUDA."""
    for line in supply.requires:
        named = catalogue.package_named(line.name)
        is_rival = (
            named.component == package.component if named else name_of(line) == TOOLKIT and package.in_toolkit
        )
        if is_rival and markers.is_for_other_processor(line, supply.platform, ()):
            return markers.any_of("platform_machine", [supply.platform.arch])
    return markers.any_of("platform_machine", package.arches) if set(package.arches) != set(ARCHES) else ""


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
