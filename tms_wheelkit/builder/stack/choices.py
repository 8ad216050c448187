"""The current state of a set: the user's lines, and every decision that has been made about them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.index import selection
from tms_wheelkit.index.model import FileRow, Platform
from tms_wheelkit.report.remedies import UseVersion
from tms_wheelkit.session import Session
from tms_wheelkit.verify.environment.fixes import nearest_first
from tms_wheelkit.verify.environment.model import Environment
from tms_wheelkit.verify.environment.requirement_lines import RequirementLine, parse_line, without_bounds
from tms_wheelkit.verify.environment.requirement_set import RequirementSet
from tms_wheelkit.verify.environment.resolved import resolved_environment, restricted_session

_MAX_VERSIONS_TRIED = 24


@dataclass(frozen=True)
class Choices:
    """The packages that `build -r` is to deliver (the set): the user's requirements, and the decisions so far.

    Each decision returns a new instance, so it can be tried before it is taken.
    The keys of all mappings are package names.
    """

    asked: RequirementSet  # the user's lines that apply to the platform
    platform: Platform
    session: Session
    options: WheelOptions
    # The packages of --skip, each with the places that asked for it.
    skipped: Mapping[str, Sequence[str]]
    # The versions that were chosen.
    versions: Mapping[str, Version] = field(default_factory=dict)
    # The packages whose pins were dropped, each with the reason.
    moved: Mapping[str, str] = field(default_factory=dict)
    # The packages that were replaced, each with the name of its replacement.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # What packages need without requiring it.
    added: tuple[RequirementLine, ...] = ()
    # The files of each package that was built. The built wheel comes first.
    built: Mapping[str, tuple[FileRow, ...]] = field(default_factory=dict)
    # What the sources that are still to be built say that their wheels will require.
    expected: tuple[RequirementLine, ...] = ()

    @cached_property
    def wanted(self) -> RequirementSet:
        """The requirement lines and constraints after all decisions, without constraints for the chosen versions."""
        lines = [self._updated_line(line) for line in self.asked.lines]
        lines += self.added
        lines += self.expected
        constraints = [self._updated_line(line) for line in self.asked.constraints]
        for name, rows in self.built.items():
            constraints.append(RequirementLine("its build", Requirement(name), files=rows))
        # Until it is built, a source hides the index's project of the same name.
        unbuilt = {line.name: None for line in self.asked.unchecked if line.name and line.source}
        lines = [line for line in lines if requirement_name(line.requirement) not in unbuilt]
        return replace(
            self.asked, lines=lines, constraints=constraints, replaced=self.asked.replaced | unbuilt
        )

    def _updated_line(self, line: RequirementLine) -> RequirementLine:
        """Return a user's line without its bounds if its pin moved, and without its hashes if it was built."""
        name = requirement_name(line.requirement)
        if name in self.moved:
            requirement = without_bounds(line.requirement)
            requirement.name = self.renamed.get(name, name)
            return RequirementLine(line.place, requirement)
        if name in self.built:
            return RequirementLine(line.place, line.requirement)
        return line

    @cached_property
    def environment(self) -> Environment:
        """The packages that the set resolves to."""
        constraints = list(self.wanted.constraints)
        for name, version in self.versions.items():
            if name not in self.built:
                constraints.append(
                    RequirementLine("the version that was chosen", Requirement(f"{name}==={version}"))
                )
        wanted = replace(self.wanted, constraints=constraints)
        return resolved_environment(wanted, self.platform, self.any_version, self.options)

    @cached_property
    def any_version(self) -> Session:
        """A session whose index offers every version of each package, except for the packages that were built."""
        return self.session.with_overrides(self.wanted.replaced).with_files(self.built)

    @cached_property
    def within_pins(self) -> Session:
        """A session whose index offers only the versions that the requirement lines and constraints allow."""
        wanted = replace(self.wanted, constraints=[*self.wanted.constraints, *self.wanted.lines])
        return restricted_session(wanted, self.any_version)

    @cached_property
    def unmet(self) -> set[str]:
        """The names of the packages for which no version meets all requirements."""
        problems = self.environment.problems
        return {problem.name for problem in problems if problem.kind in ("conflict", "unavailable")}

    def _is_no_worse_than(self, other: "Choices") -> bool:
        """Return whether every package that has no fitting version here has none in `other` either."""
        return self.unmet <= other.unmet

    def pins(self, name: str) -> list[RequirementLine]:
        """Return the user's lines that restrict a package's version, even if that pin has been moved."""
        return [
            line
            for line in (*self.asked.lines, *self.asked.constraints)
            if requirement_name(line.requirement) == name
            and (line.requirement.specifier or line.files or line.hashes)
        ]

    def with_version(self, use: UseVersion, reason: str, *, may_move_pins: bool) -> "Choices | None":
        """Return new choices that use this version, or None if that would break a pin or another package.

        With `may_move_pins`, the user's pins may be changed instead. `reason` is recorded as the cause.
        """
        name = use.in_place_of or use.name
        kept = {other: version for other, version in self.versions.items() if other not in use.also_changing}
        trial = replace(self, versions={**kept, use.name: use.version})

        if use.in_place_of:
            is_listed = any(requirement_name(line.requirement) == name for line in self.asked.lines)
            if not may_move_pins or not is_listed:
                return None
            trial = replace(
                trial, moved={**self.moved, name: reason}, renamed={**self.renamed, name: use.name}
            )
        elif not self._pins_allow(name, use.version):
            if not may_move_pins:
                return None
            trial = replace(trial, moved={**self.moved, name: reason})

        if may_move_pins and not trial._is_no_worse_than(self):
            trial = trial.without_conflicts(f"it must fit {use.name} {use.version}") or trial
        return trial if trial._is_no_worse_than(self) else None

    def _pins_allow(self, name: str, version: Version) -> bool:
        """Return whether the pins that still hold for a package allow this version."""
        if name in self.moved:
            return True
        return all(line.requirement.specifier.contains(version, prereleases=True) for line in self.pins(name))

    def with_requirements(self, requirements: Sequence[str], needed_by: str) -> "Choices | None":
        """Return the set with these requirements added, or None if none is new or they cause a conflict."""
        already_added = {str(line.requirement) for line in self.added}
        removed = {name for name, replacement in self.asked.replaced.items() if not replacement}
        new = []
        for text in requirements:
            requirement = Requirement(text)
            if text not in already_added and requirement_name(requirement) not in removed:
                new.append(RequirementLine(needed_by, requirement))
        if not new:
            return None
        trial = replace(self, added=(*self.added, *new))
        return trial if trial._is_no_worse_than(self) else None

    def with_url(self, requirement: Requirement, required_by: str) -> "Choices":
        """Return the set with a line for a URL requirement, unless the package already has a source.

        Raise ValueError if the URL is invalid.
        """
        name = requirement_name(requirement)
        bare = without_bounds(requirement)
        line = parse_line(f"{required_by}'s {name}", f"{bare} @ {requirement.url}")
        asked = replace(self.asked, replaced={**self.asked.replaced, name: bare})
        has_source = name in self.built or any(other.name == name for other in asked.unchecked)
        if not has_source:
            if isinstance(line, RequirementLine):
                asked.lines = [line, *asked.lines]
            else:
                asked.unchecked = [*asked.unchecked, line]
        return replace(self, asked=asked)

    def without_conflicts(self, reason: str) -> "Choices | None":
        """Return the set with a few pins moved so that it has fewer conflicts, or None if that does not help.

        All pins that take part in a conflict are dropped. Then each is put back, or as near to it as fits.
        """
        names = self._pins_in_conflict()
        if not names:
            return None
        result = replace(self, moved={**self.moved, **dict.fromkeys(names, reason)})
        if not result.unmet < self.unmet:
            return None
        for name in names:
            for candidate in result._versions_near_pin(name):
                if candidate._is_no_worse_than(result):
                    result = candidate
                    break
        return result

    def _pins_in_conflict(self) -> list[str]:
        """Return the packages whose pins take part in a dependency conflict, and whose version is still undecided.

        The packages that the conflicts are about come last, so their pins are the first to give way.
        """
        environment = self.environment
        contested: list[str] = []
        dependents: list[str] = []
        for problem in environment.problems:
            is_ruled_out = bool(problem.constraints) or problem.name in environment.packages
            if problem.kind == "conflict" or (problem.kind == "unavailable" and is_ruled_out):
                contested.append(problem.name)
                for dependent in [problem.required_by] + [side.by for side in problem.sides]:
                    if dependent:
                        dependents += reversed(environment.with_dependents(dependent))
        names = [name for name in dependents if name not in contested] + contested
        decided = {*self.moved, *self.versions, *self.built}
        return [name for name in dict.fromkeys(names) if self.pins(name) and name not in decided]

    def _versions_near_pin(self, name: str) -> Iterator["Choices"]:
        """Yield choices to try: first with a dropped pin put back, then with each version near it, nearest first."""
        yield replace(self, moved={other: reason for other, reason in self.moved.items() if other != name})

        listing = self.any_version.index.listing(name)
        files = list(selection.candidate_files(listing, self._allowed_by_fixed_packages(name), self.platform))
        pinned = self._pinned_version(name)
        nearest = [file for file in files if file.version == pinned]
        nearest += nearest_first(files, pinned)
        has_wheels = any(file.is_wheel for file in files)
        for file in nearest[:_MAX_VERSIONS_TRIED]:
            if file.is_wheel or not has_wheels:
                yield replace(self, versions={**self.versions, name: file.version})

    def _allowed_by_fixed_packages(self, name: str) -> SpecifierSet:
        """Return the versions of `name` that are allowed by all packages whose own version is chosen or pinned."""
        allowed = SpecifierSet()
        for other, package in self.environment.packages.items():
            is_pinned = other not in self.moved and self.pins(other)
            if other in self.versions or is_pinned:
                for requirement in package.distribution.requires:
                    if requirement_name(requirement) == name:
                        allowed &= requirement.specifier
        return allowed

    def _pinned_version(self, name: str) -> Version | None:
        """Return the highest version that the user's pins of a package mention."""
        versions: list[Version] = []
        try:
            for line in self.pins(name):
                versions += [
                    Version(clause.version.removesuffix(".*")) for clause in line.requirement.specifier
                ]
        except InvalidVersion:
            return None
        return max(versions, default=None)
