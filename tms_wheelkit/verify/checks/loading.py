"""Check that the loader finds each library, and finds the right copy of it."""

import posixpath
import re
import shlex
from collections.abc import Iterator

from packaging.version import Version

from tms_wheelkit.analysis.bundled_libraries import bundled_packages, nvidia_packages_with
from tms_wheelkit.analysis.missing_libraries import MissingLibrary, own_ancestor
from tms_wheelkit.analysis.python_hints import PythonHints
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.catalogue import JIT_LINKER
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.elf.facts import Elf
from tms_wheelkit.loader.model import LoadStep, SimulatedLoad, entry_kind
from tms_wheelkit.loader.runtimes import must_match_machine
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.causes import LacksLibrary
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.checks.bundling import is_removed_by_repair, way_to_unbundle
from tms_wheelkit.verify.findings import RUN_REPAIR, CheckOutcome, error, finding, note, warning

# Absolute directories that may exist on a user's machine. Only root can create any other top-level directory.
_ON_USERS_MACHINES = re.compile(
    r"/+($|\$|(bin|data|dev|etc|home|lib\w*|media|mnt|nix|opt|proc|root|run|scratch|srv|tmp|usr|var|workspace)(/|$))"
)


def check_missing_libraries(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Report each library that the loader's search does not find."""
    for missing in wheel.missing_libraries:
        if missing.verdict == "unknown":
            unread = join_names(problem.name for problem in wheel.resolved.unread)
            reason = f"{missing.step.name} may come from {unread}, whose files are unknown"
            yield Skipped(check="library-not-found", reason=reason)
        elif wheel.should_report(missing):
            yield _missing_library_finding(wheel, missing)


def describe_need(missing: MissingLibrary) -> str:
    """Return the start of the message for a missing library, such as "needs libx.so (through liby.so)"."""
    text = f"needs {missing.step.name}"
    if missing.step.requester.distribution:
        text += f" (through {missing.step.requester.name})"
    return text


def _missing_library_finding(wheel: WheelAnalysis, missing: MissingLibrary) -> Finding:
    """Create the finding for a missing library. Its check and severity follow from the verdict."""
    name = missing.step.name
    why, fix = _why_not_found(wheel, missing)
    check = "library-not-found"
    severity: Severity = "warning"
    message = describe_need(missing)
    if missing.is_intended:
        check = "load-order"
        severity = "note"
        message += f", and counts on {missing.preloader} to come first"
    elif missing.verdict == "preloaded":
        check = "load-order"
        message += f", and so loads only if {missing.preloader} comes first"
    elif must_match_machine(name) and not wheel.own_by_name.get(name):
        message += ", which belongs to the machine, so it loads only where that is installed"
        fix = "tell users to install it and pass --exclude NAME, or open it with dlopen when it is needed"
    elif missing.verdict == "optional":
        message += f"; {why}. It may be an optional plugin"
    else:
        severity = "error"
        message += f"; {why}"
    cause = LacksLibrary(name, missing.preloader)
    return finding(severity, check, missing.file, message, subject=name, fix=fix, cause=cause)


def _why_not_found(wheel: WheelAnalysis, missing: MissingLibrary) -> tuple[str, str]:
    """Return why the search missed a library, and the fix.

    For a warning both leave out the library's name, so that warnings with one cause are shown as one.
    """
    name = missing.step.name
    file_name = posixpath.basename(name)
    is_fatal = missing.verdict == "fatal"
    copies = wheel.tree.named(file_name) or wheel.own_by_name.get(name)
    if copies:
        copy = copies[0]
        if "/" in name or copy.name != name:
            return f"the file is {copy.label}", f"{RUN_REPAIR}, which points it at that name"
        where = copy.label if is_fatal else f"{copy.folder or '.'}/"
        return f"its search path does not lead to {where}", RUN_REPAIR
    member = wheel.unloadable.get(file_name)
    if member:
        if member.elf:
            return f"{member.name} is no {wheel.platform.arch} library", "build that file again"
        return f"{member.name} is no ELF file", "pack the library itself, not a symlink or linker script"
    if name.startswith("libpython"):
        return "many Pythons have no such library", "do not link it: Python itself defines those symbols"

    why = "neither the wheel nor its requirements have that"
    if wheel.resolved.unmet:
        unmet = join_names(problem.name for problem in wheel.resolved.unmet)
        return f"{why}, since {unmet} cannot be installed", f"fix the requirement on {unmet} first"
    if is_torch_library(file_name) or nvidia_packages_with(wheel, catalogue.unmangle(file_name) or file_name):
        return why, RUN_REPAIR
    if file_name.startswith("libgomp.so") and not wheel.uses_torch:
        return why, f"{RUN_REPAIR}, which copies in the toolchain's"
    if catalogue.is_nvidia_library(file_name):
        why += f", and pip has no such library for {wheel.platform.arch}"
    pattern = shlex.quote(name) if is_fatal else "NAME"
    return why, f"{RUN_REPAIR} --lib-dir DIR to copy it in, or pass --exclude {pattern} if users bring it"


def why_unread(wheel: WheelAnalysis) -> str:
    """Return the likely reason why some libraries of the requirements could not be read."""
    return "they are not in the cache" if wheel.index.offline else "they are damaged, or no ELF files"


def check_unread_libraries(wheel: WheelAnalysis) -> Iterator[Skipped]:
    """Report the requirements' libraries that could not be read, and whose own needs were therefore not checked."""
    unread = dict.fromkeys(file.name for load in wheel.loads for file in load.files if file.elf is None)
    if unread:
        reason = f"the needs of {join_names(unread)} were not followed: {why_unread(wheel)}"
        yield Skipped(check="library-not-found", reason=reason)


def check_borrowed_facts(wheel: WheelAnalysis) -> Iterator[Skipped]:
    """Report NVIDIA packages that are newer than this tool's catalogue, unless --load tries the real files.

    What their libraries need was then taken from the catalogue's record of an older version.
    """
    if wheel.options.load:
        return
    newer = []
    for file in dict.fromkeys(file for load in wheel.loads for file in load.files):
        provider = file.distribution
        if not provider or not file.elf or file.elf.symbols:  # a file with symbols was read itself
            continue
        package = catalogue.package_named(provider.name)
        if package and package.is_newer_than_catalogue(file.name, wheel.platform.arch, provider.version):
            newer.append(f"{provider.name} {provider.version}")
    if newer:
        names = join_names(dict.fromkeys(newer))
        reason = f"the needs of {names} were taken from an older version; --load tries the real files"
        yield Skipped(check="library-not-found", reason=reason)


def check_search_paths(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check that every RPATH and RUNPATH entry starts with $ORIGIN."""
    for file, elf in wheel.own.items():
        tag = "RPATH" if elf.runpath is None else "RUNPATH"
        for entry in dict.fromkeys(elf.search_path):
            kind = entry_kind(entry)
            if kind == "origin":
                continue
            if kind != "absolute":
                what = f"the relative {tag} entry {entry}" if entry else f"an empty {tag} entry"
                message = f"has {what}, which loads code from the working directory"
                yield error("search-path", file, message, subject=entry, fix=RUN_REPAIR)
            elif _ON_USERS_MACHINES.match(posixpath.normpath(entry)):
                message = f"has {entry} in its {tag}, so what loads depends on the user's machine"
                yield warning("search-path", file, message, subject=entry, fix=RUN_REPAIR)
            else:
                message = f"has {entry} in its {tag}, a directory of the machine that built it"
                yield note("search-path", file, message, subject=entry, fix=RUN_REPAIR)


def check_shadowed_libraries(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if a file's search path can lead to another copy of a library before the one that a requirement installs."""
    for load in wheel.loads:
        for step in load.steps:
            if (
                step.outcome != "found"
                or step.requester not in wheel.own
                or not wheel.resolved.providers_of(step.name)
            ):
                continue
            shadow = _what_shadows(step)
            if not shadow:
                continue
            fix = f"keep one copy within reach; {RUN_REPAIR} drops absolute entries and bundled NVIDIA libraries"
            for bundled in bundled_packages(wheel):
                if step.file in bundled.copies and not is_removed_by_repair(bundled):
                    fix = way_to_unbundle(bundled)
            message = f"can get {step.name} from {shadow}"
            yield warning("library-shadowed", step.requester, message, subject=step.name, fix=fix)


def _what_shadows(step: LoadStep) -> str | None:
    """Describe the file or absolute directory that comes before a requirement's copy on a search path, if any."""
    required = next((place for place in step.places if place.file and place.file.distribution), None)
    if not required or not required.file or not step.file:
        return None
    if required.file is not step.file:
        return f"{step.file.label}, which wins over {required.file.label}"
    for place in step.places[: step.places.index(required)]:
        if entry_kind(place.entry) == "absolute":
            return f"{place.entry}, which is searched before {required.file.label}"
    return None


def check_jit_linker(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Warn if LD_LIBRARY_PATH can give cuSPARSE an older nvJitLink, which breaks it.

    cuSPARSE has a RUNPATH, and ld.so searches LD_LIBRARY_PATH before that.
    """
    hints = wheel.hints
    if wheel.is_torch:
        # torch searches for libraries only after a failure, so in its wheel only a preload module counts.
        hints = PythonHints(wheel.inventory, only=lambda name: "preload" in name)
    for load in wheel.loads:
        for file in load.loaded_by:
            is_cusparse = file.distribution and file.name.startswith("libcusparse.")
            if not is_cusparse or _is_loaded_by_torch(load, file):
                continue
            name = _overridable_jit_linker(wheel, load, file)
            if name and not hints.file_naming(name, loosely=True):
                yield warning(
                    "library-shadowed",
                    own_ancestor(load, file),
                    f"loads {file.name}, which can fail if LD_LIBRARY_PATH holds an older {name}",
                    subject=name,
                    fix=f"{RUN_REPAIR} --link-mode rpath",
                )


def _is_loaded_by_torch(load: SimulatedLoad, file: InstalledFile) -> bool:
    """Return whether a required torch loads this file, in which case an extension cannot change how it is found."""
    parent = load.loaded_by[file]
    while parent and parent.distribution:
        if parent.distribution.name == TORCH:
            return True
        parent = load.loaded_by[parent]
    return False


def _overridable_jit_linker(wheel: WheelAnalysis, load: SimulatedLoad, cusparse: InstalledFile) -> str | None:
    """Return the name of the nvJitLink that cuSPARSE needs, unless an RPATH finds it before LD_LIBRARY_PATH can."""
    first = next((step for step in load.steps if step.name.startswith(JIT_LINKER) and step.file), None)
    if first and first.hit and first.hit.tag == "RPATH" and first.requester is not cusparse:
        return None
    for elf in (cusparse.elf, _facts_of_oldest_version(wheel, cusparse)):
        if not elf or elf.rpath is not None:
            continue
        for name in (*elf.needed, *sorted(elf.dlopen_names)):
            if name.startswith(f"{JIT_LINKER}."):
                return name
    return None


def _facts_of_oldest_version(wheel: WheelAnalysis, file: InstalledFile) -> Elf | None:
    """Return the ELF facts that this tool has on record for an NVIDIA library, in the oldest version admitted.

    That is the oldest version of its package that the wheel's requirements, direct or indirect, allow.
    """
    package = catalogue.package_named(file.distribution.name) if file.distribution else None
    if not package:
        return None
    requirements = wheel.resolved.applicable()
    for distribution in wheel.resolved.distributions:
        requirements += distribution.requires
    lower_bounds = []
    for requirement in requirements:
        if requirement_name(requirement) != package.name:
            continue
        for clause in requirement.specifier:
            if clause.operator in (">", ">=", "==", "~="):
                lower_bounds.append(Version(clause.version.removesuffix(".*")))
    return package.library_facts(file.name, wheel.platform.arch, max(lower_bounds, default=None))


BINARY_CHECKS = (
    check_missing_libraries,
    check_unread_libraries,
    check_borrowed_facts,
    check_search_paths,
    check_shadowed_libraries,
    check_jit_linker,
)
