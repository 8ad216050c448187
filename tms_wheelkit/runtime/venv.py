"""Make a virtual environment for the target's Python, from wheels that the cache holds unpacked."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from tms_wheelkit import cache, process, progress
from tms_wheelkit.files import DATA, clone_tree, remove_tree
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.platforms import PythonVersion, host_arch
from tms_wheelkit.runtime.host import clean_environment, shell_quote
from tms_wheelkit.runtime.installer import SCRIPT_START, SITE_PACKAGES, unpack_wheel, unpacked_wheels
from tms_wheelkit.runtime.python import TargetPython, provision_python
from tms_wheelkit.runtime.spare_copies import Layer, copy_layers
from tms_wheelkit.session import Session

_RARELY_IMPORTED = re.compile(r"/(tests?|testing|benchmarks)/")
_MODULES_PER_JOB = 50  # each further process that compiles bytecode needs this many to be worth starting
_MODULES_WORTH_A_MESSAGE = 1000


@dataclass(frozen=True)
class Venv:
    """A virtual environment. Its packages are copies with bytecode, so a project's code may write to them."""

    root: Path
    target: TargetPython
    session: Session
    files: set[IndexFile] = field(default_factory=set)  # the wheels that `add` has installed

    @property
    def bin(self) -> Path:
        return self.root / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"

    @property
    def site_packages(self) -> Path:
        return self.root / "lib" / f"python{self.target.version}" / SITE_PACKAGES

    def versions(self) -> dict[str, str]:
        """Return the version of each installed package, by name."""
        versions: dict[str, str] = {}
        for dist_info in self.site_packages.glob("*.dist-info"):
            name, _, version = dist_info.stem.partition("-")
            versions[canonicalize_name(name)] = version
        return versions

    def add(self, files: Sequence[IndexFile]) -> list[Path]:
        """Install an index's wheels in place of any other versions. Return each one's site-packages in the cache."""
        folders = unpacked_wheels(self.session.index, files)
        for file in files:
            self._uninstall(file.name)
        self.files.update(files)
        layers = [Layer(folder, SITE_PACKAGES) for folder in folders]
        layers += [Layer(self._cached_bytecode(folder), private=False) for folder in folders]
        if layers and not self.versions():  # only an empty environment can start from a spare copy
            copy_layers(layers, self.site_packages)
        else:
            for layer in layers:
                source = layer.part / layer.below
                clone_tree(source, self.site_packages, private=layer.private, without=[cache.MANIFEST])
        for folder in folders:
            self._add_scripts_and_data(folder, private=True)
        return [folder / SITE_PACKAGES for folder in folders]

    def add_local_wheel(self, wheel: Path) -> None:
        """Install a wheel from the disk. It is needed only once, so it stays out of the cache."""
        with cache.scratch("wheel") as folder:
            unpack_wheel(wheel, folder)
            clone_tree(folder / SITE_PACKAGES, self.site_packages, private=False)
            self._add_scripts_and_data(folder, private=False)
            if self.target.system:
                self._compile_bytecode(folder / SITE_PACKAGES, self.site_packages)

    def _cached_bytecode(self, unpacked: Path) -> Path:
        """Return the directory in the cache with the bytecode of an unpacked wheel, and compile it first if needed."""
        fill = partial(self._compile_bytecode, unpacked / SITE_PACKAGES)
        return cache.part("bytecode", unpacked.name, self.target.version, fill, movable=True)

    def _add_scripts_and_data(self, unpacked: Path, *, private: bool) -> None:
        """Install an unpacked wheel's files outside site-packages, and make its scripts use this Python."""
        clone_tree(unpacked, self.root, private=private, without=[SITE_PACKAGES, cache.MANIFEST])
        # A #! line cannot hold a path with spaces. The shell takes these lines as an exec, and Python as a string.
        header = os.fsencode(f"#!/bin/sh\n'''exec' {shell_quote(self.python)} \"$0\" \"$@\"\n' '''\n")
        for script in filter(Path.is_file, unpacked.glob("bin/*")):
            with script.open("rb") as file:
                if file.read(len(SCRIPT_START)) != SCRIPT_START:
                    continue
                code = file.read()
            installed = self.bin / script.name
            installed.unlink()
            installed.write_bytes(header + code)
            installed.chmod(0o755)

    def _uninstall(self, name: str) -> None:
        """Remove a package's files, if it is installed."""
        for dist_info in list(self.site_packages.glob("*.dist-info")):
            if canonicalize_name(dist_info.stem.partition("-")[0]) == name:
                for file in PathDistribution(dist_info).files or ():
                    (self.site_packages / file).unlink(missing_ok=True)
                remove_tree(dist_info)

    def _compile_bytecode(self, source: Path, output: Path) -> None:
        """Compile the modules in `source` to bytecode in `output`, with a native Python of the target's version.

        Without bytecode, `import torch` takes a minute under the emulator.
        """
        modules = [
            name
            for name in cache.listing(source)
            if name.endswith(".py") and not _RARELY_IMPORTED.search(name)
        ]
        if not modules:
            return
        if len(modules) > _MODULES_WORTH_A_MESSAGE:
            progress.step(f"Compiling the Python modules of {next(source.glob('*.dist-info')).stem}")
        jobs = min(process.usable_cores(), 1 + len(modules) // _MODULES_PER_JOB)
        command = [self._native_python(), "-IS", DATA / "compile_modules.py", source, output]

        def compile_listed(module_list: Path) -> None:
            """Compile the modules that a file lists, in one process."""
            fix = "run tms-wheelkit cache clean, and try again"
            process.run([*command, module_list], env=clean_environment(), fix=fix)

        with cache.scratch("bytecode") as scratch:
            module_lists = [scratch / str(job) for job in range(jobs)]
            for job, module_list in enumerate(module_lists):
                module_list.write_text("\n".join(modules[job::jobs]), "utf-8")
            process.in_parallel(compile_listed, module_lists, jobs)

    def _native_python(self) -> str | Path:
        """Return a Python of the target's version that runs on this machine without the emulator."""
        if sys.implementation.name == "cpython" and PythonVersion.running() == self.target.version:
            return sys.executable
        return provision_python(host_arch(), self.target.version, self.session).executable


def create_venv(folder: Path, target: TargetPython, session: Session) -> Venv:
    """Create an empty virtual environment. It is written directly, since `-m venv` takes seconds under the emulator."""
    venv = Venv(folder, target, session)
    venv.site_packages.mkdir(parents=True)
    venv.bin.mkdir()
    (folder / "lib64").symlink_to("lib")
    for name in {"python", "python3", f"python{target.version.release}", target.executable.name}:
        (venv.bin / name).symlink_to(target.executable)
    (folder / "pyvenv.cfg").write_text(
        f"home = {target.executable.parent}\ninclude-system-site-packages = false\n",
        "utf-8",
        "surrogateescape",
    )
    return venv
