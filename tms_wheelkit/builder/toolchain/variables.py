"""The environment variables of a build, and the CMake toolchain file and programs that they lead to."""

import json
import os
import re
from pathlib import Path

from tms_wheelkit import cache, process, urls
from tms_wheelkit.builder.inputs import (
    ENTER_SCRIPT,
    Attempt,
    cmake_architectures,
    default_variables,
    gpu_variables,
)
from tms_wheelkit.builder.toolchain.compilers import Toolchain
from tms_wheelkit.builder.toolchain.places import with_plain_paths
from tms_wheelkit.elf.edit import find_patchelf
from tms_wheelkit.files import DATA
from tms_wheelkit.platforms import ARCHES
from tms_wheelkit.runtime.compilers import Compilers, provision_compilers
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.emulator import CPU_VARIABLE
from tms_wheelkit.runtime.host import clean_environment, words, write_launcher, write_script
from tms_wheelkit.runtime.venv import Venv
from tms_wheelkit.session import Session

# With no GPU here, CMake finds nothing for "native" and refuses to go on.
_NATIVE_GPUS = """
function(wheelkit_native_gpus name access value)
  if(access STREQUAL "MODIFIED_ACCESS" AND NOT value STREQUAL WHEELKIT_GPUS)
    set(${name} "${WHEELKIT_GPUS}" PARENT_SCOPE)
  endif()
endfunction()
variable_watch(CMAKE_CUDA_ARCHITECTURES_NATIVE wheelkit_native_gpus)
"""
_LIBRARY = "libwheelkit-run-foreign.so"
# Set by the user, these add to the backend's: without those, no compiler or library would be found.
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "CMAKE_PREFIX_PATH")
# By name, not by path: build systems split these at spaces. Any other name would beat a Makefile's own, as in
# `NVCC ?= nvcc -O3`. make has values of its own for the first three, so no Makefile sets them in that way.
_PROGRAMS = {"CC": "gcc", "CXX": "g++", "AR": "ar", "PYTORCH_NVCC": "nvcc"}


def cmake_variables(toolchain: Toolchain, venv: Venv, programs: Path) -> dict[str, str]:
    """Write a toolchain file and a `cmake` into `programs`, and return the variables that lead to them."""
    file = programs / "toolchain.cmake"
    # CMake cannot read a path with spaces in the compiler's list of these, and would then give them an RPATH.
    folders = (
        toolchain.compilers.sysroot.resolve() / folder for folder in ("usr/lib", "usr/lib64", "lib", "lib64")
    )
    searched = f"list(APPEND CMAKE_PLATFORM_IMPLICIT_LINK_DIRECTORIES {' '.join(map(_quoted, folders))})\n"
    file.write_text(with_plain_paths(_toolchain_file(toolchain, venv)) + searched, "utf-8", "surrogateescape")
    variables = {
        "CMAKE_TOOLCHAIN_FILE": str(file),
        "CMAKE_PREFIX_PATH": ":".join(map(str, filter(None, (venv.site_packages, toolchain.libraries)))),
    }
    real = venv.site_packages / "cmake" / "data" / "bin"
    if (real / "cmake").exists():
        write_launcher(programs / "ctest", real / "ctest")
        variables["CMAKE_EXECUTABLE"] = str(_write_cmake(programs / "cmake", real / "cmake", toolchain))
    return variables


def _write_cmake(path: Path, real: Path, toolchain: Toolchain) -> Path:
    defaults = (
        # Without it, a cross build's modules lose their ABI suffix. A toolchain file is read too late for it.
        "-DCMAKE_POLICY_DEFAULT_CMP0190=NEW",
        # Projects look at this before CMake has read CUDAARCHS.
        f"-DCMAKE_CUDA_ARCHITECTURES={cmake_architectures(toolchain.gpus)}",
    )
    return write_script(
        path,
        "case $1 in --build | --install | --workflow | --find-package | --version* | --help* | -E | '')",
        f'    exec {words(real)} "$@"',
        "esac",
        f'exec {words(real, *defaults)} "$@"',
    )


def _toolchain_file(toolchain: Toolchain, venv: Venv) -> str:
    home = toolchain.cuda_home
    values: dict[str, object] = {
        # The host's libraries are for another glibc, or another architecture.
        "CMAKE_SYSTEM_IGNORE_PREFIX_PATH": "/;/usr;/usr/local;/usr/X11R6;/usr/pkg;/opt;/usr/local/cuda",
        "CMAKE_SYSTEM_IGNORE_PATH": "/usr/include;/usr/local/include;/usr/lib;/usr/lib64;/usr/local/lib",
        "CMAKE_SYSTEM_PREFIX_PATH": toolchain.compilers.sysroot / "usr",
        # As the compilers do.
        "CMAKE_SYSTEM_INCLUDE_PATH": f"{home}/include;{home}/include/cccl",
        "CMAKE_SYSTEM_LIBRARY_PATH": f"{home}/lib64;{home}/lib64/stubs",
        "CMAKE_FIND_USE_PACKAGE_REGISTRY": "OFF",
        "WHEELKIT_GPUS": cmake_architectures(toolchain.gpus),
    }
    # Under its older policies CMake takes the newest Python on PATH, and so this machine's headers.
    pythons = dict.fromkeys(("Python_EXECUTABLE", "Python3_EXECUTABLE", "PYTHON_EXECUTABLE"), venv.python)
    cached = {"CUDA_TOOLKIT_ROOT_DIR": home, **pythons}
    if toolchain.foreign:
        values |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": toolchain.compilers.arch}
        values["CMAKE_CROSSCOMPILING_EMULATOR"] = toolchain.compilers.run_prefix[0]
    lines = [f"set({name} {_quoted(value)})" for name, value in values.items()]
    lines += [f'set({name} {_quoted(value)} CACHE PATH "")' for name, value in cached.items()]
    return "\n".join([*lines, _NATIVE_GPUS])


def _quoted(value: object) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", str(value)) + '"'


def preload_variables(target: Compilers, session: Session) -> dict[str, str]:
    """The library is named without a path, so that the host's loader and the target's each find their own."""
    source = (DATA / "run_foreign.c").read_text("utf-8")

    def fill(folder: Path) -> None:
        (folder / "run_foreign.c").write_text(source)
        definitions = (
            f"-DMACHINE=EM_{target.arch.upper()}",
            f"-DRUNNER={json.dumps(target.run_prefix[0], ensure_ascii=False)}",
        )
        for arch in ARCHES:
            (folder / arch).mkdir()
            command = (provision_compilers(arch, session).cc, "-O2", "-shared", "-fPIC", *definitions)
            process.run(
                [*command, "run_foreign.c", "-ldl", "-o", f"{arch}/{_LIBRARY}"],
                cwd=folder,
                env=clean_environment(),
                fix="run tms-wheelkit cache clean, and try again",
            )

    folder = cache.part("toolchain", "run-foreign", (source, target), fill)
    return {"LD_PRELOAD": _LIBRARY, "LD_LIBRARY_PATH": ":".join(str(folder / arch) for arch in ARCHES)}


def build_variables(attempt: Attempt, toolchain: Toolchain, venv: Venv) -> dict[str, str]:
    programs, temporary = attempt.folder / "bin", attempt.folder / "tmp"
    for folder in (programs, temporary):
        folder.mkdir(exist_ok=True)
    _write_programs(programs, venv, toolchain.capacity.jobs)
    home, libraries = toolchain.cuda_home, toolchain.libraries
    ours = {
        **_PROGRAMS,
        **default_variables(attempt, str(home)),
        **gpu_variables(attempt.job, toolchain.gpus),
        **toolchain.capacity.variables,
        **cmake_variables(toolchain, venv, programs),
        "PATH": _joined(programs, toolchain.bin, home / "bin", venv.bin, os.environ.get("PATH", os.defpath)),
        "VIRTUAL_ENV": str(venv.root),
        "TMPDIR": str(temporary),
        "LD_LIBRARY_PATH": _joined(*_run_time_folders(toolchain)),
        "PKG_CONFIG_LIBDIR": _joined(
            *(libraries / top / "pkgconfig" for top in ("lib", "share") if libraries)
        ),
        "WHEELKIT_RUNNER": toolchain.compilers.run_prefix[0] if toolchain.foreign else "",
    }
    if attempt.inputs.cpu:
        ours[CPU_VARIABLE] = find_cpu(attempt.inputs.cpu, venv.session).qemu
    variables = clean_environment() | {name: with_plain_paths(value) for name, value in ours.items()}
    variables["CCACHE_DIR"] = str(cache.section("compiled"))
    variables = with_additions(variables, attempt.inputs.variables)
    if attempt.hints.runs_foreign_programs:
        variables = with_additions(variables, preload_variables(toolchain.compilers, venv.session))
    return variables | {"CCACHE_DISABLE": "1"}  # for a ccache that the project calls by its path


def write_enter_script(attempt: Attempt, variables: dict[str, str]) -> None:
    """What is inherited is left to the shell that runs it, so that no token of the user's is stored."""
    own = {name: value for name, value in variables.items() if os.environ.get(name) != value}
    removed = [word for name in os.environ.keys() - variables.keys() for word in ("-u", name)]
    settings = (urls.redacted(f"{name}={value}") for name, value in own.items())
    script = write_script(
        attempt.folder / ENTER_SCRIPT,
        "# Starts a shell in the build's environment, or runs the command that it is given.",
        f"cd {words(attempt.source)} || exit",
        "[ $# = 0 ] && set -- /bin/sh -i",
        f'exec env {words(*removed, *settings)} "$@"',
    )
    script.chmod(0o700)


def with_additions(variables: dict[str, str], additions: dict[str, str]) -> dict[str, str]:
    joined = {
        name: _joined(variables.get(name, ""), additions[name]) for name in _SEARCH_PATHS if name in additions
    }
    return variables | additions | joined


def _write_programs(folder: Path, venv: Venv, jobs: int) -> None:
    write_launcher(folder / "ninja", _ninja(venv), "-j", str(jobs))
    write_launcher(folder / "patchelf", find_patchelf())
    if not (venv.bin / "pip").exists():  # the next pip on PATH would install into the host's Python
        for name in ("pip", "pip3"):
            write_script(
                folder / name, "echo 'error: this build has no pip: use --build-requires' >&2", "exit 1"
            )


def _run_time_folders(toolchain: Toolchain) -> list[Path]:
    """For a build that loads what it has linked, as generators of type stubs do."""
    folders = [toolchain.cuda_home / "lib64", toolchain.driver_stubs, *toolchain.compilers.library_dirs]
    # In a native build, conda's libraries would take the place of the host's under its own programs.
    return [*folders, toolchain.libraries / "lib"] if toolchain.libraries and toolchain.foreign else folders


def _ninja(venv: Venv) -> Path:
    """The program itself: older packages put a Python script in bin/, which is slow to emulate."""
    packaged = venv.site_packages / "ninja" / "data" / "bin" / "ninja"
    return packaged if packaged.exists() else venv.bin / "ninja"


def _joined(*entries: str | Path) -> str:
    return ":".join(filter(None, map(str, entries)))
