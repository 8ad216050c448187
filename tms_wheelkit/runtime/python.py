"""The target's own Python: native where the host can run it, else behind a script that starts qemu."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Arch, Glibc, PythonVersion
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import python_set
from tms_wheelkit.runtime.emulator import CPU_VARIABLE, Emulator, provision_emulator
from tms_wheelkit.runtime.host import clean_environment, host_glibc, once_in_a_session, words, write_script
from tms_wheelkit.session import Session

# What manylinux lets a wheel take from the system, beyond glibc.
_SYSTEM_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1", "libexpat.so.1", "libatomic.so.1")
# conda's values put its own headers and an RPATH into every extension. These are a manylinux Python's.
_BUILD_VARIABLES = {
    "CC": "gcc -pthread",
    "CXX": "g++ -pthread",
    "AR": "ar",
    "CFLAGS": "-fno-strict-overflow -Wsign-compare -DNDEBUG -O3 -Wall",
    "CPPFLAGS": "",
    "LDFLAGS": "",
    "LINKCC": "gcc -pthread",
    "LDSHARED": "gcc -pthread -shared",
    "BLDSHARED": "gcc -pthread -shared",
    "LDCXXSHARED": "g++ -pthread -shared",
}


class NoInterpreter(SettingsError):
    """The channel has yet to get this Python for this architecture."""


@dataclass(frozen=True)
class TargetPython:
    arch: Arch
    version: PythonVersion
    root: Path
    system: Path | None  # what the emulator shows as /lib64; None for a native Python
    glibc: Glibc  # the one that it runs on
    cpu: str | None = None  # for the emulator, in place of its usual one

    @property
    def executable(self) -> Path:
        return self.root / "bin" / f"python{self.version}"

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """A whole environment to run this Python in. The loader's variables in `extra` reach it alone."""
        environment = clean_environment() | dict(extra or {})
        if self.system:
            environment["QEMU_LD_PREFIX"] = str(self.system)
            if self.cpu:
                environment[CPU_VARIABLE] = self.cpu
            # qemu splits this list at commas; the loader takes a colon in their place.
            guest = [
                f"{name}={environment.pop(name).replace(',', ':')}"
                for name in list(environment)
                if name.startswith("LD_")
            ]
            if guest:
                environment["QEMU_SET_ENV"] = ",".join(guest)
        return environment


@once_in_a_session
def provision_python(
    arch: Arch, python: PythonVersion, session: Session, glibc: tuple[int, int] | None = None
) -> TargetPython:
    """An emulated Python runs on glibc 2.28, or one that is at least `glibc`; a native one, on the host's."""
    root, emulator = _provision_interpreter(arch, python, session), provision_emulator(arch, session)
    system = root / "system" if emulator else None
    if (newer := provision_emulator(arch, session, glibc)) and newer != emulator:
        system = cache.part(
            "toolchain", f"system-{arch}", (root, newer), lambda to: _link_system(to, newer, root)
        )
    return TargetPython(arch, python, root, system, newer.glibc if newer else host_glibc())


def check_interpreter(arch: Arch, python: PythonVersion, session: Session) -> None:
    """Only the channel can tell whether one that the lock lacks is to be had."""
    if not python_set(arch, python).pinned():
        _provision_interpreter(arch, python, session)


@once_in_a_session
def _provision_interpreter(arch: Arch, python: PythonVersion, session: Session) -> Path:
    packages = python_set(arch, python)
    emulator = provision_emulator(arch, session)

    def fill(folder: Path) -> None:
        progress.step(f"Setting up Python {python} for {arch}")
        try:
            conda.install(packages, folder, session)
        except conda.NotOnChannel:
            raise NoInterpreter(
                f"conda-forge has no Python {python} for {arch}",
                fix="name another --python, or use --backend container, which then cannot load or test the wheel",
            ) from None
        for data in folder.glob(f"lib/python{python}/_sysconfigdata*.py"):
            # Replaced, not appended to: the file may be a hard link.
            text = data.read_text("utf-8")
            data.unlink()
            data.write_text(f"{text}\nbuild_time_vars.update({_BUILD_VARIABLES!r})\n", "utf-8")
        # These are out of date, so Python would write them anew, which would pass for damage.
        for stale in list(folder.rglob("*.pyc")):
            stale.unlink()
        if emulator:
            _link_system(folder / "system", emulator, folder)
            _put_behind_emulator(folder, python, emulator)

    inputs = (cache.hash_of_code("runtime/python.py"), conda.identity(packages), emulator)
    return cache.part("toolchain", f"python-{python}-{arch}", inputs, fill)


def _link_system(folder: Path, emulator: Emulator, python_root: Path) -> None:
    """Libraries only: qemu would show a full sysroot's /usr/bin and /usr/include in place of the host's."""
    libraries = folder / "lib64"
    libraries.mkdir(parents=True)
    (folder / "lib").symlink_to("lib64")
    found = [
        *emulator.glibc_folder.glob("*.so*"),
        *(python_root / "lib" / name for name in _SYSTEM_LIBRARIES),
    ]
    for name, library in {library.name: library for library in found if library.exists()}.items():
        (libraries / name).symlink_to(library)


def _put_behind_emulator(root: Path, python: PythonVersion, emulator: Emulator) -> None:
    """With `-0`, Python takes the script for itself, so sys.executable, venvs and #! lines all work."""
    executable = root / "bin" / f"python{python}"
    binary = executable.with_name("python.elf")
    executable.resolve().rename(binary)
    for name in {executable.name, f"python{python.release}"}:
        write_script(
            executable.with_name(name),
            f'[ -n "$QEMU_LD_PREFIX" ] || QEMU_LD_PREFIX={words(root / "system")}',
            f'exec {emulator.shell_command} -L "$QEMU_LD_PREFIX" -0 "$0" {words(binary)} "$@"',
        )
