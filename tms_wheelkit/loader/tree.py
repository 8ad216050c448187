"""The files that an installation would have. Paths are relative to site-packages, and no disk is read."""

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.platforms import Arch, PythonVersion

# Stands for the environment's directory, whose name no search path can know.
_PREFIX = "/<environment>"


@dataclass(frozen=True, eq=False)
class InstalledFile:
    """An installed file, of the wheel or of one of its requirements."""

    path: str
    read: Callable[[], Elf | None]  # returns None if the facts are not available
    distribution: ResolvedPackage | None = None  # None for the wheel's own files
    member: str | None = None  # its name in the wheel, for the wheel's own files

    @classmethod
    def from_wheel(cls, path: str, member: str, elf: Elf) -> "InstalledFile":
        """Return a file of the wheel itself, whose ELF facts are already known."""
        return cls(path, lambda: elf, member=member)

    @cached_property
    def elf(self) -> Elf | None:
        """The file's ELF facts, which are read on first use. None if they are not available."""
        return self.read()

    @cached_property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @cached_property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def label(self) -> str:
        """The file's name for messages: its member name, or its path and the package that it comes from."""
        if self.distribution:
            return f"{self.path} of {self.distribution.name}"
        return self.member or self.path


class InstalledTree:
    """The installed files of a wheel and its requirements, by path and by name."""

    def __init__(
        self, files: Iterable[InstalledFile], other_paths: Iterable[str], arch: Arch, python: PythonVersion
    ) -> None:
        """If two files have the same path, the first counts. `other_paths` only make their folders exist."""
        self.arch = arch
        self._site = f"{_PREFIX}/lib/python{python}/site-packages"
        self._files: dict[str, InstalledFile] = {}
        self._by_name: dict[str, list[InstalledFile]] = {}
        for file in files:
            if self._files.setdefault(file.path, file) is file:
                self._by_name.setdefault(file.name, []).append(file)
        self._other_paths = list(other_paths)
        self._walks: dict[tuple[str, str], str | None] = {}

    @cached_property
    def _folders(self) -> set[str]:
        """The absolute path of every directory that exists."""
        folders: set[str] = set()
        parents = {path.rpartition("/")[0] for path in [*self._files, *self._other_paths]}
        for folder in parents | {""}:
            full = self._absolute(folder)
            while full not in folders:
                folders.add(full)
                full = posixpath.dirname(full)
        return folders

    def at(self, path: str) -> InstalledFile | None:
        """Return the file at a path, or None."""
        return self._files.get(path)

    def named(self, name: str) -> list[InstalledFile]:
        """Return the files with this name, in any folder."""
        return self._by_name.get(name, [])

    def has_folder(self, folder: str) -> bool:
        """Return whether a directory exists in the installation."""
        return self._absolute(folder) in self._folders

    def walk(self, start: str, steps: str) -> str | None:
        """Return the path that the relative path `steps` leads to from the folder `start`, or None.

        As for the kernel, `..` leads nowhere from a directory that does not exist. Nor may it leave the environment.
        """
        if (start, steps) not in self._walks:
            self._walks[start, steps] = self._walk(start, steps)
        return self._walks[start, steps]

    def _walk(self, start: str, steps: str) -> str | None:
        """Do the work of `walk`, which caches the results."""
        here = self._absolute(start)
        for step in steps.split("/"):
            if step == ".." and (here not in self._folders or here == _PREFIX):
                return None
            here = posixpath.normpath(f"{here}/{step}")
        return "" if here == self._site else posixpath.relpath(here, self._site)

    def entry_for(self, start: str, folder: str) -> str:
        """Return the $ORIGIN search path entry that leads from the folder `start` to `folder`."""
        steps = posixpath.relpath(self._absolute(folder), self._absolute(start))
        return "$ORIGIN" if steps == "." else f"$ORIGIN/{steps}"

    def _absolute(self, path: str) -> str:
        """Return a path as an absolute one, in an imaginary environment."""
        return posixpath.normpath(f"{self._site}/{path}")
