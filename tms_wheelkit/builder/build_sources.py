"""The steps of a build: fetch and check every source, and then compile each and finish its wheels."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tms_wheelkit import cache, progress, urls
from tms_wheelkit.builder import plan
from tms_wheelkit.builder.attempts import BuildContext
from tms_wheelkit.builder.build_jobs import build_jobs, compile_shard
from tms_wheelkit.builder.compile.objects import ObjectsDirectory, check_objects_folder
from tms_wheelkit.builder.compile.records import CompileTally
from tms_wheelkit.builder.early_load import start_early_load
from tms_wheelkit.builder.finish import finish
from tms_wheelkit.builder.inputs import ENTER_SCRIPT, Backend, BuildInputs, uses_compile_cache
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.requirements import NoFittingTorch, with_torch_remedy
from tms_wheelkit.builder.source.copy import ProjectSource, lib_dirs_within
from tms_wheelkit.builder.source.fetch import SourceArgument
from tms_wheelkit.builder.source.read import read_source
from tms_wheelkit.builder.time_limit import TimeIsUp, time_limit
from tms_wheelkit.builder.toolchain.backend import ToolchainBackend
from tms_wheelkit.errors import (
    BuildError,
    InputError,
    Interrupted,
    SettingsError,
    TimeLimitError,
    WheelkitError,
)
from tms_wheelkit.failures import as_wheelkit_error
from tms_wheelkit.files import check_output_folder
from tms_wheelkit.repair.libraries import check_lib_dirs
from tms_wheelkit.report.model import CompileCounts, Report, Skipped, error_with_message, merge_reports
from tms_wheelkit.report.text import counted
from tms_wheelkit.runtime.python import check_interpreter
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings, with_values
from tms_wheelkit.verify.run import recording_failure

# The settings that the build of a build requirement inherits. They describe the target and this machine,
# and not the project that needs it.
_SETTINGS_FOR_REQUIREMENTS = (
    "gpu",
    "cpu",
    "env",
    "conda_packages",
    "translate_x86",
    "jobs",
    "recipes",
    "no_recipe",
    "offline",
)


def build_sources(
    sources: Sequence[SourceArgument | ProjectSource], settings: Settings, session: Session | None = None
) -> Report:
    """Fetch and check all sources, and then build each. One that fails does not stop the others.

    Ctrl-C and the time limit stop them all, and become the report's `error` like any failure.
    """
    build = _SourcesBuild(list(dict.fromkeys(sources)), settings)
    try:
        with cache.in_use(), ExitStack() as cleanup, time_limit(settings.time_limit):
            build.run(cleanup, session)
    except (Exception, KeyboardInterrupt) as raised:
        build.reports.append(Report(command="build", error=build.explain(raised)))
    return replace(merge_reports("build", build.reports), compiles=build.tally.total)


@dataclass(frozen=True, kw_only=True)
class _PreparedSource:
    """A source that has passed every check that can be made without compiling."""

    source: ProjectSource
    settings: Settings  # the user's, the project's and the recipe's together
    recipe_name: str | None
    session: Session
    inputs: Sequence[BuildInputs]  # one for each job
    backends: Mapping[Job, Backend]
    left_out: Sequence[str]  # a sentence on each job that is not built because no index has its torch

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        """The report's entries for the jobs that are left out."""
        return tuple(Skipped(check="dependency-unavailable", reason=reason) for reason in self.left_out)


class _SourcesBuild:
    """One run of `build`. Its results are attributes, so that they can be reported after an interruption."""

    def __init__(self, sources: Sequence[SourceArgument | ProjectSource], settings: Settings) -> None:
        self.reports: list[Report] = []
        self.tally = CompileTally()
        self._sources = sources
        self._settings = settings
        self._has_several_sources = len(sources) > 1
        self._is_interrupted = False
        self._requirements_being_built: list[str] = []

    def run(self, cleanup: ExitStack, session: Session | None) -> None:
        """Prepare every source first, so that all mistakes show before a long compile. Then build each."""
        ready = []
        for argument in self._sources:
            with self._recording_failure(argument):
                ready.append((argument, _prepare(argument, self._settings, cleanup, session)))
        for argument, prepared in ready:
            with self._recording_failure(argument):
                if prepared.settings.dry_run:
                    self.reports.append(_dry_run_report(prepared, with_name=self._has_several_sources))
                elif not self._is_interrupted:
                    self.reports.append(self._build(prepared, self._finished_wheels()))

    def _build(self, prepared: _PreparedSource, earlier_wheels: Sequence[Path]) -> Report:
        """Compile all jobs of one source, and then repair, verify and deliver their wheels."""
        source, settings, session = prepared.source, prepared.settings, prepared.session
        for reason in prepared.left_out:
            progress.step(reason)
        if prepared.recipe_name:
            progress.step(f"Using the recipe for {prepared.recipe_name}")

        work_folder = _kept_folder() if settings.keep_build else cache.scratch("build", is_large=True)
        with work_folder as work, ExitStack() as early_loads:

            def start_load(inputs: BuildInputs, torch: str) -> None:
                """Start importing torch in the background, so that the wheel's load test is quicker."""
                if not settings.requirement:  # a set is loaded as a whole, once it is complete
                    early_loads.enter_context(start_early_load(inputs, torch, session))

            context = BuildContext(
                source=source,
                backends=prepared.backends,
                settings=settings,
                work=work,
                objects=ObjectsDirectory.load(settings.objects, work / "objects")
                if settings.objects
                else None,
                tally=self.tally,
                build_requirement=partial(self._requirement_wheel, prepared, work),
                start_load=start_load,
            )
            if settings.shard:
                compile_shard(context, prepared.inputs, settings.shard)
                progress.step(
                    f"Shard {settings.shard} is in {settings.objects}. A build without --shard makes the wheel"
                )
                return Report(command="build", skipped=prepared.skipped)
            compiled = build_jobs(context, prepared.inputs)
            report = finish(
                compiled, source, settings, session, work, earlier_wheels=earlier_wheels, explain=self.explain
            )

        patches = tuple(patch.path.name for patch in source.patches)
        wheels = tuple(
            replace(wheel, recipe=prepared.recipe_name, patches=patches) for wheel in report.wheels
        )
        return replace(report, wheels=wheels, skipped=(*prepared.skipped, *report.skipped))

    def _requirement_wheel(
        self, needed_by: _PreparedSource, work: Path, argument: SourceArgument, job: Job, session: Session
    ) -> Path:
        """Return a wheel of a build requirement that has only a source. It is built once in a run for each job."""
        label = urls.redacted(argument if isinstance(argument, str) else Path(argument).name)
        if label in self._requirements_being_built:
            raise InputError(
                f"{label} needs itself in order to build", fix="name a wheel of it with --find-links"
            )

        def build() -> Path:
            """Build the requirement as a project of its own, and return its wheel."""
            progress.step(f"Building the build requirement {label}")
            settings = _requirement_settings(needed_by.settings, job, output=Path(tempfile.mkdtemp(dir=work)))
            self._requirements_being_built.append(label)
            with ExitStack() as cleanup:
                cleanup.callback(self._requirements_being_built.pop)
                report = self._build(_prepare(argument, settings, cleanup, session), earlier_wheels=[])
            if report.error:
                raise _requirement_error(label, report.error)
            # Even a rejected wheel is used: it is not shipped, and pip would not have checked it.
            return Path(report.wheels[0].path)

        key = ("requirement", os.fspath(argument), job, session.index.sources.only_versions)
        return needed_by.session.once(key, build)

    def explain(self, raised: BaseException) -> WheelkitError:
        """Return the error for the exception that ended a build. After Ctrl-C or the time limit, no more start."""
        self._is_interrupted = isinstance(raised, KeyboardInterrupt)
        if isinstance(raised, TimeIsUp):
            return _time_limit_error(self._settings, self.tally.total)
        if self._is_interrupted and self._finished_wheels():
            fix = "the wheels listed are finished, so run the command again for the other sources"
            return Interrupted("interrupted", fix=fix)
        return as_wheelkit_error(raised)

    def _finished_wheels(self) -> list[Path]:
        """Return the wheels of the sources that are done."""
        return [Path(wheel.path) for report in self.reports for wheel in report.wheels]

    @contextmanager
    def _recording_failure(self, argument: SourceArgument | ProjectSource) -> Iterator[None]:
        """Turn a source's failure into a report.

        With several sources, the error names its source and is shown at once, because the others may take hours.
        """
        first_new = len(self.reports)
        with recording_failure(self.reports):
            yield
        if not self._has_several_sources or self._is_interrupted:
            return
        for position, report in enumerate(self.reports[first_new:], first_new):
            if report.error:
                error = error_with_message(
                    report.error, f"{argument}: {report.error.message}", report.error.fix
                )
                self.reports[position] = replace(report, error=error)
                progress.step(f"Giving up on {error.message.splitlines()[0]}")


def _prepare(
    argument: SourceArgument | ProjectSource, given: Settings, cleanup: ExitStack, session: Session | None
) -> _PreparedSource:
    """Fetch and read a source, list its jobs, and refuse now whatever would fail after an hour of compiling."""
    source, project, settings, recipe = read_source(argument, given, cleanup)
    jobs = plan.plan_jobs(settings)
    backend_name = plan.choose_backend(settings)
    if recipe:
        settings = recipe.as_defaults(settings, in_container=backend_name == "container")
        project = recipe.apply_to_project(project)
    # --before-build, or the project's own steps in a container, may install their own version of what setup.py
    # imports. There a package is added only after an attempt has failed without it.
    if backend_name == "toolchain" and not settings.before_build:
        project = project.with_undeclared(project.setup_imports)
    plan.check_requires_python(project.requires_python, jobs)
    _check_folders(source, settings)

    if not session:
        project_folder = None if source.is_temporary else source.folder
        session = cleanup.enter_context(open_session(settings, project_folder))
    jobs, left_out = plan.drop_jobs_without_torch(jobs, settings, session, project.torch_bounds)
    all_inputs = [BuildInputs.for_job(job, project, settings) for job in jobs]
    backends = {
        job: _make_backend(backend_name, session.for_target(job.placeholders), settings) for job in jobs
    }
    for inputs in all_inputs:
        _check_job(inputs, backends[inputs.job], settings, session)

    return _PreparedSource(
        source=source,
        settings=settings,
        recipe_name=recipe.name if recipe else None,
        session=session,
        inputs=all_inputs,
        backends=backends,
        left_out=left_out,
    )


def _check_folders(source: ProjectSource, settings: Settings) -> None:
    """Check the directories of --lib-dir, --output-dir and --objects."""
    # A --lib-dir inside the project need not exist yet, because the build may create it.
    inside = lib_dirs_within(source, settings, source.folder)
    check_lib_dirs(tuple(folder for folder in settings.lib_dir if folder not in inside))
    plan.check_shard_has_objects(settings)
    if not settings.shard:
        check_output_folder(settings.output_dir)
    if settings.objects:
        if not uses_compile_cache(settings.env):
            raise SettingsError("--objects needs the compile cache", fix="unset CCACHE_DISABLE")
        check_objects_folder(settings.objects, source.folder, dry_run=settings.dry_run)


def _make_backend(name: plan.BackendName, session: Session, settings: Settings) -> Backend:
    """Return a new container backend or toolchain backend, as `name` says."""
    if name == "container":
        # Imported here, because it would slow down every build on the toolchain backend.
        from tms_wheelkit.builder.container.backend import ContainerBackend

        return ContainerBackend(session, settings)
    return ToolchainBackend(session, settings.conda_packages)


def _check_job(inputs: BuildInputs, backend: Backend, settings: Settings, session: Session) -> None:
    """Check that a job's Python exists, and that its backend can build it."""
    job = inputs.job
    # An image brings its own Python, but the test command runs outside the container.
    if not backend.in_container or settings.test_command:
        check_interpreter(job.arch, job.python, session)
    try:
        backend.check(inputs, dry_run=settings.dry_run)
    except NoFittingTorch as error:
        index = session.for_target(job.placeholders).index
        raise with_torch_remedy(error, job, inputs.project.torch_bounds, index) from None


def _dry_run_report(prepared: _PreparedSource, *, with_name: bool) -> Report:
    """Return the report of --dry-run, which has a line for each job."""
    source, settings = prepared.source, prepared.settings
    prefix = f"{source} for " if with_name or source.fetched else ""
    suffix = "".join(f", patched with {patch.path.name}" for patch in source.patches)
    if settings.shard:
        suffix += f", but only shard {settings.shard}, into {settings.objects}"
    if prepared.recipe_name:
        suffix += f", with the recipe for {prepared.recipe_name}"
    lines = tuple(prefix + plan.describe_job(inputs.job, settings) + suffix for inputs in prepared.inputs)
    return Report(command="build", plan=lines, skipped=prepared.skipped)


@contextmanager
def _kept_folder() -> Iterator[Path]:
    """Create a build directory that stays until `cache clean`, and print its path however the build ends."""
    folder = Path(tempfile.mkdtemp(prefix="build-", dir=cache.section("kept")))
    try:
        yield folder
    finally:
        progress.step(f"The build is kept in {folder}")
        for script in sorted(folder.glob(f"*/{ENTER_SCRIPT}")):
            progress.step(f"For a shell with its compilers and Python, run {shlex.quote(str(script))}")


def _requirement_settings(settings: Settings, job: Job, output: Path) -> Settings:
    """Return the settings with which a build requirement is built for this job."""
    inherited = {name: getattr(settings, name) for name in _SETTINGS_FOR_REQUIREMENTS}
    return with_values(
        Settings(), **inherited, arch=(job.arch,), cuda=(job.cuda,), python=(job.python,), output_dir=output
    )


def _requirement_error(label: str, error: WheelkitError) -> WheelkitError:
    """Return a build requirement's error, reworded as an error of the build that needs it."""
    fix = error.fix
    if isinstance(error, BuildError):
        # The flags that the fix names would not reach the requirement's build from this command.
        fix = f"build that by itself, and name its output directory with --find-links. For that build: {fix}"
    return error_with_message(error, f"the build requirement {label}: {error.message}", fix)


def _time_limit_error(settings: Settings, compiles: CompileCounts | None) -> TimeLimitError:
    """Return the error for a build that ran out of time, which says whether running it again would get further."""
    message = "stopped at the time limit"
    if not compiles:
        return TimeLimitError(message, fix="allow more time")
    if not compiles.run:
        return TimeLimitError(f"{message}, with no new file compiled", fix="allow more time")
    where = f"with --objects {settings.objects}" if settings.objects else "with the same cache"
    return TimeLimitError(
        f"{message}, after compiling {counted(compiles.run, 'file')}",
        fix=f"run the command again {where}, and it goes on from there",
    )
