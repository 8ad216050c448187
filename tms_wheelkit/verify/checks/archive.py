"""Check the archive itself: its format, its version, its size, and duplicate libraries."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from tms_wheelkit.analysis.bundled_libraries import bundled_packages, identical_libraries
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.savings import Saving, savings
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.coverage import without_cuda_version
from tms_wheelkit.report.model import Finding, Severity
from tms_wheelkit.report.text import human_size, join_names
from tms_wheelkit.verify.checks.bundling import is_removed_by_repair
from tms_wheelkit.verify.findings import RUN_REPAIR, finding, note, warning
from tms_wheelkit.wheel.inventory import Inventory, WheelMember

_PYPI_FILE_LIMIT = 100 * 2**20


def check_archive_defects(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Report the defects that were found while the wheel was read."""
    for defect in inventory.defects:
        severity: Severity = "error" if defect.fatal else "warning"
        yield finding(severity, defect.check, defect.file, defect.message, fix=defect.fix)


def check_local_version(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Note a local version label that was not asked for. PyPI refuses it, though other indexes accept it."""
    if inventory.version.local and not options.local_version:
        message = f"PyPI refuses the local version +{inventory.version.local}"
        yield note(
            "archive-format", None, message, fix="publish it on an index of your own, or drop that part"
        )


def largest_members(inventory: Inventory) -> list[WheelMember]:
    """Return a wheel's members by compressed size, largest first."""
    return sorted(inventory.members, key=lambda member: (-member.compressed_size, member.name))


def device_code_sizes(inventory: Inventory) -> list[tuple[str, int]]:
    """Return the unpacked size of the device code for each GPU architecture, largest first."""
    sizes: Counter[str] = Counter()
    prefixes = {"cubin": "sm_", "ptx": "compute_", "lto": "lto_"}
    for member in inventory.members:
        for fatbin in member.fatbins:
            for code in fatbin:
                sizes[f"{prefixes[code.kind]}{code.sm}{code.suffix}"] += code.size
    return sizes.most_common()


def check_wheel_size(
    inventory: Inventory, options: WheelOptions, wheel: WheelAnalysis | None
) -> Iterator[Finding]:
    """Check that the wheel is within the size limit, and say what would shrink it.

    PyPI raises its limit on request, so only a limit that the user gave makes an error.
    """
    limit = options.max_size or _PYPI_FILE_LIMIT
    if inventory.size <= limit:
        return
    which = "the" if options.max_size else "the default PyPI"
    largest = [f"{each.name} ({human_size(each.compressed_size)})" for each in largest_members(inventory)[:3]]
    lines = [
        f"the wheel is {human_size(inventory.size)}, over {which} limit of {human_size(limit)}",
        f"largest members: {join_names(largest)}",
    ]
    last_resort = "split the wheel" if options.max_size else "pass your index's limit as --max-size"
    fixes = []  # the best one is added last

    code_sizes = device_code_sizes(inventory)
    if code_sizes:
        described = [f"{name} ({human_size(size)})" for name, size in code_sizes]
        lines.append(f"GPU code, unpacked: {join_names(described)}")
        fixes.append("build for fewer GPUs")
    named_gpus = () if options.gpu_is_default else options.gpu
    for saving in _savings_to_show(savings(inventory, named_gpus)):
        lines.append(f"repair {saving.flags} would save about {human_size(saving.size)}")
        # Only the user can choose a single GPU to keep.
        is_example = len(saving.gpus) == 1 and not named_gpus
        flags = "--keep-gpu with the GPUs that matter" if is_example else saving.flags
        fixes.append(f"{RUN_REPAIR} {flags}")
    if wheel and any(map(is_removed_by_repair, bundled_packages(wheel))):
        fixes.append(f"{RUN_REPAIR} to unbundle NVIDIA's libraries")

    fix = f"{', '.join(reversed(fixes))}, or {last_resort}" if fixes else last_resort
    yield finding("error" if options.max_size else "warning", "wheel-size", None, "\n".join(lines), fix=fix)


def _savings_to_show(all_savings: list[Saving]) -> list[Saving]:
    """Pick the size savings to suggest: --strip's, and --keep-gpu's for several GPUs or else for the newest GPU."""
    stripped = [each for each in all_savings if not each.gpus]
    pruned = [each for each in all_savings if each.gpus]
    for_several_gpus = [each for each in pruned if len(each.gpus) > 1]
    return stripped + (for_several_gpus or pruned[-1:])


def check_duplicate_libraries(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Warn of libraries that are packed more than once. A wheel cannot hold symlinks, so packing makes copies."""
    spare = [pair for copies in identical_libraries(inventory) for pair in _spare_copies(copies)]
    wasted = human_size(sum(copy.compressed_size for copy, _ in spare))
    for copy, kept in spare:
        folder, name = posixpath.split(kept.name)
        was_symlink = folder == posixpath.dirname(copy.name) and kept.elf and kept.elf.soname == name
        if was_symlink:
            original = name
            fix = f"pack only the soname's file; {RUN_REPAIR} to drop the copies that nothing mentions"
        else:
            original = kept.name
            fix = "pack it once, and point its users at that file"
        message = f"is a copy of {original}; all such copies add {wasted}"
        yield warning("duplicate-library", copy.name, message, subject=original, fix=fix)


def _spare_copies(copies: list[WheelMember]) -> Iterator[tuple[WheelMember, WheelMember]]:
    """Yield each needless one of these identical libraries, paired with the copy to keep."""
    soname = copies[0].elf.soname if copies[0].elf else None
    kept = next((copy for copy in copies if posixpath.basename(copy.name) == soname), copies[0])
    for copy in copies:
        # Builds for several CUDA versions may well come out the same.
        if without_cuda_version(copy.name) != without_cuda_version(kept.name):
            yield copy, kept


ARCHIVE_CHECKS = (check_archive_defects, check_local_version, check_duplicate_libraries)
