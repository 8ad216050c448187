"""Build and edit the environment markers of requirements."""

import re
from collections.abc import Collection

from packaging.markers import Marker
from packaging.requirements import Requirement

from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.platforms import ARCHES

LINUX = 'platform_system == "Linux"'
# A comparison with platform_machine, in the form that `packaging` prints.
_MACHINE_TEST = re.compile(
    r'platform_machine (?:==|!=|in|not in) "[^"]*"|"[^"]*" (?:==|!=|in|not in) platform_machine'
)
_WINDOWS_MACHINE = "AMD64"


def with_marker(requirement: Requirement, marker: Marker | None) -> Requirement:
    """Return a copy of a requirement with another marker, or with none."""
    copy = Requirement(str(requirement))
    copy.marker = marker
    return copy


def narrowed(requirement: Requirement, *conditions: str) -> Requirement:
    """Return a copy of a requirement that applies only where these conditions are also true. Empty ones are skipped."""
    parts = [str(part) for part in (requirement.marker, *conditions) if part]
    text = " and ".join(f"({part})" if " or " in part else part for part in parts)
    return with_marker(requirement, Marker(text) if text else None)


def any_of(variable: str, values: Collection[str]) -> str:
    """Return a marker that is true if the variable has one of these values."""
    return " or ".join(f'{variable} == "{value}"' for value in sorted(values))


def none_of(variable: str, values: Collection[str]) -> str:
    """Return a marker that is true if the variable has none of these values."""
    return " and ".join(f'{variable} != "{value}"' for value in sorted(values))


def is_for_other_arch(requirement: Requirement, platform: Platform, extras: Collection[str]) -> bool:
    """Return whether a requirement does not apply on the platform, but would on another architecture."""
    if marker_applies(requirement, platform, extras):
        return False
    return any(marker_applies(requirement, Platform(arch, platform.python), extras) for arch in ARCHES)


def widened(requirement: Requirement, platform: Platform) -> Requirement:
    """Return a copy of a requirement in which each test for the other architecture becomes a test for Linux."""

    def widen_test(match: re.Match[str]) -> str:
        """Return the replacement for one comparison with platform_machine."""
        test = match[0]
        machines = (*ARCHES, _WINDOWS_MACHINE)
        passing = {machine for machine in machines if Marker(test).evaluate({"platform_machine": machine})}
        if platform.arch in passing or passing.isdisjoint(ARCHES):
            return test
        if _WINDOWS_MACHINE in passing:
            return f"({test} or {LINUX})"  # it must stay true on Windows
        return LINUX

    text = _MACHINE_TEST.sub(widen_test, str(requirement.marker))
    text = text.replace(f"{LINUX} and {LINUX}", LINUX)
    return with_marker(requirement, Marker(text))
