"""Run programs on this machine without its own compilers and flags, and write launcher scripts."""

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
_CPU_INFO = Path("/proc/cpuinfo")
# The variables that would let this machine's compilers, libraries or Python leak into a build or a load.
# All others pass through, such as a project's own switches and what it needs to reach the network.
_HOST_SETTINGS = re.compile(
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
    """Return this process's environment variables, without those that steer compilers, the loader or Python."""
    kept = {name: value for name, value in os.environ.items() if not _HOST_SETTINGS.fullmatch(name)}
    return kept | {"PYTHONNOUSERSITE": "1"}


def require_linux() -> None:
    """Raise an error unless this machine runs Linux, which the toolchain needs."""
    if sys.platform != "linux":
        raise SettingsError("the toolchain runs on Linux only", fix="use --backend container")


def shell_quote(*arguments: str | PurePath) -> str:
    """Return the arguments quoted for the shell, and joined by spaces."""
    return shlex.join(map(str, arguments))


def write_script(path: Path, *lines: str) -> Path:
    """Write an executable shell script in place of any file or link at `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]), "utf-8", "surrogateescape")
    path.chmod(0o755)
    return path


def write_launcher(path: Path, *command: str | Path) -> Path:
    """Write a script that runs `command` followed by the script's own arguments, and return `path`."""
    return write_script(path, f'exec {shell_quote(*command)} "$@"')


def host_glibc() -> Glibc:
    """Return the version of this machine's glibc."""
    description = os.confstr("CS_GNU_LIBC_VERSION") or ""  # such as "glibc 2.36"
    major, minor = description.split()[-1].split(".")[:2]
    return int(major), int(minor)


def host_has_sve() -> bool:
    """Return whether this machine's CPU has Arm's SVE instructions."""
    try:
        description = _CPU_INFO.read_text("ascii", "replace")
    except OSError:
        return False
    return re.search(r"^Features\b.*\bsve\b", description, re.MULTILINE) is not None


def once_per_session(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it runs once in a session for each set of arguments.

    The function must get the Session as a positional argument. This saves checking a part of the cache again,
    which takes a walk through its files.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        """Return the session's saved result for these arguments, and call the function if there is none."""
        session = next(argument for argument in args if isinstance(argument, Session))
        other_args = [argument for argument in args if argument is not session]
        key = (function, *other_args, *kwargs.items())
        return session.once(key, lambda: function(*args, **kwargs))

    return wrapper
