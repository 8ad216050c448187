"""Running programs on this machine: its own compilers and flags kept out, and writing launcher scripts."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import ParamSpec, TypeVar

from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Glibc
from tms_wheelkit.session import Session

P = ParamSpec("P")
T = TypeVar("T")
# A project's own switches pass through, as does what it needs to reach the network.
_LEAKS = re.compile(
    r"""
    CC|CXX|CPP|FC|F77|F90|AR|AS|LD|NM|RANLIB|STRIP|OBJCOPY|OBJDUMP|READELF|LDSHARED|LDCXXSHARED|(CC|CXX)_(LD|FOR_BUILD)
    |(C|CXX|CPP|LD|F|AR|AS|ARCH|CUDA|MAKE|NVCC|NINJA)FLAGS|LIBS|LDLIBS
    |CPATH|(C|CPLUS|OBJC)_INCLUDE_PATH|LIBRARY_PATH|COMPILER_PATH|GCC_EXEC_PREFIX|LD_\w+|QEMU_\w+
    |CUDA_(HOME|PATH|ROOT|BIN_PATH|INC_PATH|LIB_PATH|VERSION|TOOLKIT_\w+|NVCC_EXECUTABLE)|CUDA(CXX|HOSTCXX|ARCHS)
    |CUDAToolkit_\w+|NVCC|NVCC_\w+|PYTORCH_NVCC|TORCH_CUDA_ARCH_LIST|(CUDNN|NCCL|NVSHMEM)_\w*(HOME|PATH|ROOT|DIR|LIBRARY)
    |(ROCM|HIP)_(HOME|PATH)|ONEAPI_ROOT|CMAKE_\w+|PKG_CONFIG\w*|MESON_ARGS|CONDA_(PREFIX|BUILD)\w*|VIRTUAL_ENV
    |PYTHON(PATH|HOME|STARTUP|USERBASE|PLATLIBDIR|SAFEPATH|OPTIMIZE|DONTWRITEBYTECODE|PYCACHEPREFIX|WARNINGS)
    |_\w*PYTHON_\w+|__PYVENV_LAUNCHER__|DIST_EXTRA_CONFIG|CCACHE_(?!DISABLE$|RECACHE$|MAXSIZE$|REMOTE_STORAGE$)\w+
    """,
    re.VERBOSE,
)


def clean_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _LEAKS.fullmatch(name)}
    return kept | {"PYTHONNOUSERSITE": "1"}


def require_linux() -> None:
    if sys.platform != "linux":
        raise SettingsError("the toolchain runs on Linux only", fix="use --backend container")


def words(*arguments: str | PurePath) -> str:
    return shlex.join(map(str, arguments))


def write_script(path: Path, *lines: str) -> Path:
    return write_executable(path, "\n".join(["#!/bin/sh", *lines, ""]))


def write_executable(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text, "utf-8", "surrogateescape")
    path.chmod(0o755)
    return path


def write_launcher(path: Path, *command: str | Path) -> Path:
    """A script that runs `command` with its own arguments added."""
    return write_script(path, f'exec {words(*command)} "$@"')


def host_glibc() -> Glibc:
    major, minor = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[-1].split(".")[:2]
    return int(major), int(minor)


def once_in_a_session(provision: Callable[P, T]) -> Callable[P, T]:
    """Checking a part of the cache takes a walk through its files, so each is checked once in a run."""

    @functools.wraps(provision)
    def remembered(*arguments: P.args, **options: P.kwargs) -> T:
        session = next(each for each in arguments if isinstance(each, Session))
        key = (provision, *(each for each in arguments if each is not session), *options.items())
        return session.once(key, lambda: provision(*arguments, **options))

    return remembered
