"""The output directory of `build -r`, with a record of the files that this command wrote there."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import Version

from tms_wheelkit.builder.source.leftovers import WHEELHOUSE_RECORD
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.files import atomic_write, check_output_folder
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.contents import parse_requirement
from tms_wheelkit.index.model import IndexFile
from tms_wheelkit.report.model import WheelSummary

LOCKED_FILE = "locked.txt"
_MAX_NAME_BYTES = 255


class _WrittenFile(msgspec.Struct):
    """A file that this command wrote."""

    sha256: str
    build: str | None = None  # the key of the build that made it
    torch: str | None = None  # the version that it was built against
    recipe: str | None = None  # the project whose recipe the build used
    patches: tuple[str, ...] = ()  # the names of those that the build applied


class _WheelhouseRecord(msgspec.Struct):
    """The content of the record file."""

    files: dict[str, _WrittenFile]
    failed: list[str] = []  # the keys of the builds whose last attempt failed
    undeclared: dict[str, list[str]] = {}  # by a wheel's file name, what it imports without requiring it

    def __post_init__(self) -> None:
        """Raise ValueError if an edit has left a path outside the directory, or an invalid requirement."""
        for name in self.files:
            if Path(name).name != name or "\0" in name or len(os.fsencode(name)) > _MAX_NAME_BYTES:
                raise ValueError(name)
        for requirements in self.undeclared.values():
            if not all(map(parse_requirement, requirements)):
                raise ValueError(requirements)


class Wheelhouse:
    """The output directory. It never overwrites or removes a file that the record does not list unchanged.

    A run may be interrupted at any point. So a file is recorded before it is written, and locked.txt is
    removed before any wheel changes.
    """

    def __init__(self, folder: Path, inputs: Iterable[Path], index: Index) -> None:
        """Check that the directory and its locked.txt may be written, and read the record of earlier runs."""
        self.folder = folder
        self._index = index
        self._inputs = set(map(os.path.realpath, inputs))
        check_output_folder(folder)
        self._record = _read_record(folder / WHEELHOUSE_RECORD)
        self._check_may_write(LOCKED_FILE)

    def hash_of(self, name: str) -> str | None:
        """Return the SHA-256 of a file in the directory, or None if there is no such file."""
        path = self.folder / name
        return self._cached_hash(path) if path.is_file() else None

    def has(self, file: IndexFile) -> bool:
        """Return whether a published wheel is in the directory. If the index gives no hash, this downloads it."""
        actual = self.hash_of(file.filename)
        if not actual:
            return False
        expected = file.sha256 or self._cached_hash(self._index.download(file))
        return actual == expected

    def find_built_wheel(self, build_key: str, torch: Version | None) -> Path | None:
        """Return the wheel of an earlier build with this key, unless it was built against another torch."""
        for name, written in self._record.files.items():
            fits_torch = not torch or written.torch in (None, str(torch))
            if written.build == build_key and fits_torch and self._is_as_written(name):
                return self.folder / name
        return None

    def has_failed(self, build_key: str) -> bool:
        """Return whether the last build with this key failed."""
        return build_key in self._record.failed

    def record_build(self, build_key: str, *, has_failed: bool) -> None:
        """Record whether the build with this key failed."""
        self._record.failed = [key for key in self._record.failed if key != build_key]
        if has_failed:
            self._record.failed.append(build_key)
        self._save_record()

    def undeclared_requirements(self, filename: str) -> list[str]:
        """Return the requirements that a load has shown a wheel to need, though it does not declare them."""
        return self._record.undeclared.get(filename, [])

    def record_undeclared(self, filename: str, requirement: str) -> None:
        """Record that a wheel does not import without this requirement."""
        self._record.undeclared.setdefault(filename, []).append(requirement)
        self._save_record()

    def recipe_and_patches(self, filename: str) -> tuple[str | None, tuple[str, ...]]:
        """Return the names of the recipe and the patches that a wheel in the directory was built with."""
        written = self._record.files.get(filename)
        return (written.recipe, written.patches) if written else (None, ())

    def add_published(self, wheel: Path) -> None:
        """Copy a downloaded wheel into the directory."""
        self._add(wheel, _WrittenFile(self._cached_hash(wheel)))

    def add_built(self, wheel: WheelSummary, build_key: str) -> Path:
        """Copy a wheel into the directory, record how it was built, and return its path there."""
        path = Path(wheel.path)
        sha256 = self._cached_hash(path)
        return self._add(path, _WrittenFile(sha256, build_key, wheel.torch, wheel.recipe, wheel.patches))

    def _add(self, wheel: Path, written: _WrittenFile) -> Path:
        """Copy a wheel into the directory, unless it is there already, and return its path there."""
        path = self.folder / wheel.name
        if self.hash_of(wheel.name) != written.sha256:
            self._check_may_write(wheel.name)
            self.remove_locked_file()
            self._prepare_to_write(wheel.name, written)
            with atomic_write(path) as partial:
                shutil.copyfile(wheel, partial)
        elif written.build and self._is_as_written(wheel.name):
            self._record.files[wheel.name] = written
            self._save_record()
        return path

    def remove_locked_file(self) -> None:
        """Remove locked.txt, whose presence says that the directory is complete and has passed."""
        self._remove(LOCKED_FILE)

    def write_locked_file(self, text: str, wheels: Collection[str]) -> None:
        """Write locked.txt, after removing the wheels of earlier runs that are not among `wheels`."""
        written = _WrittenFile(hashlib.sha256(text.encode()).hexdigest())
        is_current = self.hash_of(LOCKED_FILE) == written.sha256
        if not is_current:
            self._check_may_write(LOCKED_FILE)
            self.remove_locked_file()
        for name in self._record.files.keys() - {LOCKED_FILE, *wheels}:
            self._remove(name)
        if not is_current:
            self._prepare_to_write(LOCKED_FILE, written)
            with atomic_write(self.folder / LOCKED_FILE) as partial:
                partial.write_bytes(text.encode())

    def _cached_hash(self, path: Path) -> str:
        """Return a file's SHA-256 through the index client, which reads the file again only if it has changed."""
        file = IndexFile(canonicalize_name("file"), Version("0"), path.name, path.absolute().as_uri())
        return self._index.content_hash(file)

    def _is_as_written(self, name: str) -> bool:
        """Return whether this command wrote the file, and nobody has changed it since."""
        written = self._record.files.get(name)
        return written is not None and self.hash_of(name) == written.sha256

    def _is_input(self, name: str) -> bool:
        """Return whether the file is one of this run's requirements files, or a wheel that they name."""
        return os.path.realpath(self.folder / name) in self._inputs

    def _check_may_write(self, name: str) -> None:
        """Check that writing this file would overwrite neither an input nor a file of the user's."""
        path = self.folder / name
        if self._is_input(name):
            raise SettingsError(
                f"the result would overwrite the input {path}", fix="name another --output-dir"
            )
        if os.path.lexists(path) and not self._is_as_written(name):
            raise SettingsError(
                f"{path} is in the way, and is not as this command wrote it",
                fix="move it away, or name another --output-dir",
            )

    def _prepare_to_write(self, name: str, written: _WrittenFile) -> None:
        """Remove the old file of this name, and record the one that is about to be written."""
        self._remove(name)
        self._record.files[name] = written
        self._save_record()

    def _remove(self, name: str) -> None:
        """Take a file off the record, and delete it if unchanged. A file that this run reads as input stays."""
        if name in self._record.files and not self._is_input(name):
            if self._is_as_written(name):
                (self.folder / name).unlink()
            del self._record.files[name]
            self._save_record()

    def _save_record(self) -> None:
        with atomic_write(self.folder / WHEELHOUSE_RECORD) as partial:
            partial.write_bytes(msgspec.json.encode(self._record))


def _read_record(path: Path) -> _WheelhouseRecord:
    """Return the record that an earlier run left, or an empty one."""
    if not os.path.lexists(path):
        return _WheelhouseRecord(files={})
    try:
        return msgspec.json.decode(path.read_bytes(), type=_WheelhouseRecord)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise SettingsError(f"{path} is damaged", fix="empty the directory, or name another") from None
