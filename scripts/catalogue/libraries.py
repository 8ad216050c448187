"""The dynamic facts of NVIDIA's libraries. Reading one means streaming it, so only some versions are read."""

from collections import deque
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from packaging.version import Version

from scripts.catalogue.survey import Wheel
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.index.client import Index
from tms_wheelkit.index.libraries import read_library

Readings = dict[int, dict[str, dict[str, Any]]]


def read_versions(
    index: Index, wheels: list[Wheel], budget: int, pinned: Collection[Version]
) -> list[tuple[Wheel, dict[str, dict[str, Any]]]]:
    """Of one package's wheels for one architecture, read the newest, the `pinned`, and one with each other soname.

    Then, while `budget` bytes last, read the oldest, and bisect wherever two neighbours load differently.
    """
    wheels = [wheel for wheel in wheels if wheel.own_libraries and not wheel.file.version.is_prerelease]
    read: Readings = {}
    for place in reversed(range(len(wheels))):
        unseen = wheels[place].own_libraries.keys() - {soname for facts in read.values() for soname in facts}
        if unseen or wheels[place].file.version in pinned:
            read[place] = _read(index, wheels[place])
    if wheels and 0 not in read and (budget := budget - _cost(wheels[0])) >= 0:
        read[0] = _read(index, wheels[0])
    places = sorted(read)
    gaps = deque(reversed(list(pairwise(places))))
    while gaps:
        low, high = gaps.popleft()
        middle = (low + high + 1) // 2
        if middle < high and _load_differently(read[low], read[high]):
            if (budget := budget - _cost(wheels[middle])) < 0:
                break
            read[middle] = _read(index, wheels[middle])
            gaps += [(middle, high), (low, middle)]
    return [(wheels[place], read[place]) for place in sorted(read)]


def _cost(wheel: Wheel) -> int:
    return sum(wheel.libraries[path] for path in wheel.own_libraries.values())


def _load_differently(one: dict[str, dict[str, Any]], other: dict[str, dict[str, Any]]) -> bool:
    def essence(facts: dict[str, Any]) -> object:
        nvidia = sorted(name for name in facts["needed"].split() if name.startswith(("libcu", "libn")))
        return nvidia, facts.get("rpath"), facts.get("runpath")

    return any(essence(one[soname]) != essence(other[soname]) for soname in one.keys() & other.keys())


def _read(index: Index, wheel: Wheel) -> dict[str, dict[str, Any]]:
    elves = {
        soname: read_library(index, wheel.file, path, symbols=False)
        for soname, path in wheel.own_libraries.items()
    }
    print(f"read {wheel.file.filename}", flush=True)
    return {soname: _facts(soname, elf, wheel.own_libraries) for soname, elf in elves.items() if elf}


def _opened(elf: Elf, siblings: Collection[str]) -> set[str]:
    """cuDNN adds the version to a name at run time; others try the bare name only after the versioned one."""
    versioned = {name.partition(".so")[0] + ".so": name for name in sorted(elf.dlopen_names) + list(siblings)}
    return {versioned.get(name, name) for name in elf.dlopen_names} - {elf.soname or ""}


def _facts(file_name: str, elf: Elf, siblings: Collection[str]) -> dict[str, Any]:
    facts: dict[str, Any] = {"needed": " ".join(elf.needed)}
    if elf.soname != file_name:
        facts["soname"] = elf.soname
    for tag, entries in (("rpath", elf.rpath), ("runpath", elf.runpath)):
        if entries is not None:
            facts[tag] = ":".join(entries)
    for key, names in (("opens", _opened(elf, siblings)), ("defines", elf.versions)):
        if names:
            facts[key] = " ".join(sorted(names))
    return facts
