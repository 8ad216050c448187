"""Compile results and their records, which are copied into the container and out again. Nothing is mounted."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tms_wheelkit import cache
from tms_wheelkit.builder.compile.driver.settings import RECORDS
from tms_wheelkit.builder.compile.install import DRIVER
from tms_wheelkit.builder.container.compilers import CACHE, OBJECTS
from tms_wheelkit.builder.inputs import Attempt
from tms_wheelkit.files import link_or_copy, whole_file

_CACHE, _OBJECTS = CACHE.name, OBJECTS.name


class CompileResults:
    """Each project and target has a cache of its own, since all of it travels with every build."""

    def __init__(self, attempt: Attempt) -> None:
        job, self._attempt = attempt.job, attempt
        name = attempt.inputs.project.name or attempt.source.name
        key = ascii((name, job.arch, str(job.cuda), job.torch)).encode()
        self._cache = cache.section("compiled") / "containers" / hashlib.sha256(key).hexdigest()[:32]
        self._sent: set[Path] = set()

    def pack(self, folder: Path) -> None:
        attempt = self._attempt
        for name in (DRIVER, RECORDS):
            for path in (attempt.folder / name).iterdir():
                _link(path, folder / path.relative_to(attempt.folder))
        for name in (_CACHE, _OBJECTS):
            (folder / name).mkdir()
        for entry in attempt.objects.iterdir() if attempt.objects else ():
            _link(entry, folder / _OBJECTS / entry.name)
        self._sent = set(_files(self._cache))
        for file in self._sent:
            with suppress(FileNotFoundError):  # another build has just removed it
                _link(self._cache / file, folder / _CACHE / file)

    def unpack(self, folder: Path) -> None:
        """`folder` is the container's copy, as the build left it."""
        attempt = self._attempt
        for file in _files(folder):
            top, below = file.parts[0], Path(*file.parts[1:])
            if top == _OBJECTS and attempt.objects and not (attempt.objects / below).exists():
                _replace(attempt.objects / below, folder / file)
            elif top == _CACHE:
                self._sent.discard(below)
                _replace(self._cache / below, folder / file)
            elif top == RECORDS:
                _replace(attempt.folder / file, folder / file)
        for evicted in self._sent:
            (self._cache / evicted).unlink(missing_ok=True)


def _files(folder: Path) -> Iterator[Path]:
    """No links: one from a container could lead anywhere on this machine."""
    for parent, _, names in os.walk(folder):
        paths = (Path(parent, name) for name in names)
        yield from (path.relative_to(folder) for path in paths if path.is_file() and not path.is_symlink())


def _link(path: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    link_or_copy(path, copy)


def _replace(old: Path, new: Path) -> None:
    with whole_file(old) as partial:
        link_or_copy(new, partial)
