"""Write a diagnosis as text, Markdown or JSON. `data/doctor.schema.json` describes the JSON."""

import shlex
from collections import Counter
from typing import Any

from tms_wheelkit.doctor.machine import InstalledDriver, MachineFacts
from tms_wheelkit.doctor.python_environment import PythonEnvironment, PythonPackage
from tms_wheelkit.report import render
from tms_wheelkit.report.model import Report
from tms_wheelkit.report.text import counted, escape_control_characters, join_names, verdict
from tms_wheelkit.version import __version__

DOCTOR_FORMAT = 1


def render_text(machine: MachineFacts, report: Report, paint: render.Paint) -> str:
    """Return a machine's facts and findings as text for a terminal."""
    lines = []
    for label, facts in _describe(machine).items():
        for fact in facts:
            lines.append(f"{paint(label.ljust(9), 'dim')} {escape_control_characters(fact)}")
            label = ""
    if packages := _listed_packages(machine.python):
        command = shlex.join(["tms-wheelkit", "verify", "--venv", str(packages[0].dist_info.parent)])
        lines += [
            "",
            f"For an ImportError, or to check each package's binaries: {escape_control_characters(command)}",
        ]
    return "\n".join([*lines, "", render.render_text(report, paint)])


def render_markdown(machine: MachineFacts, report: Report) -> str:
    """Return a machine's facts and findings as two Markdown tables."""
    facts = [[label, "\n".join(lines)] for label, lines in _describe(machine).items()]
    findings = [
        [finding.severity, finding.check, finding.message, finding.fix] for finding in report.findings
    ]
    parts = [
        f"## tms-wheelkit doctor: {verdict(report)}",
        render.markdown_table(["Part", "Found"], facts),
        render.markdown_table(["Severity", "Check", "Problem", "Fix"], findings),
    ]
    return "\n\n".join(part for part in parts if part)


def _describe(machine: MachineFacts) -> dict[str, list[str]]:
    """Return the lines that describe each part of a machine, by the part's label."""
    host, driver = machine.host, machine.driver
    driver_line = driver.version or "none"
    if driver.cuda:
        driver_line += f", runs CUDA up to {driver.cuda}"
    engines = [
        f"{name} {'is not usable' if trouble else 'answers'}" for name, trouble in machine.engines.items()
    ]
    return {
        "system": [f"{machine.system} on {host.arch}, {host.page_size >> 10} KiB pages"],
        "CUDA": _describe_toolkits(machine) or ["none"],
        "compiler": _describe_compilers(machine) or ["none"],
        "driver": [driver_line],
        "GPU": _describe_gpus(driver) or ["none"],
        "engine": engines or ["none"],
        "Python": _describe_python(machine.python),
    }


def _describe_toolkits(machine: MachineFacts) -> list[str]:
    """Return a line for each toolkit, and another if it lacks files."""
    lines = []
    for toolkit in machine.toolkits:
        how = f"a build picks it, by {machine.picked_by}" if toolkit is machine.picked else toolkit.found_by
        lines.append(
            f"{toolkit.version or 'unknown version'} at {toolkit.home} ({toolkit.layout} layout; {how})"
        )
        if toolkit.missing:
            lines.append(f"  a build would miss {join_names([file.name for file in toolkit.missing], 6)}")
    return lines


def _describe_compilers(machine: MachineFacts) -> list[str]:
    """Return a line for the C++ compiler, and one for nvcc's host compiler if that is another version."""
    lines = []
    if machine.compiler:
        lines.append(f"{machine.compiler} ({machine.compiler.path})")
    if machine.nvcc_compiler and str(machine.nvcc_compiler) != str(machine.compiler):
        lines.append(f"for nvcc: {machine.nvcc_compiler} ({machine.nvcc_compiler.path})")
    return lines


def _describe_gpus(driver: InstalledDriver) -> list[str]:
    """Return a line for each model of GPU, with how many there are."""
    counts = Counter(f"{gpu.name} (sm_{gpu.sm})" if gpu.sm else gpu.name for gpu in driver.gpus)
    return [f"{count} x {name}" if count > 1 else name for name, count in counts.items()]


def _describe_python(python: PythonEnvironment) -> list[str]:
    """Return lines for the interpreter, for torch, and for the number of packages for each CUDA."""
    lines = [f"{python.version} at {python.executable} ({python.found_by})"]
    if python.torch_cuda:
        lines.append(f"{python.torch} for CUDA {python.torch_cuda}")
    elif python.torch:
        lines.append(f"{python.torch} without CUDA")
    majors = Counter(package.cuda_major for package in python.cuda_packages if package.cuda_major)
    lines += [f"{counted(count, 'package')} for CUDA {major}" for major, count in sorted(majors.items())]
    return lines


def _listed_packages(python: PythonEnvironment) -> list[PythonPackage]:
    """Return the CUDA packages, followed by torch if it is installed."""
    return [*python.cuda_packages, python.torch] if python.torch else python.cuda_packages


def _str_or_none(value: object) -> str | None:
    return None if value is None else str(value)


def to_dict(machine: MachineFacts, report: Report) -> dict[str, Any]:
    """Return a machine's facts and findings as the data of `--format json`."""
    driver, python = machine.driver, machine.python
    compiler = None
    if found := machine.compiler:
        compiler = {"path": str(found.path), "family": found.family, "version": found.version}
    return {
        "format": DOCTOR_FORMAT,
        "tool_version": __version__,
        "command": "doctor",
        "ok": report.ok,
        "arch": machine.host.arch,
        "page_size": machine.host.page_size,
        "glibc": machine.glibc,
        "toolkits": [
            {
                "home": str(toolkit.home),
                "version": _str_or_none(toolkit.version),
                "layout": toolkit.layout,
                "picked": toolkit is machine.picked,
                "nvcc": _str_or_none(toolkit.nvcc),
                "missing": [file.name for file in toolkit.missing],
            }
            for toolkit in machine.toolkits
        ],
        "compiler": compiler,
        "driver": {"version": driver.version, "cuda": _str_or_none(driver.cuda)} if driver.version else None,
        "gpus": [{"name": gpu.name, "code": f"sm_{gpu.sm}" if gpu.sm else None} for gpu in driver.gpus],
        "engines": {name: trouble is None for name, trouble in machine.engines.items()},
        "python": {
            "executable": str(python.executable),
            "version": python.version,
            "packages": {package.name: package.version for package in _listed_packages(python)},
        },
        "libraries": None if machine.libraries is None else sorted(machine.libraries),
        "findings": [
            {
                "check": finding.check,
                "severity": finding.severity,
                "subject": finding.subject,
                "message": finding.message,
                "fix": finding.fix,
            }
            for finding in report.findings
        ],
    }
