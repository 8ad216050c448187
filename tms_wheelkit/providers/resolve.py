"""From requirements to the distributions that pip would install on a platform."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from packaging.requirements import Requirement
from packaging.utils import NormalizedName

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.providers import explain, selection
from tms_wheelkit.providers.candidates import Candidates
from tms_wheelkit.providers.failures import NotCached, UnusableFile
from tms_wheelkit.providers.files import IndexFile
from tms_wheelkit.providers.index import Index
from tms_wheelkit.providers.model import Platform, Problem, Provider, Providers
from tms_wheelkit.providers.placeholders import stand_in_kind
from tms_wheelkit.providers.search import Clash, Edge, Solution, search

_NOT_CACHED = "it is not in the cache, and --offline forbids looking it up"


def resolve(
    index: Index,
    requirements: Iterable[Requirement],
    platform: Platform,
    *,
    extras: Collection[str] = (),
    lowest: bool = False,
) -> Providers:
    """`lowest` takes the oldest wheel that each direct requirement allows, and the newest of the rest."""
    roots = [Edge(None, each) for each in requirements if selection.applies(each, platform, extras)]
    if not roots:
        return Providers()
    key = (
        "resolve",
        tuple((explain.plain(edge.requirement), bool(edge.requirement.url)) for edge in roots),
        platform,
        lowest,
    )
    return index.once(key, lambda: _resolve(index, roots, platform, lowest=lowest))


def _resolve(index: Index, roots: Sequence[Edge], platform: Platform, *, lowest: bool) -> Providers:
    candidates = Candidates(index, platform, {edge.name for edge in roots} if lowest else ())
    solution, set_aside = _solve(candidates, roots)
    outcomes = [_outcome(candidates, solution, file) for file in solution.files.values()]
    problems = (
        *_unmet(candidates, solution, set_aside),
        *(outcome for outcome in outcomes if isinstance(outcome, Problem)),
    )
    installed = tuple(outcome for outcome in outcomes if isinstance(outcome, Provider))
    return Providers(installed, tuple(dict.fromkeys(problems)))


def _solve(candidates: Candidates, roots: Sequence[Edge]) -> tuple[Solution, dict[Edge, Clash]]:
    """Set requirements aside until the rest fit, then take back each that was not to blame."""
    set_aside: dict[Edge, Clash] = {}
    while isinstance(found := search(candidates, roots, set_aside), Clash):
        hopeless = [edge for edge in found.edges if candidates.best(edge.requirement) is None]
        # The wheel's own requirement gives way to a dependency's, since its author can change it.
        own = [edge for edge in found.edges if edge.parent is None]
        rest = [edge for edge in roots if edge not in set_aside]
        set_aside |= dict.fromkeys(hopeless or (own or found.edges or rest)[-1:], found)
    for edge in list(set_aside)[:-1]:
        if edge.parent is None and candidates.best(edge.requirement) is None:
            continue
        if isinstance(better := search(candidates, roots, set_aside.keys() - {edge}), Solution):
            found = better
            del set_aside[edge]
    return found, set_aside


def _problem(edge: Edge) -> partial[Problem]:
    return partial(
        Problem, name=edge.name, requirement=explain.plain(edge.requirement), required_by=edge.parent
    )


def _unmet(candidates: Candidates, solution: Solution, set_aside: dict[Edge, Clash]) -> Iterator[Problem]:
    for edge in solution.edges:
        problem = _problem(edge)
        if edge.requirement.url:
            yield problem(kind="unknown", detail="it names a URL, which is not followed")
        elif not candidates.can_judge(edge.requirement):
            yield _misnamed(edge) or problem(kind="unknown", detail=_NOT_CACHED)
        elif not (clash := set_aside.get(edge) if set_aside else None):
            continue
        elif clash.gave_up:
            yield problem(
                kind="unknown", detail="too many versions were tried without finding a set that fits"
            )
        elif candidates.best(edge.requirement) is None:
            detail = explain.why_nothing_fits(candidates, edge.requirement)
            yield _misnamed(edge) or problem(kind="unavailable", detail=detail)
        elif not candidates.index.listing(edge.name).complete and _could_all_hold(edge, clash):
            yield problem(kind="unknown", detail=_NOT_CACHED)
        else:
            yield problem(kind="conflict", detail=_sides(edge, clash, solution))


def _could_all_hold(edge: Edge, clash: Clash) -> bool:
    """Without a pin among them, a version that we do not know of might satisfy all."""
    return not any(selection.is_pinned(each.requirement.specifier) for each in (edge, *clash.edges))


def _misnamed(edge: Edge) -> Problem | None:
    real = catalogue.real_name(edge.name)
    return (
        _problem(edge)(kind="placeholder", detail=f"it only holds the name; the real package is {real}")
        if real
        else None
    )


def _sides(edge: Edge, clash: Clash, solution: Solution) -> str:
    def side(each: Edge) -> str:
        file = solution.files.get(each.parent) if each.parent else None
        who = f"{file.name} {file.version}" if file else each.parent or "the wheel"
        return f"{who} requires {each.requirement.name}{each.requirement.specifier}"

    in_force = [each for each in solution.edges if each.name == edge.name and each != edge]
    others = [each for each in in_force or clash.edges if each != edge and each.requirement.specifier]
    pins = [each for each in others if selection.is_pinned(each.requirement.specifier)]
    opposed = " and ".join(dict.fromkeys(map(side, pins or others)))
    return f"{side(edge)}, but {opposed or 'no version of it fits beside the other requirements'}"


def _outcome(candidates: Candidates, solution: Solution, file: IndexFile) -> Provider | Problem:
    index = candidates.index
    edges = [edge for edge in solution.edges if edge.name == file.name]
    problem = _problem(edges[0])
    try:
        if kind := stand_in_kind(index, file):
            return _stand_in(candidates, edges[0], file, is_stub=kind == "stub")
        if not file.is_wheel:
            reason = explain.why_no_wheel(candidates, index.listing(file.name).files(file.version))
            return problem(kind="source-only", detail=f"pip would build {file.filename}: {reason}")
        libraries = index.layout(file).libraries
    except NotCached:
        return problem(kind="unknown", detail=_NOT_CACHED)
    except UnusableFile as error:
        return problem(kind="unknown", detail=error.message)
    parents: set[NormalizedName] = {edge.parent for edge in edges if edge.parent and edge.parent != file.name}
    # By identity: one parsed line is one object, and comparing their markers is slow.
    requires = {id(edge.requirement): edge.requirement for edge in solution.edges if edge.parent == file.name}
    return Provider(
        name=file.name,
        version=file.version,
        filename=file.filename,
        requires=tuple(requires.values()),
        required_by=tuple(sorted(parents)),
        libraries=frozenset(libraries),
    )


def _stand_in(candidates: Candidates, edge: Edge, file: IndexFile, *, is_stub: bool) -> Problem:
    if is_stub:
        detail = f"{file.filename} is a stub that fetches the real wheel from its maker's own index"
        return _problem(edge)(kind="placeholder", detail=detail, installs=True)
    detail = f"{file.filename} only holds the name"
    listing = candidates.index.listing(file.name)
    later = edge.requirement.specifier.filter(
        version for version in listing.versions if version > file.version
    )
    if real := [other for version in later for other in listing.files(version) if other.is_wheel]:
        detail += f", and pip falls back on it because {explain.why_no_wheel(candidates, real)}"
    return _misnamed(edge) or _problem(edge)(kind="placeholder", detail=detail)
