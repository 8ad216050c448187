"""Check that the libraries which a file loads define the symbols that it uses."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

from tms_wheelkit.analysis.missing_libraries import find_preloader, is_indispensable
from tms_wheelkit.analysis.requirements import requirement_name
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_cxx_symbol, is_torch_library
from tms_wheelkit.elf.facts import Elf, ImportedSymbol, is_extension_module
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.loader import known_symbols, model
from tms_wheelkit.loader.known_symbols import LIBC, LIBCUDA, LIBGCC, LIBSTDCXX, NVML, PYTHON_NAME
from tms_wheelkit.loader.model import SimulatedLoad
from tms_wheelkit.loader.runtimes import without_hash
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.platforms import Glibc
from tms_wheelkit.report.causes import LacksSymbols
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.verify.checks.loading import why_unread
from tms_wheelkit.verify.checks.python_symbols import pythons_of
from tms_wheelkit.verify.checks.tags import oldest_promised_glibc
from tms_wheelkit.verify.findings import CheckOutcome, finding

# The start of a symbol: the length of its C++ namespace's name, or its C prefix.
_NAMESPACE = re.compile(r"_Z(?:T[VIS])?N[KRO]*(\d+)|[a-z]{3,}")
_GLOBAL_FUNCTION = re.compile(r"_Z\d")  # a C++ function in no namespace
# How std::string appears in a mangled name, in each of libstdc++'s two ABIs.
_NEW_ABI = "__cxx11"
_OLD_ABI = "Ss"
_GLOBAL_LOADERS = (TORCH, "tensorflow", "mpi4py")  # packages that are known to use RTLD_GLOBAL
_NVIDIA_SYMBOL = re.compile(r"(?i)_*(ZN?K?\d+)?(cu|p?nccl|nv|npp|cblas_|lapack)|[a-z\d]+_$")


class _LinkMistake(NamedTuple):
    """A well-known way to leave a symbol undefined."""

    text: str
    fix: str


_NO_DEVICE_LINK = _LinkMistake(
    "the device link was left out",
    "link the objects with nvcc -dlink (in CMake, set CUDA_RESOLVE_DEVICE_SYMBOLS), or compile without -rdc",
)
_NO_DRIVER = _LinkMistake(
    "the driver is not linked", "link with -lcuda, or get the function from cudaGetDriverEntryPoint"
)
_NO_LIBSTDCXX = _LinkMistake("libstdc++ is not linked", "link with g++, or add -lstdc++")
_MISTAKE_BY_LIBRARY = {
    LIBCUDA: _NO_DRIVER,
    LIBSTDCXX: _NO_LIBSTDCXX,
    LIBGCC: _LinkMistake("libgcc_s is not linked", "link with g++, or add -lstdc++ or -lgcc_s"),
    NVML: _LinkMistake("NVML is not linked", "link with -lnvidia-ml"),
}
_MISTAKE_BY_PREFIX = {
    ("__cudaRegisterLinkedBinary", "__fatbinwrap_"): _NO_DEVICE_LINK,
    ("__kmpc_",): _LinkMistake(
        "LLVM's OpenMP runtime is not linked", "link with -fopenmp, using the compiler that compiled it"
    ),
    ("GOMP_", "omp_"): _LinkMistake("OpenMP is not linked", "link with -fopenmp"),
    ("__asan_", "__hwasan_", "__msan_", "__tsan_", "__ubsan_", "__sanitizer_"): _LinkMistake(
        "it was compiled with a sanitizer", "build without -fsanitize"
    ),
    ("_gfortran_",): _LinkMistake("Fortran's runtime is not linked", "link with gfortran, or add -lgfortran"),
}


def _likely_mistake(symbol: str) -> _LinkMistake | None:
    """Return the well-known link mistake that leaves this symbol undefined, if there is one."""
    library = known_symbols.library_defining(symbol)
    if library:
        if library in _MISTAKE_BY_LIBRARY:
            return _MISTAKE_BY_LIBRARY[library]
        stem = library.partition(".so")[0]
        return _LinkMistake(f"{stem} is not linked", f"link with -l{stem[3:]}")
    for prefixes, mistake in _MISTAKE_BY_PREFIX.items():
        if symbol.startswith(prefixes):
            return mistake
    return None


class _Blame(NamedTuple):
    """The library that should have defined a symbol."""

    library: InstalledFile | None  # None if no library is known to be responsible
    has_other_abi: bool = False  # the library defines the symbol, but for the other C++ ABI


def _read_with_symbols(wheel: WheelAnalysis, file: InstalledFile) -> Elf | None:
    """Return a file's ELF facts including its symbols, or None if they cannot be read."""
    if file.distribution is None:
        return file.elf
    return wheel.library(file.distribution, file.path, symbols=True)


class _SymbolIndex:
    """Which of the files read so far define each symbol that the wheel's binaries import. All loads share it."""

    def __init__(self, wheel: WheelAnalysis) -> None:
        """Collect the symbols that the wheel's binaries import, and index those that the same binaries define."""
        self._wheel = wheel
        self._imported: set[str] = set()
        for elf in wheel.own.values():
            if elf.symbols:
                self._imported.update([each.name for each in elf.symbols.imports])
        self._definers: dict[str, set[InstalledFile]] = {}
        self._facts: dict[InstalledFile, Elf | None] = {}
        for file in wheel.own:
            self.read(file)

    def read(self, file: InstalledFile) -> Elf | None:
        """Add a file's symbols to the index. Return its ELF facts, or None if they cannot be read."""
        if file not in self._facts:
            elf = _read_with_symbols(self._wheel, file)
            self._facts[file] = elf
            if elf and elf.symbols:
                for name in self._imported & elf.symbols.exports:
                    self._definers.setdefault(name, set()).add(file)
        return self._facts[file]

    def definers(self, symbol: str) -> set[InstalledFile]:
        """Return the files read so far that define a symbol."""
        return self._definers.get(symbol, set())


class _SymbolScope:
    """The files in which ld.so looks symbols up when it loads one binary. Other packages' files are read on demand."""

    def __init__(self, wheel: WheelAnalysis, load: SimulatedLoad, index: _SymbolIndex) -> None:
        """Read the symbols of the wheel's own files in `load`, and of the libraries that they link directly."""
        self._wheel = wheel
        self.load = load
        self.index = index
        self.read: dict[InstalledFile, Elf] = {}
        self._read_files: set[InstalledFile] = set()  # the keys of `read`, as a set for fast comparisons
        self.unread = load.files
        # The libraries that are the machine's, or that were not found.
        self._outside = {LIBC, *(step.name for step in load.steps if not step.file)}
        self._knows_python = any(map(known_symbols.python_symbols, pythons_of(wheel, load.root)))
        # At first, only the libraries that the wheel's files link directly are worth fetching.
        linked = [step.file for step in load.steps if step.file and step.requester in wheel.own]
        self._read([load.root, *linked])
        self._read([file for file in load.files if file in wheel.own])

    @cached_property
    def is_essential(self) -> bool:
        """Whether the binary being loaded is more than an optional plugin. Finding out reads the wheel's Python."""
        return _is_essential(self._wheel, self.load.root)

    def _read(self, files: Iterable[InstalledFile]) -> None:
        """Read the symbols of these files into the scope."""
        for file in files:
            elf = self.index.read(file)
            if elf:
                self.read[file] = elf
                self._read_files.add(file)
        self.unread = [file for file in self.unread if file not in self._read_files]

    def read_indirect_libraries(self) -> None:
        """Read the load's remaining libraries, except NVIDIA's, which define only names of their own."""
        self._read([file for file in self.unread if not catalogue.is_nvidia_library(file.name)])

    def unresolved(self, elf: Elf) -> list[ImportedSymbol]:
        """Return a file's undefined symbols, except weak ones, that no file read so far defines, sorted by name."""
        if not elf.symbols:
            return []
        found = []
        for symbol in elf.symbols.imports:
            if symbol.weak:
                continue
            if symbol.library and not self.load.known_as(symbol.library):
                continue  # it belongs to a library of the machine, or to one that is reported as missing
            if not self.index.definers(symbol.name).isdisjoint(self._read_files):
                continue
            if symbol.library or not self._is_provided_by_process(symbol.name):
                found.append(symbol)
        return sorted(found, key=lambda symbol: symbol.name)

    def unread_definers(self, symbol: str) -> list[InstalledFile]:
        """Return the unread files that may define a symbol."""
        looks_like_nvidias = _NVIDIA_SYMBOL.match(symbol)
        return [
            file for file in self.unread if looks_like_nvidias or not catalogue.is_nvidia_library(file.name)
        ]

    def _is_provided_by_process(self, symbol: str) -> bool:
        """Return whether Python or a system library defines a symbol. Another check covers Python's versions."""
        if PYTHON_NAME.match(symbol) and (not self._knows_python or known_symbols.is_python_symbol(symbol)):
            return True
        return any(known_symbols.defines(name, symbol) for name in self._outside)

    def is_surely_undefined(self, symbol: str) -> bool:
        """Return whether no library whose symbols are unknown could define an unresolved symbol."""
        if is_cxx_symbol(symbol) and any(is_torch_library(file.name) for file in self.read):
            # Only another of torch's libraries could define one of torch's symbols.
            unknown = [*self._outside, *(file.name for file in self.unread)]
            return not any(map(is_torch_library, unknown))
        if any(known_symbols.defines(name, symbol) is not False for name in self._outside):
            return False
        return not self.unread_definers(symbol)

    def lacks_the_driver(self) -> bool:
        """Return whether nothing in the scope seems to link NVIDIA's driver. An unread library may, but few do."""
        return all(
            known_symbols.defines(name, "cuInit") is False
            or catalogue.is_nvidia_library(name)
            or is_torch_library(name)
            for name in self._outside
        )


def _is_essential(wheel: WheelAnalysis, root: InstalledFile) -> bool:
    """Return whether the package, or a related package that opens the file, cannot work without a file."""
    if is_indispensable(wheel, root):
        return True
    if is_extension_module(root.path, wheel.own[root]):
        return False
    for package in _related_packages(wheel):
        hints = wheel.hints_of(package)
        if not hints or hints.shares_symbols:
            continue
        opens_the_only_library = len(wheel.roots) == 1 and hints.file_naming(root.name, loosely=True)
        if opens_the_only_library or hints.opener_at_import(root.path):
            return True
    return False


def _related_packages(wheel: WheelAnalysis) -> Iterator[ResolvedPackage]:
    """Yield the packages that the wheel requires, that require it, or whose names start with the same word."""
    name = wheel.inventory.name
    required = {requirement_name(requirement) for requirement in wheel.resolved.applicable()}
    for other in wheel.resolved.distributions:
        if other.name == TORCH or catalogue.package_named(other.name):
            continue
        has_same_prefix = other.name.partition("-")[0] == name.partition("-")[0]
        if has_same_prefix or other.name in required or name in map(requirement_name, other.requires):
            yield other


def check_undefined_symbols(wheel: WheelAnalysis) -> Iterator[CheckOutcome]:
    """Check that the libraries which each binary loads define the symbols and symbol versions that it needs."""
    # A library that something else loads first is as good as one that is found.
    preloaded = {}
    for missing in wheel.missing_libraries:
        copies = wheel.tree.named(missing.step.name)
        if copies:
            preloaded[missing.step.name] = copies[0]
    index = _SymbolIndex(wheel)
    checked: set[InstalledFile] = set()
    unread: set[str] = set()
    for load in wheel.loads:
        if any(step.name in preloaded for step in load.missing):
            load = model.simulate_load(load.root, wheel.tree, wheel.is_system, preloaded)
        scope = _SymbolScope(wheel, load, index)
        for file, elf in wheel.own_files(load):
            if file in checked:
                continue
            checked.add(file)
            yield from _check_versions_defined(load, file, elf)
            yield from _check_version_needs_linked(wheel, load, file, elf)
            unresolved, unread_files = _find_unresolved(scope, elf)
            if unresolved:
                yield from _explain_unresolved(wheel, scope, file, unresolved)
                unread.update(each.name for each in unread_files)
    if unread:
        reason = f"the symbols of {join_names(sorted(unread))} were not read: {why_unread(wheel)}"
        yield Skipped(check="symbol-missing", reason=reason)


def _find_unresolved(scope: _SymbolScope, elf: Elf) -> tuple[list[ImportedSymbol], list[InstalledFile]]:
    """Return a file's unresolved imports, and the unread libraries that may define them. Read more files if needed."""
    unresolved = scope.unresolved(elf)
    if not unresolved:
        return [], []
    linked = map(scope.load.known_as, elf.needed)
    unread = [file for file in linked if file and file not in scope.read]
    # Reading on is pointless if a library that the file links directly, and that may define anything, is unreadable.
    if scope.unread and all(catalogue.is_nvidia_library(file.name) for file in unread):
        scope.read_indirect_libraries()
        unresolved = scope.unresolved(elf)
        if not unread:
            for symbol in unresolved:
                if not symbol.library:
                    unread += scope.unread_definers(symbol.name)
    return unresolved, unread


def _check_versions_defined(load: SimulatedLoad, file: InstalledFile, elf: Elf) -> Iterator[Finding]:
    """Check that each library of a load defines the symbol versions that a file needs from it."""
    for name, versions in elf.version_needs.items():
        library = load.known_as(name)
        # If a library defines no versions at all, the loader only warns.
        if not library or not library.elf or not library.elf.versions:
            continue
        lacking = [version for version in versions if version not in library.elf.versions]
        if lacking:
            yield finding(
                "error",
                "symbol-missing",
                file,
                f"needs version {join_names(lacking)} of {name}, which {_label_with_version(library)} does not define",
                subject=lacking[0],
                fix=_version_mismatch_fix(library),
                cause=_lacks_symbols_cause(library),
            )


def _load_includes(load: SimulatedLoad, name: str) -> bool:
    """Return whether loading a binary asks for a library of this name, or may get it through a system library."""
    return any(
        step.name == name or (not step.file and known_symbols.may_load(step.name, name))
        for step in load.steps
    )


def _check_version_needs_linked(
    wheel: WheelAnalysis, load: SimulatedLoad, file: InstalledFile, elf: Elf
) -> Iterator[Finding]:
    """Check that each library from which a file needs symbol versions is loaded. If one is not, ld.so aborts."""
    is_program = wheel.own[load.root].kind == "executable"
    for name in elf.version_needs:
        if _load_includes(load, name) or name == LIBC or name.startswith("ld-linux"):
            continue
        if not is_program and known_symbols.IN_EVERY_PYTHON.match(name):
            continue
        has_unread_file = any(each.elf is None for each in load.files)
        is_in_doubt = has_unread_file or (not is_program and _may_be_loaded_already(wheel, name))
        yield finding(
            "warning" if is_in_doubt else "error",
            "elf-malformed",
            file,
            f"needs symbol versions of {name} but does not link it, so ld.so aborts unless that is loaded first",
            subject=name,
            fix="link it again; to rename a library, use patchelf --replace-needed, which renames both",
        )


def _may_be_loaded_already(wheel: WheelAnalysis, name: str) -> bool:
    """Return whether something else in the process may have loaded a library."""
    if name in wheel.needed_names or (wheel.is_system(name) and _may_get_global_symbols(wheel)):
        return True
    may_exist = without_hash(name) == name or wheel.tree.named(name)
    return bool(may_exist and find_preloader(wheel, name))


def check_late_glibc_symbols(wheel: WheelAnalysis) -> Iterator[Finding]:
    """Check for unversioned symbols that libc has only in a later glibc than the tag promises."""
    promised = oldest_promised_glibc(wheel)
    if not promised:
        return
    late = {
        name: (glibc, library)
        for name, (glibc, library) in known_symbols.symbols_missing_in_old_glibc().items()
        if glibc > promised
    }
    checked: set[InstalledFile] = set()
    for root, loaded in wheel.roots.items():
        unchecked = (loaded - checked) & wheel.own.keys()
        for file in sorted(unchecked, key=lambda each: each.path):
            checked.add(file)
            symbols = wheel.own[file].symbols
            if not symbols:
                continue
            used = [
                each.name
                for each in symbols.imports
                if each.name in late and not each.weak and not each.library
            ]
            lacking: dict[tuple[Glibc, str], list[str]] = {}
            for name in sorted(used):
                glibc, library = late[name]
                if not _load_includes(wheel.load(root), library) and not _may_define(wheel, loaded, name):
                    lacking.setdefault((glibc, library), []).append(name)
            for (glibc, library), names in lacking.items():
                yield _late_symbols_finding(wheel, file, names, root=root, glibc=glibc, library=library)


def _late_symbols_finding(
    wheel: WheelAnalysis,
    file: InstalledFile,
    names: list[str],
    *,
    root: InstalledFile,
    glibc: Glibc,
    library: str,
) -> Finding:
    """Create the finding for symbols that libc has only from `glibc` on. `library` had them before, or is empty."""
    message = f"needs {join_names(names, 2)}, which libc has only from glibc 2.{glibc[1]}, later than the tag promises"
    fix = "compile it, and any static library that it links, against the glibc of the tag"
    is_sure = _is_essential(wheel, root) and not wheel.hints.shares_symbols
    if library:
        message += f", and {library} is not linked"
        fix = f"link with -l{library[3:].partition('.')[0]}"
        if any(map(wheel.hints.imports, _GLOBAL_LOADERS)):
            is_sure = False
    return finding(
        "error" if is_sure else "warning", "symbol-missing", file, message, subject=names[0], fix=fix
    )


def _may_define(wheel: WheelAnalysis, files: Iterable[InstalledFile], symbol: str) -> bool:
    """Return whether any of these files, apart from NVIDIA's, defines a symbol or cannot be read offline."""
    for file in files:
        if catalogue.is_nvidia_library(file.name):
            continue
        elf = _read_with_symbols(wheel, file)
        if elf and elf.symbols:
            if symbol in elf.symbols.exports:
                return True
        elif wheel.index.offline:
            return True
    return False


def _explain_unresolved(
    wheel: WheelAnalysis, scope: _SymbolScope, file: InstalledFile, unresolved: list[ImportedSymbol]
) -> Iterator[Finding]:
    """Group a file's unresolved symbols by link mistake or responsible library, and yield a finding for each group.

    A finding is an error only if the wheel cannot work without the file, and nothing else can provide the symbol.
    """
    libraries = map(scope.load.known_as, wheel.own[file].needed)
    linked = {library: scope.read[library] for library in libraries if library in scope.read}
    by_mistake: dict[_LinkMistake, list[str]] = {}
    by_blame: dict[_Blame, list[str]] = {}
    for symbol in unresolved:
        explanation = _explain_symbol(wheel, scope, symbol, linked)
        if isinstance(explanation, _LinkMistake):
            by_mistake.setdefault(explanation, []).append(symbol.name)
        elif explanation:
            by_blame.setdefault(explanation, []).append(symbol.name)

    for mistake, names in by_mistake.items():
        severity = _mistake_severity(wheel, scope, mistake)
        if severity:
            message = f"needs {join_names(names, 2)}, but {mistake.text}"
            yield finding(
                severity,
                "symbol-missing",
                file,
                message,
                subject=names[0],
                fix=mistake.fix,
                cause=LacksSymbols(),
            )
    for blame, names in by_blame.items():
        found = _blame_finding(wheel, file, blame, names, is_essential=scope.is_essential)
        if found:
            yield found


def _explain_symbol(
    wheel: WheelAnalysis, scope: _SymbolScope, symbol: ImportedSymbol, linked: Mapping[InstalledFile, Elf]
) -> _LinkMistake | _Blame | None:
    """Return the link mistake or the library that is responsible for an unresolved symbol, or None if in doubt."""
    name = symbol.name
    if symbol.library:
        library = scope.load.known_as(symbol.library)
        return _Blame(library) if library in scope.read else None
    library = _library_with_other_abi(name, linked)
    if library:
        return _Blame(library, has_other_abi=True)

    mistake = _likely_mistake(name)
    is_undefined = scope.is_surely_undefined(name)
    if not mistake and not is_undefined:
        return None
    # A file outside this load defines the symbol. It may be the plugin's host, or be loaded with RTLD_GLOBAL.
    if scope.index.definers(name) and (not scope.is_essential or wheel.hints.shares_symbols):
        return None
    if mistake:
        is_sure = (
            is_undefined or mistake is _NO_DEVICE_LINK or (mistake is _NO_DRIVER and scope.lacks_the_driver())
        )
        return mistake if is_sure else None

    owner = _library_with_same_prefix(name, linked)
    if not owner and is_cxx_symbol(name):
        owner = next((file for file in scope.read if is_torch_library(file.name)), None)
    if owner and not is_torch_library(owner.name) and _may_define(wheel, _libraries_of_imports(wheel), name):
        owner = None
    return _Blame(owner)


def _blame_finding(
    wheel: WheelAnalysis, file: InstalledFile, blame: _Blame, names: list[str], *, is_essential: bool
) -> Finding | None:
    """Create the finding for symbols that a library should define, or return None if Python may provide them."""
    library = blame.library
    needs = f"needs {join_names(names, 2)}"
    is_sure = is_essential
    if library is None:
        if wheel.hints.shares_symbols:
            return None
        if is_sure and _may_get_global_symbols(wheel):
            is_sure = any(_looks_like_own_symbol(wheel, file, name) for name in names)
        message = f"{needs}, which nothing that it loads defines"
        fix = (
            "link the library or source file that defines it, or require a version of that library that does"
        )
        packages = _linked_packages(wheel, file)
        if packages:
            message += f"; it links libraries of {join_names(packages)}"
    elif blame.has_other_abi:
        message = f"{needs}, but {library.label} is built for the other C++ ABI"
        fix = "build with the same _GLIBCXX_USE_CXX11_ABI as that library"
    else:
        message = f"{needs}, which {_label_with_version(library)} does not define"
        fix = _version_mismatch_fix(library)
        # torch extensions are often opened with torch.ops.load_library, and are needed all the same.
        is_sure = is_essential or is_torch_library(library.name)
    severity: Severity = "error" if is_sure else "warning"
    return finding(
        severity,
        "symbol-missing",
        file,
        message,
        subject=names[0],
        fix=fix,
        cause=_lacks_symbols_cause(library),
    )


def _lacks_symbols_cause(library: InstalledFile | None) -> LacksSymbols:
    """Return a finding's `cause` for symbols that a library lacks, naming its package if it is a requirement's."""
    return LacksSymbols(library.distribution.name if library and library.distribution else None)


def _mistake_severity(wheel: WheelAnalysis, scope: _SymbolScope, mistake: _LinkMistake) -> Severity | None:
    """Return the severity of a link mistake, or None if the wheel's Python seems to provide the symbols on purpose."""
    hints = wheel.hints
    if mistake is _NO_DEVICE_LINK:
        return "error"
    if mistake is _NO_DRIVER:
        # Nothing loads the driver with RTLD_GLOBAL unless the wheel asks for the driver somewhere.
        if hints.shares_symbols and _asks_for_driver(wheel):
            return None
        is_in_doubt = hints.shares_symbols or any(file.elf is None for file in scope.unread)
    elif hints.shares_symbols:
        return None
    else:
        is_in_doubt = (
            hints.calls_pathfinder or hints.calls_load_library or any(map(hints.imports, _GLOBAL_LOADERS))
        )
    return "error" if scope.is_essential and not is_in_doubt else "warning"


def _asks_for_driver(wheel: WheelAnalysis) -> bool:
    """Return whether one of the wheel's binaries links the driver, or its Python opens it."""
    return LIBCUDA in wheel.needed_names or any(map(wheel.hints.file_naming, (LIBCUDA, "libcuda.so")))


def _imports_package_of_libraries(wheel: WheelAnalysis, distribution: ResolvedPackage) -> bool:
    """Return whether the wheel's Python imports a top-level package in which a distribution has libraries."""
    packages = {path.partition("/")[0] for path in distribution.libraries}
    return any(map(wheel.hints.imports, packages))


def _may_get_global_symbols(wheel: WheelAnalysis) -> bool:
    """Return whether the wheel may import a package with libraries, which may load them with RTLD_GLOBAL."""
    if wheel.resolved.unread or any(map(wheel.hints.imports, _GLOBAL_LOADERS)):
        return True
    return any(_imports_package_of_libraries(wheel, each) for each in wheel.resolved.distributions)


def _looks_like_own_symbol(wheel: WheelAnalysis, file: InstalledFile, symbol: str) -> bool:
    """Return whether a symbol is named like the file's own, and no package that the wheel imports can define it."""
    prefix = _NAMESPACE.match(symbol)
    if is_cxx_symbol(symbol) or (prefix and catalogue.is_nvidia_library(f"lib{prefix[0]}.so")):
        return False
    if not (_GLOBAL_FUNCTION.match(symbol) or _library_with_same_prefix(symbol, {file: wheel.own[file]})):
        return False
    if wheel.resolved.unread or any(wheel.hints.imports(name) for name in _GLOBAL_LOADERS if name != TORCH):
        return False
    return not _may_define(wheel, _libraries_of_imports(wheel), symbol)


def _libraries_of_imports(wheel: WheelAnalysis) -> Iterator[InstalledFile]:
    """Yield the libraries of the required packages that the wheel imports."""
    for distribution in wheel.resolved.distributions:
        if _imports_package_of_libraries(wheel, distribution):
            for path in sorted(distribution.libraries):
                file = wheel.tree.at(path)
                if file:
                    yield file


def _linked_packages(wheel: WheelAnalysis, file: InstalledFile) -> list[str]:
    """Return the name and version of each package, apart from NVIDIA's, whose libraries a file links."""
    packages = []
    for name in wheel.own[file].needed:
        copies = wheel.tree.named(name)
        if copies and copies[0].distribution and not catalogue.is_nvidia_library(name):
            packages.append(f"{copies[0].distribution.name} {copies[0].distribution.version}")
    return list(dict.fromkeys(packages))


def _label_with_version(library: InstalledFile) -> str:
    """Return a library's label for a message, with its package's version if it is a requirement's."""
    return f"{library.label} {library.distribution.version}" if library.distribution else library.label


def _version_mismatch_fix(library: InstalledFile) -> str:
    """Return the fix for a file that was built against another version of this library."""
    if library.distribution:
        name, version = library.distribution.name, library.distribution.version
        return f"use and require a version of {name} that has it, or build against {name} {version}"
    return f"build both against the same {library.name}"


@lru_cache(maxsize=64)
def _sorted_exports(exports: frozenset[str]) -> list[str]:
    """Sort a library's exports, so that they can be searched by prefix."""
    return sorted(exports)


def _exports_with_prefix(
    prefix: str, libraries: Mapping[InstalledFile, Elf]
) -> Iterator[tuple[InstalledFile, str]]:
    """Yield each export of these libraries that starts with `prefix`, with its library."""
    for file, elf in libraries.items():
        names = _sorted_exports(elf.symbols.exports) if elf.symbols else []
        position = bisect_left(names, prefix)
        while position < len(names) and names[position].startswith(prefix):
            yield file, names[position]
            position += 1


def _library_with_same_prefix(symbol: str, libraries: Mapping[InstalledFile, Elf]) -> InstalledFile | None:
    """Return a library that exports other symbols in the same C++ namespace, or with the same C prefix."""
    match = _NAMESPACE.match(symbol)
    if not match:
        return None
    prefix = match[0]
    length = match[1]
    if length:
        namespace = symbol[match.end() : match.end() + int(length)]
        prefix = f"_ZN{length}{namespace}"
    return next((file for file, _ in _exports_with_prefix(prefix, libraries)), None)


def _split_mangled_name(symbol: str) -> tuple[str, str] | None:
    """Split a mangled C++ function into its qualified name and its parameters. Return None for other symbols."""
    start = re.match(r"_Z(NK?)?", symbol)
    if not start:
        return None
    is_nested = bool(start[1])
    end = start.end()
    # Each part of the name is its length, followed by that many characters.
    while length := re.match(r"\d+", symbol[end:]):
        end += length.end() + int(length[0])
        if not is_nested:
            break
    if end == start.end():
        return None
    return symbol[:end], symbol[end:]


def _string_abi(mangled: str) -> str | None:
    """Return which of libstdc++'s two std::string types a mangled name uses: _NEW_ABI, _OLD_ABI or None."""
    if _NEW_ABI in mangled:
        return _NEW_ABI
    return _OLD_ABI if _OLD_ABI in mangled else None


def _library_with_other_abi(symbol: str, libraries: Mapping[InstalledFile, Elf]) -> InstalledFile | None:
    """Return a library that has this C++ function, but only with the other of libstdc++'s two std::string types."""
    parts = _split_mangled_name(symbol)
    if not parts:
        return None
    function, parameters = parts
    abi = _string_abi(parameters)
    if not abi:
        return None
    other = None
    for file, overload in _exports_with_prefix(function, libraries):
        overload_abi = _string_abi(overload)
        if overload_abi == abi:
            return None  # an overload in the symbol's own ABI shows that the ABIs do not differ
        if overload_abi and not other:
            other = file
    return other


BINARY_CHECKS = (check_undefined_symbols, check_late_glibc_symbols)
