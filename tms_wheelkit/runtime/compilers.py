"""Compilers that run at native speed and make manylinux_2_28 code, and a way to run that code."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.platforms import LOADERS, Arch, host_arch
from tms_wheelkit.runtime import conda, old_runtime
from tms_wheelkit.runtime.conda import package_set
from tms_wheelkit.runtime.emulator import Emulator, provision_emulator
from tms_wheelkit.runtime.host import once_in_a_session, words, write_launcher, write_script
from tms_wheelkit.session import Session

DRIVERS = {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++", "cpp": "cpp"}
_BUNDLED_RUNTIMES = ("libgomp.so.1", "libatomic.so.1", "libquadmath.so.0")


@dataclass(frozen=True)
class Compilers:
    arch: Arch
    root: Path

    @property
    def triple(self) -> str:
        return f"{self.arch}-conda-linux-gnu"

    @property
    def tools(self) -> Path:
        """gcc, g++ and binutils by their plain names."""
        return self.root / "wheelkit" / "bin"

    @property
    def cc(self) -> Path:
        return self.tools / "gcc"

    @property
    def cxx(self) -> Path:
        return self.tools / "g++"

    @property
    def ld(self) -> Path:
        return self.tools / "ld"

    @property
    def readelf(self) -> Path:
        return self.tools / "readelf"

    @property
    def sysroot(self) -> Path:
        return self.root / self.triple / "sysroot"

    @property
    def loader(self) -> Path:
        return self.sysroot / "lib64" / LOADERS[self.arch]

    @property
    def gcc_version(self) -> str:
        return _gcc_folder(self).name

    @property
    def library_dirs(self) -> tuple[Path, ...]:
        """The compiler's run-time libraries that manylinux does not promise, for repair to copy in."""
        return (self.root / "wheelkit" / "runtime",)

    @property
    def run_prefix(self) -> tuple[str, ...]:
        """Runs a target program on the sysroot's glibc and libstdc++, and a script as it is."""
        return (str(self.root / "wheelkit" / "run"),)


@once_in_a_session
def provision_compilers(arch: Arch, session: Session) -> Compilers:
    packages = package_set("compilers", host_arch(), arch)
    old_packages = package_set(f"old-libstdcxx-{arch}", host_arch(), arch)
    emulator = provision_emulator(arch, session)

    def fill(folder: Path) -> None:
        progress.step(f"Setting up the compilers for {arch}")
        compilers = Compilers(arch, folder)
        conda.install(packages, folder, session)
        old_library = compilers.sysroot / "lib64" / "libstdc++.so.6"
        with cache.scratch("libstdcxx") as old:
            conda.install(old_packages, old, session)
            shutil.copy(next(old.rglob(old_library.name)), old_library)
        _write_tools(compilers)
        _collect_runtimes(compilers)
        old_runtime.write_link_folder(_link_folder(compilers), old_library, compilers.tools)
        _write_runner(compilers, emulator)

    inputs = (
        cache.hash_of_code("runtime/compilers.py", "runtime/old_runtime.py"),
        conda.identity(packages),
        conda.identity(old_packages),
        str(emulator and emulator.program),
    )
    return Compilers(arch, cache.part("toolchain", f"compilers-{arch}", inputs, fill))


def _link_folder(compilers: Compilers) -> Path:
    return compilers.root / "wheelkit" / "link"


def _gcc_folder(compilers: Compilers) -> Path:
    return next(compilers.root.glob(f"lib/gcc/{compilers.triple}/*/crtbegin.o")).parent


def _write_tools(compilers: Compilers) -> None:
    real = compilers.root / "bin"
    compilers.tools.mkdir(parents=True)
    for program in real.glob(f"{compilers.triple}-*"):
        name = program.name.removeprefix(f"{compilers.triple}-")
        if name.startswith("gcc-"):  # these find their plugin by the name that they are run under
            write_launcher(compilers.tools / name, program)
        else:
            (compilers.tools / name).symlink_to(program)
    # conda's specs put an RPATH into the toolchain on everything that is linked.
    (_gcc_folder(compilers) / "specs").unlink(missing_ok=True)
    specs = compilers.root / "wheelkit" / "link.specs"
    specs.write_text(f"*link:\n+ %{{!r:--exclude-libs {':'.join(old_runtime.HIDDEN_ARCHIVES)}}}\n")
    for name, driver in DRIVERS.items():
        program = real / f"{compilers.triple}-{driver}"
        write_launcher(compilers.tools / name, program, f"-specs={specs}", f"-L{_link_folder(compilers)}")


def _collect_runtimes(compilers: Compilers) -> None:
    def find(soname: str) -> Path | None:
        places = (_gcc_folder(compilers), compilers.root / compilers.triple / "lib", compilers.root / "lib")
        return next((place / soname for place in places if (place / soname).exists()), None)

    (runtime,) = compilers.library_dirs
    runtime.mkdir()
    for library in filter(None, map(find, _BUNDLED_RUNTIMES)):
        shutil.copy(library, runtime)
    if unwinder := find("libgcc_s.so.1"):
        shutil.copy(unwinder, compilers.sysroot / "lib64")


def _write_runner(compilers: Compilers, emulator: Emulator | None) -> None:
    own = ":".join(map(str, (*compilers.library_dirs, compilers.sysroot / "lib64")))
    search = f'"${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}"{words(own)}'
    qemu = f"{emulator.shell_command} -L {words(compilers.sysroot)}" if emulator else ""
    write_script(
        Path(compilers.run_prefix[0]),
        """[ "$(head -c 2 "$1")" = '#!' ] && exec "$@\"""",
        # Given a link, ld.so would take the link's folder for $ORIGIN, which the kernel does not.
        '[ -L "$1" ] && program=$(readlink -f "$1") && shift && set -- "$program" "$@"',
        # ld.so cannot start a static program.
        f'case $(LC_ALL=C {words(compilers.readelf)} -lW "$1" 2>/dev/null) in',
        "    *' INTERP '*) ;;",
        f"""    *' LOAD '*) exec {qemu} "$@" ;;""",
        "esac",
        f'exec {qemu} {words(compilers.loader)} --inhibit-cache --library-path {search} "$@"',
    )
