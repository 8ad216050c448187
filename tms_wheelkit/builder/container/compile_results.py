"""Copy the compiler driver, its records and the compile cache into a container, and the results back out."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.settings import RECORDS
from tms_wheelkit.builder.compile.install import DRIVER_DIR_NAME
from tms_wheelkit.builder.inputs import BuildAttempt
from tms_wheelkit.files import atomic_write, link_or_copy, remove_tree

# Subdirectories of the container's attempt directory.
CACHE_DIR_NAME = "cache"
OBJECTS_DIR_NAME = "objects"
_MOST_BYTES_KEPT = 5 << 30  # in the caches of all projects together


class CompileResults:
    """The compile cache and the records of one attempt, on their way into a container and back.

    The whole cache is copied in and out with every build, so each project and target has a cache of its own.
    """

    def __init__(self, attempt: BuildAttempt) -> None:
        """Choose the compile cache's directory by the project, architecture, CUDA and torch."""
        job = attempt.job
        project_name = attempt.inputs.project.name or attempt.project_copy.name
        key = ascii((project_name, job.arch, str(job.cuda), job.torch)).encode()
        self._attempt = attempt
        self._cache = cache.section("compiled") / "containers" / hashlib.sha256(key).hexdigest()[:32]
        self._sent: set[Path] = set()  # the cache's files that went into the container

    def pack(self, folder: Path) -> None:
        """Fill `folder`, the attempt's directory in the container, with the driver, its records and cached objects."""
        attempt = self._attempt
        for name in (DRIVER_DIR_NAME, RECORDS):
            for file in _regular_files(attempt.folder / name):
                _add_file(attempt.folder / name / file, folder / name / file)
        (folder / CACHE_DIR_NAME).mkdir()
        (folder / OBJECTS_DIR_NAME).mkdir()
        if attempt.objects:
            for entry in attempt.objects.iterdir():
                _add_file(entry, folder / OBJECTS_DIR_NAME / entry.name)
        self._sent = set(_regular_files(self._cache))
        for file in self._sent:
            with suppress(FileNotFoundError):  # another build has just removed it
                _add_file(self._cache / file, folder / CACHE_DIR_NAME / file)

    def unpack(self, folder: Path) -> None:
        """Take the records and the compile results from `folder`, a copy of the container's attempt directory."""
        attempt = self._attempt
        evicted = set(self._sent)
        for file in _regular_files(folder):
            top, rest = file.parts[0], Path(*file.parts[1:])
            if top == OBJECTS_DIR_NAME and attempt.objects and not (attempt.objects / rest).exists():
                _replace_file(folder / file, attempt.objects / rest)
            elif top == CACHE_DIR_NAME:
                evicted.discard(rest)
                _replace_file(folder / file, self._cache / rest)
            elif top == RECORDS:
                _replace_file(folder / file, attempt.folder / file)
        for file in evicted:
            (self._cache / file).unlink(missing_ok=True)
        cache.mark_used(self._cache)
        with suppress(OSError):  # another build may be removing the same caches
            _remove_oldest_caches(self._cache.parent)


def _remove_oldest_caches(parent: Path) -> None:
    """Remove the projects' caches that were used least recently, until the rest fit the limit. The newest stays."""
    newest_first = sorted(parent.iterdir(), key=os.path.getmtime, reverse=True)
    total = 0
    for folder in newest_first:
        total += sum((folder / file).stat().st_size for file in _regular_files(folder))
        if total > _MOST_BYTES_KEPT and folder != newest_first[0]:
            remove_tree(folder)


def _regular_files(folder: Path) -> Iterator[Path]:
    """Yield the relative path of each file below a directory, except links.

    A link from a container could point anywhere on this machine.
    """
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if path.is_file() and not path.is_symlink():
                yield path.relative_to(folder)


def _add_file(source: Path, destination: Path) -> None:
    """Link or copy a file to a new path, and create the directories for it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    link_or_copy(source, destination)


def _replace_file(source: Path, destination: Path) -> None:
    """Link or copy a file, atomically replacing any file at the destination."""
    with atomic_write(destination) as partial:
        link_or_copy(source, partial)
