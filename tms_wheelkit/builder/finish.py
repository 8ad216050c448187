"""Take the backends' raw wheels to the output directory: stamp, merge, repair, verify, load, test and deliver."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from packaging.version import Version

from tms_wheelkit import progress
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.builder import plan
from tms_wheelkit.builder.job import CompiledWheel, Job, RawWheel
from tms_wheelkit.builder.requirements import choose_torch
from tms_wheelkit.builder.source.copy import ProjectSource
from tms_wheelkit.builder.time_limit import uninterrupted
from tms_wheelkit.builder.unfinished import UnfinishedWheel, save_unfinished
from tms_wheelkit.builder.user_tests import with_test_results
from tms_wheelkit.cuda.torch import TORCH, is_torch_library, torch_specifier
from tms_wheelkit.errors import BuildError, Interrupted, WheelkitError
from tms_wheelkit.failures import as_wheelkit_error
from tms_wheelkit.index.model import Platform
from tms_wheelkit.platforms import promised_glibc
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.merge import merge_wheels
from tms_wheelkit.repair.run import RepairBatch, WheelRepair
from tms_wheelkit.report.model import Finding, Report, Skipped, merge_reports
from tms_wheelkit.report.text import join_names
from tms_wheelkit.report.triage import apply_ignore_and_strict
from tms_wheelkit.session import Session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.verify.inputs import folders_of_required_wheels
from tms_wheelkit.verify.real_load import load_for_real
from tms_wheelkit.verify.run import recording_failure
from tms_wheelkit.wheel.inventory import Inventory, WheelChanges
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.read import read_wheel
from tms_wheelkit.wheel.rewrite import rewrite_wheel


def finish(
    compiled: Iterable[CompiledWheel],
    source: ProjectSource,
    settings: Settings,
    session: Session,
    work: Path,
    *,
    earlier_wheels: Sequence[Path] = (),
    explain: Callable[[BaseException], WheelkitError] = as_wheelkit_error,
) -> Report:
    """Collect the wheels as they are compiled, and then finish them. However this ends, no wheel is lost.

    Iterating `compiled` runs the builds. Any failure becomes the report's `error`, through `explain` if it is
    unexpected. `earlier_wheels`, of the call's other sources, may meet requirements and are never overwritten.
    """
    finisher = _Finisher(settings, work)
    try:
        with recording_failure(finisher.reports):
            for job, raw in compiled:
                finisher.add(job, raw)
        finisher.deliver(source, session, earlier_wheels)
    except (Exception, KeyboardInterrupt) as raised:
        finisher.reports.append(Report(command="build", error=explain(raised)))

    advice = finisher.save_undelivered()
    report = merge_reports("build", finisher.reports)
    if report.error and advice:
        # After Ctrl-C the usual fix is to run the command again, which is not how to finish a compiled wheel.
        if report.error.fix and not isinstance(report.error, Interrupted):
            advice = f"{report.error.fix}; {advice}"
        report.error.fix = advice
    return report


class _Finisher:
    """Stamps, merges, repairs and checks one source's compiled wheels, and tracks those not yet delivered."""

    def __init__(self, settings: Settings, work: Path) -> None:
        self.undelivered: list[UnfinishedWheel] = []
        self.reports: list[Report] = []
        self._settings = settings
        self._work = work

    def add(self, job: Job, raw: RawWheel) -> None:
        """Take a job's wheel. If it is an earlier job's, note that it must work for this one too."""
        for wheel in self.undelivered:
            if wheel.raw is raw:
                wheel.covered += (job,)
                return
        self.undelivered.append(UnfinishedWheel((job,), raw))

    def deliver(self, source: ProjectSource, session: Session, earlier_wheels: Sequence[Path]) -> None:
        """Stamp and merge the wheels, and hand them to repair, which checks each and puts it in its directory."""
        settings = self._settings
        batch = RepairBatch(earlier_wheels, self.reports)
        wheel_of: dict[WheelRepair, UnfinishedWheel] = {}

        def add_build_checks(repair: WheelRepair, repaired: Inventory, report: Report) -> Report:
            """Add to a wheel's report the build's advice, loads for the other jobs it serves, and --test-command."""
            wheel = wheel_of[repair]
            report = _with_build_advice(report, wheel.raw)
            links = folders_of_required_wheels(repaired, earlier_wheels)
            sessions = dict.fromkeys(wheel.jobs, repair.session)
            for job in wheel.covered:
                sessions[job] = _session_for_wheel(wheel, repaired, job, session).with_links(links)
                report = _with_load_results(report, repaired, job, repair.options, sessions[job])
            if settings.test_command:
                report = with_test_results(report, repaired, sessions, source, settings)
            summary = replace(report.wheels[0], torch=wheel.raw.torch, switches=wheel.raw.switches)
            return replace(report, wheels=(summary,))

        for wheel in self._merge(self._stamp()):
            with recording_failure(self.reports):
                assert wheel.inventory
                options = _repair_options(wheel, settings)
                wheel_session = _session_for_wheel(wheel, wheel.inventory, wheel.jobs[0], session)
                repair = batch.add(wheel.inventory, options, wheel_session, wheel.output_folder(settings))
                wheel_of[repair] = wheel
        try:
            batch.repair(settings, self._work, add_build_checks)
        finally:
            for repair, wheel in wheel_of.items():
                wheel.inventory = repair.written or wheel.inventory
                if repair.is_delivered:
                    self.undelivered.remove(wheel)

    def save_undelivered(self) -> str:
        """Put the wheels that were not delivered in rejected/, and return the advice on how to finish them."""
        if not self.undelivered:
            return ""
        with uninterrupted():
            reports = list(self.reports)
            # The user's `repair` can neither stamp nor merge, so try both once more, and report no new failure.
            with suppress(Exception):
                self._merge(self._stamp())
            saved, advice = save_unfinished(self.undelivered, self._settings)
            self.reports = [*reports, saved]
        return advice

    def _stamp(self) -> list[UnfinishedWheel]:
        """Write provenance and the local label into each wheel that lacks them. Return the wheels that have them."""
        settings = self._settings
        for wheel in self.undelivered:
            if not wheel.inventory:
                job = wheel.jobs[0]
                with recording_failure(self.reports):
                    label = plan.local_label(job, settings)
                    wheel.inventory = stamp_wheel(
                        wheel.raw, job, self._scratch(), label=label, jobs=settings.jobs
                    )
        return [wheel for wheel in self.undelivered if wheel.inventory]

    def _merge(self, wheels: list[UnfinishedWheel]) -> list[UnfinishedWheel]:
        """Merge the wheels that differ only in CUDA, for --merge-cuda. Those that do not fit together stay apart."""
        if not plan.merges_cuda_versions(self._settings):
            return wheels
        groups: dict[object, list[UnfinishedWheel]] = {}
        for wheel in wheels:
            job = wheel.jobs[0]
            groups.setdefault((job.arch, job.python, job.torch), []).append(wheel)
        results = []
        for group in groups.values():
            with recording_failure(self.reports):
                try:
                    results.append(self._merge_group(group))
                except BuildError as error:
                    results += group
                    note = f"the unmerged wheels go to subdirectories of {self._settings.output_dir}"
                    raise BuildError(error.message, fix=f"{error.fix}; {note}") from None
        return results

    def _merge_group(self, group: Sequence[UnfinishedWheel]) -> UnfinishedWheel:
        """Merge one target's wheels for all CUDA versions into one, which replaces them among the undelivered."""
        settings = self._settings
        name = group[0].raw.path.name
        if len(group) < len(settings.cuda):
            raise BuildError(
                f"cannot merge {name}: not every CUDA version gave such a wheel",
                fix="give the wheels the same Python and ABI tags for every CUDA version",
            )
        progress.step(f"Merging the builds of {name}")
        by_major = {wheel.jobs[0].cuda.major: wheel.inventory for wheel in group if wheel.inventory}
        result = merge_wheels(by_major, self._scratch(), jobs=settings.jobs)
        merged_wheel = UnfinishedWheel(
            jobs=tuple(wheel.jobs[0] for wheel in group),
            raw=_combine_build_facts([wheel.raw for wheel in group]),
            inventory=result.inventory,
            covered=tuple(chain.from_iterable(wheel.covered for wheel in group)),
        )
        others = [wheel for wheel in self.undelivered if wheel not in group]
        self.undelivered = [*others, merged_wheel]
        notes = tuple(_merged_member_note(member, major, name) for member, major in result.picked.items())
        self.reports.append(
            apply_ignore_and_strict(Report(command="build", findings=notes), settings.ignore, settings.strict)
        )
        return merged_wheel

    def _scratch(self) -> Path:
        """Create and return an empty directory inside the build's working directory."""
        return Path(tempfile.mkdtemp(dir=self._work))


def stamp_wheel(
    raw: RawWheel, job: Job, folder: Path, *, label: str | None = None, jobs: int | None = None
) -> Inventory:
    """Write a raw wheel into `folder` with its provenance and its local label, and return the new inventory.

    The result does not depend on the clock, the umask or the backend's order of files. It also records what it
    was built against, so that any later repair gives the same result.
    """
    inventory = read_wheel(raw.path, jobs=jobs, hash_file=False)
    provenance = sbom.Provenance(
        target={"arch": job.arch, "cuda": str(job.cuda), "python": str(job.python)},
        source_sha256=raw.source_sha256,
        commit=raw.commit,
        patches=raw.patches,
        gpus=[str(gpu) for gpu in raw.gpus],
        tools=raw.tools,
        built_against=raw.built_against,
    )
    version = plan.with_local_label(inventory.version, label or "")
    written = sbom.with_builds(inventory, version, [provenance.formula()])
    file_name = raw.path.name
    renamed = {}
    if version != inventory.version:
        metadata = MetadataFields(inventory.metadata.raw)
        metadata.edit("Version", lambda _: str(version))
        written[f"{inventory.dist_info}/METADATA"] = bytes(metadata)
        names = [member.name for member in inventory.members] + list(written)
        renamed = _renames_for_version(names, inventory.dist_info, version)
        project, _, tags = file_name.split("-", 2)
        file_name = f"{project}-{version}-{tags}"
    changes = WheelChanges(write=written, rename=renamed, sort=True, date=raw.date)
    return rewrite_wheel(inventory, changes, folder / file_name, jobs=jobs)


def _renames_for_version(names: Iterable[str], dist_info: str, version: Version) -> dict[str, str]:
    """Return the new name of each member in the .dist-info and .data directories, whose names hold the version."""
    old_stem = dist_info.removesuffix(".dist-info")
    new_stem = f"{old_stem.rpartition('-')[0]}-{version}"
    prefixes = (f"{old_stem}.dist-info/", f"{old_stem}.data/")
    return {name: new_stem + name.removeprefix(old_stem) for name in names if name.startswith(prefixes)}


def _combine_build_facts(raws: Sequence[RawWheel]) -> RawWheel:
    """Return the facts of a merged wheel: the first build's, with all builds' lists, and the newest policy."""
    gpus = chain.from_iterable(raw.gpus for raw in raws)
    lib_dirs = chain.from_iterable(raw.lib_dirs for raw in raws)
    compilers = chain.from_iterable(raw.other_compilers for raw in raws)
    policies = [raw.plat for raw in raws if raw.plat]
    newest_policy = None
    if len(policies) == len(raws):
        newest_policy = max(policies, key=lambda policy: promised_glibc([policy]) or ())
    return replace(
        raws[0],
        gpus=tuple(dict.fromkeys(gpus)),
        lib_dirs=tuple(dict.fromkeys(lib_dirs)),
        other_compilers=tuple(dict.fromkeys(compilers)),
        plat=newest_policy,
    )


def _merged_member_note(member: str, major: int, wheel_name: str) -> Finding:
    """Return the note on a member that differs between the merged builds, of which one copy was taken."""
    return Finding(
        check="merged-member",
        severity="note",
        file=member,
        subject=wheel_name,
        message=f"differs between the builds but does not use CUDA, so CUDA {major}'s copy was taken",
        fix="if the difference matters, put the CUDA major in the file's name",
    )


def _session_for_wheel(wheel: UnfinishedWheel, inventory: Inventory, job: Job, session: Session) -> Session:
    """Return the session in which to check a wheel for a job. If it links torch, that sees only the job's torch.

    Otherwise a newer patch release, or a torch for another CUDA, could be chosen to meet its requirement.
    """
    session = session.for_target(job.placeholders)
    if job.torch and job.torch != wheel.jobs[0].torch and len(wheel.jobs) == 1:
        file = choose_torch(torch_specifier(job.torch), job, Platform(job.arch, job.python), session.index)
        return session.with_only_version(TORCH, file.version)
    links_torch = any(any(map(is_torch_library, elf.needed)) for _, elf in host_binaries(inventory))
    if wheel.raw.torch and links_torch and len(wheel.jobs) == 1:
        return session.with_only_version(TORCH, Version(wheel.raw.torch))
    return session


def _repair_options(wheel: UnfinishedWheel, settings: Settings) -> WheelOptions:
    """Return the options with which a built wheel is repaired and verified."""
    return replace(
        WheelOptions.of(settings),
        arch=(wheel.jobs[0].arch,),
        cuda=tuple(job.cuda for job in wheel.jobs),
        python=(wheel.jobs[0].python,),
        gpu=wheel.raw.gpus,
        keep_gpu=(),  # --gpu has chosen the GPUs already
        gpu_is_default=not settings.gpu,
        is_build=True,
        cuda_file=wheel.raw.cuda_file,
        lib_dir=wheel.raw.lib_dirs,
        plat=settings.plat or wheel.raw.plat,
        load=not settings.requirement,  # a set is loaded as a whole, with its own versions
    )


def _with_build_advice(report: Report, wheel: RawWheel) -> Report:
    """Return the report with what only the build knows: why it has no CUDA, what was added, and what compiled it."""
    findings = []
    for finding in report.findings:
        if finding.check == "no-gpu-code" and finding.severity == "error" and wheel.fix_for_no_cuda:
            finding = replace(finding, fix=wheel.fix_for_no_cuda)
        findings.append(finding)
    if wheel.undeclared:
        findings.append(
            Finding(
                check="undeclared-import",
                severity="note",
                wheel=report.wheels[0].path,
                message=f"the build got {join_names(wheel.undeclared, 10)}, which it needs without declaring",
                fix="add them to requires in [build-system], or choose versions with --build-requires",
            )
        )
    if "--translate-x86" in wheel.switches:
        findings.append(
            Finding(
                check="x86-translated",
                severity="warning",
                wheel=report.wheels[0].path,
                message="its x86 code was translated so that it would build, and some results can differ from x86's",
                fix="test its results on the target, and then pass --translate-x86 to accept the translation",
            )
        )
    skipped = list(report.skipped)
    for compiler in wheel.other_compilers:
        reason = f"it has code from `{compiler}`, whose flags the build cannot see, so it may need this machine's CPU"
        skipped.append(Skipped(check="platform-tag", wheel=report.wheels[0].path, reason=reason))
    return replace(report, findings=tuple(findings), skipped=tuple(skipped))


def _with_load_results(
    report: Report, wheel: Inventory, job: Job, options: WheelOptions, session: Session
) -> Report:
    """Load-test a wheel for a job that it was not built for, and return the report with any new findings."""
    progress.step(f"Trying the wheel for {job}")
    options = replace(options, arch=(job.arch,), python=(job.python,))
    result = load_for_real(WheelAnalysis(wheel, Platform(job.arch, job.python), options, session))
    findings, skipped = list(report.findings), list(report.skipped)
    for outcome in result.outcomes:
        outcome = replace(outcome, wheel=str(wheel.path))
        if outcome in (*report.findings, *report.ignored, *report.skipped):
            continue
        if isinstance(outcome, Finding):
            findings.append(replace(outcome, message=f"for {job}: {outcome.message}"))
        else:
            skipped.append(replace(outcome, reason=f"for {job}: {outcome.reason}"))
    return replace(report, findings=tuple(findings), skipped=tuple(skipped))
