"""Building and editing a requirement's marker."""

import re
from collections.abc import Collection

from packaging.markers import Marker
from packaging.requirements import Requirement

from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import applies
from tms_wheelkit.platforms import ARCHES

LINUX = 'platform_system == "Linux"'
# As packaging prints them.
_MACHINE_TEST = re.compile(
    r'platform_machine (?:==|!=|in|not in) "[^"]*"|"[^"]*" (?:==|!=|in|not in) platform_machine'
)
_WINDOWS_MACHINE = "AMD64"


def with_marker(requirement: Requirement, marker: Marker | None) -> Requirement:
    copy = Requirement(str(requirement))
    copy.marker = marker
    return copy


def narrowed(requirement: Requirement, *conditions: str) -> Requirement:
    """The requirement, in force only where the conditions hold too."""
    parts = [str(part) for part in (requirement.marker, *conditions) if part]
    text = " and ".join(f"({part})" if " or " in part else part for part in parts)
    return with_marker(requirement, Marker(text) if text else None)


def any_of(variable: str, values: Collection[str]) -> str:
    return " or ".join(f'{variable} == "{value}"' for value in sorted(values))


def none_of(variable: str, values: Collection[str]) -> str:
    return " and ".join(f'{variable} != "{value}"' for value in sorted(values))


def is_for_other_arch(requirement: Requirement, platform: Platform, extras: Collection[str]) -> bool:
    return not applies(requirement, platform, extras) and any(
        applies(requirement, Platform(arch, platform.python), extras) for arch in ARCHES
    )


def widened(requirement: Requirement, platform: Platform) -> Requirement:
    """The requirement with the tests that admit only the other architecture turned into a test for Linux."""

    def for_linux(test: re.Match[str]) -> str:
        machines = (*ARCHES, _WINDOWS_MACHINE)
        admitted = {each for each in machines if Marker(test[0]).evaluate({"platform_machine": each})}
        if platform.arch in admitted or admitted.isdisjoint(ARCHES):
            return test[0]
        return f"({test[0]} or {LINUX})" if _WINDOWS_MACHINE in admitted else LINUX

    text = _MACHINE_TEST.sub(for_linux, str(requirement.marker))
    return with_marker(requirement, Marker(text.replace(f"{LINUX} and {LINUX}", LINUX)))
