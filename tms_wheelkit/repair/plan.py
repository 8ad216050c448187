"""Plan the changes that a wheel needs, without writing anything.

Planning has two halves, `plan_contents` and `finish_plan`. Between them, the requirements of all wheels of a
release are merged into one list.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag

from tms_wheelkit.analysis.requirements import format_requirement
from tms_wheelkit.analysis.target import platform_tags
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.elf.facts import ElfEdit
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.loader import manylinux
from tms_wheelkit.loader.manylinux import newest_system_need
from tms_wheelkit.platforms import promised_glibc
from tms_wheelkit.repair import sbom
from tms_wheelkit.repair.draft import Draft, Library, PlannedRequirements
from tms_wheelkit.repair.libraries import (
    copy_in_libraries,
    files_after_copying,
    fix_needed_names,
    remove_duplicates,
    unbundle,
    unbundle_openmp,
    unlink_libpython,
)
from tms_wheelkit.repair.preload import preload_files
from tms_wheelkit.repair.requirements import add_missing_requirements, corrected_requirements
from tms_wheelkit.repair.search_paths import LibraryFinder, plan_search_paths
from tms_wheelkit.repair.torch_requirement import require_torch
from tms_wheelkit.report.model import Change
from tms_wheelkit.report.text import human_size, join_names
from tms_wheelkit.wheel.inventory import AddedFile, Inventory, WheelChanges
from tms_wheelkit.wheel.metadata import MetadataFields
from tms_wheelkit.wheel.read import read_dist_info_file


@dataclass(frozen=True)
class RepairPlan:
    """Everything that is needed to write a repaired wheel and to report on it."""

    file_name: str
    changes: WheelChanges  # for the writer
    described: tuple[Change, ...]  # for the report
    requires: tuple[str, ...]
    # Maps each debug file's path in the output directory to the file in the scratch directory.
    debug_files: Mapping[Path, Path] = field(default_factory=dict)


def plan_contents(wheel: WheelAnalysis) -> tuple[Draft, PlannedRequirements]:
    """Decide which libraries the wheel will bundle, and which packages it must require for the rest."""
    _check_cuda_option(wheel)
    draft = Draft.of(wheel)
    files = files_after_copying(wheel)

    # What can be unbundled depends on which torch the wheel will require, so work that out first.
    with_torch = PlannedRequirements.of(wheel.inventory)
    require_torch(wheel, with_torch, files)
    unbundle(draft, with_torch.resolved(wheel))
    remove_duplicates(draft)
    fix_needed_names(draft)

    requires = corrected_requirements(draft, files)
    unbundle_openmp(draft, requires.resolved(wheel))
    copy_in_libraries(draft, requires.resolved(wheel))
    unlink_libpython(draft)
    add_missing_requirements(draft, requires)
    return draft, requires


def _check_cuda_option(wheel: WheelAnalysis) -> None:
    """Raise SettingsError if --cuda names none of the CUDA majors that the wheel links."""
    named = {cuda.major for cuda in wheel.options.cuda}
    if named and wheel.majors and named.isdisjoint(wheel.majors):
        raise SettingsError(
            f"{wheel.inventory.path.name} links CUDA {join_names(map(str, sorted(wheel.majors)))}, "
            f"but --cuda says {join_names(map(str, wheel.options.cuda))}",
            fix="name the version that its binaries were built with",
        )


def finish_plan(draft: Draft, requires: PlannedRequirements) -> RepairPlan:
    """Plan the search paths, the tags and the metadata for the final requirements, and return the whole plan."""
    wheel = draft.wheel
    inventory = wheel.inventory
    finder = LibraryFinder(draft, requires.resolved(wheel))
    plan_search_paths(draft, finder)

    written: dict[str, bytes] = {}
    # This comes after the search paths, which may add DT_NEEDED entries that affect the order of preloading.
    # Otherwise a second repair would write a different module.
    if wheel.options.link_mode == "preload":
        written |= preload_files(draft, finder)
    for library in draft.libraries.values():
        has_executable_stack = library.before.stack_is_executable and library.before.kind == "library"
        if wheel.options.clear_execstack and has_executable_stack:
            library.edit = replace(library.edit, clear_execstack=True)
        _record_edit(draft, library)

    file_name = repaired_file_name(draft)
    written |= sbom.with_copied_libraries(draft)
    written |= _new_wheel_file(draft, file_name)
    written |= _new_metadata(inventory, requires)

    draft.changes += _requirement_changes(inventory, requires)
    saved = sum(member.compressed_size for member in inventory.members if member.name in draft.removed)
    if saved:
        message = f"removals save {human_size(saved)} of {human_size(inventory.size)} ({saved:,} bytes)"
        draft.record("summary", None, message)
    draft.changes += _archive_fixes(inventory)
    # A repair that changes nothing must list nothing. The bundled-cuda note gives these reasons too.
    if draft.changes:
        for member, reason in draft.kept.items():
            draft.record("keep", member, f"stays bundled: {reason}")

    return RepairPlan(
        file_name=file_name,
        changes=_wheel_changes(draft, written),
        described=tuple(draft.changes),
        requires=tuple(map(format_requirement, requires.lines)),
    )


def plan_pure_wheel(inventory: Inventory, requires: PlannedRequirements) -> RepairPlan:
    """Return the plan for a wheel without native code, in which only the requirements can change."""
    return RepairPlan(
        file_name=inventory.path.name,
        changes=WheelChanges(write=_new_metadata(inventory, requires)),
        described=(*_requirement_changes(inventory, requires), *_archive_fixes(inventory)),
        requires=tuple(map(format_requirement, requires.lines)),
    )


def _wheel_changes(draft: Draft, written: dict[str, bytes]) -> WheelChanges:
    """Convert a finished draft, and the contents of the members to write, into instructions for the writer."""
    edited = {}
    added = {}
    for library in draft.libraries.values():
        if library.source:
            added[library.member] = AddedFile(library.source, library.edit)
        elif library.edit != ElfEdit():
            edited[library.member] = library.edit
    is_from_build_command = bool(sbom.recorded_builds(draft.wheel.inventory))
    return WheelChanges(
        remove=frozenset(draft.removed), edit=edited, add=added, write=written, sort=is_from_build_command
    )


def _archive_fixes(inventory: Inventory) -> list[Change]:
    """Return a change for each defect of the archive that rewriting it fixes."""
    return [
        Change(action="archive", file=defect.file, message=f"fixed: {defect.message}")
        for defect in inventory.defects
        if defect.fixed_by_rewrite
    ]


def _record_edit(draft: Draft, library: Library) -> None:
    """Record a change for each part of a library's edit."""
    edit = library.edit
    member = library.member
    if edit.search_path:
        draft.record("search-path", member, f"{edit.search_tag.upper()} is now {':'.join(edit.search_path)}")
    elif edit.search_path is not None and not library.source:
        draft.record("search-path", member, f"dropped the search path {':'.join(library.before.search_path)}")
    for old, new in edit.replace_needed.items():
        draft.record("needed", member, f"needs {new} in place of {old}")
    for name in edit.remove_needed:
        draft.record("needed", member, f"no longer needs {name}: the interpreter has its symbols")
    if edit.add_needed:
        draft.record(
            "needed", member, f"also needs {join_names(edit.add_needed)}, so that pip's copy comes first"
        )
    if edit.clear_execstack:
        draft.record("stack", member, "no longer asks for an executable stack")


def repaired_file_name(draft: Draft) -> str:
    """Return the file name of the repaired wheel, with its corrected tags."""
    inventory = draft.wheel.inventory
    *release, python, abi, platform = inventory.path.stem.split("-")
    if inventory.tags != parse_tag(f"{python}-{abi}-{platform}"):  # they were narrowed to fit the modules
        python, abi = min((tag.interpreter, tag.abi) for tag in inventory.tags)
    platform = _new_platform_tag(draft) or platform
    return "-".join([*release, python, abi, platform]) + ".whl"


def _new_platform_tag(draft: Draft) -> str | None:
    """Return the wheel's new platform tag, or None if the present one stays.

    --plat decides if it is given. Otherwise a correct manylinux tag stays, and any other tag becomes
    manylinux_2_28, or a later one if the symbols in use need that.
    """
    wheel = draft.wheel
    arch = wheel.platform.arch
    in_wheel = draft.file_names
    needs = [newest_system_need(library.elf, arch, in_wheel) for library in draft.libraries.values()]
    needed_glibc = max((need[0] for need in needs if need), default=(2, 0))

    tags = platform_tags(wheel.inventory)
    tagged_glibc = promised_glibc(tags)
    is_manylinux = all(tag.startswith("manylinux") and tag.endswith(f"_{arch}") for tag in tags)
    is_correct = is_manylinux and tagged_glibc is not None and tagged_glibc >= needed_glibc
    requested_glibc = promised_glibc([wheel.options.plat or ""])
    if is_correct and requested_glibc in (None, tagged_glibc):
        return None
    return manylinux.tag_for(requested_glibc or max(needed_glibc, manylinux.DEFAULT_GLIBC), arch)


def _requirement_changes(inventory: Inventory, requires: PlannedRequirements) -> list[Change]:
    """Return a change for each requirement that is new, or that replaces one of the wheel's."""
    before = inventory.metadata.requires
    originals = {new: old for old, new in requires.replaced.items() if old in before}
    changes = []
    for line in requires.lines:
        if line in before:
            continue
        message = f"requires {format_requirement(line)}"
        if line in originals:
            message += f" in place of {format_requirement(originals[line])}"
        changes.append(Change(action="requirement", message=message))
    return changes


def _new_metadata(inventory: Inventory, requires: PlannedRequirements) -> dict[str, bytes]:
    """Return the METADATA member with the new requirements, as `{name: contents}`. Empty if nothing changes."""
    written: set[Requirement] = set()

    def edit_line(text: str) -> str | None:
        """Return the new text of one Requires-Dist line, or None to delete the line."""
        old = Requirement(text)
        if old in requires.lines:
            written.add(old)
            return text
        new = requires.replaced.get(old)
        if new is None or (new != old and new in written):
            return None
        written.add(new)
        return text if new == old else format_requirement(new)

    fields = MetadataFields(inventory.metadata.raw)
    fields.edit("Requires-Dist", edit_line)
    fields.add_requirements(
        [format_requirement(line) for line in dict.fromkeys(requires.lines) if line not in written],
        [extra for extra in requires.extras if extra not in inventory.metadata.extras],
    )
    contents = bytes(fields)
    if contents == inventory.metadata.raw:
        return {}
    return {f"{inventory.dist_info}/METADATA": contents}


def _new_wheel_file(draft: Draft, file_name: str) -> dict[str, bytes]:
    """Record the changes of tags, and return the WHEEL member as `{name: contents}`. Empty if it stays the same."""
    inventory = draft.wheel.inventory
    member = f"{inventory.dist_info}/WHEEL"
    python, abi, platform = file_name.removesuffix(".whl").split("-")[-3:]
    old_python, old_abi, old_platform = inventory.path.stem.split("-")[-3:]
    tags = parse_tag(f"{python}-{abi}-{platform}")

    if (python, abi) != (old_python, old_abi):
        message = f"tagged {python}-{abi} in place of {old_python}-{old_abi}, as its modules need"
        draft.record("tag", None, message)
    if platform != old_platform:
        draft.record("tag", None, f"tagged {platform} in place of {join_names(platform_tags(inventory))}")
    elif file_name == inventory.path.name and tags != inventory.declared_tags:
        draft.record("tag", member, "now has the file name's tags")

    if tags == inventory.declared_tags:
        return {}
    fields = MetadataFields(read_dist_info_file(inventory, "WHEEL"))
    fields.remove("Tag")
    fields.add(("Tag", tag) for tag in sorted(map(str, tags)))
    return {member: bytes(fields)}
