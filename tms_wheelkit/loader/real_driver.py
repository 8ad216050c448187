"""The NVIDIA driver that installed files are loaded with: a stand-in, or for tests the machine's own."""

import os
from collections.abc import Iterator
from pathlib import Path

from tms_wheelkit.cuda import catalogue
from tms_wheelkit.elf.dynamic import Dynamic
from tms_wheelkit.elf.image import MAGIC, PT_DYNAMIC, Image, MalformedError
from tms_wheelkit.elf.read import read_elf
from tms_wheelkit.elf.source import FileSource

DRIVER = "libcuda.so.1"


def driver_imports(environment: Path) -> dict[str, set[str]]:
    """The driver's libraries that files below `environment` link, each with the functions that they call."""
    wanted: dict[str, set[str]] = {}
    for path in _possible_binaries(environment):
        if (drivers := _drivers_needed(path)) and (elf := read_elf(path)) and elf.symbols:
            for soname in drivers:
                prefix = "nvml" if soname.startswith("libnvidia-ml") else "cu"
                names = (symbol.name for symbol in elf.symbols.imports)
                # cuInit is the driver's; cudaMalloc and cublasCreate are not, and must not be masked.
                wanted.setdefault(soname, set()).update(
                    name
                    for name in names
                    if name.startswith(prefix) and name.removeprefix(prefix)[:1].isupper()
                )
    return wanted


def driver_folders_on_path() -> list[str]:
    """Some GPU containers have the driver only on LD_LIBRARY_PATH."""
    folders = (
        Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry.startswith("/")
    )
    return [str(folder) for folder in folders if folder.name != "stubs" and (folder / DRIVER).is_file()]


def _possible_binaries(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        paths = (Path(parent, name) for name in names if ".so" in name or "." not in name)
        yield from (path for path in paths if not path.is_symlink())


def _drivers_needed(path: Path) -> list[str]:
    """Reads DT_NEEDED alone: all the facts of torch's and NVIDIA's libraries would take seconds."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return []
        try:
            image = Image(FileSource(file))
            table = image.find(PT_DYNAMIC)
            needed = Dynamic(image, table.segment.address).needed() if table else ()
        except MalformedError:
            return []
    return [name for name in needed if catalogue.is_driver(name)]
