"""What the machine's libraries, the driver and each CPython define. scripts/list_symbols.py reads that."""

import json
import re
import zlib
from functools import cache
from pathlib import Path

from tms_wheelkit.platforms import PythonVersion

DATA = Path(__file__).parent.parent / "data" / "symbols"
PYTHON_NAME = re.compile(r"_?P[yY]")
LIBC, LIBSTDCXX, LIBGCC = "libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"
LIBCUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# The table has these under libc, since every Python process has them.
_PARTS_OF_LIBC = re.compile(r"ld-linux|linux-vdso|lib(m|dl|rt|util|pthread)\.so")
# A driver may be newer than the headers that were read. No table is kept of the desktop's libraries.
_OWN_PREFIXES = (
    (re.compile(r"libcuda\.so"), re.compile(r"cu[A-Z]")),
    (re.compile(r"libnvidia-ml\.so"), re.compile(r"nvml")),
    (re.compile(r"libGL\.so|lib(X11|Xext|Xrender|ICE|SM)\.so"), re.compile(r"_*(gl|X|x|Ice|Sm|DPMS|uuid)")),
    (re.compile(r"libg(lib|object|thread)-2\.0\.so"), re.compile(r"_*(g_|glib_|pcre|ffi_)")),
)


@cache
def _rows(name: str) -> dict[str, str]:
    rows: dict[str, str] = json.loads(zlib.decompress((DATA / f"{name}.json.gz").read_bytes(), wbits=31))
    return rows


@cache
def _table(name: str) -> dict[str, frozenset[str]]:
    return {key: frozenset(names.split()) for key, names in _rows(name).items()}


def library_defining(symbol: str) -> str | None:
    """The soname of the machine's library, or the driver's, that is known to define a symbol."""
    libraries = _table("libraries")
    first = (LIBC, LIBGCC, *libraries)
    return next((soname for soname in first if symbol in libraries[soname]), None)


def defines(soname: str, symbol: str) -> bool | None:
    """Whether linking one of the machine's libraries brings a symbol. None for a library that is not known."""
    libraries = _table("libraries")
    soname = LIBC if _PARTS_OF_LIBC.match(soname) else soname
    if symbol in libraries.get(soname, ()) or (soname == LIBSTDCXX and symbol in libraries[LIBGCC]):
        return True
    for names, prefix in _OWN_PREFIXES:
        if names.match(soname):
            return bool(prefix.match(symbol))
    return False if soname in libraries else None


@cache
def python_symbols(python: PythonVersion) -> frozenset[str] | None:
    """None for a Python that was not read."""
    names = _rows("pythons").get(str(python))
    return None if names is None else frozenset(names.split())


def is_pythons(symbol: str) -> bool:
    """Whether any CPython defines it."""
    return bool(PYTHON_NAME.match(symbol)) and symbol in _of_any_python()


@cache
def _of_any_python() -> frozenset[str]:
    return frozenset().union(*_table("pythons").values(), *_table("stable-abi").values())


@cache
def stable_since(symbol: str) -> int | None:
    """The minor version that added a symbol to the stable ABI."""
    return next((int(minor) for minor, names in _table("stable-abi").items() if symbol in names), None)
