"""Choosing among a large project's sources, most of which include the same headers to the same effect."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from tms_wheelkit.scan.kinds import kind_of
from tms_wheelkit.scan.reach import Reach

# Up to this many sources, every one is followed. Past it, one is followed if it brings something new.
FOLLOWED_IN_FULL = 200


def worth_following(
    starts: Mapping[str, Reach], active: Collection[str], includers: Mapping[str, set[str]]
) -> Iterator[tuple[str, Reach]]:
    """Those surely compiled first. `active` files hold something suspect, or define a macro that is tested."""
    includes = _included_sets(active, includers) if len(starts) > FOLLOWED_IN_FULL else {}
    covered: dict[object, int] = {}
    for number, (path, reach) in enumerate(sorted(starts.items(), key=lambda start: -start[1].level)):
        language, brings = kind_of(path), includes.get(path, 0)
        if number < FOLLOWED_IN_FULL or brings & ~covered.get(language, 0):
            covered[language] = covered.get(language, 0) | brings
            yield path, reach


def _included_sets(active: Iterable[str], includers: Mapping[str, set[str]]) -> dict[str, int]:
    """For each file, the active files that it is or includes, as the bits of a number."""
    sets = {path: 1 << bit for bit, path in enumerate(active)}
    changed = set(sets)
    while changed:
        grown = set()
        for path in changed:
            for includer in includers.get(path, ()):
                if sets[path] & ~(old := sets.get(includer, 0)):
                    sets[includer] = old | sets[path]
                    grown.add(includer)
        changed = grown
    return sets
