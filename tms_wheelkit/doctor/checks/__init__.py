"""Each check is a function from the machine's facts to its problems."""

from tms_wheelkit.doctor.checks import building, packages, running
from tms_wheelkit.doctor.machine import Machine
from tms_wheelkit.report.model import Finding, Report
from tms_wheelkit.report.triage import triage

_CHECKS = (
    building.cuda_missing,
    building.cuda_incomplete,
    building.cuda_mixed,
    building.compiler,
    building.container_engine,
    running.driver,
    running.driver_too_old,
    running.gpu_unsupported,
    running.driver_stub,
    running.page_size,
    packages.mixed_majors,
    packages.placeholders,
    packages.damaged,
    packages.shadowed,
    packages.torch_mismatch,
)


def judge(machine: Machine) -> Report:
    findings: tuple[Finding, ...] = tuple(finding for check in _CHECKS for finding in check(machine))
    return triage(Report(command="doctor", findings=findings), ignore=(), strict=False)
