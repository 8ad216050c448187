"""Provide the target's own Python. It runs natively, or else through a script that starts qemu."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.errors import SettingsError
from tms_wheelkit.platforms import Arch, Glibc, PythonVersion
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import python_set
from tms_wheelkit.runtime.emulator import CPU_VARIABLE, Emulator, provision_emulator
from tms_wheelkit.runtime.host import (
    clean_environment,
    host_glibc,
    once_per_session,
    shell_quote,
    write_script,
)
from tms_wheelkit.session import Session

# The libraries that manylinux lets a wheel take from the system, other than glibc's.
_SYSTEM_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1", "libz.so.1", "libexpat.so.1", "libatomic.so.1")
# The sysconfig variables of a manylinux Python. conda's would put its own headers and an RPATH into every extension.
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
    """Raised when conda-forge does not yet have this Python for this architecture."""


@dataclass(frozen=True)
class TargetPython:
    """A Python for the target, installed in `root`."""

    arch: Arch
    version: PythonVersion
    root: Path
    system: Path | None  # the directory whose lib64 the emulator shows as /lib64; None for a native Python
    glibc: Glibc  # the glibc that it runs on
    cpu: str | None = None  # the CPU for qemu to emulate, in place of the default one

    @property
    def executable(self) -> Path:
        return self.root / "bin" / f"python{self.version}"

    def environment(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return all the environment variables to run this Python with, including `extra`.

        Under the emulator, the LD_ variables of `extra` reach only the emulated Python, and not qemu itself.
        """
        variables = clean_environment() | dict(extra or {})
        if not self.system:
            return variables
        variables["QEMU_LD_PREFIX"] = str(self.system)
        if self.cpu:
            variables[CPU_VARIABLE] = self.cpu
        for_guest = []
        for name in list(variables):
            if name.startswith("LD_"):
                # qemu splits QEMU_SET_ENV at commas. The loader takes a colon in their place.
                value = variables.pop(name).replace(",", ":")
                for_guest.append(f"{name}={value}")
        if for_guest:
            variables["QEMU_SET_ENV"] = ",".join(for_guest)
        return variables


@once_per_session
def provision_python(
    arch: Arch, python: PythonVersion, session: Session, glibc: tuple[int, int] | None = None
) -> TargetPython:
    """Return a Python for the target, and install it in the cache first if needed.

    A native Python runs on the host's glibc. An emulated one runs on 2.28, or on a newer one if `glibc` is newer.
    """
    root = _install_interpreter(arch, python, session)
    default_emulator = provision_emulator(arch, session)
    emulator = provision_emulator(arch, session, glibc)
    if not emulator:
        return TargetPython(arch, python, root, system=None, glibc=host_glibc())
    system = root / "system"
    if emulator != default_emulator:
        fill = partial(_link_system_libraries, emulator=emulator, python_root=root)
        system = cache.part("toolchain", f"system-{arch}", (root, emulator), fill)
    return TargetPython(arch, python, root, system=system, glibc=emulator.glibc)


def check_interpreter(arch: Arch, python: PythonVersion, session: Session) -> None:
    """Raise NoInterpreter if a Python is not available. For one that is not locked, this takes installing it."""
    if not python_set(arch, python).locked_archives():
        _install_interpreter(arch, python, session)


@once_per_session
def _install_interpreter(arch: Arch, python: PythonVersion, session: Session) -> Path:
    """Return the directory in the cache with conda-forge's Python, adjusted to build as a manylinux Python does."""
    packages = python_set(arch, python)
    emulator = provision_emulator(arch, session)

    def fill(folder: Path) -> None:
        """Install Python, override its sysconfig variables, and wrap it in qemu if it is not native."""
        progress.step(f"Setting up Python {python} for {arch}")
        try:
            conda.install(packages, folder, session)
        except conda.NotOnChannel:
            raise NoInterpreter(
                f"conda-forge has no Python {python} for {arch}",
                fix="name another --python, or use --backend container, which then cannot load or test the wheel",
            ) from None
        for sysconfig_data in folder.glob(f"lib/python{python}/_sysconfigdata*.py"):
            # Replace the file rather than append to it, since it may be a hard link.
            text = sysconfig_data.read_text("utf-8")
            sysconfig_data.unlink()
            sysconfig_data.write_text(f"{text}\nbuild_time_vars.update({_BUILD_VARIABLES!r})\n", "utf-8")
        # The bytecode is out of date. Python would rewrite it, and the cache would take that for damage.
        for stale in list(folder.rglob("*.pyc")):
            stale.unlink()
        if emulator:
            _link_system_libraries(folder / "system", emulator, folder)
            _wrap_in_emulator(folder, python, emulator)

    inputs = (cache.hash_of_code("runtime/python.py"), conda.identity(packages), emulator)
    return cache.part("toolchain", f"python-{python}-{arch}", inputs, fill)


def _link_system_libraries(folder: Path, emulator: Emulator, python_root: Path) -> None:
    """Fill a directory for qemu's -L with links to glibc and the other libraries that manylinux promises.

    A full sysroot would not do: qemu would show its /usr/bin and /usr/include in place of the host's.
    """
    lib64 = folder / "lib64"
    lib64.mkdir(parents=True)
    (folder / "lib").symlink_to("lib64")
    libraries = list(emulator.glibc_folder.glob("*.so*"))
    libraries += [python_root / "lib" / name for name in _SYSTEM_LIBRARIES]
    by_name = {library.name: library for library in libraries if library.exists()}
    for name, library in by_name.items():
        (lib64 / name).symlink_to(library)


def _wrap_in_emulator(root: Path, python: PythonVersion, emulator: Emulator) -> None:
    """Move the Python executable to python.elf, and put scripts that run it under qemu in its place.

    qemu's `-0` makes Python take the script for its own executable, so sys.executable, venvs and #! lines all work.
    """
    executable = root / "bin" / f"python{python}"
    binary = executable.with_name("python.elf")
    executable.resolve().rename(binary)
    for name in {executable.name, f"python{python.release}"}:
        write_script(
            executable.with_name(name),
            f'[ -n "$QEMU_LD_PREFIX" ] || QEMU_LD_PREFIX={shell_quote(root / "system")}',
            f'exec {emulator.shell_command} -L "$QEMU_LD_PREFIX" -0 "$0" {shell_quote(binary)} "$@"',
        )
