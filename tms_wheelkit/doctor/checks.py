"""Each check is a function from the machine's facts to its problems: building, running, and NVIDIA's packages."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import current_number
from tms_wheelkit.cuda.torch import INCLUDED_HEADERS, TORCH
from tms_wheelkit.cuda.versions import LOWEST_DRIVER, OLDEST_BUILDABLE, CudaVersion
from tms_wheelkit.doctor import fixes
from tms_wheelkit.doctor.compiler import identify, is_accepted, newest_accepted, nvcc_takes_any_compiler
from tms_wheelkit.doctor.fixes import problem
from tms_wheelkit.doctor.host import exists, load_needs, real, text_of
from tms_wheelkit.doctor.machine import Machine
from tms_wheelkit.doctor.python_environment import Distribution, PythonEnvironment
from tms_wheelkit.doctor.toolkits import (
    CICC,
    CUDART,
    HOME_VARIABLES,
    NVCC,
    RUNTIME_HEADERS,
    Gap,
    Toolkit,
)
from tms_wheelkit.report.model import Finding, Report, Severity
from tms_wheelkit.report.triage import triage
from tms_wheelkit.report.words import some

_OLDEST_GCC = 8
_SMALLEST_PAGE = 4096
_LARGEST_STUB = 1 << 20  # the driver's own library is tens of megabytes


def toolkit_fix(machine: Machine, version: CudaVersion | None) -> str:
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
            return fixes.use_toolkit(toolkit.home)
    return fixes.provide_toolkit(version)


def cuda_missing(machine: Machine) -> Iterator[Finding]:
    if machine.picked:
        return
    home, fix = machine.picked_home, toolkit_fix(machine, None)
    if machine.picked_by in HOME_VARIABLES:
        yield problem(
            "cuda-missing", "error", home, f"{machine.picked_by} is {home}, which does not exist", fix
        )
    else:
        message = f"a plain `pip install .` finds no CUDA: CUDA_HOME is not set, nor is there nvcc on PATH or {home}"
        yield problem("cuda-missing", "warning", home, message, fix)


def cuda_incomplete(machine: Machine) -> Iterator[Finding]:
    if not (toolkit := machine.picked):
        return
    fix = toolkit_fix(machine, toolkit.version)
    if toolkit.nvcc_trouble:
        message = f"{toolkit.nvcc} does not run: {toolkit.nvcc_trouble}"
        yield problem("cuda-incomplete", "error", NVCC, message, fix)
    absent = [gap for gap in toolkit.gaps if not gap.nearby and gap.name not in INCLUDED_HEADERS]
    if absent:
        names = (f"{gap.name} ({gap.detail})" if gap.detail else gap.name for gap in absent)
        message = f"{toolkit.home}, which a build picks by {machine.picked_by}, lacks {some(names, 8)}"
        yield problem("cuda-incomplete", _severity(absent), absent[0].name, message, fix)
    if misplaced := [gap for gap in toolkit.gaps if gap.nearby]:
        folders = some(dict.fromkeys(str(gap.nearby) for gap in misplaced))
        message = (
            f"builds look in include and lib64 of {toolkit.home}, so they miss "
            f"{some((gap.name for gap in misplaced), 8)} in {folders}"
        )
        fix = fix if absent else _search_fix(machine, misplaced)
        yield problem("cuda-incomplete", _severity(misplaced), misplaced[0].name, message, fix)
    math = [gap.name for gap in toolkit.gaps if gap.name in INCLUDED_HEADERS and not gap.nearby]
    if math and not absent and machine.python.torch_cuda:
        message = f"{toolkit.home} lacks {some(math)}, which torch's CUDA headers include"
        yield problem("cuda-incomplete", "warning", math[0], message, fixes.provide_toolkit(toolkit.version))


def _severity(gaps: Sequence[Gap]) -> Severity:
    """Some projects need no nvcc, no CCCL and no driver library. All need these."""
    return "error" if any(gap.name in (*RUNTIME_HEADERS, CUDART, CICC) for gap in gaps) else "warning"


def _search_fix(machine: Machine, gaps: Sequence[Gap]) -> str:
    commands = []
    for variable, is_library in (("CPATH", False), ("LIBRARY_PATH", True)):
        if folders := [gap.nearby for gap in gaps if gap.nearby and gap.name.endswith(".so") == is_library]:
            commands.append(fixes.export_list(variable, [*folders, *machine.host.folders(variable)]))
    return "; ".join(commands)


def cuda_mixed(machine: Machine) -> Iterator[Finding]:
    """setup.py goes by CUDA_HOME, and CMake by the nvcc on PATH."""
    if not (toolkit := machine.picked):
        return
    own, headers = toolkit.nvcc_version, toolkit.version
    if own and headers and own != headers:
        message = f"{toolkit.home} has nvcc {own} and the headers of CUDA {headers}"
        severity: Severity = "warning" if own.major == headers.major else "error"
        yield problem("cuda-mixed", severity, toolkit.home, message, toolkit_fix(machine, own))
    other = _toolkit_on_path(machine)
    if other and headers and other.nvcc_version and other is not toolkit and other.nvcc_version != headers:
        message = (
            f"{machine.picked_by} is CUDA {headers}, but the nvcc on PATH, which CMake takes, "
            f"is {other.nvcc_version} ({other.nvcc})"
        )
        fix = fixes.first_on_path(toolkit.home / "bin") if toolkit.nvcc else toolkit_fix(machine, headers)
        yield problem("cuda-mixed", "warning", other.nvcc, message, fix)


def _toolkit_on_path(machine: Machine) -> Toolkit | None:
    nvcc = machine.host.which(NVCC)
    return next((one for one in machine.toolkits if nvcc and one.nvcc and real(one.nvcc) == real(nvcc)), None)


def compiler(machine: Machine) -> Iterator[Finding]:
    toolkit, used = machine.picked, machine.nvcc_compiler
    provided = fixes.provide_toolkit(toolkit.version if toolkit else None)
    if not machine.compiler:
        chosen = machine.host.environ.get("CXX")
        message = f"CXX is {chosen}, which does not run" if chosen else "there is no C++ compiler on PATH"
        yield problem("compiler", "error" if chosen else "warning", chosen or "g++", message, provided)
    elif toolkit and toolkit.nvcc and not used:
        message = "nvcc finds no host compiler: it runs NVCC_CCBIN, or else gcc"
        yield problem("compiler", "error", "gcc", message, fixes.export("NVCC_CCBIN", machine.compiler.path))
    elif toolkit and toolkit.nvcc and used and not is_accepted(used, toolkit.host_config):
        if nvcc_takes_any_compiler(machine.host):
            return
        newest = newest_accepted(toolkit.host_config, used.family)
        message = f"nvcc {toolkit.nvcc_version} refuses {used}: it accepts {used.family} up to {newest}"
        yield problem("compiler", "error", used.path, message, _older_gcc(machine, toolkit) or provided)


def _older_gcc(machine: Machine, toolkit: Toolkit) -> str | None:
    for major in range(newest_accepted(toolkit.host_config, "gcc") or 0, _OLDEST_GCC - 1, -1):
        if found := identify(machine.host, f"g++-{major}"):
            chosen = {"NVCC_CCBIN": found.path, "CUDAHOSTCXX": found.path, "CXX": Path(found.path.name)}
            return "; ".join(fixes.export(name, path) for name, path in chosen.items())
    return None


def container_engine(machine: Machine) -> Iterator[Finding]:
    """Only the container backend needs one."""
    if not all(machine.engines.values()):
        return
    for name, trouble in machine.engines.items():
        if name == "podman":
            fix = "podman system migrate" if machine.system.startswith("Linux") else "podman machine start"
        elif "permission denied" in (trouble or "").lower():
            fix = 'sudo usermod -aG docker "$USER" && newgrp docker'
        else:
            fix = (
                "sudo systemctl start docker"
                if machine.system.startswith("Linux")
                else "docker desktop start"
            )
        yield problem(
            "container-engine", "note", name, f"{name} {trouble}; only --backend container needs it", fix
        )


def _install_driver(machine: Machine) -> str:
    system = " ".join(
        re.findall(r"^ID(?:_LIKE)?=(.*)", text_of(machine.host.root / "etc/os-release"), re.MULTILINE)
    )
    if "ubuntu" in system:
        return "sudo ubuntu-drivers install && sudo reboot"
    manager = "apt-get" if "debian" in system else "zypper" if "suse" in system else "dnf"
    return f"sudo {manager} install nvidia-open && sudo reboot"


def driver(machine: Machine) -> Iterator[Finding]:
    found = machine.driver
    in_container = any(exists(machine.host.root / mark) for mark in (".dockerenv", "run/.containerenv"))
    fix = "docker run --gpus all IMAGE" if in_container else _install_driver(machine)
    if found.trouble and "version mismatch" in found.trouble:
        message = f"the driver's libraries are not those of the running kernel module ({found.trouble})"
        yield problem("driver", "error", "nvidia-smi", message, "sudo reboot")
    elif found.trouble:
        severity: Severity = "error" if found.has_hardware else "warning"
        yield problem("driver", severity, "nvidia-smi", f"nvidia-smi fails: {found.trouble}", fix)
    elif found.has_hardware and not found.version:
        yield problem(
            "driver", "warning", "nvidia-smi", "there is an NVIDIA GPU, but no driver in reach", fix
        )


def driver_too_old(machine: Machine) -> Iterator[Finding]:
    found, python = machine.driver, machine.python
    if not (major := found.cuda_major):
        return
    has = f"driver {found.version} runs CUDA up to {found.cuda or f'{major}.x'}"

    def needs(wanted: int) -> str:
        return (
            f"needs driver {LOWEST_DRIVER[wanted]} or later"
            if wanted in LOWEST_DRIVER
            else "needs a newer one"
        )

    toolkit = machine.picked
    version = toolkit and (toolkit.nvcc_version or toolkit.version)
    if toolkit and version and version.major > major:
        message = f"{has}, and what CUDA {version} builds {needs(version.major)}"
        fix = toolkit_fix(machine, CudaVersion(major, 0)) if major >= 12 else _install_driver(machine)
        yield problem("driver-too-old", "error", toolkit.home, message, fix)
    elif toolkit and version and found.cuda and version.release > found.cuda.release:
        message = f"{has}, so it cannot compile the PTX of CUDA {version}; code built for this very GPU runs"
        fix = (
            fixes.provide_toolkit(found.cuda)
            if found.cuda.release >= OLDEST_BUILDABLE.release
            else _install_driver(machine)
        )
        yield problem("driver-too-old", "warning", toolkit.home, message, fix)
    if newer := [
        one for one in python.cuda_distributions if (one.cuda_major or 0) > major and not one.is_placeholder
    ]:
        wanted = newer[0].cuda_major or 0
        message = (
            f"{has}, and the installed CUDA {wanted} ({some(one.name for one in newer)}) {needs(wanted)}"
        )
        yield problem("driver-too-old", "error", newer[0].name, message, _install_driver(machine))


def gpu_unsupported(machine: Machine) -> Iterator[Finding]:
    toolkit = machine.picked
    if not toolkit or not toolkit.gpu_codes:
        return
    for gpu in dict.fromkeys(machine.driver.gpus):
        if gpu.sm and current_number(gpu.sm) not in map(current_number, toolkit.gpu_codes):
            message = f"nvcc {toolkit.nvcc_version} cannot compile for {gpu.name} (sm_{gpu.sm})"
            if gpu.sm < toolkit.gpu_codes[0]:
                yield problem(
                    "gpu-unsupported", "error", gpu.name, message, fixes.provide_toolkit(OLDEST_BUILDABLE)
                )
            else:
                fix = fixes.provide_toolkit(machine.driver.cuda)
                yield problem("gpu-unsupported", "warning", gpu.name, f"{message}, only for older ones", fix)


def driver_stub(machine: Machine) -> Iterator[Finding]:
    """A stub is for linking. Loaded in place of the driver, it makes every CUDA call fail."""
    folders = machine.host.folders("LD_LIBRARY_PATH")
    stubs = [
        folder
        for folder in folders
        if exists(library := folder / "libcuda.so.1")
        and "stubs" in real(library).parts
        and library.stat().st_size < _LARGEST_STUB
    ]
    if stubs:
        message = (
            f"LD_LIBRARY_PATH has {stubs[0]}, whose stub of libcuda.so.1 is loaded in place of the driver"
        )
        fix = fixes.export_list("LD_LIBRARY_PATH", (folder for folder in folders if folder not in stubs))
        yield problem("driver-stub", "error" if machine.driver.version else "warning", stubs[0], message, fix)


def page_size(machine: Machine) -> Iterator[Finding]:
    size = machine.host.page_size
    if size <= _SMALLEST_PAGE:
        return
    for distribution in machine.python.distributions.values():
        misfits = [path.name for path in distribution.libraries if (load_needs(path) or ("", size))[1] < size]
        if misfits:
            message = (
                f"{some(misfits)} of {distribution} cannot load with this kernel's {size >> 10} KiB pages"
            )
            install = machine.python.pip(
                "install", "--force-reinstall", "--no-deps", "--no-binary", ":all:", distribution.name
            )
            yield problem("page-size", "error", distribution.name, message, install)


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
    # torch decides; then what was built for a CUDA, ahead of NVIDIA's libraries, which it only requires.
    users = {one.cuda_major for one in known if not one.is_nvidia}
    kept = torch_major or max(counts, key=lambda major: (major in users, counts[major], major))
    staying = [one for one in known if one.cuda_major == kept]
    leaving = [one for one in known if one.cuda_major != kept]
    leaving_files = {path for one in leaving for path in one.libraries}
    overwritten = [one for one in staying if not leaving_files.isdisjoint(one.libraries)]
    names = [one.name for one in staying]
    if torch_major:
        names.insert(0, TORCH)
    message = f"packages for CUDA {kept} ({some(names)}) are mixed with {some(one.name for one in leaving)}"
    fix = python.pip("uninstall", *(one.name for one in leaving))
    if overwritten:  # uninstalling either one removes the files that they share
        message += f", which write the same files as {some(one.name for one in overwritten)}"
        fix += f" && {_reinstall(python, overwritten)}"
    yield problem("mixed-cuda-majors", "error" if overwritten else "warning", leaving[0].name, message, fix)


def placeholders(machine: Machine) -> Iterator[Finding]:
    python = machine.python
    for one in (one for one in python.cuda_distributions if one.is_placeholder):
        meant = catalogue.real_name(one.name) or one.name
        message = f"{one} is a placeholder that holds no library; the real package is {meant}"
        fix = python.pip("uninstall", one.name)
        has_real_one = meant != one.name and meant in python.distributions
        if not has_real_one:
            fix += f" && {python.pip('install', f'{meant}>=0.1' if meant == one.name else meant)}"
        severity: Severity = "warning" if has_real_one else "error"
        yield problem("placeholder-package", severity, one.name, message, fix)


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
    fix = fixes.export_list("LD_LIBRARY_PATH", (folder for folder in folders if folder not in shadows))
    for folder, names in shadows.items():
        message = f"LD_LIBRARY_PATH has {folder}, whose {some(dict.fromkeys(names))} can be loaded in place of pip's"
        yield problem("library-shadowed", "warning", folder, message, fix)


def torch_mismatch(machine: Machine) -> Iterator[Finding]:
    python, toolkit = machine.python, machine.picked
    if not (torch := python.torch):
        return
    wanted = python.torch_cuda
    if wanted and toolkit and toolkit.version and toolkit.version.major != wanted.major:
        message = f"{torch} is for CUDA {wanted}, and refuses to build extensions with CUDA {toolkit.version}"
        yield problem("torch-mismatch", "warning", TORCH, message, toolkit_fix(machine, wanted))
    elif not wanted and machine.driver.gpus:
        message = f"{torch} was built without CUDA, so it cannot use the GPU"
        fix = python.pip("install", "--upgrade", "--force-reinstall", TORCH)
        yield problem("torch-mismatch", "warning", TORCH, message, fix)


_CHECKS = (
    cuda_missing,
    cuda_incomplete,
    cuda_mixed,
    compiler,
    container_engine,
    driver,
    driver_too_old,
    gpu_unsupported,
    driver_stub,
    page_size,
    mixed_majors,
    placeholders,
    damaged,
    shadowed,
    torch_mismatch,
)


def diagnosis(machine: Machine) -> Report:
    findings: tuple[Finding, ...] = tuple(finding for check in _CHECKS for finding in check(machine))
    return triage(Report(command="doctor", findings=findings), ignore=(), strict=False)
