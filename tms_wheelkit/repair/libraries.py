"""Plan which libraries a wheel bundles: remove those that pip or the machine provides, and copy in missing ones."""

import glob
import posixpath
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from tms_wheelkit.analysis.bundled_libraries import (
    GOMP,
    bundled_drivers,
    bundled_machine_libraries,
    bundled_packages,
    identical_libraries,
    link_names,
    nvidia_packages_with,
    real_soname,
    replaceable_gomps,
)
from tms_wheelkit.analysis.requirements import NO_EXTRA, ResolvedRequirements, requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.elf.facts import Elf, ElfEdit, is_extension_module
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.errors import InputError, SettingsError
from tms_wheelkit.files import sha256_of
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.loader.manylinux import system_libraries
from tms_wheelkit.loader.model import expand_entry
from tms_wheelkit.loader.runtimes import is_openmp, must_match_machine
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.repair.draft import Draft, Library
from tms_wheelkit.report.text import human_size, join_names
from tms_wheelkit.runtime.compilers import provision_compilers
from tms_wheelkit.wheel.inventory import Inventory, WheelMember
from tms_wheelkit.wheel.read import read_members

_MAX_SEARCHED_SIZE = 64 * 2**20  # larger members are not searched for the names of libraries
_LIBPYTHON = re.compile(r"libpython3(\.\d+[a-z]*)?(-[0-9a-f]+)?\.so[.\d]*")
# The libraries that can be copied from the toolchain. It is downloaded only if one of these is needed.
_COMPILER_RUNTIME = re.compile(r"lib(gomp|itm|quadmath|ssp)\.so\.\d+")


def unbundle(draft: Draft, resolved: ResolvedRequirements) -> None:
    """Remove the bundled libraries that the GPU driver, the machine or one of NVIDIA's packages provides."""
    wheel = draft.wheel
    for file, soname in bundled_drivers(wheel).items():
        _remove_bundled(draft, file, soname, "the driver provides it")
    for file, soname in bundled_machine_libraries(wheel).items():
        _remove_bundled(draft, file, soname, "only the machine's own copy sees its devices")
    for bundled in bundled_packages(wheel, resolved):
        if bundled.must_stay:
            if not bundled.is_unavailable_from_pip and bundled.conflict:
                draft.kept |= {file.label: bundled.conflict for file in bundled.copies}
            continue
        draft.lower_bounds[bundled.package.name] = bundled.fallback_lower_bound
        for file, soname in bundled.copies.items():
            if wheel.is_excluded(soname):
                _remove_bundled(draft, file, soname, "--exclude leaves it to the user")
            else:
                _remove_bundled(draft, file, soname, f"{bundled.package.name} provides it")
                draft.unbundled.add(soname)


def unbundle_openmp(draft: Draft, resolved: ResolvedRequirements) -> None:
    """Remove each bundled libgomp that torch's copy can replace."""
    for file in replaceable_gomps(draft.wheel, resolved):
        _remove_bundled(draft, file, GOMP, "torch provides it, and two copies make two thread pools")


def _remove_bundled(draft: Draft, file: InstalledFile, soname: str, reason: str) -> None:
    """Remove a bundled library, and make the files that link it need its original soname instead."""
    [member] = [member for member in draft.wheel.inventory.members if member.name == file.label]
    draft.remove(file.label, f"removed, since {reason}: saves {human_size(member.compressed_size)}")
    for name in sorted(link_names(draft.wheel, file)):
        draft.relink(name, soname)


def unlink_libpython(draft: Draft) -> None:
    """Drop libpython from the DT_NEEDED entries of extension modules and of the libraries that only they link.

    A module gets Python's symbols from the interpreter, which often has no libpython. Programs still need it.
    """
    files = draft.elf_files
    if not any(_is_libpython(name) for elf in files.values() for name in elf.needed):
        return
    modules = {file for file, elf in files.items() if is_extension_module(file.path, elf)}
    programs = {file for file, elf in files.items() if elf.kind == "executable"}
    only_for_modules = _with_linked_files(modules, files) - _with_linked_files(programs, files)
    for file in modules | only_for_modules:
        library = draft.libraries[file.label]
        elf = library.before
        dropped = tuple(name for name in elf.needed if _is_libpython(name) and name not in elf.version_needs)
        if dropped and elf.kind == "library":
            renames = {old: new for old, new in library.edit.replace_needed.items() if old not in dropped}
            library.edit = replace(library.edit, remove_needed=dropped, replace_needed=renames)


def _is_libpython(needed: str) -> bool:
    """Return whether a DT_NEEDED entry names libpython."""
    return bool(_LIBPYTHON.fullmatch(posixpath.basename(needed)))


def _with_linked_files(roots: set[InstalledFile], files: dict[InstalledFile, Elf]) -> set[InstalledFile]:
    """Return the files in `roots`, and all the `files` that they link, directly or indirectly.

    Files are matched by name alone, because their search paths have not been fixed yet.
    """
    found = set(roots)
    newest = roots
    while newest:
        needed = {posixpath.basename(name) for file in newest for name in files[file].needed}
        linked = {file for file, elf in files.items() if file.name in needed or elf.soname in needed}
        newest = linked - found
        found |= newest
    return found


def fix_needed_names(draft: Draft) -> None:
    """Replace each DT_NEEDED entry that matches no file with a name that does.

    The linker leaves such entries, and so do tools that rename libraries.
    """
    wheel = draft.wheel
    files = draft.elf_files
    in_wheel = draft.file_names
    file_name_by_soname: dict[str | None, str] = {}
    for file, elf in files.items():
        if elf.soname not in system_libraries():
            file_name_by_soname.setdefault(elf.soname, file.name)

    for file, elf in files.items():
        for needed in elf.needed:
            # The linker records a library that has no soname by the path at which it found it.
            target = None
            if "/" in needed:
                target = wheel.tree.at(expand_entry(needed, file, wheel.tree) or "")
            if target and target.member not in draft.removed:
                continue
            name = posixpath.basename(needed)
            if target:
                name = real_soname(target, wheel.own[target])
            elif (
                name not in in_wheel and not wheel.is_excluded(name) and not wheel.resolved.providers_of(name)
            ):
                name = file_name_by_soname.get(name) or catalogue.unmangle(name) or name
            draft.relink(needed, name)


def remove_duplicates(draft: Draft) -> None:
    """Remove identical copies of a library in one directory, such as libx.so and libx.so.1.2 beside libx.so.1.

    The copy that is named after the soname stays, and so does any copy that something may open by name.
    """
    inventory = draft.wheel.inventory
    # Other projects may build against a wheel that has headers, and their -l option needs the plain .so name.
    has_headers = any(member.name.endswith((".h", ".hpp", ".cuh")) for member in inventory.members)
    for copies in identical_libraries(inventory):
        for kept in copies:
            folder, soname = posixpath.split(kept.name)
            if kept.name not in draft.libraries or not kept.elf or kept.elf.soname != soname:
                continue
            mentioned = _names_mentioned_elsewhere(inventory, copies)
            if soname not in mentioned and soname not in draft.wheel.needed_names:
                continue  # the library must be opened by a name that is built at run time, so any copy may be used
            for copy in copies:
                copy_folder, name = posixpath.split(copy.name)
                if copy is kept or copy_folder != folder:
                    continue
                is_for_linking = has_headers and name.endswith(".so")
                if name in mentioned or is_for_linking or is_extension_module(copy.name, kept.elf):
                    continue
                draft.remove(
                    copy.name, f"removed as a copy of {soname}: saves {human_size(copy.compressed_size)}"
                )
                draft.relink(name, soname)


def _names_mentioned_elsewhere(inventory: Inventory, copies: list[WheelMember]) -> set[str]:
    """Return the copies' file names that occur in the bytes of other members, except as DT_NEEDED entries."""
    names = sorted({posixpath.basename(copy.name) for copy in copies})
    alternatives = b"|".join(re.escape(name.encode()) for name in names)
    pattern = re.compile(b"(%b)(?![.]?[0-9])" % alternatives)  # libx.so must not match in libx.so.1
    others = [
        member
        for member in inventory.members
        if member not in copies
        and member.size <= _MAX_SEARCHED_SIZE
        and not member.name.startswith(inventory.dist_info)
    ]
    mentioned: set[str] = set()
    for member, data in read_members(inventory, others):
        found = {name.decode() for name in pattern.findall(data)}
        if member.elf:
            found -= set(member.elf.needed)
        mentioned |= found
    return mentioned


def files_after_copying(wheel: WheelAnalysis) -> dict[InstalledFile, Elf]:
    """Return the wheel's ELF files together with those that will be copied in from --lib-dir.

    OpenMP is left out, because torch may turn out to provide it.
    """
    trial = Draft.of(wheel)
    fix_needed_names(trial)
    if wheel.options.lib_dir:
        copy_in_libraries(trial, wheel.resolved, with_openmp=False)
    return trial.elf_files


def copy_in_libraries(draft: Draft, resolved: ResolvedRequirements, *, with_openmp: bool = True) -> None:
    """Copy in the linked libraries that nothing else provides, and then those that the copies link."""
    tried: set[str] = set()
    new_sonames: dict[str, str] = {}
    # Several names may lead to one file, which must be loaded only once.
    soname_by_source: dict[Path, str] = {}
    while names := sorted(draft.external_libraries.keys() - tried):
        tried.update(names)
        for name in names:
            if is_openmp(name) and not with_openmp:
                continue
            if not _should_copy(draft, name, resolved):
                continue
            found = _find_library(draft.wheel, name)
            if not found:
                continue
            source, elf = found
            if source not in soname_by_source:
                keep_name = is_openmp(name) and _shares_openmp_with_torch(draft, name, resolved)
                soname_by_source[source] = _add_copy(draft, name, source, elf, keep_name=keep_name)
            new_sonames[name] = soname_by_source[source]
        if new_sonames:
            fix_needed_names(draft)  # for the new copies
        for name, soname in new_sonames.items():
            draft.relink(name, soname)


def _should_copy(draft: Draft, name: str, resolved: ResolvedRequirements) -> bool:
    """Return whether a library must be bundled, because neither Python, torch, the machine nor pip provides it."""
    if name.startswith("libpython") or is_torch_library(name) or must_match_machine(name):
        return False
    if nvidia_packages_with(draft.wheel, name):
        return False
    if name == GOMP and not all(_links_torch(user) for user in draft.external_libraries[name]):
        # Some file needs libgomp but not torch, so a torch that is only in an extra cannot be relied on.
        return not resolved.providers_of(name, NO_EXTRA)
    return not resolved.providers_of(name)


def _links_torch(library: Library) -> bool:
    """Return whether a library directly links one of torch's libraries."""
    return any(is_torch_library(name) for name in library.elf.needed)


def _shares_openmp_with_torch(draft: Draft, name: str, resolved: ResolvedRequirements) -> bool:
    """Return whether a copied OpenMP library must keep its soname, so that only it or torch's copy is loaded.

    Raise InputError if the wheel may be loaded beside a torch whose own OpenMP cannot replace the copy.
    """
    wheel = draft.wheel
    if wheel.is_torch:
        return False
    if not (wheel.uses_torch or wheel.hints.imports(TORCH) or resolved.always_installs(TORCH)):
        return False

    needed_versions: set[str] = set()
    for user in draft.external_libraries[name]:
        needed_versions.update(user.elf.version_needs.get(name, ()))
    for torch in _likely_torch_releases(wheel, resolved):
        if conflict := _openmp_conflict(wheel, torch, name, needed_versions):
            reason, advice = conflict
            raise InputError(
                f"{wheel.inventory.path.name} needs {name}, which would be a second OpenMP beside torch "
                f"{torch.version}, {reason}",
                fix=f"{advice}, build it without OpenMP, or pass --exclude {name} if users bring it",
            )
    return True


def _openmp_conflict(
    wheel: WheelAnalysis, torch: ResolvedPackage, name: str, needed_versions: set[str]
) -> tuple[str, str] | None:
    """Return why torch's OpenMP cannot replace the library `name`, and what to do. None if there is no conflict."""
    torch_paths = {posixpath.basename(path): path for path in sorted(torch.libraries)}
    if name in torch_paths:
        elf = wheel.library(torch, torch_paths[name])
        if not elf or needed_versions <= elf.versions:
            return None
        return (
            f"whose own lacks {join_names(sorted(needed_versions - elf.versions))}",
            "build it with an older gcc",
        )
    torch_openmp = next(filter(is_openmp, torch_paths), None)
    if not torch_openmp:
        return None
    if name == GOMP:
        return f"which names its own {torch_openmp}", f"require a torch that ships {GOMP}"
    return f"which has {torch_openmp}", "build it with gcc's -fopenmp"


def _likely_torch_releases(wheel: WheelAnalysis, resolved: ResolvedRequirements) -> list[ResolvedPackage]:
    """Return the torch that the wheel installs or, if it installs none, the newest that each of its extras allows."""
    installed = list(resolved.base.installed)
    if not resolved.always_installs(TORCH):
        specifiers = {str(line.specifier) for line in resolved.requires if requirement_name(line) == TORCH}
        for specifier in sorted(specifiers) or [""]:
            installed += wheel.resolve([Requirement(TORCH + specifier)], ()).base.installed
    return [distribution for distribution in installed if distribution.name == TORCH]


def _add_copy(draft: Draft, name: str, source: Path, elf: Elf, *, keep_name: bool) -> str:
    """Add a copy of a library to the wheel's `.libs` directory, and return the copy's soname.

    Unless `keep_name` is set, the soname gets a hash, so that another wheel's copy is never loaded in its place.
    """
    stem, _, version = name.partition(".so")
    soname = name if keep_name else f"{stem}-{sha256_of(source)[:8]}.so{version}"
    member = f"{draft.wheel.inventory.name.replace('-', '_')}.libs/{soname}"
    # Clear the library's search path, which refers to the place that it is copied from.
    edit = ElfEdit(soname=soname, search_path=() if elf.search_path else None)
    draft.libraries[member] = Library(member=member, path=member, before=elf, source=source, edit=edit)
    draft.record("add", member, f"copied in for {name} ({human_size(source.stat().st_size)})")
    return soname


def _find_library(wheel: WheelAnalysis, name: str) -> tuple[Path, Elf] | None:
    """Return the real path and the facts of a library to copy in, or None if no usable one is found."""
    for folder in _library_folders(wheel, name):
        # A directory that came from a ZIP or a CI artifact has libx.so.1.2.3, but has lost the link libx.so.1.
        longer_names = sorted(folder.glob(f"{glob.escape(name)}.*"))
        for path in (folder / name, *longer_names):
            elf = read_elf(path) if path.is_file() else None
            if not elf or elf.defects or elf.kind != "library" or elf.machine != wheel.platform.arch:
                continue
            if name in (path.name, elf.soname):
                return path.resolve(), elf
    return None


def _library_folders(wheel: WheelAnalysis, name: str) -> Iterator[Path]:
    """Yield the directories to copy a library from: those of --lib-dir, and then the toolchain's if it has it."""
    yield from wheel.options.lib_dir
    if _COMPILER_RUNTIME.fullmatch(name) and sys.platform == "linux":
        yield from provision_compilers(wheel.platform.arch, wheel.session).library_dirs


def check_lib_dirs(folders: tuple[Path, ...]) -> None:
    """Raise SettingsError if a --lib-dir is not a directory."""
    for folder in folders:
        if not folder.is_dir():
            raise SettingsError(
                f"--lib-dir {folder} is not a directory", fix="name the directory that holds the libraries"
            )
