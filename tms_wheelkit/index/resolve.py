"""Resolve requirements to the packages that pip would install on a platform, and explain what it could not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.index import selection
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import (
    ConflictSide,
    IndexFile,
    Platform,
    ProblemKind,
    RequirementProblem,
    Resolution,
    ResolvedPackage,
)
from tms_wheelkit.index.placeholders import placeholder_kind
from tms_wheelkit.index.search import CandidateFinder, DependencyEdge, Solution, VersionConflict, search
from tms_wheelkit.net import NotCached, UnusableFile
from tms_wheelkit.platforms import ARCHES, promised_glibc
from tms_wheelkit.report.text import join_names
from tms_wheelkit.wheel.names import variant_label


def resolve(
    index: Index,
    requirements: Iterable[Requirement],
    platform: Platform,
    *,
    extras: Collection[str] = (),
    lowest: bool = False,
) -> Resolution:
    """Return the packages that pip would install for these requirements, and the problems that it would meet.

    With `lowest`, take the oldest wheel that each top-level requirement allows, and the newest of everything else.
    """
    roots = [
        DependencyEdge(parent=None, requirement=requirement)
        for requirement in requirements
        if selection.marker_applies(requirement, platform, extras)
    ]
    if not roots:
        return Resolution()
    requested = tuple(
        (requirement_without_marker(edge.requirement), bool(edge.requirement.url)) for edge in roots
    )
    key = ("resolve", requested, platform, lowest)
    return index.once(key, lambda: _resolve(index, roots, platform, lowest=lowest))


def requirement_without_marker(requirement: Requirement) -> str:
    """Return a requirement as text, without its marker and without its URL, which may hold a password."""
    extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
    return f"{requirement.name}{extras}{requirement.specifier}"


def _resolve(
    index: Index, roots: Sequence[DependencyEdge], platform: Platform, *, lowest: bool
) -> Resolution:
    """Find a solution for the top-level requirements `roots`, and turn it into packages and problems."""
    oldest_first = {edge.name for edge in roots} if lowest else set()
    finder = CandidateFinder(index, platform, oldest_first)
    solution, set_aside = _solve(finder, roots)

    incoming: defaultdict[str, list[DependencyEdge]] = defaultdict(list)
    outgoing: defaultdict[str | None, list[DependencyEdge]] = defaultdict(list)
    for edge in solution.edges:
        incoming[edge.name].append(edge)
        outgoing[edge.parent].append(edge)

    installed = []
    file_problems = []
    for name, file in solution.files.items():
        result = _inspect_chosen_file(finder, file, incoming[name], outgoing[name])
        if isinstance(result, RequirementProblem):
            file_problems.append(result._replace(file=file))
        else:
            installed.append(result)

    problems = []
    for edge in solution.edges:
        # Check for an empty dictionary first, because hashing an edge is slow.
        conflict = set_aside.get(edge) if set_aside else None
        if problem := _requirement_problem(finder, edge, conflict, solution):
            problems.append(problem)

    given_up = [tried for tried in solution.tried if tried.file != solution.files.get(tried.file.name)]
    return Resolution(
        installed=tuple(installed),
        problems=tuple(dict.fromkeys(problems + file_problems)),
        given_up=tuple(given_up),
    )


def _solve(
    finder: CandidateFinder, roots: Sequence[DependencyEdge]
) -> tuple[Solution, dict[DependencyEdge, VersionConflict]]:
    """Search for versions that fit together, setting requirements aside until the rest can be met.

    Return the solution, and each requirement that was set aside with the conflict that it was in.
    """
    finder.prefetch(edge.requirement for edge in roots)

    # Set aside all requirements that no file fits at once, because finding each would cost a search. Look only at
    # the first one on each package: a later one may rely on the first one's pin of a yanked file.
    first_on_each_package = {edge.name: edge for edge in reversed(roots)}
    set_aside = {}
    for edge in first_on_each_package.values():
        if finder.can_look_up(edge.requirement) and finder.best(edge.requirement) is None:
            set_aside[edge] = VersionConflict([edge])

    result = search(finder, roots, set_aside)
    while isinstance(result, VersionConflict):
        remaining_roots = [edge for edge in roots if edge not in set_aside]
        for edge in _edges_to_set_aside(finder, result, remaining_roots):
            set_aside[edge] = result
        result = search(finder, roots, set_aside)

    # Take back each requirement that turns out not to be at fault. The last one is known to be.
    for edge in list(set_aside)[:-1]:
        if edge.parent is None and finder.best(edge.requirement) is None:
            continue
        retried = search(finder, roots, set_aside.keys() - {edge})
        if isinstance(retried, Solution):
            result = retried
            del set_aside[edge]
    return result, set_aside


def _edges_to_set_aside(
    finder: CandidateFinder, conflict: VersionConflict, remaining_roots: list[DependencyEdge]
) -> list[DependencyEdge]:
    """Choose which requirements to leave out of the next search, to get past a conflict."""
    unsatisfiable = [edge for edge in conflict.edges if finder.best(edge.requirement) is None]
    if unsatisfiable:
        return unsatisfiable
    # Blame a top-level requirement before a dependency's, because the user can change it.
    top_level = [edge for edge in conflict.edges if edge.parent is None]
    suspects = top_level or conflict.edges or remaining_roots
    return suspects[-1:]


def _problem(edge: DependencyEdge, kind: ProblemKind, detail: str) -> RequirementProblem:
    """Return a RequirementProblem of this kind for one requirement, naming the package that has it."""
    return RequirementProblem(
        kind=kind,
        name=edge.name,
        requirement=requirement_without_marker(edge.requirement),
        required_by=edge.parent,
        detail=detail,
    )


def _requirement_problem(
    finder: CandidateFinder, edge: DependencyEdge, conflict: VersionConflict | None, solution: Solution
) -> RequirementProblem | None:
    """Return why a requirement was not met, or None if it was. `conflict` is given if it was set aside."""
    index = finder.index
    if edge.requirement.url:
        return _problem(edge, "unknown", "it names a URL, which is not followed")
    if not finder.can_look_up(edge.requirement):
        return _placeholder_name_problem(edge) or _problem(edge, "unknown", index.why_not_cached)
    if not conflict:
        return None
    if conflict.gave_up:
        return _problem(edge, "unknown", "too many versions were tried without finding a set that fits")
    if finder.best(edge.requirement) is None:
        detail = _why_nothing_fits(finder, edge.requirement)
        return _placeholder_name_problem(edge) or _problem(edge, "unavailable", detail)
    if not index.listing(edge.name).complete:
        # Unless one side is a pin, a version that is not cached might satisfy all sides.
        has_pin = any(selection.is_pinned(side.requirement.specifier) for side in (edge, *conflict.edges))
        if not has_pin:
            return _problem(edge, "unknown", index.why_not_cached)
    sides = _conflict_sides(finder, edge, conflict, solution)
    return _problem(edge, "conflict", describe_conflict(sides))._replace(sides=sides)


def _placeholder_name_problem(edge: DependencyEdge) -> RequirementProblem | None:
    """Return a problem if the requirement uses a name that NVIDIA has only reserved, and otherwise None."""
    real_name = catalogue.package_behind_placeholder(edge.name)
    if not real_name:
        return None
    return _problem(edge, "placeholder", f"it only holds the name; the real package is {real_name}")


def _conflict_sides(
    finder: CandidateFinder, edge: DependencyEdge, conflict: VersionConflict, solution: Solution
) -> tuple[ConflictSide, ...]:
    """Return the unmet requirement, followed by each requirement that rules it out.

    If no single requirement does, it is followed by a minimal set of requirements that do so together.
    """

    def rule_it_out(others: Iterable[DependencyEdge]) -> bool:
        """Return whether no file meets both the unmet requirement and all of `others`."""
        specifier = SpecifierSet()
        for side in (edge, *others):
            specifier &= side.requirement.specifier
        return next(finder.files(edge.name, specifier), None) is None

    in_solution = [other for other in solution.edges if other.name == edge.name]
    if rule_it_out(in_solution):
        suspects = in_solution
    else:
        suspects = [other for other in conflict.edges if other.name == edge.name]

    opposed = [other for other in suspects if rule_it_out([other])]
    if not opposed and rule_it_out(suspects):
        opposed = list(dict.fromkeys(suspects))
        for suspect in reversed(suspects):
            without_suspect = [other for other in opposed if other != suspect]
            if rule_it_out(without_suspect):
                opposed = without_suspect

    sides = []
    for side in (edge, *opposed):
        # An edge that is not in the solution comes from a version that was dropped, so no version is named for it.
        parent_file = solution.files.get(side.parent) if side.parent and side in in_solution else None
        version = parent_file.version if parent_file else None
        sides.append(
            ConflictSide(f"{side.requirement.name}{side.requirement.specifier}", side.parent, version)
        )
    return tuple(dict.fromkeys(sides))


def describe_conflict(sides: Sequence[ConflictSide]) -> str:
    """Describe a conflict, as in `the wheel requires a<2, but b 1.0 requires a>=2`."""
    unmet, *opposed = [_describe_demand(side) for side in sides]
    if not opposed:
        return f"{unmet}, but no version of it fits beside the other requirements"
    return f"{unmet}, but {' and '.join(opposed)}"


def _describe_demand(demand: ConflictSide) -> str:
    """Describe one side of a conflict, as in `b 1.0 requires a>=2`."""
    if demand.place and not demand.by:
        return f"{demand.place} asks for {demand.requirement}"
    who: str = demand.by or "the wheel"
    if demand.version:
        who += f" {demand.version}"
    if demand.place:
        who += f" (from {demand.place})"
    return f"{who} requires {demand.requirement}"


def _inspect_chosen_file(
    finder: CandidateFinder, file: IndexFile, incoming: list[DependencyEdge], outgoing: list[DependencyEdge]
) -> ResolvedPackage | RequirementProblem:
    """Return the package that a chosen file installs, or a problem if it is a placeholder, an sdist or unreadable.

    `incoming` holds the requirements on the package, and `outgoing` holds the package's own requirements.
    """
    index = finder.index
    edge = incoming[0]
    try:
        kind = placeholder_kind(index, file)
        if kind == "stub":
            detail = f"{file.filename} is a stub that fetches the real wheel from its maker's own index"
            return _problem(edge, "placeholder", detail)._replace(installs=True)
        if kind == "name":
            detail = _describe_placeholder(finder, edge, file)
            return _placeholder_name_problem(edge) or _problem(edge, "placeholder", detail)
        if not file.is_wheel:
            return _problem(
                edge, "source-only", f"pip would build {file.filename}: {_why_sdist(finder, file)}"
            )
        libraries = index.layout(file).libraries
    except NotCached:
        return _problem(edge, "unknown", index.why_not_cached)
    except UnusableFile as error:
        return _problem(edge, "unknown", error.message)

    parents = {each.parent for each in incoming if each.parent and each.parent != file.name}
    # Remove duplicates by identity: each line is parsed only once, and comparing markers is slow.
    requires = {id(each.requirement): each.requirement for each in outgoing}
    return ResolvedPackage(
        name=file.name,
        version=file.version,
        filename=file.filename,
        requires=tuple(requires.values()),
        required_by=tuple(sorted(parents)),
        libraries=frozenset(libraries),
    )


def _describe_placeholder(finder: CandidateFinder, edge: DependencyEdge, placeholder: IndexFile) -> str:
    """Say that a file only reserves its name and, if later versions have wheels, why pip cannot use them."""
    detail = f"{placeholder.filename} only holds the name"
    listing = finder.index.listing(placeholder.name)
    later_versions = [version for version in listing.versions if version > placeholder.version]
    later_wheels = []
    for version in edge.requirement.specifier.filter(later_versions):
        later_wheels += [file for file in listing.files(version) if file.is_wheel]
    if later_wheels:
        detail += f", and pip falls back on it because {_why_no_wheel_fits(later_wheels, finder.platform)}"
    return detail


def _why_sdist(finder: CandidateFinder, sdist: IndexFile) -> str:
    """Explain why pip would take an sdist instead of a wheel of the same version."""
    listing = finder.index.listing(sdist.name)
    if listing.rule.wheels is False:
        return "--no-binary asks for that"
    files = listing.files(sdist.version)
    for file in files:
        if file.is_wheel and selection.is_installable(file, finder.platform):
            reason = "is yanked" if file.yanked else "has none of the listed hashes"
            return f"{file.filename} {reason}"
    return _why_no_wheel_fits(files, finder.platform)


def _why_nothing_fits(finder: CandidateFinder, requirement: Requirement) -> str:
    """Explain why the index has no file that satisfies a requirement."""
    listing = finder.index.listing(requirement.name)
    if not listing.versions:
        return "no version fits" if listing.rule.specifier else "the index has no such project"

    versions = list(requirement.specifier.filter(listing.versions, prereleases=True))
    if not versions:
        oldest, newest = listing.versions[-1], listing.versions[0]
        span = f"only {newest}" if oldest == newest else f"{oldest} to {newest}"
        return f"no version fits; the index has {span}"
    if listing.rule.prereleases is False:
        versions = [version for version in versions if not version.is_prerelease]
        if not versions:
            return "only pre-releases fit, and --only-final rules them out"

    files = [file for version in versions for file in listing.files(version)]
    if not files and listing.rule.wheels:
        return "it has no wheel, and --only-binary rules out its sdist"
    if not files:
        return "it has no sdist, and --no-binary rules out its wheels"
    refused = [file for file in files if file.filename in finder.refused]
    if refused:
        return finder.refused[refused[0].filename]

    if not selection.is_pinned(requirement.specifier & listing.rule.specifier):
        files = [file for file in files if not file.yanked]
    if not files:
        return "every version that fits is yanked"
    if any(file.version.is_prerelease and selection.is_installable(file, finder.platform) for file in files):
        return "every final release that fits is yanked, and pip takes a pre-release only if asked to"
    return _why_no_wheel_fits(files, finder.platform)


def _why_no_wheel_fits(files: Sequence[IndexFile], platform: Platform) -> str:
    """Explain what rules out all these files: the architecture, or else the Python, or else the glibc."""
    wheels = [file for file in files if file.is_wheel]
    tagged = [(wheel, tag) for wheel in wheels for tag in wheel.tags]

    any_glibc = Platform(platform.arch, platform.python)
    for_arch = [
        (wheel, tag)
        for wheel, tag in tagged
        if selection.platform_tag_rank(tag.platform, any_glibc) is not None
    ]
    if wheels and not for_arch:
        labels = [variant_label(wheel.filename) for wheel in wheels]
        variants = sorted({label for label in labels if label})
        if variants:
            return f"its wheel variants ({join_names(variants)}) follow a draft standard, and pip passes over them"
        return f"its wheels are for {_describe_systems(tag.platform for _, tag in tagged)} only"

    accepted = selection.python_tags(platform.python)
    for_python = [(wheel, tag) for wheel, tag in for_arch if (tag.interpreter, tag.abi) in accepted]
    if wheels and not for_python:
        return f"it has no {platform.arch} wheel for Python {platform.python}"
    remaining = [wheel for wheel, _ in for_python] or files
    if not any(selection.allows_python(file.requires_python, platform.python) for file in remaining):
        return f"it requires Python {remaining[-1].requires_python}, not {platform.python}"

    glibcs = [promised_glibc([tag.platform]) for _, tag in for_python]
    needed = min(filter(None, glibcs), default=None)
    if platform.glibc and needed and needed > platform.glibc:
        return f"its wheels need glibc {needed[0]}.{needed[1]}, not {platform.glibc[0]}.{platform.glibc[1]}"
    return "it has no wheel that fits" if wheels else "it has no wheel"


def _describe_systems(platform_tags: Iterable[str]) -> str:
    """Name the systems that these platform tags are for. If some are Linux architectures, name only those."""
    names = {_system_name(tag) for tag in platform_tags}
    arches = names & set(ARCHES)
    return " and ".join(sorted(arches or names))


def _system_name(platform_tag: str) -> str:
    """Return a short name for a platform tag, such as `Windows` or `x86_64`."""
    for prefix, system in (("win", "Windows"), ("macos", "macOS"), ("musl", "musl")):
        if platform_tag.startswith(prefix):
            return system
    return next((arch for arch in ARCHES if platform_tag.endswith(arch)), platform_tag)
