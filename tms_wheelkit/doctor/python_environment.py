"""Find the user's Python environment, which need not be the one that runs this tool, and list its packages."""

import csv
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, installed_torch
from tms_wheelkit.cuda.versions import CudaVersion
from tms_wheelkit.doctor.fixes import shell_quote
from tms_wheelkit.doctor.host import Host, exists, glob_existing, read_or_empty, real_path
from tms_wheelkit.errors import SettingsError

# This prints a Python's version and sys.path between NUL characters, escaped so that any name survives. It
# imports only sys, so no file in the working directory can be mistaken for a module.
_PROBE = (
    "import sys; words = [sys.version.split()[0]] + sys.path; "
    "print('\\0'.join([''] + [word.encode('unicode_escape').decode() for word in words] + ['']))"
)
_CUDA_SUFFIX = re.compile(r".*-cu(?:da)?(1\d)[\dx]?(?:-\w+)?")


@dataclass(frozen=True)
class PythonPackage:
    """A package that is installed in the examined environment."""

    name: str
    version: str
    dist_info: Path

    @cached_property
    def libraries(self) -> list[Path]:
        """The shared libraries that the package's RECORD lists, whether or not they are still there."""
        lines = read_or_empty(self.dist_info / "RECORD").splitlines()
        rows = csv.reader(line for line in lines if ".so" in line)
        return [self.dist_info.parent / row[0] for row in rows if re.search(r"\.so(?:\.\d+)*$", row[0])]

    @property
    def is_nvidia(self) -> bool:
        """Whether this is one of NVIDIA's packages, or a placeholder for one."""
        return bool(catalogue.package_named(self.name) or catalogue.package_behind_placeholder(self.name))

    @property
    def is_placeholder(self) -> bool:
        """Whether this is an empty package that only reserves one of NVIDIA's names."""
        return bool(catalogue.package_behind_placeholder(self.name)) or (
            self.is_nvidia and self.version.startswith("0.0.")
        )

    @property
    def cuda_major(self) -> int | None:
        """The major version of CUDA that the package is for, from the catalogue or a name like cupy-cuda12x."""
        if package := catalogue.package_named(self.name):
            return package.cuda_major
        suffix = _CUDA_SUFFIX.fullmatch(self.name)
        return int(suffix[1]) if suffix else None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class PythonEnvironment:
    """A Python interpreter and the packages that it can import."""

    executable: Path
    version: str
    found_by: str  # such as VIRTUAL_ENV or PATH
    folders: tuple[Path, ...]  # its sys.path

    @cached_property
    def packages(self) -> dict[str, PythonPackage]:
        """The installed packages by name. Of two with one name, the earlier on sys.path counts."""
        found: dict[str, PythonPackage] = {}
        for folder in self.folders:
            for dist_info in glob_existing(folder, "*.dist-info"):
                name, _, version = dist_info.stem.rpartition("-")
                name = canonicalize_name(name)
                found.setdefault(name, PythonPackage(name, version, dist_info))
        return found

    @property
    def cuda_packages(self) -> list[PythonPackage]:
        """NVIDIA's packages, and others whose name says which CUDA they are for."""
        return [package for package in self.packages.values() if package.is_nvidia or package.cuda_major]

    @property
    def torch(self) -> PythonPackage | None:
        """The installed torch, if there is one."""
        return self.packages.get(TORCH)

    @cached_property
    def torch_cuda(self) -> CudaVersion | None:
        """The CUDA version that the installed torch was built for, or None if there is no torch with CUDA."""
        installed = installed_torch(self.torch.dist_info.parent) if self.torch else None
        return installed.cuda if installed else None

    def pip_command(self, action: str, *arguments: str) -> str:
        """Return the command that runs `pip install` or `pip uninstall` here. Without pip, it uses uv."""
        python = shell_quote(self.executable)
        words = " ".join(map(shell_quote, arguments))
        if "pip" not in self.packages:
            return f"uv pip {action} --python {python} {words}"
        if action == "uninstall":
            action += " -y"
        return f"{python} -m pip {action} {words}"


def find_environment(host: Host, interpreter: str | None) -> PythonEnvironment:
    """Return the environment that `interpreter` names, or else the active one, or else the tool's own."""
    if interpreter:
        return _named_environment(host, interpreter)
    own = _probe(host, Path(sys.executable), "the tool's own")
    if not own:
        own = PythonEnvironment(Path(sys.executable), version="", found_by="the tool's own", folders=())
    for python, found_by in _candidate_interpreters(host):
        environment = _probe(host, python, found_by)
        if not environment:
            continue
        # A user who runs the tool by its path in a project's environment means that environment.
        if found_by == "PATH" and own.cuda_packages and not environment.cuda_packages:
            return own
        return environment
    return own


def _named_environment(host: Host, interpreter: str) -> PythonEnvironment:
    """Return the environment of a Python or of a venv's directory, or raise SettingsError."""
    path = Path(interpreter)
    python = _interpreter_in(path) if path.is_dir() else host.which(interpreter)
    environment = _probe(host, python, "--interpreter")
    if not environment:
        raise SettingsError(
            f"--interpreter: {interpreter} is no working Python", fix="name a python or a venv's directory"
        )
    return environment


def _candidate_interpreters(host: Host) -> Iterator[tuple[Path | None, str]]:
    """Yield the Pythons that the user may mean, the likeliest first, each with the variable that led to it."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := host.environ.get(variable):
            yield _interpreter_in(Path(prefix)), variable
    for name in ("python", "python3"):
        pythons = [folder / name for folder in host.search_path("PATH") if exists(folder / name)]
        # uvx and `pipx run` put the tool's own environment ahead of the user's, so try that one last.
        for python in sorted(pythons, key=_is_tool_environment):
            yield python, "PATH"


def _is_tool_environment(python: Path) -> bool:
    """Return whether a Python is in an environment that uv or pipx made just for this tool."""
    is_running_this_tool = real_path(python.parent) == real_path(Path(sys.executable).parent)
    prefix = Path(sys.prefix).parts
    return is_running_this_tool and ("uv" in prefix or "pipx" in prefix)


def _interpreter_in(prefix: Path) -> Path | None:
    """Return the Python in a virtual or conda environment's directory."""
    for place in ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe"):
        if exists(prefix / place):
            return prefix / place
    return None


def _probe(host: Host, python: Path | None, found_by: str) -> PythonEnvironment | None:
    """Ask a Python for its version and sys.path. Return None if there is no Python, or it does not answer."""
    if not python:
        return None
    works, output = host.run(python, "-c", _PROBE)
    if not works or output.count("\0") < 2:
        return None
    version, *folders = (word.encode().decode("unicode_escape") for word in output.split("\0")[1:-1])
    return PythonEnvironment(
        executable=Path(os.path.normpath(python.absolute())),
        version=version,
        found_by=found_by,
        folders=tuple(Path(folder) for folder in folders if folder),
    )
