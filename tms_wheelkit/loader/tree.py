"""The files that an installation would hold. Paths count from site-packages, and the host plays no part."""

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.model import Distribution
from tms_wheelkit.platforms import Arch, PythonVersion

# Stands for the environment's directory, whose name no search path can know.
_PREFIX = "/<environment>"


@dataclass(frozen=True, eq=False)
class File:
    """An installed file, of the wheel or of one of its requirements."""

    path: str
    read: Callable[[], Elf | None]  # None where the facts are not to be had
    distribution: Distribution | None = None  # None for the wheel's own files
    member: str | None = None

    @classmethod
    def own(cls, path: str, member: str, elf: Elf) -> "File":
        return cls(path, lambda: elf, member=member)

    @cached_property
    def elf(self) -> Elf | None:
        return self.read()

    @cached_property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @cached_property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def label(self) -> str:
        return f"{self.path} of {self.distribution.name}" if self.distribution else self.member or self.path


class Tree:
    def __init__(
        self, files: Iterable[File], other_paths: Iterable[str], arch: Arch, python: PythonVersion
    ) -> None:
        """Where two files share a path the first counts. `other_paths` only make their directories exist."""
        self.arch = arch
        self._site = f"{_PREFIX}/lib/python{python}/site-packages"
        self._files: dict[str, File] = {}
        self._by_name: dict[str, list[File]] = {}
        for file in files:
            if self._files.setdefault(file.path, file) is file:
                self._by_name.setdefault(file.name, []).append(file)
        self._other_paths = list(other_paths)
        self._walks: dict[tuple[str, str], str | None] = {}

    @cached_property
    def _folders(self) -> set[str]:
        folders: set[str] = set()
        for folder in {"", *(path.rpartition("/")[0] for path in (*self._files, *self._other_paths))}:
            full = self._full(folder)
            while full not in folders:
                folders.add(full)
                full = posixpath.dirname(full)
        return folders

    def at(self, path: str) -> File | None:
        return self._files.get(path)

    def named(self, name: str) -> list[File]:
        return self._by_name.get(name, [])

    def has_folder(self, folder: str) -> bool:
        return self._full(folder) in self._folders

    def walk(self, start: str, steps: str) -> str | None:
        """Follow a relative path as the kernel does: `..` leads nowhere from a directory that does not exist."""
        if (start, steps) not in self._walks:
            self._walks[start, steps] = self._walk(start, steps)
        return self._walks[start, steps]

    def _walk(self, start: str, steps: str) -> str | None:
        here = self._full(start)
        for step in steps.split("/"):
            if step == ".." and (here not in self._folders or here == _PREFIX):
                return None
            here = posixpath.normpath(f"{here}/{step}")
        return "" if here == self._site else posixpath.relpath(here, self._site)

    def entry_for(self, start: str, folder: str) -> str:
        """The search path entry that leads from `start` to `folder`."""
        steps = posixpath.relpath(self._full(folder), self._full(start))
        return "$ORIGIN" if steps == "." else f"$ORIGIN/{steps}"

    def _full(self, path: str) -> str:
        return posixpath.normpath(f"{self._site}/{path}")
