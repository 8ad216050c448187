"""One Requires-Dist for all wheels of a release, since lockers read one wheel's for every platform."""

from collections.abc import Sequence

from packaging.requirements import Requirement

from tms_wheelkit.providers.model import Platform
from tms_wheelkit.providers.selection import applies
from tms_wheelkit.repair import markers
from tms_wheelkit.repair.requirements import Requires


def one_list(wheels: Sequence[tuple[Platform, Requires]]) -> Requires:
    """Every wheel keeps what it had: a line that only some have gets a marker for their platforms."""
    extras = list(dict.fromkeys(extra for _, requires in wheels for extra in requires.extras))
    # A marker that was widened for one wheel's sake is right for the others too.
    widened = {
        old: new for _, requires in wheels for old, new in requires.heirs.items() if old.marker != new.marker
    }
    lists = [
        (platform, [widened.get(line, line) for line in requires.lines]) for platform, requires in wheels
    ]
    heirs = {old: new for _, requires in wheels for old, new in requires.heirs.items()}
    lines: list[Requirement] = []
    for line in dict.fromkeys(line for _, each in lists for line in each):
        having = [platform for platform, each in lists if line in each]
        lacking = [
            p for p, each in lists if line not in each and p not in having and applies(line, p, extras)
        ]
        lines.append(markers.narrowed(line, _telling_apart(having, lacking)) if lacking else line)
    return Requires(lines, extras, {old: new for old, new in heirs.items() if new in lines})


def _telling_apart(having: Sequence[Platform], lacking: Sequence[Platform]) -> str:
    machines, pythons = {each.arch for each in having}, {each.python.release for each in having}
    if machines.isdisjoint(each.arch for each in lacking):
        return markers.any_of("platform_machine", machines)
    if pythons.isdisjoint(each.python.release for each in lacking):
        return markers.any_of("python_version", pythons)
    pairs = sorted({(each.arch, each.python.release) for each in having})
    return " or ".join(
        f'platform_machine == "{arch}" and python_version == "{python}"' for arch, python in pairs
    )
