"""Compile the jobs of one source in turn, and skip each job that an earlier wheel already covers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from tms_wheelkit import progress
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.builder import cuda_switch, plan
from tms_wheelkit.builder.attempts import BuildContext, JobAttempts
from tms_wheelkit.builder.compile import shards
from tms_wheelkit.builder.compile.records import check_has_no_stub
from tms_wheelkit.builder.inputs import BuildInputs, ProjectBuildFailed
from tms_wheelkit.builder.job import CompiledWheel, Job, RawWheel
from tms_wheelkit.builder.time_limit import uninterrupted
from tms_wheelkit.cuda.torch import allows_torch_version, torch_abi
from tms_wheelkit.errors import ToolError, WheelkitError
from tms_wheelkit.repair.python_tags import narrowed_tags
from tms_wheelkit.settings.values import Shard
from tms_wheelkit.wheel.inventory import Inventory
from tms_wheelkit.wheel.read import read_wheel


def build_jobs(context: BuildContext, all_inputs: Sequence[BuildInputs]) -> Iterator[CompiledWheel]:
    """Yield each job with its wheel, which may be an earlier job's. The first job that fails raises its error."""
    compiled: list[CompiledWheel] = []
    for number, inputs in enumerate(all_inputs, 1):
        job = inputs.job
        covering = next((earlier for earlier in compiled if _covers(earlier, job)), None)
        if covering:
            progress.step(f"No build is needed for {job}: {covering.wheel.path.name} covers it")
            yield CompiledWheel(job, covering.wheel)
            continue
        _announce(job, number, len(all_inputs))
        try:
            new = CompiledWheel(job, _build_job(context, inputs))
        except (WheelkitError, OSError):
            if compiled:
                progress.step("That build failed, so the wheels built so far are the last")
            raise
        compiled.append(new)
        yield new


def compile_shard(context: BuildContext, all_inputs: Sequence[BuildInputs], shard: Shard) -> None:
    """Compile one shard's files of every job into --objects. No wheel is made."""
    for number, inputs in enumerate(all_inputs, 1):
        _announce(inputs.job, number, len(all_inputs))
        with _saving_objects(context):
            shards.compile_shard_files(_start_attempts(context, inputs), shard)


def _build_job(context: BuildContext, inputs: BuildInputs) -> RawWheel:
    """Run a job's build, and run it again for as long as each failure shows something that can be added."""
    attempts = _start_attempts(context, inputs)
    with _saving_objects(context):
        while True:
            try:
                wheel = attempts.run()
                check_has_no_stub(wheel.path)
                return wheel
            except ProjectBuildFailed:
                if not attempts.prepare_retry():
                    raise attempts.error() from None


def _start_attempts(context: BuildContext, inputs: BuildInputs) -> JobAttempts:
    """Return a job's `JobAttempts`, with the options that make the project compile its CUDA from source."""
    inherits_env = not context.backends[inputs.job].in_container
    attempts = JobAttempts(context, cuda_switch.force_build_from_source(inputs, inherits_env=inherits_env))
    if not attempts.cuda_file or "no-gpu-code" in context.settings.ignore:
        return attempts
    return cuda_switch.turn_cuda_on(attempts, inherits_env=inherits_env)


@contextmanager
def _saving_objects(context: BuildContext) -> Iterator[None]:
    """Save the compiled files to --objects, however the job ends.

    If they cannot be saved, only a shard fails, because it has no other result.
    """
    try:
        yield
    finally:
        try:
            with uninterrupted():
                if context.objects:
                    context.objects.save()
        except ToolError as error:
            if context.settings.shard:
                raise
            progress.step(f"Not all objects are saved: {error}")


def _announce(job: Job, number: int, count: int) -> None:
    """Tell the user which job is starting."""
    position = f" ({number} of {count})" if count > 1 else ""
    progress.step(f"Building for {job}{position}")


def _covers(earlier: CompiledWheel, job: Job) -> bool:
    """Return whether an earlier job's wheel serves this job too.

    An abi3 or py3-none wheel covers other Pythons, and one without binaries covers other architectures too.
    """
    path = earlier.wheel.path
    _, _, _, tags = parse_wheel_filename(path.name)
    if earlier.job.cuda != job.cuda or not plan.tags_cover_python(tags, job.python):
        return False
    # The file name's tags may promise more than the binaries allow.
    inventory = read_wheel(path, hash_file=False)
    if not plan.tags_cover_python(narrowed_tags(inventory, [earlier.job.python]), job.python):
        return False
    if earlier.job.torch != job.torch and not _covers_later_torch(earlier, inventory, job):
        return False
    if earlier.job.arch == job.arch:
        return True
    return path.stem.endswith("-any") and not any(member.elf for member in inventory.members)


def _covers_later_torch(earlier: CompiledWheel, inventory: Inventory, job: Job) -> bool:
    """Return whether a wheel uses only torch's stable ABI, and its requirements allow the job's later torch."""
    if not earlier.job.torch or not job.torch or Version(earlier.job.torch) > Version(job.torch):
        return False
    is_stable = torch_abi(elf for _, elf in host_binaries(inventory)) == "stable"
    return is_stable and allows_torch_version(inventory.metadata.requires, job.torch)
