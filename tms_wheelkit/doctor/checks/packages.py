"""NVIDIA's packages in the Python environment."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.doctor import cures
from tms_wheelkit.doctor.checks.building import toolkit_cure
from tms_wheelkit.doctor.cures import problem
from tms_wheelkit.doctor.host import exists, real
from tms_wheelkit.doctor.machine import Machine
from tms_wheelkit.doctor.python_environment import Distribution, PythonEnvironment
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.words import some


def _reinstall(python: PythonEnvironment, distributions: Iterable[Distribution]) -> str:
    pins = (f"{one.name}=={one.version}" for one in distributions)
    return python.pip("install", "--force-reinstall", "--no-deps", *pins)


def mixed_majors(machine: Machine) -> Iterator[Finding]:
    python = machine.python
    known = [one for one in python.cuda_distributions if one.cuda_major and not one.is_placeholder]
    counts = Counter(one.cuda_major or 0 for one in known)
    torch_major = python.torch_cuda.major if python.torch_cuda else None
    if len({*counts, torch_major} - {None}) < 2:
        return
    # torch decides; then what was built for a CUDA, ahead of NVIDIA's libraries, which only serve it.
    users = {one.cuda_major for one in known if not one.is_nvidia}
    kept = torch_major or max(counts, key=lambda major: (major in users, counts[major], major))
    staying = [one for one in known if one.cuda_major == kept]
    leaving = [one for one in known if one.cuda_major != kept]
    leaving_files = {path for one in leaving for path in one.libraries}
    overwritten = [one for one in staying if not leaving_files.isdisjoint(one.libraries)]
    names = ["torch"] * bool(torch_major) + [one.name for one in staying]
    message = f"packages for CUDA {kept} ({some(names)}) are mixed with {some(one.name for one in leaving)}"
    cure = python.pip("uninstall", *(one.name for one in leaving))
    if overwritten:  # uninstalling either one removes the files that they share
        message += f", which write the same files as {some(one.name for one in overwritten)}"
        cure += f" && {_reinstall(python, overwritten)}"
    yield problem("mixed-cuda-majors", "error" if overwritten else "warning", leaving[0].name, message, cure)


def placeholders(machine: Machine) -> Iterator[Finding]:
    python = machine.python
    for one in (one for one in python.cuda_distributions if one.is_placeholder):
        meant = catalogue.real_name(one.name) or one.name
        message = f"{one} is a placeholder that holds no library; the real package is {meant}"
        cure = python.pip("uninstall", one.name)
        is_served = meant != one.name and meant in python.distributions
        if not is_served:
            cure += f" && {python.pip('install', f'{meant}>=0.1' if meant == one.name else meant)}"
        severity: Severity = "warning" if is_served else "error"
        yield problem("placeholder-package", severity, one.name, message, cure)


def damaged(machine: Machine) -> Iterator[Finding]:
    for one in machine.python.cuda_distributions:
        if gone := [path.name for path in one.libraries if not exists(path)]:
            message = f"{one} has lost {some(gone)}, as when a package that shared its files is uninstalled"
            yield problem("package-damaged", "error", one.name, message, _reinstall(machine.python, [one]))


def shadowed(machine: Machine) -> Iterator[Finding]:
    """LD_LIBRARY_PATH comes before a RUNPATH, so its copy wins over the one that a wheel requires."""
    folders = machine.host.folders("LD_LIBRARY_PATH")
    shadows: dict[Path, list[str]] = defaultdict(list)
    for one in (one for one in machine.python.cuda_distributions if one.is_nvidia):
        for library in one.libraries:
            for folder in (folder for folder in folders if exists(folder / library.name)):
                if real(folder / library.name) == real(library):
                    break
                shadows[folder].append(library.name)
    cure = cures.export_list("LD_LIBRARY_PATH", (folder for folder in folders if folder not in shadows))
    for folder, names in shadows.items():
        message = f"LD_LIBRARY_PATH has {folder}, whose {some(dict.fromkeys(names))} can be loaded in place of pip's"
        yield problem("library-shadowed", "warning", folder, message, cure)


def torch_mismatch(machine: Machine) -> Iterator[Finding]:
    python, toolkit = machine.python, machine.picked
    if not (torch := python.distributions.get("torch")):
        return
    wanted = python.torch_cuda
    if wanted and toolkit and toolkit.version and toolkit.version.major != wanted.major:
        message = f"{torch} is for CUDA {wanted}, and refuses to build extensions with CUDA {toolkit.version}"
        yield problem("torch-mismatch", "warning", "torch", message, toolkit_cure(machine, wanted))
    elif not wanted and machine.driver.gpus:
        message = f"{torch} was built without CUDA, so it cannot use the GPU"
        cure = python.pip("install", "--upgrade", "--force-reinstall", "torch")
        yield problem("torch-mismatch", "warning", "torch", message, cure)
