"""Building and editing a requirement's marker."""

import re
from collections.abc import Collection

from packaging.markers import Marker
from packaging.requirements import Requirement

LINUX = 'platform_system == "Linux"'
# As packaging prints them.
_MACHINE_TEST = re.compile(
    r'platform_machine (?:==|!=|in|not in) "[^"]*"|"[^"]*" (?:==|!=|in|not in) platform_machine'
)


def narrowed(requirement: Requirement, *conditions: str) -> Requirement:
    """The requirement, in force only where the conditions hold too."""
    parts = [str(requirement.marker)] * bool(requirement.marker) + [each for each in conditions if each]
    copy = Requirement(str(requirement))
    copy.marker = (
        Marker(" and ".join(f"({part})" if " or " in part else part for part in parts)) if parts else None
    )
    return copy


def any_of(variable: str, values: Collection[str]) -> str:
    return " or ".join(f'{variable} == "{value}"' for value in sorted(values))


def for_every_processor(requirement: Requirement) -> Requirement:
    """The requirement with its tests of the processor turned into one of the system; the rest stays."""
    text = _MACHINE_TEST.sub(LINUX, str(requirement.marker))
    while (shorter := re.sub(rf"\({LINUX}\)|{LINUX} or {LINUX}(?! and)", LINUX, text)) != text:
        text = shorter
    copy = Requirement(str(requirement))
    copy.marker = Marker(text if " or " in text else " and ".join(dict.fromkeys(text.split(" and "))))
    return copy
