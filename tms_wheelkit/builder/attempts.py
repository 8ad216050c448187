"""For each job a fresh copy, an attempt, a diagnosis, and again: the steps that both backends share."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import ZipFile

from packaging.version import Version

from tms_wheelkit import progress
from tms_wheelkit.analysis.requirements import name_of
from tms_wheelkit.analysis.target import host_elves
from tms_wheelkit.builder import build_hints, plan
from tms_wheelkit.builder.finish import Built, keep_unfinished
from tms_wheelkit.builder.gpu_switches import first_kernel_file
from tms_wheelkit.builder.inputs import Attempt, Backend, BuildInputs, StepFailed
from tms_wheelkit.builder.job import Job, RawWheel, new_log
from tms_wheelkit.builder.nvidia_packages import packages_in_source, source_files
from tms_wheelkit.builder.source import (
    Source,
    contents_of,
    lib_dirs_within,
    private_copy,
    source_date,
    source_sha256,
)
from tms_wheelkit.cuda.torch import TORCH, torch_abi
from tms_wheelkit.errors import BuildError, WheelkitError, from_os_error
from tms_wheelkit.files import remove_tree
from tms_wheelkit.settings.keys import Settings, changed
from tms_wheelkit.wheel.read import read_wheel

_MODULE_ABI = re.compile(r"\.cpython-(\d+t?)-[^/]*\.so$")


@dataclass(frozen=True)
class Builder:
    source: Source
    backends: Mapping[Job, Backend]  # each with its own indexes
    settings: Settings
    work: Path

    def build_until_failure(self, wanted: Sequence[BuildInputs]) -> tuple[list[Built], WheelkitError | None]:
        built: list[Built] = []
        for number, inputs in enumerate(wanted, 1):
            job = inputs.job
            if earlier := next((done for done in built if _serves(done, job)), None):
                progress.step(f"No build is needed for {job}: {earlier.wheel.path.name} serves it")
                continue
            progress.step(
                f"Building for {job}" + (f" ({number} of {len(wanted)})" if len(wanted) > 1 else "")
            )
            try:
                new = Built((job,), self._build(inputs))
                self._check_own_name(new, built)
                built.append(new)
            except (WheelkitError, OSError) as error:
                if not built:
                    raise
                progress.step("That build failed, so the wheels built so far are the last")
                return built, error if isinstance(error, WheelkitError) else from_os_error(error)
            except BaseException as raised:
                keep_unfinished(built, self.settings, raised)
                raise
        return built, None

    def _check_own_name(self, new: Built, built: Sequence[Built]) -> None:
        """A project's tags are known only once it is built, so this collision cannot be refused sooner."""
        name = new.wheel.path.name
        for done in built:
            if replace(done.job, python=new.job.python) == new.job and done.wheel.path.name == name:
                apart = self.settings.output_dir / new.job.python.abi_tag
                kept = keep_unfinished([new], changed(self.settings, output_dir=apart))
                raise BuildError(
                    f"Python {done.job.python} and {new.job.python} both gave {name}",
                    fix=f"tag each wheel for the Python that its modules need, or name one --python; {kept}",
                )

    def _build(self, inputs: BuildInputs) -> RawWheel:
        """The steps of one job, on either backend."""
        job, settings, backend = inputs.job, self.settings, self.backends[inputs.job]
        folder, copy = self._fresh_copy(job)
        contents = contents_of(copy)
        digest, date = source_sha256(self.source, contents), inputs.date
        date = source_date(self.source, copy) if date is None else date
        files = list(source_files(copy))
        packages, kernel_file = packages_in_source(files, job), first_kernel_file(files, copy)
        given = (type(backend).__name__, settings.image, settings.conda_packages, inputs.identity)
        patches = tuple((patch.path.name, patch.sha256) for patch in self.source.patches)
        hints_file = build_hints.hints_file(copy, contents, (*given, *patches))
        hints = build_hints.load(hints_file)
        while True:
            project = inputs.project.with_undeclared(hints.imports)
            attempt = Attempt(
                inputs=replace(inputs, project=project),
                source=copy,
                folder=folder,
                log=new_log("build", self.source.folder.name, job),
                date=date,
                cuda_packages=frozenset({*packages, *hints.cuda_packages}),
                hints=hints,
                is_kept=settings.keep_build,
            )
            try:
                wheel = backend.build(attempt)
                break
            except StepFailed:
                from tms_wheelkit.builder import diagnose

                added = diagnose.cure_or_raise(attempt, backend)
            progress.step(f"Building again, with {added}; the failed attempt's log is {attempt.log}")
            remove_tree(folder)
            folder, copy = self._fresh_copy(job)
        build_hints.save(hints_file, hints)
        moved = lib_dirs_within(self.source, settings, copy)
        # A folder that the build did not make either is no reason to lose the wheel: repair names what it lacks.
        lib_dirs = filter(Path.is_dir, (moved.get(each, each) for each in settings.lib_dir))
        return replace(
            wheel,
            lib_dirs=(*lib_dirs, *wheel.lib_dirs),
            source_sha256=digest,
            commit=self.source.commit,
            patches=patches,
            date=date,
            undeclared=project.supplied(inputs.build_requires),
            kernel_file=kernel_file,
            project_folder=project.folder,
        )

    def _fresh_copy(self, job: Job) -> tuple[Path, Path]:
        folder = Path(tempfile.mkdtemp(prefix="", dir=self.work))
        return folder, private_copy(self.source, job, self.settings, folder)


def _serves(done: Built, job: Job) -> bool:
    """An abi3 or py3-none wheel serves other Pythons, and one without binaries other processors too."""
    wheel = done.wheel.path
    if done.job.cuda != job.cuda or not plan.serves(wheel.name, job.python):
        return False
    with ZipFile(wheel) as archive:
        abis = {found[1] for name in archive.namelist() if (found := _MODULE_ABI.search(name))}
    if abis and job.python.abi_tag.removeprefix("cp") not in abis:
        return False
    if done.job.torch != job.torch and not _serves_later_torch(done, job):
        return False
    if done.job.arch == job.arch:
        return True
    return wheel.stem.endswith("-any") and not any(member.elf for member in read_wheel(wheel).members)


def _serves_later_torch(done: Built, job: Job) -> bool:
    """It does if it keeps to torch's stable ABI, and its author's requirement admits that torch."""
    if not done.job.torch or not job.torch or Version(done.job.torch) > Version(job.torch):
        return False
    inventory = read_wheel(done.wheel.path, hash_file=False)
    bounds = (each.specifier for each in inventory.metadata.requires if name_of(each) == TORCH)
    is_stable = torch_abi(elf for _, elf in host_elves(inventory)) == "stable"
    return is_stable and all(bound.contains(job.torch) for bound in bounds)
