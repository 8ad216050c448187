"""Which Debian package supplies a library, and which libraries this machine has."""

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
def _package_table() -> dict[str, dict[str, str]]:
    """Return the table of Debian's packages that scripts/list_system_packages.py generates."""
    table: dict[str, dict[str, str]] = json.loads(
        gzip.decompress((DATA / "system_packages.json.gz").read_bytes())
    )
    return table


def system_package(soname: str) -> str | None:
    """Return the Debian and Ubuntu package that has a library. None if none has, or if it must come from pip."""
    return None if _belongs_to_pip(soname) else _package_table()["libraries"].get(soname)


def package_of_any_version(soname: str) -> str | None:
    """Return a Debian package that installs whichever version of the library the distribution has, or None."""
    if _belongs_to_pip(soname):
        return None
    unversioned = soname.partition(".so")[0] + ".so"
    return _package_table()["any_version"].get(unversioned) or system_package(soname)


def _belongs_to_pip(soname: str) -> bool:
    """Return whether a library comes with Python or from pip. Debian's builds of these do not suit a wheel."""
    return catalogue.is_nvidia_library(soname) or is_torch_library(soname) or soname.startswith("libpython")


def libraries_on_this_machine() -> frozenset[str] | None:
    """Return the names that the loader finds in its cache or on LD_LIBRARY_PATH, or None if it cannot be asked."""
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin")
    names = _CACHED_64_BIT.findall(process.capture([ldconfig, "-p"]).stdout) if ldconfig else []
    if not names:
        return None
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        names += [path.name for path in Path(folder).glob("*.so*")]
    return frozenset(names)
