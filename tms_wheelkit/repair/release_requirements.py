"""Merge the requirements of a release's wheels into one list.

Locking tools read the Requires-Dist of one wheel and use it for every platform, so all wheels must have the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from packaging.requirements import Requirement

from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import PlannedRequirements


@dataclass(frozen=True)
class WheelRequirements:
    """The requirements that one wheel would have if it were repaired alone."""

    platform: Platform
    has_one_python: bool  # False for abi3 and py3 wheels, for which `platform` names only one of many Pythons
    original: frozenset[Requirement]  # the wheel's requirements before the repair
    requires: PlannedRequirements


def merge_requirements(wheels: Sequence[WheelRequirements]) -> PlannedRequirements:
    """Return one list of requirements for all these wheels, under which each still installs what it needs.

    A requirement that only some of the wheels have gets a marker for their platforms.
    """
    widened = _widened_requirements(wheels)
    own_lines = [[widened.get(line, line) for line in wheel.requires.lines] for wheel in wheels]
    shared = PlannedRequirements(
        lines=list(dict.fromkeys(chain.from_iterable(own_lines))),
        extras=list(dict.fromkeys(extra for wheel in wheels for extra in wheel.requires.extras)),
    )
    for wheel in wheels:
        for old, new in wheel.requires.replaced.items():
            shared.replaced[old] = widened.get(new, new)

    for line in list(shared.lines):
        having = [wheel for wheel, lines in zip(wheels, own_lines, strict=True) if line in lines]
        platforms = {wheel.platform for wheel in having}
        lacking = [
            wheel
            for wheel in wheels
            if wheel.platform not in platforms and marker_applies(line, wheel.platform, shared.extras)
        ]
        if lacking:
            shared.replace(line, markers.narrowed(line, _distinguishing_marker(having, lacking)))
    return shared


def _widened_requirements(wheels: Sequence[WheelRequirements]) -> dict[Requirement, Requirement]:
    """Map each requirement whose marker was widened for some wheel to its new form, which suits all the wheels."""
    widened = {}
    for wheel in wheels:
        for old, new in wheel.requires.replaced.items():
            if old.marker != new.marker:
                widened[old] = new
                # Another wheel may have corrected the name or the versions, but kept the old marker.
                widened[markers.with_marker(new, old.marker)] = new
    return widened


def _distinguishing_marker(having: Sequence[WheelRequirements], lacking: Sequence[WheelRequirements]) -> str:
    """Return a marker that is true for the wheels `having` and false for the wheels `lacking`.

    It tests only the architecture if that is enough, or else only the Python version, or else both.
    """
    arches = {wheel.platform.arch for wheel in having}
    if arches.isdisjoint(wheel.platform.arch for wheel in lacking):
        return markers.any_of("platform_machine", arches)
    if _python_versions(having).isdisjoint(_python_versions(lacking)):
        return _python_marker(having, lacking)

    alternatives = []
    for arch in sorted(arches):
        marker = f'platform_machine == "{arch}"'
        python_marker = _python_marker(
            having=[wheel for wheel in having if wheel.platform.arch == arch],
            lacking=[wheel for wheel in lacking if wheel.platform.arch == arch],
        )
        if python_marker:
            marker += f" and ({python_marker})"
        alternatives.append(marker)
    return " or ".join(alternatives)


def _python_marker(having: Sequence[WheelRequirements], lacking: Sequence[WheelRequirements]) -> str:
    """Return a marker on python_version that is true for `having` and false for `lacking`. It may be empty."""
    # No marker can tell a free-threaded Python from the normal one, so both get a requirement that either needs.
    excluded = _python_versions(lacking) - _python_versions(having)
    if excluded and all(wheel.has_one_python for wheel in having):
        return markers.any_of("python_version", _python_versions(having))
    return markers.none_of("python_version", excluded)


def _python_versions(wheels: Sequence[WheelRequirements]) -> set[str]:
    """Return the wheels' Python versions, such as `3.12`."""
    return {wheel.platform.python.release for wheel in wheels}
