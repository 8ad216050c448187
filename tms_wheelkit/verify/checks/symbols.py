"""Whether the libraries that a file loads define the symbols that it uses."""

import re
from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement

from tms_wheelkit.elf.facts import Elf, Import
from tms_wheelkit.loader.model import Load, load
from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.words import some
from tms_wheelkit.verify.bounds import AMBIENT, open_bounds, with_symbols
from tms_wheelkit.verify.case import RUN_REPAIR, Case, Outcome, finding
from tms_wheelkit.verify.subject import is_module
from tms_wheelkit.verify.supply import spelled

_NAMESPACE = re.compile(r"_Z(?:T[VIS])?NK?(\d+)|[a-z]{3,}")
_NEW_ABI = "__cxx11"


def undefined_symbols(case: Case) -> Iterator[Outcome]:
    # A library that something else loads first serves as well as one that is found.
    names = {leftover.step.name for leftover in case.leftovers}
    stand_ins = {name: copies[0] for name in names if (copies := case.tree.named(name))}
    facts: dict[File, Elf | None] = {}
    judged: set[File] = set()
    unread: dict[str, None] = {}
    for plain in case.loads:
        done = load(plain.root, case.tree, case.is_system, stand_ins) if plain.missing else plain
        own = [(file, elf) for file, elf in case.own_files(done) if file not in judged]
        judged.update(file for file, _ in own)
        # Only what the wheel's files link is worth fetching.
        linked = {step.file for step in done.steps if step.file and step.requester in case.own}
        facts.update({f: with_symbols(case, f) for f in (done.root, *linked) if f not in facts})
        scope = {file: facts[file] if file in linked or file is done.root else None for file in done.files}
        for file, elf in own:
            unknown = _unresolved(case, done, elf, scope)
            yield from _missing_versions(done, file, elf)
            yield from _judge(case, done, file, unknown, scope)
            unread.update(
                {f.name: None for f in linked if unknown and facts[f] is None and f.name in elf.needed}
            )
    if unread:
        hint = "they are not in the cache" if case.settings.offline else "pass --deep to read large libraries"
        yield Skipped(
            check="symbol-missing", reason=f"the symbols of {some(sorted(unread))} were not read: {hint}"
        )


def _unresolved(case: Case, done: Load, elf: Elf, scope: Mapping[File, Elf | None]) -> list[Import]:
    imports = {
        each.name: each
        for each in (elf.symbols.imports if elf.symbols else ())
        if not each.weak and (each.library is None or done.known_as(each.library))
    }
    names = set(imports)
    for other in scope.values():
        if names and other and other.symbols:
            names -= names & other.symbols.exports
    return [imports[name] for name in sorted(names) if imports[name].library or not AMBIENT.match(name)]


def _missing_versions(done: Load, file: File, elf: Elf) -> Iterator[Finding]:
    for name, versions in elf.version_needs.items():
        library = done.known_as(name)
        # The loader only warns of a library with no versions at all.
        defined = library.elf.versions if library and library.elf else None
        if library and defined and (lacking := [version for version in versions if version not in defined]):
            message = f"needs version {some(lacking)} of {name}, which {library.label} does not define"
            yield finding("error", "symbol-missing", file, message, subject=lacking[0], fix=_rebuild(library))


def _judge(
    case: Case, done: Load, file: File, unknown: list[Import], scope: Mapping[File, Elf | None]
) -> Iterator[Finding]:
    """An error needs a library that should have had the symbol. Otherwise the program may bring it."""
    root = case.own[done.root]
    severity: Severity = (
        "error" if root.kind == "executable" or is_module(done.root.path, root) else "warning"
    )
    is_whole = (
        not done.missing and all(scope.values()) and not any(case.is_excluded(s.name) for s in done.steps)
    )
    others = {other: elf for other, elf in scope.items() if elf and other is not file}
    blamed: dict[tuple[File | None, bool], list[str]] = {}
    for symbol in unknown:
        if symbol.library:
            if (library := done.known_as(symbol.library)) in others:
                blamed.setdefault((library, False), []).append(symbol.name)
        elif twin := _other_abi(symbol.name, others):
            blamed.setdefault((twin, True), []).append(symbol.name)
        elif is_whole:
            blamed.setdefault((_namespace_owner(symbol.name, others), False), []).append(symbol.name)
    for (library, is_abi), names in blamed.items():
        needs = f"needs {some(names, 2)}"
        if library is None:
            message, fix = f"{needs}, which nothing that it loads defines", "link the library that defines it"
        elif is_abi:
            message = f"{needs}, but {library.label} is built for the other C++ ABI"
            fix = "build with the same _GLIBCXX_USE_CXX11_ABI as that library"
        else:
            message, fix = f"{needs}, which {library.label} does not define", _rebuild(library)
        yield finding(
            severity if library else "warning", "symbol-missing", file, message, subject=names[0], fix=fix
        )


def _rebuild(library: File) -> str:
    if library.provider:
        return f"build against {library.provider.name} {library.provider.version}, or require a version that has it"
    return f"build both against the same {library.name}"


def _exporter(prefix: str, libraries: Mapping[File, Elf], *, new_abi: bool | None = None) -> File | None:
    for file, elf in libraries.items():
        similar = (name for name in (elf.symbols.exports if elf.symbols else ()) if name.startswith(prefix))
        if any(
            new_abi in (None, _NEW_ABI in name) and (new_abi is not False or "Ss" in name) for name in similar
        ):
            return file
    return None


def _namespace_owner(symbol: str, libraries: Mapping[File, Elf]) -> File | None:
    """A library with other symbols of the same C++ namespace or C prefix."""
    if not (match := _NAMESPACE.match(symbol)):
        return None
    prefix = f"_ZN{match[1]}{symbol[match.end() : match.end() + int(match[1])]}" if match[1] else match[0]
    return _exporter(prefix, libraries)


def _other_abi(symbol: str, libraries: Mapping[File, Elf]) -> File | None:
    """A library that has the function, but with the other of libstdc++'s two std::string types."""
    if not (start := re.match(r"_Z(NK?)?", symbol)):
        return None
    end = start.end()
    while (length := re.compile(r"\d+").match(symbol, end)) and (start[1] or end == start.end()):
        end = length.end() + int(length[0])
    parameters = symbol[end:]
    if end == start.end() or not (_NEW_ABI in parameters or "Ss" in parameters):
        return None
    # An overload in the symbol's own ABI shows that the library is not of the other.
    is_new = _NEW_ABI in parameters
    same = _exporter(symbol[:end], libraries, new_abi=is_new)
    return None if same else _exporter(symbol[:end], libraries, new_abi=not is_new)


def lower_bounds(case: Case) -> Iterator[Outcome]:
    """pip keeps an old version that is installed already, so the oldest that is admitted has to serve."""
    preloaded = {leftover.step.name for leftover in case.leftovers}
    for bound in open_bounds(case, case.supply, case.own):
        if len(bound.versions) < 2:
            continue
        oldest, name = bound.versions[0], bound.provider.name
        if (lacking := bound.lacking(oldest)) is None:
            yield Skipped(
                check="symbol-missing", reason=f"{name} {oldest}, the oldest admitted, could not be read"
            )
        elif lacking:
            library, symbol, user = lacking[0]
            is_promised = not bound.extra and any(
                c.operator in (">", ">=", "~=") for c in bound.requirement.specifier
            )
            yield finding(
                "error" if is_promised and library not in preloaded else "warning",
                "symbol-missing",
                user,
                f"needs {some((symbol for each, symbol, _ in lacking if each == library), 2)} from {library}, "
                f"which {name} {oldest} lacks, though the requirement admits it",
                subject=symbol,
                fix=f"require {spelled(Requirement(f'{name}{bound.raised()}'))}, or {RUN_REPAIR}",
            )


CHECKS = (undefined_symbols, lower_bounds)
