"""Try one installation's files: import what Python imports, load the rest alone, and explain each failure."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from tms_wheelkit import process
from tms_wheelkit.analysis.missing_libraries import MissingLibrary
from tms_wheelkit.analysis.target import main_modules, module_suffixes
from tms_wheelkit.analysis.wheel import WheelAnalysis
from tms_wheelkit.cuda.torch import TORCH, is_torch_library, torch_abi
from tms_wheelkit.elf.facts import is_module
from tms_wheelkit.loader.manylinux import DEFAULT_GLIBC
from tms_wheelkit.loader.tree import File
from tms_wheelkit.report.causes import BrokenImport
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.runtime.load import Installation
from tms_wheelkit.runtime.machine import CXX_RUNTIME, Machine
from tms_wheelkit.runtime.probe import LoadResult, is_within
from tms_wheelkit.urls import redacted
from tms_wheelkit.verify import load_causes as causes
from tms_wheelkit.verify.findings import Outcome, error, finding, note, warning
from tms_wheelkit.verify.load_causes import Cause

# Each failed import is tried again in several processes, which may all import torch.
_MOST_EXAMINED = 8
_LONGEST_REASON = 500
_TOO_OLD = re.compile(rf"{re.escape(CXX_RUNTIME)}: version .* not found \(required by (.+?)\)")
_NO_FIX = "nothing, if this is intended"


class Trial:
    def __init__(self, wheel: WheelAnalysis, site: Installation, files: Sequence[File], extra: str) -> None:
        self.wheel, self.site, self.files, self.extra = wheel, site, files, extra
        self.loaded: set[File] = set()
        self.proved: set[File] = set()  # those that load with no help from any other step
        self.imported: list[str] = []  # the members that hold the packages which did import
        self.machine = Machine(
            large_pages=wheel.may_have_large_pages,
            old_cxx_runtime=bool(site.promised and site.promised <= DEFAULT_GLIBC)
            and CXX_RUNTIME in wheel.needed_names
            and CXX_RUNTIME not in wheel.own_by_name,
        )
        self._paths = {member.installed_path for member in wheel.inventory.members}
        self._by_path = {site.path_of(file.path): file for file in wheel.own}
        self._outcomes: list[Outcome] = []
        self._reported: set[File] = set()
        self._alone: dict[File, LoadResult] = {}
        self._imported_alone: set[str] = set()

    def run(self) -> list[Outcome]:
        self._import_all()
        # Another module may have brought in a library that a file cannot find for itself.
        doubted = {file for file in self.files if any(m.verdict == "fatal" for m in self._missing(file))}
        self.loaded -= doubted - self.proved
        for file in doubted - self.proved - self._reported:
            self._import_for(file)
        rest = [file for file in self.files if file not in self._reported and file not in self.loaded]
        for file, result in zip(rest, process.in_parallel(self._load, rest, self.site.jobs), strict=True):
            if result.ok:
                self.loaded.add(file)
                self.proved.add(file)
                self._note_effects(result)
        noted = {each.file for each in self._outcomes if isinstance(each, Finding)}
        for file in rest:
            if file not in self.loaded:
                outcome = self._load_outcome(file)
                if not (
                    isinstance(outcome, Finding) and outcome.severity == "note" and outcome.file in noted
                ):
                    self._outcomes.append(outcome)
        return self._outcomes

    # What there is to import.

    def _dotted(self, file: File) -> str | None:
        """The name under which this Python would find the file."""
        stem, _, suffix = file.name.partition(".")
        suffixes = module_suffixes(self.site.target.version, self.wheel.platform.arch)
        parts = [*filter(None, file.folder.split("/")), *([] if stem == "__init__" else [stem])]
        is_found = suffix in suffixes and all(map(str.isidentifier, parts))
        return ".".join(parts) if is_found else None

    @cached_property
    def _named(self) -> dict[str, File]:
        """Of several files with one name, Python takes the one with the longest suffix."""
        files = sorted(self.wheel.own, key=lambda file: len(file.name))
        return {name: file for file in files if (name := self._dotted(file))}

    @cached_property
    def _modules(self) -> list[str]:
        own, files = self.wheel.own, set(self.files)
        return sorted(name for name, f in self._named.items() if f in files and is_module(f.path, own[f]))

    @cached_property
    def _packages(self) -> list[str]:
        """What a user imports: the wheel's main packages, and the outermost one around each file."""
        return sorted({*main_modules(self.wheel.inventory), *filter(None, map(self._package_of, self.files))})

    def _package_of(self, file: File) -> str | None:
        parts = list(takewhile(str.isidentifier, file.folder.split("/")))
        names = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
        return next(filter(self._is_own_package, names), None)

    def _is_own_package(self, name: str) -> bool:
        return f"{name.replace('.', '/')}/__init__.py" in self._paths

    def _member(self, module: str) -> str | None:
        """The wheel's file that holds a module."""
        if module in self._named:
            return self._named[module].label
        stem = module.replace(".", "/")
        return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in self._paths), None)

    @cached_property
    def _missing_by_file(self) -> dict[File, list[MissingLibrary]]:
        found: dict[File, list[MissingLibrary]] = {}
        for missing in self.wheel.missing_libraries:
            found.setdefault(missing.file, []).append(missing)
        return found

    def _missing(self, file: File) -> list[MissingLibrary]:
        """What the static search does not find, from any root that leads to the file."""
        files = {each for load in self.wheel.loads if file in load.loaded_by for each in load.files}
        return [missing for each in files for missing in self._missing_by_file.get(each, ())]

    # Running.

    def _attempt(self, steps: Sequence[str], machine: Machine | None = None) -> list[LoadResult]:
        machine = machine or self.machine
        results = self.site.attempt(steps, machine)
        needy = (found[1] for result in results if (found := _TOO_OLD.search(result.error or "")))
        if machine.old_cxx_runtime and any(self.site.path_of(path) not in self._by_path for path in needy):
            # Python's own modules, or a requirement, need more than the wheel's tag promises.
            self.machine = replace(self.machine, old_cxx_runtime=False)
            return self._attempt(steps, replace(machine, old_cxx_runtime=False))
        return list(map(self._without_borrowing, results))

    def _without_borrowing(self, result: LoadResult) -> LoadResult:
        """The result as it is on a machine that has only what every machine has."""
        file = self._by_path.get(result.step) or self._named.get(result.step)
        if result.ok and file and (name := self.site.borrowed(self.site.path_of(file.path), result)):
            said = f"{name}: cannot open shared object file (it is on this machine, but not on every user's)"
            return replace(
                result, error=said, importing=() if result.step in self._by_path else [result.step]
            )
        return result

    def _load(self, file: File) -> LoadResult:
        if file not in self._alone:
            if self.wheel.own[file].kind == "library":
                self._alone[file] = self._attempt([self.site.path_of(file.path)])[0]
            else:
                self._alone[file] = self._without_borrowing(self.site.load_program(file.path))
        return self._alone[file]

    def _import_for(self, file: File) -> None:
        """Import a module, or a library's package, in a process of its own, as a user would."""
        name = self._dotted(file) if is_module(file.path, self.wheel.own[file]) else self._package_of(file)
        if name and name not in self._imported_alone:
            self._prove(self._attempt([name])[-1])

    def _prove(self, result: LoadResult) -> None:
        """Take in the result of a process's first step."""
        self._imported_alone.add(result.step)
        if result.ok:
            self.proved |= self._files_mapped_by(result)
            self.loaded |= self.proved

    def _files_mapped_by(self, result: LoadResult) -> set[File]:
        paths = (str(path) for path in result.mapped if str(path) in self._by_path)
        return {self._by_path[path] for path in paths if not self.site.borrowed(path, result)}

    def _import_all(self) -> None:
        """In one process, and in a new one only after a crash."""
        # These are meant to load after something else, which the imports should have brought in by then.
        late = [
            self.site.path_of(file.path)
            for file in self.files
            if self.wheel.own[file].kind == "library"
            and not is_module(file.path, self.wheel.own[file])
            and {missing.verdict for missing in self._missing(file)} == {"preloaded"}
        ]
        steps = list(dict.fromkeys([*self._packages, *self._modules]))
        # The custom for a module that links torch and has no package to import it.
        if self._has_torch and any(self._waits_for_torch(self._named[name]) for name in self._modules):
            steps.insert(len(self._packages), TORCH)
        steps += late if steps else []
        failures: list[LoadResult] = []
        while steps and sum(result.died is not None for result in failures) < _MOST_EXAMINED:
            results = self._attempt(steps)
            self._prove(results[0])
            self._accept(results)
            failures += [each for each in results if not each.ok and self._member(each.step)]
            last = results[-1]
            steps = steps[steps.index(last.step) + 1 :] if last.died is not None else []
            broken = [each.failed_at for each in results if not each.ok]
            steps = [step for step in steps if not any(is_within(step, name) for name in broken)]
        # It may look for a requirement's files without importing it.
        if any(map(self._may_lack_requirement, failures)) and self.site.add(self.site.requirements.waiting):
            self._import_all()
            return
        examined = 0
        for failure in failures:
            outcome = self._harmless(failure)
            if not outcome and examined < _MOST_EXAMINED:
                examined += 1
                outcome = self._examine(failure)
            elif not outcome:
                reason = f"after {examined} failed imports, the others were not looked into"
                outcome = Skipped(check="import-failed", reason=reason)
            self._outcomes += [outcome] if outcome else []

    def _may_lack_requirement(self, result: LoadResult) -> bool:
        if result.died is not None or causes.stated_cause(result) or not self._is_main(result):
            return False
        if library := causes.missing_library(result):
            return bool(self.site.requirements.with_libraries([library]))
        if causes.loader_fix(result):
            return self.wheel.hints.shares_symbols
        return not self._harmless(result)

    @cached_property
    def _has_torch(self) -> bool:
        return not self.wheel.is_torch and TORCH in self.site.venv.versions()

    def _waits_for_torch(self, file: File) -> bool:
        return any(missing.preloader == TORCH for missing in self._missing(file))

    def _accept(self, results: Sequence[LoadResult]) -> None:
        for result in results:
            self._note_effects(result)
            if result.ok and result.step in self._packages and (member := self._member(result.step)):
                self.imported.append(member)
        if last := next((result for result in reversed(results) if result.mapped), None):
            self.loaded |= self._files_mapped_by(last)

    # From results to findings.

    def _note_effects(self, result: LoadResult) -> None:
        for name in self.site.opened_outside(result):
            reason = f"the load does not show that the wheel works without {name}, which it opened from this machine"
            self._outcomes.append(Skipped(check="load-failed", reason=reason))
        for name in result.flushed_by:
            file = self._by_path.get(name) or self._named.get(name)
            if not (member := file.label if file else self._member(name)):
                continue
            # A requirement's library that it links may have done it.
            linked = self.wheel.load(file).files if file else ()
            theirs = [self.site.path_of(each.path) for each in reversed(list(linked)) if each.distribution]
            if not (theirs and any(each.flushed_by for each in self._attempt(theirs))):
                self._outcomes.append(
                    warning("import-failed", member, causes.FLUSHES.text, fix=causes.FLUSHES.fix)
                )

    def _culprit(self, result: LoadResult) -> str:
        """The innermost of the wheel's modules that was being imported."""
        return next(filter(self._member, reversed(result.importing)), result.step)

    def _is_main(self, result: LoadResult) -> bool:
        """Whether the failure leaves the user with nothing, as against one module of many."""
        if result.failed_at in self._packages:
            return True
        others = (file for name, file in self._named.items() if not is_within(name, result.failed_at))
        return not any(file in self.loaded and is_module(file.path, self.wheel.own[file]) for file in others)

    def _harmless(self, result: LoadResult) -> Outcome | None:
        """What to say of a failed import that is no fault of the wheel's, where its words show that."""
        library, absent = causes.missing_library(result), result.absent
        member, name = self._member(self._culprit(result)), self._culprit(result)

        def noted(why: str) -> Outcome:
            message = f"was not imported, since {why}: {_reason(result)}"
            return note("import-failed", member, message, fix=_NO_FIX, subject=result.failed_at)

        if result.died is not None or causes.stated_cause(result):
            return None
        if causes.wants_gpu(result):
            return self._wanting_gpu(result)
        if library and self.wheel.is_left_to_the_machine(library):
            # As when a module for Tk imports Python's own tkinter: nothing of the wheel's is left unproved.
            is_aside = library not in self.wheel.needed_names and not self._is_main(result)
            return noted(f"something that it imports needs {library}") if is_aside else _not_here(library)
        if self._is_spare(self._named.get(result.step)) and result.failed_at == result.step:
            return noted("it is one of several among which its package chooses")
        if library:
            return self._excuse_library(result, library, name)
        if causes.loader_fix(result):
            is_late = self._may_get_symbol(self._named.get(name), result) and not self._is_main(result)
            return noted("another library may have to come first") if is_late else None
        if causes.wants_another_import(result):
            return noted("it asks for another import first")
        if (file := self._named.get(result.step)) and self._was_mapped_by_package(file, result):
            return noted("its package loads it in a way of its own")
        if absent and not self._member(absent) and not self._is_own_package(absent.rpartition(".")[0]):
            top = absent.partition(".")[0]
            if top == absent or not (self.site.site_packages / top / "__init__.py").exists():
                return self._lacking_module(result, absent)
        is_circular = "circular import" in (result.error or "") and result.failed_at not in self._packages
        return noted("it is not meant to be imported alone") if is_circular else None

    def _is_spare(self, file: File | None) -> bool:
        """Whether its package can do with another in its place. If none will do, the package's own import fails."""
        return file is not None and self.wheel.alternatives(file) is not None

    def _lacking_module(self, result: LoadResult, absent: str) -> Outcome:
        is_excused = (
            self.site.not_installed
            or self.wheel.options.is_build
            or self.wheel.leaves_to_its_user(absent.partition(".")[0])
        )
        severity: Severity = "error" if self._is_main(result) and not is_excused else "note"
        return finding(
            severity,
            "import-failed",
            self._member(self._culprit(result)),
            f"was not imported, since nothing that was installed has {absent}: {_reason(result)}",
            fix=f"require the package that has {absent}"
            + (", unless it is optional" if severity == "note" else ""),
            subject=result.failed_at,
            cause=BrokenImport(absent),
        )

    def _was_mapped_by_package(self, file: File, result: LoadResult) -> bool:
        is_mapped = self.site.path_of(file.path) in map(str, result.mapped)
        return is_mapped and file.name not in result.loaded and result.failed_at == result.step

    def _may_get_symbol(self, file: File | None, result: LoadResult) -> bool:
        """What defines it may be loaded first with RTLD_GLOBAL: by the wheel's Python, or by torch."""
        if not re.search("undefined symbol: (?!_?Py)", result.error or ""):
            return False
        elf = self.wheel.own[file] if file else None
        counts_on_torch = elf and torch_abi([elf]) and not any(map(is_torch_library, elf.needed))
        return bool(counts_on_torch) or self.wheel.hints.shares_symbols

    def _wanting_gpu(self, result: LoadResult) -> Outcome:
        message = f"was not imported, since it wants a GPU or its driver: {_reason(result)}"
        member, fix = self._member(self._culprit(result)), "import it on a machine with a GPU"
        return note("import-failed", member, message, fix=fix, subject=result.failed_at)

    def _excuse_library(self, result: LoadResult, library: str, name: str) -> Outcome | None:
        file, resolved = self._named.get(name), self.wheel.resolved
        if resolved.shipping(library) and not resolved.shipping(library, self.extra):
            why = "an extra brings it"
        elif self.site.not_installed and not self.wheel.own_by_name.get(library):
            why = "a requirement that could not be installed may have it"
        elif file and not self._is_main(result):
            why = "other modules do import"
        elif file and not self._has_torch and self._waits_for_torch(file):
            why = "torch has to come first"
        elif (
            file and result.failed_at not in self._packages and (preloader := self._preloader(file, library))
        ):
            why = f"{preloader} has to come first"
        else:
            return None
        # The file is then loaded alone, which makes an error of what the static search calls fatal.
        message = f"was not imported without {library} ({why})"
        return note("import-failed", self._member(name), message, fix=_NO_FIX, subject=result.failed_at)

    def _preloader(self, file: File, library: str) -> str | None:
        """What may load it in a function that no import calls. Not torch, which has been tried."""
        named = (each.preloader for each in self._missing(file) if each.step.name == library)
        return next((name for name in named if name != TORCH), None)

    def _examine(self, first: LoadResult) -> Outcome | None:
        """Import it again by itself, and then on other machines, until the cause is known."""
        file = self._named.get(first.step)
        before = [TORCH] if file and self._has_torch and self._waits_for_torch(file) else []

        def again(machine: Machine | None = None) -> LoadResult:
            return self._attempt([*before, first.step], machine)[-1]

        is_first = first.step == [*self._packages, *self._modules][0]
        result = first if is_first else again()
        if result.ok:
            self._accept([result])
            return None
        if harmless := self._harmless(result):
            return harmless
        # A crash may follow a mere remark about the GPU, so the model's causes are looked for first.
        cause = self._cause(result, again)
        if not cause and causes.wants_gpu(result):
            return self._wanting_gpu(result)
        return self._blame_requirement(result) or self._import_outcome(result, cause)

    def _cause(self, result: LoadResult, again: Callable[[Machine], LoadResult]) -> Cause | None:
        is_emulated = self.site.target.system is not None
        return causes.stated_cause(result) or causes.modelled_cause(result, self.machine, is_emulated, again)

    def _blame_requirement(self, result: LoadResult) -> Outcome | None:
        culprit, importing = self._culprit(result), list(result.importing)
        inner = (
            importing[len(importing) - importing[::-1].index(culprit) :]
            if culprit in importing
            else importing
        )
        if not inner or inner[0] == result.absent or (alone := self._attempt(inner[:1])[0]).ok:
            return None
        if alone.absent == inner[0]:
            return None
        cause = self._cause(alone, lambda machine: self._attempt(inner[:1], machine)[0])
        message = (
            f"was not imported, since {inner[0]} does not import even by itself: {_reason(alone, cause)}"
        )
        fix = f"report it to the makers of {inner[0].partition('.')[0]}, or require a version that imports"
        severity: Severity = "note"
        if self._is_main(result):
            # Building it again would not help, so a build keeps its wheel.
            severity = "warning" if self.wheel.options.is_build else "error"
        member, broken = self._member(culprit), BrokenImport(inner[0])
        return finding(
            severity, "import-failed", member, message, fix=fix, subject=result.failed_at, cause=broken
        )

    def _import_outcome(self, result: LoadResult, cause: Cause | None) -> Outcome:
        name = self._culprit(result)
        file, is_refused = self._named.get(name), causes.loader_fix(result) is not None
        severity: Severity = "error"
        if (causes.is_for_another_cpu(result, name) and not self._is_main(result)) or (
            not cause and result.died is None and not is_refused and not self._is_main(result)
        ):
            severity = "note"
        if file and severity == "error":
            self._reported.add(file)
            self.loaded.discard(file)
            self.proved.discard(file)
            # The fault is then the file's own, whatever imports it.
            if not cause and (is_refused or result.died is not None) and not self._load(file).ok:
                return error(
                    "load-failed", file, f"does not load: {_reason(result)}", fix=self._fix_for(result)
                )
        fix = cause.fix if cause else self._fix_for(result)
        message = f"does not import: {_reason(result, cause)}"
        return finding(
            severity, "import-failed", self._member(name), message, fix=fix, subject=result.failed_at
        )

    def _fix_for(self, result: LoadResult) -> str:
        """repair mends what files link, and not a name in the wheel's code."""
        library = causes.missing_library(result)
        linked = {*self.wheel.needed_names, *(each.step.name for each in self.wheel.missing_libraries)}
        if not library or library in linked:
            return causes.fix_for(result)
        if similar := difflib.get_close_matches(library, self.wheel.own_by_name, n=1):
            return f"correct the code that opens {library}: the file is {self.wheel.own_by_name[similar[0]][0].label}"
        return f"pack or require {library}, and have the code that opens it give its path"

    def _load_outcome(self, file: File) -> Outcome:
        result = self._alone[file]
        library, fix = causes.missing_library(result), self._fix_for(result)
        if library and self.wheel.is_left_to_the_machine(library):
            return _not_here(library)
        if causes.is_for_another_cpu(result, file.path):
            return note("load-failed", file, f"seems to be for another CPU: {result.error}", fix=_NO_FIX)
        if result.died is not None and (
            cause := self._cause(result, lambda machine: self._attempt([result.step], machine)[0])
        ):
            return error("import-failed", file, f"does not load: {_reason(result, cause)}", fix=cause.fix)
        if causes.wants_gpu(result):
            return note("load-failed", file, f"wants a GPU or its driver: {result.error}", fix=_NO_FIX)
        if excuse := self._excuse(file, result):
            return note("load-failed", file, f"does not load alone ({excuse}): {result.error}", fix=fix)
        return error("load-failed", file, f"does not load: {result.error}", fix=fix)

    def _excuse(self, file: File, result: LoadResult) -> str | None:
        """Why a failure to load first and alone need not be one for users. The static checks weigh these."""
        if self._is_spare(file):
            return "it is one of several among which its package chooses"
        loads = [load for load in self.wheel.loads if file in load.loaded_by]
        if parent := next((load.root for load in loads if load.root in self.loaded), None):
            return f"it loads through {parent.name}"
        # It inherits the RPATH of a root that did not load, and which has a finding of its own.
        library = causes.missing_library(result)
        if library and loads and all(load.root is not file and load.known_as(library) for load in loads):
            return f"it is only loaded through {loads[0].root.name}"
        said, missing = result.error or "", self._missing(file)
        if missing and all(left.verdict != "fatal" for left in missing) and "shared object file" in said:
            preloader = next((left.preloader for left in missing if left.preloader), None)
            return f"{preloader} has to come first" if preloader else "it may be an optional plugin"
        is_plugin = not any(is_module(load.root.path, self.wheel.own[load.root]) for load in loads)
        if is_plugin and "undefined symbol" in said:
            return "the program that loads it may define the symbol"
        if self._may_get_symbol(file, result):
            return "another library may have to come first"
        if is_plugin and "static TLS" in said:
            return "it may be meant for LD_PRELOAD"
        is_foreign = not is_plugin and not any(self._dotted(load.root) for load in loads)
        if is_foreign and re.search("undefined symbol: _?Py", said):
            return "it is for another Python"
        return None


def _not_here(library: str) -> Skipped:
    reason = f"files that need {library}, which the target's system is to supply, were not loaded"
    return Skipped(check="load-failed", reason=reason)


def _reason(result: LoadResult, cause: Cause | None = None) -> str:
    """The exception that began it, since the later ones are a project's advice."""
    lines = redacted(result.error or "").splitlines()
    said = next((line for line in lines if "shared object" in line or "undefined symbol" in line), lines[0])
    return f"{cause.text} ({said[:_LONGEST_REASON]})" if cause else said[:_LONGEST_REASON]
