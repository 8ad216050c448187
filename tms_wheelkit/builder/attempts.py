"""The attempts at one job, on either backend: make a fresh copy, run the build, and learn from its failure."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.builder import build_hints, plan
from tms_wheelkit.builder.compile.objects import ObjectsDirectory
from tms_wheelkit.builder.compile.records import CompileOutcomes, CompileTally, read_outcomes, record_compiles
from tms_wheelkit.builder.diagnose.log import add_missing_to_hints, build_error, lacked_emulator
from tms_wheelkit.builder.inputs import (
    Backend,
    BuildAttempt,
    BuildInputs,
    ProjectBuildFailed,
    RequirementBuilder,
    StubPlan,
)
from tms_wheelkit.builder.job import Job, RawWheel, create_log
from tms_wheelkit.builder.source.copy import (
    ProjectSource,
    file_hashes,
    lib_dirs_within,
    make_private_copy,
    source_date,
    source_sha256,
)
from tms_wheelkit.builder.source.nvidia_packages import packages_in_source
from tms_wheelkit.errors import BuildError
from tms_wheelkit.platforms import PythonVersion
from tms_wheelkit.report.remedies import AddFlags
from tms_wheelkit.report.text import join_names
from tms_wheelkit.scan.cuda_source import find_cuda_file, source_files
from tms_wheelkit.settings.keys import Settings, with_values

_TRANSLATE_X86 = "--translate-x86"


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """What all jobs of one source share."""

    source: ProjectSource
    backends: Mapping[Job, Backend]  # in the order of the jobs; each sees its own job's indexes
    settings: Settings
    work: Path  # the directory in which each attempt gets its own
    objects: ObjectsDirectory | None
    tally: CompileTally
    build_requirement: RequirementBuilder
    start_load: Callable[[BuildInputs, str], None]  # starts the early load, given the build's torch version

    def pythons_after(self, job: Job) -> tuple[PythonVersion, ...]:
        """Return the Pythons of the later jobs that differ from this one only in their Python."""
        jobs = list(self.backends)
        later_jobs = jobs[jobs.index(job) + 1 :]
        return tuple(later.python for later in later_jobs if replace(later, python=job.python) == job)


class JobAttempts:
    """The attempts at one job. Each gets a fresh copy of the source, and all that the earlier ones found out."""

    latest: BuildAttempt  # set by the first `run`

    def __init__(self, context: BuildContext, inputs: BuildInputs) -> None:
        """Copy and scan the source, and load the hints that earlier builds of the same inputs saved."""
        self.inputs = inputs
        self.outcomes = CompileOutcomes()  # what the compilers did in the latest attempt
        self.fix_for_no_cuda = ""  # shown if the wheel turns out to have no CUDA
        self._context = context
        self._backend = context.backends[inputs.job]
        source, settings = context.source, context.settings

        # The first attempt's copy is made now, so that the source can be read as the build will see it.
        folder, copy = self._fresh_copy()
        self._unused_copy: tuple[Path, Path] | None = (folder, copy)
        hashes = file_hashes(copy)
        self._source_sha256 = source_sha256(source, hashes)
        self._date = source_date(source, copy) if inputs.date is None else inputs.date
        self._cuda_packages = packages_in_source(source_files(copy), inputs.job)
        self.cuda_file = find_cuda_file(copy)
        self._patches = tuple((patch.path.name, patch.sha256) for patch in source.patches)

        options = (type(self._backend).__name__, settings.image, settings.conda_packages, inputs.identity)
        self._hints_file = build_hints.hints_file(copy, hashes, (*options, *self._patches))
        self.hints = build_hints.load(self._hints_file)
        self._wheel_id = f"{self._source_sha256} {plan.local_label(inputs.job, settings)}"
        # A wheel that is the same as last time is not loaded again, and a shard makes no wheel.
        self._needs_load = not settings.shard and self.hints.last_built != self._wheel_id

    def with_inputs(self, inputs: BuildInputs) -> "JobAttempts":
        """Start a separate series of attempts at the same job, with other inputs."""
        return JobAttempts(self._context, inputs)

    def run(self, stub_plan: StubPlan | None = None) -> RawWheel:
        """Run the build once in a fresh copy, and return its wheel.

        Raise ProjectBuildFailed if it fails, writes to a file of the cache, or may have lacked the emulator.
        With a `stub_plan`, some or all object files are empty stubs, so the wheel is of no use.
        """
        self.latest = self._new_attempt(stub_plan)
        try:
            with record_compiles(self.latest):
                wheel = self._backend.build(self.latest)
        finally:
            self._read_outcomes()
        if self.outcomes.overwritten or lacked_emulator(self.latest, in_container=self._backend.in_container):
            raise ProjectBuildFailed
        if not stub_plan:
            self.hints.last_built = self._wheel_id
        build_hints.save(self._hints_file, self.hints)
        return self._with_source_details(wheel)

    def _new_attempt(self, stub_plan: StubPlan | None) -> BuildAttempt:
        """Return the next attempt, in a copy that no build has run in. The last attempt's directory is removed."""
        context, inputs = self._context, self.inputs
        if self._unused_copy:
            folder, copy = self._unused_copy
            self._unused_copy = None
        else:
            cache.remove_from_scratch(self.latest.folder)
            folder, copy = self._fresh_copy()
        return BuildAttempt(
            inputs=replace(inputs, project=inputs.project.with_undeclared(self.hints.imports)),
            project_copy=copy,
            folder=folder,
            log=create_log("build", context.source.folder.name, inputs.job),
            date=self._date,
            cuda_packages=frozenset({*self._cuda_packages, *self.hints.cuda_packages}),
            hints=self.hints,
            build_requirement=context.build_requirement,
            lib_dirs=tuple(lib_dirs_within(context.source, context.settings, copy).values()),
            keep_build=context.settings.keep_build,
            objects=context.objects.storage if context.objects else None,
            stub_plan=stub_plan,
            next_pythons=() if stub_plan else context.pythons_after(inputs.job),
            on_torch_cached=self._start_load_once,
        )

    @property
    def reached_cuda(self) -> bool:
        """Whether the latest trial build called nvcc or, if the source has no kernels, linked a CUDA library."""
        has_kernels = (self.cuda_file or "").endswith(".cu")
        return bool(self.outcomes.nvcc or (self.outcomes.links_cuda and not has_kernels))

    def remember_switches(self, switches: Sequence[str]) -> None:
        """Save the options that make the build compile CUDA, so that the next build need not search for them."""
        self.hints.switches = list(switches)
        build_hints.save(self._hints_file, self.hints)

    def remove_folder(self) -> None:
        """Remove the directory that these attempts still have on disk."""
        folder = self._unused_copy[0] if self._unused_copy else self.latest.folder
        cache.remove_from_scratch(folder)

    def prepare_retry(self) -> bool:
        """Give the next attempt what the latest one lacked, and return whether there was anything to give."""
        if self.outcomes.nvcc:  # a survey stopped at nvcc on purpose
            return False
        added = add_missing_to_hints(self.latest, in_container=self._backend.in_container)
        if not added and self._should_translate_x86():
            switches = (*self.inputs.switches, _TRANSLATE_X86)
            self.inputs = replace(self.inputs, translate_x86=True, switches=switches)
            added = _TRANSLATE_X86
        if added:
            progress.step(f"Building again, with {added}; the last attempt's log is {self.latest.log}")
        return bool(added)

    def _should_translate_x86(self) -> bool:
        """Return whether to add --translate-x86 without being asked.

        That is done only for a fetched source, because the user cannot edit it as they could a local one.
        """
        if self.inputs.job.arch != "aarch64" or not self._context.source.fetched:
            return False
        return self.error().remedy == AddFlags((_TRANSLATE_X86,))

    def error(self) -> BuildError:
        """Return the error that explains why the latest attempt failed."""
        return build_error(
            self.latest.job,
            self.latest.log,
            copy=self.latest.project_copy,
            source=self._context.source,
            settings=with_values(self._context.settings, translate_x86=self.inputs.translate_x86),
            in_container=self._backend.in_container,
        )

    def _start_load_once(self, torch: str) -> None:
        """Start importing torch in the background for the wheel's load test, in the first attempt without stubs."""
        if self._needs_load and not self.latest.stub_plan:
            self._needs_load = False
            self._context.start_load(self.inputs, torch)

    def _read_outcomes(self) -> None:
        """Read and count what the compilers did in the latest attempt, and tell the user of anything unusual."""
        self.outcomes = read_outcomes(self.latest)
        self._context.tally.add((self._context.source.folder, self.inputs.job), self.outcomes)
        if self.outcomes.killed:
            names = [Path(source).name for source in self.outcomes.killed]
            progress.step(f"Killed for memory, and started again alone: {join_names(names)}")
        if self.outcomes.native and not self.inputs.cpu:
            progress.step(
                "Left -march=native out, since the wheel must run on other CPUs than this machine's"
            )

    def _with_source_details(self, wheel: RawWheel) -> RawWheel:
        """Return the backend's wheel, completed with what is known about its source and the added switches."""
        source, settings = self._context.source, self._context.settings
        in_copy = lib_dirs_within(source, settings, self.latest.project_copy)
        lib_dirs = [in_copy.get(folder, folder) for folder in settings.lib_dir]
        # A directory that the build did not create is no reason to lose the wheel: repair names what is missing.
        lib_dirs = [folder for folder in lib_dirs if folder.is_dir()]
        return replace(
            wheel,
            lib_dirs=(*lib_dirs, *wheel.lib_dirs),
            source_sha256=self._source_sha256,
            commit=source.commit,
            patches=self._patches,
            date=self._date,
            undeclared=self.latest.inputs.project.undeclared_except(self.inputs.build_requires),
            cuda_file=self.cuda_file,
            switches=self.inputs.switches,
            fix_for_no_cuda=self.fix_for_no_cuda,
        )

    def _fresh_copy(self) -> tuple[Path, Path]:
        """Create a directory for one attempt, and return it with the private copy of the project inside it."""
        context = self._context
        folder = Path(tempfile.mkdtemp(prefix="", dir=context.work))
        return folder, make_private_copy(context.source, self.inputs.job, context.settings, folder)
