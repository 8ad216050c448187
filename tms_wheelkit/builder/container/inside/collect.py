"""Hand the raw wheel to the host, with the system libraries and the tool versions that repair needs.

This runs in the container, as cibuildwheel's repair command: collect.py WHEEL DESTINATION. It may use only
the standard library of Python 3.10, and the copy of whichprovides that lies beside it.
"""

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from whichprovides import whichprovides  # type: ignore[import-untyped]

# cibuildwheel copies this directory to the host.
OUTPUT_DIR = Path("/output")
# ELF's e_type for a program and for a shared library, in little-endian bytes.
LOADABLE_ELF_TYPES = (b"\2\0", b"\3\0")


def extract_binaries(wheel: Path, folder: Path) -> Iterator[Path]:
    """Extract the wheel's programs and shared libraries into `folder`, and yield their paths."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                header = stream.read(18)
            if header[:4] == b"\x7fELF" and header[16:] in LOADABLE_ELF_TYPES:
                yield Path(archive.extract(member, folder))


def find_dependencies(binary: Path, lib_dirs: list[str]) -> dict[str, Path]:
    """Return the path of each library that a binary loads, by soname.

    The loader also searches `lib_dirs` and LIBRARY_PATH, where only the linker would have looked.
    """
    search_path = list(lib_dirs)
    for name in ("LD_LIBRARY_PATH", "LIBRARY_PATH"):
        if os.environ.get(name):
            search_path.append(os.environ[name])
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(search_path)}
    output = subprocess.run(["ldd", binary], env=environment, capture_output=True, check=False).stdout

    libraries = {}
    for soname, path in re.findall(r"(?m)^\s*([^\s/]+) => (/.*) \(0x[0-9a-f]+\)$", os.fsdecode(output)):
        # As in repair, a library in a --lib-dir wins over the one that the binary's own RPATH finds.
        in_lib_dirs = [Path(folder, soname) for folder in lib_dirs if Path(folder, soname).is_file()]
        libraries[soname] = in_lib_dirs[0] if in_lib_dirs else Path(path)
    return libraries


def find_system_libraries(wheel: Path, lib_dirs: list[str], excluded: list[str]) -> dict[str, Path]:
    """Return the libraries that the wheel loads from the image, by soname.

    This leaves out the wheel's own libraries, those of Python packages, stubs, and the `excluded` patterns.
    """
    dependencies: dict[str, Path] = {}
    with tempfile.TemporaryDirectory() as folder:
        binaries = list(extract_binaries(wheel, Path(folder)))
        for binary in binaries:
            dependencies |= find_dependencies(binary, lib_dirs)

    in_wheel = {binary.name for binary in binaries}
    libraries = {}
    for soname, path in dependencies.items():
        if soname in in_wheel or any(fnmatch.fnmatchcase(soname, pattern) for pattern in excluded):
            continue
        if {"site-packages", "dist-packages", "stubs"}.isdisjoint(path.resolve().parts):
            libraries[soname] = path
    return libraries


def find_in_output(command: list[str], pattern: str) -> str | None:
    """Run a command, and return the pattern's group in its output. Return None if the tool is not installed."""
    if not shutil.which(command[0]):
        return None
    match = re.search(pattern, subprocess.run(command, capture_output=True, text=True).stdout)
    return match[1] if match else None


def main(wheel: str, destination: str) -> None:
    """Write the wheel's libraries and the installed versions to the output directory, and move the wheel."""
    plan = json.loads(Path(__file__).with_name("plan.json").read_text("utf-8"))
    libraries_dir = OUTPUT_DIR / "libraries"
    libraries_dir.mkdir(parents=True, exist_ok=True)
    for soname, path in find_system_libraries(Path(wheel), plan["lib_dirs"], plan["never_collect"]).items():
        sys.stdout.write(f"Collecting {path}\n")
        shutil.copyfile(path, libraries_dir / soname)
        for package in whichprovides(str(path)).values():  # for the SBOM
            (libraries_dir / f"{soname}.purl").write_text(package.purl, "utf-8")

    for name in ("crt1.o", "crtbegin.o"):  # from these the host learns which compilers' names to expect
        start_file = find_in_output(["gcc", f"-print-file-name={name}"], r"^(/.+)")
        if start_file:
            shutil.copyfile(start_file, OUTPUT_DIR / name)

    packages = {package.name: package.version for package in metadata.distributions() if package.name}
    tools = {
        "gcc": find_in_output(["gcc", "-dumpfullversion"], r"([\d.]+)"),
        "nvcc": find_in_output(["nvcc", "--version"], r", V([\d.]+)"),
    }
    (OUTPUT_DIR / "installed.json").write_text(json.dumps({"packages": packages, "tools": tools}), "utf-8")
    # Undo the rename of hooks/pure_wheel.py.
    name = Path(wheel).name.replace("-none-pure.whl", "-none-any.whl")
    shutil.move(wheel, Path(destination, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
