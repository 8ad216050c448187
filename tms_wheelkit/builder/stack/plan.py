"""Decide what a set takes from the index and what it builds, by applying the fixes that `verify -r` finds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from packaging.requirements import Requirement

from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.stack.choices import Choices
from tms_wheelkit.builder.stack.sources import SetSource, SourceFinder, build_key, torch_version
from tms_wheelkit.builder.stack.wheelhouse import Wheelhouse
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.errors import InputError, NetworkError, SettingsError, WheelkitError
from tms_wheelkit.index.model import FileRow
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.report.model import Finding, Report
from tms_wheelkit.report.remedies import AddRequirements, BuildFromSource, UseVersion
from tms_wheelkit.report.tables import summarize_finding
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.environment.report import EnvironmentChecker
from tms_wheelkit.verify.environment.requirement_lines import RequirementLine
from tms_wheelkit.verify.published import has_platform_tag

_MAX_ROUNDS = 100
_FindingsByPackage = dict[str, list[Finding]]


@dataclass
class SetPlan:
    """The package versions that `build -r` will deliver, and the source builds that it still needs."""

    choices: Choices
    # The findings of the static checks, before --ignore is applied.
    report: Report = field(default_factory=lambda: Report(command="build"))
    # The sources to build, each with the reason.
    builds: dict[SetSource, str] = field(default_factory=dict)
    # Why no source was found, by the package's name or by the place of its line.
    source_errors: dict[str, WheelkitError] = field(default_factory=dict)
    # By package, a version that would work if --relax were allowed to move its pin.
    possible_moves: dict[str, UseVersion] = field(default_factory=dict)

    def build_order(self) -> list[SetSource]:
        """Return the sources to build: torch first, and each after the builds that it needs."""
        ordered: list[SetSource] = []
        visited = set()

        def visit(source: SetSource) -> None:
            """Append a source to `ordered` once, after the builds that it needs."""
            if source in visited:
                return
            visited.add(source)
            for dependency in self.builds_needed_by((*source.build_requires, *source.requires)):
                visit(dependency)
            ordered.append(source)

        for source in sorted(self.builds, key=lambda source: source.label != TORCH):
            visit(source)
        return ordered

    def builds_needed_by(self, requirements: Iterable[Requirement]) -> list[SetSource]:
        """Return the planned builds that these requirements need, directly or through other packages."""
        names = self.choices.environment.with_requirements(map(requirement_name, requirements))
        return [source for source in self.builds if source.label in names]


class SetPlanner:
    """Makes the plans for one set. Each decision replaces `choices`, which is how a change is detected."""

    def __init__(
        self, choices: Choices, finder: SourceFinder, wheelhouse: Wheelhouse, settings: Settings
    ) -> None:
        self.choices = choices
        self.reused: list[SetSource] = []  # the sources whose wheels an earlier run built
        self._finder = finder
        self._wheelhouse = wheelhouse
        self._settings = settings
        self._lookups: dict[object, SetSource | WheelkitError] = {}
        self._tried_versions: set[tuple[str, object]] = set()

    def plan(self) -> SetPlan:
        """Check the set and apply its fixes until that changes nothing, and return the resulting plan."""
        for _ in range(_MAX_ROUNDS):
            self._add_url_requirements()
            self._add_undeclared_requirements()
            if self._settings.relax:
                self.choices = self.choices.without_conflicts("version conflict") or self.choices
            plan = SetPlan(self.choices)
            self._run_round(plan)
            if not self._is_outdated(plan):
                return plan
        raise InputError(
            "the versions of these requirements do not settle", fix="pin torch and its extensions"
        )

    def build_key(self, source: SetSource) -> str:
        """Return the key under which the wheelhouse records this source's build."""
        known = {found.label: found for found in self._lookups.values() if isinstance(found, SetSource)}
        return build_key(source, self.choices.environment, self._settings, known)

    def add_built_wheel(self, source: SetSource, wheel: Path) -> None:
        """Make the wheel that was built from `source` part of the set."""
        choices = self.choices
        name = source.check_project_name(wheel)

        rows: list[FileRow] = [(wheel.name, wheel.absolute().as_uri())]
        if source.version and not source.line:
            # The release's wheels for other architectures show whether the built one should have CUDA.
            for file in choices.within_pins.index.listing(name).files(source.version):
                if has_platform_tag(file) and choices.platform.arch not in file.filename:
                    rows.append((file.filename, file.url, file.sha256, file.size))

        asked = choices.asked
        if source.line:
            # The line that named the source becomes an ordinary requirement, which the wheel meets.
            requirement = Requirement(f"{name}[{','.join(sorted(source.line.extras))}]")
            lines = [*asked.lines, RequirementLine(source.line.place, requirement)]
            rest = [line for line in asked.unchecked if line._replace(name=source.line.name) != source.line]
            asked = replace(asked, lines=lines, unchecked=rest)

        versions = dict(choices.versions)
        torch = torch_version(choices.environment)
        if torch and source.builds_with_torch:
            # The wheel works only with the torch that it was built against.
            versions.setdefault(TORCH, torch)
        built = {**choices.built, name: tuple(rows)}
        self.choices = replace(choices, asked=asked, versions=versions, built=built)

    def _add_undeclared_requirements(self) -> None:
        """Add what earlier loads have shown the set's wheels to need, where it fits the user's pins."""
        for name, package in self.choices.environment.packages.items():
            for requirement in self._wheelhouse.undeclared_requirements(package.distribution.filename):
                self.choices = self.choices.with_requirements([requirement], needed_by=name) or self.choices

    def _is_outdated(self, plan: SetPlan) -> bool:
        """Return whether a decision has changed the set since `plan` was started."""
        return self.choices is not plan.choices

    def _run_round(self, plan: SetPlan) -> None:
        """Fill in the plan, but stop at the first step that changes `choices`."""
        self._plan_listed_sources(plan)
        if self._is_outdated(plan):
            return

        self._fix_packages(plan)
        if self._is_outdated(plan):
            return

        expected: list[RequirementLine] = []
        for source in plan.builds:
            expected += self._expected_requirements(source)
        if tuple(expected) != self.choices.expected:
            self.choices = replace(self.choices, expected=tuple(expected))
            return

        # This comes last, because only now is the set's torch certain.
        earlier_wheels = {source: self._earlier_wheel(source) for source in plan.builds}
        for source, wheel in earlier_wheels.items():
            if wheel:
                self.add_built_wheel(source, wheel)
                self.reused.append(source)

    def _plan_listed_sources(self, plan: SetPlan) -> None:
        """Plan a build for each of the user's lines that names a source, and learn its project's name."""
        lines = []
        for line in self.choices.asked.unchecked:
            if line.source and not line.is_invalid:
                find = partial(self._finder.for_line, line, self.choices.session)
                source = self._find_once(plan, label=line.place, key=(line.place, line.source), find=find)
                if source:
                    plan.builds[source] = f"{line.place} names it"
                    line = line._replace(name=None if source.label == line.place else source.label)
            lines.append(line)
        if lines != self.choices.asked.unchecked:
            asked = replace(self.choices.asked, unchecked=lines)
            self.choices = replace(self.choices, asked=asked.with_overrides(asked.replaced))

    def _fix_packages(self, plan: SetPlan) -> None:
        """Run the static checks. For each package that fails, change a version, add a requirement or plan a build."""
        plan.report = self._check(plan.choices.within_pins)
        findings = self._actionable_findings(plan.report)

        @cache
        def findings_without_pins() -> _FindingsByPackage:
            """Check again, with fixes that may name versions outside the user's pins."""
            return self._actionable_findings(self._check(plan.choices.any_version))

        # torch goes first, because its version decides those of its extensions.
        torch = [name for name in findings if name == TORCH]
        others = [name for name in findings if name != TORCH]
        for names in (torch, others):
            unfixed = []
            for name in names:
                if not self._apply_first_fix(name, findings[name], may_move_pins=False):
                    unfixed.append(name)
            if self._is_outdated(plan):
                return
            for name in unfixed:
                self._plan_build_or_move_pin(plan, name, findings[name], findings_without_pins)
            if self._is_outdated(plan):
                return

    def _check(self, session: Session) -> Report:
        """Run the static checks on the set. The findings' fixes name only versions that `session` sees."""
        return EnvironmentChecker(self.choices.environment, self.choices.options, session).report(())

    def _actionable_findings(self, report: Report) -> _FindingsByPackage:
        """Return each package's errors, and its other findings that a build or an added requirement fixes."""
        by_package: _FindingsByPackage = {}
        for finding in apply_ignore_and_strict(report, self._settings.ignore, strict=False).findings:
            remedy = finding.remedy
            lacks_requirement = isinstance(remedy, AddRequirements) and TORCH not in remedy.requirements
            is_actionable = (
                finding.severity == "error" or lacks_requirement or isinstance(remedy, BuildFromSource)
            )
            if finding.wheel and is_actionable:
                by_package.setdefault(finding.wheel, []).append(finding)
        return by_package

    def _apply_first_fix(
        self, name: str, findings: Sequence[Finding], *, may_move_pins: bool, reason: str | None = None
    ) -> bool:
        """Apply the first version change or added requirement in `findings` that fits. Return whether one did.

        With `may_move_pins`, a version may be outside the user's pins.
        """
        for finding in findings:
            remedy = finding.remedy
            fixed = None
            if isinstance(remedy, AddRequirements):
                fixed = self.choices.with_requirements(remedy.requirements, needed_by=name)
            elif isinstance(remedy, UseVersion) and (remedy.name, remedy.version) not in self._tried_versions:
                why = reason or summarize_finding(finding)
                fixed = self.choices.with_version(remedy, why, may_move_pins=may_move_pins)
                if fixed:
                    self._tried_versions.add((remedy.name, remedy.version))
            if fixed:
                self.choices = fixed
                return True
        return False

    def _plan_build_or_move_pin(
        self,
        plan: SetPlan,
        name: str,
        findings: Sequence[Finding],
        findings_without_pins: Callable[[], _FindingsByPackage],
    ) -> None:
        """Plan the build of a package that no version within its pins can fix.

        With --relax its pin moves instead, unless it has a source on disk whose build has not failed before.
        """
        build_finding = next(
            (finding for finding in findings if isinstance(finding.remedy, BuildFromSource)), None
        )
        has_error = any(finding.severity == "error" for finding in findings)
        if name in self.choices.built or not (build_finding or has_error):
            return

        source = None
        if build_finding and isinstance(build_finding.remedy, BuildFromSource):
            build = build_finding.remedy
            find = partial(self._finder.for_release, build, plan.choices.within_pins)
            source = self._find_once(plan, label=name, key=(name, build.version, build.needs_cuda), find=find)

        has_failed = source and self._wheelhouse.has_failed(self.build_key(source))
        if not source or has_failed or source.is_remote:
            unpinned = findings_without_pins().get(name, [])
            reason = "its build failed" if has_failed else None
            if self._settings.relax and self._apply_first_fix(
                name, unpinned, may_move_pins=True, reason=reason
            ):
                return
            for finding in unpinned:
                if isinstance(finding.remedy, UseVersion):
                    plan.possible_moves[name] = finding.remedy

        if source and not self._earlier_wheel(source):
            check = partial(self._finder.require_reachable, source)
            source = self._find_once(plan, label=name, key=source, find=check)
        if source and build_finding:
            plan.builds[source] = summarize_finding(build_finding)

    def _find_once(
        self, plan: SetPlan, *, label: str, key: object, find: Callable[[], SetSource]
    ) -> SetSource | None:
        """Return the source that `find` gives, calling it once for each `key`. Record a failure in the plan."""
        if key not in self._lookups:
            try:
                self._lookups[key] = find()
            except (InputError, NetworkError, SettingsError) as error:
                self._lookups[key] = error
        result = self._lookups[key]
        if isinstance(result, WheelkitError):
            plan.source_errors[label] = result
            return None
        return result

    def _earlier_wheel(self, source: SetSource) -> Path | None:
        """Return the wheel that an earlier run built from this source, if it still fits the set."""
        torch = None if source.label == TORCH else torch_version(self.choices.environment)
        return self._wheelhouse.find_built_wheel(self.build_key(source), torch)

    def _expected_requirements(self, source: SetSource) -> Iterator[RequirementLine]:
        """Yield what the source says its wheel will require on the target, after overrides and --skip."""
        extras = source.line.extras if source.line else ()
        for declared in source.requires:
            requirement = self.choices.asked.replaced.get(requirement_name(declared), declared)
            if (
                requirement
                and not requirement.url
                and marker_applies(declared, self.choices.platform, extras)
            ):
                yield RequirementLine(source.label, requirement)

    def _add_url_requirements(self) -> None:
        """Add a line for each URL that a package requires, which pip would otherwise fetch on the target."""
        for name, package in self.choices.environment.packages.items():
            for requirement in package.distribution.requires:
                if requirement.url and requirement_name(requirement) not in self.choices.asked.replaced:
                    with suppress(ValueError):  # the checks report an invalid URL
                        self.choices = self.choices.with_url(requirement, required_by=name)
