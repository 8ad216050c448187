"""The symbols that the system libraries, the GPU driver and each CPython define.

scripts/list_symbols.py generates the tables.
"""

import gzip
import json
import re
from functools import cache

from tms_wheelkit import files
from tms_wheelkit.platforms import Glibc, PythonVersion

DATA = files.DATA / "symbols"
PYTHON_NAME = re.compile(r"_?P[yY]")
LIBC, LIBSTDCXX, LIBGCC = "libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"
LIBCUDA, NVML = "libcuda.so.1", "libnvidia-ml.so.1"
# The table has these under libc, since every Python process has them.
_PARTS_OF_LIBC = re.compile(r"ld-linux|linux-vdso|lib(m|dl|rt|util|pthread)\.so")
# Every Python process has these loaded, if its glibc still has them as separate libraries.
IN_EVERY_PYTHON = re.compile(r"ld-linux|linux-vdso|lib(c|m|dl|util|pthread)\.so")
# What these system libraries load in turn, and what a library that is not known may well load.
_LINKED_BY = {LIBSTDCXX: (LIBGCC, "libm.so.6"), "librt.so.1": ("libpthread.so.0",)}
_OFTEN_LINKED = re.compile(r"lib(m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z)\.so")
# These libraries are taken to define any symbol with their prefix. A driver may be newer than the headers that
# the table was made from, and there is no table for the desktop's libraries.
_OWN_PREFIXES = (
    (re.compile(r"libcuda\.so"), re.compile(r"cu[A-Z]")),
    (re.compile(r"libnvidia-ml\.so"), re.compile(r"nvml")),
    (re.compile(r"libGL\.so|lib(X11|Xext|Xrender|ICE|SM)\.so"), re.compile(r"_*(gl|X|x|Ice|Sm|DPMS|uuid)")),
    (re.compile(r"libg(lib|object|thread)-2\.0\.so"), re.compile(r"_*(g_|glib_|pcre|ffi_)")),
)


@cache
def _read_table(name: str) -> dict[str, str]:
    """Return a table from the data folder. Each value is a string of symbols with spaces between them."""
    rows: dict[str, str] = json.loads(gzip.decompress((DATA / f"{name}.json.gz").read_bytes()))
    return rows


@cache
def _symbol_sets(name: str) -> dict[str, frozenset[str]]:
    """Return a table from the data folder, with each value as a set of symbols."""
    return {key: frozenset(names.split()) for key, names in _read_table(name).items()}


def library_defining(symbol: str) -> str | None:
    """Return the soname of the system or driver library that is known to define a symbol, or None."""
    libraries = _symbol_sets("libraries")
    in_order = (LIBC, LIBGCC, *libraries)
    return next((soname for soname in in_order if symbol in libraries[soname]), None)


def defines(soname: str, symbol: str) -> bool | None:
    """Return whether linking a system library provides a symbol, or None if the library is not known."""
    libraries = _symbol_sets("libraries")
    if _PARTS_OF_LIBC.match(soname):
        soname = LIBC
    if symbol in libraries.get(soname, ()) or (soname == LIBSTDCXX and symbol in libraries[LIBGCC]):
        return True
    for names, prefix in _OWN_PREFIXES:
        if names.match(soname):
            return bool(prefix.match(symbol))
    return False if soname in libraries else None


@cache
def symbols_missing_in_old_glibc() -> dict[str, tuple[Glibc, str]]:
    """Return the symbols that a Python process lacks on an older glibc.

    Each maps to the first glibc where every process has it, and to the library that had it before, such as
    librt.so.1. That name is empty if the symbol was new.
    """
    late = {}
    for key, names in _read_table("late-in-glibc").items():
        minor, _, library = key.partition(" ")
        for name in names.split():
            late[name] = ((2, int(minor)), library)
    return late


def may_load(soname: str, other: str) -> bool:
    """Return whether loading the system or unknown library `soname` may also load `other`."""
    if soname == other or other in _LINKED_BY.get(soname, ()):
        return True
    if _PARTS_OF_LIBC.match(soname):
        return False
    has_known_needs = soname in _symbol_sets("libraries") and soname not in (LIBCUDA, NVML)
    return not has_known_needs and bool(_OFTEN_LINKED.match(other))


@cache
def python_symbols(python: PythonVersion) -> frozenset[str] | None:
    """Return the symbols that a CPython version exports, or None if there is no table for it."""
    names = _read_table("pythons").get(str(python))
    return None if names is None else frozenset(names.split())


def is_python_symbol(symbol: str) -> bool:
    """Return whether any known CPython version defines a symbol."""
    return bool(PYTHON_NAME.match(symbol)) and symbol in _symbols_of_any_python()


@cache
def _symbols_of_any_python() -> frozenset[str]:
    """Return the symbols of all known CPython versions and of the stable ABI."""
    return frozenset().union(*_symbol_sets("pythons").values(), *_symbol_sets("stable-abi").values())


@cache
def stable_since(symbol: str) -> int | None:
    """Return the minor version of Python 3 that added a symbol to the stable ABI, or None if none has."""
    return next((int(minor) for minor, names in _symbol_sets("stable-abi").items() if symbol in names), None)
