"""Resolve requirements files into the environment that pip would make, and check their locks and hashes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.model import (
    EVERY_PROJECT,
    ConflictSide,
    FileRow,
    FileRule,
    IndexFile,
    Platform,
    RequirementProblem,
)
from tms_wheelkit.index.resolve import describe_conflict, resolve
from tms_wheelkit.index.selection import is_pinned
from tms_wheelkit.net import NotCached
from tms_wheelkit.report.model import Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import Session
from tms_wheelkit.verify.environment.model import Environment, EnvironmentPackage
from tms_wheelkit.verify.environment.requirement_lines import RequirementLine, marker_holds
from tms_wheelkit.verify.environment.requirement_set import RequirementSet
from tms_wheelkit.verify.findings import CheckOutcome, error, finding

# pip-compile leaves these out of a lock, since most environments have them.
_USUALLY_INSTALLED = ("pip", "setuptools", "wheel")
_UNAVAILABLE = "dependency-unavailable"
_LOCK_AGAIN = "lock again for this target, as with uv pip compile --universal"


def resolved_environment(
    wanted: RequirementSet, platform: Platform, session: Session, options: WheelOptions
) -> Environment:
    """Return the environment that pip would install. `wanted` must have only the lines that hold on the platform."""
    lines = _group_by_name(wanted.lines)
    constraints = _group_by_name(wanted.constraints)
    unrestricted = session.with_files(_named_files(wanted))
    restricted = restricted_session(wanted, session)
    resolution = resolve(restricted.index, map(_without_marker, wanted.lines), platform)

    # An unchecked line installs these, so the index's release of the same name tells nothing.
    unread = frozenset(line.name for line in wanted.unchecked if line.name)
    packages: dict[str, EnvironmentPackage] = {
        distribution.name: EnvironmentPackage.from_index(distribution, restricted, options.jobs)
        for distribution in resolution.installed
        if distribution.name not in unread
    }
    machine_libraries = options.machine.libraries if options.machine else None
    environment = Environment(
        platform,
        restricted,
        packages,
        # Reversed, so that the first line for a package wins.
        places={requirement_name(line.requirement): line.place for line in reversed(wanted.lines)},
        unread=unread,
        machine_libraries=None if machine_libraries is None else frozenset(machine_libraries),
        tried_and_dropped=resolution.given_up,
    )
    problems = [
        _with_places(problem, lines[problem.name], constraints[problem.name], unrestricted.index, environment)
        for problem in resolution.problems
        if problem.name not in unread
    ]
    return replace(environment, problems=tuple(problems))


def restricted_session(wanted: RequirementSet, session: Session) -> Session:
    """Return a session whose index offers only what the requirements' URLs, hashes, options and constraints allow."""
    lines = _group_by_name(wanted.lines)
    constraints = _group_by_name(wanted.constraints)
    names = {EVERY_PROJECT, *lines, *constraints, *wanted.wheels.names, *wanted.prereleases.names}
    rules = {name: _rule_for(name, wanted, lines[name], constraints[name]) for name in names}
    return session.with_files(_named_files(wanted)).with_rules(rules)


def _named_files(wanted: RequirementSet) -> dict[str, tuple[FileRow, ...]]:
    """Return, by package, the files that requirements name by URL, path or lock. They replace the index's list."""
    return {
        requirement_name(line.requirement): line.files
        for line in (*wanted.constraints, *wanted.lines)
        if line.files
    }


def _group_by_name(lines: Iterable[RequirementLine]) -> defaultdict[str, list[RequirementLine]]:
    """Group requirement lines by the normalized name of their package."""
    groups: defaultdict[str, list[RequirementLine]] = defaultdict(list)
    for line in lines:
        groups[requirement_name(line.requirement)].append(line)
    return groups


def _without_marker(line: RequirementLine) -> Requirement:
    """Return a copy of a line's requirement with no marker."""
    requirement = copy(line.requirement)
    requirement.marker = None
    return requirement


def _rule_for(
    name: str, wanted: RequirementSet, lines: list[RequirementLine], constraints: list[RequirementLine]
) -> FileRule:
    """Return which of a package's files pip may pick, given its lines and constraints and the file's options."""
    specifier = SpecifierSet()
    for constraint in constraints:
        specifier &= constraint.requirement.specifier
    if any(line.files for line in lines + constraints):
        return FileRule(specifier)
    return FileRule(
        specifier,
        hashes=_common_hashes(lines + constraints),
        wheels=wanted.wheels.value_for(name),
        prereleases=wanted.prereleases.value_for(name),
        prefers_wheels="--prefer-binary" in wanted.switches,
    )


def _common_hashes(lines: Sequence[RequirementLine]) -> frozenset[str]:
    """Return the hashes that every line with hashes lists."""
    listed = [line.hashes for line in lines if line.hashes]
    return frozenset.intersection(*listed) if listed else frozenset()


def _with_places(
    problem: RequirementProblem,
    lines: list[RequirementLine],
    constraints: list[RequirementLine],
    unrestricted: Index,
    environment: Environment,
) -> RequirementProblem:
    """Return a resolver's problem with the `file:line` of each requirement and constraint that causes it."""
    places = {f"{line.requirement.name}{line.requirement.specifier}": line.place for line in reversed(lines)}
    sides = []
    for side in problem.sides:
        place = environment.place_of(side.by) if side.by else places[side.requirement]
        sides.append(side._replace(place=place))
    blocking = _blocking_constraints(problem, constraints, unrestricted)

    detail = problem.detail
    naming_files = [line for line in constraints + lines if line.files]
    if sides:
        detail = describe_conflict(tuple(sides))
    elif naming_files:
        detail += f", among the files that {naming_files[-1].place} names"
    if blocking:
        described = [f"{constraint.requirement} of {constraint.place}" for constraint in blocking]
        detail += f" (under {join_names(described)})"
    return problem._replace(detail=detail, sides=tuple(sides), constraints=blocking)


def _blocking_constraints(
    problem: RequirementProblem, constraints: list[RequirementLine], unrestricted: Index
) -> tuple[ConflictSide, ...]:
    """Return the constraints that rule out a version which would meet all the requirements of a problem."""
    versions = unrestricted.listing(problem.name).versions if constraints else []
    for text in (problem.requirement, *(side.requirement for side in problem.sides)):
        versions = list(Requirement(text).specifier.filter(versions, prereleases=True))
    blocking = []
    for line in constraints:
        if not all(line.requirement.specifier.contains(version, prereleases=True) for version in versions):
            blocking.append(ConflictSide(str(line.requirement), place=line.place))
    return tuple(blocking)


def check_locks(wanted: RequirementSet, environment: Environment) -> Iterator[CheckOutcome]:
    """Check that locks and hashes cover the target.

    A lock that was made on x86_64 can lack the hashes, and the packages, that another architecture needs.
    """
    platform = environment.platform
    for lock in wanted.locks:
        if lock.environments and not any(marker_holds(marker, platform) for marker in lock.environments):
            message = f"is locked for {join_names(map(str, lock.environments))}, and not for this target"
            yield error(_UNAVAILABLE, str(lock.file), message, fix=_LOCK_AGAIN)

    lines = _group_by_name(wanted.lines)
    constraints = _group_by_name(wanted.constraints)
    is_locked = bool(wanted.locks) or wanted.requires_hashes
    for file, dependents in _files_pip_downloads(wanted, environment):
        name = file.name
        if lines[name] or constraints[name]:
            fault = _check_hash(
                file,
                lines[name],
                constraints[name],
                environment.session.index,
                requires_hashes=wanted.requires_hashes,
            )
            if fault:
                yield replace(fault, wheel=name)
        elif is_locked and any(lines[dependent] or constraints[dependent] for dependent in dependents):
            message = (
                f"{join_names(dependents)} requires it on {platform.arch}, but the lock does not list it"
            )
            severity: Severity = "warning" if name in _USUALLY_INSTALLED else "error"
            fault = finding(severity, "dependency-missing", None, message, subject=name, fix=_LOCK_AGAIN)
            yield replace(fault, wheel=name)


def _files_pip_downloads(
    wanted: RequirementSet, environment: Environment
) -> Iterator[tuple[IndexFile, Sequence[str]]]:
    """Yield each file that pip would download, and so check the hash of, with the packages that require it."""
    for package in environment.packages.values():
        if package.file:
            yield package.file, package.distribution.required_by
    for problem in environment.problems:
        if problem.file:
            yield problem.file, [problem.required_by] if problem.required_by else []
    for tried in environment.tried_and_dropped:
        # To try a version, pip fetches only its METADATA if it can, unless hashes are required.
        if wanted.requires_hashes or not tried.file.has_metadata:
            yield tried.file, tried.required_by


def _check_hash(
    file: IndexFile,
    lines: list[RequirementLine],
    constraints: list[RequirementLine],
    index: Index,
    *,
    requires_hashes: bool,
) -> CheckOutcome | None:
    """Check a chosen file's hash as pip does, and return the fault, if any."""
    line, hashes = _expected_hashes(file, lines, constraints, requires_hashes=requires_hashes)
    try:
        is_mismatch = bool(hashes) and not matches_any_hash(hashes, file, index)
    except NotCached:
        return Skipped(check=_UNAVAILABLE, reason=f"its hash was not checked: {index.why_not_cached}")
    severity: Severity = "error"
    if requires_hashes and not hashes:
        message = "it has no hash, and where one line has a hash, pip wants one on every line"
    elif is_mismatch:
        message = f"none of its hashes is that of {file.filename}"
    elif requires_hashes and not any(is_pinned(each.requirement.specifier) for each in lines + constraints):
        severity = "warning"
        message = "it has a hash, so older releases of pip want it pinned with =="
    else:
        return None
    return finding(severity, _UNAVAILABLE, line.place, message, subject=file.name, fix=_LOCK_AGAIN)


def _expected_hashes(
    file: IndexFile,
    lines: list[RequirementLine],
    constraints: list[RequirementLine],
    *,
    requires_hashes: bool,
) -> tuple[RequirementLine, frozenset[str]]:
    """Return the line that pip checks a file against, and the hashes that pip accepts.

    That is the line that names the file itself, or else the first requirement, or else the first constraint.
    """
    naming_files = [line for line in lines + constraints if line.files]
    # pip handles a line with extras last, unless the line also limits the version.
    ordered = sorted(lines, key=lambda line: bool(line.requirement.extras and not line.requirement.specifier))
    line = (naming_files or ordered or constraints)[0]
    hashes = line.hashes
    if not hashes and not naming_files:
        hashes = _common_hashes(constraints)
    if requires_hashes or not hashes:
        hashes |= line.url_hashes
        for filename, _url, sha256, *_ in line.files:
            if filename == file.filename and sha256:
                hashes |= {f"sha256:{sha256}"}
    return line, hashes


def matches_any_hash(hashes: frozenset[str], file: IndexFile, index: Index) -> bool:
    """Return whether a file has one of these hashes. It is downloaded only for a hash that the index does not list."""
    algorithms = {each.partition(":")[0] for each in hashes}
    if file.sha256:
        if f"sha256:{file.sha256}" in hashes:
            return True
        algorithms.discard("sha256")
    for algorithm in sorted(algorithms):
        with index.download(file).open("rb") as stream:
            if f"{algorithm}:{hashlib.file_digest(stream, algorithm).hexdigest()}" in hashes:
                return True
    return False
