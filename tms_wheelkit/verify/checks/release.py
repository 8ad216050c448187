"""What holds across the wheels of one release."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from packaging.requirements import Requirement

from tms_wheelkit.platforms import Arch
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.findings import BUILD_WITH_CUDA, error, finding, warning


class Sibling(NamedTuple):
    """The little that is kept of each wheel once it has been checked."""

    path: str
    name: str
    version: str
    arches: Sequence[Arch]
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


def incomplete(
    wheels: Sequence[Sibling], expected: Collection[Arch], asked: Collection[Arch]
) -> Iterator[Finding]:
    """`asked` are the architectures that this very run was to check."""
    for release in _releases(wheels):
        for arch in expected:
            if not any(arch in wheel.arches or wheel.is_pure for wheel in release):
                message = f"{release[0].name} {release[0].version} has no {arch} wheel"
                fix = f"build one with --arch {arch}; PyPI takes new files for 14 days, and then needs a new version"
                severity: Severity = "error" if arch in asked else "warning"
                yield finding(severity, "release-incomplete", None, message, subject=arch, fix=fix)


def unchecked(wheels: Sequence[Sibling], is_more_asked: bool) -> Iterator[Finding]:
    """Fail a release none of whose wheels we can look into, unless the user wants only their archives checked."""
    for release in _releases(wheels):
        is_wanted = is_more_asked or release[0].is_published
        if is_wanted and not any(wheel.arches or wheel.is_pure for wheel in release):
            message = f"{release[0].name} {release[0].version} has no wheel for Linux with glibc, so it was not checked"
            yield error(
                "release-incomplete", None, message, fix="name a manylinux wheel for aarch64 or x86_64"
            )
