"""Find the libraries that the loader's search misses, and decide how much each miss matters.

Many working wheels have files that cannot load alone, because their Python loads the dependencies first.
"""

import posixpath
from collections.abc import Iterable
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

from tms_wheelkit.analysis.requirements import installed_cuda_majors
from tms_wheelkit.analysis.wheel_files import WheelFiles
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import TORCH, is_torch_library
from tms_wheelkit.elf.facts import Elf, is_extension_module
from tms_wheelkit.index.model import ResolvedPackage
from tms_wheelkit.loader.model import LoadStep, SearchPath, SimulatedLoad
from tms_wheelkit.loader.runtimes import must_match_machine
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.wheel.names import module_path

# fatal: the file will not load.
# optional: only a plugin or a dependency's own file is affected, or the machine should supply the library.
# preloaded: something loads the library first.
# unknown: a requirement that could not be read may contain the library.
Verdict = Literal["fatal", "optional", "preloaded", "unknown"]
_WORST_FIRST: tuple[Verdict, ...] = ("fatal", "optional", "preloaded", "unknown")
# The functions of cudart that LD_PRELOAD hooks usually replace.
_HOOKED_FUNCTIONS = frozenset(
    {"cudaMalloc", "cudaFree", "cudaLaunchKernel", "cudaMemcpy", "__cudaRegisterFatBinary"}
)


class MissingLibrary(NamedTuple):
    """A library that the loader's search does not find, with the verdict on how much that matters."""

    load: SimulatedLoad
    step: LoadStep
    file: InstalledFile  # the wheel's own file that leads to the request
    verdict: Verdict
    preloader: str | None = None  # what may load the library first
    is_intended: bool = False  # the evidence for the preloader leaves no doubt


class _PreloadEvidence(NamedTuple):
    """A sign that something loads a library before the wheel's binaries ask for it."""

    preloader: str
    is_sure: bool
    package: str | None = None  # the package that has to be imported first


def find_missing_libraries(wheel: WheelFiles, loads: Iterable[SimulatedLoad]) -> list[MissingLibrary]:
    """Return the missing libraries of these loads, once per file and library, with the worst verdict of any load."""
    judge = _MissJudge(wheel)
    found = [judge.judge(load, step) for load in loads for step in load.missing]
    found.sort(key=lambda missing: _WORST_FIRST.index(missing.verdict))
    worst: dict[tuple[InstalledFile, str], MissingLibrary] = {}
    for missing in found:
        worst.setdefault((missing.file, missing.step.name), missing)
    return list(worst.values())


def own_ancestor(load: SimulatedLoad, file: InstalledFile) -> InstalledFile:
    """Return the wheel's own file whose DT_NEEDED entries led the loader to `file`. That may be `file` itself."""
    while file.distribution:
        parent = load.loaded_by[file]
        if not parent:
            break
        file = parent
    return file


class _MissJudge:
    """Decides whether each missing library is fatal, optional, preloaded or unknown, and caches shared answers."""

    def __init__(self, wheel: WheelFiles) -> None:
        self._wheel = wheel
        self._evidence_for = cache(partial(_preload_evidence, wheel))
        self._is_indispensable = cache(partial(is_indispensable, wheel))

    def judge(self, load: SimulatedLoad, step: LoadStep) -> MissingLibrary:
        """Return a library that the loader did not find, with its verdict: fatal, optional, preloaded or unknown."""
        wheel = self._wheel
        name = step.name
        root_elf = wheel.own[load.root]
        missing = partial(MissingLibrary, load, step, own_ancestor(load, step.requester))

        if _may_be_in_unread_requirement(wheel, step):
            return missing("unknown")
        if must_match_machine(name) and not wheel.own_by_name.get(name):
            return missing("optional")
        if root_elf.kind == "executable" or _is_preload_hook(wheel, root_elf):
            return missing("fatal")  # no Python runs first

        evidence = self._evidence_for(name)
        if evidence and evidence.is_sure and _preloader_runs_first(wheel, evidence.package, load.root):
            return missing("preloaded", evidence.preloader, is_intended=True)
        module = self._earlier_module_linking(name, load.root)
        if module:
            return missing("preloaded", module, is_intended=True)
        if evidence:
            return missing("preloaded", evidence.preloader)
        preloader = self._possible_preloader(load, name)
        if preloader:
            return missing("preloaded", preloader)

        if catalogue.is_nvidia_library(name):
            return missing("fatal")
        if self._is_indispensable(load.root) and not step.requester.distribution:
            return missing("fatal")
        return missing("optional")

    def _possible_preloader(self, load: SimulatedLoad, name: str) -> str | None:
        """Return a file that may load a library first, going by weak signs: a sibling plugin, or a computed name."""
        wheel = self._wheel
        if not self._is_indispensable(load.root):
            sibling = _sibling_that_loads(wheel, load, name)
            if sibling:
                return sibling.label
        if not _can_be_opened(wheel, name):
            return None
        if _preloader_runs_first(wheel, None, load.root) and wheel.hints.file_opening_unknown_name:
            return wheel.hints.file_opening_unknown_name
        return self._earlier_module_opening(name, load.root)

    @cached_property
    def _working_modules(self) -> dict[str, SimulatedLoad]:
        """The simulated load of each extension module that finds all its libraries, by module path."""
        return {
            module_path(load.root.path): load
            for load in self._wheel.loads
            if _is_working_module(self._wheel, load)
        }

    @cached_property
    def _loaded_by_modules(self) -> set[str]:
        """The names of the libraries that are loaded by the extension modules which find all they need."""
        return {step.name for load in self._working_modules.values() for step in load.steps if step.file}

    def _earlier_module_linking(self, name: str, root: InstalledFile) -> str | None:
        """Return an extension module that the package imports before `root`, and that loads the library `name`."""
        if name not in self._loaded_by_modules:
            return None
        for module in self._wheel.hints.imported_before(root.path):
            load = self._working_modules.get(module)
            if load and load.known_as(name):
                return load.root.label
        return None

    def _earlier_module_opening(self, name: str, root: InstalledFile) -> str | None:
        """Return an extension module that is imported before `root`, and calls dlopen on `name` or an unknown name."""
        for module in self._wheel.hints.imported_before(root.path):
            load = self._working_modules.get(module)
            if not load:
                continue
            elf = self._wheel.own[load.root]
            calls_dlopen = elf.symbols and any(each.name == "dlopen" for each in elf.symbols.imports)
            if calls_dlopen and (name in elf.dlopen_names or not elf.dlopen_names):
                return load.root.label
        return None


def _is_working_module(wheel: WheelFiles, load: SimulatedLoad) -> bool:
    """Return whether the file being loaded is an extension module that finds all its libraries."""
    return not load.missing and is_extension_module(load.root.path, wheel.own[load.root])


def _can_be_opened(wheel: WheelFiles, name: str) -> bool:
    """Return whether a library is installed where the wheel's code could open it by path."""
    if wheel.own_by_name.get(name):
        return True
    # To open another package's file, the code has to name that package's folder.
    folders = [path.partition("/")[0] for _, path in wheel.resolved.providers_of(name)]
    return wheel.is_provided_by_requirement(name) and any(map(wheel.hints.mentions, folders))


def is_indispensable(wheel: WheelFiles, root: InstalledFile) -> bool:
    """Return whether users run, import or open a file, so that it is not an optional plugin."""
    elf = wheel.own[root]
    if len(wheel.roots) == 1 and wheel.hints.file_naming(root.name, loosely=True):
        return True  # it is the wheel's only library, however the Python code opens it
    if not is_extension_module(root.path, elf):
        return elf.kind == "executable" or bool(wheel.hints.opener_at_import(root.path))
    if root.name.count(".") > 2:
        return False  # a variant such as x.openmpi.abi3.so, which only the package's own finder picks
    if not any(load.root is not root and _is_working_module(wheel, load) for load in wheel.loads):
        return True

    # Other modules do load, so this one may be a backend that is only tried on demand.
    imports = wheel.hints.imports_of_module(root.path)
    is_tried_on_demand = all(each.may_fail for each in imports) and any(
        each.is_in_function for each in imports
    )
    return not is_tried_on_demand or wheel.hints.is_imported_with_package(root.path)


def _preloader_runs_first(wheel: WheelFiles, package: str | None, root: InstalledFile) -> bool:
    """Return whether `package` is imported before `root` loads. None stands for the wheel's own loading code."""
    if not is_extension_module(root.path, wheel.own[root]):
        return not package or wheel.hints.imports(package)
    if package:
        return wheel.hints.is_imported_first(package, root.path)
    return wheel.hints.may_load_before(root.path)


def _sibling_that_loads(wheel: WheelFiles, load: SimulatedLoad, name: str) -> InstalledFile | None:
    """Return a plugin that the file being loaded needs, that is in its directory, and that loads the library `name`.

    A plugin that needs a sibling and has no search path to it must be loaded after that sibling and its libraries.
    """
    siblings = set()
    for step in load.missing:
        for file in wheel.own_by_name.get(step.name, ()):
            if file.folder == load.root.folder:
                siblings.add(file)
    for other in wheel.loads:
        if other.root in siblings and other.known_as(name):
            return other.root
    return None


def _is_preload_hook(wheel: WheelFiles, elf: Elf) -> bool:
    """Return whether a library replaces cudart's functions through LD_PRELOAD, and so loads before Python runs."""
    if not elf.symbols or _HOOKED_FUNCTIONS.isdisjoint(elf.symbols.exports):
        return False
    return any(name.startswith("libcudart") for name in elf.needed) and wheel.hints.sets_ld_preload


def _may_be_in_unread_requirement(wheel: WheelFiles, step: LoadStep) -> bool:
    """Return whether a failed search looked in a directory that a requirement with unknown files may create."""
    unread = wheel.resolved.unread
    if not unread:
        return False
    # A project that has only an sdist does not ship NVIDIA's libraries, though one that fetches its wheel may.
    if catalogue.is_nvidia_library(step.name) and all(problem.kind == "source-only" for problem in unread):
        return False
    if isinstance(step.searched, SearchPath):
        return step.searched.has_unknown_folder
    folders = [posixpath.dirname(place.path) for place in step.places if place.path]
    return not all(wheel.tree.has_folder(folder) for folder in folders)


def find_preloader(wheel: WheelFiles, name: str) -> str | None:
    """Return the file or package that seems to load a library before the wheel's binaries ask for it."""
    evidence = _preload_evidence(wheel, name)
    return evidence.preloader if evidence else None


def _preload_evidence(wheel: WheelFiles, name: str) -> _PreloadEvidence | None:
    """Return the best sign that torch, the wheel's Python or an imported package loads a library first."""
    return (
        _evidence_from_torch(wheel, name)
        or _evidence_from_python(wheel, name)
        or _evidence_from_imports(wheel, name)
    )


def _evidence_from_torch(wheel: WheelFiles, name: str) -> _PreloadEvidence | None:
    """Return evidence that importing torch loads a library, if it is one of torch's or of torch's CUDA."""
    if not wheel.uses_torch:
        return None
    shipped = wheel.resolved.providers_of(name)
    if is_torch_library(name) or any(distribution.name == TORCH for distribution, _ in shipped):
        return _PreloadEvidence(TORCH, is_sure=True, package=TORCH)
    if catalogue.is_nvidia_library(name) and _torch_may_load(wheel, name):
        # If the wheel does not require torch, users install one that fits, and that brings the CUDA runtime.
        is_installed = bool(shipped) or name.startswith("libcudart.")
        is_sure = is_installed or _is_for_another_cuda(wheel, name)
        return _PreloadEvidence(TORCH, is_sure=is_sure, package=TORCH)
    return None


def _evidence_from_python(wheel: WheelFiles, name: str) -> _PreloadEvidence | None:
    """Return evidence that the wheel's own Python code loads a library."""
    hints = wheel.hints
    is_nvidia = catalogue.is_nvidia_library(name)
    is_shipped = bool(wheel.resolved.providers_of(name))
    if is_nvidia and hints.calls_pathfinder:
        return _PreloadEvidence("cuda.pathfinder", is_sure=True)
    if (is_shipped or wheel.resolved.unread or wheel.resolved.unmet) and hints.calls_load_library:
        return _PreloadEvidence("a load_library() call", is_sure=is_shipped)

    bundled_names = [file.name for file in wheel.own_by_name.get(name, ())]
    # A name that is put together at run time may be only a probe, so it counts only if the file is installed.
    # torch's own search is a last resort, and does not help the programs and extensions that link torch.
    loosely = bool(bundled_names) or (is_shipped and not wheel.is_torch)
    for spelling in dict.fromkeys([name, *bundled_names]):
        python_file = hints.file_naming(spelling, loosely=loosely)
        if python_file:
            return _PreloadEvidence(python_file, is_sure=loosely and bool(hints.file_naming(spelling)))
    if is_nvidia and is_shipped and loosely and hints.file_searching_nvidia:
        return _PreloadEvidence(hints.file_searching_nvidia, is_sure=False)
    return None


def _evidence_from_imports(wheel: WheelFiles, name: str) -> _PreloadEvidence | None:
    """Return evidence that another package, which the wheel imports, loads a library.

    Importing a package that has extension modules loads its own libraries, and the NVIDIA libraries that it requires.
    """
    for provider, _ in wheel.resolved.providers_of(name):
        candidates = wheel.resolved.requirers(provider) if catalogue.is_nvidia_library(name) else [provider]
        for distribution in candidates:
            for package in _packages_with_modules(distribution):
                if wheel.hints.imports(package):
                    is_sure = distribution is provider
                    return _PreloadEvidence(f"import {package}", is_sure=is_sure, package=package)
    return None


def _torch_may_load(wheel: WheelFiles, name: str) -> bool:
    """Return whether torch may load an NVIDIA library. It loads only those of the CUDA major installed with it."""
    supplied = installed_cuda_majors(wheel.resolved.distributions)
    if not supplied or not catalogue.cuda_major_of(name):
        return True
    return not wheel.majors.isdisjoint(supplied)


def _is_for_another_cuda(wheel: WheelFiles, name: str) -> bool:
    """Return whether the wheel has files for the installed CUDA major, and only its other files miss this library."""
    supplied = wheel.majors & installed_cuda_majors(wheel.resolved.distributions).keys()
    if not supplied:
        return False
    for load in wheel.loads:
        misses_it = any(step.name == name for step in load.missing)
        if misses_it and supplied & wheel.majors_of(load):
            return False
    return True


def _packages_with_modules(distribution: ResolvedPackage) -> list[str]:
    """Return the names of a distribution's top-level packages that contain extension modules."""
    modules = (path for path in distribution.libraries if ".cpython-" in path or ".abi3." in path)
    return sorted({path.partition("/")[0].partition(".")[0] for path in modules})
