"""The `verify` command: find the wheels that the user named, check each, and then check them as a release."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.errors import InputError, NetworkError, WheelkitError
from tms_wheelkit.failures import from_os_error
from tms_wheelkit.index.client import Index
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.model import Finding, Report, Skipped, merge_reports
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings, only_flags, refuse_flags
from tms_wheelkit.settings.machine_file import with_machine
from tms_wheelkit.verify.baseline import ComparedWheel, compare_with_baseline
from tms_wheelkit.verify.checks import release
from tms_wheelkit.verify.checks.release import ReleaseWheel
from tms_wheelkit.verify.inputs import (
    NAME_A_WHEEL,
    folders_of_required_wheels,
    local_wheels,
    parse_as_requirement,
    session_for,
)
from tms_wheelkit.verify.published import announce_download, find_release, with_arch_of_machine
from tms_wheelkit.verify.report import wheel_report
from tms_wheelkit.wheel.read import read_wheel

WheelArgument = str | os.PathLike[str]


def verify_wheels(
    wheels: WheelArgument | Iterable[WheelArgument], settings: Settings | None = None
) -> Report:
    """Check whether wheels will install, load and run on their target, and return the report.

    Each item is a wheel, a folder of wheels, or a requirement. One that cannot be read sets the report's
    `error`, and the others are still checked.
    """
    given = [wheels] if isinstance(wheels, str | os.PathLike) else list(wheels)
    arguments = [each if isinstance(each, str) else Path(each) for each in given]
    settings = with_machine(settings or Settings())
    run = _Verification(settings)

    if settings.requirement or settings.venv:
        # Imported here because it brings in all of `runtime`, which would slow down every check of a small wheel.
        from tms_wheelkit.verify.environment.run import verify_environment

        with recording_failure(run.reports):
            run.reports.append(verify_environment(arguments, settings))
        return run.final_report()

    with recording_failure(run.reports), open_session(settings) as session:
        refuse_flags(settings, "extra group", "is for -r")
        if not arguments:
            raise InputError("no wheel was named", fix=f"{NAME_A_WHEEL}; or pass -r or --venv")
        for argument in arguments:
            with recording_failure(run.reports):
                run.add_wheels(argument, session.index)
        for path, label in run.labels.items():
            with recording_failure(run.reports):
                run.check_wheel(path, label, session)
        run.check_against_baseline(session.index)
    return run.final_report()


@contextmanager
def recording_failure(reports: list[Report]) -> Iterator[None]:
    """Catch a failure and append it to `reports` as a report of its own, so that the other wheels are still handled."""
    try:
        yield
    except OSError as error:
        reports.append(Report(command="", error=from_os_error(error)))
    except WheelkitError as error:
        reports.append(Report(command="", error=error))


class _Verification:
    """The state of one call of `verify_wheels`: the wheels to check, and the reports so far."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.labels: dict[Path, str] = {}  # the wheels to check, each with its name in the report
        self.reports: list[Report] = []
        self._real_paths: set[Path] = set()
        self._downloaded: set[Path] = set()
        self._release_wheels: list[ReleaseWheel] = []
        self._compared_wheels: list[ComparedWheel] = []

    def add_wheels(self, argument: str | Path, index: Index) -> None:
        """Add the wheels that one argument names to those that will be checked."""
        requirement = parse_as_requirement(argument, self.settings)
        if requirement:
            self._add_published_wheels(requirement, index)
        else:
            self._add_local_wheels(Path(argument))

    def _add_local_wheels(self, path: Path) -> None:
        """Add a wheel file, or the wheels in a directory. A wheel that is named twice is added once."""
        wheels, skipped = local_wheels(path, self.settings)
        if skipped:
            self.reports.append(Report(command="verify", skipped=skipped))
        for wheel in wheels:
            # resolve() raises on a loop of links.
            real_path = Path(os.path.realpath(wheel.parent), wheel.name)
            if real_path not in self._real_paths:
                self._real_paths.add(real_path)
                self.labels[wheel] = str(wheel)

    def _add_published_wheels(self, requirement: Requirement, index: Index) -> None:
        """Download and add a release's Linux wheels. Of its other wheels, record only the requirements."""
        found = find_release(requirement, with_arch_of_machine(self.settings), index)
        if found.newer_version:
            reason = f"{requirement.name} {found.newer_version} is newer, but has no such wheel"
            self.reports.append(
                Report(command="verify", skipped=(Skipped(check="archive-format", reason=reason),))
            )
        announce_download(found.glibc_wheels, index)
        for file in found.glibc_wheels:
            path = index.download(file)
            self.labels[path] = file.filename
            self._downloaded.add(path)
        for file in found.other_wheels:
            wheel = ReleaseWheel(
                path=file.filename,
                name=file.name,
                version=str(file.version),
                arches=(),
                is_pure=False,
                requires=frozenset(index.requires(file)),
                is_published=True,
            )
            self._release_wheels.append(wheel)

    def check_wheel(self, path: Path, label: str, session: Session) -> None:
        """Read one wheel, run every check on it, and keep what the checks of the whole release need."""
        inventory = read_wheel(path, jobs=self.settings.jobs)
        if self.settings.baseline:
            self._compared_wheels.append(ComparedWheel.of(inventory, label))
        self._release_wheels.append(ReleaseWheel.of(inventory, label, is_published=path in self._downloaded))

        local = [wheel for wheel in self.labels if wheel not in self._downloaded]
        session = session_for(inventory, self.settings, session).with_links(
            folders_of_required_wheels(inventory, local)
        )
        options = WheelOptions.of(self.settings)
        try:
            self.reports.append(with_wheel_label(wheel_report(inventory, options, session), label))
        except NetworkError:
            # The run fails, but what the wheel and the cache can tell is still worth reporting.
            partial = wheel_report(inventory, replace(options, load=False), session.cached_only())
            self.reports.append(with_wheel_label(partial, label))
            raise

    def check_against_baseline(self, index: Index) -> None:
        """Compare the wheels with --baseline, if it was given."""
        # After a failure, a wheel that could not be read would count as lost.
        has_failed = any(report.error for report in self.reports)
        if self._compared_wheels and not has_failed:
            self.reports.append(compare_with_baseline(self._compared_wheels, self.settings, index))

    def final_report(self) -> Report:
        """Merge all reports with the findings on the whole release, and apply --ignore and --strict."""
        release_report = Report(command="verify", findings=tuple(self._check_release()))
        report = merge_reports("verify", [*self.reports, release_report])
        return apply_ignore_and_strict(report, self.settings.ignore, self.settings.strict)

    def _check_release(self) -> Iterator[Finding]:
        """Run the checks that compare the wheels of a release with each other."""
        settings = self.settings
        wheels = self._release_wheels
        linux_first = sorted(wheels, key=lambda wheel: not wheel.arches)
        yield from release.check_same_requirements(linux_first)

        published = [wheel for wheel in wheels if wheel.is_published]
        asked = only_flags(with_arch_of_machine(settings)).arch
        yield from release.check_architectures(published, expected=asked or ARCHES, asked=asked)
        local = [wheel for wheel in wheels if not wheel.is_published]
        yield from release.check_architectures(local, expected=settings.arch, asked=only_flags(settings).arch)

        yield from release.check_has_linux_wheel(
            wheels, wants_binaries_checked=bool(settings.gpu or settings.load)
        )
        if not settings.gpu:  # with --gpu, each wheel has been checked for CUDA already
            yield from release.check_all_use_cuda(wheels)


def with_wheel_label(report: Report, label: str) -> Report:
    """Return a copy of a report on one wheel, in which the wheel is called `label`."""
    return replace(
        report,
        wheels=tuple(replace(wheel, path=label) for wheel in report.wheels),
        findings=tuple(replace(found, wheel=label) if found.wheel else found for found in report.findings),
        ignored=tuple(replace(found, wheel=label) if found.wheel else found for found in report.ignored),
        skipped=tuple(replace(skipped, wheel=label) for skipped in report.skipped),
    )
