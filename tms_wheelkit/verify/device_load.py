"""For --load on a machine with a GPU: have NVIDIA's driver load the wheel's device code."""

from dataclasses import dataclass, field, replace

from tms_wheelkit import cache, progress
from tms_wheelkit.analysis.device_code import fatbins_by_file, oldest_build_cuda
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.coverage import runs_on
from tms_wheelkit.cuda.fatbin import containers_in_file
from tms_wheelkit.cuda.gpus import current_sm_number
from tms_wheelkit.errors import ToolError
from tms_wheelkit.report.causes import LacksGpuCode
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.runtime.device import LocalGpu, load_fatbins, local_gpus
from tms_wheelkit.verify.findings import CheckOutcome, finding
from tms_wheelkit.wheel.inventory import WheelMember
from tms_wheelkit.wheel.read import extract_member

_NO_CODE = "CUDA_ERROR_NO_BINARY_FOR_GPU"
_OLD_DRIVER = "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
# These errors are about the code. Any other is about this machine, such as a GPU whose memory is full.
_REFUSALS = (
    _NO_CODE,
    _OLD_DRIVER,
    "CUDA_ERROR_INVALID_PTX",
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_INVALID_SOURCE",
)


@dataclass
class DeviceLoad:
    """The result of handing a wheel's device code to this machine's GPUs."""

    gpus: list[str] = field(default_factory=list)  # the GPUs that loaded all the code which they would use
    # Each (file, sm) on which the driver gave a clear answer. The answer replaces that of the static check.
    answered: set[tuple[str, int]] = field(default_factory=set)
    outcomes: list[CheckOutcome] = field(default_factory=list)


def load_device_code(wheel: WheelAnalysis) -> DeviceLoad:
    """Load the wheel's device code on each GPU of this machine, and report what the driver refuses."""
    result = DeviceLoad()
    fatbins = fatbins_by_file(wheel.inventory)
    if not fatbins:
        return result
    members = [member for member in wheel.inventory.members if member.name in fatbins]
    for device in local_gpus(wheel.session):
        if wheel.options.is_build and _refusal_severity(wheel, device) != "error":
            continue  # the build was for other GPUs
        progress.step(f"Loading the device code of {wheel.inventory.name} on this machine's {device.name}")
        problems = []
        for member in members:
            problem = _load_member(wheel, member, device, result.answered)
            if problem:
                problems.append(problem)
        result.outcomes += problems
        if not problems:
            result.gpus.append(f"{device.name} (sm_{device.sm})")
    return result


def _refusal_severity(wheel: WheelAnalysis, device: LocalGpu) -> Severity:
    """Return how severe it is that this GPU's driver refuses device code, which depends on whether --gpu names it."""
    if not wheel.options.gpu:
        return "warning"
    is_named = any(current_sm_number(gpu.sm) == device.sm for gpu in wheel.options.gpu)
    return "error" if is_named else "note"


def _load_member(
    wheel: WheelAnalysis, member: WheelMember, device: LocalGpu, answered: set[tuple[str, int]]
) -> CheckOutcome | None:
    """Have the driver load one file's fatbins on a GPU, and return the first problem, or None.

    Add the file's name and the GPU's sm number to `answered` if the result shows whether the code loads there.
    """
    with cache.scratch("device") as folder:
        file = folder / "member"
        extract_member(wheel.inventory, member, file)
        # Relocatable code loads only once it is linked, and then as part of another fatbin.
        containers = [each for each in containers_in_file(file) if each.fatbin and each.role != "relocatable"]
        try:
            errors = load_fatbins(device, file, [(each.offset, each.size) for each in containers])
        except ToolError as failure:
            return Skipped(check="load-failed", reason=f"{device.name} could not be used: {failure.message}")
    if containers and not any(errors):
        answered.add((member.name, device.sm))

    toolkit = oldest_build_cuda(wheel.inventory)
    lacks_code = member.name in wheel.device_libraries.coverage(device.sm).lacking
    for container, error in zip(containers, errors, strict=True):
        is_for_this_gpu = any(runs_on(code, device.sm, toolkit) for code in container.fatbin)
        if not error or not (is_for_this_gpu or lacks_code):
            continue  # it loaded, or it is code for other GPUs, among which the wheel chooses
        is_loose = container.role == "loose"
        # The package may link loose code before loading it, so only a lack of code for the GPU is a sure fault.
        if error not in _REFUSALS or (is_loose and error != _NO_CODE):
            return Skipped(
                check="load-failed", reason=f"{member.name} was not loaded on {device.name}: {error}"
            )

        refusal = _refusal_finding(wheel, member, device, error, lacks_code=lacks_code)
        if is_loose and not is_for_this_gpu:
            return replace(refusal, severity="note")  # the package may never load this code
        if error != _OLD_DRIVER:  # an old driver says nothing about the file's other fatbins
            answered.add((member.name, device.sm))
        return refusal
    return None


def _refusal_finding(
    wheel: WheelAnalysis, member: WheelMember, device: LocalGpu, error: str, *, lacks_code: bool
) -> Finding:
    """Create the finding for device code that the driver refuses to load."""
    severity = _refusal_severity(wheel, device)
    if error == _OLD_DRIVER and wheel.options.driver_cuda:
        severity = "note"  # the users' driver was named, and another check covers it
    message = f"has kernels that this machine's {device.name} refuses to load ({error})"
    built_for = (
        join_names(wheel.device_libraries.unsupported_targets(member.name, device.sm), 10)
        if lacks_code
        else ""
    )
    if built_for:
        message += f": they are built for {built_for}"
    return finding(
        severity,
        "ptx-too-new" if error == _OLD_DRIVER else "gpu-unsupported",
        member.name,
        message,
        subject=f"sm_{device.sm}",
        fix=f"build it with --gpu sm_{device.sm}, or name the GPUs that it is for with --gpu",
        cause=LacksGpuCode(device.sm),
    )
