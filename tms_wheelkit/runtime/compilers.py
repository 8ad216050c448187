"""Provide compilers that run at native speed and make manylinux_2_28 code, and a way to run that code."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tms_wheelkit import cache, progress
from tms_wheelkit.platforms import LOADERS, Arch, host_arch
from tms_wheelkit.runtime import conda, old_runtime
from tms_wheelkit.runtime.emulator import Emulator, provision_emulator
from tms_wheelkit.runtime.host import once_per_session, shell_quote, write_launcher, write_script
from tms_wheelkit.session import Session

# Each name that a build may call, with the gcc program that it runs.
GCC_PROGRAMS = {"gcc": "gcc", "cc": "gcc", "g++": "g++", "c++": "g++", "cpp": "cpp"}
# gcc's run-time libraries that manylinux does not promise, so that a wheel must bundle them.
_BUNDLED_RUNTIMES = ("libgomp.so.1", "libatomic.so.1", "libquadmath.so.0")


@dataclass(frozen=True)
class GccToolchain:
    """The paths of the gcc and binutils for one target architecture, which are installed in `root`."""

    arch: Arch
    root: Path

    @property
    def triple(self) -> str:
        return f"{self.arch}-conda-linux-gnu"

    @property
    def tools(self) -> Path:
        """The directory with gcc, g++ and binutils under their plain names."""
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
        """The directory with the target's glibc headers and libraries."""
        return self.root / self.triple / "sysroot"

    @property
    def loader(self) -> Path:
        """The sysroot's ld.so."""
        return self.sysroot / "lib64" / LOADERS[self.arch]

    @property
    def gcc_version(self) -> str:
        return _gcc_folder(self).name

    @property
    def library_dirs(self) -> tuple[Path, ...]:
        """The directories with gcc's run-time libraries that manylinux does not promise, for repair to copy in."""
        return (self.root / "wheelkit" / "runtime",)

    @property
    def run_prefix(self) -> tuple[str, ...]:
        """The command prefix that runs a target program on the sysroot's libraries. A script runs as it is."""
        return (str(self.root / "wheelkit" / "run"),)


@once_per_session
def provision_compilers(arch: Arch, session: Session) -> GccToolchain:
    """Return the compilers for a target architecture, and install them in the cache first if needed."""
    packages = conda.package_set("compilers", host_arch(), arch)
    old_libstdcxx_packages = conda.package_set(f"old-libstdcxx-{arch}", host_arch(), arch)
    emulator = provision_emulator(arch, session)

    def fill(folder: Path) -> None:
        """Install gcc and the old libstdc++, and set them up to build for manylinux."""
        progress.step(f"Setting up the compilers for {arch}")
        compilers = GccToolchain(arch, folder)
        conda.install(packages, folder, session)
        old_libstdcxx = compilers.sysroot / "lib64" / "libstdc++.so.6"
        with cache.scratch("libstdcxx") as scratch:
            conda.install(old_libstdcxx_packages, scratch, session)
            shutil.copy(next(scratch.rglob(old_libstdcxx.name)), old_libstdcxx)
        _write_tools(compilers)
        _copy_runtime_libraries(compilers)
        old_runtime.write_link_folder(_link_folder(compilers), old_libstdcxx, compilers.tools)
        _write_run_script(compilers, emulator)

    inputs = (
        cache.hash_of_code("runtime/compilers.py", "runtime/old_runtime.py"),
        conda.identity(packages),
        conda.identity(old_libstdcxx_packages),
        str(emulator.program if emulator else None),
    )
    return GccToolchain(arch, cache.part("toolchain", f"compilers-{arch}", inputs, fill))


def _link_folder(compilers: GccToolchain) -> Path:
    """Return the directory that comes first on -L, and makes programs link to the old libstdc++."""
    return compilers.root / "wheelkit" / "link"


def _gcc_folder(compilers: GccToolchain) -> Path:
    """Return gcc's own directory, lib/gcc/TRIPLE/VERSION."""
    return next(compilers.root.glob(f"lib/gcc/{compilers.triple}/*/crtbegin.o")).parent


def _write_tools(compilers: GccToolchain) -> None:
    """Fill `compilers.tools` with conda's programs under their plain names, with gcc set up for manylinux."""
    conda_bin = compilers.root / "bin"
    compilers.tools.mkdir(parents=True)
    for program in conda_bin.glob(f"{compilers.triple}-*"):
        name = program.name.removeprefix(f"{compilers.triple}-")
        # gcc-ar and its kin find their plugin by the name that they are run under.
        if name.startswith("gcc-"):
            write_launcher(compilers.tools / name, program)
        else:
            (compilers.tools / name).symlink_to(program)
    # conda's specs file would give everything that is linked an RPATH into the toolchain.
    (_gcc_folder(compilers) / "specs").unlink(missing_ok=True)
    # This one keeps the symbols of the static part of libstdc++ out of a library's exports.
    specs = compilers.root / "wheelkit" / "link.specs"
    hidden_archives = ":".join(old_runtime.HIDDEN_ARCHIVES)
    specs.write_text(f"*link:\n+ %{{!r:--exclude-libs {hidden_archives}}}\n")
    for name, driver in GCC_PROGRAMS.items():
        program = conda_bin / f"{compilers.triple}-{driver}"
        write_launcher(compilers.tools / name, program, f"-specs={specs}", f"-L{_link_folder(compilers)}")


def _copy_runtime_libraries(compilers: GccToolchain) -> None:
    """Copy the run-time libraries that wheels bundle to `library_dirs`, and libgcc_s to the sysroot."""
    (runtime_folder,) = compilers.library_dirs
    runtime_folder.mkdir()
    destinations = dict.fromkeys(_BUNDLED_RUNTIMES, runtime_folder)
    destinations["libgcc_s.so.1"] = compilers.sysroot / "lib64"
    search_path = (_gcc_folder(compilers), compilers.root / compilers.triple / "lib", compilers.root / "lib")
    for soname, destination in destinations.items():
        for folder in search_path:
            if (folder / soname).exists():
                shutil.copy(folder / soname, destination)
                break


def _write_run_script(compilers: GccToolchain, emulator: Emulator | None) -> None:
    """Write the script of `run_prefix`, which starts a program with the sysroot's ld.so, under qemu if needed."""
    toolchain_folders = ":".join(map(str, (*compilers.library_dirs, compilers.sysroot / "lib64")))
    search_path = f'"${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}"{shell_quote(toolchain_folders)}'
    qemu = f"{emulator.shell_command} -L {shell_quote(compilers.sysroot)}" if emulator else ""
    write_script(
        Path(compilers.run_prefix[0]),
        """[ "$(head -c 2 "$1")" = '#!' ] && exec "$@\"""",
        # Resolve a symlink first: ld.so would take the link's directory as $ORIGIN, and the kernel would not.
        '[ -L "$1" ] && program=$(readlink -f "$1") && shift && set -- "$program" "$@"',
        # A static program has no INTERP segment, and ld.so cannot start it.
        f'case $(LC_ALL=C {shell_quote(compilers.readelf)} -lW "$1" 2>/dev/null) in',
        "    *' INTERP '*) ;;",
        f"""    *' LOAD '*) exec {qemu} "$@" ;;""",
        "esac",
        f'exec {qemu} {shell_quote(compilers.loader)} --inhibit-cache --library-path {search_path} "$@"',
    )
