"""qemu in user mode, which runs another architecture's programs with no root and no binfmt entry."""

from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit.platforms import Arch, Glibc, host_arch
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.conda import GLIBC_VERSIONS, QEMU, emulator_set
from tms_wheelkit.runtime.host import once_in_a_session, require_linux, words
from tms_wheelkit.session import Session

# A plain server core, without SVE. It is also a quarter faster to emulate than one with every feature.
_CPUS: dict[Arch, str] = {"aarch64": "neoverse-n1", "x86_64": "max"}
CPU_VARIABLE = "QEMU_CPU"


@dataclass(frozen=True)
class Emulator:
    arch: Arch
    root: Path
    glibc: Glibc

    @property
    def program(self) -> Path:
        return self.root / "bin" / QEMU[self.arch][1]

    @property
    def command(self) -> tuple[str | Path, ...]:
        return self.command_for(None)

    def command_for(self, cpu: str | None) -> tuple[str | Path, ...]:
        return (self.program, "-cpu", cpu or _CPUS[self.arch])

    @property
    def shell_command(self) -> str:
        """For a script, whose caller may name another CPU."""
        return f'{words(self.program)} -cpu "${{{CPU_VARIABLE}:-{_CPUS[self.arch]}}}"'

    @property
    def glibc_folder(self) -> Path:
        return self.root / f"{self.arch}-conda-linux-gnu" / "sysroot" / "lib64"


def provision_emulator(arch: Arch, session: Session, glibc: tuple[int, int] | None = None) -> Emulator | None:
    """qemu with the oldest glibc that is at least `glibc`, or None where the host runs `arch` natively."""
    require_linux()
    if arch == host_arch():
        return None
    version = next((known for known in GLIBC_VERSIONS if known >= (glibc or known)), GLIBC_VERSIONS[-1])
    return Emulator(arch, _provision_root(arch, version, session), version)


@once_in_a_session
def _provision_root(arch: Arch, glibc: Glibc, session: Session) -> Path:
    return conda.prefix(f"emulator-{arch}", emulator_set(host_arch(), arch, glibc), session)
