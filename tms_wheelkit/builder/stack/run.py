"""The steps of `build -r`: read the files, plan, build, download, load, and write locked.txt."""

import hashlib
import os
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tms_wheelkit import cache, net, process, progress, urls
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.plan import check_shard_has_objects, plan_jobs
from tms_wheelkit.builder.source.fetch import SourceArgument
from tms_wheelkit.builder.source.undeclared_imports import requirement_for_module
from tms_wheelkit.builder.stack import summary
from tms_wheelkit.builder.stack.choices import Choices
from tms_wheelkit.builder.stack.plan import SetPlan, SetPlanner
from tms_wheelkit.builder.stack.prove import install_command, is_met, locked_text, verify_wheelhouse
from tms_wheelkit.builder.stack.sources import SetSource, SourceFinder, build_for_set
from tms_wheelkit.builder.stack.wheelhouse import Wheelhouse
from tms_wheelkit.builder.time_limit import TimeIsUp, time_limit
from tms_wheelkit.cuda.torch import TORCH, torch_specifier
from tms_wheelkit.errors import (
    BuildError,
    InputError,
    Interrupted,
    SettingsError,
    TimeLimitError,
    WheelkitError,
)
from tms_wheelkit.failures import as_wheelkit_error
from tms_wheelkit.files import remove_tree
from tms_wheelkit.index.model import Platform
from tms_wheelkit.report.causes import BrokenImport
from tms_wheelkit.report.model import CompileCounts, Report, error_with_message, merge_reports
from tms_wheelkit.report.text import join_names
from tms_wheelkit.session import open_session
from tms_wheelkit.settings.keys import Settings, refuse_flags, with_values
from tms_wheelkit.verify.environment.requirement_files import read_requirement_files
from tms_wheelkit.verify.environment.requirement_lines import RequirementLine, parse_line
from tms_wheelkit.verify.environment.requirement_set import RequirementSet
from tms_wheelkit.verify.environment.run import lines_from_arguments
from tms_wheelkit.verify.run import recording_failure


def build_stack(extra_sources: Sequence[SourceArgument], settings: Settings) -> Report:
    """Fill the output directory with a wheel for every package that the requirements files need.

    `extra_sources` are the wheels and sources on the command line, which count as further requirements.
    """
    cleanup = ExitStack()
    build = _SetBuild(settings, cleanup)
    error: WheelkitError | None = None
    try:
        with cleanup, time_limit(settings.time_limit):
            build.run(extra_sources)
    except TimeIsUp:
        error = TimeLimitError(
            "stopped at the time limit", fix="run the command again, and it goes on from there"
        )
    except (Exception, KeyboardInterrupt) as raised:
        error = as_wheelkit_error(raised)
    reports = [build.report, *build.failures.values(), Report(command="build", error=error)]
    return replace(
        merge_reports("build", reports),
        driver=build.report.driver,
        install=build.report.install,
        compiles=build.compiles,
        is_of_a_built_set=True,
    )


class _SetBuild:
    """One run of `build -r`. Its results are attributes, so that they can be reported after an interruption."""

    _wheelhouse: Wheelhouse
    _planner: SetPlanner

    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self.report = Report(command="build")
        self.failures: dict[str, Report] = {}  # the reports of the failed builds, by their sources' labels
        self.compiles: CompileCounts | None = None
        self._settings = settings
        self._cleanup = cleanup
        self._attempted: set[SetSource] = set()

    def run(self, extra_sources: Sequence[SourceArgument]) -> None:
        """Run all the steps in order."""
        self._set_up(extra_sources)

        plan = self._make_plan()
        lines = tuple(
            summary.describe_plan(plan, self.report, self._planner.reused, self._wheelhouse, self._settings)
        )
        if self._settings.dry_run:
            self.report = replace(self.report, plan=lines)
            return
        for line in lines:
            progress.step(f"Plan: {line}")

        plan = self._build_all(plan)
        if self._settings.shard:
            return

        self._download_and_lock(plan)
        while self._record_undeclared_imports(plan):
            failed_report = self.report
            new_plan = self._make_plan()
            if new_plan.choices.added == plan.choices.added:
                self.report = failed_report  # the user's pins rule out what would help
                return
            plan = self._build_all(new_plan)
            self._download_and_lock(plan)

    def _set_up(self, extra_sources: Sequence[SourceArgument]) -> None:
        """Read the requirements, and open the indexes and the output directory."""
        settings = self._settings
        job = _single_job(settings)
        wanted = _read_requirements(extra_sources, settings)
        session = self._cleanup.enter_context(open_session(settings, wanted.project_dir, wanted.indexes))
        session = session.for_target(job.placeholders)
        wanted.note_unfollowed(settings, session.index.sources)
        options = replace(WheelOptions.of(settings), load=False)
        glibc = options.machine.glibc if options.machine else None
        platform = Platform(job.arch, job.python, glibc)

        if not settings.dry_run and not settings.shard:
            # Only one run at a time may write to an output directory.
            digest = hashlib.sha256(os.fsencode(os.path.realpath(settings.output_dir))).hexdigest()
            self._cleanup.enter_context(cache.locked(cache.section("hints") / f"wheelhouse-{digest[:12]}"))
        self._wheelhouse = Wheelhouse(settings.output_dir, _input_files(wanted), session.index)

        asked, skipped = _remove_skipped(wanted.for_platform(platform), settings.skip)
        choices = Choices(asked=asked, platform=platform, session=session, options=options, skipped=skipped)
        finder = SourceFinder(settings, job, self._cleanup)
        self._planner = SetPlanner(choices, finder, self._wheelhouse, settings)

    def _make_plan(self) -> SetPlan:
        """Plan the set as it now stands, and update the report to match."""
        plan = self._planner.plan()
        # With --relax, a published version may have replaced a build that failed.
        still_needed = {source.label for source in plan.builds if source in self._attempted}
        self.failures = {label: report for label, report in self.failures.items() if label in still_needed}
        self.report = summary.set_report(plan, plan.report, self.failures, self._wheelhouse, self._settings)
        return plan

    def _build_all(self, plan: SetPlan) -> SetPlan:
        """Run the source builds that the requirements need, and return the plan with their wheels in it."""
        while True:
            pending = [source for source in plan.build_order() if source not in self._attempted]
            if not pending:
                return plan
            for source in pending:
                self._try_to_build(source, plan)
            # A built wheel may require more than its source declared.
            plan = self._make_plan()

    def _try_to_build(self, source: SetSource, plan: SetPlan) -> None:
        """Build one source, and record it if that fails. Only Ctrl-C and the time limit are raised."""
        self._attempted.add(source)
        reports: list[Report] = []
        with recording_failure(reports):
            for dependency in plan.builds_needed_by(source.build_requires):
                if dependency.label in self.failures:
                    raise BuildError(f"its build needs {dependency}, which failed")
            reports.append(self._build(source, plan))
        [report] = reports
        if isinstance(report.error, TimeLimitError | Interrupted):
            raise report.error
        if not report.ok:
            error = report.error or BuildError("its wheel was rejected", fix="see its findings")
            error = error_with_message(error, f"{source}: {error.message}", error.fix)
            self.failures[source.label] = replace(report, error=error)
            progress.step(f"Giving up on {error.message.splitlines()[0]}")

    def _build(self, source: SetSource, plan: SetPlan) -> Report:
        """Build one source, and add its wheel to the set and to the output directory."""
        progress.step(f"Building {source}")
        choices = self._planner.choices
        key = self._planner.build_key(source)
        is_shard = bool(self._settings.shard)
        if not is_shard:
            self._wheelhouse.remove_locked_file()
            self._wheelhouse.record_build(key, has_failed=False)

        # Build into the cache, where a rejected wheel can stay and overwrites none of the user's files.
        output = Path(tempfile.mkdtemp(prefix="wheel-", dir=cache.section("kept")))
        settings = with_values(self._settings, output_dir=output)
        if any(source in plan.builds_needed_by(other.build_requires) for other in plan.builds):
            # Another build needs this wheel, so every shard must build all of it.
            settings = with_values(settings, shard=None)
        report = build_for_set(source, choices.environment, choices.built, choices.session, settings)
        if report.compiles:
            before = self.compiles or CompileCounts(0, 0)
            self.compiles = CompileCounts(
                before.run + report.compiles.run, before.reused + report.compiles.reused
            )

        if report.ok and report.wheels:
            wheel = Path(report.wheels[0].path)
            source.check_project_name(wheel)
            if not is_shard:
                wheel = self._wheelhouse.add_built(report.wheels[0], key)
            self._planner.add_built_wheel(source, wheel)
        if report.ok or not report.wheels:
            self._cleanup.callback(remove_tree, output)

        # Other errors, such as a lost network, say nothing about the source.
        was_rejected = not report.ok and not report.error
        if not is_shard and (was_rejected or isinstance(report.error, BuildError)):
            self._wheelhouse.record_build(key, has_failed=True)
        return report

    def _download_and_lock(self, plan: SetPlan) -> None:
        """Download the published wheels. If nothing has failed so far, load-test all wheels and write locked.txt."""
        if not self.report.ok:
            self._wheelhouse.remove_locked_file()
        self._download(plan)
        if self.report.ok and not self.failures:
            self._verify_and_lock(plan)

    def _record_undeclared_imports(self, plan: SetPlan) -> bool:
        """Record each well-known package for lack of which an import failed. Return whether any is new."""
        packages = plan.choices.environment.packages
        found_new = False
        for finding in self.report.findings:
            if finding.severity != "error" or not isinstance(finding.cause, BrokenImport):
                continue
            package = packages.get(finding.wheel or "")
            requirement = requirement_for_module(finding.cause.module)
            if not package or not requirement or is_met(Requirement(requirement), plan.choices):
                continue
            filename = package.distribution.filename
            if requirement not in self._wheelhouse.undeclared_requirements(filename):
                progress.step(f"{finding.wheel} imports {finding.cause.module}, so it needs {requirement}")
                self._wheelhouse.record_undeclared(filename, requirement)
                found_new = True
        return found_new

    def _download(self, plan: SetPlan) -> None:
        """Put the set's published wheels in the output directory."""
        index = plan.choices.environment.session.index
        wheels = summary.published_wheels(plan, self.report)
        missing = [file for file in wheels if not self._wheelhouse.has(file)]
        if missing:
            progress.step(f"Filling {self._wheelhouse.folder}")
        for wheel in process.in_parallel(index.download, missing, net.CONNECTIONS):
            self._wheelhouse.add_published(wheel)

    def _verify_and_lock(self, plan: SetPlan) -> None:
        """Install and load the output directory's wheels, and write locked.txt if they pass."""
        choices, wheelhouse = plan.choices, self._wheelhouse
        filenames = [package.distribution.filename for package in choices.environment.packages.values()]
        hashes = {filename: wheelhouse.hash_of(filename) or "" for filename in filenames}
        checked = verify_wheelhouse(choices, wheelhouse, hashes, self._settings)
        self.report = summary.set_report(
            plan, checked, failed=(), wheelhouse=wheelhouse, settings=self._settings
        )
        if not self.report.ok:
            wheelhouse.remove_locked_file()
            return
        wheelhouse.write_locked_file(locked_text(choices, hashes), wheels=hashes)
        command = install_command(choices, str(wheelhouse.folder))
        self.report = replace(self.report, install=shlex.join(command))


def _single_job(settings: Settings) -> Job:
    """Return the one target of the run. Raise an error for several, and for flags that -r does not take."""
    refuse_flags(
        settings,
        "patch test-command merge-cuda strip prioritized-text plat max-size deep",
        "is for one project's wheel, and not for -r",
    )
    check_shard_has_objects(settings)
    job, *others = plan_jobs(settings)
    if others:
        raise SettingsError(
            "-r fills a directory for one architecture, Python, CUDA and torch",
            fix="run it once for each, with its own --output-dir",
        )
    return job


def _read_requirements(extra_sources: Sequence[SourceArgument], settings: Settings) -> RequirementSet:
    """Return the requirements of the files and of the command line, with --torch as a constraint."""
    wanted = read_requirement_files(settings.requirement, settings.extra, settings.group)
    wheels = [Path(argument) for argument in extra_sources if _is_local_wheel(argument)]
    wanted.lines += lines_from_arguments(wheels, settings)
    for argument in extra_sources:
        if not _is_local_wheel(argument):
            _add_source_argument(wanted, argument)

    has_unread_lines = any(line.hides_packages or line.is_invalid for line in wanted.unchecked)
    if not wanted.lines and not wanted.locks and not has_unread_lines:
        raise InputError(
            f"{join_names(map(str, settings.requirement))} has no requirement", fix="name a requirements file"
        )
    for release in settings.torch:
        wanted.constraints.append(
            RequirementLine("--torch", Requirement(f"{TORCH}{torch_specifier(release)}"))
        )
    return wanted


def _is_local_wheel(argument: SourceArgument) -> bool:
    text = os.fspath(argument)
    return text.endswith(".whl") and "://" not in text


def _add_source_argument(wanted: RequirementSet, argument: SourceArgument) -> None:
    """Add a path, a git+ URL or a requirement from the command line, as if a file listed it."""
    text = os.fspath(argument)
    try:
        is_path = os.path.lexists(text) or not isinstance(argument, str)
        line = parse_line("the command line", Path(text).absolute().as_uri() if is_path else text)
    except ValueError:
        raise InputError(f"{text} is no path, git+ URL or requirement", fix="check its spelling") from None
    if isinstance(line, RequirementLine):
        wanted.lines.append(line)
    else:
        wanted.unchecked.append(line._replace(place=urls.redacted(text)))


def _input_files(wanted: RequirementSet) -> list[Path]:
    """Return the requirements files and the local wheels that they name, which must never be overwritten."""
    files = list(wanted.files)
    for line in (*wanted.lines, *wanted.constraints):
        for _, url, *_ in line.files:
            if path := urls.local_path(url):
                files.append(path)
    return files


def _remove_skipped(
    wanted: RequirementSet, names: Sequence[str]
) -> tuple[RequirementSet, dict[str, list[str]]]:
    """Return the requirements without the packages of --skip, and the places that asked for each of those."""
    places: dict[str, list[str]] = {canonicalize_name(name): [] for name in names}
    for line in wanted.lines:
        name = requirement_name(line.requirement)
        if name in places:
            places[name].append(line.place)
    for unchecked in wanted.unchecked:
        if unchecked.name and unchecked.name in places:
            places[unchecked.name].append(unchecked.place)
    return wanted.with_overrides(dict.fromkeys(places)), places
