"""Install a wheel's resolved requirements one by one, each only when the load needs it.

While the probe imports the wheel, it asks for each module or project that it cannot find (see probe.py).
A large requirement that nothing imports is then never downloaded. For xgboost, which requires NCCL, that saves
240 MB and over half the time.
"""

import posixpath
from collections.abc import Collection, Iterable
from zipfile import ZipFile

from packaging.utils import canonicalize_name

from tms_wheelkit import net, process
from tms_wheelkit.index.model import IndexFile, Resolution
from tms_wheelkit.runtime.venv import Venv
from tms_wheelkit.wheel.names import installed_path

# How many parts of a dotted name are listed: enough for namespaces that projects share, such as nvidia.cu13.lib.
_MODULE_DEPTH = 3


class OnDemandRequirements:
    """The requirements that may be installed in an environment. Those in `waiting` are not installed yet."""

    def __init__(self, resolution: Resolution, venv: Venv, own_name: str = "") -> None:
        """`own_name` is the project of the wheel under test."""
        self._venv = venv
        self._index = venv.session.index
        self._distributions = {str(each.name): each for each in resolution.installed}
        files = [self._index.file_of(distribution) for distribution in resolution.installed]
        # A plugin may require the project under test, whose published wheel must not replace the one being loaded.
        self.files = [file for file in files if file.name != own_name]
        self.waiting = {str(file.name): file for file in self.files if file not in venv.files}
        self._modules_by_project: dict[str, set[str]] = {}

    def install(self, names: Iterable[str]) -> bool:
        """Install these projects and all that they require. Return whether any was not installed before."""
        files = []
        queue = list(names)
        for name in queue:
            file = self.waiting.pop(canonicalize_name(name), None)
            if file:
                files.append(file)
                queue += [requirement.name for requirement in self._distributions[file.name].requires]
        self._venv.add(files)
        return bool(files)

    def with_libraries(self, libraries: Collection[str]) -> list[str]:
        """Return the projects, not yet installed, that hold a library with one of these file names."""
        return [
            name
            for name in self.waiting
            if any(posixpath.basename(path) in libraries for path in self._distributions[name].libraries)
        ]

    def with_module(self, module: str) -> list[str]:
        """Return the projects, not yet installed, that hold a module or package."""
        if not self._modules_by_project:
            modules = process.in_parallel(self._modules_of, list(self.waiting.values()), net.CONNECTIONS)
            self._modules_by_project = dict(zip(self.waiting, modules, strict=True))
        return [name for name in self.waiting if module in self._modules_by_project[name]]

    def _modules_of(self, file: IndexFile) -> set[str]:
        """Return the modules of a wheel on the index. Only its ZIP directory is downloaded."""
        index = self._index
        return set(index.cached_fact(file, "modules", lambda: index.read_archive(file, _module_names)))


def _module_names(wheel: ZipFile) -> list[str]:
    """Return the dotted names of a wheel's modules and directories, up to _MODULE_DEPTH parts long."""
    names = set()
    for member in wheel.namelist():
        *parts, filename = installed_path(member).split("/")
        if filename.endswith((".py", ".pyc", ".so")):
            parts.append(filename.partition(".")[0])
        for depth in range(1, _MODULE_DEPTH + 1):
            names.add(".".join(parts[:depth]))
    return sorted(names)
