"""The list of all checks. A check runs on wheels, `-r` and `--venv` alike, unless it opts out here."""

from collections.abc import Iterator

from tms_wheelkit.analysis.options import WheelOptions
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.verify.checks import (
    alternatives,
    archive,
    bundling,
    dependencies,
    elf,
    files,
    gpu,
    loading,
    metadata,
    python_symbols,
    symbols,
    tags,
    version_ranges,
)
from tms_wheelkit.verify.findings import CheckOutcome
from tms_wheelkit.wheel.inventory import Inventory

_ARCHIVE_CHECKS = (
    *archive.ARCHIVE_CHECKS,
    *metadata.ARCHIVE_CHECKS,
    *files.ARCHIVE_CHECKS,
    *tags.ARCHIVE_CHECKS,
)
_BINARY_CHECKS = (
    *tags.BINARY_CHECKS,
    *elf.BINARY_CHECKS,
    *gpu.BINARY_CHECKS,
    *loading.BINARY_CHECKS,
    *bundling.BINARY_CHECKS,
    *dependencies.BINARY_CHECKS,
    *symbols.BINARY_CHECKS,
    *files.BINARY_CHECKS,
    *version_ranges.BINARY_CHECKS,
    *python_symbols.BINARY_CHECKS,
    *alternatives.BINARY_CHECKS,
)
# The binary checks that also apply to a pure wheel, which can have requirements and device code.
_PURE_WHEEL_CHECKS = (*dependencies.REQUIREMENT_CHECKS, files.check_file_conflicts, *gpu.DEVICE_CODE_CHECKS)
# The checks that concern only a wheel's author. They do not run on the packages of an environment.
_AUTHOR_ONLY_CHECKS = {
    # What an index refuses, or what wastes space. An installed package works all the same.
    archive.check_archive_defects,
    archive.check_local_version,
    archive.check_duplicate_libraries,
    metadata.check_core_metadata,
    files.check_debug_info,
    *tags.ARCHIVE_CHECKS,
    tags.check_special_cpu,
    elf.check_prioritized_text,
    bundling.check_bundled_cuda,
    # Risks that depend on what else a user has. In an environment, the other checks see what really happens.
    elf.check_leaked_symbols,
    loading.check_search_paths,
    loading.check_shadowed_libraries,
    loading.check_jit_linker,
    bundling.check_cudart_look_alikes,
    bundling.check_second_runtimes,
    bundling.check_dlopen_names,
    # What the wheel's own requirements admit. In an environment, each version is known.
    dependencies.check_missing_requirements,
    *dependencies.REQUIREMENT_CHECKS,
    *version_ranges.BINARY_CHECKS,
    files.check_file_conflicts,
}


def check_archive(inventory: Inventory, options: WheelOptions, *, for_author: bool) -> Iterator[CheckOutcome]:
    """Run the checks that need only the wheel's archive. `for_author` includes those that concern only its author."""
    for check in _ARCHIVE_CHECKS:
        if for_author or check not in _AUTHOR_ONLY_CHECKS:
            yield from check(inventory, options)


def check_binaries(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Run the checks of a wheel's binaries and requirements, for one architecture."""
    for check in _BINARY_CHECKS:
        if wheel.is_for_author or check not in _AUTHOR_ONLY_CHECKS:
            yield from check(wheel)


def check_pure_wheel(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Run the checks of a pure wheel's requirements and device code, for one architecture."""
    for check in _PURE_WHEEL_CHECKS:
        yield from check(wheel)
