"""Whether a CUDA project would compile here."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.doctor import cures
from tms_wheelkit.doctor.compiler import identify, is_accepted, newest_accepted
from tms_wheelkit.doctor.cures import problem
from tms_wheelkit.doctor.host import real
from tms_wheelkit.doctor.machine import Machine
from tms_wheelkit.doctor.toolkits import (
    CICC,
    CUDART,
    HOME_VARIABLES,
    MATH_HEADERS,
    NVCC,
    RUNTIME_HEADERS,
    Gap,
    Toolkit,
)
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.words import some

_OLDEST_GCC = 8


def toolkit_cure(machine: Machine, version: CudaVersion | None) -> str:
    """Switch to a whole toolkit of that major: one that is here already, or one from `env`."""
    version = version or machine.python.torch_cuda
    if not version and (major := machine.driver.cuda_major):
        version = CudaVersion(major, 0)
    for toolkit in machine.toolkits:
        fits = toolkit.version and (not version or toolkit.version.major == version.major)
        if (
            fits
            and toolkit.can_build
            and toolkit is not machine.picked
            and toolkit.version == toolkit.nvcc_version
        ):
            return cures.use_toolkit(toolkit.home)
    return cures.provide_toolkit(version)


def cuda_missing(machine: Machine) -> Iterator[Finding]:
    if machine.picked:
        return
    home, cure = machine.picked_home, toolkit_cure(machine, None)
    if machine.picked_by in HOME_VARIABLES:
        yield problem(
            "cuda-missing", "error", home, f"{machine.picked_by} is {home}, which does not exist", cure
        )
    else:
        message = f"a plain `pip install .` finds no CUDA: CUDA_HOME is not set, nor is there nvcc on PATH or {home}"
        yield problem("cuda-missing", "warning", home, message, cure)


def cuda_incomplete(machine: Machine) -> Iterator[Finding]:
    if not (toolkit := machine.picked):
        return
    cure = toolkit_cure(machine, toolkit.version)
    if toolkit.nvcc_trouble:
        message = f"{toolkit.nvcc} does not run: {toolkit.nvcc_trouble}"
        yield problem("cuda-incomplete", "error", NVCC, message, cure)
    absent = [gap for gap in toolkit.gaps if not gap.nearby and gap.name not in MATH_HEADERS]
    if absent:
        names = (f"{gap.name} ({gap.detail})" if gap.detail else gap.name for gap in absent)
        message = f"{toolkit.home}, which a build picks by {machine.picked_by}, lacks {some(names, 8)}"
        yield problem("cuda-incomplete", _severity(absent), absent[0].name, message, cure)
    if misplaced := [gap for gap in toolkit.gaps if gap.nearby]:
        folders = some(dict.fromkeys(str(gap.nearby) for gap in misplaced))
        message = (
            f"builds look in include and lib64 of {toolkit.home}, so they miss "
            f"{some((gap.name for gap in misplaced), 8)} in {folders}"
        )
        cure = cure if absent else _search_cure(machine, misplaced)
        yield problem("cuda-incomplete", _severity(misplaced), misplaced[0].name, message, cure)
    math = [gap.name for gap in toolkit.gaps if gap.name in MATH_HEADERS and not gap.nearby]
    if math and not absent and machine.python.torch_cuda:
        message = f"{toolkit.home} lacks {some(math)}, which torch's CUDA headers include"
        yield problem("cuda-incomplete", "warning", math[0], message, cures.provide_toolkit(toolkit.version))


def _severity(gaps: Sequence[Gap]) -> Severity:
    """Some projects need no nvcc, no CCCL and no driver library. All need these."""
    return "error" if any(gap.name in (*RUNTIME_HEADERS, CUDART, CICC) for gap in gaps) else "warning"


def _search_cure(machine: Machine, gaps: Sequence[Gap]) -> str:
    commands = []
    for variable, is_library in (("CPATH", False), ("LIBRARY_PATH", True)):
        if folders := [gap.nearby for gap in gaps if gap.nearby and gap.name.endswith(".so") == is_library]:
            commands.append(cures.export_list(variable, [*folders, *machine.host.folders(variable)]))
    return "; ".join(commands)


def cuda_mixed(machine: Machine) -> Iterator[Finding]:
    """setup.py goes by CUDA_HOME, and CMake by the nvcc on PATH."""
    if not (toolkit := machine.picked):
        return
    own, headers = toolkit.nvcc_version, toolkit.version
    if own and headers and own != headers:
        message = f"{toolkit.home} has nvcc {own} and the headers of CUDA {headers}"
        severity: Severity = "warning" if own.major == headers.major else "error"
        yield problem("cuda-mixed", severity, toolkit.home, message, toolkit_cure(machine, own))
    other = _toolkit_on_path(machine)
    if other and headers and other.nvcc_version and other is not toolkit and other.nvcc_version != headers:
        message = (
            f"{machine.picked_by} is CUDA {headers}, but the nvcc on PATH, which CMake takes, "
            f"is {other.nvcc_version} ({other.nvcc})"
        )
        cure = cures.first_on_path(toolkit.home / "bin") if toolkit.nvcc else toolkit_cure(machine, headers)
        yield problem("cuda-mixed", "warning", other.nvcc, message, cure)


def _toolkit_on_path(machine: Machine) -> Toolkit | None:
    nvcc = machine.host.which(NVCC)
    return next((one for one in machine.toolkits if nvcc and one.nvcc and real(one.nvcc) == real(nvcc)), None)


def compiler(machine: Machine) -> Iterator[Finding]:
    toolkit, used = machine.picked, machine.nvcc_compiler
    provided = cures.provide_toolkit(toolkit.version if toolkit else None)
    if not machine.compiler:
        chosen = machine.host.environ.get("CXX")
        message = f"CXX is {chosen}, which does not run" if chosen else "there is no C++ compiler on PATH"
        yield problem("compiler", "error" if chosen else "warning", chosen or "g++", message, provided)
    elif toolkit and toolkit.nvcc and not used:
        message = "nvcc finds no host compiler: it runs NVCC_CCBIN, or else gcc"
        yield problem("compiler", "error", "gcc", message, cures.export("NVCC_CCBIN", machine.compiler.path))
    elif toolkit and toolkit.nvcc and used and not is_accepted(used, toolkit.host_config):
        newest = newest_accepted(toolkit.host_config, used.family)
        message = f"nvcc {toolkit.nvcc_version} refuses {used}: it accepts {used.family} up to {newest}"
        yield problem("compiler", "error", used.path, message, _older_gcc(machine, toolkit) or provided)


def _older_gcc(machine: Machine, toolkit: Toolkit) -> str | None:
    for major in range(newest_accepted(toolkit.host_config, "gcc") or 0, _OLDEST_GCC - 1, -1):
        if found := identify(machine.host, f"g++-{major}"):
            chosen = {"NVCC_CCBIN": found.path, "CUDAHOSTCXX": found.path, "CXX": Path(found.path.name)}
            return "; ".join(cures.export(name, path) for name, path in chosen.items())
    return None


def container_engine(machine: Machine) -> Iterator[Finding]:
    """Only the container backend needs one."""
    if not all(machine.engines.values()):
        return
    for name, trouble in machine.engines.items():
        if name == "podman":
            cure = "podman system migrate" if machine.system.startswith("Linux") else "podman machine start"
        elif "permission denied" in (trouble or "").lower():
            cure = 'sudo usermod -aG docker "$USER" && newgrp docker'
        else:
            cure = (
                "sudo systemctl start docker"
                if machine.system.startswith("Linux")
                else "docker desktop start"
            )
        yield problem(
            "container-engine", "note", name, f"{name} {trouble}; only --backend container needs it", cure
        )
