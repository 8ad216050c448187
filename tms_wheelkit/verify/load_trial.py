"""Try an installed wheel: import its packages and modules, load its other files alone, and explain each failure."""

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
from tms_wheelkit.elf.facts import is_extension_module
from tms_wheelkit.loader.manylinux import DEFAULT_GLIBC
from tms_wheelkit.loader.tree import InstalledFile
from tms_wheelkit.report.causes import BrokenImport
from tms_wheelkit.report.model import Finding, Severity, Skipped
from tms_wheelkit.report.text import join_names
from tms_wheelkit.runtime.load import Installation
from tms_wheelkit.runtime.machine import CXX_RUNTIME, SimulatedMachine
from tms_wheelkit.runtime.probe import LoadResult, is_within
from tms_wheelkit.urls import redacted
from tms_wheelkit.verify import load_causes as causes
from tms_wheelkit.verify.findings import CheckOutcome, error, finding, note, warning
from tms_wheelkit.verify.load_causes import FailureCause

# Each failed import is tried again in several processes, which may all import torch.
_MOST_EXAMINED = 8
_LONGEST_REASON = 500
_CXX_RUNTIME_TOO_OLD = re.compile(rf"{re.escape(CXX_RUNTIME)}: version .* not found \(required by (.+?)\)")
_NO_FIX = "nothing, if this is intended"


class LoadTrial:
    """One run of imports and loads of an installed wheel. Call `run`, and then read `loaded` and `proved`.

    A step is a dotted name to import, or an absolute path to open with dlopen.
    """

    def __init__(
        self, wheel: WheelAnalysis, site: Installation, files: Sequence[InstalledFile], extra: str
    ) -> None:
        """Prepare to try `files` of the wheel, which is installed in `site` with `extra`, on a simulated machine."""
        self.wheel = wheel
        self.site = site
        self.files = files
        self.extra = extra
        self.loaded: set[InstalledFile] = set()
        self.proved: set[InstalledFile] = set()  # the files that load with no help from an earlier step
        self.imported: list[str] = []  # the members that hold the packages which were imported

        is_for_old_systems = bool(site.promised_glibc and site.promised_glibc <= DEFAULT_GLIBC)
        uses_system_cxx_runtime = CXX_RUNTIME in wheel.needed_names and CXX_RUNTIME not in wheel.own_by_name
        self.machine = SimulatedMachine(
            large_pages=wheel.may_have_large_pages,
            old_cxx_runtime=is_for_old_systems and uses_system_cxx_runtime,
        )

        self._installed_paths = {member.installed_path for member in wheel.inventory.members}
        self._files_by_path = {site.path_of(file.path): file for file in wheel.own}  # by absolute path
        self._outcomes: list[CheckOutcome] = []
        self._files_with_errors: set[InstalledFile] = set()
        self._results_alone: dict[InstalledFile, LoadResult] = {}
        self._imported_alone: set[str] = set()

    def run(self) -> list[CheckOutcome]:
        """Import everything, load each remaining file in a process of its own, and return the outcomes."""
        self._import_all()

        # A file may have loaded only because another module brought in a library that it cannot find by itself.
        doubted = {file for file in self.files if self._has_fatal_miss(file)} - self.proved
        self.loaded -= doubted
        for file in doubted - self._files_with_errors:
            self._import_alone(file)

        rest = [
            file for file in self.files if file not in self._files_with_errors and file not in self.loaded
        ]
        results = process.in_parallel(self._load_alone, rest, self.site.jobs)
        for file, result in zip(rest, results, strict=True):
            if result.ok:
                self.loaded.add(file)
                self.proved.add(file)
                self._report_side_effects(result)

        has_finding = {each.file for each in self._outcomes if isinstance(each, Finding)}
        for file in rest:
            if file in self.loaded:
                continue
            outcome = self._explain_failed_load(file)
            is_note = isinstance(outcome, Finding) and outcome.severity == "note"
            if is_note and file.label in has_finding:
                continue
            self._outcomes.append(outcome)
            if is_note and causes.wants_gpu(self._results_alone[file]):
                reason = f"the load does not show that {file.label} loads"
                self._outcomes.append(Skipped(check="load-failed", reason=reason))
        return self._outcomes

    # What there is to import.

    def _is_module(self, file: InstalledFile) -> bool:
        """Return whether one of the wheel's binaries is an extension module."""
        return is_extension_module(file.path, self.wheel.own[file])

    def _import_name(self, file: InstalledFile) -> str | None:
        """Return the dotted name under which the target's Python would find a file, or None if it would not."""
        stem, _, suffix = file.name.partition(".")
        if suffix not in module_suffixes(self.site.target.version, self.wheel.platform.arch):
            return None
        parts = [part for part in file.folder.split("/") if part]
        if stem != "__init__":
            parts.append(stem)
        return ".".join(parts) if all(part.isidentifier() for part in parts) else None

    @cached_property
    def _files_by_import_name(self) -> dict[str, InstalledFile]:
        """The binary that Python finds for each dotted name. Of several, it takes the one with the longest suffix."""
        files = {}
        for file in sorted(self.wheel.own, key=lambda file: len(file.name)):
            name = self._import_name(file)
            if name:
                files[name] = file
        return files

    @cached_property
    def _modules(self) -> list[str]:
        """The dotted names of the extension modules among the files to try."""
        files = set(self.files)
        return sorted(
            name
            for name, file in self._files_by_import_name.items()
            if file in files and self._is_module(file)
        )

    @cached_property
    def _packages(self) -> list[str]:
        """The packages that a user imports: the wheel's main ones, and the outermost one around each file."""
        packages = set(main_modules(self.wheel.inventory))
        for file in self.files:
            package = self._outermost_package(file)
            if package:
                packages.add(package)
        return sorted(packages)

    def _outermost_package(self, file: InstalledFile) -> str | None:
        """Return the outermost of the wheel's regular packages that contains a file."""
        parts = list(takewhile(str.isidentifier, file.folder.split("/")))
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            if self._is_own_package(name):
                return name
        return None

    def _is_own_package(self, name: str) -> bool:
        """Return whether the wheel has the __init__.py of a package."""
        return f"{name.replace('.', '/')}/__init__.py" in self._installed_paths

    def _member_of(self, module: str) -> str | None:
        """Return the wheel's file that holds a module, or None if the module is not the wheel's."""
        if module in self._files_by_import_name:
            return self._files_by_import_name[module].label
        stem = module.replace(".", "/")
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            if path in self._installed_paths:
                return path
        return None

    def _file_of_step(self, step: str) -> InstalledFile | None:
        """Return the wheel's binary that a step loads, if any. A step is an absolute path or a module's name."""
        return self._files_by_path.get(step) or self._files_by_import_name.get(step)

    # What the static analysis expects.

    @cached_property
    def _missing_by_file(self) -> dict[InstalledFile, list[MissingLibrary]]:
        """The libraries that the simulation of ld.so does not find, by the file that needs them."""
        found: dict[InstalledFile, list[MissingLibrary]] = {}
        for missing in self.wheel.missing_libraries:
            found.setdefault(missing.file, []).append(missing)
        return found

    def _missing_libraries(self, file: InstalledFile) -> list[MissingLibrary]:
        """Return the libraries that the simulation of ld.so does not find for this file or any loaded along with it."""
        files: set[InstalledFile] = set()
        for load in self.wheel.loads:
            if file in load.loaded_by:
                files.update(load.files)
        return [missing for each in files for missing in self._missing_by_file.get(each, ())]

    def _has_fatal_miss(self, file: InstalledFile) -> bool:
        """Return whether the simulation of ld.so misses a library that this file or one loaded with it must have."""
        return any(missing.verdict == "fatal" for missing in self._missing_libraries(file))

    def _counts_on_preloading(self, file: InstalledFile) -> bool:
        """Return whether a file is a library, not a module, and all that it cannot find is loaded first by others."""
        if self.wheel.own[file].kind != "library" or self._is_module(file):
            return False
        return {missing.verdict for missing in self._missing_libraries(file)} == {"preloaded"}

    def _needs_torch_first(self, file: InstalledFile) -> bool:
        """Return whether a file misses a library that importing torch would load."""
        return any(missing.preloader == TORCH for missing in self._missing_libraries(file))

    @cached_property
    def _has_torch(self) -> bool:
        """Whether torch is installed beside the wheel."""
        return not self.wheel.is_torch and TORCH in self.site.venv.versions()

    def _has_alternatives(self, file: InstalledFile | None) -> bool:
        """Return whether the package can use another file instead. If none works, the package's own import fails."""
        return file is not None and self.wheel.alternatives(file) is not None

    # Running steps.

    def _run_steps(self, steps: Sequence[str], machine: SimulatedMachine | None = None) -> list[LoadResult]:
        """Run these imports and dlopens in one fresh process on a simulated machine, and return their results."""
        machine = machine or self.machine
        results = self.site.run_steps(steps, machine)
        if machine.old_cxx_runtime and any(map(self._other_file_needs_newer_cxx_runtime, results)):
            # Python's own modules, or a requirement, need more than the wheel's tag promises.
            self.machine = replace(self.machine, old_cxx_runtime=False)
            return self._run_steps(steps, replace(machine, old_cxx_runtime=False))
        return [self._fail_if_host_supplies(result) for result in results]

    def _other_file_needs_newer_cxx_runtime(self, result: LoadResult) -> bool:
        """Return whether a step failed because a file that is not the wheel's needs a newer libstdc++."""
        match = _CXX_RUNTIME_TOO_OLD.search(result.error or "")
        return match is not None and self.site.path_of(match[1]) not in self._files_by_path

    def _fail_if_host_supplies(self, result: LoadResult) -> LoadResult:
        """Turn a success into a failure if it relied on a library that this machine has, but users' may not."""
        file = self._file_of_step(result.step)
        if not result.ok or not file:
            return result
        library = self.site.find_host_dependency(self.site.path_of(file.path), result)
        if not library:
            return result
        message = (
            f"{library}: cannot open shared object file (it is on this machine, but not on every user's)"
        )
        importing = () if result.step in self._files_by_path else [result.step]
        return replace(result, error=message, importing=importing)

    def _load_alone(self, file: InstalledFile) -> LoadResult:
        """Load a library or program in a process of its own. The result is cached."""
        if file not in self._results_alone:
            if self.wheel.own[file].kind == "library":
                result = self._run_steps([self.site.path_of(file.path)])[0]
            else:
                result = self._fail_if_host_supplies(self.site.load_program(file.path))
            self._results_alone[file] = result
        return self._results_alone[file]

    def _import_alone(self, file: InstalledFile) -> None:
        """Import a module, or a library's package, in a process of its own, as a user would."""
        name = self._import_name(file) if self._is_module(file) else self._outermost_package(file)
        if name and name not in self._imported_alone:
            self._record_first_step(self._run_steps([name])[-1])

    def _record_first_step(self, result: LoadResult) -> None:
        """Record a process's first import or dlopen. The files it loads go in `proved`, since nothing ran before it."""
        self._imported_alone.add(result.step)
        if result.ok:
            self.proved |= self._files_mapped_by(result)
            self.loaded |= self.proved

    def _record_results(self, results: Sequence[LoadResult]) -> None:
        """Record the packages that one process imported and the files that it loaded, and report side effects."""
        for result in results:
            self._report_side_effects(result)
            member = self._member_of(result.step)
            if result.ok and member and result.step in self._packages:
                self.imported.append(member)
        for result in reversed(results):
            if result.mapped:
                self.loaded |= self._files_mapped_by(result)
                break

    def _files_mapped_by(self, result: LoadResult) -> set[InstalledFile]:
        """Return the wheel's files that a process had loaded, except any that need a library that users may lack."""
        paths = [str(path) for path in result.mapped if str(path) in self._files_by_path]
        return {
            self._files_by_path[path] for path in paths if not self.site.find_host_dependency(path, result)
        }

    def _import_all(self) -> None:
        """Import all the wheel's packages and modules, and report those that fail."""
        failures = self._run_imports()
        # The code may look for a requirement's files without importing it, so install the rest and start again.
        if any(map(self._may_lack_requirement, failures)) and self.site.add(self.site.requirements.waiting):
            self._import_all()
            return

        examined = 0
        unproved = []
        for failure in failures:
            outcome = self._explain_from_message(failure)
            if not outcome and examined < _MOST_EXAMINED:
                examined += 1
                outcome = self._explain_by_retrying(failure)
            elif not outcome:
                reason = f"after {examined} failed imports, the others were not looked into"
                outcome = Skipped(check="import-failed", reason=reason)
            if outcome:
                self._outcomes.append(outcome)
            if (
                isinstance(outcome, Finding)
                and outcome.severity == "note"
                and self._counts_as_unproved(failure)
            ):
                unproved.append(failure.step)
        if unproved:  # the report's last line counts no notes
            verb = "imports" if len(unproved) == 1 else "import"
            reason = f"the load does not show that {join_names(unproved)} {verb}"
            self._outcomes.append(Skipped(check="import-failed", reason=reason))

    def _counts_as_unproved(self, failure: LoadResult) -> bool:
        """Return whether a failed import that got only a note must also be reported as a skipped check.

        It must if users rely on it or it wants a GPU, but not if it is only that of an optional module.
        """
        if causes.wants_gpu(failure):
            return True
        file = self._files_by_import_name.get(failure.step)
        if file and self._was_loaded_by_package(file, failure):
            return False
        return self._breaks_whole_wheel(failure)

    def _import_steps(self) -> list[str]:
        """Return what to load, in order, in the one process that runs all imports: packages, then extension modules.

        Last come the paths of the libraries that can load only after those imports have loaded their dependencies.
        """
        steps = list(dict.fromkeys([*self._packages, *self._modules]))
        # By custom, users import torch before a module that links torch and has no package to import it.
        modules = [self._files_by_import_name[name] for name in self._modules]
        if self._has_torch and any(map(self._needs_torch_first, modules)):
            steps.insert(len(self._packages), TORCH)
        if steps:
            steps += [self.site.path_of(file.path) for file in self.files if self._counts_on_preloading(file)]
        return steps

    def _run_imports(self) -> list[LoadResult]:
        """Run the import steps in one process, starting a new one after each crash. Return the failed imports."""
        steps = self._import_steps()
        failures: list[LoadResult] = []
        while steps:
            results = self._run_steps(steps)
            self._record_first_step(results[0])
            self._record_results(results)
            failures += [each for each in results if not each.ok and self._member_of(each.step)]

            crashes = [each for each in failures if each.exit_status is not None]
            last = results[-1]
            if last.exit_status is None or len(crashes) >= _MOST_EXAMINED:
                break
            broken = [each.failed_at for each in results if not each.ok]
            remaining = steps[steps.index(last.step) + 1 :]
            steps = [step for step in remaining if not any(is_within(step, name) for name in broken)]
        return failures

    def _may_lack_requirement(self, result: LoadResult) -> bool:
        """Return whether a failed import might work after installing the requirements that are not installed yet."""
        if (
            result.exit_status is not None
            or causes.cause_in_message(result)
            or not self._breaks_whole_wheel(result)
        ):
            return False
        library = causes.missing_library(result)
        if library:
            return bool(self.site.requirements.with_libraries([library]))
        if causes.loader_fix(result):
            return self.wheel.hints.shares_symbols
        return not self._explain_from_message(result)

    # Turning results into findings.

    def _report_side_effects(self, result: LoadResult) -> None:
        """Report host libraries that an import or dlopen opened, and files that make the CPU flush subnormals to 0."""
        for name in self.site.opened_host_libraries(result):
            reason = f"the load does not show that the wheel works without {name}, which it opened from this machine"
            self._outcomes.append(Skipped(check="load-failed", reason=reason))
        for name in result.flushed_by:
            file = self._file_of_step(name)
            member = file.label if file else self._member_of(name)
            if not member or (file and self._requirement_flushes_subnormals(file)):
                continue
            cause = causes.FLUSHES_SUBNORMALS
            self._outcomes.append(warning("import-failed", member, cause.text, fix=cause.fix))

    def _requirement_flushes_subnormals(self, file: InstalledFile) -> bool:
        """Return whether a required package's library that `file` links turns subnormal numbers off by itself."""
        linked = reversed(self.wheel.load(file).files)
        paths = [self.site.path_of(each.path) for each in linked if each.distribution]
        return bool(paths) and any(result.flushed_by for result in self._run_steps(paths))

    def _failed_module(self, result: LoadResult) -> str:
        """Return the innermost of the wheel's modules that was being imported when a step failed."""
        for name in reversed(result.importing):
            if self._member_of(name):
                return name
        return result.step

    def _breaks_whole_wheel(self, result: LoadResult) -> bool:
        """Return whether a failed import leaves the user with nothing: a package failed, or no other module loads."""
        if result.failed_at in self._packages:
            return True
        for name, file in self._files_by_import_name.items():
            if not is_within(name, result.failed_at) and file in self.loaded and self._is_module(file):
                return False
        return True

    def _explain_from_message(self, result: LoadResult) -> CheckOutcome | None:
        """Return the outcome of a failed import whose error message explains it, or None if it must be retried.

        Most of these are notes, since the message shows that the wheel is not at fault.
        """
        if result.ran_out_of_cpu_time:
            return _skipped_as_too_slow(result.step, result)
        if result.exit_status is not None or causes.cause_in_message(result):
            return None
        if causes.wants_gpu(result):
            return self._needs_gpu_note(result)

        library = causes.missing_library(result)
        if library and self.wheel.is_supplied_by_target(library):
            if library in self.wheel.needed_names or self._breaks_whole_wheel(result):
                return _skipped_for_system_library(library)
            # For example, a module for Tk imports Python's own tkinter. None of the wheel's files is left untested.
            return self._not_imported_note(result, f"something that it imports needs {library}")
        file = self._files_by_import_name.get(result.step)
        if self._has_alternatives(file) and result.failed_at == result.step:
            return self._not_imported_note(result, "it is one of several among which its package chooses")
        if library:
            return self._excuse_missing_library(result, library)
        if causes.loader_fix(result):
            failed_file = self._files_by_import_name.get(self._failed_module(result))
            if self._symbol_may_come_first(failed_file, result) and not self._breaks_whole_wheel(result):
                return self._not_imported_note(result, "another library may have to come first")
            return None
        return self._explain_python_error(result)

    def _explain_python_error(self, result: LoadResult) -> CheckOutcome | None:
        """Return the outcome of an import that failed in Python and not in the loader, or None if it is unexplained."""
        if causes.wants_another_import(result):
            return self._not_imported_note(result, "it asks for another import first")
        file = self._files_by_import_name.get(result.step)
        if file and self._was_loaded_by_package(file, result):
            return self._not_imported_note(result, "its package loads it in a way of its own")
        if result.missing_module and self._is_in_uninstalled_package(result.missing_module):
            return self._absent_module_finding(result, result.missing_module)
        if "circular import" in (result.error or "") and result.failed_at not in self._packages:
            return self._not_imported_note(result, "it is not meant to be imported alone")
        return None

    def _not_imported_note(self, result: LoadResult, why: str, fix: str = _NO_FIX) -> Finding:
        """Create the note for an import that failed for a harmless reason."""
        member = self._member_of(self._failed_module(result))
        message = f"was not imported, since {why}: {_error_summary(result)}"
        return note("import-failed", member, message, fix=fix, subject=result.failed_at)

    def _needs_gpu_note(self, result: LoadResult) -> Finding:
        """Create the note for an import that failed because this machine has no GPU."""
        return self._not_imported_note(
            result, "it wants a GPU or its driver", fix="import it on a machine with a GPU"
        )

    def _is_in_uninstalled_package(self, module: str) -> bool:
        """Return whether a module that was not found belongs neither to the wheel nor to an installed package."""
        if self._member_of(module) or self._is_own_package(module.rpartition(".")[0]):
            return False
        top = module.partition(".")[0]
        return top == module or not (self.site.site_packages / top / "__init__.py").exists()

    def _absent_module_finding(self, result: LoadResult, absent: str) -> Finding:
        """Create the finding for an import of a module that no installed package has."""
        is_excused = self.site.not_installed or self.wheel.is_installed_by_user(absent.partition(".")[0])
        # The wheel works once its user installs that package, so a build keeps it.
        severity: Severity = "warning" if self.wheel.options.is_build else "error"
        fix = f"require the package that has {absent}"
        if is_excused or not self._breaks_whole_wheel(result):
            severity = "note"
            fix += ", unless it is optional"
        return finding(
            severity,
            "import-failed",
            self._member_of(self._failed_module(result)),
            f"was not imported, since nothing that was installed has {absent}: {_error_summary(result)}",
            fix=fix,
            subject=result.failed_at,
            cause=BrokenImport(absent),
        )

    def _was_loaded_by_package(self, file: InstalledFile, result: LoadResult) -> bool:
        """Return whether a module's file was already in the process before the attempt to import it failed."""
        is_mapped = self.site.path_of(file.path) in map(str, result.mapped)
        return is_mapped and file.name not in result.loaded and result.failed_at == result.step

    def _symbol_may_come_first(self, file: InstalledFile | None, result: LoadResult) -> bool:
        """Return whether a load failed on a symbol that torch or the wheel's Python may load first with RTLD_GLOBAL."""
        if not re.search("undefined symbol: (?!_?Py)", result.error or ""):
            return False
        if file:
            elf = self.wheel.own[file]
            if torch_abi([elf]) and not any(map(is_torch_library, elf.needed)):
                return True  # it uses torch's symbols without linking torch
        return self.wheel.hints.shares_symbols

    def _excuse_missing_library(self, result: LoadResult, library: str) -> Finding | None:
        """Return a note if the library that an import could not find may be no problem for users, or else None."""
        module = self._failed_module(result)
        why = self._why_library_may_be_missing(result, library, self._files_by_import_name.get(module))
        if not why:
            return None
        # The file is loaded alone later, and gets an error there if the static search calls the miss fatal.
        message = f"was not imported without {library} ({why})"
        return note("import-failed", self._member_of(module), message, fix=_NO_FIX, subject=result.failed_at)

    def _why_library_may_be_missing(
        self, result: LoadResult, library: str, file: InstalledFile | None
    ) -> str | None:
        """Return a harmless reason why the import of `file` did not find a library, or None if there is none."""
        resolved = self.wheel.resolved
        if resolved.providers_of(library) and not resolved.providers_of(library, self.extra):
            return "an extra brings it"
        if self.site.not_installed and not self.wheel.own_by_name.get(library):
            return "a requirement that could not be installed may have it"
        if not file:
            return None
        if not self._breaks_whole_wheel(result):
            return "other modules do import"
        if not self._has_torch and self._needs_torch_first(file):
            return "torch has to come first"
        if result.failed_at in self._packages:
            return None
        # A preloader may load it in a function that no import calls. torch does not count, since it has been tried.
        for missing in self._missing_libraries(file):
            if missing.step.name == library and missing.preloader != TORCH:
                return f"{missing.preloader} has to come first" if missing.preloader else None
        return None

    def _explain_by_retrying(self, failure: LoadResult) -> CheckOutcome | None:
        """Repeat a failed import alone, then with other CPUs and page sizes, and report why. None if it now passes."""
        steps = [failure.step]
        file = self._files_by_import_name.get(failure.step)
        if file and self._has_torch and self._needs_torch_first(file):
            steps.insert(0, TORCH)

        def retry(machine: SimulatedMachine | None = None) -> LoadResult:
            """Repeat the import in a fresh process, on the usual simulated machine or on this one."""
            return self._run_steps(steps, machine)[-1]

        has_run_alone = failure.step == [*self._packages, *self._modules][0]
        result = failure if has_run_alone else retry()
        if result.ok:
            self._record_results([result])
            return None
        outcome = self._explain_from_message(result)
        if outcome:
            return outcome
        # A crash may follow a mere remark about the GPU, so look for the other causes first.
        cause = self._find_cause(result, retry)
        if not cause and causes.wants_gpu(result):
            return self._needs_gpu_note(result)
        return self._blame_requirement(result) or self._failed_import_finding(result, cause)

    def _find_cause(
        self, result: LoadResult, retry: Callable[[SimulatedMachine], LoadResult]
    ) -> FailureCause | None:
        """Return a failure's cause, from its message or else by calling `retry` with other CPUs and page sizes."""
        is_emulated = self.site.target.system is not None
        return causes.cause_in_message(result) or causes.cause_by_retrying(
            result, self.machine, retry, is_emulated=is_emulated
        )

    def _blame_requirement(self, result: LoadResult) -> Finding | None:
        """Return a finding if an import failed inside another package's module that does not import alone either."""
        own_module = self._failed_module(result)
        inner = list(result.importing)
        while own_module in inner:
            inner = inner[inner.index(own_module) + 1 :]
        if not inner or inner[0] == result.missing_module:
            return None
        module = inner[0]
        alone = self._run_steps([module])[0]
        if alone.ok or alone.missing_module == module:
            return None

        cause = self._find_cause(alone, lambda machine: self._run_steps([module], machine)[0])
        severity: Severity = "note"
        if self._breaks_whole_wheel(result):
            # Building the wheel again would not help, so a build keeps it.
            severity = "warning" if self.wheel.options.is_build else "error"
        return finding(
            severity,
            "import-failed",
            self._member_of(own_module),
            f"was not imported, since {module} does not import even by itself: {_error_summary(alone, cause)}",
            fix=f"report it to the makers of {module.partition('.')[0]}, or require a version that imports",
            subject=result.failed_at,
            cause=BrokenImport(module),
        )

    def _failed_import_finding(self, result: LoadResult, cause: FailureCause | None) -> Finding:
        """Create the finding for an import that fails in the wheel's own code, and mark the file as not loaded."""
        module = self._failed_module(result)
        file = self._files_by_import_name.get(module)
        is_native_failure = result.exit_status is not None or causes.loader_fix(result) is not None
        is_unexplained_python_error = not cause and not is_native_failure
        may_be_harmless = causes.is_for_another_cpu(result, module) or is_unexplained_python_error
        severity: Severity = "note" if may_be_harmless and not self._breaks_whole_wheel(result) else "error"

        if file and severity == "error":
            self._files_with_errors.add(file)
            self.loaded.discard(file)
            self.proved.discard(file)
            # If it does not load alone either, the fault is the file's own, whatever imports it.
            if not cause and is_native_failure and not self._load_alone(file).ok:
                message = f"does not load: {_error_summary(result)}"
                return error("load-failed", file, message, fix=self._fix_for(result))
        fix = cause.fix if cause else self._fix_for(result)
        message = f"does not import: {_error_summary(result, cause)}"
        return finding(
            severity, "import-failed", self._member_of(module), message, fix=fix, subject=result.failed_at
        )

    def _fix_for(self, result: LoadResult) -> str:
        """Return the fix for a failed import or dlopen. `repair` can mend a linked library, but not a name in code."""
        library = causes.missing_library(result)
        linked = self.wheel.needed_names | {each.step.name for each in self.wheel.missing_libraries}
        if not library or library in linked:
            return causes.general_fix(result)
        similar = difflib.get_close_matches(library, self.wheel.own_by_name, n=1)
        if similar:
            file = self.wheel.own_by_name[similar[0]][0]
            return f"correct the code that opens {library}: the file is {file.label}"
        return f"pack or require {library}, and have the code that opens it give its path"

    def _explain_failed_load(self, file: InstalledFile) -> CheckOutcome:
        """Return the outcome for a file that did not load in a process of its own."""
        result = self._results_alone[file]
        if result.ran_out_of_cpu_time:
            return _skipped_as_too_slow(file.label, result)
        library = causes.missing_library(result)
        if library and self.wheel.is_supplied_by_target(library):
            return _skipped_for_system_library(library)
        if causes.is_for_another_cpu(result, file.path):
            return note("load-failed", file, f"seems to be for another CPU: {result.error}", fix=_NO_FIX)
        if result.exit_status is not None:
            cause = self._find_cause(result, lambda machine: self._run_steps([result.step], machine)[0])
            if cause:
                return error(
                    "import-failed", file, f"does not load: {_error_summary(result, cause)}", fix=cause.fix
                )
        if causes.wants_gpu(result):
            return note("load-failed", file, f"wants a GPU or its driver: {result.error}", fix=_NO_FIX)
        fix = self._fix_for(result)
        excuse = self._why_load_may_work_for_users(file, result)
        if excuse:
            return note("load-failed", file, f"does not load alone ({excuse}): {result.error}", fix=fix)
        return error("load-failed", file, f"does not load: {result.error}", fix=fix)

    def _why_load_may_work_for_users(self, file: InstalledFile, result: LoadResult) -> str | None:
        """Return why a file that fails to load alone may still work for users. The static checks judge these cases."""
        if self._has_alternatives(file):
            return "it is one of several among which its package chooses"
        loads = [load for load in self.wheel.loads if file in load.loaded_by]
        for load in loads:
            if load.root in self.loaded:
                return f"it loads through {load.root.name}"
        # The file inherits the RPATH of a root that did not load, and that root has a finding of its own.
        library = causes.missing_library(result)
        if library and loads and all(load.root is not file and load.known_as(library) for load in loads):
            return f"it is only loaded through {loads[0].root.name}"

        message = result.error or ""
        missing = self._missing_libraries(file)
        if "shared object file" in message and missing and not self._has_fatal_miss(file):
            preloaders = [each.preloader for each in missing if each.preloader]
            return f"{preloaders[0]} has to come first" if preloaders else "it may be an optional plugin"
        is_plugin = not any(self._is_module(load.root) for load in loads)
        if is_plugin and "undefined symbol" in message:
            return "the program that loads it may define the symbol"
        if self._symbol_may_come_first(file, result):
            return "another library may have to come first"
        if is_plugin and "static TLS" in message:
            return "it may be meant for LD_PRELOAD"
        is_importable = any(self._import_name(load.root) for load in loads)
        if not is_plugin and not is_importable and re.search("undefined symbol: _?Py", message):
            return "it is for another Python"
        return None


def _skipped_as_too_slow(name: str, result: LoadResult) -> Skipped:
    """Create the notice that a module or file takes too long to load under the emulator, so its result is unknown."""
    reason = f"{name} was not loaded, since {result.error} under the emulator; import it on the target"
    return Skipped(check="import-failed", reason=reason)


def _skipped_for_system_library(library: str) -> Skipped:
    """Create the notice that files were not loaded because this machine lacks a library of the target's system."""
    reason = f"files that need {library}, which the target's system is to supply, were not loaded"
    return Skipped(check="load-failed", reason=reason)


def _error_summary(result: LoadResult, cause: FailureCause | None = None) -> str:
    """Return one line on a failure: the loader's error or else the first exception, after the cause if it is known.

    Later exceptions are usually only the project's advice.
    """
    lines = redacted(result.error or "").splitlines()
    loader_errors = [line for line in lines if "shared object" in line or "undefined symbol" in line]
    line = (loader_errors or lines)[0][:_LONGEST_REASON]
    return f"{cause.text} ({line})" if cause else line
