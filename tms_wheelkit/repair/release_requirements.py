"""One Requires-Dist for all wheels of a release, since lockers read one wheel's for every platform."""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement

from tms_wheelkit.index.model import Platform
from tms_wheelkit.index.selection import applies
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.draft import Requires


@dataclass(frozen=True)
class WheelList:
    """What one wheel would require if it were alone."""

    platform: Platform
    has_one_python: bool  # False for abi3 and py3 wheels, whose platform names one Python of many
    authors: frozenset[Requirement]
    requires: Requires


def one_list(wheels: Sequence[WheelList]) -> Requires:
    """Every wheel keeps what it had: a line that only some have gets a marker for their platforms."""
    extras = list(dict.fromkeys(extra for wheel in wheels for extra in wheel.requires.extras))
    replaced = {old: new for wheel in wheels for old, new in wheel.requires.replaced.items()}
    # A marker that was widened for one wheel's sake is right for the others too.
    widened = {
        hidden: new
        for wheel in wheels
        for old, new in wheel.requires.replaced.items()
        if old.marker != new.marker
        for hidden in (old, markers.with_marker(new, old.marker))
    }
    lists = [(wheel, [widened.get(line, line) for line in wheel.requires.lines]) for wheel in wheels]
    shared = Requires(
        list(dict.fromkeys(line for _, lines in lists for line in lines)),
        extras,
        {old: widened.get(new, new) for old, new in replaced.items()},
    )
    for line in list(shared.lines):
        having = [wheel for wheel, lines in lists if line in lines]
        platforms = {wheel.platform for wheel in having}
        lacking = [w for w in wheels if w.platform not in platforms and applies(line, w.platform, extras)]
        if lacking:
            shared.replace(line, markers.narrowed(line, _telling_apart(having, lacking)))
    return shared


def _telling_apart(having: Sequence[WheelList], lacking: Sequence[WheelList]) -> str:
    """By the architecture alone, or by Python alone, or else by both."""
    machines = {wheel.platform.arch for wheel in having}
    if machines.isdisjoint(wheel.platform.arch for wheel in lacking):
        return markers.any_of("platform_machine", machines)
    if _pythons(having).isdisjoint(_pythons(lacking)):
        return _by_python(having, lacking)
    alternatives = []
    for arch in sorted(machines):
        python = _by_python(*([w for w in wheels if w.platform.arch == arch] for wheels in (having, lacking)))
        alternatives.append(f'platform_machine == "{arch}"' + (f" and ({python})" if python else ""))
    return " or ".join(alternatives)


def _by_python(having: Sequence[WheelList], lacking: Sequence[WheelList]) -> str:
    # No marker tells a free-threaded Python from the usual one, so it gets the line too.
    others = _pythons(lacking) - _pythons(having)
    if others and all(wheel.has_one_python for wheel in having):
        return markers.any_of("python_version", _pythons(having))
    return markers.none_of("python_version", others)


def _pythons(wheels: Sequence[WheelList]) -> set[str]:
    return {wheel.platform.python.release for wheel in wheels}
