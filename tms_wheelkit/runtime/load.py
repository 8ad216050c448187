"""Load a wheel's files with the target's real ld.so and Python. This runs the wheel's code."""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tms_wheelkit import cache, process
from tms_wheelkit.files import clone_tree, link_or_copy
from tms_wheelkit.index.contents import parse_requirement, read_metadata
from tms_wheelkit.index.model import Platform, Problem, Resolution
from tms_wheelkit.index.resolve import resolve
from tms_wheelkit.index.selection import applies
from tms_wheelkit.platforms import LOADERS, Glibc, promised_glibc
from tms_wheelkit.runtime import driver, installer
from tms_wheelkit.runtime.conda import GLIBC_VERSIONS
from tms_wheelkit.runtime.cpus import find_cpu
from tms_wheelkit.runtime.emulator import provision_emulator
from tms_wheelkit.runtime.machine import Machine, large_pages_library, old_cxx_runtime
from tms_wheelkit.runtime.on_demand import Requirements
from tms_wheelkit.runtime.probe import Answer, LoadResult, Plan, ending, run_probe
from tms_wheelkit.runtime.python import TargetPython, provision_python
from tms_wheelkit.runtime.venv import Venv, create_venv, files_of
from tms_wheelkit.session import Session
from tms_wheelkit.settings.values import special_cpu

LOAD_TIMEOUT_SECONDS = 120.0
_LISTED = re.compile(r"^\t(\S+) => (.+?)(?: \(0x[0-9a-f]+\))?$", re.MULTILINE)
# ld.so refuses to start a program for this, but with --list it only says so, and succeeds.
_LACKS_VERSION = re.compile(r"^.+?: (.+: version `.+' not found .*)$", re.MULTILINE)
# The loader's and the emulator's, which are ours. The caller's own variables are no part of a user's machine.
_KEPT = re.compile(r"LD_\w+|QEMU_\w+")
# Neither Python's modules, nor glibc's plugins.
_OPENED_BY_A_WHEEL = re.compile(r"lib(?!nss_)")
_NO_VARIABLES: Mapping[str, str] = {}


@dataclass
class Installation:
    """A fresh environment that holds one wheel and its requirements, or a whole set of packages."""

    venv: Venv
    jobs: int
    not_installed: tuple[Problem, ...]  # requirements with no real wheel for the target
    requirements: Requirements
    promised: Glibc | None  # the newest glibc that the tag of the wheel or of a requirement names
    is_system: Callable[[str], bool]  # whether users' machines have a library of this name
    stubs: Path | None = None  # the directory of the driver's stubs
    _needed: dict[Path, list[str]] = field(default_factory=dict)

    @property
    def target(self) -> TargetPython:
        return self.venv.target

    @property
    def site_packages(self) -> Path:
        return self.venv.site_packages

    def add(self, projects: Iterable[str]) -> bool:
        """Install requirements that were left waiting. Return whether there were any."""
        if added := self.requirements.install(projects):
            self.renew_stubs()
        return added

    def renew_stubs(self) -> None:
        wanted = driver.driver_imports(self.venv.root)
        self.stubs = driver.driver_stubs(self.target.arch, wanted, self.venv.session) if wanted else None

    def path_of(self, installed_path: str | Path) -> str:
        return os.path.normpath(self.site_packages / installed_path)

    def attempt(self, steps: Sequence[str], machine: Machine) -> list[LoadResult]:
        """In one fresh process, import each dotted name and dlopen each absolute path.

        A step has no result if the process died before it, or a package around it had failed.
        """
        return self._probe(
            Plan(steps=steps, timeout=LOAD_TIMEOUT_SECONDS, root=self.venv.root.parent), machine
        )

    def borrowed(self, path: str, result: LoadResult) -> str | None:
        """A library that a loaded file needs, and got only because this machine or its Python has it."""
        by_name: dict[str, Path] = {}
        for each in result.mapped:
            if each.name not in by_name or self._is_ours(each):
                by_name[each.name] = each
        queue = [Path(path)]
        for file in queue:
            for name in self._needed_by(file):
                if (found := by_name.pop(name, None)) and self._is_ours(found):
                    queue.append(found)
                elif found and not self.is_system(name):
                    return name
        return None

    def opened_outside(self, result: LoadResult) -> list[str]:
        """The libraries of this machine or its Python that no file links, and so that C code has opened."""
        names = {
            name for name in result.outside if _OPENED_BY_A_WHEEL.match(name) and not self.is_system(name)
        }
        if names:
            for file in filter(Path.is_file, result.mapped):
                names.difference_update(self._needed_by(file))
        return sorted(names)

    def _needed_by(self, file: Path) -> list[str]:
        if file not in self._needed:
            self._needed[file] = [*map(os.path.basename, driver.needed_by(file))]
        return self._needed[file]

    def load_program(self, installed_path: str) -> LoadResult:
        """Have ld.so find an executable's libraries, as ldd does. The program is not started."""
        system = self.target.system
        emulator = provision_emulator(self.target.arch, self.venv.session)
        prefix = [*emulator.command, "-L", system] if emulator and system else []
        loaders = (Path(system or "/", folder, LOADERS[self.target.arch]) for folder in ("lib64", "lib"))
        loader = next(filter(Path.exists, loaders), Path(LOADERS[self.target.arch]))
        program = self.path_of(installed_path)
        done = process.capture([*prefix, loader, "--list", program], env=self._environment({}))
        listed = dict(_LISTED.findall(done.stdout))
        missing = [
            f"{name}: cannot open shared object file" for name, at in listed.items() if at == "not found"
        ]
        missing += _LACKS_VERSION.findall(done.stderr)
        error = ending(done.returncode, done.stderr) if done.returncode else next(iter(missing), None)
        paths = [Path(os.path.normpath(at)) for at in listed.values() if "/" in at]
        loaded = {path.name: path for path in paths}
        return self._finished(LoadResult(program, error, output=done.stderr, mapped=paths, loaded=loaded))

    def run(self, shell_command: str, log: Path, *, env: Mapping[str, str] = _NO_VARIABLES) -> int:
        """Run a shell command with the environment's `python` and `pip`, and this machine's driver if it has one."""
        sources = self.venv.session.index.sources
        installer.write_pip(self.venv.bin, self.venv.python, sources)
        environment = self._environment({**installer.source_variables(sources), **env}, self._real_driver)
        environment["PATH"] = f"{self.venv.bin}:{environment.get('PATH', os.defpath)}"
        environment["VIRTUAL_ENV"] = str(self.venv.root)
        return process.stream(["/bin/sh", "-c", shell_command], log, env=environment, cwd=self._empty())

    def _probe(self, plan: Plan, machine: Machine) -> list[LoadResult]:
        env: dict[str, str] = {}
        arch, session = self.target.arch, self.venv.session
        python: process.Command = [self.venv.python]
        if machine.cpu and self.target.system and (emulator := provision_emulator(arch, session)):
            binary = self.target.executable.with_name("python.elf")
            python = [*emulator.command_for(machine.cpu), "-L", self.target.system, "-0", *python, binary]
        if machine.large_pages:
            # By its bare name, since LD_PRELOAD cannot hold a path with a space.
            library = large_pages_library(arch, session)
            env = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
        if machine.old_cxx_runtime:
            plan = replace(plan, cxx_runtime=old_cxx_runtime(arch, session))
        results = None
        while results is None:
            variables = {
                name: value for name, value in self._environment(env).items() if _KEPT.fullmatch(name)
            }
            results = run_probe(python, plan, variables, self._empty(), self._answer)
        return list(map(self._finished, results))

    def _answer(self, kind: str, name: str) -> Answer:
        if kind == "library":
            return "y" if self.is_system(Path(name).name) else "n"

        def read_at_start() -> object:
            return self.stubs, set(self.site_packages.glob("*.pth"))

        if not (projects := self.requirements.with_module(name) if kind == "module" else [name]):
            return "n"
        before = read_at_start()
        if not self.add(projects):
            return "n"
        return "y" if read_at_start() == before else "r"

    def _is_ours(self, path: Path) -> bool:
        return path.parent == self.stubs or str(path).startswith(self._roots)

    @cached_property
    def _roots(self) -> tuple[str, ...]:
        return f"{self.venv.root}/", f"{self.venv.root.resolve()}/"

    def _finished(self, result: LoadResult) -> LoadResult:
        result.outside = {name: path for name, path in result.loaded.items() if not self._is_ours(path)}
        # The environment is gone by the time that anyone reads the message.
        result.error = result.error and result.error.replace(f"{self.site_packages}/", "")
        return result

    def _environment(
        self, extra: Mapping[str, str], driver_folders: Sequence[str] | None = None
    ) -> dict[str, str]:
        folders = [
            extra.get("LD_LIBRARY_PATH"),
            *([self.stubs] if driver_folders is None else driver_folders),
        ]
        search = ":".join(str(folder) for folder in folders if folder)
        return self.target.environment({**extra, **({"LD_LIBRARY_PATH": search} if search else {})})

    @cached_property
    def _real_driver(self) -> list[str] | None:
        """The folders to add for this machine's driver, or None where the stubs are used."""
        if self.target.system:
            return None
        folders = driver.driver_folders_on_path()
        code = f"import ctypes, os; ctypes.CDLL({driver.DRIVER!r}); os._exit(0)"
        found = process.capture([self.venv.python, "-ISc", code], env=self._environment({}, folders))
        return None if found.returncode else folders

    def _empty(self) -> Path:
        """A working folder in which nothing can pass for part of the wheel."""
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
    private: bool = False,
    linked: Collection[str] | None = None,
    is_system: Callable[[str], bool] = lambda name: True,
) -> Iterator[Installation]:
    """Install `wheel`, which must have its real name, with its requirements. All is removed afterwards.

    Ask for a `private` installation to run the wheel's Python or a user's command in it. Given the names of the
    `linked` libraries, only the requirements that hold one are installed at first, and others when imported.
    """
    name, _, _, tags = parse_wheel_filename(wheel.name)
    promised = promised_glibc(tag.platform for tag in tags)
    target, chosen = choose(wheel, platform, session, extras)
    target = _on_cpu(target, cpu, session)
    with cache.scratch("load") as folder:
        venv = create_venv(folder / "env", target, session, private=private)
        waiting = Requirements(chosen, venv, name)
        promises = [promised_glibc(tag.platform for tag in file.tags) for file in waiting.waiting.values()]
        waiting.install(waiting.waiting if linked is None else waiting.with_libraries(linked))
        venv.add_unpublished(wheel)
        newest = promised and max([promised, *filter(None, promises)])
        site = Installation(venv, jobs or process.usable_cores(), chosen.problems, waiting, newest, is_system)
        site.renew_stubs()
        yield site


@contextmanager
def installed_together(
    chosen: Resolution, platform: Platform, session: Session, *, jobs: int | None, cpu: str | None
) -> Iterator[Installation]:
    """Install a whole set of wheels, on the oldest glibc that all of their tags admit."""
    files = files_of(chosen, session.index)
    promises = [promised_glibc(tag.platform for tag in file.tags) for file in files]
    with _empty_installation(platform, max(filter(None, promises), default=None), session, jobs, cpu) as site:
        site.venv.add(files)
        site.renew_stubs()
        yield site


@contextmanager
def copied(
    site_packages: Path,
    outside: Iterable[str],
    platform: Platform,
    session: Session,
    *,
    jobs: int | None,
    cpu: str | None,
) -> Iterator[Installation]:
    """Copy a user's environment, so that its code cannot change it. `outside` are its files above site-packages."""
    with _empty_installation(platform, GLIBC_VERSIONS[-1], session, jobs, cpu) as site:
        clone_tree(site_packages, site.site_packages, private=True)
        for path in outside:
            copy = Path(site.path_of(path))
            if copy.is_relative_to(site.venv.root) and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(site_packages / path, copy)
        site.renew_stubs()
        yield site


@contextmanager
def _empty_installation(
    platform: Platform, glibc: Glibc | None, session: Session, jobs: int | None, cpu: str | None
) -> Iterator[Installation]:
    target = _on_cpu(provision_python(platform.arch, platform.python, session, glibc), cpu, session)
    with cache.scratch("load") as folder:
        venv = create_venv(folder / "env", target, session, private=True)
        nothing = Requirements(Resolution((), ()), venv, own_name="")
        yield Installation(venv, jobs or process.usable_cores(), (), nothing, None, lambda name: True)


def _on_cpu(target: TargetPython, cpu: str | None, session: Session) -> TargetPython:
    special = special_cpu(cpu, target.arch)
    return replace(target, cpu=find_cpu(special, session).qemu) if special else target


def choose(
    wheel: Path, platform: Platform, session: Session, extras: Collection[str]
) -> tuple[TargetPython, Resolution]:
    """The Python that `installed` uses, and the requirements that it may install."""
    name, _, _, tags = parse_wheel_filename(wheel.name)
    requirements, all_extras = _requirements(wheel, name, platform, extras)

    def chosen_for(glibc: Glibc | None) -> Resolution:
        return resolve(session.index, requirements, replace(platform, glibc=glibc), extras=all_extras)

    promised = promised_glibc(tag.platform for tag in tags)
    target = provision_python(platform.arch, platform.python, session, promised)
    # Its users then need a newer system than its own tag says, so it is loaded on one.
    if len(chosen_for(target.glibc).problems) > len(chosen_for(None).problems):
        target = provision_python(platform.arch, platform.python, session, GLIBC_VERSIONS[-1])
    return target, chosen_for(target.glibc)


def _requirements(
    wheel: Path, name: str, platform: Platform, extras: Collection[str]
) -> tuple[list[Requirement], set[str]]:
    """What the wheel asks of other projects, and the extras in force with those that they name."""
    with ZipFile(wheel) as archive:
        listed = list(filter(None, map(parse_requirement, read_metadata(archive, wheel.name).requires)))
    own = [one for one in listed if canonicalize_name(one.name) == name]
    in_force = set(extras)
    for _ in own:
        in_force.update(*[one.extras for one in own if applies(one, platform, in_force)])
    return [one for one in listed if one not in own], in_force
