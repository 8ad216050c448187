"""The environment that pip would make of what is wanted, and what only the files that want it can get wrong."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.files import sha256_of
from tms_wheelkit.index.model import Platform, Problem
from tms_wheelkit.index.resolve import OWN_SIDE, resolve
from tms_wheelkit.index.selection import fits, is_pinned
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.words import some
from tms_wheelkit.session import Session
from tms_wheelkit.verify.environment.model import Environment, Installed
from tms_wheelkit.verify.environment.requirement_files import Line, Wanted
from tms_wheelkit.verify.findings import error, finding

# pip-compile leaves these out of a lock, since most environments have them.
_USUALLY_THERE = ("pip", "setuptools", "wheel")
_UNAVAILABLE = "dependency-unavailable"
_LOCK_AGAIN = "lock again for this target, as with uv pip compile --universal"


def resolved_environment(
    wanted: Wanted, platform: Platform, session: Session, jobs: int | None
) -> Environment:
    """`wanted` has only the lines that hold on the platform."""
    lines, limits = wanted.lines, wanted.constraints
    constraints: dict[str, SpecifierSet] = {}
    for line in limits:
        name = name_of(line.requirement)
        constraints[name] = constraints.get(name, SpecifierSet()) & line.requirement.specifier
    given = {name_of(line.requirement): line.files for line in (*limits, *lines) if line.files}
    held = session.with_files(given).with_constraints(constraints)
    roots = [_root(line, constraints, with_prereleases="pre" in wanted.options) for line in lines]
    resolution = resolve(held.index, roots, platform)
    # Another line gives these, so the index's release of the same name says nothing.
    elsewhere = frozenset(each.name for each in wanted.unchecked if each.name)
    places = {name_of(line.requirement): line.place for line in reversed(lines)}
    return Environment(
        platform,
        held,
        {
            each.name: Installed.from_index(each, held.index, jobs)
            for each in resolution.installed
            if each.name not in elsewhere
        },
        tuple(
            _reworded(problem, places, limits, is_given=problem.name in given)
            for problem in resolution.problems
            if problem.name not in elsewhere
        ),
        places,
        unread=elsewhere,
    )


def _root(line: Line, constraints: dict[str, SpecifierSet], *, with_prereleases: bool) -> Requirement:
    root = copy(line.requirement)
    both = root.specifier & constraints.get(name_of(root), "")
    root.marker, root.specifier = None, SpecifierSet(str(both), with_prereleases or None)
    return root


def _reworded(problem: Problem, places: dict[str, str], limits: list[Line], *, is_given: bool) -> Problem:
    detail = problem.detail.replace(
        f"{OWN_SIDE} requires", f"{places.get(problem.name, 'the file')} asks for"
    )
    if is_given and problem.kind != "conflict":
        detail += f", among the files that {places.get(problem.name, 'a constraint')} names"
    if held := [line for line in limits if name_of(line.requirement) == problem.name]:
        detail += f" (under {some(f'{line.requirement} of {line.place}' for line in held)})"
    return problem._replace(detail=detail)


def lock_faults(wanted: Wanted, environment: Environment) -> Iterator[Finding]:
    """A lock that was made on x86_64 can lack the hashes, and the packages, that another architecture needs."""
    platform = environment.platform
    for lock in wanted.locks:
        if lock.environments and not any(each.holds(platform) for each in lock.environments):
            message = f"is locked for {some(str(each.marker) for each in lock.environments)}, and not for this target"
            yield error(_UNAVAILABLE, str(lock.file), message, fix=_LOCK_AGAIN)
    for name, package in environment.packages.items() if wanted.locks or wanted.is_hashed else ():
        lines = [line for line in (*wanted.lines, *wanted.constraints) if name_of(line.requirement) == name]
        askers = package.distribution.required_by
        if not lines and any(each in environment.places for each in askers):
            message = f"{some(askers)} requires it on {platform.arch}, but the lock does not list it"
            severity: Severity = "warning" if name in _USUALLY_THERE else "error"
            yield replace(
                finding(severity, "dependency-missing", None, message, subject=name, fix=_LOCK_AGAIN),
                wheel=name,
            )
        elif lines and wanted.is_hashed and (why := _why_refused(lines, package, environment)):
            yield replace(error(_UNAVAILABLE, lines[0].place, why, subject=name, fix=_LOCK_AGAIN), wheel=name)


def _why_refused(lines: list[Line], package: Installed, environment: Environment) -> str | None:
    hashes = {each for line in lines for each in line.hashes}
    hashes |= {f"sha256:{row[2]}" for line in lines for row in line.files if row[2]}
    if not hashes:
        return "it has no hash, and where one line has a hash, pip wants one on every line"
    if not any(is_pinned(line.requirement.specifier) for line in lines):
        return "it has a hash, so pip wants it pinned with =="
    if not package.file or not any(each.startswith("sha256:") for each in hashes):
        return None
    index = environment.session.index
    files = index.listing(package.file.name).files(package.file.version)
    usable = (file for file in files if file.is_wheel and fits(file, environment.platform))
    if any(f"sha256:{file.sha256 or sha256_of(index.download(file))}" in hashes for file in usable):
        return None
    return f"none of its hashes is that of {package.file.filename}"
