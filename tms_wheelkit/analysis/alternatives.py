"""Find the groups of files among which a package chooses at run time, such as one library per torch version."""

import re
from typing import NamedTuple

from packaging.version import Version

from tms_wheelkit.analysis.wheel_files import WheelFiles
from tms_wheelkit.cuda.coverage import without_cuda_version
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.wheel.names import module_path

_NUMBER = re.compile(r"\d+(?:[._]\d+)*")
_TORCH_VERSION = re.compile(r"(?:torch|(?<![a-z])pt)[-_./]?v?([12])[._]?(\d{1,2})(?:[._](\d))?(?!\d)")


class Alternatives(NamedTuple):
    """A group of files of which the package loads only one."""

    files: tuple[InstalledFile, ...]
    is_needed: bool  # importing the package fails unless one of them loads

    @property
    def torch_versions(self) -> dict[InstalledFile, tuple[int, ...]]:
        """The torch version in each file's path. Empty unless every path has one, and they are not all the same."""
        versions = {}
        for file in self.files:
            match = _TORCH_VERSION.search(file.path)
            if not match:
                return {}
            versions[file] = tuple(int(part) for part in match.groups() if part)
        return versions if len(set(versions.values())) > 1 else {}

    def for_torch(self, torch: Version) -> list[InstalledFile]:
        """Return the files whose paths name this minor release of torch."""
        return [file for file, version in self.torch_versions.items() if version[:2] == torch.release[:2]]


class FileGroups:
    """The groups of a wheel's files of which the package loads only one each. A group is worked out on first use."""

    def __init__(self, wheel: WheelFiles) -> None:
        self._wheel = wheel
        self._numbered = _files_differing_in_numbers(wheel)
        self._groups: dict[InstalledFile, Alternatives | None] = {}

    def of(self, file: InstalledFile) -> Alternatives | None:
        """Return the group that a file belongs to, or None if the package has no alternative to it."""
        if file not in self._groups:
            self._groups[file] = None
            files = self._picked_by_number(file) or self._imported_in_branches(file)
            if files:
                is_needed = self._wheel.hints.needs_one_of([each.path for each in files])
                self._groups.update(dict.fromkeys(files, Alternatives(files, is_needed)))
        return self._groups[file]

    def by_torch(self) -> list[Alternatives]:
        """Return the groups whose files are for different versions of torch."""
        groups = (self.of(file) for file in self._wheel.own if _TORCH_VERSION.search(file.path))
        return [group for group in dict.fromkeys(groups) if group and group.torch_versions]

    def _picked_by_number(self, file: InstalledFile) -> tuple[InstalledFile, ...]:
        """Return the files whose paths differ from this file's only in numbers, if the package picks one of them.

        Numbers alone are no proof: _fa2.so and _fa3.so may both be imported, or both be linked.
        """
        wheel = self._wheel
        files = self._numbered.get(file, ())
        # Files that differ only in their CUDA version are left to the CUDA checks.
        if len({without_cuda_version(each.path) for each in files}) < 2:
            return ()
        names = {each.name for each in files} | {wheel.own[each].soname for each in files}
        for other, elf in wheel.own.items():
            if other not in self._numbered and not names.isdisjoint(elf.needed):
                return ()  # an ordinary file links one of them
        if any(wheel.hints.is_asked_for_by_name(each.path) for each in files):
            return ()
        is_picked = (
            Alternatives(files, is_needed=False).torch_versions
            or wheel.hints.completes_name(_name_before_number(files[0].path, files[-1].path))
            or all(wheel.hints.file_naming(each.name) for each in files)
        )
        return files if is_picked else ()

    def _imported_in_branches(self, file: InstalledFile) -> tuple[InstalledFile, ...]:
        """Return a module with those that an `if` or `try` imports in its place, or nothing if there are none."""
        modules = self._wheel.hints.imported_in_place_of(file.path)
        others = [other for other in self._wheel.own if module_path(other.path) in modules]
        return (file, *others) if others else ()


def _files_differing_in_numbers(wheel: WheelFiles) -> dict[InstalledFile, tuple[InstalledFile, ...]]:
    """Map each file to the group of files whose paths differ only in numbers. Leave out files that have no group."""
    by_pattern: dict[str, list[InstalledFile]] = {}
    for file in wheel.own:
        # Numbers in the suffix are a Python's or a soname's version, which the package does not pick.
        stem = re.sub(r"\.(so(\.\d+)*|(cpython|abi3).*)$", "", file.path)
        suffix = file.path[len(stem) :]
        by_pattern.setdefault(_NUMBER.sub("#", stem) + suffix, []).append(file)
    groups: dict[InstalledFile, tuple[InstalledFile, ...]] = {}
    for files in by_pattern.values():
        if len(files) > 1:
            groups.update(dict.fromkeys(files, tuple(files)))
    return groups


def _name_before_number(path: str, other_path: str) -> str:
    """Return the start of a file or folder name, up to the first number in which two paths differ."""
    numbers = zip(_NUMBER.finditer(path), _NUMBER.finditer(other_path), strict=True)
    differing = next(number for number, other in numbers if number[0] != other[0])
    return path[: differing.start()].rpartition("/")[2]
