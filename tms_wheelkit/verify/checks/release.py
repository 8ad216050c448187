"""Check the wheels of one release against each other."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from packaging.requirements import Requirement

from tms_wheelkit.analysis.cuda_use import binaries_use_cuda
from tms_wheelkit.analysis.target import arch_of, arches_of, host_binaries, platform_tags
from tms_wheelkit.platforms import Arch
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.findings import BUILD_WITH_CUDA, error, finding, warning
from tms_wheelkit.wheel.inventory import Inventory


class ReleaseWheel(NamedTuple):
    """The few facts about a wheel that are kept, after it has been checked, for the checks of its release."""

    path: str
    name: str
    version: str
    arches: Sequence[Arch]
    is_pure: bool
    requires: frozenset[Requirement]
    is_published: bool
    holds_cuda: bool | None = None  # None for a wheel that has no binaries, or that was not read

    @classmethod
    def of(cls, inventory: Inventory, label: str, *, is_published: bool) -> "ReleaseWheel":
        """Collect the facts from a wheel's inventory."""
        has_binaries = arch_of(inventory) and any(host_binaries(inventory))
        return cls(
            path=label,
            name=inventory.name,
            version=str(inventory.version),
            arches=arches_of(inventory),
            is_pure=platform_tags(inventory) == ["any"],
            requires=frozenset(inventory.metadata.requires),
            is_published=is_published,
            holds_cuda=binaries_use_cuda(inventory) if has_binaries else None,
        )


def _group_into_releases(wheels: Sequence[ReleaseWheel]) -> Iterator[list[ReleaseWheel]]:
    """Group wheels by name and version, and also by directory (such as cu128/ and cu130/) if file names repeat."""
    groups: dict[tuple[str, str], list[ReleaseWheel]] = {}
    for wheel in wheels:
        groups.setdefault((wheel.name, wheel.version), []).append(wheel)
    for group in groups.values():
        file_names = {PurePath(wheel.path).name for wheel in group}
        if len(file_names) == len(group):
            yield group
        else:
            for folder in dict.fromkeys(PurePath(wheel.path).parent for wheel in group):
                yield [wheel for wheel in group if PurePath(wheel.path).parent == folder]


def check_same_requirements(wheels: Sequence[ReleaseWheel]) -> Iterator[Finding]:
    """Check that all wheels of a release have the same Requires-Dist. uv and Poetry lock one's for every platform."""
    for first, *others in _group_into_releases(wheels):
        for other in others:
            difference = sorted(map(str, first.requires ^ other.requires))
            if not difference:
                continue
            quoted = join_names(f"`{requirement}`" for requirement in difference)
            message = f"Requires-Dist differs from that of {PurePath(first.path).name} in {quoted}"
            fix = "give every wheel the same list, with markers; one repair call on all of them does so"
            found = warning("release-inconsistent", None, message, subject=other.name, fix=fix)
            yield replace(found, wheel=other.path)


def check_all_use_cuda(wheels: Sequence[ReleaseWheel]) -> Iterator[Finding]:
    """Warn of a wheel whose binaries do not use CUDA, although another wheel of its release does."""
    for release in _group_into_releases(wheels):
        with_cuda = [wheel for wheel in release if wheel.holds_cuda]
        if not with_cuda:
            continue
        message = (
            f"the wheel neither has device code nor uses CUDA, but {PurePath(with_cuda[0].path).name} does"
        )
        found = warning("no-gpu-code", None, message, fix=BUILD_WITH_CUDA)
        for wheel in release:
            if wheel.holds_cuda is False:
                yield replace(found, wheel=wheel.path)


def check_architectures(
    wheels: Sequence[ReleaseWheel], *, expected: Collection[Arch], asked: Collection[Arch]
) -> Iterator[Finding]:
    """Warn if a release has no wheel for an `expected` architecture. It is an error if that is also in `asked`."""
    for release in _group_into_releases(wheels):
        for arch in expected:
            if not any(arch in wheel.arches or wheel.is_pure for wheel in release):
                message = f"{release[0].name} {release[0].version} has no {arch} wheel"
                fix = f"build one with --arch {arch}; PyPI takes new files for 14 days, and then needs a new version"
                severity: Severity = "error" if arch in asked else "warning"
                yield finding(severity, "release-incomplete", None, message, subject=arch, fix=fix)


def check_has_linux_wheel(
    wheels: Sequence[ReleaseWheel], *, wants_binaries_checked: bool
) -> Iterator[Finding]:
    """Fail a release with no wheel for a supported platform, unless only its local archives are to be checked."""
    for release in _group_into_releases(wheels):
        must_have_one = wants_binaries_checked or release[0].is_published
        if must_have_one and not any(wheel.arches or wheel.is_pure for wheel in release):
            message = f"{release[0].name} {release[0].version} has no wheel for Linux with glibc, so it was not checked"
            yield error(
                "release-incomplete", None, message, fix="name a manylinux wheel for aarch64 or x86_64"
            )
