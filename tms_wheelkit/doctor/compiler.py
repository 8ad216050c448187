"""The C++ compiler, and whether nvcc accepts it."""

import re
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.doctor.host import Host, text_of

_TOO_NEW = {
    "gcc": re.compile(r"#\s*if __GNUC__ > (\d+)\s+#\s*error"),
    "clang": re.compile(r"unsupported clang version! clang version must be less than (\d+)"),
}


@dataclass(frozen=True)
class Compiler:
    path: Path
    family: str  # gcc or clang
    version: str

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


def identify(host: Host, *command: str) -> Compiler | None:
    """`command` may start with a launcher such as ccache."""
    path = host.which(command[0]) if command else None
    works, said = host.ask(path, *command[1:], "--version") if path else (False, "")
    # gcc puts its packager's version in brackets, ahead of its own.
    version = re.search(r"\s(\d+\.\d+\.\d+)", re.sub(r"\([^)]*\)", "", said))
    if not (path and works and version):
        return None
    return Compiler(path, "clang" if "clang" in said else "gcc", version[1])


def cpp_compiler(host: Host) -> Compiler | None:
    """The one that setuptools and CMake take."""
    if chosen := host.words("CXX"):
        return identify(host, *chosen)
    return next(filter(None, (identify(host, name) for name in ("g++", "c++", "clang++"))), None)


def nvcc_host_compiler(host: Host) -> Compiler | None:
    """The one that nvcc runs. It never reads CXX."""
    flagged = re.search(r"(?:-ccbin|--compiler-bindir)[= ](\S+)", _nvcc_flags(host))
    chosen = flagged[1] if flagged else host.environ.get("NVCC_CCBIN") or "gcc"
    return identify(host, chosen) or identify(host, f"{chosen}/gcc")


def nvcc_takes_any_compiler(host: Host) -> bool:
    return "-allow-unsupported-compiler" in _nvcc_flags(host)


def _nvcc_flags(host: Host) -> str:
    return " ".join(host.environ.get(f"NVCC_{side}_FLAGS", "") for side in ("PREPEND", "APPEND"))


def newest_accepted(host_config: Path | None, family: str) -> int | None:
    """The newest major version that a toolkit accepts, from the header that enforces it."""
    limit = host_config and _TOO_NEW[family].search(text_of(host_config))
    return int(limit[1]) - (family == "clang") if limit else None


def is_accepted(compiler: Compiler, host_config: Path | None) -> bool:
    return compiler.major <= (newest_accepted(host_config, compiler.family) or compiler.major)
