"""Write data/symbols/ from the real libraries, Pythons and headers: python scripts/list_symbols.py"""

import gzip
import json
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import abi3info
from elftools.elf.elffile import ELFFile

from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.loader.known_symbols import DATA, PYTHON_NAME
from tms_wheelkit.platforms import ARCHES, PythonVersion, known_pythons
from tms_wheelkit.runtime import conda
from tms_wheelkit.runtime.driver_stubs import link_stub_sources
from tms_wheelkit.session import Session, open_session
from tms_wheelkit.settings.keys import Settings

# Python links these, or else glibc 2.34 and later have them in libc itself.
IN_EVERY_PROCESS = (
    "ld-linux*",
    "lib[cm].so.6",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
)
LATER_IN_LIBC = ("libanl.so.1", "libresolv.so.2", "librt.so.1")  # no Python need link these
OLDEST_MINOR, MERGED_MINOR = 18, 34  # manylinux2014 promises 2.18 on aarch64
OF_GLIBC = ("libanl.so.1", "libmvec.so.1", "libresolv.so.2")
BESIDE_PYTHON = ("libatomic.so.1", "libexpat.so.1", "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1")
WITH_DRIVER_HEADERS = ("nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime", "nvidia-nvml-dev")


@contextmanager
def unpacked(packages: conda.PackageSet, names: str, session: Session) -> Iterator[Path]:
    """Those of the locked packages whose names match."""
    chosen = [
        archive for archive in packages.locked_archives() or () if re.match(rf"({names})-\d", archive.name)
    ]
    assert chosen, f"the lock lacks {packages}"
    with tempfile.TemporaryDirectory() as folder:
        conda.install_archives(chosen, packages.platform, Path(folder), session)
        yield Path(folder)


def exports(folder: Path, *patterns: str) -> set[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.exists())
    return {name for path in paths if (elf := read_elf(path)) and elf.symbols for name in elf.symbols.exports}


def system(session: Session) -> dict[str, set[str]]:
    """Of both architectures, and of the oldest and the newest glibc."""
    found: dict[str, set[str]] = {name: set() for name in ("libc.so.6", *OF_GLIBC, *BESIDE_PYTHON)}
    for arch, host in zip(ARCHES, reversed(ARCHES), strict=True):
        newest = conda.emulator_set(host, arch, conda.GLIBC_VERSIONS[-1])
        for packages in (conda.package_set("compilers", "x86_64", arch), newest):
            if packages.locked_archives():
                with unpacked(packages, r"sysroot_[\w-]+?", session) as folder:
                    found["libc.so.6"] |= exports(folder, *(f"*/sysroot/lib64/{n}" for n in IN_EVERY_PROCESS))
                    for name in OF_GLIBC:
                        found[name] |= exports(folder, f"*/sysroot/lib64/{name}")
        packages = conda.python_set(arch, PythonVersion(12))
        with unpacked(packages, "libexpat|libgcc|libstdcxx|libzlib", session) as folder:
            for name in BESIDE_PYTHON:
                found[name] |= exports(folder, f"lib/{name}")
    return found


def symbol_versions(folder: Path, *patterns: str) -> dict[str, set[int]]:
    """Return the minor number of each GLIBC_2 version under which these libraries define a symbol."""
    found: dict[str, set[int]] = {}
    for path in (path for pattern in patterns for path in folder.glob(f"*/sysroot/lib64/{pattern}")):
        with path.open("rb") as file:
            elf = ELFFile(file)
            definitions = elf.get_section_by_name(".gnu.version_d").iter_versions()
            names = {version["vd_ndx"]: next(own).name for version, own in definitions}
            numbers = struct.iter_unpack("<H", elf.get_section_by_name(".gnu.version").data())
            for symbol, (number,) in zip(
                elf.get_section_by_name(".dynsym").iter_symbols(), numbers, strict=True
            ):
                if version := re.match(r"GLIBC_2\.(\d+)", names.get(number & 0x7FFF, "")):
                    found.setdefault(symbol.name, set()).add(int(version[1]))
    return found


def late_symbols(session: Session) -> dict[str, set[str]]:
    """Return the symbols that a Python process lacks on some glibc since 2.18.

    A key is the minor version from which it has them and, if there was one, the library that had them before.
    """
    since: dict[str, int] = {}
    homes: dict[str, str] = {}
    always = [name for name in IN_EVERY_PROCESS if name not in LATER_IN_LIBC]
    for arch, host in zip(ARCHES, reversed(ARCHES), strict=True):
        with unpacked(conda.package_set("compilers", "x86_64", arch), r"sysroot_[\w-]+?", session) as folder:
            old = symbol_versions(folder, *always)
            for name in LATER_IN_LIBC:
                homes |= dict.fromkeys(symbol_versions(folder, name).keys() - old.keys(), name)
        new = {}
        if (packages := conda.emulator_set(host, arch, conda.GLIBC_VERSIONS[-1])).locked_archives():
            with unpacked(packages, r"sysroot_[\w-]+?", session) as folder:
                new = symbol_versions(folder, *always)
        # A symbol that moved into libc keeps its old versions beside the one of the move.
        later = {name: {n for n in minors if n > conda.GLIBC_VERSIONS[0][1]} for name, minors in new.items()}
        for name, minors in (later | old).items():
            first = min(minors, default=MERGED_MINOR)
            since[name] = min(first, since.get(name, first))
    found: dict[str, set[str]] = {}
    for name, minor in since.items():
        if minor > OLDEST_MINOR and not name.startswith("GLIBC_"):
            found.setdefault(f"{minor} {homes.get(name, '')}".strip(), set()).add(name)
    return found


def driver(session: Session) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for project in WITH_DRIVER_HEADERS:
        wheels = (file for file in session.index.files(project) if file.filename.endswith("_aarch64.whl"))
        newest = session.index.download(max(wheels, key=lambda file: file.version))
        with tempfile.TemporaryDirectory() as folder, ZipFile(newest) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".h")])
            for soname, source in link_stub_sources(next(Path(folder).rglob("include"))).items():
                found.setdefault(soname, set()).update(re.findall(r"\b((?:cu|nvml)\w+)\(", source))
    return found


def pythons(session: Session) -> dict[str, set[str]]:
    """A Python that the toolchain lacks is left out, and verify is then lenient with it."""
    found = {}
    for python in known_pythons():
        if (packages := conda.python_set("x86_64", python)).locked_archives():
            with unpacked(packages, "python", session) as folder:
                names = exports(folder, f"bin/python{python}", f"lib/libpython{python}.so.1.0")
            found[str(python)] = set(filter(PYTHON_NAME.match, names))
    return found


def stable_abi() -> dict[str, set[str]]:
    """By the minor version that added them."""
    found: dict[str, set[str]] = {}
    for table in (abi3info.FUNCTIONS, abi3info.DATAS):
        for symbol, entry in table.items():
            found.setdefault(str(entry.added.minor), set()).add(symbol.name)
    return found


def write(name: str, sets: Mapping[str, set[str]]) -> None:
    assert all(sets.values()), f"nothing was found for {[key for key in sets if not sets[key]]}"
    text = json.dumps({key: " ".join(sorted(names)) for key, names in sets.items()}, sort_keys=True)
    (DATA / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    print(name, {key: len(names) for key, names in sets.items()})


if __name__ == "__main__":
    with open_session(Settings()) as opened:
        write("libraries", system(opened) | driver(opened))
        write("late-in-glibc", late_symbols(opened))
        write("pythons", pythons(opened))
        write("stable-abi", stable_abi())
