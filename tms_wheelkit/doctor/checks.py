"""Doctor's checks. Each one is a function from a machine's facts to findings, with a command that fixes each."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.gpus import current_sm_number
from tms_wheelkit.cuda.torch import INCLUDED_HEADERS, TORCH
from tms_wheelkit.cuda.versions import LOWEST_DRIVER, OLDEST_BUILDABLE, CudaVersion
from tms_wheelkit.doctor import fixes
from tms_wheelkit.doctor.compiler import (
    identify_compiler,
    newest_accepted_major,
    nvcc_accepts,
    nvcc_takes_any_compiler,
)
from tms_wheelkit.doctor.host import exists, load_requirements, read_or_empty, real_path
from tms_wheelkit.doctor.machine import MachineFacts
from tms_wheelkit.doctor.python_environment import PythonEnvironment, PythonPackage
from tms_wheelkit.doctor.toolkits import (
    CICC,
    CUDART,
    HOME_VARIABLES,
    NVCC,
    RUNTIME_HEADERS,
    InstalledToolkit,
    MissingFile,
)
from tms_wheelkit.report.model import Finding, Report, Severity
from tms_wheelkit.report.text import join_names
from tms_wheelkit.report.triage import apply_ignore_and_strict

_OLDEST_GCC = 8
_SMALLEST_PAGE = 4096
_LARGEST_STUB = 1 << 20  # the driver's own library is tens of megabytes


def diagnose(machine: MachineFacts) -> Report:
    """Run every check on a machine's facts, and return the report."""
    checks = (
        _check_cuda_exists,
        _check_cuda_is_complete,
        _check_cuda_versions_agree,
        _check_compiler,
        _check_container_engine,
        _check_driver_works,
        _check_driver_is_new_enough,
        _check_gpus_are_supported,
        _check_driver_stub,
        _check_page_size,
        _check_cuda_majors_agree,
        _check_placeholder_packages,
        _check_packages_are_whole,
        _check_shadowed_libraries,
        _check_torch_fits,
    )
    findings: list[Finding] = []
    for check in checks:
        findings += check(machine)
    return apply_ignore_and_strict(
        Report(command="doctor", findings=tuple(findings)), ignore=(), strict=False
    )


def _finding(check: str, severity: Severity, subject: object, message: str, fix: str) -> Finding:
    """Return a finding about `subject`, which may be a path or a name."""
    return Finding(check=check, severity=severity, subject=str(subject), message=message, fix=fix)


# The toolkit and the compiler


def _switch_toolkit_fix(machine: MachineFacts, version: CudaVersion | None) -> str:
    """Return the command that switches to a whole toolkit of this major version: an installed one, or from `env`.

    With no version, the major version is torch's, or else the driver's.
    """
    version = version or machine.python.torch_cuda
    if not version and machine.driver.cuda_major:
        version = CudaVersion(machine.driver.cuda_major, 0)
    for toolkit in machine.toolkits:
        if not toolkit.version or toolkit is machine.picked:
            continue
        is_whole = toolkit.can_build and toolkit.version == toolkit.nvcc_version
        if is_whole and (not version or toolkit.version.major == version.major):
            return fixes.use_toolkit(toolkit.home)
    return fixes.provide_toolkit(version)


def _check_cuda_exists(machine: MachineFacts) -> Iterator[Finding]:
    """Check that there is a toolkit where a build would look for one."""
    if machine.picked:
        return
    home = machine.picked_home
    fix = _switch_toolkit_fix(machine, None)
    if machine.picked_by in HOME_VARIABLES:
        message = f"{machine.picked_by} is {home}, which does not exist"
        yield _finding("cuda-missing", "error", home, message, fix)
    else:
        message = f"a plain `pip install .` finds no CUDA: CUDA_HOME is not set, nor is there nvcc on PATH or {home}"
        yield _finding("cuda-missing", "warning", home, message, fix)


def _check_cuda_is_complete(machine: MachineFacts) -> Iterator[Finding]:
    """Check that the picked toolkit's nvcc runs, and that builds would find its headers and libraries."""
    toolkit = machine.picked
    if not toolkit:
        return
    fix = _switch_toolkit_fix(machine, toolkit.version)
    if toolkit.nvcc_error:
        message = f"{toolkit.nvcc} does not run: {toolkit.nvcc_error}"
        yield _finding("cuda-incomplete", "error", NVCC, message, fix)

    absent = [file for file in toolkit.missing if not file.found_in and file.name not in INCLUDED_HEADERS]
    if absent:
        names = [f"{file.name} ({file.detail})" if file.detail else file.name for file in absent]
        message = f"{toolkit.home}, which a build picks by {machine.picked_by}, lacks {join_names(names, 8)}"
        yield _finding("cuda-incomplete", _severity_of_missing(absent), absent[0].name, message, fix)

    misplaced = [file for file in toolkit.missing if file.found_in]
    if misplaced:
        names = [file.name for file in misplaced]
        folders = join_names(dict.fromkeys(str(file.found_in) for file in misplaced))
        missed = join_names(names, 8)
        message = f"builds look in include and lib64 of {toolkit.home}, so they miss {missed} in {folders}"
        if not absent:
            fix = _search_path_fix(machine, misplaced)
        yield _finding("cuda-incomplete", _severity_of_missing(misplaced), names[0], message, fix)

    for_torch = [file.name for file in toolkit.missing if not file.found_in and file.name in INCLUDED_HEADERS]
    if for_torch and not absent and machine.python.torch_cuda:
        message = f"{toolkit.home} lacks {join_names(for_torch)}, which torch's CUDA headers include"
        fix = fixes.provide_toolkit(toolkit.version)
        yield _finding("cuda-incomplete", "warning", for_torch[0], message, fix)


def _severity_of_missing(files: Sequence[MissingFile]) -> Severity:
    """Return "error" if one of these missing files is needed by every CUDA project, and otherwise "warning"."""
    essential = (*RUNTIME_HEADERS, CUDART, CICC)
    return "error" if any(file.name in essential for file in files) else "warning"


def _search_path_fix(machine: MachineFacts, misplaced: Sequence[MissingFile]) -> str:
    """Return the commands that add the directories of these files to CPATH and LIBRARY_PATH."""
    added: dict[str, list[Path]] = {"CPATH": [], "LIBRARY_PATH": []}
    for file in misplaced:
        if file.found_in:
            added["LIBRARY_PATH" if file.name.endswith(".so") else "CPATH"].append(file.found_in)
    return "; ".join(
        fixes.export_search_path(variable, folders + machine.host.search_path(variable))
        for variable, folders in added.items()
        if folders
    )


def _check_cuda_versions_agree(machine: MachineFacts) -> Iterator[Finding]:
    """Check that the picked toolkit's headers match its own nvcc, and the nvcc on PATH, which CMake uses."""
    toolkit = machine.picked
    if not toolkit or not toolkit.version:
        return
    nvcc_version, header_version = toolkit.nvcc_version, toolkit.version
    if nvcc_version and nvcc_version != header_version:
        message = f"{toolkit.home} has nvcc {nvcc_version} and the headers of CUDA {header_version}"
        severity: Severity = "warning" if nvcc_version.major == header_version.major else "error"
        yield _finding(
            "cuda-mixed", severity, toolkit.home, message, _switch_toolkit_fix(machine, nvcc_version)
        )
    other = _toolkit_on_path(machine)
    if other and other is not toolkit and other.nvcc_version and other.nvcc_version != header_version:
        message = (
            f"{machine.picked_by} is CUDA {header_version}, but the nvcc on PATH, which CMake takes, "
            f"is {other.nvcc_version} ({other.nvcc})"
        )
        if toolkit.nvcc:
            fix = fixes.prepend_to_path(toolkit.home / "bin")
        else:
            fix = _switch_toolkit_fix(machine, header_version)
        yield _finding("cuda-mixed", "warning", other.nvcc, message, fix)


def _toolkit_on_path(machine: MachineFacts) -> InstalledToolkit | None:
    """Return the toolkit whose nvcc is the first on PATH."""
    nvcc = machine.host.which(NVCC)
    for toolkit in machine.toolkits:
        if nvcc and toolkit.nvcc and real_path(toolkit.nvcc) == real_path(nvcc):
            return toolkit
    return None


def _check_compiler(machine: MachineFacts) -> Iterator[Finding]:
    """Check that there is a C++ compiler, and that nvcc finds a host compiler which it accepts."""
    toolkit = machine.picked
    env_fix = fixes.provide_toolkit(toolkit.version if toolkit else None)
    if not machine.compiler:
        if chosen := machine.host.environ.get("CXX"):
            yield _finding("compiler", "error", chosen, f"CXX is {chosen}, which does not run", env_fix)
        else:
            yield _finding("compiler", "warning", "g++", "there is no C++ compiler on PATH", env_fix)
        return
    if not toolkit or not toolkit.nvcc:
        return
    compiler = machine.nvcc_compiler
    if not compiler:
        message = "nvcc finds no host compiler: it runs NVCC_CCBIN, or else gcc"
        yield _finding("compiler", "error", "gcc", message, fixes.export("NVCC_CCBIN", machine.compiler.path))
    elif not nvcc_accepts(compiler, toolkit.host_config) and not nvcc_takes_any_compiler(machine.host):
        newest = newest_accepted_major(toolkit.host_config, compiler.family)
        message = (
            f"nvcc {toolkit.nvcc_version} refuses {compiler}: it accepts {compiler.family} up to {newest}"
        )
        yield _finding(
            "compiler", "error", compiler.path, message, _older_gcc_fix(machine, toolkit) or env_fix
        )


def _older_gcc_fix(machine: MachineFacts, toolkit: InstalledToolkit) -> str | None:
    """Return the commands that select the newest installed g++ that a toolkit accepts, if there is one."""
    newest = newest_accepted_major(toolkit.host_config, "gcc") or 0
    for major in range(newest, _OLDEST_GCC - 1, -1):
        if found := identify_compiler(machine.host, f"g++-{major}"):
            variables = {
                "NVCC_CCBIN": str(found.path),
                "CUDAHOSTCXX": str(found.path),
                "CXX": found.path.name,
            }
            return "; ".join(fixes.export(name, value) for name, value in variables.items())
    return None


def _check_container_engine(machine: MachineFacts) -> Iterator[Finding]:
    """Note each installed container engine, if none of them works. Only the container backend needs one."""
    if not all(machine.engines.values()):
        return
    is_linux = machine.system.startswith("Linux")
    for name, trouble in machine.engines.items():
        if name == "podman":
            fix = "podman system migrate" if is_linux else "podman machine start"
        elif "permission denied" in (trouble or "").lower():
            fix = 'sudo usermod -aG docker "$USER" && newgrp docker'
        else:
            fix = "sudo systemctl start docker" if is_linux else "docker desktop start"
        message = f"{name} {trouble}; only --backend container needs it"
        yield _finding("container-engine", "note", name, message, fix)


# The driver and the GPUs


def _install_driver_fix(machine: MachineFacts) -> str:
    """Return the command that installs NVIDIA's driver on this Linux distribution."""
    os_release = read_or_empty(machine.host.root / "etc/os-release")
    system = " ".join(re.findall(r"^ID(?:_LIKE)?=(.*)", os_release, re.MULTILINE))
    if "ubuntu" in system:
        return "sudo ubuntu-drivers install && sudo reboot"
    manager = "dnf"
    if "debian" in system:
        manager = "apt-get"
    elif "suse" in system:
        manager = "zypper"
    return f"sudo {manager} install nvidia-open && sudo reboot"


def _check_driver_works(machine: MachineFacts) -> Iterator[Finding]:
    """Check that nvidia-smi runs, and that a machine with an NVIDIA GPU has a driver."""
    driver = machine.driver
    in_container = any(exists(machine.host.root / mark) for mark in (".dockerenv", "run/.containerenv"))
    fix = "docker run --gpus all IMAGE" if in_container else _install_driver_fix(machine)
    if driver.error and "version mismatch" in driver.error:
        message = f"the driver's libraries are not those of the running kernel module ({driver.error})"
        yield _finding("driver", "error", "nvidia-smi", message, "sudo reboot")
    elif driver.error:
        severity: Severity = "error" if driver.has_hardware else "warning"
        yield _finding("driver", severity, "nvidia-smi", f"nvidia-smi fails: {driver.error}", fix)
    elif driver.has_hardware and not driver.version:
        message = "there is an NVIDIA GPU, but no driver in reach"
        yield _finding("driver", "warning", "nvidia-smi", message, fix)


def _check_driver_is_new_enough(machine: MachineFacts) -> Iterator[Finding]:
    """Check that the driver can run what the picked toolkit builds, and the installed CUDA packages."""
    driver = machine.driver
    major = driver.cuda_major
    if not major:
        return
    limit = f"driver {driver.version} runs CUDA up to {driver.cuda or f'{major}.x'}"
    update_fix = _install_driver_fix(machine)

    toolkit = machine.picked
    version = (toolkit.nvcc_version or toolkit.version) if toolkit else None
    if toolkit and version and version.major > major:
        message = f"{limit}, and what CUDA {version} builds {_describe_driver_need(version.major)}"
        fix = _switch_toolkit_fix(machine, CudaVersion(major, 0)) if major >= 12 else update_fix
        yield _finding("driver-too-old", "error", toolkit.home, message, fix)
    elif toolkit and version and driver.cuda and version.release > driver.cuda.release:
        message = (
            f"{limit}, so it cannot compile the PTX of CUDA {version}; code built for this very GPU runs"
        )
        can_provide = driver.cuda.release >= OLDEST_BUILDABLE.release
        fix = fixes.provide_toolkit(driver.cuda) if can_provide else update_fix
        yield _finding("driver-too-old", "warning", toolkit.home, message, fix)

    too_new = {
        package.name: package.cuda_major
        for package in machine.python.cuda_packages
        if package.cuda_major and package.cuda_major > major and not package.is_placeholder
    }
    if too_new:
        name, needed = next(iter(too_new.items()))
        message = f"{limit}, and the installed CUDA {needed} ({join_names(too_new)}) {_describe_driver_need(needed)}"
        yield _finding("driver-too-old", "error", name, message, update_fix)


def _describe_driver_need(cuda_major: int) -> str:
    """Return a phrase such as "needs driver N or later" for a major version of CUDA."""
    if cuda_major in LOWEST_DRIVER:
        return f"needs driver {LOWEST_DRIVER[cuda_major]} or later"
    return "needs a newer one"


def _check_gpus_are_supported(machine: MachineFacts) -> Iterator[Finding]:
    """Check that the picked toolkit's nvcc can compile for each of the machine's GPUs."""
    toolkit = machine.picked
    if not toolkit or not toolkit.gpu_codes:
        return
    supported = {current_sm_number(code) for code in toolkit.gpu_codes}
    for gpu in dict.fromkeys(machine.driver.gpus):
        if not gpu.sm or current_sm_number(gpu.sm) in supported:
            continue
        message = f"nvcc {toolkit.nvcc_version} cannot compile for {gpu.name} (sm_{gpu.sm})"
        if gpu.sm < toolkit.gpu_codes[0]:
            yield _finding(
                "gpu-unsupported", "error", gpu.name, message, fixes.provide_toolkit(OLDEST_BUILDABLE)
            )
        else:
            fix = fixes.provide_toolkit(machine.driver.cuda)
            yield _finding("gpu-unsupported", "warning", gpu.name, f"{message}, only for older ones", fix)


def _check_driver_stub(machine: MachineFacts) -> Iterator[Finding]:
    """Check that LD_LIBRARY_PATH has no stub of the driver. A stub is for linking, and fails every CUDA call."""
    folders = machine.host.search_path("LD_LIBRARY_PATH")
    stubs = [folder for folder in folders if _is_stub(folder / "libcuda.so.1")]
    if stubs:
        message = (
            f"LD_LIBRARY_PATH has {stubs[0]}, whose stub of libcuda.so.1 is loaded in place of the driver"
        )
        fix = fixes.export_search_path(
            "LD_LIBRARY_PATH", [folder for folder in folders if folder not in stubs]
        )
        severity: Severity = "error" if machine.driver.version else "warning"
        yield _finding("driver-stub", severity, stubs[0], message, fix)


def _is_stub(library: Path) -> bool:
    """Return whether a library exists, is small, and really lies in a directory called stubs."""
    return exists(library) and "stubs" in real_path(library).parts and library.stat().st_size < _LARGEST_STUB


# The Python packages


def _check_page_size(machine: MachineFacts) -> Iterator[Finding]:
    """Check that every package's libraries can load with this kernel's page size."""
    size = machine.host.page_size
    if size <= _SMALLEST_PAGE:
        return
    for package in machine.python.packages.values():
        unloadable = []
        for library in package.libraries:
            needs = load_requirements(library)
            if needs and needs.largest_page_size < size:
                unloadable.append(library.name)
        if unloadable:
            message = (
                f"{join_names(unloadable)} of {package} cannot load with this kernel's {size >> 10} KiB pages"
            )
            flags = ("--force-reinstall", "--no-deps", "--no-binary", ":all:")
            fix = machine.python.pip_command("install", *flags, package.name)
            yield _finding("page-size", "error", package.name, message, fix)


def _reinstall_fix(python: PythonEnvironment, packages: Iterable[PythonPackage]) -> str:
    """Return the command that installs the same versions of these packages again."""
    pins = [f"{package.name}=={package.version}" for package in packages]
    return python.pip_command("install", "--force-reinstall", "--no-deps", *pins)


def _check_cuda_majors_agree(machine: MachineFacts) -> Iterator[Finding]:
    """Check that torch and the CUDA packages are all for one major version of CUDA."""
    python = machine.python
    packages = [
        package for package in python.cuda_packages if package.cuda_major and not package.is_placeholder
    ]
    if not packages:
        return
    kept = python.torch_cuda.major if python.torch_cuda else _most_needed_major(packages)
    staying = [package for package in packages if package.cuda_major == kept]
    leaving = [package for package in packages if package.cuda_major != kept]
    if not leaving:
        return
    staying_names = [package.name for package in staying]
    if python.torch_cuda:
        staying_names.insert(0, TORCH)
    leaving_names = [package.name for package in leaving]
    message = (
        f"packages for CUDA {kept} ({join_names(staying_names)}) are mixed with {join_names(leaving_names)}"
    )
    fix = python.pip_command("uninstall", *leaving_names)

    leaving_files: set[Path] = set()
    for package in leaving:
        leaving_files.update(package.libraries)
    overwritten = [package for package in staying if not leaving_files.isdisjoint(package.libraries)]
    if overwritten:  # uninstalling either package removes the files that they share
        message += f", which write the same files as {join_names(package.name for package in overwritten)}"
        fix += f" && {_reinstall_fix(python, overwritten)}"
    yield _finding("mixed-cuda-majors", "error" if overwritten else "warning", leaving_names[0], message, fix)


def _most_needed_major(packages: Sequence[PythonPackage]) -> int:
    """Return the major version of CUDA to keep: one that a package not from NVIDIA is for, then the commonest."""
    counts = Counter(package.cuda_major for package in packages if package.cuda_major)
    required = {package.cuda_major for package in packages if not package.is_nvidia}
    return max(counts, key=lambda major: (major in required, counts[major], major))


def _check_placeholder_packages(machine: MachineFacts) -> Iterator[Finding]:
    """Check that none of NVIDIA's empty placeholder packages is installed."""
    python = machine.python
    for package in python.cuda_packages:
        if not package.is_placeholder:
            continue
        real_name = catalogue.package_behind_placeholder(package.name) or package.name
        message = f"{package} is a placeholder that holds no library; the real package is {real_name}"
        fix = python.pip_command("uninstall", package.name)
        if real_name != package.name and real_name in python.packages:
            yield _finding("placeholder-package", "warning", package.name, message, fix)
        else:
            requirement = f"{real_name}>=0.1" if real_name == package.name else real_name
            fix += f" && {python.pip_command('install', requirement)}"
            yield _finding("placeholder-package", "error", package.name, message, fix)


def _check_packages_are_whole(machine: MachineFacts) -> Iterator[Finding]:
    """Check that each CUDA package still has all the libraries that it installed."""
    for package in machine.python.cuda_packages:
        lost = [library.name for library in package.libraries if not exists(library)]
        if lost:
            message = f"{package} has lost {join_names(lost)}, as when a package that shared its files is uninstalled"
            fix = _reinstall_fix(machine.python, [package])
            yield _finding("package-damaged", "error", package.name, message, fix)


def _check_shadowed_libraries(machine: MachineFacts) -> Iterator[Finding]:
    """Check that LD_LIBRARY_PATH, which comes before a RUNPATH, has no other copy of a library of NVIDIA's packages."""
    folders = machine.host.search_path("LD_LIBRARY_PATH")
    shadowed: dict[Path, list[str]] = defaultdict(list)
    for package in machine.python.cuda_packages:
        if not package.is_nvidia:
            continue
        for library in package.libraries:
            for folder in _folders_shadowing(library, folders):
                shadowed[folder].append(library.name)
    fix = fixes.export_search_path(
        "LD_LIBRARY_PATH", [folder for folder in folders if folder not in shadowed]
    )
    for folder, names in shadowed.items():
        libraries = join_names(dict.fromkeys(names))
        message = f"LD_LIBRARY_PATH has {folder}, whose {libraries} can be loaded in place of pip's"
        yield _finding("library-shadowed", "warning", folder, message, fix)


def _folders_shadowing(library: Path, search_path: Sequence[Path]) -> Iterator[Path]:
    """Yield the directories that hold another file of a library's name, and come before the library's own."""
    for folder in search_path:
        if exists(folder / library.name):
            if real_path(folder / library.name) == real_path(library):
                return
            yield folder


def _check_torch_fits(machine: MachineFacts) -> Iterator[Finding]:
    """Check that torch is for the picked toolkit's major version, and has CUDA if the machine has a GPU."""
    python, toolkit = machine.python, machine.picked
    torch, cuda = python.torch, python.torch_cuda
    if not torch:
        return
    if cuda and toolkit and toolkit.version and toolkit.version.major != cuda.major:
        message = f"{torch} is for CUDA {cuda}, and refuses to build extensions with CUDA {toolkit.version}"
        yield _finding("torch-mismatch", "warning", TORCH, message, _switch_toolkit_fix(machine, cuda))
    elif not cuda and machine.driver.gpus:
        message = f"{torch} was built without CUDA, so it cannot use the GPU"
        fix = python.pip_command("install", "--upgrade", "--force-reinstall", TORCH)
        yield _finding("torch-mismatch", "warning", TORCH, message, fix)
