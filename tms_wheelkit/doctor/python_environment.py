"""The Python environment that the user means, which need not be the one that runs this tool."""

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
from tms_wheelkit.doctor import fixes
from tms_wheelkit.doctor.host import Host, exists, matching, real, text_of
from tms_wheelkit.errors import SettingsError

# It imports nothing, so no file in the working directory can pass for a module. Its escapes carry any name.
_PROBE = (
    "import sys; words = [sys.version.split()[0]] + sys.path; "
    "print('\\0'.join([''] + [word.encode('unicode_escape').decode() for word in words] + ['']))"
)
_CUDA_SUFFIX = re.compile(r".*-cu(?:da)?(1\d)[\dx]?(?:-\w+)?")


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    metadata: Path

    @cached_property
    def libraries(self) -> list[Path]:
        """The shared libraries that its RECORD lists, whether or not they are still there."""
        rows = csv.reader(line for line in text_of(self.metadata / "RECORD").splitlines() if ".so" in line)
        return [self.metadata.parent / row[0] for row in rows if re.search(r"\.so(?:\.\d+)*$", row[0])]

    @property
    def is_nvidia(self) -> bool:
        return bool(catalogue.package_named(self.name) or catalogue.real_name(self.name))

    @property
    def is_placeholder(self) -> bool:
        return bool(catalogue.real_name(self.name)) or (self.is_nvidia and self.version.startswith("0.0."))

    @property
    def cuda_major(self) -> int | None:
        if package := catalogue.package_named(self.name):
            return package.cuda_major
        suffix = _CUDA_SUFFIX.fullmatch(self.name)
        return int(suffix[1]) if suffix else None

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class PythonEnvironment:
    executable: Path
    version: str
    found_by: str
    folders: tuple[Path, ...]

    @cached_property
    def distributions(self) -> dict[str, Distribution]:
        found: dict[str, Distribution] = {}
        for metadata in (path for folder in self.folders for path in matching(folder, "*.dist-info")):
            spelt, _, version = metadata.stem.rpartition("-")
            name = canonicalize_name(spelt)
            found.setdefault(name, Distribution(name, version, metadata))
        return found

    @property
    def cuda_distributions(self) -> list[Distribution]:
        return [one for one in self.distributions.values() if one.is_nvidia or one.cuda_major]

    @property
    def torch(self) -> Distribution | None:
        return self.distributions.get(TORCH)

    @cached_property
    def torch_cuda(self) -> CudaVersion | None:
        installed = installed_torch(self.torch.metadata.parent) if self.torch else None
        return installed.cuda if installed else None

    def pip(self, action: str, *arguments: str) -> str:
        return fixes.pip(self.executable, action, *arguments, with_uv="pip" not in self.distributions)


def find_environment(host: Host, named: str | None) -> PythonEnvironment:
    if named:
        path = Path(named)
        python = _interpreter_in(path) if path.is_dir() else host.which(named)
        if environment := python and _probe(host, python, "--interpreter"):
            return environment
        raise SettingsError(
            f"--interpreter: {named} is no working Python", fix="name a python or a venv's directory"
        )
    own = _probe(host, Path(sys.executable), "the tool's own")
    own = own or PythonEnvironment(Path(sys.executable), "", "the tool's own", ())
    for python, how in _candidates(host):
        if environment := python and _probe(host, python, how):
            # Run by its path from a project's environment, the tool is meant to look at that one.
            prefers_own = how == "PATH" and own.cuda_distributions and not environment.cuda_distributions
            return own if prefers_own else environment
    return own


def _candidates(host: Host) -> Iterator[tuple[Path | None, str]]:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := host.environ.get(variable):
            yield _interpreter_in(Path(prefix)), variable
    for name in ("python", "python3"):
        pythons = [folder / name for folder in host.folders("PATH") if exists(folder / name)]
        # uvx and pipx run put the tool's own environment ahead of the user's.
        yield from ((python, "PATH") for python in sorted(pythons, key=_is_only_the_tools))


def _is_only_the_tools(python: Path) -> bool:
    is_ours = real(python.parent) == real(Path(sys.executable).parent)
    return is_ours and not {"uv", "pipx"}.isdisjoint(Path(sys.prefix).parts)


def _interpreter_in(prefix: Path) -> Path | None:
    places = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
    return next((prefix / place for place in places if exists(prefix / place)), None)


def _probe(host: Host, python: Path, how: str) -> PythonEnvironment | None:
    works, said = host.ask(python, "-c", _PROBE)
    if not works or said.count("\0") < 2:
        return None
    version, *folders = (word.encode().decode("unicode_escape") for word in said.split("\0")[1:-1])
    return PythonEnvironment(
        Path(os.path.normpath(python.absolute())), version, how, tuple(map(Path, filter(None, folders)))
    )
