"""Find the machine's C++ compiler, and tell whether nvcc accepts it."""

import re
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.doctor.host import Host, read_or_empty

# How a toolkit's host_config.h states its limit: for gcc the newest accepted version, for clang the first refused.
_VERSION_LIMIT = {
    "gcc": re.compile(r"#\s*if __GNUC__ > (\d+)\s+#\s*error"),
    "clang": re.compile(r"unsupported clang version! clang version must be less than (\d+)"),
}


@dataclass(frozen=True)
class InstalledCompiler:
    """A C or C++ compiler on this machine."""

    path: Path
    family: str  # gcc or clang
    version: str

    @property
    def major(self) -> int:
        """The major version."""
        return int(self.version.partition(".")[0])

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


def identify_compiler(host: Host, program: str, *arguments: str) -> InstalledCompiler | None:
    """Return the compiler that a command runs, or None if it does not run. `program` may be a launcher like ccache."""
    path = host.which(program)
    if not path:
        return None
    works, output = host.run(path, *arguments, "--version")
    # gcc puts its packager's version in parentheses, ahead of its own.
    version = re.search(r"\s(\d+\.\d+\.\d+)", re.sub(r"\([^)]*\)", "", output))
    if not works or not version:
        return None
    return InstalledCompiler(path, "clang" if "clang" in output else "gcc", version[1])


def find_cpp_compiler(host: Host) -> InstalledCompiler | None:
    """Return the C++ compiler that setuptools and CMake would use."""
    if command := host.shell_words("CXX"):
        return identify_compiler(host, *command)
    for name in ("g++", "c++", "clang++"):
        if compiler := identify_compiler(host, name):
            return compiler
    return None


def find_nvcc_host_compiler(host: Host) -> InstalledCompiler | None:
    """Return the compiler that nvcc would run. nvcc never reads CXX."""
    flag = re.search(r"(?:-ccbin|--compiler-bindir)[= ](\S+)", _nvcc_flags(host))
    chosen = flag[1] if flag else host.environ.get("NVCC_CCBIN") or "gcc"
    return identify_compiler(host, chosen) or identify_compiler(host, f"{chosen}/gcc")


def nvcc_takes_any_compiler(host: Host) -> bool:
    """Return whether the environment tells nvcc not to check its host compiler's version."""
    return "-allow-unsupported-compiler" in _nvcc_flags(host)


def _nvcc_flags(host: Host) -> str:
    """Return the flags that the environment adds to every nvcc command."""
    return " ".join(host.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))


def newest_accepted_major(host_config: Path | None, family: str) -> int | None:
    """Return the newest major version of gcc or clang that a toolkit's host_config.h accepts, if it says."""
    limit = _VERSION_LIMIT[family].search(read_or_empty(host_config)) if host_config else None
    if not limit:
        return None
    return int(limit[1]) - 1 if family == "clang" else int(limit[1])


def nvcc_accepts(compiler: InstalledCompiler, host_config: Path | None) -> bool:
    """Return whether the toolkit that has this host_config.h accepts a compiler."""
    newest = newest_accepted_major(host_config, compiler.family)
    return not newest or compiler.major <= newest
