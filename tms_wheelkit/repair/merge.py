"""Merge the builds for several CUDA majors into one wheel, before that wheel is repaired.

A member is included if only one build has it, or if it is the same in every build that has it. A member that
differs between builds stops the merge, unless it is a binary that does not use CUDA. In that case the copy from
the oldest CUDA is included, and the report says so.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.errors import BuildError
from tms_wheelkit.repair import markers, sbom
from tms_wheelkit.report.text import join_names
from tms_wheelkit.wheel.inventory import AddedFile, Inventory, WheelChanges, WheelMember
from tms_wheelkit.wheel.metadata import REQUIREMENT_FIELDS, MetadataFields
from tms_wheelkit.wheel.read import extract_member, read_members
from tms_wheelkit.wheel.rewrite import rewrite_wheel

_CUDA_FUNCTION = re.compile(r"_*(?:cu(?:da)?[A-Z]|cu(?:blas|dnn|fft|rand|solver|sparse)|nccl|nvrtc|nvml)")
_OR_DO_NOT_MERGE = "or leave --merge-cuda out"


@dataclass(frozen=True)
class Merged:
    """A wheel merged from the builds for several CUDA majors, and which build each differing file came from."""

    inventory: Inventory
    picked: Mapping[str, int]  # for each member that differed, the CUDA major whose copy was taken


def merge_wheels(wheels: Mapping[int, Inventory], folder: Path, *, jobs: int | None = None) -> Merged:
    """Merge wheels, which are keyed by their CUDA major, into one wheel in `folder`."""
    file_names = sorted({wheel.path.name for wheel in wheels.values()})
    if len(file_names) > 1:
        raise BuildError(
            f"cannot merge {join_names(file_names)}: their names, versions or tags differ",
            fix=f"keep the CUDA version out of the project's name and version, {_OR_DO_NOT_MERGE}",
        )
    wheels = dict(sorted(wheels.items()))
    base_major = min(wheels)
    base = wheels[base_major]

    builds = [build for wheel in wheels.values() for build in sbom.recorded_builds(wheel)]
    written = {f"{base.dist_info}/METADATA": _merged_metadata(wheels)}
    written |= sbom.with_builds(base, base.version, builds)
    copies = _copies_by_name(wheels, skip={*written, f"{base.dist_info}/RECORD", f"{base.dist_info}/WHEEL"})
    top_level = f"{base.dist_info}/top_level.txt"
    if top_level in copies:
        written[top_level] = _merged_lines(wheels, copies.pop(top_level))

    differing = [name for name, by_major in copies.items() if _contents_differ(by_major.values())]
    refused = [name for name in differing if not _are_interchangeable(copies[name].values())]
    if refused:
        raise BuildError(
            f"cannot merge the builds of {file_names[0]}: each CUDA version has its own {join_names(refused)}",
            fix="put the major in such files' names (--env 'NAME={cuda_major}' tells the build), "
            + _OR_DO_NOT_MERGE,
        )

    added: dict[str, AddedFile] = {}
    for name, by_major in copies.items():
        if base_major not in by_major:
            major = min(by_major)
            member = by_major[major]
            permissions = member.mode & 0o777
            added[name] = AddedFile(folder / f"member-{len(added)}", mode=permissions or 0o644)
            extract_member(wheels[major], member, added[name].source)
    changes = WheelChanges(add=added, write=written, sort=True)
    merged = rewrite_wheel(base, changes, folder / file_names[0], jobs=jobs)
    return Merged(merged, picked={name: min(copies[name]) for name in differing})


def _copies_by_name(
    wheels: Mapping[int, Inventory], skip: Collection[str]
) -> dict[str, dict[int, WheelMember]]:
    """Return the members of all wheels by name and then by CUDA major, without the names in `skip`."""
    copies: dict[str, dict[int, WheelMember]] = {}
    for major, wheel in wheels.items():
        for member in wheel.members:
            if member.name not in skip:
                copies.setdefault(member.name, {})[major] = member
    return copies


def _contents_differ(copies: Collection[WheelMember]) -> bool:
    """Return whether the copies of a member have different bytes."""
    return len({member.sha256 for member in copies}) > 1


def _merged_lines(wheels: Mapping[int, Inventory], by_major: Mapping[int, WheelMember]) -> bytes:
    """Return the distinct lines of all copies of a text file, as one file."""
    lines = []
    for major, member in by_major.items():
        for _, text in read_members(wheels[major], [member]):
            lines += text.splitlines()
    return b"".join(line + b"\n" for line in dict.fromkeys(lines))


def _are_interchangeable(copies: Collection[WheelMember]) -> bool:
    """Return whether the copies are binaries that do not use CUDA, and that link, import and export the same.

    Such copies were compiled from one source, and differ only in their build IDs and paths.
    """
    interfaces = set()
    for member in copies:
        elf = member.elf
        if not elf or not elf.symbols or not elf.is_dynamic or member.fatbins or elf.dlopen_names:
            return False
        if any(catalogue.is_nvidia_library(name) or catalogue.is_driver_library(name) for name in elf.needed):
            return False
        if any(_CUDA_FUNCTION.match(symbol.name) for symbol in elf.symbols.imports):
            return False
        interfaces.add((elf.needed, frozenset(elf.symbols.imports), elf.symbols.exports))
    return len(interfaces) == 1


def _merged_metadata(wheels: Mapping[int, Inventory]) -> bytes:
    """Return the merged METADATA. A requirement that only some builds have moves to their extras, such as `cu13`."""
    if len({_without_requirements(wheel.metadata.raw) for wheel in wheels.values()}) > 1:
        raise BuildError(
            "cannot merge the builds: their METADATA differs in more than requirements",
            fix=f"keep the CUDA version out of the project's description and classifiers, {_OR_DO_NOT_MERGE}",
        )
    base_major = min(wheels)
    base = wheels[base_major].metadata

    def merged_form(requirement: Requirement, major: int) -> Requirement:
        """Return a requirement as it is if every build has it, or else in the extra for this CUDA major."""
        if all(requirement in wheel.metadata.requires for wheel in wheels.values()):
            return requirement
        return _moved_to_cuda_extra(requirement, major)

    def edit_base_line(text: str) -> str:
        """Return a Requires-Dist line of the oldest CUDA's build, as the merged wheel will have it."""
        old = Requirement(text)
        new = merged_form(old, base_major)
        return text if new == old else str(new)

    in_base = {merged_form(requirement, base_major) for requirement in base.requires}
    fields = MetadataFields(base.raw)
    fields.edit("Requires-Dist", edit_base_line)

    requirements = []
    extras = []
    for major, wheel in wheels.items():
        requirements += [merged_form(requirement, major) for requirement in wheel.metadata.requires]
        extras += [*wheel.metadata.extras, f"cu{major}"]
    fields.add_requirements(
        [str(requirement) for requirement in dict.fromkeys(requirements) if requirement not in in_base],
        [extra for extra in dict.fromkeys(extras) if extra not in base.extras],
    )
    return bytes(fields)


def _without_requirements(metadata: bytes) -> bytes:
    """Return METADATA without its requirements and extras, and with uniform line ends, for comparison."""
    fields = MetadataFields(metadata)
    for name in REQUIREMENT_FIELDS:
        fields.remove(name)
    return bytes(fields).replace(b"\r\n", b"\n").rstrip(b"\n")


def _moved_to_cuda_extra(requirement: Requirement, major: int) -> Requirement:
    """Return the requirement in the extra for one CUDA major. Raise BuildError if it is in another extra."""
    condition = f'extra == "cu{major}"'
    marker = str(requirement.marker or "")
    if condition in marker:
        return requirement
    if re.search(r"\bextra\b", marker):
        raise BuildError(
            f"cannot merge the builds: only CUDA {major}'s requires {requirement}, already in an extra",
            fix=f"give that extra the same requirements in every build, {_OR_DO_NOT_MERGE}",
        )
    if marker:
        condition = f"({marker}) and {condition}"
    return markers.with_marker(requirement, Marker(condition))
