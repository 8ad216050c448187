"""Install wheels in a fresh environment, and load their files with the target's real ld.so and Python.

This runs the wheels' code.
"""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tms_wheelkit import cache, process
from tms_wheelkit.cuda.torch import TORCH
from tms_wheelkit.files import clone_tree, link_or_copy
from tms_wheelkit.index.contents import parse_requirement, read_metadata
from tms_wheelkit.index.model import IndexFile, Platform, RequirementProblem, Resolution
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import marker_applies
from tms_wheelkit.platforms import LOADERS, Glibc, promised_glibc
from tms_wheelkit.runtime import driver_stubs, installer
from tms_wheelkit.runtime.conda import GLIBC_VERSIONS
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.emulator import provision_emulator
from tms_wheelkit.runtime.machine import SimulatedMachine, large_pages_library, old_cxx_runtime
from tms_wheelkit.runtime.on_demand import OnDemandRequirements
from tms_wheelkit.runtime.probe import (
    NO,
    RESTART,
    YES,
    Answer,
    LoadResult,
    ProbePlan,
    describe_exit,
    run_probe,
)
from tms_wheelkit.runtime.python import TargetPython, provision_python
from tms_wheelkit.runtime.venv import Venv, create_venv
from tms_wheelkit.session import Session
from tms_wheelkit.settings.values import non_baseline_cpu
from tms_wheelkit.wheel.names import installed_path

LOAD_TIMEOUT_SECONDS = 120.0
# A line of `ld.so --list`: a library's name, and its path or "not found".
_LISTED_LIBRARY = re.compile(r"^\t(\S+) => (.+?)(?: \(0x[0-9a-f]+\))?$", re.MULTILINE)
# ld.so refuses to start a program that lacks a symbol version. With --list it only prints this, and succeeds.
_LACKS_VERSION = re.compile(r"^.+?: (.+: version `.+' not found .*)$", re.MULTILINE)
# The probe gets only these variables, which this module sets. A user's machine would not have the caller's others.
_PROBE_VARIABLES = re.compile(r"LD_\w+|QEMU_\w+")
# The names of libraries that a wheel may have opened. It leaves out Python's modules and glibc's NSS plugins.
_OPENED_BY_A_WHEEL = re.compile(r"lib(?!nss_)")

# Runs a load's steps in a process that has imported torch already, or returns None. See head_start.py.
# Its arguments are the steps, the machine, and the files that the load has mapped so far.
TakeOver = Callable[[Sequence[str], SimulatedMachine, Sequence[str]], list[LoadResult] | None]


def _any_library(name: str) -> bool:
    """Return True. As `is_system`, this lets a wheel use every library of this machine."""
    return True


@dataclass
class Installation:
    """A fresh environment that holds one wheel and its requirements, or a whole set of packages."""

    venv: Venv
    jobs: int
    requirements: OnDemandRequirements
    not_installed: tuple[RequirementProblem, ...] = ()  # requirements with no real wheel for the target
    # The newest glibc that the tag of the wheel or of a requirement names.
    promised_glibc: Glibc | None = None
    is_system: Callable[[str], bool] = _any_library  # whether users' machines have a library of this name
    take_over: TakeOver | None = None
    stubs: Path | None = None  # the directory with the stubs of the NVIDIA driver
    _needed_cache: dict[Path, list[str]] = field(default_factory=dict)

    @property
    def target(self) -> TargetPython:
        return self.venv.target

    @property
    def site_packages(self) -> Path:
        return self.venv.site_packages

    def add(self, projects: Iterable[str]) -> bool:
        """Install those of these requirements that are not yet installed. Return whether there were any."""
        added = self.requirements.install(projects)
        if added:
            self.update_stubs()
        return added

    def update_stubs(self) -> None:
        """Make stubs for all the driver's functions that the installed files call."""
        functions = driver_stubs.driver_imports(self.venv.root)
        self.stubs = (
            driver_stubs.driver_stubs(self.target.arch, functions, self.venv.session) if functions else None
        )

    def path_of(self, installed_path: str | Path) -> str:
        """Return the absolute path of a file, given its path from site-packages."""
        return os.path.normpath(self.site_packages / installed_path)

    def run_steps(self, steps: Sequence[str], machine: SimulatedMachine) -> list[LoadResult]:
        """Import each dotted name and dlopen each absolute path of `steps`, in one fresh process.

        A step has no result if the process died before it, or if a package that contains it had failed.
        """
        taken_over: list[LoadResult] = []

        def answer(kind: str, name: str) -> Answer:
            """Answer a request of `load_probe.py` for a library, module or package, as `self.answer` does.

            If it is about to import torch, first try to run its imports in a process that already has torch.
            """
            if kind == "torch" and self.take_over:
                mapped = [path for path in name.split("\0") if path]
                taken_over.extend(self.take_over(steps, machine, mapped) or ())
            if taken_over:
                return RESTART  # which ends the probe; it is not started again
            return self.answer(kind, name)

        while True:  # the probe starts again each time that installing a requirement calls for it
            results = self.probe(steps, machine, answer) or taken_over
            if results:
                return [self._complete_result(result) for result in results]

    def find_host_dependency(self, path: str, result: LoadResult) -> str | None:
        """Return a library that a loaded file needs, and found only because this machine or its Python has it."""
        by_name: dict[str, Path] = {}
        for mapped in result.mapped:
            if mapped.name not in by_name or self._is_installed_file(mapped):
                by_name[mapped.name] = mapped
        queue = [Path(path)]
        for file in queue:
            for name in self._needed_by(file):
                library = by_name.pop(name, None)
                if not library:
                    continue
                if self._is_installed_file(library):
                    queue.append(library)
                elif not self.is_system(name):
                    return name
        return None

    def opened_host_libraries(self, result: LoadResult) -> list[str]:
        """Return the libraries of this machine or its Python that C code opened: those that no loaded file links."""
        names = {
            name
            for name in result.loaded_from_host
            if _OPENED_BY_A_WHEEL.match(name) and not self.is_system(name)
        }
        if names:
            for file in filter(Path.is_file, result.mapped):
                names.difference_update(self._needed_by(file))
        return sorted(names)

    def _needed_by(self, file: Path) -> list[str]:
        """Return the file names of the libraries that a file links."""
        if file not in self._needed_cache:
            self._needed_cache[file] = list(map(os.path.basename, driver_stubs.needed_by(file)))
        return self._needed_cache[file]

    def load_program(self, installed_path: str) -> LoadResult:
        """Have ld.so find an executable's libraries, as ldd does. The program is not started."""
        program = self.path_of(installed_path)
        listing = process.capture([*self._loader_command(), "--list", program], env=self._variables({}))
        locations = dict(_LISTED_LIBRARY.findall(listing.stdout))
        faults = [
            f"{name}: cannot open shared object file"
            for name, location in locations.items()
            if location == "not found"
        ]
        faults += _LACKS_VERSION.findall(listing.stderr)
        error = None
        if listing.returncode:
            error = describe_exit(listing.returncode, listing.stderr)
        elif faults:
            error = faults[0]
        paths = [Path(os.path.normpath(location)) for location in locations.values() if "/" in location]
        loaded = {path.name: path for path in paths}
        result = LoadResult(program, error, output=listing.stderr, mapped=paths, loaded=loaded)
        return self._complete_result(result)

    def _loader_command(self) -> list[str | Path]:
        """Return the command that runs the target's ld.so, under the emulator if needed."""
        system = self.target.system
        name = LOADERS[self.target.arch]
        candidates = (Path(system or "/", folder, name) for folder in ("lib64", "lib"))
        loader = next(filter(Path.exists, candidates), Path(name))
        emulator = provision_emulator(self.target.arch, self.venv.session)
        if emulator and system:
            return [*emulator.command(), "-L", system, loader]
        return [loader]

    def run_shell_command(
        self, shell_command: str, log: Path, *, env: Mapping[str, str] | None = None
    ) -> int:
        """Run a shell command with the environment's `python` and `pip`, and return its exit status.

        It gets this machine's NVIDIA driver if there is one, and the stubs otherwise.
        """
        sources = self.venv.session.index.sources
        installer.write_pip(self.venv.bin, self.venv.python, sources)
        extra = installer.uv_index_variables(sources)
        extra.update(env or {})
        variables = self._variables(extra, self._real_driver_folders)
        variables["PATH"] = f"{self.venv.bin}:{variables.get('PATH', os.defpath)}"
        variables["VIRTUAL_ENV"] = str(self.venv.root)
        return process.stream(
            ["/bin/sh", "-c", shell_command], log, env=variables, cwd=self._new_empty_folder()
        )

    def probe(
        self, steps: Sequence[str], machine: SimulatedMachine, answer: Callable[[str, str], Answer]
    ) -> list[LoadResult] | None:
        """Run `load_probe.py` once, simulating `machine`. Return None if `answer` told it to restart."""
        arch = self.target.arch
        session = self.venv.session
        python: process.Command = [self.venv.python]
        if machine.cpu and self.target.system:
            emulator = provision_emulator(arch, session)
            if emulator:
                # As the script that python.py puts in Python's place does, but with another CPU.
                binary = self.target.executable.with_name("python.elf")
                python = [*emulator.command(machine.cpu), "-L", self.target.system, "-0", *python, binary]
        extra = {}
        if machine.large_pages:
            # The library goes by its bare name, since LD_PRELOAD cannot hold a path with a space.
            library = large_pages_library(arch, session)
            extra = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
        plan = ProbePlan(
            steps=steps,
            timeout=LOAD_TIMEOUT_SECONDS,
            # An import that compiles code can take many minutes under the emulator. It is stopped before the
            # timeout, so that it is not taken for one that hangs.
            cpu_limit=LOAD_TIMEOUT_SECONDS / 3 if self.target.system else 0,
            cxx_runtime=old_cxx_runtime(arch, session) if machine.old_cxx_runtime else None,
            root=self.venv.root.parent,
        )
        variables = {
            name: value for name, value in self._variables(extra).items() if _PROBE_VARIABLES.fullmatch(name)
        }
        return run_probe(python, plan, variables, self._new_empty_folder(), answer)

    def answer(self, kind: str, name: str) -> Answer:
        """Tell `load_probe.py` whether it may have a library, a module or a project, and install what holds it."""
        if not self.can_supply(kind, name):
            return NO
        state_before = self.startup_state()
        if kind == "module":
            self.add(self.requirements.with_module(name))
        elif kind == "project":
            self.add([name])
        return YES if self.startup_state() == state_before else RESTART

    def can_supply(self, kind: str, name: str) -> bool:
        """Return whether a library is on users' machines, or a module or project is in an uninstalled requirement."""
        if kind == "library":
            return self.is_system(Path(name).name)
        if kind == "module":
            return bool(self.requirements.with_module(name))
        return kind == "project" and canonicalize_name(name) in self.requirements.waiting

    def startup_state(self) -> object:
        """Return what a process reads only as it starts: the directory of stub NVIDIA drivers, and the .pth files."""
        return self.stubs, set(self.site_packages.glob("*.pth"))

    def _is_installed_file(self, path: Path) -> bool:
        """Return whether a file is in the environment or is a driver stub, and so is not this machine's."""
        return path.parent == self.stubs or str(path).startswith(self._root_prefixes)

    @cached_property
    def _root_prefixes(self) -> tuple[str, ...]:
        """The environment's directory with a final slash, as given and with symlinks resolved."""
        return f"{self.venv.root}/", f"{self.venv.root.resolve()}/"

    def _complete_result(self, result: LoadResult) -> LoadResult:
        """Return the result, with `loaded_from_host` filled in and its error's paths relative to site-packages."""
        result.loaded_from_host = {
            name: path for name, path in result.loaded.items() if not self._is_installed_file(path)
        }
        if result.error:
            # The environment is gone by the time that anyone reads the message.
            result.error = result.error.replace(f"{self.site_packages}/", "")
        return result

    def _variables(
        self, extra: Mapping[str, str], driver_folders: Sequence[str] | None = None
    ) -> dict[str, str]:
        """Return the variables for a program in the environment. `driver_folders` replace the stubs, unless None."""
        variables = dict(extra)
        search_path = [variables["LD_LIBRARY_PATH"]] if variables.get("LD_LIBRARY_PATH") else []
        if driver_folders is not None:
            search_path += driver_folders
        elif self.stubs:
            search_path.append(str(self.stubs))
        if search_path:
            variables["LD_LIBRARY_PATH"] = ":".join(search_path)
        return self.target.environment(variables)

    @cached_property
    def _real_driver_folders(self) -> list[str] | None:
        """The directories to add to the search path for this machine's NVIDIA driver. None if it cannot be loaded."""
        if self.target.system:  # an emulated program cannot use it
            return None
        folders = driver_stubs.driver_folders_on_path()
        code = f"import ctypes, os; ctypes.CDLL({driver_stubs.LIBCUDA!r}); os._exit(0)"
        result = process.capture([self.venv.python, "-ISc", code], env=self._variables({}, folders))
        return None if result.returncode else folders

    def _new_empty_folder(self) -> Path:
        """Create and return a working directory. It is empty, so nothing in it can be taken for part of the wheel."""
        return Path(tempfile.mkdtemp(prefix="run-", dir=self.venv.root.parent))


@contextmanager
def installed(
    wheel: Path,
    platform: Platform,
    session: Session,
    *,
    extras: Collection[str] = (),
    jobs: int | None = None,
    cpu: str | None = None,
    linked: Collection[str] | None = None,
    is_system: Callable[[str], bool] = _any_library,
) -> Iterator[Installation]:
    """Install a wheel and its requirements in a temporary environment. The wheel must have its real file name.

    If `linked` names the libraries that the wheel links, only the requirements that hold one are installed at first.
    The others are installed when something imports them.
    """
    name, _, _, tags = parse_wheel_filename(wheel.name)
    target, resolution = choose_python_and_requirements(wheel, platform, session, extras)
    with ExitStack() as stack:
        installation = None
        if linked is not None:
            installation = _take_early_installation(
                wheel, _with_cpu(target, cpu, session), resolution, session
            )
        if not installation:
            installation = stack.enter_context(_empty_installation(target, session, jobs=jobs, cpu=cpu))
        requirements = OnDemandRequirements(resolution, installation.venv, own_name=name)
        installation.requirements = requirements
        installation.not_installed = resolution.problems
        installation.is_system = is_system
        wheel_glibc = promised_glibc(tag.platform for tag in tags)
        if wheel_glibc:
            installation.promised_glibc = max([wheel_glibc, *_promised_glibcs(requirements.files)])

        if linked is None:
            requirements.install(requirements.waiting)
        else:
            requirements.install(requirements.with_libraries(linked))
        installation.venv.add_local_wheel(wheel)
        installation.update_stubs()
        yield installation


def early_installations(session: Session) -> dict[object, Callable[[], Installation | None]]:
    """Return this run's registry of the environments that are made during a compile.

    Each key is (architecture, Python, torch version). Each value waits for its environment, and returns it.
    """
    return session.once(early_installations, dict)


def _take_early_installation(
    wheel: Path, target: TargetPython, resolution: Resolution, session: Session
) -> Installation | None:
    """Return an environment that was made during the compile, if it holds only what this wheel's own would."""
    files = [session.index.file_of(distribution) for distribution in resolution.installed]
    torch_version = next((file.version for file in files if file.name == TORCH), None)
    take = early_installations(session).get((target.arch, target.version, torch_version))
    installation = take() if take else None
    if not installation or installation.target != target or not installation.venv.files.issubset(files):
        return None
    with ZipFile(wheel) as archive:
        top_level_names = {installed_path(member).partition("/")[0] for member in archive.namelist()}
    if any((installation.site_packages / name).exists() for name in top_level_names):
        return None
    project, *_ = parse_wheel_filename(wheel.name)
    if project in installation.venv.versions():
        return None
    return installation


@contextmanager
def installed_for_torch(
    requirements: Sequence[Requirement],
    platform: Platform,
    glibc: Glibc | None,
    session: Session,
    cpu: str | None,
) -> Iterator[Installation]:
    """Install torch in a temporary environment. The other `requirements` are installed if it imports them."""
    target, resolution = _choose_python_and_resolve(requirements, platform, session, glibc=glibc)
    with _empty_installation(target, session, jobs=None, cpu=cpu) as installation:
        installation.requirements = OnDemandRequirements(resolution, installation.venv)
        installation.add([TORCH])
        yield installation


@contextmanager
def installed_together(
    resolution: Resolution, platform: Platform, session: Session, *, jobs: int | None, cpu: str | None
) -> Iterator[Installation]:
    """Install a whole set of wheels in a temporary environment, on the oldest glibc that all their tags admit."""
    files = [session.index.file_of(distribution) for distribution in resolution.installed]
    glibc = max(_promised_glibcs(files), default=None)
    target = provision_python(platform.arch, platform.python, session, glibc)
    with _empty_installation(target, session, jobs=jobs, cpu=cpu) as installation:
        installation.venv.add(files)
        installation.update_stubs()
        yield installation


@contextmanager
def installed_as_copy(
    site_packages: Path,
    outside: Iterable[str],
    platform: Platform,
    session: Session,
    *,
    jobs: int | None,
    cpu: str | None,
) -> Iterator[Installation]:
    """Copy a user's environment to a temporary one, so that loading its code cannot change it.

    `outside` are the files to copy from outside site-packages, by their paths from it.
    """
    target = provision_python(platform.arch, platform.python, session, GLIBC_VERSIONS[-1])
    with _empty_installation(target, session, jobs=jobs, cpu=cpu) as installation:
        clone_tree(site_packages, installation.site_packages, private=True)
        for path in outside:
            copy = Path(installation.path_of(path))
            if copy.is_relative_to(installation.venv.root) and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(site_packages / path, copy)
        installation.update_stubs()
        yield installation


@contextmanager
def _empty_installation(
    target: TargetPython, session: Session, *, jobs: int | None, cpu: str | None
) -> Iterator[Installation]:
    """Create a temporary environment with no packages."""
    with cache.scratch("load", is_large=True) as folder:
        venv = create_venv(folder / "env", _with_cpu(target, cpu, session), session)
        yield Installation(venv, jobs or process.usable_cores(), OnDemandRequirements(Resolution(), venv))


def _with_cpu(target: TargetPython, cpu: str | None, session: Session) -> TargetPython:
    """Return the target's Python, set to be emulated on the CPU that --cpu names."""
    name = non_baseline_cpu(cpu, target.arch)
    if not name:
        return target
    return replace(target, cpu=find_cpu(name, session).qemu)


def _promised_glibcs(wheels: Iterable[IndexFile]) -> Iterator[Glibc]:
    """Yield the glibc that each wheel's tags name, for those that name one."""
    for wheel in wheels:
        glibc = promised_glibc(tag.platform for tag in wheel.tags)
        if glibc:
            yield glibc


def choose_python_and_requirements(
    wheel: Path, platform: Platform, session: Session, extras: Collection[str]
) -> tuple[TargetPython, Resolution]:
    """Return the Python that a wheel is loaded with, and its resolved requirements."""
    name, _, _, tags = parse_wheel_filename(wheel.name)
    requirements, all_extras = _read_requirements(wheel, name, platform, extras)
    glibc = promised_glibc(tag.platform for tag in tags)
    return _choose_python_and_resolve(requirements, platform, session, glibc=glibc, extras=all_extras)


def _choose_python_and_resolve(
    requirements: Sequence[Requirement],
    platform: Platform,
    session: Session,
    *,
    glibc: Glibc | None,
    extras: Collection[str] = (),
) -> tuple[TargetPython, Resolution]:
    """Return a Python on `glibc`, or on a newer one if the requirements need that, and their resolution for it."""

    def resolve_for(newest_glibc: Glibc | None) -> Resolution:
        """Resolve the requirements for a system with this glibc."""
        return resolve(session.index, requirements, replace(platform, glibc=newest_glibc), extras=extras)

    target = provision_python(platform.arch, platform.python, session, glibc)
    if len(resolve_for(target.glibc).problems) > len(resolve_for(None).problems):
        # The wheel's users need a newer system than its own tag says, so it is loaded on one.
        target = provision_python(platform.arch, platform.python, session, GLIBC_VERSIONS[-1])
    return target, resolve_for(target.glibc)


def _read_requirements(
    wheel: Path, name: str, platform: Platform, extras: Collection[str]
) -> tuple[list[Requirement], set[str]]:
    """Return a wheel's requirements on other projects, and `extras` with all the wheel's extras that they require."""
    with ZipFile(wheel) as archive:
        lines = read_metadata(archive, wheel.name).requires
    requirements = list(filter(None, map(parse_requirement, lines)))
    on_itself = [requirement for requirement in requirements if canonicalize_name(requirement.name) == name]
    all_extras = set(extras)
    for _ in on_itself:  # no chain of extras is longer than this
        applying = [
            requirement for requirement in on_itself if marker_applies(requirement, platform, all_extras)
        ]
        for requirement in applying:
            all_extras |= requirement.extras
    return [requirement for requirement in requirements if requirement not in on_itself], all_extras
