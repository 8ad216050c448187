"""What holds across the wheels of one release."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from packaging.requirements import Requirement

from tms_wheelkit.platforms import Arch
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.findings import BUILD_WITH_CUDA, warning


class Sibling(NamedTuple):
    """The little that is kept of each wheel once it has been checked."""

    path: str
    name: str
    version: str
    arch: Arch | None
    is_pure: bool
    requires: frozenset[Requirement]
    is_published: bool
    holds_cuda: bool | None = None  # None for one without binaries, or that was not read


def _releases(wheels: Sequence[Sibling]) -> Iterator[list[Sibling]]:
    """Wheels of one file name cannot be one release: their directories, such as cu128/ and cu130/, part them."""
    groups: dict[tuple[str, str], list[Sibling]] = {}
    for wheel in wheels:
        groups.setdefault((wheel.name, wheel.version), []).append(wheel)
    for group in groups.values():
        if len({PurePath(wheel.path).name for wheel in group}) == len(group):
            yield group
        else:
            for folder in dict.fromkeys(PurePath(wheel.path).parent for wheel in group):
                yield [wheel for wheel in group if PurePath(wheel.path).parent == folder]


def inconsistent(wheels: Sequence[Sibling]) -> Iterator[Finding]:
    """uv and Poetry read one wheel's requirements and lock them for every platform."""
    for first, *others in _releases(wheels):
        for other in others:
            if difference := sorted(map(str, first.requires ^ other.requires)):
                found = warning(
                    "release-inconsistent",
                    None,
                    f"Requires-Dist differs from that of {PurePath(first.path).name} in "
                    + some(f"`{requirement}`" for requirement in difference),
                    subject=other.name,
                    fix="give every wheel the same list, with markers; one repair call on all of them does so",
                )
                yield replace(found, wheel=other.path)


def without_cuda(wheels: Sequence[Sibling]) -> Iterator[Finding]:
    for release in _releases(wheels):
        if other := next((wheel for wheel in release if wheel.holds_cuda), None):
            message = f"the wheel neither has device code nor uses CUDA, but {PurePath(other.path).name} does"
            for wheel in release:
                if wheel.holds_cuda is False:
                    yield replace(
                        warning("no-gpu-code", None, message, fix=BUILD_WITH_CUDA), wheel=wheel.path
                    )


def incomplete(wheels: Sequence[Sibling], expected: Collection[Arch]) -> Iterator[Finding]:
    for release in _releases(wheels):
        for arch in expected:
            if not any(wheel.arch == arch or wheel.is_pure for wheel in release):
                message = f"{release[0].name} {release[0].version} has no {arch} wheel"
                fix = f"build one with --arch {arch}; PyPI takes new files for 14 days, and then needs a new version"
                yield warning("release-incomplete", None, message, subject=arch, fix=fix)
