"""The `env` command: put a whole CUDA toolkit in the cache, and set the variables that lead build systems to it."""

import os
import re
import shlex
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.builder.job import Job
from tms_wheelkit.builder.source import nvidia_packages
from tms_wheelkit.cuda.versions import DEFAULT_CUDA
from tms_wheelkit.doctor import fixes
from tms_wheelkit.doctor.compiler import find_cpp_compiler, find_nvcc_host_compiler, nvcc_accepts
from tms_wheelkit.doctor.host import Host, exists, read_or_empty
from tms_wheelkit.doctor.python_environment import find_environment
from tms_wheelkit.doctor.toolkits import HOST_CONFIG
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.runtime.host import require_linux
from tms_wheelkit.runtime.toolkit import AssembledToolkit, provision_cuda
from tms_wheelkit.scan.cuda_source import source_files
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings
from tms_wheelkit.settings.placeholders import fill_placeholders

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "CUDA_TOOLKIT_ROOT")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "CMakeLists.txt", "meson.build")
# Some setup.py files read CUDA's major version from a variable with a name like this.
_READS_CUDA_MAJOR = re.compile(
    r"""(?:environ(?:\.get\(|\[)|getenv\()\s*["'](\w*CUDA_MAJOR(?:_VERSION)?)["']"""
)


def export_lines(settings: Settings, project: Path) -> list[str]:
    """Provide a toolkit, and a compiler if one is needed, and return the shell lines that make builds use them."""
    require_linux()
    host = Host()
    job = _target_job(settings)
    with open_session(settings) as session:
        cuda = _provide_toolkit(job, session.for_target(job.placeholders), project, host)
        compiler_folders, compiler_variables = _provide_compilers(job, session, cuda, host)
    variables = _cuda_variables(job, cuda, host) | compiler_variables
    for name in _READS_CUDA_MAJOR.findall(read_or_empty(project / "setup.py")):
        variables[name] = str(job.cuda.major)
    lines = [fixes.export(name, value) for name, value in variables.items()]
    lines.append(fixes.prepend_to_path(cuda.home / "bin", *compiler_folders))
    placeholders = job.placeholders | {"cuda_home": str(cuda.home)}
    lines += [
        fixes.export(name, fill_placeholders(value, placeholders)) for name, value in settings.env.items()
    ]
    # With semicolons, the lines also work when an unquoted $(...) joins them with spaces.
    return [f"{line};" for line in lines]


def _target_job(settings: Settings) -> Job:
    """Return the one architecture and CUDA version to set the shell up for."""
    if len(settings.cuda) > 1:
        listed = " and ".join(map(str, settings.cuda))
        raise SettingsError(
            f"a shell can use one CUDA, not {listed}", fix=f"choose one: --cuda {settings.cuda[-1]}"
        )
    arch = settings.arch[0] if len(settings.arch) == 1 else host_arch()
    cuda = settings.cuda[0] if settings.cuda else DEFAULT_CUDA
    return Job(arch, cuda, PythonVersion.running())


def _provide_toolkit(job: Job, session: Session, project: Path, host: Host) -> AssembledToolkit:
    """Return a toolkit with the libraries that the project uses. Those that came with torch are not downloaded."""
    packages = set()
    if any(exists(project / name) for name in _PROJECT_FILES):
        # A venv in the project holds torch's headers, which include those of every CUDA library.
        files = (file for file in source_files(project) if "site-packages" not in file.parts)
        packages = nvidia_packages.packages_in_source(files, job)
    python = find_environment(host, None)
    if job.arch != host_arch() or not python.torch_cuda or python.torch_cuda.major != job.cuda.major:
        return provision_cuda(job.arch, job.cuda, session, packages)
    packages |= nvidia_packages.packages_for_torch(job)
    site_packages = python.packages["torch"].dist_info.parent
    return provision_cuda(job.arch, job.cuda, session, packages, borrow_from=[site_packages])


def _cuda_variables(job: Job, cuda: AssembledToolkit, host: Host) -> dict[str, str]:
    """Return the variables that lead compilers, linkers and build systems to a toolkit."""
    variables = dict.fromkeys(_HOME_VARIABLES, str(cuda.home))
    variables["CUDACXX"] = str(cuda.nvcc)

    # These two are for projects that have /usr/local/cuda written into them.
    headers = [cuda.home / "include"]
    if exists(cuda.home / "include/cccl"):
        headers.append(cuda.home / "include/cccl")
    libraries = cuda.home / "lib64"
    for name, folders in (("CPATH", headers), ("LIBRARY_PATH", [libraries, cuda.stubs])):
        kept = [folder for folder in host.search_path(name) if not _is_from_earlier_env(str(folder))]
        variables[name] = os.pathsep.join(map(str, folders + kept))

    flags = [flag for flag in host.shell_words("LDFLAGS") if not _is_from_earlier_env(flag)]
    if job.arch == host_arch() and "," not in str(libraries):  # the linker splits -Wl at commas
        # LD_LIBRARY_PATH is not set, since it would shadow pip's libraries for every program.
        flags.append(f"-Wl,-rpath,{libraries}")
    else:
        flags += [f"-L{libraries}", f"-L{cuda.stubs}"]  # a cross compiler does not read LIBRARY_PATH
    variables["LDFLAGS"] = shlex.join(flags)
    return variables


def _is_from_earlier_env(text: str) -> bool:
    """Return whether a path or flag names a toolkit in the cache, which means that an earlier `env` set it."""
    return str(cache.section("cuda")) in text


def _provide_compilers(
    job: Job, session: Session, cuda: AssembledToolkit, host: Host
) -> tuple[list[Path], dict[str, str]]:
    """Return the PATH directories and variables that select the cache's compilers, or none if the machine's will do."""
    if job.arch != host_arch():
        progress.step(
            f"These compilers make {job.arch} code. For a wheel, use tms-wheelkit build --arch {job.arch}"
        )
    elif _has_usable_compiler(host, cuda):
        return [], {}
    compilers = provision_compilers(job.arch, session)
    variables = {
        "CC": str(compilers.cc),
        "CXX": str(compilers.cxx),
        "NVCC_CCBIN": str(compilers.cxx),
        "CUDAHOSTCXX": str(compilers.cxx),
    }
    if fixes.shell_quote(compilers.tools) == str(compilers.tools):
        return [], variables
    # Build systems split CC at spaces, so name the programs without their directory, and put that on PATH.
    return [compilers.tools], variables | {"CC": compilers.cc.name, "CXX": compilers.cxx.name}


def _has_usable_compiler(host: Host, cuda: AssembledToolkit) -> bool:
    """Return whether the machine has a C++ compiler of its own, and a host compiler that this toolkit accepts."""
    compiler = find_cpp_compiler(host)
    nvcc_compiler = find_nvcc_host_compiler(host)
    if not compiler or not nvcc_compiler:
        return False
    # One in the cache may have been left by an earlier `env` for the other architecture.
    is_from_cache = str(compiler.path).startswith(str(cache.section("toolchain")))
    return not is_from_cache and nvcc_accepts(nvcc_compiler, cuda.home / "include" / HOST_CONFIG)
