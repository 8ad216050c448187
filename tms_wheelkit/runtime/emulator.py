"""Provide qemu in user mode, which runs another architecture's programs with no root and no binfmt entry."""

from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.platforms import Arch, Glibc, host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import GLIBC_VERSIONS, QEMU, emulator_set
from tms_wheelkit.runtime.host import once_per_session, require_linux, shell_quote
from tms_wheelkit.session import Session

# The CPU to emulate by default. For aarch64 it is a plain server core without SVE,
# which is also a quarter faster to emulate than one with every feature.
_DEFAULT_CPUS: dict[Arch, str] = {"aarch64": "neoverse-n1", "x86_64": "max"}
CPU_VARIABLE = "QEMU_CPU"


@dataclass(frozen=True)
class Emulator:
    """qemu for one target architecture, installed in `root` with a glibc for that target."""

    arch: Arch
    root: Path
    glibc: Glibc

    @property
    def program(self) -> Path:
        """The qemu executable."""
        _version, name = QEMU[self.arch]
        return self.root / "bin" / name

    def command(self, cpu: str | None = None) -> tuple[str | Path, ...]:
        """Return the command prefix that runs a program on a CPU, or on the default one."""
        return (self.program, "-cpu", cpu or _DEFAULT_CPUS[self.arch])

    @property
    def shell_command(self) -> str:
        """The command prefix for a shell script. The script's caller may name another CPU in QEMU_CPU."""
        return f'{shell_quote(self.program)} -cpu "${{{CPU_VARIABLE}:-{_DEFAULT_CPUS[self.arch]}}}"'

    @property
    def glibc_folder(self) -> Path:
        """The directory with the target's glibc and ld.so."""
        return self.root / f"{self.arch}-conda-linux-gnu" / "sysroot" / "lib64"


def provision_emulator(arch: Arch, session: Session, glibc: tuple[int, int] | None = None) -> Emulator | None:
    """Return qemu for an architecture, or None if the host runs that architecture natively.

    It comes with the oldest available glibc that is at least `glibc`, or else with the newest.
    """
    require_linux()
    if arch == host_arch():
        return None
    new_enough = [version for version in GLIBC_VERSIONS if not glibc or version >= glibc]
    version = min(new_enough, default=GLIBC_VERSIONS[-1])
    return Emulator(arch, _install_emulator(arch, version, session), version)


@once_per_session
def _install_emulator(arch: Arch, glibc: Glibc, session: Session) -> Path:
    """Return the directory in the cache with qemu and a glibc, and install them first if needed."""
    return conda.cached_prefix(f"emulator-{arch}", emulator_set(host_arch(), arch, glibc), session)
