"""Before repair: merge the builds for several CUDA majors into one wheel.

A member that one build has, or that all have alike, goes in. One that differs under one name is refused,
unless it is a binary that has nothing to do with CUDA: then the oldest CUDA's copy goes in, and is reported.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import BuildError
from tms_wheelkit.repair import sbom
from tms_wheelkit.report.words import some
from tms_wheelkit.wheel.inventory import AddedFile, Inventory, Member, WheelChanges
from tms_wheelkit.wheel.metadata import REQUIREMENT_FIELDS, Fields
from tms_wheelkit.wheel.read import extract_member, read_members
from tms_wheelkit.wheel.rewrite import rewrite_wheel

_CUDA_FUNCTION = re.compile(r"_*(?:cu(?:da)?[A-Z]|cu(?:blas|dnn|fft|rand|solver|sparse)|nccl|nvrtc|nvml)")
_APART = "or leave --merge-cuda out"


@dataclass(frozen=True)
class Merged:
    inventory: Inventory
    picked: Mapping[str, int]  # the members that differed, and the CUDA major whose copy was taken


def merge_wheels(wheels: Mapping[int, Inventory], folder: Path, *, jobs: int | None = None) -> Merged:
    """Merge the marked wheels, keyed by CUDA major, into one in `folder`."""
    if len(names := sorted({wheel.path.name for wheel in wheels.values()})) > 1:
        raise BuildError(
            f"cannot merge {some(names)}: their names, versions or tags differ",
            fix=f"keep the CUDA version out of the project's name and version, {_APART}",
        )
    inventories = dict(sorted(wheels.items()))
    base_major, base = next(iter(inventories.items()))
    metadata = f"{base.dist_info}/METADATA"
    builds = [build for inventory in inventories.values() for build in sbom.builds_of(inventory)]
    written = {metadata: _merged_metadata(inventories), **sbom.with_builds(base, base.version, builds)}
    copies: dict[str, dict[int, Member]] = {}
    for major, inventory in inventories.items():
        for member in inventory.members:
            if member.name not in (*written, f"{base.dist_info}/RECORD", f"{base.dist_info}/WHEEL"):
                copies.setdefault(member.name, {})[major] = member
    if (top_level := f"{base.dist_info}/top_level.txt") in copies:
        written[top_level] = _joined_lines(inventories, copies.pop(top_level))
    differing = {name: by_major for name, by_major in copies.items() if _differ(by_major)}
    if refused := [name for name, by_major in differing.items() if not _are_interchangeable(by_major)]:
        raise BuildError(
            f"cannot merge the builds of {names[0]}: each CUDA version has its own {some(refused)}",
            fix=f"put the major in such files' names (--env 'NAME={{cuda_major}}' tells the build), {_APART}",
        )
    added: dict[str, AddedFile] = {}
    for name, by_major in copies.items():
        if base_major not in by_major:
            major, member = next(iter(by_major.items()))
            added[name] = AddedFile(folder / f"member-{len(added)}", mode=member.mode & 0o777 or 0o644)
            extract_member(inventories[major], member, added[name].source)
    changes = WheelChanges(add=added, write=written, sort=True)
    merged = rewrite_wheel(base, changes, folder / names[0], jobs=jobs)
    return Merged(merged, {name: min(by_major) for name, by_major in differing.items()})


def _differ(by_major: Mapping[int, Member]) -> bool:
    return len({member.sha256 for member in by_major.values()}) > 1


def _joined_lines(inventories: Mapping[int, Inventory], by_major: Mapping[int, Member]) -> bytes:
    texts = (
        text for major, member in by_major.items() for _, text in read_members(inventories[major], [member])
    )
    return b"".join(dict.fromkeys(line + b"\n" for text in texts for line in text.splitlines()))


def _are_interchangeable(by_major: Mapping[int, Member]) -> bool:
    """Two compiles of one source differ in build IDs and paths. Without CUDA, that is all they differ in."""
    interfaces = set()
    for member in by_major.values():
        elf = member.elf
        if not elf or not elf.symbols or not elf.is_dynamic or member.fatbins or elf.dlopen_names:
            return False
        if any(catalogue.is_nvidia(name) or catalogue.is_driver(name) for name in elf.needed):
            return False
        if any(_CUDA_FUNCTION.match(symbol.name) for symbol in elf.symbols.imports):
            return False
        interfaces.add((elf.needed, frozenset(elf.symbols.imports), elf.symbols.exports))
    return len(interfaces) == 1


def _merged_metadata(inventories: Mapping[int, Inventory]) -> bytes:
    """A requirement that not every build has goes into the extra of each one that has it."""
    all_metadata = [inventory.metadata for inventory in inventories.values()]
    if len({_without_requirements(metadata.raw) for metadata in all_metadata}) > 1:
        raise BuildError(
            "cannot merge the builds: their METADATA differs in more than requirements",
            fix=f"keep the CUDA version out of the project's description and classifiers, {_APART}",
        )

    def placed(line: Requirement, major: int) -> Requirement:
        return line if all(line in metadata.requires for metadata in all_metadata) else _in_extra(line, major)

    base_major, base = next(iter(inventories)), all_metadata[0]

    def placed_in_base(text: str) -> str:
        new = placed(old := Requirement(text), base_major)
        return text if new == old else str(new)

    present = {placed(line, base_major) for line in base.requires}
    lines = (placed(line, major) for major, each in inventories.items() for line in each.metadata.requires)
    extras = (extra for major, each in inventories.items() for extra in (*each.metadata.extras, f"cu{major}"))
    fields = Fields(base.raw)
    fields.edit("Requires-Dist", placed_in_base)
    fields.add_requirements(
        [str(line) for line in dict.fromkeys(lines) if line not in present],
        [extra for extra in dict.fromkeys(extras) if extra not in base.extras],
    )
    return bytes(fields)


def _without_requirements(metadata: bytes) -> bytes:
    fields = Fields(metadata)
    for name in REQUIREMENT_FIELDS:
        fields.remove(name)
    return bytes(fields).replace(b"\r\n", b"\n").rstrip(b"\n")


def _in_extra(requirement: Requirement, major: int) -> Requirement:
    extra, marker = f'extra == "cu{major}"', str(requirement.marker or "")
    if extra in marker:
        return requirement
    if re.search(r"\bextra\b", marker):
        raise BuildError(
            f"cannot merge the builds: only CUDA {major}'s requires {requirement}, already in an extra",
            fix=f"give that extra the same requirements in every build, {_APART}",
        )
    moved = Requirement(str(requirement))
    moved.marker = Marker(f"({marker}) and {extra}" if marker else extra)
    return moved
