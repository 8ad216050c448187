"""Pointing CMake at the target, whoever runs it: scikit-build-core, a setup.py or a Makefile."""

import re
from pathlib import Path

from tms_wheelkit.build.toolchain_backend.kit import Kit
from tms_wheelkit.build.toolchain_backend.plain_paths import with_plain_paths
from tms_wheelkit.build.toolchain_backend.wrappers import gpu_variables
from tms_wheelkit.toolchain.python import Venv
from tms_wheelkit.toolchain.scripts import words, write_launcher, write_script

# With no GPU here, CMake finds nothing for "native" and refuses to go on.
_NATIVE_GPUS = """
function(wheelkit_native_gpus name access value)
  if(access STREQUAL "MODIFIED_ACCESS" AND NOT value STREQUAL WHEELKIT_GPUS)
    set(${name} "${WHEELKIT_GPUS}" PARENT_SCOPE)
  endif()
endfunction()
variable_watch(CMAKE_CUDA_ARCHITECTURES_NATIVE wheelkit_native_gpus)
"""


def cmake_variables(kit: Kit, venv: Venv, programs: Path) -> dict[str, str]:
    """Write a toolchain file and a `cmake` into `programs`, and return the variables that lead to them."""
    toolchain = programs / "toolchain.cmake"
    toolchain.write_text(with_plain_paths(_toolchain_file(kit)), "utf-8")
    variables = {
        "CMAKE_TOOLCHAIN_FILE": str(toolchain),
        # CMake 4 refuses projects that ask for less.
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CMAKE_PREFIX_PATH": ":".join(map(str, filter(None, (venv.site_packages, kit.libraries)))),
    }
    real = venv.site_packages / "cmake" / "data" / "bin"
    if (real / "cmake").exists():
        write_launcher(programs / "ctest", real / "ctest")
        variables["CMAKE_EXECUTABLE"] = str(_write_cmake(programs / "cmake", real / "cmake", kit))
    return variables


def _write_cmake(path: Path, real: Path, kit: Kit) -> Path:
    defaults = (
        # Without it, a cross build's modules lose their ABI suffix. A toolchain file is read too late for it.
        "-DCMAKE_POLICY_DEFAULT_CMP0190=NEW",
        # Projects look at this before CMake has read CUDAARCHS.
        f"-DCMAKE_CUDA_ARCHITECTURES={gpu_variables(kit.gpus)['CUDAARCHS']}",
    )
    return write_script(
        path,
        "case $1 in --build | --install | --workflow | --find-package | --version* | --help* | -E | '')",
        f'    exec {words(real)} "$@"',
        "esac",
        f'exec {words(real, *defaults)} "$@"',
    )


def _toolchain_file(kit: Kit) -> str:
    values: dict[str, object] = {
        # The host's libraries are for another glibc, or another processor.
        "CMAKE_SYSTEM_IGNORE_PREFIX_PATH": "/;/usr;/usr/local;/usr/X11R6;/usr/pkg;/opt;/usr/local/cuda",
        "CMAKE_SYSTEM_IGNORE_PATH": "/usr/include;/usr/local/include;/usr/lib;/usr/lib64;/usr/local/lib",
        "CMAKE_SYSTEM_PREFIX_PATH": kit.compilers.sysroot / "usr",
        "CMAKE_FIND_USE_PACKAGE_REGISTRY": "OFF",
        "WHEELKIT_GPUS": gpu_variables(kit.gpus)["CUDAARCHS"],
    }
    cached = {"CUDA_TOOLKIT_ROOT_DIR": kit.cuda_home}
    if kit.foreign:
        values |= {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": kit.compilers.arch}
        values["CMAKE_CROSSCOMPILING_EMULATOR"] = kit.compilers.run_prefix[0]
    lines = [f"set({name} {_quoted(value)})" for name, value in values.items()]
    lines += [f'set({name} {_quoted(value)} CACHE PATH "")' for name, value in cached.items()]
    return "\n".join([*lines, _NATIVE_GPUS])


def _quoted(value: object) -> str:
    return '"' + re.sub(r'([\\"$])', r"\\\1", str(value)) + '"'
