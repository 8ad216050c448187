"""Verify wheels as one release."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.analysis.cuda_use import holds_cuda
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.target import arch_of, host_elves, platform_tags
from tms_wheelkit.errors import InputError, NetworkError, WheelkitError, from_os_error
from tms_wheelkit.index.client import Index
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.report.model import Report, Skipped, merged
from tms_wheelkit.report.triage import triage
from tms_wheelkit.report.words import counted
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.checks import release
from tms_wheelkit.verify.checks.release import Sibling
from tms_wheelkit.verify.inputs import is_release, published, session_for, sibling_folders, wheels_in
from tms_wheelkit.verify.report import wheel_report
from tms_wheelkit.wheel.read import read_wheel

Named = str | os.PathLike[str]


def verify_wheels(wheels: Named | Iterable[Named], settings: Settings | None = None) -> Report:
    """Say whether wheels will install, load and run on their target.

    Each item is a wheel, a folder of wheels, or `name==version`. One that cannot be read sets the report's
    `error`, and the others are still checked.
    """
    arguments = [wheels] if isinstance(wheels, str | os.PathLike) else list(wheels)
    run = _Run(settings or Settings())
    with noting_failure(run.reports), open_session(run.settings) as session:
        if not arguments:
            raise InputError("no wheel was named", fix="name a wheel, a folder of wheels, or name==version")
        for argument in arguments:
            with noting_failure(run.reports):
                run.gather(argument if isinstance(argument, str) else Path(argument), session.index)
        for path, label in run.labels.items():
            with noting_failure(run.reports):
                run.check(path, label, session)
    return run.report()


@contextmanager
def noting_failure(reports: list[Report]) -> Iterator[None]:
    """Turn a failure into a report of its own, so that the other wheels of the call are still handled."""
    try:
        yield
    except (WheelkitError, OSError) as error:
        reports.append(
            Report(command="", error=from_os_error(error) if isinstance(error, OSError) else error)
        )


class _Run:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.labels: dict[Path, str] = {}  # what the report calls each wheel
        self._first_name: dict[Path, Path] = {}
        self.reports: list[Report] = []
        self.siblings: list[Sibling] = []
        self.published: set[Path] = set()

    def gather(self, argument: str | Path, index: Index) -> None:
        if not is_release(argument):
            for wheel in wheels_in(Path(argument)):
                if self._first_name.setdefault(wheel.parent.resolve() / wheel.name, wheel) is wheel:
                    self.labels[wheel] = str(wheel)
            return
        found = published(str(argument), index)
        for file in found.ours:
            self.labels[path := index.download(file)] = file.filename
            self.published.add(path)
        for file in found.others:
            requires = frozenset(index.requires(file))
            self.siblings.append(
                Sibling(file.filename, file.name, str(file.version), None, False, requires, True)
            )
        if found.others:
            reason = f"only Requires-Dist was read of {counted(len(found.others), 'wheel')} for other systems"
            self.reports.append(
                Report(command="verify", skipped=(Skipped(check="archive-format", reason=reason),))
            )

    def check(self, path: Path, label: str, session: Session) -> None:
        inventory = read_wheel(path, jobs=self.settings.jobs)
        is_pure, requires = platform_tags(inventory) == ["any"], frozenset(inventory.metadata.requires)
        self.siblings.append(
            Sibling(
                label,
                inventory.name,
                str(inventory.version),
                arch_of(inventory),
                is_pure,
                requires,
                path in self.published,
                holds_cuda(inventory) if arch_of(inventory) and any(host_elves(inventory)) else None,
            )
        )
        local = [wheel for wheel in self.labels if wheel not in self.published]
        session = session_for(inventory, self.settings, session).with_links(sibling_folders(inventory, local))
        options = WheelOptions.of(self.settings)
        try:
            self.reports.append(relabelled(wheel_report(inventory, options, session), label))
        except NetworkError:
            # The run fails, but what the wheel and the cache can tell is still worth having.
            partial = wheel_report(inventory, replace(options, load=False), session.cached_only())
            self.reports.append(relabelled(partial, label))
            raise

    def report(self) -> Report:
        across = [
            *release.inconsistent(sorted(self.siblings, key=lambda wheel: wheel.arch is None)),
            *release.incomplete([wheel for wheel in self.siblings if wheel.is_published], ARCHES),
            *release.incomplete(
                [wheel for wheel in self.siblings if not wheel.is_published], self.settings.arch
            ),
        ]
        if not self.settings.gpu:  # or else each wheel has had its own verdict
            across += release.without_cuda(self.siblings)
        whole = merged("verify", [*self.reports, Report(command="verify", findings=tuple(across))])
        return triage(whole, self.settings.ignore, self.settings.strict)


def relabelled(report: Report, label: str) -> Report:
    """A report on one wheel, with another name for it."""
    return replace(
        report,
        wheels=tuple(replace(wheel, path=label) for wheel in report.wheels),
        findings=tuple(replace(found, wheel=found.wheel and label) for found in report.findings),
        ignored=tuple(replace(found, wheel=found.wheel and label) for found in report.ignored),
        skipped=tuple(replace(skipped, wheel=label) for skipped in report.skipped),
    )
