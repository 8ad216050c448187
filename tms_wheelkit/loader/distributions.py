"""The libraries that a Linux distribution supplies, and whether this machine has one."""

import gzip
import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

from tms_wheelkit import process
from tms_wheelkit.cuda import catalogue
from tms_wheelkit.cuda.torch import is_torch_library
from tms_wheelkit.files import DATA

_CACHED_64_BIT = re.compile(r"^\t(\S+) \([^)]*64[^)]*\) => ", re.MULTILINE)


@cache
def _table() -> dict[str, dict[str, str]]:
    table: dict[str, dict[str, str]] = json.loads(
        gzip.decompress((DATA / "system_packages.json.gz").read_bytes())
    )
    return table


def system_package(soname: str) -> str | None:
    """Return the Debian and Ubuntu package of a library."""
    return None if _belongs_to_pip(soname) else _table()["libraries"].get(soname)


def package_of_any_version(soname: str) -> str | None:
    """Return a package that brings whichever version of the library the distribution has."""
    if _belongs_to_pip(soname):
        return None
    return _table()["any_version"].get(soname.partition(".so")[0] + ".so") or system_package(soname)


def _belongs_to_pip(soname: str) -> bool:
    """Debian has some of these too, but not the builds that a wheel needs."""
    return catalogue.is_nvidia(soname) or is_torch_library(soname) or soname.startswith("libpython")


def libraries_on_this_machine() -> frozenset[str] | None:
    """Return the names that the loader finds in its cache or on LD_LIBRARY_PATH, or None if it cannot be asked."""
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin")
    names = _CACHED_64_BIT.findall(process.capture([ldconfig, "-p"]).stdout) if ldconfig else []
    if not names:
        return None
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        names += [path.name for path in Path(folder).glob("*.so*")]
    return frozenset(names)
