"""Edit an ELF file with patchelf, and check the result."""

import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from importlib import metadata
from itertools import pairwise
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.elf.image import LARGE_PAGE, SMALL_PAGE
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.elf.shrink_for_patchelf import hollowed
from tms_wheelkit.errors import InputError, ToolError

_RELINK = "give it the search path and library names when it is linked, so that it needs no edit"
# patchelf needs twice a file's size in memory, so only one file this large is edited at a time.
_LARGE_FILE = 128 << 20
_large_file_lock = threading.Lock()


def apply_edit(path: Path, edit: ElfEdit, *, name: str | None = None, facts: Elf | None = None) -> Elf:
    """Edit an ELF file in place, and return its new facts. Pass a scratch copy: a failure may ruin it.

    `name` is what messages call the file. Pass its `facts` if they are known, to save reading it first.
    """
    name = name or path.name
    before = _require_editable(facts or read_elf(path), name)
    wanted = edit.applied_to(before)
    first_entry = edit.search_path[0] if edit.search_path else ""
    for text in (first_entry, edit.soname or "", *edit.add_needed):
        if text.startswith("@"):  # patchelf would read the file of that name, and use its content
            raise InputError(
                f"cannot edit {name}: {text!r} starts with @", fix="use $ORIGIN, or a plain name"
            )
    calls = _patchelf_calls(before, wanted, edit)
    if not calls:
        return before
    with hollowed(path) as target:
        is_large = target.stat().st_size > _LARGE_FILE
        with _large_file_lock if is_large else nullcontext():
            for arguments in calls:
                _run_patchelf(arguments, target, name, before)
    after = read_elf(path)
    if after is None:
        raise ToolError(f"patchelf spoiled {name}: it is no longer an ELF file", fix=_RELINK)
    problems = list(_unplanned_changes(before, wanted, after))
    if problems:
        raise ToolError(f"patchelf spoiled {name}: {'; '.join(problems)}", fix=_RELINK)
    return after


def _require_editable(elf: Elf | None, name: str) -> Elf:
    """Return the facts if they are those of a sound, dynamically linked file. Otherwise raise InputError."""
    if elf is not None and elf.defects:
        raise InputError(f"cannot edit {name}: it {elf.defects[0]}", fix="rebuild it from source")
    if elf is None or not elf.is_dynamic:
        raise InputError(
            f"cannot edit {name}: it is not a shared library or a dynamically linked program",
            fix="check that it is the file that was meant",
        )
    return elf


def _patchelf_calls(before: Elf, wanted: Elf, edit: ElfEdit) -> list[list[str]]:
    """Return the arguments of each patchelf call that is needed to turn `before` into `wanted`."""
    calls = []
    arguments = []  # of the last call
    if (wanted.rpath, wanted.runpath) != (before.rpath, before.runpath):
        if wanted.search_path and before.rpath is not None and before.runpath is not None:
            calls.append(["--remove-rpath"])  # --set-rpath would leave two tags
        arguments += _search_path_arguments(wanted)
    if wanted.soname and wanted.soname != before.soname:
        arguments += ["--set-soname", wanted.soname]
    for old, new in edit.replace_needed.items():
        if old != new and (old in before.needed or old in before.version_needs):
            arguments += ["--replace-needed", old, new]
    removed = [library for library in before.needed if library in edit.remove_needed]
    if removed:
        removal = []
        for library in removed:
            removal += ["--remove-needed", library]
        calls.append(removal)
    added_count = len(wanted.needed) - len(before.needed) + len(removed)
    for library in wanted.needed[:added_count]:  # new libraries come first
        arguments += ["--add-needed", library]
    if wanted.stack_is_executable != before.stack_is_executable:
        arguments.append("--clear-execstack")
    if arguments:
        calls.append(arguments)
    return calls


def _search_path_arguments(wanted: Elf) -> list[str]:
    """Return the patchelf arguments that give a file this search path, under the same tag."""
    if not wanted.search_path:
        return ["--remove-rpath"]
    arguments = ["--set-rpath", ":".join(wanted.search_path)]
    if wanted.rpath is not None:
        return ["--force-rpath", *arguments]
    return arguments


def _run_patchelf(arguments: list[str], path: Path, name: str, elf: Elf) -> None:
    """Run patchelf once on a file. On aarch64 it is told to keep the file fit for 64 KiB pages."""
    page_size = ["--page-size", str(LARGE_PAGE)] if elf.machine == "aarch64" else []
    try:
        process.run([find_patchelf(), *page_size, *arguments, path.absolute()], fix=_RELINK)
    except ToolError as error:
        raise ToolError(f"cannot edit {name}: {error.message}", fix=error.fix) from None


@cache
def find_patchelf() -> Path:
    """Return the pinned patchelf that was installed with this package. One on PATH could write other bytes."""
    try:
        installed = metadata.files("patchelf") or []
    except metadata.PackageNotFoundError:
        installed = []
    candidates = [str(file.locate()) for file in installed if file.name == "patchelf"]
    candidates.append(f"{sysconfig.get_path('scripts')}/patchelf")
    candidates.append(f"{Path(sys.executable).parent}/patchelf")
    for candidate in candidates:
        if shutil.which(candidate):
            return Path(candidate).resolve()
    raise ToolError(
        "patchelf is not installed beside this Python",
        fix="reinstall tms-wheelkit with its dependencies, on Linux or macOS",
    )


def _unplanned_changes(before: Elf, wanted: Elf, after: Elf) -> Iterator[str]:
    """Yield a message for each way in which the edited file is not as it was meant to be."""
    yield from (f"it {defect}" for defect in after.defects)
    for fact in ("kind", "soname", "needed", "rpath", "runpath", "stack_is_executable", "versions"):
        if getattr(after, fact) != getattr(wanted, fact):
            yield f"its {fact.replace('_', ' ')} is {getattr(after, fact)}, not {getattr(wanted, fact)}"
    if _version_pairs(after) != _version_pairs(wanted):
        yield "its symbol versions are tied to the wrong libraries"
    # A linker may store a symbol's name as the end of a search path, so an edit in place would change both.
    if _symbol_names(after) != _symbol_names(before):
        yield "the names of its symbols have changed"
    yield from changes_in_layout(before, after)


def changes_in_layout(before: Elf, after: Elf) -> Iterator[str]:
    """Yield a message for each way in which an edit has harmed a file's memory layout."""
    if _zero_filled_ranges(after) != _zero_filled_ranges(before):
        yield "memory that should start as zeros no longer does"
    page_sizes = [SMALL_PAGE, LARGE_PAGE] if before.machine == "aarch64" else [SMALL_PAGE]
    for page in page_sizes:
        if _fits_pages(before, page) and not _fits_pages(after, page):
            yield f"its segments no longer fit {page >> 10} KiB pages"


def _version_pairs(elf: Elf) -> set[tuple[str, str]]:
    """Return each library and symbol version that a file needs."""
    return {(library, version) for library, versions in elf.version_needs.items() for version in versions}


def _symbol_names(elf: Elf) -> tuple[frozenset[str], set[str]] | None:
    """Return the names that a file exports and those that it imports, or None if they were not read."""
    if elf.symbols is None:
        return None
    return elf.symbols.exports, {symbol.name for symbol in elf.symbols.imports}


def _zero_filled_ranges(elf: Elf) -> set[tuple[int, int]]:
    """Return the start and end address of each part of memory that starts as zeros, such as .bss."""
    return {
        (segment.address + segment.file_size, segment.address + segment.memory_size)
        for segment in elf.segments
        if segment.memory_size > segment.file_size
    }


def _fits_pages(elf: Elf, page: int) -> bool:
    """Return whether each segment can be mapped with this page size, without covering the end of the one before."""
    for segment in elf.segments:
        if segment.align % page or (segment.address - segment.offset) % page:
            return False
    for earlier, later in pairwise(elf.segments):
        first_page = later.address - later.address % page
        if earlier.address + earlier.memory_size > first_page:
            return False
    return True
