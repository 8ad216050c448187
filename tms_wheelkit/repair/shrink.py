"""Implement --keep-gpu and --strip, by adding smaller copies of a wheel's libraries to its repair plan.

The plan's ELF edits are applied to these copies later, when the wheel is written.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.savings import why_not_pruned
from tms_wheelkit.analysis.target import host_binaries
from tms_wheelkit.cuda.coverage import DeviceLibraries
from tms_wheelkit.cuda.gpus import Fatbin, GpuTarget
from tms_wheelkit.cuda.prune import prune
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.elf.image import FileSource
from tms_wheelkit.elf.strip import strip_debug_info
from tms_wheelkit.platforms import arch_named
from tms_wheelkit.repair.plan import RepairPlan
from tms_wheelkit.report.model import Change
from tms_wheelkit.report.text import counted, human_size, join_names
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.session import Session
from tms_wheelkit.wheel.contents import read_binary
from tms_wheelkit.wheel.inventory import AddedFile, Inventory
from tms_wheelkit.wheel.read import extract_member

DEBUG_FOLDER = "debug"
_UNLINKED_SUFFIXES = (".a", ".o")
_DEVICE_CODE_SUFFIXES = (".cubin", ".fatbin", ".ptx")


def shrink_libraries(
    plan: RepairPlan, inventory: Inventory, options: WheelOptions, session: Session, scratch: Path
) -> RepairPlan:
    """Prune and strip copies of the wheel's libraries in `scratch`, and return a plan that uses those copies."""
    if not options.keep_gpu and not options.strip:
        return plan
    added = dict(plan.changes.add)
    debug_files = {}
    described = [*plan.described, *_notes_on_unlinked_files(inventory, options)]
    for name, copy in _working_copies(plan, inventory, options, scratch):
        changes = []
        if options.keep_gpu:
            changes += _prune_device_code(name, copy.source, options.keep_gpu)
        elf = _read_binary_file(copy.source)[0] if options.strip else None
        if elf and elf.debug_size:
            # objcopy writes the debug file's name into the library, and gdb looks for that name.
            debug_file = copy.source.parent / DEBUG_FOLDER / f"{Path(name).name}.debug"
            change = _strip_debug_info(name, copy.source, elf, debug_file, session)
            changes.append(change)
            if change.action == "strip":
                debug_files[Path(DEBUG_FOLDER, Path(plan.file_name).stem, f"{name}.debug")] = debug_file
        if any(change.action != "keep" for change in changes):
            added[name] = copy
        described += changes
    return replace(
        plan, changes=plan.changes._replace(add=added), described=tuple(described), debug_files=debug_files
    )


def _working_copies(
    plan: RepairPlan, inventory: Inventory, options: WheelOptions, scratch: Path
) -> Iterator[tuple[str, AddedFile]]:
    """Copy each library that may get smaller into `scratch`, and yield its member name and the copy."""

    def new_path() -> Path:
        """Return a file path in a new directory under `scratch`."""
        return Path(tempfile.mkdtemp(dir=scratch), "library")

    for member, elf in host_binaries(inventory):
        if member.name in plan.changes.remove or member.name in plan.changes.add:
            continue
        if (options.keep_gpu and member.fatbins) or (options.strip and elf.debug_size):
            path = new_path()
            extract_member(inventory, member, path)
            yield member.name, AddedFile(path, mode=member.mode or 0o755)
    for name, file in plan.changes.add.items():
        yield name, file._replace(source=shutil.copyfile(file.source, new_path()))


def _read_binary_file(path: Path) -> tuple[Elf | None, tuple[Fatbin, ...], str | None]:
    """Return a file's ELF facts, its fatbins and, if its device code is damaged, a description of the damage."""
    with path.open("rb") as file:
        return read_binary(FileSource(file))


def _notes_on_unlinked_files(inventory: Inventory, options: WheelOptions) -> Iterator[Change]:
    """Yield a note for each static library, object file or file of device code, since these are never shrunk."""
    suffixes: tuple[str, ...] = _UNLINKED_SUFFIXES
    if options.keep_gpu:
        suffixes += _DEVICE_CODE_SUFFIXES
    for member in inventory.members:
        is_linked = member.elf and member.elf.is_dynamic
        if not is_linked and member.name.endswith(suffixes):
            yield Change(action="keep", file=member.name, message="left as it is: it is not a linked library")


def _prune_device_code(name: str, path: Path, gpus: Sequence[GpuTarget]) -> list[Change]:
    """Remove the device code that none of these GPUs can use from the file at `path`, and return what was done."""

    def kept_because(reason: str) -> Change:
        """Return the report's entry that says why the device code was left as it is."""
        return Change(action="keep", file=name, message=f"device code left as it is: {reason}")

    elf, fatbins, defect = _read_binary_file(path)
    if not elf:
        return []
    if defect:
        return [kept_because(f"it {defect}")]
    if not fatbins:
        return []
    if reason := why_not_pruned(name, elf, fatbins, gpus):
        return [kept_because(reason)]

    trial = shutil.copyfile(path, path.with_name("pruned"))
    result = prune(trial, gpus)
    _, pruned_fatbins, _ = _read_binary_file(trial)
    if _gpu_coverage(pruned_fatbins, gpus) != _gpu_coverage(fatbins, gpus):
        return [kept_because("without the rest, it could not be told whether it runs on those GPUs")]
    trial.replace(path)

    changes = []
    if result.left_alone:
        count = counted(result.left_alone, "fatbin")
        changes.append(kept_because(f"{count} of an unknown form, or loaded by the program itself"))
    if result.removed:
        gpu_names = join_names(map(str, gpus), most=12)
        message = f"removed {human_size(result.removed)} of device code that {gpu_names} cannot use"
        changes.append(Change(action="prune", file=name, message=message))
    return changes


def _gpu_coverage(fatbins: Sequence[Fatbin], gpus: Sequence[GpuTarget]) -> list[object]:
    """Return how well one library's fatbins support each of these GPUs."""
    library = DeviceLibraries({"": fatbins})
    return [library.coverage(gpu.sm) for gpu in gpus]


def _strip_debug_info(name: str, path: Path, elf: Elf, debug_file: Path, session: Session) -> Change:
    """Move the debug information of the file at `path` to `debug_file` if possible, and return what was done."""
    arch = arch_named(elf.machine)
    why_not: str | None
    if elf.defects:
        why_not = f"it {elf.defects[0]}"
    elif not arch:
        why_not = f"it is for {elf.machine}"
    else:
        objcopy = provision_compilers(arch, session).tools / "objcopy"
        why_not = strip_debug_info(path, elf, debug_file, objcopy)
    if why_not:
        return Change(action="keep", file=name, message=f"debug information left as it is: {why_not}")
    message = f"moved {human_size(elf.debug_size)} of debug information to {DEBUG_FOLDER}/"
    return Change(action="strip", file=name, message=message)
