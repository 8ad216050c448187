"""Compose a build's environment variables, and write the programs and the CMake toolchain file that they name."""

import json
import os
import re
from pathlib import Path

from tms_wheelkit import cache, process, urls
from tms_wheelkit.builder.inputs import (
    ENTER_SCRIPT,
    BuildAttempt,
    cmake_architectures,
    default_variables,
    gpu_variables,
)
from tms_wheelkit.builder.toolchain.compilers import Toolchain
from tms_wheelkit.builder.toolchain.paths import with_plain_paths
from tms_wheelkit.elf.edit import find_patchelf
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.runtime.compilers import GccToolchain, provision_compilers
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.emulator import CPU_VARIABLE
from tms_wheelkit.runtime.host import clean_environment, shell_quote, write_launcher, write_script
from tms_wheelkit.runtime.venv import Venv
from tms_wheelkit.session import Session

# A value that the user gives to one of these is appended to the backend's value, instead of replacing it.
# Otherwise no compiler or library would be found.
_SEARCH_PATH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CMAKE_PREFIX_PATH")
# The values are names and not paths, because build systems split them at spaces. Any further variable would
# override a Makefile's own default, as in `NVCC ?= nvcc -O3`. make has built-in values for the first three,
# so no Makefile sets those in that way.
_PROGRAM_VARIABLES = {"CC": "gcc", "CXX": "g++", "AR": "ar", "PYTORCH_NVCC": "nvcc"}
_PRELOAD_LIBRARY = "libwheelkit-run-foreign.so"
# On a machine with no GPU, CMake finds nothing for "native" and stops. This makes it find the target's GPUs.
_CMAKE_NATIVE_GPUS = """
function(wheelkit_native_gpus name access value)
  if(access STREQUAL "MODIFIED_ACCESS" AND NOT value STREQUAL WHEELKIT_GPUS)
    set(${name} "${WHEELKIT_GPUS}" PARENT_SCOPE)
  endif()
endfunction()
variable_watch(CMAKE_CUDA_ARCHITECTURES_NATIVE wheelkit_native_gpus)
"""


def build_variables(attempt: BuildAttempt, toolchain: Toolchain, venv: Venv) -> dict[str, str]:
    """Return the whole environment for the project's build, and write the programs that go first on its PATH."""
    programs_dir = attempt.folder / "bin"
    temporary_dir = attempt.folder / "tmp"
    programs_dir.mkdir(exist_ok=True)
    temporary_dir.mkdir(exist_ok=True)
    _write_programs(programs_dir, venv, toolchain.capacity.jobs)

    inherited_path = os.environ.get("PATH", os.defpath)
    cuda_home = toolchain.cuda_home
    from_backend = {
        **_PROGRAM_VARIABLES,
        **default_variables(attempt, str(cuda_home)),
        **gpu_variables(attempt.job, toolchain.gpus),
        **toolchain.capacity.variables,
        **_set_up_cmake(toolchain, venv, programs_dir),
        "PATH": _search_path(programs_dir, toolchain.bin, cuda_home / "bin", venv.bin, inherited_path),
        "VIRTUAL_ENV": str(venv.root),
        "TMPDIR": str(temporary_dir),
        "LD_LIBRARY_PATH": _search_path(*_run_time_library_dirs(toolchain)),
        "PKG_CONFIG_LIBDIR": _pkg_config_path(toolchain.conda_prefix),
        "WHEELKIT_RUNNER": toolchain.compilers.run_prefix[0] if toolchain.is_cross else "",
    }
    if attempt.inputs.cpu:
        from_backend[CPU_VARIABLE] = find_cpu(attempt.inputs.cpu, venv.session).qemu

    variables = clean_environment() | {name: with_plain_paths(value) for name, value in from_backend.items()}
    variables["CCACHE_DIR"] = str(cache.section("compiled"))
    variables = _merge_variables(variables, attempt.inputs.variables)
    if attempt.hints.runs_foreign_programs:
        variables = _merge_variables(variables, _preload_variables(toolchain.compilers, venv.session))
    variables["CCACHE_DISABLE"] = "1"  # for a ccache that the project calls by its path
    return variables


def _merge_variables(variables: dict[str, str], additions: dict[str, str]) -> dict[str, str]:
    """Return the variables with the additions, which are appended to search paths and replace other values."""
    merged = variables | additions
    for name in _SEARCH_PATH_VARIABLES:
        if name in additions:
            merged[name] = _search_path(variables.get(name, ""), additions[name])
    return merged


def _search_path(*entries: str | Path | None) -> str:
    """Join the entries that are not empty with colons."""
    return ":".join(str(entry) for entry in entries if entry)


def _pkg_config_path(conda_prefix: Path | None) -> str:
    """Return the directories that pkg-config may search: those of the user's conda packages, never the host's."""
    if not conda_prefix:
        return ""
    return _search_path(conda_prefix / "lib" / "pkgconfig", conda_prefix / "share" / "pkgconfig")


def _run_time_library_dirs(toolchain: Toolchain) -> list[Path]:
    """Return the library directories for a build that loads what it has linked, as type stub generators do."""
    folders = [toolchain.cuda_home / "lib64", toolchain.gpu_driver_stubs, *toolchain.compilers.library_dirs]
    # In a native build, the host's own programs would load conda's libraries in place of their own.
    if toolchain.conda_prefix and toolchain.is_cross:
        folders.append(toolchain.conda_prefix / "lib")
    return folders


def _write_programs(folder: Path, venv: Venv, jobs: int) -> None:
    """Write launchers for ninja and patchelf, and a pip that only fails if the environment has no pip."""
    # Older ninja packages put a Python script in bin/, which is slow to emulate. So this runs the binary itself.
    ninja = venv.site_packages / "ninja" / "data" / "bin" / "ninja"
    if not ninja.exists():
        ninja = venv.bin / "ninja"
    write_launcher(folder / "ninja", ninja, "-j", str(jobs))
    write_launcher(folder / "patchelf", find_patchelf())
    if not (venv.bin / "pip").exists():  # the next pip on PATH would install into the host's Python
        for name in ("pip", "pip3"):
            write_script(
                folder / name, "echo 'error: this build has no pip: use --build-requires' >&2", "exit 1"
            )


def _set_up_cmake(toolchain: Toolchain, venv: Venv, programs_dir: Path) -> dict[str, str]:
    """Write a toolchain file and launchers for CMake into `programs_dir`, and return the variables for CMake."""
    toolchain_file = programs_dir / "toolchain.cmake"
    text = with_plain_paths(_cmake_toolchain_text(toolchain, venv)) + _cmake_implicit_link_dirs(toolchain)
    toolchain_file.write_text(text, "utf-8", "surrogateescape")
    variables = {
        "CMAKE_TOOLCHAIN_FILE": str(toolchain_file),
        "CMAKE_PREFIX_PATH": _search_path(venv.site_packages, toolchain.conda_prefix),
    }
    cmake_bin = venv.site_packages / "cmake" / "data" / "bin"
    if (cmake_bin / "cmake").exists():
        write_launcher(programs_dir / "ctest", cmake_bin / "ctest")
        _write_cmake_launcher(programs_dir / "cmake", cmake_bin / "cmake", toolchain)
        variables["CMAKE_EXECUTABLE"] = str(programs_dir / "cmake")
    return variables


def _write_cmake_launcher(path: Path, real_cmake: Path, toolchain: Toolchain) -> None:
    """Write a `cmake` script that adds two definitions whenever it configures a project."""
    definitions = (
        # Without this, a cross build's modules lose their ABI suffix. A toolchain file is read too late for it.
        "-DCMAKE_POLICY_DEFAULT_CMP0190=NEW",
        # Projects look at this before CMake has read CUDAARCHS.
        f"-DCMAKE_CUDA_ARCHITECTURES={cmake_architectures(toolchain.gpus)}",
    )
    write_script(
        path,
        "case $1 in --build | --install | --workflow | --find-package | --version* | --help* | -E | '')",
        f'    exec {shell_quote(real_cmake)} "$@"',
        "esac",
        f'exec {shell_quote(real_cmake, *definitions)} "$@"',
    )


def _cmake_toolchain_text(toolchain: Toolchain, venv: Venv) -> str:
    """Return the CMake code that makes a project find the target's libraries, CUDA and Python."""
    home = toolchain.cuda_home
    variables: dict[str, object] = {
        # The host's libraries are for another glibc, or another architecture.
        "CMAKE_SYSTEM_IGNORE_PREFIX_PATH": "/;/usr;/usr/local;/usr/X11R6;/usr/pkg;/opt;/usr/local/cuda",
        "CMAKE_SYSTEM_IGNORE_PATH": "/usr/include;/usr/local/include;/usr/lib;/usr/lib64;/usr/local/lib",
        "CMAKE_SYSTEM_PREFIX_PATH": toolchain.compilers.sysroot / "usr",
        # The compilers search these too.
        "CMAKE_SYSTEM_INCLUDE_PATH": f"{home}/include;{home}/include/cccl",
        "CMAKE_SYSTEM_LIBRARY_PATH": f"{home}/lib64;{home}/lib64/stubs",
        "CMAKE_FIND_USE_PACKAGE_REGISTRY": "OFF",
        "WHEELKIT_GPUS": cmake_architectures(toolchain.gpus),
    }
    if toolchain.is_cross:
        variables["CMAKE_SYSTEM_NAME"] = "Linux"
        variables["CMAKE_SYSTEM_PROCESSOR"] = toolchain.compilers.arch
        variables["CMAKE_CROSSCOMPILING_EMULATOR"] = toolchain.compilers.run_prefix[0]
    cache_variables = {
        "CUDA_TOOLKIT_ROOT_DIR": home,
        # Under its older policies CMake takes the newest Python on PATH, and so this machine's headers.
        "Python_EXECUTABLE": venv.python,
        "Python3_EXECUTABLE": venv.python,
        "PYTHON_EXECUTABLE": venv.python,
    }
    lines = [f"set({name} {_cmake_quote(value)})" for name, value in variables.items()]
    lines += [f'set({name} {_cmake_quote(value)} CACHE PATH "")' for name, value in cache_variables.items()]
    return "\n".join([*lines, _CMAKE_NATIVE_GPUS])


def _cmake_implicit_link_dirs(toolchain: Toolchain) -> str:
    """Return the CMake code that lists the sysroot's library directories as searched by the compiler.

    CMake cannot read a path with spaces in the compiler's own list, and would then add an RPATH for it.
    """
    sysroot = toolchain.compilers.sysroot.resolve()
    folders = [_cmake_quote(sysroot / name) for name in ("usr/lib", "usr/lib64", "lib", "lib64")]
    return f"list(APPEND CMAKE_PLATFORM_IMPLICIT_LINK_DIRECTORIES {' '.join(folders)})\n"


def _cmake_quote(value: object) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", str(value)) + '"'


def _preload_variables(target: GccToolchain, session: Session) -> dict[str, str]:
    """Return the variables that preload a library which lets shells and make run the target's programs.

    The library is compiled for both architectures. LD_PRELOAD names it without a path, so that the host's
    loader and the target's each find their own.
    """
    source = (DATA / "run_foreign.c").read_text("utf-8")

    def compile_library(folder: Path) -> None:
        """Compile run_foreign.c into a shared library for each architecture."""
        (folder / "run_foreign.c").write_text(source)
        definitions = (
            f"-DMACHINE=EM_{target.arch.upper()}",
            f"-DRUNNER={json.dumps(target.run_prefix[0], ensure_ascii=False)}",
        )
        for arch in ARCHES:
            (folder / arch).mkdir()
            command = (provision_compilers(arch, session).cc, "-O2", "-shared", "-fPIC", *definitions)
            process.run(
                [*command, "run_foreign.c", "-ldl", "-o", f"{arch}/{_PRELOAD_LIBRARY}"],
                cwd=folder,
                env=clean_environment(),
                fix="run tms-wheelkit cache clean, and try again",
            )

    folder = cache.part("toolchain", "run-foreign", (source, target), compile_library)
    library_dirs = [folder / arch for arch in ARCHES]
    return {"LD_PRELOAD": _PRELOAD_LIBRARY, "LD_LIBRARY_PATH": _search_path(*library_dirs)}


def write_enter_script(attempt: BuildAttempt, variables: dict[str, str]) -> None:
    """Write the script with which a user enters the environment of a build that --keep-build has kept.

    It sets only the variables that differ from this process's, so that none of the user's tokens is stored.
    """
    env_arguments = []
    for name in os.environ.keys() - variables.keys():
        env_arguments += ["-u", name]
    for name, value in variables.items():
        if os.environ.get(name) != value:
            env_arguments.append(urls.redacted(f"{name}={value}"))
    script = write_script(
        attempt.folder / ENTER_SCRIPT,
        "# Starts a shell in the build's environment, or runs the command that it is given.",
        f"cd {shell_quote(attempt.project_copy)} || exit",
        "[ $# = 0 ] && set -- /bin/sh -i",
        f'exec env {shell_quote(*env_arguments)} "$@"',
    )
    script.chmod(0o700)
