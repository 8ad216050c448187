"""Run `repair`: analyse all the wheels, then write and verify each one, and only then move it to the output."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.target import is_for_one_python, platform_tags
from tms_wheelkit.analysis.wheel import analyse
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import atomic_write, check_output_folder, link_or_copy
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import parse_manylinux_tag
from tms_wheelkit.repair.draft import Draft, PlannedRequirements
from tms_wheelkit.repair.file_modes import refuse_defects_except_links, with_fixed_modes
from tms_wheelkit.repair.libraries import check_lib_dirs
from tms_wheelkit.repair.plan import (
    RepairPlan,
    finish_plan,
    plan_contents,
    plan_pure_wheel,
    repaired_file_name,
)
from tms_wheelkit.repair.python_tags import narrowed_tags
from tms_wheelkit.repair.release_requirements import WheelRequirements, merge_requirements
from tms_wheelkit.repair.shrink import shrink_libraries
from tms_wheelkit.report.model import Finding, Report, merge_reports
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.inputs import REJECTED, folders_of_required_wheels, session_for, wheels_for_argument
from tms_wheelkit.verify.report import wheel_report
from tms_wheelkit.verify.run import recording_failure, with_wheel_label
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import check_rewritable, rewrite_wheel


def repair_wheel(wheel: str | os.PathLike[str], settings: Settings | None = None) -> Report:
    """Make a wheel load from pip's NVIDIA packages, verify the result, and write it to the output directory."""
    return repair_wheels([Path(wheel)], settings or Settings())


def repair_wheels(named: Sequence[str | Path], settings: Settings) -> Report:
    """Repair the named wheels and return one report on all of them. A wheel that fails does not stop the rest."""
    reports: list[Report] = []
    with recording_failure(reports), open_session(settings) as session, cache.scratch("repair") as scratch:
        check_lib_dirs(settings.lib_dir)
        check_output_folder(settings.output_dir)
        found = [wheels_for_argument(name, settings, session.index) for name in named]
        wheels = list(dict.fromkeys(path for paths, _ in found for path in paths))
        reports += [Report(command="repair", skipped=skipped) for _, skipped in found if skipped]

        batch = RepairBatch(wheels, reports)
        options = WheelOptions.of(settings)
        for wheel in wheels:
            with recording_failure(reports):
                inventory = read_wheel(
                    wheel, jobs=options.jobs, hash_file=False, refuse=refuse_defects_except_links
                )
                wheel_session = session_for(inventory, settings, session)
                batch.add(inventory, options, wheel_session, settings.output_dir)
        batch.repair(settings, scratch)
    return merge_reports("repair", reports)


@dataclass(eq=False)
class WheelRepair:
    """One wheel of a batch, and how far its repair has come."""

    inventory: Inventory
    options: WheelOptions
    session: Session
    folder: Path  # the output directory
    draft: Draft | None  # None for a wheel without native code
    written: Inventory | None = None  # the repaired wheel in the scratch directory, once it is written
    is_delivered: bool = False  # the repaired wheel is in the output directory, or in rejected/


# Runs further checks on a repaired wheel, and returns the given report with their results added.
MoreChecks = Callable[[WheelRepair, Inventory, Report], Report]


class RepairBatch:
    """Repairs several wheels together. Wheels of one release that go to one directory get the same Requires-Dist."""

    def __init__(self, inputs: Sequence[Path], reports: list[Report]) -> None:
        """`inputs` are never overwritten. A report is appended to `reports` as each wheel is delivered or fails."""
        self._inputs = inputs
        self._reports = reports
        self._repairs: list[WheelRepair] = []
        self._releases: dict[object, list[WheelRequirements]] = {}
        self._source_by_destination: dict[Path, Path] = {}

    def add(self, inventory: Inventory, options: WheelOptions, session: Session, folder: Path) -> WheelRepair:
        """Add a wheel to the batch, and plan its contents and its requirements.

        If the wheel cannot be repaired, this raises before the wheel can affect the release's requirements.
        """
        built_for = options.python if options.is_build else ()
        tags = narrowed_tags(inventory, built_for)
        inventory = replace(with_fixed_modes(inventory), tags=tags)
        session = session.with_links(folders_of_required_wheels(inventory, self._inputs))
        wheel = analyse(inventory, options, session)
        _check_repairable(inventory, wheel.platform if wheel else None, options.plat)

        repair = WheelRepair(inventory, options, session, folder, draft=None)
        if wheel:
            repair.draft, requires = plan_contents(wheel)
            self._reserve(folder / repaired_file_name(repair.draft), inventory.path)
            own_requirements = WheelRequirements(
                platform=wheel.platform,
                has_one_python=is_for_one_python(inventory),
                original=frozenset(inventory.metadata.requires),
                requires=requires,
            )
            self._release_of(repair).append(own_requirements)
        else:
            self._reserve(folder / inventory.path.name, inventory.path)
        self._repairs.append(repair)
        return repair

    def repair(self, settings: Settings, scratch: Path, check_more: MoreChecks | None = None) -> None:
        """Write, verify and deliver each wheel of the batch. A wheel that fails does not stop the rest."""
        # Write all wheels before the slow checks start, so that an interrupted release still has one Requires-Dist.
        written = []
        for repair in self._repairs:
            with recording_failure(self._reports):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                plan = self._plan(repair, folder)
                progress.step(f"Repairing {repair.inventory.path.name}")
                path = folder / plan.file_name
                repair.written = rewrite_wheel(repair.inventory, plan.changes, path, jobs=repair.options.jobs)
                written.append((repair, plan, repair.written))

        for repair, plan, wheel in written:
            with recording_failure(self._reports):
                report = wheel_report(wheel, repair.options, repair.session)
                report = apply_ignore_and_strict(report, settings.ignore, settings.strict)
                if check_more:
                    report = check_more(repair, wheel, report)
                    report = apply_ignore_and_strict(report, settings.ignore, settings.strict)
                report = self._deliver(repair, plan, wheel.path, report, dry_run=settings.dry_run)
                self._reports.append(report)
                repair.is_delivered = True

    def _plan(self, repair: WheelRepair, scratch: Path) -> RepairPlan:
        """Return the complete plan for one wheel, with the requirements of its whole release."""
        inventory = repair.inventory
        release = self._release_of(repair)
        if repair.draft:
            plan = finish_plan(repair.draft, merge_requirements(release))
            return shrink_libraries(plan, inventory, repair.options, repair.session, scratch)
        # A pure-Python fallback wheel gets the release's requirements if it had the same ones before.
        if any(wheel.original == frozenset(inventory.metadata.requires) for wheel in release):
            return plan_pure_wheel(inventory, merge_requirements(release))
        return plan_pure_wheel(inventory, PlannedRequirements.of(inventory))

    def _deliver(
        self, repair: WheelRepair, plan: RepairPlan, written: Path, report: Report, *, dry_run: bool
    ) -> Report:
        """Put a repaired wheel in the output directory, or in rejected/ if it failed. Return its final report."""
        passed_path = repair.folder / written.name
        rejected_path = repair.folder / REJECTED / written.name
        destination = passed_path if report.ok else rejected_path
        other_path = rejected_path if report.ok else passed_path
        self._reserve(destination, repair.inventory.path)
        if other_path.is_file():
            finding = older_wheel_finding(other_path, destination, new_is_rejected=other_path == passed_path)
            report = replace(report, findings=(*report.findings, finding))

        summary = replace(report.wheels[0], changes=plan.described, requires=plan.requires)
        if dry_run:
            summary = replace(summary, sha256=None, size=None)  # no file will have this hash and size
        else:
            # Debug files go beside their wheel, so that a rejected wheel's do not replace those of one that passed.
            files = {**plan.debug_files, Path(written.name): written}
            for relative_path, source in files.items():
                with atomic_write(destination.parent / relative_path) as temporary:
                    # Not moved, because the clean-up after Ctrl-C must find it.
                    link_or_copy(source, temporary)
        return with_wheel_label(replace(report, wheels=(summary,)), str(destination))

    def _release_of(self, repair: WheelRepair) -> list[WheelRequirements]:
        """Return the list of requirements for each wheel with the same name, version and output directory."""
        key = (repair.inventory.name, repair.inventory.version, repair.folder)
        return self._releases.setdefault(key, [])

    def _reserve(self, destination: Path, source: Path) -> None:
        """Reserve an output path for the wheel `source`. Raise SettingsError if it cannot or must not be written."""
        fix = "choose another --output-dir"
        if destination.is_dir():
            raise SettingsError(f"cannot write {destination}: a directory has that name", fix=fix)
        for parent in destination.parents:
            if parent.is_file():
                raise SettingsError(f"cannot write {destination}: {parent} is not a directory", fix=fix)
        if destination.exists():
            for wheel in self._inputs:
                if wheel.exists() and destination.samefile(wheel):
                    raise SettingsError(f"the result would overwrite the input {destination}", fix=fix)
        first_source = self._source_by_destination.setdefault(destination.absolute(), source)
        if first_source != source:
            raise SettingsError(
                f"{first_source} and {source} would both become {destination}",
                fix="repair them in separate calls, each with its own --output-dir",
            )


def older_wheel_finding(older: Path, new: Path, *, new_is_rejected: bool) -> Finding:
    """Return the finding that an earlier run left a wheel of the same name, which could be taken for the new one.

    It is a warning if the older wheel is in the output directory and the new one in rejected/, and else a note.
    """
    return Finding(
        check="release-inconsistent",
        severity="warning" if new_is_rejected else "note",
        wheel=str(new),
        subject=str(older),
        message=f"an older wheel of this name is still at {older}",
        fix="delete it, unless you mean to ship the older one" if new_is_rejected else "you can delete it",
    )


def _check_repairable(inventory: Inventory, platform: Platform | None, plat: str | None) -> None:
    """Raise an error if the wheel is damaged, is for an unsupported system, or does not match --plat."""
    path = inventory.path
    check_rewritable(inventory)
    if not platform and platform_tags(inventory) != ["any"]:
        raise InputError(
            f"{path} is not a wheel for aarch64 or x86_64 with glibc", fix="leave it out of the call"
        )
    requested = parse_manylinux_tag(plat or "")
    if platform and requested and requested[1] not in ("", platform.arch):
        raise SettingsError(f"--plat {plat} is not for {path}", fix="leave the architecture out of the tag")
