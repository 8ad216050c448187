"""Editing an ELF file with patchelf, and checking what came of it."""

import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from itertools import pairwise
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.elf.facts import Elf, ElfEdit
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.elf.shrink_for_patchelf import hollowed
from tms_wheelkit.errors import InputError, ToolError

_LARGEST_ARM_PAGE = 1 << 16
_RELINK = "give it the search path and library names when it is linked, so that it needs no edit"
# patchelf needs twice the size of what it is given: files this large take turns.
_LARGE_FILE = 128 << 20
_large_file_turn = threading.Lock()


def apply_edit(path: Path, edit: ElfEdit, *, name: str | None = None, facts: Elf | None = None) -> Elf:
    """Edit a scratch copy in place, and return its new facts. After a failure the file is of no use.

    `name` is what messages call it. `facts` saves reading it first, where they are known.
    """
    name = name or path.name
    before = _editable(facts or read_elf(path), name)
    wanted = edit.applied_to(before)
    for text in (*(edit.search_path or ())[:1], edit.soname or "", *edit.add_needed):
        if text.startswith("@"):  # patchelf would read the file of that name, and use its content
            raise InputError(
                f"cannot edit {name}: {text!r} starts with @", fix="use $ORIGIN, or a plain name"
            )
    calls = _patchelf_calls(before, wanted, edit)
    if not calls:
        return before
    with hollowed(path) as target, _large_file_turn if target.stat().st_size > _LARGE_FILE else nullcontext():
        for arguments in calls:
            _run_patchelf(arguments, target, name, before)
    after = read_elf(path)
    problems = list(_problems(before, wanted, after)) if after else ["it is no longer an ELF file"]
    if problems or after is None:
        raise ToolError(f"patchelf spoiled {name}: {'; '.join(problems)}", fix=_RELINK)
    return after


def _editable(elf: Elf | None, name: str) -> Elf:
    if elf is not None and elf.defects:
        raise InputError(f"cannot edit {name}: it {elf.defects[0]}", fix="rebuild it from source")
    if elf is None or not elf.is_dynamic:
        raise InputError(
            f"cannot edit {name}: it is not a shared library or a dynamically linked program",
            fix="check that it is the file that was meant",
        )
    return elf


def _patchelf_calls(before: Elf, wanted: Elf, edit: ElfEdit) -> list[list[str]]:
    calls: list[list[str]] = []
    arguments: list[str] = []
    if (wanted.rpath, wanted.runpath) != (before.rpath, before.runpath):
        if not wanted.search_path:
            arguments.append("--remove-rpath")
        else:
            if before.rpath is not None and before.runpath is not None:
                calls.append(["--remove-rpath"])  # --set-rpath would leave two tags
            if wanted.rpath is not None:
                arguments.append("--force-rpath")
            arguments += ["--set-rpath", ":".join(wanted.search_path)]
    if wanted.soname and wanted.soname != before.soname:
        arguments += ["--set-soname", wanted.soname]
    for old, new in edit.replace_needed.items():
        if old != new and (old in before.needed or old in before.version_needs):
            arguments += ["--replace-needed", old, new]
    removed = [library for library in before.needed if library in edit.remove_needed]
    if removed:
        calls.append([word for library in removed for word in ("--remove-needed", library)])
    for library in wanted.needed[: len(wanted.needed) - len(before.needed) + len(removed)]:
        arguments += ["--add-needed", library]
    if wanted.stack_is_executable != before.stack_is_executable:
        arguments.append("--clear-execstack")
    return [*calls, arguments] if arguments else calls


def _run_patchelf(arguments: list[str], path: Path, name: str, elf: Elf) -> None:
    page_size = ["--page-size", str(_LARGEST_ARM_PAGE)] if elf.machine == "aarch64" else []
    try:
        process.run([find_patchelf(), *page_size, *arguments, path.absolute()], fix=_RELINK)
    except ToolError as error:
        raise ToolError(f"cannot edit {name}: {error.message}", fix=error.fix) from None


@cache
def find_patchelf() -> Path:
    """The pinned patchelf that was installed with this package. One on PATH could write other bytes."""
    from importlib import metadata

    try:
        installed = [
            str(file.locate()) for file in metadata.files("patchelf") or () if file.name == "patchelf"
        ]
    except metadata.PackageNotFoundError:
        installed = []
    beside_python = [
        f"{folder}/patchelf" for folder in (sysconfig.get_path("scripts"), Path(sys.executable).parent)
    ]
    for candidate in (*installed, *beside_python):
        if shutil.which(candidate):
            return Path(candidate).resolve()
    raise ToolError(
        "patchelf is not installed beside this Python",
        fix="reinstall tms-wheelkit with its dependencies, on Linux or macOS",
    )


def _problems(before: Elf, wanted: Elf, after: Elf) -> Iterator[str]:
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
    if _zero_filled(after) != _zero_filled(before):
        yield "memory that should start as zeros no longer does"
    for page in (1 << 12, _LARGEST_ARM_PAGE) if before.machine == "aarch64" else (1 << 12,):
        if _fits_pages(before, page) and not _fits_pages(after, page):
            yield f"its segments no longer fit {page >> 10} KiB pages"


def _version_pairs(elf: Elf) -> set[tuple[str, str]]:
    return {(library, version) for library, versions in elf.version_needs.items() for version in versions}


def _symbol_names(elf: Elf) -> tuple[frozenset[str], set[str]] | None:
    return (elf.symbols.exports, {each.name for each in elf.symbols.imports}) if elf.symbols else None


def _zero_filled(elf: Elf) -> set[tuple[int, int]]:
    larger = (segment for segment in elf.segments if segment.memory_size > segment.file_size)
    return {(s.address + s.file_size, s.address + s.memory_size) for s in larger}


def _fits_pages(elf: Elf, page: int) -> bool:
    """Whether each segment can be mapped, and none is mapped over the end of the one before."""
    if any(s.align % page or (s.address - s.offset) % page for s in elf.segments):
        return False
    return all(a.address + a.memory_size <= b.address - b.address % page for a, b in pairwise(elf.segments))
