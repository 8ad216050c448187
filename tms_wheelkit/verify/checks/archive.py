"""The archive itself."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from tms_wheelkit.analysis.bundled_libraries import bundled_packages, identical_libraries
from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.savings import Saving, savings
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.coverage import without_cuda_version
from tms_wheelkit.report.model import Finding
from tms_wheelkit.report.words import human_size, some
from tms_wheelkit.verify.checks.bundling import is_removed_by_repair
from tms_wheelkit.verify.findings import RUN_REPAIR, finding, note, warning
from tms_wheelkit.wheel.inventory import Inventory, Member

PYPI_FILE_LIMIT = 100 * 2**20


def defects(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    for defect in inventory.defects:
        yield finding(
            "error" if defect.fatal else "warning", defect.check, defect.file, defect.message, fix=defect.fix
        )


def local_version(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """Other indexes take one, and `build` writes one on request."""
    if inventory.version.local and not options.local_version:
        message = f"PyPI refuses the local version +{inventory.version.local}"
        yield note(
            "archive-format", None, message, fix="publish it on an index of your own, or drop that part"
        )


def largest_members(inventory: Inventory) -> list[Member]:
    return sorted(inventory.members, key=lambda member: (-member.compressed_size, member.name))


def device_code_sizes(inventory: Inventory) -> list[tuple[str, int]]:
    """Unpacked bytes for each GPU architecture, largest first."""
    sizes: Counter[str] = Counter()
    prefixes = {"cubin": "sm_", "ptx": "compute_", "lto": "lto_"}
    for member in inventory.members:
        for fatbin in member.fatbins:
            for code in fatbin:
                sizes[f"{prefixes[code.kind]}{code.sm}{code.suffix}"] += code.size
    return sizes.most_common()


def wheel_size(inventory: Inventory, options: WheelOptions, wheel: WheelAnalysis | None) -> Iterator[Finding]:
    """PyPI raises its limit on request, so only a limit that the user gave makes an error."""
    limit = options.max_size or PYPI_FILE_LIMIT
    if inventory.size <= limit:
        return
    largest = (
        f"{member.name} ({human_size(member.compressed_size)})" for member in largest_members(inventory)[:3]
    )
    lines = [
        f"the wheel is {human_size(inventory.size)}, over "
        f"{'the' if options.max_size else 'the default PyPI'} limit of {human_size(limit)}",
        f"largest members: {some(largest)}",
    ]
    fixes = ["pass your index's limit as --max-size" if not options.max_size else "split the wheel"]
    if code := device_code_sizes(inventory):
        lines.append(f"GPU code, unpacked: {some(f'{name} ({human_size(size)})' for name, size in code)}")
        fixes.insert(0, "build for fewer GPUs")
    named = () if options.gpu_is_default else options.gpu
    for saving in _worth_a_line(savings(inventory, named)):
        lines.append(f"repair {saving.flags} would save about {human_size(saving.size)}")
        # Which single GPU to keep is not ours to choose.
        is_example = len(saving.gpus) == 1 and not named
        flags = "--keep-gpu with the GPUs that matter" if is_example else saving.flags
        fixes.insert(0, f"{RUN_REPAIR} {flags}")
    if wheel and any(map(is_removed_by_repair, bundled_packages(wheel))):
        fixes.insert(0, f"{RUN_REPAIR} to unbundle NVIDIA's libraries")
    yield finding(
        "error" if options.max_size else "warning",
        "wheel-size",
        None,
        "\n".join(lines),
        fix=", or ".join(filter(None, [", ".join(fixes[:-1]), fixes[-1]])),
    )


def _worth_a_line(saved: list[Saving]) -> list[Saving]:
    """--strip, and one --keep-gpu: that for several GPUs, or else that for the newest."""
    pruned = [each for each in saved if each.gpus]
    several = [each for each in pruned if len(each.gpus) > 1]
    return [*(each for each in saved if each not in pruned), *(several or pruned[-1:])]


def duplicate_library(inventory: Inventory, options: WheelOptions) -> Iterator[Finding]:
    """A wheel cannot hold symlinks, so packing turns each into a copy."""
    spare = [pair for copies in identical_libraries(inventory) for pair in _spare_copies(copies)]
    wasted = human_size(sum(copy.compressed_size for copy, _ in spare))
    for copy, kept in spare:
        folder, name = posixpath.split(kept.name)
        is_alias = folder == posixpath.dirname(copy.name) and kept.elf and kept.elf.soname == name
        yield warning(
            "duplicate-library",
            copy.name,
            f"is a copy of {name if is_alias else kept.name}; all such copies add {wasted}",
            subject=name if is_alias else kept.name,
            fix=f"pack only the soname's file; {RUN_REPAIR} to drop the copies that nothing mentions"
            if is_alias
            else "pack it once, and point its users at that file",
        )


def _spare_copies(copies: list[Member]) -> Iterator[tuple[Member, Member]]:
    """Each with the one to keep. Builds for several CUDA versions may well come out the same."""
    soname = copies[0].elf.soname if copies[0].elf else None
    kept = next((copy for copy in copies if copy.name.rpartition("/")[2] == soname), copies[0])
    for copy in copies:
        if without_cuda_version(copy.name) != without_cuda_version(kept.name):
            yield copy, kept


CHECKS = (defects, local_version, duplicate_library)
